"""Mailboxes, ids and timers that outlive their system."""

from contextlib import asynccontextmanager
from functools import partial

import anyio
import pytest

from actorkit import (
    Actor,
    ActorCrashed,
    ActorStopped,
    DataError,
    Deadlock,
    Interrupted,
    MailboxFull,
    MemoryStore,
    RestartBudget,
    Retention,
    StoreError,
    Topic,
    handler,
    open_system,
    tool,
)
from actorkit.store.memory import MemorySession
from cast import Counter, Declined, Recorder, background, node, outcome
from stored import Clerk, Notes, clerk, deploy, run_for
from virtual_time import settle, takes

pytestmark = pytest.mark.anyio

DAY = 86_400


@pytest.fixture
def store():
    return MemoryStore()


async def test_the_scratchpad_outlives_the_system(store):
    for expected in (2, 4, 6):
        async with deploy(store) as (_, ref):
            assert await ref.ask(Clerk.add, 2) == expected


async def test_queued_messages_and_the_unfinished_turn_come_back_in_order(store):
    async with deploy(store) as (system, ref):
        await ref.tell(Clerk.note, "running", seconds=5)
        await anyio.sleep(1)
        await ref.tell(Clerk.note, "low")
        await ref.options(priority=5).tell(Clerk.note, "high")
        await ref.tell(Clerk.note, "last")
    assert system.dead_letters == []
    assert await run_for(6, store, None) == ["running", "high", "low", "last"]


async def test_a_backlog_and_new_work_in_the_first_tick_each_run_once(store):
    async with deploy(store) as (_, ref):
        await ref.tell(Clerk.note, "slow", seconds=1)
        for number in range(20):
            await ref.tell(Clerk.note, number)
    async with open_system(store=store) as system:
        ref = await clerk(system, capacity=3)
        await ref.ask(Clerk.note, "new")
        assert await ref.ask(Clerk.seen) == ["slow", *range(20), "new"]


async def test_leaving_normally_handles_the_stored_backlog(store):
    async with deploy(store) as (_, ref):
        await ref.tell(Clerk.note, "late", seconds=3)
    async with open_system(store=store) as system:
        await clerk(system)
    assert await run_for(0, store, None) == ["late"]


async def test_a_repeated_id_is_one_message_also_in_a_later_system(store):
    for _ in range(2):
        async with deploy(store) as (_, ref):
            once = ref.options(message_id="charge-17")
            await once.tell(Clerk.add, 5)
            await once.tell(Clerk.add, 5)
            assert await once.ask(Clerk.add, 5) == 5
            assert await ref.ask(Clerk.total) == 5


async def test_concurrent_sends_with_one_id_are_one_message(store):
    async with deploy(store) as (_, ref):
        once = ref.options(message_id="x")
        async with anyio.create_task_group() as tasks:
            for _ in range(10):
                tasks.start_soon(once.tell, Clerk.add, 1)
                tasks.start_soon(once.ask, Clerk.add, 1)
        assert await ref.ask(Clerk.add, 0) == 1


async def test_an_id_cannot_serve_two_handlers(store):
    async with deploy(store) as (_, ref):
        await ref.options(message_id="x").ask(Clerk.add, 1)
        with pytest.raises(ValueError, match="'x' was already used for add"):
            await ref.options(message_id="x").tell(Clerk.note, 1)


@pytest.mark.parametrize(
    ("retention", "kept"), [(Retention(), DAY), (Retention(message_ids=90), 90)]
)
async def test_ids_are_remembered_for_their_retention(store, retention, kept):
    async with deploy(store, retention=retention) as (_, ref):
        once = ref.options(message_id="x")
        await once.ask(Clerk.add, 1)
        for seconds, total in ((kept - 1, 1), (100, 2)):
            await anyio.sleep(seconds)
            await ref.ask(Clerk.add, 0)
            await settle()
            assert await once.ask(Clerk.add, 1) == total


async def test_a_cancelled_ask_goes_on_and_its_reply_can_be_fetched(store):
    async with deploy(store) as (_, ref):
        once = ref.options(message_id="x")
        with anyio.move_on_after(1):
            await once.ask(Clerk.note, "kept", seconds=10)
        with takes(9):
            assert await once.ask(Clerk.note, "kept", seconds=10) == "kept"
        assert await ref.ask(Clerk.seen) == ["kept"]


async def test_a_stored_error_is_raised_again_as_its_type(store):
    async def decline(self):
        raise Declined("no funds", 42)

    async def crash(self):
        raise KeyError("oops")

    for script, id in ((decline, "a"), (crash, "b")):
        async with deploy(store, script) as (_, ref):
            await outcome(ref.options(message_id=id).ask(Clerk.work))
    async with deploy(store, None) as (_, ref):
        with pytest.raises(Declined) as declined:
            await ref.options(message_id="a").ask(Clerk.work)
        with pytest.raises(ActorCrashed, match="clerk crashed in work") as crashed:
            await ref.options(message_id="b").ask(Clerk.work)
    assert declined.value.args == ("no funds", 42)
    assert repr(crashed.value.__cause__) == "KeyError('oops')"


