"""SQLite tells a write that can never succeed from one that may succeed later."""

import sqlite3

import pytest

from actorkit import SQLiteStore, StoreError, tool
from actorkit.store.interface import Record, Rejected
from stored import Clerk, deploy, sql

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


@pytest.mark.parametrize("kind", ["entry", "step", "reply"])
async def test_a_rejected_write_fails_its_message_and_does_not_block_the_actor(tmp_path, kind):
    @tool
    async def echo(text: str) -> str:
        return text

    async with deploy(path := tmp_path / "agents.db", lambda _, it: echo(it)) as (system, ref):
        # This index makes SQLite refuse each record of the kind that holds the word.
        sql(path, "INSERT INTO records VALUES ('x', ?, '', '\"poison\"', NULL, NULL)", kind)
        condition = f"kind = '{kind}' AND data LIKE '%poison%'"
        sql(path, f"CREATE UNIQUE INDEX refusal ON records (kind) WHERE {condition}")
        await ref.options(message_id="1").tell(Clerk.work, "poison")
        assert await ref.options(message_id="2").ask(Clerk.work, "tea") == "tea"
        assert await ref.ask(Clerk.seen) == ["tea"]
        assert [type(letter.error) for letter in system.dead_letters] == [Rejected]
    async with deploy(path) as (system, ref):
        assert await ref.ask(Clerk.add, 1) == 1
        assert len(system.dead_letters) == 1
