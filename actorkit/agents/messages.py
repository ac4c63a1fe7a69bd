"""Requests, replies and messages in one form for every provider, and estimates of their size."""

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
    """A model's request to call a tool.

    Args:
        name: The name of the tool.
        arguments: The JSON text as the model wrote it, which may be invalid. A mapping is converted
            to JSON text.
        id: Links the call to the message that holds its result.
    """

    name: str
    arguments: str = attrs.field(default="{}", converter=_as_json)
    id: str = ""


def _calls(calls: Iterable[ToolCall]) -> tuple[ToolCall, ...]:
    return tuple(calls)


@stored_as("Message")
@attrs.frozen
class Message(Immutable):
    """One message of a conversation.

    Args:
        role: Who the message is from. A "tool" message holds the result of one call.
        text: The content.
        calls: In an assistant's message, the tool calls that the model made.
        call_id: In a tool's message, the id of the call.
        status: Whether the call or reply succeeded, failed or was interrupted. A "note" has the
            user's role, but actorkit wrote it.
        reasoning: Data that the provider wants back in later requests. Only its adapter reads this.
    """

    role: Literal["user", "assistant", "tool"]
    text: str
    calls: tuple[ToolCall, ...] = attrs.field(default=(), converter=_calls)
    call_id: str = ""
    status: Literal["ok", "error", "interrupted", "note"] = "ok"
    reasoning: str = attrs.field(default="", repr=False)


def note(text: str) -> Message:
    return Message("user", text, status="note")


@attrs.frozen
class Delta(TransientChunk, Immutable):
    """A piece of a reply's text, as it is streamed.

    Attributes:
        text: The new text.
        restarted: True if the reply has started again, as after a retry. Discard the text that you
            have shown for this reply.
    """

    text: str
    restarted: bool = False


@stored_as("Usage")
@attrs.frozen
class Usage(Immutable):
    """What model calls have consumed. Two usages can be added with `+`.

    Attributes:
        input_tokens: The tokens of the requests, including the cached tokens.
        output_tokens: The tokens of the replies.
        cached_tokens: The input tokens that the provider read from its cache.
        requests: The number of requests.
    """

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
    """The description of a tool that is sent to a model.

    Args:
        name: The name by which the model calls the tool.
        description: What the tool does.
        parameters: The JSON Schema of the tool's arguments.
    """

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
    """The input of one model call.

    Args:
        messages: The conversation so far.
        instructions: The system prompt.
        tools: The tools to describe to the model.
        tool_choice: Whether the model may, must not or must call a tool.
        max_tokens: A limit on the reply's length. The model's own `max_tokens` also applies.
    """

    messages: tuple[Message, ...] = attrs.field(converter=_messages)
    instructions: str = ""
    tools: tuple[ToolSpec, ...] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    max_tokens: int | None = None

    def _actorkit_hints(self, model: str) -> dict[str, str]:
        return {"model": model}

    @cached_property
    def tokens(self) -> int:
        """The estimated size of the request, in tokens."""
        return preamble_tokens(self.instructions, self.tools) + sum(
            map(message_tokens, self.messages)
        )


@stored_as("Reply")
@attrs.frozen
class Reply:
    """The output of one model call.

    Args:
        text: What the model wrote.
        calls: The tool calls that the model made.
        usage: What the call consumed.
        finish: Whether the model ended the reply, or a length limit or a content filter did.
        reasoning: Data that the provider wants back in later requests, as in `Message`.
    """

    text: str = ""
    calls: tuple[ToolCall, ...] = attrs.field(default=(), converter=_calls)
    usage: Usage = Usage()
    finish: Literal["complete", "length", "refused"] = "complete"
    reasoning: str = attrs.field(default="", repr=False)


def arguments_of(call: ToolCall) -> dict[str, Any]:
    # Invalid arguments count as empty, because a server refuses any history that contains them.
    try:
        arguments = json.loads(call.arguments)
        json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return {}
    return arguments if isinstance(arguments, dict) else {}


def text_tokens(text: str) -> int:
    # Counting characters instead of bytes would greatly underestimate text such as Chinese.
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
    """Return the longest start of the text that fits in this many tokens."""
    size = max(tokens, 1) * _BYTES_PER_TOKEN
    return text[:size].encode(errors="replace")[:size].decode(errors="ignore")


def shortened(text: str, characters: int) -> str:
    return text if len(text) <= characters else f"{text[:characters]}…"


def without_surrogates(text: str) -> str:
    # Half of a surrogate pair, which a file name may contain, would make every later request fail.
    return text if text.isascii() else text.encode(errors="replace").decode()


def transcript_of(messages: Iterable[Message]) -> str:
    """Write a conversation as plain text, for another model to read."""
    lines = []
    for message in messages:
        if message.text:
            lines.append(f"{message.role}: {message.text}")
        lines += [f"assistant calls {call.name}({call.arguments})" for call in message.calls]
    return "\n".join(lines)
