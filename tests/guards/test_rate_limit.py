import random
from functools import partial

import anyio
import pytest

from actorkit import (
    Breaker,
    BreakerOpen,
    MemoryStore,
    RateLimit,
    Semaphore,
    gather,
    open_system,
    tool,
)
from actorkit.testing import explore
from cast import Counter, Recorder, background, outcome
from services import HTTPError, Script, most_in_a_window
from virtual_time import takes

pytestmark = pytest.mark.anyio


async def test_calls_begin_as_soon_as_their_window_has_room():
    api = Script(seconds=4)
    await gather(*[api.tool(RateLimit(3, per=10))] * 7)
    assert api.times == [0, 0, 0, 10, 10, 10, 20]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
async def test_no_window_holds_more_also_behind_a_semaphore_and_with_cancellations(seed):
    dice, starts = random.Random(seed), []
    guards = [RateLimit(5, per=10), Semaphore(3)]
    dice.shuffle(guards)

    @tool(guards=guards)
    async def call():
        starts.append(anyio.current_time())
        await anyio.sleep(dice.choice([0, 0, 0, 1, 25]))

    async def client():
        await anyio.sleep(dice.uniform(0, 100))
        with anyio.move_on_after(dice.choice([3, 30, 1000])):
            await call()

    await gather(*[client] * 150)
    assert most_in_a_window(starts, 10) == 5


async def test_a_burst_comes_at_once_and_the_rest_evenly():
    api, limit = Script(), RateLimit(1, per=2, burst=3)
    await gather(*[api.tool(limit)] * 5)
    await anyio.sleep(100)
    await gather(*[api.tool(limit)] * 4)
    assert api.times == [0, 0, 0, 2, 4, 104, 104, 104, 106]


async def test_leaving_an_inner_limit_keeps_the_outer_limit_held():
    outer, inner = RateLimit(10, per=60), RateLimit(10, per=60)
    async with outer:
        async with inner:
            pass
        outer.correct(4)
    assert (await outer.status()).available == 6


async def test_a_weight_is_corrected_after_the_call():
    tokens = RateLimit(100, per=60)

    @tool(guards=[tokens.weighted(lambda prompt, used: len(prompt))])
    async def complete(prompt, used):
        tokens.correct(used)

    with takes(0):
        await complete("x" * 90, used=10)
        await complete("x" * 90, used=200)
    with takes(60):
        await complete("x", used=1)
    assert (await tokens.status()).available == 99
    with pytest.raises(ValueError, match="allows 100 at most, so 101 would wait for ever"):
        await complete("x" * 101, used=1)
    with pytest.raises(RuntimeError, match="correct belongs in a tool"):
        tokens.correct(1)


async def test_a_heavy_call_is_not_overtaken_by_light_ones():
    limit, order = RateLimit(10, per=10), []

    async def use(weight):
        async with limit.weighted(weight):
            order.append(weight)

    async with background(use(5), use(10), use(1)):
        assert (await limit.status()).waiting == 2
    assert order == [5, 10, 1]


async def test_turns_of_a_higher_priority_go_first():
    limit, order = RateLimit(1, per=10), []

    async def use(label, actor):
        async with limit:
            order.append(label)

    async with open_system() as system:
        for priority in (0, 1, 9, 5):
            ref = (await system.spawn(Counter)).options(priority=priority)
            await ref.tell(Counter.do, partial(use, priority))
            await anyio.sleep(0.1)
    assert order == [0, 9, 5, 1]


async def test_the_servers_reply_holds_back_every_caller():
    limit, events = RateLimit(100, per=1, name="api"), Recorder()
    api = Script(HTTPError(429, retry_after=61))
    async with open_system(sinks=[events]) as system:
        await outcome(api.tool(limit)())
        status = await limit.status()
        assert (status.available, status.held_until) == (0, pytest.approx(system.now() + 61))
        await gather(*[api.tool(limit)] * 2)
    assert api.times == [0, 61, 61]
    assert [event.outcome for event in events.of("rate_limit")] == ["held"]


async def test_so_does_a_success_that_has_used_up_the_quota():
    limit = RateLimit(100, per=1)
    async with open_system() as system:
        async with limit:
            limit.observe({"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": system.now() + 30})
        with takes(30):
            async with limit:
                limit.observe(
                    {"X-RateLimit-Remaining": "1", "X-RateLimit-Reset": system.now() + 30}
                )
        assert (await limit.status()).held_until is None


async def test_a_hold_can_be_ended_by_hand():
    limit, api = RateLimit(5, per=1), Script(HTTPError(429, retry_after=16 * 86400))
    await outcome(api.tool(limit)())
    async with background(api.tool(limit)()):
        await anyio.sleep(5)
        await limit.reset()
    assert api.times == [0, 5]


async def test_a_call_that_another_guard_refuses_is_not_counted():
    limit, breaker = RateLimit(2, per=60), Breaker()
    await breaker.trip("for the test")
    with pytest.raises(BreakerOpen):
        await Script().tool(limit, breaker)()
    status = await limit.status()
    assert (status.available, status.last_attempt) == (2, None)


