"""Middleware, deps, instructions as a method, and overriding `run`."""

import json
from contextlib import suppress
from functools import partial

import anyio
import attrs
import pytest

from actorkit import ActorCrashed, Interrupted, MemoryStore, gather, handler, open_system, tool
from actorkit.agents import (
    Agent,
    Attachment,
    Budget,
    ContextPolicy,
    Delta,
    Message,
    Middleware,
    ModelError,
    Offer,
    Refusal,
    Request,
    Result,
    ScriptedModel,
    Team,
    ToolError,
    Transcript,
    Worker,
    current_deps,
    decide,
    follow,
    steer,
)
from actorkit.trace import open_trace, replay
from agent_kit import TOOLS, add, by_step, call, is_paired, nap, results, running, streamed

pytestmark = pytest.mark.anyio


def middleware(**hooks):
    methods = {name: staticmethod(hook) for name, hook in hooks.items()}
    return type("Mine", (Middleware,), methods)()


def refusing(name, when=lambda value: True):
    async def hook(agent, value, call_next):
        if when(value):
            raise Refusal("Not allowed.")
        return await call_next(value)

    return middleware(**{name: hook})


def texts(messages):
    return [each.text for each in messages]


async def test_the_first_middleware_is_outermost():
    log = []

    def logging(label):
        def hook_for(name):
            async def hook(agent, value, call_next):
                log.append(f"{label} {name}")
                result = await call_next(value)
                log.append(f"/{label}")
                return result

            return hook

        return middleware(**{f"wrap_{it}": hook_for(it) for it in ("run", "model", "tool")})

    script = [call("add", a=1, b=2), "3"]
    async with running(script, middleware=[logging("a"), logging("b")]) as (ann, _):
        await ann.ask(Agent.run, "go")
    steps = [f"a {it},b {it},/b,/a" for it in ("model", "tool", "model")]
    assert ",".join(log) == ",".join(["a run,b run", *steps, "/b,/a"])


async def test_each_hook_may_change_what_passes_through_it():
    async def wrap_run(agent, prompt, call_next):
        return attrs.evolve(await call_next(prompt.upper()), output="wrapped")

    async def wrap_model(agent, request, call_next):
        reply = await call_next(Request(request.messages, "Be brief.", request.tools))
        return attrs.evolve(reply, text=reply.text.replace("secret", "***"))

    async def wrap_tool(agent, given, call_next):
        assert json.loads(given.arguments) == {"a": 1, "b": 2}
        return {"sum": await call_next(call("add", a=10, b=20))}

    hooks = middleware(wrap_run=wrap_run, wrap_model=wrap_model, wrap_tool=wrap_tool)
    script = [call("add", A="1", b=2), "a secret"]
    async with running(script, middleware=[hooks]) as (ann, model):
        updates = await streamed(ann)
        assert texts(await ann.ask(Agent.conversation)) == ["GO", "", '{"sum":"30"}', "a ***"]
    assert (updates[-1].output, model.requests[0].instructions) == ("wrapped", "Be brief.")
    assert [each for each in updates if isinstance(each, Delta)][-1] == Delta("a ***", True)


@pytest.mark.parametrize("hook", ["wrap_run", "wrap_model"])
async def test_a_refused_prompt_does_not_enter_the_conversation(hook):
    guard = refusing(hook, lambda value: "4111" in str(value))
    async with running(["hello"], middleware=[guard]) as (ann, model):
        result = await ann.ask(Agent.run, "My card is 4111.")
        assert (result.stop_reason, result.output, result.text) == (
            "refused",
            *["Not allowed."] * 2,
        )
        await ann.ask(Agent.run, "hi")
        assert texts((await ann.ask(Agent.transcript)).messages) == ["hi", "hello"]
    assert texts(model.requests[0].messages) == ["hi"]


