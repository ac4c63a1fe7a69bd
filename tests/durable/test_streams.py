"""The streams of durable actors, and the streams that durable turns read."""

from collections.abc import AsyncIterator

import anyio
import pytest

from actorkit import MemoryStore, StreamRestarted, handler, open_system
from cast import Counter
from stored import Clerk, clerk, run_for

pytestmark = pytest.mark.anyio


class Teller(Clerk):
    @handler
    async def count(self, last: int) -> AsyncIterator[int]:
        for number in range(1, last + 1):
            self.scratchpad.total += 1
            await anyio.sleep(1)
            yield number


async def teller(parent):
    return await parent.spawn(Teller, name="teller", durable=True)


async def test_a_stream_goes_on_without_its_reader_who_can_come_back_by_id():
    async with open_system(store=MemoryStore()) as system:
        ref = (await teller(system)).options(message_id="x")
        async with ref.stream(Teller.count, 5) as chunks:
            assert await anext(chunks) == 1
        for pause in (1.5, 10):  # In the turn, and after it.
            await anyio.sleep(pause)
            async with ref.stream(Teller.count, 5) as chunks:
                assert [chunk async for chunk in chunks] == [1, 2, 3, 4, 5]
                assert not chunks.restarted
        assert await ref.ask(Clerk.total) == 5


async def test_a_reader_is_told_when_the_stream_starts_again():
    async with open_system(store=MemoryStore(), strategy="one_for_all") as system:
        ref, sibling = await teller(system), await system.spawn(Counter)
        async with ref.stream(Teller.count, 3) as chunks:
            assert [await anext(chunks), await anext(chunks)] == [1, 2]
            await sibling.tell(Counter.add, "not a number")
            with pytest.raises(StreamRestarted, match="from its first chunk"):
                await anext(chunks)
            assert [chunk async for chunk in chunks] == [1, 2, 3]
        assert await ref.ask(Clerk.total) == 3


async def test_a_reader_in_a_later_system_sees_that_it_was_restarted():
    store = MemoryStore()
    async with open_system(store=store, drain=0) as system:
        async with (await teller(system)).options(message_id="x").stream(Teller.count, 3) as chunks:
            await anext(chunks)
    async with open_system(store=store) as system:
        async with (await teller(system)).options(message_id="x").stream(Teller.count, 3) as chunks:
            assert [chunk async for chunk in chunks] == [1, 2, 3]
            assert chunks.restarted


@pytest.mark.parametrize("cut_after", [1.5, 5])
async def test_a_durable_turn_reads_a_stream_once(cut_after):
    async def read(self):
        async with self.system.lookup(Teller, "teller").stream(Teller.count, 3) as chunks:
            found = [chunk async for chunk in chunks]
        await anyio.sleep(10)
        return found

    store = MemoryStore()
    for seconds in (cut_after, 20):
        async with open_system(store=store, drain=0) as system:
            source, ref = await teller(system), await clerk(system, read)
            await ref.options(message_id="x").tell(Clerk.work)
            await anyio.sleep(seconds)
            found = await ref.ask(Clerk.seen), await source.ask(Clerk.total)
    assert found == ([[1, 2, 3]], 3)


async def test_a_stream_that_was_left_early_is_not_read_again():
    async def read(self):
        async with self.system.lookup(Counter, "counter").stream(Counter.count_to, 9) as chunks:
            first = await anext(chunks)
        await anyio.sleep(10)
        return first

    store = MemoryStore()
    async with open_system(store=store, drain=0) as system:
        await system.spawn(Counter, name="counter")
        await (await clerk(system, read)).tell(Clerk.work)
        await anyio.sleep(5)
    assert await run_for(20, store, read) == [1]
