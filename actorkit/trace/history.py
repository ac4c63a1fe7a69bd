"""Records what a replay needs from an actor's past: scratchpads and model requests.

If each turn stored its whole scratchpad and its whole requests, the trace would grow with the
square of a conversation's length. Instead, most turns only point to the previous turn, and a
request stores only what it adds to an earlier request. Both chains end at the last turn that stored
the whole scratchpad, in the `state` field of its span.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Protocol, TypeVar

import attrs

from ..base import explicit_name
from ..codec import Json
from ..core import ActorInstance, TurnLoop, rollback
from ..values import CONVERSION_COST, field_names, isolate, paced
from .open_span import OpenSpan
from .pieces import PiecewiseEncoder
from .spans import SpanFields
from .states import StateWriter, StoredState
from .value_writer import LargeValue
from .values import LostValue, encode_exactly, plain_json

T = TypeVar("T")

# The scratchpad is stored again when later turns have stored as many bytes as the scratchpad took.
# Each turn counts as this many bytes, plus its outputs. The limits below also apply.
_BYTES_PER_TURN = 32
_MAX_TURNS = 2000
_MIN_SECONDS = 1
_MAX_SECONDS = 3600
_REQUESTS_KEPT = 4
_MESSAGES_ENCODED_AT_ONCE = 50
_REQUEST_FIELDS = ("instructions", "tools", "tool_choice", "max_tokens")

SpanPointer = tuple[str, str]
"""The id of a run, and the id of a span in that run."""


class ModelRequest(Protocol):
    """The part of `agents.Request` that is used here. This folder may not import `agents`."""

    instructions: str
    messages: tuple[object, ...]


@attrs.define(eq=False, repr=False, weakref_slot=False)
class ActorHistory:
    actor: ActorInstance
    open_turn: OpenSpan | None = None
    """The span of the turn in progress."""
    budget: Json = None
    """What an agent last reported about its budget, for the dashboard."""
    _bytes_since_state: int = 0
    _previous_turn: SpanPointer | None = None
    _state: StoredState | None = None
    _turns_since_state: int = 0
    _state_time: float = 0.0
    _last_requests: dict[str, tuple[ModelRequest, SpanPointer]] | None = None

    def begin(self, span: SpanFields) -> bool:
        """Return True if the turn must store the scratchpad. Otherwise link it to the last turn."""
        self._turns_since_state += 1
        self._bytes_since_state += _BYTES_PER_TURN
        state, age = self._state, span["start"] - self._state_time
        if state is None or self._previous_turn is None or age > _MAX_SECONDS:
            return True
        if age > _MIN_SECONDS or self._turns_since_state > _MAX_TURNS:
            # After a failure, another attempt would cost as much and fail too, so postpone it.
            size = state.size or _BYTES_PER_TURN * _MAX_TURNS
            is_due = self._bytes_since_state >= size or self._turns_since_state > _MAX_TURNS
            if is_due and state.size is not None:
                return True
        span["after"] = self._previous_turn
        return False

    def count_output(self, size: int) -> None:
        self._bytes_since_state += size

    def restart(self) -> None:
        """Make the next turn store its scratchpad, because earlier turns may have been purged."""
        self._state_time = -math.inf

    def store_state(
        self, turn_loop: TurnLoop, span: SpanFields, states: StateWriter, *, has_crashed: bool
    ) -> None:
        self._state = states.store(span, turn_loop, has_crashed=has_crashed)
        if (version := turn_loop.actor._actorkit_class_info.version) > 1:
            span["version"] = version
        if getattr(turn_loop.inbox, "family", None) is not None:
            span["member"] = True
        self._bytes_since_state, self._turns_since_state, self._state_time = 0, 0, span["start"]
        self._last_requests = None

    def end(self, span: SpanFields, has_committed: bool) -> None:
        if span["outcome"] == "returned":
            # A replay has no earlier checkpoints, so it cannot repeat a rollback.
            is_a_rollback = span["name"] == explicit_name(rollback)
            self._previous_turn = None if is_a_rollback else (span["run"], span["id"])
            return
        self._last_requests = None
        # A replay cannot rebuild the changes that an interrupted turn has committed.
        if has_committed or "after" not in span:
            self._previous_turn = None

    def request(
        self, request: ModelRequest, span: SpanFields, max_bytes: int
    ) -> Json | LostValue | LargeValue:
        """Encode only what the request adds to the last request with the same instructions."""
        last_requests = self._last_requests = self._last_requests or {}
        earlier, base = last_requests.pop(request.instructions, (None, None))
        kept = 0 if earlier is None else common_prefix_length(earlier.messages, request.messages)
        parts = {
            name: getattr(request, name)
            for name in _REQUEST_FIELDS
            if earlier is None or getattr(earlier, name) != getattr(request, name)
        }
        added = request.messages[kept:]
        data: Json | LostValue | LargeValue
        if len(added) > _MESSAGES_ENCODED_AT_ONCE:
            data = LargeValue(partial(self._encode_later, isolate(parts), added, max_bytes))
        elif isinstance(data := _encode_request(parts, added, max_bytes), LostValue):
            return data
        if base is not None:
            span["extends"] = [*base, kept]
        last_requests[request.instructions] = request, (span["run"], span["id"])
        if len(last_requests) > _REQUESTS_KEPT:
            del last_requests[next(iter(last_requests))]
        return data

    def _encode_later(
        self,
        parts: dict[str, object],
        messages: Sequence[object],
        max_bytes: int,
        _: PiecewiseEncoder,
    ) -> Json | LostValue:
        """`parts` is a copy, because a tool's schema can change. Messages are immutable."""
        if isinstance(data := _encode_request(parts, messages, max_bytes), LostValue):
            self._last_requests = None  # No further request may extend this one.
        return data


def whole_request(request: ModelRequest, max_bytes: int) -> Json | LostValue:
    parts = {name: getattr(request, name) for name in _REQUEST_FIELDS}
    return _encode_request(parts, request.messages, max_bytes)


def _encode_request(
    parts: dict[str, object], messages: Sequence[object], max_bytes: int
) -> Json | LostValue:
    fields = list(map(_message_fields, paced(messages, CONVERSION_COST)))

    def write() -> Json:
        encoded = list(map(plain_json, paced(fields, CONVERSION_COST)))
        return plain_json(parts) | {"messages": encoded}

    return encode_exactly(parts | {"messages": fields}, write, max_bytes)


def _message_fields(message: object) -> dict[str, object]:
    cls: type = type(message)
    names = _recorded_fields(cls)
    return {name: value for name in names if (value := getattr(message, name)) or name == "text"}


@lru_cache(maxsize=64)
def _recorded_fields(message_class: type) -> list[str]:
    # The first two fields are long, and the span of the reply already has them.
    left_out = ("reasoning", "thinking", "id", "time")
    return [name for name in field_names(message_class) if name not in left_out]


def common_prefix_length(old: Sequence[T], new: Sequence[T]) -> int:
    if new[: len(old)] == old:
        return len(old)
    pairs = enumerate(zip(old, new, strict=False))
    return next((place for place, (was, now) in pairs if was != now), len(new))


def history_of(turn_loop: TurnLoop | None) -> ActorHistory | None:
    """Return the actor's history, or None before its first traced turn."""
    state = None if turn_loop is None else turn_loop.interceptor_state
    return state if isinstance(state, ActorHistory) else None
