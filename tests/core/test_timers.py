"""`options(timer=..., every=...)` and `cancel_timer`."""

import re
import time
from contextlib import asynccontextmanager
from datetime import datetime
from functools import partial

import anyio
import pytest

from actorkit import (
    Actor,
    ActorStopped,
    DataError,
    MailboxFull,
    MemoryStore,
    Pool,
    StoreError,
    gather,
    handler,
    open_system,
    query,
)
from actorkit.testing import explore
from actorkit.trace import open_trace, replay
from stored import FailingStore
from virtual_time import settle

pytestmark = pytest.mark.anyio


class Poller(Actor[list[tuple[str, float]]]):
    is_open = False

    @handler
    async def poll(self, label: str = "", seconds: float = 0) -> None:
        self.scratchpad.append((label, round(anyio.current_time(), 3)))
        await anyio.sleep(seconds)

    @handler
    async def block(self, seconds: float) -> None:
        await anyio.sleep(seconds)

    @handler
    async def fail(self, attempts: list[int]) -> None:
        attempts.append(1)
        raise LookupError(f"attempts: {attempts}")

    @handler
    async def count_down(self, left: int) -> None:
        await self.poll(str(left))
        if left:
            await self.ref.options(timer="t", delay=1, every=100).tell(Poller.count_down, left - 1)
        else:
            await self.ref.cancel_timer("t")

    @handler(when=lambda self: any(label == "open" for label, _ in self.scratchpad))
    async def poll_when_open(self) -> None:
        await self.poll("held")

    @query
    def polls(self) -> list[tuple[str, float]]:
        return self.scratchpad


class SelfStarter(Poller):
    def __init__(self, every=5):
        self.every = every

    @asynccontextmanager
    async def lifespan(self):
        await self.ref.options(timer="poll", delay=self.every, every=self.every).tell(Poller.poll)
        yield


@pytest.fixture(params=["plain", "durable"])
async def poller(request):
    async with open_system(store=MemoryStore()) as system:
        durable = request.param == "durable"
        yield system, await system.spawn(Poller, name="p", capacity=2, durable=durable)


async def times(ref, since):
    return [round(at - since, 2) for _, at in await ref.ask(Poller.polls)]


async def labels(ref):
    return [label for label, _ in await ref.ask(Poller.polls)]


async def test_a_slow_handler_causes_no_drift(poller):
    (_, ref), start = poller, anyio.current_time()
    await ref.options(timer="t", delay=1, every=5).tell(Poller.poll, seconds=2)
    await anyio.sleep(20)
    assert await times(ref, start) == [1, 6, 11, 16]


async def test_without_a_delay_the_first_tick_keeps_its_place_in_the_mailbox(poller):
    _, ref = poller
    await ref.options(timer="t", every=5).tell(Poller.poll, "tick")
    await ref.ask(Poller.poll, "ask")
    assert await labels(ref) == ["tick", "ask"]


async def test_ticks_that_find_the_previous_one_queued_are_merged(poller):
    (_, ref), start = poller, anyio.current_time()
    await ref.options(timer="t", delay=5, every=5).tell(Poller.poll)
    await ref.ask(Poller.block, 17)
    await anyio.sleep(9)
    assert await times(ref, start) == [17, 20, 25]


async def test_ticks_that_are_missed_during_a_tick_become_one(poller):
    (_, ref), start = poller, anyio.current_time()
    await ref.options(timer="t", every=5).tell(Poller.poll, seconds=12)
    await anyio.sleep(37)
    assert await times(ref, start) == [0, 12, 24]


async def test_setting_a_timer_again_replaces_it_and_its_queued_tick(poller):
    _, ref = poller
    await ref.tell(Poller.block, 10)
    await ref.options(timer="t", delay=1, every=1).tell(Poller.poll, "old")
    await ref.options(timer="other", delay=2).tell(Poller.poll, "other")
    await anyio.sleep(5)
    await ref.options(timer="t", delay=20).tell(Poller.poll, "new")
    await anyio.sleep(100)
    assert await labels(ref) == ["other", "new"]


