"""What a durable run has finished stays finished, whatever settings the new code has."""

from collections import Counter
from contextlib import asynccontextmanager
from functools import partial

import anyio
import pytest

from actorkit import Actor, Interrupted, MemoryStore, Semaphore, handler, open_system, tool
from actorkit.agents import (
    Agent,
    Budget,
    ContextPolicy,
    Handoff,
    Message,
    Notebook,
    Offer,
    Request,
    ScriptedModel,
    Team,
    Worker,
    Workspace,
    chain,
)
from actorkit.memory import Memory, Recall
from agent_kit import by_step, call, nap, page, results

pytestmark = pytest.mark.anyio


class Shop:
    def __init__(self):
        self.store, self.paid, self.requests = MemoryStore(), [], Counter()

        @tool(on_unknown="fail")
        async def pay(to: str) -> str:
            self.paid.append(to)
            return f"paid {to}"

        self.pay = pay

    def model(self, name, *replies, **options):
        """It ends by listing its results. It counts its replies, by their step."""

        def script(request):
            if not request.instructions.startswith("Summarise"):
                reply = inner(Request(it for it in request.messages if it.status != "note"))
                self.requests[name, str(reply)] += 1
                return reply
            self.requests["summary", len(request.messages[0].text)] += 1
            return "A summary."

        inner = by_step(*replies, lambda it: " + ".join(results(it.messages)))
        return ScriptedModel(script, **options)

    async def deploy(self, factory, seconds=None, method=None):
        """Run for some seconds, or else to the end."""
        async with open_system(store=self.store, drain=0) as system:
            ref = await system.spawn(factory, name="top", durable=True)
            ref, method = ref.options(message_id="1"), method or type(factory()).run
            if seconds is None:
                return await ref.ask(method, "go")
            await ref.tell(method, "go")
            await anyio.sleep(seconds)

    def assert_nothing_repeated(self, *paid):
        assert self.paid == list(paid)
        assert set(self.requests.values()) == {1}


@pytest.fixture
def shop():
    return Shop()


BUDGETS = [Budget(steps=50, seconds=999), Budget(tokens=10**6, reserve=0.5), Budget(steps=1)]


@pytest.mark.slow
@pytest.mark.parametrize("budget", BUDGETS, ids=["larger", "other", "spent"])
@pytest.mark.parametrize("changed", ["worker", "parent", "team"])
async def test_a_new_budget_does_not_make_a_worker_pay_twice(shop, changed, budget):
    def team(budgets):
        model = shop.model("worker", call("pay", to="ann"), call("nap", seconds=10))
        worker = partial(Agent, model, tools=[shop.pay, nap], budget=budgets.get("worker"))
        model, tools = (
            shop.model("parent", call("clerk", task="Pay")),
            [Worker(worker, name="clerk")],
        )
        parent = partial(Agent, model, tools=tools, budget=budgets.get("parent"))
        return partial(Team, members=[Worker(parent, name="parent")], budget=budgets.get("team"))

    await shop.deploy(team({}), 5)
    result = await shop.deploy(team({changed: budget}))
    assert result.output == "paid ann + slept 10"
    shop.assert_nothing_repeated("ann")


async def test_a_handlers_own_ask_with_a_new_budget_is_the_same_message(shop):
    class Boss(Actor):
        budget = Budget(steps=9)

        @handler
        async def run(self, prompt: str) -> str:
            model = shop.model("agent", call("pay", to="ann"), call("nap", seconds=10))
            factory = partial(Agent, model, tools=[shop.pay, nap])
            agent = await self.spawn(factory, name="agent", durable=True)
            return (await agent.ask(Agent.run, prompt, budget=self.budget)).text

    await shop.deploy(Boss, 5)
    Boss.budget = Budget(steps=20)
    assert await shop.deploy(Boss) == "paid ann + slept 10"
    shop.assert_nothing_repeated("ann")


async def test_a_new_budget_applies_from_the_next_step(shop):
    replies = [call("pay", to="ann"), call("nap", seconds=10), call("pay", to="bob"), "Done."]
    factory = partial(Agent, shop.model("agent", *replies), tools=[shop.pay, nap])
    await shop.deploy(factory, 5)
    result = await shop.deploy(partial(factory, budget=Budget(steps=1)))
    assert (result.stop_reason, result.steps, shop.paid) == ("steps", 3, ["ann"])


class Restricted(Agent):
    def allowed_tools(self):
        return ["nap"]


def renamed(shop):
    async def transfer(to: str, fee: int = 0) -> str:
        return shop.paid.append("by the new tool")

    return Offer(transfer, name="pay")