@pytest.mark.parametrize("hook", ["wrap_run", "wrap_model"])
async def test_a_refused_answer_is_replaced_and_the_calls_are_kept(hook):
    async def check(agent, value, call_next):
        if "rude" in (result := await call_next(value)).text:
            raise Refusal("I cannot say.")
        return result

    script = [call("add", a=1, b=2), "rude"]
    async with running(script, middleware=[middleware(**{hook: check})]) as (ann, _):
        result = await ann.ask(Agent.run, "go")
        for messages in (
            await ann.ask(Agent.conversation),
            (await ann.ask(Agent.transcript)).messages,
        ):
            assert texts(messages) == ["go", "", "3", "I cannot say."]
    assert (result.stop_reason, result.usage.requests) == ("refused", 2)


async def test_a_typed_agent_that_refuses_has_no_output():
    class Count(Agent[int]):
        middleware = (refusing("wrap_run"),)

    async with running([], Count, store=MemoryStore()) as (ann, _):
        result = await ann.options(message_id="1").ask(Count.run, "go")
    assert (result.output, result.text) == (None, "Not allowed.")


async def test_a_refused_call_is_an_error_result_and_asks_for_no_approval():
    options = {"tools": [Offer(add, approval=True)], "middleware": [refusing("wrap_tool")]}
    async with running([call("add", a=1, b=2), "sorry"], **options) as (ann, model):
        assert (await ann.ask(Agent.run, "go")).output == "sorry"
    assert model.requests[1].messages[-1] == Message(
        "tool", "Not allowed.", (), "call_1_0", "error"
    )


async def test_call_next_may_be_called_again_and_all_usage_counts():
    async def twice(agent, value, call_next):
        await call_next(value)
        return await call_next(value)

    async def retry(agent, given, call_next):
        with pytest.raises(LookupError):
            await call_next(given)
        return await call_next(call("add", a=1, b=1))

    hooks = middleware(wrap_run=twice, wrap_model=twice, wrap_tool=retry)
    script = by_step(call("fail"), "done")
    async with running(script, store=MemoryStore(), middleware=[hooks]) as (ann, _):
        result = await ann.ask(Agent.run, "go")
        assert texts(await ann.ask(Agent.conversation)) == ["go", "", "2", "done"] * 2
    assert (result.steps, result.usage.requests) == (4, 8)


async def test_a_mistake_in_middleware_is_named():
    async def forgets_to_return(agent, request, call_next):
        await call_next(request)

    async with running(["hi"], middleware=[middleware(wrap_model=forgets_to_return)]) as (ann, _):
        with pytest.raises(ActorCrashed, match="wrap_model must pass on a Reply, not None"):
            await ann.ask(Agent.run, "go")
    with pytest.raises(TypeError, match="middleware is a tuple of instances"):
        await Agent(ScriptedModel([]), middleware=[Middleware]).run("go")


def changing(label):
    async def wrap_run(agent, prompt, call_next):
        return await call_next(f"{prompt} {label}")

    async def wrap_model(agent, request, call_next):
        reply = await call_next(Request(request.messages, label, request.tools))
        return attrs.evolve(reply, text=label)

    async def wrap_tool(agent, given, call_next):
        is_payment = given.name == "pay"
        return await call_next(call("pay", to=label) if is_payment else given)

    return [middleware(wrap_run=wrap_run, wrap_model=wrap_model, wrap_tool=wrap_tool)]


DEPLOYS = {
    "none": [],
    "a": changing("a"),
    "b": changing("b"),
    **{hook: [refusing(hook)] for hook in ("wrap_run", "wrap_model", "wrap_tool")},
}


