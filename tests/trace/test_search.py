"""Searching the trace for runs."""

import gc
import shutil
import sys
from datetime import UTC, datetime

import anyio
import pytest

import format_1_checks
from actorkit import Actor, MemoryStore, Retention, handler, open_system
from actorkit.agents import Agent
from actorkit.store import Delete, kinds
from actorkit.trace import Tracing, open_trace, reports, search
from agent_kit import running
from searched import COUNT, Desk, check_searches, fill, look_up, numbers_in, numbers_of, pages
from stored import Clerk, FailingStore, approval, deploy
from traced import command, report

pytestmark = pytest.mark.anyio


async def records_of(store, kind):
    return await store._tables.read(kinds.TRACE, [kind])


def count_reads(store, monkeypatch):
    """Return a list that receives the kind of each record that is read."""
    seen, read = [], store._tables.read

    async def counting(*args, **options):
        records = await read(*args, **options)
        seen.extend(record.kind for record in records)
        return records

    monkeypatch.setattr(store._tables, "read", counting)
    return seen


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    anyio.run(fill, file := tmp_path_factory.mktemp("search") / "a.db")
    return file


@pytest.mark.slow
@pytest.mark.real_time
async def test_each_condition_finds_exactly_its_runs(file):
    await check_searches(file)


@pytest.mark.slow
async def test_runs_without_an_index_are_found_beside_indexed_runs(monkeypatch):
    await fill(store := MemoryStore(), range(1200))
    await store._tables.commit([Delete(kinds.TRACE, kinds.TRACE_INDEX)])
    await fill(store, range(1200, COUNT))
    monkeypatch.setattr(reports, "SEARCH_SECONDS", 0)
    await check_searches(store)


@pytest.mark.real_time
async def test_the_runs_of_the_first_release_are_found_after_new_runs(tmp_path):
    old = shutil.copy(format_1_checks.FILE, tmp_path)
    async with open_trace(old) as trace:
        runs = await trace.runs(1000)
        spans = {run.id: await trace.spans(run.id) for run in runs}
    await fill(old, range(10))
    async with open_trace(old) as trace:
        assert [it.id for it in await trace.runs(1000)][10:] == list(spans)
        for run in runs:
            last = spans[run.id][-1]
            found = await trace.runs(1000, actor=last.path, text=last.name, until=run.start)
            assert run.id in [it.id for it in found]


async def test_the_index_spares_a_search_from_reading_spans(monkeypatch):
    await fill(store := MemoryStore())
    seen = count_reads(store, monkeypatch)
    async with open_trace(store) as trace:
        for name in ("text", "error", "session", "actor"):
            assert await trace.runs(**{name: "nowhere"}) == []
        assert await trace.runs(until=1) == []
    assert set(seen) == {kinds.OPENING, kinds.TRACE_SNAPSHOT, kinds.TRACE_INDEX}


async def test_the_index_frees_the_words_of_old_groups_and_still_finds_their_runs():
    class Reader(Actor[None]):
        @handler
        async def read(self, text: str) -> None: ...

        @handler
        async def finish_late(self, text: str) -> str:
            await anyio.sleep(20)
            return "needle"

    async def read_a_thousand(group):
        for number in range(1000 * group, 1000 * (group + 1)):
            await reader.ask(Reader.read, " ".join(f"{number}{it}" for it in "wxyz"))
        await anyio.sleep(1)
        gc.collect()
        return sys.getallocatedblocks()

    async with open_system(store=MemoryStore()) as system:
        reader, slow = await system.spawn(Reader), await system.spawn(Reader)
        await slow.tell(Reader.finish_late, "kettle")
        blocks = [await read_a_thousand(group) for group in range(7)]
        # Each word in memory is one block, and the last four groups have 16,000 new words.
        assert blocks[-1] - blocks[2] < 8000
        await anyio.sleep(20)
        async with open_trace(system) as trace:
            for text in ("kettle", "needle"):
                assert [it.input for it in await trace.runs(text=text)] == [{"text": "kettle"}]
            for text in ("1000w", "3500x", "6999z"):
                (run,) = await trace.runs(text=text)
                assert text in run.input["text"]


async def test_a_search_that_stops_early_says_so_and_can_be_continued(monkeypatch):
    await fill(store := MemoryStore())
    monkeypatch.setattr(reports, "SEARCH_SECONDS", 0)
    *early, last = await pages(store, 10, text="needle")
    assert [(it["runs"], it["stopped_early"]) for it in early] == [([], True)] * 2
    assert early[0]["searched_back_to"] >= early[1]["searched_back_to"] >= last["runs"][0]["start"]
    assert (numbers_in([last]), last["stopped_early"]) == ([3], False)
    assert numbers_in(await pages(store, 333)) == list(reversed(range(COUNT)))


