"""`self.watch` and `self.unwatch`."""

from contextlib import asynccontextmanager

import anyio
import pytest

from actorkit import (
    Actor,
    ActorCrashed,
    Exit,
    GaveUp,
    MemoryStore,
    Pool,
    Ref,
    RestartBudget,
    handler,
    open_system,
    query,
    tool,
)
from actorkit.testing import explore
from actorkit.trace import open_trace, replay
from virtual_time import settle

pytestmark = pytest.mark.anyio


class Worker(Actor):
    @handler
    async def crash(self) -> None:
        raise LookupError("no such thing")

    @handler
    async def work(self) -> None:
        pass


@tool
async def report(exit: Exit) -> None:
    pass


class Manager(Actor[list[Exit]]):
    @handler
    async def begin(self, ref: Ref[Worker], seconds: float = 0) -> None:
        await self.watch(ref, Manager.on_exit)
        await anyio.sleep(seconds)

    @handler
    async def end(self, ref: Ref[Worker], seconds: float = 0) -> None:
        await anyio.sleep(seconds)
        await self.unwatch(ref)

    @handler
    async def on_exit(self, exit: Exit) -> None:
        await report(exit)
        self.scratchpad.append(exit)

    @handler
    async def watch_wrongly(self) -> None:
        await self.watch(self.ref, Manager.watch_wrongly)

    @handler
    async def crash(self) -> None:
        raise LookupError

    @query
    def exits(self) -> list[Exit]:
        return self.scratchpad


class Owner(Manager):
    @asynccontextmanager
    async def lifespan(self):
        await self.hire()
        yield

    async def hire(self):
        await self.watch(await self.spawn(Worker, name="w", restart="temporary"), Owner.on_exit)

    @handler
    async def on_exit(self, exit: Exit) -> None:
        self.scratchpad.append(exit)
        await self.hire()


@pytest.fixture(params=["plain", "durable"])
def durable(request):
    return request.param == "durable"


@pytest.fixture
async def watching(durable):
    async with open_system(store=MemoryStore(), budget=RestartBudget(1, 60)) as system:
        yield system, await system.spawn(Manager, name="m", capacity=1, durable=durable)


async def reasons(manager):
    await settle()
    return [(each.path, each.reason) for each in await manager.ask(Manager.exits)]


async def test_a_stop_is_reported_once_however_often_it_is_watched(watching):
    system, manager = watching
    worker = await system.spawn(Worker, name="w")
    for _ in range(2):
        await manager.ask(Manager.begin, worker)
    assert "watches w for on_exit" in str(system.tree())
    await worker.stop()
    await (await system.spawn(Worker, name="w")).stop()
    await settle()
    assert await manager.ask(Manager.exits) == [Exit("w", None, "stopped")]
    assert "watches" not in str(system.tree())


async def test_a_restart_is_not_an_exit_but_giving_up_is(watching):
    system, manager = watching
    worker = await system.spawn(Worker, name="w")
    await manager.ask(Manager.begin, worker)
    await worker.tell(Worker.crash)
    await manager.tell(Manager.crash)
    assert await reasons(manager) == []
    await worker.tell(Worker.crash)
    assert await reasons(manager) == [("w", "crashed")]
    [exit] = await manager.ask(Manager.exits)
    assert repr(exit.error) == "LookupError('no such thing')"


async def test_an_actor_that_is_stopped_after_a_restart_has_not_crashed(watching):
    system, manager = watching
    worker = await system.spawn(Worker, name="w")
    await manager.ask(Manager.begin, worker)
    await worker.tell(Worker.crash)
    await worker.ask(Worker.work)
    await worker.stop()
    assert await reasons(manager) == [("w", "stopped")]


async def test_an_actor_that_does_not_exist_is_absent(watching):
    system, manager = watching
    await manager.ask(Manager.begin, system.lookup(Worker, "nobody"))
    assert await reasons(manager) == [("nobody", "absent")]


async def test_unwatching_also_removes_a_queued_exit(watching):
    system, manager = watching
    first, second = [await system.spawn(Worker, name=name) for name in "ab"]
    for worker in (first, second):
        await manager.ask(Manager.begin, worker)
    await manager.tell(Manager.end, first, 5)
    await manager.tell(Manager.end, system.lookup(Worker, "never watched"))  # The mailbox is full.
    await first.stop()
    await second.stop()
    await anyio.sleep(10)
    assert await reasons(manager) == [("b", "stopped")]


