"""The connections to PostgreSQL. A server that goes away is waited for."""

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

    Connection = asyncpg.Connection[asyncpg.Record]

T = TypeVar("T")
Work = Callable[[Any], Awaitable[T]]

_CONNECTIONS = 6
_PATIENCE = 30
_WHILE_IT_IS_AWAY = Backoff(0.05, maximum=1)
_AWAY = (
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
        self._patience, self._patient_since = 0.0, -math.inf
        self._scrubber = Scrubber(secrets_of(store._url, store._options))
        self._arguments: dict[str, Any] = {}
        """Those of `asyncpg.connect`."""
        self._tasks: set[asyncio.Task[Any]] = set()
        self._pool: Any = None
        self._holder: Any = None
        """The connection that holds the store's lock."""
        self._lock = ""
        self._is_away = False

    async def open(self) -> None:
        async def keep(connection: object) -> None:
            """Nothing of a connection's state is changed, so a reset would only cost a trip."""

        async def set_search_path(connection: Connection) -> None:
            # As a start-up parameter, PgBouncer would refuse this or silently drop it.
            await connection.execute(f'SET search_path = "{self._store._schema}", public')

        async def connect() -> None:
            given = connect_arguments(self._store._url, self._store._options)
            self._arguments = {"timeout": 10, "command_timeout": _PATIENCE} | given
            settings = given.get("server_settings", {}) | {"application_name": "actorkit"}
            self._arguments["server_settings"] = settings
            await check_pool_mode(self._arguments)
            pooling: dict[str, Any] = {"init_size": 1, "min_size": 0, "max_size": _CONNECTIONS}
            pooling |= {"init": set_search_path, "reset": keep}
            self._pool = await asyncpg.create_pool(**pooling | self._arguments)

        try:
            await self._bridge(connect())
        except Exception as error:
            raise StoreError(f"{self.title} cannot be opened: {self._reason(error)}") from None

    def _reason(self, error: Exception) -> str:
        if isinstance(error, InvalidSetting):
            return str(error)
        if isinstance(error, ValueError) and not isinstance(error, OSError):
            # What cannot be parsed is quoted in the error, and may be a part of the password.
            return "its URL or its options are malformed"
        is_untrusted = isinstance(error, ssl.SSLCertVerificationError)
        if is_untrusted and "channel_binding=require" in self._store._url:
            advice = "if a private authority signed it, add sslrootcert=<file> to the URL"
            return f"{self._words(error)}; {CHANNEL_BINDING}: {advice}"
        return self._words(error)

    async def close(self) -> None:
        async def close() -> None:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            if self._holder is not None:
                # A pooler releases the lock only after we have left, and too late for a restart.
                with suppress(*_AWAY, asyncpg.PostgresError):
                    await self._holder.execute("SELECT pg_advisory_unlock_all()", timeout=1)
            for each in filter(None, (self._holder, self._pool)):
                with suppress(*_AWAY):
                    await asyncio.wait_for(each.close(), 1)
                each.terminate()

        await self._bridge(close())

    def wait_for(self, seconds: float) -> None:
        """How long it waits for a server that is away."""
        self._patience, self._patient_since = seconds, anyio.current_time()

    async def lock(self, *, shared: bool) -> bool:
        self._lock = f"SELECT pg_try_advisory_lock{'_shared' * shared}(hashtext($1))"
        return await self.run(lambda _: self._take_the_lock())

    async def fetch(self, sql: str, *values: object) -> list[Any]:
        rows: list[Any] = await self.run(lambda connection: connection.fetch(sql, *values))
        return rows

    async def run(self, work: Work[T]) -> T:
        """`work` may be run again, at any point."""
        for failures in itertools.count():
            try:
                result = await self._bridge(self._apart(work))
            except asyncpg.DeadlockDetectedError:
                continue
            except _AWAY as error:
                if isinstance(error, ValueError):  # Its arguments, not its connection.
                    raise Rejected(f"{self.title}: {self._words(error)}") from None
                await self._wait(error, failures)
            except asyncpg.PostgresError as error:
                if error.sqlstate == schema.CONFLICT:
                    raise Conflict(f"{self.title} has changed since it was read") from None
                kind = Rejected if _is_permanent(error) else StoreError
                raise kind(f"{self.title}: {self._words(error)}") from None
            else:
                break
        if self._is_away:
            self._is_away = False
            logger.warning("%s is back", self.title)
            if self._lock and self._holder is not None and self._holder.is_closed():
                await self.run(lambda _: self._take_the_lock())  # If not, the fence still holds.
        return result

    async def _wait(self, error: Exception, failures: int) -> None:
        if not self._is_away:
            self._patient_since = anyio.current_time()
        if anyio.current_time() >= self._patient_since + self._patience:
            text = f"{self.title} is away, and a write may or may not have been made"
            raise Busy(f"{text}: {self._words(error)}") from None
        if not self._is_away:
            self._is_away = True
            logger.warning("%s is away, and is waited for: %s", self.title, self._words(error))
        await anyio.sleep(backoff_seconds(_WHILE_IT_IS_AWAY, failures, Random()))

    async def _apart(self, work: Work[T]) -> T:
        """In a task of its own: anyio would cancel each await of the pool's clean-up."""

        async def run() -> T:
            async with self._pool.acquire() as connection:
                try:
                    return await work(connection)
                except TimeoutError:
                    connection.terminate()  # Or the pool would wait for it to answer.
                    raise

        self._tasks.add(task := asyncio.create_task(run()))
        task.add_done_callback(self._forget)
        return await asyncio.shield(task)

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # Its caller may have left.

    async def _take_the_lock(self) -> bool:
        if self._holder is None or self._holder.is_closed():
            self._holder = await asyncpg.connect(**self._arguments)
        return bool(await self._holder.fetchval(self._lock, schema.lock_name(self._store._schema)))

    def _words(self, error: Exception) -> str:
        return self._scrubber.mask(f"{type(error).__name__}: {error}".partition("\n")[0])


def _is_permanent(error: asyncpg.PostgresError) -> bool:
    """Whether the server objects to the values themselves."""
    if isinstance(error, asyncpg.ProgramLimitExceededError):
        # A server that has run out of transaction ids uses this code too, until it is vacuumed.
        return not (error.server_source_function or "").startswith("GetNew")
    return isinstance(error, asyncpg.DataError | asyncpg.IntegrityConstraintViolationError)
