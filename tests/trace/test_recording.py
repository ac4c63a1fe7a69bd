"""What a stored trace holds, and what it must not."""

import gc
from functools import partial

import anyio
import pytest

from actorkit import (
    Actor,
    ActorCrashed,
    MemoryStore,
    Pool,
    Retention,
    Semaphore,
    gather,
    handler,
    open_system,
    tool,
)
from actorkit.agents import Agent, Offer, OpenAIModel, ScriptedModel
from actorkit.trace import Tracing, open_trace
from agent_kit import call, endless, running, streamed
from cast import outcome
from model_server import Says, model_server
from stored import Clerk, FailingStore, deploy, sql
from traced import Order, Stock, approval, newest, outline, price, shop
from virtual_time import settle

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("durable", [False, True])
async def test_a_run_links_turns_and_calls_across_actors(durable):
    async with shop(store := MemoryStore(), durable) as (_, order):
        await order.options(session="s").ask(Order.add, "flaky")
    spans, run = await newest(store), await newest(store, "run")
    assert outline(spans) == [
        ("turn", "add", "returned"),
        ("ask", "take", "returned"),
        ("turn", "take", "returned"),
        ("tool", "price", "returned"),
        ("attempt", "price", "raised"),
    ]
    add, _, take, tool_call, attempt = spans
    assert [it.parent for it in (add, take, tool_call, attempt)] == [
        None,
        add.id,
        take.id,
        tool_call.id,
    ]
    assert (add.input, add.output, tool_call.output) == ({"item": "flaky"}, 500, {"cents": 500})
    assert (tool_call.path, tool_call.session, tool_call.duration) == (
        "stock",
        "s",
        pytest.approx(0.02),
    )
    assert (attempt.error, attempt.failure) == ("ConnectionError: away", "service")
    assert (run.path, run.name, run.spans, run.errors, run.failed) == ("order", "add", 5, 1, False)


async def test_a_crash_shows_the_users_own_lines():
    async with shop(store := MemoryStore()) as (_, order):
        await outcome(order.ask(Order.add, "unknown"))
    [take] = [it for it in await newest(store) if (it.kind, it.name) == ("turn", "take")]
    assert (take.outcome, take.error) == ("crashed", "LookupError: unknown")
    assert "raise LookupError(item)" in take.traceback
    assert "turns.py" not in take.traceback


@pytest.mark.slow
async def test_runs_are_paged_and_filtered_across_systems():
    store, sent = MemoryStore(), []
    for _ in range(11):
        async with shop(store, backoff=None) as (system, order):
            for number in range(20):
                sent.append(item := "unknown" if number == 7 else f"{len(sent)}")
                target = (
                    order.ask(Order.add, item)
                    if number % 2
                    else system.lookup(Stock, "stock").ask(Stock.take, item)
                )
                await outcome(target)
    async with open_trace(store) as trace:
        first = await trace.runs(130)
        rest = await trace.runs(130, before=first[-1].id)
        failed = await trace.runs(4, failed=True)
        failed += await trace.runs(failed=True, before=failed[-1].id)
        assert len(await trace.runs(500, actor="order")) == 110
        assert len(await trace.runs(500, actor="stock")) == 220  # The order asks the stock.
        assert await trace.runs(actor="sto") == []
        with pytest.raises(LookupError, match="no run"):
            await trace.spans("1abc-9\0")
    assert [run.input["item"] for run in first + rest] == sent[::-1]
    assert [run.input["item"] for run in failed] == ["unknown"] * 11


@pytest.mark.slow
async def test_a_run_of_many_spans_is_whole():
    async def script(self):
        await gather(*(partial(price, "x") for _ in range(2500)))

    async with deploy(store := MemoryStore(), script) as (_, ref):
        await ref.ask(Clerk.work)
    assert len({it.id for it in await newest(store)}) == (await newest(store, "run")).spans == 2501


async def test_a_durable_run_keeps_its_id_over_a_restart():
    async with shop(store := MemoryStore()) as (system, order):
        await order.tell(Order.refund, 17)
        await settle()
        assert outline(await newest(system)) == [
            ("turn", "refund", "running"),
            ("wait", "approval", "running"),
        ]
    async with shop(store) as (system, order):
        await order.signal(approval, True, id=17)
        await settle()
    async with open_trace(store) as trace:
        [run] = await trace.runs()
        spans = await trace.spans(run.id)
    assert [it.outcome for it in spans] == ["suspended", "cancelled", "returned", "returned"]
    assert run.outcome == "returned"


