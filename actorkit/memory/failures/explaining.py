from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import attrs

from ...trace import Fields, Source, Span, TraceRecords, open_trace
from .chains import Chains, has_failed
from .patterns import stored_pattern
from .signatures import signature_in

_MOST_SYMPTOMS = 50
_REMEDIES = {
    "timeout": (
        "Give it a longer timeout, if it is slow but ends.",
        "Give it a timeout of its own and Retry(on='timeout'), if it hangs now and then.",
    ),
    "rate_limit": (
        "Guard it with a RateLimit below the service's.",
        "Add Retry(on='rate_limit'), which waits as long as the service asks.",
    ),
    "permission": ("Check its key, its rights and its quota: trying again will not help.",),
    "invalid_input": (
        "Check the input before the call: trying again will not help.",
        "Declare the error in @handler(raises=...), so that it does not crash the actor.",
    ),
    "service": (
        "Add Retry(on='service') and a Breaker.",
        "Give it a fallback, or list alternatives in Adaptive(...).",
    ),
    "logic": ("Mend the code: the traceback shows where, and a replay repeats it as a test.",),
    "deadlock": ("Release the semaphore before asking, or use tell for one link of the cycle.",),
    "killed": ("Its program died here. A durable turn goes on when the program starts again.",),
    "stopped": ("Spawn the actor first, or give its supervisor a larger restart budget.",),
}


class Step(NamedTuple):
    span: Span
    how: str


class Symptom(NamedTuple):
    signature: str
    times: int
    follows: bool


@attrs.frozen
class Explanation:
    """`chain` leads from the failure to its `cause`: each link is a `span`, and `how` it bears on
    the one before. `symptoms` groups the run's errors: each has a `signature`, how many `times` it
    came, and whether it `follows` from the cause. Remedies that have worked before come first.
    """

    run: str
    chain: tuple[Step, ...]
    kind: str
    signature: str
    symptoms: tuple[Symptom, ...]
    remedies: tuple[str, ...]

    @property
    def cause(self) -> Span:
        return self.chain[-1].span


async def why(source: Source, run: str) -> Explanation | None:
    """Why a run failed, or has not ended. None if it went well."""
    async with open_trace(source) as trace:
        return await explain(trace._shelf, run)


async def explain(shelf: TraceRecords, run: str) -> Explanation | None:
    chains = Chains(shelf)
    if not (chain := await chains.of_run(run)):
        return None
    cause, linked = chain[-1].span, {signature_in(link.span) for link in chain}
    kind = _kind_of(cause, is_slow=chain[-1].until is not None)
    counts = Counter(signature_in(it) for it in await chains.spans_of(run) if has_failed(it))
    symptoms = (
        Symptom(it, count, it in linked) for it, count in counts.most_common(_MOST_SYMPTOMS)
    )
    known = await stored_pattern(shelf.reader, signature_in(cause))
    tried = {} if known is None else known.remedies
    proven = [
        f"{name} has helped {it.worked} of {it.tried} times."
        for name, it in tried.items()
        if it.worked
    ]
    return Explanation(
        run,
        tuple(Step(shelf.public(link.span), link.how) for link in chain),
        kind,
        signature_in(cause),
        tuple(symptoms),
        (*(f"Adaptive's remedy {it}" for it in proven), *_remedies_for(cause, kind)),
    )


def _kind_of(cause: Fields, is_slow: bool) -> str:
    error = cause.get("error", "")
    if error.startswith("Deadlock"):
        return "deadlock"
    if cause.get("outcome") == "killed":
        return "killed"
    if "failure" in cause and not error.startswith("ActorStopped"):
        return str(cause["failure"])
    return "timeout" if is_slow else "stopped"


def _remedies_for(cause: Fields, kind: str) -> tuple[str, ...]:
    if cause["kind"] == "wait":
        return (f"Send the signal {cause['name']} that it waits for: see `actorkit tree`.",)
    return _REMEDIES[kind]
