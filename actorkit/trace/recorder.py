"""The interceptor that turns each turn, effect and event into a span.

This code runs for every turn and every call, so it must stay fast. The hooks only capture what has
happened. All masking and writing goes through the `WorkQueue`, which keeps it in order.
"""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from contextvars import ContextVar
from decimal import Decimal
from functools import partial
from types import GenericAlias
from typing import Any, TypeVar

from supervisors.lowlevel import Node

from ..codec import (
    Json,
    TypeHint,
    chunk_type,
    dumps,
    encode_arguments,
    encode_error,
    is_larger,
    loads,
    result_type,
    without_blob_data,
)
from ..core import (
    DEFAULT_OPTIONS,
    ActorMessage,
    Chunks,
    DeadLetter,
    Effect,
    Event,
    Interceptor,
    OpenStream,
    Runtime,
    SendOptions,
    TurnLoop,
    current_turn_loop,
    wait_reason,
)
from ..durable import Storage, StoredMessage, storage_for
from ..journal import will_run_again
from ..tools import classify
from ..tracing import Tracing
from ..values import is_record
from ..waitgraph import current_wait_node
from .errors import error_text, traceback_of
from .flusher import TraceFlusher
from .history import ActorHistory, history_of
from .masks import Masks
from .open_span import OpenSpan
from .otel import for_a_running_system
from .span_writer import SpanWriter
from .spans import CALLS, SpanFields
from .streams import RecordingStream
from .values import (
    CODEC,
    LARGEST_SMALL_VALUE,
    SMALL_CODEC,
    LostValue,
    arguments_of,
    encode_exactly,
    encode_for_display,
    preview,
    reason_for_size,
)

T = TypeVar("T")

_FAILURES_REMEMBERED = 1000
_MAX_NOTES = 100_000
_NOT_IN_A_TURN = "it was made outside any turn"

_current_call: ContextVar[OpenSpan | None] = ContextVar("actorkit.current_call", default=None)


async def start_recording(runtime: Runtime, tracing: Tracing) -> None:
    recorder = Recorder(storage_for(runtime, "a trace"), tracing)
    await recorder.flusher.load()
    runtime.set_interceptor(recorder)


def propagate_context(runtime: Runtime) -> None:
    """Make each message carry OpenTelemetry's context, which must be installed."""
    from .otel_context import ContextPropagator

    runtime.propagator = ContextPropagator()


