import itertools
import os
import random
import re
import subprocess
import sys
import threading
import time
from functools import partial

import anyio
import pytest
from anyio.lowlevel import checkpoint

from actorkit import ActorCrashed, Deadlock, Retry, Semaphore, gather, open_system, tool
from actorkit.testing import InjectedCrash, flaky, hangs, slow
from cast import Counter, approval, outcome
from stored import Clerk

on_trio_only = pytest.mark.parametrize("backend", ["trio"])


async def two_tasks(orders, sim):
    async def steps(name):
        for number in range(3):
            if number:
                await checkpoint()
            order.append(name)

    order = []
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(steps, "a")
        tasks.start_soon(steps, "b")
    orders.append("".join(order))


@on_trio_only
def test_it_reaches_every_interleaving_of_plain_anyio_code(explore):
    orders = []
    covered = explore(partial(two_tasks, orders), runs=400)
    assert len(orders) == covered.runs == 400
    assert len(set(orders)) == 20 <= covered.schedules
    assert (covered.points, covered.unrepeatable) == (0, ())


@pytest.mark.slow
def test_a_seed_gives_the_same_runs_in_another_process(backend):
    code = """
import random, sys
from actorkit.testing import explore
from worlds import actor_world

async def scenario(sim):
    async def impatiently(call):
        print(anyio.current_time(), random.random(), sim.random.random())
        await call()
    await actor_world(sim.random, impatiently, lambda refs: sim.cancel_anywhere())

import anyio
print(explore(scenario, runs=150, seed=7, backend=sys.argv[1]))
"""
    printed = {
        subprocess.check_output(
            [sys.executable, "-c", code, backend],
            env=os.environ | {"PYTHONHASHSEED": hashing, "PYTHONPATH": os.pathsep.join(sys.path)},
        )
        for hashing in "12"
    }
    assert len(printed) == 1
    assert b"150 runs" in printed.pop()


def test_it_leaves_random_and_logging_as_they_were(explore, caplog):
    async def scenario(sim):
        async with open_system() as system:
            await outcome((await system.spawn(Counter)).ask(Counter.add_and_raise, 0, KeyError()))

    state = random.getstate()
    explore(scenario, runs=3)
    assert (random.getstate(), caplog.text) == (state, "")
    anyio.run(scenario, None)
    assert "crashed" in caplog.text


@pytest.mark.parametrize(
    ("timeout", "options", "races"),
    [(0.9, {}, True), (1.1, {}, False), (0.1, {"jumps": 0}, False), (30, {"jumps": 60}, True)],
)
def test_only_timeouts_within_the_jumps_race_with_work(explore, timeout, options, races):
    expired = set()

    async def scenario(sim):
        await anyio.sleep(86400)
        with anyio.move_on_after(timeout) as scope:
            for _ in range(2):  # On asyncio, one checkpoint ends before any timer can fire.
                await checkpoint()
        expired.add(scope.cancelled_caught)

    explore(scenario, **options)
    assert expired == {False, races}


def test_the_jumps_of_one_run_add_up_to_a_second_at_most(explore):
    times = []

    async def scenario(sim):
        began = anyio.current_time()
        for _ in range(10):
            with anyio.move_on_after(0.3):
                await checkpoint()
        times.append(anyio.current_time() - began)

    explore(scenario)
    assert max(times) == pytest.approx(0.9)


@on_trio_only
def test_cancel_anywhere_sweeps_each_suspension_and_each_waking(explore):
    reached = []

    async def scenario(sim):
        done = 0
        with sim.cancel_anywhere() as scope:
            for _ in range(3):
                await anyio.sleep(10)
                done += 1
        reached.append((done, anyio.current_time(), scope.cancel_called))

    covered = explore(scenario, runs=7)
    assert reached == [
        (3, 30, False),
        *[
            (done, time, True)
            for done, time in [(0, 0), (0, 10), (1, 10), (1, 20), (2, 20), (2, 30)]
        ],
    ]
    assert (covered.points, covered.points_missed) == (6, 0)
    assert "cut short, and needs 4 more runs" in str(explore(scenario, runs=3))


@pytest.mark.slow
def test_a_cancelled_ask_is_seen_both_withdrawn_and_committed(explore):
    seen = set()

    async def scenario(sim):
        async with open_system() as system:
            counter = await system.spawn(Counter)
            with sim.cancel_anywhere() as scope:
                await counter.ask(Counter.add_slowly, 1, 2)
            seen.add((scope.cancel_called, await counter.ask(Counter.add, 0)))

    explore(scenario, runs=50)
    assert seen == {(False, 1), (True, 0), (True, 1)}


