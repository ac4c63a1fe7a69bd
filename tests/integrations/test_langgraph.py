import asyncio
import dataclasses
import itertools
import math
import subprocess
import sys
from collections import Counter
from contextlib import nullcontext, suppress
from datetime import date
from functools import partial
from pathlib import Path
from typing import Annotated, TypedDict

import anyio
import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import tool as langchain_tool
from langgraph.channels import DeltaChannel
from langgraph.channels.transcript import TranscriptChannel
from langgraph.checkpoint.conformance.test_utils import generate_checkpoint
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.func import entrypoint, task
from langgraph.graph import END, add_messages
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, Send, interrupt

from actorkit import (
    ActorCrashed,
    BackgroundSystem,
    DataError,
    MemoryStore,
    OutcomeUnknown,
    Records,
    StoreError,
    open_system,
    step,
    tool,
)
from actorkit.integrations.langgraph import ActorkitSaver, run_graph
from actorkit.testing import explore
from actorkit.trace import Tracing, open_trace, replay
from graphs import Runner, State, in_stages, logs, member, thread
from saver_contract import *  # noqa: F403
from stored import sql
from virtual_time import VirtualLoop

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.real_time


@pytest.fixture
def store(tmp_path):
    return tmp_path / "agents.db"


def compiled(system, *stages, state=State, **options):
    return in_stages(*stages, state=state).compile(checkpointer=ActorkitSaver(system, **options))


async def history(graph, id="chat"):
    return [it async for it in graph.aget_state_history(thread(id))]


def stored_size(store):
    return sql(store, "SELECT total(length(data)) FROM records WHERE kind = 'user record'")[0][0]


# The saver.


class WithDocument(State):
    document: str


@pytest.mark.anyio
async def test_an_unchanged_channel_is_stored_once(system, store):
    graph = compiled(system, {"a": logs("a")}, {"b": logs("b")}, state=WithDocument)
    await graph.ainvoke({"document": "x" * 1_000_000}, thread())
    before = stored_size(store)
    for _ in range(3):
        output = await graph.ainvoke({"log": ["again"]}, thread())
    assert len(output["document"]) == 1_000_000 < before
    assert stored_size(store) - before < 100_000


@pytest.mark.slow
@pytest.mark.anyio
async def test_the_latest_checkpoint_takes_the_same_reads_after_a_long_history(system, monkeypatch):
    graph, reads = compiled(system, {"a": logs("a")}), []
    read = Records._read

    async def counting(*args, **kwargs):
        reads.append(len(found := await read(*args, **kwargs)))
        return found

    monkeypatch.setattr(Records, "_read", counting)

    async def reads_after(runs):
        for _ in range(runs):
            await graph.ainvoke({"log": []}, thread())
        reads.clear()
        await graph.aget_state(thread())
        return reads.copy()

    assert await reads_after(1) == await reads_after(70) != []
    states = await history(graph)
    assert [it.metadata["step"] for it in states] == list(range(211, -2, -1))
    older = graph.aget_state_history(thread(), before=states[150].config, limit=2)
    assert [it async for it in older] == states[151:153]


@pytest.mark.anyio
async def test_forks_of_a_thread_keep_their_own_values(system):
    graph = compiled(system, {"a": logs("a")})
    await graph.ainvoke({"log": []}, thread())
    base = (await graph.aget_state(thread())).config
    forks = [await graph.aupdate_state(base, {"log": [text]}) for text in "xy"]
    assert [(await graph.aget_state(it)).values["log"] for it in forks] == [["a", "x"], ["a", "y"]]


@pytest.mark.anyio
async def test_a_task_keeps_its_first_output_and_its_last_interrupt(system):
    saver = ActorkitSaver(system)
    config = await saver.aput(thread(), generate_checkpoint(), {}, {})
    await saver.aput_writes(config, [("a", 1), ("__interrupt__", 1)], "task")
    await saver.aput_writes(config, [("a", 2), ("b", 2), ("__interrupt__", 2)], "task")
    writes = (await saver.aget_tuple(config)).pending_writes
    assert [it[1:] for it in writes] == [("__interrupt__", 2), ("a", 1), ("b", 2)]


