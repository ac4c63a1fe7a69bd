"""Converts spans to OpenTelemetry spans, following its conventions for generative AI."""

from __future__ import annotations

import json
import threading
from hashlib import blake2b
from typing import TYPE_CHECKING, Any

from ..base import current_loop, needs_extra
from .spans import UNFINISHED, Span
from .values import brief

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter

_SPANS_PER_REQUEST = 512
_KINDS = {"model": "CLIENT", "turn": "CONSUMER", "tell": "PRODUCER", "signal": "PRODUCER"}


class OpenTelemetry:
    """A sink for `Tracing` that exports spans to OpenTelemetry.

    Args:
        exporter: Receives the spans. The default exports over OTLP, and is configured by the
            `OTEL_*` environment variables.
        content: Whether to include the texts of errors, and summaries of inputs and outputs.

    Raises:
        ImportError: The `otel` extra is not installed.
    """

    def __init__(self, exporter: SpanExporter | None = None, *, content: bool = False) -> None:
        with needs_extra("otel", "OpenTelemetry"):
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.trace import TracerProvider, export, sampling
            from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
        self._exporter, self._content = exporter or OTLPSpanExporter(), content
        self._buffer, self._ids, self._lock = (
            InMemorySpanExporter(),
            _IdGenerator(),
            threading.Lock(),
        )
        ids: Any = self._ids
        provider = TracerProvider(sampling.ALWAYS_ON, shutdown_on_exit=False, id_generator=ids)
        provider.add_span_processor(export.SimpleSpanProcessor(self._buffer))
        self._tracer = provider.get_tracer("actorkit")

    async def __call__(self, spans: list[Span]) -> int:
        """Export the finished spans that belong to a run, and return their number.

        Raises:
            ConnectionError: The exporter could not deliver the spans.
        """
        ended = [it for it in spans if it.run is not None and it.outcome not in UNFINISHED]
        await current_loop().run_in_thread(lambda: self._export(ended))
        return len(ended)

    def _export(self, spans: list[Span]) -> None:
        with self._lock:
            for start in range(0, len(spans), _SPANS_PER_REQUEST):
                self._buffer.clear()
                for span in spans[start : start + _SPANS_PER_REQUEST]:
                    self._convert(span)
                if self._exporter.export(self._buffer.get_finished_spans()).name != "SUCCESS":
                    raise ConnectionError("the OpenTelemetry exporter could not deliver the spans")

    def _convert(self, span: Span) -> None:
        from opentelemetry import context, trace

        ids, parent_context = self._ids, context.Context()
        ids.trace, ids.span = _numeric_id(span, span.run, 16), _numeric_id(span, span.id, 8)
        if span.parent is not None:
            sampled = trace.TraceFlags(trace.TraceFlags.SAMPLED)
            parent = trace.SpanContext(ids.trace, _numeric_id(span, span.parent, 8), False, sampled)
            parent_context = trace.set_span_in_context(
                trace.NonRecordingSpan(parent), parent_context
            )
        name, attributes = _name_and_attributes(span, self._content)
        kind = "INTERNAL" if "budget" in span.detail else _KINDS.get(span.kind, "INTERNAL")
        began = round(span.start * 1e9)
        converted = self._tracer.start_span(
            name, parent_context, trace.SpanKind[kind], attributes, None, began
        )
        if span.error is not None and span.outcome not in ("interrupted", "stopped"):
            converted.set_attribute("error.type", span.error.partition(":")[0][:100])
            converted.set_status(trace.StatusCode.ERROR, span.error if self._content else None)
        converted.end(began + round((span.duration or 0) * 1e9))


class _IdGenerator:
    """Gives OpenTelemetry ids that are derived from the trace's own ids.

    Random ids would not work: a child is exported before its parent, and may be exported twice.
    """

    trace = span = 0

    def generate_trace_id(self) -> int:
        return self.trace

    def generate_span_id(self) -> int:
        return self.span

    def is_trace_id_random(self) -> bool:
        return False


def _numeric_id(span: Span, id: str | None, size: int) -> int:
    return int.from_bytes(blake2b(f"{span.store} {id}".encode(), digest_size=size).digest())


def _name_and_attributes(span: Span, content: bool) -> tuple[str, dict[str, str | int]]:
    own = {"kind": span.kind, "path": span.path, "run": span.run, "outcome": span.outcome}
    attributes: dict[str, str | int | None] = {
        f"actorkit.{name}": value for name, value in own.items()
    }
    texts = {"input": span.input, "output": span.output} if content else {}
    texts = {name: brief(value) for name, value in texts.items() if value is not None}
    facts: dict[str, str | int | None] = {}
    if span.kind == "model" and "recorded" not in span.detail:
        operation, subject = "chat", (span.name or "").removeprefix("chat ")
        facts = {
            "request.model": subject,
            "provider.name": span.detail.get("provider"),
            "usage.input_tokens": span.input_tokens,
            "usage.output_tokens": span.output_tokens,
            "usage.cache_read.input_tokens": span.cached_tokens,
        }
        facts |= {f"{name}.messages": _messages(name, text) for name, text in texts.items()}
    elif span.kind == "tool" and "recorded" not in span.detail:
        operation, subject = "execute_tool", span.name or ""
        facts = {
            "tool.name": subject,
            "tool.type": "function",
            "tool.call.arguments": texts.get("input"),
            "tool.call.result": texts.get("output"),
        }
    elif "budget" in span.detail:
        operation, subject = "invoke_agent", span.path
        facts = {"agent.name": subject, "provider.name": "actorkit"}
    else:
        operation, subject = span.kind, ".".join(filter(None, (span.to or span.path, span.name)))
    if facts:
        facts |= {"operation.name": operation, "conversation.id": span.session}
    if operation not in ("chat", "execute_tool"):
        attributes |= {f"actorkit.{name}": text for name, text in texts.items()}
    attributes |= {f"gen_ai.{name}": value for name, value in facts.items()}
    return f"{operation} {subject}", {name: it for name, it in attributes.items() if it is not None}


def _messages(direction: str, text: str) -> str:
    role = (
        {"role": "user"} if direction == "input" else {"role": "assistant", "finish_reason": "stop"}
    )
    return json.dumps([role | {"parts": [{"type": "text", "content": text}]}])
