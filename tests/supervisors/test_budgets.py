from itertools import pairwise

import anyio
import pytest

from supervisors import Backoff, GaveUp, RestartBudget, open_supervisor, until_stopped
from virtual_time import takes
from workers import Boom, Worker, crash_at_once, crew

pytestmark = pytest.mark.anyio


async def run_until_it_gives_up(*functions, **options):
    with pytest.raises(GaveUp) as caught:
        async with open_supervisor(**options) as root:
            for function in functions:
                await root.start(function)
            await anyio.sleep(10_000)
    return caught.value


def timed_crasher(times, runs_for=0):
    async def crasher():
        times.append(anyio.current_time())
        await anyio.sleep(runs_for)
        raise Boom(len(times))

    return crasher


@pytest.mark.parametrize(("options", "lives"), [({}, 6), ({"budget": RestartBudget(0)}, 1)])
async def test_the_crash_after_the_budget_gives_up(options, lives):
    times = []
    error = await run_until_it_gives_up(timed_crasher(times), **options)
    assert len(times) == lives
    assert [crash.args[0] for crash in error.crashes] == list(range(1, lives + 1))
    assert error.__cause__ is error.crashes[-1]


async def test_crashes_outside_the_window_are_forgotten():
    times = []
    async with open_supervisor(budget=RestartBudget(1, within=5)) as root:
        await root.start(timed_crasher(times, runs_for=6))
        await anyio.sleep(61)
    assert len(times) == 11


async def test_independent_children_have_a_budget_each():
    async with open_supervisor(budget=RestartBudget(1)) as root:
        workers = await crew(root, "abcde", [])
        for worker in workers:
            await worker.crash()
        assert [len(worker.started_at) for worker in workers] == [2] * 5


async def test_a_group_shares_one_budget():
    with pytest.raises(GaveUp, match="gave up on b"):
        async with open_supervisor(strategy="rest_for_one", budget=RestartBudget(1)) as root:
            a, b = await crew(root, "ab", [])
            await a.crash()
            await b.crash()


async def test_backoff_does_not_hide_a_crash_loop():
    budget, backoff = RestartBudget(3, within=1), Backoff(initial=20)
    error = await run_until_it_gives_up(crash_at_once, budget=budget, backoff=backoff)
    assert len(error.crashes) == 4


async def test_a_slow_start_does_not_hide_a_crash_loop():
    async def slow_starter(task_status):
        await anyio.sleep(10)
        task_status.started()
        raise Boom

    error = await run_until_it_gives_up(slow_starter, budget=RestartBudget(3, within=5))
    assert len(error.crashes) == 4


async def test_a_slow_clean_up_does_not_hide_a_crash_loop():
    async def slow_stopper():
        try:
            with until_stopped():
                raise Boom
        finally:
            await anyio.sleep(3)

    error = await run_until_it_gives_up(slow_stopper, budget=RestartBudget(3, within=5))
    assert len(error.crashes) == 4


async def test_a_slow_finally_does_not_hide_a_crash_loop():
    async def slow_stopper():
        try:
            raise Boom
        finally:
            await anyio.sleep(3)

    error = await run_until_it_gives_up(slow_stopper, budget=RestartBudget(3, within=5))
    assert len(error.crashes) == 4


async def test_a_siblings_slow_stop_does_not_hide_a_crash_loop():
    sibling = Worker("slow", [], stops_in=3)
    error = await run_until_it_gives_up(
        sibling, timed_crasher([], 0.1), strategy="one_for_all", budget=RestartBudget(3, within=5)
    )
    assert len(error.crashes) == 4


async def test_a_childs_backoff_does_not_hide_its_supervisors_crash_loop():
    with pytest.raises(GaveUp, match="gave up on team "):
        async with open_supervisor() as root:
            team = await root.supervisor("team", backoff=Backoff(initial=20))
            await team.start(crash_at_once)
            await anyio.sleep(10_000)


