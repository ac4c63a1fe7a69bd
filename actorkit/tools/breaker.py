from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Literal, Self

import attrs

from supervisors import Backoff
from supervisors.utils import check_choice, check_count, check_seconds

from ..base import stored_as
from .circuit import Circuit, Rules
from .classifier import KINDS, Diagnosed, Diagnosis, FailureKind, classify
from .gate import Entrance, Gate, Outlook, Pass, passes_held
from .guard_state import StatefulGuard, check_guard_name

_LOOK_AGAIN = 0.5
_NOT_THE_CALLERS_FAULT = tuple(kind for kind in KINDS if kind != "invalid_input")


@stored_as("actorkit.tools.breaker.BreakerOpen")
class BreakerOpen(Diagnosed):
    """The call was not made. `retry_at` is when a trial will be, in seconds since the epoch."""

    def __init__(self, text: str, retry_at: float = 0, retry_after: float = 0) -> None:
        super().__init__(text)
        self.retry_at = retry_at
        self._diagnosis = Diagnosis("service", retry_after or None)


@attrs.frozen
class BreakerStatus:
    state: Literal["closed", "open", "trial"]
    failures: int
    reason: str | None
    retry_at: float | None


class Breaker(Gate):
    """Opens after so many `failures` in a row, and after `cooldown` lets one trial through.

    It opens at once for an error that names a time, and stays open until then; and for a refused
    permission after a rate limit, which is how a ban begins. Apart from a named time, only the
    kinds of failure in `on` count. With a `name`, it keeps its state in the store.
    """

    _serves_keys = True

    def __init__(
        self,
        *,
        failures: int = 5,
        cooldown: float | Backoff = 30,
        when_open: Literal["fail", "wait"] = "fail",
        on: Iterable[FailureKind] = _NOT_THE_CALLERS_FAULT,
        name: str | None = None,
    ) -> None:
        check_guard_name(name)
        self.name = name
        self._title = title = "a breaker" if name is None else f"the breaker {name}"
        check_count(f"{title}: failures", failures)
        check_choice(f"{title}: when_open", when_open, ("fail", "wait"))
        if not isinstance(cooldown, Backoff):
            check_seconds(f"{title}: cooldown", cooldown)
            cooldown = Backoff(cooldown, cooldown, jitter=0)
        kinds = (on,) if isinstance(on, str) else tuple(on)
        for kind in kinds:
            check_choice(f"{title}: on", kind, KINDS)
        self._rules = Rules(failures, cooldown, frozenset(kinds))
        self._waits = when_open == "wait"
        self._keep_as(name)

    def __repr__(self) -> str:
        return f"<Breaker {self.name}>" if self.name else "<Breaker>"

    async def status(self) -> BreakerStatus:
        """In the state `trial`, its time is up and the next call decides."""
        circuit = await self._lasting.state()
        if (until := circuit.open_until) is None:
            return BreakerStatus("closed", circuit.failures, None, None)
        state: Literal["open", "trial"] = "open" if until > circuit.loop.time() else "trial"
        return BreakerStatus(state, circuit.failures, circuit.reason, circuit.to_epoch(until))

    async def trip(self, reason: str) -> None:
        """Open it for its cooldown."""
        circuit = await self._lasting.state()
        circuit.open(reason)
        await circuit.save()

    async def reset(self) -> None:
        """Close it, also in a suspension."""
        circuit = await self._lasting.state()
        circuit.close()
        await circuit.save()

    def _keep_as(self, name: str | None) -> None:
        make = partial(Circuit, title=self._title, rules=self._rules)
        self._lasting = StatefulGuard("breaker", name, make)

    def _for_key(self, label: str, id: str) -> Self:
        twin = copy.copy(self)
        twin._template, twin._title = self, f"{self._title} of {label}"
        twin._keep_as(self.name and f"{self.name}/{id}")
        return twin

    async def _outlook(self) -> Callable[[], Outlook]:
        circuit = await self._lasting.state()
        return lambda: Outlook(circuit.ready_at(), not self._waits)

    async def _new_pass(self, entrance: Entrance | None) -> Pass:
        is_retry = entrance is not None and entrance.is_retry
        return _Passage(self, await self._lasting.state(), is_retry)


def refusal(
    circuit: Circuit, cls: type[BreakerOpen] = BreakerOpen, prefix: str = ""
) -> BreakerOpen:
    wait = max(circuit.ready_at() - circuit.loop.time(), 0) if circuit.trial is None else 0
    when = f"for {round(wait, 1):g} s more" if circuit.trial is None else "until its trial ends"
    text = f"{prefix}{circuit.title} is open {when}: {circuit.reason}"
    return cls(text, circuit.loop.now() + wait, wait)


class _Passage(Pass):
    """The trial is whichever call begins first: one that waits for a later guard blocks nobody."""

    def __init__(self, breaker: Breaker, circuit: Circuit, is_retry: bool) -> None:
        super().__init__(breaker)
        self._circuit, self._waits, self._is_retry = circuit, breaker._waits, is_retry
        self._era = 0
        self._has_changed = False

    def is_good(self) -> bool:
        circuit = self._circuit
        is_unclaimed = (
            circuit.open_until is not None and circuit.trial is None and not circuit.may_try
        )
        return lets_in(circuit) and not (is_unclaimed and circuit.cluster is not None)

    async def renew(self) -> None:
        circuit, cluster = self._circuit, self._circuit.cluster
        if cluster is not None and lets_in(circuit):
            return await circuit.claim_the_trial(cluster)
        # Retries that were told the same time would otherwise all but one fail at their trial.
        if not (self._waits or (self._is_retry and circuit.trial is not None)):
            raise refusal(circuit)
        look_again = math.inf if cluster is None else circuit.loop.time() + _LOOK_AGAIN
        await circuit.wait(min(circuit.ready_at(), look_again))
        await circuit.refresh()

    def begin(self) -> None:
        super().begin()
        circuit = self._circuit
        self._era = circuit.era
        if circuit.open_until is not None and circuit.trial is None:
            circuit.trial = self

    def hear(self, error: BaseException | None) -> None:
        circuit = self._circuit
        before, is_news = circuit.head(), self._era == circuit.era
        if circuit.trial is self:
            circuit.trial = None
            circuit.notify()
        if error is None and is_news:
            circuit.close()
        elif isinstance(error, Exception) and not isinstance(error, BreakerOpen):
            circuit.failed(classify(error), type(error).__name__, is_news=is_news)
        self._has_changed = circuit.head() != before

    async def leave(self) -> None:
        if self._has_changed:
            await self._circuit.save()


def lets_in(circuit: Circuit) -> bool:
    """The tools that a trial calls are part of it."""
    return circuit.ready_at() <= circuit.loop.time() or circuit.trial in passes_held()
