"""A pydantic-ai agent in a durable turn."""

import gc
import subprocess
import sys
import uuid
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Annotated

import anyio
import pydantic
import pydantic_ai as ai
import pytest
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.test import TestModel
from pydantic_ai.toolsets import AbstractToolset, DynamicToolset, FunctionToolset

from actorkit import DataError, MemoryStore, OutcomeUnknown, Retry, Semaphore, open_system
from actorkit.integrations.pydantic_ai import ActorkitDurability
from actorkit.testing import explore
from actorkit.trace import open_trace, replay
from stored import Clerk, clerk, run_for
from virtual_time import VirtualLoop

PROGRAM = Path(__file__).parents[1] / "support" / "pydantic_ai_process.py"


@pytest.fixture
def anyio_backend(request):
    """A pydantic-ai agent needs asyncio."""
    is_real = request.node.get_closest_marker("real_time")
    return "asyncio", {} if is_real else {"loop_factory": VirtualLoop}


def killed_and_resumed(scenario, folder):
    command = [sys.executable, PROGRAM, scenario, folder]
    run = partial(subprocess.run, capture_output=True, text=True, timeout=25)
    first, second = run([*command, "first"]), run([*command, "second"])
    assert (first.returncode, second.returncode) == (-9, 0), first.stderr + second.stderr
    return second.stdout.strip(), Counter((folder / "effects").read_text().splitlines())


@pytest.mark.slow
def test_a_kill_among_parallel_calls_repeats_only_the_unfinished_call(tmp_path):
    output, effects = killed_and_resumed("parallel", tmp_path)
    assert output.split(", ") == [
        "ann paid gas in the first run",
        "ann paid slow in the second run",
        "ann paid rent in the first run",
    ]
    assert [effect for effect, count in effects.items() if count > 1] == ["pay ann slow"]


@pytest.mark.slow
def test_a_payment_that_a_kill_cut_off_can_be_unknown(tmp_path):
    output, effects = killed_and_resumed("unknown", tmp_path)
    assert (output, effects["pay ann slow"]) == ("unknown", 1)


@pytest.mark.slow
def test_runs_at_once_with_one_prompt_keep_their_own_results(tmp_path):
    output, effects = killed_and_resumed("concurrent", tmp_path)
    assert output == str(
        [
            "ann paid gas in the first run",
            "bob paid gas in the first run",
            "cy paid gas in the second run",
        ]
    )
    payments = {f"pay {user} gas": 1 for user in ("ann", "bob", "cy")}
    assert effects == {"model 1 gas": 3, "model 3 gas": 3, **payments}


@pytest.mark.slow
def test_a_changed_prompt_gets_a_new_answer(tmp_path):
    assert killed_and_resumed("changed", tmp_path)[0] == "ann paid rent in the second run"


def agent_with(*tools, model=None, toolsets=(), **options):
    capabilities = [ActorkitDurability(**options)]
    return ai.Agent(
        model or TestModel(), name="a", tools=tools, toolsets=toolsets, capabilities=capabilities
    )


async def twice(script):
    """Cut the turn off after its work, let it run again, and return both results."""

    async def cut_off(self):
        results.append(await script())
        await anyio.sleep(10 * (len(results) == 1))

    store, results = MemoryStore(), []
    await run_for(5, store, cut_off, start=True)
    await run_for(5, store, cut_off)
    assert len(results) == 2
    return results


async def in_a_turn(script, store=None):
    async def catching(self):
        try:
            outcomes.append(await script())
        except Exception as error:
            outcomes.append(error)

    outcomes = []
    async with open_system(store=store or MemoryStore()) as system:
        await (await clerk(system, catching)).ask(Clerk.work)
    return outcomes[0]


@pytest.fixture
def calls():
    return []


@pytest.fixture
def book(calls):
    async def book(
        room: int, id: Annotated[str, pydantic.Field(default_factory=uuid.uuid4)]
    ) -> str:
        calls.append(room)
        return f"booking {id}"

    return book


