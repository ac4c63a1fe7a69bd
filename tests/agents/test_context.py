"""A stable prefix, masking, summaries and notes."""

from itertools import pairwise

import anyio
import pytest

from actorkit import MemoryStore, Retention, handler, open_system
from actorkit.agents import (
    Agent,
    Budget,
    ContextOverflow,
    ContextPolicy,
    Message,
    Notebook,
    Notes,
    Reply,
    ScriptedModel,
    Usage,
)
from agent_kit import TOOLS, call, collector, endless, is_paired, page, results, running

pytestmark = pytest.mark.anyio

UNMASKED = ContextPolicy(mask_after=None)


def reading(summary="a summary", size=2000):
    return endless(lambda step: call("page", number=step, size=size), summary)


def steps_of(model):
    return [each for each in model.requests if each.tools]


def edits(requests):
    """The steps whose request does not begin with the whole of the one before."""
    pairs = enumerate(pairwise(requests), 1)
    return [step for step, (old, new) in pairs if new.messages[: len(old.messages)] != old.messages]


async def test_old_results_are_masked_in_batches_and_all_else_only_grows():
    async with running(reading(), budget=Budget(steps=45)) as (ann, model):
        await ann.ask(Agent.run, "go")
    assert edits(model.requests) == [20, 30, 40]
    assert len({(each.instructions, str(each.tools)) for each in model.requests}) == 1
    shown = results(model.requests[-1].messages)
    assert [len(text) == 2000 for text in shown] == [False] * 30 + [True] * 14
    assert shown[0].startswith("page 0: ")


async def test_the_prefix_holds_across_runs_and_restarts():
    store, requests = MemoryStore(), []
    for _ in range(3):
        async with running(reading(), store=store, budget=Budget(steps=4)) as (ann, model):
            await ann.ask(Agent.run, "go")
        requests += model.requests
    assert edits(requests) == []


async def test_nothing_is_added_to_a_plain_request():
    example = Message("user", "Hi"), Message("assistant", "Ho")
    async with running(["ok"], tools=[page], instructions="Be brief.", examples=example) as (
        ann,
        model,
    ):
        await ann.ask(Agent.run, "go")
    [request] = model.requests
    assert (request.instructions, request.messages) == (
        "Be brief.",
        (*example, Message("user", "go")),
    )
    assert [each.name for each in request.tools] == ["page"]


async def test_tools_are_restricted_without_being_removed():
    class Careful(Agent):
        tools, phase = TOOLS, iter([{"page"}, {"page"}, None, ()])

        def allowed_tools(self):
            return next(self.phase)

    script = [call("add", a=1, b=1), call("page", number=1, size=1), call("add", a=1, b=1), "ok"]
    async with running(script, Careful) as (ann, model):
        await ann.ask(Agent.run, "go")
    last = model.requests[-1]
    assert results(last.messages) == ["add is not available now.", "page 1: ", "2"]
    assert [it.text.split(": ")[-1] for it in last.messages if it.role == "user"] == [
        "go",
        "page.",
        "all.",
        "none.",
    ]
    assert (edits(model.requests), last.tools, last.tool_choice) == (
        [],
        model.requests[0].tools,
        "none",
    )


async def test_at_four_fifths_of_the_window_all_but_five_rounds_are_summarised():
    model = ScriptedModel(reading(), window=10_000)
    async with running(model, budget=Budget(steps=40), context=UNMASKED) as (ann, _):
        result = await ann.ask(Agent.run, "the task")
    steps = steps_of(model)
    assert 7400 < max(each.tokens for each in steps) < 8000
    assert len(edits(steps)) == 3
    for step in edits(steps):
        summary, task, *rounds = steps[step].messages
        assert ("a summary" in summary.text, task.text) == (True, "the task")
        assert [text.split(":")[0] for text in results(rounds)] == [
            f"page {it}" for it in range(step - 5, step)
        ]
    assert (result.steps, result.usage.requests) == (40, len(model.requests))


async def test_the_summariser_reads_all_that_is_dropped_in_pieces_that_fit():
    small = ScriptedModel(lambda request: "noted", window=1500)
    model = ScriptedModel(reading(), window=10_000)
    async with running(model, budget=Budget(steps=18), summariser=small) as (ann, _):
        await ann.ask(Agent.run, "go")
    read = "".join(
        each.messages[0].text.split("goes on:\n")[-1].split("\n\nWrite")[0]
        for each in small.requests
    )
    assert len(small.requests) > 5
    assert [number for number in range(18) if f"page {number}: " in read] == list(
        range(18 - 1 - len(results(model.requests[-1].messages)))
    )


async def test_the_providers_count_of_tokens_is_believed():
    def script(request):
        line = inner(request)
        text, calls = (line, ()) if isinstance(line, str) else ("", (line,))
        return Reply(text, calls, Usage(2 * request.tokens, 1))

    inner, model = reading(), ScriptedModel(script, window=10_000)
    async with running(model, budget=Budget(steps=20)) as (ann, _):
        await ann.ask(Agent.run, "go")
    assert 3400 < max(each.tokens for each in steps_of(model)) < 4000


@pytest.mark.parametrize("real", [1000, 2500, 6000])
async def test_an_overflow_is_answered_by_a_summary(real):
    def script(request):
        return ContextOverflow("too long") if request.tokens > real else inner(request)

    inner = reading()
    async with running(script, budget=Budget(steps=30)) as (ann, model):
        result = await ann.ask(Agent.run, "go")
    assert (result.steps, result.output) == (30, "the end")
    assert "a summary" in model.requests[-1].messages[0].text


