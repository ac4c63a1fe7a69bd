"""Correct programs, which rely on what asyncio and anyio promise, pass on the asyncio backend.

Each runs beside timers and threads, so that its schedules differ. `make soak` makes 2,000 runs.
"""

import asyncio
import contextvars
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from functools import partial

import anyio
import pytest

from actorkit.testing import explore

pytestmark = pytest.mark.slow

PROGRAMS = []
program = PROGRAMS.append


async def work(dice):
    """Take some time, in one of the ways in which real code does."""
    match dice.randrange(4):
        case 0:
            await asyncio.sleep(0)
        case 1:
            await asyncio.to_thread(int)
        case _:
            await asyncio.sleep(dice.choice([0.001, 0.002, 0.005]))


async def cancel_some(dice, coroutines):
    tasks = [asyncio.create_task(each) for each in coroutines]
    await work(dice)
    dice.choice(tasks).cancel()
    for outcome in await asyncio.gather(*tasks, return_exceptions=True):
        assert outcome is None or isinstance(outcome, asyncio.CancelledError), outcome


async def limits_its_holders(make, limit, dice):
    guard, inside, order = make(), set(), []

    async def use(number):
        async with guard:
            inside.add(number)
            order.append(number)
            try:
                assert len(inside) <= limit
                await work(dice)
            finally:
                inside.remove(number)

    await cancel_some(dice, map(use, range(5)))
    assert limit > 1 or order == sorted(order)
    await asyncio.gather(*map(use, range(5)))


for name, make, limit in [
    ("asyncio_lock", asyncio.Lock, 1),
    ("asyncio_semaphore", partial(asyncio.Semaphore, 2), 2),
    ("asyncio_bounded_semaphore", partial(asyncio.BoundedSemaphore, 2), 2),
    ("anyio_lock", anyio.Lock, 1),
    ("anyio_semaphore", partial(anyio.Semaphore, 2), 2),
    ("anyio_capacity_limiter", partial(anyio.CapacityLimiter, 2), 2),
]:
    program(pytest.param(partial(limits_its_holders, make, limit), id=name))


async def wakes_its_waiters_in_order(make, dice):
    event, woken = make(), []

    async def wait(number):
        await event.wait()
        woken.append(number)

    tasks = [asyncio.create_task(wait(number)) for number in range(3)]
    await work(dice)
    assert not woken
    event.set()
    await asyncio.gather(*tasks)
    assert woken == [0, 1, 2]


async def passes_a_turn_around(make, dice):
    condition, turns = make(), []

    async def take_turn(number):
        await work(dice)
        async with condition:
            await condition.wait_for(lambda: len(turns) == number)
            turns.append(number)
            condition.notify_all()

    await asyncio.gather(*map(take_turn, [2, 0, 3, 1]))
    assert turns == [0, 1, 2, 3]


async def delivers_every_item(make, dice):
    queue, got = make(2), []

    async def consume():
        while True:
            got.append(await queue.get())
            await work(dice)
            queue.task_done()

    consumer = asyncio.create_task(consume())
    for item in range(5):
        await queue.put(item)
        await work(dice)
    await queue.join()
    consumer.cancel()
    assert (sorted(got) if make is asyncio.LifoQueue else got) == [0, 1, 2, 3, 4]


for check, classes in [
    (wakes_its_waiters_in_order, [asyncio.Event, anyio.Event]),
    (passes_a_turn_around, [asyncio.Condition, anyio.Condition]),
    (delivers_every_item, [asyncio.Queue, asyncio.LifoQueue, asyncio.PriorityQueue]),
]:
    for cls in classes:
        program(pytest.param(partial(check, cls), id=f"{cls.__module__}.{cls.__name__}"))


@program
async def barrier(dice):
    barrier, arrived = asyncio.Barrier(3), []

    async def meet():
        for round in (1, 2):
            await work(dice)
            arrived.append(round)
            await barrier.wait()
            assert arrived.count(round) == 3

    await asyncio.gather(meet(), meet(), meet())


