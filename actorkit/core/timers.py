"""One task that watches every deadline of a system: a cancel scope for each would be slow."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable

import anyio


class Alarm:
    __slots__ = ("callback",)

    def __init__(self, callback: Callable[[], None]) -> None:
        self.callback: Callable[[], None] | None = callback


class Timers:
    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Alarm]] = []
        self._order = itertools.count()
        self._cancelled = 0
        self._closed = False
        self._sleep = anyio.CancelScope()

    def call_at(self, when: float, callback: Callable[[], None]) -> Alarm:
        alarm = Alarm(callback)
        heapq.heappush(self._heap, (when, next(self._order), alarm))
        if when < self._sleep.deadline:
            self._sleep.cancel()
        return alarm

    def cancel(self, alarm: Alarm) -> None:
        if alarm.callback is None:
            return
        alarm.callback = None
        self._cancelled += 1
        if self._cancelled * 2 > len(self._heap):
            self._heap = [entry for entry in self._heap if entry[2].callback is not None]
            heapq.heapify(self._heap)
            self._cancelled = 0

    def close(self) -> None:
        self._closed = True
        self._sleep.cancel()

    async def run(self) -> None:
        while not self._closed:
            self._sleep = anyio.CancelScope(deadline=self._heap[0][0] if self._heap else math.inf)
            with self._sleep:
                await anyio.sleep_forever()
            self._ring(anyio.current_time())

    def _ring(self, now: float) -> None:
        while self._heap and self._heap[0][0] <= now:
            alarm = heapq.heappop(self._heap)[2]
            callback, alarm.callback = alarm.callback, None
            if callback is None:
                self._cancelled -= 1
            else:
                callback()
