"""The queries of a SQLite store."""

from __future__ import annotations

import sqlite3
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import aiosqlite
import anyio
from anyio import to_thread

from ..base import StoreError
from . import schema
from .bridge import Bridge
from .interface import (
    LAST_KEY,
    MOST_REQUESTS,
    Busy,
    Change,
    Conflict,
    InboxRequest,
    Record,
    Rejected,
    inbox_full_error,
)
from .sqlite_index import IndexConnection, create_search_index, has_search_index

T = TypeVar("T")

_POLL_SECONDS = 0.1
# SQLite takes 32,766 parameters in a statement.
_CHANGES_IN_A_STATEMENT = 1000
_CORRUPTION_ERRORS = ("SQLITE_CORRUPT", "SQLITE_NOTADB")
_REJECTIONS = ("SQLITE_TOOBIG", "SQLITE_MISMATCH", "SQLITE_CONSTRAINT")
# A trigger that a user has added can fail for any reason, including a temporary reason.
_RAISED_BY_A_TRIGGER = "SQLITE_CONSTRAINT_TRIGGER"

# Each step jumps to the next owner in the index, without reading the records in between.
_OWNERS = """
WITH RECURSIVE found (name) AS (
    SELECT min(owner) FROM records WHERE owner BETWEEN ?1 AND ?2
    UNION ALL
    SELECT (SELECT min(owner) FROM records WHERE owner > name AND owner <= ?2)
        FROM found WHERE name IS NOT NULL
    LIMIT ?3
) SELECT name FROM found WHERE name IS NOT NULL
"""


