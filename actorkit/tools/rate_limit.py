"""The rate limit guard. The counting is in `rate_counter.py`."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Self

import attrs

from supervisors.utils import check_count, check_seconds

from ..base import Loop, StoreError
from ..store import Write
from .breaker import BreakerOpen
from .classifier import classify
from .cluster_rate_counter import ClusterRateCounter
from .guard import Admission, Gate, Permit, current_admission, held_permits, pending_admission
from .guard_state import Availability, StatefulGate
from .rate_counter import SLACK, RateCounter, RateTerms, Reservation
from .responses import headers_of, wait_in_headers

Weight = int | Callable[..., int]


@attrs.frozen
class RateLimitStatus:
    """The state of a rate limit. All times are seconds since the epoch.

    Attributes:
        available: How many calls of weight 1 could begin now.
        waiting: How many calls are waiting.
        held_until: When the wait that the server asked for ends, or None if there is no such wait.
        last_attempt: When the latest call began, or None if no call has begun.
        last_success: When a call last succeeded, or None if no call has succeeded.
    """

    available: int
    waiting: int
    held_until: float | None
    last_attempt: float | None
    last_success: float | None


class RateLimit(StatefulGate[RateCounter]):
    """A guard that lets at most `amount` calls begin in any `per` seconds.

    Other calls wait, in the order of their turns' priority and then of their arrival. If an error
    asks for a wait, every caller waits.

    List it in a tool's `guards`, or use it with `async with`. It may be made at module level. A
    call that is cancelled while it waits uses none of the quota.

    A named limit keeps its state in the store of the first system that uses it. In that store, all
    rate limits with the same name are one limit, and must have the same settings. Each use is
    stored before the call begins, and a suspension is stored before the caller gets the error. The
    state is deleted 30 days after it last mattered.

    Args:
        amount: The number of calls, or their total weight, in one window.
        per: The length of the window in seconds.
        burst: Use a token bucket instead of a window. After an idle period this many calls may
            begin at once, and later calls are evenly spaced.
        name: With a name, the limit keeps its count in the system's store.

    Raises:
        ValueError: An option is invalid.
    """

    def __init__(
        self, amount: int, *, per: float, burst: int | None = None, name: str | None = None
    ) -> None:
        super().__init__("rate limit", name)
        check_count(f"{self._title}: amount", amount)
        check_seconds(f"{self._title}: per", per)
        if per == math.inf:
            raise ValueError(f"{self._title}: per must be finite")
        if burst is not None:
            check_count(f"{self._title}: burst", burst)
        self._terms = RateTerms(amount, per, burst)
        self._weight: Weight = 1

    def __repr__(self) -> str:
        terms = f"{self._terms.amount} per {self._terms.per:g} s"
        return f"<RateLimit {self.name}: {terms}>" if self.name else f"<RateLimit {terms}>"

    def weighted(self, weight: Weight) -> Self:
        """Return a guard that shares this limit, and counts each call as `weight`.

        Args:
            weight: A whole number, such as a number of tokens, or a function that computes the
                number from the tool's arguments.

        Returns:
            A guard to use in place of this limit.

        Raises:
            ValueError: The weight is negative, or more than the limit could ever allow.
        """
        if not callable(weight):
            self._checked_weight(weight)
        clone = copy.copy(self)
        clone._original, clone._weight = self, weight
        return clone

    def correct(self, weight: int) -> None:
        """Replace the weight of the current call with its actual weight, when the call ends.

        Call this in the guarded tool, which may run in a thread, or in the `async with` block.

        Args:
            weight: What the call really weighed, such as the tokens that a model has used.

        Raises:
            ValueError: The weight is not a whole number of at least 0.
            RuntimeError: This limit does not guard the caller, or the caller is a process tool.
        """
        check_count(f"{self._title}: weight", weight, least=0)
        self._current_permit("correct").actual_weight = weight

    def observe(self, response: object) -> None:
        """Make later calls wait, if a successful response says that the quota is used up.

        Call this in the guarded tool, which may run in a thread, or in the `async with` block. It
        takes effect when the call ends.

        Args:
            response: An HTTP response, or a mapping of its headers.

        Raises:
            RuntimeError: This limit does not guard the caller, or the caller is a process tool.
        """
        permit = self._current_permit("observe")
        now = permit.state.loop.now()
        requested_wait = wait_in_headers(headers_of(response), now, refused=False)
        permit.requested_wait = max(permit.requested_wait, requested_wait or 0)

    async def status(self) -> RateLimitStatus:
        """Return how many calls could begin now, how many wait, and the times of recent events.

        Returns:
            A record with `available`, `waiting`, `held_until`, `last_attempt` and `last_success`.

        Cancelling the call changes nothing.
        """
        state = await self._state()
        held = state.to_epoch(state.held_until) if state.held_until > state.loop.time() else None
        times = (held, state.last_attempt, state.last_success)
        return RateLimitStatus(state.available(), len(state.queue), *times)

    async def reset(self) -> None:
        """End a wait that the server asked for. The count of recent calls is kept.

        If the call is cancelled, the wait may already have ended.
        """
        state = await self._state()
        state.held_until = -math.inf
        state.wake_first()
        if (shared := _cluster_counter(state)) is not None:
            await shared.end_hold()
        if (write := state.save()) is not None:
            await write.wait()

    def _new_state(self, loop: Loop) -> RateCounter:
        return RateCounter(loop, self._title, self._terms)

    async def _availability_probe(self) -> Callable[[], Availability]:
        state, weight = await self._state(), self._weight_of_call(pending_admission())
        return lambda: Availability(state.ready_at(weight), False)

    async def _new_permit(self, admission: Admission | None) -> Permit:
        return _RateLimitPermit(
            self, await self._state(), self._weight_of_call(admission), admission
        )

    def _weight_of_call(self, admission: Admission | None) -> int:
        if not callable(self._weight):
            return self._weight
        if admission is None:
            raise TypeError(f"{self._title}: outside a tool's guards, a weight must be a number")
        args, kwargs = admission.arguments
        return self._checked_weight(self._weight(*args, **kwargs))

    def _checked_weight(self, weight: int) -> int:
        check_count(f"{self._title}: weight", weight, least=0)
        if weight > (maximum := self._terms.burst or self._terms.amount):
            raise ValueError(
                f"{self._title} allows {maximum} at most, so {weight} would wait for ever"
            )
        return weight

    def _current_permit(self, method: str) -> _RateLimitPermit:
        """The caller's innermost permit from this limit, or from a copy of this limit."""
        for permit in reversed(held_permits.get()):
            gate: Gate | None = permit.gate
            while isinstance(gate, RateLimit) and gate is not self:
                gate = gate._original
            if gate is self and isinstance(permit, _RateLimitPermit):
                return permit
        raise RuntimeError(
            f"{method} belongs in a tool that {self!r} guards (not in a process), or in its block"
        )