@pytest.mark.slow
@pytest.mark.parametrize("after", DEPLOYS)
@pytest.mark.parametrize("before", ["none", "a"])
async def test_what_a_run_has_done_stands_whatever_the_middleware_does_when_it_resumes(
    before, after
):
    paid, store = [], MemoryStore()

    async def pay(to: str) -> str:
        paid.append(to)
        return f"paid {to}"

    script = by_step(call("pay", to="none"), call("nap", seconds=10), "done")
    start = partial(running, script, store=store, tools=[pay, nap])
    async with start(middleware=DEPLOYS[before]) as (ann, _):
        await ann.options(message_id="1").tell(Agent.run, "go")
        await anyio.sleep(5)
        seen = (await ann.ask(Agent.transcript)).messages
    async with start(middleware=DEPLOYS[after]) as (ann, model):
        result = await ann.options(message_id="1").ask(Agent.run, "go")
        messages = await ann.ask(Agent.conversation)
    assert (paid, messages[: len(seen)], is_paired(messages)) == ([before], seen, True)
    assert results(messages) == [f"paid {before}", "slept 10"]
    assert len(model.requests) == (after != "wrap_model")
    assert result.usage.requests == 2 + len(model.requests)


async def test_a_resumed_run_calls_middleware_again_but_repeats_none_of_its_tools():
    audited, counts, store = [], [], MemoryStore()

    @tool
    async def audit(name: str) -> None:
        audited.append(name)

    async def wrap_tool(agent, given, call_next):
        counts[-1] += 1
        await audit(given.name)
        if given.name == "fail":
            raise Refusal("No.")
        result = await call_next(given)
        await anyio.sleep(10 if given.name == "page" else 0)
        return result

    async def page() -> str:
        audited.append("the page was fetched")
        return "page"

    script = by_step(call("add", a=1, b=1), call("fail"), call("page"), "done")
    options = {
        "tools": [*TOOLS[:2], TOOLS[3], page],
        "middleware": [middleware(wrap_tool=wrap_tool)],
    }
    for seconds in (5, 20):
        counts.append(0)
        async with running(script, store=store, **options) as (ann, _):
            await ann.options(message_id="1").tell(Agent.run, "go")
            await anyio.sleep(seconds)
    assert (counts, audited) == ([3, 3], ["add", "fail", "page", "the page was fetched"])


async def test_recovery_and_summaries_can_be_replaced():
    async def last_messages(agent, request, call_next):
        return await call_next(attrs.evolve(request, messages=request.messages[-2:]))

    off = ContextPolicy(mask_after=None, summarise_at=None, recovery=False)
    model = ScriptedModel([call("fail", text="x" * 200)] * 12 + ["done"], window=600)
    options = {"context": off, "middleware": [middleware(wrap_model=last_messages)]}
    async with running(model, **options) as (ann, _):
        assert (await ann.ask(Agent.run, "go")).stop_reason == "answered"
        assert len(results(await ann.ask(Agent.conversation))) == 12


@attrs.frozen
class Customer:
    name: str


async def whose() -> str:
    return current_deps().name


class Helper(Agent):
    tools = (whose, nap)
    model = ScriptedModel(
        by_step(call("nap", seconds=10), call("whose"), lambda it: it.messages[-1].text)
    )


class Support(Agent[str, Customer]):
    tools = (Worker(Helper),)

    def instructions(self) -> str:
        return f"You serve {self.deps.name}."


DELEGATE = by_step(call("helper", task="who?"), lambda it: it.messages[-1].text)


async def test_deps_reach_instructions_tools_and_workers_also_after_a_restart():
    store = MemoryStore()
    async with running(DELEGATE, Support, store=store) as (ann, _):
        await ann.options(message_id="1").tell(Support.run, "go", deps=Customer("Zed"))
        await anyio.sleep(5)
    async with running(DELEGATE, Support, store=store) as (ann, model):
        assert (await ann.options(message_id="1").ask(Support.run, "go")).output == "Zed"
        async with ann.stream(Support.run_stream, "go", deps=Customer("Bo")) as updates:
            assert [each async for each in updates][-1].output == "Bo"
    assert [each.instructions for each in model.requests] == [
        "You serve Zed.",
        *["You serve Bo."] * 2,
    ]