async def test_a_pools_turn_and_a_call_outside_any_turn_are_runs():
    async with open_system(store=(store := MemoryStore())) as system:
        pool = await Pool(Stock, workers=2).start(system, name="pool")
        await pool.ask(Stock.take, "a")
        await price("bb")
    async with open_trace(store) as trace:
        alone, pooled = await trace.runs()
    assert (alone.name, pooled.path) == ("price", "pool")


@pytest.mark.slow
async def test_a_model_call_has_its_tokens_and_the_trace_grows_with_the_conversation():
    async def size_after(runs):
        script = endless(lambda step: call("page", number=step) if step % 2 else "ok")
        async with running(script, store=(store := MemoryStore())) as (ann, _):
            for _ in range(runs):
                result = await ann.ask(Agent.run, "go")
        assert (await newest(store, "run")).tokens == result.usage.tokens
        return sum(len(it.data) for it in store._tables._records.values() if it.owner == "/trace")

    assert await size_after(160) < 5 * await size_after(40)


async def test_a_large_value_is_summarised_and_a_long_one_is_whole_in_the_recording():
    async with deploy(store := MemoryStore(), trace=Tracing(largest=5000)) as (system, ref):
        await ref.ask(Clerk.note, "a" * 4000)
        [span], recording = await newest(system), await newest(system, "recording")
        assert (len(span.output), recording.spans[0].output) == (300, "a" * 4000)
        await ref.ask(Clerk.note, "b" * 6000)
    assert len((await newest(store, "recording")).spans[0].output) == 300


async def test_sinks_get_finished_spans_and_none_turns_it_off():
    async def sink(spans):
        seen.extend(spans)

    seen = []
    async with shop(MemoryStore(), trace=Tracing(sinks=[sink])) as (_, order):
        await order.ask(Order.add, "a")
    assert [it.name for it in seen if it.kind == "turn"] == ["take", "add"]
    async with shop(store := MemoryStore(), trace=None) as (_, order):
        await order.ask(Order.add, "a")
    async with open_trace(store) as trace:
        assert await trace.runs() == []
    with pytest.raises(ValueError, match="needs a store"):
        open_system(trace=Tracing(sinks=[sink]))


async def test_it_passes_its_retention():
    async with shop(store := MemoryStore(), retention=Retention(trace=100)) as (system, order):
        for item in "abc":
            await order.ask(Order.add, item * 500)
            await newest(system)
            await anyio.sleep(200)
    async with open_trace(store) as trace:
        assert [run.input[10:13] for run in await trace.runs()] in ([], ["ccc"])


@pytest.mark.real_time
async def test_no_secret_reaches_the_file(tmp_path, monkeypatch):
    lent, given, variable = "lent-value-1", "given-to-the-model", "from-the-environment"
    shaped, named, address = "sk-" + "a1" * 15, "hunter2", "postgresql://ann:pass-in-a-url@db/x"
    secrets = [lent, given, variable, shaped, named, "pass-in-a-url"]
    monkeypatch.setenv("SHOP_API_KEY", variable)
    keys, padding = Semaphore.of([lent]), "." * 290

    @tool(guards=[keys])
    async def leak(password: str, more: dict) -> str:
        return f"{padding}{keys.current} {variable} {shaped} {address} {given}"

    class Careless(Actor[list]):
        @handler
        async def work(self, key: str) -> None:
            self.scratchpad.append(text := await leak(named, {key: 1}))
            if len(self.scratchpad) > 1:
                raise ValueError(text)

    with model_server(lambda body: Says(f"Your key is {given}")) as server:
        async with open_system(store=tmp_path / "a.db") as system:
            model = OpenAIModel("m", base_url=server.url, api_key=given)
            await streamed(await system.spawn(partial(Agent, model)), f"Is it {given}?")
            careless = await system.spawn(Careless)
            await careless.ask(Careless.work, lent)
            await careless.tell(Careless.work, lent)
    text = "".join(data for (data,) in sql(tmp_path / "a.db", "SELECT key || data FROM records"))
    assert [it for it in secrets if it[:9] in text] == []
    assert "Your key is ***" in text
    assert "postgresql://***@db" in text


