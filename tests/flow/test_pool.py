from functools import partial

import anyio
import pytest

from actorkit import ActorCrashed, ActorStopped, Interrupted, Pool, RestartBudget, open_system
from cast import Counter, Logged, approval, background, node, outcome, paths
from virtual_time import takes

pytestmark = pytest.mark.anyio


def job(seconds):
    async def work(self):
        await anyio.sleep(seconds)
        return self.name

    return work


async def test_the_next_free_worker_takes_the_next_message():
    async with open_system() as system:
        pool = await Pool(Counter, workers=2).start(system, name="p")
        with takes(5):
            async with background(*(pool.ask(Counter.do, job(s)) for s in (5, 1, 1, 1))) as names:
                assert (node(system, "p").kind, node(system, "p").queued) == ("pool", 2)
        assert names[0] != names[1] == names[2] == names[3]


async def test_workers_are_started_first_and_stop_together():
    log = []
    async with open_system() as system:
        pool = await Pool(partial(Logged, log, 3), workers=3).start(system)
        assert log == ["+worker-1", "+worker-2", "+worker-3"]
        with takes(3):
            await pool.stop()
        assert (len(log), paths(system)) == (6, [])
        with pytest.raises(ActorStopped):
            await pool.ask(Counter.add, 1)


async def test_stuck_workers_share_one_timer():
    with takes(5):
        async with open_system() as system:
            await Pool(partial(Logged, [], 99), workers=4).start(system)


@pytest.mark.parametrize(("restarts", "restarted"), [(5, "p/worker-1"), (0, "p")])
async def test_a_crash_loses_only_its_own_message(restarts, restarted):
    async with open_system() as system:
        pool = await Pool(Counter, workers=1, budget=RestartBudget(restarts)).start(
            system, name="p"
        )
        asks = pool.ask(Counter.add_and_raise, 5, KeyError()), pool.ask(Counter.add, 1)
        async with background(*asks) as outcomes:
            pass
        assert (type(outcomes[0]), outcomes[1]) == (ActorCrashed, 1)
        assert node(system, restarted).restarts == 1


async def test_interrupts_and_signals_find_their_worker():
    async with open_system() as system:
        pool = await Pool(Counter, workers=2).start(system)
        asks = [
            pool.options(message_id=id).ask(
                Counter.do, lambda self, id=id: self.wait_for(approval, id=id)
            )
            for id in "ab"
        ]
        async with background(*asks) as outcomes:
            await pool.interrupt("a")
            await pool.signal(approval, True, id="b")
        assert (type(outcomes[0]), outcomes[1]) == (Interrupted, True)


async def test_a_worker_that_cannot_start_leaves_no_pool():
    factories = iter([Counter, dict])
    async with open_system() as system:
        error = await outcome(Pool(lambda: next(factories)(), workers=2).start(system))
        assert (type(error), paths(system)) == (TypeError, [])


async def test_misuse():
    with pytest.raises(ValueError, match="CounterPool: workers"):
        Pool(Counter, workers=0)
    async with open_system() as system:
        pool = await Pool(Counter, workers=1).start(system, name="p")
        with pytest.raises(TypeError, match="p is a pool"):
            await pool.checkpoints()
