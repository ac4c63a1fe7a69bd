"""The state of a breaker, the rules by which it changes, and how a cluster shares it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypedDict

import anyio

from supervisors import Backoff
from supervisors.lowlevel import backoff_seconds

from ..base import Loop, StoreError
from ..core import current_runtime, logger, system_random
from ..durable import Transport
from ..store import Record
from .classifier import Diagnosis
from .guard import Permit
from .guard_state import GuardState


class BreakerRules(NamedTuple):
    failures: int
    cooldown: Backoff
    kinds: frozenset[str]


class _SharedCircuit(TypedDict, total=False):
    """A circuit as the nodes of a cluster share it. It is empty until a node has saved it."""

    failures: int
    openings: int
    was_limited: bool
    reason: str
    open_until: float | None
    claim: str


class Circuit(GuardState):
    def __init__(self, loop: Loop, title: str, rules: BreakerRules) -> None:
        super().__init__(loop, title, rules)
        self.failures = 0
        self.open_until: float | None = None
        self.reason = ""
        """Why the circuit is open. It never contains an error's text, which might be secret."""
        self.trial: Permit | None = None
        self.generation = 0
        """Counts openings and closings. A call from an earlier generation is not counted."""
        self._rules = rules
        self._openings = 0
        self._was_limited = False
        self.has_claimed_trial = False
        self._last_shared: _SharedCircuit = {}
        self._cluster_lock = anyio.Lock(fast_acquire=True)

    def ready_at(self) -> float:
        if self.open_until is None:
            return -math.inf
        return self.open_until if self.trial is None else math.inf

    def record_failure(self, diagnosis: Diagnosis, name: str, *, is_current: bool) -> None:
        kind, what = diagnosis.kind, f"{name} ({diagnosis.kind})"
        counts = is_current and kind in self._rules.kinds
        self.failures += counts
        if diagnosis.retry_after:
            self.open(f"{what} named a time", diagnosis.retry_after)
        elif counts and self.open_until is not None:
            self.open(f"its trial failed with {what}")
        elif counts and kind == "permission" and self._was_limited:
            self.open(f"{what} followed a rate limit")
        elif counts and self.failures >= self._rules.failures:
            self.open(f"{self.failures} failures in a row, the last {what}")
        self._was_limited = self._was_limited or (is_current and kind == "rate_limit")

    def open(self, reason: str, seconds: float | None = None) -> None:
        if seconds is None:
            seconds = backoff_seconds(self._rules.cooldown, self._openings, system_random())
            self._openings += 1
        until = self.loop.time() + seconds
        if self.open_until is not None and until <= self.open_until:
            return
        self.open_until, self.reason = until, reason
        self._next_generation()
        logger.warning("%s is open for %g s: %s", self.title, round(seconds, 1), reason)
        self.emit("breaker", "open", reason)
        self._schedule_trial()

    def close(self) -> None:
        self.failures, self._openings, self._was_limited = 0, 0, False
        if self.open_until is not None:
            self.open_until, self.reason = None, ""
            self._next_generation()
            self.emit("breaker", "closed")

    def head(self) -> _SharedCircuit:
        return {
            "failures": self.failures,
            "openings": self._openings,
            "was_limited": self._was_limited,
            "reason": self.reason,
            "open_until": self.open_until,
        }

    async def save(self) -> None:
        """Store the state. Ignore a store's error, so the caller still gets the tool's outcome."""
        until = -math.inf if self.open_until is None else self.open_until
        if (write := self.write(self._stored_head(), until)) is not None:
            await write.ended()
        if (cluster := self.cluster) is not None:
            with suppress(StoreError):
                async with self._cluster_lock:
                    own = self._stored_head()
                    self._adopt(await cluster.update(self.owner, partial(self._merged, own)))

    async def refresh(self) -> None:
        if (cluster := self.cluster) is not None:
            async with self._cluster_lock:
                shared = await cluster.update(self.owner, lambda _: None)
                if shared != self._last_shared and self.trial is None:
                    self._adopt(shared)

    async def claim_trial(self, cluster: Transport) -> None:
        """Try to win the next trial. For other nodes, the circuit stays open one more cooldown."""
        token = f"{system_random().getrandbits(64):x}"

        def claim(shared: _SharedCircuit) -> _SharedCircuit | None:
            until = self.loop.now() + self._rules.cooldown.initial
            return (
                shared | {"open_until": until, "claim": token}
                if shared == self._last_shared
                else None
            )

        async with self._cluster_lock:
            shared = await cluster.update(self.owner, claim)
            if shared.get("claim") == token:
                self._last_shared, self.has_claimed_trial = shared, True
            else:
                self._adopt(shared)

    def _stored_head(self) -> _SharedCircuit:
        return self.head() | {"open_until": self.open_until and self.to_epoch(self.open_until)}

    def _merged(self, own: _SharedCircuit, shared: _SharedCircuit) -> _SharedCircuit:
        """If another node has written meanwhile, add its failures and keep the later opening."""
        if shared == self._last_shared or not shared:
            return own
        if (shared["open_until"] or 0) > (own["open_until"] or 0):
            return shared
        other_failures = own["failures"] and max(
            shared["failures"] - self._last_shared.get("failures", 0), 0
        )
        merged = own | {"failures": own["failures"] + other_failures}
        if merged["failures"] >= self._rules.failures and own["open_until"] is None:
            until = self.loop.now() + self._rules.cooldown.initial
            merged |= {"open_until": until, "reason": f"{merged['failures']} failures in a row"}
        return merged

    def _adopt(self, shared: _SharedCircuit) -> None:
        self._last_shared, self.has_claimed_trial = shared, False
        if shared:
            self.failures, self._openings = shared["failures"], shared["openings"]
            self._was_limited, self.reason = shared["was_limited"], shared["reason"]
            until = shared["open_until"] and self.from_epoch(shared["open_until"])
            if (until is None) != (self.open_until is None):
                self._next_generation()
            self.open_until = until

    def restore(self, head: dict[str, Any], uses: Sequence[Record]) -> None:
        self.failures = max(self.failures, head["failures"])
        self._openings = max(self._openings, head["openings"])
        self._was_limited = self._was_limited or head["was_limited"]
        if head["open_until"] is not None:
            until = self.from_epoch(head["open_until"])
            if self.open_until is None or until > self.open_until:
                self.open_until, self.reason = until, head["reason"]
                self._next_generation()
            self._schedule_trial()

    def _next_generation(self) -> None:
        self.generation += 1
        self.trial = None
        self.notify()

    def _schedule_trial(self) -> None:
        runtime, generation = current_runtime.get(), self.generation
        if (
            runtime is None
            or self.open_until is None
            or not (runtime.events.listeners or runtime.interceptor)
        ):
            return

        def announce() -> None:
            if self.generation == generation:
                runtime.events.emit("breaker", "", name=self.title, outcome="trial")

        runtime.timers.call_at(self.open_until, announce)
