from __future__ import annotations

import copy
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Self

import attrs

from supervisors.utils import check_count, check_seconds

from ..base import StoreError
from .across_nodes import SharedAllowance
from .allowance import SLACK, Allowance, Terms, Use
from .breaker import BreakerOpen
from .classifier import classify
from .gate import Entrance, Gate, Outlook, Pass, current_entrance, open_entrance, passes_held
from .guard_state import StatefulGuard, check_guard_name
from .replies import headers_of, wait_in_headers

if TYPE_CHECKING:
    from ..store import Write

Weight = int | Callable[..., int]


@attrs.frozen
class RateLimitStatus:
    """Times are seconds since the epoch."""

    available: int
    waiting: int
    held_until: float | None
    last_attempt: float | None
    last_success: float | None


class RateLimit(Gate):
    """Lets no more than `amount` calls begin in any `per` seconds; the others wait, by priority.

    With `burst`, that many may begin at once after a lull, and the rest come evenly. An error that
    asks for a wait holds back every caller. With a `name`, it keeps its count in the store.
    """

    _serves_keys = True

    def __init__(
        self, amount: int, *, per: float, burst: int | None = None, name: str | None = None
    ) -> None:
        check_guard_name(name)
        self.name = name
        self._title = "a rate limit" if name is None else f"the rate limit {name}"
        check_count(f"{self._title}: amount", amount)
        check_seconds(f"{self._title}: per", per)
        if per == math.inf:
            raise ValueError(f"{self._title}: per must be finite")
        if burst is not None:
            check_count(f"{self._title}: burst", burst)
        self._terms = Terms(amount, per, burst)
        self._weight: Weight = 1
        self._keep_as(name)

    def __repr__(self) -> str:
        terms = f"{self._terms.amount} per {self._terms.per:g} s"
        return f"<RateLimit {self.name}: {terms}>" if self.name else f"<RateLimit {terms}>"

    def weighted(self, weight: Weight) -> Self:
        """The same limit, for calls that count as `weight`: a number, such as of tokens, or a
        function that is given the tool's arguments.
        """
        if not callable(weight):
            self._check(weight)
        twin = copy.copy(self)
        twin._template, twin._weight = self, weight
        return twin

    def correct(self, weight: int) -> None:
        """In a guarded call, say what it really weighed."""
        check_count(f"{self._title}: weight", weight, least=0)
        self._admission("correct").true_weight = weight

    def observe(self, response: object) -> None:
        """In a guarded call, show it a response or its headers: they may say the quota is spent."""
        admission = self._admission("observe")
        now = admission.state.loop.now()
        asked = wait_in_headers(headers_of(response), now, refused=False)
        admission.asked = max(admission.asked, asked or 0)

    async def status(self) -> RateLimitStatus:
        state = await self._lasting.state()
        held = state.to_epoch(state.held_until) if state.held_until > state.loop.time() else None
        times = (held, state.last_attempt, state.last_success)
        return RateLimitStatus(state.available(), len(state.line), *times)

    async def reset(self) -> None:
        """End a wait that the server asked for. The count of recent calls stays."""
        state = await self._lasting.state()
        state.held_until = -math.inf
        state.wake_first()
        if (shared := _shared_part_of(state)) is not None:
            await shared.release()
        if (write := state.save()) is not None:
            await write.wait()

    def _keep_as(self, name: str | None) -> None:
        make = partial(Allowance, title=self._title, terms=self._terms)
        self._lasting = StatefulGuard("rate limit", name, make)

    def _for_key(self, label: str, id: str) -> Self:
        twin = copy.copy(self)
        twin._template = self
        twin._title = f"{self._title} of {label}"
        twin._keep_as(self.name and f"{self.name}/{id}")
        return twin

    async def _outlook(self) -> Callable[[], Outlook]:
        state, weight = await self._lasting.state(), self._weigh(open_entrance())
        return lambda: Outlook(state.ready_at(weight), False)

    async def _new_pass(self, entrance: Entrance | None) -> Pass:
        return _Admission(self, await self._lasting.state(), self._weigh(entrance), entrance)

    def _weigh(self, entrance: Entrance | None) -> int:
        if not callable(self._weight):
            return self._weight
        if entrance is None:
            raise TypeError(f"{self._title}: outside a tool's guards, a weight must be a number")
        args, kwargs = entrance.arguments
        return self._check(self._weight(*args, **kwargs))

    def _check(self, weight: int) -> int:
        check_count(f"{self._title}: weight", weight, least=0)
        if weight > (most := self._terms.burst or self._terms.amount):
            raise ValueError(
                f"{self._title} allows {most} at most, so {weight} would wait for ever"
            )
        return weight

    def _admission(self, verb: str) -> _Admission:
        admission = self._own_pass(verb)
        assert isinstance(admission, _Admission)
        return admission


