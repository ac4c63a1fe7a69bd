"""The timeout of an actor's turns."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from .timers import Alarm

if TYPE_CHECKING:
    from .turns import Turns


class Deadline:
    """Beginning a turn only stores a number. One alarm serves many turns: if it rings before the
    turn of the moment is due, it is set again.
    """

    __slots__ = ("at", "alarm_at", "_alarm", "_remaining", "_runtime", "_turns")

    def __init__(self, turns: Turns) -> None:
        self.at = self.alarm_at = math.inf
        self._alarm: Alarm | None = None
        self._remaining: float | None = None
        self._runtime = turns.runtime
        self._turns = turns

    def arm(self) -> None:
        """Call when `at` has been set earlier than `alarm_at`."""
        self.disarm()
        self.alarm_at = self.at
        self._alarm = self._runtime.timers.call_at(self.at, self._ring)

    def disarm(self) -> None:
        if self._alarm is not None:
            self._runtime.timers.cancel(self._alarm)
        self._alarm, self.alarm_at = None, math.inf

    def time_left(self) -> float:
        return self.at - self._runtime.loop.time()

    def pause(self) -> None:
        if self._remaining is None:
            self._remaining, self.at = self.at - self._runtime.loop.time(), math.inf
            self._turns.on_pause()

    def resume(self) -> None:
        if self._remaining is not None:
            if self.at == math.inf:  # Otherwise another turn has begun since.
                self.at = self._runtime.loop.time() + self._remaining
            self._remaining = None
            if self.at < self.alarm_at:
                self.arm()

    def _ring(self) -> None:
        self._alarm, self.alarm_at = None, math.inf
        if self.at <= self._runtime.loop.time():
            self._turns.time_out()
        elif self.at < math.inf:
            self.arm()
