"""The model that reaches any provider through pydantic-ai's model layer."""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from decimal import Decimal
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Unpack
from urllib.parse import urlsplit

from ...base import needs_extra
from ...masking import Scrubber, credentials_in
from ...tools import Semaphore
from ..attachments import Attachment
from ..messages import Reply, Request
from ..usage import Usage
from .model import Model, ModelOptions

if TYPE_CHECKING:
    from .bridge import Backend, Endpoint

NO_KEY = "no-key"


class ProviderModel(Model):
    """A model of any provider that pydantic-ai supports.

    pydantic-ai only translates each request and reply. Retries, guards, fallbacks and recording are
    done by actorkit, as for every `Model`. The SDK's own retries are turned off.

    "openai:NAME" uses the Responses API, also with a `base_url`. For a server that has only Chat
    Completions, use "openai-chat:NAME" or `OpenAIModel`. The cache is turned on for Anthropic and
    Bedrock, unless you pass `settings={"cache": False}`.

    Args:
        model: Text of the form "provider:name", such as "anthropic:claude-sonnet-5-5", or an
            instance of a pydantic-ai model, such as `OpenAIChatModel(name, provider=...)`. Pass an
            instance to configure the client yourself.
        base_url: The address of a server other than the provider's own. The key in the environment
            is then not sent, but the SDK's variables for headers still apply. Bedrock's requests
            are still signed with your AWS credentials.
        api_key: A key, or a `Semaphore.of(keys)` that lends one key to each call. The key in the
            environment is the default, unless `base_url` is given.
        settings: pydantic-ai's `ModelSettings`, such as `{"temperature": 0, "thinking": "low"}`.
        headers: Extra HTTP headers for each request.
        **options: The options of `Model`. The default `window` is the one that pydantic-ai knows
            for this model, or else 128,000.

    Raises:
        ImportError: The provider's SDK is not installed.
        TypeError: `model` is of another type, or an instance comes with `base_url` or `api_key`.
        ValueError: The provider is unknown, or `base_url` does not begin with http:// or https://.

    **Thinking.** Turn thinking on with `settings={"thinking": True}`. What the model thinks is in
    `Message.thinking` and `Reply.thinking`, and is never part of the answer or of a `Delta`. That
    includes a `<think>` block in the text of a local model.

    Many providers need their signatures, reasoning or call ids back in the next request. These are
    stored with the message, so they survive a restart. They are sent only to the same model at the
    same host, so a fallback gets only the text and the calls. Anthropic refuses a thinking block if
    anything before it has changed. So once the context has been masked or summarised, the blocks
    after the change are left out.
    """

    def __init__(
        self,
        model: str | Backend,
        *,
        base_url: str | None = None,
        api_key: str | Semaphore[str] | None = None,
        settings: Mapping[str, object] | None = None,
        headers: Mapping[str, str] | None = None,
        **options: Unpack[ModelOptions],
    ) -> None:
        with needs_extra("models", "ProviderModel"):
            from .bridge import endpoint_for

        if not isinstance(model, str) and (base_url or api_key):
            raise TypeError("give base_url and api_key to the provider of the pydantic-ai model")
        self._actorkit_configure(
            endpoint_for(model, base_url, settings or {}), api_key, headers, options
        )
        backend = self.__description
        if isinstance(window := backend.profile.get("context_window"), int):
            options.setdefault("window", window)
        limits = {**(backend.settings or {}), **(settings or {})}
        if isinstance(max_tokens := limits.get("max_tokens"), int):
            options.setdefault("max_tokens", max_tokens)
        if isinstance(fallback := options.get("fallback"), str):
            options["fallback"] = ProviderModel(fallback)
        super().__init__(backend.model_name, **options)
        self._provider = backend.system

    def _actorkit_configure(
        self,
        endpoint: Endpoint,
        api_key: str | Semaphore[str] | None,
        headers: Mapping[str, str] | None,
        options: ModelOptions,
    ) -> None:
        if unknown := sorted(options.keys() - ModelOptions.__annotations__.keys()):
            raise TypeError(
                f"{type(self).__name__} has no option {unknown[0]!r}. If it is a setting of the"
                f' provider, write settings={{"{unknown[0]}": ...}}'
            )
        base_url = endpoint.base_url
        if base_url is not None and urlsplit(base_url).scheme not in ("http", "https"):
            raise ValueError("a model's base_url must begin with http:// or https://")
        if isinstance(api_key, Semaphore):
            options["guards"] = [*options.get("guards", ()), api_key]
        # The provider's key from the environment must not be sent to another server. AWS
        # credentials only sign a request, and Bedrock's private endpoints need them.
        hides_key = base_url and not endpoint.name.startswith("bedrock:")
        self._api_key = NO_KEY if hides_key and not api_key else api_key
        self._actorkit_endpoint, self._headers = endpoint, dict(headers or {})
        self._secrets = [
            *credentials_in(self._headers),
            *credentials_in(endpoint.settings.get("extra_headers") or {}),
            api_key if isinstance(api_key, str) else "",
        ]
        self._address = f" at {urlsplit(base_url).netloc.rpartition('@')[2]}" if base_url else ""

    @cached_property
    def __description(self) -> Backend:
        """A backend that never sends anything. It tells what the model can do, without a key."""
        return self._actorkit_endpoint.connect(NO_KEY)

    def accepts(self, attachment: Attachment) -> bool:
        """Return whether the model can take this attachment, without actorkit fetching a URL.

        The answer comes from pydantic-ai's profiles, which describe what each API takes, but mark
        few models as text-only. So the answer is True for an image with a local model, and with
        hosted text-only models such as `deepseek-chat`, `o3-mini` and `gpt-3.5-turbo`. The
        provider's refusal then becomes a `ModelError`. To refuse such an attachment in advance,
        override this method.

        Args:
            attachment: An attachment of a prompt or of a tool's result.
        """
        from .bridge import accepts

        return accepts(self.__description, attachment)

    async def complete(self, request: Request) -> Reply:
        """Make one attempt at a request, without guards or retries.

        Args:
            request: What to send to the provider.

        Returns:
            The provider's reply.

        Raises:
            ContextOverflow: The request is too long for the model.

        If the call is cancelled, the request is abandoned. The provider may still bill it.
        """
        from .bridge import exchange

        endpoint = self._actorkit_endpoint.for_request(request)
        async with self._actorkit_connected(endpoint) as backend:
            settings = endpoint.settings_for(backend, self._output_limit(request), self._headers)
            return await exchange(backend, request, settings)

    @asynccontextmanager
    async def _actorkit_connected(self, endpoint: Endpoint) -> AsyncIterator[Backend]:
        """Lend a backend with its API key. The key is masked in any error that leaves the block."""
        from .bridge import key_of, lend_backend

        key = self._api_key.current if isinstance(self._api_key, Semaphore) else self._api_key
        async with lend_backend(endpoint, key) as backend:
            try:
                yield backend
            except Exception as error:
                used = key or key_of(backend)
                Scrubber((None if used == NO_KEY else used, *self._secrets))(error)
                raise

    def _actorkit_listed_cost(self, usage: Usage) -> Decimal | None:
        from .bridge import listed_cost

        return listed_cost(self.__description, usage)

    def _actorkit_thinks(self) -> bool:
        return super()._actorkit_thinks() or self._actorkit_endpoint.thinks(self.__description)


def resolve_model_names(owner: object) -> None:
    """Replace each "provider:name" in an agent's or a team's options by a `ProviderModel`."""
    for option in ("model", "summariser", "router"):
        if isinstance(text := getattr(owner, option, None), str):
            setattr(owner, option, _shared_model(text))


# Agents that name the same model share it, and so share its connections.
_shared_model = lru_cache(maxsize=256)(ProviderModel)