async def test_a_pool_can_be_watched(watching):
    system, manager = watching
    parent = await system.supervisor("s", budget=RestartBudget(0, 60), exhausted="stop")
    pool = await Pool(Worker, workers=2, budget=RestartBudget(0, 60)).start(parent, name="pool")
    await manager.ask(Manager.begin, pool)
    await pool.tell(Worker.crash)
    assert await reasons(manager) == [("s/pool", "crashed")]
    assert isinstance((await manager.ask(Manager.exits))[0].error, GaveUp)


async def test_a_member_that_sleeps_has_not_ended(watching):
    system, manager = watching
    member = (await system.family(Worker, name="workers", idle=1))["a"]
    await manager.ask(Manager.begin, member)
    await member.ask(Worker.work)
    await anyio.sleep(100)
    assert await reasons(manager) == []
    await member.stop()
    assert await reasons(manager) == [("workers/a", "stopped")]


async def test_a_parent_replaces_its_child_and_its_own_restart_reports_nothing(durable):
    async with open_system(store=MemoryStore()) as system:
        owner, child = (
            await system.spawn(Owner, name="o", durable=durable),
            system.lookup(Worker, "o/w"),
        )
        for victim, method in ((child, Worker.crash), (owner, Owner.crash), (child, Worker.crash)):
            await victim.tell(method)
            await anyio.sleep(10)
        assert await reasons(owner) == [("o/w", "crashed")] * 2


async def test_a_watch_ends_with_a_plain_watcher():
    async with open_system() as system:
        manager, worker = await system.spawn(Manager, name="m"), await system.spawn(Worker)
        await manager.ask(Manager.begin, worker)
        await manager.stop()
        manager = await system.spawn(Manager, name="m")
        await worker.stop()
        assert (await reasons(manager), system.dead_letters) == ([], [])


async def test_a_stored_watch_outlasts_the_program_and_waits_for_its_actor_to_be_spawned():
    store = MemoryStore()
    async with open_system(store=store) as system:
        manager = (await system.family(Manager, name="managers", idle=1))["a"]
        for name in ("returns", "never returns"):
            await manager.ask(Manager.begin, await system.spawn(Worker, name=name, durable=True))
    async with open_system(store=store) as system:
        manager = (await system.family(Manager, name="managers", idle=1))["a"]
        await anyio.sleep(20)
        worker = await system.spawn(Worker, name="returns", durable=True)
        await anyio.sleep(1000)
        await worker.stop()
        assert await reasons(manager) == [("never returns", "absent"), ("returns", "stopped")]
        await anyio.sleep(10)
        assert "actor" not in str(system.tree())


async def test_a_method_that_takes_no_exit_is_refused(watching):
    with pytest.raises(ActorCrashed, match="too many positional arguments"):
        await watching[1].ask(Manager.watch_wrongly)


async def test_a_watch_and_its_exit_replay(watching):
    system, manager = watching
    worker = await system.spawn(Worker, name="w", restart="temporary")
    await manager.ask(Manager.begin, worker)
    await worker.tell(Worker.crash)
    await settle()
    async with open_trace(system) as trace:
        [run] = [each for each in await trace.runs() if each.name == "begin"]
        recording = await trace.recording(run.id)
    replayed = await replay(recording, {"m": Manager})
    assert (replayed.difference, replayed.turns) == (None, 2)


class Foreman(Manager):
    @handler
    async def run_job(self) -> None:
        worker = await self.spawn(Worker, name="w")
        await self.watch(worker, Manager.on_exit)
        await worker.stop()


@pytest.mark.slow
def test_a_watcher_gets_exactly_one_exit_in_any_schedule_or_kill():
    async def scenario(sim):
        async def program():
            async with open_system(store=sim.store) as system:
                foreman = await system.spawn(Foreman, name="f", durable=True)
                await foreman.options(message_id="job").ask(Foreman.run_job)
                await anyio.sleep(5)
                return [each.reason for each in await foreman.ask(Manager.exits)]

        with sim.kill_anywhere():
            await program()
        assert await program() in (["stopped"], ["absent"])

    explore(scenario, runs=300)


