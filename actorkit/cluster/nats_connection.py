"""The connection to NATS. It may lose any message: callers send again, or use the store."""

from __future__ import annotations

import asyncio
import re
from collections import UserString, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from contextvars import Context, copy_context
from functools import partial
from importlib import import_module
from pathlib import Path
from random import Random
from typing import Any

import anyio
import nats.errors
from anyio.lowlevel import current_token
from nats.aio.client import DEFAULT_PENDING_SIZE, Client, Server
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from supervisors import Backoff
from supervisors.lowlevel import backoff_seconds

from ..base import needs_extra
from ..core import logger
from ..masking import Scrubber, secrets_of
from ..store import open_bridge
from .settings import Cluster, ClusterError

_MAX_QUEUED = 20_000
_RECONNECT_BACKOFF = Backoff(0.05, maximum=1)
_DEFAULTS = {"ping_interval": 2, "max_outstanding_pings": 3, "reconnect_time_wait": 0.1}
_NKEY_OPTIONS = ("user_credentials", "nkeys_seed", "nkeys_seed_str")
_CREDENTIALS_SECTIONS = (rb"BEGIN NATS USER JWT.*\n\S+\n", rb"BEGIN USER NKEY SEED.*\n\S+\n")

Receiver = Callable[[bytes], None]


@asynccontextmanager
async def open_connection(cluster: Cluster) -> AsyncIterator[NatsConnection]:
    async with open_bridge() as bridge:
        connection = NatsConnection(cluster)
        try:
            with anyio.CancelScope(shield=True):
                await bridge(connection.open())
            yield connection
        finally:
            with anyio.CancelScope(shield=True):
                await bridge(connection.close())