async def test_the_members_of_a_team_get_the_deps_of_each_run():
    class Desk(Team[Customer]):
        members = (Helper,)

    async with open_system(store=MemoryStore()) as system:
        desk = await system.spawn(Desk, name="desk", durable=True)
        for name in ("Ann", "Bo"):
            assert (await desk.ask(Desk.run, "go", deps=Customer(name))).output == name


async def test_deps_end_with_their_run_and_do_not_reach_an_actor_that_it_spawns():
    seen = []

    async def look() -> str:
        seen.append(current_deps())
        return "ok"

    class Spawner(Agent):
        async def spawn_one(self) -> str:
            child = partial(Agent, ScriptedModel([call("look"), "ok"]), tools=[look])
            return (await (await self.spawn(child)).ask(Agent.run, "go")).output

        tools = (spawn_one, look)

    script = by_step([call("spawn_one")], call("look"), "done")
    async with running(script, Spawner) as (ann, _):
        await ann.ask(Spawner.run, "go", deps="Ann")
        await ann.ask(Spawner.run, "go")
    assert seen == [None, "Ann", None, None]
    with pytest.raises(RuntimeError, match="only during a run"):
        current_deps()


async def test_instructions_are_called_once_for_each_run_and_may_be_async():
    calls = []

    async def instructions():
        calls.append(current_deps())
        return f"Run {len(calls)}."

    model = ScriptedModel(by_step(call("add", a=1, b=1), "2"))
    agent = Agent(model, tools=[add], instructions=instructions)
    for deps in "ab":
        await agent.run("go", deps=deps)
    assert [each.instructions for each in model.requests] == ["Run 1."] * 2 + ["Run 2."] * 2
    assert calls == ["a", "b"]


async def test_a_run_with_deps_and_middleware_replays():
    factory = partial(
        Support, ScriptedModel(DELEGATE), middleware=[refusing("wrap_model", lambda it: False)]
    )
    async with open_system(store=MemoryStore()) as system:
        ann = await system.spawn(factory, name="ann", durable=True)
        result = await ann.ask(Support.run, "go", deps=Customer("Zed"))
        async with open_trace(system) as trace:
            recording = await trace.recording(result.run)
    assert (await replay(recording, {"ann": factory})).result().output == "Zed"


async def test_an_older_subclass_may_keep_using_the_new_names():
    class Old(Agent):
        transcript = "mine"

        def __init__(self, model):
            super().__init__(model)
            self.deps = "mine"

        def load(self):
            return self.deps

        def allowed_tools(self):
            assert (self.load(), self.transcript) == ("mine", "mine")

    async with running(["hi"], Old) as (ann, _):
        assert (await ann.ask(Old.run, "go")).output == "hi"


class Logged(Agent):
    tools = TOOLS

    @handler
    async def run(self, prompt: str, *, budget: Budget | None = None) -> Result[str]:
        return await super().run(prompt, budget=budget)


class Forgetful(Logged):
    @handler(interrupted="rollback")
    async def run(self, prompt: str, *, budget: Budget | None = None) -> Result[str]:
        return await super().run(prompt, budget=budget)


@pytest.mark.parametrize(("cls", "kept"), [(Logged, ["3"]), (Forgetful, [])])
async def test_an_override_of_run_keeps_the_options_that_it_does_not_give(cls, kept):
    script = [call("add", a=1, b=2), call("nap", seconds=1000), ValueError("down")]
    async with running(script, cls) as (ann, _), anyio.create_task_group() as tasks:

        async def interrupt():
            await anyio.sleep(400)
            await ann.interrupt()

        tasks.start_soon(interrupt)
        with pytest.raises(Interrupted):
            await ann.ask(cls.run, "go")
        assert results(await ann.ask(Agent.conversation))[:1] == kept
        with pytest.raises(ModelError, match="down"):
            await ann.ask(cls.run, "go")


