"""The connections to PostgreSQL. While the server is unavailable, each query is retried."""

from __future__ import annotations

import asyncio
import itertools
import math
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from random import Random
from typing import TYPE_CHECKING, Any, TypeVar

import anyio
import asyncpg
import asyncpg.pool

from supervisors import Backoff
from supervisors.lowlevel import backoff_seconds

from ..base import StoreError
from ..core import logger
from ..masking import Scrubber, secrets_of
from . import postgres_schema as schema
from .bridge import Bridge
from .interface import Busy, Conflict, Rejected
from .postgres_pooler import check_pool_mode
from .postgres_url import CHANNEL_BINDING, InvalidSetting, connect_arguments

if TYPE_CHECKING:
    from .postgres import PostgresStore

    Connection = asyncpg.pool.PoolConnectionProxy[asyncpg.Record]

T = TypeVar("T")

_POOL_SIZE = 6
_COMMAND_TIMEOUT = 30
_RECONNECT_BACKOFF = Backoff(0.05, maximum=1)
_OUTAGE_ERRORS = (
    OSError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.TooManyConnectionsError,
    asyncpg.ReadOnlySQLTransactionError,
)


class PostgresConnections:
    def __init__(self, store: PostgresStore, bridge: Bridge) -> None:
        self.title, self._store, self._bridge = store._title, store, bridge
        self._max_wait, self._waiting_since = 0.0, -math.inf
        self._scrubber = Scrubber(secrets_of(store._url, store._options))
        self._arguments: dict[str, Any] = {}  # The arguments of `asyncpg.connect`.
        self._tasks: set[asyncio.Task[object]] = set()
        self._pool: asyncpg.Pool[asyncpg.Record] | None = None
        self._lock_connection: asyncpg.Connection[asyncpg.Record] | None = None
        self._lock_sql = ""
        self._is_unavailable = False

    async def open(self) -> None:
        async def skip_reset(connection: asyncpg.Connection[asyncpg.Record]) -> None:
            """No query changes a connection's state, so a reset would only cost a round trip."""

        async def set_search_path(connection: asyncpg.Connection[asyncpg.Record]) -> None:
            # As a start-up parameter, PgBouncer would refuse this or silently drop it.
            await connection.execute(f'SET search_path = "{self._store._schema}", public')

        async def connect() -> None:
            given = connect_arguments(self._store._url, self._store._options)
            self._arguments = {"timeout": 10, "command_timeout": _COMMAND_TIMEOUT} | given
            settings = given.get("server_settings", {}) | {"application_name": "actorkit"}
            self._arguments["server_settings"] = settings
            await check_pool_mode(self._arguments)
            pooling: dict[str, Any] = {
                "init_size": 1,
                "min_size": 0,
                "max_size": _POOL_SIZE,
                "init": set_search_path,
                "reset": skip_reset,
            }
            self._pool = await asyncpg.create_pool(**pooling | self._arguments)

        try:
            await self._bridge(connect())
        except Exception as error:
            raise StoreError(
                f"{self.title} cannot be opened: {self._describe_open_error(error)}"
            ) from None

    def _describe_open_error(self, error: Exception) -> str:
        if isinstance(error, InvalidSetting):
            return str(error)
        if isinstance(error, ValueError) and not isinstance(error, OSError):
            # The error quotes the text that cannot be parsed, which may be a part of the password.
            return "its URL or its options are malformed"
        is_untrusted = isinstance(error, ssl.SSLCertVerificationError)
        if is_untrusted and "channel_binding=require" in self._store._url:
            advice = "if a private authority signed it, add sslrootcert=<file> to the URL"
            return f"{self._describe(error)}; {CHANNEL_BINDING}: {advice}"
        return self._describe(error)

    async def close(self) -> None:
        async def close() -> None:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            if self._lock_connection is not None:
                # A pooler would release the lock some time later, too late for a quick restart.
                with suppress(*_OUTAGE_ERRORS, asyncpg.PostgresError):
                    await self._lock_connection.execute(
                        "SELECT pg_advisory_unlock_all()", timeout=1
                    )
            for each in (self._lock_connection, self._pool):
                if each is not None:
                    with suppress(*_OUTAGE_ERRORS):
                        await asyncio.wait_for(each.close(), 1)
                    each.terminate()

        await self._bridge(close())

    def limit_outage_wait(self, seconds: float) -> None:
        self._max_wait, self._waiting_since = seconds, anyio.current_time()

    async def lock(self, *, shared: bool) -> bool:
        self._lock_sql = f"SELECT pg_try_advisory_lock{'_shared' * shared}(hashtext($1))"
        return await self.run(lambda _: self._try_lock())

    async def fetch(self, sql: str, *values: object) -> list[Any]:
        return await self.run(lambda connection: connection.fetch(sql, *values))

    async def run(self, work: Callable[[Connection], Awaitable[T]]) -> T:
        """Call `work` with a connection. It may be interrupted at any point and called again."""
        for failures in itertools.count():
            try:
                result = await self._bridge(self._run_in_task(work))
            except asyncpg.DeadlockDetectedError:
                continue
            except _OUTAGE_ERRORS as error:
                if isinstance(error, ValueError):  # The values are bad, and the connection is not.
                    raise Rejected(f"{self.title}: {self._describe(error)}") from None
                await self._wait_to_retry(error, failures)
            except asyncpg.PostgresError as error:
                if error.sqlstate == schema.CONFLICT:
                    raise Conflict(f"{self.title} has changed since it was read") from None
                kind = Rejected if _is_permanent(error) else StoreError
                raise kind(f"{self.title}: {self._describe(error)}") from None
            else:
                break
        if self._is_unavailable:
            self._is_unavailable = False
            logger.warning("%s is back", self.title)
            if self._lock_connection is not None and self._lock_connection.is_closed():
                # If another system has taken the lock, the fence stops this system's writes.
                await self.run(lambda _: self._try_lock())
        return result

    async def _wait_to_retry(self, error: Exception, failures: int) -> None:
        if not self._is_unavailable:
            self._waiting_since = anyio.current_time()
        if anyio.current_time() >= self._waiting_since + self._max_wait:
            text = f"{self.title} is away, and a write may or may not have been made"
            raise Busy(f"{text}: {self._describe(error)}") from None
        if not self._is_unavailable:
            self._is_unavailable = True
            logger.warning("%s is unreachable, retrying: %s", self.title, self._describe(error))
        await anyio.sleep(backoff_seconds(_RECONNECT_BACKOFF, failures, Random()))

    async def _run_in_task(self, work: Callable[[Connection], Awaitable[T]]) -> T:
        """Use a separate task, because anyio would cancel each await of the pool's clean-up."""

        async def run() -> T:
            assert self._pool is not None
            async with self._pool.acquire() as connection:
                try:
                    return await work(connection)
                except TimeoutError:
                    connection.terminate()  # Otherwise the pool would wait for its answer.
                    raise

        self._tasks.add(task := asyncio.create_task(run()))
        task.add_done_callback(self._on_task_done)
        return await asyncio.shield(task)

    def _on_task_done(self, task: asyncio.Task[object]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # Marks the error as seen, in case the caller was cancelled.

    async def _try_lock(self) -> bool:
        if self._lock_connection is None or self._lock_connection.is_closed():
            self._lock_connection = await asyncpg.connect(**self._arguments)
        return bool(
            await self._lock_connection.fetchval(
                self._lock_sql, schema.lock_name(self._store._schema)
            )
        )

    def _describe(self, error: Exception) -> str:
        return self._scrubber.mask(f"{type(error).__name__}: {error}".partition("\n")[0])


def _is_permanent(error: asyncpg.PostgresError) -> bool:
    """Whether the server objects to the values themselves."""
    if isinstance(error, asyncpg.ProgramLimitExceededError):
        # A server that has run out of transaction ids uses this code too, until it is vacuumed.
        return not (error.server_source_function or "").startswith("GetNew")
    return isinstance(error, asyncpg.DataError | asyncpg.IntegrityConstraintViolationError)
