"""A conversation in progress: transcripts, followers, steering and decisions."""

from contextlib import asynccontextmanager
from functools import partial

import anyio
import pytest

from actorkit import ActorStopped, MemoryStore, Pool, Signal, gather, open_system, report_progress
from actorkit.agents import (
    Agent,
    Approval,
    Delta,
    Handoff,
    Message,
    ModelError,
    Offer,
    Reply,
    Result,
    ScriptedModel,
    Team,
    Thinking,
    ToolProgress,
    ToolStarted,
    Transcript,
    Worker,
    WorkerUpdate,
    decide,
    follow,
    steer,
)
from actorkit.testing import explore
from actorkit.trace import open_trace, replay
from agent_kit import TOOLS, by_step, call, nap, results, running

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["plain", "durable"])
def store(request):
    return MemoryStore() if request.param == "durable" else None


def texts(messages):
    return [each.text for each in messages]


class SlowModel(ScriptedModel):
    """Streams one word each second."""

    async def complete(self, request):
        self.requests.append(request)
        for word in ("one ", "two ", "three"):
            await anyio.sleep(1)
            await report_progress(word)
        return Reply("one two three")


async def until(updates, kind):
    """Return the updates up to the first of this kind."""
    seen = []
    with anyio.fail_after(1000):
        async for update in updates:
            seen.append(update)
            if isinstance(update, kind):
                return seen


def window(updates):
    """What a chat window shows after these updates: its messages, and the reply so far."""
    messages, partial = [], ""
    for update in updates:
        if isinstance(update, Transcript):
            messages, partial = [*update.messages], update.partial
        elif isinstance(update, Delta):
            partial = ("" if update.restarted else partial) + update.text
        elif isinstance(update, Message):
            if update.role == "assistant":
                assert partial == update.text
                partial = ""
            messages.append(update)
    return [(each.id, each.time, each.text) for each in messages], partial


async def test_a_transcript_shows_the_run_in_progress_and_takes_no_turn(store):
    async with running(SlowModel([]), store=store) as (ann, _):
        assert await ann.ask(Agent.transcript) == Transcript()
        for prompt in ("first", "second", "third"):
            await ann.tell(Agent.run, prompt)
        await anyio.sleep(2.5)
        before, began = await ann.checkpoints(), anyio.current_time()
        assert await ann.ask(Agent.transcript) == Transcript(
            [Message("user", "first")], "one two ", ["second", "third"], [], True
        )
        assert (await ann.checkpoints(), anyio.current_time()) == (before, began)
        await anyio.sleep(10)
        transcript = await ann.ask(Agent.transcript)
    assert (len(transcript.messages), transcript.running, transcript.queued) == (6, False, [])
    assert [each.time - transcript.messages[0].time for each in transcript.messages[:2]] == [0, 3]


async def test_followers_that_join_at_any_moment_see_no_gap_and_no_repeat(store):
    async def watch(delay):
        await anyio.sleep(delay)
        async with follow(ann) as updates:
            seen = await until(updates, Result)
        assert [type(each) for each in seen].count(Transcript) == 1
        return window(seen)

    async with running(SlowModel([]), store=store) as (ann, _):
        await ann.options(delay=0.5).tell(Agent.run, "go")
        windows = await gather(*(partial(watch, number / 4) for number in range(14)))
        assert windows == [window([await ann.ask(Agent.transcript)])] * 14


async def test_a_follower_gets_thinking_tools_and_workers_but_a_stream_does_not(store):
    async def crawl(site: str) -> str:
        await report_progress({"pages": 1})
        return "crawled"

    scout = Worker(partial(Agent, ScriptedModel(by_step("found"))), name="scout")
    first = Reply("", [call("crawl", site="a")], thinking="Hm.")
    script = by_step(first, call("scout", task="look"), "done")
    async with running(script, store=store, tools=[crawl, scout]) as (ann, _):
        async with follow(ann) as updates, ann.stream(Agent.run_stream, "go") as stream:
            assert {type(each) async for each in stream} == {Delta, Message, Result}
            seen = await until(updates, Result)
    id = seen[3].calls[0].id
    assert seen[1:3] == [Message("user", "go"), Thinking("Hm.")]
    assert seen[4:6] == [
        ToolStarted(id, "crawl", '{"site": "a"}'),
        ToolProgress(id, "crawl", {"pages": 1}),
    ]
    of_the_worker = [each for each in seen if isinstance(each, WorkerUpdate)]
    assert [each.update.text for each in of_the_worker] == ["look", *["found"] * 3]
    assert all(each.agent.startswith("ann/scout") for each in of_the_worker)


