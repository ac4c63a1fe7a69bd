"""What every store must do. A test module imports all this, and gives the fixture `store`."""

import json

import anyio
import pytest

from actorkit import StoreError, open_system
from actorkit.memory import Memory, Note, Session
from actorkit.schedule import hold_lease
from actorkit.store.interface import (
    LAST_KEY,
    MOST_REQUESTS,
    Conflict,
    Delete,
    DeleteAll,
    Dismiss,
    Expect,
    Expire,
    Record,
    Rejected,
)
from remembering import Topics, texts
from stored import Clerk, approval, clerk, long_text

pytestmark = [pytest.mark.anyio, pytest.mark.real_time]


def note(key, data="1", owner="a", kind="note", **times):
    return Record(owner, kind, key, data, **times)


async def keys(session, *bounds, owner="a", **options):
    return [record.key for record in await session.read(owner, ["note"], *bounds, **options)]


async def test_records_outlive_the_session_unchanged(store):
    record = note("李 '\"%_", json.dumps({"x": "é" * 5000}), due=1.5, expires=2e9 + 0.25)
    async with store._own() as session:
        await session.commit([record])
    async with store._own() as session:
        assert await session.read("a", ["note"]) == [record]


async def test_reads_are_by_owner_and_kind_in_the_order_of_code_points(store):
    ordered = ["", "10", "9", "B", "a", "a/b", "é", "\uffff", "😀"]
    async with store._own() as session:
        await session.commit([note(key) for key in reversed(ordered)])
        await session.commit([note("x", owner="a/b"), note("x", kind="other")])
        assert await keys(session) == ordered
        assert await keys(session, "9", "a") == ["9", "B", "a"]
        assert await keys(session, limit=2, backwards=True) == ["😀", "\uffff"]
        both = await session.read("a", ["other", "note"], "x", "é")
        assert [record[1:3] for record in both] == [("note", "é"), ("other", "x")]


async def test_changes_are_made_in_order(store):
    async with store._own() as session:
        await session.commit([note("a", due=5), note("b"), note("c"), note("d")])
        await session.commit([note("a", "2"), Delete("a", "note", "b", "c"), note("c", "3")])
        await session.commit([note("e"), Delete("a", "note", "e", "e"), Delete("nobody", "note")])
        assert await session.read("a", ["note"]) == [note("a", "2"), note("c", "3"), note("d")]


@pytest.mark.parametrize("size", [1, 2500])
@pytest.mark.parametrize("expected", [("old", "2"), ("absent", "1"), ("old", None)])
async def test_a_commit_that_fails_half_way_leaves_no_trace(store, size, expected):
    async with store._own() as session, store._visit() as visit:
        await session.commit([note("old")])
        await visit.put_request("{}", 0)
        (request,) = await session.requests(0)
        changes = [Dismiss(request.id), *(note(f"{key}") for key in range(size))]
        with pytest.raises(Conflict):
            await session.commit([*changes, Expect("a", "note", *expected), note("last")])
        assert (await keys(session), await session.requests(0)) == (["old"], [request])
        await session.commit([Expect("a", "note", "0", None), *changes, Expect(*note("old")[:4])])
        assert (len(await keys(session)), await session.requests(0)) == (size + 1, [])


async def test_a_read_never_sees_half_a_commit(store):
    counts = set()

    async def watch():
        while 3000 not in counts:
            counts.add(len(await keys(session)))

    async with store._own() as session, anyio.create_task_group() as tasks:
        tasks.start_soon(watch)
        await session.commit([note(f"{key}") for key in range(3000)])
    assert counts <= {0, 3000}


async def test_only_what_has_expired_is_purged(store):
    async with store._own() as session:
        await session.commit([note(f"{time}", expires=time) for time in (1, 2, 3, 9)] + [note("x")])
        assert [await session.purge(3, limit=2) for _ in range(3)] == [2, 1, 0]
        await session.commit([Expire("a", "note", 50)])
        assert [await session.purge(now, limit=5) for now in (10, 49, 50)] == [1, 0, 1]


async def test_the_soonest_records_come_in_order(store):
    async with store._own() as session:
        await session.commit([note("late", due=9), note("soon", due=1), note("mid", due=5)])
        await session.commit([note("never"), note("foreign", owner="b", due=0), note("mid")])
        assert [record.key for record in await session.soonest("a", 5)] == ["soon", "late"]
        assert len(await session.soonest("a", 1)) == 1


async def test_a_visitor_reads_and_leaves_requests_whose_ids_never_return(store):
    async with store._own() as session:
        await session.commit([note("a")])
        async with store._visit() as visit:
            assert await keys(visit) == ["a"]
            await visit.put_request('"first"', 1.5)
            await session.wait_for_requests(0)
            (first,) = await session.requests(0)
            await session.commit([Dismiss(first.id)])
            await visit.put_request('"second"', 2.5)
        assert [request[1:] for request in await session.requests(first.id)] == [('"second"', 2.5)]


async def test_the_inbox_is_bounded(store, monkeypatch):
    for module in ("memory", "sqlite_session", "postgres_session"):
        monkeypatch.setattr(f"actorkit.store.{module}.MOST_REQUESTS", 3)
    async with store._own() as session, store._visit() as visit:
        for _ in range(3):
            await visit.put_request("{}", 0)
        with pytest.raises(StoreError, match=f"already holds {MOST_REQUESTS:,} requests"):
            await visit.put_request("{}", 0)
        assert len(await session.requests(0)) == 3


async def test_a_second_system_is_refused_and_the_first_goes_on(store):
    async with open_system(store=store) as system:
        ref = await clerk(system)
        with pytest.raises(StoreError, match=r"already open in process \d+ on .*, since 20"):
            async with open_system(store=store):
                pass
        assert await ref.ask(Clerk.add, 1) == 1
    async with open_system(store=store) as system:
        assert await (await clerk(system)).ask(Clerk.add, 1) == 2


