"""Masks and writes what the `Recorder` has captured. Call each method through the `WorkQueue`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..base import Sliced
from ..codec import Json
from ..durable import Storage
from ..store import kinds
from .flusher import TraceFlusher
from .masks import Masks
from .open_span import OpenSpan
from .snapshots import NodeChange
from .spans import SpanFields
from .value_writer import OnStored
from .values import LostValue, brief

if TYPE_CHECKING:
    from .otel_live import LiveSpans

_LONGEST_ERROR = 2000
_LONGEST_TRACEBACK = 8000


class SpanWriter:
    def __init__(
        self, storage: Storage, flusher: TraceFlusher, masks: Masks, live: LiveSpans | None
    ) -> None:
        self._storage, self._masks, self._live = storage, masks, live
        self._batches, self._values = flusher.batches, flusher.values
        self._snapshots = flusher.snapshots

    def store_span(self, opened: OpenSpan, will_wait_again: bool, has_ended_before: bool) -> None:
        span, batches = opened.span, self._batches
        if opened.is_written:
            opened.delete(batches)
        if span["kind"] == "wait":
            (opened.add_to_wait_list if will_wait_again else opened.remove_from_wait_list)(batches)
        try:
            if self._live is not None and not has_ended_before:
                self._live.end(span)
        finally:  # An error in the application's OpenTelemetry must not cost the stored span.
            batches.add(span)

    def store_texts(self, span: SpanFields, texts: dict[str, str]) -> None:
        for name, text in texts.items():
            span[name] = self._mask_and_shorten("error" if name == "context" else name, text)

    def store_reply(
        self, span: SpanFields, data: Json | LostValue, reply: Any, on_stored: OnStored | None
    ) -> Sliced[None] | None:
        calls = (f"{it.name}({self._masks.text('arguments', it.arguments)})" for it in reply.calls)
        summary = " ".join([reply.text, *calls]).strip()
        return self._values.store(span, "output", data, summary, on_stored)

    def store_wait(
        self, span: SpanFields, signal_id: Json | LostValue, reason: tuple[str, str] | None
    ) -> None:
        if not isinstance(signal_id, LostValue) and self._masks.json("id", signal_id) == signal_id:
            span["signal_id"] = signal_id
        if reason is not None:
            tool, arguments = reason
            text = f"{tool} {self._masks.text('arguments', arguments)}"
            span["reason"] = brief(text, _LONGEST_ERROR)

    def store_event(self, span: SpanFields) -> None:
        if span["kind"] == "deadlock":
            self._snapshots.add_deadlock(span)
        try:
            if self._live is not None and "run" in span:
                self._live.end(span)
        finally:
            self._batches.add(span)

    def store_node_change(self, change: NodeChange, error: str | None) -> None:
        self._snapshots.apply(change, error and self._mask_and_shorten("error", error))

    def store_dead_letter(self, fields: dict[str, Json], arguments: Json, error: str) -> None:
        fields["arguments"] = brief(self._masks.json("input", arguments))
        fields["error"] = self._mask_and_shorten("error", error)
        self._batches.put(kinds.TRACE_LETTER, self._storage.new_key(), fields)

    def _mask_and_shorten(self, field: str, text: str) -> str:
        # Keep the end of a traceback, because the end is the most useful part.
        if field == "traceback":
            return self._masks.text(field, text)[-_LONGEST_TRACEBACK:]
        return brief(self._masks.text(field, text), _LONGEST_ERROR)
