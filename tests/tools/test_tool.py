from contextlib import asynccontextmanager

import anyio
import pytest

from actorkit import Actor, Backoff, Retry, Semaphore, handler, open_system, report_progress, tool
from cast import background
from virtual_time import takes

pytestmark = pytest.mark.anyio


@tool(timeout=5)
async def nap(seconds, result=None):
    """Sleeps."""
    await anyio.sleep(seconds)
    return result


async def test_it_is_awaited_like_the_function():
    assert await nap(1, result="rested") == "rested"
    assert (nap.__name__, nap.__doc__) == ("nap", "Sleeps.")


async def test_the_timeout_and_options_that_replace_it():
    with takes(5), pytest.raises(TimeoutError, match="nap passed its timeout of 5 s"):
        await nap(9)
    with takes(2), pytest.raises(TimeoutError):
        await nap.options(timeout=2)(9)
    with takes(9):
        await nap.options(timeout=None)(9)


async def test_waiting_for_a_guard_is_not_timed():
    guarded = nap.options(guards=[Semaphore(1)])
    with takes(12):
        async with background(guarded(4), guarded(4), guarded(4)) as outcomes:
            pass
    assert outcomes == [None] * 3


async def test_guards_nest_in_order_and_see_each_attempts_error():
    log = []

    class Guard(str):
        async def __aenter__(self):
            log.append(f"+{self}")

        async def __aexit__(self, kind, error, trace):
            log.append(f"-{self} {kind.__name__}")

    with pytest.raises(TimeoutError):
        await nap.options(guards=[Guard("a"), Guard("b")], retry=Retry(attempts=2, on=OSError))(9)
    assert log == ["+a", "+b", "-b TimeoutError", "-a TimeoutError"] * 2


async def test_retries_back_off_without_holding_the_guards():
    lock, errors = Semaphore(1), [OSError(1), OSError(2)]

    @tool(guards=[lock], retry=Retry(attempts=3, on=(OSError,), backoff=Backoff(1, jitter=0)))
    async def flaky():
        if errors:
            raise errors.pop()
        return "done"

    with takes(3):
        async with background(flaky()) as outcomes:
            await anyio.sleep(0.5)
            assert lock.statistics().free == 1
    assert outcomes == ["done"]


@pytest.mark.parametrize(("error", "calls"), [(OSError, 3), (KeyError, 1)])
async def test_only_listed_errors_are_retried_and_the_last_is_raised(error, calls):
    made = []

    @tool(retry=Retry(attempts=3, on=OSError))
    async def failing():
        made.append(error(len(made)))
        raise made[-1]

    with pytest.raises(error) as caught:
        await failing()
    assert (len(made), caught.value) == (calls, made[-1])


async def test_progress_goes_to_this_calls_listener_only():
    @tool
    async def inner():
        await report_progress("inner")

    @tool
    async def talk():
        await report_progress("a")
        await inner()
        await report_progress("b")

    heard = []

    async def slow_listener(value):
        await anyio.sleep(1)
        heard.append(value)

    await talk()
    await talk.options(on_progress=heard.append)()
    with takes(2):
        await talk.options(on_progress=slow_listener)()
    assert heard == ["a", "b"] * 2


async def test_a_method_can_be_a_tool_and_a_class_can_keep_one():
    class Reader(Actor):
        kept = nap

        @tool(timeout=1)
        async def read(self, seconds):
            await anyio.sleep(seconds)
            return self.name

        @handler
        async def work(self):
            return await self.read(0), await self.read.options(timeout=3)(2), await self.kept(0, 7)

    async with open_system() as system:
        assert await (await system.spawn(Reader, name="r")).ask(Reader.work) == ("r", "r", 7)


@asynccontextmanager
async def single_use():
    yield


async def a_generator():
    yield


@pytest.mark.parametrize(
    ("make", "mend"),
    [
        (lambda: nap.options(timeout=-1), "nap: timeout must be"),
        (lambda: nap.options(retry=3), "nap: write retry=Retry"),
        (lambda: nap.options(guards=Semaphore(1)), "nap: guards takes a list"),
        (lambda: nap.options(guards=[3]), "nap: a guard is"),
        (lambda: nap.options(guards=[single_use()]), "entered many times"),
        (lambda: tool(a_generator), "use report_progress"),
        (lambda: tool(run_in="process")(anyio.sleep), "run_in is for a plain `def`"),
        (lambda: tool(run_in="process")(lambda: 1), "top level of a module"),
        (lambda: tool(run_in="cloud")(print), "run_in must be"),
        (lambda: Retry(attempts=3), "'on'"),
        (lambda: Retry(attempts=0, on=OSError), "attempts must be"),
        (lambda: Retry(on="OSError"), "Retry: on must be one of"),
    ],
)
def test_misuse(make, mend):
    with pytest.raises((TypeError, ValueError), match=mend):
        make()
