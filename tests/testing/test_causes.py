"""A timeline says what has cancelled or woken a task."""

import asyncio
import linecache
import re
import weakref

import anyio
import pytest

from actorkit import open_system, tool
from cast import Counter

on_asyncio_only = pytest.mark.parametrize("backend", ["asyncio"])


@pytest.fixture
def causes_in(failure_of):
    """Run a scenario, and return each cause as its task, its text and its line of source."""

    def causes_in(scenario):
        async def failing(sim):
            await scenario()
            raise AssertionError

        report = str(failure_of(failing))
        rows = re.findall(r"(\S+) +\[((?:cancelled|woken) by .*)\](?: +\S+:(\d+))?", report)
        return [(*row, linecache.getline(__file__, int(line or 0)).strip()) for *row, line in rows]

    return causes_in


async def worker():
    try:
        await anyio.sleep(10)
    finally:
        await anyio.sleep(1)


def test_the_deadline_that_expired_is_named_once(causes_in):
    async def scenario():
        await anyio.sleep(1)
        with anyio.move_on_after(2):
            with anyio.move_on_after(5):
                await worker()

    assert causes_in(scenario) == [
        ("scenario", "cancelled by a timeout", "with anyio.move_on_after(2):")
    ]


def test_a_deadline_that_has_already_passed(causes_in):
    async def scenario():
        with anyio.move_on_after(0):
            await worker()

    assert causes_in(scenario) == [
        ("scenario", "cancelled by a timeout", "with anyio.move_on_after(0):")
    ]


def test_looking_for_causes_keeps_no_object_alive(failure_of):
    """An abandoned async generator is closed in a step, so a late release changes the schedule."""

    async def scenario(sim):
        async def leave_a_timer():
            held = Counter()
            weakref.finalize(held, released.append, True)
            with anyio.move_on_after(1):
                await worker()

        released = []
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(anyio.sleep, 2)
            await leave_a_timer()
        outcomes.append(bool(released))
        raise AssertionError

    outcomes = []
    assert "Timeline" in str(failure_of(scenario))
    assert len(set(outcomes)) == 1


def test_a_deadline_cancels_the_tasks_of_a_group(causes_in):
    async def scenario():
        with anyio.move_on_after(2):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(worker)

    expected = "worker", "cancelled by a timeout", "with anyio.move_on_after(2):"
    assert expected in causes_in(scenario)


@on_asyncio_only
def test_the_timeouts_of_asyncio(causes_in):
    async def scenario():
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(1):
                await worker()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(worker(), 1)

    assert [row[1:] for row in causes_in(scenario)] == [
        ("cancelled by a timeout", "async with asyncio.timeout(1):"),
        ("cancelled by a timeout", "await asyncio.wait_for(worker(), 1)"),
    ]


@on_asyncio_only
def test_task_cancel_and_a_future(causes_in):
    async def scenario():
        async def stopper():
            task.cancel()
            future.set_result(None)

        task, future = asyncio.create_task(worker()), asyncio.get_running_loop().create_future()
        stopping = asyncio.create_task(stopper())
        await future
        await asyncio.wait([task, stopping])

    assert causes_in(scenario) == [
        ("worker", "cancelled by stopper", "task.cancel()"),
        ("scenario", "woken by stopper", "future.set_result(None)"),
    ]


def test_an_event_and_a_cancelled_scope(causes_in):
    async def scenario():
        async def setter():
            await anyio.sleep(1)
            ready.set()

        ready = anyio.Event()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(worker)
            tasks.start_soon(setter)
            await ready.wait()
            tasks.cancel_scope.cancel()

    causes = causes_in(scenario)
    assert causes[0] == ("scenario", "woken by setter", "ready.set()")
    assert ("worker", "cancelled by scenario", "tasks.cancel_scope.cancel()") in causes


def test_a_task_that_fails_cancels_its_group(causes_in):
    async def scenario():
        async def broken():
            await anyio.sleep(1)
            raise LookupError

        with pytest.raises(ExceptionGroup):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(worker)
                tasks.start_soon(broken)

    assert ("worker", "cancelled by broken", "") in causes_in(scenario)


@on_asyncio_only
def test_a_cancelled_future(causes_in):
    async def scenario():
        future = (loop := asyncio.get_running_loop()).create_future()
        loop.call_later(1, future.cancel)
        with pytest.raises(asyncio.CancelledError):
            await future

    assert causes_in(scenario) == [
        ("scenario", "cancelled by a timer", "loop.call_later(1, future.cancel)")
    ]


def test_an_interrupted_turn(causes_in):
    async def scenario():
        async with open_system() as system:
            counter = await system.spawn(Counter, name="a")
            await counter.tell(Counter.add_slowly, 1, 10)
            await anyio.sleep(1)
            await counter.interrupt()

    assert causes_in(scenario) == [("a", "cancelled by scenario", "await counter.interrupt()")]


def test_the_timeout_of_a_tool(causes_in):
    async def scenario():
        with pytest.raises(TimeoutError):
            await tool(timeout=1)(worker)()

    assert causes_in(scenario) == [("scenario", "cancelled by a timer of actorkit", "")]


def test_sleeps_and_messages_add_no_rows(causes_in):
    async def scenario():
        async with open_system() as system:
            counter = await system.spawn(Counter)
            await counter.ask(Counter.add_slowly, 1, 1)
            await anyio.sleep(1)

    assert causes_in(scenario) == []
