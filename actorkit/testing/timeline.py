"""The timeline in a failure report: what each task did, and at which line of the user's code."""

from __future__ import annotations

import linecache
from collections import Counter, deque
from collections.abc import Iterable
from pathlib import PurePath
from types import FrameType

from trio.lowlevel import Task

from supervisors.utils import awaiting_frames, run_each_step_with

from ..core import Event
from ..waitgraph import LIBRARY_PREFIXES, describe_activity, line_of_wait, wait_node_of

_ROWS_KEPT = 40

# The task's name, what the task is doing, and the file and line.
Row = tuple[str, str, str]


def _user_frames(task: Task) -> list[tuple[FrameType, int]]:
    frames = list(task.iter_await_frames())
    last = frames[-1][0]
    # This function steps a coroutine itself, so trio cannot see that coroutine's frames.
    if last.f_code is run_each_step_with.__code__:
        inner = awaiting_frames(last.f_locals["coroutine"])
        frames += [(frame, frame.f_lineno) for frame in inner]
    return [each for each in frames if is_user_frame(each[0])]


def is_user_frame(frame: FrameType) -> bool:
    return not frame.f_globals.get("__name__", "").startswith((*LIBRARY_PREFIXES, "_pytest."))


def line_of(frame: FrameType, line: int) -> tuple[str, str]:
    """Return the text of the source line, and its location as `file:line`."""
    file = frame.f_code.co_filename
    return linecache.getline(file, line).strip(), f"{PurePath(file).name}:{line}"


class TaskDescriber:
    """Describes tasks. Each task gets a short unique name, after its actor or its function."""

    def __init__(self) -> None:
        self._names: dict[Task, str] = {}
        self._uses = Counter[str]()

    def row_of(self, task: Task) -> Row | None:
        """Describe what the task is doing, or return None if it is not running the user's code."""
        if task.coro.cr_frame is None:
            return (self._names[task], "ends", "") if task in self._names else None
        frames = _user_frames(task)
        source, place = line_of(*frames[-1]) if frames else ("", "")
        wait_node, own = wait_node_of(task.context, task)
        if (
            wait_node is not None
            and own
            and wait_node.wait is not None
            and wait_node.wait.breakable
        ):
            source, place = describe_activity(wait_node), place or line_of_wait(wait_node)
        if not source:
            return None
        if (
            wait_node is not None
            and wait_node.reporter is not None
            and own
            and wait_node.parent is None
        ):
            return wait_node.name, source[:70], place
        if task not in self._names:
            name = frames[0][0].f_code.co_name if frames else "branch"
            if task.name == "scenario":
                name = task.name
            elif wait_node is not None and wait_node.reporter is not None:
                name = f"{wait_node.name}:{name}"
            self._uses[name] += 1
            self._names[task] = name if self._uses[name] == 1 else f"{name}#{self._uses[name]}"
        return self._names[task], source[:70], place


def table(rows: Iterable[tuple[str, ...]]) -> str:
    listed = list(rows)
    widths = [max(map(len, column)) for column in zip(*listed, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in listed)
    return "\n".join(f"  {line}" for line in lines)


class Timeline:
    def __init__(self) -> None:
        self._rows: deque[tuple[float, Row]] = deque(maxlen=_ROWS_KEPT)
        self._count = 0

    def add(self, time: float, row: Row | None) -> None:
        if row is None or "open_system(" in row[1]:
            return
        if (
            self._rows
            and row[2]
            and self._rows[-1][0] == time
            and self._rows[-1][1][::2] == row[::2]
        ):
            self._rows.pop()  # The same task, still at the same line.
        else:
            self._count += 1
        self._rows.append((time, row))

    def add_event(self, time: float, event: Event) -> None:
        if event.kind in ("start", "stop"):
            return
        text = (
            f"{event.name or event.kind} {event.outcome}"
            if event.outcome
            else event.kind.replace("_", " ")
        )
        if event.error is not None and event.outcome in ("raised", "crashed"):
            text += f": {_short(event.error)}"
        self.add(time, (event.path, f"[{text}]", ""))

    def __str__(self) -> str:
        earlier = self._count > len(self._rows)
        rows = table((f"{time:.3f}", *row) for time, row in self._rows)
        return f"  ...\n{rows}" if earlier else rows


def _short(error: str) -> str:
    kind, colon, text = error.splitlines()[0].partition(": ")
    line = f"{kind.rpartition('.')[2]}{colon}{text}"[:60]
    return line if line.isprintable() else ascii(line)
