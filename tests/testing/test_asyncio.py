"""What is particular to the asyncio backend."""

import asyncio
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anyio
import pytest

from actorkit import gather, open_system, tool
from actorkit.testing import Simulation
from cast import Counter

pytestmark = pytest.mark.parametrize("backend", ["asyncio"])


async def lost_update(pause_before, pause_within, sim):
    total = [0]

    async def increment(before):
        await before()
        seen = total[0]
        await pause_within()
        total[0] = seen + 1

    await asyncio.gather(*map(increment, pause_before))
    assert total == [2]


def sleeps(*seconds):
    return [partial(asyncio.sleep, each) for each in seconds]


def test_a_late_clock_finds_a_race_and_the_report_marks_the_switch(failure_of, explore):
    scenario = partial(lost_update, sleeps(0.01, 0.05), *sleeps(0.01))
    failure = failure_of(scenario)
    assert failure.switches == 1
    assert "forced switch: the clock jumps 0.04 s before any task runs" in str(failure)
    assert str(failure).endswith(f'seed={failure.seed}, backend="asyncio")')
    assert failure_of(scenario, seed=failure.seed).runs == 1
    assert explore(scenario, jumps=0).schedules == 1


def test_a_timeout_can_expire_in_the_same_iteration_as_the_result(failure_of):
    async def scenario(sim):
        slots = asyncio.Queue()
        asyncio.get_running_loop().call_later(0.01, slots.put_nowait, "connection")
        getter = asyncio.create_task(slots.get())
        try:
            async with asyncio.timeout(0.5):
                await getter
        except TimeoutError:
            assert slots.qsize() == 1, "the connection is lost"

    assert "the connection is lost" in str(failure_of(scenario))


@tool
def fetch():
    pass


@pytest.mark.slow
@pytest.mark.parametrize(
    "outside_work",
    [
        lambda: asyncio.to_thread(time.sleep, 0),
        lambda: asyncio.get_running_loop().run_in_executor(None, int),
        lambda: anyio.to_thread.run_sync(int),
        fetch,
    ],
)
def test_outside_work_ends_in_any_order_and_repeats(explore, outside_work):
    orders = set()

    async def scenario(sim):
        async def call(name):
            await outside_work()
            order.append(name)

        order = []
        await asyncio.gather(*map(call, "abc"))
        orders.add("".join(order))

    assert explore(scenario, runs=100).unrepeatable == ()
    assert len(orders) == 6


def test_a_race_across_sleep_0_needs_delay_yields(explore, failure_of):
    async def three_ticks():
        for _ in range(3):
            await asyncio.sleep(0)

    scenario = partial(lost_update, [*sleeps(0), three_ticks], *sleeps(0))
    assert explore(scenario).schedules == 1
    text = str(failure_of(scenario, delay_yields=True))
    assert "forced switch: increment is delayed" in text
    assert text.endswith("delay_yields=True)")


@pytest.mark.parametrize(
    ("by", "expected"),
    [
        ("scope", {"finished", "the clean-up was cancelled too", "the shield held"}),
        ("task", {"finished", "cleaned up", "the shield was pierced"}),
    ],
)
def test_the_two_ways_of_cancelling(explore, by, expected):
    def outcomes(**options):
        seen = set()

        async def scenario(sim):
            outcome = "the clean-up was cancelled too"
            with sim.cancel_anywhere(**options) as scope:
                try:
                    await asyncio.sleep(10)
                except asyncio.CancelledError:
                    await asyncio.sleep(10)
                    outcome = "cleaned up"
                    raise
                outcome = "the shield was pierced"
                with anyio.CancelScope(shield=True):
                    await asyncio.sleep(10)
                outcome = "the shield held"
                await asyncio.sleep(10)
                outcome = "finished"
            assert scope.cancelled_caught or outcome == "finished"
            assert asyncio.current_task().cancelling() == 0
            seen.add(outcome)

        assert explore(scenario, runs=40).points_missed == 0
        return seen

    assert outcomes(by=by) >= expected
    assert ("the shield was pierced" in outcomes(by=by)) == (by == "task")
    assert ("cleaned up" in outcomes(by=by)) == (by == "task")
    assert outcomes() >= expected