class Recorder(Interceptor):
    def __init__(self, storage: Storage, tracing: Tracing) -> None:
        self._runtime, self._largest = storage.runtime, tracing.largest
        self._clock = storage.runtime.loop.time
        self._masks = Masks(storage.runtime.loop, tracing.redact)
        self._live, sinks = for_a_running_system(tracing.sinks)
        self.flusher = TraceFlusher(storage, self._masks, sinks, tracing.largest)
        self._writer = SpanWriter(storage, self.flusher, self._masks, self._live)
        self._states, self._store_value = self.flusher.states, self.flusher.values.store
        self._open, self._in_order = self.flusher.open, self.flusher.queue.do
        self._failed: deque[int] = deque(maxlen=_FAILURES_REMEMBERED)
        """The serials of messages with a failed turn. Their dead letters need no extra span."""

    @property
    def masks(self) -> Masks:
        """The masks, once they have learnt every secret that has been recorded so far.

        This may block the event loop, unless the caller first awaits `flusher.queue.settled()`.
        """
        self.flusher.queue.finish_now()
        return self._masks

    def start(self) -> None:
        self.flusher.start()

    def close(self, grace: float) -> None:
        for each in list(self._open):
            self._finish(each, "stopped")
        self.flusher.close(grace)

    def hide(self, secrets: Sequence[str]) -> None:
        self._masks.hide(secrets)

    def turn_began(self, turn_loop: TurnLoop, message: ActorMessage) -> None:
        history = history_of(turn_loop)
        if history is not None and history.open_turn is not None:
            # The previous turn never ended: a store or data error has postponed its message.
            self._finish(history.open_turn, "suspended")
        if history is None or history.actor is not turn_loop.actor:
            history = turn_loop.interceptor_state = ActorHistory(turn_loop.actor)
        arguments = self._encoded_arguments(message) if message.args or message.kwargs else None
        span = self._turn_span(turn_loop.path, turn_loop.inbox.path, message)
        history.open_turn = opened = OpenSpan(span, self._clock(), arguments)
        self._open[opened] = None
        if self._live is not None:
            run_handlers = getattr(turn_loop.actor, "_actorkit_run_handlers", ())
            self._live.begin_turn(span, is_agent_run=message.handler.name in run_handlers)
        if history.begin(span):
            history.store_state(turn_loop, span, self._states, has_crashed=False)

    def turn_ended(
        self, turn_loop: TurnLoop, message: ActorMessage, outcome: str, value: object
    ) -> None:
        history = history_of(turn_loop)
        if outcome != "returned":
            self._failed.append(message.serial)
        if history is None or (opened := history.open_turn) is None:
            # The message failed before its turn began.
            opened = OpenSpan(
                self._turn_span(turn_loop.path, turn_loop.inbox.path, message), self._clock(), None
            )
            return self._fail(opened, outcome, value)
        history.open_turn, span = None, opened.span
        if opened.notes:
            notes = encode_exactly(None, lambda: loads(dumps(opened.notes)), self._largest)
            self._in_order(self._store_value, span, "notes", notes)
        if outcome == "returned":
            if type(value) is int and value.bit_length() <= 64 and self._largest:
                span["output"] = value  # A short number needs no masking and no record of its own.
            elif value is not None:
                output = encode_for_display(value, self._largest)
                self._in_order(
                    self._store_value, span, "output", output, None, history.count_output
                )
            self._finish(opened, outcome)
        elif outcome == "stopped" and turn_loop.inbox.durable:
            self._finish(opened, "suspended")
        else:
            if outcome == "crashed" and span.pop("after", None):
                history.store_state(turn_loop, span, self._states, has_crashed=True)
            self._fail(opened, outcome, value)
        history.end(span, outcome in message.handler.commits_if)

    async def effect(self, effect: Effect, work: Callable[[], Awaitable[T]]) -> T:
        call = self._begin_call(effect)
        token = _current_call.set(call)
        try:
            if self._live is None:
                value = await work()
            else:
                with self._live.inside(call.span):
                    value = await work()
        except BaseException as error:
            self._call_failed(call, error)
            raise
        finally:
            _current_call.reset(token)
        if value is not None:
            self._keep_output(call, value, effect)
        self._finish(call, "returned")
        return value

    @asynccontextmanager
    async def stream(self, effect: Effect, opening: OpenStream) -> AsyncIterator[Chunks[object]]:
        call, recording = self._begin_call(effect), None
        try:
            async with AsyncExitStack() as stack:
                with nullcontext() if self._live is None else self._live.inside(call.span):
                    live = await stack.enter_async_context(opening())
                yield (recording := RecordingStream(live, self._largest))
        except BaseException as error:
            if recording is None:
                self._call_failed(call, error)
            raise
        finally:
            if recording is not None:
                self._keep_output(call, recording.chunks, effect)
                if recording.error is None:
                    self._finish(call, "returned" if recording.has_ended else "cancelled")
                else:
                    self._call_failed(call, recording.error)

    def note(self, name: str, value: T) -> T:
        turn, call = self._turn_and_call(current_turn_loop())
        if turn is not None and call is None:
            turn.notes = turn.notes or {}
            if len(values := turn.notes.setdefault(name, [])) < _MAX_NOTES:
                values.append(value)
        return value

    def annotate(self, facts: dict[str, Json]) -> None:
        turn, call = self._turn_and_call(current_turn_loop())
        if (opened := turn if "budget" in facts else call) is None:
            return
        if "tokens" in facts and "tokens" in opened.span:
            facts = _added_usage(opened.span, facts)  # An earlier attempt has failed.
        opened.span.update(facts)
        if "budget" in facts and (history := history_of(current_turn_loop())):
            history.budget = facts["budget"]

    def retrying(self, error: Exception, seconds: float) -> None:
        if (call := self._turn_and_call(current_turn_loop())[1]) is not None:
            span = self._child_span(call, "attempt", call.span["name"])
            span["start"] -= seconds
            self._fail(OpenSpan(span, self._clock() - seconds, None), "raised", error)

    def event(self, event: Event) -> None:
        start = _rounded(event.time)  # With other rounding, it could sort before its cause.
        span = {"id": self._new_id(), "kind": event.kind, "path": event.path, "start": start}
        fields = {"name": event.name, "outcome": event.outcome, "session": event.session}
        texts = {
            "error": event.error and error_text(event.error),
            "text": event.detail,
            "traceback": event.traceback,
        }
        span |= {name: value for name, value in fields.items() if value}
        if event.run is not None:
            span |= {"run": event.run, "parent": event.turn}
        self._in_order(
            self._writer.store_texts, span, {name: it for name, it in texts.items() if it}
        )
        self._in_order(self._writer.store_event, span)

    def node_changed(self, what: str, node: Node, error: BaseException | None) -> None:
        change = self.flusher.snapshots.change_of(what, node)
        self._in_order(
            self._writer.store_node_change, change, None if error is None else error_text(error)
        )

    def dead_letter_added(
        self, letter: DeadLetter, message: ActorMessage, has_own_id: bool
    ) -> None:
        span = self._turn_span(letter.path, letter.path, message)
        given = _preview_of_arguments(message)
        if message.consumer is None and message.serial not in self._failed:
            self._fail(OpenSpan(span, self._clock(), given), "undelivered", letter.error)
        if not has_own_id:
            fields = {
                "id": letter.id,
                "time": letter.time,
                "path": letter.path,
                "run": span["run"],
                "handler": letter.handler,
            }
            self._in_order(self._writer.store_dead_letter, fields, given, error_text(letter.error))

    def _encoded_arguments(self, message: ActorMessage) -> Json | LostValue:
        if isinstance(message.reply, StoredMessage):
            # A durable actor has already encoded the arguments.
            encoded = without_blob_data(message.reply.record.arguments)
            return encode_exactly(encoded, lambda: encoded, self._largest)
        call, function = (message.args, message.kwargs), message.handler.function
        if self._largest >= LARGEST_SMALL_VALUE * (len(message.args) + len(message.kwargs)):
            try:
                return encode_arguments(SMALL_CODEC, "an argument", function, call)
            except Exception:
                pass  # The arguments are large, or the second attempt will report the error.
        try:
            if not is_larger(call if message.kwargs else message.args, self._largest):
                return encode_arguments(CODEC, "an argument", function, call)
            reason = reason_for_size(self._largest)
        except Exception as error:
            reason = str(error)
        return LostValue(_preview_of_arguments(message), reason)

    def _turn_span(self, path: str, address: str, message: ActorMessage) -> SpanFields:
        runtime, origin = self._runtime, message.origin
        id = run = f"{runtime.id}-{message.serial}"
        span = {
            "id": id,
            "run": run,
            "kind": "turn",
            "path": path,
            "name": message.handler.stable_name,
            "start": _rounded(runtime.now()),
        }
        session = message.options.session
        if origin is not None:
            span["run"], session = origin.run, session or origin.session
            # A turn of another system in this process counts as outside the actors, so it is not a
            # parent.
            if origin.turn and (not origin.first_serial or origin.turn.startswith(runtime.id)):
                span["parent"] = origin.turn
        if session is not None:
            span["session"] = session
        if getattr(message.reply, "has_run", False):
            span["id"] = self._new_id()
        if (timer := message.options.timer) is not None:
            span["timer"] = timer
        if address != path:
            span["to"] = address
        return span

    def _turn_and_call(self, turn_loop: TurnLoop | None) -> tuple[OpenSpan | None, OpenSpan | None]:
        """Return the spans of the caller's turn and call.

        A child actor inherits the context of the call that started it. So the call in the context
        counts only if it is still open and belongs to the caller's turn.
        """
        call = _current_call.get()
        is_ours = turn_loop is not None and turn_loop.runtime is self._runtime
        turn = history.open_turn if is_ours and (history := history_of(turn_loop)) else None
        is_within = call is not None and call in self._open and turn in (None, call.turn)
        return turn, call if is_within else None

    def _begin_call(self, effect: Effect) -> OpenSpan:
        turn_loop = current_turn_loop()
        turn, outer = self._turn_and_call(turn_loop)
        span = self._child_span(outer or turn, effect.kind, effect.name)
        call = OpenSpan(span, self._clock(), None)
        call.turn, call.parent = turn or (outer and outer.turn), outer
        if effect.to is not None:
            span["to"] = effect.to
        if effect.options is not DEFAULT_OPTIONS:
            span |= timing_fields(effect.options)
        if turn_loop is not None and current_wait_node() is not turn_loop.wait_node:
            span["beside"] = True
        if effect.kind == "model":
            [request] = effect.args
            call.summary = preview(request.messages[-1].text) if request.messages else ""
            if request.messages and request.messages[-1].role != "user":
                span["last_role"] = request.messages[-1].role
            call.input = LostValue(None, _NOT_IN_A_TURN)
            if turn is not None and (history := history_of(turn_loop)):
                call.input = history.request(request, span, self._largest)
        elif turn is None:
            call.input = LostValue(preview(arguments_of(effect)), _NOT_IN_A_TURN)
        elif effect.args or effect.kwargs:
            call.input = encode_for_display(arguments_of(effect), self._largest)
        if effect.kind == "wait" and turn_loop is not None:
            span |= _wait_fields(effect, turn_loop)
            write_id = partial(CODEC.encode, effect.kwargs["id"], Any, "the id")
            id = encode_exactly(None, write_id, 1000)
            self._in_order(self._writer.store_wait, span, id, wait_reason.get())
        self._open[call] = None
        if self._live is not None:
            self._live.begin_call(span)
        return call

    def _child_span(self, parent: OpenSpan | None, kind: str, name: str) -> SpanFields:
        id, now = self._new_id(), _rounded(self._runtime.now())
        if parent is None:
            path = current_wait_node().name
            return {"id": id, "run": id, "kind": kind, "name": name, "start": now, "path": path}
        above = parent.span
        span = {
            "id": id,
            "run": above["run"],
            "kind": kind,
            "name": name,
            "start": now,
            "path": above["path"],
            "parent": above["id"],
        }
        if session := above.get("session"):
            span["session"] = session
        if turn := above["id"] if above["kind"] == "turn" else above.get("turn"):
            span["turn"] = turn
        return span

    def _new_id(self) -> str:
        self._runtime.sent += 1
        return f"{self._runtime.id}-{self._runtime.sent}"

    def _keep_output(self, call: OpenSpan, value: object, effect: Effect) -> None:
        if effect.kind == "model":
            call.span |= _finish_of(value)
        if call.turn is None:
            data: Json | LostValue = LostValue(preview(value), _NOT_IN_A_TURN)
        else:
            data = encode_exactly(
                value, lambda: CODEC.encode(value, result_type_of(effect), "it"), self._largest
            )
        history = history_of(current_turn_loop())
        on_stored = None if history is None else history.count_output
        if effect.kind == "model":
            self._in_order(self._writer.store_reply, call.span, data, value, on_stored)
        else:
            self._in_order(self._store_value, call.span, "output", data, None, on_stored)

    def _call_failed(self, call: OpenSpan, error: BaseException) -> None:
        turn_loop = current_turn_loop()
        if not isinstance(error, Exception):
            return self._finish(call, "cancelled", will_run_again(turn_loop))
        self._runtime.loop.scrub(error)
        if call.turn is not None and call.parent is None:
            raised = encode_exactly(None, partial(encode_error, CODEC, error), self._largest)
            self._in_order(self._store_value, call.span, "raised", raised)
        self._fail(call, "raised", error)

    def _fail(self, opened: OpenSpan, outcome: str, error: object) -> None:
        assert isinstance(error, BaseException)
        span, texts = opened.span, {"error": error_text(error)}
        if outcome in ("raised", "crashed") and span["kind"] in (*CALLS, "turn", "attempt"):
            span["failure"] = classify(error).kind
            if span["kind"] != "attempt":
                texts["traceback"] = traceback_of(error)
            if error.__suppress_context__ and not error.__cause__ and error.__context__:
                self._runtime.loop.scrub(error.__context__)
                texts["context"] = error_text(error.__context__)
        self._in_order(self._writer.store_texts, span, texts)
        self._finish(opened, outcome)

    def _finish(self, opened: OpenSpan, outcome: str, will_wait_again: bool = False) -> None:
        span = opened.span
        has_ended_before = "outcome" in span
        self._open.pop(opened, None)
        if opened.input:
            self.flusher.store_input(opened)
        span["outcome"], span["duration"] = outcome, _rounded(self._clock() - opened.began)
        self._in_order(self._writer.store_span, opened, will_wait_again, has_ended_before)