async def test_a_send_cancelled_at_any_await_is_whole_or_absent(store):
    sent = 0
    async with open_system(store=store) as system:
        ref = await clerk(system)
        for yields in range(12):
            with anyio.CancelScope() as scope:

                async def cancel(yields=yields):
                    for _ in range(yields):
                        await anyio.lowlevel.checkpoint()
                    scope.cancel()

                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(cancel)
                    await ref.options(message_id=f"{yields}").tell(Clerk.add, 1)
                    sent += 1
            async with store._visit() as visit:
                await visit.put_request('{"path": "nobody", "retry": "x"}', system.now())
            assert await ref.ask(Clerk.add, 0) == sent


async def test_owners_and_kinds_are_listed_and_an_owner_is_deleted_whole(store):
    async with store._own() as session:
        owners = ["a", "a b", "a/b", "a/b/c", "a/é", "a0"]
        await session.commit([note(key, owner=owner) for owner in owners for key in "xy"])
        await session.commit([note("x", owner="a/b", kind="alarm")])
        assert await session.owners("a/", f"a/{LAST_KEY}", 10) == ["a/b", "a/b/c", "a/é"]
        assert await session.owners("a", "b", 2) == ["a", "a b"]
        assert await session.owners("b", "c", 2) == []
        assert await session.kinds("a/b") == ["alarm", "note"]
        await session.commit([DeleteAll("a/b")])
        await session.compact()
        assert await session.owners("", LAST_KEY, 10) == [it for it in owners if it != "a/b"]
        assert await keys(session) == ["x", "y"]


@pytest.mark.parametrize("length", [199, 200, 201, 5000])
async def test_long_names_with_a_common_prefix_keep_their_order(store, length):
    prefix = long_text(length)
    names = sorted(["a", prefix, *(prefix + end for end in "abcdefgh"), prefix[:-1] + "\U0003ffff"])
    owner = kind = names[5]
    records = [Record(owner, kind, key, "1", due=place) for place, key in enumerate(names)]
    async with store._own() as session:
        await session.commit([*records, *(note("x", owner=it, kind=it) for it in names)])
        await session.commit([Delete(owner, kind, "x", "x")])
        assert await session.read(owner, [kind]) == await session.soonest(owner, 99) == records
        assert await session.kinds(owner) == [kind]
        for start, name in enumerate(names):
            assert await session.read(owner, [kind], name, name) == [records[start]]
            assert await session.read(owner, [kind], name, limit=3) == records[start:][:3]
            before = await session.read(owner, [kind], "", name, limit=3, backwards=True)
            assert before == records[start::-1][:3]
            assert await session.owners(name, LAST_KEY, 3) == names[start:][:3]
        with pytest.raises(Conflict):
            await session.commit([Expect(owner, kind, names[3], None)])
        await session.commit([Expect(*records[3][:4]), Delete(owner, kind, names[3], names[6])])
        assert await session.read(owner, [kind, "other"]) == records[:3] + records[7:]
        await session.commit([Expire(owner, kind, 1), DeleteAll(names[4])])
        assert await session.purge(2, 99) == len(records) - 4
        assert await session.owners("", LAST_KEY, 99) == names[:4] + names[6:]


async def test_every_name_works_at_its_limit(store):
    name, key, message_id = (long_text(1000, seed) for seed in range(3))
    for run in (1, 2):
        async with open_system(store=store) as system, hold_lease(system, name) as lease:
            family = await system.family(lambda: Clerk(wait_for_approval), name=name)
            ref = family[key].options(session=long_text(200))
            await ref.options(message_id=message_id).tell(Clerk.add, 5)
            await ref.signal(approval, True, id=key)
            assert await ref.ask(Clerk.work, key) is True
            assert (await ref.ask(Clerk.add, 0), lease.fence) == (5, run)

            session = Session(system, long_text(200))
            await session.set(long_text(200), run)
            assert await session.values() == {long_text(200): run}
            memory = Memory(embedder=Topics()).view(system, actor=ref.path)
            await memory.remember(Note("my cat", kind="note", source=long_text(500)))
            assert texts(await memory.search("kitten")) == ["my cat"]


async def wait_for_approval(self, id):
    return await self.wait_for(approval, id=id)


@pytest.mark.parametrize("bad", [note("\ud800"), note("a", '"\ud800"'), note("\ud800" * 300)])
async def test_invalid_text_is_rejected_and_the_store_goes_on(store, bad):
    async with store._own() as session:
        with pytest.raises(Rejected):
            await session.commit([note("lost"), bad])
        await session.commit([note("kept")])
        assert await keys(session) == ["kept"]


async def test_records_of_many_owners_are_looked_up_at_once(store):
    long = long_text(300)
    records = [note("x"), note("y", "2"), note("x", "3", owner="b"), note(long, "4", owner=long)]
    async with store._own() as session:
        await session.commit([*records, note("z", kind="other")])
        places = [("a", "x"), ("b", "x"), ("b", "y"), ("a", "z"), (long, long), (long, long + "!")]
        found = await session.read_each("note", places)
        assert sorted(found) == sorted([records[0], *records[2:]])


async def test_a_commit_of_thousands_of_changes_is_made_whole_or_not_at_all(store):
    records = [note(f"{number:04}", kind="entry") for number in range(2500)]
    async with store._own() as session:
        with pytest.raises(Conflict):
            await session.commit([*records, Expect("a", "entry", "0000", None)])
        assert await session.read("a", ["entry"]) == []
        await session.commit(records)
        assert await session.read("a", ["entry"]) == records
