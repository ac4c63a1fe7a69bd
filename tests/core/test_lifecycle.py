import gc
import weakref
from contextlib import asynccontextmanager, suppress
from functools import partial

import anyio
import pytest

from actorkit import ActorCrashed, ActorStopped, GaveUp, RestartBudget, open_system
from cast import Counter, Logged, background, node, outcome, paths
from virtual_time import settle, takes

pytestmark = pytest.mark.anyio


async def crash(ref):
    with pytest.raises(ActorCrashed):
        await ref.ask(Counter.add_and_raise, 0, KeyError())
    await settle()


class Boss(Logged):
    @asynccontextmanager
    async def lifespan(self):
        async with super().lifespan():
            for name in "ab":
                await self.spawn(partial(Logged, self.log, self.clean_up), name=name)
            yield


class Hooked(Counter):
    def __init__(self, before=None, after=None):
        self.before, self.after = before, after

    @asynccontextmanager
    async def lifespan(self):
        if self.before:
            await self.before(self)
        yield
        if self.after:
            await self.after(self)


async def fail(self):
    raise KeyError("from the lifespan")


async def test_the_lifespan_and_the_turns_share_one_task():
    tasks = []

    async def record(self):
        tasks.append(anyio.get_current_task().id)

    async with open_system() as system:
        actor = await system.spawn(partial(Hooked, record, record))
        assert len(tasks) == 1
        await actor.ask(Counter.do, record)
    assert len(tasks) == 3
    assert len(set(tasks)) == 1


async def test_spawn_raises_the_lifespans_error_and_keeps_nothing():
    log = []

    async def spawn_then_fail(self):
        await self.spawn(partial(Logged, log), name="child")
        await fail(self)

    async with open_system() as system:
        with pytest.raises(KeyError, match="from the lifespan"):
            await system.spawn(partial(Hooked, spawn_then_fail), name="a")
        assert (paths(system), log) == ([], ["+child", "-child"])
        await system.spawn(Counter, name="a")


async def test_what_the_lifespan_writes_is_committed():
    async with open_system() as system:
        actor = await system.spawn(partial(Hooked, lambda self: self.add(7)))
        assert await actor.ask(Counter.total) == 7


@pytest.mark.parametrize("ending", ["stop", "crash", "cancel", "error"])
async def test_the_clean_up_runs_and_can_await(ending):
    log = []
    with takes(2), anyio.CancelScope() as scope, suppress(ValueError):
        async with open_system() as system:
            actor = await system.spawn(partial(Logged, log, 2), name="a", restart="temporary")
            if ending == "stop":
                await actor.stop()
                assert log == ["+a", "-a"]
            elif ending == "crash":
                await crash(actor)
                await actor.join()
            elif ending == "cancel":
                scope.cancel()
                await anyio.sleep_forever()
            else:
                raise ValueError
    assert log == ["+a", "-a"]


@pytest.mark.parametrize("ending", ["stop", "crash"])
async def test_a_clean_up_that_never_returns_is_cut_off_and_named(ending, caplog):
    async with open_system() as system:
        actor = await system.spawn(
            partial(Logged, [], 999), name="a", restart="temporary", shutdown=3
        )
        with takes(3):
            await (actor.stop() if ending == "stop" else crash(actor))
            await actor.join()
    assert "a did not stop within 3 s" in caplog.text
    assert ("a crashed" in caplog.text) == (ending == "crash")


async def test_a_crash_and_a_failing_clean_up_are_both_reported(caplog):
    async with open_system() as system:
        actor = await system.spawn(partial(Hooked, None, fail), restart="temporary")
        await crash(actor)
    assert "from the lifespan" in caplog.text
    assert "in add_and_raise" in caplog.text


async def test_a_slow_clean_up_does_not_hide_a_crash_loop():
    with pytest.raises(GaveUp):
        async with open_system(budget=RestartBudget(3, within=5), exhausted="escalate") as system:
            actor = await system.spawn(partial(Logged, [], 3))
            for _ in range(4):
                await crash(actor)
            await anyio.sleep(100)


