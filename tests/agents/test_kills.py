"""Agents that are killed or cancelled at every point, and generated conversations."""

from collections import Counter
from contextlib import suppress
from functools import partial

import anyio
import pytest

from actorkit import Actor, Interrupted, MemoryStore, handler, open_system, tool
from actorkit.agents import (
    Agent,
    Budget,
    ContextPolicy,
    Delta,
    Handoff,
    Message,
    ModelError,
    Notebook,
    ScriptedModel,
    Team,
    ToolCall,
    Worker,
    best_of,
)
from actorkit.testing import explore
from agent_kit import TOOLS, by_step, call, endless, is_paired, nap, results, running, streamed
from stored import sql


@pytest.mark.slow
def test_a_killed_team_repeats_no_finished_call():
    async def scenario(sim):
        made, lives, order = Counter(), [], []

        def did(what):
            made[what] += 1
            order.append(what)

        @tool
        async def fetch(key: str) -> str:
            did(key)
            await anyio.sleep(1)
            return key.upper()

        def counted(name, *replies):
            def script(request):
                did((name, len(request.messages)))
                return inner(request)

            inner = by_step(*replies, lambda it: "+".join(results(it.messages)))
            return ScriptedModel(script)

        worker = partial(Agent, counted("worker", call("fetch", key="c")), tools=[fetch])
        both = [call("fetch", key="b"), call("set_plan", steps=["x"])]
        model = counted("boss", call("fetch", key="a"), both, call("worker", task="go"))
        boss = partial(Agent, model, tools=[fetch, Notebook(), Worker(worker, name="worker")])

        async def work():
            async with open_system(store=sim.store) as system:
                ann = await system.spawn(boss, name="ann", durable=True)
                result = await ann.options(message_id="1").ask(Agent.run, "go")
                lives.append((result, await ann.ask(Agent.history), await ann.ask(Agent.usage)))
                assert (await ann.ask(Agent.notes)).plan == ("x",)

        with sim.kill_anywhere():
            await work()
        last_before_the_kill = order[-1:]
        await work()
        result, history, usage = lives[-1]
        assert (result.output, result.steps, len(history)) == ("A+B+Kept.+C", 6, 9)
        # Only the one call that the kill cut off may have been made again.
        assert len(made) == 9
        assert list((made - Counter(made.keys())).elements()) in ([], last_before_the_kill)
        assert usage.requests in (6, 7)

    assert explore(scenario, runs=120).points > 50


@pytest.mark.slow
def test_no_interruption_summary_or_handoff_separates_a_call_from_its_result():
    seen = Counter()

    async def scenario(sim):
        random = sim.random

        def some_call():
            name, arguments = random.choice(
                [
                    ("page", {"number": 1, "size": random.choice([10, 900, 5000])}),
                    ("nap", {"seconds": random.random()}),
                    ("fail", {}),
                    ("add", "{"),
                    ("worker", {"task": "go"}),
                    *((f"transfer_to_{name}", {}) for name in "ab"),
                ]
            )
            return ToolCall(name, arguments, random.choice(["", "same", "other"]))

        def script(request):
            if not request.tools:
                return random.choice(["a summary", "a summary", "", ValueError()])
            calls = [some_call() for _ in range(random.choice([0, 1, 1, 2, 4]))]
            return ValueError() if random.random() < 0.05 else ["some words", *calls]

        model = ScriptedModel(script, window=700, seconds=0.1)
        policy = ContextPolicy(mask_after=2, mask_batch=2, keep_rounds=random.randint(1, 5))
        tools = [*TOOLS, Handoff("a"), Handoff("b"), Worker(Agent, name="worker")]
        members = [Worker(partial(Agent, tools=tools, context=policy), name=it) for it in "ab"]
        factory = partial(Team, model, members=members, budget=Budget(steps=12, seconds=3))
        durable = random.random() < 0.3
        async with open_system(store=sim.store if durable else None) as system:
            team = await system.spawn(factory, name="team", durable=durable)
            for _ in range(4):
                with anyio.move_on_after(random.random() * 2), suppress(ModelError, Interrupted):
                    await team.ask(Team.run, "go")
                await team.interrupt()
                for node in system.tree().walk():
                    if node.path in ("team/a", "team/b"):
                        peer = system.lookup(Agent, node.path)
                        if random.random() < 0.2:
                            await peer.ask(Agent.rewind)
                        assert is_paired(await peer.ask(Agent.conversation))
        for request in model.requests:
            assert is_paired(request.messages)
            texts = [each.text for each in request.messages]
            seen["summaries"] += texts[0].startswith("Summary of")
            seen["handoffs"] += any(each.startswith("Handed to") for each in texts)
            seen["interruptions"] += any(each.startswith("Interrupted") for each in texts)

    explore(scenario, runs=60)
    assert min(seen.values()) >= 30, seen


