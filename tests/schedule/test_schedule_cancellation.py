"""What a cancelled call leaves behind, wherever it is cancelled. The docstrings promise this."""

import gc
from functools import partial

import anyio
import pytest

from actorkit import open_system
from actorkit.schedule import Check, Every, hold_lease, start_heartbeat, start_job
from actorkit.testing import explore
from posting import HOUR, Poster, Site, hourly, statuses
from stored import Clerk, clerk


@pytest.fixture(params=["trio", "asyncio"])
def sweep(request):
    def sweep(scenario):
        covered = explore(scenario, backend=request.param, runs=60, jumps=0, strict=True)
        assert (covered.points > 0, covered.points_missed) == (True, 0)

    return sweep


async def job_in(system):
    poster = await system.spawn(partial(Poster, Site()))
    return partial(start_job, system, Every(HOUR), poster, Poster.post, name="it", verify=None)


async def heartbeat_in(system):
    async def is_fine():
        return None

    return partial(start_heartbeat, system, [Check(is_fine)], name="it", every=HOUR)


def is_running(system):
    return "it" in [each.path for each in system.tree().walk()]


@pytest.mark.parametrize("prepare", [job_in, heartbeat_in])
def test_a_cancelled_start_leaves_nothing_running(sweep, prepare):
    async def scenario(sim):
        async with open_system(store=sim.store, trace=None) as system:
            start, handle = await prepare(system), None
            with sim.cancel_anywhere():
                handle = await start()
            await anyio.sleep(1)
            assert is_running(system) == (handle is not None)
            if handle is None:
                await start()

    sweep(scenario)


@pytest.mark.parametrize("prepare", [job_in, heartbeat_in])
@pytest.mark.parametrize("is_early", [False, True])
def test_a_cancelled_stop_still_stops(sweep, prepare, is_early):
    async def scenario(sim):
        async with open_system(store=sim.store, trace=None) as system:
            handle = await (await prepare(system))()
            by = "scope" if is_early else "both"
            with anyio.move_on_after(0 if is_early else None), sim.cancel_anywhere(by=by):
                await handle.stop()
            await anyio.sleep(1)
            assert not is_running(system)

    sweep(scenario)


def test_a_cancelled_retry_is_made_or_leaves_the_slot_as_it_was(sweep):
    async def scenario(sim):
        async with hourly(site := Site("drop"), sim.store, retry=None) as (_, job):
            await anyio.sleep(HOUR + 1)
            [failed] = await job.receipts()
            with sim.cancel_anywhere():
                await job.receipts()
                await job.retry(failed.slot)
            await anyio.sleep(10)
            if await job.receipts() == [failed]:
                await job.retry(failed.slot)
                await anyio.sleep(10)
            assert (await statuses(job), len(site.posts)) == (["done"], 1)

    sweep(scenario)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_a_cancelled_export_closes_its_file(sweep, tmp_path):
    async def scenario(sim):
        async with hourly(Site("drop"), sim.store, retry=None) as (_, job):
            await anyio.sleep(HOUR + 1)
            with sim.cancel_anywhere(by="scope"):
                await job.export_failures(tmp_path / "cancelled")
            assert await job.export_failures(tmp_path / "whole") == 1

    sweep(scenario)
    gc.collect()  # A file that is still open warns now.


@pytest.mark.parametrize("is_in_a_turn", [False, True])
def test_a_cancelled_block_releases_its_lease(sweep, is_in_a_turn):
    async def scenario(sim):
        async def hold(_=None):
            with sim.cancel_anywhere():
                async with hold_lease(system, "leader", ttl=100):
                    inside.append(True)
                    await anyio.sleep(1)
                    inside.clear()

        inside = []
        async with open_system(store=sim.store, trace=None) as system:
            await ((await clerk(system, hold)).ask(Clerk.work) if is_in_a_turn else hold())
            with anyio.fail_after(1 if inside else 101):
                async with hold_lease(system, "leader"):
                    pass

    sweep(scenario)