def test_crash_anywhere_strikes_each_part_of_each_turn_in_its_block(explore):
    reached = set()

    async def scenario(sim):
        log = []

        async def turn(self):
            log.append("began")
            await anyio.sleep(5)
            log.append("woke")

        async with open_system() as system:
            counter = await system.spawn(Counter)
            with sim.crash_anywhere(counter):
                outcomes = [await outcome(counter.ask(Counter.do, turn))]
                outcomes.append(await outcome(counter.ask(Counter.add, 1)))
            total = await counter.ask(Counter.add, 0)
        causes = [
            type(each.__cause__) if isinstance(each, ActorCrashed) else None for each in outcomes
        ]
        reached.add((log[-1], *causes, total))

    explore(scenario, runs=50)
    assert reached == {
        ("woke", None, None, 1),
        ("began", InjectedCrash, None, 1),
        ("woke", InjectedCrash, None, 1),
        ("woke", None, InjectedCrash, 0),
    }


lock = Semaphore(1, name="lock")


@tool(guards=[lock], timeout=5, retry=Retry(attempts=3, on=ConnectionError, backoff=None))
def fetch(url):
    return threading.get_ident()


def test_stubs_keep_guards_timeouts_and_retries_and_last_one_run(explore):
    async def scenario(sim):
        assert await fetch("a") == threading.get_ident()
        sim.stub(fetch, lambda url: (url, lock.statistics().free))
        assert await fetch.options(timeout=9)("a") == ("a", 0)
        sim.stub(fetch, flaky(slow(str.upper, 2), failures=2))
        began = anyio.current_time()
        assert (await fetch("a"), anyio.current_time() - began) == ("A", pytest.approx(2))
        sim.stub(fetch, hangs)
        with pytest.raises(TimeoutError):
            await fetch("a")

    assert explore(scenario, runs=20).unrepeatable == ()


def test_a_process_tool_runs_inline(explore):
    from process_tools import use_key, whoami

    async def scenario(sim):
        assert (await whoami())[0] == os.getpid()
        assert await use_key(False) == "SECRET-KEY-1"

    assert explore(scenario, runs=3).unrepeatable == ()


def test_a_hang_shows_who_waits_for_what_even_under_a_shield(backend, failure_of):
    async def holder():
        async with lock:
            with anyio.CancelScope(shield=True):
                await anyio.Event().wait()

    async def scenario(sim):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(holder)
            await anyio.wait_all_tasks_blocked()
            async with lock:
                pass

    text = str(failure_of(scenario))
    waits = text.partition("A hang")[2].partition("Timeline")[0]
    assert "scenario  waits for lock" in waits
    assert "holder    await anyio.Event().wait()  test_explore.py:" in waits
    assert "holder  holds lock (1 of 1)" in waits
    options = ', backend="asyncio"' * (backend == "asyncio")
    assert text.endswith(f"Replay: explore(scenario, seed=0{options})")


def test_a_livelock_is_told_from_polling(explore, failure_of):
    async def scenario(ends, sim):
        async def finish():
            done.append(ends)

        done = [False]
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(finish)
            while not any(done):
                await checkpoint()

    explore(partial(scenario, True), steps=1000)
    text = str(failure_of(partial(scenario, False), steps=1000))
    assert "A livelock: it was still running after 1,000 steps" in text
    assert text.endswith(", steps=1000)")


def test_a_leaked_slot(failure_of):
    async def scenario(sim):
        await lock.__aenter__()

    assert "still holds lock (1 of 1)" in str(failure_of(scenario))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("verb", "turn", "complaint"),
    [
        ("ask", lambda self: anyio.sleep(99), "An unanswered ask: client asks a.do"),
        ("tell", lambda self: anyio.Event().wait(), "A hang: a.do waits with no timer"),
        (
            "tell",
            lambda self: self.ref.ask(Counter.add, 1),
            "a.do, which was told: Deadlock",
        ),
        ("tell", lambda self: self.add_and_raise(0, AssertionError()), "told: AssertionError"),
        ("tell", lambda self: anyio.sleep(99), None),
        ("tell", lambda self: gather(*[partial(anyio.sleep, 1)] * 60, limit=1), None),
        ("tell", lambda self: self.wait_for(approval), None),
    ],
)
def test_what_the_scenario_never_hears_of(explore, failure_of, verb, turn, complaint):
    async def scenario(sim):
        async with open_system() as system:
            send = getattr(await system.spawn(Counter, name="a"), verb)
            await system.start(partial(send, Counter.do, turn), name="client")
            await system.start(partial(anyio.sleep, 1000))
            await anyio.sleep(2)

    if complaint is None:
        assert explore(scenario, runs=30).runs == 30
    else:
        assert complaint in str(failure_of(scenario))


def test_a_deadlock_that_the_scenario_expects_is_no_failure(explore):
    async def scenario(sim):
        async with lock:
            with pytest.raises(Deadlock):
                await fetch("a")

    assert explore(scenario, runs=10).runs == 10


