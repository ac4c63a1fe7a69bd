import asyncio

import anyio
import pytest

from supervisors import GaveUp, RestartBudget, open_supervisor, until_stopped
from virtual_time import VirtualLoop, settle, takes
from workers import Boom, Worker, crew

pytestmark = pytest.mark.anyio


async def nested_crew(root, log):
    (a,) = await crew(root, "a", log)
    b, c = await crew(await root.supervisor("team"), "bc", log)
    (d,) = await crew(root, "d", log)
    for worker in (a, b, c, d):
        worker.stops_in = 1
    return a, b, c, d


@pytest.mark.parametrize("cancelled", [False, True])
async def test_children_stop_one_at_a_time_in_reverse_order(cancelled):
    log = []
    with takes(4), anyio.CancelScope() as scope:
        async with open_supervisor() as root:
            await nested_crew(root, log)
            if cancelled:
                scope.cancel()
                await anyio.sleep_forever()
    assert log == ["-d", "-c", "-b", "-a"]
    assert scope.cancelled_caught == cancelled


def test_repeated_native_cancels_do_not_disturb_the_order():
    log = []

    async def program():
        async with open_supervisor() as root:
            await nested_crew(root, log)
            await anyio.sleep_forever()

    async def main():
        task = asyncio.create_task(program())
        while not task.done():
            await asyncio.sleep(0.7)
            task.cancel()
        assert task.cancelled()

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        runner.run(main())
    assert log == ["-d", "-c", "-b", "-a"]


@pytest.mark.parametrize(("needs", "gets"), [(2, 2), (99, 5)])
async def test_a_clean_up_can_await_until_its_time_is_up(needs, gets, caplog):
    done = []

    async def server():
        with until_stopped():
            await anyio.sleep_forever()
        await anyio.sleep(needs)
        done.append(True)

    with takes(gets):
        async with open_supervisor() as root:
            await root.start(server, name="server")
    assert bool(done) == (needs == gets)
    assert ("server did not stop within 5 s" in caplog.text) == (needs != gets)


async def test_a_task_that_ignores_cancellation_is_named_and_holds_up_no_sibling(caplog):
    log = []
    with takes(60):
        async with open_supervisor(shutdown=2) as root:
            await crew(root, "a", log)
            team = await root.supervisor("team")
            await team.start(Worker("stubborn", log, stops_in=60), name="stubborn")
    assert log == ["+stubborn", "-a", "-stubborn"]
    assert "team/stubborn still runs" in caplog.text


async def test_a_crash_while_stopping_is_only_reported(caplog):
    log = []
    async with open_supervisor(budget=RestartBudget(0)) as root:
        _, b = await crew(root, "ab", log, restart="permanent")
        b.error_at_stop = Boom("in the clean-up")
    assert log == ["-b", "-a"]
    assert "in the clean-up" in caplog.text


@pytest.mark.parametrize("strategy", ["one_for_one", "one_for_all"])
async def test_stopping_one_child_by_hand_restarts_nothing(strategy):
    log = []
    async with open_supervisor(strategy=strategy, budget=RestartBudget(0)) as root:
        child = await root.start(Worker("a", log, stops_in=1), restart="permanent")
        await crew(root, "b", log)
        with takes(1):
            await child.stop()
        await child.stop()
        await child.join()
        await anyio.sleep(100)
        assert log == ["-a"]


async def test_a_stop_goes_on_when_its_caller_is_cancelled():
    log = []
    async with open_supervisor() as root:
        child = await root.start(Worker("a", log, stops_in=2))
        with anyio.move_on_after(1):
            await child.stop()
        with takes(1):
            await child.join()


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
async def test_an_exit_ends_the_tree_in_order(kind):
    log = []
    with pytest.raises(kind):
        async with open_supervisor(exhausted="stop") as root:
            _, b, _, _ = await nested_crew(root, log)
            await b.exit(kind())
            await anyio.sleep_forever()
    assert log == ["-b", "-d", "-c", "-a"]


async def test_a_lone_error_leaves_three_nested_blocks_as_itself():
    with pytest.raises(Boom):
        async with open_supervisor(), open_supervisor(), open_supervisor():
            raise Boom


async def test_of_two_errors_neither_is_lost():
    with pytest.RaisesGroup(GaveUp, KeyError):
        async with open_supervisor(budget=RestartBudget(0)) as root:
            (a,) = await crew(root, "a", [])
            try:
                await a.crash()
            finally:
                raise KeyError


async def test_no_task_outlives_the_block():
    before = len(anyio.get_running_tasks())
    async with open_supervisor() as root:
        _, b, _, _ = await nested_crew(root, [])
        b.failing_starts = 99
        await b.crash()
        await anyio.sleep(1.05)
    assert len(anyio.get_running_tasks()) == before


async def test_a_cancelled_scope_opens_no_tree():
    with anyio.CancelScope() as scope:
        scope.cancel()
        async with open_supervisor():
            await anyio.sleep_forever()
    assert scope.cancelled_caught


def test_awaiting_a_cancelled_future_is_a_crash():
    lives = []

    async def work():
        lives.append(1)
        if len(lives) == 1:
            future = asyncio.Future()
            future.cancel()
            await future

    async def main():
        async with open_supervisor() as root:
            await root.start(work)
            await settle()

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        runner.run(main())
    assert len(lives) == 2


async def test_until_stopped_belongs_in_a_supervised_task():
    with pytest.raises(RuntimeError, match="supervised task"), until_stopped():
        pass