async def test_a_failure_in_the_lifespans_task_group_is_a_crash():
    class Listener(Counter):
        @asynccontextmanager
        async def lifespan(self):
            async with anyio.create_task_group() as self.tasks:
                yield
                self.tasks.cancel_scope.cancel()

    async def start_a_failing_task(self):
        self.tasks.start_soon(fail, self)
        await self.add_slowly(1, 5)

    async with open_system() as system:
        actor = await system.spawn(Listener, name="a")
        with pytest.raises(ActorStopped):
            await actor.ask(Counter.do, start_a_failing_task)
        assert await actor.ask(Counter.add, 0) == 0
        assert node(system, "a").restarts == 1


async def test_children_stop_first_also_at_a_restart_and_their_refs_stay_good():
    log = []
    async with open_system() as system:
        boss = await system.spawn(partial(Boss, log), name="boss")
        child = system.lookup(Counter, "boss/a")
        assert await child.ask(Counter.add, 1) == 1
        log.clear()
        await crash(boss)
        assert log == ["-b", "-a", "-boss", "+boss", "+a", "+b"]
        assert await child.ask(Counter.add, 1) == 1


async def test_each_child_and_the_parent_get_their_own_time_to_stop():
    log = []
    with takes(12):
        async with open_system() as system:
            await system.spawn(partial(Boss, log, 4), name="boss")
    assert log[3:] == ["-b", "-a", "-boss"]


async def test_a_child_that_spends_its_budget_crashes_its_parent():
    async with open_system() as system:
        await system.spawn(partial(Boss, []), name="boss")
        for _ in range(6):
            await crash(system.lookup(Counter, "boss/a"))
        assert node(system, "boss").restarts == 1


async def test_giving_up_on_one_actor_never_ends_the_program(caplog):
    async with open_system(budget=RestartBudget(0)) as system:
        bad, good = await system.spawn(Counter, name="bad"), await system.spawn(Counter)
        await bad.tell(Counter.note, "busy", 1)
        await bad.tell(Counter.add_and_raise, 0, KeyError())
        with pytest.raises(ActorStopped):
            await bad.ask(Counter.add, 1)
        assert await good.ask(Counter.add, 1) == 1
    assert "gave up on bad" in caplog.text


async def test_a_restarted_supervisor_keeps_its_actors_state_and_queues():
    async with open_system() as system:
        team = await system.supervisor("team", budget=RestartBudget(0))
        writer = await team.spawn(Counter, name="writer")
        await writer.tell(Counter.add, 1)
        await writer.tell(Counter.add_and_raise, 5, KeyError())
        assert await writer.ask(Counter.add, 1) == 2
        assert (writer.path, node(system, "team").restarts) == ("team/writer", 1)


async def test_a_ref_reaches_whoever_has_its_path_and_nothing_stale_does():
    async with open_system() as system:
        old = await system.spawn(Counter, name="a")
        async with background(old.ask(Counter.add_slowly, 5, 9), old.ask(Counter.add, 5)) as got:
            await old.stop()
        new = await system.spawn(Counter, name="a")
        assert new == old == system.lookup(Counter, "a")
        assert await old.ask(Counter.add, 1) == 1
        assert [type(each) for each in got] == [ActorStopped] * 2


async def test_generated_names_are_never_reused():
    async with open_system() as system:
        first = await system.spawn(Counter)
        await first.stop()
        assert (await system.spawn(Counter)).path != first.path
        assert isinstance(await outcome(first.ask(Counter.add, 1)), ActorStopped)


async def test_an_actor_that_stops_itself_finishes_its_turn():
    async def quit(self):
        await self.ref.stop()
        await anyio.sleep(1)
        return "bye"

    async with open_system() as system:
        actor = await system.spawn(Counter, restart="permanent")
        assert await actor.ask(Counter.do, quit) == "bye"
        await actor.join()
        early = await system.spawn(partial(Hooked, quit, quit))
        await early.join()
        assert paths(system) == []


