from functools import partial

import anyio
import attrs
import pytest

from actorkit import ActorCrashed, MemoryStore, open_system
from actorkit.agents import (
    Agent,
    Budget,
    Delta,
    Handoff,
    ModelError,
    Reply,
    ScriptedModel,
    Team,
    Worker,
    chain,
)
from agent_kit import TOOLS, add, by_step, call, endless, is_paired, results, running, streamed
from virtual_time import takes

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["plain", "durable"])
def store(request):
    return MemoryStore() if request.param == "durable" else None


def member(name, script, *tools, seconds=0, **options):
    model = script if isinstance(script, ScriptedModel) else ScriptedModel(script, seconds=seconds)
    return Worker(partial(Agent, model, tools=tools), name=name, **options)


def echo(request):
    return " | ".join(results(request.messages))


def prompt_of(request):
    return request.messages[-1].text


async def test_workers_run_side_by_side_each_with_its_own_context(store):
    scout = member("scout", lambda it: f"{len(it.messages)}: {prompt_of(it)}", seconds=10)
    script = by_step([call("scout", task="north"), call("scout", task="south")], echo)
    async with running(script, tools=[scout], store=store) as (ann, _):
        with takes(10):
            result = await ann.ask(Agent.run, "a secret")
        assert await ann.ask(Agent.usage) == result.usage
    assert (result.output, result.steps, result.usage.requests) == ("1: north | 1: south", 4, 4)


async def test_a_worker_has_its_classes_name_and_text_and_its_bosses_model():
    class Scout(Agent):
        """Looks around."""

    async with running([call("scout", task="go"), "seen", "ok"], tools=[Worker(Scout)]) as (
        ann,
        model,
    ):
        await ann.ask(Agent.run, "go")
    assert "Looks around." in model.requests[0].tools[0].description
    assert results(model.requests[-1].messages) == ["seen"]


async def test_a_worker_may_see_the_full_context_and_be_forwarded_word_for_word(store):
    scout = member("scout", lambda it: f"  «{prompt_of(it)}»\n", sees="all")
    forward = call("forward_answer", worker="scout")
    script = by_step(forward, call("scout", task="look"), forward)
    async with running(script, tools=[scout], store=store) as (ann, model):
        *updates, result = await streamed(ann, "a secret")
    assert result.output.startswith("  «The conversation so far:\nuser: a secret")
    assert result.output.endswith("Your task: look»\n")
    assert [each.text for each in updates if type(each) is Delta] == [result.output]
    assert len(model.requests) == 3


async def test_a_crashed_worker_is_an_error_result_and_its_spending_counts(store):
    class Fragile(Agent):
        tools, steps = (add,), iter([None, None])

        def allowed_tools(self):
            return next(self.steps)

    worker = Worker(partial(Fragile, ScriptedModel(lambda it: call("add", a=1, b=1))))
    async with running(by_step(call("fragile", task="go"), echo), tools=[worker], store=store) as (
        ann,
        _,
    ):
        result = await ann.ask(Agent.run, "go")
    assert "crashed" in result.output
    assert result.usage.requests == 4


@pytest.mark.slow
async def test_one_budget_covers_a_hierarchy(store):
    digger = member("digger", endless(lambda step: call("page", number=step)), *TOOLS)
    lead = member("lead", endless(lambda step: [call("digger", task="dig")] * 2), digger)
    script = endless(lambda step: [call("lead", task="lead")] * 2)
    async with running(script, tools=[lead], store=store) as (ann, _):
        by_steps = await ann.ask(Agent.run, "go", budget=Budget(steps=25))
        by_tokens = await ann.ask(Agent.run, "go", budget=Budget(steps=1000, tokens=50_000))
        assert await ann.ask(Agent.usage) == by_steps.usage + by_tokens.usage
    assert (by_steps.stop_reason, by_steps.usage.requests, by_steps.output) == (
        "steps",
        25,
        "the end",
    )
    assert (by_tokens.stop_reason, by_tokens.output) == ("tokens", "the end")
    assert 30_000 < by_tokens.usage.tokens <= 50_000


