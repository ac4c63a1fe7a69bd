"""Replaying a recording, and forking an actor."""

from contextlib import asynccontextmanager
from functools import partial

import anyio
import pytest

from actorkit import Actor, Log, MemoryStore, gather, handler, open_system, race, tool
from actorkit.agents import Agent, Budget, Handoff, Offer, ScriptedModel, Team, Worker
from actorkit.trace import Recording, Tracing, fork, open_trace, replay
from agent_kit import TOOLS, add, by_step, call, endless, nap, running, streamed
from cast import outcome
from stored import Clerk, deploy
from traced import Order, Stock, approval, effects, newest, price, shop
from virtual_time import settle

pytestmark = pytest.mark.anyio


@pytest.fixture(params=[False, True], ids=["plain", "durable"])
def durable(request):
    return request.param


async def recorded(script, **options):
    async with deploy(store := MemoryStore(), script, **options) as (_, ref):
        result = await outcome(ref.ask(Clerk.work))
    effects.clear()
    async with open_trace(store) as trace:
        run = next(each for each in await trace.runs() if each.name == "work")
        return await trace.recording(run.id), result


def again(recording, script):
    return replay(recording, {"clerk": partial(Clerk, script)})


async def test_unchanged_code_repeats_the_last_of_many_runs_and_touches_nothing(durable):
    async with shop(store := MemoryStore(), durable) as (_, order):
        for number in range(60):
            total = await order.ask(Order.add, "x" * number)
    effects.clear()
    recording = await newest(store, "recording")
    replayed = await replay(recording, {"order": Order, "st*": Stock})
    assert (replayed.difference, replayed.result(), replayed.turns, effects) == (None, total, 2, [])
    assert (await replay(recording, {"order": Order})).skipped == ("stock",)
    with pytest.raises(ValueError, match="only"):
        await replay(recording, {"orders": Order})


async def test_a_recorded_failure_becomes_a_test(tmp_path, durable):
    class Mended(Order):
        @handler
        async def average(self, without: int = 0) -> float:
            return self.scratchpad.total / max(len(self.scratchpad.items) - without, 1)

    async with shop(store := MemoryStore(), durable) as (_, order):
        for _ in range(30):
            await order.ask(Order.add, "tea")
        await outcome(order.ask(Order.average, without=30))
    (await newest(store, "recording")).save(file := tmp_path / "failure.json")
    unchanged = await replay(Recording.load(file), {"order": Order})
    assert unchanged.difference is None
    with pytest.raises(ZeroDivisionError):
        unchanged.result()
    mended = await replay(Recording.load(file), {"order": Mended})
    assert mended.result() == 9000
    assert "returns, where it failed with ZeroDivisionError" in str(mended.difference)


async def both(self):
    return [(await price(item)).cents for item in ("a", "bb")]


@pytest.mark.parametrize(
    ("items", "text", "ends"),
    [
        (["a", "c"], 'call of price otherwise: item was "bb", and is "c"', False),
        (["a"], "returns without its recorded call of price", True),
        (["a", "bb", "c"], "makes a new call of price", False),
        (["bb", "a"], "makes its call of price only after its call of price", True),
    ],
)
async def test_the_first_difference_is_named(items, text, ends):
    async def changed(self):
        return [(await price(item)).cents for item in items]

    replayed = await again((await recorded(both))[0], changed)
    assert text in str(replayed.difference)
    assert effects == []
    if not ends:
        with pytest.raises(AssertionError, match="did not reach its end"):
            replayed.result()


async def test_time_ids_errors_races_and_timeouts_come_from_the_record():
    async def script(self):
        first = await race(partial(nap, 5), partial(nap, 1))
        with anyio.move_on_after(0.5):
            await nap(2)
        error = await outcome(price("unknown"))
        return [self.system.now(), self.system.new_id(), first, isinstance(error, LookupError)]

    recording, result = await recorded(script)
    replayed = await again(recording, script)
    assert (replayed.difference, replayed.result(), effects) == (None, result, [])


