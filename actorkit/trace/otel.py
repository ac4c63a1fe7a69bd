"""`OpenTelemetry`, which exports spans while a system runs, or afterwards from a store."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from hashlib import blake2b
from typing import TYPE_CHECKING, Any

from ..base import current_loop, needs_extra
from .otel_conventions import describe, end_as
from .spans import UNFINISHED, Span

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
    from opentelemetry.sdk.trace.export import SpanExporter

    from .otel_live import LiveSpans

SpanSink = Callable[[list[Span]], Awaitable[object]]

_SPANS_PER_REQUEST = 512
_MAX_WAITING_SPANS = 50_000


class OpenTelemetry:
    """A sink for `Tracing` that exports spans to OpenTelemetry.

    Each turn joins the trace of its sender, and the application's spans inside a turn or a tool
    become children of that turn or tool. The application's global tracer provider, if it has set
    one before the system opens, decides which spans are sampled.

    A message that is sent outside any span begins a new trace. So does each tick of a repeating
    timer after the first.

    Messages carry the sender's context whenever the application has imported OpenTelemetry's SDK
    before it opens the system, even without this sink or a store. The application's spans inside a
    handler are then children of the sender's span, and actorkit adds no spans of its own.

    Args:
        exporter: Receives actorkit's spans, with the sampler and the resource of the application's
            tracer provider if it has one. By default, the spans go to that provider. If there is no
            provider, they are exported over OTLP, as configured by the `OTEL_*` environment
            variables.
        content: Whether to include the texts of errors, and summaries of inputs and outputs.

    Raises:
        ImportError: The `otel` extra is not installed.
    """

    def __init__(self, exporter: SpanExporter | None = None, *, content: bool = False) -> None:
        with needs_extra("otel", "OpenTelemetry"):
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.trace.sampling import ALWAYS_ON
        self._has_own_exporter = exporter is not None
        self._exporter, self._content = exporter or OTLPSpanExporter(), content
        self._ids, self._lock = _IdGenerator(), threading.Lock()
        provider, self._converted = _collecting_provider(sampler=ALWAYS_ON, id_generator=self._ids)
        self._tracer = provider.get_tracer("actorkit")

    async def __call__(self, spans: list[Span]) -> int:
        """Export spans that were read from a store, and return how many were exported.

        Args:
            spans: Only those that have finished and belong to a run are exported.

        Returns:
            The number of spans that were exported.

        Raises:
            ConnectionError: The exporter could not deliver the spans.

        If the call is cancelled, some or all of the spans may still be exported.
        """
        ended = [it for it in spans if it.run is not None and it.outcome not in UNFINISHED]
        await current_loop().run_in_thread(lambda: self._convert_and_export(ended))
        return len(ended)

    def _live_spans_and_sinks(self) -> tuple[LiveSpans, list[SpanSink]]:
        """Return what opens the spans, and the sinks that take the place of this sink."""
        from opentelemetry import trace

        from .otel_live import LiveSpans

        application = trace.get_tracer_provider()
        if not (self._has_own_exporter or isinstance(application, trace.ProxyTracerProvider)):
            return LiveSpans(application.get_tracer("actorkit"), self._content), []
        settings = {name: getattr(application, name, None) for name in ("sampler", "resource")}
        provider, ended = _collecting_provider(**settings)

        async def export_ended(spans: list[Span]) -> None:
            await current_loop().run_in_thread(lambda: self._export(ended))

        return LiveSpans(provider.get_tracer("actorkit"), self._content), [export_ended]

    def _convert_and_export(self, spans: Sequence[Span]) -> None:
        for start in range(0, len(spans), _SPANS_PER_REQUEST):
            with self._lock:
                for span in spans[start : start + _SPANS_PER_REQUEST]:
                    self._convert(span)
            self._export(self._converted)

    def _export(self, waiting: deque[ReadableSpan]) -> None:
        with self._lock:
            while count := min(len(waiting), _SPANS_PER_REQUEST):
                batch = [waiting.popleft() for _ in range(count)]
                if self._exporter.export(batch).name != "SUCCESS":
                    raise ConnectionError("the OpenTelemetry exporter could not deliver the spans")

    def _convert(self, span: Span) -> None:
        from opentelemetry import context, trace

        parent_context = context.Context()
        self._ids.trace, self._ids.span, parent_id = _ids_of(span)
        if parent_id:
            sampled = trace.TraceFlags(trace.TraceFlags.SAMPLED)
            parent = trace.NonRecordingSpan(
                trace.SpanContext(self._ids.trace, parent_id, False, sampled)
            )
            parent_context = trace.set_span_in_context(parent, parent_context)
        name, kind, attributes = describe(span, self._content)
        converted = self._tracer.start_span(
            name, parent_context, trace.SpanKind[kind], attributes, None, round(span.start * 1e9)
        )
        end_as(converted, span, self._content)


def for_a_running_system(sinks: Sequence[SpanSink]) -> tuple[LiveSpans | None, list[SpanSink]]:
    """Return what opens the OpenTelemetry spans, if anything does, and the sinks to use.

    The first `OpenTelemetry` sink opens the spans. Any other exports copies of the sampled spans.
    """
    live, replaced = None, list[SpanSink]()
    for sink in sinks:
        if type(sink) is OpenTelemetry and live is None:
            live, replacements = sink._live_spans_and_sinks()
            replaced += replacements
        elif isinstance(sink, OpenTelemetry):
            replaced.append(partial(_export_sampled, sink))
        else:
            replaced.append(sink)
    return live, replaced


async def _export_sampled(sink: OpenTelemetry, spans: list[Span]) -> None:
    # `LiveSpans` ends the ids of a span with its W3C flags, and "00" means that it is not sampled.
    await sink([span for span in spans if not span.detail.get("otel", "").endswith("-00")])


def _collecting_provider(**settings: Any) -> tuple[TracerProvider, deque[ReadableSpan]]:
    """Return a provider, and the queue to which it adds each span that ends."""
    from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

    ended: deque[ReadableSpan] = deque(maxlen=_MAX_WAITING_SPANS)

    class Collector(SpanProcessor):
        def on_end(self, span: ReadableSpan) -> None:
            if span.context.trace_flags.sampled:
                ended.append(span)

    provider = TracerProvider(shutdown_on_exit=False, **settings)
    provider.add_span_processor(Collector())
    return provider, ended


class _IdGenerator:
    """Gives OpenTelemetry the ids of `_ids_of`.

    Random ids would not work: a child is exported before its parent, and may be exported twice.
    """

    trace = span = 0

    def generate_trace_id(self) -> int:
        return self.trace

    def generate_span_id(self) -> int:
        return self.span

    def is_trace_id_random(self) -> bool:
        return False


def _ids_of(span: Span) -> list[int]:
    """Return the ids of the trace, the span and its parent. The last is 0 if there is no parent."""
    if recorded := span.detail.get("otel"):
        return [int(each, 16) for each in recorded.split("-")[:3]]

    def derived(id: str | None, size: int) -> int:
        digest = blake2b(f"{span.store} {id}".encode(), digest_size=size).digest()
        return 0 if id is None else int.from_bytes(digest)

    return [derived(span.run, 16), derived(span.id, 8), derived(span.parent, 8)]