@pytest.mark.anyio
async def test_a_resumed_run_has_the_same_messages_and_usage(book, calls):
    async def script():
        first = await agent.run(["Book it.", ai.BinaryContent(b"\xff", media_type="image/png")])
        second = await agent.run("Again.", message_history=first.all_messages())
        return second.output, len(first.new_messages()), len(second.new_messages()), second.usage

    agent = agent_with(book)
    first, second = await twice(script)
    assert first == second
    assert (first[1:3], calls) == ((4, 2), [0])


@pytest.mark.anyio
async def test_a_request_to_retry_and_an_error_are_recorded(calls):
    async def fussy() -> str:
        calls.append("call")
        raise ai.ModelRetry("Again.") if len(calls) == 1 else LookupError("nobody")

    async def script():
        with pytest.raises(LookupError, match="nobody"):
            await agent_with(fussy).run("Go")

    await twice(script)
    assert calls == ["call", "call"]


@pytest.mark.anyio
async def test_events_are_live_and_a_streamed_run_is_recorded(book, calls):
    async def watch(ctx, events):
        kinds.extend([event.event_kind async for event in events])

    async def script():
        async with agent_with(book, event_stream_handler=watch).run_stream("Go") as run:
            return await run.get_output()

    kinds = []
    first, second = await twice(script)
    assert (first, calls) == (second, [0])
    assert {"part_start", "function_tool_call", "function_tool_result"} <= set(kinds)


@pytest.mark.anyio
async def test_the_trace_has_each_call_with_its_tokens_and_can_be_replayed(book, calls):
    async def respond(messages, info):
        part = ai.TextPart("Done.") if messages[1:] else ai.ToolCallPart("book", {"room": 7})
        return ai.ModelResponse([part], usage=ai.RequestUsage(input_tokens=20, output_tokens=3))

    async def script(self):
        return (
            await agent_with(book, model=FunctionModel(respond, model_name="m")).run("Go")
        ).output

    async with open_system(store=(store := MemoryStore())) as system:
        await (await clerk(system, script)).ask(Clerk.work)
    async with open_trace(store) as trace:
        [run] = await trace.runs()
        spans, recording = await trace.spans(run.id), await trace.recording(run.id)
    assert [(it.kind, it.name, it.input_tokens, it.output_tokens) for it in spans[1:]] == [
        ("model", "chat m", 20, 3),
        ("tool", "book", 0, 0),
        ("model", "chat m", 20, 3),
    ]
    assert spans[2].input["key"]["arguments"] == {"room": 7}
    replayed = await replay(recording, {"clerk": partial(Clerk, script)})
    assert (replayed.result(), replayed.difference, calls) == ("Done.", None, [7])


@pytest.mark.anyio
@pytest.mark.parametrize("durable", [True, False])
async def test_guards_and_retries_apply_to_models_and_tools(durable):
    slot, free, failures = Semaphore(1, name="slot"), [], [ai.ModelHTTPError(503, "m")]

    async def respond(messages, info):
        free.append(slot.statistics().free)
        if failures:
            raise failures.pop()
        return ai.ModelResponse([ai.TextPart("Done.") if messages[1:] else ai.ToolCallPart("look")])

    async def look() -> None:
        free.append(slot.statistics().free)

    agent = agent_with(
        look,
        model=FunctionModel(respond),
        model_options={"guards": [slot], "retry": Retry(on="service")},
        tool_options={"*": {"guards": [slot]}, "look": {"timeout": 5}},
    )
    script = partial(agent.run, "Go")
    assert (await (in_a_turn(script) if durable else script())).output == "Done."
    assert free == [0] * 4


