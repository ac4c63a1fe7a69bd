import gc
import weakref
from contextlib import suppress
from functools import partial

import anyio
import anyio.lowlevel
import pytest

from actorkit.testing import explore
from supervisors import RestartBudget, open_supervisor
from virtual_time import settle
from workers import Boom, Worker, crew

pytestmark = pytest.mark.anyio

STRATEGIES = ["one_for_one", "one_for_all", "rest_for_one"]
NONE_ALLOWED = RestartBudget(restarts=0)


@pytest.mark.parametrize(
    ("restart", "error", "comes_back"),
    [
        ("permanent", None, True),
        ("permanent", Boom(), True),
        ("transient", None, False),
        ("transient", Boom(), True),
        ("temporary", None, False),
        ("temporary", Boom(), False),
    ],
)
async def test_which_exits_restart(restart, error, comes_back):
    log = []
    async with open_supervisor() as root:
        (worker,) = await crew(root, "a", log, restart=restart)
        await worker.exit(error)
        assert log == (["-a", "+a"] if comes_back else ["-a"])
        assert len(worker.started_at) == 1 + comes_back
        if not comes_back:
            await root.start(worker, name="a")


@pytest.mark.parametrize("strategy", STRATEGIES)
async def test_an_exit_that_needs_no_restart_costs_nothing(strategy):
    log = []
    async with open_supervisor(strategy=strategy, budget=NONE_ALLOWED) as root:
        (a,) = await crew(root, "a", log)
        (b,) = await crew(root, "b", log, restart="temporary")
        await crew(root, "c", log)
        await a.exit()
        await b.crash()
        assert log == ["-a", "-b"]


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("one_for_one", "-b +b"),
        ("one_for_all", "-b -d -c -a +a +b +c +d"),
        ("rest_for_one", "-b -d -c +b +c +d"),
    ],
)
async def test_strategies_keep_the_order(strategy, expected):
    log = []
    async with open_supervisor(strategy=strategy) as root:
        _, b, _, d = await crew(root, "abcd", log)
        d.stops_in = 1
        await b.crash()
        await anyio.sleep(2)
        assert log == expected.split()
        log.clear()
    assert log == ["-d", "-c", "-b", "-a"]


async def test_every_stop_ends_before_the_first_start_however_long_it_takes():
    log = []
    async with open_supervisor(strategy="one_for_all") as root:
        a, b = await crew(root, "ab", log)
        b.stops_in = 20
        await a.crash()
        await anyio.sleep(21)
        assert log == ["-a", "-b", "+a", "+b"]


@pytest.mark.parametrize("strategy", ["one_for_all", "rest_for_one"])
async def test_a_temporary_bystander_is_stopped_for_good(strategy):
    log = []
    async with open_supervisor(strategy=strategy) as root:
        (a,) = await crew(root, "a", log)
        await crew(root, "t", log, restart="temporary")
        await a.crash()
        assert log == ["-a", "-t", "+a"]
        await crew(root, "t", log)


async def test_finished_children_leave_nothing_behind(caplog):
    caplog.set_level("CRITICAL", "supervisors")  # A captured record would keep the crash alive.
    async with open_supervisor() as root:
        workers = await crew(root, "ab", [])
        await workers[0].exit()
        await (await root.start(Worker("c", []))).stop()
        await workers[1].crash()
        await workers[1].exit()
        remains = [weakref.ref(worker) for worker in workers]
        del workers
        await settle()
        gc.collect()
        assert [remain() for remain in remains] == [None, None]


