"""The same worlds on asyncio, cancelled in its own ways, which pierce anyio's shields."""

import asyncio
from contextlib import nullcontext, suppress
from random import Random

import pytest

from virtual_time import VirtualLoop
from worlds import WORLDS


async def by_task_cancel(dice, call):
    task = asyncio.create_task(call())
    await asyncio.sleep(dice.choice([0, 0, 0.01, 0.02]))
    for _ in range(dice.randint(0, 6)):
        await asyncio.sleep(0)
    while not task.done():
        task.cancel()
        await asyncio.wait([task], timeout=dice.choice([0.001, 5]))
    if not task.cancelled():
        task.result()


async def by_timeout(dice, call):
    with suppress(TimeoutError):
        async with asyncio.timeout(dice.choice([0, 0.01, 0.02, 5])):
            await call()


async def by_wait_for(dice, call):
    with suppress(TimeoutError):
        await asyncio.wait_for(call(), dice.choice([0.001, 0.01, 0.02, 5]))


@pytest.mark.slow
@pytest.mark.parametrize("world", WORLDS)
@pytest.mark.parametrize("cancel", [by_task_cancel, by_timeout, by_wait_for])
def test_the_runtime_agrees_with_the_model(world, cancel, caplog, pytestconfig):
    caplog.set_level("CRITICAL", "actorkit")
    caplog.set_level("CRITICAL", "supervisors")

    async def run(dice):
        async with asyncio.timeout(10_000):
            await world(dice, lambda call: cancel(dice, call), nullcontext)
        assert asyncio.all_tasks() == {asyncio.current_task()}

    for seed in range((pytestconfig.getoption("actorkit_runs") or 1000) // 10):
        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            try:
                runner.run(run(Random(seed)))
            except BaseException as error:
                error.add_note(f"seed {seed}")
                raise
