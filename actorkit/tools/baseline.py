from __future__ import annotations

import math
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Sequence
from functools import partial
from statistics import median
from typing import Any

import attrs

from ..base import Loop
from ..core import logger
from ..store import Record
from .breaker import Breaker, BreakerOpen
from .gate import Entrance, Gate, Pass
from .guard_state import GuardState, StatefulGuard, check_guard_name

_USUAL, _RECENT, _FEWEST = 1000, 20, 50
# Below this, a call that takes three times as long is only noise.
_NOTICEABLE = 0.05
_ERRORS_ABOVE_USUAL = 0.4

# How long a call took, and whether it failed.
Sample = tuple[float, bool]


@attrs.frozen
class BaselineStatus:
    """Over the last 1,020 calls at most. The percentiles are of those that succeeded."""

    calls: int
    error_rate: float
    p50: float | None
    p95: float | None
    p99: float | None
    anomaly: str | None


class Baseline(Gate):
    """Learns how long one tool's calls take and how often they fail, and reports a break from it.

    A break is an `anomaly` event, and opens the breaker that it `trips`. With a `name`, what it has
    learned is kept in the store.
    """

    def __init__(
        self, *, slower: float = 3, trips: Breaker | None = None, name: str | None = None
    ) -> None:
        check_guard_name(name)
        self.name = name
        title = "a baseline" if name is None else f"the baseline {name}"
        if not (isinstance(slower, int | float) and slower > 1):
            raise ValueError(f"{title}: slower must be a factor above 1, not {slower!r}")
        if not isinstance(trips, Breaker | None):
            raise TypeError(f"{title}: trips takes a Breaker, not {trips!r}")
        self._trips = trips
        self._lasting = StatefulGuard(
            "baseline", name, partial(_Samples, title=title, slower=slower)
        )

    def __repr__(self) -> str:
        return f"<Baseline {self.name}>" if self.name else "<Baseline>"

    async def status(self) -> BaselineStatus:
        samples = await self._lasting.state()
        every = [*samples.usual, *samples.recent]
        times = sorted(seconds for seconds, failed in every if not failed)
        p50, p95, p99 = (
            _percentile(times, share) if times else None for share in (0.5, 0.95, 0.99)
        )
        error_rate = 1 - len(times) / len(every) if every else 0
        return BaselineStatus(len(every), error_rate, p50, p95, p99, samples.anomaly)

    async def _new_pass(self, entrance: Entrance | None) -> Pass:
        tool = None if entrance is None else entrance.tool
        return _Timing(self, await self._lasting.state(), self._trips, tool)


def _percentile(ordered: Sequence[float], share: float) -> float:
    return ordered[math.ceil(share * len(ordered)) - 1]


class _Samples(GuardState):
    """The recent calls are judged by the usual ones, and then join them."""

    def __init__(self, loop: Loop, title: str, slower: float) -> None:
        super().__init__(loop, title, slower)
        self.usual: deque[Sample] = deque()
        self.recent: deque[Sample] = deque()
        self.anomaly: str | None = None
        self._slower = slower
        self._times: list[float] = []
        """Of the usual calls that succeeded, in order."""
        self._count = 0

    def add(self, sample: Sample) -> None:
        self.recent.append(sample)
        if len(self.recent) > _RECENT:
            self._make_usual(self.recent.popleft())
        self._count += 1
        if self._count % _RECENT == 0 and self.is_stored():
            samples = [
                (round(seconds, 6), failed) for seconds, failed in (*self.usual, *self.recent)
            ]
            self.write({"samples": samples}, -math.inf)

    def judge(self) -> tuple[str, str] | None:
        """What is wrong with the recent calls, in a word and in a sentence."""
        usual_rate = 1 - len(self._times) / len(self.usual)
        times = [seconds for seconds, failed in self.recent if not failed]
        if (rate := 1 - len(times) / len(self.recent)) >= usual_rate + _ERRORS_ABOVE_USUAL:
            return "errors", f"{rate:.0%} of its last calls failed, against {usual_rate:.0%}"
        if self._times and len(times) > _RECENT / 2:
            typical, p95 = median(times), _percentile(self._times, 0.95)
            if typical > max(self._slower * p95, p95 + _NOTICEABLE):
                return "slow", f"its last calls took {typical:.3g} s, against a p95 of {p95:.3g} s"
        return None

    def start_afresh(self) -> None:
        """After a cooldown, only new calls are judged."""
        while self.recent:
            self._make_usual(self.recent.popleft())

    def can_judge(self) -> bool:
        return len(self.usual) >= _FEWEST and len(self.recent) == _RECENT

    def absorb(self, head: dict[str, Any], uses: Sequence[Record]) -> None:
        if not self.usual:
            for seconds, failed in head["samples"]:
                self._make_usual((seconds, failed))

    def _make_usual(self, sample: Sample) -> None:
        self.usual.append(sample)
        if not sample[1]:
            insort(self._times, sample[0])
        if len(self.usual) > _USUAL:
            seconds, failed = self.usual.popleft()
            if not failed:
                del self._times[bisect_left(self._times, seconds)]


class _Timing(Pass):
    def __init__(
        self, baseline: Baseline, samples: _Samples, trips: Breaker | None, tool: str | None
    ) -> None:
        super().__init__(baseline)
        self._samples, self._trips, self._subject = samples, trips, tool or samples.title
        self._began, self._reason = 0.0, ""

    def begin(self) -> None:
        super().begin()
        self._began = self._samples.loop.time()

    def hear(self, error: BaseException | None) -> None:
        samples = self._samples
        if isinstance(error, BreakerOpen) or not isinstance(error, Exception | None):
            return
        samples.add((samples.loop.time() - self._began, error is not None))
        if not samples.can_judge():
            return
        anomaly, text = samples.judge() or (None, "it is back to normal")
        if anomaly != samples.anomaly:
            samples.anomaly = anomaly
            logger.warning("%s: %s", self._subject, text)
            samples.emit("anomaly", anomaly or "normal", f"{self._subject}: {text}")
        if anomaly is not None and self._trips is not None:
            samples.start_afresh()
            self._reason = f"{self._subject}: {text}"

    async def leave(self) -> None:
        if self._trips is not None and self._reason:
            await self._trips.trip(self._reason)