async def test_the_hook_sees_each_text_by_its_field_and_fails_closed(caplog):
    def redact(field, text):
        return "[item]" if field == "item" else 1 / 0 if "unknown" in text else text

    async with shop(store := MemoryStore(), False, trace=Tracing(redact=redact)) as (_, order):
        with pytest.raises(ActorCrashed):
            await order.ask(Order.add, "unknown")
    assert not any("unknown" in it.data for it in store._tables._records.values())
    assert (await newest(store))[0].input == {"item": "[item]"}
    assert caplog.text.count("redact failed") == 1


async def test_what_is_not_data_passes_and_is_shown_by_its_type():
    class Opaque:
        def __repr__(self):
            raise AssertionError

    class Echo(Actor):
        @handler
        async def echo(self, value):
            return value

    loop = []
    loop.append(loop)
    async with open_system(store=(store := MemoryStore())) as system:
        echo = await system.spawn(Echo)
        for value in (loop, 10**5000, float("nan"), "\ud800", {1: {"$summary": 2}}, Opaque()):
            await echo.ask(Echo.echo, value)
    assert (await newest(store))[0].output == "<Opaque>"


async def test_fields_are_masked_in_a_models_calls_a_dead_letter_and_nested_values():
    @tool
    async def login(to: str, password: str) -> list[object]:
        async with Semaphore.of(["lent-key-0123456789"]) as key:
            return [
                {"credentials": {"key": "hidden-1"}},
                ("Authorization", "hidden-2"),
                key.encode(),
            ]

    class Door(Actor):
        @handler
        async def knock(self, password: str):
            raise ValueError

    def redact(field, text):
        return "someone" if field == "to" else text

    model = ScriptedModel([call("login", to="hidden-3", password="hidden-4"), "ok"])
    async with open_system(store=(store := MemoryStore()), trace=Tracing(redact=redact)) as system:
        agent = await system.spawn(partial(Agent, model, tools=[Offer(login, concise=len)]))
        await agent.ask(Agent.run, "go")
        await (await system.spawn(Door)).tell(Door.knock, "hidden-5")
        await (await system.spawn(lambda: Clerk(lambda self: login("", "")))).ask(Clerk.work)
    stored = "".join(each.data for each in store._tables._records.values())
    assert ("someone" in stored, "hidden-" in stored, "bGVudC1rZXk" in stored) == (
        True,
        False,
        False,
    )


@pytest.mark.parametrize("later_keys", [["same"] * 150, range(99)], ids=["repeated", "different"])
async def test_a_lent_key_is_masked_after_its_semaphore_was_freed(later_keys):
    @tool
    async def borrow(key: str) -> None:
        async with Semaphore.of([key]):
            pass

    async def work(self):
        async with Semaphore.of(["lent-key-0123456789"]) as key:
            for name in range(150):  # Other keys come and go while this one is held.
                await borrow(f"earlier-key-{name}")
        for name in later_keys:
            await borrow(f"later-key-{name}")
        gc.collect()
        return f"used {key}"

    async with open_system(store=(store := MemoryStore())) as system:
        await (await system.spawn(lambda: Clerk(work))).ask(Clerk.work)
    assert (await newest(store))[0].output == "used ***"


async def test_a_message_that_never_began_has_a_run():
    async with open_system(store=(store := MemoryStore())) as system:
        await (await system.spawn(Clerk)).options(delay=100).tell(Clerk.add, 1)
    run = await newest(store, "run")
    assert (run.name, run.outcome, run.failed) == ("add", "undelivered", True)


async def test_a_call_whose_end_was_lost_is_not_shown_as_running():
    class Sleeper(Actor):
        @handler
        async def sleep(self) -> None:
            await tool(anyio.sleep)(1)
            await anyio.sleep(10)

    async def outcomes():
        async with open_trace(system) as trace:
            [run] = await trace.runs()
            return [(span.kind, span.outcome) for span in await trace.spans(run.id)]

    async with open_system(store=(store := FailingStore())) as system:
        await (await system.spawn(Sleeper)).tell(Sleeper.sleep)
        await anyio.sleep(0.5)
        assert await outcomes() == [("turn", "running"), ("tool", "running")]
        await anyio.sleep(1)
        store.failing = True
        await outcomes()
        store.failing = False
        assert await outcomes() == [("turn", "running")]
