"""The state of a breaker, and the rules by which it changes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import anyio

from supervisors import Backoff
from supervisors.lowlevel import backoff_seconds

from ..base import Loop, StoreError
from ..core import current_runtime, logger, system_random
from ..durable import Transport
from ..store import Record
from .classifier import Diagnosis
from .guard_state import GuardState


class Rules(NamedTuple):
    failures: int
    cooldown: Backoff
    kinds: frozenset[str]


class Circuit(GuardState):
    def __init__(self, loop: Loop, title: str, rules: Rules) -> None:
        super().__init__(loop, title, rules)
        self.failures = 0
        self.open_until: float | None = None
        self.reason = ""
        """It never holds an error's text, which might be secret."""
        self.trial: object = None
        self.era = 0
        """Counts openings and closings. A call that entered in an earlier one proves nothing."""
        self._rules = rules
        self._openings = 0
        self._was_limited = False
        self.may_try = False
        """In a cluster: the next trial is this node's."""
        self._known: dict[str, Any] = {}
        """The shared head, as this node last saw it."""
        self._sharing = anyio.Lock(fast_acquire=True)

    def ready_at(self) -> float:
        if self.open_until is None:
            return -math.inf
        return self.open_until if self.trial is None else math.inf

    def failed(self, diagnosis: Diagnosis, name: str, *, is_news: bool) -> None:
        kind, what = diagnosis.kind, f"{name} ({diagnosis.kind})"
        counts = is_news and kind in self._rules.kinds
        self.failures += counts
        if diagnosis.retry_after:
            self.open(f"{what} named a time", diagnosis.retry_after)
        elif counts and self.open_until is not None:
            self.open(f"its trial failed with {what}")
        elif counts and kind == "permission" and self._was_limited:
            self.open(f"{what} followed a rate limit")
        elif counts and self.failures >= self._rules.failures:
            self.open(f"{self.failures} failures in a row, the last {what}")
        self._was_limited = self._was_limited or (is_news and kind == "rate_limit")

    def open(self, reason: str, seconds: float | None = None) -> None:
        if seconds is None:
            seconds = backoff_seconds(self._rules.cooldown, self._openings, system_random())
            self._openings += 1
        until = self.loop.time() + seconds
        if self.open_until is not None and until <= self.open_until:
            return
        self.open_until, self.reason = until, reason
        self._new_era()
        logger.warning("%s is open for %g s: %s", self.title, round(seconds, 1), reason)
        self.emit("breaker", "open", reason)
        self._schedule_trial()

    def close(self) -> None:
        self.failures, self._openings, self._was_limited = 0, 0, False
        if self.open_until is not None:
            self.open_until, self.reason = None, ""
            self._new_era()
            self.emit("breaker", "closed")

    def head(self) -> dict[str, Any]:
        return {
            "failures": self.failures,
            "openings": self._openings,
            "was_limited": self._was_limited,
            "reason": self.reason,
            "open_until": self.open_until,
        }

    async def save(self) -> None:
        """If the store fails, the caller should still get the tool's own outcome."""
        until = self.open_until
        if (
            write := self.write(self._dated_head(), -math.inf if until is None else until)
        ) is not None:
            await write.ended()
        if (cluster := self.cluster) is not None:
            with suppress(StoreError):
                async with self._sharing:
                    own = self._dated_head()
                    self._adopt(await cluster.update(self.owner, partial(self._merged, own)))

    async def refresh(self) -> None:
        if (cluster := self.cluster) is not None:
            async with self._sharing:
                shared = await cluster.update(self.owner, lambda _: None)
                if shared != self._known and self.trial is None:
                    self._adopt(shared)

    async def claim_the_trial(self, cluster: Transport) -> None:
        """For the other nodes it stays open for one more cooldown."""
        mark = f"{system_random().getrandbits(64):x}"

        def claim(shared: dict[str, Any]) -> dict[str, Any] | None:
            until = self.loop.now() + self._rules.cooldown.initial
            return shared | {"open_until": until, "claim": mark} if shared == self._known else None

        async with self._sharing:
            shared = await cluster.update(self.owner, claim)
            if shared.get("claim") == mark:
                self._known, self.may_try = shared, True
            else:
                self._adopt(shared)

    def _dated_head(self) -> dict[str, Any]:
        return self.head() | {"open_until": self.open_until and self.to_epoch(self.open_until)}

    def _merged(self, own: dict[str, Any], shared: dict[str, Any]) -> dict[str, Any]:
        """If another node has written meanwhile, its failures count too, and its opening holds."""
        if shared == self._known or not shared:
            return own
        if (shared["open_until"] or 0) > (own["open_until"] or 0):
            return shared
        more = own["failures"] and max(shared["failures"] - self._known.get("failures", 0), 0)
        merged = own | {"failures": own["failures"] + more}
        if merged["failures"] >= self._rules.failures and own["open_until"] is None:
            until = self.loop.now() + self._rules.cooldown.initial
            merged |= {"open_until": until, "reason": f"{merged['failures']} failures in a row"}
        return merged

    def _adopt(self, shared: dict[str, Any]) -> None:
        self._known, self.may_try = shared, False
        if shared:
            self.failures, self._openings = shared["failures"], shared["openings"]
            self._was_limited, self.reason = shared["was_limited"], shared["reason"]
            until = shared["open_until"] and self.from_epoch(shared["open_until"])
            if (until is None) != (self.open_until is None):
                self._new_era()
            self.open_until = until

    def absorb(self, head: dict[str, Any], uses: Sequence[Record]) -> None:
        self.failures = max(self.failures, head["failures"])
        self._openings = max(self._openings, head["openings"])
        self._was_limited = self._was_limited or head["was_limited"]
        if head["open_until"] is not None:
            until = self.from_epoch(head["open_until"])
            if self.open_until is None or until > self.open_until:
                self.open_until, self.reason = until, head["reason"]
                self._new_era()
            self._schedule_trial()

    def _new_era(self) -> None:
        self.era += 1
        self.trial = None
        self.notify()

    def _schedule_trial(self) -> None:
        runtime, era = current_runtime.get(), self.era
        if (
            runtime is None
            or self.open_until is None
            or not (runtime.events.listeners or runtime.interceptor)
        ):
            return

        def announce() -> None:
            if self.era == era:
                runtime.events.emit("breaker", "", name=self.title, outcome="trial")

        runtime.timers.call_at(self.open_until, announce)