async def test_concurrent_settings_leave_one_timer(poller):
    _, ref = poller
    timer = ref.options(timer="t", delay=5, every=5)
    await gather(*(partial(timer.tell, Poller.poll) for _ in range(10)))
    await anyio.sleep(11)
    assert len(await labels(ref)) == 2


async def test_cancelling_removes_a_queued_tick_and_ignores_an_unknown_name(poller):
    system, ref = poller
    await ref.tell(Poller.block, 10)
    await ref.options(timer="t", delay=1, every=1).tell(Poller.poll)
    await anyio.sleep(5)
    await ref.cancel_timer("t")
    await ref.cancel_timer("unknown")
    await anyio.sleep(100)
    assert (await labels(ref), len(await ref.checkpoints()), system.dead_letters) == ([], 2, [])


async def test_a_tick_can_replace_and_cancel_its_own_timer(poller):
    _, ref = poller
    await ref.tell(Poller.count_down, 3)
    await anyio.sleep(1000)
    assert await labels(ref) == ["3", "2", "1", "0"]


async def test_a_timer_outlives_a_crash_and_each_tick_gets_the_original_arguments(poller):
    system, ref = poller
    await ref.options(timer="t", delay=100, every=100).tell(Poller.fail, [])
    await anyio.sleep(350)
    assert [str(each.error) for each in system.dead_letters] == ["attempts: [1]"] * 3
    await ref.cancel_timer("t")
    await system.retry(system.dead_letters[0].id)
    await anyio.sleep(1000)
    assert len(system.dead_letters) == 3


async def test_a_tick_needs_no_room_in_the_mailbox(poller):
    _, ref = poller
    for _ in range(3):
        await ref.tell(Poller.block, 10)
    with anyio.fail_after(1):
        await ref.options(timer="t").tell(Poller.poll, "at once")
        await ref.options(timer="u", delay=1).tell(Poller.poll, "later")
    await anyio.sleep(31)
    assert await labels(ref) == ["at once", "later"]


async def test_a_timer_goes_on_after_a_full_mailbox_has_dropped_its_tick():
    async with open_system() as system:
        ref = await system.spawn(Poller, capacity=1, overflow="drop_oldest")
        start = anyio.current_time()
        await ref.tell(Poller.block, 12)
        await settle()
        await ref.options(timer="t", delay=1, every=5).tell(Poller.poll)
        await anyio.sleep(11.5)
        await ref.tell(Poller.block, 0)
        await anyio.sleep(10)
        assert await times(ref, start) == [16, 21]


async def test_a_held_tick_is_not_multiplied(poller):
    _, ref = poller
    await ref.options(timer="t", delay=10, every=10).tell(Poller.poll_when_open)
    await anyio.sleep(95)
    await ref.tell(Poller.poll, "open")
    await anyio.sleep(1)
    assert await labels(ref) == ["open", "held"]


@pytest.mark.parametrize("durable", [False, True])
async def test_a_busy_timer_neither_delays_closing_nor_leaves_a_dead_letter(durable):
    async with open_system(store=MemoryStore()) as system:
        ref = await system.spawn(Poller, name="p", durable=durable)
        await ref.options(timer="t", every=1).tell(Poller.poll, seconds=2)
        await ref.options(timer="u", delay=1000).tell(Poller.poll)
        await anyio.sleep(5)
        start = anyio.current_time()
    assert anyio.current_time() - start < 3
    assert [each for each in system.dead_letters if "cut off" not in str(each.error)] == []


async def test_a_pool_has_one_timer_for_all_its_workers():
    async with open_system() as system:
        pool = await Pool(SelfStarter, workers=3).start(system)
        assert str(system.tree()).count("UTC and every 5 s") == 1
        await pool.stop()
        with pytest.raises(ActorStopped):
            await pool.cancel_timer("poll")


async def test_a_timer_that_each_start_of_the_program_sets_is_not_multiplied():
    store = MemoryStore()
    for _ in range(3):
        async with open_system(store=store) as system:
            ref = await system.spawn(SelfStarter, name="p", durable=True)
            await anyio.sleep(11)
            count = len(await labels(ref))
    assert count == 6


