"""The adapter for Anthropic's Messages API."""

from __future__ import annotations

import json
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, Literal

from ..messages import Message, Reply, Request, ToolCall, Usage, arguments_of
from .remote import RemoteModel, ReplyBuilder

if TYPE_CHECKING:
    from anthropic import types

Block = dict[str, Any]

_CACHED = {"cache_control": {"type": "ephemeral"}}
_THINKING = ("thinking", "redacted_thinking")
_COUNTS = (
    "input_tokens",
    "cache_creation_input_tokens",
    "cache_read_input_tokens",
    "output_tokens",
)
_FIELDS = {
    "text_delta": "text",
    "input_json_delta": "partial_json",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
}
_FINISHES: dict[str, Literal["length", "refused"]] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "pause_turn": "length",
    "refusal": "refused",
    "schema_enforcement_failed": "refused",
}


class AnthropicModel(RemoteModel):
    """A model behind Anthropic's Messages API. It takes the same options as `OpenAIModel`."""

    _provider = "anthropic"
    _client_class = "AsyncAnthropic"

    async def _open_stream(self, client: Any, request: Request) -> tuple[Any, ReplyBuilder]:
        body: dict[str, Any] = {}
        if request.instructions.strip():
            body["system"] = [{"type": "text", "text": request.instructions, **_CACHED}]
        if request.tools:
            body["tools"] = [
                {
                    "name": each.name,
                    "description": each.description,
                    "input_schema": each.parameters,
                }
                for each in request.tools
            ]
        turns, seal = _turns(request.messages, json.dumps([self.name, body]))
        # "required" is not passed on: some models, and all that think, refuse to be forced.
        if request.tools and request.tool_choice == "none":
            body["tool_choice"] = {"type": "none"}
        stream = await client.messages.create(
            model=self.name,
            messages=turns,
            max_tokens=self._output_limit(request),
            stream=True,
            extra_body=body | self._settings,
        )
        return stream, _AnthropicReplyBuilder(seal)


def _turns(messages: tuple[Message, ...], preamble: str) -> tuple[list[Block], str]:
    """Return the messages as the API's turns, and a digest of those turns.

    The API refuses a thinking block if anything before the block has changed. So a reply keeps the
    digest of its request, and its thinking is sent back only while that digest still matches.
    """
    turns: list[Block] = []
    seal = blake2b(preamble.encode(), digest_size=12)
    for message in messages:
        is_ours = message.reasoning.startswith('{"seal": ')  # Otherwise another model wrote it.
        kept = json.loads(message.reasoning) if is_ours else {}
        blocks = kept["blocks"] if kept.get("seal") == seal.hexdigest() else _blocks(message)
        seal.update(json.dumps(blocks).encode())
        role = "assistant" if message.role == "assistant" else "user"
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        elif blocks:
            turns.append({"role": role, "content": blocks})
        _give_ids(blocks, message.calls)
    if turns:
        turns[-1]["content"][-1] |= _CACHED
    return turns, seal.hexdigest()


def _give_ids(blocks: list[Block], calls: tuple[ToolCall, ...]) -> None:
    # The agent gives a call a new id if it has seen the original id before.
    uses = (block for block in blocks if block["type"] == "tool_use")
    for block, call in zip(uses, calls, strict=False):
        block["id"] = call.id


def _blocks(message: Message) -> list[Block]:
    if message.role == "tool":
        result = {"type": "tool_result", "tool_use_id": message.call_id, "content": message.text}
        return [result if message.status == "ok" else result | {"is_error": True}]
    text = [{"type": "text", "text": message.text}] if message.text.strip() else []
    return text + [_use(call) for call in message.calls]


def _use(call: ToolCall) -> Block:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments_of(call)}


class _AnthropicReplyBuilder:
    def __init__(self, seal: str) -> None:
        self._seal = seal
        self._blocks: dict[int, Block] = {}
        self._counts = dict.fromkeys(_COUNTS, 0)
        self._finish: str | None = None

    def add_event(self, event: types.RawMessageStreamEvent) -> str:
        if event.type == "message_start":
            self._count(event.message.usage)
        elif event.type == "message_delta":
            self._count(event.usage)
            self._finish = event.delta.stop_reason or self._finish
        elif event.type == "content_block_start":
            block = self._blocks[event.index] = event.content_block.to_dict(warnings=False)
            return str(block.get("text") or "")
        elif event.type == "content_block_delta" and (field := _FIELDS.get(event.delta.type)):
            block, piece = self._blocks[event.index], getattr(event.delta, field)
            block[field] = block.get(field, "") + piece
            return str(piece) if field == "text" else ""
        return ""

    def _count(self, usage: types.Usage | types.MessageDeltaUsage) -> None:
        for name in _COUNTS:  # They are running totals.
            self._counts[name] = max(self._counts[name], int(getattr(usage, name, None) or 0))

    def reply(self) -> Reply | None:
        if not self._finish:
            return None
        text, calls, blocks = "", [], []
        for block in self._blocks.values():
            if block["type"] == "text":
                text += block["text"]
                blocks += _blocks(Message("assistant", block["text"]))
            elif block["type"] == "tool_use":
                arguments = block.get("partial_json") or block.get("input") or {}
                calls.append(ToolCall(block["name"], arguments, block["id"]))
                blocks.append(_use(calls[-1]))
            elif block["type"] in _THINKING:
                blocks.append(block)
        thought = any(block["type"] in _THINKING for block in blocks)
        reasoning = json.dumps({"seal": self._seal, "blocks": blocks}) if thought else ""
        fresh, written, read, output = self._counts.values()
        usage = Usage(fresh + written + read, output, read)
        finish = _FINISHES.get(str(self._finish))
        return Reply(text, tuple(calls), usage, finish or "complete", reasoning)
