"""A large scratchpad is copied, encoded and decoded in slices, and a commit stays atomic."""

import gc
import threading
import weakref
from collections import OrderedDict
from contextlib import asynccontextmanager, nullcontext, suppress
from functools import partial
from itertools import pairwise

import anyio
import attrs
import pytest
from anyio.lowlevel import checkpoint
from greenlet import getcurrent

from actorkit import (
    Actor,
    ActorCrashed,
    ActorStopped,
    DataError,
    Log,
    MemoryStore,
    Table,
    gather,
    handler,
    open_system,
    query,
)
from actorkit.core import turn_loop

pytestmark = pytest.mark.anyio

MANY = 5000


class Work:
    done = 0


class Counted(list):
    """Counts its copies."""

    def __copy__(self):
        Work.done += 1
        return Counted(self)


@attrs.define
class Row:
    """Counts its constructions. Decoding makes one, and so does the check after encoding."""

    cells: list[int]

    def __attrs_post_init__(self):
        assert threading.current_thread() is threading.main_thread()
        Work.done += 1


@attrs.define
class Sheet:
    rows: dict[int, Row] = attrs.Factory(dict)
    table: Table[int, Row] = attrs.Factory(Table)
    logs: dict[str, Log[Row]] = attrs.Factory(dict)


class Editor(Actor[Sheet]):
    def __init__(self, sheet):
        self.scratchpad = sheet

    def rows(self):
        sheet = self.scratchpad
        logged = (row for log in sheet.logs.values() for row in log)
        return [*sheet.rows.values(), *sheet.table.values(), *logged]

    @handler(raises=KeyError)
    async def add(self, error: str = "") -> None:
        for row in self.rows():
            row.cells[0] += 1
        if error:
            raise {"declared": KeyError, "crash": RuntimeError}[error]

    @handler(raises=KeyError, raised="commit")
    async def add_and_raise(self) -> None:
        await self.add("declared")

    @handler
    async def live_values(self) -> set[int]:
        return {row.cells[0] for row in self.rows()}

    @query
    def values(self) -> set[int]:
        return {row.cells[0] for row in self.rows()}


def make_sheet(field, cells=list, size=MANY):
    rows = {number: Row(cells([0])) for number in range(size)}
    if field == "logs":
        return Sheet(logs={str(number): Log([row]) for number, row in rows.items()})
    return Sheet(table=Table(rows)) if field == "table" else Sheet(rows)


def spawn(system, sheet, cls=Editor, **options):
    return system.spawn(partial(cls, sheet), name="editor", **options)


@asynccontextmanager
async def in_slices(total=MANY, most=4000):
    """Check that much work is done in the block, but at most two slices of it in one piece."""
    readings = [Work.done]

    async def watch():
        while True:
            await checkpoint()
            readings.append(Work.done)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(watch)
        yield
        tasks.cancel_scope.cancel()
    readings.append(Work.done)
    assert readings[-1] - readings[0] >= total
    assert max(after - before for before, after in pairwise(readings)) <= most


async def test_every_copy_of_a_plain_dict_is_made_in_slices():
    sheet = make_sheet("rows", Counted)
    async with open_system() as system:
        async with in_slices():
            editor = await spawn(system, sheet)
        async with in_slices():
            await editor.ask(Editor.add)
        async with in_slices():
            assert await editor.ask(Editor.values) == {1}
        async with in_slices():
            assert [it.scratchpad.rows[5].cells for it in await editor.checkpoints()] == [[0], [1]]
        async with in_slices():
            await editor.rollback(0)
        assert await editor.ask(Editor.live_values) == {0}
    assert sheet.rows[5].cells == [0]


@pytest.mark.parametrize(
    ("method", "arguments", "error", "expected"),
    [
        (Editor.add, ["declared"], KeyError, 0),
        (Editor.add, ["crash"], ActorCrashed, 0),
        (Editor.add_and_raise, [], KeyError, 1),
    ],
)
async def test_a_failed_turn_is_ended_in_slices(method, arguments, error, expected):
    async with open_system() as system:
        editor = await spawn(system, make_sheet("rows", Counted))
        async with in_slices():
            with pytest.raises(error):
                await editor.ask(method, *arguments)
            assert await editor.ask(Editor.live_values) == {expected}


async def test_the_entries_that_a_turn_has_touched_are_frozen_in_slices():
    class Filler(Editor):
        @handler
        async def fill(self) -> None:
            self.scratchpad.table.update(rows)

    rows = make_sheet("rows", Counted).rows
    async with open_system() as system:
        async with in_slices():
            editor = await spawn(system, Sheet(table=Table(rows)), Filler)
        async with in_slices(most=300):
            await editor.ask(Filler.fill)
        assert [*(await editor.checkpoints())[-1].scratchpad.table] == [*rows]