async def test_a_stored_timer_keeps_its_schedule_and_merges_what_it_missed():
    store, start = MemoryStore(), anyio.current_time()
    async with open_system(store=store) as system:
        ref = await system.spawn(Poller, name="p", durable=True)
        await ref.options(timer="t", delay=10, every=10).tell(Poller.poll)
        await anyio.sleep(15)
    await anyio.sleep(40)
    async with open_system(store=store) as system:
        ref = await system.spawn(Poller, name="p", durable=True)
        await anyio.sleep(16)
        assert await times(ref, start) == [10, 55, 60, 70]
        await ref.cancel_timer("t")
    async with open_system(store=store) as system:
        ref = await system.spawn(Poller, name="p", durable=True)
        await anyio.sleep(100)
        assert len(await labels(ref)) == 4


async def test_a_members_lifespan_does_not_postpone_the_tick_that_wakes_it():
    starts = []

    def make():
        starts.append(1)
        return SelfStarter(every=3600)

    async with open_system(store=MemoryStore()) as system:
        ref, start = (await system.family(make, name="pollers"))["a"], anyio.current_time()
        await ref.ask(Poller.block, 0)
        await anyio.sleep(1800)
        await ref.ask(Poller.block, 0)
        await anyio.sleep(5410)
        assert (await times(ref, start), len(starts)) == ([3600, 7200], 4)


async def test_a_setting_that_cannot_be_stored_leaves_the_old_timer():
    store = FailingStore()
    async with open_system(store=store) as system:
        ref = await system.spawn(Poller, name="p", durable=True)
        await ref.options(timer="t", delay=5, every=5).tell(Poller.poll, "old")
        store.failing = True
        with pytest.raises(StoreError):
            await ref.options(timer="t", delay=1).tell(Poller.poll, "new")
        with pytest.raises(StoreError):
            await ref.cancel_timer("t")
        store.failing = False
        await anyio.sleep(11)
        assert await labels(ref) == ["old", "old"]


async def test_each_tick_is_a_run_of_its_own_and_a_setting_replays():
    class Changed(Poller):
        @handler
        async def count_down(self, left: int) -> None:
            await self.poll(str(left))
            await self.ref.options(timer="t", delay=1, every=7).tell(Poller.count_down, left - 1)

    async with open_system(store=MemoryStore()) as system:
        ref = await system.spawn(Poller, name="p", durable=True)
        await ref.options(timer="u", delay=10, every=10, session="s").tell(Poller.poll)
        await ref.ask(Poller.count_down, 1)
        await anyio.sleep(35)
        async with open_trace(system) as trace:
            runs = await trace.runs()
            ticks = [each for each in runs if each.name == "poll"]
            assert [each.session for each in ticks] == ["s"] * 3
            assert (await trace.spans(ticks[0].id))[0].detail == {"timer": "u"}
            recording = await trace.recording(next(it.id for it in runs if it.name == "count_down"))
    assert (await replay(recording, {"p": Poller})).difference is None
    assert "every=7, not 100" in str((await replay(recording, {"p": Changed})).difference)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"every": 5}, "every needs a name"),
        ({"timer": "t", "every": 0}, "every"),
        ({"timer": "t", "every": float("inf")}, "finite"),
        ({"timer": "t", "every": 10**400}, "finite"),
        ({"timer": "t", "every": 1e-320}, "at least 0.001"),
        ({"timer": "t", "message_id": "m"}, "takes no message_id"),
        ({"timer": ""}, "a timer's name"),
        ({"timer": "$watch p"}, "a timer's name"),
        ({"timer": "a\nb"}, "a timer's name"),
        ({"timer": 5}, "must be text"),
    ],
)
async def test_invalid_options_are_refused(poller, options, text):
    with pytest.raises((TypeError, ValueError), match=text):
        poller[1].options(**options)


async def test_a_timer_cannot_be_asked(poller):
    with pytest.raises(TypeError, match="set it with tell"):
        await poller[1].options(timer="t").ask(Poller.poll)


class Metronome(Actor[int]):
    @handler
    async def start(self) -> None:
        await self.ref.options(timer="beat", delay=99, every=99).tell(Metronome.beat, 1000)
        await self.ref.options(timer="beat", delay=10, every=10).tell(Metronome.beat, 1)

    @handler
    async def beat(self, amount: int) -> None:
        self.scratchpad += amount
        if self.scratchpad == 3:
            await self.ref.cancel_timer("beat")

    @query
    def beats(self) -> int:
        return self.scratchpad


