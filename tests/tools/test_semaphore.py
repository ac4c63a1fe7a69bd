import asyncio
import threading
import traceback
from functools import partial

import anyio
import attrs
import pytest

from actorkit import Retry, Semaphore, gather, open_system, tool
from cast import Counter, Recorder, background, outcome
from virtual_time import settle, takes

pytestmark = pytest.mark.anyio


async def hold(semaphore, log=None, name=None, seconds=1):
    async with semaphore as value:
        if log is not None:
            log.append(name or value)
        await anyio.sleep(seconds)


async def test_it_is_fair_and_a_releaser_goes_to_the_back():
    lock, log = Semaphore(1), []

    async def twice():
        await hold(lock, log, "first")
        await hold(lock, log, "again")

    async with background(twice(), hold(lock, log, "a"), hold(lock, log, "b")):
        assert (lock.statistics().free, len(lock.statistics().waiters)) == (0, 2)
    assert log == ["first", "a", "b", "again"]


async def test_it_respects_the_turns_priority_also_in_a_branch():
    lock, log = Semaphore(1), []
    async with open_system() as system, lock:
        for priority in (0, 5, -1, 2):
            actor = await system.spawn(Counter)
            work = partial(gather, partial(hold, lock, log, f"p{priority}"))
            await actor.options(priority=priority).tell(Counter.do, lambda self, work=work: work())
            await settle()
    assert log == ["p5", "p2", "p0", "p-1"]


async def test_it_lends_each_value_to_one_holder_at_a_time():
    keys, log = Semaphore.of(["a", "b"]), []

    @tool(guards=[keys])
    async def use():
        await anyio.sleep(1)
        log.append((round(anyio.current_time() - began), keys.current))

    began = anyio.current_time()
    await gather(*[use] * 4)
    assert sorted(log) == [(1, "a"), (1, "b"), (2, "a"), (2, "b")]
    with pytest.raises(RuntimeError, match="not held here"):
        _ = keys.current


@pytest.mark.parametrize("cancel_first", [True, False])
async def test_a_release_and_a_cancel_in_one_tick(cancel_first):
    lock, log, scope = Semaphore(1), [], anyio.CancelScope()

    async def b():
        with scope:
            await hold(lock, seconds=5)

    await lock.__aenter__()
    with takes(1):
        async with background(b(), hold(lock, log, "c")):
            if cancel_first:
                scope.cancel()
            await lock.__aexit__(None, None, None)
            scope.cancel()
            await settle()
            assert len(lock.statistics().holders) == 1
    assert (log, lock.statistics().free) == (["c"], 1)


@pytest.mark.parametrize("cancel_first", [True, False])
def test_a_release_and_a_native_cancel_in_one_tick(cancel_first):
    async def main():
        lock, log = Semaphore(1), []
        async with lock:
            b, c = [asyncio.create_task(hold(lock, log, name, 0)) for name in "bc"]
            await anyio.wait_all_tasks_blocked()
            if cancel_first:
                b.cancel()
        b.cancel()
        await c
        assert (log, lock.statistics().free) == (["c"], 1)

    asyncio.run(main())


async def test_a_cancelled_scope_takes_no_slot():
    lock, log = Semaphore(1), []
    with anyio.CancelScope() as scope:
        scope.cancel()
        await hold(lock, log, "entered")
    assert (log, lock.statistics().free) == ([], 1)


def test_it_starts_afresh_in_each_event_loop():
    lock = Semaphore(1)
    for backend in ("asyncio", "trio", "asyncio", "asyncio"):
        anyio.run(lock.__aenter__, backend=backend)
        assert lock.statistics().free == 0


@pytest.mark.real_time
async def test_it_serves_one_event_loop_at_a_time():
    lock, errors = Semaphore(2, name="lock"), []
    async with lock:
        other = threading.Thread(target=lambda: errors.append(anyio.run(outcome, hold(lock))))
        other.start()
        other.join()
    assert "lock is in use in another thread" in str(errors[0])


@pytest.mark.parametrize(
    "make",
    [
        lambda: Semaphore(-1, name="s"),
        lambda: Semaphore(0, name="s"),
        lambda: Semaphore.of([], name="s"),
        lambda: Semaphore.of("one-key", name="s"),
    ],
)
def test_bad_sizes_are_refused_by_name(make):
    with pytest.raises((TypeError, ValueError), match="the semaphore s "):
        make()


@attrs.frozen
class Account:
    key: str


class Request:
    def __init__(self, key):
        self.url = f"https://api.invalid/?key={key}"

    def __repr__(self):
        return self.url


class HttpError(Exception):
    def __init__(self, key):
        self.request = Request(key)

    def __str__(self):
        return f"401 for {self.request.url}"


def chained(key):
    error = RuntimeError("the call failed")
    error.__cause__ = ExceptionGroup("tries", [KeyError(key)])
    return error


@pytest.mark.parametrize(
    "make",
    [
        lambda key: ValueError(f"bad key {key}"),
        lambda key: ValueError({"headers": [key.encode()]}),
        lambda key: ValueError(Request(key.replace("/", "%2F"))),
        lambda key: FileNotFoundError(2, "missing", key),
        HttpError,
        chained,
    ],
)
async def test_a_lent_value_reaches_no_error_event_or_log(make, caplog):
    secret = "sk/" + "hunter" + "2"
    keys, events = Semaphore.of([secret], name="keys"), Recorder()

    @tool(guards=[keys], retry=Retry(attempts=2, on=Exception))
    async def call():
        raise make(keys.current)

    async with open_system(sinks=[events]) as system:
        actor = await system.spawn(Counter)
        crash = await outcome(actor.ask(Counter.do, lambda self: call()))
    assert isinstance(crash.__cause__, type(make("")))
    shown = [*traceback.format_exception(crash), repr(crash.__cause__), repr(keys), caplog.text]
    shown += [f"{event!r} {event.traceback}" for event in events]
    assert "hunter2" not in "".join(shown)
    assert "***" in "".join(shown)


async def test_nor_does_it_leak_while_it_is_still_held(caplog):
    keys, events = Semaphore.of([Account("sk-" + "hunter2")]), Recorder()

    @tool
    async def call(account):
        raise OSError(f"401 for {account.key}")

    async with open_system(sinks=[events]) as system, keys as account:
        await outcome(call(account))
        actor = await system.spawn(Counter)
        await outcome(actor.ask(Counter.add_and_raise, 0, KeyError(account.key)))
    assert events.of("tool_call")[0].error == "OSError: 401 for ***"
    assert "hunter2" not in f"{events} {caplog.text}"


async def test_a_generator_that_another_task_closes_frees_its_own_slot():
    keys = Semaphore.of(["a", "b"])

    async def generator():
        async with keys as key:
            yield key

    async with keys as own:
        abandoned = generator()
        async with background(anext(abandoned)) as lent:
            pass
        await abandoned.aclose()
        async with keys as key:
            assert [key] == lent != [own]