@pytest.mark.parametrize("strategy", ["one_for_all", "rest_for_one"])
async def test_a_group_restart_costs_one_and_absorbs_a_siblings_death(strategy):
    log = []
    async with open_supervisor(strategy=strategy, budget=RestartBudget(restarts=1)) as root:
        a, b, c = await crew(root, "abc", log)
        c.stops_in = 2
        await b.crash()
        await a.crash()
        await anyio.sleep(5)
        assert log == ["-b", "-a", "-c", "+a", "+b", "+c"]


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [("one_for_all", "-a -c -b +a !b -a +a +b +c"), ("rest_for_one", "-a -c -b +a !b +b +c")],
)
async def test_when_one_child_fails_to_come_back(strategy, expected):
    log = []
    async with open_supervisor(strategy=strategy, backoff=None) as root:
        a, b, _ = await crew(root, "abc", log)
        b.failing_starts = 1
        await a.crash()
        assert log == expected.split()


async def test_a_restart_that_passes_the_start_limit_is_tried_again():
    log = []
    async with open_supervisor(backoff=None, startup=2) as root:
        (a,) = await crew(root, "a", log)
        a.starts_in = 99
        await a.crash()
        a.starts_in = 0
        await anyio.sleep(3)
        assert log == ["-a", "+a"]
        assert len(a.started_at) == 3


async def test_a_slow_restart_does_not_hold_up_an_independent_sibling():
    log = []
    async with open_supervisor() as root:
        a, b = await crew(root, "ab", log)
        a.starts_in = 20
        await a.crash()
        await b.crash()
        assert log == ["-a", "-b", "+b"]


async def test_a_restarted_supervisor_starts_all_its_children_with_an_empty_history():
    log = []
    async with open_supervisor(backoff=None) as root:
        team = await root.supervisor("team", budget=RestartBudget(restarts=1), backoff=None)
        a, _ = await crew(team, "ab", log)
        await crew(team, "t", log, restart="temporary")
        await a.crash()
        await a.crash()
        assert log == ["-a", "+a", "-a", "-t", "-b", "+a", "+b"]
        log.clear()
        await a.crash()
        assert log == ["-a", "+a"]
        assert team.restarts == 1
        await team.start(Worker("c", log))


async def test_a_supervisor_whose_child_cannot_come_back_is_tried_again():
    log = []
    async with open_supervisor(backoff=None) as root:
        team = await root.supervisor("team", budget=NONE_ALLOWED)
        a, b = await crew(team, "ab", log)
        b.failing_starts = 1
        await a.crash()
        assert log == ["-a", "-b", "+a", "!b", "-a", "+a", "+b"]


async def test_join_waits_for_every_task_in_the_tree():
    log = []

    async def flaky():
        await anyio.sleep(1)
        log.append("ran")
        if len(log) < 3:
            raise Boom

    async with open_supervisor() as root:
        await (await root.supervisor("team")).start(flaky)
        await root.join()
        assert len(log) == 3


@pytest.mark.slow
async def test_a_child_does_not_keep_the_one_that_started_it_alive():
    remains = []

    class Runner:
        async def __call__(self):
            remains.append(weakref.ref(self))
            await (root.start(Runner()) if len(remains) < 10 else anyio.sleep_forever())

    async with open_supervisor() as root:
        await root.start(Runner())
        await settle()
        gc.collect()
        assert [remain() for remain in remains[:8]] == [None] * 8


@pytest.mark.slow
def test_a_recovery_that_was_overtaken_by_its_supervisors_restart_starts_nothing():
    async def scenario(sim):
        running, overlaps = [], []

        async def child(name, crashes):
            overlaps.append(name in running)
            running.append(name)
            try:
                await anyio.lowlevel.checkpoint()
                if crashes:
                    raise crashes.pop()
                await anyio.sleep_forever()
            finally:
                running.remove(name)

        async with open_supervisor(strategy="one_for_all", backoff=None) as root:
            team = await root.supervisor("team", strategy="one_for_all", backoff=None)
            await team.start(partial(child, "a", [Boom(), Boom()]))
            with suppress(RuntimeError):
                await team.start(partial(child, "b", []))
            await root.start(partial(child, "c", [Boom()]))
            await anyio.sleep(10)
        assert not any(overlaps)

    assert explore(scenario, runs=1000).schedules > 100
