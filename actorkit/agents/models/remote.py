"""What the adapters to the official SDKs share: clients, keys, streams and errors."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, Protocol, Unpack
from urllib.parse import urlsplit

import anyio

from ...base import needs_extra
from ...core import Runtime, current_runtime
from ...masking import Scrubber, credentials_in
from ...tools import Semaphore, held_rate_limits, report_progress, status_of
from ..errors import BrokenReply, ContextOverflow
from ..messages import Reply, Request
from .model import Model, ModelOptions

_NO_KEY = "no-key"
_CLOSE_TIMEOUT = 2
# A server that ignores `max_tokens` must not fill the memory.
_MAX_EVENTS = 1_000_000
_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size|request_too_large|(prompt|input) is too long"
    r"|maximum context length|exceeds? (the )?(available )?context (size|window|limit|length)",
    re.IGNORECASE,
)
_PERMANENT_ERROR = re.compile("invalid_request|authentication|permission|billing|not_found")


class ReplyBuilder(Protocol):
    """Builds a reply from a stream's events."""

    def add_event(self, event: Any) -> str:
        """Return the new text that the event holds."""

    def reply(self) -> Reply | None:
        """Return the reply, or None if the stream did not say that it was finished."""


class RemoteModel(Model):
    """A model behind an SDK. `_provider` is also the name of the SDK's module and of its extra."""

    _client_class: str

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
        if isinstance(api_key, Semaphore):
            options["guards"] = [*options.get("guards", ()), api_key]
        super().__init__(name, **options)
        if base_url is not None and urlsplit(base_url).scheme not in ("http", "https"):
            raise ValueError(f"the model {name}: base_url must begin with http:// or https://")
        with needs_extra(self._provider, type(self).__name__):
            self._sdk = __import__(self._provider)
        # The provider's key from the environment must not be sent to another server.
        self._api_key = _NO_KEY if base_url and not api_key else api_key
        self._base_url, self._settings = base_url, dict(settings or {})
        self._headers = dict(headers or {})
        self._secrets = [
            *credentials_in(self._headers),
            api_key if isinstance(api_key, str) else "",
        ]
        self._address = f" at {urlsplit(base_url).netloc.rpartition('@')[2]}" if base_url else ""

    @abstractmethod
    async def _open_stream(self, client: Any, request: Request) -> tuple[Any, ReplyBuilder]: ...

    async def complete(self, request: Request) -> Reply:
        try:
            async with self._keyed_client() as client:
                return await self._exchange(client, request)
        except Exception as error:
            if status_of(error) != 429 and _OVERFLOW.search(text := str(error)):
                raise ContextOverflow(f"the model {self.name}: {text:.1000}") from error
            raise

    @asynccontextmanager
    async def _keyed_client(self) -> AsyncIterator[Any]:
        """Lend a client with its API key. The key is masked in any error that leaves the block."""
        runtime = current_runtime.get()
        pool = (
            _ClientPool(None) if runtime is None or runtime.closed else runtime.service(_ClientPool)
        )
        client = pool.acquire(self)
        try:
            if isinstance(self._api_key, Semaphore):
                client = client.with_options(api_key=self._api_key.current)
            try:
                yield client
            except Exception as error:
                key = None if client.api_key == _NO_KEY else client.api_key
                Scrubber((key, *self._secrets))(error)
                raise
        finally:
            await pool.release(self)

    async def _exchange(self, client: Any, request: Request) -> Reply:
        stream, builder = await self._open_stream(client, request)
        try:
            for limit in held_rate_limits():
                limit.observe(stream.response)
            for _ in range(_MAX_EVENTS):
                if (text := await self._read_event(stream, builder)) is None:
                    break
                if text:
                    await report_progress(text)
        finally:
            with anyio.move_on_after(_CLOSE_TIMEOUT, shield=True):
                await stream.close()
        if (reply := builder.reply()) is None:
            raise BrokenReply("the stream ended before the reply did")
        return reply

    async def _read_event(self, stream: Any, builder: ReplyBuilder) -> str | None:
        try:
            return builder.add_event(await anext(stream))
        except StopAsyncIteration:
            return None
        except self._sdk.APIConnectionError:
            raise
        except self._sdk.APIError as error:  # It came after a 200, so its status says nothing.
            kind = ValueError if _PERMANENT_ERROR.search(str(error.body)) else BrokenReply
            raise kind(f"the stream reported a failure: {error.body}") from error
        except (ValueError, TypeError, AttributeError, LookupError) as error:
            raise BrokenReply(f"the stream is malformed: {error}") from error

    def _new_client(self) -> Any:
        key = _NO_KEY if isinstance(self._api_key, Semaphore) else self._api_key
        given = {"api_key": key, "base_url": self._base_url, "default_headers": self._headers}
        options = {name: value for name, value in given.items() if value}
        # Retries and the time limit are the tool's. Only connecting has a limit of its own.
        timeout = self._sdk.Timeout(None, connect=10)
        return getattr(self._sdk, self._client_class)(max_retries=0, timeout=timeout, **options)


class _ClientPool:
    # Connections belong to one event loop, so each system has its own pool, until it closes.

    _MAX_IDLE = 32

    def __init__(self, runtime: Runtime | None) -> None:
        self._runtime = runtime
        self._open: dict[RemoteModel, Any] = {}
        self._users: dict[RemoteModel, int] = {}
        if runtime is not None:
            runtime.start_soon(self._close_at_the_end)

    def acquire(self, model: RemoteModel) -> Any:
        client = self._open[model] = self._open.pop(model, None) or model._new_client()
        self._users[model] = self._users.get(model, 0) + 1
        return client

    async def release(self, model: RemoteModel) -> None:
        if (users := self._users.pop(model)) > 1:
            self._users[model] = users - 1
        await self._close_idle()

    async def _close_at_the_end(self) -> None:
        assert self._runtime is not None
        if not self._runtime.closed:
            await self._runtime.ending.changed()
        await self._close_idle()

    async def _close_idle(self) -> None:
        keep = 0 if self._runtime is None or self._runtime.closed else self._MAX_IDLE
        idle = [model for model in self._open if model not in self._users]
        for client in [self._open.pop(model) for model in idle[: max(len(idle) - keep, 0)]]:
            with anyio.move_on_after(_CLOSE_TIMEOUT, shield=True):
                await client.close()