async def test_a_prompt_that_can_never_fit_is_refused_and_forgotten():
    async with running(ScriptedModel(["hello"], window=500)) as (ann, _):
        with pytest.raises(ContextOverflow):
            await ann.ask(Agent.run, "long " * 1000)
        assert (await ann.ask(Agent.run, "short")).output == "hello"


@pytest.mark.parametrize("failure", [lambda: ValueError("no"), anyio.sleep_forever, lambda: " "])
async def test_a_failed_summary_leaves_the_history_and_is_reported(failure, caplog):
    events, sink = collector()
    model = ScriptedModel(reading(failure), window=10_000, timeout=5)
    async with running(model, budget=Budget(steps=18), sinks=[sink]) as (ann, _):
        assert (await ann.ask(Agent.run, "go")).output == "the end"
    assert edits(steps_of(model)) == []
    assert [it.outcome for it in events if it.name == "context"] == ["failed"]
    assert "for want of a summary" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("keep", range(1, 9))
async def test_calls_and_results_stay_together_at_every_cut(keep):
    script = endless(lambda step: [call("page", number=it, size=300) for it in range(step % 4 + 1)])
    model, policy = ScriptedModel(script, window=4000), ContextPolicy(keep_rounds=keep)
    async with running(model, budget=Budget(steps=14), context=policy) as (ann, _):
        for _ in range(3):
            await ann.ask(Agent.run, "go")
    assert len(steps_of(model)) < len(model.requests)
    assert all(is_paired(each.messages) for each in model.requests)


async def test_without_a_workspace_a_large_result_is_cut():
    async with running([call("page", number=1, size=100_000), "ok"]) as (ann, model):
        await ann.ask(Agent.run, "go")
    [shown] = results(model.requests[-1].messages)
    assert shown.startswith("[The start of 100000 characters")
    assert len(shown) < 20_100


async def test_notes_are_kept_and_outlast_a_summary():
    first = [call("set_plan", steps=["read", "write"]), call("add_note", kind="findings", text="a")]
    first += [call("add_note", kind="progress", text=it) for it in "bc"] + [call("read_notes")]
    first += [call("add_note", kind="findings", text="long " * 5000)]
    model = ScriptedModel(endless(lambda it: call("page", number=it) if it else first), window=8000)
    async with running(model, tools=[page, Notebook()], budget=Budget(steps=20)) as (ann, _):
        await ann.ask(Agent.run, "go")
        notes = await ann.ask(Agent.notes)
    assert notes == Notes(("read", "write"), ("a",), ("b", "c"))
    assert str(notes) in model.requests[-1].messages[0].text


@pytest.mark.slow
async def test_the_store_has_the_whole_history_for_as_long_as_its_retention():
    model = ScriptedModel(reading(size=30_000), window=20_000)
    async with open_system(store=MemoryStore(), retention=Retention(history=1000)) as system:
        ann = await system.spawn(lambda: Agent(model, tools=[page]), name="ann", durable=True)
        await ann.ask(Agent.run, "go", budget=Budget(steps=12))
        whole = await ann.ask(Agent.history)
        assert [len(text) for text in results(whole)] == [30_000] * 11
        assert len(await ann.ask(Agent.conversation)) < len(whole)
        assert await ann.ask(Agent.history, 2, skip=1) == whole[-3:-1]
        await anyio.sleep(2000)
        await ann.ask(Agent.reset)
        assert await ann.ask(Agent.history) == []


@pytest.mark.slow
async def test_the_scratchpad_of_a_long_conversation_levels_off():
    sizes, model = [], ScriptedModel(reading(), window=5000)
    async with running(model, budget=Budget(steps=3)) as (ann, _):
        for _ in range(100):
            await ann.ask(Agent.run, "go")
            sizes.append(len((await ann.checkpoints())[-1].scratchpad.messages))
    assert max(sizes[50:]) <= max(sizes[:50]) < 80


async def test_a_huge_prompt_that_was_interrupted_does_not_block_the_next():
    model = ScriptedModel(lambda request: "ok", window=1000, seconds=1)
    async with running(model, tools=[]) as (ann, _):
        for _ in range(2):
            with anyio.move_on_after(0.5):
                await ann.ask(Agent.run, "paste " * 400)
        assert (await ann.ask(Agent.run, "hi")).output == "ok"


async def test_a_restriction_is_repeated_after_a_summary():
    class Careful(Agent):
        def allowed_tools(self):
            return ["page"]

    model = ScriptedModel(reading(), window=5000)
    async with running(model, Careful, tools=TOOLS, budget=Budget(steps=20)) as (ann, _):
        await ann.ask(Agent.run, "go")
    steps = [[each.text for each in it.messages] for it in model.requests if it.tools]
    assert steps[-1][0].startswith("Summary")
    assert all("Tools available for this task now: page." in each for each in steps[:-1])


async def test_the_history_is_in_the_order_of_the_runs():
    class Twice(Agent):
        @handler
        async def twice(self) -> None:
            await self.run("b")
            await self.run("c")

    async with running(lambda request: "ok", Twice, store=MemoryStore()) as (ann, _):
        await ann.options(delay=1).tell(Twice.twice)
        await ann.ask(Agent.run, "a")
        await anyio.sleep(2)
        assert [each.text for each in await ann.ask(Agent.history)][::2] == ["a", "b", "c"]
