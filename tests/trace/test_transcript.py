"""The transcripts, requests, approvals and budgets that the dashboard's API gives its pages."""

import shutil
from functools import partial

import anyio
import attrs
import httpx
import pydantic_ai
import pytest
from pydantic_ai.models.test import TestModel

import format_1_checks
import support_desk
from actorkit import Actor, MemoryStore, handler, open_system
from actorkit.agents import (
    Agent,
    Budget,
    ContextPolicy,
    Message,
    Middleware,
    Offer,
    Reply,
    Request,
    ScriptedModel,
    Team,
    ToolError,
    Usage,
    Worker,
    decide,
)
from actorkit.dashboard import dashboard
from actorkit.integrations.pydantic_ai import ActorkitDurability
from actorkit.trace import Tracing, open_trace
from agent_kit import add, by_step, call, endless, nap, page, running
from cast import outcome
from stored import Clerk, clerk

pytestmark = pytest.mark.anyio


async def get(source, question, status=200, **query):
    transport = httpx.ASGITransport(dashboard(source))
    async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
        response = await client.get(f"/api/{question}", params=query)
    assert response.status_code == status, response.text
    return response.json()


async def run_ids(source):
    """Oldest first."""
    return [it["id"] for it in (await get(source, "runs"))["runs"]][::-1]


async def conversation(source, index=0, **query):
    id = (await run_ids(source))[index]
    [found] = (await get(source, "transcript", id=id, **query))["conversations"]
    return found


def steps(found):
    return [it for it in found["entries"] if it["kind"] == "step"]


def texts(messages):
    return [it["text"]["text"] for it in messages]


def statuses(step):
    return [(it["name"], it["status"]) for it in step["calls"]]


async def test_a_run_has_its_messages_calls_workers_and_cost():
    await support_desk.fill(store := MemoryStore())
    found = await conversation(store)
    first, second, last = steps(found)
    assert first["instructions"]["text"] == support_desk.INSTRUCTIONS
    assert texts(first["messages"]) == [support_desk.PROMPT]
    [photo] = first["messages"][0]["attachments"]
    assert (photo["name"], photo["media_type"]) == ("scratch.png", "image/png")
    assert first["thinking"]["text"] == "I need the order first."
    assert statuses(first) == [
        ("find_order", "refused"),
        ("find_order", "ok"),
        ("researcher", "ok"),
        ("researcher", "ok"),
        ("send_flowers", "refused"),
    ]
    workers = [steps(it["workers"][0])[0] for it in first["calls"][2:4]]
    assert [(texts(it["messages"]), statuses(it)) for it in workers] == [
        (["damage"], [("read_policy", "ok")]),
        (["paint"], [("read_policy", "error")]),
    ]
    assert statuses(second) == [("refund", "denied")]
    assert "Offer a repair first." in second["calls"][0]["result"]["text"]
    assert (second["instructions"], second["messages"], last["messages"]) == (None, [], [])
    assert first["totals"]["cost"] == 0.0075
    own = sum(it["totals"]["cost"] for it in steps(found))
    of_workers = sum(it["workers"][0]["totals"]["cost"] for it in first["calls"][2:4])
    assert found["totals"]["cost"] == pytest.approx(own + of_workers)
    assert (found["stop_reason"], found["output"]) == ("answered", None)


async def test_a_later_run_has_the_instructions_and_the_earlier_messages():
    async with running(
        lambda it: f"re: {it.messages[-1].text}",
        store=(store := MemoryStore()),
        instructions="Echo.",
    ) as (ann, _):
        for number in range(60):
            await ann.ask(Agent.run, str(number))
    [step] = steps(await conversation(store, -1))
    whole = [text for number in range(60) for text in (str(number), f"re: {number}")][:-1]
    assert (step["instructions"]["text"], texts(step["messages"])) == ("Echo.", ["59"])
    assert texts(step["earlier"]["messages"]) == whole[step["earlier"]["omitted"] : -1]
    assert step["earlier"]["omitted"] == 19
    request = await get(store, "request", run=(await run_ids(store))[-1], id=step["span"])
    assert (request["instructions"], texts(request["messages"])) == ("Echo.", whole)
    assert [it["name"] for it in request["tools"]] == ["add", "nap", "page", "fail"]


