"""Approvals that take days, and requests from other processes."""

from functools import partial

import anyio
import pytest

from actorkit import MemoryStore, Signal, open_system, tool
from stored import Clerk, approval, clerk, deploy, run_for
from virtual_time import settle, takes

pytestmark = pytest.mark.anyio

DAY = 86_400


@pytest.fixture
def store():
    return MemoryStore()


async def wait(self, id=None):
    try:
        return await self.wait_for(approval, id=id, timeout=2 * DAY)
    except TimeoutError:
        return "too late"


async def test_a_turn_waits_across_restarts_without_holding_them_up(store):
    for start in (True, False, False):
        with takes(3600):
            async with open_system(store=store) as system:
                ref = await clerk(system, wait)
                if start:
                    await ref.tell(Clerk.work)
                await anyio.sleep(3600)
    async with open_system(store=store) as system:
        ref = await clerk(system, wait)
        await settle()
        await ref.signal(approval, True)
    assert await run_for(0, store, None) == [True]


async def test_the_timeout_counts_from_the_first_run(store):
    assert await run_for(DAY, store, wait, start=True) == []
    assert await run_for(DAY - 1, store, wait) == []
    assert await run_for(2, store, wait) == ["too late"]


async def test_an_early_signal_is_kept_and_is_consumed_once(store):
    async with deploy(store) as (_, ref):
        await ref.signal(approval, False, id=("refund", 7))
    for expected in (False, "too late"):
        async with deploy(store, wait) as (_, ref):
            assert await ref.ask(Clerk.work, ("refund", 7)) == expected


@pytest.mark.parametrize("in_time", [True, False])
async def test_a_wait_that_has_ended_ends_the_same_way_again(store, in_time):
    runs = []

    async def script(self):
        runs.append(await wait(self))
        await self.wait_for(approval, id="second")

    async with deploy(store, script) as (_, ref):
        await ref.tell(Clerk.work)
        await anyio.sleep(DAY if in_time else 3 * DAY)
        await ref.signal(approval, True)
        await ref.signal(approval, False)
        await settle()
    async with deploy(store, script) as (_, ref):
        await ref.signal(approval, True, id="second")
        await settle()
    assert runs == [True if in_time else "too late"] * 2
    assert (await run_for(1, store, wait, start=True))[-1] is (not in_time)


async def test_a_child_bumps_a_counter_and_asks_for_approval_once(store):
    requests = []

    @tool
    async def request_approval():
        requests.append("please")

    async def child(self):
        self.scratchpad.total += 1
        await request_approval()
        return await wait(self)

    async def parent(self):
        return await (await clerk(self, child, "child")).ask(Clerk.work)

    assert await run_for(DAY, store, parent, start=True) == []
    async with deploy(store, parent) as (system, ref):
        await settle()
        kid = system.lookup(Clerk, "clerk/child")
        await kid.signal(approval, True)
        await settle()
        assert await ref.ask(Clerk.seen) == [True]
        assert await kid.ask(Clerk.total) == 1
    assert requests == ["please"]


async def test_a_signal_left_in_time_beats_a_timeout_that_passed_while_nothing_ran(store):
    await run_for(1, store, partial(wait, id=7), start=True)
    await store.signal("clerk", approval, True, id=7)
    await anyio.sleep(5 * DAY)
    assert await run_for(1, store, partial(wait, id=7)) == [True]


async def test_a_running_system_picks_up_a_signal(store):
    async with deploy(store, wait) as (system, ref):
        await ref.tell(Clerk.work)
        await store.signal("later", approval, False)
        await store.signal("clerk", approval, True)
        await settle()
        assert await ref.ask(Clerk.seen) == [True]
        assert await (await clerk(system, wait, "later")).ask(Clerk.work) is False


async def test_a_signal_of_the_wrong_type_is_reported_and_the_turn_waits_on(store, caplog):
    async with deploy(store, wait) as (_, ref):
        await ref.tell(Clerk.work)
        await store.signal("clerk", Signal("approval", str), "false")
        await settle()
        assert "clerk: the signal approval is declared as bool" in caplog.text
        await store.signal("clerk", approval, True)
        await settle()
        assert await ref.ask(Clerk.seen) == [True]


async def test_a_request_that_nobody_takes_is_dropped_after_its_retention(store, caplog):
    await store.signal("clerk", approval, True)
    await anyio.sleep(31 * DAY)
    assert await run_for(3 * DAY, store, wait, start=True) == ["too late"]
    assert "no actor took it in time" in caplog.text


async def test_a_signal_taken_inside_a_finished_tool_is_consumed_too(store):
    async def script(self):
        answer = await tool(partial(wait, self))()
        await anyio.sleep(10)
        return answer

    await store.signal("clerk", approval, True)
    await run_for(5, store, script, start=True)
    assert await run_for(3 * DAY, store, script, start=True) == [True, "too late"]
