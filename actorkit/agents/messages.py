"""Requests, replies and messages in one form for every provider, and estimates of their size."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, Literal

import attrs

from ..base import stored_as
from ..core import TransientChunk
from ..values import ADDED_FIELD, LABEL_FIELD, Blob, Immutable
from .attachments import Attachment, describe, with_blob
from .usage import Usage

USABLE_CALL_ID = re.compile(r"[a-zA-Z0-9_-]{1,40}")
"""The ids of calls that every provider accepts."""
UNREADABLE = "not shown, because this model cannot read it"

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


def _attachments(attachments: Iterable[Attachment]) -> tuple[Attachment, ...]:
    return tuple(attachments)


@stored_as("Message")
@attrs.frozen
class Message(Immutable):
    """One message of a conversation.

    Args:
        role: Who the message is from: "user", "assistant" or "tool". A "tool" message holds the
            result of one call.
        text: The content.
        calls: In an assistant's message, the tool calls that the model made.
        call_id: In a tool's message, the id of the call.
        status: Whether the call or reply succeeded, failed or was interrupted. The values are "ok",
            "error", "interrupted" and "note". A "note" has the user's role, but actorkit wrote it.
        reasoning: Data that the provider wants back in later requests. Only its adapter reads this.
        attachments: In a user's or a tool's message, the images, PDFs and audio.
        thinking: In an assistant's message, what the model thought before it answered.
        id: Identifies the message among those of its agent, which sets it.
        time: When the agent added the message, in seconds since the epoch. It is None for a message
            that the first release stored.

    `reasoning`, `thinking`, `id` and `time` take no part in `==`.
    """

    role: Literal["user", "assistant", "tool"]
    text: str
    calls: tuple[ToolCall, ...] = attrs.field(default=(), converter=_calls)
    call_id: str = ""
    status: Literal["ok", "error", "interrupted", "note"] = "ok"
    reasoning: str = attrs.field(default="", repr=False, eq=False)
    attachments: tuple[Attachment, ...] = attrs.field(
        default=(), converter=_attachments, kw_only=True, **ADDED_FIELD
    )
    thinking: str = attrs.field(default="", kw_only=True, eq=False, **ADDED_FIELD)
    id: str = attrs.field(default="", kw_only=True, eq=False, **LABEL_FIELD)
    time: float | None = attrs.field(default=None, kw_only=True, eq=False, **LABEL_FIELD)


def labelled(message: Message, id: str, time: float | None) -> Message:
    return attrs.evolve(message, id=id, time=time)


def replace_blobs(message: Message, replace: Callable[[Blob], Blob]) -> Message:
    """Return the message with the content of its attachments removed, or put back."""
    if not message.attachments:
        return message
    attachments = (with_blob(each, replace(each._data)) for each in message.attachments)
    return attrs.evolve(message, attachments=attachments)


def without_attachments(message: Message, remark: str, dropped: Iterable[Attachment]) -> Message:
    """Replace some of the message's attachments by a line of text for each."""
    dropped = tuple(dropped)
    lines = [message.text, *(f"[{remark}: {describe(each)}]" for each in dropped)]
    kept = (each for each in message.attachments if each not in dropped)
    return attrs.evolve(message, text="\n".join(lines), attachments=kept) if dropped else message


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


@stored_as("Thinking")
@attrs.frozen
class Thinking(Immutable):
    """A piece of what the model thinks before it answers, as it is streamed.

    Attributes:
        text: The new text.
    """

    text: str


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


@stored_as("Request")
@attrs.frozen
class BriefRequest(Request):
    """A request whose `max_tokens` only keeps the answer short, and is not meant for thinking."""


@stored_as("Reply")
@attrs.frozen
class Reply:
    """The output of one model call.

    Args:
        text: What the model wrote.
        calls: The tool calls that the model made.
        usage: What the call consumed.
        finish: Whether the model ended the reply, or a length limit or a content filter did.
            "invalid_call" means that the provider could not parse the model's tool call, as with
            Groq's `tool_use_failed`. An agent then tells the model so, and the model tries again.
        reasoning: Data that the provider wants back in later requests, as in `Message`.
        thinking: What the model thought before it answered.
    """

    text: str = ""
    calls: tuple[ToolCall, ...] = attrs.field(default=(), converter=_calls)
    usage: Usage = Usage()
    finish: Literal["complete", "length", "refused", "invalid_call"] = "complete"
    reasoning: str = attrs.field(default="", repr=False, eq=False)
    thinking: str = attrs.field(default="", kw_only=True, eq=False, **ADDED_FIELD)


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
    if message.thinking:
        tokens += text_tokens(message.thinking)
    if isinstance(message, Message) and message.attachments:
        tokens += sum(each.tokens for each in message.attachments)
    for call in message.calls:
        tokens += _FRAMING_TOKENS + text_tokens(call.name) + text_tokens(call.arguments)
    return tokens


def message_size(message: Message) -> int:
    """Return roughly how many bytes of memory the message takes."""
    texts = (
        message.text,
        message.thinking,
        message.reasoning,
        *(it.arguments for it in message.calls),
    )
    return sum(map(len, texts)) + sum(each.size for each in message.attachments)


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
        lines += [f"[attachment: {describe(each)}]" for each in message.attachments]
        lines += [f"assistant calls {call.name}({call.arguments})" for call in message.calls]
    return "\n".join(lines)
