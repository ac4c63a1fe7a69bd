"""What the wait graph works out about a wait only when it is needed."""

import inspect
from contextlib import asynccontextmanager
from functools import partial

import anyio
import pytest

from actorkit import Actor, ActorCrashed, Signal, handler, open_system

pytestmark = pytest.mark.anyio

go = Signal("go", bool)


class Waiter(Actor):
    @handler(timeout=None)
    async def wait(self):
        await self.wait_for(go)

    @handler(timeout=10)
    async def run(self, work):
        await work()


async def in_a_generator(ref, lines):
    lines.append(inspect.currentframe().f_lineno + 1)
    yield await ref.ask(Waiter.wait)


async def through_async_for(ref, lines):
    async for _ in in_a_generator(ref, lines):
        pass


async def through_anext(ref, lines):
    generator = in_a_generator(ref, lines)
    await anext(generator, None)
    await generator.aclose()


async def through_a_context_manager(ref, lines):
    async with asynccontextmanager(in_a_generator)(ref, lines):
        pass


@pytest.mark.parametrize("work", [through_async_for, through_anext, through_a_context_manager])
async def test_the_line_of_a_wait_is_the_innermost_line_of_the_users_code(work):
    lines = []
    async with open_system() as system:
        asker, target = await system.spawn(Waiter), await system.spawn(Waiter)
        await asker.tell(Waiter.run, lambda: work(target, lines))
        await anyio.sleep(1)
        (wait,) = system.tree().children[0].waits
        await target.signal(go, True)
    assert f"test_describing_waits.py:{lines[0]}" in wait


async def test_the_line_of_a_wait_for_room_is_not_in_the_mailboxes_package():
    async with open_system(drain=0) as system:
        sender, target = await system.spawn(Waiter), await system.spawn(Waiter, capacity=1)

        async def fill():
            while True:
                await target.tell(Waiter.wait)

        await sender.tell(Waiter.run, fill)
        await anyio.sleep(1)
        (wait,) = system.tree().children[0].waits
    assert "waits for room" in wait
    assert wait.endswith(f"test_describing_waits.py:{fill.__code__.co_firstlineno + 2}")


async def test_a_join_pauses_the_timeout_only_while_the_subtree_waits_for_a_signal():
    async with open_system() as system:
        inner = await (team := await system.supervisor("team")).supervisor("inner")
        member, joiner = await inner.spawn(Waiter), await system.spawn(Waiter)

        async def wait_and_signal():
            await anyio.sleep(1)
            await member.tell(Waiter.wait)
            await anyio.sleep(100)
            await member.signal(go, True)

        began = anyio.current_time()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(wait_and_signal)
            with pytest.raises(ActorCrashed, match="timeout"):
                await joiner.ask(Waiter.run, partial(team.join))
        assert anyio.current_time() - began == pytest.approx(110, abs=0.1)
