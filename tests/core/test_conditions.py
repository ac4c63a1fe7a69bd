"""`@handler(when=...)`: a message is held for as long as its condition is false."""

import logging
from collections.abc import AsyncIterator
from functools import partial

import anyio
import pytest

from actorkit import (
    Actor,
    ActorCrashed,
    ActorStopped,
    Deadlock,
    Interrupted,
    MemoryStore,
    Pool,
    gather,
    handler,
    open_system,
    query,
    tool,
)
from actorkit.testing import explore
from actorkit.trace import open_trace, replay
from cast import outcome
from mailboxes import MailboxFull
from virtual_time import settle

pytestmark = pytest.mark.anyio


@tool
async def nap(seconds: float) -> None:
    await anyio.sleep(seconds)


class Buffer(Actor[list[int]]):
    @handler(when=lambda self, item, seconds: len(self.scratchpad) < 2)
    async def put(self, item: int, seconds: float = 0) -> None:
        if seconds:
            await nap(seconds)
        self.scratchpad.append(item)

    @handler(when=lambda self: bool(self.scratchpad))
    async def take(self) -> int:
        return self.scratchpad.pop(0)

    @handler(when=lambda self, wanted: 1 / wanted and wanted in self.scratchpad)
    async def read(self, wanted: int) -> AsyncIterator[int]:
        yield wanted

    @handler
    async def take_from_itself(self) -> int:
        return await self.ref.ask(Buffer.take)

    @query
    def items(self) -> list[int]:
        return self.scratchpad


@pytest.fixture(params=["plain", "durable"])
async def buffer(request):
    async with open_system(store=MemoryStore()) as system:
        yield (
            system,
            await system.spawn(Buffer, name="b", capacity=2, durable=request.param == "durable"),
        )


async def read(ref, wanted):
    async with ref.stream(Buffer.read, wanted=wanted) as chunks:
        return [each async for each in chunks]


async def test_held_messages_run_oldest_first_and_never_fill_the_mailbox(buffer):
    _, ref = buffer
    for item in range(50):
        await ref.tell(Buffer.put, item)
    assert [await ref.ask(Buffer.take) for _ in range(50)] == [*range(50)]


async def test_a_later_message_goes_ahead_of_one_whose_arguments_do_not_fit(buffer):
    _, ref = buffer
    order = []

    async def wait_for(wanted):
        order.extend(await read(ref, wanted))

    async def fill():
        await settle()
        for item in (2, 1):
            await ref.tell(Buffer.put, item)
            await settle()

    await gather(partial(wait_for, 1), partial(wait_for, 2), fill)
    assert order == [2, 1]


async def test_the_tree_shows_the_line_of_a_condition_that_holds_a_message(buffer):
    system, ref = buffer
    await ref.tell(Buffer.take)
    await settle()
    line = Buffer.take.__code__.co_firstlineno
    assert f"holds 1 message for take until its condition at test_conditions.py:{line}" in str(
        system.tree()
    )


async def test_a_held_message_is_interrupted_or_fails_with_its_actor(buffer):
    _, ref = buffer

    async def end():
        await settle()
        assert await ref.interrupt("a")
        await ref.stop()

    asks = (partial(outcome, ref.options(message_id=id).ask(Buffer.take)) for id in "ab")
    assert [type(each) for each in (await gather(*asks, end))[:2]] == [Interrupted, ActorStopped]


async def test_a_condition_that_raises_crashes_that_turn_only(buffer):
    _, ref = buffer
    with pytest.raises(ActorCrashed, match="ZeroDivisionError"):
        await read(ref, 0)
    await ref.tell(Buffer.put, 1)
    assert await ref.ask(Buffer.take) == 1


async def test_an_actor_that_asks_itself_is_in_a_deadlock(buffer):
    _, ref = buffer
    with pytest.raises(Deadlock):
        await ref.ask(Buffer.take_from_itself)


