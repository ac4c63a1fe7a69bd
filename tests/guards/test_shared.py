from functools import partial

import anyio
import pytest

from actorkit import Backoff, Deadlock, MemoryStore, Semaphore, gather, shared, tool
from actorkit.testing import explore
from cast import outcome
from services import HTTPError, Script
from stored import run_for

pytestmark = pytest.mark.anyio


def feed(api, **options):
    @shared(**options)
    async def fetch(topic, page=1) -> list[object]:
        await api.call()
        return [topic, len(api.times)]

    return fetch


async def test_many_callers_make_one_call_and_each_gets_its_own_copy():
    fetch = feed(api := Script(seconds=1), lifetime=60)
    results = await gather(*[partial(fetch, "a")] * 50, partial(fetch, page=1, topic="a"))
    results.pop().clear()
    assert results == [["a", 1]] * 50
    await anyio.sleep(59)
    assert (await fetch("a"), await fetch("b")) == (["a", 1], ["b", 2])
    assert (await fetch("a"), api.times) == (["a", 3], [0, 60, 61])


async def test_when_it_fails_callers_get_the_stale_value_and_it_polls_ever_more_slowly():
    api = Script(None, *[OSError()] * 4, HTTPError(429, retry_after=100))
    fetch = feed(api, lifetime=10, stale=15, backoff=Backoff(2, jitter=0))
    found = []
    for _ in range(150):
        found.append(await outcome(fetch("a")))
        await anyio.sleep(1.0001)
    assert [round(time) for time in api.times] == [0, 10, 12, 16, 24, 40, 140]
    assert found[:25] == [["a", 1]] * 25
    assert all(isinstance(each, Exception) for each in found[25:140])
    assert found[140] == ["a", 7]


def test_one_callers_cancellation_is_not_the_others():
    async def scenario(sim):
        fetch = feed(api := Script(seconds=5), lifetime=60)

        async def impatient():
            with sim.cancel_anywhere():
                await fetch("a")

        async def patient():
            await anyio.sleep(2)
            return await fetch("a")

        assert (await gather(impatient, patient))[1] == ["a", len(api.times)]
        assert len(api.times) == 1 or api.times[1] >= 2  # Twice only if nobody was waiting.

    assert explore(scenario, runs=80).points > 3


async def test_the_call_ends_with_its_last_caller():
    slots = Semaphore(1)
    fetch = shared(lifetime=60)(Script(seconds=100).tool(slots))

    async def impatient(seconds):
        with anyio.move_on_after(seconds):
            await fetch()
        return slots.statistics().free

    assert await gather(partial(impatient, 1), partial(impatient, 2)) == [0, 1]


async def test_it_remembers_only_so_many_arguments():
    fetch = feed(api := Script(), lifetime=60, capacity=2)
    for topic in "abacab":
        await fetch(topic)
    assert len(api.times) == 4
    with pytest.raises(TypeError, match="fetch is shared by its arguments, but got an unhashable"):
        await fetch([])


async def test_a_deadlock_through_it_is_found():
    slots = Semaphore(1)
    fetch = shared(lifetime=1)(tool(guards=[slots])(anyio.sleep))
    async with slots:
        with pytest.raises(Deadlock):
            await fetch(0)


async def test_each_durable_turn_records_what_it_got():
    store, fetch = MemoryStore(), feed(Script(), lifetime=1)

    async def script(self):
        return [await fetch("a"), await anyio.sleep(10)]

    await run_for(5, store, script, start=True)
    assert await run_for(20, store, script) == [[["a", 1], None]]