@pytest.mark.parametrize("burst", [None, 2])
async def test_a_named_limit_outlasts_its_program_with_both_of_its_times(burst):
    store, api = MemoryStore(), Script(None, ConnectionError(), HTTPError(429, retry_after=500))

    async def program():
        async with open_system(store=store):
            limit = RateLimit(2, per=100, burst=burst, name="api")
            before = await limit.status()
            await outcome(api.tool(limit)())
            return before

    await program()
    await anyio.sleep(1)
    await program()
    status = await program()
    await program()
    assert status.last_attempt - status.last_success == pytest.approx(1)
    third = 50 if burst else 100
    assert api.times == pytest.approx([0, 1, third, third + 500], abs=0.06)


async def test_limits_of_one_name_are_one_limit_in_their_store():
    api = Script()
    async with open_system(store=MemoryStore()):
        await gather(*(api.tool(RateLimit(1, per=10, name="api")) for _ in range(2)))
        kept = RateLimit(1, per=10, name="api")
        await kept.status()
        with pytest.raises(ValueError, match="already in use with other settings"):
            await RateLimit(2, per=10, name="api").status()
    assert api.times == pytest.approx([0, 10], abs=0.06)


@pytest.mark.slow
def test_a_kill_at_any_point_gives_no_call_for_free():
    async def scenario(sim):
        starts = []

        async def program():
            async with open_system(store=sim.store):
                note = tool(guards=[RateLimit(2, per=60, name="api")])(record)
                await gather(note, note)

        async def record():
            starts.append(anyio.current_time())

        with sim.kill_anywhere():
            await program()
        await program()
        assert most_in_a_window(starts, 60) <= 2

    assert explore(scenario, runs=100, jumps=0).points_missed == 0


def test_a_limit_starts_afresh_in_a_new_event_loop():
    limit = RateLimit(1, per=3600)

    async def use():
        with anyio.fail_after(5):
            async with limit:
                return (await limit.status()).available

    assert [anyio.run(use, backend=backend) for backend in ("asyncio", "trio")] == [0, 0]


# Guards for each lent key.


def keyed(keys, errors=None, seconds=0):
    calls, began = [], anyio.current_time()

    @tool(guards=[keys])
    async def call():
        calls.append((keys.current, round(anyio.current_time() - began)))
        await anyio.sleep(seconds)
        if errors and (error := errors.pop(keys.current, None)):
            raise error

    return call, calls


async def test_each_key_has_its_own_limit():
    call, calls = keyed(Semaphore.of(["a", "b"], each=RateLimit(2, per=10)))
    await gather(*[call] * 8)
    assert sorted(calls) == [(key, time) for key in "ab" for time in (0, 0, 10, 10)]


@pytest.mark.parametrize("guard", [RateLimit(100, per=1), Breaker()])
async def test_nobody_waits_for_a_suspended_key_while_another_is_only_busy(guard):
    keys = Semaphore.of(["a", "b"], each=guard)
    call, calls = keyed(keys, {"a": HTTPError(429, retry_after=86400)}, seconds=1)
    await outcome(call())
    await gather(*[call] * 3)
    assert calls == [("a", 0), ("b", 1), ("b", 2), ("b", 3)]
    assert keys.statistics().free == 2


async def test_when_every_key_is_suspended_a_breaker_fails_fast_without_naming_them():
    keys = Semaphore.of(["key-one-1", "key-two-2"], each=Breaker(failures=1), name="keys")
    call, _ = keyed(keys, {"key-one-1": OSError(), "key-two-2": OSError()})
    await outcome(call()), await outcome(call())
    with takes(0), pytest.raises(BreakerOpen, match=r"a breaker of keys\[0\] is open"):
        await call()
    assert [(await breaker.status()).state for (breaker,) in keys.each] == ["open", "open"]


async def test_a_key_keeps_its_stored_state_when_the_list_changes():
    store, found = MemoryStore(), []
    for values in (["a", "b"], ["c", "a"], ["a", "c", "d"]):
        async with open_system(store=store):
            limit = RateLimit(1, per=60, name="api")
            call, calls = keyed(Semaphore.of(values, each=limit.weighted(1)))
            await call()
            found += calls
    assert found == [("a", 0), ("c", 0), ("d", 0)]


async def test_misuse_names_the_mistake():
    for make, text in (
        (lambda: RateLimit(0, per=1), "amount"),
        (lambda: RateLimit(1, per=0), "per"),
        (lambda: RateLimit(1, per=1, burst=0), "burst"),
        (lambda: RateLimit(5, per=1).weighted(0.5), "weight"),
        (lambda: Semaphore.of(["a"], each=Semaphore(1)), "each takes a RateLimit"),
    ):
        with pytest.raises((TypeError, ValueError), match=text):
            make()


async def test_calls_that_were_kept_waiting_with_their_tokens_do_not_all_begin_at_once():
    api, gate = Script(), Semaphore(1)
    call = api.tool(RateLimit(1, per=1, burst=2), gate)
    async with background(Script(seconds=100).tool(gate)(), *(call() for _ in range(30))):
        pass
    assert (len(api.times), most_in_a_window(api.times, 1)) == (30, 2)


async def test_a_heavy_call_is_lent_the_key_that_has_room_for_it():
    keys = Semaphore.of(["a", "b"], each=RateLimit(100, per=60).weighted(lambda weight: weight))
    call = Script().tool(keys)
    with takes(0):
        for weight in (90, 1, 50):
            await call(weight)
