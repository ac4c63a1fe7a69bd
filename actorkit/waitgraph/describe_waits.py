"""Who waits for what, in words."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .nodes import Strand

_MOST_ROWS = 20


def names_in_cycle(cycle: Sequence[Strand]) -> list[str]:
    names: dict[str, None] = {}
    for strand in cycle:
        names[strand.name] = None
        if strand.wait is not None and strand.wait.through is not None:
            names[strand.wait.through] = None
    return list(names)


def describe_deadlock(cycle: Sequence[Strand]) -> str:
    *others, last = names = names_in_cycle(cycle)
    if len(names) > _MOST_ROWS:
        others, last = names[:_MOST_ROWS], f"{len(names) - _MOST_ROWS} more"
    title = (
        f"{', '.join(others)} and {last} wait for each other"
        if others
        else f"{last} waits for itself"
    )
    return f"{title}\n{_table(cycle)}\n{_advice(cycle)}"


def describe_waits_of(start: Strand) -> str:
    """What all the tasks of one actor wait for, and what those wait for in turn."""
    strands = list(dict.fromkeys([start, *(wait.strand for wait in start.roster)]))
    seen = set(strands)
    for strand in strands:
        if strand.wait is not None and len(strands) <= _MOST_ROWS:
            fresh = [blocker for blocker in strand.wait.blockers() if blocker not in seen]
            seen.update(fresh)
            strands += fresh
    return _table(strands)


def describe_activity(strand: Strand) -> str:
    holds = [f"holds {holding.describe()}" for holding in strand.holds]
    waits = "is not waiting on actorkit" if strand.wait is None else strand.wait.describe()
    return ", ".join([*dict.fromkeys(holds), waits])


def line_of_wait(strand: Strand | None) -> str:
    """The line of the user's code that waits. A branch may have none but its parent's."""
    while strand is not None and strand.wait is not None:
        if (frame := strand.wait.frame) is not None:
            return f"{PurePath(frame.f_code.co_filename).name}:{frame.f_lineno}"
        strand = strand.parent
    return ""


def _table(strands: Iterable[Strand]) -> str:
    rows = list(
        dict.fromkeys(
            (strand.name, describe_activity(strand), line_of_wait(strand)) for strand in strands
        )
    )
    shown = rows[:_MOST_ROWS]
    names, doings = (max(len(row[column]) for row in shown) for column in (0, 1))
    lines = [f"  {name:{names}}  {text:{doings}}  {line}".rstrip() for name, text, line in shown]
    return "\n".join(lines + ["  and more"] * (len(rows) > len(shown)))


def _advice(cycle: Sequence[Strand]) -> str:
    wanted = {strand.wait.through for strand in cycle if strand.wait is not None}
    for strand in cycle:
        for holding in strand.holds:
            if holding.name in wanted and strand.wait is not None:
                if strand.wait.through is None:
                    return f"Release {holding.name} before {strand.name} {strand.wait.describe()}."
                return "Take semaphores in one order everywhere, and none twice."
    if len(names_in_cycle(cycle)) == 1:
        return "An actor takes one turn at a time: call the method on self, or use tell."
    return "Let one of them go on without waiting: use tell or a @query, or a larger mailbox."
