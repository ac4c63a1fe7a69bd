import threading
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from functools import partial

import anyio
import pytest

from actorkit import (
    Backoff,
    Baseline,
    Breaker,
    BreakerOpen,
    MemoryStore,
    ReadOnly,
    Retry,
    Semaphore,
    gather,
    open_system,
    read_only,
    tool,
)
from actorkit.testing import explore
from cast import Counter, Recorder, background, outcome
from services import HTTPError, Script
from virtual_time import takes

pytestmark = pytest.mark.anyio

DOWN = ConnectionError("down")


async def states(breaker, *errors):
    call, found = Script(*errors).tool(breaker), []
    for _ in errors:
        await outcome(call())
        found.append((await breaker.status()).state)
    return found


@pytest.mark.parametrize(
    ("errors", "opens"),
    [
        ([DOWN, TimeoutError(), KeyError()], True),
        ([DOWN, DOWN, None, DOWN, DOWN], False),
        ([DOWN, DOWN, HTTPError(404), ValueError()], False),
        ([HTTPError(429), HTTPError(403)], True),
        ([HTTPError(429), None, HTTPError(403)], False),
        ([HTTPError(503, retry_after=5)], True),
    ],
)
async def test_it_opens_on_repeated_or_escalating_errors(errors, opens):
    found = await states(Breaker(failures=3), *errors)
    assert found == ["closed"] * (len(errors) - 1) + ["open" if opens else "closed"]


async def test_it_fails_fast_and_then_lets_one_trial_through():
    breaker, events = Breaker(failures=1, cooldown=30, name="api"), Recorder()
    api = Script(DOWN, DOWN, seconds=1)
    call = api.tool(breaker)
    async with open_system(sinks=[events]) as system:
        await outcome(call())
        with (
            takes(0),
            pytest.raises(BreakerOpen, match="breaker api is open for 30 s more") as error,
        ):
            await call.options(retry=Retry(on=Exception))()
        assert error.value.retry_at == pytest.approx(system.now() + 30)
        for expected in (ConnectionError, str):
            await anyio.sleep(30.5)
            async with background(call(), call()) as outcomes:
                pass
            assert list(map(type, outcomes)) == [expected, BreakerOpen]
        assert await gather(call, call) == ["ok", "ok"]
    outcomes = [event.outcome for event in events.of("breaker")]
    assert outcomes == ["open", "trial", "open", "trial", "closed"]


async def test_it_can_wait_instead_and_its_cooldown_can_grow():
    breaker = Breaker(failures=1, cooldown=Backoff(10, 100, jitter=0), when_open="wait")
    api = Script(DOWN, DOWN, DOWN, seconds=1)
    await outcome(api.tool(breaker)())
    async with background(*(api.tool(breaker)() for _ in range(5))):
        pass
    assert api.times == [0, 11, 32, 73, 74, 74]


async def test_a_suspension_holds_it_open_until_then_also_across_a_restart():
    store, api = MemoryStore(), Script()
    async with open_system(store=store) as system:
        until = datetime.fromtimestamp(round(system.now()) + 16 * 86400, UTC)
        api.errors = [HTTPError(403, f"Account suspended until {until:%Y-%m-%dT%H:%M:%SZ}.")]
        await outcome(api.tool(Breaker(name="api"))())
    await anyio.sleep(86400)
    async with open_system(store=store) as system:
        with pytest.raises(BreakerOpen, match=r"HTTPError \(permission\) named a time"):
            await api.tool(Breaker(name="api"))()
        await api.tool(Breaker(name="api", when_open="wait"))()
        assert system.now() == pytest.approx(until.timestamp(), abs=0.01)
    async with open_system(store=store):
        assert (await Breaker(name="api").status()).state == "closed"


async def test_a_call_that_waited_for_a_later_guard_does_not_begin_in_a_suspension():
    api = Script(HTTPError(429, retry_after=60), seconds=1)
    call = api.tool(breaker := Breaker(), Semaphore(1))
    async with background(call(), call()) as outcomes:
        pass
    assert (list(map(type, outcomes)), api.times) == ([HTTPError, BreakerOpen], [0])
    await breaker.reset()
    assert await call() == "ok"


async def test_a_slow_success_from_before_does_not_close_it():
    breaker = Breaker(failures=1)
    async with background(Script(seconds=5).tool(breaker)(), Script(DOWN).tool(breaker)()):
        pass
    assert (await breaker.status()).state == "open"


def test_a_cancelled_trial_passes_to_the_next_caller():
    async def scenario(sim):
        breaker = Breaker(when_open="wait")
        call = Script(seconds=1).tool(breaker)
        await breaker.trip("for the test")

        async def impatient():
            with sim.cancel_anywhere():
                await call()

        await gather(impatient, call)
        assert (await breaker.status()).state == "closed"

    assert explore(scenario, runs=60).points > 3


