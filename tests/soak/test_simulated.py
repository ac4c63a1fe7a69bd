"""The runtime under its own simulator. `make soak` runs 100,000 schedules on each backend."""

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


# The worlds make messages fail on purpose, and check their dead letters themselves.
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::actorkit.testing.UnnoticedErrorWarning")
@pytest.mark.parametrize("world", WORLDS)
@pytest.mark.parametrize("backend", ["trio", "asyncio"])
def test_the_runtime_agrees_with_the_model(world, backend):
    covered = explore(partial(scenario, world), runs=400, backend=backend)
    print(f"{world.__name__} on {backend}: {covered}", *covered.errors, sep="\n")
    assert not [text for text in covered.errors if "nobody awaited" in text or "a callback" in text]
    assert covered.schedules > covered.runs / 2
    assert covered.points > 10
