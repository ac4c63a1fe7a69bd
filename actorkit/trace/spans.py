"""The span and the run, and the order in which a run's spans are shown."""

from __future__ import annotations

from collections import defaultdict, deque
from typing import Any

import attrs

from ..values import ADDED_FIELD
from .values import untagged

SpanFields = dict[str, Any]
"""A span as it is stored. Fields that have no value are left out."""

CALLS = ("tool", "model")
SENDS = ("tell", "ask", "stream", "signal")
UNFINISHED = ("running", "killed")
_FAILURES_OF_A_RUN = ("dead_letter", "deadlock")


@attrs.frozen(kw_only=True)
class Span:
    """One turn, call, send, wait for a signal, failed attempt, or other `Event`.

    Secrets are masked in every text. A long input or output is replaced by a summary, except in a
    `Recording`.

    Attributes:
        id: Identifies the span.
        store: The id of the store. The other ids are unique only within that store.
        run: The id of the span's run, or None for an event outside any run.
        parent: The id of the span that caused this span.
        kind: "turn", "tool", "model", "attempt", "tell", "ask", "stream", "signal", "wait", or the
            kind of an event.
        path: The path of the actor or task.
        name: The name of the handler, tool, model or signal.
        to: For a send, the path of the receiver.
        start: When the span began, in seconds since the epoch.
        duration: The seconds that the span took, or has taken so far.
        outcome: How the span ended, such as "returned", "raised" or "cancelled". It is "running"
            for an unfinished span, or "killed" if the span's program died.
        input: The arguments or the request, as JSON data.
        output: The result, as JSON data.
        error: The type and text of the error, if there was one.
        failure: The error's kind of failure, such as "timeout".
        traceback: The error's traceback, without actorkit's own frames.
        input_tokens: The tokens that a model read.
        output_tokens: The tokens that a model wrote.
        cached_tokens: The input tokens that came from the provider's cache.
        cost: For a model call, the cost in US dollars, or None if the price is unknown.
        session: The id of the span's session.
        detail: Further facts, such as an agent's `budget`, a model's `provider`, the `reason` for a
            wait, and an event's `text`. It contains `recorded` if a durable turn ran again and took
            the call's result from its record.
    """

    id: str
    store: str
    """The id of the store. The other ids are unique only within that store."""
    run: str | None = None
    parent: str | None = None
    kind: str
    path: str
    name: str | None = None
    to: str | None = None
    start: float
    duration: float | None = None
    outcome: str | None = None
    input: Any = None
    output: Any = None
    error: str | None = None
    failure: str | None = None
    traceback: str | None = attrs.field(default=None, repr=False)
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cost: float | None = attrs.field(default=None, **ADDED_FIELD)
    session: str | None = None
    detail: dict[str, Any] = attrs.Factory(dict)


@attrs.frozen(kw_only=True)
class Run:
    """A message from outside the actors, with everything that it caused.

    A tool call outside any turn is also a run.

    Attributes:
        id: Identifies the run within its store.
        start: When the run began, in seconds since the epoch.
        duration: The seconds that the run's first span took. If that span was cut off and resumed,
            the time counts from its first attempt.
        path: The path of the actor that received the message.
        name: The name of the handler or tool.
        input: The message's arguments, as JSON data.
        outcome: The outcome of the first span, or "running" while any span is in progress.
        error: The error of the first span, if there was one.
        failed: Whether the first span failed, or the run led to a crash, a dead letter or a
            deadlock.
        spans: The number of spans.
        errors: The number of errors, including those that were handled.
        tokens: The input and output tokens of all the run's model calls.
        session: The id of the message's session.
    """

    id: str
    start: float
    duration: float | None
    path: str
    name: str
    input: Any
    outcome: str
    error: str | None
    failed: bool
    spans: int
    errors: int
    tokens: int
    session: str | None


_OWN = frozenset(attrs.fields_dict(Span))
_DETAILS: tuple[str, ...] = ("text", "budget", "provider", "recorded", "reason", "timer", "every")
_DETAILS += ("finish", "last_role", "cache_write_tokens", "reasoning_tokens", "otel")


def span_from(fields: SpanFields, store: str) -> Span:
    given = {name: value for name, value in fields.items() if name in _OWN}
    given |= {name: untagged(fields[name]) for name in ("input", "output") if name in fields}
    given["cost"] = None if fields.get("cost") is None else float(fields["cost"])
    given |= zip(
        ("input_tokens", "output_tokens", "cached_tokens"), fields.get("tokens", ()), strict=False
    )
    return Span(
        **given, store=store, detail={name: fields[name] for name in _DETAILS if name in fields}
    )


def fails_its_run(span: SpanFields) -> bool:
    if span["kind"] in _FAILURES_OF_A_RUN or span.get("outcome") in ("crashed", "undelivered"):
        return True
    return "parent" not in span and span.get("outcome") == "raised"


def in_causal_order(
    spans: list[SpanFields], *, with_sends: bool = True
) -> list[tuple[SpanFields, int]]:
    """Order the spans as a tree, each after its cause, and return each span with its depth.

    A turn comes below the send that it handles. If `with_sends` is False, the turn replaces that
    send. A send that no turn has handled is always kept.
    """
    spans = sorted(spans, key=start_order_key)
    known = {span["id"] for span in spans}
    sends: defaultdict[tuple[str | None, ...], deque[SpanFields]] = defaultdict(deque)
    for span in spans:
        if span["kind"] in SENDS and "turn" in span:
            sends[span["turn"], span["to"], span["name"]].append(span)
    children: defaultdict[str | None, list[SpanFields]] = defaultdict(list)
    answered = set()
    for span in spans:
        parent = span.get("parent")
        address = span.get("to", span["path"]), span.get("name", "").lstrip("$")
        if span["kind"] == "turn" and (own := sends.get((parent, *address))):
            send = own.popleft()
            # Keep a send that failed although its turn did not: only the send has the error.
            if with_sends or ("error" in send and "error" not in span):
                parent = send["id"]
            else:
                parent = send["parent"]
                answered.add(send["id"])
        children[parent if parent in known else None].append(span)
    ordered, stack = [], [(span, 0) for span in reversed(children[None])]
    while stack:
        span, depth = stack.pop()
        if span["id"] not in answered:
            ordered.append((span, depth))
        stack += [(child, depth + 1) for child in reversed(children.pop(span["id"], []))]
    return ordered


def later_attempts(spans: list[SpanFields]) -> dict[str, SpanFields]:
    """Return the turn that continued each killed or suspended turn, by the id of that turn.

    The earliest attempts come first.
    """
    found: dict[str, SpanFields] = {}
    cut_off: dict[tuple[str, str, str | None], SpanFields] = {}
    for turn in sorted((it for it in spans if it["kind"] == "turn"), key=start_order_key):
        message = turn["path"], turn["name"], turn.get("parent")
        if (earlier := cut_off.pop(message, None)) is not None:
            found[earlier["id"]] = turn
        if turn["outcome"] in ("killed", "suspended"):
            cut_off[message] = turn
    return found


def start_order_key(span: SpanFields) -> tuple[float, int, str]:
    return span["start"], len(span["id"]), span["id"]