def test_a_swallowed_cancellation_can_be_seen_and_an_outer_timeout_still_works(failure_of, explore):
    async def swallows(sim):
        with sim.cancel_anywhere(by="task") as scope:
            await asyncio.gather(asyncio.sleep(1), return_exceptions=True)
            try:
                await asyncio.sleep(1)
            except asyncio.CancelledError:
                pass
        assert scope.cancelled_caught == scope.cancel_called

    async def times_out(sim):
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(5):
                with sim.cancel_anywhere():
                    await asyncio.sleep(10)
                await asyncio.sleep(10)

    assert "cancelled by Task.cancel()" in str(failure_of(swallows))
    assert explore(times_out, runs=20).points > 2


def test_a_kill_also_ends_the_programs_unstructured_tasks(explore):
    async def scenario(sim: Simulation):
        tasks = []
        with sim.kill_anywhere() as scope:
            async with open_system(store=sim.store) as system:
                tasks.append(asyncio.create_task(asyncio.sleep(100)))
                await (await system.spawn(Counter)).ask(Counter.add, 1)
        await asyncio.sleep(5)
        assert all(task.cancelled() == scope.cancel_called for task in tasks)

    assert explore(scenario, runs=60).points > 5


def test_sets_of_tasks_and_scopes_repeat_in_another_process(backend):
    code = """
import asyncio, sys, anyio
from actorkit.testing import explore

async def scenario(sim):
    async def sleeper(name, seconds=100):
        try:
            await asyncio.sleep(seconds)
        finally:
            print(name, asyncio.current_task().get_name())

    garbage = [bytearray(size) for size in range(int(sys.argv[1]))]
    with sim.cancel_anywhere():
        async with asyncio.TaskGroup() as group, anyio.create_task_group() as tasks:
            for number in range(4):
                group.create_task(sleeper(number))
                tasks.start_soon(sleeper, -number)
            for each in asyncio.as_completed([sleeper(name, 1) for name in "abcd"]):
                await each

print(explore(scenario, runs=120, backend="asyncio"))
"""
    printed = {
        subprocess.check_output(
            [sys.executable, "-c", code, number], env=os.environ | {"PYTHONHASHSEED": number}
        )
        for number in ("1", "777")
    }
    assert len(printed) == 1
    assert b"120 runs" in printed.pop()


def test_a_thread_that_calls_back_into_the_loop_is_waited_for_and_named(explore):
    async def scenario(sim):
        with anyio.fail_after(5):
            assert await anyio.to_thread.run_sync(anyio.from_thread.run, partial(gather, fetch))
            event = threading.Event()
            asyncio.get_running_loop().call_later(0.01, event.set)
            await asyncio.to_thread(event.wait)

    causes = explore(scenario, runs=3).unrepeatable
    assert {it.partition(":")[0] for it in causes} == {"a real thread at test_asyncio.py"}


def test_a_thread_of_the_programs_own_is_no_hang(explore):
    async def scenario(sim):
        loop, done = asyncio.get_running_loop(), asyncio.Event()
        threading.Timer(0.02, loop.call_soon_threadsafe, [done.set]).start()
        await asyncio.wait_for(done.wait(), 60)

    assert "a real thread at test_asyncio.py:" in str(explore(scenario, runs=3))


def test_a_real_socket_works_and_is_named(explore):
    async def scenario(sim):
        async def echo(reader, writer):
            writer.write(await reader.readline())
            writer.close()

        async with await asyncio.start_server(echo, "127.0.0.1", 0) as server:
            reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
            writer.write(b"hello\n")
            assert await asyncio.wait_for(reader.read(), 60) == b"hello\n"
            writer.close()

    assert "a real socket or process at test_asyncio.py:" in str(explore(scenario, runs=3))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_task_that_never_accepts_its_cancellation_is_reported(failure_of):
    async def stubborn():
        while True:
            try:
                await asyncio.Event().wait()
            except asyncio.CancelledError:
                pass

    async def scenario(sim):
        scenario.task = asyncio.create_task(stubborn())
        await asyncio.sleep(1)

    text = str(failure_of(scenario))
    assert "stubborn  await asyncio.Event().wait()" in text
    assert "swallows its cancellation" in text


