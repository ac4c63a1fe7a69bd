"""The queries of a SQLite store."""

from __future__ import annotations

import sqlite3
from collections.abc import Coroutine, Sequence
from pathlib import Path
from typing import Any, TypeVar

import aiosqlite
import anyio

from ..core.errors import StoreError
from ..core.store import (
    LAST_KEY,
    MOST_REQUESTS,
    Busy,
    Change,
    Conflict,
    Record,
    Request,
    inbox_is_full,
)
from . import schema
from .bridge import Bridge

T = TypeVar("T")

_POLL = 0.1
# SQLite takes 32,766 parameters in a statement.
_CHANGES_IN_A_STATEMENT = 1000
_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB")


class SQLiteSession:
    """Reads have a connection of their own, so they neither wait for a commit nor see into one."""

    reader: aiosqlite.Connection
    writer: aiosqlite.Connection

    def __init__(self, path: Path, bridge: Bridge) -> None:
        self._path = path
        self._bridge = bridge
        self._damage: str | None = None

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            return await self._bridge(work)
        except (sqlite3.Error, UnicodeEncodeError) as error:
            if str(error) == schema.CONFLICT:
                raise Conflict(f"{self._path} has changed since it was read") from None
            name = getattr(error, "sqlite_errorname", "")
            if name.startswith("SQLITE_BUSY"):
                raise Busy(f"{self._path} stayed locked by another process's write") from error
            if name.startswith(_DAMAGE):
                self._damage = f"{self._path} is corrupt, or is not an actorkit store: {error}"
            raise StoreError(self._damage or f"{self._path}: {error}") from error

    async def select(self, sql: str, *values: object) -> list[Any]:
        return await self.run(_fetch(self.reader, sql, values))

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

    async def soonest(self, owner: str, limit: int) -> list[Record]:
        rows = await self.select(
            "SELECT * FROM records WHERE owner = ? AND due IS NOT NULL ORDER BY due LIMIT ?",
            *(owner, limit),
        )
        return [Record(*row) for row in rows]

    async def requests(self, after: int) -> list[Request]:
        # Others write this table, so nothing in it is trusted to be of its column's type.
        rows = await self.select(
            "SELECT id, CAST(data AS BLOB), CAST(time AS REAL) FROM inbox WHERE id > ? ORDER BY id",
            after,
        )
        return [Request(id, data.decode(errors="replace"), time) for id, data, time in rows]

    async def wait_for_requests(self, after: int) -> None:
        await anyio.sleep(_POLL)  # SQLite cannot notify another process.

    def hurry(self, seconds: float) -> None:
        pass

    async def commit(self, changes: Sequence[Change]) -> None:
        if changes:
            await self.run(self._commit(changes))

    async def purge(self, now: float, limit: int) -> int:
        sql = """DELETE FROM records
            WHERE rowid IN (SELECT rowid FROM records WHERE expires <= ? LIMIT ?)"""
        return await self.run(self._count_changes(sql, (now, limit)))

    async def leave(self, data: str, time: float) -> None:
        sql = "INSERT INTO inbox (data, time) SELECT ?, ? WHERE (SELECT count(*) FROM inbox) < ?"
        if not await self.run(self._count_changes(sql, (data, time, MOST_REQUESTS))):
            raise inbox_is_full(str(self._path))

    async def _commit(self, changes: Sequence[Change]) -> None:
        self._refuse_if_damaged()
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

    async def _count_changes(self, sql: str, values: Sequence[object]) -> int:
        self._refuse_if_damaged()
        async with self.writer.execute(sql, values) as cursor:
            return cursor.rowcount

    def _refuse_if_damaged(self) -> None:
        if self._damage is not None:
            raise StoreError(self._damage)


async def _fetch(connection: aiosqlite.Connection, sql: str, values: Sequence[object]) -> list[Any]:
    return list(await connection.execute_fetchall(sql, values))
