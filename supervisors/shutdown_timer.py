"""One timer for all the children of a tree that are cleaning up.

Most children end at once, and a task and a timer for each would cost more than the stop itself.
"""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable
from typing import Protocol

import anyio

from .utils import is_cancellation_by_scope


class StoppingIncarnation(Protocol):
    def on_overdue(self) -> None: ...


class ShutdownTimer:
    """Calls `on_overdue` of each incarnation that has not ended by its deadline."""

    def __init__(self, start_soon: Callable[[Callable[[], Awaitable[None]]], None]) -> None:
        self._start_soon = start_soon
        self._deadlines: dict[StoppingIncarnation, float] = {}
        self._sleep: anyio.CancelScope | None = None
        """Ends at or before the earliest deadline. It is None while the timer has no task."""

    def set(self, incarnation: StoppingIncarnation, deadline: float) -> None:
        if deadline == math.inf:
            self.clear(incarnation)
        else:
            self._deadlines[incarnation] = deadline
            self._wake_by(deadline)

    def clear(self, incarnation: StoppingIncarnation) -> None:
        self._deadlines.pop(incarnation, None)

    def close(self) -> None:
        """Call this when every incarnation has ended."""
        if self._sleep is not None:
            self._sleep.cancel()

    def _wake_by(self, deadline: float) -> None:
        if self._sleep is None:
            self._sleep = anyio.CancelScope(deadline=deadline)
            self._start_soon(self._run)
        elif deadline < self._sleep.deadline:
            self._sleep.deadline = deadline

    async def _run(self) -> None:
        assert self._sleep is not None
        try:
            with self._sleep:
                await anyio.sleep_forever()
        except anyio.get_cancelled_exc_class() as error:
            # When asyncio cancels all tasks at once, the children's time limits must still hold.
            if is_cancellation_by_scope(error):
                raise
        finally:
            self._sleep = None
        now = anyio.current_time()
        for incarnation in [each for each, deadline in self._deadlines.items() if deadline <= now]:
            self.clear(incarnation)
            incarnation.on_overdue()
        if self._deadlines:
            self._wake_by(min(self._deadlines.values()))
