"""Who waits for what, in words."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .nodes import WaitNode

_MOST_ROWS = 20


def names_in_cycle(cycle: Sequence[WaitNode]) -> list[str]:
    names: dict[str, None] = {}
    for wait_node in cycle:
        names[wait_node.name] = None
        if wait_node.wait is not None and wait_node.wait.through is not None:
            names[wait_node.wait.through] = None
    return list(names)


def describe_deadlock(cycle: Sequence[WaitNode]) -> str:
    *others, last = names = names_in_cycle(cycle)
    if len(names) > _MOST_ROWS:
        others, last = names[:_MOST_ROWS], f"{len(names) - _MOST_ROWS} more"
    title = (
        f"{', '.join(others)} and {last} wait for each other"
        if others
        else f"{last} waits for itself"
    )
    return f"{title}\n{_table(cycle)}\n{_advice(cycle)}"


def describe_waits_of(start: WaitNode) -> str:
    """What all the tasks of one actor wait for, and what those wait for in turn."""
    wait_nodes = list(dict.fromkeys([start, *(wait.wait_node for wait in start.roster)]))
    seen = set(wait_nodes)
    for wait_node in wait_nodes:
        if wait_node.wait is not None and len(wait_nodes) <= _MOST_ROWS:
            fresh = [blocker for blocker in wait_node.wait.blockers() if blocker not in seen]
            seen.update(fresh)
            wait_nodes += fresh
    return _table(wait_nodes)


def describe_activity(wait_node: WaitNode) -> str:
    holds = [f"holds {holding.describe()}" for holding in wait_node.holds]
    waits = "is not waiting on actorkit" if wait_node.wait is None else wait_node.wait.describe()
    return ", ".join([*dict.fromkeys(holds), waits])


def line_of_wait(wait_node: WaitNode | None) -> str:
    """The line of the user's code that waits. A branch may have none but its parent's."""
    while wait_node is not None and wait_node.wait is not None:
        if (frame := wait_node.wait.frame) is not None:
            return f"{PurePath(frame.f_code.co_filename).name}:{frame.f_lineno}"
        wait_node = wait_node.parent
    return ""


def _table(wait_nodes: Iterable[WaitNode]) -> str:
    rows = list(
        dict.fromkeys(
            (wait_node.name, describe_activity(wait_node), line_of_wait(wait_node))
            for wait_node in wait_nodes
        )
    )
    shown = rows[:_MOST_ROWS]
    names, doings = (max(len(row[column]) for row in shown) for column in (0, 1))
    lines = [f"  {name:{names}}  {text:{doings}}  {line}".rstrip() for name, text, line in shown]
    return "\n".join(lines + ["  and more"] * (len(rows) > len(shown)))


def _advice(cycle: Sequence[WaitNode]) -> str:
    wanted = {wait_node.wait.through for wait_node in cycle if wait_node.wait is not None}
    for wait_node in cycle:
        for holding in wait_node.holds:
            if holding.name in wanted and wait_node.wait is not None:
                if wait_node.wait.through is None:
                    activity = wait_node.wait.describe()
                    return f"Release {holding.name} before {wait_node.name} {activity}."
                return "Take semaphores in one order everywhere, and none twice."
    if len(names_in_cycle(cycle)) == 1:
        return "An actor takes one turn at a time: call the method on self, or use tell."
    return "Let one of them go on without waiting: use tell or a @query, or a larger mailbox."
