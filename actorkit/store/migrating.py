"""Copying a SQLite store into PostgreSQL."""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import Any

from .postgres import PostgresStore
from .postgres_names import name_columns
from .sqlite import SQLiteStore

_ROWS_AT_ONCE = 1000
_NO_LIMIT = 1e6
_RECORD_COLUMNS = "owner, kind, key, long_owner, long_kind, long_key, data, due, expires"


async def migrate(source: SQLiteStore, target: PostgresStore) -> int:
    """On asyncio, in one transaction. Both are locked meanwhile. Returns the number of records."""
    async with source._open("copy") as old, target._open("own") as new:

        async def rows(table: str, columns: str) -> AsyncIterator[tuple[Any, ...]]:
            sql, last = (
                f"SELECT rowid, {columns} FROM {table} WHERE rowid > ? ORDER BY rowid LIMIT ?",
                0,
            )
            while page := await old.select(sql, last, _ROWS_AT_ONCE):
                for last, *row in page:  # noqa: B007 (it is where the next page begins)
                    yield tuple(row)

        async def records() -> AsyncIterator[tuple[Any, ...]]:
            async for row in rows("records", "owner, kind, key, data, due, expires"):
                yield *name_columns(*row[:3]), *row[3:]

        async def copy(connection: Any) -> int:
            async with connection.transaction():
                if await connection.fetchval("SELECT EXISTS (SELECT FROM records)"):
                    raise ValueError(f"{target._title} is not empty: nothing was copied")
                for table, columns, values in (
                    ("records", _RECORD_COLUMNS, records()),
                    ("inbox", "data, time", rows("inbox", "data, time")),
                ):
                    options = {"columns": columns.split(", "), "timeout": _NO_LIMIT}
                    await connection.copy_records_to_table(table, records=values, **options)
                await connection.execute("ANALYZE records", timeout=_NO_LIMIT)
                return int(
                    await connection.fetchval("SELECT count(*) FROM records", timeout=_NO_LIMIT)
                )

        new.hurry(0)
        return await new.link.run(copy)
