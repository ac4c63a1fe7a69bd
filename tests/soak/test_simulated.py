"""The runtime under its own simulator. `make soak` runs 100,000 schedules of this."""

from functools import partial

import anyio
import pytest

from actorkit.testing import explore
from worlds import WORLDS


async def scenario(world, sim):
    async def impatiently(call):
        with anyio.move_on_after(sim.random.choice([0, 0.01, 0.02, 5])):
            await call()

    def faults(refs):
        crash = refs and sim.random.random() < 0.5
        return sim.crash_anywhere(sim.random.choice(refs)) if crash else sim.cancel_anywhere()

    await world(sim.random, impatiently, faults)


@pytest.mark.parametrize("world", WORLDS)
def test_the_runtime_agrees_with_the_model(world):
    covered = explore(partial(scenario, world), runs=400)
    print(f"{world.__name__}: {covered}")
    assert covered.schedules > covered.runs / 2
    assert covered.points > 10
