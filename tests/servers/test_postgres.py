"""The PostgreSQL store: the contract of every store, and what is its own."""

import shutil

import anyio
import pytest

import format_1_checks
import format_1_cluster
from actorkit import PostgresStore, StoreError, open_system
from actorkit.memory import Memory, Note, Session
from actorkit.store.interface import Record, Rejected
from daemons import PASSWORD
from nodes import Member, cluster_of, go
from ports import free_port
from remembering import Topics, anns, texts
from store_contract import *  # noqa: F403
from stored import Clerk, approval, clerk, deploy, long_text, sql, until
from traced import beside, command, report


@pytest.fixture
def store(url):
    return PostgresStore(url)


async def test_a_server_that_is_down_or_refuses_gives_a_clear_error(url, caplog):
    down = f"postgresql://app:{PASSWORD}@127.0.0.1:{free_port()}/x"
    for bad, words in (
        (down, "ConnectionRefused"),
        (url.replace("app:", "app:x"), "InvalidPassword"),
        (f"postgresql://app:{PASSWORD}/x@127.0.0.1/y", "malformed"),
    ):
        with pytest.raises(
            StoreError, match=f"PostgreSQL at .* cannot be opened.*{words}"
        ) as caught:
            async with open_system(store=bad):
                pass
        assert (
            PASSWORD
            not in f"{caught.value} {caught.value.__cause__} {caplog.text} {PostgresStore(bad)!r}"
        )


async def test_a_foreign_or_newer_schema_is_refused(postgres, url):
    postgres.sql(
        url,
        "CREATE SCHEMA theirs CREATE TABLE t (); CREATE SCHEMA newer;"
        " COMMENT ON SCHEMA newer IS 'actorkit format 99'",
    )
    for schema, words in (("theirs", "not an actorkit store"), ("newer", "newer actorkit")):
        with pytest.raises(StoreError, match=words):
            async with open_system(store=PostgresStore(url, schema=schema)):
                pass


async def test_a_restart_of_the_server_only_delays_and_repeats_nothing(postgres, url):
    async def add():
        while not is_back:
            totals.append(await ref.ask(Clerk.add, 1))

    totals, is_back = [], False
    async with deploy(url) as (_, ref), anyio.create_task_group() as tasks:
        tasks.start_soon(add)
        await beside(postgres.restart, 0.3)
        is_back = True
    assert totals == list(range(1, len(totals) + 1))
    async with deploy(url) as (_, ref):
        assert await ref.ask(Clerk.total) == len(totals)


async def test_a_system_closes_though_the_server_stays_away(postgres, url):
    try:
        async with open_system(store=url, drain=0, shutdown=0.2) as system:
            ref = await clerk(system)
            postgres.stop()
            with pytest.raises(TimeoutError), anyio.fail_after(0.3):
                await ref.ask(Clerk.add, 1)
    finally:
        postgres.start()


async def test_the_commands_read_it_and_leave_signals(url):
    async with deploy(url, lambda self: self.wait_for(approval)) as (_, ref):
        await ref.tell(Clerk.work)

        async def is_waiting():
            return (await beside(report, "tree", url))["waiting"]

        await until(is_waiting)
        await beside(report, "signal", url, "clerk", "approval", "true")
        await until(lambda: ref.ask(Clerk.seen))
    assert (await beside(report, "runs", url))["runs"][0]["outcome"] == "returned"


async def test_migrate_copies_every_record_and_the_actors_go_on(postgres, url, tmp_path):
    shutil.copy(format_1_checks.FILE, file := tmp_path / "old.db")
    async with deploy(file) as (system, ref):
        await ref.ask(Clerk.add, 5)
        await Session(system, "s").set("a", 1)
        assert "already open" in (await beside(command, "migrate", file, url)).output
    async with anns(file, embedder=Topics()) as memory:
        await memory.remember("my cat")
    count = (await beside(report, "migrate", file, url))["records"]
    async with PostgresStore(url)._read() as reader:
        rows = [
            await reader.read(owner, [kind], key, key)
            for owner, kind, key in sql(file, "SELECT owner, kind, key FROM records ORDER BY rowid")
        ]
    assert [tuple(row) for [row] in rows] == sql(file, "SELECT * FROM records ORDER BY rowid")
    assert (count, postgres.sql(url, "SELECT data FROM actorkit.inbox ORDER BY id")) == (
        len(rows),
        [it for (it,) in sql(file, "SELECT data FROM inbox")],
    )
    assert "not empty" in (await beside(command, "migrate", file, url)).output
    async with deploy(url) as (system, ref):
        assert (await ref.ask(Clerk.add, 1), await Session(system, "s").get("a")) == (6, 1)
    async with anns(url, embedder=Topics()) as memory:
        assert texts(await memory.search("kitten")) == ["my cat"]


async def test_memory_is_searched_by_words_and_by_meaning(url, caplog):
    def said(text):
        return Note(text, kind="note", source="talk", tags="a'b")

    async with anns(url, embedder=Topics()) as memory:
        cat, car, _ = await memory.remember_all(["my cat", "my car", "每天都要备份"])
        await memory.remember_all(map(said, ["Which harbour?", "Leith, I believe"]))
        assert (await memory.remember("My cats!")).id == cat.id
        assert texts(await memory.search("engine") + await memory.search("备份")) == [
            "my car",
            "每天都要备份",
        ]
        assert len(await memory.search("' harbours & !", tags="a'b")) == 2
        assert await memory.search("harbour", kinds=["lesson"]) == []
        await memory.update(car.id, text="an umbrella")
        await memory.forget(cat.id)
        assert texts(await memory.search("engine kitten rain")) == ["an umbrella"]
        assert (await memory.correct("never an umbrella")).supersedes == ("an umbrella",)
    async with anns(url, embedder=Topics(extra=2)) as memory:
        assert (await memory.search("rain"), "4 notes have no vector" in caplog.text) == ([], True)
        assert await memory.reembed() == 4
        assert texts(await memory.search("rain")) == ["never an umbrella"]