@pytest.mark.anyio
async def test_pruning_bounds_the_storage_and_deleting_leaves_nothing(system):
    graph, counts = compiled(system, {"a": logs("a"), "b": logs("b")}), []
    for _ in range(4):
        await graph.ainvoke({"log": []}, thread())
        await graph.checkpointer.aprune(["chat"])
        counts.append(len(await system.records("langgraph").scan()))
    assert len(set(counts)) == 1
    assert [it.values["log"] for it in await history(graph)] == [["a", "b"] * 4]
    await graph.ainvoke({"log": []}, thread())
    await graph.checkpointer.adelete_thread("chat")
    assert await system.records("langgraph").scan() == []


@pytest.mark.anyio
async def test_deleting_a_run_keeps_the_values_that_later_runs_use(system):
    graph = compiled(system, {"a": logs("a")}, state=WithDocument)
    await graph.ainvoke({"document": "kept"}, thread(run_id="first"))
    await graph.ainvoke({"log": []}, thread(run_id="second"))
    await graph.checkpointer.adelete_for_runs(["first"])
    assert [it.values["document"] for it in await history(graph)] == ["kept"] * 3
    await graph.checkpointer.adelete_for_runs(["second"])
    assert await system.records("langgraph").scan() == []


def extend(log, writes):
    return [*log, *(item for write in writes for item in write)]


class DeltaState(TypedDict):
    log: Annotated[list[str], DeltaChannel(extend, snapshot_frequency=5)]


@pytest.mark.slow
@pytest.mark.anyio
@pytest.mark.parametrize("as_node", [None, END, "__copy__"])
async def test_a_delta_channel_survives_pruning_and_copying(system, as_node):
    graph, expected = compiled(system, {"a": logs("a")}, state=DeltaState), []
    for number in range(12):
        await graph.ainvoke({"log": [str(number)]}, thread())
        if as_node is not None:
            await graph.aupdate_state(thread(), None, as_node=as_node)
        await graph.checkpointer.aprune(["chat"])
        expected += [str(number), "a"]
        assert (await graph.aget_state(thread())).values["log"] == expected
    assert len(await history(graph)) < 15
    await graph.checkpointer.acopy_thread("chat", "copy")
    await graph.checkpointer.adelete_thread("chat")
    assert (await graph.ainvoke({"log": []}, thread("copy")))["log"] == [*expected, "a"]


@pytest.mark.anyio
async def test_a_transcript_channel_is_refused_and_not_silently_lost(system):
    class Chat(TypedDict):
        messages: Annotated[list, TranscriptChannel(list)]

    graph = compiled(system, {"a": lambda state: None}, state=Chat)
    with pytest.raises(TypeError, match="does not store transcripts"):
        await run_graph(graph, {"messages": [HumanMessage("hi")]}, thread())


@dataclasses.dataclass
class Order:
    item: str


class Unserializable:
    pass


@pytest.mark.anyio
async def test_only_safe_and_allowed_classes_are_loaded(system):
    values = {"order": Order("tea"), "message": HumanMessage("hi")}
    versions = dict.fromkeys(values, 1)
    checkpoint = generate_checkpoint(channel_values=values, channel_versions=versions)
    await ActorkitSaver(system).aput(thread(), checkpoint, {}, versions)
    loaded = await ActorkitSaver(system).aget(thread())
    assert loaded["channel_values"] == {**values, "order": {"item": "tea"}}
    allowing = ActorkitSaver(system, serde=JsonPlusSerializer(allowed_msgpack_modules=[Order]))
    assert (await allowing.aget(thread()))["channel_values"] == values


@pytest.mark.anyio
async def test_pickle_is_never_stored(system):
    config, writes = thread(checkpoint_id="1"), [("a", Unserializable())]
    with pytest.raises(TypeError, match="not msgpack serializable"):
        await ActorkitSaver(system).aput_writes(config, writes, "task")
    pickling = ActorkitSaver(system, serde=JsonPlusSerializer(pickle_fallback=True))
    with pytest.raises(DataError, match="needs pickle"):
        await pickling.aput_writes(config, writes, "task")
    assert await system.records("langgraph").scan() == []


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_the_sync_methods_work_in_another_thread(store, backend):
    with BackgroundSystem(lambda: open_system(store=store), backend=backend) as background:
        saver = background.call(ActorkitSaver, background.value)
        graph = in_stages({"a": lambda state: {"log": ["a"]}}).compile(checkpointer=saver)
        graph.invoke({"log": ["one"]}, thread(run_id="first"))
        saver.copy_thread("chat", "copy")
        assert graph.invoke({"log": ["two"]}, thread("copy"))["log"] == ["one", "a", "two", "a"]
        saver.prune(["copy"])
        assert len(list(saver.list(None))) == 4
        saver.delete_for_runs(["first"])
        assert len(list(saver.list(None))) == 1
        saver.delete_thread("copy")
        assert saver.get_tuple(thread("copy")) is None
        with pytest.raises(RuntimeError, match="would block the event loop"):
            background.call(saver.get_tuple, thread())
        with pytest.raises(RuntimeError, match="made outside the system's event loop"):
            ActorkitSaver(background.value).get_tuple(thread())


