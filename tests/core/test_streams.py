import anyio
import pytest

from actorkit import ActorCrashed, ActorStopped, Interrupted, handler, open_system
from cast import Counter, Declined
from virtual_time import settle, takes

pytestmark = pytest.mark.anyio


class Talker(Counter):
    @handler(interrupted="commit")
    async def talk(self):
        for word in ["one", "two", "three", "four"]:
            self.scratchpad.seen.append(word)
            yield self.scratchpad.seen

    @handler(raises=Declined)
    async def fail_after_one(self, error):
        self.scratchpad.total += 1
        yield 1
        raise error

    @handler
    async def with_a_scope(self):
        with anyio.move_on_after(1):
            yield "inside"
        yield "after"


async def test_a_stream_is_one_turn():
    async with open_system() as system:
        counter = await system.spawn(Counter)
        async with counter.stream(Counter.count_to, 3) as chunks:
            totals = [(chunk, await counter.ask(Counter.total)) async for chunk in chunks]
        assert totals == [(1, 0), (2, 0), (3, 0)]
        assert await counter.ask(Counter.total) == 3


async def test_leaving_early_interrupts_the_turn():
    async with open_system() as system:
        talker = await system.spawn(Talker)
        async with talker.stream(Counter.count_to, 3) as chunks:
            await anext(chunks)
        assert await talker.ask(Counter.add, 0) == 0
        async with talker.stream(Talker.talk) as chunks:
            shown = [await anext(chunks), await anext(chunks)]
            await anyio.sleep(1)
        assert shown == [["one"], ["one", "two"]]
        assert await talker.ask(Counter.seen) == ["one", "two"]


@pytest.mark.parametrize(("error", "seen"), [(Declined(), Declined), (KeyError(), ActorCrashed)])
async def test_an_error_comes_after_the_chunks(error, seen):
    async with open_system() as system:
        talker = await system.spawn(Talker)
        async with talker.stream(Talker.fail_after_one, error) as chunks:
            assert await anext(chunks) == 1
            with pytest.raises(seen):
                await anext(chunks)
        assert await talker.ask(Counter.add, 0) == 0


@pytest.mark.parametrize(("how", "seen"), [("interrupt", Interrupted), ("stop", ActorStopped)])
async def test_a_reader_hears_why_the_stream_ended(how, seen):
    async with open_system() as system:
        counter = await system.spawn(Counter)
        async with counter.options(message_id="m").stream(Counter.count_to, 9) as chunks:
            await anext(chunks)
            await (counter.interrupt("m") if how == "interrupt" else counter.stop())
            with pytest.raises(seen):
                await anext(chunks)


async def test_a_cancelled_read_loses_no_chunk():
    async with open_system() as system:
        counter, got = await system.spawn(Counter), []
        async with counter.stream(Counter.count_to, 3, pause=1) as chunks:
            while len(got) < 3:
                with anyio.move_on_after(0.3):
                    got.append(await anext(chunks))
                await anyio.sleep(0.5)
        assert got == [1, 2, 3]


async def test_a_queued_stream_is_withdrawn():
    async with open_system() as system:
        talker = await system.spawn(Talker)
        await talker.tell(Counter.add_slowly, 1, 5)
        with takes(0):
            async with talker.stream(Talker.talk):
                await settle()
        await talker.ask(Counter.add, 0)
        assert await talker.ask(Counter.seen) == []


async def test_a_generator_around_a_stream_can_be_closed_by_another_task():
    async def response_body():
        async with counter.stream(Counter.count_to, 9) as chunks:
            async for chunk in chunks:
                yield chunk

    async with open_system() as system:
        counter = await system.spawn(Counter)
        body = response_body()
        with anyio.CancelScope():
            assert await anext(body) == 1
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(body.aclose)
        assert await counter.ask(Counter.add, 0) == 0


async def test_a_handlers_cancel_scope_may_span_a_yield():
    async with open_system() as system:
        talker = await system.spawn(Talker)
        async with talker.stream(Talker.with_a_scope) as chunks:
            await anyio.sleep(5)
            assert [chunk async for chunk in chunks] == ["inside", "after"]


async def test_a_reader_that_never_comes_back_costs_the_turn_its_timeout():
    async with open_system() as system:
        counter = await system.spawn(Counter)
        async with counter.stream(Counter.count_to, 9) as chunks:
            await anext(chunks)
            await anyio.sleep(301)
            with pytest.raises(ActorCrashed, match="waits for the reader"):
                await anext(chunks)
