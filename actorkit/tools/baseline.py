"""The baseline guard, which reports when a tool becomes slower or fails more than usual."""

from __future__ import annotations

import math
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Sequence
from statistics import median
from typing import Any

import attrs

from ..base import Loop
from ..core import logger
from ..store import Record
from .breaker import Breaker, BreakerOpen
from .guard import Admission, Permit
from .guard_state import GuardState, StatefulGate

_MAX_USUAL, _RECENT, _MIN_USUAL = 1000, 20, 50
# A slowdown of fewer seconds than this is noise, even if the call takes three times as long.
_NOISE_SECONDS = 0.05
_ERRORS_ABOVE_USUAL = 0.4

# How long a call took, and whether it failed.
Sample = tuple[float, bool]


@attrs.frozen
class BaselineStatus:
    """Statistics of at most the last 1,020 calls.

    The percentiles cover only successful calls, and are None if there are no such calls.

    Attributes:
        calls: The number of calls that the statistics cover.
        error_rate: The share of those calls that failed, from 0 to 1.
        p50: The median duration, in seconds.
        p95: The 95th percentile of the duration.
        p99: The 99th percentile of the duration.
        anomaly: `"slow"`, `"errors"`, or None if the recent calls are normal.
    """

    calls: int
    error_rate: float
    p50: float | None
    p95: float | None
    p99: float | None
    anomaly: str | None


class Baseline(StatefulGate["_Samples"]):
    """A guard that learns a tool's usual duration and error rate, and reports anomalies.

    Give each tool its own baseline. It keeps the last 1,020 calls, and does not count cancelled
    calls. Once it has 70 calls, it compares the last 20 with the others, and emits an `anomaly`
    event when the verdict changes:

    - `errors`: The recent error rate is 40 percentage points above the usual rate.
    - `slow`: The recent median is over `slower` times the usual p95, and 50 ms above that p95.
    - `normal`: Neither is true any more.

    A lasting change becomes the new usual. A named baseline is stored at every twentieth call, so
    make it once, and not for each call.

    Args:
        slower: Recent calls are slow if their median is over this factor times the usual p95.
        trips: A breaker that an anomaly opens.
        name: With a name, the baseline keeps its samples in the system's store.

    Raises:
        TypeError: `trips` is not a `Breaker`.
        ValueError: `slower` is not above 1, or the name is invalid.
    """

    def __init__(
        self, *, slower: float = 3, trips: Breaker | None = None, name: str | None = None
    ) -> None:
        super().__init__("baseline", name)
        if not (isinstance(slower, int | float) and slower > 1):
            raise ValueError(f"{self._title}: slower must be a factor above 1, not {slower!r}")
        if not isinstance(trips, Breaker | None):
            raise TypeError(f"{self._title}: trips takes a Breaker, not {trips!r}")
        self._trips = trips
        self._slower = slower

    def __repr__(self) -> str:
        return f"<Baseline {self.name}>" if self.name else "<Baseline>"

    async def status(self) -> BaselineStatus:
        """Return the error rate, the percentiles of the duration, and the current anomaly.

        Returns:
            A record with `calls`, `error_rate`, `p50`, `p95`, `p99` and `anomaly`.

        Cancelling the call changes nothing.
        """
        samples = await self._state()
        calls = [*samples.usual, *samples.recent]
        times = sorted(seconds for seconds, failed in calls if not failed)
        p50, p95, p99 = (
            _percentile(times, share) if times else None for share in (0.5, 0.95, 0.99)
        )
        error_rate = 1 - len(times) / len(calls) if calls else 0
        return BaselineStatus(len(calls), error_rate, p50, p95, p99, samples.anomaly)

    def _new_state(self, loop: Loop) -> _Samples:
        return _Samples(loop, self._title, self._slower)

    async def _new_permit(self, admission: Admission | None) -> Permit:
        tool = None if admission is None else admission.tool
        return _BaselinePermit(self, await self._state(), tool)


def _percentile(ordered: Sequence[float], share: float) -> float:
    return ordered[math.ceil(share * len(ordered)) - 1]


class _Samples(GuardState):
    """Recent calls are compared with the usual calls. As they age, they become usual calls."""

    def __init__(self, loop: Loop, title: str, slower: float) -> None:
        super().__init__(loop, title, slower)
        self.usual: deque[Sample] = deque()
        self.recent: deque[Sample] = deque()
        self.anomaly: str | None = None
        self._slower = slower
        self._sorted_success_times: list[float] = []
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

    def find_anomaly(self) -> tuple[str, str] | None:
        """Return the kind and a description of the anomaly in the recent calls, or None."""
        usual_rate = 1 - len(self._sorted_success_times) / len(self.usual)
        times = [seconds for seconds, failed in self.recent if not failed]
        if (rate := 1 - len(times) / len(self.recent)) >= usual_rate + _ERRORS_ABOVE_USUAL:
            return "errors", f"{rate:.0%} of its last calls failed, against {usual_rate:.0%}"
        if self._sorted_success_times and len(times) > _RECENT / 2:
            typical, p95 = median(times), _percentile(self._sorted_success_times, 0.95)
            if typical > max(self._slower * p95, p95 + _NOISE_SECONDS):
                return "slow", f"its last calls took {typical:.3g} s, against a p95 of {p95:.3g} s"
        return None

    def clear_recent(self) -> None:
        """Make the recent calls usual, so that only new calls are judged after a cooldown."""
        while self.recent:
            self._make_usual(self.recent.popleft())

    def has_enough(self) -> bool:
        return len(self.usual) >= _MIN_USUAL and len(self.recent) == _RECENT

    def restore(self, head: dict[str, Any], uses: Sequence[Record]) -> None:
        if not self.usual:
            for seconds, failed in head["samples"]:
                self._make_usual((seconds, failed))

    def _make_usual(self, sample: Sample) -> None:
        self.usual.append(sample)
        if not sample[1]:
            insort(self._sorted_success_times, sample[0])
        if len(self.usual) > _MAX_USUAL:
            seconds, failed = self.usual.popleft()
            if not failed:
                del self._sorted_success_times[bisect_left(self._sorted_success_times, seconds)]


class _BaselinePermit(Permit):
    def __init__(self, baseline: Baseline, samples: _Samples, tool: str | None) -> None:
        super().__init__(baseline)
        self._samples, self._trips, self._subject = samples, baseline._trips, tool or samples.title
        self._began, self._trip_reason = 0.0, ""

    def begin(self) -> None:
        super().begin()
        self._began = self._samples.loop.time()

    def record_outcome(self, error: BaseException | None) -> None:
        samples = self._samples
        if isinstance(error, BreakerOpen) or not isinstance(error, Exception | None):
            return
        samples.add((samples.loop.time() - self._began, error is not None))
        if not samples.has_enough():
            return
        anomaly, text = samples.find_anomaly() or (None, "it is back to normal")
        if anomaly != samples.anomaly:
            samples.anomaly = anomaly
            logger.warning("%s: %s", self._subject, text)
            samples.emit("anomaly", anomaly or "normal", f"{self._subject}: {text}")
        if anomaly is not None and self._trips is not None:
            samples.clear_recent()
            self._trip_reason = f"{self._subject}: {text}"

    async def release(self) -> None:
        if self._trips is not None and self._trip_reason:
            await self._trips.trip(self._trip_reason)
