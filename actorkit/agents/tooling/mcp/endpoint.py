"""Opens the transport to an MCP server, and keeps the server's credentials out of errors."""

from __future__ import annotations

import os
import re
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

import anyio
import httpx2
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage

from ....core import current_interceptor
from ....masking import Scrubber, credentials_in, is_secret_name, mask_credentials, secrets_of
from ...messages import shortened
from .failures import RefusalCarrier, RequestRefused

# This leaves room for 20 MB of attachments in base64, and a copy in the structured content.
_MAX_MESSAGE_BYTES = 64_000_000
_MAX_ERROR_BYTES = 20_000
_MAX_TOKENS_KEPT = 16
_LOGIN_SECONDS = 300
_FAREWELL_SECONDS = 2
# The SDK gives a meaning to 400, 404 and 405, such as an expired session, so it must see those.
_REFUSALS = frozenset([401, 402, 403, 407, 408, 429, *range(500, 600)])
_SCRIPT = re.compile(r"(?!-)[^=\n]+\.(py|[cm]?js|ts|sh|rb|jar)")
_WAIT_HEADER = re.compile(r"date|retry-after(-ms)?|x-ratelimit-.*")


class McpEndpoint:
    """The command or the URL of a server, with its credentials."""

    def __init__(
        self,
        name: str,
        server: str | Sequence[str],
        env: dict[str, str],
        headers: dict[str, str],
        auth: httpx2.Auth | None,
    ) -> None:
        is_url = isinstance(server, str) and server.startswith(("http://", "https://"))
        if not (is_url or (isinstance(server, list | tuple) and server)):
            raise TypeError(f'{name}: give a URL, or a command as a list: ["python", "server.py"]')
        if (env and is_url) or ((headers or auth is not None) and not is_url):
            raise TypeError(f"{name}: env is for a command, and headers are for a URL, as is auth")
        if not isinstance(auth, httpx2.Auth | None):
            raise TypeError(f"{name}: auth is an httpx2.Auth, such as mcp.client.oauth.BearerAuth")
        self.name, self.is_remote = name, is_url
        self.login_seconds = None if auth is None else _LOGIN_SECONDS
        """The time limit of opening a session, if a person may have to sign in."""
        self._server, self._env, self._headers, self._auth = server, env, headers, auth
        self._interceptor = current_interceptor()
        self._tokens: list[str] = []
        self._secrets = [*credentials_in(headers), *(it for it in env.values() if len(it) >= 8)]
        if isinstance(server, str):
            self._secrets += _secrets_in_url(server)
        self._hide_secrets()

    def _hide_secrets(self) -> None:
        secrets = (*self._secrets, *self._tokens)
        self.scrub = Scrubber(secrets)
        if self._interceptor is not None:
            self._interceptor.hide(secrets)

    def hide_token_of(self, request: httpx2.Request) -> None:
        """Treat the token that `auth` has added to a request as a secret."""
        token = request.headers.get("authorization", "").rpartition(" ")[2]
        if token and token not in self._tokens:
            self._tokens = [*self._tokens, token][-_MAX_TOKENS_KEPT:]
            self._hide_secrets()

    def explain_early_exit(self) -> str:
        text = "its process ended before it answered"
        # The rest of the command is not shown, because it may hold a secret.
        for word in map(str, self._server[1:]):
            if _SCRIPT.fullmatch(word) and not os.path.exists(word):
                return f"{text}, and there is no file {os.path.abspath(word)}"
        return f"{text}. Check the command, and what the process wrote to standard error"

    @asynccontextmanager
    async def open(self, on_close: Callable[[], None]) -> AsyncIterator[Any]:
        """Yield the pair of streams that the SDK's client needs. The SDK's type is private."""
        async with AsyncExitStack() as stack:
            if isinstance(self._server, str):
                http = _HTTPClient(self, self._headers, self._auth)
                transport = streamable_http_client(
                    self._server,
                    http_client=await stack.enter_async_context(http),
                    max_sse_event_size=_MAX_MESSAGE_BYTES,
                    keep_open_on_network_error=True,
                )
            else:
                command, *args = map(str, self._server)
                transport = stdio_client(
                    StdioServerParameters(command=command, args=args, env=self._env)
                )
            incoming, outgoing = await stack.enter_async_context(transport)
            send, receive = anyio.create_memory_object_stream[SessionMessage | Exception]()

            # The client does not report that an idle server has died, so watch the stream's end.
            async def relay() -> None:
                with send, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                    async for message in incoming:
                        await send.send(message)
                on_close()

            with send, receive:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(relay)
                    yield receive, outgoing
                    tasks.cancel_scope.cancel()


def _secrets_in_url(url: str) -> Iterable[str]:
    yield from secrets_of(re.sub(r"(?<![:/])[/?].*", "", url), {})
    with suppress(httpx2.InvalidURL):
        yield from (it for key, it in httpx2.URL(url).params.multi_items() if is_secret_name(key))


class _HTTPClient(httpx2.AsyncClient):
    """Reports the status of a refused request, and limits the size of a response."""

    def __init__(
        self, endpoint: McpEndpoint, headers: dict[str, str], auth: httpx2.Auth | None
    ) -> None:
        super().__init__(headers=headers, auth=auth, timeout=httpx2.Timeout(30, read=None))
        self._endpoint = endpoint
        self.event_hooks["request"].append(self._on_request)

    async def _on_request(self, request: httpx2.Request) -> None:
        self._endpoint.hide_token_of(request)

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        # A DELETE ends the session, and a hung server would never answer it.
        with anyio.fail_after(_FAREWELL_SECONDS if request.method == "DELETE" else None):
            response = await super().send(request, **options)
        if _is_refusal(request, response.status_code):
            raise RefusalCarrier(await self._refusal_in(response))
        is_stream = response.headers.get("content-type", "").startswith("text/event-stream")
        if not is_stream and isinstance(response.stream, httpx2.AsyncByteStream):
            response.stream = _LimitedStream(response.stream)
        return response

    async def _refusal_in(self, response: httpx2.Response) -> RequestRefused:
        body = b""
        try:
            if isinstance(response.stream, httpx2.AsyncByteStream):
                response.stream = _LimitedStream(response.stream, _MAX_ERROR_BYTES)
            with anyio.move_on_after(_FAREWELL_SECONDS), suppress(httpx2.RequestError):
                body = await response.aread()
        finally:
            await response.aclose()
        # The text is masked first, because a secret that is cut short would not be recognised.
        text = mask_credentials(self._endpoint.scrub.mask(body.decode(errors="replace")))
        text = shortened(" ".join(text.split()), 500)
        status = response.status_code
        title = f"the MCP server {self._endpoint.name} answered with HTTP status {status}"
        headers = {key: it for key, it in response.headers.items() if _WAIT_HEADER.fullmatch(key)}
        return RequestRefused(f"{title}: {text}" if text else title, status, headers)


def _is_refusal(request: httpx2.Request, status: int) -> bool:
    if request.headers.get("mcp-method") == "server/discover":
        # An older server may reject this request in any way. The SDK then tries `initialize`.
        return status in (429, 503)
    return request.method == "POST" and status in _REFUSALS


class _LimitedStream(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream, limit: int = _MAX_MESSAGE_BYTES) -> None:
        self._stream, self._limit = stream, limit

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._stream:
            if (size := size + len(chunk)) > self._limit:
                raise httpx2.ReadError(f"the response has more than {self._limit:,} bytes")
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()