@pytest.mark.anyio
async def test_mistakes_get_a_clear_error(system):
    builder, saver = in_stages({"a": logs("a")}), ActorkitSaver(system)
    graph = builder.compile(checkpointer=saver)
    assert await run_graph(graph, {"log": []}, thread()) == {"log": ["a"]}
    assert await saver.aget_tuple(thread(checkpoint_id="\0" * 999)) is None
    nested = in_stages({"inner": builder.compile(interrupt_after=["a"])})
    remembering = in_stages({"inner": builder.compile(checkpointer=True)})
    for call, text in [
        (run_graph(builder.compile(), {}, thread()), "needs graph.compile"),
        (run_graph(graph, {}, {}), "needs a thread"),
        (run_graph(graph, {}, thread(checkpoint_id="1")), "starts from the latest"),
        (run_graph(builder.compile(saver, interrupt_before=["a"]), {}, thread()), "run past"),
        (run_graph(nested.compile(saver), {}, thread()), "run past"),
        (run_graph(remembering.compile(saver), {}, thread()), "may skip its input"),
        (saver.aput(thread(), generate_checkpoint(checkpoint_id="a/b"), {}, {}), "such as a UUID"),
        (saver.aprune(["chat"], strategy="oldest"), "keep_latest"),
        (saver.acopy_thread("other", "chat"), "exists"),
    ]:
        with pytest.raises(ValueError, match=text):
            await call
    for call in (saver.aprune("chat"), saver.adelete_for_runs("run")):
        with pytest.raises(TypeError, match="is a list"):
            await call
    with pytest.raises(TypeError, match="takes the system"):
        ActorkitSaver("agents.db")


@pytest.mark.slow
def test_a_missing_langgraph_names_the_extra():
    code = "import sys; sys.modules['langgraph'] = None; import actorkit.integrations.langgraph"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install ".[langgraph]"' in done.stderr.splitlines()[-1]


# A graph in a durable turn.


class World:
    """Counts what happens outside the program, across a kill."""

    def __init__(self):
        self.payments, self.draws, self.nodes = Counter(), 0, Counter()

    async def draw(self):
        """Each call has the same name and key, and a new result."""

        async def next_number() -> int:
            self.draws += 1
            return self.draws

        return await step("draw", None, next_number)

    async def pay(self, what):
        async def pay() -> None:
            self.payments[what] += 1
            await asyncio.sleep(1)

        try:
            await step("pay", what, pay, on_unknown="fail")
        except OutcomeUnknown:
            self.payments[what] = max(self.payments[what], 1)  # The bank's statement settles it.

    def node(self, name):
        async def node(state):
            self.nodes[name] += 1
            await self.pay(f"{name} {(number := await self.draw())}")
            return {"log": [f"{name} {number}"]}

        return node

    def check_paid_once(self, log, names):
        """Each node has drawn a number of its own, and has paid for it once."""
        paid = [entry for entry in log if entry in self.payments]
        assert [entry.split()[0] for entry in paid] == names
        assert len({entry.split()[1] for entry in paid}) == len(paid)
        assert self.payments == Counter(paid)


@pytest.mark.slow
def test_after_any_kill_parallel_nodes_pay_once_and_the_input_is_added_once():
    async def scenario(sim):
        world = World()
        stages = [{it: world.node(it) for it in names} for names in ("a", "bc", "d")]
        builder = in_stages(*stages)
        with sim.kill_anywhere():
            async with member(sim.store, builder) as (_, ref):
                await ref.options(message_id="1").ask(Runner.say, "hi")
        async with member(sim.store, builder) as (_, ref):
            log = await ref.options(message_id="1").ask(Runner.say, "hi")
        assert [entry.split()[0] for entry in log] == ["hi", *"abcd"]
        world.check_paid_once(log, [*"abcd"])
        # Only the nodes of the step that was cut off have run again.
        repeated = {name for name, count in world.nodes.items() if count > 1}
        assert any(repeated <= stage.keys() for stage in stages)

    points = explore(scenario, backend="asyncio", runs=1).points_missed
    result = explore(scenario, backend="asyncio", runs=points + 1)
    assert (result.points_missed, result.points > 100) == (0, True)


