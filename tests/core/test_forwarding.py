"""`return self.forward(...)`: another actor answers the message."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from functools import partial

import anyio
import attrs
import pytest

from actorkit import (
    Actor,
    ActorCrashed,
    ActorStopped,
    Deadlock,
    MemoryStore,
    Ref,
    Signal,
    gather,
    handler,
    open_system,
    query,
)
from actorkit.testing import explore
from actorkit.trace import open_trace, replay
from cast import outcome
from stored import FailingStore
from virtual_time import settle, takes

pytestmark = pytest.mark.anyio

go = Signal("go", bool)


class Unknown(Exception):
    pass


@attrs.frozen
class Report:
    topic: str


class Worker(Actor[list[str]]):
    @handler(raises=Unknown, timeout=100)
    async def research(self, topic: str, seconds: float = 0) -> Report:
        await anyio.sleep(seconds)
        if topic == "unknown":
            raise Unknown(topic)
        if topic == "bug":
            raise LookupError(topic)
        if topic == "approval":
            await self.wait_for(go)
        self.scratchpad.append(topic)
        return Report(topic)

    @handler(timeout=10)
    async def through_desk(self, topic: str, to: str) -> Report:
        return await self.system.lookup(Desk, "desk").ask(Desk.route, topic, to=to)

    @handler
    async def read_desk(self) -> int:
        return await self.system.lookup(Desk, "desk").ask(Desk.routed)

    @query
    def topics(self) -> list[str]:
        return self.scratchpad


class Desk(Actor[int]):
    @handler
    async def route(self, topic: str, seconds: float = 0, to: str = "worker") -> Report:
        self.scratchpad += 1
        return self.forward(self.system.lookup(Worker, to), Worker.research, topic, seconds)

    @handler
    async def bounce(self, left: int) -> Report:
        if left:
            return self.forward(self.ref, Desk.bounce, left - 1)
        return await self.route("bounced")

    @handler
    async def have_read(self, worker: Ref[Worker]) -> int:
        self.scratchpad = 7
        return self.forward(worker, Worker.read_desk)

    @handler
    async def misuse(self, how: str) -> object:
        worker = self.system.lookup(Worker, "worker")
        self.scratchpad += 1
        match how:
            case "not returned":
                self.forward(worker, Worker.research, "lost")
                return None
            case "awaited":
                return await self.forward(worker, Worker.research, "lost")
            case "query":
                return self.forward(worker, Worker.topics)
            case "other class":
                return self.forward(worker, Desk.route, "lost")
            case "arguments":
                return self.forward(worker, Worker.research)
            case "delay":
                return self.forward(worker.options(delay=1), Worker.research, "lost")
        return self.forward("worker", Worker.research, "lost")

    @handler
    async def stream(self) -> AsyncIterator[object]:
        yield self.forward(self.ref, Desk.bounce, 0)

    @query
    def routed(self) -> int:
        return self.scratchpad


KINDS = ["plain to plain", "plain to durable", "durable to plain", "durable to durable"]


async def start(system, kinds, **options):
    desk, _, worker = kinds.split()
    return (
        await system.spawn(Desk, name="desk", durable=desk == "durable"),
        await system.spawn(Worker, name="worker", durable=worker == "durable", **options),
    )


@pytest.fixture(params=KINDS)
async def office(request):
    async with open_system(store=MemoryStore()) as system:
        yield system, *await start(system, request.param, capacity=2)


async def test_the_forwarder_is_free_while_the_target_works(office):
    _, desk, _ = office

    async def meanwhile():
        await settle()
        with anyio.fail_after(1):
            return await outcome(desk.ask(Desk.route, "x", to="nobody"))

    report, error = await gather(partial(desk.ask, Desk.route, "bees", 50), meanwhile)
    assert (report, type(error), await desk.ask(Desk.routed)) == (Report("bees"), ActorStopped, 2)


async def test_the_target_sees_the_committed_turn(office):
    _, desk, worker = office
    assert await desk.ask(Desk.have_read, worker) == 7


async def test_the_targets_errors_reach_the_asker_and_leave_the_forwarder_alone(office):
    system, desk, _ = office
    with pytest.raises(Unknown):
        await desk.ask(Desk.route, "unknown")
    with pytest.raises(ActorCrashed, match="worker crashed in research"):
        await desk.ask(Desk.route, "bug")
    assert (await desk.ask(Desk.routed), system.dead_letters) == (2, [])


@pytest.mark.slow
async def test_a_message_can_be_forwarded_many_times(office):
    assert await office[1].ask(Desk.bounce, 300) == Report("bounced")


@pytest.mark.parametrize("has_ids", [False, True])
async def test_told_messages_keep_their_order_and_a_full_mailbox_slows_them(office, has_ids):
    system, desk, worker = office
    topics = [str(each) for each in range(20)]
    for topic in topics:
        await desk.options(message_id=topic if has_ids else None).tell(Desk.route, topic, 1)
    await anyio.sleep(0.5)
    assert await desk.ask(Desk.routed) <= 5
    await anyio.sleep(30)
    assert (await worker.ask(Worker.topics), system.dead_letters) == (topics, [])


async def test_a_repeated_id_gets_the_targets_outcome_during_and_after_its_turn(office):
    _, desk, worker = office
    same = desk.options(message_id="m")
    await same.tell(Desk.route, "bees", 10)
    await anyio.sleep(5)
    assert not await desk.interrupt("m")
    assert [await same.ask(Desk.route, "bees") for _ in range(2)] == [Report("bees")] * 2
    assert (await desk.ask(Desk.routed), await worker.ask(Worker.topics)) == (1, ["bees"])


@pytest.mark.parametrize("id", [None, "m"])
async def test_a_told_message_that_fails_is_one_dead_letter_for_the_target(office, id):
    system, desk, _ = office
    await desk.options(message_id=id).tell(Desk.route, "unknown")
    await desk.tell(Desk.route, "bees", to="late")
    await anyio.sleep(1)
    letters = {each.path: each for each in system.dead_letters}
    assert (sorted(letters), len(system.dead_letters)) == (["late", "worker"], 2)
    late = await system.spawn(Worker, name="late")
    await system.retry(letters["late"].id)
    await settle()
    assert (await late.ask(Worker.topics), await desk.ask(Desk.routed)) == (["bees"], 2)


@pytest.mark.parametrize("kinds", KINDS)
async def test_a_cancelled_ask_ends_the_targets_turn_unless_either_is_durable(kinds):
    async with open_system(store=MemoryStore()) as system:
        desk, worker = await start(system, kinds)
        with anyio.move_on_after(1):
            await desk.ask(Desk.route, "bees", 5)
        await anyio.sleep(10)
        assert await worker.ask(Worker.topics) == ["bees"] * ("durable" in kinds)


async def test_a_forward_back_to_the_asker_is_a_deadlock(office):
    _, _, worker = office
    with pytest.raises(Deadlock) as caught:
        await worker.ask(Worker.through_desk, "bees", "worker")
    assert "holds the forwarded message route, asks worker.research" in str(caught.value)
    await anyio.sleep(1)
    assert await worker.ask(Worker.topics) == []


async def test_a_wait_for_a_signal_pauses_the_askers_timeout_and_shows_in_the_tree(office):
    system, _, worker = office
    asker = await system.spawn(Worker, name="asker")

    async def approve():
        await anyio.sleep(1000)
        assert "holds the forwarded message route, asks worker.research" in str(system.tree())
        await worker.signal(go, True)

    results = await gather(partial(asker.ask, Worker.through_desk, "approval", "worker"), approve)
    assert results[0] == Report("approval")


async def test_a_plain_forward_outlives_its_forwarder_and_keeps_context_variables():
    user = ContextVar("user")

    class Echo(Actor):
        @handler
        async def who(self) -> str:
            await anyio.sleep(5)
            return user.get()

        @handler
        async def leave(self, other: Ref["Echo"]) -> str:
            await self.ref.stop()
            return self.forward(other, Echo.who)

    async with open_system() as system:
        user.set("spawner")
        first, second = await system.spawn(Echo), await system.spawn(Echo)
        user.set("ann")
        assert await first.ask(Echo.leave, second) == "ann"


@pytest.mark.parametrize("kinds", KINDS)
async def test_a_closing_system_finishes_what_is_forwarded(kinds):
    done = []

    async def sink(event):
        if event.kind == "turn":
            done.append((event.path, event.outcome, event.session))

    async with open_system(store=MemoryStore(), sinks=[sink]) as system:
        desk, _ = await start(system, kinds)
        await desk.options(session="s").tell(Desk.route, "bees", 5)
    assert done == [("desk", "returned", "s"), ("worker", "returned", "s")]


@pytest.mark.parametrize(
    ("how", "text"),
    [
        ("not returned", "must return its result"),
        ("awaited", "without await"),
        ("query", "is a @query"),
        ("other class", "does not have Desk.route"),
        ("arguments", "missing a required argument"),
        ("delay", "takes no delay"),
        ("no ref", "pass the actor's ref"),
    ],
)
async def test_a_mistake_crashes_the_turn_and_sends_nothing(office, how, text):
    _, desk, worker = office
    with pytest.raises(ActorCrashed, match=text):
        await desk.ask(Desk.misuse, how)
    assert await desk.ask(Desk.route, "bees") == Report("bees")
    assert (await desk.ask(Desk.routed), await worker.ask(Worker.topics)) == (1, ["bees"])


async def test_a_stream_cannot_forward(office):
    with pytest.raises(ActorCrashed, match="a stream cannot forward"):
        async with office[1].stream(Desk.stream) as chunks:
            await anext(chunks)


@pytest.mark.parametrize("order", [("desk", "worker"), ("worker", "desk")])
async def test_a_forward_resumes_after_a_restart_whichever_actor_starts_first(order):
    store, classes = MemoryStore(), {"desk": Desk, "worker": Worker}

    async def spawn_all(system):
        for name in order:
            await system.spawn(classes[name], name=name, durable=True)
            await anyio.sleep(2)
        return system.lookup(Desk, "desk").options(message_id="m")

    async with open_system(store=store) as system:
        desk = await spawn_all(system)
        with anyio.move_on_after(1):
            await desk.ask(Desk.route, "approval")
        closing = anyio.current_time()
    assert anyio.current_time() - closing < 2
    async with open_system(store=store) as system:
        desk, worker = await spawn_all(system), system.lookup(Worker, "worker")
        await worker.signal(go, True)
        assert await desk.ask(Desk.route, "approval") == Report("approval")
        assert (await desk.ask(Desk.routed), await worker.ask(Worker.topics)) == (1, ["approval"])


async def test_a_member_resumes_its_forward_without_a_new_message_and_then_sleeps():
    store = MemoryStore()
    async with open_system(store=store, drain=0) as system:
        await system.family(Worker, name="workers")
        desk = (await system.family(Desk, name="desks", idle=1))["a"].options(message_id="m")
        await desk.tell(Desk.route, "bees", 50, to="workers/a")
        await anyio.sleep(20)
    async with open_system(store=store) as system:
        workers = await system.family(Worker, name="workers")
        await system.family(Desk, name="desks", idle=1)
        await anyio.sleep(200)
        assert [it.kind for it in system.tree().walk()] == ["system", "family", "family"]
        assert await workers["a"].ask(Worker.topics) == ["bees"]


async def test_a_forward_outlasts_an_outage_of_the_store():
    store = FailingStore()
    async with open_system(store=store) as system:
        desk, _ = await start(system, "durable to plain")

        async def outage():
            await anyio.sleep(1)
            store.failing = True
            await anyio.sleep(20)
            store.failing = False

        assert (await gather(partial(desk.ask, Desk.route, "bees", 5), outage))[0] == Report("bees")


async def test_a_timers_tick_can_be_forwarded(office):
    _, desk, worker = office
    await desk.options(timer="t", delay=10, every=10).tell(Desk.route, "tick")
    await anyio.sleep(35)
    assert await worker.ask(Worker.topics) == ["tick"] * 3


async def test_both_turns_are_in_one_run_and_a_replay_sees_a_changed_forward(office):
    class Changed(Desk):
        @handler
        async def route(self, topic: str, seconds: float = 0, to: str = "worker") -> Report:
            return await super().route(topic.upper())

    system, desk, _ = office
    await desk.ask(Desk.route, "bees")
    async with open_trace(system) as trace:
        [run] = await trace.runs()
        first, second = await trace.spans(run.id)
        recording = await trace.recording(run.id)
    assert (first.output["forwarded to"], second.parent) == ("worker.research", first.id)
    assert (await replay(recording, {"desk": Desk, "worker": Worker})).difference is None
    assert "BEES" in str((await replay(recording, {"desk": Changed})).difference)


class Feeder(Actor):
    @handler
    async def feed(self) -> Report:
        desk = self.system.lookup(Desk, "desk")
        await desk.tell(Desk.route, "a")
        await desk.options(message_id="b").tell(Desk.route, "b")
        await desk.tell(Desk.route, "c")
        return await desk.ask(Desk.route, "d", 1)


@pytest.mark.slow
def test_each_forward_arrives_once_and_in_order_in_any_schedule_or_kill():
    async def scenario(sim):
        async def program():
            async with open_system(store=sim.store) as system:
                desk, worker = await start(system, "durable to durable")
                feeder = await system.spawn(Feeder, name="feeder", durable=True)
                report = await feeder.options(message_id="feed").ask(Feeder.feed)
                return report, await desk.ask(Desk.routed), await worker.ask(Worker.topics)

        with sim.kill_anywhere():
            await program()
        assert await program() == (Report("d"), 4, [*"abcd"])

    explore(scenario, runs=400)


@pytest.mark.parametrize("seconds", [1, 100])
async def test_a_stopped_durable_target_keeps_the_message_so_it_is_no_dead_letter(seconds):
    async with open_system(store=MemoryStore()) as system:
        desk, worker = await start(system, "durable to durable")
        with anyio.move_on_after(1):
            await desk.ask(Desk.route, "tides", 5)
        await worker.stop()
        await anyio.sleep(seconds)
        worker = await system.spawn(Worker, name="worker", durable=True)
        await anyio.sleep(100)
        assert (await worker.ask(Worker.topics), system.dead_letters) == (["tides"], [])


async def test_a_forward_to_a_durable_child_is_answered_although_the_parent_restarts():
    class Head(Desk):
        @asynccontextmanager
        async def lifespan(self):
            await self.spawn(Worker, name="w", durable=True)
            yield

    async with open_system(store=MemoryStore()) as system:
        head = await system.spawn(Head, name="head", durable=True)
        await head.options(delay=1).tell(Desk.misuse, "not returned")
        assert await head.ask(Desk.route, "tides", 5, "head/w") == Report("tides")


async def test_resumed_forwards_wait_for_a_missing_target_at_the_same_time():
    store = MemoryStore()
    async with open_system(store=store, drain=0) as system:
        desk, _ = await start(system, "durable to plain")
        for number in range(20):
            await desk.options(message_id=str(number)).tell(Desk.route, "old", 50)
        await anyio.sleep(1)
    async with open_system(store=store, startup=30) as system:
        await system.spawn(Worker, name="new")
        desk = await system.spawn(Desk, name="desk", durable=True)
        with takes(30, tolerance=1):
            assert await desk.ask(Desk.route, "tides", to="new") == Report("tides")


class Gate(Actor):
    @handler(when=lambda self: False)
    async def held(self) -> None: ...

    @handler
    async def waits(self) -> None:
        await self.wait_for(go)

    @handler
    async def pass_on(self, name: str) -> None:
        return self.forward(self.system.lookup(Gate, "target"), getattr(Gate, name))


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize("name", ["held", "waits"])
async def test_closing_does_not_wait_for_a_forward_that_its_durable_target_keeps(durable, name):
    with takes(0, tolerance=0.2):
        async with open_system(store=MemoryStore()) as system:
            await system.spawn(Gate, name="target", durable=True)
            front = await system.spawn(Gate, name="front", durable=durable)
            await front.options(message_id="1").tell(Gate.pass_on, name)


async def test_a_forward_takes_the_priority_of_its_ref():
    class Urgent(Desk):
        @handler
        async def rush(self, topic: str) -> Report:
            worker = self.system.lookup(Worker, "worker").options(priority=1)
            return self.forward(worker, Worker.research, topic)

    async with open_system(store=MemoryStore()) as system:
        worker = await system.spawn(Worker, name="worker")
        desks = [await system.spawn(Urgent, name=f"d{it}", durable=it) for it in (False, True)]
        await worker.tell(Worker.research, "running", 5)
        await settle()
        await worker.tell(Worker.research, "queued")
        for desk in desks:
            await desk.tell(Urgent.rush, "urgent")
        await anyio.sleep(10)
        assert await worker.ask(Worker.topics) == ["running", "urgent", "urgent", "queued"]
