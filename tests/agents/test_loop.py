"""The agent loop: results, the model's mistakes, streams and interruptions."""

from functools import partial

import anyio
import pytest

from actorkit import ActorCrashed, Interrupted, MemoryStore, Semaphore, handler, open_system, tool
from actorkit.agents import (
    Agent,
    Delta,
    Message,
    ModelError,
    Reply,
    Result,
    ScriptedModel,
    ToolCall,
    Usage,
)
from agent_kit import add, call, collector, is_paired, results, running, streamed
from virtual_time import settle, takes

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["plain", "durable"])
def store(request):
    return MemoryStore() if request.param == "durable" else None


async def test_an_agent_calls_a_tool_and_answers(store):
    class Clerk(Agent):
        instructions = "Be exact."
        tools = (add,)

    async with running([call("add", a=2, b=3), "It is 5."], Clerk, store=store) as (ann, model):
        result = await ann.ask(Clerk.run, "2 + 3?")
        assert await ann.ask(Clerk.usage) == result.usage
    assert (result.output, result.stop_reason) == ("It is 5.", "answered")
    assert (result.steps, result.usage.requests, result.agent) == (2, 2, "ann")
    assert result.usage.input_tokens == sum(request.tokens for request in model.requests)
    assert [each.text for each in model.requests[1].messages] == ["2 + 3?", "", "5"]
    assert model.requests[1].instructions == "Be exact."


async def test_it_works_as_a_plain_object_and_remembers():
    agent = Agent(model := ScriptedModel([call("add", a=1, b=1), "2", "yes"]), tools=[add])
    assert (await agent.run("1 + 1?")).output == "2"
    assert (await agent.run("sure?")).output == "yes"
    assert len(model.requests[-1].messages) == 5


async def test_calls_run_side_by_side_under_their_guards():
    @tool(guards=[Semaphore(2)])
    async def slow(number: int) -> int:
        await anyio.sleep(10 - number)
        return number

    script = [[call("slow", number=number) for number in (0, 1, 2)], "done"]
    async with running(script, tools=[slow]) as (ann, model):
        began = anyio.current_time()
        await ann.ask(Agent.run, "go")
        assert 17 <= anyio.current_time() - began <= 18.01
    assert results(model.requests[-1].messages) == ["0", "1", "2"]


async def test_mistakes_and_errors_go_back_to_the_model_and_stay(store):
    script = [
        call("sum", a=1),
        ToolCall("add", '{"a": 1,'),
        ToolCall("add", "[1, 2]"),
        call("add", a="one", b=2),
        call("add", a=1),
        call("add", a=1, b=2, c=3),
        call("fail"),
        "",
        ToolCall("no good\n", "{}", "bad id!"),
        call("add", a="1", b=2),
        "3",
    ]
    async with running(script, store=store) as (ann, _):
        assert (await ann.ask(Agent.run, "go")).output == "3"
        kept = await ann.ask(Agent.conversation)
    hints = ["no tool sum", "not valid JSON", "JSON object", "`$.a`", "`b`", "no parameter 'c'"]
    hints += ["LookupError: no such thing", "no tool _no_good_n_", "3"]
    assert all(hint in text for hint, text in zip(hints, results(kept), strict=True))
    assert [each.status for each in kept if each.role == "tool"] == ["error"] * 8 + ["ok"]
    assert is_paired(kept)


async def test_calls_with_one_id_each_get_their_own_result():
    twins = [ToolCall("add", {"a": number, "b": 0}, "same") for number in (1, 2)]
    async with running([twins, twins, "done"]) as (ann, model):
        await ann.ask(Agent.run, "go")
    assert results(model.requests[-1].messages) == ["1", "2", "1", "2"]
    assert is_paired(model.requests[-1].messages)


async def test_a_flood_of_calls_is_bounded():
    async with running([[call("add", a=1, b=1)] * 70, "done"]) as (ann, model):
        await ann.ask(Agent.run, "go")
    assert results(model.requests[-1].messages).count("2") == 64


