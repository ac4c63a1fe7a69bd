"""Finding the tasks that can never continue, and raising `Deadlock` in one of them.

A task can continue if it is not waiting, or if one of its blockers can continue. A wait with
`needs_all` requires that of every blocker. The graph is checked whenever a task loses a way to
continue. A new deadlock therefore includes that task, and only the nodes it reaches are searched.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

from ..base import Deadlock
from .describe_waits import describe_deadlock, names_in_cycle
from .nodes import default_reporter

if TYPE_CHECKING:
    from .nodes import WaitNode

Edges = Mapping["WaitNode", Collection["WaitNode"]]


def check_for_deadlock(start: WaitNode) -> None:
    """While `start` is deadlocked, raise `Deadlock` in one waiter on its cycle."""
    if (wait := start.wait) is not None and not wait.needs_all:
        for blocker in wait.blockers():
            if blocker.wait is None:
                return  # The usual case, without a search: the one that it waits for can move.
    while edges := stuck_behind(start):
        cycle = _cycle_from(start, edges)
        waits = [
            wait_node.wait for wait_node in cycle if wait_node.wait and wait_node.wait.breakable
        ]
        if not waits:
            return
        victim = waits[0]
        error = Deadlock(describe_deadlock(cycle), names_in_cycle(cycle))
        victim.break_with(error)
        reporters = (wait_node.reporter for wait_node in cycle if wait_node.reporter is not None)
        if (report := next(reporters, default_reporter.get())) is not None:
            report(victim.wait_node.name, error)


def blockers_of(wait_node: WaitNode) -> Collection[WaitNode]:
    """The nodes that this node waits for. There are none if its task is about to run anyway."""
    wait = wait_node.wait
    if wait is None or wait.is_over():
        return ()
    if wait.cancellable and wait_node.is_cancelled():
        return ()
    return wait.blockers()


def stuck_behind(start: WaitNode) -> Edges:
    """The stuck wait nodes that `start` reaches, with their edges. Empty if `start` can move."""
    edges = _explore(start)
    if not edges:
        return edges
    waiting_for: defaultdict[WaitNode, list[WaitNode]] = defaultdict(list)
    missing: dict[WaitNode, int] = {}
    for wait_node, blockers in edges.items():
        missing[wait_node] = len(blockers) if _needs_all(wait_node) else min(len(blockers), 1)
        for blocker in blockers:
            waiting_for[blocker].append(wait_node)
    movers = [wait_node for wait_node, count in missing.items() if count == 0]
    for mover in movers:
        for wait_node in waiting_for[mover]:
            missing[wait_node] -= 1
            if missing[wait_node] == 0:
                movers.append(wait_node)
    if missing[start] <= 0:
        return {}
    return {
        wait_node: [blocker for blocker in blockers if missing[blocker] > 0]
        for wait_node, blockers in edges.items()
        if missing[wait_node] > 0
    }


def _needs_all(wait_node: WaitNode) -> bool:
    return wait_node.wait is not None and wait_node.wait.needs_all


def _explore(start: WaitNode) -> Edges:
    """All that `start` reaches; or nothing, as soon as a mover is found that is enough for it."""
    edges: dict[WaitNode, Collection[WaitNode]] = {}
    stack = [(iter((start,)), True)]
    while stack:
        blockers, any_will_do = stack[-1]
        wait_node = next(blockers, None)
        if wait_node is None:
            stack.pop()
        elif wait_node not in edges:
            further = edges[wait_node] = blockers_of(wait_node)
            if further:
                one_is_enough = len(further) == 1 or not _needs_all(wait_node)
                stack.append((iter(further), any_will_do and one_is_enough))
            elif any_will_do:
                return {}
    return edges


def _cycle_from(start: WaitNode, edges: Edges) -> list[WaitNode]:
    """The wait nodes that wait for each other, beginning with `start` if it is one of them."""
    backwards: defaultdict[WaitNode, list[WaitNode]] = defaultdict(list)
    for wait_node, blockers in edges.items():
        for blocker in blockers:
            backwards[blocker].append(wait_node)
    while True:
        leading_back = _reach(start, backwards)
        if any(blocker in leading_back for blocker in edges[start]):
            return [wait_node for wait_node in _reach(start, edges) if wait_node in leading_back]
        start = next(iter(edges[start]))


def _reach(start: WaitNode, edges: Edges) -> dict[WaitNode, None]:
    found, queue = {start: None}, [start]
    for wait_node in queue:
        for other in edges[wait_node]:
            if other not in found:
                found[other] = None
                queue.append(other)
    return found