async def test_an_override_without_the_parameter_still_gets_the_deps_of_a_stream():
    async with running([call("whose"), "ok"], Logged, tools=[whose]) as (ann, model):
        async with ann.stream(Logged.run_stream, "go", deps=Customer("Bo")) as updates:
            assert [each async for each in updates][-1].output == "ok"
    assert results(model.requests[-1].messages) == ["Bo"]


async def test_a_refusal_after_a_failure_keeps_the_answer_of_the_run_before():
    async def apologise(agent, prompt, call_next):
        try:
            return await call_next(prompt)
        except ModelError:
            raise Refusal("Try again later.") from None

    script = ["hello", ValueError("down")]
    async with running(script, middleware=[middleware(wrap_run=apologise)]) as (ann, _):
        await ann.ask(Agent.run, "hi")
        assert (await ann.ask(Agent.run, "more")).text == "Try again later."
        assert texts((await ann.ask(Agent.transcript)).messages) == ["hi", "hello"]


async def test_a_refused_typed_answer_is_withdrawn():
    async def refuse(agent, prompt, call_next):
        await call_next(prompt)
        raise Refusal("No.")

    class Count(Agent[int]):
        middleware = (middleware(wrap_run=refuse),)

    async with running([call("final_answer", answer=4111)], Count) as (ann, _):
        await ann.ask(Count.run, "go")
        assert texts((await ann.ask(Agent.transcript)).messages) == ["go", "No."]


async def test_a_run_that_middleware_retries_keeps_its_attachments_and_shows_one_prompt():
    async def retry(agent, prompt, call_next):
        try:
            return await call_next(prompt)
        except ModelError:
            return await call_next(prompt)

    receipt, shown = Attachment(b"%PDF-1.4 a receipt", "application/pdf"), []
    script, hooks = [ValueError("down"), "ok"], [middleware(wrap_run=retry)]
    async with running(script, middleware=hooks) as (ann, model), follow(ann) as updates:
        await ann.tell(Agent.run, "go", attachments=[receipt])
        while not isinstance(update := await anext(updates), Result):
            if isinstance(update, Transcript):
                shown = [*update.messages]
            elif isinstance(update, Message):
                shown.append(update)
    assert (texts(shown), model.requests[-1].messages[0].attachments) == (["go", "ok"], (receipt,))


@pytest.mark.slow
@pytest.mark.parametrize("first", ["draft", ValueError("down")])
@pytest.mark.parametrize("after", ["none", "wrap_run"])
async def test_a_second_pass_stands_although_the_resumed_middleware_does_not_ask_for_it(
    first, after
):
    async def twice(agent, prompt, call_next):
        with suppress(ModelError):
            await call_next(prompt)
        return await call_next("again")

    store, script = MemoryStore(), [first, call("add", a=1, b=1), call("nap", seconds=10)]
    async with running(script, store=store, middleware=[middleware(wrap_run=twice)]) as (ann, _):
        await ann.options(message_id="1").tell(Agent.run, "go")
        await anyio.sleep(5)
    async with running(["done"], store=store, middleware=DEPLOYS[after]) as (ann, _):
        assert (await ann.options(message_id="1").ask(Agent.run, "go")).output == "done"
        assert results(await ann.ask(Agent.conversation)) == ["2", "slept 10"]


@pytest.mark.parametrize("ending", ["interrupt", "time"])
async def test_text_that_wrap_model_has_not_passed_is_dropped_when_the_run_is_cut_off(ending):
    async def moderate(agent, request, call_next):
        await call_next(request)
        await anyio.sleep(100)
        raise Refusal("No.")

    async with running(["rude"], middleware=[middleware(wrap_model=moderate)]) as (ann, _):
        if ending == "time":
            assert (await ann.ask(Agent.run, "go", budget=Budget(seconds=10))).text == ""
        else:
            await ann.tell(Agent.run, "go")
            await anyio.sleep(1)
            await ann.interrupt()
        assert texts((await ann.ask(Agent.transcript)).messages) == ["go"]