class CutOffStore(MemoryStore):
    """Takes `commits_left` more commits, and then refuses `failures` commits."""

    commits_left, failures, has_refused = math.inf, math.inf, False

    def __init__(self):
        super().__init__()
        apply = self._tables.apply

        def counted(changes):
            if self.commits_left <= 0 < self.failures:
                self.failures, self.has_refused = self.failures - 1, True
                raise StoreError("the disk is full")
            self.commits_left -= 1
            apply(changes)

        self._tables.apply = counted


async def after_a_kill(store, builder, message, *, before=(), cls=Runner):
    """Send the messages `before`. Then send `message` until the store is cut off, and again."""
    commits, store.commits_left = store.commits_left, math.inf
    async with member(store, builder, cls) as (_, ref):
        for earlier in before:
            await ref.ask(*earlier)
    async with member(store, builder, cls, drain=0) as (_, ref):
        store.commits_left = commits
        with suppress(ActorCrashed, StoreError):
            await ref.options(message_id="last").ask(*message)
    store.commits_left = math.inf
    async with member(store, builder, cls) as (_, ref):
        return await ref.options(message_id="last").ask(*message)


def sweep(scenario):
    """Cut the store off after each commit. That leaves what a kill leaves, in far fewer runs."""
    for commits in itertools.count():
        store = CutOffStore()
        store.commits_left = commits
        anyio.run(scenario, store, backend_options={"loop_factory": VirtualLoop})
        if not store.has_refused:
            break
    assert commits > 5


def test_a_graph_goes_on_by_itself_after_any_failed_commit():
    async def scenario(store):
        world, commits, store.commits_left = World(), store.commits_left, math.inf
        async with member(store, in_stages(*({it: world.node(it)} for it in "ab"))) as (
            system,
            ref,
        ):
            await ref.options(message_id="1", delay=1).tell(Runner.say, "hi")
            store.commits_left, store.failures = commits, 1
            await asyncio.sleep(30)
            store.failures = 0
            assert system.dead_letters == []
            log = await ref.options(message_id="1").ask(Runner.say, "hi")
        assert len(log) == 3
        world.check_paid_once(log, [*"ab"])

    sweep(scenario)


@pytest.mark.slow
@pytest.mark.parametrize("state", [State, DeltaState])
def test_after_any_kill_a_second_equal_message_is_added_once(state):
    async def scenario(store):
        builder, message = in_stages({"a": logs("a")}, state=state), (Runner.say, "hi")
        assert await after_a_kill(store, builder, message, before=[message]) == ["hi", "a"] * 2

    sweep(scenario)


async def asks_twice(state):
    return {"log": [f"{interrupt('colour')} {interrupt('size')}"]}


@pytest.mark.slow
@pytest.mark.parametrize("is_nested", [False, True])
def test_after_any_kill_an_answer_goes_to_one_question(is_nested):
    async def scenario(store):
        builder = in_stages({"ask": asks_twice})
        builder = in_stages({"inner": builder.compile()}) if is_nested else builder
        answer = Runner.command, {"resume": "red"}
        log = await after_a_kill(store, builder, answer, before=[(Runner.say, "hi")])
        assert log == ["hi", "size?"]
        async with member(store, builder) as (_, ref):
            assert (await ref.ask(Runner.command, {"resume": "large"}))[-1] == "red large"

    sweep(scenario)


@pytest.mark.slow
def test_after_any_kill_a_command_updates_once_and_does_not_answer_the_next_node():
    async def scenario(store):
        world = World()

        async def approve(state):
            return await world.node(interrupt("pay"))(state)

        builder = in_stages({"approve": approve}, {"ask": asks_twice})
        answer = Runner.command, {"resume": "yes", "update": {"log": ["note"]}}
        log = await after_a_kill(store, builder, answer, before=[(Runner.say, "hi")])
        assert [entry.split()[0] for entry in log] == ["hi", "note", "yes", "colour?"]
        world.check_paid_once(log, ["yes"])

    sweep(scenario)


