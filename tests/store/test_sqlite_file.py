"""The file itself: what is refused, what others may do to it, and how large it grows."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from functools import partial

import anyio
import pytest

from actorkit import ActorCrashed, Retention, Signal, SQLiteStore, StoreError, gather, open_system
from actorkit.store import schema
from cast import outcome
from stored import Clerk, approval, clerk, deploy, kinds_in, sql, until

pytestmark = [pytest.mark.anyio, pytest.mark.real_time]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my agents #1?.db"


async def fill(path, notes=1):
    async with deploy(path) as (_, ref):
        await ref.ask(Clerk.add, 1)
        for _ in range(notes):
            await ref.ask(Clerk.note, "x" * 1000)


async def refused(path, text):
    before = path.read_bytes()
    with pytest.raises(StoreError, match=text) as raised:
        async with open_system(store=path):
            pass
    assert str(path) in str(raised.value)
    assert path.read_bytes() == before


async def test_a_new_file_is_marked_and_uses_a_write_ahead_log(path):
    path.touch()
    await fill(str(path))
    pragmas = ("journal_mode", "user_version", "application_id")
    assert [sql(path, f"PRAGMA {name}")[0][0] for name in pragmas] == ["wal", 3, 0x6163746B]


@pytest.mark.parametrize(("options", "level"), [({}, 2), ({"synchronous": "NORMAL"}, 1)])
async def test_commits_are_synchronous_unless_asked_otherwise(path, options, level):
    async with SQLiteStore(path, **options)._own() as session:

        async def ask_the_writer():
            return await session.writer.execute_fetchall("PRAGMA synchronous")

        assert await session.run(ask_the_writer()) == [(level,)]


@pytest.mark.parametrize("content", [b"\n", b"name,age\r\nann,3\r\n" * 20, "sqlite"])
async def test_a_file_that_is_not_ours_is_left_alone(path, content):
    if content == "sqlite":
        sql(path, "CREATE TABLE records (x)")
    else:
        path.write_bytes(content)
    await refused(path, "not an actorkit store")
    assert [each.name for each in path.parent.iterdir()] == [path.name]


@pytest.mark.parametrize("damage", ["truncated", "overwritten"])
async def test_a_corrupt_file_is_left_alone(path, damage):
    await fill(path, notes=60)
    data = path.read_bytes()
    half = len(data) // 8192 * 4096
    path.write_bytes(data[:half] + (b"\xff" * (len(data) - half)) * (damage == "overwritten"))
    await refused(path, "is corrupt")


async def test_a_record_that_is_not_json_is_named(path):
    await fill(path)
    sql(path, "UPDATE records SET data = 'oops' WHERE kind = 'entry'")
    with pytest.raises(StoreError, match=r"corrupt: the entry .* of clerk is not JSON"):
        await fill(path)


async def test_a_file_from_a_newer_version_is_left_alone(path):
    await fill(path)
    sql(path, "PRAGMA user_version = 99")
    await refused(path, "format 99, from a newer actorkit")


async def test_a_read_only_file_is_left_alone(path):
    await fill(path)
    path.chmod(0o444)
    await refused(path, "is read-only")


async def test_a_wrong_place_is_named(tmp_path):
    for place, text in ((tmp_path / "no" / "a.db", "there is no folder"), (tmp_path, "not a file")):
        with pytest.raises(StoreError, match=text):
            await fill(place)
    with pytest.raises(StoreError, match="there is no store at"):
        await SQLiteStore(tmp_path / "typo.db").signal("clerk", approval, True)
    with pytest.raises(ValueError, match="MemoryStore"):
        open_system(store=":memory:")
    assert list(tmp_path.iterdir()) == []


async def test_a_link_to_an_open_file_is_refused_too(path):
    (link := path.with_name("link.db")).symlink_to(path)
    async with deploy(path):
        with pytest.raises(StoreError, match="already open"):
            await fill(link)


async def test_a_migration_is_made_whole_or_not_at_all(path, monkeypatch):
    await fill(path)
    step = ["CREATE TABLE later (x)", "DELETE FROM records WHERE kind = 'entry'"]
    monkeypatch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, [*step, "no SQL"]])
    await refused(path, "syntax error")
    schema.MIGRATIONS[-1] = step[:1]
    async with deploy(path) as (_, ref):
        assert await ref.ask(Clerk.seen) == ["x" * 1000]
    assert (sql(path, "PRAGMA user_version"), sql(path, "SELECT * FROM later")) == ([(4,)], [])


async def test_of_twenty_turns_the_one_that_fails_half_way_leaves_no_trace(path):
    async with open_system(store=path, drain=0) as system:
        refs = [await clerk(system, name=f"clerk-{number}") for number in range(20)]
        sql(
            path,
            """CREATE TRIGGER fail BEFORE INSERT ON records
            WHEN new.kind = 'reply' AND new.owner = 'clerk-7'
            BEGIN SELECT RAISE(ABORT, 'no'); END""",
        )
        asks = [partial(ref.options(message_id="x").ask, Clerk.add, 1) for ref in refs]
        replies = await gather(*(partial(lambda ask: outcome(ask()), ask) for ask in asks))
    assert isinstance(replies.pop(7).__cause__, StoreError)
    assert replies == [1] * 19
    async with open_system(store=path) as system:
        refs = [await clerk(system, name=f"clerk-{number}") for number in range(20)]
        assert [await ref.ask(Clerk.total) for ref in refs] == [1] * 7 + [0] + [1] * 12


async def test_a_write_waits_for_another_process_up_to_the_timeout(path):
    async with deploy(SQLiteStore(path, timeout=0.05)) as (_, ref):
        with closing(sqlite3.connect(path, isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            with pytest.raises(StoreError, match="stayed locked"):
                await ref.tell(Clerk.add, 100)
            with pytest.raises(ActorCrashed, match="stayed locked"):
                await ref.ask(Clerk.add, 10)
        assert await ref.ask(Clerk.add, 1) == 1


SIGNALLER = """
import sys, anyio, actorkit
async def main():
    for number in range(15):
        signal = actorkit.Signal("number", int)
        await actorkit.SQLiteStore(sys.argv[1]).signal("clerk", signal, int(sys.argv[2]) + number)