async def test_an_ask_that_is_cancelled_while_it_is_held_takes_nothing():
    async with open_system() as system:
        ref = await system.spawn(Buffer)
        with anyio.move_on_after(1):
            await ref.ask(Buffer.take)
        await ref.ask(Buffer.put, 1)
        assert await ref.ask(Buffer.take) == 1


async def test_a_closing_system_runs_what_is_released_and_reports_the_rest():
    async with open_system() as system:
        ref = await system.spawn(Buffer)
        for _ in range(2):
            await ref.tell(Buffer.take)
        await ref.tell(Buffer.put, 1, 5)
    assert len(system.dead_letters) == 1


@pytest.mark.slow
async def test_the_number_of_held_messages_is_bounded(caplog):
    caplog.set_level(logging.ERROR, "actorkit")  # They end as dead letters.
    async with open_system() as system:
        ref = await system.spawn(Buffer)
        for _ in range(100_000):
            await ref.tell(Buffer.take)
        with pytest.raises(MailboxFull, match="holds 100,000 messages"):
            await ref.ask(Buffer.take)
        await ref.ask(Buffer.put, 1)
        await settle()
        assert "holds 99,999 messages for take" in str(system.tree())


async def test_any_worker_of_a_pool_may_take_a_held_message():
    async with open_system() as system:
        pool = await Pool(Buffer, workers=3).start(system)
        for item in range(20):
            await pool.ask(Buffer.put, item)
            assert await pool.ask(Buffer.take) == item


async def test_a_member_sleeps_with_held_messages_and_a_turn_that_was_cut_off_runs_first():
    store, starts = MemoryStore(), []

    def counted():
        starts.append(1)
        return Buffer()

    async with open_system(store=store, drain=0) as system:
        ref = (await system.family(counted, name="buffers", idle=10))["a"]
        for item in range(4):
            await ref.tell(Buffer.put, item, 5)
        await anyio.sleep(1000)
        assert len(starts) == 1
        assert await ref.ask(Buffer.take) == 0
        await anyio.sleep(1)
    async with open_system(store=store) as system:
        ref = (await system.family(counted, name="buffers"))["a"]
        assert [await ref.ask(Buffer.take) for _ in range(3)] == [1, 2, 3]


async def test_a_turn_that_was_held_replays():
    async with open_system(store=MemoryStore()) as system:
        ref = await system.spawn(Buffer, name="b", durable=True)
        await gather(partial(ref.ask, Buffer.take), partial(ref.tell, Buffer.put, 7))
        async with open_trace(system) as trace:
            [run] = [each for each in await trace.runs() if each.name == "take"]
            recording = await trace.recording(run.id)
    assert (await replay(recording, {"b": Buffer})).result() == 7


def test_a_condition_must_fit_its_handler():
    async def put(self, item, *, first): ...

    for condition in (lambda: True, lambda self, item: True, "text", put):
        with pytest.raises(TypeError, match=r"put: when (is|takes)"):
            handler(when=condition)(put)


@pytest.mark.slow
def test_a_bounded_buffer_loses_nothing_in_any_schedule_or_kill():
    async def scenario(sim):
        async def program(store):
            async with open_system(store=store) as system:
                ref = await system.spawn(Buffer, name="b", durable=True)

                async def produce():
                    for item in range(4):
                        await ref.options(message_id=f"put {item}").tell(Buffer.put, item, 1)

                async def consume():
                    return [
                        await ref.options(message_id=f"take {it}").ask(Buffer.take)
                        for it in range(4)
                    ]

                return (await gather(produce, consume))[1]

        with sim.kill_anywhere():
            await program(sim.store)
        assert await program(sim.store) == [0, 1, 2, 3]

    explore(scenario, runs=200)


async def test_a_member_stays_awake_while_its_plain_child_holds_a_message():
    class Owner(Actor):
        @handler
        async def begin(self) -> None:
            child = await self.spawn(Buffer, durable=False)
            await child.tell(Buffer.take)

    async with open_system(store=MemoryStore()) as system:
        await (await system.family(Owner, name="owners", idle=10))["a"].ask(Owner.begin)
        await anyio.sleep(100)
        assert not system.dead_letters