async def test_a_child_that_dies_while_its_group_comes_back_is_not_absorbed_for_ever():
    slow = Worker("slow", [])
    with pytest.raises(GaveUp):
        async with open_supervisor(strategy="one_for_all") as root:
            await root.start(timed_crasher([], runs_for=1))
            await root.start(slow)
            slow.starts_in = 2
            await anyio.sleep(10_000)


@pytest.mark.parametrize(
    ("backoff", "pauses"),
    [(Backoff(1, maximum=5, jitter=0), [0, 1, 2, 4, 5]), (None, [0] * 5)],
)
async def test_pauses_between_restarts(backoff, pauses):
    times = []
    await run_until_it_gives_up(timed_crasher(times), backoff=backoff)
    assert [b - a for a, b in pairwise(times)] == pytest.approx(pauses)


async def test_jitter_varies_the_pauses_but_never_passes_the_maximum():
    times = []
    await run_until_it_gives_up(
        timed_crasher(times), backoff=Backoff(4, maximum=4), budget=RestartBudget(60)
    )
    pauses = [round(b - a, 6) for a, b in pairwise(times[1:])]
    assert 3.2 <= min(pauses) < max(pauses) <= 4


async def test_the_defaults_survive_an_outage_of_one_second():
    back_at, done = anyio.current_time() + 1, []

    async def client():
        if anyio.current_time() < back_at:
            raise ConnectionError
        done.append(True)

    async with open_supervisor() as root:
        await root.start(client)
        await root.join()
    assert done == [True]


async def test_each_failed_restart_costs_one():
    log = []
    with pytest.raises(GaveUp, match="cannot start"):
        async with open_supervisor(budget=RestartBudget(3)) as root:
            (a,) = await crew(root, "a", log)
            a.failing_starts = 99
            await a.crash()
            await root.join()
    assert log == ["-a", "!a", "!a", "!a"]


@pytest.mark.parametrize("strategy", ["one_for_one", "one_for_all"])
async def test_a_stop_is_served_between_failed_restarts(strategy):
    log = []
    async with open_supervisor(strategy=strategy, backoff=Backoff(10)) as root:
        (bystander,) = await crew(root, "b", log)
        worker = Worker("a", log)
        child = await root.start(worker)
        worker.failing_starts = 99
        await worker.crash()
        with takes(0):
            await child.stop()
        await anyio.sleep(100)
        assert log.count("!a") == 1
        assert log.count("+b") == log.count("-b")
        assert len(bystander.started_at) == (1 if strategy == "one_for_one" else 3)


async def test_giving_up_stops_the_rest_and_climbs_the_tree():
    log, none = [], RestartBudget(0)
    with pytest.raises(GaveUp) as caught:
        async with open_supervisor(budget=none) as root:
            await crew(root, "x", log)
            team = await root.supervisor("team", budget=none)
            _, b, _ = await crew(team, "abc", log)
            await b.crash()
            await anyio.sleep_forever()
    assert log == ["-b", "-c", "-a", "-x"]
    assert caught.value.path == "team"
    assert caught.value.__cause__.path == "team/b"
    assert isinstance(caught.value.__cause__.__cause__, Boom)


@pytest.mark.parametrize("strategy", ["one_for_one", "one_for_all"])
async def test_exhausted_stop_stops_only_the_offender(strategy, caplog):
    log = []
    async with open_supervisor(
        strategy=strategy, budget=RestartBudget(0), exhausted="stop"
    ) as root:
        _, b, _ = await crew(root, "abc", log)
        await b.crash()
        await anyio.sleep(100)
        assert log == ["-b"]
    assert "gave up on b" in caplog.text


async def test_nor_does_the_slow_exit_of_an_ordinary_block():
    class Client:
        async def __aenter__(self):
            pass

        async def __aexit__(self, *error):
            await anyio.sleep(3)

    async def slow_stopper():
        async with Client():
            await anyio.sleep(0.1)
            raise Boom

    error = await run_until_it_gives_up(slow_stopper, budget=RestartBudget(3, within=5))
    assert len(error.crashes) == 4
