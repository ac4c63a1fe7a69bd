"""The connection to NATS. It promises nothing: what matters is sent again, or is in the store."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import Context, copy_context
from functools import partial
from random import Random
from typing import Any

import anyio
import nats.errors
from anyio.lowlevel import current_token
from nats.aio.client import Client

from supervisors import Backoff
from supervisors.lowlevel import backoff_seconds

from ..core import logger
from ..masking import Scrubber, secrets_of
from ..store import Bridge, open_bridge
from .credentials import problem_with_credentials
from .settings import Cluster, ClusterError

_MOST_WAITING = 20_000
_WHILE_IT_IS_AWAY = Backoff(0.05, maximum=1)
_DEFAULTS = {"ping_interval": 2, "max_outstanding_pings": 3, "reconnect_time_wait": 0.1}

Take = Callable[[bytes], None]


@asynccontextmanager
async def open_connection(cluster: Cluster) -> AsyncIterator[NatsConnection]:
    async with open_bridge() as bridge:
        connection = NatsConnection(cluster, bridge)
        try:
            with anyio.CancelScope(shield=True):
                await bridge(connection.open())
            yield connection
        finally:
            with anyio.CancelScope(shield=True):
                await bridge(connection.close())


class NatsConnection:
    """Its plain methods are for the system's event loop, and its async ones for asyncio's."""

    def __init__(self, cluster: Cluster, bridge: Bridge) -> None:
        self._cluster, self._client = cluster, Client()
        secrets = (it for url in cluster._servers for it in secrets_of(url, cluster._options))
        self._scrubber = Scrubber(tuple(secrets))
        self._native: Any = current_token().native_token
        self._context = copy_context()
        self._errands: deque[Callable[[], Any]] = deque()
        self._subscriptions: dict[str, tuple[Any, Take, str]] = {}
        self._trouble = "no answer"
        self._has_connected = self._is_closing = False

    @property
    def is_connected(self) -> bool:
        return self._client.is_connected

    @property
    def largest(self) -> int:
        return self._client.max_payload

    def send(self, subject: str, data: bytes) -> None:
        if len(self._errands) < _MOST_WAITING and self._client.is_connected:
            self._leave(partial(self._client.publish, subject, data))

    def subscribe(self, subject: str, take: Take, queue: str = "") -> None:
        self._leave(partial(self._subscribe, subject, take, queue))

    def unsubscribe(self, subject: str) -> None:
        self._leave(partial(self._unsubscribe, subject))

    async def open(self) -> None:
        self._loop, self._more = asyncio.get_running_loop(), asyncio.Event()
        self._sender = asyncio.create_task(self._send_all())
        await self._connect()

    async def _connect(self) -> None:
        if (problem := problem_with_credentials(self._cluster._options)) is not None:
            raise ClusterError(f"{self._cluster._title} cannot be reached: {problem}")
        options: dict[str, Any] = _DEFAULTS | {"reconnect_to_server_handler": _next_server}
        options |= self._cluster._options | {"max_reconnect_attempts": 1, "error_cb": self._note}
        options |= {"disconnected_cb": self._gone, "reconnected_cb": self._back}
        try:
            await (client := Client()).connect(
                self._cluster._servers, closed_cb=self._closed, **options
            )
        except Exception as error:
            if not isinstance(error, nats.errors.NoServersError):
                await self._note(error)
            raise ClusterError(
                f"{self._cluster._title} cannot be reached: {self._trouble}"
            ) from None
        client.options["max_reconnect_attempts"] = -1  # It has one limit for first and later tries.
        self._client, self._has_connected = client, True

    async def _note(self, error: Exception) -> None:
        words = self._scrubber.mask(f"{type(error).__name__}: {error}")
        if self.is_connected and words != self._trouble:
            logger.warning("%s: %s", self._cluster._title, words)
        if self._has_connected or "Authorization" not in self._trouble:
            self._trouble = words  # A server that has refused may then reset the connection.

    async def _gone(self) -> None:
        if self._has_connected and not self._is_closing:
            logger.warning("%s is away, and is waited for", self._cluster._title)

    async def _back(self) -> None:
        logger.warning("%s is back", self._cluster._title)

    async def _closed(self) -> None:
        """The client gives up for good after some errors of the server's."""
        if self._has_connected and not self._is_closing:
            self._has_connected = False
            self._errands.appendleft(self._start_afresh)
            self._more.set()

    async def _start_afresh(self) -> None:
        while not (self._has_connected or self._is_closing):
            await asyncio.sleep(_WHILE_IT_IS_AWAY.maximum)
            with suppress(ClusterError):
                await self._connect()
        wanted, self._subscriptions = self._subscriptions, {}
        for subject, (_, take, queue) in wanted.items():
            await self._subscribe(subject, take, queue)
        await self._back()

    async def close(self) -> None:
        self._is_closing = True
        self._more.set()
        with suppress(Exception):
            await asyncio.wait_for(self._sender, 1)
        with suppress(Exception):
            await asyncio.wait_for(self._client.close(), 1)

    def _leave(self, errand: Callable[[], Any]) -> None:
        self._errands.append(errand)
        if self._native is self._loop:
            self._more.set()
        else:
            self._loop.call_soon_threadsafe(self._more.set, context=Context())

    async def _send_all(self) -> None:
        while self._errands or not self._is_closing:
            if not self._errands:
                await self._more.wait()
                self._more.clear()
                continue
            with suppress(nats.errors.Error, OSError):
                await self._errands.popleft()()

    async def _subscribe(self, subject: str, take: Take, queue: str) -> None:
        async def arrived(message: Any) -> None:
            if self._native is self._loop:
                take(message.data)
            elif not self._is_closing:
                self._native.run_sync_soon(self._context.run, take, message.data)

        await self._unsubscribe(subject)
        self._subscriptions[subject] = (
            await self._client.subscribe(subject, queue, arrived),
            take,
            queue,
        )

    async def _unsubscribe(self, subject: str) -> None:
        if (subscription := self._subscriptions.pop(subject, None)) is not None:
            await subscription[0].unsubscribe()


def _next_server(servers: list[Any], info: object) -> tuple[Any, float]:
    server = min(servers, key=lambda each: each.reconnects)
    return server, backoff_seconds(_WHILE_IT_IS_AWAY, server.reconnects, Random())