@pytest.mark.slow
def test_after_any_kill_each_of_two_runs_in_one_turn_gives_its_own_output():
    class Twice(Runner):
        async def run(self, input):
            first, second = await super().run(input), await super().run(Command(resume="yes"))
            await self.graph.checkpointer.adelete_thread("chat")
            return first + second

    async def approve(state):
        return {"log": [interrupt("pay")]}

    async def scenario(store):
        builder = in_stages({"approve": approve})
        log = await after_a_kill(store, builder, (Runner.say, "hi"), cls=Twice)
        assert log == ["hi", "pay?", "hi", "yes"]

    sweep(scenario)


# These graphs are stopped at each second of their run in virtual time.


def stop_each_second(seconds, build, check, cls=Runner):
    async def scenario(stop_at, sim):
        builder = build(world := World())
        async with member(sim.store, builder, cls, drain=0) as (_, ref):
            await ref.options(message_id="1").tell(Runner.say, "hi")
            await asyncio.sleep(stop_at)
        assert asyncio.all_tasks() == {asyncio.current_task()}, "a node has outlived its turn"
        async with member(sim.store, builder, cls) as (_, ref):
            with anyio.fail_after(seconds + 2):  # No call waits for another task's record.
                check(world, await ref.options(message_id="1").ask(Runner.say, "hi"))

    for second in range(seconds):
        explore(partial(scenario, second + 0.5), backend="asyncio", runs=2, jumps=0)


@pytest.mark.slow
def test_a_loop_of_sends_to_a_subgraph_keeps_each_call_apart():
    def build(world):
        inner = in_stages({"a": world.node("a")}, {"b": world.node("b")}).compile()
        builder = in_stages({"plan": logs("plan")}).add_node("inner", inner)
        builder.add_conditional_edges(
            "plan", lambda state: [Send("inner", {"log": []})] * 2 if len(state["log"]) < 8 else END
        )
        return builder.add_edge("inner", "plan")

    stop_each_second(4, build, lambda world, log: world.check_paid_once(log, [*"ab"] * 4))


def test_a_node_that_is_stopped_before_its_edge_is_chosen_does_not_end_the_graph():
    async def route(state):
        await asyncio.sleep(1)
        return "c"

    def build(world):
        builder = in_stages({it: world.node(it) for it in "ab"}).add_node("c", world.node("c"))
        return builder.add_conditional_edges("a", route)

    stop_each_second(3, build, lambda world, log: world.check_paid_once(log, [*"abc"]))


def test_a_finished_node_does_not_run_again_while_its_parallel_node_does():
    def build(world):
        async def slow(state):
            await asyncio.sleep(2)
            return {"log": ["slow"]}

        async def fast(state):
            world.nodes["fast"] += 1
            return {"log": ["fast"]}

        return in_stages({"fast": fast, "slow": slow})

    def check(world, log):
        assert (log, world.nodes) == (["hi", "fast", "slow"], {"fast": 1})

    stop_each_second(2, build, check)


def test_the_tasks_of_the_functional_api_keep_their_calls_apart():
    class Functional:
        def __init__(self, world):
            self.world = world

        def compile(self, checkpointer):
            @task
            async def buy(name):
                return (await self.world.node(name)({}))["log"]

            @entrypoint(checkpointer=checkpointer)
            async def main(input):
                first, second = await asyncio.gather(buy("a"), buy("a"))
                return {"log": first + second + await buy("b")}

            return main

    stop_each_second(2, Functional, lambda world, log: world.check_paid_once(log, [*"aab"]))


def test_parallel_calls_of_a_tool_node_keep_their_calls_apart():
    def build(world):
        @langchain_tool
        async def buy() -> str:
            """Buy something."""
            await world.pay(receipt := f"buy {await world.draw()}")
            return receipt

        async def model(state):
            calls = [{"name": "buy", "args": {}, "id": id} for id in "12"]
            return {"messages": [AIMessage("", tool_calls=calls)]}

        async def report(state):
            return {"log": [it.content for it in state["messages"] if it.type == "tool"]}

        class Chat(State):
            messages: Annotated[list, add_messages]

        names = ["model", "tools", "model again", "tools again", "report"]
        nodes = [model, ToolNode([buy]), model, ToolNode([buy]), report]
        return in_stages(*({name: it} for name, it in zip(names, nodes, strict=True)), state=Chat)

    stop_each_second(2, build, lambda world, log: world.check_paid_once(log, ["buy"] * 4))


def failing_once(world):
    async def flaky(state):
        world.nodes["flaky"] += 1
        await world.pay("flaky 0")
        if world.nodes["flaky"] == 1:
            raise ConnectionError("down")
        return {"log": ["flaky 0"]}

    return in_stages({"a": world.node("a")}, {"flaky": flaky})


