"""Agents of the OpenAI Agents SDK in durable turns. As a program, this is the killed process."""

import asyncio
import dataclasses
import itertools
import json
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest.mock import NonCallableMock

import anyio
import pytest

pytest.importorskip("agents")

from agents.mcp import MCPServer
from agents.run_config import SandboxRunConfig
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from mcp.types import CallToolResult, TextContent, Tool as MCPTool
from openai import AsyncOpenAI, BadRequestError
from openai.types.responses import ResponseErrorEvent
from pydantic import BaseModel

import agents
from actorkit import (
    Actor,
    Breaker,
    DataError,
    Deadlock,
    MemoryStore,
    OutcomeUnknown,
    ReplayDiverged,
    Retry,
    Semaphore,
    StoreError,
    gather,
    handler,
    open_system,
    tool,
)
from actorkit.integrations.openai_agents import durable_agent
from actorkit.trace import open_trace, replay
from agents import (
    Agent,
    Handoff,
    Model,
    ModelProvider,
    ModelSettings,
    RunConfig,
    RunContextWrapper,
    Runner,
    RunState,
    UserError,
    function_tool,
    handoff,
)
from model_server import Refuses, Says, model_server
from virtual_time import VirtualLoop

agents.set_tracing_disabled(True)
pytestmark = pytest.mark.anyio

EXAMPLE = Path(__file__).parents[2] / "examples" / "openai_agents_sdk.py"
NO_PAUSE = {"backoff": None}


@pytest.fixture
def anyio_backend(request):
    """The SDK runs only on asyncio."""
    is_real = request.node.get_closest_marker("real_time")
    return "asyncio", {} if is_real else {"loop_factory": VirtualLoop}


class Fake(Model):
    """Makes the given tool calls, and then answers with their results and a serial number."""

    def __init__(self, *calls, model="fake", before=None, answer=None):
        self.calls, self.model, self.before, self.answer = calls, model, before, answer
        self.seen = []

    async def respond(self, call):
        self.seen.append(call)
        number = len(self.seen)
        if self.before:
            await self.before(call)
        ids = [f"{name}-{place}" for place, (name, _) in enumerate(self.calls)]
        results = {it.get("call_id"): it["output"] for it in call.input if "output" in it}
        if not results.keys() >= set(ids):
            output = [
                function_call(*it, call_id=id) for it, id in zip(self.calls, ids, strict=True)
            ]
        else:
            text = " ".join([*(str(results[id]) for id in ids), f"#{number}"])
            output = [assistant_message(self.answer or text)]
        usage = agents.Usage(requests=1, input_tokens=100, output_tokens=10, total_tokens=110)
        return ModelStep(output, usage)

    async def get_response(self, *args, **kwargs):
        return await ScriptedModel([ModelStep.respond(self.respond)]).get_response(*args, **kwargs)

    def stream_response(self, *args, **kwargs):
        return ScriptedModel([ModelStep.respond(self.respond)]).stream_response(*args, **kwargs)


class Worker(Actor):
    def __init__(self, work):
        self.work = work

    @handler
    async def run(self) -> object:
        return await self.work()


class Turn:
    """One durable turn, which a test cuts off and runs again."""

    def __init__(self, store=None):
        self.store, self.is_first, self._cut = store or MemoryStore(), True, anyio.Event()

    async def cut(self):
        """End the first run here, after the other tasks have had time to finish their calls."""
        if self.is_first:
            await anyio.sleep(10 if isinstance(asyncio.get_running_loop(), VirtualLoop) else 0)
            self._cut.set()
            await anyio.sleep_forever()

    async def start(self, work):
        """Return the result or the error of `work`, if it ends before it is cut off."""
        outcome = None

        async def then_cut():
            nonlocal outcome
            outcome = await outcome_of(work)
            await self.cut()

        async with open_system(store=self.store, drain=0) as system:
            ref = await system.spawn(partial(Worker, then_cut), name="worker", durable=True)
            await ref.options(message_id="1").tell(Worker.run)
            await self._cut.wait()
        self.is_first = False
        return outcome

    async def finish(self, work, may_wait=False):
        outcomes = []

        async def keep():
            outcomes.append(await outcome_of(work))

        async with open_system(store=self.store) as system:
            ref = await system.spawn(partial(Worker, keep), name="worker", durable=True)
            began = anyio.current_time()
            await ref.options(message_id="1").ask(Worker.run)
            # A call that is not sure of its record waits 30 seconds for another call to claim it.
            assert may_wait or anyio.current_time() - began < 25
        return outcomes[0]

    async def twice(self, work):
        return await self.start(work), await self.finish(work)


async def outcome_of(work):
    try:
        return await work()
    except Exception as error:
        return error


async def ask(agent, prompt="go", **options):
    return (await Runner.run(agent, prompt, **options)).final_output


async def ask_streamed(agent, prompt="go", **options):
    result = Runner.run_streamed(agent, prompt, **options)
    async for _ in result.stream_events():
        pass
    return result.final_output