async def test_a_reader_that_falls_behind_gets_a_new_transcript_and_delays_nothing(store):
    async with running(["word " * 5000], store=store) as (ann, _), follow(ann) as updates:
        began = anyio.current_time()
        await ann.ask(Agent.run, "go")
        assert anyio.current_time() == began
        first, second = await anext(updates), await anext(updates)
    assert (first.messages, texts(second.messages)) == ([], ["go", "word " * 5000])


async def test_an_error_stays_in_the_transcript_until_the_next_run():
    store = MemoryStore()
    async with running([ValueError("down")], store=store) as (ann, _), follow(ann) as updates:
        await anext(updates)
        await ann.tell(Agent.run, "go")
        assert "down" in (await until(updates, Transcript))[-1].error
    async with running(["hi"], store=store) as (ann, _):
        failed = await ann.ask(Agent.transcript)
        assert (failed.messages, failed.failed_prompt, failed.running) == ([], "go", False)
        assert failed.error.startswith("ModelError")
        await ann.ask(Agent.run, failed.failed_prompt)
        assert (await ann.ask(Agent.transcript)).error is None


async def test_an_interrupt_gives_a_new_transcript_and_a_stop_ends_the_updates(store):
    async with running(SlowModel([]), store=store) as (ann, _), follow(ann) as updates:
        await ann.tell(Agent.run, "go")
        await until(updates, Delta)
        await ann.interrupt()
        last = (await until(updates, Transcript))[-1]
        assert last == Transcript(
            [Message("user", "go"), Message("assistant", "one ", status="interrupted")]
        )
        await gather(partial(stopped, updates), ann.stop)


async def stopped(updates):
    with pytest.raises(ActorStopped):
        await anext(updates)


async def test_sessions_do_not_see_each_other(store):
    async with running(SlowModel([]), store=store) as (ann, _):
        one, two = ann.options(session="one"), ann.options(session="two")
        async with follow(two) as updates:
            await one.tell(Agent.run, "private")
            await two.tell(Agent.run, "hello")
            await steer(one, "also private")
            await anyio.sleep(2)
            assert await two.ask(Agent.transcript) == Transcript(queued=["hello"])
            assert await ann.ask(Agent.transcript) == Transcript()
            assert "private" not in str(await until(updates, Result))


class Shop:
    def __init__(self):
        self.paid = []
        self.refund = Offer(self.pay, approval=True)

    async def pay(self, cents: int) -> str:
        self.paid.append(cents)
        return f"paid {cents}"

    def agent(self, kind):
        model = ScriptedModel(by_step(call("add", a=1, b=1), call("pay", cents=90), "done"))
        clerk = partial(Agent, model, tools=[*TOOLS, self.refund])
        self.model = model
        if kind == "team":
            return partial(Team, members=[Worker(clerk, name="clerk")])
        lead = ScriptedModel(by_step(call("clerk", task="refund"), "done"))
        return (
            clerk if kind == "agent" else partial(Agent, lead, tools=[Worker(clerk, name="clerk")])
        )


@asynccontextmanager
async def member(factory, store, **options):
    async with open_system(store=store, drain=0) as system:
        ann = (await system.family(factory, name="users", **options))["ann"]
        yield ann, Team.run if factory.func is Team else Agent.run


@pytest.mark.parametrize("kind", ["agent", "worker", "team"])
async def test_a_waiting_run_is_seen_and_decided_after_a_restart(kind):
    shop, store = Shop(), MemoryStore()
    async with member(shop.agent(kind), store) as (ann, run), follow(ann) as updates:
        await ann.tell(run, "go")
        approval = (await until(updates, Approval))[-1]
        await anyio.sleep(1)
        before = await ann.ask(Agent.transcript)
    assert (before.approvals, before.running) == ([approval], True)
    async with member(shop.agent(kind), store) as (ann, _):
        after = await ann.ask(Agent.transcript)
    assert (after, window([after])) == (before, window([before]))
    async with member(shop.agent(kind), store) as (ann, _):
        assert await decide(ann, approval.id, True)
        assert not await decide(ann, approval.id, False)
        await anyio.sleep(1)
        assert texts((await ann.ask(Agent.transcript)).messages)[-1] == "done"
    assert (shop.paid, len(shop.model.requests)) == ([90], 1)