@program
async def callbacks_and_new_tasks_run_first_in_first_out(dice):
    loop, order = asyncio.get_running_loop(), []

    async def count(name):
        for _ in range(2):
            order.append(name)
            await asyncio.sleep(0)

    await work(dice)
    loop.call_soon(order.append, "first")
    tasks = [asyncio.create_task(count(name)) for name in "ab"]
    loop.call_soon(order.append, "last")
    loop.call_soon(order.append, "cancelled").cancel()
    await asyncio.sleep(0)
    assert order == ["first", "a", "b", "last"]
    await asyncio.gather(*tasks)
    assert order[4:] == ["a", "b"]


@program
async def timers_fire_in_order_and_never_early(dice):
    loop, order = asyncio.get_running_loop(), []

    async def sleep(name, seconds):
        began = time.monotonic()
        await asyncio.sleep(seconds)
        assert time.monotonic() - began >= seconds
        order.append(name)

    await work(dice)
    await asyncio.gather(sleep("last", 0.03), *(sleep(number, 0.01) for number in range(7)))
    assert order == [*range(7), "last"]
    loop.call_later(0.01, lambda: doomed.cancel())
    doomed = loop.call_later(0.02, order.clear)
    await asyncio.sleep(0.03)
    assert order


@program
async def futures_and_their_callbacks(dice):
    future, order = asyncio.get_running_loop().create_future(), []
    variable = contextvars.ContextVar("variable")
    variable.set("outer")
    for number in range(3):
        future.add_done_callback(lambda _, number=number: order.append((number, variable.get())))

    async def resolve():
        variable.set("inner")
        await work(dice)
        future.set_result(7)

    task = asyncio.create_task(resolve())
    await asyncio.wait([future, task])
    assert (future.result(), order) == (7, [(number, "outer") for number in range(3)])


@program
async def wait_and_as_completed(dice):
    async def answer(number):
        await work(dice)
        return number

    tasks = [asyncio.create_task(answer(number)) for number in range(3)]
    done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    assert (bool(done), {*done, *pending}) == (True, set(tasks))
    answers = [await each for each in asyncio.as_completed([*tasks, answer(3), answer(4)])]
    assert sorted(answers) == [0, 1, 2, 3, 4]


@program
async def timeouts_and_shield(dice):
    await asyncio.wait_for(work(dice), 30)
    async with asyncio.timeout(30):
        await work(dice)
    task = asyncio.create_task(asyncio.sleep(5, "finished"))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(asyncio.shield(task), 0.01)
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.01):
            await asyncio.Event().wait()
    assert await task == "finished"


async def a_failure_cancels_the_siblings(open_group, dice):
    ended = []

    async def child(fails):
        try:
            await work(dice)
            await (asyncio.sleep(0) if fails else anyio.sleep_forever())
            raise LookupError
        finally:
            ended.append(fails)

    with pytest.raises(ExceptionGroup):
        async with open_group() as group:
            for fails in (False, False, True):
                group.create_task(child(fails))
    assert ended == [True, False, False]


for name, open_group in [("asyncio", asyncio.TaskGroup), ("anyio", anyio.create_task_group)]:
    program(
        pytest.param(partial(a_failure_cancels_the_siblings, open_group), id=f"{name}_task_group")
    )


@program
async def anyio_scopes_shields_and_start(dice):
    steps = []

    async def serve(*, task_status):
        await work(dice)
        task_status.started("ready")
        try:
            await anyio.sleep_forever()
        finally:
            with anyio.fail_after(30, shield=True):
                await work(dice)
                steps.append("cleaned up")

    async with anyio.create_task_group() as tasks:
        steps.append(await tasks.start(serve))
        with anyio.move_on_after(0.01) as scope:
            await anyio.sleep_forever()
        await anyio.wait_all_tasks_blocked()
        tasks.cancel_scope.cancel()
    assert (steps, scope.cancelled_caught) == (["ready", "cleaned up"], True)


@program
async def anyio_memory_streams(dice):
    send, receive = anyio.create_memory_object_stream(dice.randrange(3))

    async def produce(stream, name):
        async with stream:
            for number in range(3):
                await work(dice)
                await stream.send((name, number))

    async with anyio.create_task_group() as tasks, receive:
        tasks.start_soon(produce, send.clone(), "a")
        tasks.start_soon(produce, send, "b")
        items = [item async for item in receive]
    assert [[number for by, number in items if by == name] for name in "ab"] == [[0, 1, 2]] * 2


