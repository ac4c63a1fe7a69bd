"""Finding the strands that can never move, and freeing them.

A strand can move if it is not waiting, or if one of its blockers can (each, for `needs_all`).
The graph is checked whenever a strand loses a way forward, so a new deadlock always runs
through the strand that is checked, and only what that one reaches need be looked at.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

from ..base import Deadlock
from .describe_waits import describe_deadlock, names_in_cycle
from .nodes import default_reporter

if TYPE_CHECKING:
    from .nodes import Strand

Edges = Mapping["Strand", Collection["Strand"]]


def check_for_deadlock(start: Strand) -> None:
    """While `start` is deadlocked, raise `Deadlock` in one waiter on its cycle."""
    if (wait := start.wait) is not None and not wait.needs_all:
        for blocker in wait.blockers():
            if blocker.wait is None:
                return  # The usual case, without a search: the one that it waits for can move.
    while edges := stuck_behind(start):
        cycle = _cycle_from(start, edges)
        waits = [strand.wait for strand in cycle if strand.wait and strand.wait.breakable]
        if not waits:
            return
        victim = waits[0]
        error = Deadlock(describe_deadlock(cycle), names_in_cycle(cycle))
        victim.break_with(error)
        reporters = (strand.reporter for strand in cycle if strand.reporter is not None)
        if (report := next(reporters, default_reporter.get())) is not None:
            report(victim.strand.name, error)


def blockers_of(strand: Strand) -> Collection[Strand]:
    """Whom the strand waits for, unless it is about to run anyway."""
    wait = strand.wait
    if wait is None or wait.is_over():
        return ()
    if wait.cancellable and strand.is_cancelled():
        return ()
    return wait.blockers()


def stuck_behind(start: Strand) -> Edges:
    """The stuck strands that `start` reaches, with their edges. Empty if `start` can move."""
    edges = _explore(start)
    if not edges:
        return edges
    waiting_for: defaultdict[Strand, list[Strand]] = defaultdict(list)
    missing: dict[Strand, int] = {}
    for strand, blockers in edges.items():
        missing[strand] = len(blockers) if _needs_all(strand) else min(len(blockers), 1)
        for blocker in blockers:
            waiting_for[blocker].append(strand)
    movers = [strand for strand, count in missing.items() if count == 0]
    for mover in movers:
        for strand in waiting_for[mover]:
            missing[strand] -= 1
            if missing[strand] == 0:
                movers.append(strand)
    if missing[start] <= 0:
        return {}
    return {
        strand: [blocker for blocker in blockers if missing[blocker] > 0]
        for strand, blockers in edges.items()
        if missing[strand] > 0
    }


def _needs_all(strand: Strand) -> bool:
    return strand.wait is not None and strand.wait.needs_all


def _explore(start: Strand) -> Edges:
    """All that `start` reaches; or nothing, as soon as a mover is found that is enough for it."""
    edges: dict[Strand, Collection[Strand]] = {}
    stack = [(iter((start,)), True)]
    while stack:
        blockers, any_will_do = stack[-1]
        strand = next(blockers, None)
        if strand is None:
            stack.pop()
        elif strand not in edges:
            further = edges[strand] = blockers_of(strand)
            if further:
                one_is_enough = len(further) == 1 or not _needs_all(strand)
                stack.append((iter(further), any_will_do and one_is_enough))
            elif any_will_do:
                return {}
    return edges


def _cycle_from(start: Strand, edges: Edges) -> list[Strand]:
    """The strands that wait for each other, beginning with `start` if it is one of them."""
    backwards: defaultdict[Strand, list[Strand]] = defaultdict(list)
    for strand, blockers in edges.items():
        for blocker in blockers:
            backwards[blocker].append(strand)
    while True:
        leading_back = _reach(start, backwards)
        if any(blocker in leading_back for blocker in edges[start]):
            return [strand for strand in _reach(start, edges) if strand in leading_back]
        start = next(iter(edges[start]))


def _reach(start: Strand, edges: Edges) -> dict[Strand, None]:
    found, queue = {start: None}, [start]
    for strand in queue:
        for other in edges[strand]:
            if other not in found:
                found[other] = None
                queue.append(other)
    return found