async def test_a_member_that_wakes_with_an_exit_queued_still_watches_its_new_child():
    class Boss(Owner):
        on_exit = Manager.on_exit

        async def hire(self):
            await self.watch(await self.spawn(Worker, name="w", restart="temporary"), Boss.on_exit)

    store = MemoryStore()
    async with open_system(store=store, drain=0) as system:
        boss = (await system.family(Boss, name="f"))["a"]
        await boss.tell(Manager.end, system.lookup(Worker, "nobody"), 5)
        await anyio.sleep(1)
        await system.lookup(Worker, "f/a/w").stop()
        await anyio.sleep(1)
    async with open_system(store=store) as system:
        boss = (await system.family(Boss, name="f"))["a"]
        await anyio.sleep(10)
        await system.lookup(Worker, "f/a/w").tell(Worker.crash)
        assert await reasons(boss) == [("f/a/w", "crashed")]


@pytest.mark.slow
def test_a_resumed_turn_waits_for_the_actor_that_it_watches():
    async def scenario(sim):
        with sim.kill_anywhere():
            async with open_system(store=sim.store) as system:
                manager = await system.spawn(Manager, name="m", durable=True)
                worker = await system.spawn(Worker, name="w")
                await manager.options(message_id="1").tell(Manager.begin, worker, 5)
        async with open_system(store=sim.store) as system:
            manager = await system.spawn(Manager, name="m", durable=True)
            await anyio.sleep(10)
            worker = await system.spawn(Worker, name="w")
            await manager.options(message_id="1").ask(Manager.begin, worker, 5)
            await anyio.sleep(100)
            assert await reasons(manager) == []
            await worker.stop()
            await anyio.sleep(5)
            assert await reasons(manager) == [("w", "stopped")]

    assert explore(scenario, runs=150).points_missed == 0


class SlowToSleep(Worker):
    @asynccontextmanager
    async def lifespan(self):
        await self.spawn(Worker, name="child", durable=True)
        try:
            yield
        finally:
            await anyio.sleep(1)


@pytest.mark.parametrize("path", ["f/a", "f/a/child"])
@pytest.mark.parametrize(
    ("how", "seconds"),
    [("stop", 1), ("stop", 5.5), ("stop", 20), ("purge", 1), ("purge", 20), ("erase", 20)],
)
async def test_a_members_end_is_reported_whether_it_is_awake_or_asleep(path, how, seconds):
    async with open_system(store=MemoryStore()) as system:
        member = (await system.family(SlowToSleep, name="f", idle=5))["a"]
        manager = await system.spawn(Manager)
        await member.ask(Worker.work)
        await manager.ask(Manager.begin, system.lookup(Worker, path))
        await anyio.sleep(seconds)
        assert await reasons(manager) == []
        await (member.stop() if how == "stop" else getattr(system, how)("f/a"))
        assert await reasons(manager) == [(path, "stopped")]


async def test_an_actor_that_is_stopped_while_it_waits_for_its_restart_has_not_crashed():
    async with open_system() as system:
        manager, worker = await system.spawn(Manager), await system.spawn(Worker, name="w")
        await manager.ask(Manager.begin, worker)
        for _ in range(2):  # The first restart has no delay.
            await worker.tell(Worker.crash)
        await settle()
        await worker.stop()
        assert await reasons(manager) == [("w", "stopped")]


async def test_a_lifespan_may_end_its_watch_and_its_timer_in_its_clean_up(durable):
    cleaned_up = []

    class Tidy(Manager):
        @asynccontextmanager
        async def lifespan(self):
            await self.watch(worker, Manager.on_exit)
            await self.ref.options(timer="t", delay=5).tell(Manager.crash)
            try:
                yield
            finally:
                await self.unwatch(worker)
                await self.ref.cancel_timer("t")
                cleaned_up.append(True)

    async with open_system(store=MemoryStore()) as system:
        worker = await system.spawn(Worker)
        await (await system.spawn(Tidy, name="t", durable=durable)).stop()
    assert cleaned_up
