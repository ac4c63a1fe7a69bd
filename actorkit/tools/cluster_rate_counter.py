"""Counts the calls of a named rate limit across a cluster. Times are seconds since the epoch."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypedDict

import anyio

from ..durable import Transport
from .rate_counter import SLACK, RateTerms

_SLICES = 100
_POLL_SECONDS = 1.0


class _SharedCount(TypedDict, total=False):
    held_until: float
    full_at: float
    uses: list[tuple[float, int]]


class ClusterRateCounter:
    """Keeps the count in one shared record, with the window divided into slices.

    Each use is dated at the end of its slice, and later than the commit that counts it.
    """

    def __init__(self, cluster: Transport, owner: str, terms: RateTerms, now: Callable[[], float]):
        self.cluster, self._owner, self._terms, self._now = cluster, owner, terms, now
        self._lock = anyio.Lock(fast_acquire=True)

    async def take(self, weight: int) -> None:
        ready = math.inf

        def take(shared: _SharedCount) -> _SharedCount | None:
            nonlocal ready
            ready = self._ready_at(shared, weight) - self._now()
            return self._with_weight(shared, weight) if ready <= 0 else None

        async with self._lock:
            while True:
                await self.cluster.update(self._owner, take)
                if ready <= 0:
                    return
                await anyio.sleep(min(ready, _POLL_SECONDS))

    async def adjust(self, weight: int, hold_seconds: float) -> None:
        """Add `weight`, which may be negative, and make all calls wait for `hold_seconds`."""

        def adjust(shared: _SharedCount) -> _SharedCount:
            held = max(
                shared.get("held_until", 0), self._now() + hold_seconds if hold_seconds else 0
            )
            return self._with_weight(shared, weight) | {"held_until": held}

        await self.cluster.update(self._owner, adjust)

    async def end_hold(self) -> None:
        await self.cluster.update(self._owner, lambda shared: shared | {"held_until": 0})

    def _ready_at(self, shared: _SharedCount, weight: int) -> float:
        (amount, per, burst), ready = self._terms, shared.get("held_until", 0)
        if burst is not None:
            return max(ready, shared.get("full_at", 0) - (burst - weight) * per / amount)
        uses = self._uses_in(shared)
        excess = sum(each for _, each in uses) + weight - amount
        for time, each in uses:
            if excess > 0:
                ready, excess = max(ready, time + per), excess - each
        return ready

    def _with_weight(self, shared: _SharedCount, weight: int) -> _SharedCount:
        (amount, per, burst), now = self._terms, self._now()
        if burst is not None:
            return shared | {"full_at": max(shared.get("full_at", 0), now) + weight * per / amount}
        uses = dict(self._uses_in(shared))
        time = math.ceil((now + 2 * SLACK) * _SLICES / per) * per / _SLICES
        # A refund is taken from the oldest slices, so that no later window is undercounted.
        for old in list(uses) if weight < 0 else ():
            part = min(uses[old], -weight)
            uses[old], weight = uses[old] - part, weight + part
        uses[time] = uses.get(time, 0) + max(weight, 0)
        return shared | {"uses": sorted(each for each in uses.items() if each[1])}

    def _uses_in(self, shared: _SharedCount) -> list[tuple[float, int]]:
        since = self._now() - self._terms.per
        return [(time, weight) for time, weight in shared.get("uses", ()) if time > since]