@program
async def threads_and_executors(dice):
    loop, order = asyncio.get_running_loop(), []
    assert await anyio.to_thread.run_sync(lambda: anyio.run(anyio.sleep, 0) or 1) == 1
    with pytest.raises(ZeroDivisionError):
        await asyncio.to_thread(divmod, 1, 0)
    with ThreadPoolExecutor(1) as executor:
        jobs = [loop.run_in_executor(executor, int, number) for number in range(4)]
        for job in jobs:
            job.add_done_callback(lambda job: order.append(job.result()))
        await asyncio.gather(*jobs)
    assert order == [0, 1, 2, 3]


@program
async def async_generators(dice):
    closed = []

    async def count(name):
        try:
            for number in range(3):
                await work(dice)
                yield number
        finally:
            await work(dice)
            closed.append(name)

    async with aclosing(count("explicitly")) as numbers:
        assert await anext(numbers) == 0
    async for _ in count("by the loop"):
        break
    await asyncio.sleep(30)
    assert closed == ["explicitly", "by the loop"]


@program
async def polling_for_a_timer_and_a_thread(dice):
    task = asyncio.gather(asyncio.sleep(0.001), work(dice))
    while not task.done():  # noqa: ASYNC110
        await asyncio.sleep(0)


@program
async def a_slow_clean_up_under_a_cancelled_scope(dice):
    """anyio repeats its cancellation in every iteration, until the group's child has ended."""

    async def child():
        try:
            await asyncio.Event().wait()
        finally:
            for _ in range(3):
                await asyncio.sleep(0.001)

    with anyio.move_on_after(0.01) as scope:
        async with asyncio.TaskGroup() as group:
            group.create_task(child())
    assert scope.cancel_called


@program
async def a_token_bucket_on_each_clock(dice):
    now = dice.choice([time.monotonic, time.time, asyncio.get_running_loop().time])
    rate, tokens, last = 30, 0.0, now()
    for _ in range(20):
        while True:
            earlier, last = last, now()
            if (tokens := tokens + (last - earlier) * rate) >= 1:
                break
            await asyncio.sleep((1 - tokens) / rate)
        tokens -= 1


@program
async def a_thread_that_sleeps_past_its_timeout(dice):
    await work(dice)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(asyncio.to_thread(time.sleep, 30), 0.05)


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_correct_program_passes(program):
    async def scenario(sim):
        async def noise():
            for _ in range(3):
                await work(sim.random)

        with suppress(asyncio.CancelledError):
            await asyncio.gather(program(sim.random), noise())
            return
        raise AssertionError("the program was cancelled")

    covered = explore(scenario, runs=40, backend="asyncio", strict=True)
    print(covered)
    assert covered.schedules > 10
    assert covered.unrepeatable == ()


async def many_yields_within_a_timeout(sim):
    async with asyncio.timeout(5):
        for _ in range(20_000):
            await asyncio.sleep(0)


async def a_busy_queue_beside_a_sleep(sim):
    async def repeat(operation):
        while True:
            await operation()

    queue = asyncio.Queue(1)
    busy = asyncio.gather(repeat(partial(queue.put, 1)), repeat(queue.get))
    await asyncio.sleep(5)
    busy.cancel()
    with suppress(asyncio.CancelledError):
        await busy


async def polling_for_many_sleeps(sim):
    async def sleep_often():
        for _ in range(120):
            await asyncio.sleep(0.01)

    task = asyncio.create_task(sleep_often())
    while not task.done():  # noqa: ASYNC110
        await asyncio.sleep(0)


@pytest.mark.parametrize(
    "scenario", [many_yields_within_a_timeout, a_busy_queue_beside_a_sleep, polling_for_many_sleeps]
)
def test_time_passes_while_the_loop_is_busy_but_not_too_fast(scenario):
    assert explore(scenario, runs=1, jumps=0, backend="asyncio", strict=True).errors == ()
