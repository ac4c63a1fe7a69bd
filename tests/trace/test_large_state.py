"""A large scratchpad is recorded exactly and masked, without blocking the event loop."""

import sys
from contextlib import asynccontextmanager

import anyio
import attrs
import pytest
from anyio.lowlevel import checkpoint

from actorkit import Actor, Log, MemoryStore, Table, handler, open_system, tool
from actorkit.agents import Message, Request, ScriptedModel
from actorkit.store import kinds
from actorkit.trace import Tracing, open_trace, replay
from cast import outcome

pytestmark = pytest.mark.anyio

SIZE = 6000


@attrs.define
class Item:
    count: int
    labels: list[str]


@attrs.define
class Stock:
    password: str = "hunter-22"
    items: Table[int, Item] = attrs.Factory(Table)
    log: Log[str] = attrs.Factory(Log)


class Warehouse(Actor[Stock]):
    def __init__(self):
        items = Table((key, Item(key, [f"label-{key}"])) for key in range(SIZE))
        log = Log([*map(str, range(SIZE)), "redis://ann:ocarina@db"])
        self.scratchpad = Stock(items=items, log=log)

    @handler
    async def add(self, key: int) -> int:
        self.scratchpad.items[key].count += 1
        return self.scratchpad.items[key].count

    @handler
    async def quote(self) -> str:
        return f"it is {self.scratchpad.password}"

    @handler
    async def crash(self, key: int) -> None:
        raise RuntimeError(self.scratchpad.items.pop(key).count)


class EmptyWarehouse(Warehouse):
    def __init__(self):
        pass


@asynccontextmanager
async def calls_between_steps():
    """Count the function calls between each two steps of a bystander task."""
    counts = [0]

    def count(frame, event, argument):
        counts[-1] += event in ("call", "c_call")

    async def bystander():
        while True:
            counts.append(0)
            await checkpoint()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(bystander)
        sys.setprofile(count)
        try:
            yield counts
        finally:
            sys.setprofile(None)
            tasks.cancel_scope.cancel()


async def replay_newest(source):
    async with open_trace(source) as trace:
        [run] = await trace.runs(1, actor="warehouse")
        return await replay(await trace.recording(run.id), {"warehouse": EmptyWarehouse})


async def stored_trace(store):
    async with store._read() as reader:
        return str(await reader.read(kinds.TRACE, [kinds.TRACE_VALUE, kinds.TRACE_ROOTS]))


@pytest.mark.slow
@pytest.mark.parametrize("drain", [0, 30])
async def test_a_replay_gets_the_state_from_before_the_later_turns(drain):
    async with open_system(store=(store := MemoryStore()), drain=drain) as system:
        warehouse = await system.spawn(Warehouse, name="warehouse")
        assert await warehouse.ask(Warehouse.quote) == "it is hunter-22"
        for _ in range(3):
            await warehouse.ask(Warehouse.add, SIZE - 1)
    replayed = await replay_newest(store)
    assert (replayed.difference, replayed.result()) == (None, SIZE + 2)
    stored = await stored_trace(store)
    assert "redis://***@db" in stored
    assert [secret for secret in ("hunter-22", "ocarina") if secret in stored] == []


async def test_secrets_deep_in_a_large_state_are_masked_in_the_first_turn():
    class Vault(Actor[dict]):
        def __init__(self):
            self.scratchpad = {
                "log": Log(map(str, range(SIZE))),
                "users": Table({n: {"password": f"{n}-ocarina-{n}"} for n in range(30)}),
                "config": {"db": {"main": {"credentials": {"ann": ["hunter-22"]}}}},
            }

        @handler
        async def quote(self) -> str:
            return "hunter-22 and 29-ocarina-29"

    async with open_system(store=MemoryStore()) as system:
        await (await system.spawn(Vault)).ask(Vault.quote)
        async with open_trace(system) as trace:
            [run] = await trace.runs()
            assert [span.output for span in await trace.spans(run.id)] == ["*** and ***"]


async def test_the_largest_size_may_be_any_number():
    async with open_system(store=MemoryStore(), trace=Tracing(largest=sys.maxsize)) as system:
        warehouse = await system.spawn(EmptyWarehouse, name="warehouse")
        await warehouse.ask(Warehouse.quote)
        assert (await replay_newest(system)).difference is None


@pytest.mark.slow
async def test_a_crash_keeps_the_state_from_before_its_turn():
    async with open_system(store=MemoryStore()) as system:
        warehouse = await system.spawn(Warehouse, name="warehouse")
        await warehouse.ask(Warehouse.add, 7)
        await outcome(warehouse.ask(Warehouse.crash, 7))
        with pytest.raises(RuntimeError, match=r"^8$"):
            (await replay_newest(system)).result()