anyio.run(main)
"""


@pytest.mark.slow
async def test_signals_from_several_processes_arrive_once_while_a_reader_holds_a_cursor(path):
    async def collect(self):
        number = Signal("number", int)
        return [await self.wait_for(number) for _ in range(46)]

    async with deploy(path, collect) as (_, ref):
        await ref.tell(Clerk.work)
        with closing(sqlite3.connect(path)) as reader:
            cursor = reader.execute("SELECT * FROM records")
            cursor.fetchone()
            command = [sys.executable, "-c", SIGNALLER, str(path)]
            await gather(*(partial(anyio.run_process, [*command, n]) for n in ("0", "15", "30")))
            for data in ("junk", json.dumps({"path": "clerk", "signal": "number", "value": 45})):
                sql(path, "INSERT INTO inbox (data) VALUES (?)", data)
            await until(partial(ref.ask, Clerk.seen))
        assert sorted((await ref.ask(Clerk.seen))[0]) == list(range(46))
    assert sql(path, "SELECT data FROM inbox") == [("junk",)]
    assert "signal" not in kinds_in(path)


@pytest.mark.slow
async def test_storage_levels_off_and_the_newest_state_restores(path, monkeypatch):
    async def script(self, number):
        self.scratchpad.seen.trim(keep=20)
        await self.system.lookup(Clerk, "other").ask(Clerk.add, 1)
        return f"{number:1000}"

    monkeypatch.setattr("actorkit.store.writer._PURGE_EVERY", 0)
    store, samples = SQLiteStore(path, synchronous="NORMAL"), []
    for quarter in range(4):
        options = {"retention": Retention(message_ids=1e-4), "trace": None}
        async with deploy(store, script, **options) as (system, ref):
            await clerk(system, name="other")
            for number in range(250 * quarter, 250 * quarter + 250):
                await ref.options(message_id=f"{number}").ask(Clerk.work, number)
        samples.append((sum(kinds_in(path).values()), path.stat().st_size))
    assert max(rows for rows, _ in samples) < 40
    assert samples[-1][1] <= samples[0][1] + 4 * 4096
    async with deploy(store) as (_, ref):
        assert [int(text) for text in await ref.ask(Clerk.seen)] == list(range(979, 1000))


def test_importing_actorkit_leaves_the_stores_libraries_alone():
    code = "import sys, actorkit; print({'cattrs', 'aiosqlite', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


OTHER_PROCESS = """
import sqlite3, sys, anyio, actorkit
sqlite3.connect(sys.argv[1]).execute("SELECT * FROM records").connection.close()
async def main():
    async with actorkit.open_system(store=sys.argv[1]): pass
anyio.run(main)
"""


async def test_a_tool_that_reads_the_stores_files_does_not_unlock_them(path):
    async with deploy(path) as (_, ref):
        async for file in anyio.Path(path.parent).iterdir():
            await file.read_bytes()
        other = await anyio.run_process([sys.executable, "-c", OTHER_PROCESS, path], check=False)
        assert b"is already open in process" in other.stderr
        assert await anyio.Path(f"{path}-wal").exists()
        assert await ref.ask(Clerk.add, 1) == 1


async def test_if_the_lock_file_is_deleted_only_the_later_system_commits(path):
    async with deploy(path) as (_, first):
        await anyio.Path(f"{path}-lock").unlink()
        async with deploy(path) as (_, second):
            with pytest.raises(ActorCrashed, match="another system has taken over"):
                await first.ask(Clerk.add, 10)
            assert await second.ask(Clerk.add, 1) == 1


@pytest.mark.parametrize("mode", ["WAL", "TRUNCATE"])
async def test_a_foreign_database_in_a_stores_old_place_is_left_alone(path, mode):
    if mode == "TRUNCATE":
        await fill(path)
        path.unlink()
    with closing(sqlite3.connect(path)) as foreign:
        foreign.executescript(f"PRAGMA journal_mode = {mode}; CREATE TABLE mine (x)")
    files = set(path.parent.iterdir())
    await refused(path, "not an actorkit store")
    assert set(path.parent.iterdir()) <= files
