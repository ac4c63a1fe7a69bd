"""Finds the steps of a conversation among spans, and the spans of each tool call."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Sequence

import attrs

from ...codec import Json
from ..spans import SpanFields, in_causal_order, later_attempts


@attrs.define
class StepSpans:
    model: SpanFields
    following: list[SpanFields] = attrs.Factory(list)
    """The other spans that the turn began between this model call and the next."""


class SpanTree:
    """The spans of a run. A turn that was cut off and resumed counts as one turn."""

    def __init__(self, spans: list[SpanFields]) -> None:
        self.children: defaultdict[str | None, list[SpanFields]] = defaultdict(list)
        self.parents: dict[str, str | None] = {}
        self.models: list[SpanFields] = []
        for span in spans:
            # In older traces an event's time is not rounded, which could put it before its cause.
            span["start"] = round(span["start"], 6)
        above: list[str | None] = [None]
        for span, depth in in_causal_order(_with_missing_turns(_with_attempts_joined(spans))):
            above[depth + 1 :] = [span["id"]]
            self.children[above[depth]].append(span)
            self.parents[span["id"]] = above[depth]
            if span["kind"] == "model":
                self.models.append(span)

    def models_below(self, span: SpanFields) -> list[SpanFields]:
        found, stack = [], [span]
        while stack:
            stack += self.children.get((each := stack.pop())["id"], ())
            if each["kind"] == "model":
                found.append(each)
        return found

    def with_ancestors(self, spans: Sequence[SpanFields]) -> set[str]:
        found: set[str] = set()
        for span in spans:
            id: str | None = span["id"]
            while id is not None and id not in found:
                found.add(id)
                id = self.parents[id]
        return found


def _with_attempts_joined(spans: list[SpanFields]) -> list[SpanFields]:
    by_id = {span["id"]: span for span in spans}
    first_ids: dict[str, str] = {}
    for id, later in later_attempts(spans).items():
        first = by_id[first_ids.get(id, id)]
        first_ids[later["id"]] = first["id"]
        first |= {name: later.get(name) for name in ("outcome", "error", "output")}
        first["resumed"] = first.get("resumed", 0) + 1
        first["duration"] = later["start"] - first["start"] + later.get("duration", 0)
    for span in spans:
        if span.get("turn") in first_ids:
            span["attempt"] = span["turn"]
        span |= {it: first_ids[span[it]] for it in ("parent", "turn") if span.get(it) in first_ids}
    return [span for span in spans if span["id"] not in first_ids]


def _with_missing_turns(spans: list[SpanFields]) -> list[SpanFields]:
    """Add a turn for the model calls whose own turn was lost, or lies beyond the spans read."""
    known = {span["id"] for span in spans}
    turns: dict[str, SpanFields] = {}
    for span in spans:
        if span["kind"] == "model" and (id := span.get("parent")) not in known:
            id = span["parent"] = id or f"outside {span['id']}"
            facts = {name: span[name] for name in ("run", "path", "start")}
            turns.setdefault(id, facts | {"id": id, "kind": "turn", "name": "", "outcome": ""})
    return [*turns.values(), *spans]


def split_into_steps(children: list[SpanFields]) -> tuple[list[SpanFields], list[StepSpans]]:
    """Return the spans before the first model call, and the steps.

    A resumed turn gets its earlier replies from the journal. Those calls are not new steps.
    """
    before: list[SpanFields] = []
    steps: list[StepSpans] = []
    following, attempt = before, None
    repeatable = iter(steps[:])
    for span in children:
        if span["kind"] != "model":
            following.append(span)
            continue
        if span.get("attempt") != attempt:
            attempt = span.get("attempt")
            repeatable = iter([it for it in steps if it.model["outcome"] == "returned"])
        if not (span.get("recorded") and (step := next(repeatable, None))):
            steps.append(step := StepSpans(span))
        following = step.following
    return before, steps


def pair_calls(calls: dict[int, Json], spans: Sequence[tuple[str, Json]]) -> dict[int, int]:
    """Return the index in `spans` for the key of each call that has a span.

    A span is given as a name and arguments. It does not have the id of its call, and either may
    differ from what the model wrote, so the most similar call gets it. Equal calls go in order.
    """
    candidates = []
    for number, call in calls.items():
        asked = parsed_arguments(call["arguments"])
        for index, (name, given) in enumerate(spans):
            same = sum(
                isinstance(given, dict) and given.get(key, ...) == it for key, it in asked.items()
            )
            if name == call["name"] or 0 < same == len(asked):
                candidates.append((name != call["name"], -same, number, index))
    pairs: dict[int, int] = {}
    for _, _, number, index in sorted(candidates):
        if number not in pairs and index not in pairs.values():
            pairs[number] = index
    return pairs


def parsed_arguments(text: str) -> dict[str, Json]:
    try:
        arguments = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return arguments if isinstance(arguments, dict) else {}