async def test_a_follower_does_not_keep_a_member_awake_and_sees_it_wake():
    shop, starts = Shop(), []
    factory = shop.agent("agent")

    def counted():
        starts.append(1)
        return factory()

    async with member(partial(counted), MemoryStore(), idle=10) as (ann, run):
        async with follow(ann) as updates, anyio.create_task_group() as tasks:

            async def act():
                await anyio.sleep(100)
                await ann.tell(run, "go")
                await anyio.sleep(100)
                assert len(starts) == 2
                [approval] = (await ann.ask(Agent.transcript)).approvals
                await anyio.sleep(100)
                await decide(ann, approval.id, True)

            tasks.start_soon(act)
            seen = await until(updates, Result)
        assert window(seen) == window([await ann.ask(Agent.transcript)])
    assert seen[1] == Message("user", "go")
    assert (len(starts), shop.paid) == (4, [90])


@asynccontextmanager
async def waiting_payment(shop, store):
    """Yield the agent and the id of its approval. Leaving the block waits for the run's end."""
    script = [call("pay", cents=90), "done"]
    async with running(script, store=store, tools=[shop.refund]) as (ann, _):
        async with follow(ann) as updates:
            await ann.tell(Agent.run, "go")
            yield ann, (await until(updates, Approval))[-1].id
            await until(updates, Result)
        assert not await decide(ann, "unknown", True)


@pytest.mark.parametrize("first", [True, False])
async def test_of_opposite_decisions_exactly_one_wins(store, first):
    shop, choices = Shop(), [first, not first] * 3
    async with waiting_payment(shop, store) as (ann, id):
        won = await gather(*(partial(decide, ann, id, each) for each in choices))
    assert (won.count(True), bool(shop.paid)) == (1, choices[won.index(True)])


async def test_a_decision_and_a_plain_signal_have_one_winner(store):
    shop = Shop()
    async with waiting_payment(shop, store) as (ann, id):
        signal = partial(ann.signal, Agent.approval, True, id=id)
        _, has_won = await gather(signal, partial(decide, ann, id, False))
    assert has_won != bool(shop.paid)


@pytest.mark.parametrize(
    ("decision", "told"),
    [
        ({"granted": True}, "paid 90"),
        (
            {"granted": False, "reason": "Too much."},
            "Not run: approval was denied. The reason: Too much.",
        ),
        ({"granted": True, "reason": "Once."}, "[Approved. The reason: Once.]\npaid 90"),
        (
            {"granted": True, "arguments": {"cents": "5"}},
            '[Approved with the arguments {"cents":"5"}.]\npaid 5',
        ),
    ],
)
async def test_the_model_is_told_the_reason_and_the_edited_arguments(decision, told):
    shop, store = Shop(), MemoryStore()
    start = partial(
        running, by_step(call("pay", cents=90), call("nap", seconds=9), "done"), store=store
    )
    async with start(tools=[shop.refund, nap]) as (ann, _), follow(ann) as updates:
        await ann.options(message_id="1").tell(Agent.run, "go")
        id = (await until(updates, Approval))[-1].id
        for arguments in ({"cents": "many"}, {"euros": 1}, "{"):
            with pytest.raises(ValueError, match="the edited arguments do not fit"):
                await decide(ann, id, True, arguments=arguments)
        assert await decide(ann, id, **decision)
        await anyio.sleep(1)
    async with start(tools=[shop.refund, nap]) as (ann, model):
        assert not await decide(ann, id, True)
        await ann.options(message_id="1").ask(Agent.run, "go")
    assert results(model.requests[-1].messages)[0] == told
    assert len(shop.paid) == decision["granted"]