@pytest.mark.parametrize("finish", ["length", "refused"])
async def test_the_result_says_when_the_provider_ended_the_reply(finish):
    async with running([Reply("Once upon", finish=finish)]) as (ann, _):
        result = await ann.ask(Agent.run, "go")
    assert (result.output, result.stop_reason) == ("Once upon", finish)


async def test_a_stream_gives_text_messages_and_the_result(store):
    async with running([["One moment. ", call("add", a=1, b=2)], "It is 3"], store=store) as (
        ann,
        _,
    ):
        updates = await streamed(ann)
    kinds = [Delta, Delta, Message, Message, Delta, Delta, Delta, Message, Result]
    assert [type(each) for each in updates] == kinds
    assert "".join(each.text for each in updates if type(each) is Delta) == "One moment. It is 3"


async def test_run_stream_refuses_to_be_wrapped_and_says_what_to_do():
    class Loud(Agent):
        @handler
        async def shout(self, prompt):
            async for update in self.run_stream(prompt):
                if isinstance(update, Delta):
                    yield update.text.upper()

    async with running(["a b"], Loud) as (ann, _):
        with pytest.raises(ActorCrashed, match="override `run`"):
            await streamed(ann, method=Loud.shout)


async def test_an_interrupted_stream_keeps_the_question_and_the_shown_text(store):
    async with running(["one two three four five"], store=store) as (ann, _):
        async with ann.stream(Agent.run_stream, "count") as updates:
            shown = [(await anext(updates)).text for _ in range(3)]
            assert await ann.interrupt()
        kept, usage = await ann.ask(Agent.conversation), await ann.ask(Agent.usage)
    if store is not None:
        async with running([], store=store) as (ann, _):
            assert (await ann.ask(Agent.conversation), await ann.ask(Agent.usage)) == (kept, usage)
    assert kept == [
        Message("user", "count"),
        Message("assistant", "".join(shown), status="interrupted"),
    ]
    assert usage.output_tokens > 0


async def test_after_an_interruption_every_call_has_a_result_and_the_next_run_works(store):
    script = [[call("nap", seconds=100), call("nap", seconds=1)], "hello"]
    async with running(script, store=store) as (ann, model):
        await ann.tell(Agent.run, "go")
        await anyio.sleep(5)
        with takes(0):
            await ann.interrupt()
        assert (await ann.ask(Agent.run, "again")).output == "hello"
    _, _, cut, finished, _ = model.requests[-1].messages
    assert (cut.status, finished.status, finished.text) == ("interrupted", "ok", "slept 1")


async def test_an_asker_hears_of_the_interruption():
    async with running([call("nap", seconds=100)]) as (ann, _), anyio.create_task_group() as tasks:

        async def interrupt():
            await anyio.sleep(1)
            await ann.interrupt()

        tasks.start_soon(interrupt)
        with pytest.raises(Interrupted):
            await ann.ask(Agent.run, "go")


async def test_a_failing_model_raises_but_finished_work_stays_known(store):
    events, sink = collector()
    script = [PermissionError("bad key"), call("add", a=1, b=2), PermissionError("bad key")]
    async with running(script, store=store, sinks=[sink]) as (ann, _):
        for kept in ([], ["go", "", "3"]):
            with pytest.raises(ModelError, match="bad key") as caught:
                await ann.ask(Agent.run, "go")
            assert isinstance(caught.value.__cause__, PermissionError)
            assert [each.text for each in await ann.ask(Agent.conversation)] == kept
    assert "crash" not in [event.kind for event in events]


async def test_no_rollback_forgets_what_was_spent(store):
    class Clumsy(Agent):
        @handler
        async def stumble(self):
            await self.run("go")
            raise RuntimeError

    reply = Reply("hi", usage=Usage(100, 10, 50))
    async with running([reply] * 2, Clumsy, store=store) as (ann, _):
        await ann.ask(Agent.run, "go")
        await ann.rollback((await ann.checkpoints())[0].id)
        await ann.tell(Clumsy.stumble)
        await anyio.sleep(1)
        assert await ann.ask(Agent.conversation) == []
        assert await ann.ask(Agent.usage) == Usage(200, 20, 100, 2)


