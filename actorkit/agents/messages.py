"""What goes to a model and comes back, in the same form for every provider."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Literal

import attrs

from ..base import stored_as
from ..core import TransientChunk
from ..values import Immutable

_BYTES_PER_TOKEN = 4
_FRAMING_TOKENS = 4
_ENCODER = json.JSONEncoder(ensure_ascii=False)


def _as_json(arguments: str | Mapping[str, object]) -> str:
    return arguments if isinstance(arguments, str) else _ENCODER.encode(arguments)


@stored_as("ToolCall")
@attrs.frozen
class ToolCall(Immutable):
    """`arguments` is the JSON text as the model wrote it, which may be broken."""

    name: str
    arguments: str = attrs.field(default="{}", converter=_as_json)
    id: str = ""


def _calls(calls: Iterable[ToolCall]) -> tuple[ToolCall, ...]:
    return tuple(calls)


@stored_as("Message")
@attrs.frozen
class Message(Immutable):
    """An assistant's may hold `calls`. A tool's is the result of the call with its `call_id`."""

    role: Literal["user", "assistant", "tool"]
    text: str
    calls: tuple[ToolCall, ...] = attrs.field(default=(), converter=_calls)
    call_id: str = ""
    status: Literal["ok", "error", "interrupted", "note"] = "ok"
    """A note has the user's role, but was written by actorkit."""
    reasoning: str = attrs.field(default="", repr=False)
    """Whatever the provider wants to be given back. Only its adapter reads this."""


def note(text: str) -> Message:
    return Message("user", text, status="note")


@attrs.frozen
class Delta(TransientChunk, Immutable):
    """A piece of a reply's text. If `restarted`, the reply's earlier pieces are void."""

    text: str
    restarted: bool = False


@stored_as("Usage")
@attrs.frozen
class Usage(Immutable):
    """`cached_tokens` are those of the `input_tokens` that the provider's cache served."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    requests: int = 0

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            self.requests + other.requests,
        )


@stored_as("ToolSpec")
@attrs.frozen
class ToolSpec:
    """`parameters` is a JSON Schema."""

    name: str
    description: str
    parameters: dict[str, Any]

    @cached_property
    def _tokens(self) -> int:
        return text_tokens(f"{self.name} {self.description} {json.dumps(self.parameters)}")


def _messages(messages: Iterable[Message]) -> tuple[Message, ...]:
    return tuple(messages)


@stored_as("Request")
@attrs.frozen
class Request:
    messages: tuple[Message, ...] = attrs.field(converter=_messages)
    instructions: str = ""
    tools: tuple[ToolSpec, ...] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    max_tokens: int | None = None

    def _actorkit_hints(self, model: str) -> dict[str, str]:
        return {"model": model}

    @cached_property
    def tokens(self) -> int:
        """An estimate of its size."""
        return preamble_tokens(self.instructions, self.tools) + sum(
            map(message_tokens, self.messages)
        )


@stored_as("Reply")
@attrs.frozen
class Reply:
    """`finish` says whether the model ended it, or a limit or a filter did."""

    text: str = ""
    calls: tuple[ToolCall, ...] = attrs.field(default=(), converter=_calls)
    usage: Usage = Usage()
    finish: Literal["complete", "length", "refused"] = "complete"
    reasoning: str = attrs.field(default="", repr=False)


def arguments_of(call: ToolCall) -> dict[str, Any]:
    """Broken ones count as none: a server refuses a whole history that holds them."""
    try:
        arguments = json.loads(call.arguments)
        json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return {}
    return arguments if isinstance(arguments, dict) else {}


def text_tokens(text: str) -> int:
    """By bytes, so that Chinese is not taken for a quarter of its size."""
    size = len(text) if text.isascii() else len(text.encode(errors="replace"))
    return -(-size // _BYTES_PER_TOKEN)


def message_tokens(message: Message | Reply) -> int:
    tokens = _FRAMING_TOKENS + text_tokens(message.text)
    for call in message.calls:
        tokens += _FRAMING_TOKENS + text_tokens(call.name) + text_tokens(call.arguments)
    return tokens


def preamble_tokens(instructions: str, tools: Iterable[ToolSpec]) -> int:
    return text_tokens(instructions) + sum(each._tokens for each in tools)


def start_of(text: str, tokens: int) -> str:
    """As much of the text as fits."""
    size = max(tokens, 1) * _BYTES_PER_TOKEN
    return text[:size].encode(errors="replace")[:size].decode(errors="ignore")


def shortened(text: str, characters: int) -> str:
    return text if len(text) <= characters else f"{text[:characters]}…"


def without_surrogates(text: str) -> str:
    """Half a surrogate pair, as in a file's name, would make every later request fail."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def transcript_of(messages: Iterable[Message]) -> str:
    """A conversation for another model to read."""
    lines = []
    for message in messages:
        if message.text:
            lines.append(f"{message.role}: {message.text}")
        lines += [f"assistant calls {call.name}({call.arguments})" for call in message.calls]
    return "\n".join(lines)
