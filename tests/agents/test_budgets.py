import pytest

from actorkit.agents import Agent, Budget, Notebook, Reply, ScriptedModel, Usage
from agent_kit import TOOLS, call, endless, is_paired, results, running
from virtual_time import takes

pytestmark = pytest.mark.anyio


async def run(make, budget=None, seconds=0, tools=TOOLS):
    model = ScriptedModel(endless(make), seconds=seconds)
    async with running(model, budget=budget, tools=tools) as (ann, _):
        result = await ann.ask(Agent.run, "go")
        assert is_paired(await ann.ask(Agent.conversation))
    return result, model.requests


async def test_a_run_that_gets_nowhere_ends_at_thirty_steps_with_an_answer():
    result, requests = await run(lambda step: call("add", a=1, b=1))
    assert (result.steps, result.stop_reason, result.output) == (30, "steps", "the end")
    assert [each.tool_choice for each in requests] == ["auto"] * 29 + ["none"]
    assert requests[-1].tools == requests[0].tools


@pytest.mark.parametrize(("fruitful", "steps"), [(1000, 100), (35, 40), (20, 30)])
async def test_progress_earns_more_steps(fruitful, steps):
    result, _ = await run(lambda step: call("add", a=min(step, fruitful), b=1))
    assert result.steps == steps


async def test_a_long_plan_earns_more_steps():
    plan = call("set_plan", steps=list("abcdefg"))
    result, _ = await run(lambda step: plan, tools=[Notebook()])
    assert result.steps == 51


async def test_a_fixed_number_of_steps_does_not_grow():
    result, _ = await run(lambda step: call("add", a=step, b=1), Budget(steps=7))
    assert result.steps == 7


async def test_calls_in_the_last_step_are_not_made():
    async with running(lambda request: call("add", a=1, b=1)) as (ann, _):
        result = await ann.ask(Agent.run, "go", budget=Budget(steps=2))
        kept = await ann.ask(Agent.conversation)
    assert (result.stop_reason, results(kept)) == ("steps", ["2", "add is not available now."])


@pytest.mark.parametrize("tokens", [1000, 3000, 8000, 20_000, 100_000])
async def test_a_fifth_of_the_tokens_is_kept_for_the_final_answer(tokens):
    result, requests = await run(lambda step: call("page", number=step), Budget(tokens=tokens))
    assert (result.stop_reason, result.output) == ("tokens", "the end")
    assert sum(each.tokens for each in list(requests)[:-1]) <= 0.8 * tokens
    assert 0.5 * tokens < result.usage.tokens <= tokens


async def test_a_long_reply_cannot_spend_the_reserve():
    long = Reply("word " * 500, finish="length", usage=Usage(126, 674))
    result, [first, last] = await run(lambda step: long, Budget(tokens=1000))
    assert (first.max_tokens, last.max_tokens) == (800 - first.tokens, 200 - last.tokens)
    assert (result.output, result.stop_reason) == ("the end", "tokens")


async def test_a_request_that_the_budget_cannot_pay_for_is_not_made():
    result, requests = await run(lambda step: "hi", Budget(tokens=10))
    assert (result.stop_reason, result.output, len(requests)) == ("tokens", "", 0)


async def test_a_tool_is_cut_off_in_time_for_the_final_answer():
    with takes(81):
        result, requests = await run(lambda step: call("nap", seconds=50), Budget(seconds=100), 1)
    assert (result.stop_reason, result.output, result.seconds) == (
        "time",
        "the end",
        pytest.approx(81),
    )
    assert "time for this task is up" in results(requests[-1].messages)[-1]


async def test_a_slow_model_is_cut_off_at_the_deadline():
    with takes(100):
        result, _ = await run(lambda step: "late", Budget(seconds=100), seconds=500)
    assert (result.stop_reason, result.output) == ("time", "")


@pytest.mark.parametrize(
    "options",
    [
        {"steps": 0},
        {"steps": (5, 4)},
        {"steps": "3"},
        {"tokens": 0},
        {"seconds": 0},
        {"reserve": 1},
    ],
)
def test_a_bad_budget_is_refused(options):
    with pytest.raises(ValueError, match="Budget"):
        Budget(**options)