async def test_a_child_can_stop_its_parent():
    async with open_system() as system:
        boss = await system.spawn(partial(Boss, []), name="boss")
        await system.lookup(Counter, "boss/a").tell(Counter.do, lambda self: boss.stop())
        with takes(0):
            await system.join()


async def test_a_lifespan_may_ask_an_actor_that_spawns_a_sibling():
    async with open_system() as system:
        helper = await system.spawn(Counter)

        async def ask_for_a_sibling(self):
            await helper.ask(Counter.do, lambda self: self.system.spawn(Counter, name="sibling"))

        with takes(0):
            await system.spawn(partial(Hooked, ask_for_a_sibling))
        assert "sibling" in paths(system)


async def test_a_supervised_task_restarts_and_stops_with_its_actor():
    lives = []

    async def poll():
        lives.append("started")
        if len(lives) == 1:
            raise KeyError
        await anyio.sleep_forever()

    async with open_system() as system:
        actor = await system.spawn(Counter)
        task = await actor.ask(Counter.do, lambda self: self.start(poll))
        await settle()
        assert task.restarts == 1
        await actor.stop()
        await task.join()
        assert paths(system) == []


async def test_leaving_handles_accepted_messages_and_what_they_cause():
    done = []

    async def finish(self):
        await anyio.sleep(1)
        done.append(self.name)

    async with open_system() as system:
        first, last = await system.spawn(Counter), await system.spawn(Counter, name="last")
        await first.tell(Counter.note, "busy", 1)
        await first.tell(Counter.do, lambda self: last.tell(Counter.do, finish))
    assert done == ["last"]


async def test_draining_does_not_wait_for_new_work_from_a_poller():
    with takes(2):
        async with open_system() as system:
            counter = await system.spawn(Counter)

            async def poll():
                while True:
                    await counter.tell(Counter.note, "tick", 2)
                    await anyio.sleep(0.7)

            await system.start(poll)


async def test_draining_has_a_limit_and_an_error_skips_it():
    with takes(3):
        async with open_system(drain=3) as system:
            await (await system.spawn(Counter)).tell(Counter.note, "slow", 99)
    assert isinstance(system.dead_letters[0].error, ActorStopped)
    with takes(0), pytest.raises(KeyError):
        async with open_system() as system:
            await (await system.spawn(Counter)).tell(Counter.note, "slow", 99)
            raise KeyError


async def test_an_exit_in_a_turn_ends_the_system_in_order():
    log = []
    with pytest.raises(SystemExit):
        async with open_system() as system:
            refs = [await system.spawn(partial(Logged, log), name=name) for name in "abc"]
            await refs[1].tell(Counter.add_and_raise, 0, SystemExit())
            await anyio.sleep_forever()
    assert log[3:] == ["-b", "-c", "-a"]


async def test_no_task_outlives_the_block_and_two_systems_share_nothing():
    before = len(anyio.get_running_tasks())
    async with open_system() as one, open_system() as two:
        first, second = [await each.spawn(partial(Boss, []), name="a") for each in (one, two)]
        assert first != second
        assert await first.ask(Counter.do, lambda self: second.ask(Counter.add, 1)) == 1
        assert await first.ask(Counter.total) == 0
    assert len(anyio.get_running_tasks()) == before


@pytest.mark.slow
async def test_a_stopped_actor_leaves_nothing_behind():
    async def weak_self(self):
        return weakref.ref(self)

    async with open_system() as system:
        remains = []
        for _ in range(10):
            actor = await system.spawn(Counter)
            remains.append(await actor.ask(Counter.do, weak_self))
            await actor.stop()
        await settle()
        gc.collect()
        assert [remain() for remain in remains] == [None] * 10