def limits_held() -> list[RateLimit]:
    """Those that guard the tool whose body is the caller."""
    entrance, held = current_entrance.get(), passes_held()
    own = (each for each in held if entrance is not None and each in entrance.passes)
    return [each.gate for each in own if isinstance(each.gate, RateLimit)]


def _shared_part_of(state: Allowance) -> SharedAllowance | None:
    if (cluster := state.cluster) is None:
        return None
    if state.shared is None or state.shared.cluster is not cluster:
        state.shared = SharedAllowance(cluster, state.owner, state.terms, state.loop.now)
    shared: SharedAllowance = state.shared
    return shared


class _Admission(Pass):
    """A thread may correct it, so that only takes effect at its end, in the event loop."""

    def __init__(
        self, limit: RateLimit, state: Allowance, weight: int, entrance: Entrance | None
    ) -> None:
        super().__init__(limit)
        self.state = state
        self.true_weight: int | None = None
        self.asked = 0.0
        self._news: Write | None = None
        self._weight = weight
        self._use: Use | None = None
        self._entrance, self._shared_at = entrance, -math.inf

    def is_good(self) -> bool:
        return self._is_good_here() and not self._needs_the_cluster()

    def _needs_the_cluster(self) -> bool:
        """Only at the last moment, since other nodes cannot know how long later guards take."""
        if self.state.cluster is None:
            return False
        is_last = self._entrance is None or self in self._entrance.passes
        return is_last and self.state.loop.time() > self._shared_at + SLACK

    def _is_good_here(self) -> bool:
        use, state = self._use, self.state
        if use is not None and not use.weight:
            return state.held_until <= state.loop.time()
        return use is not None and state.is_current(use)

    def renews_in_place(self) -> bool:
        """If it is merely old. Starting over would make it old again in the same queue."""
        return self.state.held_until <= self.state.loop.time()

    async def renew(self) -> None:
        if self._use and self._is_good_here() and (shared := _shared_part_of(self.state)):
            await shared.take(self._weight)
            self._shared_at = self.state.loop.time()
            return self.state.move_to_now(self._use)
        had_a_turn = self._give_back()
        self._use = await self.state.take(self._weight, first=had_a_turn)
        # On disk before the request leaves, or a crash loop would be free.
        if (write := self.state.save(self._use)) is not None:
            await write.wait()

    def begin(self) -> None:
        super().begin()
        state, use = self.state, self._use
        assert use is not None
        delay, state.last_attempt = state.loop.time() - use.time, state.loop.now()
        state.move_to_now(use)
        state.save(use if delay > SLACK else None)

    def hear(self, error: BaseException | None) -> None:
        state, use, self._use = self.state, self._use, None
        assert use is not None
        if error is None:
            state.last_success = state.loop.now()
        elif isinstance(error, Exception) and not isinstance(error, BreakerOpen):
            self.asked = max(self.asked, classify(error).retry_after or 0)
        if self.true_weight is not None:
            state.weigh(use, self.true_weight)
        if self.asked:
            state.hold(self.asked)
        write = state.save(None if self.true_weight is None else use)
        self._news = write if self.asked or self.true_weight else None

    async def leave(self) -> None:
        self._give_back()
        if self._news is not None:
            await self._news.ended()
        more = 0 if self.true_weight is None else self.true_weight - self._weight
        if (more or self.asked) and (shared := _shared_part_of(self.state)) is not None:
            with suppress(StoreError):  # The caller should still get the tool's own outcome.
                await shared.amend(more, self.asked)

    def _give_back(self) -> bool:
        use, self._use = self._use, None
        if use is not None:
            self.state.weigh(use, 0)
            self.state.save(use)
        return use is not None
