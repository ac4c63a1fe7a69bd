"""Copying a SQLite store into PostgreSQL."""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from .postgres import PostgresStore
from .postgres_migrations import NO_TIMEOUT
from .postgres_names import name_columns
from .postgres_schema import Field
from .sqlite import SQLiteStore

if TYPE_CHECKING:
    from .postgres_connections import Connection

_PAGE_SIZE = 1000
_RECORD_COLUMNS = "owner, kind, key, long_owner, long_kind, long_key, data, due, expires"


async def migrate(source: SQLiteStore, target: PostgresStore) -> int:
    """Copy everything in one transaction, with both stores locked. It runs only on asyncio.

    Returns the number of records.
    """
    async with source._open("copy") as old, target._open("own") as new:

        async def rows(table: str, columns: str) -> AsyncIterator[tuple[Any, ...]]:
            sql = f"SELECT rowid, {columns} FROM {table} WHERE rowid > ? ORDER BY rowid LIMIT ?"
            last = 0
            while page := await old.select(sql, last, _PAGE_SIZE):
                for last, *row in page:  # noqa: B007 (it is where the next page begins)
                    yield tuple(row)

        async def records() -> AsyncIterator[tuple[Field, ...]]:
            async for row in rows("records", "owner, kind, key, data, due, expires"):
                yield *name_columns(*row[:3]), *row[3:]

        async def copy(connection: Connection) -> int:
            async with connection.transaction():
                if await connection.fetchval("SELECT EXISTS (SELECT FROM records)"):
                    raise ValueError(f"{target._title} is not empty: nothing was copied")
                for table, columns, values in (
                    ("records", _RECORD_COLUMNS, records()),
                    ("inbox", "data, time", rows("inbox", "data, time")),
                ):
                    await connection.copy_records_to_table(
                        table, records=values, columns=columns.split(", "), timeout=NO_TIMEOUT
                    )
                await connection.execute("ANALYZE records", timeout=NO_TIMEOUT)
                return int(
                    await connection.fetchval("SELECT count(*) FROM records", timeout=NO_TIMEOUT)
                )

        new.limit_outage_wait(0)
        return await new.link.run(copy)