def held_rate_limits() -> list[RateLimit]:
    """The rate limits that guard the tool whose body calls this function."""
    admission, held = current_admission.get(), held_permits.get()
    own = (each for each in held if admission is not None and each in admission.permits)
    return [each.gate for each in own if isinstance(each.gate, RateLimit)]


def _cluster_counter(state: RateCounter) -> ClusterRateCounter | None:
    if (cluster := state.cluster) is None:
        return None
    if state.shared is None or state.shared.cluster is not cluster:
        state.shared = ClusterRateCounter(cluster, state.owner, state.terms, state.loop.now)
    return state.shared


class _RateLimitPermit(Permit):
    """A thread may call `correct` or `observe`, so both take effect later, in the event loop."""

    def __init__(
        self, limit: RateLimit, state: RateCounter, weight: int, admission: Admission | None
    ) -> None:
        super().__init__(limit)
        self.state = state
        self.actual_weight: int | None = None
        self.requested_wait = 0.0
        self._pending_write: Write | None = None
        self._weight = weight
        self._use: Reservation | None = None
        self._admission, self._counted_in_cluster_at = admission, -math.inf

    def is_valid(self) -> bool:
        return self._is_valid_locally() and not self._needs_the_cluster()

    def _needs_the_cluster(self) -> bool:
        """Count in the cluster last, since other nodes cannot know how long later guards take."""
        if self.state.cluster is None:
            return False
        is_last = self._admission is None or self in self._admission.permits
        return is_last and self.state.loop.time() > self._counted_in_cluster_at + SLACK

    def _is_valid_locally(self) -> bool:
        use, state = self._use, self.state
        if use is not None and not use.weight:
            return state.held_until <= state.loop.time()
        return use is not None and state.is_current(use)

    def can_renew_in_place(self) -> bool:
        """Renew in place unless the server has asked for a wait.

        A permit that started over would expire again while it queued for the same later guard.
        """
        return self.state.held_until <= self.state.loop.time()

    async def renew(self) -> None:
        if self._use and self._is_valid_locally() and (shared := _cluster_counter(self.state)):
            await shared.take(self._weight)
            self._counted_in_cluster_at = self.state.loop.time()
            return self.state.move_to_now(self._use)
        has_queued = self._give_back()
        self._use = await self.state.take(self._weight, first=has_queued)
        # Store the use before the request is sent. Otherwise a crash loop would escape the limit.
        if (write := self.state.save(self._use)) is not None:
            await write.wait()

    def begin(self) -> None:
        super().begin()
        state, use = self.state, self._use
        assert use is not None
        delay, state.last_attempt = state.loop.time() - use.time, state.loop.now()
        state.move_to_now(use)
        state.save(use if delay > SLACK else None)

    def record_outcome(self, error: BaseException | None) -> None:
        state, use, self._use = self.state, self._use, None
        assert use is not None
        if error is None:
            state.last_success = state.loop.now()
        elif isinstance(error, Exception) and not isinstance(error, BreakerOpen):
            self.requested_wait = max(self.requested_wait, classify(error).retry_after or 0)
        if self.actual_weight is not None:
            state.set_weight(use, self.actual_weight)
        if self.requested_wait:
            state.hold(self.requested_wait)
        write = state.save(None if self.actual_weight is None else use)
        self._pending_write = write if self.requested_wait or self.actual_weight else None

    async def release(self) -> None:
        self._give_back()
        if self._pending_write is not None:
            await self._pending_write.ended()
        extra_weight = 0 if self.actual_weight is None else self.actual_weight - self._weight
        if (extra_weight or self.requested_wait) and (shared := _cluster_counter(self.state)):
            with suppress(StoreError):  # The caller should still get the tool's own outcome.
                await shared.adjust(extra_weight, self.requested_wait)

    def _give_back(self) -> bool:
        use, self._use = self._use, None
        if use is not None:
            self.state.set_weight(use, 0)
            self.state.save(use)
        return use is not None
