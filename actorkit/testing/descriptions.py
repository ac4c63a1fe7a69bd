"""Describes tasks for a report: their names, what they are doing, and the locks that they hold."""

from __future__ import annotations

import asyncio
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from ..base import NativeTask
from ..base.asyncio_internals import error_of
from ..waitgraph import describe_activity, line_of_wait, lines_awaited_by, wait_node_of
from .causes import Cause
from .frames import Location, locate
from .locks import LockTracker
from .scheduler import Scheduler

# The task's name, what the task is doing, and the file and line.
Row = tuple[str, str, str]

_MAX_ROWS = 20
_MAX_SOURCE = 70
# asyncio calls a task `Task-1`, and anyio gives it a name with dots.
_CHOSEN_NAME = re.compile(r"(?!Task-)[\w -]{1,30}")


class TaskDescriber:
    """Each task gets a short unique name, after its actor or its function."""

    def __init__(self, scheduler: Scheduler, locks: LockTracker) -> None:
        self._scheduler, self._locks = scheduler, locks
        self._names: dict[NativeTask, str] = {}
        self._actors: dict[NativeTask, str] = {}
        self._uses = Counter[str]()

    def name_of(self, task: NativeTask) -> str:
        """Return the name from the task's earlier rows."""
        return self._actors.get(task) or self._names.get(task, "an internal task")

    def row_of(self, task: NativeTask) -> Row | None:
        """Describe what the task is doing, or return None if it is not running the user's code."""
        lines = list(lines_awaited_by(self._scheduler.coroutine_of(task)))
        if not lines:
            error = error_of(task) if isinstance(task, asyncio.Task) else None
            text = "ends" if error is None else f"ends with {type(error).__name__}"
            return (self._names[task], text, "") if task in self._names else None
        return self._row_at(task, locate(lines))

    def row_of_cause(self, task: NativeTask, verb: str, cause: Cause) -> Row | None:
        """Say what has cancelled or woken the task, or return None if the task is internal."""
        if not (row := self.row_of(task)) or not row[2]:
            return None
        if not isinstance(by := cause.by, str):
            if by not in self._names and by not in self._actors:
                self._row_at(by, cause.location)  # This names a task that is in its first step.
            by = "itself" if by is task else self.name_of(by)
        return row[0], f"[{verb} by {by}]", cause.location.place

    def _row_at(self, task: NativeTask, location: Location) -> Row | None:
        source, place, function = location
        wait_node, is_own = wait_node_of(self._scheduler.context_of(task), task)
        actor = wait_node.name if wait_node and wait_node.reporter is not None else None
        if wait_node and is_own:
            if wait_node.wait is not None and wait_node.wait.breakable:
                source, place = describe_activity(wait_node), place or line_of_wait(wait_node)
            if actor is not None and wait_node.parent is None:
                self._actors[task] = actor
        if not source:
            return None
        if task not in self._actors:
            self._give_name(task, actor, function or "branch")
        return self.name_of(task), _shortened(source), place

    def waiting_tasks(self) -> str:
        """Describe the tasks of a run that is stuck, and the locks that they hold."""
        known = self._scheduler.known
        live = sorted(self._scheduler.live_tasks(), key=lambda task: known[task].key)
        text = table(filter(None, map(self.row_of, live)), _MAX_ROWS)
        if locks := table(self._lock_rows(live), _MAX_ROWS):
            text += f"\n\nLocks and semaphores:\n{locks}"
        return text

    def _give_name(self, task: NativeTask, actor: str | None, function: str) -> None:
        if task not in self._names:
            if isinstance(task, asyncio.Task) and _CHOSEN_NAME.fullmatch(task.get_name()):
                function = task.get_name()
            name = f"{actor}:{function}" if actor else function
            name = name if self._scheduler.known[task].key else "scenario"
            self._uses[name] += 1
            self._names[task] = name if self._uses[name] == 1 else f"{name}#{self._uses[name]}"

    def _lock_rows(self, live: list[NativeTask]) -> Iterator[tuple[str, str, str, str]]:
        holds, waits = self._locks.holds, self._locks.waits
        for lock in dict.fromkeys([*waits.values(), *holds]):
            waiters = [self.name_of(task) for task in live if waits.get(task) is lock]
            text = f"the {type(lock).__name__}"
            if waiters:
                names = ", ".join(waiters[:3]) + " and others" * (len(waiters) > 3)
                text += f" that {names} wait{'s' * (len(waiters) == 1)} for"
            if lock not in holds:
                yield "nobody", f"holds {text}", "", ""
            for task, (source, place, function) in holds.get(lock, ()):
                if task not in self._actors and task in self._scheduler.known:
                    self._give_name(task, None, function or "branch")
                verb = "holds" if task in live else "has ended, and still holds"
                yield self.name_of(task), f"{verb} {text}", _shortened(source), place
        for task in live:  # actorkit's own semaphores know their holders.
            wait_node, is_own = wait_node_of(self._scheduler.context_of(task), task)
            for holding in wait_node.holds if wait_node and is_own else ():
                yield self.name_of(task), f"holds {holding.describe()}", "", ""


def _shortened(source: str) -> str:
    return source if len(source) <= _MAX_SOURCE else f"{source[: _MAX_SOURCE - 1]}…"


def table(rows: Iterable[tuple[str, ...]], limit: int | None = None) -> str:
    listed = list(rows)
    shown = listed[:limit]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in shown]
    if more := len(listed) - len(shown):
        lines.append(f"and {more:,} more")
    return "\n".join(f"  {line}" for line in lines)