class SQLiteSession:
    """Reads have their own connection, so they neither wait for a commit nor see half of one."""

    reader: aiosqlite.Connection
    writer: aiosqlite.Connection
    index: IndexConnection

    def __init__(self, path: Path, bridge: Bridge, timeout: float) -> None:
        self._path = path
        self._bridge = bridge
        self._timeout = timeout
        self._corruption: str | None = None
        # Makes commits wait for `compact`, which may take longer than their timeout.
        self._writing = anyio.Lock(fast_acquire=True)
        # Commits wait while the index is written, so that write must never queue for a thread or
        # for the index's connection. It gets both before it takes `_writing`.
        self._using_index = anyio.Lock(fast_acquire=True)
        self._index_limiter = anyio.CapacityLimiter(1)
        self._has_index = False

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            return await self._bridge(work)
        except (UnicodeEncodeError, OverflowError, sqlite3.Error) as error:
            raise self._store_error(error) from error

    async def use_index(self, work: Callable[[sqlite3.Connection], T], *, writes: bool) -> T:
        """Call `work` in a thread, and in one transaction, to use the search index of notes.

        The first call creates the index if the file has none.
        """
        try:
            async with self._using_index:
                if not self._has_index:
                    if not await self._run_on_index(has_search_index, writes=False):
                        await self._run_on_index(create_search_index, writes=True)
                    self._has_index = True
                return await self._run_on_index(work, writes=writes)
        except (UnicodeEncodeError, sqlite3.Error) as error:
            raise self._store_error(error) from error

    async def _run_on_index(self, work: Callable[[sqlite3.Connection], T], *, writes: bool) -> T:
        call = partial(self.index.run, work, writes=writes)
        if not writes:
            return await to_thread.run_sync(call, limiter=self._index_limiter)
        async with self._writing:
            self._raise_if_corrupt()
            return await to_thread.run_sync(call, limiter=self._index_limiter)

    def _store_error(self, error: Exception) -> StoreError:
        if not isinstance(error, sqlite3.Error):  # A value could not be bound.
            return Rejected(f"{self._path}: {error}")
        if str(error) == schema.CONFLICT:
            return Conflict(f"{self._path} has changed since it was read")
        name = getattr(error, "sqlite_errorname", "")
        if name.startswith("SQLITE_BUSY"):
            return Busy(f"{self._path} stayed locked by another process's write")
        if name.startswith(_REJECTIONS) and name != _RAISED_BY_A_TRIGGER:
            return Rejected(f"{self._path}: {error}")
        if name.startswith(_CORRUPTION_ERRORS):
            self._corruption = f"{self._path} is corrupt, or is not an actorkit store: {error}"
        return StoreError(self._corruption or f"{self._path}: {error}")

    async def select(self, sql: str, *values: object) -> list[Any]:
        return list(await self.run(self.reader.execute_fetchall(sql, values)))

    async def read(
        self,
        owner: str,
        kinds: Sequence[str],
        first: str = "",
        last: str = LAST_KEY,
        *,
        limit: int | None = None,
        backwards: bool = False,
    ) -> list[Record]:
        order = "kind DESC, key DESC" if backwards else "kind, key"
        rows = await self.select(
            f"SELECT * FROM records WHERE owner = ? AND kind IN ({','.join('?' * len(kinds))})"
            f" AND key BETWEEN ? AND ? ORDER BY {order} LIMIT ?",
            *(owner, *kinds, first, last, -1 if limit is None else limit),
        )
        return [Record(*row) for row in rows]

    async def read_each(self, kind: str, places: Sequence[tuple[str, str]]) -> list[Record]:
        # CROSS JOIN makes SQLite look up each place in the index, whatever its statistics say.
        rows = await self.select(
            f"SELECT records.* FROM (VALUES {','.join(['(?,?)'] * len(places))})"
            " CROSS JOIN records WHERE owner = column1 AND kind = ? AND key = column2",
            *chain.from_iterable(places),
            kind,
        )
        return [Record(*row) for row in rows]

    async def soonest(self, owner: str, limit: int) -> list[Record]:
        rows = await self.select(
            "SELECT * FROM records WHERE owner = ? AND due IS NOT NULL ORDER BY due LIMIT ?",
            owner,
            limit,
        )
        return [Record(*row) for row in rows]

    async def owners(self, first: str, last: str, limit: int) -> list[str]:
        return [owner for (owner,) in await self.select(_OWNERS, first, last, limit)]

    async def kinds(self, owner: str) -> list[str]:
        sql = "SELECT DISTINCT kind FROM records WHERE owner = ? ORDER BY kind"
        return [kind for (kind,) in await self.select(sql, owner)]

    async def requests(self, after: int) -> list[InboxRequest]:
        # Other programs write to this table, so a value may not have its column's type.
        rows = await self.select(
            "SELECT id, CAST(data AS BLOB), CAST(time AS REAL) FROM inbox WHERE id > ? ORDER BY id",
            after,
        )
        return [InboxRequest(id, data.decode(errors="replace"), time) for id, data, time in rows]

    async def wait_for_requests(self, after: int) -> None:
        await anyio.sleep(_POLL_SECONDS)  # SQLite cannot notify another process.

    def limit_outage_wait(self, seconds: float) -> None:
        pass

    async def commit(self, changes: Sequence[Change]) -> None:
        if changes:
            async with self._writing:
                await self.run(self._commit(changes))

    async def purge(self, now: float, limit: int) -> int:
        sql = """DELETE FROM records
            WHERE rowid IN (SELECT rowid FROM records WHERE expires <= ? LIMIT ?)"""
        async with self._writing:
            return await self.run(self._count_changes(sql, (now, limit)))

    async def compact(self) -> None:
        async with self._writing:
            with anyio.CancelScope(shield=True):
                await self.run(self._compact())

    async def put_request(self, data: str, time: float) -> None:
        sql = "INSERT INTO inbox (data, time) SELECT ?, ? WHERE (SELECT count(*) FROM inbox) < ?"
        if not await self.run(self._count_changes(sql, (data, time, MOST_REQUESTS))):
            raise inbox_full_error(str(self._path))

    async def _commit(self, changes: Sequence[Change]) -> None:
        self._raise_if_corrupt()
        size, writer = _CHANGES_IN_A_STATEMENT, self.writer
        if len(changes) <= size:
            await writer.execute_fetchall(*schema.statement_for(changes))
            return
        await writer.execute_fetchall("BEGIN IMMEDIATE")
        try:
            for start in range(0, len(changes), size):
                await writer.execute_fetchall(*schema.statement_for(changes[start : start + size]))
            await writer.commit()
        except BaseException:
            await writer.rollback()
            raise

    async def _compact(self) -> None:
        """Rewrite the file and empty its log.

        `secure_delete` would not be enough: it does not clear pages that were freed without it.
        """
        self._raise_if_corrupt()
        if await self.writer.execute_fetchall(schema.HAS_SEARCH_INDEX):
            await self.writer.execute_fetchall(schema.MERGE_INDEX)
        # The writer's connection keeps temporary tables in memory, and VACUUM copies the file.
        uri = f"{self._path.as_uri()}?mode=rw"
        async with aiosqlite.connect(
            uri, uri=True, isolation_level=None, timeout=self._timeout
        ) as connection:
            for statement in ("PRAGMA temp_store = FILE", "PRAGMA synchronous = FULL", "VACUUM"):
                await connection.execute_fetchall(statement)
            [(is_busy, _, _)] = await connection.execute_fetchall("PRAGMA wal_checkpoint(TRUNCATE)")
        if is_busy:
            raise Busy(
                f"{self._path} still holds deleted data, because another connection is in the"
                " middle of reading it: try again when that read has ended"
            )

    async def _count_changes(self, sql: str, values: Sequence[str | float]) -> int:
        self._raise_if_corrupt()
        async with self.writer.execute(sql, values) as cursor:
            return cursor.rowcount

    def _raise_if_corrupt(self) -> None:
        if self._corruption is not None:
            raise StoreError(self._corruption)