@pytest.mark.slow
def test_a_killed_best_of_keeps_to_its_choice():
    async def scenario(sim):
        published = set()

        @tool
        async def publish(index: int) -> None:
            published.add(index)

        async def naps(count, state):
            for _ in range(count):
                await nap(2)
            return count

        class Chooser(Actor):
            @handler
            async def choose(self) -> None:
                best = await best_of([partial(naps, 1), partial(naps, 2)], {}, float, timeout=3)
                await publish(best.index)

        async def work():
            async with open_system(store=sim.store) as system:
                chooser = await system.spawn(Chooser, name="chooser", durable=True)
                await chooser.options(message_id="1").ask(Chooser.choose)

        with sim.kill_anywhere():
            await work()
        await work()
        assert len(published) == 1

    assert explore(scenario, runs=80, jumps=0).points > 20


@pytest.mark.slow
def test_a_run_that_is_cancelled_anywhere_leaves_a_conversation_that_goes_on():
    async def scenario(sim):
        script = by_step(["Wait. ", call("nap", seconds=1), call("fail")], "It is done.")
        async with running(script) as (ann, _):
            with sim.cancel_anywhere():
                await streamed(ann)
            assert (await ann.ask(Agent.run, "again")).output == "It is done."
            assert is_paired(await ann.ask(Agent.conversation))

    assert explore(scenario, runs=100).points > 20


@pytest.mark.anyio
async def test_a_summary_and_a_return_to_a_mark_are_replayed_too():
    def make(step):
        return (
            call("fail")
            if step in (3, 4, 5)
            else call("nap", seconds=99)
            if step == 19
            else call("page", number=step)
        )

    store, options = MemoryStore(), {"budget": Budget(steps=21)}
    async with running(ScriptedModel(endless(make), window=5000), store=store, **options) as (
        ann,
        before,
    ):
        await ann.options(message_id="1").tell(Agent.run, "go")
        await anyio.sleep(50)
    async with running(ScriptedModel(["done"], window=5000), store=store, **options) as (
        ann,
        after,
    ):
        result = await ann.options(message_id="1").ask(Agent.run, "go")
        assert await ann.ask(Agent.usage) == result.usage
    assert (result.output, result.usage.requests) == ("done", len(before.requests) + 1)
    assert len(before.requests) > 20
    assert after.requests[0].messages[:-3] == before.requests[-1].messages


@pytest.mark.anyio
@pytest.mark.real_time
async def test_deltas_and_finished_workers_leave_nothing_in_the_store(tmp_path):
    path, worker = tmp_path / "agents.db", Worker(partial(Team, members=[Agent]), name="worker")
    script = [call("worker", task="go"), "the worker's words", "one two three"]
    async with running(script, tools=[worker], store=path) as (ann, _):
        live, late = [await streamed(ann.options(message_id="1")) for _ in range(2)]
    assert late == [each for each in live if not isinstance(each, Delta)] != live
    assert Message("assistant", "one two three") in late
    assert (
        sql(path, "SELECT * FROM records WHERE data LIKE '%\"two \"%' OR data LIKE '%Delta%'") == []
    )
    assert sql(path, "SELECT DISTINCT kind FROM records WHERE owner LIKE 'ann/%'") == [("history",)]