@pytest.mark.parametrize("field", ["rows", "table", "logs"])
async def test_a_durable_scratchpad_is_saved_and_loaded_in_slices(field):
    store, sheet = MemoryStore(), make_sheet(field, size=1000)
    async with open_system(store=store, trace=None) as system:
        async with in_slices(1000, most=300):
            editor = await spawn(system, sheet, durable=True)
        async with in_slices(1000, most=300):
            await editor.ask(Editor.add)
    async with open_system(store=store, trace=None) as system:
        async with in_slices(1000, most=300):
            editor = await spawn(system, Sheet(), durable=True)
        assert await editor.ask(Editor.values) == {1}


async def during_the_commit():
    began = Work.done
    while Work.done == began:
        await checkpoint()
    assert Work.done < began + MANY


@pytest.mark.parametrize("event", ["cancel", "interrupt", "stop"])
async def test_a_turn_whose_handler_has_returned_commits_whatever_happens_during_its_copy(event):
    async def ask():
        with scope:
            await editor.ask(Editor.add)

    async def cut_off():
        await during_the_commit()
        if event == "cancel":
            scope.cancel()
        else:
            await getattr(editor, event)()

    actor = Editor(make_sheet("rows", Counted))
    async with open_system() as system:
        editor, scope = await system.spawn(lambda: actor, shutdown=0), anyio.CancelScope()
        await gather(ask, cut_off)
        if event != "stop":
            assert await editor.ask(Editor.live_values) == {1}
    assert actor.values() == {1}


@pytest.mark.parametrize("method", [Editor.add, Editor.add_and_raise])
async def test_a_message_id_is_remembered_although_its_asker_leaves_during_the_copy(method):
    async def ask():
        with suppress(KeyError):
            await editor.options(message_id="1").ask(method)

    async with open_system() as system:
        editor = await spawn(system, make_sheet("rows", Counted))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(ask)
            await during_the_commit()
            tasks.cancel_scope.cancel()
        await ask()
        assert await editor.ask(Editor.live_values) == {1}
        assert not system.dead_letters


@pytest.mark.parametrize("error", ["", "declared"])
async def test_the_asker_gets_the_outcome_however_long_the_copy_lasts(error, monkeypatch, caplog):
    async def ask():
        with pytest.raises(KeyError) if error else nullcontext():
            await editor.ask(Editor.add, error)

    async def stop():
        await during_the_commit()
        await editor.stop()

    monkeypatch.setattr(turn_loop, "_CLEAN_UP_SECONDS", 0)
    async with open_system() as system:
        editor = await spawn(system, make_sheet("rows", Counted))
        await gather(ask, stop)
    assert "cut off" not in caplog.text


async def test_an_interruption_during_a_rollback_does_not_reach_the_next_turn():
    async def ask():
        with pytest.raises(KeyError):
            await editor.ask(Editor.add, "declared")
        await editor.ask(Editor.add)

    async def interrupt():
        await during_the_commit()
        await editor.interrupt()

    async with open_system() as system:
        editor = await spawn(system, make_sheet("rows", Counted))
        await gather(ask, interrupt)
        assert await editor.ask(Editor.values) == {1}


@pytest.mark.parametrize("method", [Editor.add, Editor.add_and_raise])
@pytest.mark.parametrize("then_stop", [False, True])
async def test_a_reader_sees_the_changes_of_a_handler_that_has_ended(method, then_stop):
    async def ask_query():
        assert await editor.ask(Editor.values) == {1}

    async def list_checkpoints():
        assert (await editor.checkpoints())[-1].scratchpad.rows[0].cells == [1]

    async def stop():
        for _ in range(3):  # Let the readers reach the actor first.
            await checkpoint()
        if then_stop:
            await editor.stop()

    async with open_system() as system:
        editor = await spawn(system, make_sheet("rows", Counted, size=2 * MANY))
        await editor.tell(method)
        await during_the_commit()
        await gather(ask_query, list_checkpoints, stop)