async def test_each_request_is_what_the_model_got_while_the_context_shrinks():
    seen, reply = [], endless(lambda step: call("page", number=step))

    def script(request):
        seen.append([it.text for it in request.messages])
        return reply(request)

    model, store = ScriptedModel(script, window=4000), MemoryStore()
    policy = ContextPolicy(keep_rounds=2, summarise_at=0.4)
    async with running(model, store=store, budget=Budget(steps=14), context=policy) as (ann, _):
        await ann.ask(Agent.run, "go")
    [run], found = await run_ids(store), await conversation(store)
    requests = [await get(store, "request", run=run, id=it["span"]) for it in steps(found)]
    assert [texts(it["messages"]) for it in requests] == seen
    assert "summarised" in [it["outcome"] for it in found["entries"] if it["kind"] == "notice"]
    results = [it["result"]["text"] for step in steps(found) for it in step["calls"]]
    assert [it.partition(":")[0][-7:].strip() for it in results] == [f"page {n}" for n in range(13)]


class NoAdding(Middleware):
    async def wrap_tool(self, agent, call, call_next):
        if call.name == "add":
            raise ToolError("Not on Sundays.")
        return await call_next(call)


# The second time is close to half a microsecond, where two ways of rounding can disagree.
@pytest.mark.parametrize("now", [1798779512.0, 1798779512.9279294])
async def test_a_call_that_did_not_run_has_a_row_and_an_event_without_its_arguments(
    now, monkeypatch
):
    monkeypatch.setattr("time.time", lambda: now)
    events, store = [], MemoryStore()

    async def sink(event):
        events.append(event)

    script = by_step(
        [call("add", a=1, b=2), call("nap", seconds="private"), call("page", number=1)], "done"
    )
    tools = [add, nap, Offer(page, approval=True, approval_timeout=5)]
    async with running(script, store=store, sinks=[sink], tools=tools, middleware=[NoAdding()]) as (
        ann,
        _,
    ):
        await ann.ask(Agent.run, "go")
    expected = {("add #1", "refused"), ("nap #2", "refused"), ("page #3", "denied")}
    assert {(it.detail, it.outcome) for it in events if it.name == "call"} == expected
    rows = (await get(store, "trace", id=(await run_ids(store))[0]))["spans"]
    assert {
        (it["detail"]["text"], it["outcome"]) for it in rows if it["name"] == "call"
    } == expected
    step = steps(await conversation(store))[0]
    assert [it["status"] for it in step["calls"]] == ["refused", "refused", "denied"]
    assert step["calls"][0]["result"]["text"] == "Not on Sundays."


async def test_a_run_in_progress_shows_how_far_each_call_is_and_what_it_has_spent():
    calls = [
        call("nap", seconds=100),
        call("add", a=1, b=2),
        call("add", a=3, b=4),
        call("nap", seconds=1),
    ]
    model = ScriptedModel([Reply("", calls, Usage(700, 70))])
    async with open_system(store=MemoryStore(), drain=0) as system:
        ann = await system.spawn(
            lambda: Agent(model, tools=[nap, Offer(add, approval=True)]), name="ann"
        )
        await ann.tell(Agent.run, "go")
        await anyio.sleep(2)
        assert len((await get(system, "tree"))["waiting"]) == 2
        approvals = (await ann.ask(Agent.transcript)).approvals
        await decide(ann, next(it.id for it in approvals if "3" in it.arguments), True)
        await anyio.sleep(1)
        [step], tree = steps(await conversation(system)), await get(system, "tree")
    assert [(it["status"], it["result"] and it["result"]["text"]) for it in step["calls"]] == [
        ("running", None),
        ("waiting for approval", None),
        ("ok", "7"),
        ("ok", "slept 1"),
    ]
    assert [it["reason"] for it in tree["waiting"]] == ['add {"a":1,"b":2}']
    budget = tree["nodes"][0]["budget"]
    assert (budget["steps"][0], budget["tokens"][0]) == (1, 770)