async def test_steering_reaches_the_next_step_once_also_after_a_restart():
    store, naps = MemoryStore(), [call("nap", seconds=10)] * 2
    async with running(naps, store=store) as (ann, _):
        await ann.options(message_id="1").tell(Agent.run, "go")
        for seconds, text in ((5, "Use metres."), (10, "Be brief.")):
            await anyio.sleep(seconds)
            await steer(ann, text)
        assert (await ann.ask(Agent.transcript)).queued == ["Be brief."]
    async with running(["done", "again"], store=store) as (ann, model):
        await ann.options(message_id="1").ask(Agent.run, "go")
        await ann.ask(Agent.run, "more")
    step = ["", "slept 10"]
    assert texts(model.requests[-1].messages) == [
        "go",
        *step,
        "Use metres.",
        *step,
        "Be brief.",
        "done",
        "more",
    ]


async def test_steering_without_a_run_goes_before_the_next_prompt_and_outlasts_failures(store):
    script = [ValueError("down"), call("nap", seconds=2), *[call("fail")] * 3, "done"]
    async with running(script, store=store) as (ann, model):
        await steer(ann, "early")
        with pytest.raises(ModelError):
            await ann.ask(Agent.run, "go")
        await ann.tell(Agent.run, "go")
        await anyio.sleep(1)
        await steer(ann, "late")
        await anyio.sleep(5)
        with pytest.raises(ValueError, match="not blank"):
            await steer(ann, " ")
    early, prompt, undone, late = model.requests[-1].messages
    assert (texts([early, prompt, late]), undone.status) == (["early", "go", "late"], "note")


async def test_a_run_with_steering_and_an_edited_call_replays():
    shop = Shop()
    factory = partial(Agent, ScriptedModel([call("pay", cents=90), "done"]), tools=[shop.refund])
    async with open_system(store=MemoryStore()) as system:
        ann = await system.spawn(factory, name="ann", durable=True)
        async with follow(ann) as updates:
            await ann.tell(Agent.run, "go")
            id = (await until(updates, Approval))[-1].id
            await steer(ann, "Hurry.")
            await decide(ann, id, True, arguments={"cents": 5})
            result = (await until(updates, Result))[-1]
        async with open_trace(system) as trace:
            recording = await trace.recording(result.run)
    assert (await replay(recording, {"ann": factory})).result().output == "done"
    assert shop.paid == [5]


async def test_a_team_is_followed_and_steered_like_an_agent(store):
    front = ScriptedModel(
        by_step(call("nap", seconds=2), ["One moment.", call("transfer_to_back")])
    )
    back = SlowModel([])
    members = [
        Worker(partial(Agent, front, tools=[nap, Handoff("back")]), name="front"),
        Worker(partial(Agent, back), name="back"),
    ]
    async with open_system(store=store) as system:
        team = await system.spawn(partial(Team, members=members), name="desk", durable=bool(store))
        async with follow(team) as updates:
            await team.tell(Team.run, "go")
            await anyio.sleep(1)
            await steer(team, "In French.")
            await anyio.sleep(2.5)
            assert (await team.ask(Team.transcript)).partial == "one "
            seen = await until(updates, Result)
        transcript = await team.ask(Team.transcript)
    assert texts(transcript.messages) == ["go", "In French.", "one two three"]
    assert window(seen) == window([transcript])
    assert "In French." in back.requests[0].messages[0].text
    assert {each.agent for each in seen if isinstance(each, WorkerUpdate)} == {
        "desk/front",
        "desk/back",
    }


@pytest.mark.slow
def test_a_decision_wins_even_if_the_run_ends_before_decide_returns():
    async def scenario(sim):
        shop = Shop()
        async with member(shop.agent("worker"), sim.store) as (ann, run), follow(ann) as updates:
            await ann.tell(run, "go")
            id = (await until(updates, Approval))[-1].id
            won = await gather(partial(decide, ann, id, True), partial(decide, ann, id, False))
            await until(updates, Result)
        assert [*won] == [bool(shop.paid), not shop.paid]

    explore(scenario, runs=100, seed=1)


# After a kill, the run may fail again before anybody has repeated the ask.
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:In ann.run, which was told")
def test_the_error_and_the_prompt_of_a_failed_run_outlast_a_kill():
    async def scenario(sim):
        async def failed_prompt():
            async with running(lambda request: ValueError("down"), store=sim.store) as (ann, _):
                with pytest.raises(ModelError):
                    await ann.options(message_id="1").ask(Agent.run, "go")
                return (await ann.ask(Agent.transcript)).failed_prompt

        with sim.kill_anywhere():
            await failed_prompt()
        assert await failed_prompt() == "go"

    assert explore(scenario, runs=100).points_missed == 0