both_runners = pytest.mark.parametrize("run", [ask, ask_streamed])


def tickets(**options):
    """Return a tool that gives out a new number in each call, and the list of those numbers."""
    issued = []

    async def ticket() -> str:
        issued.append(len(issued) + 1)
        return f"t{issued[-1]}"

    return function_tool(ticket, **options), issued


TICKET = ("ticket", {})


@dataclasses.dataclass
class User:
    name: str


# Records and keys


@pytest.mark.slow
@both_runners
async def test_finished_calls_are_not_repeated(run):
    (ticket, issued), model = tickets(), Fake(TICKET)
    agent = durable_agent(Agent("a", model=model, tools=[ticket]))
    assert await Turn().twice(partial(run, agent)) == ("t1 #2", "t1 #2")
    assert (issued, len(model.seen)) == ([1], 2)


async def test_equal_parallel_calls_keep_their_results_when_they_start_in_another_order():
    turn, (ticket, issued) = Turn(), tickets()

    class Reorder(agents.RunHooks):
        async def on_tool_start(self, context, agent, tool):
            await anyio.sleep(context.tool_call_id.endswith("0") == turn.is_first)

    agent = durable_agent(Agent("a", model=Fake(TICKET, TICKET), tools=[ticket]))
    assert await turn.twice(partial(ask, agent, hooks=Reorder())) == ("t2 t1 #2", "t2 t1 #2")
    assert issued == [1, 2]


@pytest.mark.slow
@both_runners
@pytest.mark.parametrize("together", ["actorkit", "asyncio"])
@pytest.mark.parametrize("differs", ["prompt", "context", "image", "previous_response_id"])
async def test_two_runs_with_equal_call_ids_keep_their_own_records(run, together, differs):
    turn, (ticket, issued), model = Turn(), tickets(), Fake(TICKET)
    agent = durable_agent(Agent("a", model=model, tools=[ticket]))

    async def one(name):
        await anyio.sleep((name == "ann") == turn.is_first)
        image = [{"role": "user", "content": [{"type": "input_image", "file_id": name}]}]
        options = {"context": {"context": User(name)}, "image": {"prompt": image}}
        return await run(agent, **options.get(differs, {differs: name}))

    async def work():
        if together == "asyncio":
            return await asyncio.gather(one("ann"), one("bob"))
        return await gather(partial(one, "ann"), partial(one, "bob"))

    first, second = await turn.twice(work)
    assert list(first) == list(second) == ["t2 #4", "t1 #2"]
    assert (issued, len(model.seen)) == ([1, 2], 4)


async def test_a_run_that_had_not_begun_does_not_take_the_records_of_another_context():
    turn, (ticket, _) = Turn(), tickets()
    agent = durable_agent(Agent("a", model=Fake(TICKET), tools=[ticket]))

    async def one(name):
        await (turn.cut() if name == "bob" else anyio.sleep(1))
        return await ask(agent, context=User(name))

    _, second = await turn.twice(lambda: asyncio.gather(one("ann"), one("bob")))
    assert second == ["t1 #2", "t2 #4"]


async def test_two_runs_that_are_exactly_alike_repeat_nothing():
    (ticket, issued), model = tickets(), Fake(TICKET)
    agent = durable_agent(Agent("a", model=model, tools=[ticket]))
    first, second = await Turn().twice(lambda: asyncio.gather(ask(agent), ask(agent)))
    assert sorted(first) == sorted(second) == ["t1 #3", "t2 #4"]
    assert (issued, len(model.seen)) == ([1, 2], 4)


async def test_a_context_that_differs_in_the_next_run_repeats_nothing():
    turn, (ticket, issued) = Turn(), tickets()
    agent = durable_agent(Agent("a", model=Fake(TICKET), tools=[ticket]))
    await turn.start(partial(ask, agent, context=User("process 1")))
    work = partial(ask, agent, context=User("process 2"))
    assert (await turn.finish(work, may_wait=True), issued) == ("t1 #2", [1])


async def test_a_changed_prompt_gets_a_new_answer():
    turn, agent = Turn(), durable_agent(Agent("a", model=Fake()))
    assert await turn.start(partial(ask, agent, "old")) == "#1"
    assert await turn.finish(partial(ask, agent, "new")) == "#2"


async def test_a_changed_prompt_does_not_repeat_a_tool_that_must_not_repeat():
    turn, (ticket, issued) = Turn(), tickets()
    agent = Agent("a", model=Fake(TICKET), tools=[ticket])
    agent = durable_agent(agent, tool_options={"ticket": {"on_unknown": "fail"}})
    await turn.start(partial(ask, agent, "old"))
    assert isinstance(await turn.finish(partial(ask, agent, "new"), may_wait=True), ReplayDiverged)
    assert issued == [1]


