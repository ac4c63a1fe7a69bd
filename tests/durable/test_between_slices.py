"""Nothing is lost, and nobody waits for ever, when other work happens in the middle of a job."""

import threading
import traceback
from functools import partial

import anyio
import pytest

from actorkit import (
    Actor,
    ActorStopped,
    MemoryStore,
    Pool,
    StoreError,
    gather,
    handler,
    open_system,
    tool,
)
from actorkit.core import conditions
from actorkit.store.writer import Writer
from stored import Clerk, deploy

pytestmark = pytest.mark.anyio


async def test_a_worker_that_keeps_losing_held_messages_to_others_uses_no_more_stack(monkeypatch):
    monkeypatch.setattr(conditions, "_TESTS_IN_A_SLICE", 4)
    taken, is_open, depths = [], [], set()

    def is_never_true(self, number):
        depths.add(sum(1 for _ in traceback.walk_stack(None)))
        return False

    class Worker(Actor):
        @handler(when=lambda self: bool(is_open))
        async def take(self, number: int) -> None:
            taken.append(number)

        @handler(when=is_never_true)
        async def never(self, number: int) -> None:
            taken.append("never")

        @handler
        async def open(self) -> None:
            await anyio.sleep(1)
            is_open.append(True)

    async with open_system(trace=None, drain=0) as system:
        pool = await Pool(Worker, workers=12).start(system)
        for method, count in [(Worker.take, 40), (Worker.never, 6)]:
            for number in range(count):
                await pool.tell(method, number)
        await anyio.sleep(1)
        depths.clear()
        await gather(*[partial(pool.ask, Worker.open)] * 12)
        await anyio.sleep(1)
    assert sorted(taken) == [*range(40)]
    assert len(depths) == 1


@pytest.mark.real_time
async def test_a_thread_that_makes_many_ids_leaves_the_writing_to_the_event_loop(monkeypatch):
    threads, write = set(), Writer.write
    monkeypatch.setattr(
        Writer, "write", lambda *args: threads.add(threading.get_ident()) or write(*args)
    )

    async def script(self):
        @tool(run_in="thread")
        def count_ids() -> int:
            assert self.system.now() > 0
            return len({self.system.new_id() for _ in range(1100)})

        return await count_ids()

    async with deploy(MemoryStore(), script, trace=None) as (_, ref):
        assert await ref.ask(Clerk.work) == 1100
    assert threads == {threading.get_ident()}


async def test_a_repeated_ask_fails_if_the_actor_stops_while_its_id_is_looked_up(monkeypatch):
    async def ask():
        with pytest.raises(ActorStopped, match="kept for its next start"):
            await ref.options(message_id="once").ask(Clerk.add, 1)

    async with deploy(MemoryStore(), trace=None) as (system, ref):
        replies = system._runtime.inboxes["clerk"].storage.replies
        get, delays = type(replies).get, [0, 5]

        async def get_slowly(*args):
            await anyio.sleep(delays.pop())
            return await get(*args)

        monkeypatch.setattr(type(replies), "get", get_slowly)
        await ref.tell(Clerk.note, "busy", 100)
        with anyio.fail_after(10):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(ask)
                tasks.start_soon(ask)
                await anyio.sleep(1)
                await ref.stop()


async def test_an_asker_fails_if_the_actor_stops_and_an_interruption_cannot_be_stored():
    async def ask():
        with pytest.raises(ActorStopped):
            await ref.options(message_id="once").ask(Clerk.add, 1)

    async def interrupt():
        with pytest.raises(StoreError):
            await ref.interrupt(message_id="once")

    async def fail_slowly(changes):
        await anyio.sleep(2)
        raise OSError("the disk is full")

    async with deploy(store := MemoryStore(), trace=None) as (_, ref):
        await ref.tell(Clerk.note, "busy", 100)
        with anyio.fail_after(50):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(ask)
                await anyio.sleep(1)
                store._tables.commit = fail_slowly
                tasks.start_soon(interrupt)
                await anyio.sleep(1)
                await ref.stop()