def result_type_of(effect: Effect) -> TypeHint:
    if effect.function is None or effect.returns is not None:
        return effect.returns
    if effect.kind == "stream":
        return GenericAlias(list, (chunk_type(effect.function),))
    return result_type(effect.function)


def timing_fields(options: SendOptions) -> SpanFields:
    fields = {"delay": options.delay, "timer": options.timer, "every": options.every}
    return {name: value for name, value in fields.items() if value}


def _rounded(seconds: float) -> float:
    """Round to microseconds. `round(seconds, 6)` takes four times as long, as it formats a text."""
    return round(seconds * 1e6) / 1e6


def _preview_of_arguments(message: ActorMessage) -> Json:
    effect = Effect("tell", "", message.handler.function, message.args, message.kwargs, to="")
    return preview(arguments_of(effect))


def _added_usage(earlier: SpanFields, later: SpanFields) -> SpanFields:
    tokens = [sum(pair) for pair in zip(earlier["tokens"], later["tokens"], strict=True)]
    costs = earlier["cost"], later["cost"]
    cost = None if None in costs else str(sum(map(Decimal, costs)))
    return later | {"tokens": tokens, "cost": cost}


def _finish_of(reply: Any) -> SpanFields:
    finish = "tool_call" if reply.calls and reply.finish == "complete" else reply.finish
    return {} if finish == "complete" else {"finish": finish}


def _wait_fields(effect: Effect, turn_loop: TurnLoop) -> SpanFields:
    """Return the fields that another process needs in order to send the awaited signal."""
    fields = {"durable": turn_loop.inbox.durable, "type": getattr(effect.returns, "__name__", None)}
    if isinstance(effect.returns, type) and is_record(effect.returns):
        fields["type"] = "record"
    return fields