@pytest.mark.parametrize("has_moved_on", [False, True])
def test_a_dead_letter_resumes_its_graph_unless_the_thread_has_moved_on(has_moved_on):
    async def scenario(sim):
        world = World()
        async with member(sim.store, failing_once(world)) as (system, ref):
            await ref.tell(Runner.say, "hi")
            await asyncio.sleep(10)
            if has_moved_on:
                await ref.ask(Runner.say, "later")
            await system.retry(system.dead_letters[0].id)
            await asyncio.sleep(10)
            if has_moved_on:
                assert "changed by another run" in str(system.dead_letters[0].error)
            else:
                log = await ref.ask(Runner.command, {"update": {"log": []}})
                assert log == ["hi", "a 1", "flaky 0"]
                world.check_paid_once(log, ["a", "flaky"])

    with pytest.warns(match="another run") if has_moved_on else nullcontext():
        explore(scenario, backend="asyncio", runs=1)


@pytest.mark.anyio
async def test_a_run_is_traced_with_redaction_and_replays_without_its_nodes(store):
    calls, text = [], "tea 茶 \\x41 \\"

    @tool
    async def look_up() -> str:
        calls.append("look_up")
        return text

    async def node(state):
        return {"log": [await look_up()]}

    builder, seen = in_stages({"a": node}), {}
    tracing = Tracing(redact=lambda field, text: seen.setdefault(text, text))
    async with member(store, builder, trace=tracing) as (_, ref):
        assert await ref.ask(Runner.say, "hi") == ["hi", text]
    assert any("tea 茶" in it for it in seen)
    async with open_trace(store) as trace:
        [run] = await trace.runs()
        recording = await trace.recording(run.id)
    result = await replay(recording, {"users/*": lambda: Runner(builder)})
    assert (result.difference, calls) == (None, ["look_up"])


@pytest.mark.anyio
async def test_a_secret_field_of_the_output_is_masked_in_the_trace(store):
    async def node(state):
        return {"log": [{"password": "correct-horse-1", "day": date(2027, 1, 2)}]}

    class Hiding(Runner):
        async def run(self, input):
            return [str((await super().run(input))[-1]["day"].year)]

    async with member(store, in_stages({"a": node}), Hiding, trace=Tracing()) as (_, ref):
        assert await ref.ask(Runner.say, "hi") == ["2027"]
    async with open_trace(store) as trace:
        [run] = await trace.runs()
        (await trace.recording(run.id)).save(file := store.with_suffix(".json"))
    assert "password" in file.read_text()
    assert "correct-horse-1" not in file.read_text()


@pytest.mark.anyio
async def test_a_saver_that_a_kill_would_empty_is_refused():
    class Forgetful(Runner):
        async def run(self, input):
            graph = in_stages({"a": logs("a")}).compile(checkpointer=InMemorySaver())
            return await run_graph(graph, input, {"configurable": {"thread_id": "1"}})

    async with member(MemoryStore(), in_stages({"a": logs("a")}), Forgetful) as (_, ref):
        with pytest.raises(ActorCrashed, match="InMemorySaver is empty"):
            await ref.ask(Runner.say, "hi")


@pytest.mark.slow
def test_the_example_survives_its_kills_and_pays_once(store):
    def run(*arguments, code=0):
        command = [sys.executable, ROOT / "examples" / "langgraph_graph.py", *arguments]
        done = subprocess.run([*command, "--store", store], capture_output=True, text=True)
        assert done.returncode == code, done.stderr
        return done.stdout.splitlines()

    log = ["asked for Lisbon", "found a flight to Lisbon", "found a hotel in Lisbon"]
    plan, answer = ("plan", "ann", "Lisbon"), ("answer", "ann", "yes")
    assert run(*answer) == ["No question is open."]
    assert run(*plan, "--kill-in", "hotel", code=-9) == ["Running flight.", "Running hotel."]
    assert run(*plan) == ["Running hotel.", *log, "Book the trip to Lisbon?"]
    assert run(*answer, "--kill-in", "book", code=-9)[0] == "To the bank: pay for Lisbon."
    # The member ends the turn that was cut off, without paying again. Then it takes the message.
    assert run(*answer) == ["Running book.", "No question is open."]
    run("forget", "ann")
    assert stored_size(store) == 0
