"""Models behind OpenAI's and Anthropic's protocols, which many other servers also speak."""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Unpack

from ...base import needs_extra
from ...tools import Semaphore
from .model import Model, ModelOptions
from .provider import ProviderModel

if TYPE_CHECKING:
    from openai import AsyncOpenAI


class OpenAIModel(ProviderModel):
    """A model behind OpenAI's protocol, such as OpenAI, DeepSeek, Ollama, vLLM or llama.cpp.

    The provider is recognised from `base_url`, or else from the name. Requests use the Chat
    Completions API, unless OpenAI requires the Responses API. It does so for the `-pro`, `-codex`
    and `-deep-research` models, and for requests with tools to the newest reasoning models. The
    settings `max_completion_tokens`, `reasoning_effort` and `verbosity` are then translated, and
    any other setting is sent unchanged.

    The protocol cannot mark a tool's result as an error, so the model gets an error as
    `{"error": "..."}`.

    Args:
        name: The provider's name for the model.
        base_url: The address of a server other than OpenAI's. It usually ends in `/v1`.
        api_key: A key, or a `Semaphore.of(keys)`. The key in the environment is the default, unless
            `base_url` is given.
        settings: Extra fields for the body of each request, such as `temperature`.
        headers: Extra HTTP headers for each request.
        **options: The options of `Model`.

    Raises:
        ImportError: The `openai` extra is not installed.
        ValueError: `base_url` does not begin with http:// or https://.
    """

    _provider = "openai"

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | Semaphore[str] | None = None,
        settings: Mapping[str, object] | None = None,
        headers: Mapping[str, str] | None = None,
        **options: Unpack[ModelOptions],
    ) -> None:
        with needs_extra("openai", "OpenAIModel"):
            from .bridge.openai_endpoint import OpenAIEndpoint

        endpoint = OpenAIEndpoint(name, base_url, dict(settings or {}))
        self._actorkit_configure(endpoint, api_key, headers, options)
        Model.__init__(self, name, **options)

    @asynccontextmanager
    async def _sdk_client(self) -> AsyncIterator[AsyncOpenAI]:
        async with self._actorkit_connected(self._actorkit_endpoint) as backend:
            assert backend.provider is not None
            yield backend.provider.client


class AnthropicModel(ProviderModel):
    """A model behind Anthropic's Messages API, at Anthropic or on any other server.

    The instructions and the last message are marked for the cache. A tool call is never forced,
    because models that think refuse that.

    Args:
        name: The provider's name for the model.
        base_url: The address of a server other than Anthropic's, usually without `/v1`.
        api_key: A key, or a `Semaphore.of(keys)`. The key in the environment is the default, unless
            `base_url` is given.
        settings: Extra fields for the body of each request, such as `temperature`.
        headers: Extra HTTP headers for each request.
        **options: The options of `Model`.

    Raises:
        ImportError: The `anthropic` extra is not installed.
        ValueError: `base_url` does not begin with http:// or https://.
    """

    _provider = "anthropic"

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | Semaphore[str] | None = None,
        settings: Mapping[str, object] | None = None,
        headers: Mapping[str, str] | None = None,
        **options: Unpack[ModelOptions],
    ) -> None:
        with needs_extra("anthropic", "AnthropicModel"):
            from .bridge.anthropic_endpoint import AnthropicEndpoint

        endpoint = AnthropicEndpoint(name, base_url, dict(settings or {}))
        self._actorkit_configure(endpoint, api_key, headers, options)
        Model.__init__(self, name, **options)