CHANGES = {
    "approval": lambda shop: {"tools": [Offer(shop.pay, approval=True), nap, page]},
    "removed": lambda shop: {"tools": [nap]},
    "replaced": lambda shop: {"tools": [renamed(shop), nap, page]},
    "added": lambda shop: {"tools": [shop.pay, nap, page, Offer(page, name="missing"), Notebook()]},
    "instructions": lambda shop: {"instructions": "Be brief. " * 100},
    "examples": lambda shop: {"examples": [Message("user", "Hi"), Message("assistant", "Hello")]},
    "context": lambda shop: {
        "context": ContextPolicy(result_tokens=60, mask_after=1, mask_batch=1)
    },
    "memory": lambda shop: {"memory": [Recall(Memory())]},
    "time": lambda shop: {"budget": Budget(seconds=25, tokens=10**6)},
    "allowed": lambda shop: {"cls": Restricted},
}


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
async def test_finished_calls_keep_their_outcomes(shop, change):
    replies = [
        [call("pay", to="ann"), call("missing", number=1), call("page", number=1, size=99)],
        [call("pay", to="bob"), call("nap", seconds=10)],
    ]

    def factory(cls=Agent, **settings):
        settings.setdefault("tools", [shop.pay, nap, page])
        return partial(cls, shop.model("agent", *replies), **settings)

    await shop.deploy(factory(), 5)
    async with open_system(store=shop.store) as system:
        ref = await system.spawn(factory(**CHANGES[change](shop)), name="top", durable=True)
        await ref.options(message_id="1").ask(Agent.run, "go")
        found = results(await ref.ask(Agent.history))[:5]
    assert [found[0], found[1][:24], *found[3:]] == [
        "paid ann",
        "There is no tool missing",
        "paid bob",
        "slept 10",
    ]
    shop.assert_nothing_repeated("ann", "bob")


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"context": ContextPolicy(summarise_at=None)},
        {"context": ContextPolicy(summarise_at=0.2, keep_rounds=1)},
        {"summariser": ScriptedModel([AssertionError("it is asked again")], window=500)},
    ],
)
async def test_a_summary_is_not_written_again_under_other_settings(shop, settings):
    steps = iter([*(call("page", number=it) for it in range(7)), call("nap", seconds=10), "Done."])

    def script(request):
        if not request.tools:
            summaries.append(anyio.current_time())
        return next(steps) if request.tools else "A summary."

    summaries, model = [], ScriptedModel(script, window=3000)
    await shop.deploy(partial(Agent, model, tools=[page, nap]), 5)
    restarted, before = anyio.current_time(), len(summaries)
    result = await shop.deploy(partial(Agent, model, tools=[page, nap], **settings))
    assert (result.output, result.steps) == ("Done.", 9)
    assert before > 0
    assert restarted not in summaries
    assert not getattr(settings.get("summariser"), "requests", ())


@pytest.mark.slow
@pytest.mark.real_time
@pytest.mark.parametrize("had_it", [False, True])
async def test_a_workspace_does_not_change_the_task_of_a_worker_that_sees_all(
    shop, tmp_path, had_it
):
    async def pause() -> str:
        has_paused.set()
        return "paused" if is_resumed else await anyio.sleep_forever()

    for is_resumed in (False, True):
        has_paused = anyio.Event()
        model = shop.model("worker", call("pay", to="ann"), call("pause"))
        tools = [
            page,
            Worker(partial(Agent, model, tools=[shop.pay, pause]), name="clerk", sees="all"),
        ]
        tools += [Workspace(tmp_path)] * (had_it != is_resumed)
        model = shop.model("boss", call("page", number=1, size=10**5), call("clerk", task="Pay"))
        async with open_system(store=shop.store, drain=0) as system:
            ref = await system.spawn(partial(Agent, model, tools=tools), name="top", durable=True)
            ref = ref.options(message_id="1")
            await (ref.ask if is_resumed else ref.tell)(Agent.run, "go")
            await has_paused.wait()
    shop.assert_nothing_repeated("ann")


async def test_the_model_hears_that_a_cut_off_call_of_another_provider_may_have_acted(shop, caplog):
    def factory(provider):
        async def refund() -> str:
            await anyio.sleep(10)
            return provider

        return partial(Agent, shop.model("agent", call("refund")), tools=[refund])

    await shop.deploy(factory("stripe"), 5)
    assert (await shop.deploy(factory("adyen"))).output.endswith("It may have taken effect.")
    assert "record_name" in caplog.text


async def test_a_call_that_has_not_begun_obeys_the_new_rules(shop):
    slot = Semaphore(1)
    tools = [Offer(shop.pay.options(guards=[slot]), approval=True), nap]
    model = shop.model("agent", call("pay", to="ann"), "Done.")
    await shop.deploy(partial(Agent, model, tools=tools), 5)
    result = await shop.deploy(partial(Restricted, model, tools=[shop.pay, nap]))
    assert (result.stop_reason, shop.paid) == ("answered", [])
    assert results(model.requests[-1].messages) == ["pay is not available now."]


async def test_a_cut_off_call_of_a_removed_tool_may_have_taken_effect(shop):
    model = shop.model("agent", call("nap", seconds=10))
    await shop.deploy(partial(Agent, model, tools=[nap]), 5)
    assert "may have taken effect" in (await shop.deploy(partial(Agent, model))).output