@pytest.mark.parametrize(("before", "after"), [(ask, ask_streamed), (ask_streamed, ask)])
async def test_other_instructions_settings_model_runner_and_item_ids_repeat_nothing(before, after):
    turn, (ticket, issued), new_model = Turn(), tickets(), Fake(TICKET, model="newer")
    old = Agent("a", instructions="Be brief.", model=Fake(TICKET), tools=[ticket])
    new = old.clone(instructions="Be kind.", model=new_model, model_settings={"max_tokens": 9})
    prompt = {"role": "user", "content": "go"}
    await turn.start(partial(before, durable_agent(old), [{**prompt, "id": "x"}]))
    assert await turn.finish(partial(after, durable_agent(new), [{**prompt, "id": "y"}])) == "t1 #2"
    assert (issued, new_model.seen) == ([1], [])


# Models


class Provider(ModelProvider):
    def __init__(self, model):
        self.model, self.names = model, set()

    def get_model(self, model_name):
        self.names.add(model_name)
        return self.model


@pytest.mark.slow
@both_runners
@pytest.mark.parametrize("name", ["gpt-5.2", "openai/gpt-5.2", None])
@pytest.mark.parametrize("settings", [{}, {"model_settings": {"tool_choice": "required"}}])
async def test_a_model_name_goes_to_the_provider_with_the_usual_settings(run, name, settings):
    agent = Agent("a", model=name, tools=[tickets()[0]], **settings)
    plain, durable = (Provider(Fake(TICKET, model="gpt-5.2")) for _ in range(2))
    config = partial(RunConfig, model_settings=ModelSettings(max_tokens=7))
    await run(agent, run_config=config(model_provider=plain))
    work = partial(run, durable_agent(agent), run_config=config(model_provider=durable))
    assert await Turn().twice(work) == ("t2 #2", "t2 #2")
    assert durable.names == {name}
    sent, usual = ([call.model_settings for call in it.model.seen] for it in (durable, plain))
    assert sent == usual
    assert (sent[0].reasoning is None) == bool(settings)