@pytest.mark.slow
def test_a_timer_is_neither_lost_nor_doubled_by_a_kill():
    async def scenario(sim):
        async def program():
            async with open_system(store=sim.store) as system:
                ref = (await system.family(Metronome, name="m", idle=3))["a"]
                await ref.options(message_id="start").ask(Metronome.start)
                await anyio.sleep(200)
                return await ref.ask(Metronome.beats)

        with sim.kill_anywhere():
            await program()
        assert await program() == 3

    explore(scenario, runs=300)


@pytest.mark.slow
def test_a_members_killed_turn_that_had_cancelled_its_last_timer_resumes_by_itself():
    async def scenario(sim):
        steps = []

        class Finisher(Poller):
            @handler
            async def finish(self) -> None:
                await self.ref.cancel_timer("t")
                steps.append("began")
                await anyio.sleep(5)
                steps.append("finished")

        with sim.kill_anywhere():
            async with open_system(store=sim.store) as system:
                member = (await system.family(Finisher, name="f"))["a"]
                await member.options(timer="t", delay=9999).tell(Poller.poll)
                await member.options(message_id="once").ask(Finisher.finish)
        async with open_system(store=sim.store) as system:
            await system.family(Finisher, name="f")
            await anyio.sleep(1000)
        assert not steps or steps[-1] == "finished"

    assert explore(scenario, runs=150).points_missed == 0


async def test_a_timer_whose_handler_was_renamed_needs_an_alias_until_it_is_set_again():
    class Old(Actor[int]):
        @handler
        async def poll(self) -> None: ...

    class New(Actor[int]):
        @handler
        async def refresh(self) -> None: ...

    class Aliased(New):
        poll = New.refresh

    async with open_system(store=MemoryStore()) as system:
        ref = await system.spawn(Old, name="p", durable=True)
        await ref.options(timer="t", delay=5, every=5).tell(Old.poll)
        await ref.stop()
        with pytest.raises(DataError, match=r"timer 't' tells poll.* `poll = <the new handler>`"):
            await system.spawn(New, name="p", durable=True)
        ref = await system.spawn(Aliased, name="p", durable=True)
        await ref.options(timer="t", delay=5, every=5).tell(New.refresh)
        await ref.stop()
        await system.spawn(New, name="p", durable=True)


async def test_a_pools_missed_tick_is_merged_whatever_the_other_workers_do():
    began, ticks = anyio.current_time(), []

    class Slow(Poller):
        @handler
        async def tick(self) -> None:
            ticks.append(round(anyio.current_time() - began))
            await anyio.sleep(25 if len(ticks) == 1 else 0)

    async with open_system() as system:
        pool = await Pool(Slow, workers=2).start(system)
        await pool.options(timer="t", every=10).tell(Slow.tick)
        await pool.options(delay=22).tell(Poller.poll)
        await anyio.sleep(37)
    assert ticks == [0, 25, 30]


async def test_the_tree_says_when_timers_are_due_and_a_rollback_keeps_them(poller):
    system, ref = poller
    await ref.ask(Poller.poll)
    await ref.options(timer="t", delay=86_400).tell(Poller.poll)
    await ref.rollback((await ref.checkpoints())[0].id)
    due = re.search(r'has the timer "t", which tells poll at (.*) UTC', str(system.tree()))[1]
    assert datetime.fromisoformat(f"{due}Z").timestamp() == pytest.approx(
        time.time() + 86_400, abs=60
    )
    for number in range(20):
        await ref.options(timer=str(number), delay=5).tell(Poller.poll)
    assert "has more timers or watches" in str(system.tree())


@pytest.mark.slow
async def test_an_actor_has_at_most_100_000_timers():
    async with open_system() as system:
        ref = await system.spawn(Poller)
        with pytest.raises(MailboxFull, match="already has 100,000 timers"):
            for number in range(100_001):
                await ref.options(timer=str(number), delay=5).tell(Poller.poll)
        assert number == 100_000
        await ref.options(timer="0", delay=9).tell(Poller.poll)