async def test_a_range_of_time_includes_both_its_ends():
    async with open_system(store=MemoryStore()) as system:
        desk = await system.spawn(Desk, name="desk")
        for number in range(5):
            await desk.ask(Desk.serve, number)
            await anyio.sleep(3600)
        async with open_trace(system) as trace:
            starts = [run.start for run in await trace.runs()][::-1]
            assert numbers_of(await trace.runs(since=starts[1], until=starts[3])) == [3, 2, 1]
            moment = datetime.fromtimestamp(starts[1] + 1, UTC)
            assert numbers_of(await trace.runs(until=moment)) == [1, 0]
            assert numbers_of(await trace.runs(since=moment.isoformat())) == [4, 3, 2]
            assert numbers_of(await trace.runs(since="150m")) == [4, 3]


@pytest.mark.parametrize(
    ("conditions", "error"),
    [
        ({"since": "soon"}, ValueError),
        ({"since": 2, "until": 1}, ValueError),
        ({"text": 17}, TypeError),
        ({"before": "nonsense"}, LookupError),
        ({"before": "1abc-5@nan"}, LookupError),
        ({"before": "1abc-5:9.0."}, LookupError),
    ],
)
async def test_an_invalid_condition_is_refused(conditions, error):
    async with open_system(store=MemoryStore()) as system, open_trace(system) as trace:
        with pytest.raises(error):
            await trace.runs(**conditions)


async def test_unfinished_spans_and_later_attempts_are_searched():
    async def script(self):
        await self.wait_for(approval, id="invoice-17")
        return "settled"

    async with deploy(store := MemoryStore(), script) as (system, ref):
        await ref.tell(Clerk.work)
        await anyio.sleep(1)
        async with open_trace(system) as trace:
            [run] = await trace.runs(text="Invoice-17")
    await store.signal("clerk", approval, True, id="invoice-17")
    async with deploy(store, script):
        await anyio.sleep(5)
    async with open_trace(store) as trace:
        assert [it.id for it in await trace.runs(text="settled")] == [run.id]


async def test_a_lost_write_does_not_hide_later_runs():
    async with open_system(store=(store := FailingStore())) as system:
        desk = await system.spawn(Desk, name="desk")
        for number, store.failing in enumerate((True, False)):
            await desk.ask(Desk.serve, number, "kettle")
            async with open_trace(system) as trace:
                assert numbers_of(await trace.runs(text="kettle")) == [1] * number


async def test_a_purge_removes_its_words_and_keeps_the_other_runs_indexed(monkeypatch):
    async with open_system(store=(store := MemoryStore())) as system:
        desks = {name: await system.spawn(Desk, name=name) for name in ("zelda", "bob")}
        await desks["zelda"].options(session="hyrule").ask(Desk.serve, 0, "ocarina " * 100)
        await desks["bob"].ask(Desk.serve, 1, "kettle " * 100 + "lid")
        await desks["zelda"].stop()
        await system.purge("zelda")
        await desks["bob"].ask(Desk.serve, 2, "teapot")
    index = str(await records_of(store, kinds.TRACE_INDEX))
    assert [word for word in ("zelda", "hyrule", "ocarina") if word in index] == []
    async with open_trace(store) as trace:
        teapot, kettle = await trace.runs(actor="bob")
        assert await trace.runs(text="kettle lid") == [kettle]
        assert await trace.runs(text="teapot") == [teapot]
        seen = count_reads(store, monkeypatch)
        assert (await trace.runs(text="ocarina"), set(seen)) == ([], {kinds.TRACE_INDEX})


async def test_words_expire_with_their_spans_although_their_group_goes_on():
    store = MemoryStore()
    async with open_system(store=store, retention=Retention(trace=10_000)) as system:
        desk = await system.spawn(Desk, name="desk")
        for number in range(30):
            await desk.ask(Desk.serve, number, "kettle" if number else "ocarina")
            async with open_trace(system):
                await anyio.sleep(1000)
    index = str(await records_of(store, kinds.TRACE_INDEX))
    assert ("ocarina" in index, "kettle" in index) == (False, True)


async def words_in_the_index(system, *words):
    async with open_trace(system) as trace:
        index = str(await trace._records.read(kinds.TRACE_INDEX, "", "~"))
    return [word for word in words if word in index]


async def test_words_that_a_purge_has_indexed_again_expire_with_their_spans():
    async with open_system(store=MemoryStore(), retention=Retention(trace=70_000)) as system:
        zelda, bob, carl = [await system.spawn(Desk, name=it) for it in ("zelda", "bob", "carl")]
        await zelda.ask(Desk.serve, 0, "ocarina")
        assert await words_in_the_index(system, "ocarina") == ["ocarina"]
        await anyio.sleep(60_000)
        await bob.ask(Desk.serve, 1, "kettle")
        await carl.ask(Desk.serve, 2)
        await carl.stop()
        await system.purge("carl")
        assert await words_in_the_index(system, "ocarina", "carl") == ["ocarina"]
        await anyio.sleep(30_000)
        assert await words_in_the_index(system, "zelda", "ocarina", "kettle") == ["kettle"]


