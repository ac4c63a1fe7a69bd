"""The cancel sweep on agent frameworks that know nothing about the simulator."""

import asyncio
import operator
from collections import Counter
from functools import partial
from typing import Annotated, TypedDict

import pytest
from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from actorkit.testing import ScheduleFailure

pytestmark = pytest.mark.parametrize("backend", ["asyncio"])

RUNS = 120
THREAD = {"configurable": {"thread_id": "trip"}}


@pytest.fixture
def langgraph(monkeypatch):
    """Skips the test without LangGraph, and keeps LangGraph from sending traces anywhere."""
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    pytest.importorskip("langgraph")


class Work:
    """Does the slow part of a tool or a node, and records which ones are running."""

    def __init__(self):
        self.running, self.started = [], Counter()

    async def do(self, name):
        self.started[name] += 1
        self.running.append(name)
        try:
            await asyncio.to_thread(int)
        finally:
            self.running.remove(name)

    async def check_that_it_has_stopped(self):
        assert not self.running, f"{self.running} outlived the run"
        started = self.started.copy()
        await asyncio.sleep(60)
        assert self.started == started, f"{self.started - started} began after the run"
        assert asyncio.all_tasks() == {asyncio.current_task()}


def make_agent(work):
    """The model calls two async tools and a sync tool at once, and then joins their results."""

    async def model(messages, info):
        await work.do("model")
        if len(messages) == 1:
            return ModelResponse([ToolCallPart(tool.name) for tool in info.function_tools])
        return ModelResponse([TextPart(" ".join(part.content for part in messages[-1].parts))])

    async def flight() -> str:
        await work.do("flight")
        return "flight"

    async def hotel() -> str:
        await work.do("hotel")
        return "hotel"

    def price() -> str:
        return "price"

    return Agent(FunctionModel(model), name="planner", tools=[flight, hotel, price])


async def cancelled_agent(by, sim):
    work = Work()
    agent = make_agent(work)
    with sim.cancel_anywhere(by=by) as scope:
        await agent.run("Plan a trip.")
    if by == "task":
        assert scope.cancelled_caught == scope.cancel_called
    await work.check_that_it_has_stopped()
    assert (await agent.run("Plan a trip.")).output == "flight hotel price"


class Trip(TypedDict):
    done: Annotated[list[str], operator.add]


def make_graph(work):
    """`plan` leads to two async branches and a sync branch, and `book` waits for all three."""
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import START, StateGraph

    async def node(name, state):
        await work.do(name)
        return {"done": [name]}

    graph = StateGraph(Trip)
    for name in ("plan", "flight", "hotel", "book"):
        graph.add_node(name, partial(node, name))
    graph.add_node("price", lambda state: {"done": ["price"]})
    graph.add_edge(START, "plan")
    for branch in ("flight", "hotel", "price"):
        graph.add_edge("plan", branch)
    graph.add_edge(["flight", "hotel", "price"], "book")
    return graph.compile(checkpointer=InMemorySaver())


async def cancelled_graph(by, sim):
    work = Work()
    graph = make_graph(work)
    with sim.cancel_anywhere(by=by) as scope:
        await graph.ainvoke({"done": []}, THREAD)
    if by == "task":
        assert scope.cancelled_caught == scope.cancel_called
    await work.check_that_it_has_stopped()
    trip = await resume(graph)
    assert sorted(trip["done"]) == ["book", "flight", "hotel", "plan", "price"]


async def resume(graph):
    has_checkpoint = (await graph.aget_state(THREAD)).created_at is not None
    return await graph.ainvoke(None if has_checkpoint else {"done": []}, THREAD)


def check_that_it_replays(failure_of, scenario, mistake):
    failure = failure_of(scenario)
    assert mistake in str(failure)
    assert "not replay" not in str(failure)
    again = failure_of(scenario, seed=failure.seed)
    assert again.runs == 1 < failure.runs
    # Only the first line differs, because it has the number of the run.
    assert str(again).splitlines()[1:] == str(failure).splitlines()[1:]


def check_coverage(result):
    assert result.points > 20
    assert (result.points_missed, result.unrepeatable) == (0, ())


@pytest.mark.slow
@pytest.mark.parametrize("by", ["task", "scope"])
def test_a_cancelled_pydantic_ai_agent_stops_its_tools_and_can_run_again(explore, by):
    check_coverage(explore(partial(cancelled_agent, by), runs=RUNS, strict=True))


@pytest.mark.slow
def test_a_seed_replays_a_failure_of_a_pydantic_ai_agent(failure_of):
    async def scenario(sim):
        work = Work()
        agent = make_agent(work)
        with sim.cancel_anywhere() as scope:
            await agent.run("Plan a trip.")
        if scope.cancelled_caught:
            await agent.run("Plan a trip.")
        assert work.started["hotel"] == 1, "the retry booked a second hotel"

    check_that_it_replays(failure_of, scenario, "AssertionError: the retry booked a second hotel")


@pytest.mark.slow
@pytest.mark.usefixtures("langgraph")
def test_a_cancelled_langgraph_graph_stops_its_nodes_and_resumes_from_its_checkpoint(explore):
    check_coverage(explore(partial(cancelled_graph, "task"), runs=RUNS, strict=True))


@pytest.mark.usefixtures("langgraph")
@pytest.mark.xfail(raises=ScheduleFailure, reason="LangGraph 1.3.6 leaves the branches running")
def test_a_cancel_scope_stops_the_nodes_of_a_langgraph_graph(explore):
    """LangGraph cleans up in a new task, and a cancel scope cancels that task too.

    This also happens without the simulator: after `anyio.move_on_after` has ended `ainvoke`, the
    parallel nodes run to their end.
    """
    check_coverage(explore(partial(cancelled_graph, "scope"), runs=RUNS, strict=True))


@pytest.mark.usefixtures("langgraph")
def test_a_seed_replays_a_failure_of_a_langgraph_graph(failure_of):
    async def scenario(sim):
        work = Work()
        graph = make_graph(work)
        with sim.cancel_anywhere(by="task"):
            await graph.ainvoke({"done": []}, THREAD)
        await resume(graph)
        assert work.started["hotel"] == 1, "resuming booked a second hotel"

    check_that_it_replays(failure_of, scenario, "AssertionError: resuming booked a second hotel")