@pytest.mark.parametrize("durable", [False, True])
async def test_a_turn_commits_although_a_stray_task_adds_keys_during_the_copy(durable):
    async def keep_adding():
        while True:
            rows = actor.scratchpad.rows
            rows[len(rows)] = Row([0])
            await checkpoint()

    actor = Editor(make_sheet("rows"))
    async with open_system(store=MemoryStore(), trace=None) as system:
        editor = await system.spawn(lambda: actor, name="editor", durable=durable)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(keep_adding)
            await editor.ask(Editor.add)
            tasks.cancel_scope.cancel()
        assert (await editor.checkpoints())[-1].scratchpad.rows[0].cells == [1]


async def test_a_dict_that_reorders_itself_when_it_is_written_can_be_copied():
    class LastUpdated(OrderedDict):
        def __setitem__(self, key, value):
            super().__setitem__(key, value)
            self.move_to_end(key)

    async with open_system() as system:
        editor = await spawn(system, Sheet(LastUpdated(make_sheet("rows", size=3).rows)))
        await editor.ask(Editor.add)
        assert await editor.ask(Editor.values) == {1}


@pytest.mark.parametrize("durable", [False, True])
async def test_a_cancelled_spawn_or_query_leaves_no_greenlet_behind(durable):
    async def cancel_midway(function, *args):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(function, *args)
            await during_the_commit()
            tasks.cancel_scope.cancel()

    def count_greenlets():
        gc.collect()
        return sum(it() is not None for it in greenlets)

    class Tracked(Counted):
        def __copy__(self):
            if getcurrent().parent is not None:
                greenlets.add(weakref.ref(getcurrent()))
            Work.done += 1
            return Tracked(self)

    greenlets, sheet = set(), make_sheet("rows", Tracked)
    async with open_system(store=MemoryStore(), trace=None) as system:
        await cancel_midway(partial(spawn, system, sheet, durable=durable))
        editor = await system.spawn(partial(Editor, sheet))
        await cancel_midway(editor.ask, Editor.values)
        assert greenlets
        assert count_greenlets() == 0


@pytest.mark.parametrize("field", ["rows", "table"])
@pytest.mark.parametrize("event", ["interrupt", "stop"])
async def test_a_durable_turn_that_is_cut_off_during_its_save_is_applied_once(field, event):
    async def ask():
        with suppress(ActorStopped):
            await editor.options(message_id="1").ask(Editor.add)

    async def cut_off():
        await during_the_commit()
        await getattr(editor, event)()

    store = MemoryStore()
    async with open_system(store=store, trace=None) as system:
        editor = await spawn(system, make_sheet(field, size=600), durable=True, shutdown=0)
        await gather(ask, cut_off)
    async with open_system(store=store, trace=None) as system:
        editor = await spawn(system, Sheet(), durable=True)
        assert await editor.ask(Editor.values) == {1}
        await ask()
        assert await editor.ask(Editor.values) == {1}


async def test_a_checkpoint_is_whole_although_a_task_of_the_lifespan_changes_the_scratchpad():
    class Busy(Editor):
        @asynccontextmanager
        async def lifespan(self):
            async def keep_adding():
                while True:
                    await self.add()
                    await checkpoint()

            async with anyio.create_task_group() as tasks:
                tasks.start_soon(keep_adding)
                yield
                tasks.cancel_scope.cancel()

    async with open_system() as system:
        editor = await spawn(system, make_sheet("rows"), Busy)
        await editor.ask(Editor.add)
        assert len(await editor.ask(Editor.values)) == 1


@pytest.mark.parametrize("field", ["rows", "table"])
async def test_an_oversized_first_scratchpad_is_refused_before_it_is_copied(field):
    sheet = make_sheet(field, Counted)
    row = Row([[1 / 3] * 2000] * 2000)
    getattr(sheet, field)[MANY], began = row, Work.done
    async with open_system(store=MemoryStore()) as system:
        with pytest.raises(DataError, match="over the limit of 64 MB"):
            await spawn(system, sheet, durable=True)
    assert Work.done == began


@pytest.mark.parametrize(
    "value",
    [
        {"é\ud800": ["x" * 70_000, [], {}], "b": [[0.5, None, 2**70]] * 2000},
        {f"key {number}": {"text": '"},' * (number % 50)} for number in range(3000)},
        [[f"{number}é" * 400 for number in range(100)], "y" * 200_000],
    ],
    ids=["surrogate", "object", "texts"],
)
async def test_a_long_checkpoint_comes_back_unchanged(value):
    class Keeper(Actor[object]):
        def __init__(self, first):
            self.scratchpad = first

    async with open_system(store=MemoryStore(), trace=None) as system:
        await (await spawn(system, value, Keeper, durable=True)).stop()
        [kept] = await (await spawn(system, None, Keeper, durable=True)).checkpoints()
        assert kept.scratchpad == value
