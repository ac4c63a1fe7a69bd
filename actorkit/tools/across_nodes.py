"""The part of a named rate limit that a cluster shares. Its times are since the epoch."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import anyio

from ..durable import Transport
from .allowance import SLACK, Terms

Shared = dict[str, Any]

_SLICES = 100
_LOOK_AGAIN = 1.0


class SharedAllowance:
    """Uses are counted by slices of the window, each as if it came at the end of its slice,
    and after the commit that counts it.
    """

    def __init__(self, cluster: Transport, owner: str, terms: Terms, now: Callable[[], float]):
        self.cluster, self._owner, self._terms, self._now = cluster, owner, terms, now
        self._line = anyio.Lock(fast_acquire=True)

    async def take(self, weight: int) -> None:
        ready = math.inf

        def take(shared: Shared) -> Shared | None:
            nonlocal ready
            ready = self._ready_at(shared, weight) - self._now()
            return self._weighed(shared, weight) if ready <= 0 else None

        async with self._line:
            while True:
                await self.cluster.update(self._owner, take)
                if ready <= 0:
                    return
                await anyio.sleep(min(ready, _LOOK_AGAIN))

    async def amend(self, weight: int, quiet: float) -> None:
        """Count more or less than was taken, and hold back all for `quiet` seconds."""

        def amend(shared: Shared) -> Shared:
            held = max(shared.get("held_until", 0), self._now() + quiet if quiet else 0)
            return self._weighed(shared, weight) | {"held_until": held}

        await self.cluster.update(self._owner, amend)

    async def release(self) -> None:
        await self.cluster.update(self._owner, lambda shared: shared | {"held_until": 0})

    def _ready_at(self, shared: Shared, weight: int) -> float:
        (amount, per, burst), ready = self._terms, shared.get("held_until", 0)
        if burst is not None:
            return float(max(ready, shared.get("full_at", 0) - (burst - weight) * per / amount))
        uses = self._uses_in(shared)
        over = sum(each for _, each in uses) + weight - amount
        for time, each in uses:
            if over > 0:
                ready, over = max(ready, time + per), over - each
        return float(ready)

    def _weighed(self, shared: Shared, weight: int) -> Shared:
        (amount, per, burst), now = self._terms, self._now()
        if burst is not None:
            return shared | {"full_at": max(shared.get("full_at", 0), now) + weight * per / amount}
        uses, time = (
            dict(self._uses_in(shared)),
            math.ceil((now + 2 * SLACK) * _SLICES / per) * per / _SLICES,
        )
        # What is given back comes off the oldest slices, so that no window is undercounted later.
        for old in list(uses) if weight < 0 else ():
            part = min(uses[old], -weight)
            uses[old], weight = uses[old] - part, weight + part
        uses[time] = uses.get(time, 0) + max(weight, 0)
        return shared | {"uses": sorted(each for each in uses.items() if each[1])}

    def _uses_in(self, shared: Shared) -> list[tuple[float, int]]:
        since = self._now() - self._terms.per
        return [(time, weight) for time, weight in shared.get("uses", ()) if time > since]