def test_a_thread_that_sleeps_outlives_its_cancelled_caller(failure_of):
    async def scenario(sim):
        queries = []

        def query():
            queries.append("running")
            time.sleep(60)
            queries.remove("running")

        with sim.cancel_anywhere():
            await asyncio.to_thread(query)
        assert not queries, "the connection is still in use"

    assert "still in use" in str(failure_of(scenario))


def test_a_threads_sleep_and_clock_are_virtual(explore):
    def wait():
        time.sleep(3600)
        return time.monotonic()

    async def scenario(sim):
        began = asyncio.get_running_loop().time()
        assert await asyncio.to_thread(wait) - began == pytest.approx(3600, abs=0.01)

    assert explore(scenario, runs=3).unrepeatable == ()


def test_the_jobs_of_a_pool_end_in_any_order(explore):
    async def scenario(sim):
        async def job(name):
            await asyncio.get_running_loop().run_in_executor(pool, int)
            order.append(name)

        order = []
        with ThreadPoolExecutor(3) as pool:
            await asyncio.gather(*map(job, "abc"))
        orders.add(tuple(order))

    orders = set()
    explore(scenario, runs=100)
    assert len(orders) == 6


def test_a_pool_that_an_earlier_run_has_started_is_not_a_hang(explore):
    async def scenario(sim):
        await asyncio.wrap_future(pool.submit(time.sleep, 0.01))

    with ThreadPoolExecutor(1) as pool:
        assert "a real thread" in explore(scenario, runs=3).unrepeatable[0]


def test_the_timers_and_errors_of_a_killed_program_do_not_count(explore):
    async def background():
        try:
            await asyncio.sleep(1)
        except asyncio.CancelledError:
            raise AssertionError("cancelled") from None

    async def scenario(sim):
        writes, tasks = [], []
        with sim.kill_anywhere():
            asyncio.get_running_loop().call_later(3, writes.append, "late")
            tasks.append(asyncio.create_task(background()))
            await asyncio.sleep(5)
        before = list(writes)
        await asyncio.sleep(10)
        assert writes == before

    assert explore(scenario, runs=20, strict=True).points > 2


def test_a_hang_in_the_final_clean_up_does_not_hide_the_scenarios_error(failure_of):
    async def stubborn():
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.Event().wait()

    async def scenario(sim):
        task = asyncio.create_task(stubborn())
        await asyncio.sleep(1)
        assert task.done(), "the real failure"

    assert "AssertionError: the real failure" in str(failure_of(scenario))


@pytest.mark.parametrize("start", [asyncio.create_task, asyncio.gather])
def test_the_error_of_background_work_that_its_owner_keeps_is_reported(failure_of, start):
    class Pool:
        async def reap(self):
            await asyncio.sleep(0.01)
            raise LookupError("lost")

    async def scenario(sim):
        pool = Pool()
        pool.reaper = start(pool.reap())
        for _ in range(60):
            await asyncio.sleep(1)
        pool.reaper.cancel()

    text = str(failure_of(scenario, strict=True))
    assert "that nobody awaited: LookupError: lost" in text
    assert start is asyncio.gather or "ends with LookupError" in text


def test_a_report_uses_the_name_of_a_task(failure_of):
    async def wait():
        await asyncio.Event().wait()

    async def scenario(sim):
        await asyncio.create_task(wait(), name="reader")

    assert "\n  reader " in str(failure_of(scenario))


def test_a_thread_without_an_event_loop_gets_no_advice_to_use_trio(failure_of):
    assert "trio" not in str(failure_of(lambda sim: asyncio.to_thread(asyncio.get_running_loop)))