class NatsConnection:
    """Call the plain methods from the system's event loop, and the async methods on asyncio.

    The plain methods never wait. They queue an operation, and one asyncio task runs the operations
    in order. On asyncio, a message skips that queue if it can be published without waiting.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._client = cluster, Client()
        secrets = (it for url in cluster._servers for it in secrets_of(url, cluster._options))
        self._scrubber = Scrubber(tuple(secrets))
        self._system_token: Any = current_token().native_token  # An asyncio loop, or a trio token.
        self._context = copy_context()
        self._operations: deque[Callable[[], Awaitable[None]]] = deque()
        self._subscriptions: dict[str, tuple[Subscription, Receiver, str]] = {}
        self._buffer_size: int = cluster._options.get("pending_size", DEFAULT_PENDING_SIZE)
        self._last_error = "no answer"
        self._has_connected = self._is_closing = self._is_worker_idle = False

    @property
    def is_connected(self) -> bool:
        return self._client.is_connected

    @property
    def max_payload(self) -> int:
        return self._client.max_payload

    def send(self, subject: str, data: bytes) -> None:
        if not self._client.is_connected:
            return
        if self._can_publish_at_once(data):
            self._publish_at_once(subject, data)
        elif len(self._operations) < _MAX_QUEUED:
            self._enqueue(partial(self._client.publish, subject, data))

    def _can_publish_at_once(self, data: bytes) -> bool:
        if self._system_token is not self._loop or self._operations or not self._is_worker_idle:
            return False
        # nats-py waits for a flush only if its buffer is full. Half leaves room for the headers.
        return self._client.pending_data_size + len(data) < self._buffer_size // 2

    def _publish_at_once(self, subject: str, data: bytes) -> None:
        """Run the coroutine here, which saves a round of the event loop for each message.

        It adds the message to a buffer and ends. On a broken connection it may wait instead, and
        it is then abandoned, as if NATS had lost the message.
        """
        publishing = self._client.publish(subject, data)
        try:
            publishing.send(None)
        except (StopIteration, nats.errors.Error, OSError):
            return
        publishing.close()

    def subscribe(self, subject: str, receiver: Receiver, queue: str = "") -> None:
        self._enqueue(partial(self._subscribe, subject, receiver, queue))

    def unsubscribe(self, subject: str) -> None:
        self._enqueue(partial(self._unsubscribe, subject))

    async def open(self) -> None:
        self._loop, self._wakeup = asyncio.get_running_loop(), asyncio.Event()
        self._worker = asyncio.create_task(self._run_operations())
        await self._connect()

    async def _connect(self) -> None:
        if (problem := _problem_with_credentials(self._cluster._options)) is not None:
            raise ClusterError(f"{self._cluster._title} cannot be reached: {problem}")
        defaults: dict[str, Any] = _DEFAULTS | {"reconnect_to_server_handler": _next_server}
        client = Client()
        try:
            await client.connect(
                self._cluster._servers,
                max_reconnect_attempts=1,
                error_cb=self._on_error,
                disconnected_cb=self._on_disconnected,
                reconnected_cb=self._on_reconnected,
                closed_cb=self._on_closed,
                **defaults | self._cluster._options,
            )
        except Exception as error:
            if not isinstance(error, nats.errors.NoServersError):
                await self._on_error(error)
            raise ClusterError(
                f"{self._cluster._title} cannot be reached: {self._last_error}"
            ) from None
        # One option limits both the first attempts and the reconnections, which must never end.
        client.options["max_reconnect_attempts"] = -1
        self._client, self._has_connected = client, True

    async def _on_error(self, error: Exception) -> None:
        text = self._scrubber.mask(f"{type(error).__name__}: {error}")
        if self.is_connected and text != self._last_error:
            logger.warning("%s: %s", self._cluster._title, text)
        # A server that refuses the credentials may then reset the connection. Keep the first error.
        if self._has_connected or "Authorization" not in self._last_error:
            self._last_error = text

    async def _on_disconnected(self) -> None:
        if self._has_connected and not self._is_closing:
            logger.warning("%s is unreachable, retrying", self._cluster._title)

    async def _on_reconnected(self) -> None:
        logger.warning("%s is back", self._cluster._title)

    async def _on_closed(self) -> None:
        """After some server errors the client stops reconnecting, so a new client is needed."""
        if self._has_connected and not self._is_closing:
            self._has_connected = False
            self._operations.appendleft(self._replace_client)
            self._wakeup.set()

    async def _replace_client(self) -> None:
        while not (self._has_connected or self._is_closing):
            await asyncio.sleep(_RECONNECT_BACKOFF.maximum)
            with suppress(ClusterError):
                await self._connect()
        wanted, self._subscriptions = self._subscriptions, {}
        for subject, (_, receiver, queue) in wanted.items():
            await self._subscribe(subject, receiver, queue)
        await self._on_reconnected()

    async def close(self) -> None:
        self._is_closing = True
        self._wakeup.set()
        with suppress(Exception):
            await asyncio.wait_for(self._worker, 1)
        with suppress(Exception):
            await asyncio.wait_for(self._client.close(), 1)

    def _enqueue(self, operation: Callable[[], Awaitable[None]]) -> None:
        self._operations.append(operation)
        if self._system_token is self._loop:
            self._wakeup.set()
        else:
            self._loop.call_soon_threadsafe(self._wakeup.set, context=Context())

    async def _run_operations(self) -> None:
        while self._operations or not self._is_closing:
            if not self._operations:
                self._is_worker_idle = True
                await self._wakeup.wait()
                self._is_worker_idle = False
                self._wakeup.clear()
                continue
            with suppress(nats.errors.Error, OSError):
                await self._operations.popleft()()

    async def _subscribe(self, subject: str, receiver: Receiver, queue: str) -> None:
        async def on_message(message: Msg) -> None:
            if self._system_token is self._loop:
                receiver(message.data)
            elif not self._is_closing:
                self._system_token.run_sync_soon(self._context.run, receiver, message.data)

        await self._unsubscribe(subject)
        subscription = await self._client.subscribe(subject, queue, on_message)
        self._subscriptions[subject] = subscription, receiver, queue

    async def _unsubscribe(self, subject: str) -> None:
        if (subscription := self._subscriptions.pop(subject, None)) is not None:
            await subscription[0].unsubscribe()


def _next_server(servers: list[Server], info: object) -> tuple[Server, float]:
    server = min(servers, key=lambda each: each.reconnects)
    return server, backoff_seconds(_RECONNECT_BACKOFF, server.reconnects, Random())


def _problem_with_credentials(options: Mapping[str, object]) -> str | None:
    """Describe what is wrong without quoting the credentials, or return None.

    Given a file without a JWT, nats-py would read past its end for ever and block the event loop.
    """
    if any(options.get(name) is not None for name in _NKEY_OPTIONS):
        with needs_extra("cluster", "A NATS credentials file or seed"):
            import_module("nkeys")
    credentials = options.get("user_credentials")
    if isinstance(credentials, UserString):
        content = credentials.data.encode()
    elif isinstance(credentials, str | Path):
        try:
            content = Path(credentials).read_bytes()
        except OSError as error:
            # The error's own text has the file's name, which may be the secret, passed by mistake.
            return f"the file in user_credentials cannot be read: {error.strerror}"
    else:
        return None
    if all(re.search(section, content) for section in _CREDENTIALS_SECTIONS):
        return None
    return "user_credentials must be a .creds file with a JWT, a seed and Unix line endings"
