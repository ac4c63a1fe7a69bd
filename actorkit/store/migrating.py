"""Copying a SQLite store into PostgreSQL."""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import Any

from .postgres import PostgresStore
from .sqlite import SQLiteStore

_ROWS_AT_ONCE = 1000
_NO_LIMIT = 1e6


async def migrate(source: SQLiteStore, target: PostgresStore) -> int:
    """On asyncio, in one transaction. Both are locked meanwhile. Returns the number of records."""
    async with source._read():  # To own a file that is not there would make it.
        pass
    async with source._open("own") as old, target._open("own") as new:

        async def rows(table: str, columns: str) -> AsyncIterator[tuple[Any, ...]]:
            sql, last = (
                f"SELECT rowid, {columns} FROM {table} WHERE rowid > ? ORDER BY rowid LIMIT ?",
                0,
            )
            while page := await old.select(sql, last, _ROWS_AT_ONCE):
                for last, *row in page:  # noqa: B007 (it is where the next page begins)
                    yield tuple(row)

        async def copy(connection: Any) -> int:
            async with connection.transaction():
                if await connection.fetchval("SELECT EXISTS (SELECT FROM records)"):
                    raise ValueError(f"{target._title} is not empty: nothing was copied")
                for table, columns in (
                    ("records", "owner, kind, key, data, due, expires"),
                    ("inbox", "data, time"),
                ):
                    options = {"columns": columns.split(", "), "timeout": _NO_LIMIT}
                    await connection.copy_records_to_table(
                        table, records=rows(table, columns), **options
                    )
                await connection.execute("ANALYZE records", timeout=_NO_LIMIT)
                return int(
                    await connection.fetchval("SELECT count(*) FROM records", timeout=_NO_LIMIT)
                )

        new.hurry(0)
        return await new.link.run(copy)
