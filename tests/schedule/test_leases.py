import json
from contextlib import asynccontextmanager, suppress

import anyio
import pytest

from actorkit import ActorCrashed, MemoryStore, StoreError, gather, open_system, tool
from actorkit.schedule import LeaseLost, hold_lease
from actorkit.store.interface import Record
from actorkit.store.memory import MemorySession
from actorkit.testing import explore
from cast import background, outcome
from stored import Clerk, clerk, run_for
from virtual_time import takes

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["store", "no store"])
def store(request):
    return MemoryStore() if request.param == "store" else None


async def hold(system, seconds, **options):
    async with hold_lease(system, "leader", ttl=10, **options) as lease:
        await anyio.sleep(seconds)
        return lease.fence


async def test_one_holder_at_a_time_for_as_long_as_it_renews(store):
    async with open_system(store=store) as system:
        with takes(300):
            assert sorted(await gather(*[lambda: hold(system, 100)] * 3)) == [1, 2, 3]


def test_after_a_kill_it_is_free_within_its_ttl_and_its_fence_only_rises():
    async def scenario(sim):
        fences = []

        async def program(seconds):
            async with open_system(store=sim.store) as system:
                async with hold_lease(system, "leader", ttl=10) as lease:
                    fences.append(lease.fence)
                    await anyio.sleep(seconds)

        with sim.kill_anywhere():
            await program(8)
        with anyio.fail_after(10.01):
            await program(0)
        assert fences == sorted(set(fences))

    assert explore(scenario, runs=100, jumps=0).points_missed == 0


@pytest.mark.slow
def test_holders_never_overlap_wherever_one_is_cancelled():
    async def scenario(sim):
        inside = []

        async def holder():
            async with hold_lease(system, "leader", ttl=1000):
                inside.append(1)
                try:
                    await anyio.sleep(1)
                    assert inside == [1]
                finally:
                    inside.pop()

        async def impatient():
            with sim.cancel_anywhere():
                await holder()

        async with open_system(store=sim.store) as system:
            with anyio.fail_after(20):
                await gather(impatient, holder, holder)

    assert explore(scenario, runs=150).points > 10


async def test_a_holder_that_is_taken_over_is_cancelled(store):
    async with open_system(store=store) as system:
        with takes(6):
            async with background(hold(system, 100)) as first:
                await anyio.sleep(5)
                assert await hold(system, 1, take_over=True) == 2
    assert isinstance(first[0], LeaseLost)


async def test_a_holder_that_cannot_renew_is_cancelled_when_its_time_is_up(monkeypatch):
    async def full(self, changes):
        raise StoreError("the disk is full")

    async with open_system(store=MemoryStore()) as system:
        with takes(10):
            async with background(hold(system, 100)) as held:
                await anyio.sleep(1)
                monkeypatch.setattr(MemorySession, "commit", full)
    assert "leader (#1) ran out" in str(held[0])


@pytest.mark.parametrize("lost", ["in the block", "after it"])
async def test_a_turn_that_has_lost_its_lease_cannot_commit(store, lost):
    async def script(self):
        self.scratchpad.total += 1
        with suppress(LeaseLost):
            await hold(self.system, 10 if lost == "in the block" else 0)
        await anyio.sleep(10)

    async with open_system(store=store) as system:
        ref = await system.spawn(lambda: Clerk(script), name="clerk", durable=store is not None)
        async with background(ref.ask(Clerk.work)) as asked:
            await anyio.sleep(5)
            await hold(system, 0, take_over=True)
        assert isinstance(asked[0].__cause__, LeaseLost)
        assert await ref.ask(Clerk.add, 0) == 0


async def test_a_turn_keeps_its_lease_until_it_has_committed(store):
    async def script(self):
        fences = [await hold(self.system, 0), await hold(self.system, 0)]
        await anyio.sleep(20)
        return fences

    async with open_system(store=store) as system:
        ref = await system.spawn(lambda: Clerk(script), name="clerk", durable=store is not None)
        with takes(40):
            async with background(ref.ask(Clerk.work), hold(system, 0)) as outcomes:
                pass
            assert (outcomes, await ref.ask(Clerk.work)) == ([[1, 1], 2], [3, 3])


async def test_the_store_itself_refuses_a_holder_that_does_not_know_yet():
    store = MemoryStore()

    async def script(self):
        async with hold_lease(self.system, "leader") as lease:
            self.scratchpad.total += 1
            # As another process would, while this one was paused.
            store._tables.apply([Record("/leases", "fence", "leader", json.dumps(lease.fence + 1))])

    async with open_system(store=store) as system:
        ref = await clerk(system, script)
        with pytest.raises(ActorCrashed, match="LeaseLost"):
            await ref.ask(Clerk.work)
        assert await ref.ask(Clerk.add, 0) == 0


async def test_a_lease_in_the_lifespan_covers_every_turn():
    class Leader(Clerk):
        @asynccontextmanager
        async def lifespan(self):
            async with hold_lease(self.system, "leader") as self.lease:
                yield

    async def script(self):
        await anyio.sleep(10)
        return self.lease.fence

    async with open_system(store=MemoryStore()) as system:
        ref = await system.spawn(lambda: Leader(script), name="clerk", durable=True)
        await ref.tell(Clerk.work)
        await anyio.sleep(5)
        assert await outcome(hold(system, 8, take_over=True)) == 2
        await anyio.sleep(11)
        assert await ref.ask(Clerk.seen) == [3]


async def test_the_branches_of_one_turn_take_turns(store):
    async def script(self):
        return await gather(*[lambda: hold(self.system, 1)] * 3)

    async with open_system(store=store) as system:
        with takes(3):
            assert await (await system.spawn(lambda: Clerk(script))).ask(Clerk.work) == [1, 1, 1]


async def test_a_turn_cannot_enter_again_a_lease_that_it_has_lost(store):
    async def script(self):
        await hold(self.system, 0)
        await anyio.sleep(5)
        await hold(self.system, 0)

    async with open_system(store=store) as system:
        async with background((await system.spawn(lambda: Clerk(script))).ask(Clerk.work)) as asked:
            await hold(system, 8, take_over=True)
    assert isinstance(asked[0].__cause__, LeaseLost)


async def test_a_tool_that_is_given_the_lease_is_not_repeated_for_its_new_fence():
    store, fences = MemoryStore(), []

    @tool
    async def post(lease):
        fences.append(lease.fence)

    async def script(self):
        async with hold_lease(self.system, "leader") as lease:
            await post(lease)
            await anyio.sleep(10)
            return lease.fence

    await run_for(5, store, script, start=True)
    assert (await run_for(60, store, script), fences) == ([2], [1])