@on_trio_only
def test_a_failure_is_shrunk_to_the_switches_that_matter(failure_of):
    async def scenario(sim):
        async def noise():
            for _ in range(20):
                await checkpoint()

        async def increment():
            seen = total[0]
            await checkpoint()
            total[0] = seen + 1

        total = [0]
        async with anyio.create_task_group() as tasks:
            for function in (noise, increment, noise, increment, noise):
                tasks.start_soon(function)
        assert total == [2]

    failure = failure_of(scenario)
    assert failure.switches == 1
    assert isinstance(failure.__cause__, AssertionError)
    assert "assert total == [2]  test_explore.py:" in str(failure)
    assert re.search(r"\*\*\* +forced switch: \S+ runs before increment", str(failure))
    assert "increment#2" in str(failure)


@on_trio_only
def test_a_real_thread_is_waited_for_and_named(explore, failure_of):
    async def scenario(fail, sim):
        with anyio.fail_after(5):
            await anyio.to_thread.run_sync(time.sleep, 0.01)
        assert not fail

    (cause,) = explore(partial(scenario, False), runs=3).unrepeatable
    assert cause.startswith("a real thread at test_explore.py:")
    assert f"replay, because of {cause}" in str(failure_of(partial(scenario, True)))


@on_trio_only
@pytest.mark.parametrize("is_in_a_turn", [False, True])
def test_a_cancelled_task_waits_for_its_real_thread_in_real_time(explore, is_in_a_turn):
    async def scenario(sim):
        async def use_a_thread(_=None):
            began = anyio.current_time()
            with sim.cancel_anywhere():
                await anyio.to_thread.run_sync(threading.Event().wait, 0.01)
            assert anyio.current_time() == began

        async with open_system() as system:
            clerk = await system.spawn(partial(Clerk, use_a_thread))
            await (clerk.ask(Clerk.work) if is_in_a_turn else use_a_thread())

    covered = explore(scenario, runs=10, jumps=0)
    assert (covered.points > 0, covered.points_missed) == (True, 0)


def test_a_real_process_is_named(explore):
    async def scenario(sim):
        await anyio.run_process([sys.executable, "-c", "import time; time.sleep(0.3)"])

    assert "a real socket or process at test_explore.py:" in str(explore(scenario, runs=1))


def test_state_kept_between_runs_is_named(failure_of):
    calls = itertools.count()

    async def scenario(sim):
        assert next(calls) != 3

    assert "does not replay, because of something outside" in str(failure_of(scenario))


def test_misuse(explore, failure_of):
    async def no_argument():
        pass

    async def scenario(sim):
        sim.stub(print, hangs)

    with pytest.raises(TypeError, match="must take one argument"):
        explore(no_argument)
    with pytest.raises(TypeError, match="itself"):
        explore(no_argument())
    with pytest.raises(ValueError, match="runs must be"):
        explore(scenario, runs=0)
    with pytest.raises(TypeError, match="a fake is a function"):
        slow("page", 1)
    assert "only a @tool" in str(failure_of(scenario))
    assert "write `async def`" in str(failure_of(lambda sim: None))

    async def inside_a_loop():
        explore(scenario)

    with pytest.raises(RuntimeError, match="plain `def` test"):
        anyio.run(inside_a_loop)


def test_a_supervised_task_that_deadlocks_or_asserts_fails_the_run(failure_of):
    async def deadlocks():
        async with lock, lock:
            pass

    async def asserts():
        raise AssertionError("unseen")

    async def scenario(task, sim):
        async with open_system() as system:
            await (await system.start(task, name="t")).join()

    assert "In t: Deadlock" in str(failure_of(partial(scenario, deadlocks)))
    assert "In t: AssertionError: unseen" in str(failure_of(partial(scenario, asserts)))


def test_a_hang_beside_a_heartbeat(failure_of):
    async def beat():
        for _ in itertools.count():
            await anyio.sleep(1)

    async def scenario(sim):
        await gather(beat, anyio.sleep_forever)

    assert "timers alone keep it running" in str(failure_of(scenario, steps=1000))


@pytest.mark.slow
def test_shrinking_keeps_to_the_bug_that_was_found(failure_of):
    async def scenario(sim):
        orders = []
        await two_tasks(orders, sim)
        found.append(orders)
        assert orders != ["aaabbb"], "the plain order"
        assert orders == ["aaabbb"], "another order"

    for seed in range(10):
        found = []
        failure = failure_of(scenario, seed=seed)
        assert ("the plain order" in str(failure.__cause__)) == (found[0] == ["aaabbb"])


def test_crash_anywhere_covers_a_message_told_in_its_block_and_a_shared_flaky_starts_afresh(
    explore,
):
    fake, totals = flaky(str.upper), set()

    async def scenario(sim):
        with pytest.raises(ConnectionError):
            await fake("a")
        async with open_system() as system:
            counter = await system.spawn(Counter)
            with sim.crash_anywhere(counter):
                await counter.options(delay=5).tell(Counter.add, 1)
            totals.add(await counter.options(delay=9).ask(Counter.add, 0))

    assert explore(scenario, runs=10).points == 1
    assert totals == {0, 1}