@pytest.mark.parametrize("sessions", [[], ["hyrule"]])
async def test_a_purge_removes_words_whose_spans_are_gone(sessions):
    async with open_system(store=(store := MemoryStore())) as system:
        desk = await system.spawn(Desk, name="shared" if sessions else "zelda")
        await desk.options(session="hyrule").ask(Desk.serve, 0, "ocarina")
        await desk.stop()
        assert await words_in_the_index(system, "ocarina") == ["ocarina"]
        await store._tables.commit([Delete(kinds.TRACE, kinds.TRACE_ROOTS)])
        await (await system.spawn(Desk, name="bob")).ask(Desk.serve, 1, "kettle")
        await system.purge("zelda", sessions=sessions)
        assert await words_in_the_index(system, "zelda", "hyrule", "ocarina", "bob") == ["bob"]


async def test_a_purge_removes_words_that_have_just_outlived_their_spans():
    store = MemoryStore()
    async with open_system(store=store, retention=Retention(trace=80_000)) as system:
        desk = await system.spawn(Desk, name="desk")
        for number, word in enumerate(("ocarina", "kettle")):
            await desk.ask(Desk.serve, number, word)
            assert await words_in_the_index(system, word) == [word]
            await anyio.sleep(600)
        await anyio.sleep(79_100)
        store._tables.drop_expired(system._runtime.now(), None)
        assert await words_in_the_index(system, "ocarina") == ["ocarina"]
        # No span is left that could say whose word it was.
        await system.purge("zelda")
        assert await words_in_the_index(system, "ocarina", "kettle") == ["kettle"]


async def test_the_words_of_a_lost_write_are_not_written_later():
    async with open_system(store=(store := FailingStore())) as system:
        desk = await system.spawn(Desk, name="desk")
        for word, store.failing in (("ocarina", True), ("kettle", False)):
            await desk.ask(Desk.serve, 0, word)
            found = await words_in_the_index(system, "ocarina", "kettle")
        assert found == ["kettle"]


class Scanner(Actor):
    @handler
    async def scan(self, number: int, more: int) -> None:
        for topic in ["long eldeen", *["long"] * more, *["long south"] * bool(more)]:
            await look_up(number, topic)


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ({"text": "needle gnol"}, [2, 1, 0]),
        ({"text": "needle gnol", "actor": "scanner"}, [2, 1, 0]),
        ({"text": "gnol needle"}, []),
        ({"text": "htuos gnol"}, [1]),
    ],
)
async def test_a_search_stops_and_continues_inside_a_large_run(monkeypatch, conditions, expected):
    async with open_system(store=(store := MemoryStore())) as system:
        scanner = await system.spawn(Scanner, name="scanner")
        for number, more in enumerate((0, 450, 0)):
            await scanner.ask(Scanner.scan, number, more)
    monkeypatch.setattr(reports, "SEARCH_SECONDS", 0)
    monkeypatch.setattr(search, "_MIN_BYTES", 1)
    seen = count_reads(store, monkeypatch)
    found = await pages(store, 10, **conditions)
    assert numbers_in(found) == expected
    assert all(it["stopped_early"] for it in found[:-1])
    # Each request reads one page of at most 100 records.
    assert seen.count(kinds.TRACE_VALUE) <= 100 * len(found)
    assert len(found) > 1


async def test_the_documented_limits_of_a_search_for_text():
    async with running(
        lambda _: "ok", store=(store := MemoryStore()), instructions="Be brief."
    ) as (ann, _):
        for prompt in ("first", "second"):
            await ann.ask(Agent.run, prompt)
    async with open_trace(store) as trace:
        assert [it.input["prompt"] for it in await trace.runs(text="be brief")] == ["first"]
    async with open_system(store=MemoryStore(), trace=Tracing(largest=2000)) as system:
        await (await system.spawn(Desk)).ask(Desk.serve, 0, f"kettle {'x ' * 2000} needle")
        async with open_trace(system) as trace:
            assert [len(await trace.runs(text=it)) for it in ("kettle", "needle")] == [1, 0]


def test_the_command_has_every_filter(file):
    def found(*words):
        return numbers_in([report("runs", file, "--exhaustive", *words)])

    assert found("--text", "needle", "--since", "1h", "--until", "now") == [3]
    assert found("--error", "catalogue", "--actor", "libraries/south") == [5]
    assert found("--session", "s-1500", "--failed") == [1500]
    assert found("--until", "2001-01-01") == []
    refused = command("runs", file, "--since", "soon")
    assert (refused.exit_code, "since: 'soon' is not a time" in refused.stderr) == (2, True)


def test_the_command_never_says_that_no_run_fits_if_it_stopped_early(file, monkeypatch):
    monkeypatch.setattr(reports, "SEARCH_SECONDS", 0)
    shown = command("runs", file, "--text", "needle").stdout
    assert ("stopped early" in shown, "no such runs" in shown) == (True, False)
    assert f"--before {report('runs', file, '--text', 'needle')['next']} " in shown
    assert "eldeen" in command("runs", file, "--text", "needle", "--exhaustive").stdout
    assert "no such runs" in command("runs", file, "--text", "nowhere", "--exhaustive").stdout