async def test_an_interruption_ends_the_workers_too(store):
    digger = member("digger", by_step(call("nap", seconds=100)), *TOOLS)
    lead = member("lead", by_step(call("digger", task="dig")), digger)
    model = ScriptedModel(by_step(call("lead", task="lead")))
    async with open_system(store=store) as system:
        ann = await system.spawn(
            partial(Agent, model, tools=[lead]), name="ann", durable=bool(store)
        )
        await ann.tell(Agent.run, "go")
        await anyio.sleep(5)
        assert len([it for it in system.tree().walk() if it.kind == "actor"]) == 3
        with takes(0):
            await ann.interrupt()
        assert [it.path for it in system.tree().walk() if it.kind == "actor"] == ["ann"]
        assert (await ann.ask(Agent.usage)).requests == 3
        assert is_paired(await ann.ask(Agent.conversation))


async def test_a_router_goes_by_rule_then_by_model(store):
    class Desk(Team):
        members = (
            member("sales", lambda it: "sales"),
            member("help", prompt_of, description="Mends."),
        )

        def route(self, prompt):
            return "sales" if "buy" in prompt else None

    router = ScriptedModel(
        [call("final_answer", answer="nobody"), call("final_answer", answer="help")]
    )
    async with running([], Desk, router=router, store=store) as (desk, _):
        bought, mended = [await desk.ask(Desk.run, text) for text in ("buy it", "it broke")]
        assert await desk.ask(Desk.usage) == bought.usage + mended.usage
    assert (bought.output, bought.agent, mended.agent) == ("sales", "ann/sales", "ann/help")
    assert all(text in mended.output for text in ("user: buy it", "sales: sales", "it broke"))
    assert "help: Mends." in router.requests[0].instructions


async def test_a_hands_to_b_and_b_back_to_a(store):
    first = ScriptedModel([call("transfer_to_b", note="yours"), "done by a", "still a"])
    second = ScriptedModel([call("transfer_to_a", note="back to you")])
    members = member("a", first, Handoff("b")), member("b", second, Handoff("a"))
    async with running([], Team, members=members, store=store) as (team, _):
        *updates, result = await streamed(team, "the task", Team.run_stream)
        assert (await team.ask(Team.run, "more")).output == "still a"
    assert (result.output, result.agent, result.steps) == ("done by a", "ann/a", 3)
    assert "".join(each.text for each in updates if type(each) is Delta) == "done by a"
    assert all(text in prompt_of(second.requests[0]) for text in ("yours", "the task"))
    assert "back to you" in prompt_of(first.requests[1])
    assert prompt_of(first.requests[2]) == "more"