async def test_half_a_surrogate_pair_does_not_poison_the_conversation():
    async def odd() -> str:
        return "caf\udce9"

    async with running([call("odd"), "ok"], tools=[odd]) as (ann, model):
        await ann.ask(Agent.run, "\ud83d")
    assert [each.text.encode() for each in model.requests[-1].messages] == [b"?", b"", b"caf?"]


async def test_reset_begins_anew():
    async with running(["a", "b"]) as (ann, model):
        await ann.ask(Agent.run, "first")
        await ann.ask(Agent.reset)
        await ann.ask(Agent.run, "second")
    assert model.requests[-1].messages == (Message("user", "second"),)


@pytest.mark.parametrize("prompt", ["", " \n", None, 5])
async def test_a_bad_prompt_is_refused_without_a_restart(prompt):
    async with running(["hi"]) as (ann, model):
        with pytest.raises(ValueError, match="a prompt is text"):
            await ann.ask(Agent.run, prompt)
        await settle()
        assert not model.requests


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"model": None}, "needs a model"),
        ({"model": "gpt"}, "needs a model"),
        ({"tools": add}, "tools is a tuple"),
        ({"tools": [add, add]}, "two tools named add"),
        ({"budget": 10}, "must be a Budget"),
        ({"instructions": ["a"]}, "must be a str"),
        ({"examples": ["a"]}, "must be Messages"),
    ],
)
async def test_spawn_says_what_is_wrong_with_an_agent(options, text):
    async with open_system() as system:
        with pytest.raises((TypeError, ValueError), match=text):
            await system.spawn(partial(Agent, **{"model": ScriptedModel([]), **options}))


@pytest.mark.parametrize(("finish", "reason"), [("length", "answered"), ("refused", "refused")])
async def test_the_calls_of_a_cut_or_refused_reply_are_not_made(finish, reason):
    async def delete(pattern: str = "*") -> None:
        deleted.append(pattern)

    deleted, script = [], [Reply("", [ToolCall("delete", "")], finish=finish), "sorry"]
    async with running(script, tools=[delete]) as (ann, _):
        assert ((await ann.ask(Agent.run, "go")).stop_reason, deleted) == (reason, [])


async def test_a_durable_agent_takes_results_that_do_not_fit_their_annotations():
    async def pay() -> int:
        return {"paid": object}

    async with running([call("pay"), "done"], tools=[pay], store=MemoryStore()) as (ann, model):
        await ann.ask(Agent.run, "go")
    assert model.requests[1].messages[-1].status == "ok"


async def test_a_durable_run_outlasts_a_reader_that_has_stalled():
    async with running(["a b c"], store=MemoryStore()) as (ann, model):
        async with ann.stream(Agent.run_stream, "go") as updates:
            await anyio.sleep(5000)
            assert [each async for each in updates][-1].output == "a b c"
    assert len(model.requests) == 1


async def test_a_durable_agent_is_told_to_name_its_output_in_a_class():
    with pytest.raises(TypeError, match="names its output in a class"):
        async with running([], Agent[int], store=MemoryStore()):
            pass


async def test_agents_with_the_same_tools_keep_their_own_state_and_output_type():
    class Named(Agent):
        async def own_name(self) -> str:
            return self.instructions

        tools = (own_name,)

    agents = [Named(ScriptedModel([call("own_name"), "done"]), instructions=it) for it in "ab"]
    for agent in agents:
        await agent.run("go")
    assert [results(agent.model.requests[-1].messages) for agent in agents] == [["a"], ["b"]]

    plain = Agent(ScriptedModel(["3"]), tools=[add])
    typed = Agent[int](ScriptedModel([call("final_answer", answer=3)]), tools=[add])
    assert [(await agent.run("go")).output for agent in (plain, typed)] == ["3", 3]
