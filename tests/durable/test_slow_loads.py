"""A large actor is loaded and saved in slices, so time passes and other tasks run meanwhile."""

import asyncio
import sqlite3
from contextlib import suppress
from functools import partial

import anyio
import attrs
import pytest
import trio
from anyio.lowlevel import checkpoint

from actorkit import Actor, ActorStopped, Log, MemoryStore, gather, handler, open_system, query

pytestmark = pytest.mark.anyio


@attrs.define
class Number:
    """Decoding makes one, and so does the check after encoding."""

    value: int
    made = 0
    seconds_to_make = 0

    def __attrs_post_init__(self):
        Number.made += 1
        if Number.seconds_to_make:
            advance_clock(Number.seconds_to_make)


@attrs.define
class Notes:
    numbers: Log[Number] = attrs.Factory(Log)


class Notebook(Actor[Notes]):
    @handler
    async def note(self, number: Number) -> None:
        self.scratchpad.numbers.append(number)

    @handler
    async def fill(self, count: int) -> None:
        self.scratchpad.numbers.extend(map(Number, range(count)))

    @query
    def values(self) -> list[int]:
        return [number.value for number in self.scratchpad.numbers]


def advance_clock(seconds):
    if trio.lowlevel.in_trio_run():
        trio.lowlevel.current_clock().jump(seconds)
    else:
        asyncio.get_running_loop()._jumper.now += seconds


def spawn(system, **options):
    return system.spawn(Notebook, name="notebook", durable=True, **options)


async def test_a_load_that_makes_progress_may_take_longer_than_startup(monkeypatch):
    async with open_system(store=MemoryStore(), trace=None) as system:
        notebook = await spawn(system)
        await notebook.ask(Notebook.fill, 1200)
        for number in range(600):
            await notebook.options(delay=1000).tell(Notebook.note, Number(number))
        await notebook.stop()
        monkeypatch.setattr(Number, "seconds_to_make", 0.1)
        await spawn(system, startup=50)
        assert await notebook.ask(Notebook.values) == [*range(1200)]


async def test_a_load_that_waits_for_the_store_fails_after_startup(monkeypatch):
    store = MemoryStore()
    async with open_system(store=store, trace=None) as system:
        with monkeypatch.context() as patch, pytest.raises(TimeoutError, match="within 5 s"):
            patch.setattr(store._tables, "read", lambda *args, **kwargs: anyio.sleep(6))
            await spawn(system, startup=5)


async def test_messages_that_fall_due_during_the_load_keep_their_order(monkeypatch):
    async with open_system(store=MemoryStore(), trace=None) as system:
        notebook = await spawn(system)
        for number in range(300):
            await notebook.options(delay=10).tell(Notebook.note, Number(number))
        await notebook.stop()
        with monkeypatch.context() as patch:
            patch.setattr(Number, "seconds_to_make", 0.1)
            await spawn(system, startup=100)
        await anyio.sleep(100)
        assert await notebook.ask(Notebook.values) == [*range(300)]


async def test_a_turn_that_is_stopped_during_its_save_changes_the_state_once():
    async def fill():
        with suppress(ActorStopped):
            await notebook.options(message_id="1").ask(Notebook.fill, 1200)

    async def stop():
        while Number.made < made_before + 1500:
            await checkpoint()
        await notebook.stop()

    async with open_system(store=MemoryStore(), trace=None) as system:
        notebook, made_before = await spawn(system, shutdown=0), Number.made
        await gather(fill, stop)
        await spawn(system)
        await fill()
        assert await notebook.ask(Notebook.values) == [*range(1200)]


@pytest.mark.real_time
async def test_many_ids_are_looked_up_within_the_limit_of_an_old_sqlite(tmp_path, monkeypatch):
    def connect(*args, connect=sqlite3.connect, **kwargs):
        connection = connect(*args, **kwargs)
        connection.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 999)
        return connection

    def sender(number):
        return partial(notebook.options(message_id=f"{number}").tell, Notebook.fill, 0)

    monkeypatch.setattr(sqlite3, "connect", connect)
    async with open_system(store=tmp_path / "store.db", trace=None, drain=0) as system:
        notebook = await spawn(system)
        assert len(await gather(*map(sender, range(520)))) == 520