async def test_a_delayed_message_falls_due_on_time_in_a_later_system(store):
    async with deploy(store) as (system, ref):
        await ref.options(delay=3 * DAY).tell(Clerk.note, "later")
        await ref.options(delay=60).tell(Clerk.note, "missed")
    assert system.dead_letters == []
    await anyio.sleep(DAY)
    assert await run_for(2 * DAY - 1, store, None) == ["missed"]
    assert await run_for(2, store, None) == ["missed", "later"]


async def test_a_timer_can_be_cancelled_permanently(store):
    async with deploy(store) as (_, ref):
        await ref.options(delay=60, message_id="timer").tell(Clerk.note, "rang")
    async with deploy(store) as (_, ref):
        assert await ref.interrupt("timer")
    assert await run_for(100, store, None) == []


async def test_a_turn_that_crashed_or_was_interrupted_does_not_run_again(store):
    runs = []

    async def script(self, crash):
        runs.append(crash)
        await anyio.sleep(0 if crash else 100)
        raise KeyError

    async with deploy(store, script) as (_, ref):
        await ref.tell(Clerk.work, True)
        async with background(ref.options(message_id="x").ask(Clerk.work, False)) as asked:
            await anyio.sleep(1)
            assert await ref.interrupt()
    assert isinstance(asked[0], Interrupted)
    await run_for(200, store, script)
    assert runs == [True, False]


async def test_what_an_interrupted_turn_commits_is_stored_when_interrupt_returns(store):
    class Writer(Actor[Notes]):
        @handler(interrupted="commit")
        async def write(self):
            self.scratchpad.total += 1
            await anyio.sleep(100)

    async with open_system(store=store, drain=0) as system:
        ref = await system.spawn(Writer, name="clerk", durable=True)
        await ref.tell(Writer.write)
        await settle()
        await ref.interrupt()
        assert (await ref.checkpoints())[-1].scratchpad.total == 1
    async with deploy(store) as (_, ref):
        assert await ref.ask(Clerk.add, 0) == 1


async def test_after_a_siblings_crash_the_turn_runs_again(store):
    async with open_system(store=store) as system:
        team = await system.supervisor("team", strategy="one_for_all")
        ref, sibling = await clerk(team), await team.spawn(Counter)
        asking = ref.options(message_id="x").ask(Clerk.note, "once", seconds=5)
        async with background(asking) as asked:
            await sibling.tell(Counter.add, "not a number")
        assert isinstance(asked[0], ActorStopped)
        assert await ref.options(message_id="x").ask(Clerk.note, "once", seconds=5) == "once"
        assert await ref.ask(Clerk.seen) == ["once"]


async def test_giving_up_on_an_actor_keeps_its_messages(store):
    async def crash(self):
        await anyio.sleep(1)
        raise KeyError

    async with deploy(store, crash, budget=RestartBudget(restarts=0)) as (system, ref):
        await ref.tell(Clerk.work)
        await ref.tell(Clerk.note, "kept")
        await ref.join()
        with pytest.raises(ActorStopped):
            await ref.tell(Clerk.note, "refused")
        ref = await clerk(system)
        await settle()
        assert await ref.ask(Clerk.seen) == ["kept"]


async def test_an_ask_without_an_id_that_fails_with_a_stop_never_runs(store):
    async with deploy(store) as (_, ref):
        await ref.tell(Clerk.note, "told", seconds=5)
        async with background(ref.ask(Clerk.note, "stale")) as asked:
            await ref.stop()
    assert isinstance(asked[0], ActorStopped)
    assert await run_for(10, store, None) == ["told"]


async def test_a_full_mailbox_stores_nothing_for_a_sender_that_is_refused_or_gives_up(store):
    for overflow in ("reject", "wait"):
        async with open_system(store=store, drain=0) as system:
            ref = await clerk(system, name=overflow, capacity=1, overflow=overflow)
            await ref.tell(Clerk.note, 1, seconds=5)
            await ref.tell(Clerk.note, 2)
            with pytest.raises((MailboxFull, TimeoutError)), anyio.fail_after(1):
                await ref.tell(Clerk.note, 3)
        async with open_system(store=store) as system:
            ref = await clerk(system, name=overflow)
            await anyio.sleep(10)
            assert await ref.ask(Clerk.seen) == [1, 2]


