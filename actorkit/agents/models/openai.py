"""The adapter for OpenAI's Chat Completions API."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

from ..messages import Message, Reply, Request, ToolCall, ToolSpec, Usage, arguments_of
from .remote import RemoteModel, ReplyBuilder

if TYPE_CHECKING:
    from openai.types.chat.chat_completion_chunk import ChatCompletionChunk, ChoiceDeltaToolCall

_FINISHES: dict[str, Literal["length", "refused"]] = {
    "length": "length",
    "content_filter": "refused",
}


class OpenAIModel(RemoteModel):
    """A model behind the Chat Completions API, such as OpenAI, Ollama, vLLM or llama.cpp.

    Args:
        name: The provider's name for the model.
        base_url: The address of a server other than OpenAI's.
        api_key: A key, or a `Semaphore.of(keys)`. The key in the environment is the default, unless
            `base_url` is given.
        settings: Extra fields for the body of each request, such as `temperature`.
        headers: Extra HTTP headers for each request.
        **options: The options of `Model`.

    Raises:
        ValueError: `base_url` does not begin with http:// or https://.
    """

    _provider = "openai"
    _client_class = "AsyncOpenAI"

    async def _open_stream(self, client: Any, request: Request) -> tuple[Any, ReplyBuilder]:
        messages = [_message(each) for each in request.messages]
        if request.instructions:
            messages.insert(0, {"role": "system", "content": request.instructions})
        # OpenAI's newer models refuse the old name, and Ollama ignores the new one.
        is_official = client.base_url.host.endswith(("openai.com", "azure.com"))
        is_new = is_official or "max_completion_tokens" in self._settings
        body: dict[str, Any] = {
            "max_completion_tokens" if is_new else "max_tokens": self._output_limit(request)
        }
        if request.tools:
            body["tools"] = [_tool(each) for each in request.tools]
            if request.tool_choice != "auto":
                body["tool_choice"] = request.tool_choice
        stream = await client.chat.completions.create(
            model=self.name,
            messages=messages,
            stream=True,
            stream_options={"include_usage": True},
            extra_body=body | self._settings,
        )
        return stream, _OpenAIReplyBuilder()


def _tool(spec: ToolSpec) -> dict[str, Any]:
    function = {"name": spec.name, "description": spec.description, "parameters": spec.parameters}
    return {"type": "function", "function": function}


def _message(message: Message) -> dict[str, Any]:
    sent: dict[str, Any] = {"role": message.role, "content": message.text}
    if message.role == "tool":
        sent["tool_call_id"] = message.call_id
    if message.calls:
        sent["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {
                    "name": call.name,
                    "arguments": call.arguments if arguments_of(call) else "{}",
                },
            }
            for call in message.calls
        ]
    return sent


class _OpenAIReplyBuilder:
    def __init__(self) -> None:
        self._text: list[str] = []
        self._calls: list[dict[str, str]] = []
        self._by_index: dict[int | None, dict[str, str]] = {}
        self._usage = Usage()
        self._finish: str | None = None
        self._refused = False

    def add_event(self, event: ChatCompletionChunk) -> str:
        if (usage := event.usage) is not None:
            details = usage.prompt_tokens_details
            cached = details.cached_tokens if details else 0
            counts = usage.prompt_tokens, usage.completion_tokens, cached
            self._usage = Usage(*(max(int(count or 0), 0) for count in counts))
        if not event.choices or (choice := event.choices[0]).index:
            return ""
        self._finish = choice.finish_reason or self._finish
        if (delta := choice.delta) is None:
            return ""
        for part in delta.tool_calls or ():
            self._add_call_part(part)
        self._refused = self._refused or bool(delta.refusal)
        self._text.append(text := "" + (delta.content or delta.refusal or ""))
        return text

    def _add_call_part(self, part: ChoiceDeltaToolCall) -> None:
        call = self._by_index.get(part.index)
        name, arguments = (
            (part.function.name, part.function.arguments) if part.function else ("", "")
        )
        # Some servers send whole calls, all with one index or with none.
        is_another = call is not None and name and call["name"] and call["arguments"]
        if call is None or (is_another and (part.id != call["id"] or _is_whole(call))):
            call = self._by_index[part.index] = {"name": "", "arguments": "", "id": ""}
            self._calls.append(call)
        call["id"], call["name"] = (
            call["id"] or "" + (part.id or ""),
            call["name"] or "" + (name or ""),
        )
        call["arguments"] += arguments or ""

    def reply(self) -> Reply | None:
        if not self._finish or self._finish in ("abort", "error"):  # From vLLM, and from proxies.
            return None
        calls = tuple(ToolCall(each["name"], each["arguments"], each["id"]) for each in self._calls)
        finish = _FINISHES.get("content_filter" if self._refused else str(self._finish))
        return Reply("".join(self._text), calls, self._usage, finish or "complete")


def _is_whole(call: dict[str, str]) -> bool:
    return call["arguments"].count("{") == call["arguments"].count("}")