@pytest.mark.slow
@pytest.mark.real_time
@pytest.mark.parametrize("cls", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
@both_runners
async def test_the_real_models_against_a_server(cls, run):
    calls = (("ticket", "{}"),)
    replies = [Says(calls=calls), Says("All done.")]
    if run is ask:
        replies = [Refuses(200, body=body) for body in whole_replies(cls)]
    with model_server(Refuses(503), *replies, Refuses(400, "too long")) as server:
        async with AsyncOpenAI(base_url=server.url, api_key="made-up", max_retries=0) as client:
            ticket, issued = tickets()
            agent = Agent("a", model=cls("gpt-4o", client), tools=[ticket])
            agent = durable_agent(agent, model_options={"retry": Retry(on="service", **NO_PAUSE)})

            async def work():
                return await run(agent), await outcome_of(partial(run, agent, "more"))

            for answer, error in await Turn().twice(work):
                assert answer == "All done."
                assert isinstance(error, BadRequestError)
    assert (issued, len(server.seen)) == ([1], 4)
    assert '"t1"' in json.dumps(server.seen[2].body)


def whole_replies(cls):
    if cls is agents.OpenAIResponsesModel:
        items = function_call("ticket", {}, call_id="call_1"), assistant_message("All done.")
        return [{"id": "resp_1", "output": [item.to_dict()]} for item in items]
    call = {"id": "call_1", "type": "function", "function": {"name": "ticket", "arguments": "{}"}}
    messages = {"tool_calls": [call]}, {"content": "All done."}
    return [{"id": "1", "choices": [{"message": {"role": "assistant", **it}}]} for it in messages]


def stream_of(*texts, pause=0):
    """A model step whose answer arrives in these pieces."""

    async def events(call):
        model = ScriptedModel([[assistant_message("".join(texts))]])
        options = dict.fromkeys(["previous_response_id", "conversation_id", "prompt"])
        arguments = None, "", ModelSettings(), [], None, [], agents.ModelTracing.DISABLED
        async for event in model.stream_response(*arguments, **options):
            if event.type == "response.output_text.delta":
                for text in texts:
                    yield event.model_copy(update={"delta": text})
                    await anyio.sleep(pause)
            else:
                yield event

    return ModelStep.stream(events)


@pytest.mark.slow
async def test_a_stream_is_live_at_first_and_then_comes_from_the_record():
    agent = durable_agent(Agent("a", model=ScriptedModel([stream_of("Hel", "lo", pause=1)])))

    async def work():
        began, result = anyio.current_time(), Runner.run_streamed(agent, "go")
        return [
            (event.data.delta, round(anyio.current_time() - began))
            async for event in result.stream_events()
            if event.type == "raw_response_event" and hasattr(event.data, "delta")
        ]

    assert await Turn().twice(work) == ([("Hel", 0), ("lo", 1)], [("Hello", 0)])


async def test_a_stream_that_ends_with_a_failure_is_retried():
    failure = ResponseErrorEvent(type="error", message="overloaded", sequence_number=0)
    model = ScriptedModel([ModelStep.stream([failure]), stream_of("fine")])
    retry = Retry(on=agents.ModelBehaviorError, **NO_PAUSE)
    agent = durable_agent(Agent("a", model=model), model_options={"retry": retry})
    assert await Turn().twice(partial(ask_streamed, agent)) == ("fine", "fine")


async def test_a_stream_that_was_cut_off_starts_again():
    turn, model = Turn(), ScriptedModel([stream_of("lo", "st", pause=1000), stream_of("whole")])
    work = partial(ask_streamed, durable_agent(Agent("a", model=model)))
    await turn.start(lambda: gather(work, turn.cut))
    assert await turn.finish(work) == "whole"


async def test_a_cancelled_stream_releases_its_guards():
    slots = Semaphore(1)
    model = ScriptedModel([stream_of("a", "b", pause=1000), stream_of("next")])
    agent = durable_agent(Agent("a", model=model), model_options={"guards": [slots]})
    result = Runner.run_streamed(agent, "go")
    async for event in result.stream_events():
        if hasattr(getattr(event, "data", None), "delta"):
            result.cancel()
    with anyio.fail_after(1):
        assert await ask_streamed(agent) == "next"


@both_runners
async def test_a_models_wish_to_continue_and_its_usage_are_recorded(run):
    usage = agents.Usage(requests=1, input_tokens=5, output_tokens=2, total_tokens=7)
    steps = [ModelStep([assistant_message("wait")], end_turn=False), [assistant_message("done")]]
    agent = durable_agent(Agent("a", model=ScriptedModel(steps, default_usage=usage)))

    class Count(agents.RunHooks):
        async def on_agent_end(self, context, agent, output):
            totals.append(context.usage.total_tokens)

    totals = []
    assert await Turn().twice(partial(run, agent, hooks=Count())) == ("done", "done")
    assert totals == [14, 14]


# Handoffs, agents as tools, and approvals


@pytest.mark.parametrize("kind", ["agent", "handoff", "by hand"])
async def test_handoffs_in_a_cycle_are_recorded(kind):
    ticket, issued = tickets()
    front = Agent("front", model=Fake(("transfer_to_back", {})))
    back = Agent("back", model=Fake(TICKET, ("transfer_to_front", {})), tools=[ticket])

    async def choose(context, arguments):
        return back

    by_hand = Handoff("transfer_to_back", "", {}, choose, "back")
    front.handoffs = [{"agent": back, "handoff": handoff(back), "by hand": by_hand}[kind]]
    back.handoffs = [front]
    agent = durable_agent(front, tool_options={"ticket": {"timeout": 5}})
    for result in await Turn().twice(partial(Runner.run, agent, "go")):
        assert result.last_agent is agent
        assert result.final_output == '{"assistant": "back"} #2'
    assert (issued, len(front.model.seen), len(back.model.seen)) == ([1], 2, 1)
    assert back.tools == [ticket]


@pytest.mark.parametrize("on_stream", [None, lambda event: None])
async def test_an_agent_that_is_a_tool_resumes_in_the_middle(on_stream):
    turn, (ticket, issued) = Turn(), tickets()

    async def cut_before_the_answer(call):
        if len(call.input) > 1:
            await turn.cut()

    class Reorder(agents.RunHooks):
        async def on_tool_start(self, context, agent, tool):
            await anyio.sleep(context.tool_call_id.endswith("0") == turn.is_first)

    inner = Agent("inner", model=Fake(TICKET, before=cut_before_the_answer), tools=[ticket])
    calls = [("helper", {"input": "same"})] * 2
    outer = Agent("outer", model=Fake(*calls))
    outer.tools = [inner.as_tool("helper", "Helps.", on_stream=on_stream)]
    _, answer = await turn.twice(partial(ask, durable_agent(outer), hooks=Reorder()))
    assert answer == "t2 #5 t1 #6 #2"
    assert issued == [1, 2]


async def test_a_callback_may_run_another_agent_in_the_task_of_the_run():
    ticket, issued = tickets()
    checker = durable_agent(Agent("checker", model=Fake(TICKET), tools=[tickets()[0]]))

    async def check(data):
        await ask(checker, f"check {len(data.model_data.input)} items")
        return data.model_data

    agent = durable_agent(Agent("a", model=Fake(TICKET), tools=[ticket]))
    work = partial(ask, agent, run_config=RunConfig(call_model_input_filter=check))
    assert (await Turn().twice(work), issued) == (("t1 #2", "t1 #2"), [1])


async def test_an_agent_that_is_already_durable_keeps_its_options():
    slow = Agent("slow", model=Fake(before=lambda call: anyio.sleep(5)))
    helper = durable_agent(slow, model_options={"timeout": 9}).as_tool("helper", "Helps.")
    outer = Agent("outer", model=Fake(("helper", {"input": "x"})), tools=[helper])
    assert await ask(durable_agent(outer, model_options={"timeout": 1})) == "#1 #2"


@pytest.mark.slow
@pytest.mark.parametrize("place", ["own tool", "agent as tool", "after a handoff"])
@pytest.mark.parametrize("is_approved", [True, False])
async def test_approvals(place, is_approved):
    ticket, issued = tickets(needs_approval=True)
    agent = inner = Agent("inner", model=Fake(TICKET), tools=[ticket])
    if place == "agent as tool":
        agent = Agent("a", model=Fake(("t", {"input": "x"})), tools=[inner.as_tool("t", "")])
    elif place == "after a handoff":
        agent = Agent("a", model=Fake(("transfer_to_inner", {})), handoffs=[handoff(inner)])
    agent, before_the_decision = durable_agent(agent), []

    async def work():
        paused = await Runner.run(agent, "go")
        before_the_decision.append(len(issued))
        state = await RunState.from_string(agent, paused.to_state().to_string())
        [question] = state.get_interruptions()
        (state.approve if is_approved else state.reject)(question)
        return await ask(agent, state)

    first, second = await Turn().twice(work)
    assert first == second
    assert first.startswith("t1 #2" if is_approved else "Tool execution was not approved.")
    assert (before_the_decision[0], len(issued), len(inner.model.seen)) == (0, is_approved, 2)


@pytest.mark.parametrize(("amount", "must_ask"), [(5, False), (500, True), ("500", True)])
async def test_an_approval_function_is_not_trusted_with_arguments_that_change(amount, must_ask):
    async def is_large(context, arguments, call_id):
        return arguments["amount"] == 500

    @function_tool(needs_approval=is_large)
    async def pay(amount: int) -> str:
        return "paid"

    agent = durable_agent(Agent("a", model=Fake(("pay", {"amount": amount})), tools=[pay]))
    assert bool((await Runner.run(agent, "go")).interruptions) == must_ask


# Results


class Order(BaseModel):
    id: int
    items: tuple[str, ...]


class Opaque:
    """Its text is different in each process, like the default `repr`."""

    serial = itertools.count()

    def __init__(self):
        self.text = f"opaque {next(self.serial)}"

    def __str__(self):
        return self.text


ORDER = Order(id=1, items=("tea",))
IMAGE = agents.ToolOutputImage(image_url="data:image/png;base64,AAAA")


@pytest.mark.parametrize(
    ("declared", "value", "rebuilt"),
    [
        (Order, ORDER, ORDER),
        (list[User], [User("ann")], [User("ann")]),
        (object, {"b": 1, "a": [None, 1.5]}, {"b": 1, "a": [None, 1.5]}),
        (None, None, None),
        (agents.ToolOutputImage, IMAGE, IMAGE),
        (object, [IMAGE], [IMAGE.model_dump()]),
        (object, ORDER, str(ORDER)),
        (Opaque, Opaque(), "opaque 0"),
        (bytes, b"\xff", "b'\\xff'"),
    ],
)
async def test_results_reach_the_model_as_usual_and_keep_declared_types(declared, value, rebuilt):
    async def look() -> declared:
        calls.append(1)
        return value

    calls, agent = [], Agent("a", model=Fake(("look", {})), tools=[function_tool(look)])
    usual = (await Runner.run(agent, "go")).new_items[1]
    for result in await Turn().twice(partial(Runner.run, durable_agent(agent), "go")):
        assert result.new_items[1].raw_item == usual.raw_item
        assert result.new_items[1].output == rebuilt
    assert (len(calls), len(agent.model.seen)) == (2, 4)
    assert (await Runner.run(durable_agent(agent), "go")).new_items[1].output is value


async def test_a_changed_result_type_does_not_repeat_the_next_model_call():
    class NewOrder(Order):
        note: str = ""

    def agent_with(cls):
        async def look() -> cls:
            return cls(id=1, items=())

        return durable_agent(Agent("a", model=model, tools=[function_tool(look)]))

    turn, model = Turn(), Fake(("look", {}))
    assert await turn.start(partial(ask, agent_with(Order))) == "id=1 items=() #2"
    assert await turn.finish(partial(ask, agent_with(NewOrder))) == "id=1 items=() #2"


@both_runners
async def test_structured_output(run):
    model = Fake(answer=ORDER.model_dump_json())
    agent = durable_agent(Agent("a", model=model, output_type=Order))
    assert await Turn().twice(partial(run, agent)) == (ORDER, ORDER)
    assert len(model.seen) == 1


@pytest.mark.real_time
async def test_a_plain_function_and_a_tool_built_by_hand():
    calls = []

    @function_tool
    def plain() -> str:
        calls.append("plain")
        return "p"

    async def invoke(context, arguments):
        calls.append("by hand")
        return "h"

    tools = [plain, agents.FunctionTool("by_hand", "", {}, invoke)]
    agent = durable_agent(Agent("a", model=Fake(("plain", {}), ("by_hand", {})), tools=tools))
    assert await Turn().twice(partial(ask, agent)) == ("p h #2", "p h #2")
    assert sorted(calls) == ["by hand", "plain"]


class Shop(MCPServer):
    name = "shop"
    connect = cleanup = list_prompts = get_prompt = None

    def __init__(self, failures=0, **options):
        super().__init__(**options)
        self.calls, self.failures = 0, failures

    async def list_tools(self, run_context=None, agent=None):
        return [MCPTool(name="buy", input_schema={"type": "object"})]

    async def call_tool(self, tool_name, arguments, meta=None):
        self.calls += 1
        if self.calls <= self.failures:
            raise ConnectionError("the shop is down")
        return CallToolResult(content=[TextContent(type="text", text=f"receipt {self.calls}")])


async def test_mcp_calls_are_recorded_and_retried():
    shop = Shop(failures=1, custom_data_extractor=lambda context: {"tool": context.tool_name})
    agent = Agent("a", model=Fake(("buy", {})), mcp_servers=[shop])
    agent = durable_agent(agent, tool_options={"buy": {"retry": Retry(on="service", **NO_PAUSE)}})
    for result in await Turn().twice(partial(Runner.run, agent, "go")):
        assert "receipt 2" in result.final_output
        assert result.new_items[1].custom_data == {"tool": "buy"}
    assert shop.calls == 2


# Failures


def failing(error, **options):
    async def fail() -> str:
        calls.append(1)
        raise error

    calls = []
    return Agent("a", model=Fake(("fail", {})), tools=[function_tool(fail, **options)]), calls


async def test_a_retry_sees_the_real_failure_and_the_model_sees_its_text():
    agent, calls = failing(ConnectionError("down"), failure_error_function=lambda _, e: repr(e))
    agent = durable_agent(
        agent, tool_options={"*": {"retry": Retry(on=ConnectionError, **NO_PAUSE)}}
    )
    assert await Turn().twice(partial(ask, agent)) == ("ConnectionError('down') #2",) * 2
    assert len(calls) == 3


async def test_a_breaker_opens_outside_a_durable_turn_and_a_tools_options_add_to_the_defaults():
    agent, calls = failing(ConnectionError("down"))
    options = {"*": {"guards": iter([Breaker(failures=2)])}, "fail": {"timeout": 5}}
    agent = durable_agent(agent, tool_options=options)
    for _ in range(4):
        assert (await ask(agent)).startswith("An error occurred")
    assert len(calls) == 2


@pytest.mark.parametrize(
    "options",
    [{}, {"timeout_error_function": lambda *_: "late"}, {"timeout_behavior": "raise_exception"}],
)
async def test_the_sdks_timeout_of_a_tool_works_as_usual_and_is_recorded(options):
    @function_tool(timeout=1, **options)
    async def slow() -> str:
        calls.append(1)
        await anyio.sleep(5)
        return "on time"

    calls, agent = [], Agent("a", model=Fake(("slow", {})), tools=[slow])
    usual = await outcome_of(partial(ask, agent))
    agent.model.seen.clear()
    for outcome in await Turn().twice(partial(ask, durable_agent(agent))):
        assert isinstance(outcome, type(usual))
        assert str(outcome) == str(usual)
    assert len(calls) == 2


@both_runners
@pytest.mark.parametrize("place", ["tool", "actorkit tool", "task group", "agent as tool", "run"])
async def test_the_handler_catches_the_unknown_outcome_of_a_call_that_was_cut_off(run, place):
    turn, calls = Turn(), []

    async def charge() -> str:
        calls.append(1)
        await turn.cut()
        return "paid"

    async def pay() -> str:
        if place == "task group":
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(tool(on_unknown="fail")(charge))
        return await (tool(on_unknown="fail")(charge) if place == "actorkit tool" else charge)()

    agent = payer = Agent("payer", model=Fake(("pay", {})), tools=[function_tool(pay)])
    options = {} if place in ("actorkit tool", "task group") else {"pay": {"on_unknown": "fail"}}

    @function_tool
    async def helper(input: str) -> str:
        return await ask(durable_agent(payer, tool_options=options))

    if place in ("agent as tool", "run"):
        tools = [helper if place == "run" else payer.as_tool("helper", "")]
        agent = Agent("a", model=Fake(("helper", {"input": "x"})), tools=tools)
    durable = durable_agent(agent, tool_options={} if place == "run" else options)
    _, error = await turn.twice(partial(run, durable))
    assert isinstance(error, OutcomeUnknown)
    assert (len(calls), len(payer.model.seen), len(agent.model.seen)) == (1, 1, 1)


@pytest.mark.parametrize("cls", [ReplayDiverged, Deadlock, StoreError, DataError])
@pytest.mark.parametrize("place", ["tool", "handoff", "model of an agent as tool"])
async def test_actorkits_errors_never_become_text(cls, place):
    async def fail(*_):
        raise cls("stop")

    agent, _ = failing(cls("stop"))
    if place == "handoff":
        way = handoff(agent, on_handoff=lambda _: fail(), failure_error_function=lambda *_: "text")
        agent = Agent("front", model=Fake(("transfer_to_a", {})), handoffs=[way])
    elif place != "tool":
        helper = Agent("inner", model=Fake(before=fail)).as_tool("helper", "")
        agent = Agent("a", model=Fake(("helper", {"input": "x"})), tools=[helper])
    for error in await Turn().twice(partial(ask, durable_agent(agent))):
        assert isinstance(error, cls)
        assert str(error) == "stop"
    assert len(agent.model.seen) == 1


# What is refused


class History:
    session_id, session_settings = "1", None
    pop_item = clear_session = None

    async def get_items(self, limit=None):
        return []

    async def add_items(self, items):
        pass


UNRECORDED = {
    "RunConfig\\(model": lambda: ({}, {"run_config": RunConfig(model=Fake())}),
    "Session": lambda: ({}, {"session": History()}),
    "input_queue": lambda: ({}, {"run_config": RunConfig(input_queue=agents.RunInputQueue())}),
    "sandbox": lambda: ({}, {"run_config": RunConfig(sandbox=SandboxRunConfig())}),
    "timeout of ModelSettings": lambda: ({"model_settings": {"timeout": 5}}, {}),
    "retries of": lambda: ({}, {"run_config": {"model_settings": {"retry": {"max_retries": 1}}}}),
    "its ShellTool": lambda: ({"tools": [agents.ShellTool(lambda request: "")]}, {}),
    "its LocalShellTool": lambda: ({"tools": [agents.LocalShellTool(lambda request: "")]}, {}),
    "its CustomTool": lambda: ({"tools": [agents.CustomTool("c", "", lambda *_: "")]}, {}),
    "its ComputerTool": lambda: (
        {"tools": [agents.ComputerTool(NonCallableMock(agents.Computer))]},
        {},
    ),
    "its ApplyPatchTool": lambda: ({"tools": [agents.ApplyPatchTool(object())]}, {}),
}


@both_runners
@pytest.mark.parametrize("words", UNRECORDED)
async def test_what_would_go_unrecorded_is_refused_only_in_a_durable_turn(run, words):
    fields, options = UNRECORDED[words]()
    agent = durable_agent(Agent("a", model=(model := Fake()), **fields))
    with pytest.raises(UserError, match=words):
        raise await Turn().finish(partial(run, agent, **options))
    assert model.seen == []
    assert await run(agent, **UNRECORDED[words]()[1]) == "#1"


async def test_a_refusal_inside_an_agent_that_is_a_tool_reaches_the_handler():
    helper = Agent("inner", model=Fake()).as_tool("helper", "", session=History())
    agent = durable_agent(Agent("a", model=Fake(("helper", {"input": "x"})), tools=[helper]))
    with pytest.raises(UserError, match=r"inner cannot run.*Session"):
        raise await Turn().finish(partial(ask, agent))


async def test_hosted_tools_are_allowed():
    tools = [agents.WebSearchTool(), agents.ShellTool(environment={"type": "container_auto"})]
    agent = durable_agent(Agent("a", model=Fake(), tools=tools))
    assert await Turn().twice(partial(ask, agent)) == ("#1", "#1")


async def test_a_clone_of_a_subclass_and_a_tool_that_is_added_later_are_recorded():
    @dataclasses.dataclass
    class Clerk(Agent):
        desk: int = 0

    (ticket, issued), model = tickets(), Fake(TICKET)
    agent = durable_agent(Clerk("a", desk=3)).clone(name="b", model=model)
    agent.tools.append(ticket)
    assert await Turn().twice(partial(ask, agent)) == ("t1 #2", "t1 #2")
    assert (isinstance(agent, Clerk), agent.desk, issued) == (True, 3, [1])


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"tool_options": {"tikket": {}}}, ValueError, "'tikket'.*are: ticket"),
        ({"tool_options": {"helper": {}}}, ValueError, "as_tool"),
        ({"tool_options": {"timeout": 5}}, TypeError, "is a dict"),
        ({"tool_options": {"*": {"on_unknown": "skip"}}}, ValueError, "on_unknown"),
        ({"model_options": {"retries": 2}}, TypeError, "no option retries"),
    ],
)
def test_invalid_options(options, error, words):
    agent = Agent("a", tools=[tickets()[0], Agent("b").as_tool("helper", "")])
    with pytest.raises(error, match=words):
        durable_agent(agent, **options)


