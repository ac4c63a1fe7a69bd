"""Finds the tasks that can never continue, and raises `Deadlock` in one of them.

A task can continue if it is not waiting, or if one of its blockers can continue. A wait with
`needs_all` requires that of every blocker. The graph is checked whenever a task loses a way to
continue. A new deadlock therefore includes that task, and only the nodes it reaches are searched.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping

from ..base import Deadlock
from .describe_waits import describe_deadlock, names_in_cycle
from .nodes import WaitNode, default_reporter

Edges = Mapping[WaitNode, Collection[WaitNode]]


def check_for_deadlock(start: WaitNode) -> None:
    """While `start` is deadlocked, raise `Deadlock` in one waiter on its cycle."""
    if (wait := start.wait) is not None and not wait.needs_all:
        for blocker in wait.blockers():
            if blocker.wait is None or blocker.wait.is_over():
                return  # The usual case needs no search: a blocker is running, or is about to.
    while edges := deadlocked_subgraph(start):
        cycle = _cycle_from(start, edges)
        waits = (node.wait for node in cycle if node.wait and node.wait.breakable)
        if (victim := next(waits, None)) is None:
            return
        error = Deadlock(describe_deadlock(cycle), names_in_cycle(cycle))
        victim.break_with(error)
        reporters = (node.reporter for node in cycle if node.reporter is not None)
        if (report := next(reporters, default_reporter.get())) is not None:
            report(victim.wait_node.name, error)


def blockers_of(node: WaitNode) -> Collection[WaitNode]:
    """Return the nodes that this node waits for, or none if its task is about to run anyway."""
    wait = node.wait
    if wait is None or wait.is_over():
        return ()
    if wait.cancellable and node.is_cancelled():
        return ()
    return wait.blockers()


def deadlocked_subgraph(start: WaitNode) -> Edges:
    """Return the deadlocked nodes that `start` reaches, or no nodes if `start` can continue."""
    edges = _explore(start)
    if not edges:
        return edges
    waiters_of = _reversed(edges)
    # For each node, how many more of its blockers must continue before the node can continue.
    missing = {
        node: len(blockers) if _needs_all(node) else min(len(blockers), 1)
        for node, blockers in edges.items()
    }
    runnable = [node for node, count in missing.items() if count == 0]
    for blocker in runnable:
        for node in waiters_of[blocker]:
            missing[node] -= 1
            if missing[node] == 0:
                runnable.append(node)
    if missing[start] <= 0:
        return {}
    return {
        node: [blocker for blocker in blockers if missing[blocker] > 0]
        for node, blockers in edges.items()
        if missing[node] > 0
    }


def _needs_all(node: WaitNode) -> bool:
    return node.wait is not None and node.wait.needs_all


def _explore(start: WaitNode) -> Edges:
    """Return the graph that `start` reaches, or an empty graph once `start` can surely continue."""
    edges: dict[WaitNode, Collection[WaitNode]] = {}
    stack = [(iter((start,)), True)]
    while stack:
        blockers, unblocks_start = stack[-1]
        node = next(blockers, None)
        if node is None:
            stack.pop()
        elif node not in edges:
            next_blockers = edges[node] = blockers_of(node)
            if next_blockers:
                one_is_enough = len(next_blockers) == 1 or not _needs_all(node)
                stack.append((iter(next_blockers), unblocks_start and one_is_enough))
            elif unblocks_start:
                return {}
    return edges


def _cycle_from(start: WaitNode, edges: Edges) -> list[WaitNode]:
    """Return the nodes that wait for each other, beginning with `start` if it is among them."""
    waiters_of = _reversed(edges)
    while True:
        leading_back = _reachable(start, waiters_of)
        if any(blocker in leading_back for blocker in edges[start]):
            return [node for node in _reachable(start, edges) if node in leading_back]
        start = next(iter(edges[start]))


def _reversed(edges: Edges) -> Edges:
    waiters_of: defaultdict[WaitNode, list[WaitNode]] = defaultdict(list)
    for node, blockers in edges.items():
        for blocker in blockers:
            waiters_of[blocker].append(node)
    return waiters_of


def _reachable(start: WaitNode, edges: Edges) -> dict[WaitNode, None]:
    found, queue = {start: None}, [start]
    for node in queue:
        for other in edges[node]:
            if other not in found:
                found[other] = None
                queue.append(other)
    return found
