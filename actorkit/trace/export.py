"""Exports a trace as batches of spans, as log lines, or as trajectories.

A trajectory is what a model was shown and what it replied, in OpenAI's chat format for fine-tuning.
"""

from __future__ import annotations

import json
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from typing import TypedDict

import attrs

from ..codec import Json
from ..store import LAST_KEY, Record, kinds
from . import keys
from .reader import TraceRecords, gather_recording, load_full_values
from .recording import Recording
from .spans import Span, SpanFields, start_order_key
from .values import is_lost, unescaped, untagged

_REQUESTS_KEPT = 1000
_RECORDS_AT_ONCE = 20


async def span_batches(
    records: TraceRecords, run: str | None, since: float
) -> AsyncIterator[list[SpanFields]]:
    """Yield the spans of `run`, or else all spans that ended at the time `since` or later.

    If `run` is None and `since` is 0, this yields every span in the store.
    """
    if run is not None:
        spans, after = await records.spans(run, None)
        yield spans
        while after is not None:
            spans, after = await records.spans(run, after)
            yield spans
        return
    if since:
        async for batches in _pages(records, kinds.TRACE_BATCH, keys.key_of_time(since)):
            for kind, key in (place for batch in batches for place in kinds.parse(batch)):
                spans = records.spans_in(await records.read(kind, key, key))
                yield [it for it in spans if it["start"] + it.get("duration", 0) >= since]
        return
    for kind in (kinds.TRACE_ROOTS, kinds.TRACE_SPANS, kinds.TRACE_OPEN, kinds.TRACE_EVENTS):
        async for page in _pages(records, kind, ""):
            yield records.spans_in(page)


async def _pages(records: TraceRecords, kind: str, first: str) -> AsyncIterator[list[Record]]:
    while page := await records.read(kind, first, LAST_KEY, limit=_RECORDS_AT_ONCE):
        yield page
        first = f"{page[-1].key}\x01"


def as_log_line(span: Span) -> dict[str, Json]:
    # Values become JSON text, because Elasticsearch rejects a field whose type varies.
    fields = {name: it for name, it in attrs.asdict(span).items() if it not in (None, {})}
    texts: dict[str, str] = {
        name: json.dumps(fields[name]) for name in ("input", "output", "detail") if name in fields
    }
    time = datetime.fromtimestamp(span.start, UTC).isoformat()
    return {"@timestamp": time, "level": "error" if span.error else "info", **fields, **texts}


class Trajectory(TypedDict):
    messages: list[Json]
    tools: list[Json]
    metadata: dict[str, Json]


@attrs.define
class TrajectoryExporter:
    """Builds trajectories run by run. It caches recent requests, because later runs extend them."""

    _records: TraceRecords
    _requests: dict[str, SpanFields] = attrs.Factory(dict)

    async def for_run(self, run: str) -> list[Trajectory]:
        spans = [it for it in await self._records.all_spans(run) if it["kind"] in ("model", "turn")]
        bases = {it["extends"][1] for it in spans if "extends" in it} - {it["id"] for it in spans}
        if bases <= self._requests.keys():
            for span in spans:
                await load_full_values(self._records, span, ("input", "output"))
            recording = Recording(run, "", [*spans, *map(self._requests.pop, bases)])
        else:
            recording = await gather_recording(self._records, run)
        for id in (it["id"] for it in spans if it["kind"] == "model"):
            whole = recording._input_of(recording._by_id[id])
            self._requests[id] = {"id": id, "kind": "request", "start": 0, "input": whole}
            if len(self._requests) > _REQUESTS_KEPT:
                del self._requests[next(iter(self._requests))]
        found, feedback = _trajectories_of(recording), await self._records.feedback(run)
        for each in found if feedback else ():
            each["metadata"]["feedback"] = feedback
        return found


def _trajectories_of(recording: Recording) -> list[Trajectory]:
    """Return one trajectory for each continuous conversation with a model in each turn.

    Each tool result appears as the model first saw it, even if the agent later hid or summarised
    the result. When the agent returns to a mark, a new trajectory begins.
    """
    found: list[Trajectory] = []
    latest: dict[tuple[str, str], Trajectory] = {}
    spans = sorted(recording._by_id.values(), key=start_order_key)
    for span in spans:
        if not (span["kind"] == "model" and span["run"] == recording.run and "turn" in span):
            continue
        request, reply = recording._input_of(span), span.get("output")
        if reply is None or is_lost(reply) or is_lost(request):
            continue
        conversation = span["turn"], request["instructions"]
        messages = list(map(_chat_message, request["messages"]))
        trajectory = latest.get(conversation)
        if trajectory is None or not _extend_if_continued(trajectory["messages"], messages):
            turn = recording._by_id.get(span["turn"], {})
            found.append(trajectory := _new_trajectory(span, turn, request, messages))
            latest[conversation] = trajectory
        trajectory["messages"].append(_chat_message({"role": "assistant", **untagged(reply)}))
    return found


def _extend_if_continued(so_far: list[Json], messages: list[Json]) -> bool:
    """If `messages` continues the conversation `so_far`, update `so_far` and return True.

    The last reply in `so_far` is replaced too, because the agent has since given ids to its calls.
    """
    replies = [place for place, each in enumerate(messages) if each["role"] == "assistant"]
    if not replies or _content_and_calls(messages[replies[-1]]) != _content_and_calls(so_far[-1]):
        return False
    so_far[-1:] = messages[replies[-1] :]
    return True


def _content_and_calls(message: Json) -> Json:
    return message["content"], [call["function"] for call in message.get("tool_calls", ())]


def _new_trajectory(
    span: SpanFields, turn: SpanFields, request: Json, messages: list[Json]
) -> Trajectory:
    instructions = request["instructions"]
    system = [{"role": "system", "content": instructions}] if instructions else []
    about = {"run": span["run"], "agent": span["path"], "model": span["name"].removeprefix("chat ")}
    return {
        "messages": system + messages,
        "tools": [{"type": "function", "function": each} for each in unescaped(request["tools"])],
        "metadata": about | {"outcome": turn.get("outcome")},
    }


def _chat_message(message: Json) -> Json:
    sent = {"role": message["role"], "content": message.get("text", "")}
    if "call_id" in message:
        sent["tool_call_id"] = message["call_id"]
    if calls := message.get("calls"):
        sent["tool_calls"] = [
            {
                "id": call.get("id") or f"call_last_{number}",
                "type": "function",
                "function": {"name": call["name"], "arguments": call["arguments"]},
            }
            for number, call in enumerate(calls)
        ]
    return sent
