"""`why`, which explains a failed, killed or hanging run: its causes, its errors, and remedies."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import attrs

from ...trace import CALLS, SENDS, Source, Span, SpanFields, TraceRecords, open_trace
from .chains import CauseFinder, has_failed
from .excerpts import MAX_SPANS
from .patterns import stored_pattern
from .signatures import signature_in, signature_of
from .unfinished import Unfinished, UnfinishedRun

_MAX_SYMPTOMS = 50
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
    "logic": ("Fix the code: the traceback shows where, and a replay repeats it as a test.",),
    "deadlock": ("Release the semaphore before asking, or use tell for one link of the cycle.",),
    "killed": ("Its program died here. A durable turn goes on when the program starts again.",),
    "stopped": ("Spawn the actor first, or give its supervisor a larger restart budget.",),
}


class ChainLink(NamedTuple):
    """One link of an explanation's chain.

    Attributes:
        span: A turn, call or wait.
        how: How the span affected the previous link, such as "passed on its error".
    """

    span: Span
    how: str


class Symptom(NamedTuple):
    """A group of a run's errors that have the same signature.

    Attributes:
        signature: The error, without ids, numbers and quoted values.
        times: How often the error occurred in the run.
        follows: Whether the error follows from the root cause. Otherwise it is unrelated.
    """

    signature: str
    times: int
    follows: bool


@attrs.frozen
class Explanation:
    """Why a run failed or has not ended, as `why` returns it.

    Attributes:
        run: The id of the run.
        chain: The links from the failure to its root cause. Each link has a `span`, and a text
            `how` that says how the span affected the previous link.
        kind: The kind of the root cause, such as "timeout", "deadlock", "killed" or "hanging".
        signature: The root cause's error, without ids, numbers and quoted values.
        symptoms: The run's errors, in groups. Each group has a `signature`, the number of `times`
            that it occurred, and whether it `follows` from the root cause.
        remedies: Advice. Remedies that have worked before come first.
        state: "failed", "killed" if the run's program died, or "hanging" if the run has not ended.
            The last link of a killed or hanging run is the innermost span that was in progress.
        details: Sentences that say what was in progress, since when and at which line, whom it
            waits for, and whether a killed turn has resumed or will resume.
    """

    run: str
    chain: tuple[ChainLink, ...]
    kind: str
    signature: str
    symptoms: tuple[Symptom, ...]
    remedies: tuple[str, ...]
    state: str = "failed"
    details: tuple[str, ...] = ()

    @property
    def cause(self) -> Span:
        """The span of the root cause, which is the last link of `chain`."""
        return self.chain[-1].span


async def why(source: Source, run: str) -> Explanation | None:
    """Explain why a run failed, where it was killed, or why it has not ended.

    The explanation follows these links, across actors:

    - From an error, to the call or turn whose error it passed on or wrapped.
    - From a timeout, to what took up the time: a call, its failed attempts, the turn ahead in the
      mailbox, or the holder of a semaphore.
    - From `BreakerOpen`, to the call that opened the breaker, in whichever run.
    - From `ActorStopped`, to the crash of that actor, its parent or a sibling.
    - From an agent that got stuck, to the tool that kept failing.
    - From an error about a missing value, to a call that failed or returned nothing just before.
      This link is a guess.

    A run that handled its errors, as a pipeline handles those of its items, has not failed. Other
    runs are searched within 10,000 spans on each side. In a run of more than 10,000 spans, only the
    spans that ended last, the unfinished spans and any earlier crash are read. The explanation then
    says so, and counts only the errors of those spans.

    A run is "hanging" if a turn is still in progress, if a told message waits behind such a turn,
    or if a durable turn was suspended when its actor stopped. A run is "killed" if the program died
    during a turn, and that turn has not run again. In both cases, the chain leads to the innermost
    call in progress. It continues into another run if that call waits for a busy actor, or for the
    holder of a semaphore.

    A run that began in the last quarter of a second before a kill is not in the trace. If a program
    died on another machine, its runs are "hanging", with a remark that the program has gone silent.
    That lasts until the program starts again, or its node's lease is taken over.

    Args:
        source: A system, a store, or the path or URL of a store.
        run: The id of a run in the trace.

    Returns:
        The explanation, or None if the run succeeded, even if it had to be resumed after a kill.

    Raises:
        LookupError: The trace has no such run.
        StoreError: The store cannot be read.

    Cancelling the call changes nothing.
    """
    async with open_trace(source) as trace:
        found = await explain(trace._records, run)
    return None if found is None or found.state == "resumed" else found


async def explain(records: TraceRecords, run: str) -> Explanation | None:
    """Like `why`, but a run that succeeded after a kill is explained too, as "resumed"."""
    finder = CauseFinder(records)
    chain = await finder.chain_of(run)
    unfinished = await UnfinishedRun(records, finder).explain(run)
    if chain:
        cause, state = chain[-1].span, "failed"
        kind = _kind_of(cause, is_slow=chain[-1].deadline is not None)
        signature, remedies = signature_in(cause), _remedies_for(cause, kind)
    elif unfinished is not None:
        chain, state = unfinished.chain, unfinished.state
        kind = "hanging" if state == "hanging" else "killed"
        problem = "it has not ended" if state == "hanging" else "its program was killed"
        signature = signature_of(chain[-1].span["name"], problem)
        remedies = _remedies_for_unfinished(unfinished)
    else:
        return None
    details = list(unfinished.details if unfinished else ())
    if run in finder.partly_read:
        details.append(f"This is based on about the last {MAX_SPANS:,} spans of a longer run.")
    linked = {signature_in(link.span) for link in chain}
    counts = Counter(signature_in(it) for it in await finder.spans_of(run) if has_failed(it))
    symptoms = (Symptom(it, count, it in linked) for it, count in counts.most_common(_MAX_SYMPTOMS))
    known = await stored_pattern(records.reader, signature)
    proven = [
        f"Adaptive's remedy {name} has helped {it.worked} of {it.tried} times."
        for name, it in (known.remedies.items() if known else ())
        if it.worked
    ]
    return Explanation(
        run,
        tuple(ChainLink(records.to_span(link.span), link.how) for link in chain),
        kind,
        signature,
        tuple(symptoms),
        (*proven, *remedies),
        state,
        tuple(details),
    )


def _kind_of(cause: SpanFields, is_slow: bool) -> str:
    error = cause.get("error", "")
    if error.startswith("Deadlock"):
        return "deadlock"
    if cause.get("outcome") == "killed":
        return "killed"
    if "failure" in cause and not error.startswith("ActorStopped"):
        return str(cause["failure"])
    return "timeout" if is_slow else "stopped"


def _remedies_for(cause: SpanFields, kind: str) -> tuple[str, ...]:
    if cause["kind"] == "wait":
        return (f"Send the signal {cause['name']} that it waits for: see `actorkit tree`.",)
    return _REMEDIES[kind]


def _remedies_for_unfinished(unfinished: Unfinished) -> tuple[str, ...]:
    first, cause = unfinished.chain[0].span, unfinished.chain[-1].span
    if unfinished.state != "hanging":
        remedies = ["Find out what ended the process: a deploy, a signal or a lack of memory."]
        if cause["kind"] == "tool":
            remedies.append(f"Check whether {cause['name']} took effect before the program died.")
        if first["kind"] in CALLS:
            remedies.append("If it is a stage of a durable pipeline, run the pipeline again.")
        elif not unfinished.is_durable:
            remedies.append("Send the message again. Only a durable actor's turn survives a kill.")
        elif unfinished.state == "killed":
            remedies.insert(0, "Start the program again. The durable turn then resumes.")
        return tuple(remedies)
    how = "Start the actor again, if it has stopped."
    if unfinished.is_member:
        how = f"{first['path']} is asleep. While its program runs, a signal or a message wakes it."
    restart = (how,) * (first["outcome"] == "suspended")
    if cause["kind"] == "wait":
        return (*_remedies_for(cause, "timeout"), *restart)
    if cause["kind"] in SENDS:
        return (*restart, f"See in `actorkit tree` why {cause['to']} does not take the message.")
    return restart or (f"Give {cause['name']} a timeout, so that it fails instead of hanging.",)
