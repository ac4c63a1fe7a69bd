"""What a model was shown and what it said, in the chat format of OpenAI's fine-tuning."""

from __future__ import annotations

from typing import Any

from ..codec import Json
from .reader import TraceRecords
from .recording import Recording, fill_in, gather_recording, is_lost
from .spans import Fields
from .timeline import beginning
from .values import unescaped, untagged

_REQUESTS_KEPT = 1000


class Trajectories:
    """It remembers the last requests, which those of later runs extend."""

    def __init__(self, shelf: TraceRecords) -> None:
        self._shelf = shelf
        self._requests: dict[str, Fields] = {}

    async def of(self, run: str) -> list[dict[str, Any]]:
        spans = [it for it in await self._shelf.all_spans(run) if it["kind"] in ("model", "turn")]
        bases = {it["extends"][1] for it in spans if "extends" in it} - {it["id"] for it in spans}
        if bases <= self._requests.keys():
            for span in spans:
                await fill_in(self._shelf, span, ("input", "output"))
            recording = Recording(run, "", [*spans, *map(self._requests.pop, bases)])
        else:
            recording = await gather_recording(self._shelf, run)
        for id in (it["id"] for it in spans if it["kind"] == "model"):
            whole = recording._input_of(recording._by_id[id])
            self._requests[id] = {"id": id, "kind": "request", "start": 0, "input": whole}
            if len(self._requests) > _REQUESTS_KEPT:
                del self._requests[next(iter(self._requests))]
        found, feedback = _trajectories_of(recording), await self._shelf.feedback(run)
        for each in found if feedback else ():
            each["metadata"]["feedback"] = feedback
        return found


def _trajectories_of(recording: Recording) -> list[dict[str, Any]]:
    """One for each line of thought in each turn, with every result as it was first shown.

    So masking and summaries take nothing away. A return to a mark begins another.
    """
    found: list[dict[str, Any]] = []
    latest: dict[tuple[str, str], dict[str, Any]] = {}
    spans = sorted(recording._by_id.values(), key=beginning)
    for span in spans:
        if not (span["kind"] == "model" and span["run"] == recording.run and "turn" in span):
            continue
        request, reply = recording._input_of(span), span.get("output")
        if reply is None or is_lost(reply) or is_lost(request):
            continue
        thread, messages = (
            (span["turn"], request["instructions"]),
            [*map(_chat, request["messages"])],
        )
        trajectory = latest.get(thread)
        if trajectory is None or not _goes_on(trajectory["messages"], messages):
            turn = recording._by_id.get(span["turn"], {})
            found.append(trajectory := _begun(span, turn, request, messages))
            latest[thread] = trajectory
        trajectory["messages"].append(_chat({"role": "assistant", **untagged(reply)}))
    return found


def _goes_on(so_far: list[Json], messages: list[Json]) -> bool:
    """If so, it is brought up to date, also with the ids that the agent gave the calls."""
    replies = [place for place, each in enumerate(messages) if each["role"] == "assistant"]
    if not replies or _said(messages[replies[-1]]) != _said(so_far[-1]):
        return False
    so_far[-1:] = messages[replies[-1] :]
    return True


def _said(message: Json) -> Json:
    return message["content"], [call["function"] for call in message.get("tool_calls", ())]


def _begun(span: Fields, turn: Fields, request: Json, messages: list[Json]) -> dict[str, Any]:
    system = [{"role": "system", "content": request["instructions"]}] * bool(
        request["instructions"]
    )
    about = {"run": span["run"], "agent": span["path"], "model": span["name"].removeprefix("chat ")}
    return {
        "messages": system + messages,
        "tools": [{"type": "function", "function": each} for each in unescaped(request["tools"])],
        "metadata": about | {"outcome": turn.get("outcome")},
    }


def _chat(message: Json) -> Json:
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