async def test_signals_and_streams_come_from_the_record(durable):
    class Counter(Actor):
        @handler
        async def count(self):
            yield 1
            yield 2

    class Reader(Actor):
        @asynccontextmanager
        async def lifespan(self):
            self.counter = await self.spawn(Counter, name="counter")
            yield

        @handler
        async def read(self):
            await self.ref.signal(approval, True)
            async with self.counter.stream(Counter.count) as numbers:
                return [await self.wait_for(approval), *[each async for each in numbers]]

    async with open_system(store=(store := MemoryStore())) as system:
        await (await system.spawn(Reader, name="reader", durable=durable)).ask(Reader.read)
    replayed = await replay(await newest(store, "recording"), {"reader": Reader, "*/*": Counter})
    assert (replayed.difference, replayed.result(), replayed.turns) == (None, [True, 1, 2], 2)


async def test_a_turn_that_was_cut_off_replays_as_far_as_it_went():
    async def script(self):
        await price("a")
        await nap(100)

    async with deploy(store := MemoryStore(), script) as (_, ref):
        await ref.tell(Clerk.work)
        await anyio.sleep(50)
    replayed = await again(await newest(store, "recording"), script)
    assert replayed.difference is None
    with pytest.raises(AssertionError, match="was cut off"):
        replayed.result()


async def test_what_was_too_large_to_keep_is_said():
    @tool
    async def dump() -> str:
        return "x" * 9000

    async def script(self):
        return len(await dump())

    recording, _ = await recorded(script, trace=Tracing(largest=5000))
    assert "Tracing(largest=5_000)" in str((await again(recording, script)).difference)


async def test_a_masked_argument_is_no_difference():
    @tool
    async def log_in(password: str) -> bool:
        return True

    recording, _ = await recorded(lambda self: log_in("hunter2"))
    assert (await again(recording, lambda self: log_in("hunter2"))).difference is None


async def test_a_tool_in_a_lifespan_is_refused():
    class Eager(Clerk):
        @asynccontextmanager
        async def lifespan(self):
            await price("a")
            yield

    with pytest.raises(RuntimeError, match="no record of price"):
        await replay((await recorded(both))[0], {"clerk": Eager})
    assert effects == []


async def test_a_familys_member_has_its_key():
    class Member(Actor[Log[str]]):
        @handler
        async def who(self) -> str:
            return self.key

    async with open_system(store=(store := MemoryStore())) as system:
        await (await system.family(Member, name="users"))["a/b"].ask(Member.who)
    assert (await replay(await newest(store, "recording"), {"users/*": Member})).result() == "a/b"


async def test_an_agent_replays_without_its_model_and_a_new_prompt_is_the_difference(durable):
    script = by_step([call("worker", task="go"), call("add", a=1, b=2)], call("fail"), "done")
    worker = Worker(partial(Agent, ScriptedModel(lambda request: "fine")), name="worker")
    tools, store = [*TOOLS[1:], Offer(add, approval=True), worker], MemoryStore()
    async with open_system(store=store) as system:
        ann = await system.spawn(
            partial(Agent, ScriptedModel(script), tools=tools), name="ann", durable=durable
        )
        for _ in range(5):
            await ann.tell(Agent.run, "go")
            await settle()
            [waiting] = await ann.ask(Agent.approvals)
            await ann.signal(Agent.approval, True, id=waiting.id)
            await settle()
    recording, mute = await newest(store, "recording"), ScriptedModel([])
    replayed = await replay(
        recording, {"ann": partial(Agent, mute, tools=tools), "ann/*": partial(Agent, mute)}
    )
    assert (replayed.difference, replayed.result().output, replayed.turns) == (None, "done", 2)
    changed = await replay(
        recording, {"ann": partial(Agent, mute, tools=tools, instructions="Be brief.")}
    )
    assert 'instructions was "", and is "Be brief."' in str(changed.difference)
    assert not mute.requests