async def test_a_reset_of_all_sessions_clears_their_errors(store):
    async with running([ValueError("down")], store=store) as (ann, _):
        with pytest.raises(ModelError):
            await ann.options(session="a").ask(Agent.run, "private")
        await ann.ask(Agent.reset)
        assert await ann.options(session="a").ask(Agent.transcript) == Transcript()


async def test_a_member_that_is_asked_in_another_session_does_not_mix_up_the_followers(store):
    members = [
        Worker(
            partial(
                Agent, ScriptedModel([call("transfer_to_back"), "private"]), tools=[Handoff("back")]
            ),
            name="front",
        ),
        Worker(partial(Agent, SlowModel([])), name="back"),
    ]
    async with open_system(store=store) as system:
        team = await system.spawn(partial(Team, members=members), name="desk", durable=bool(store))
        async with follow(team) as updates:
            await team.tell(Team.run, "go")
            await anyio.sleep(1.5)
            await (
                system.lookup(Agent, "desk/front")
                .options(session="other")
                .ask(Agent.run, "private")
            )
            assert (await team.ask(Team.transcript)).partial == "one "
            seen = await until(updates, Result)
        assert window(seen) == window([await team.ask(Team.transcript)])


async def test_an_agent_may_have_its_own_signal_called_steering(store):
    async with running(["ok"], store=store) as (ann, _):
        await ann.signal(Signal("steering", str), "mine")
        assert await ann.ask(Agent.transcript) == Transcript()


@pytest.mark.parametrize("kind", ["agent", "worker"])
async def test_a_call_in_a_pool_of_agents_is_decided(kind):
    shop = Shop()
    async with open_system(drain=0) as system:
        pool = await Pool(shop.agent(kind), workers=3).start(system)
        async with pool.stream(Agent.run_stream, "go") as updates:
            assert await decide(pool, (await until(updates, Approval))[-1].id, True)
            await until(updates, Result)
    assert shop.paid == [90]


@pytest.mark.parametrize("kind", ["agent", "worker"])
async def test_an_interrupt_says_that_it_has_cancelled_an_approval(store, kind):
    async with open_system(store=store) as system:
        ann = await system.spawn(Shop().agent(kind), name="ann", durable=bool(store))
        await ann.tell(Agent.run, "go")
        await anyio.sleep(1)
        await ann.interrupt()
        last = (await ann.ask(Agent.transcript)).messages[-1]
    assert last.text.endswith("Its request for approval was cancelled.")


@pytest.mark.parametrize("edit", ["truncate", "load", "reset"])
async def test_an_edit_discards_the_steering_that_is_waiting(store, edit):
    async with running(["hi"], store=store) as (ann, _):
        one, two = ann.options(session="one"), ann.options(session="two")
        await one.ask(Agent.run, "go")
        for ref in (one, two):
            await steer(ref, "old")
        id = (await one.ask(Agent.transcript)).messages[0].id
        await one.ask(getattr(Agent, edit), *{"truncate": [id], "load": [[]], "reset": []}[edit])
        assert [(await ref.ask(Agent.transcript)).queued for ref in (one, two)] == [[], ["old"]]
        await ann.ask(Agent.reset)
        assert await two.ask(Agent.transcript) == Transcript()


async def test_followers_learn_of_a_denial_while_another_call_still_waits():
    script = [[call("pay", cents=1), call("pay", cents=2)]]
    async with running(script, tools=[Shop().refund]) as (ann, _), follow(ann) as updates:
        await ann.tell(Agent.run, "go")
        first, second = [(await until(updates, Approval))[-1] for _ in range(2)]
        await decide(ann, first.id, False)
        assert (await until(updates, Transcript))[-1].approvals == [second]


async def test_a_prompt_that_fails_ahead_of_another_stays_in_the_transcript(store):
    model = ScriptedModel([ValueError("down"), "ok"], seconds=1)
    async with running(model, store=store) as (ann, _):
        await ann.tell(Agent.run, "first")
        await ann.ask(Agent.run, "second")
        failed, *rest = (await ann.ask(Agent.transcript)).messages
    assert (failed, texts(rest)) == (Message("user", "first", status="error"), ["second", "ok"])
    assert texts(model.requests[-1].messages) == ["second"]