async def test_format_1_opens_whole_after_a_migration(url, tmp_path):
    await beside(report, "migrate", shutil.copy(format_1_checks.FILE, tmp_path), url)
    await format_1_checks.check(url)


async def test_format_1_of_a_cluster_opens_whole(postgres, url, nats):
    postgres.sql(url, format_1_cluster.FILE.read_text())
    await format_1_cluster.check(url, nats.url)


async def test_migrate_copies_long_names_and_leaves_the_file_in_its_format(url, tmp_path):
    file = shutil.copy(format_1_checks.FILE, tmp_path)
    record = Record(long_text(1000), "reply", long_text(1000, 1), "1")
    sql(file, "INSERT INTO records VALUES (?, ?, ?, ?, ?, ?)", *record)
    await beside(report, "migrate", file, url)
    async with PostgresStore(url)._read() as reader:
        assert await reader.read(record.owner, ["reply"], record.key, record.key) == [record]
    assert sql(file, "PRAGMA user_version") == [(1,)]


async def test_long_names_of_format_1_are_still_found(postgres, url, tmp_path):
    path, message_id = long_text(300), "龍" * 100
    async with open_system(store=(file := tmp_path / "agents.db"), trace=None) as system:
        await (await clerk(system, name=path)).options(message_id=message_id).ask(Clerk.add, 5)
        await Memory(embedder=Topics()).view(system, actor=path).remember("my cat")
    postgres.sql(url, format_1_cluster.FILE.read_text())
    postgres.sql(url, "CREATE FUNCTION public.apply() RETURNS int RETURN 1")  # Somebody else's.
    for row in sql(file, "SELECT owner, kind, key, data FROM records WHERE owner != ''"):
        values = ", ".join(f"$q${field}$q$" for field in row)
        postgres.sql(url, f"INSERT INTO actorkit.records VALUES ({values})")
    async with PostgresStore(url)._read() as reader:  # A visitor reads it without migrating it.
        assert len(await reader.read(path, ["reply"])) == 1
    assert format_of(postgres, url) == ["actorkit format 1"]

    async with open_system(store=url) as system:
        ref = await clerk(system, name=path)
        assert await ref.options(message_id=message_id).ask(Clerk.add, 5) == 5
        assert await ref.ask(Clerk.add, 1) == 6
        memory = Memory(embedder=Topics()).view(system, actor=path)
        assert texts(await memory.search("kitten")) == ["my cat"]
    assert format_of(postgres, url) == ["actorkit format 4"]
    assert postgres.sql(url, "SELECT count(*) FROM actorkit.notes") == ["2"]


def format_of(postgres, url):
    return postgres.sql(url, "SELECT obj_description('actorkit'::regnamespace)")


async def test_the_migration_waits_until_the_older_nodes_have_stopped(postgres, url):
    postgres.sql(url, format_1_cluster.FILE.read_text())
    async with PostgresStore(url)._visit() as older_node:
        assert await older_node.link.lock(shared=True)
        with pytest.raises(StoreError, match=r"format 1.*stop all the older nodes"):
            async with open_system(store=url):
                pass
        assert format_of(postgres, url) == ["actorkit format 1"]
    async with deploy(url) as (_, ref):
        assert await ref.ask(Clerk.add, 1) == 1


async def test_long_keys_and_ids_work_between_nodes(url, nats):
    async def setup(system, name):
        await system.spawn(lambda: Member(name), name=long_text(1000), durable=True)

    async with cluster_of("ab", url, nats, setup) as cluster:
        for path in (f"members/{long_text(1000)}", long_text(1000)):
            for number, system in enumerate(cluster.systems.values(), 1):
                ref = system.lookup(Member, path)
                once = ref.options(message_id=long_text(1000, number))
                for _ in range(2):
                    await once.tell(Member.add, 1)
                await ref.signal(go, "posted")
                assert (await once.ask(Member.add, 1), await ref.ask(Member.wait)) == (
                    number,
                    "posted",
                )


async def test_only_what_can_never_be_written_is_rejected(postgres, url, store):
    ten_megabytes = "x" * 10_000_000
    async with store._own() as session:
        postgres.sql(
            url,
            "ALTER TABLE actorkit.records ADD CHECK (key != 'forbidden');"
            " CREATE FUNCTION full_disk() RETURNS trigger LANGUAGE plpgsql"
            " AS $$ BEGIN RAISE disk_full; END $$;"
            " CREATE TRIGGER full_disk BEFORE INSERT ON actorkit.records"
            " FOR EACH ROW WHEN (NEW.key = 'full') EXECUTE FUNCTION full_disk()",
        )
        for changes in (
            [Record("a", "b", "forbidden", "1")],
            [Record("a", "b", "\0", "1")],
            [Record("a", "b", f"{key}", ten_megabytes) for key in range(110)],
        ):
            with pytest.raises(Rejected):
                await session.commit(changes)
        with pytest.raises(StoreError, match="DiskFull") as caught:
            await session.commit([Record("a", "b", "full", "1")])
        assert not isinstance(caught.value, Rejected)