async def test_a_resumed_run_is_one_conversation_and_is_not_counted_twice():
    store = MemoryStore()
    async with open_system(store=store, drain=0) as system:
        approval = await support_desk.complain(
            await system.spawn(support_desk.desk, name="desk", durable=True)
        )
        await anyio.sleep(1)
    assert statuses(steps(await conversation(store))[1]) == [("refund", "waiting for approval")]
    assert len((await get(store, "tree"))["waiting"]) == 1
    async with open_system(store=store) as system:
        await support_desk.deny_and_thank(
            await system.spawn(support_desk.desk, name="desk", durable=True), approval
        )
    await support_desk.fill(unbroken := MemoryStore())
    found, expected = await conversation(store), await conversation(unbroken)
    assert (found["resumed"], found["outcome"], found["totals"]) == (
        1,
        "returned",
        expected["totals"],
    )
    assert [*map(statuses, steps(found))] == [*map(statuses, steps(expected))]
    assert [len(it["workers"]) for it in steps(found)[0]["calls"]] == [0, 0, 1, 1, 0]
    assert (await get(store, "tree"))["waiting"] == []


@pytest.mark.slow
async def test_a_long_run_has_pages_and_a_long_text_says_what_is_left_out():
    script = endless(lambda step: call("add", a=step, b=0))
    async with running(
        script, store=(store := MemoryStore()), budget=Budget(steps=300), instructions="x" * 20_007
    ) as (ann, _):
        await ann.ask(Agent.run, "go")
    [run] = await run_ids(store)
    pages = [await get(store, "transcript", id=run, skip=it) for it in (0, 100, 200)]
    assert [it["next"] for it in pages] == [100, 200, None]
    found = [step for it in pages for step in steps(it["conversations"][0])]
    assert [it["calls"][0]["result"]["text"] for it in found[:-1]] == [*map(str, range(299))]
    assert found[200]["instructions"] == {"text": "x" * 20_000, "omitted": 7}
    late = found[-2]["calls"][0]
    assert (await get(store, "span", run=run, after=late["page"], id=late["span"]))["input"][
        "a"
    ] == 298


@attrs.frozen
class Verdict:
    is_fair: bool


class Judge(Agent[Verdict]):
    pass


class Office(Team):
    members = (Worker(partial(Agent, ScriptedModel(by_step("Filed."))), name="clerk"),)


class Gateway(Actor):
    @handler
    async def pass_on(self) -> None:
        await self.system.lookup(Office, "office").ask(Office.run, "File this.")
        await self.system.lookup(Judge, "judge").ask(Judge.run, "Is it fair?")


async def test_teams_and_typed_answers_behind_a_plain_actor():
    async with open_system(store=(store := MemoryStore())) as system:
        await system.spawn(Office, name="office")
        await system.spawn(
            lambda: Judge(ScriptedModel([call("final_answer", is_fair=True)])), name="judge"
        )
        await (await system.spawn(Gateway)).ask(Gateway.pass_on)
    office, judge = (await get(store, "transcript", id=(await run_ids(store))[0]))["conversations"]
    [clerk] = office["entries"]
    assert (office["input"], office["output"]) == ({"prompt": "File this."}, "Filed.")
    assert (clerk["path"], steps(clerk)[0]["text"]["text"]) == ("office/clerk", "Filed.")
    assert judge["output"] == {"is_fair": True}


async def test_failed_calls_and_values_that_were_not_kept_say_so():
    model = ScriptedModel(["y" * 3000, ValueError("the provider is away")])
    async with open_system(store=(store := MemoryStore()), trace=Tracing(largest=2000)) as system:
        ann = await system.spawn(lambda: Agent(model), name="ann")
        await ann.ask(Agent.run, "go")
        await outcome(ann.ask(Agent.run, "again"))
        await ScriptedModel(["Hi."])(Request([Message("user", "Hello.")]))
    large, failed, outside = [steps(await conversation(store, it))[0] for it in range(3)]
    assert "The reply was not kept, because it is larger than" in large["lost"][0]
    assert (failed["outcome"], failed["error"]) == ("raised", "ValueError: the provider is away")
    assert [it.rpartition(": ")[2] for it in outside["lost"]] == ["Hello.", "Hi."]