@pytest.mark.anyio
async def test_a_call_with_the_same_id_after_another_history_is_made(book, calls):
    async def script():
        offer = ai.ModelResponse([ai.TextPart(offers.pop())])
        history = [ai.ModelRequest.user_text_prompt("Hi"), offer]
        await agent_with(book, model=FunctionModel(respond)).run("Yes", message_history=history)

    async def respond(messages, info):
        call = ai.ToolCallPart("book", {"room": 1}, "call_0")
        return ai.ModelResponse([call if len(messages) == 3 else ai.TextPart("Done.")])

    offers = ["A room in May?", "A room in June?"]
    await twice(script)
    assert calls == [1, 1]


def test_options_are_checked_at_once():
    with pytest.raises(TypeError, match="model_options has no option timeot"):
        ActorkitDurability(model_options={"timeot": 3})
    with pytest.raises(ValueError, match="on_unknown"):
        ActorkitDurability(tool_options={"pay": {"on_unknown": "skip"}})


class Custom(AbstractToolset):
    id = "custom"

    async def get_tools(self, ctx):
        return {}

    async def call_tool(self, name, tool_args, ctx, tool):
        raise NotImplementedError


@pytest.mark.slow
@pytest.mark.anyio
async def test_what_would_go_unrecorded_is_refused(book, calls):
    async def connect() -> object:
        return object()

    late = partial(agent_with().run, "Go", toolsets=[FunctionToolset([book])])
    for script, error, text in [
        (late, ai.UserError, "FunctionToolset"),
        (partial(agent_with(toolsets=[Custom()]).run, "Go"), ai.UserError, "Custom would not be"),
        (partial(agent_with().run, "Go", toolsets=[Custom()]), ai.UserError, "Custom would not be"),
        (partial(agent_with().run, "Go", model=TestModel()), ai.UserError, "not registered"),
        (partial(agent_with(book, tool_options={"bok": {}}).run, "Go"), ai.UserError, "'bok'"),
        (partial(agent_with(connect).run, "Go"), DataError, "cannot be recorded"),
    ]:
        refusal = await in_a_turn(script)
        assert isinstance(refusal, error)
        assert text in str(refusal)
    assert calls == []
    assert "booking" in (await late()).output  # Outside a durable turn, nothing is refused.


@pytest.mark.anyio
async def test_a_dynamic_toolset_is_recorded(book, calls):
    async def script():
        toolset = DynamicToolset(lambda ctx: FunctionToolset([book]), id="rooms")
        return (await agent_with(toolsets=[toolset]).run("Go")).output

    first, second = await twice(script)
    assert (first, calls) == (second, [0])


# pydantic-ai leaves a coroutine unawaited if its task is cancelled before it starts.
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_no_kill_makes_a_payment_twice():
    async def scenario(sim):
        async def pay(cents: int) -> str:
            await anyio.sleep(0.01 * cents)
            paid.append(cents)
            return "paid"

        async def respond(messages, info):
            calls = [ai.ToolCallPart("pay", {"cents": cents}) for cents in (1, 2)]
            return ai.ModelResponse([ai.TextPart("Done.")] if messages[1:] else calls)

        async def script(self):
            try:
                return (await agent.run("Go")).output
            except OutcomeUnknown:
                return "unknown"

        async def ask():
            async with open_system(store=sim.store, trace=None) as system:
                return await (await clerk(system, script)).options(message_id="1").ask(Clerk.work)

        paid, options = [], {"pay": {"on_unknown": "fail"}}
        agent = agent_with(pay, model=FunctionModel(respond), tool_options=options)
        with sim.kill_anywhere():
            await ask()
        assert await ask() == "unknown" or sorted(paid) == [1, 2]
        assert len(paid) == len(set(paid))

    assert explore(scenario, backend="asyncio", runs=160, strict=True).points_missed == 0
    gc.collect()


@pytest.mark.slow
def test_the_example_refunds_once(tmp_path):
    command = [sys.executable, Path(__file__).parents[2] / "examples" / "pydantic_ai_agent.py"]
    run = partial(subprocess.run, cwd=tmp_path, capture_output=True, text=True, timeout=25)
    assert "Ann gets 4500 cents." in run([*command, "--die"]).stdout
    assert run(command).stdout == "The model is called.\nI have refunded $45.\n"