async def test_a_fallback_serves_while_it_is_open():
    api = Script(DOWN)
    call = api.tool(Breaker(failures=1), fallback=cached)
    assert isinstance(await outcome(call("page")), ConnectionError)
    assert await call("page") == "old page"
    await anyio.sleep(31)
    assert await call("page") == "ok"


async def cached(name):
    return f"old {name}"


async def test_an_actor_goes_read_only_while_it_is_open():
    breaker, api = Breaker(cooldown=60), Script()
    read, write = api.tool(), api.tool(writes=True)

    class Careful(Counter):
        @asynccontextmanager
        async def lifespan(self):
            with read_only(while_open=breaker):
                yield

    async def both(self):
        return [type(await outcome(each())) for each in (read, write)]

    async with open_system() as system:
        careful, other = await system.spawn(Careful), await system.spawn(Counter)
        await breaker.trip("for the test")
        assert await careful.ask(Counter.do, both) == [str, ReadOnly]
        assert await other.ask(Counter.do, both) == [str, str]
        await anyio.sleep(61)
        write = api.tool(breaker, writes=True)
        assert await careful.ask(Counter.do, both) == [str, str]
        assert (await breaker.status()).state == "closed"


# Baselines.


async def feed(baseline, count, seconds=1, error=None, guards=()):
    for _ in range(count):
        await outcome(Script(error, seconds=seconds).tool(*guards, baseline)())


@pytest.mark.slow
async def test_a_baseline_knows_its_percentiles_from_its_last_calls():
    baseline = Baseline()
    await feed(baseline, 200, seconds=500)
    for number in range(1020):
        await feed(baseline, 1, number % 100 + 1, DOWN if number >= 1000 else None)
    status = await baseline.status()
    assert (status.calls, status.error_rate) == (1020, pytest.approx(20 / 1020))
    assert (status.p50, status.p95, status.p99) == pytest.approx((50, 95, 99))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trouble", "word"), [({"seconds": 4}, "slow"), ({"error": DOWN}, "errors")]
)
async def test_a_break_from_the_baseline_is_one_event_and_so_is_its_end(trouble, word):
    baseline, events = Baseline(), Recorder()
    async with open_system(sinks=[events]):
        await feed(baseline, 500)
        await feed(baseline, 3, **trouble)  # A few bad calls are not an anomaly.
        await feed(baseline, 30)
        await feed(baseline, 20, **trouble)
        assert (await baseline.status()).anomaly == word
        await feed(baseline, 30)
    assert [event.outcome for event in events.of("anomaly")] == [word, "normal"]
    assert events.of("anomaly")[0].detail.startswith("call: ")


async def test_a_break_can_trip_a_breaker_by_what_an_earlier_program_learned():
    store = MemoryStore()
    async with open_system(store=store):
        await feed(Baseline(name="api"), 100)
    async with open_system(store=store):
        breaker = Breaker()
        await feed(Baseline(name="api", trips=breaker), 25, seconds=9, guards=[breaker])
        assert "took 9 s, against a p95 of 1 s" in (await breaker.status()).reason


def test_a_breaker_that_waits_never_deadlocks_with_a_semaphore():
    async def scenario(sim):
        call = Script(DOWN, seconds=1).tool(Breaker(failures=1, when_open="wait"), Semaphore(1))

        async def after(seconds):
            await anyio.sleep(seconds)
            await outcome(call())

        await gather(*(partial(after, seconds) for seconds in (0, 0.5, 0.5, 2, 31)))

    assert explore(scenario, runs=60).schedules > 10


async def test_the_tools_that_a_trial_calls_are_part_of_it():
    await (breaker := Breaker()).trip("for the test")
    await anyio.sleep(31)
    assert await tool(guards=[breaker])(Script().tool(breaker))() == "ok"
    assert (await breaker.status()).state == "closed"


async def test_retries_that_were_told_one_time_wait_for_the_trial():
    api = Script(*[HTTPError(429, retry_after=2)] * 5, seconds=1)
    assert await gather(*[api.tool(Breaker(), retry=Retry(on="rate_limit"))] * 5) == ["ok"] * 5
    assert api.times == [0] * 5 + [3] + [4] * 4


@pytest.mark.real_time
async def test_it_hears_of_a_threads_timeout_while_the_thread_still_hangs():
    breaker, release, slots = Breaker(failures=1), threading.Event(), Semaphore(1)
    with pytest.raises(TimeoutError):
        await tool(guards=[slots, breaker], timeout=0.01)(release.wait)(10)
    assert (await breaker.status()).state == "open"
    release.set()
    async with slots:
        assert (await breaker.status()).failures == 1


async def test_a_lasting_change_stops_tripping_the_breaker():
    breaker = Breaker(when_open="wait")
    baseline = Baseline(trips=breaker)
    await feed(baseline, 100, guards=[breaker])
    await feed(baseline, 60, seconds=9, guards=[breaker])
    with takes(900):
        await feed(baseline, 100, seconds=9, guards=[breaker])
