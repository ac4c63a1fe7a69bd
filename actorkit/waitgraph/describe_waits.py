"""Describes waits and deadlocks for error messages and for the live view of a system."""

from collections.abc import Iterable, Sequence
from pathlib import PurePath

from .frames import Line, innermost_user_line, suspended_user_line
from .nodes import WaitNode

_MAX_ROWS = 20


def names_in_cycle(cycle: Sequence[WaitNode]) -> list[str]:
    names: dict[str, None] = {}
    for node in cycle:
        names[node.name] = None
        if node.wait is not None and node.wait.semaphore_name is not None:
            names[node.wait.semaphore_name] = None
    return list(names)


def describe_deadlock(cycle: Sequence[WaitNode]) -> str:
    *others, last = names = names_in_cycle(cycle)
    if len(names) > _MAX_ROWS:
        others, last = names[:_MAX_ROWS], f"{len(names) - _MAX_ROWS} more"
    title = (
        f"{', '.join(others)} and {last} wait for each other"
        if others
        else f"{last} waits for itself"
    )
    return f"{title}\n{_table(cycle)}\n{_advice(cycle)}"


def describe_waits_of(start: WaitNode) -> str:
    """Describe what each task of one actor waits for, directly and through other tasks."""
    nodes = list(dict.fromkeys([start, *(wait.wait_node for wait in start.actor_waits)]))
    seen = set(nodes)
    for node in nodes:
        if node.wait is not None and len(nodes) <= _MAX_ROWS:
            unseen = [blocker for blocker in node.wait.blockers() if blocker not in seen]
            seen.update(unseen)
            nodes += unseen
    return _table(nodes)


def describe_activity(node: WaitNode) -> str:
    holds = [f"holds {holding.describe()}" for holding in node.holds]
    waits = "is not waiting on actorkit" if node.wait is None else node.wait.describe()
    return ", ".join([*dict.fromkeys(holds), waits])


def line_of_wait(node: WaitNode | None) -> str:
    """Return the line of the user's code that waits. A branch without one uses its parent's."""
    while node is not None and node.wait is not None:
        if node.task is not None and (line := innermost_user_line(node.task)) is not None:
            return _describe_line(line)
        node = node.parent
    return ""


def line_of_task(node: WaitNode) -> str:
    """Return the line of the user's code at which the node's task is suspended."""
    line = None if node.task is None else suspended_user_line(node.task)
    return "" if line is None else _describe_line(line)


def _describe_line(line: Line) -> str:
    frame, number = line
    return f"{PurePath(frame.f_code.co_filename).name}:{number}"


def _table(nodes: Iterable[WaitNode]) -> str:
    rows = list(
        dict.fromkeys((node.name, describe_activity(node), line_of_wait(node)) for node in nodes)
    )
    shown = rows[:_MAX_ROWS]
    name_width, text_width = (max(len(row[column]) for row in shown) for column in (0, 1))
    lines = [
        f"  {name:{name_width}}  {text:{text_width}}  {line}".rstrip() for name, text, line in shown
    ]
    return "\n".join(lines + ["  and more"] * (len(rows) > len(shown)))


def _advice(cycle: Sequence[WaitNode]) -> str:
    wanted = {node.wait.semaphore_name for node in cycle if node.wait is not None}
    for node in cycle:
        for holding in node.holds:
            if holding.name in wanted and node.wait is not None:
                if node.wait.semaphore_name is None:
                    activity = node.wait.describe()
                    return f"Release {holding.name} before {node.name} {activity}."
                return "Take semaphores in one order everywhere, and none twice."
    if len(names_in_cycle(cycle)) == 1:
        if any(node.wait and node.wait.describe().startswith("waits for room") for node in cycle):
            return "Its own mailbox is full: call the method on self, or send with a delay."
        return "An actor takes one turn at a time: call the method on self, or use tell."
    return "Let one of them go on without waiting: use tell or a @query, or a larger mailbox."