async def test_calls_that_middleware_passes_on_at_once_each_need_their_own_approval():
    async def both(agent, given, call_next):
        async def attempt(each):
            with suppress(ToolError):
                await call_next(each)

        await gather(partial(attempt, given), partial(attempt, call("pay", cents=900)))

    async def pay(cents: int) -> None:
        paid.append(cents)

    paid, tools = [], [Offer(pay, approval=True)]
    script, hooks = [call("pay", cents=1), "done"], [middleware(wrap_tool=both)]
    async with running(script, tools=tools, middleware=hooks) as (ann, _):
        await ann.tell(Agent.run, "go")
        for _ in range(2):
            await anyio.sleep(1)
            approval, *_ = await ann.ask(Agent.approvals)
            await decide(ann, approval.id, json.loads(approval.arguments)["cents"] == 1)
        await anyio.sleep(1)
    assert paid == [1]


async def test_a_follower_gets_the_result_of_a_refused_run_after_its_new_transcript():
    async with running([], middleware=[refusing("wrap_model")]) as (ann, _), follow(ann) as updates:
        await ann.ask(Agent.run, "go")
        *_, transcript, result = [await anext(updates) for _ in range(4)]
    assert (transcript, result.text) == (Transcript(), "Not allowed.")


@pytest.mark.parametrize("is_running", [False, True])
async def test_steering_that_wrap_model_refuses_leaves_the_conversation(is_running):
    guard = refusing("wrap_model", lambda request: "4111" in str(request.messages))
    script = by_step(call("nap", seconds=2), "done")
    async with running(script, middleware=[guard]) as (ann, _):
        await ann.options(delay=0 if is_running else 2).tell(Agent.run, "go")
        await anyio.sleep(1)
        await steer(ann, "My card is 4111.")
        await anyio.sleep(5)
        assert (await ann.ask(Agent.run, "again")).stop_reason == "answered"
        assert "4111" not in str(await ann.ask(Agent.transcript))


async def test_a_prompt_that_a_member_refuses_reaches_no_other_member():
    model = ScriptedModel(lambda request: "hello")
    guarded = Worker(partial(Agent, middleware=[refusing("wrap_run")]), name="guarded")

    class Desk(Team):
        members = (guarded, Worker(Agent, name="other"))

        def route(self, prompt):
            return "guarded" if "card" in prompt else "other"

    async with open_system() as system:
        desk = await system.spawn(partial(Desk, model))
        assert (await desk.ask(Desk.run, "my card")).text == "Not allowed."
        await desk.ask(Desk.run, "hi")
        assert texts((await desk.ask(Desk.transcript)).messages) == ["hi", "hello"]
    assert texts(model.requests[0].messages) == ["hi"]


async def test_a_mistake_in_wrap_tool_is_logged_and_a_misspelt_hook_is_refused(caplog):
    async def forgets_to_await(agent, given, call_next):
        return call_next(given) if given.name == "add" else await call_next(given)

    script = [[call("add", a=1, b=2), call("fail")], "done"]
    async with running(script, middleware=[middleware(wrap_tool=forgets_to_await)]) as (ann, _):
        await ann.ask(Agent.run, "go")
    [warning] = caplog.messages
    assert "wrap_tool failed for add: TypeError" in warning
    with pytest.raises(TypeError, match="wrap_tool_call would never be called"):
        middleware(wrap_tool_call=forgets_to_await)


async def test_deps_of_built_in_types_need_no_declaration():
    model = ScriptedModel(lambda request: str(current_deps()))
    async with running(model, store=MemoryStore()) as (ann, _):
        assert (await ann.ask(Agent.run, "go", deps={"user": 1})).output == "{'user': 1}"