@pytest.mark.slow
@pytest.mark.parametrize("largest", [100_000, 1_000_000])
async def test_the_state_is_stored_in_slices(largest):
    async with open_system(store=MemoryStore(), trace=Tracing(largest=largest)) as system:
        warehouse = await system.spawn(Warehouse, name="warehouse")
        async with calls_between_steps() as counts:
            await warehouse.ask(Warehouse.add, 0)
            async with open_trace(system):
                pass
        difference = (await replay_newest(system)).difference
    assert max(counts) < 60_000
    assert difference is None if largest > 100_000 else "largest=100_000" in difference.text


@attrs.define
class PlainStock:
    items: dict[int, Item]


@pytest.mark.slow
async def test_a_plain_dict_is_stored_in_slices():
    class PlainWarehouse(Actor[PlainStock]):
        def __init__(self):
            self.scratchpad = PlainStock({n: Item(n, [f"label-{n}"]) for n in range(SIZE)})

        @handler
        async def count(self) -> int:
            return self.scratchpad.items[SIZE - 1].count

    async with open_system(store=MemoryStore()) as system:
        await (await system.spawn(PlainWarehouse, name="warehouse")).ask(PlainWarehouse.count)
        async with calls_between_steps() as counts, open_trace(system) as trace:
            [run] = await trace.runs()
            recording = await trace.recording(run.id)
    replayed = await replay(recording, {"warehouse": PlainWarehouse})
    assert (replayed.difference, replayed.result()) == (None, SIZE - 1)
    assert max(counts) < sum(counts) / 8


class Chat(Actor):
    def __init__(self):
        self.model = ScriptedModel(["first", "second"])
        self.messages = [Message("user", f'"Größe" {n}\n' * 10) for n in range(2000)]

    @handler
    async def ask_twice(self) -> None:
        for messages in (self.messages, [*self.messages, Message("user", "once more")]):
            await self.model(Request(messages))


@pytest.mark.slow
async def test_a_long_request_is_stored_in_slices_and_can_be_searched():
    async with open_system(store=MemoryStore()) as system:
        chat = await system.spawn(Chat)
        async with calls_between_steps() as counts:
            await chat.ask(Chat.ask_twice)
            async with open_trace(system):
                pass
        async with open_trace(system) as trace:
            [run] = await trace.runs(text='"GRÖSSE" 1234')
            _, first, second = (await trace.recording(run.id)).spans
    assert max(counts) < sum(counts) / 8
    assert [it["text"] for it in first.input["messages"]] == [it.text for it in Chat().messages]
    assert second.input["messages"][:-1] == first.input["messages"]


@pytest.mark.slow
async def test_the_json_inside_a_long_text_is_masked_in_slices():
    class Quoter(Actor):
        @handler
        async def quote(self) -> str:
            return '{"name": "ann", "password": "hunter-22"} ' * 1500

    async with open_system(store=(store := MemoryStore())) as system:
        quoter = await system.spawn(Quoter)
        async with calls_between_steps() as counts:
            await quoter.ask(Quoter.quote)
            async with open_trace(system):
                pass
    assert max(counts) < sum(counts) / 8
    stored = await stored_trace(store)
    assert ("ann" in stored, "hunter-22" in stored) == (True, False)


async def test_a_long_request_over_the_largest_size_is_not_kept():
    async with open_system(store=MemoryStore(), trace=Tracing(largest=50_000)) as system:
        await (await system.spawn(Chat)).ask(Chat.ask_twice)
        async with open_trace(system) as trace:
            [run] = await trace.runs()
            _, first, second = await trace.spans(run.id)
            recording = await trace.recording(run.id)
    assert (first.output, second.output) == ("first", "second")
    assert (first.input[:12], second.input) == ('"Größe" 1999', "once more")
    assert [type(span.input) for span in recording.spans[1:]] == [str, str]


@pytest.mark.slow
async def test_a_purge_also_removes_a_state_that_was_still_being_stored():
    async with open_system(store=(store := MemoryStore())) as system:
        warehouse = await system.spawn(Warehouse, name="warehouse")
        await warehouse.ask(Warehouse.add, 0)
        await warehouse.stop()
        await system.purge("warehouse")
    assert "label-" not in await stored_trace(store)


@pytest.mark.slow
async def test_many_unfinished_calls_are_written_in_slices():
    async with open_system(store=MemoryStore()) as system, anyio.create_task_group() as calls:
        for _ in range(1500):
            calls.start_soon(tool(anyio.sleep_forever))
        await anyio.sleep(1)
        async with calls_between_steps() as counts, open_trace(system) as trace:
            assert [run.outcome for run in await trace.runs(1)] == ["running"]
        calls.cancel_scope.cancel()
    assert max(counts) < sum(counts) / 2