async def test_a_long_streamed_run_with_summaries_replays():
    def model():
        return ScriptedModel(endless(lambda step: call("page", number=step)), window=5000)

    options = {"tools": TOOLS, "budget": Budget(steps=25)}
    async with running(model(), store=(store := MemoryStore()), **options) as (ann, _):
        *_, result = await streamed(ann)
    recording = await newest(store, "recording")
    replayed = await replay(recording, {"ann": partial(Agent, model(), **options)})
    assert (replayed.difference, replayed.result()) == (None, result)
    assert [it for it in recording.spans if it.kind == "model"][3].input["messages"][0][
        "text"
    ] == "go"


async def test_a_team_replays(durable):
    first = partial(Agent, ScriptedModel(lambda _: call("transfer_to_b")), tools=[Handoff("b")])
    second = partial(Agent, ScriptedModel(lambda _: "done"))
    team = partial(Team, members=[Worker(first, name="a"), Worker(second, name="b")])
    async with open_system(store=(store := MemoryStore())) as system:
        await streamed(
            await system.spawn(team, name="team", durable=durable), method=Team.run_stream
        )
    replayed = await replay(
        await newest(store, "recording"), {"team": team, "team/a": first, "team/b": second}
    )
    assert (replayed.difference, replayed.turns) == (None, 3)


@pytest.mark.parametrize(
    "text", ["", "[]", '{"recording": 2}', '{"recording": 1, "run": "", "store": "", "spans": [1]}']
)
def test_a_file_that_is_no_recording_is_named(tmp_path, text):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(ValueError, match="is not a recording"):
        Recording.load(tmp_path / "a.json")


async def test_a_fork_goes_its_own_way_from_a_checkpoint():
    store, other = MemoryStore(), MemoryStore()
    async with shop(store) as (_, order):
        for item in ("a", "bb", "ccc", "dddd"):
            await order.ask(Order.add, item)
        assert await fork(store, "order", other, checkpoint=2) == 2
        assert await order.ask(Order.average) == 250
    async with shop(other) as (_, order):
        assert await order.ask(Order.add, "eee") == 600
        assert list((await order.checkpoints())[-1].scratchpad.items) == ["a", "bb", "eee"]
    with pytest.raises(ValueError, match="already holds"):
        await fork(store, "order", other)
    with pytest.raises(LookupError, match=r"keeps \[3, 4, 5\]"):
        await fork(store, "order", MemoryStore(), checkpoint=1)


@tool
async def echo(value: bytes, seconds: float = 0) -> bytes:
    await anyio.sleep(seconds)
    return value


async def later(self, delay):
    await self.system.lookup(Clerk, "clerk").options(delay=delay).tell(Clerk.add, 1)


async def nested(self):
    async with open_system():
        return (await price("a")).cents


async def in_a_task(self):
    await (await self.start(partial(price, "a"))).join()


async def doubled(self):
    return [2 * each for each in await both(self)]


@pytest.mark.parametrize(
    ("was", "now", "text"),
    [
        (both, doubled, "replies otherwise: [0] was 100, and is 200"),
        (lambda self: echo(b"aaa"), lambda self: echo(b"zzz"), "value was"),
        (partial(later, delay=50), partial(later, delay=60), "by 60 s, not 50"),
        (nested, nested, "a replay cannot open another system"),
        (in_a_task, in_a_task, "waits for a task that calls price"),
    ],
)
async def test_differences_that_are_easy_to_miss(was, now, text):
    assert text in str((await again((await recorded(was))[0], now)).difference)
    assert effects == []


async def test_branches_hear_their_results_in_the_recorded_order():
    async def script(self):
        async def branch(seconds):
            await echo(b"", seconds)
            order.append(seconds)

        order = []
        await gather(*(partial(branch, seconds) for seconds in (3, 1, 2)))
        return order

    assert (await again((await recorded(script))[0], script)).result() == [1, 2, 3]


async def test_a_run_after_a_rollback_replays():
    async with deploy(store := MemoryStore()) as (_, ref):
        await ref.ask(Clerk.add, 1)
        await ref.ask(Clerk.add, 10)
        await ref.rollback((await ref.checkpoints())[-2].id)
        await ref.ask(Clerk.add, 2)
    assert (await again(await newest(store, "recording"), None)).result() == 3