def test_invalid_agents():
    with pytest.raises(TypeError, match=r"takes an agents\.Agent"):
        durable_agent("a")
    with pytest.raises(TypeError, match="already durable"):
        durable_agent(durable_agent(Agent("a")))
    helper = Agent("b").as_tool("helper", "")
    helper.on_invoke_tool = partial(helper.on_invoke_tool)
    with pytest.raises(UserError, match="changed after as_tool"):
        durable_agent(Agent("a", tools=[helper]))


async def test_a_wrong_name_is_reported_when_the_mcp_servers_have_listed_their_tools():
    agent = durable_agent(Agent("a", model=Fake(), mcp_servers=[Shop()]), tool_options={"by": {}})
    with pytest.raises(UserError, match=r"'by'.*are: buy"):
        await ask(agent)


def test_the_import_error_names_the_extra(monkeypatch):
    package = "actorkit.integrations.openai_agents"
    for name in [name for name in sys.modules if name.startswith(package)]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "agents", None)
    with pytest.raises(ImportError, match=r"pip install .*\[openai-agents\]"):
        __import__(package)


# The trace and replay


@pytest.mark.real_time
@both_runners
async def test_the_trace_shows_each_call_and_a_replay_needs_no_model(run, tmp_path):
    (ticket, issued), provider = tickets(), Provider(Fake(TICKET, TICKET, model="gpt-4o"))
    agent = durable_agent(Agent("a", instructions="Be brief.", model="gpt-4o", tools=[ticket]))
    prompt = "go to postgres://ann:made-up-password@localhost/db"  # The trace masks the password.
    work = partial(run, agent, prompt, run_config=RunConfig(model_provider=provider))
    async with open_system(store=tmp_path / "a.db") as system:
        ref = await system.spawn(partial(Worker, work), name="worker", durable=True)
        answer = await ref.ask(Worker.run)
    async with open_trace(tmp_path / "a.db") as trace:
        [recorded] = await trace.runs()
        recording = await trace.recording(recorded.id)
    assert [it.name for it in recording.spans if it.kind == "tool"] == ["ticket", "ticket"]
    _, last = (it for it in recording.spans if it.kind == "model")
    assert (last.name, last.input_tokens, last.output_tokens) == ("chat gpt-4o", 100, 10)
    assert last.cost == pytest.approx(0.00035)
    assert (last.input["instructions"], last.output["text"]) == ("Be brief.", answer)
    assert [it["text"] for it in last.input["messages"][-2:]] == ["t1", "t2"]

    class NoKey(ModelProvider):
        def get_model(self, model_name):
            raise UserError("there is no key")

    work = partial(run, agent, prompt, run_config=RunConfig(model_provider=NoKey()))
    replayed = await replay(recording, {"worker": partial(Worker, work)})
    assert (replayed.difference, replayed.result(), issued) == (None, answer, [1, 2])


