"""One task watches every deadline of a system, because a cancel scope for each would be slow."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable
from typing import NewType, Protocol

import anyio

from ..base import Loop

Alarm = NewType("Alarm", int)
"""The number of a scheduled call. Pass it to `Timers.cancel` to prevent the call."""

_CALLS_IN_A_SLICE = 100
_MOVES_FOR_A_CANCEL = 100


class Timers:
    def __init__(self) -> None:
        self._heap: list[tuple[float, Alarm]] = []
        self._callbacks: dict[Alarm, Callable[[], None]] = {}
        """A cancelled alarm leaves this dict at once, and the heap later."""
        self._old_heap: list[tuple[float, Alarm]] = []
        """A heap that was mostly cancelled alarms. Its other alarms are moving to `_heap`."""
        self._numbers = itertools.count(1)
        self._closed = False
        self._sleep = anyio.CancelScope()

    def call_at(self, when: float, callback: Callable[[], None]) -> Alarm:
        alarm = Alarm(next(self._numbers))
        self._callbacks[alarm] = callback
        heapq.heappush(self._heap, (when, alarm))
        if when < self._sleep.deadline:
            self._sleep.cancel()
        return alarm

    def cancel(self, alarm: Alarm) -> None:
        self._callbacks.pop(alarm, None)
        if not self._old_heap and len(self._heap) > 2 * len(self._callbacks):
            self._old_heap, self._heap = self._heap, []
        # Taking entries from the end of a heap leaves a valid heap.
        for _ in range(min(len(self._old_heap), _MOVES_FOR_A_CANCEL)):
            if (entry := self._old_heap.pop())[1] in self._callbacks:
                heapq.heappush(self._heap, entry)

    def close(self) -> None:
        self._closed = True
        self._sleep.cancel()

    async def run(self) -> None:
        while not self._closed:
            heap = self._earliest_heap()
            self._sleep = anyio.CancelScope(deadline=heap[0][0] if heap else math.inf)
            with self._sleep:
                await anyio.sleep_forever()
            self._call_due(anyio.current_time())

    def _call_due(self, now: float) -> None:
        """If too many calls are due, `run` makes the others after other tasks have run."""
        for _ in range(_CALLS_IN_A_SLICE):
            if not (heap := self._earliest_heap()) or heap[0][0] > now:
                break
            _, alarm = heapq.heappop(heap)
            if (callback := self._callbacks.pop(alarm, None)) is not None:
                callback()

    def _earliest_heap(self) -> list[tuple[float, Alarm]]:
        new, old = self._heap, self._old_heap
        return old if old and (not new or old[0] < new[0]) else new


class _DeadlineOwner(Protocol):
    def on_timeout(self) -> None: ...

    def on_pause(self) -> None: ...


class Deadline:
    """The timeout of an actor's turns.

    A turn only sets the number `at`, and the alarm is armed when the turn first suspends. One alarm
    serves many turns: if it fires before the current turn is due, it is scheduled again.
    """

    __slots__ = ("at", "alarm_at", "_alarm", "_remaining", "_timers", "_loop", "_owner")

    def __init__(self, timers: Timers, loop: Loop, owner: _DeadlineOwner) -> None:
        self.at = self.alarm_at = math.inf
        self._alarm: Alarm | None = None
        self._remaining: float | None = None
        self._timers, self._loop, self._owner = timers, loop, owner

    def arm(self) -> None:
        """Call this after setting `at` to a time before `alarm_at`."""
        self.disarm()
        self.alarm_at = self.at
        self._alarm = self._timers.call_at(self.at, self._on_alarm)

    def disarm(self) -> None:
        if self._alarm is not None:
            self._timers.cancel(self._alarm)
        self._alarm, self.alarm_at = None, math.inf

    def time_left(self) -> float:
        return self.at - self._loop.time()

    def pause(self) -> None:
        if self._remaining is None:
            self._remaining, self.at = self.time_left(), math.inf
            self._owner.on_pause()

    def resume(self) -> None:
        if self._remaining is not None:
            if self.at == math.inf:  # Otherwise another turn has begun since the pause.
                self.at = self._loop.time() + self._remaining
            self._remaining = None
            if self.at < self.alarm_at:
                self.arm()

    def _on_alarm(self) -> None:
        self._alarm, self.alarm_at = None, math.inf
        if self.at <= self._loop.time():
            self._owner.on_timeout()
        elif self.at < math.inf:
            self.arm()
