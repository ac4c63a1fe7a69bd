"""One task that watches every deadline of a system: a cancel scope for each would be slow."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable
from typing import Any

import anyio

# When, a tie-breaker, and the callback, which is None once it has rung or been cancelled.
Alarm = list[Any]


class Timers:
    def __init__(self) -> None:
        self._heap: list[Alarm] = []
        self._order = itertools.count()
        self._cancelled = 0
        self._closed = False
        self._sleep = anyio.CancelScope()

    def call_at(self, when: float, callback: Callable[[], None]) -> Alarm:
        alarm = [when, next(self._order), callback]
        heapq.heappush(self._heap, alarm)
        if when < self._sleep.deadline:
            self._sleep.cancel()
        return alarm

    def cancel(self, alarm: Alarm) -> None:
        if alarm[2] is None:
            return
        alarm[2] = None
        self._cancelled += 1
        if self._cancelled * 2 > len(self._heap):
            self._heap = [alarm for alarm in self._heap if alarm[2] is not None]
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
            alarm = heapq.heappop(self._heap)
            callback, alarm[2] = alarm[2], None
            if callback is None:
                self._cancelled -= 1
            else:
                callback()
