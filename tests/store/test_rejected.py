"""SQLite tells a write that can never succeed from one that may succeed later."""

import sqlite3

import pytest

from actorkit import SQLiteStore, StoreError
from actorkit.core.store import Record, Rejected
from stored import sql

pytestmark = [pytest.mark.anyio, pytest.mark.real_time]


async def test_a_value_over_the_limit_is_rejected(tmp_path):
    async with SQLiteStore(tmp_path / "agents.db")._own() as session:
        writer = session.writer  # The real limit is a gigabyte.
        await session.run(writer._execute(writer._conn.setlimit, sqlite3.SQLITE_LIMIT_LENGTH, 9999))
        with pytest.raises(Rejected, match="too big"):
            await session.commit([Record("a", "b", "c", "x" * 10_000)])


async def test_a_violated_constraint_is_rejected(tmp_path):
    async with SQLiteStore(path := tmp_path / "agents.db")._own() as session:
        sql(path, "CREATE UNIQUE INDEX one_each ON records (data)")
        with pytest.raises(Rejected, match="UNIQUE"):
            await session.commit([Record("a", "b", key, "1") for key in "cd"])


async def test_a_full_disk_is_not_a_rejection(tmp_path):
    async def limit_pages(count):
        await session.writer.execute_fetchall(f"PRAGMA max_page_count = {count}")

    record = Record("a", "b", "c", "x" * 100_000)
    async with SQLiteStore(tmp_path / "agents.db")._own() as session:
        await session.run(limit_pages(1))
        with pytest.raises(StoreError, match="full") as caught:
            await session.commit([record])
        assert not isinstance(caught.value, Rejected)
        await session.run(limit_pages(1000))
        await session.commit([record])
