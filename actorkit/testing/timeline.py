"""The timeline in a failure report: what each task did, and what the simulator did."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from ..core import Event
from .descriptions import Row, table

_STEPS_KEPT = 40
_NOTES_KEPT = 40


class _Entry(NamedTuple):
    number: int
    time: float
    row: Row | Callable[[], str]


class Timeline:
    """Keeps the last steps, and also the simulator's notes from before those steps."""

    def __init__(self) -> None:
        self._steps: deque[_Entry] = deque(maxlen=_STEPS_KEPT)
        self._notes: deque[_Entry] = deque(maxlen=_NOTES_KEPT)
        self._count = 0
        self._last: tuple[float, str, str] | None = None

    def add(self, time: float, row: Row | None) -> None:
        if row is None or "open_system(" in row[1]:
            return
        name, _, place = row
        if place and self._last == (time, name, place):
            self._steps.pop()  # The same task is still at the same line.
        else:
            self._count += 1
        self._steps.append(_Entry(self._count, time, row))
        self._last = time, name, place

    def add_cause(self, time: float, row: Row | None) -> None:
        """Add why a task was cancelled or woken. The task's next step never replaces this row."""
        if row is not None:
            self._count, self._last = self._count + 1, None
            self._steps.append(_Entry(self._count, time, row))

    def add_note(self, time: float, text: Callable[[], str]) -> None:
        """The text is made at the end, when the tasks that it mentions have their names."""
        self._count, self._last = self._count + 1, None
        self._notes.append(_Entry(self._count, time, text))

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
        rows, previous = list[tuple[str, ...]](), 0
        for number, time, row in sorted([*self._steps, *self._notes]):
            if number > previous + 1:
                rows.append(("...", "", "", ""))
            rows.append((f"{time:.3f}", *(("***", row(), "") if callable(row) else row)))
            previous = number
        return table(rows)


def _short(error: str) -> str:
    kind, colon, text = error.splitlines()[0].partition(": ")
    line = f"{kind.rpartition('.')[2]}{colon}{text}"[:60]
    return line if line.isprintable() else ascii(line)