async def test_bad_questions_get_clear_errors():
    await support_desk.fill(store := MemoryStore())
    run = (await run_ids(store))[0]
    assert "no run" in (await get(store, "transcript", 404, id="gone"))["error"]
    assert "no model call" in (await get(store, "request", 404, run=run, id=run))["error"]
    for skip in ("-1", "many"):
        assert (
            "skip is a count" in (await get(store, "transcript", 400, id=run, skip=skip))["error"]
        )
    assert "since: 'soon' is not a time" in (await get(store, "runs", 400, since="soon"))["error"]


@pytest.mark.real_time
@pytest.mark.parametrize("name", ["format-1.db", "tools-1.db"])
async def test_the_runs_of_the_first_release_have_transcripts(tmp_path, name):
    file = shutil.copy(format_1_checks.FILE.with_name(name), tmp_path)
    async with open_trace(file) as trace:
        runs = [it for it in await trace.runs(1000) if it.tokens]
    assert runs
    for run in runs:
        report = await get(file, "transcript", id=run.id)
        assert report["conversations"]
        assert report["totals"]["input_tokens"] + report["totals"]["output_tokens"] == run.tokens


def test_an_agent_of_pydantic_ai_has_a_transcript_too():
    async def weather(city: str) -> str:
        return "sunny"

    async def answer(actor):
        return (await agent.run("go")).output

    async def run_on_asyncio():
        async with open_system(store=(store := MemoryStore())) as system:
            await (await clerk(system, answer)).ask(Clerk.work)
        return await conversation(store)

    options = {"instructions": "Be brief.", "tools": [weather], "name": "forecaster"}
    agent = pydantic_ai.Agent(TestModel(), capabilities=[ActorkitDurability()], **options)
    first, _ = steps(anyio.run(run_on_asyncio))
    assert (first["instructions"]["text"], texts(first["messages"])) == ("Be brief.", ["go"])
    assert statuses(first) == [("weather", "ok")]
    assert first["calls"][0]["result"]["text"] == "sunny"


class AlternatingInstructions(Middleware):
    async def wrap_model(self, agent, request, call_next):
        replies = sum(it.role == "assistant" for it in request.messages)
        return await call_next(attrs.evolve(request, instructions=["plan", "act"][replies % 2]))


@pytest.mark.parametrize("accounts", ["ABCD", "AAAA"])
async def test_each_call_has_its_own_result_while_the_instructions_alternate(accounts):
    numbers = iter(range(4))

    async def balance(account: str) -> str:
        return f"{account} has {next(numbers)}"

    script = by_step(*(call("balance", account=it) for it in accounts), call("unknown"), "done")
    options = {"tools": [balance], "middleware": [AlternatingInstructions()]}
    async with running(script, store=(store := MemoryStore()), **options) as (ann, _):
        await ann.ask(Agent.run, "go")
    found = steps(await conversation(store))
    *results, refusal = [it["calls"][0]["result"]["text"] for it in found[:-1]]
    assert results == [f"{account} has {number}" for number, account in enumerate(accounts)]
    assert "unknown" in refusal
    assert [it["instructions"]["text"] for it in found] == ["plan", "act"] * 3


async def test_a_run_counts_its_unfinished_spans():
    async with open_system(store=MemoryStore(), drain=0) as system:
        model = ScriptedModel(by_step(call("nap", seconds=100)))
        ann = await system.spawn(partial(Agent, model, tools=[nap]))
        await ann.tell(Agent.run, "go")
        await anyio.sleep(1)
        async with open_trace(system) as trace:
            [run] = await trace.runs()
            spans = await trace.spans(run.id)
    assert ("nap", "running") in [(it.name, it.outcome) for it in spans]
    assert run.spans == len(spans)
