"""Counts the calls of a rate limit on one node, queues waiting calls, and stores the count."""

from __future__ import annotations

import json
import math
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Sequence
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple

from supervisors.utils import Watchable

from ..base import Loop
from ..core import current_priority, logger
from ..store import Change, Record, Write, kinds
from .guard_state import GuardState, wait_for

if TYPE_CHECKING:
    from .cluster_rate_counter import ClusterRateCounter

SLACK = 0.05
"""A call begins shortly after its use is stored, so a restored use is dated this much later."""
_WARN_FROM_SECONDS = 60


class RateTerms(NamedTuple):
    amount: int
    per: float
    burst: int | None


class Reservation:
    __slots__ = ("time", "weight", "key")

    def __init__(self, time: float, weight: int, key: str = "") -> None:
        self.time, self.weight, self.key = time, weight, key


class RateCounter(GuardState):
    """A sliding window of recent uses or, if the limit has a burst, a token bucket."""

    def __init__(self, loop: Loop, title: str, terms: RateTerms) -> None:
        super().__init__(loop, title, terms)
        self.terms = terms
        self.held_until = -math.inf
        self.last_attempt: float | None = None
        self.last_success: float | None = None
        """Unlike the other times, `last_attempt` and `last_success` are seconds since the epoch."""
        self.queue: list[tuple[float, int, Watchable]] = []
        self._arrivals = count()
        self._uses: OrderedDict[Reservation, None] = OrderedDict()
        self._used = 0
        self._full_at = -math.inf
        self.shared: ClusterRateCounter | None = None

    def ready_at(self, weight: int) -> float:
        (amount, per, burst), now = self.terms, self.loop.time()
        if burst is not None:
            return max(self.held_until, self._full_at - (burst - weight) * per / amount)
        self._forget_before(now - per)
        ready, excess = self.held_until, self._used + weight - amount
        for use in self._uses:
            if excess <= 0:
                break
            ready, excess = max(ready, use.time + per), excess - use.weight
        return ready

    def available(self) -> int:
        (amount, per, burst), now = self.terms, self.loop.time()
        if self.ready_at(1) > now:
            return 0
        if burst is None:
            return amount - self._used
        return max(1, int(burst - max(self._full_at - now, 0) * amount / per))

    async def take(self, weight: int, *, first: bool) -> Reservation:
        """Wait for capacity and reserve it. A cancelled call reserves nothing.

        Calls are served by their turn's priority and then by arrival. `first` puts the call ahead.
        """
        if self.queue or self.ready_at(weight) > self.loop.time():
            await self._wait_in_queue(weight, -math.inf if first else -current_priority())
        use = Reservation(self.loop.time(), 0)
        if self.storage is not None:
            use.key = f"{self.storage.id[:8]}-{self.storage.new_key()}"
        if self.terms.burst is None:
            self._uses[use] = None
        self.set_weight(use, weight)
        return use

    def is_current(self, use: Reservation) -> bool:
        """Whether the reservation is recent enough for its call to begin."""
        (amount, per, burst), now = self.terms, self.loop.time()
        # Tokens expire soon. Otherwise calls that took them long ago could all begin at once.
        lifetime = per if burst is None else max(per / amount, 5 * SLACK)
        return self.held_until <= now < use.time + lifetime

    def move_to_now(self, use: Reservation) -> None:
        """This is safe for a current use: every window that then contains it has counted it."""
        use.time = self.loop.time()
        if use in self._uses:
            self._uses.move_to_end(use)

    def set_weight(self, use: Reservation, weight: int) -> None:
        (amount, per, burst), before = self.terms, use.weight
        use.weight, change = weight, weight - before
        if burst is not None:
            # Tokens that the bucket has refilled since this use must not be refunded as well.
            refilled = (self.loop.time() - use.time) * amount / per
            owed = change if change > 0 else max(change, min(refilled - before, 0))
            self._full_at = max(self._full_at, self.loop.time()) + owed * per / amount
        elif use in self._uses:
            self._used += change
            if not weight:
                del self._uses[use]
        elif change > 0:  # The use has left the window, so count only the extra weight, as of now.
            use.time, use.weight, self._uses[use] = self.loop.time(), change, None
            self._used += change
        if change < 0:
            self.wake_first()

    def hold(self, seconds: float) -> None:
        if (until := self.loop.time() + seconds) > self.held_until:
            self.held_until = until
            self.emit("rate_limit", "held", text := f"the server asked for {seconds:g} s of quiet")
            if seconds >= _WARN_FROM_SECONDS:
                logger.warning("%s: %s", self.title, text)

    def save(self, use: Reservation | None = None) -> Write | None:
        if not self.is_stored():
            return None
        changes: list[Change] = []
        if use is not None and use.key and self.terms.burst is None:
            time = self.to_epoch(use.time)
            data, expires = json.dumps([time, use.weight]), time + self.terms.per + SLACK
            record = Record(self.owner, kinds.USE, use.key, data, None, expires)
            changes.append(
                record if use.weight else kinds.delete_one(self.owner, kinds.USE, use.key)
            )
        head = {"last_attempt": self.last_attempt, "last_success": self.last_success}
        for name, time in (("held_until", self.held_until), ("full_at", self._full_at)):
            head[name] = self.to_epoch(time) if time > self.loop.time() else 0
        return self.write(head, max(self.held_until, self._full_at), *changes)

    def restore(self, head: dict[str, Any], uses: Sequence[Record]) -> None:
        self.held_until = max(self.held_until, self.from_epoch(head["held_until"]))
        self._full_at = max(self._full_at, self.from_epoch(head["full_at"]))
        self.last_attempt = self.last_attempt or head["last_attempt"]
        self.last_success = self.last_success or head["last_success"]
        merged, known = list(self._uses), {use.key for use in self._uses}
        for record in (each for each in uses if each.key not in known):
            time, weight = json.loads(record.data)
            time = min(self.from_epoch(time) + SLACK, self.loop.time())
            merged.append(Reservation(time, weight, record.key))
        self._uses = OrderedDict.fromkeys(sorted(merged, key=lambda use: use.time))
        self._used = sum(use.weight for use in merged)

    def _forget_before(self, time: float) -> None:
        while self._uses and (oldest := next(iter(self._uses))).time <= time:
            del self._uses[oldest]
            self._used -= oldest.weight

    async def _wait_in_queue(self, weight: int, rank: float) -> None:
        """Only the first waiter sets a timer, so a thousand waiters cost no more than one."""
        waiter = Watchable()
        insort(self.queue, entry := (rank, next(self._arrivals), waiter))
        try:
            while self.queue[0] is not entry or self.ready_at(weight) > self.loop.time():
                is_first = self.queue[0] is entry
                await wait_for(self.title, waiter, self.ready_at(weight) if is_first else math.inf)
        finally:
            del self.queue[bisect_left(self.queue, entry[:2])]
            self.wake_first()

    def wake_first(self) -> None:
        if self.queue:
            self.queue[0][2].notify()

    def has_waiters(self) -> bool:
        return bool(self.queue)
