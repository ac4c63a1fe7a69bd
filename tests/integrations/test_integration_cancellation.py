"""What a cancelled call of an integration leaves behind, wherever it is cancelled."""

import anyio
import pydantic_ai as ai
import pytest
from langgraph.checkpoint.conformance.test_utils import generate_checkpoint
from pydantic_ai.models.function import FunctionModel

from actorkit import open_system
from actorkit.integrations.langgraph import ActorkitSaver, run_graph
from actorkit.integrations.pydantic_ai import ActorkitDurability
from actorkit.testing import explore
from graphs import in_stages, no_tracing, thread  # noqa: F401
from stored import Clerk, clerk


def sweep(scenario, runs=50):
    covered = explore(scenario, backend="asyncio", runs=runs, jumps=0, strict=True)
    assert (covered.points > 0, covered.points_missed) == (True, 0)


async def put(saver, id, number):
    checkpoint = generate_checkpoint(
        checkpoint_id=str(number), channel_values={"n": number}, channel_versions={"n": number}
    )
    config = thread(id, checkpoint_ns="")
    return await saver.aput(config, checkpoint, {"run_id": str(number)}, {"n": number})


async def contents(saver, id):
    found = [it async for it in saver.alist(thread(id))]
    return [(it.checkpoint["channel_values"].get("n"), len(it.pending_writes)) for it in found]


BEFORE = [(2, 0), (1, 0)]
SECOND = thread("a", checkpoint_ns="", checkpoint_id="2")
# Each call, and the threads that it changes, with their contents afterwards.
CALLS = {
    "read": (lambda it: it.aget_tuple(SECOND), {}),
    "list": (lambda it: contents(it, "a"), {}),
    "put": (lambda it: put(it, "a", 3), {"a": [(3, 0), *BEFORE]}),
    "writes": (
        lambda it: it.aput_writes(SECOND, [("n", 1), ("m", 2)], "task"),
        {"a": [(2, 2), (1, 0)]},
    ),
    "delete": (lambda it: it.adelete_thread("a"), {"a": []}),
    "prune": (lambda it: it.aprune(["a", "b"]), {"a": [(2, 0)], "b": [(2, 0)]}),
    "runs": (lambda it: it.adelete_for_runs(["2"]), {"a": [(1, 0)], "b": [(1, 0)]}),
    "copy": (lambda it: it.acopy_thread("a", "c"), {"c": BEFORE}),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_saver_changes_each_thread_completely_or_not_at_all(name):
    call, after = CALLS[name]

    async def scenario(sim):
        async with open_system(store=sim.store, trace=None) as system:
            saver = ActorkitSaver(system)
            for id in "ab":
                await put(saver, id, 1)
                await put(saver, id, 2)
            with sim.cancel_anywhere() as scope:
                await call(saver)
            await anyio.sleep(1)
            for id, before in {"a": BEFORE, "b": BEFORE, "c": []}.items():
                found = await contents(saver, id)
                assert found == after.get(id, before) or (scope.cancel_called and found == before)

    sweep(scenario)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("by", ["scope", "task"])
def test_a_cancelled_graph_has_stopped_its_nodes_and_keeps_their_finished_work(by):
    async def scenario(sim):
        def node(name, seconds):
            async def work(state):
                running.add(name)
                try:
                    await anyio.sleep(seconds)
                finally:
                    try:
                        await anyio.sleep(0.1)
                    finally:
                        running.remove(name)
                ended[name] = anyio.current_time()
                return {"log": [name]}

            return work

        running, ended = set(), {}
        async with open_system(store=sim.store, trace=None) as system:
            builder = in_stages({"a": node("a", 1), "b": node("b", 3)})
            graph = builder.compile(checkpointer=ActorkitSaver(system))
            with sim.cancel_anywhere(by=by):
                await run_graph(graph, {"log": []}, thread())
            assert not running
            log = (await graph.aget_state(thread())).values.get("log", [])
            assert {it for it in ended if ended[it] < anyio.current_time() - 0.5} <= set(log)

    sweep(scenario, runs=200)


def in_two_attempts(sim, work):
    """Cancel `work` anywhere in a durable turn, cut the turn off, and let it run again."""

    async def first(self):
        with sim.cancel_anywhere(by="scope"):
            await work()
        was_left.set()
        await anyio.sleep(1000)

    async def second(self):
        await work()
        was_repeated.set()

    async def both():
        async with open_system(store=sim.store, trace=None, drain=0) as system:
            await (await clerk(system, first)).tell(Clerk.work)
            await was_left.wait()
        async with open_system(store=sim.store, trace=None) as system:
            await clerk(system, second)
            await was_repeated.wait()

    was_left, was_repeated = anyio.Event(), anyio.Event()
    return both()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_a_cancelled_pydantic_ai_run_keeps_the_records_of_its_finished_calls():
    async def scenario(sim):
        async def pay() -> str:
            await anyio.sleep(1)
            return "paid"

        async def respond(messages, info):
            steps.append(len(messages))
            return ai.ModelResponse(
                [ai.TextPart("Done.") if messages[1:] else ai.ToolCallPart("pay")]
            )

        async def work():
            await agent.run("Go")

        steps, capabilities = [], [ActorkitDurability()]
        agent = ai.Agent(FunctionModel(respond), name="a", tools=[pay], capabilities=capabilities)
        await in_two_attempts(sim, work)
        # Only the call that was in progress may be made twice.
        assert steps in ([1, 3], [1, 1, 3], [1, 3, 3])

    sweep(scenario, runs=200)


def test_a_cancelled_wait_of_pydantic_ai_lasts_only_for_the_rest_of_its_time():
    async def scenario(sim):
        durability, began = ActorkitDurability(), anyio.current_time()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(anyio.sleep, 6)  # This gives a moment to cancel in mid-wait.
            await in_two_attempts(sim, lambda: durability.durable_sleep(10))
        assert anyio.current_time() - began == pytest.approx(10, abs=0.1)

    sweep(scenario)