# Real kills


def run_program(*arguments):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    return done.returncode, done.stdout.splitlines() or done.stderr


async def killed_process(store, stage):
    """Two runs at once, each with parallel calls. Stage 1 dies in a tool, and 2 in a payment."""

    die = partial(os.kill, os.getpid(), signal.SIGKILL)
    ended = {"ann": anyio.Event(), "a tool of bob": anyio.Event()}

    class Watch(agents.RunHooks):
        async def on_tool_end(self, context, agent, tool, result):
            if context.context.name == "bob":
                ended["a tool of bob"].set()

    @function_tool
    async def look(context: RunContextWrapper[User], what: str) -> set[str]:
        if (stage, context.context.name, what) == (1, "bob", "slow"):
            for event in ended.values():
                await event.wait()
            die()
        print("look", context.context.name, what, flush=True)
        # The order of a set's text differs between processes.
        return {f"{context.context.name}-{what}-{number}" for number in range(9)}

    @function_tool
    async def pay() -> str:
        print("pay", flush=True)
        die()

    async def note(call):
        print("model", flush=True)

    calls = ("look", {"what": "fast"}), ("look", {"what": "slow"})
    agent = durable_agent(Agent("a", model=Fake(*calls, before=note), tools=[look]))
    payer = Agent("payer", model=Fake(("pay", {}), before=note), tools=[pay])
    payer = durable_agent(payer, tool_options={"pay": {"on_unknown": "fail"}})

    async def one(name, run):
        await anyio.sleep(0.05 * ((name == "ann") == (stage == 1)))
        answer = await run(agent, context=User(name), hooks=Watch())
        if name == "ann":
            ended["ann"].set()
        return answer.count(name)

    async def work():
        counts = await asyncio.gather(one("ann", ask), one("bob", ask_streamed))
        try:
            return await ask(payer)
        except OutcomeUnknown:
            return f"{counts} unknown"

    async with open_system(store=store) as system:
        ref = await system.spawn(partial(Worker, work), name="worker", durable=True)
        print(await ref.options(message_id="1").ask(Worker.run))


@pytest.mark.slow
def test_a_process_that_is_killed_twice_repeats_no_finished_call(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1] / "support"), os.pathsep)
    code, lines = run_program(__file__, tmp_path / "a.db", 1)
    looks = ["look ann fast", "look ann slow", "look bob fast"]
    assert (code, sorted(lines)) == (-9, [*looks, "model", "model", "model"])
    second = ["look bob slow", "model", "model", "pay"]
    assert run_program(__file__, tmp_path / "a.db", 2) == (-9, second)
    assert run_program(__file__, tmp_path / "a.db", 3) == (0, ["[18, 18] unknown"])


@pytest.mark.slow
def test_the_example(tmp_path):
    command = EXAMPLE, "--store", tmp_path / "a.db"
    before = ["The model asks for a refund.", "The bank refunds order-17."]
    assert run_program(*command, "--die") == (-9, before)
    after = ["The model writes its answer.", "Your money is on its way."]
    assert run_program(*command) == (0, after)


if __name__ == "__main__":
    anyio.run(killed_process, sys.argv[1], int(sys.argv[2]))
