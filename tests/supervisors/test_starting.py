import contextvars
from functools import partial

import anyio
import pytest

from cast import background
from supervisors import Backoff, RestartBudget, open_supervisor
from virtual_time import settle, takes
from workers import Boom, Worker, crew

pytestmark = pytest.mark.anyio


async def test_children_start_one_at_a_time_even_from_several_tasks():
    log = []
    async with open_supervisor() as root:
        slow, quick = Worker("slow", log, starts_in=3), Worker("quick", log)
        async with background(root.start(slow), root.start(quick)) as children:
            pass
        assert log == ["+slow", "+quick"]
        assert [child.value for child in children] == ["slow", "quick"]


async def test_a_child_without_task_status_has_begun_when_start_returns():
    log = []

    async def work(number):
        log.append(number)

    async with open_supervisor() as root:
        for number in range(20):
            await root.start(partial(work, number))
            assert log[-1] == number


@pytest.mark.parametrize("strategy", ["one_for_one", "one_for_all"])
async def test_a_starting_child_may_start_a_sibling(strategy):
    log = []

    async def first(task_status):
        await root.start(Worker("second", log))
        task_status.started()

    async with open_supervisor(strategy=strategy) as root:
        with takes(0):
            await root.start(first)
        assert log == ["+second"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: open_supervisor(strategy="all"),
        lambda: open_supervisor(exhausted="ignore"),
        lambda: open_supervisor(shutdown=-1),
        lambda: open_supervisor(startup=0),
        lambda: RestartBudget(restarts=-1),
        lambda: RestartBudget(within=0),
        lambda: Backoff(initial=-1),
        lambda: Backoff(jitter=2),
    ],
)
def test_bad_options_are_refused(make):
    with pytest.raises(ValueError, match="must be"):
        make()


async def test_bad_children_are_refused():
    async def needs(argument):
        pass

    async with open_supervisor() as root:
        await root.start(anyio.sleep_forever, name="a")
        with pytest.raises(ValueError, match="a already exists"):
            await root.start(anyio.sleep_forever, name="a")
        with pytest.raises(ValueError, match="b: restart must be"):
            await root.start(anyio.sleep_forever, name="b", restart="always")
        for name in ("", "a/b", "a\x1b[2J", "work~3"):
            with pytest.raises(ValueError, match="name"):
                await root.start(anyio.sleep_forever, name=name)
        with pytest.raises(TypeError, match="not its result"):
            await root.start(needs(1))
        with pytest.raises(TypeError, match="partial"):
            await root.start(needs)
        with pytest.raises(TypeError, match="async def"):
            await root.start(lambda: None)


async def test_a_failed_first_start_goes_to_the_caller_and_keeps_nothing():
    log = []
    worker = Worker("a", log)
    worker.failing_starts = 1
    async with open_supervisor(budget=RestartBudget(restarts=0)) as root:
        with pytest.raises(Boom):
            await root.start(worker, name="a", restart="permanent")
        await anyio.sleep(100)
        await root.join()
        await root.start(worker, name="a")
        assert log == ["!a", "+a"]


async def test_returning_without_started_is_a_failed_start():
    async def forgetful(task_status):
        pass

    async with open_supervisor() as root:
        with pytest.raises(RuntimeError, match="without calling task_status"):
            await root.start(forgetful)


@pytest.mark.parametrize(("options", "limit"), [({}, 30), ({"startup": 2}, 2)])
async def test_a_start_has_a_time_limit(options, limit):
    async with open_supervisor() as root:
        with takes(limit), pytest.raises(TimeoutError, match="slow was not ready"):
            await root.start(Worker("slow", [], starts_in=99), name="slow", **options)
        await root.join()


async def test_a_cancelled_start_keeps_nothing():
    log = []
    async with open_supervisor() as root:
        with anyio.move_on_after(1):
            await root.start(Worker("a", log, starts_in=2), name="a")
        await root.start(Worker("b", log), name="a")
        await anyio.sleep(5)
        assert log == ["+b"]


async def test_a_start_waits_for_a_group_restart():
    log = []
    async with open_supervisor(strategy="one_for_all") as root:
        a, b = await crew(root, "ab", log)
        a.starts_in = 2
        await b.crash()
        await root.start(Worker("c", log))
        assert log == ["-b", "-a", "+a", "+b", "+c"]


async def test_a_stopped_supervisor_starts_nothing():
    async with open_supervisor() as root:
        team = await root.supervisor("team")
        await team.stop()
        with pytest.raises(RuntimeError, match="has stopped"):
            await team.start(anyio.sleep_forever)
    with pytest.raises(RuntimeError, match="has stopped"):
        await root.start(anyio.sleep_forever)


async def test_each_life_starts_from_the_starters_context():
    colour, seen = contextvars.ContextVar("colour"), []

    async def work():
        seen.append(colour.get())
        colour.set("spoilt")
        if len(seen) < 2:
            raise Boom

    async with open_supervisor() as root:
        colour.set("blue")
        await root.start(work)
        await settle()
    assert seen == ["blue", "blue"]
