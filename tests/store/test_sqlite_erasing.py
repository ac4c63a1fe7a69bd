"""After a purge, no byte of the person is left in SQLite's files."""

import shutil
import sqlite3
from contextlib import closing

import anyio
import pytest

import format_1_checks
from actorkit import SQLiteStore, StoreError, open_system
from erasing_contract import *  # noqa: F403
from erasing_contract import KEY, SECRET, Person, found, is_gone
from stored import sql

pytestmark = [pytest.mark.anyio, pytest.mark.real_time]


@pytest.fixture
def file(tmp_path):
    return tmp_path / "agents.db"


@pytest.fixture
def store(file):
    return SQLiteStore(file)


@pytest.fixture
def contents(tmp_path):
    """The file, its write-ahead log and whatever else lies beside them."""
    return lambda: b"".join(path.read_bytes() for path in tmp_path.iterdir())


async def test_purge_clears_the_free_pages_of_a_file_of_format_1(file, contents):
    shutil.copy(format_1_checks.FILE, file)
    with closing(sqlite3.connect(file, isolation_level=None)) as connection:
        connection.execute("PRAGMA secure_delete = OFF")  # As most builds of SQLite have it.
        overwrite = "REPLACE INTO records VALUES ('users/ann', 'ledger', 'x', ?, NULL, NULL)"
        for data in (f'"{SECRET * 200_000}"', "1"):
            connection.execute(overwrite, [data])
    words = SECRET, "users/ann", "told once"
    async with open_system(store=file) as system:
        assert found(contents, *words) == list(words)
        await system.purge("users/ann")
        assert found(contents, SECRET, "told once", "users/bob") == ["users/bob"]
        # Another actor's unfinished turn has sent to her twice, and needs its records of that.
        assert contents().count(b"users/ann") == 2
    naming_her = "SELECT owner, kind FROM records WHERE data LIKE '%users/ann%'"
    assert sql(file, naming_her) == [("order", "step")] * 2
    assert sql(file, "PRAGMA integrity_check") == [("ok",)]


async def test_purge_says_so_if_a_reader_keeps_the_old_pages_alive(file, contents):
    async with open_system(store=SQLiteStore(file, timeout=0.1)) as system:
        ref = (await system.family(Person, name="users"))[KEY]
        await ref.ask(Person.write, SECRET)
        with closing(sqlite3.connect(file, isolation_level=None)) as reader:
            reader.execute("BEGIN")
            reader.execute("SELECT count(*) FROM records").fetchall()
            with pytest.raises(StoreError, match="still holds deleted data"):
                await system.purge(ref.path)
        await system.purge(ref.path)
        assert is_gone(contents)


async def test_other_actors_wait_for_the_file_to_be_rewritten(file):
    async def write():
        while not is_done:
            written.append(await users["bob"].ask(Person.write, "x" * 10_000))

    written, is_done = [], False
    async with open_system(store=SQLiteStore(file, timeout=0.5)) as system:
        users = await system.family(Person, name="users")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(write)
            for _ in range(5):
                await users["ann"].ask(Person.write, "x")
                await system.purge("users/ann")
            is_done = True
        await users["bob"].stop()
        assert await users["bob"].ask(Person.entries) == written