@pytest.mark.slow
@pytest.mark.parametrize(("budget", "steps"), [(Budget(steps=10), 10), (Budget(), 30)])
async def test_endless_handoffs_end_with_the_budget(budget, steps, store):
    members = [
        member(a, lambda it, b=b: call(f"transfer_to_{b}"), Handoff(b)) for a, b in ("ab", "ba")
    ]
    async with open_system(store=store) as system:
        factory = partial(Team, members=members, budget=budget)
        team = await system.spawn(factory, name="team", durable=bool(store))
        result = await team.ask(Team.run, "go")
        kept = await system.lookup(Agent, "team/a").ask(Agent.conversation)
    assert (result.stop_reason, result.steps, len(results(kept))) == ("steps", steps, steps // 2)


async def test_of_two_handoffs_the_first_wins_and_all_four_calls_get_results():
    calls = [
        call("transfer_to_c"),
        call("add", a=1, b=1),
        call("transfer_to_b"),
        call("add", a=2, b=2),
    ]
    members = [
        member("a", [calls], add, Handoff("b"), Handoff("c")),
        member("b", []),
        member("c", ["c"]),
    ]
    async with open_system() as system:
        team = await system.spawn(partial(Team, members=members), name="team")
        assert (await team.ask(Team.run, "go")).output == "c"
        won, two, lost, four = results(await system.lookup(Agent, "team/a").ask(Agent.conversation))
    assert (won, two, four, lost[:7]) == ("Handed to c.", "2", "4", "Ignored")


async def test_a_team_is_a_worker_too(store):
    members = member("a", [call("transfer_to_b")], Handoff("b")), member("b", ["from b"])
    desk = Worker(partial(Team, members=members), name="desk")
    async with running(by_step(call("desk", task="go"), echo), tools=[desk], store=store) as (
        ann,
        _,
    ):
        result = await ann.ask(Agent.run, "go")
        assert (result.output, (await ann.ask(Agent.usage)).requests) == ("from b", 4)


async def test_a_members_crash_restarts_only_that_member():
    class Fragile(Agent):
        crashes = iter([True])

        def allowed_tools(self):
            assert not next(self.crashes, False)

    async with open_system() as system:
        team = await system.spawn(
            partial(Team, ScriptedModel(["fine"]), members=[Fragile]), name="t"
        )
        with pytest.raises(ActorCrashed):
            await team.ask(Team.run, "go")
        assert (await team.ask(Team.run, "go")).output == "fine"
        restarts = {it.path: it.restarts for it in system.tree().walk() if it.kind == "actor"}
    assert restarts == {"t": 0, "t/fragile": 1}


@pytest.mark.parametrize(
    ("members", "text"),
    [
        ([], "takes a list"),
        ([member("a", []), member("a", [])], "two members"),
        ([member("a", [], Handoff("z"))], "hands off to z"),
        ([dict], "an Agent or a Team"),
    ],
)
async def test_spawn_says_what_is_wrong_with_a_team(members, text):
    async with open_system() as system:
        with pytest.raises((TypeError, ValueError), match=text):
            await system.spawn(partial(Team, members=members))


@attrs.frozen
class Count:
    needles: int


class Counter(Agent[Count]):
    pass


def count_needles(request):
    found = request.messages[0].text.count("needle")
    return call("final_answer", needles=found) if request.tools else "needle " * found or "none"


async def test_a_chain_reads_a_text_many_times_the_window():
    text = ("hay " * 700 + "needle\n\n" + "干草。" * 300) * 20
    model = ScriptedModel(count_needles, window=1500)
    async with open_system() as system:
        result = await chain(system, partial(Counter, model), text, "How many?")
        assert (result.output, result.stop_reason) == (Count(20), "answered")
        assert result.steps == len(model.requests) > 50
        result = await chain(
            system, partial(Counter, model), text, "How many?", budget=Budget(steps=9)
        )
        assert (result.stop_reason, result.steps) == ("steps", 9)
        assert 0 < result.output.needles < 20
        assert system.tree().children == ()


async def test_a_peer_is_briefed_again_after_its_model_failed_until_a_reset(store):
    first = member("a", [["Order 17.", call("transfer_to_b")]], Handoff("b"))
    second = member("b", model := ScriptedModel([ValueError(), "done", "hello"]))
    async with open_system(store=store) as system:
        factory = partial(
            Team, members=[first, second], router=ScriptedModel(lambda _: ValueError())
        )
        team = await system.spawn(factory, name="team", durable=store is not None)
        with pytest.raises(ModelError):
            await team.ask(Team.run, "refund it")
        await team.ask(Team.run, "again")
        await team.ask(Team.reset)
        assert await system.lookup(Agent, "team/b").ask(Agent.conversation) == []
    assert "Order 17." in model.requests[1].messages[0].text


async def test_only_the_latest_answer_is_forwarded_and_with_its_reason():
    worker = member("w", ["first", ValueError(), Reply("half", finish="length")])
    both = [call("w", task="go"), call("forward_answer", worker="w")]
    async with running([both[0], both, both], tools=[worker]) as (ann, _):
        result = await ann.ask(Agent.run, "go")
    assert (result.output, result.stop_reason) == ("half", "length")


async def test_a_chain_keeps_its_notes_when_a_reader_refuses():
    model = ScriptedModel(["a fact", Reply("No.", finish="refused"), "the answer"])
    async with open_system() as system:
        result = await chain(system, partial(Agent, model), "word " * 200, "?", piece_tokens=100)
    assert result.stop_reason == "refused"
    assert "Notes on 1 of a text's 3 parts:\na fact" in model.requests[-1].messages[0].text