async def test_an_ask_that_deadlocks_is_withdrawn(store):
    async def ask_itself(self):
        return await self.ref.ask(Clerk.work)

    async with deploy(store, ask_itself) as (system, ref):
        with pytest.raises(Deadlock):
            await ref.ask(Clerk.work)
        assert await ref.ask(Clerk.add, 1) == 1
        assert system.dead_letters == []


async def test_the_trace_and_session_go_on_after_a_restart(store):
    async def pass_on(self):
        await self.ref.options(delay=10).tell(Clerk.add, 1)

    before, after = Recorder(), Recorder()
    async with deploy(store, pass_on, sinks=[before]) as (_, ref):
        await ref.options(session="s1").ask(Clerk.work)
    async with deploy(store, sinks=[after]):
        await anyio.sleep(20)
    (first,), (second,) = before.of("turn"), after.of("turn")
    assert (second.run, second.session, second.cause) == (first.run, "s1", first.turn)


async def test_what_the_lifespan_and_the_first_scratchpad_hold_is_stored(store):
    class Counting(Clerk):
        @asynccontextmanager
        async def lifespan(self):
            self.scratchpad.total += 1
            yield

    for lives in (1, 2, 3):
        async with open_system(store=store) as system:
            ref = await system.spawn(Counting, name="clerk", durable=True)
            assert await ref.ask(Clerk.total) == lives


async def test_a_topic_reaches_durable_subscribers(store):
    topic = Topic(int)
    async with deploy(store) as (_, ref):
        topic.subscribe(ref, Clerk.add)
        await ref.tell(Clerk.note, "busy", seconds=5)
        await topic.publish(7)
    async with deploy(store) as (_, ref):
        assert await ref.ask(Clerk.add, 0) == 7


async def test_erasing_an_actor_lets_its_name_start_afresh(store):
    async with deploy(store) as (system, ref):
        await ref.options(message_id="x").ask(Clerk.add, 5)
        await ref.options(delay=5).tell(Clerk.add, 100)
        with pytest.raises(ValueError, match="clerk is running"):
            await system.erase(ref.path)
        await ref.stop()
        await system.erase(ref.path)
        await clerk(system)
        await anyio.sleep(10)
        assert await ref.options(message_id="x").ask(Clerk.add, 1) == 1


async def test_misuse_names_the_mistake(store):
    async with open_system() as system:
        with pytest.raises(ValueError, match=r"needs a store: write open_system\(store="):
            await clerk(system)
    async with deploy(store) as (system, ref):
        with pytest.raises(ValueError, match="a durable Clerk needs a name"):
            await system.spawn(Clerk, durable=True)
        with pytest.raises(ValueError, match="drops no message"):
            await clerk(system, name="other", overflow="drop_oldest")
        with pytest.raises(ValueError, match="already exists"):
            await clerk(system)
        for send in (ref.tell, ref.ask):
            with pytest.raises(DataError, match=r"clerk\.note: value is of type partial"):
                await send(Clerk.note, partial(print))
        assert await ref.ask(Clerk.add, 1) == 1
    with pytest.raises(TypeError, match="store takes a path"):
        open_system(store=MemoryStore)


async def test_a_tell_with_the_id_of_an_ask_that_deadlocked_is_handled(store):
    async def script(self):
        with pytest.raises(Deadlock):
            await self.ref.options(message_id="x").ask(Clerk.add, 1)
        await self.ref.options(message_id="x").tell(Clerk.add, 1)

    async with deploy(store, script) as (_, ref):
        await ref.ask(Clerk.work)
        assert await ref.ask(Clerk.add, 0) == 1


async def test_a_clean_up_can_ask_a_durable_actor_whose_tool_fails(store):
    answers = []

    async def script(self):
        return str(await outcome(tool(partial(anyio.sleep, "no number"))()))

    class Leaving(Actor):
        @asynccontextmanager
        async def lifespan(self):
            yield
            answers.append(await self.system.lookup(Clerk, "clerk").ask(Clerk.work))

    with takes(0):
        async with deploy(store, script) as (system, _):
            await system.spawn(Leaving)
    assert len(answers) == 1


async def test_a_long_outage_of_the_store_costs_no_restart(store, monkeypatch):
    effects, commit = [], MemorySession.commit

    async def full(self, changes):
        raise StoreError("the disk is full")

    async def script(self):
        await anyio.sleep(1)
        await tool(partial(anyio.sleep, 0))()
        effects.append("done")

    async with deploy(store, script) as (system, ref):
        await ref.tell(Clerk.work)
        monkeypatch.setattr(MemorySession, "commit", full)
        await anyio.sleep(600)
        monkeypatch.setattr(MemorySession, "commit", commit)
        await anyio.sleep(4)
        assert (effects, node(system, "clerk").restarts) == (["done"], 0)
