"""The circuit breaker guard. Its state and its transitions are in `circuit.py`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Literal

import attrs

from supervisors import Backoff
from supervisors.utils import check_choice, check_count, check_seconds

from ..base import Loop, stored_as
from .circuit import BreakerRules, Circuit
from .classifier import KINDS, Diagnosed, Diagnosis, FailureKind, classify
from .guard import Admission, Permit, held_permits
from .guard_state import Availability, StatefulGate, wait_for

_POLL_SECONDS = 0.5
_NOT_THE_CALLERS_FAULT = tuple(kind for kind in KINDS if kind != "invalid_input")


@stored_as("actorkit.tools.breaker.BreakerOpen")
class BreakerOpen(Diagnosed):
    """The call was not made, because one of its breakers is open.

    Attributes:
        retry_at: When the breaker will allow a trial call, in seconds since the epoch. A job waits
            until then.
    """

    def __init__(self, text: str, retry_at: float = 0, retry_after: float = 0) -> None:
        super().__init__(text)
        self.retry_at = retry_at
        self._diagnosis = Diagnosis("service", retry_after or None)


@attrs.frozen
class BreakerStatus:
    """The state of a breaker, as `Breaker.status` returns it.

    Attributes:
        state: `"closed"` if calls pass, `"open"` during the cooldown, and `"trial"` after it.
        failures: The number of failures in a row.
        reason: Why the breaker opened, or None if it is closed.
        retry_at: When the cooldown ends, in seconds since the epoch, or None if it is closed.
    """

    state: Literal["closed", "open", "trial"]
    failures: int
    reason: str | None
    retry_at: float | None


class Breaker(StatefulGate[Circuit]):
    """A guard that stops calls to a failing service, and later lets one trial call through.

    The breaker closes if the trial succeeds, and opens again if it fails. A retry that arrives
    during the trial waits for its outcome. A cancelled call counts as neither a success nor a
    failure.

    Two failures open the breaker at once. The first is an error that asks for a wait, whatever its
    kind: the breaker then stays open for that long. The second is a refused permission after a rate
    limit with no success between them, which is how a ban begins.

    List it in a tool's `guards`, or use it with `async with`. It may be made at module level. A
    named breaker keeps its state in the store of the first system that uses it, until 30 days after
    the state last mattered. In that store, all breakers with the same name are one breaker, and
    must have the same settings.

    Args:
        failures: The number of failures in a row that opens the breaker.
        cooldown: The seconds from opening to the trial. A `Backoff` grows with each failed trial.
        when_open: Whether a call raises `BreakerOpen` (`"fail"`) or waits while the breaker is
            open.
        on: The kinds of failure that count. The default is every kind except `"invalid_input"`.
        name: With a name, the breaker keeps its state in the system's store.

    Raises:
        ValueError: An option is invalid.
    """

    def __init__(
        self,
        *,
        failures: int = 5,
        cooldown: float | Backoff = 30,
        when_open: Literal["fail", "wait"] = "fail",
        on: Iterable[FailureKind] = _NOT_THE_CALLERS_FAULT,
        name: str | None = None,
    ) -> None:
        super().__init__("breaker", name)
        check_count(f"{self._title}: failures", failures)
        check_choice(f"{self._title}: when_open", when_open, ("fail", "wait"))
        if not isinstance(cooldown, Backoff):
            check_seconds(f"{self._title}: cooldown", cooldown)
            cooldown = Backoff(cooldown, cooldown, jitter=0)
        kinds = (on,) if isinstance(on, str) else tuple(on)
        for kind in kinds:
            check_choice(f"{self._title}: on", kind, KINDS)
        self._rules = BreakerRules(failures, cooldown, frozenset(kinds))
        self._waits_when_open = when_open == "wait"

    def __repr__(self) -> str:
        return f"<Breaker {self.name}>" if self.name else "<Breaker>"

    async def status(self) -> BreakerStatus:
        """Return the state, the failures in a row, and why and until when the breaker is open.

        In the state `"trial"`, the cooldown is over and the next call decides whether it closes.

        Returns:
            A record with `state`, `failures`, `reason` and `retry_at`.

        Cancelling the call changes nothing.
        """
        circuit = await self._state()
        if (until := circuit.open_until) is None:
            return BreakerStatus("closed", circuit.failures, None, None)
        state: Literal["open", "trial"] = "open" if until > circuit.loop.time() else "trial"
        return BreakerStatus(state, circuit.failures, circuit.reason, circuit.to_epoch(until))

    async def trip(self, reason: str) -> None:
        """Open the breaker for its cooldown.

        Args:
            reason: A text that is shown in errors, events and the log.

        If the call is cancelled, the breaker may already be open.
        """
        circuit = await self._state()
        circuit.open(reason)
        await circuit.save()

    async def reset(self) -> None:
        """Close the breaker, even if the server has asked for a longer wait.

        If the call is cancelled, the breaker may already be closed.
        """
        circuit = await self._state()
        circuit.close()
        await circuit.save()

    def _new_state(self, loop: Loop) -> Circuit:
        return Circuit(loop, self._title, self._rules)

    async def _availability_probe(self) -> Callable[[], Availability]:
        circuit = await self._state()
        return lambda: Availability(circuit.ready_at(), not self._waits_when_open)

    async def _new_permit(self, admission: Admission | None) -> Permit:
        is_retry = admission is not None and admission.is_retry
        return _BreakerPermit(self, await self._state(), is_retry)


def open_error(
    circuit: Circuit, cls: type[BreakerOpen] = BreakerOpen, prefix: str = ""
) -> BreakerOpen:
    wait = max(circuit.ready_at() - circuit.loop.time(), 0) if circuit.trial is None else 0
    when = f"for {round(wait, 1):g} s more" if circuit.trial is None else "until its trial ends"
    text = f"{prefix}{circuit.title} is open {when}: {circuit.reason}"
    return cls(text, circuit.loop.now() + wait, wait)


class _BreakerPermit(Permit):
    """The first call to begin is the trial, so a call that awaits a later guard blocks nobody."""

    def __init__(self, breaker: Breaker, circuit: Circuit, is_retry: bool) -> None:
        super().__init__(breaker)
        self._circuit = circuit
        self._waits_when_open = breaker._waits_when_open
        self._is_retry = is_retry
        self._generation = 0
        self._has_changed = False

    def is_valid(self) -> bool:
        circuit = self._circuit
        is_unclaimed = (
            circuit.open_until is not None
            and circuit.trial is None
            and not circuit.has_claimed_trial
        )
        return allows_call(circuit) and not (is_unclaimed and circuit.cluster is not None)

    async def renew(self) -> None:
        circuit, cluster = self._circuit, self._circuit.cluster
        if cluster is not None and allows_call(circuit):
            return await circuit.claim_trial(cluster)
        # Retries that were given the same time arrive together. One becomes the trial, and the
        # others wait for its outcome instead of failing.
        if not (self._waits_when_open or (self._is_retry and circuit.trial is not None)):
            raise open_error(circuit)
        next_poll = math.inf if cluster is None else circuit.loop.time() + _POLL_SECONDS
        await wait_for(circuit.title, circuit, min(circuit.ready_at(), next_poll))
        await circuit.refresh()

    def begin(self) -> None:
        super().begin()
        circuit = self._circuit
        self._generation = circuit.generation
        if circuit.open_until is not None and circuit.trial is None:
            circuit.trial = self

    def record_outcome(self, error: BaseException | None) -> None:
        circuit = self._circuit
        before, is_current = circuit.head(), self._generation == circuit.generation
        if circuit.trial is self:
            circuit.trial = None
            circuit.notify()
        if error is None and is_current:
            circuit.close()
        elif isinstance(error, Exception) and not isinstance(error, BreakerOpen):
            circuit.record_failure(classify(error), type(error).__name__, is_current=is_current)
        self._has_changed = circuit.head() != before

    async def release(self) -> None:
        if self._has_changed:
            await self._circuit.save()


def allows_call(circuit: Circuit) -> bool:
    """Whether the caller may pass. Tools that the trial calls count as part of the trial."""
    return circuit.ready_at() <= circuit.loop.time() or circuit.trial in held_permits.get()