async def test_a_call_that_ran_out_of_time_is_not_made_again(shop):
    async def script(request):
        await anyio.sleep(3 * len(results(request.messages)))
        return by_step(call("nap", seconds=99), lambda it: results(it.messages)[0])(request)

    factory = partial(Agent, ScriptedModel(script), tools=[nap])
    await shop.deploy(partial(factory, budget=Budget(seconds=20)), 17)
    assert (await shop.deploy(factory)).stop_reason == "time"


async def test_a_result_that_holds_a_secret_is_refused_once(shop):
    keys = Semaphore.of(["sk-0123456789abcdef"], name="keys")

    @tool(guards=[keys])
    async def leak() -> str:
        shop.paid.append("leak")
        return keys.current

    factory = partial(
        Agent, shop.model("a", call("leak"), call("nap", seconds=10)), tools=[leak, nap]
    )
    await shop.deploy(factory, 5)
    assert (await shop.deploy(factory)).output.startswith("DataError")
    shop.assert_nothing_repeated("leak")


async def test_an_agent_inside_a_handler_keeps_its_replies_under_new_instructions(shop):
    class Host(Actor):
        instructions = "Old."

        @handler
        async def run(self, prompt: str) -> str:
            model = shop.model("agent", call("pay", to="ann"), call("nap", seconds=10))
            agent = Agent(model, tools=[shop.pay, nap], instructions=self.instructions)
            return (await agent.run(prompt)).text

    await shop.deploy(Host, 5)
    Host.instructions = "New."
    assert await shop.deploy(Host) == "paid ann + slept 10"
    shop.assert_nothing_repeated("ann")


async def test_a_chain_keeps_its_pieces_when_the_window_changes(shop):
    class Reader(Actor):
        window = 600

        @handler
        async def run(self, prompt: str) -> int:
            model = ScriptedModel(
                lambda it: asked.append(1) or "Notes.", seconds=2, window=self.window
            )
            return (await chain(self, partial(Agent, model), "word " * 600, prompt)).steps

    asked = []
    await shop.deploy(Reader, 5)
    Reader.window = 1200
    assert await shop.deploy(Reader) == len(asked) == 5


def desk(shop, seconds_to_start=0, first="sales"):
    class Sales(Agent):
        model = shop.model("sales", call("transfer_to_billing"))
        tools = (Handoff("billing"),)

        @asynccontextmanager
        async def lifespan(self):
            await anyio.sleep(seconds_to_start)
            yield

    def bill(request):
        if "Hello" in request.messages[-1].text:
            return "Hello."
        return by_step(call("nap", seconds=100), call("pay", to="ann"), "Paid.")(request)

    class Billing(Agent):
        model = ScriptedModel(bill)
        tools = (nap, shop.pay)

    class Desk(Team):
        members = (Sales, Billing)

        def route(self, prompt):
            return first if prompt == "go" else "billing"

    return Desk


async def test_a_team_keeps_its_route(shop):
    await shop.deploy(desk(shop), 5)
    assert (await shop.deploy(desk(shop, first="billing"))).output == "Paid."
    shop.assert_nothing_repeated("ann")


@pytest.mark.slow
@pytest.mark.parametrize("seconds_to_start", [0, 0.5, 20])
@pytest.mark.parametrize("seconds_until_interrupt", [0, 0.25, 25])
@pytest.mark.parametrize("restarts_again", [False, True])
async def test_interrupted_work_never_resumes(
    shop, seconds_to_start, seconds_until_interrupt, restarts_again
):
    async def greet(system, team):
        with pytest.raises(Interrupted):
            await team.options(message_id="1").ask(Team.run, "go")
        assert (await team.ask(Team.run, "Hello")).output == "Hello."
        await anyio.sleep(1000)

    factory = desk(shop, seconds_to_start)
    await shop.deploy(factory, 25)
    async with open_system(store=shop.store, drain=0) as system:
        team = await system.spawn(factory, name="top", durable=True)
        if seconds_until_interrupt:
            await anyio.sleep(seconds_until_interrupt)
        assert await team.interrupt("1")
        if not restarts_again:
            await greet(system, team)
    if restarts_again:
        async with open_system(store=shop.store) as system:
            await greet(system, await system.spawn(factory, name="top", durable=True))
    assert shop.paid == []


async def test_an_interruption_that_meets_a_stop_is_not_forgotten(shop):
    @tool
    async def slow_to_leave() -> None:
        try:
            await anyio.sleep(100)
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.sleep(0.5)

    model = shop.model("agent", call("slow_to_leave"), call("pay", to="ann"))
    factory = partial(Agent, model, tools=[slow_to_leave, shop.pay])
    async with open_system(store=shop.store) as system, anyio.create_task_group() as tasks:
        ref = await system.spawn(factory, name="top", durable=True)
        await ref.options(message_id="1").tell(Agent.run, "go")
        await anyio.sleep(1)
        tasks.start_soon(ref.interrupt, "1")
        await anyio.sleep(0.1)
        await ref.stop()
    with pytest.raises(Interrupted):
        await shop.deploy(factory)
    assert shop.paid == []
