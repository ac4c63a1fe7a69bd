"""The program that wrote tests/store/fixtures/format-1.db, and died with all of it unfinished.

Every later version must open that file, so neither it nor these classes may change.
It also wrote recording-1.json. To write both: `python tests/support/format_1.py FILE RECORDING`.
"""

import enum
import os
import sqlite3
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import AsyncIterator
from contextlib import closing, suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import anyio
import attrs

from actorkit import (
    Actor,
    Baseline,
    Breaker,
    Log,
    Pipeline,
    RateLimit,
    Ref,
    Retention,
    Retry,
    Signal,
    SQLiteStore,
    Table,
    gather,
    handler,
    open_system,
    query,
    race,
    tool,
)
from actorkit.agents import Agent, Offer, ScriptedModel
from actorkit.memory import Adaptive, Embedder, Feedback, Memory, Note, Session
from actorkit.schedule import Check, Every, Finding, Firing, hold_lease, start_heartbeat, start_job
from actorkit.trace import Tracing, open_trace
from agent_kit import by_step, call

CENTURY = 100 * 365 * 86400
approval = Signal("approval", bool)
effects = []


class Size(enum.Enum):
    SMALL = "s"


@attrs.frozen
class Item:
    name: str
    price: Decimal
    size: Size = Size.SMALL


@attrs.define
class Basket:
    items: Log[Item | str] = attrs.Factory(Log)
    stock: Table[UUID, Log[bytes]] = attrs.Factory(Table)
    placed: datetime | None = None
    loose: Any = None
    peer: Ref[Any] | None = None


TEA = Item("tea", Decimal("2.50"))
FREE = Item("air", Decimal(0))
PLACED = datetime(2026, 10, 25, 2, 30, tzinfo=ZoneInfo("Europe/Berlin"), fold=1)
LOOSE = {1: (2.5, {"a"}, Path("x/y")), "$type": None}
LOOSE["times"] = [date(2026, 2, 1), time(9, 30), timedelta(days=1, microseconds=1)]
LOOSE["numbers"] = [1j, float("inf"), bytearray(b"a")]
LOOSE["containers"] = [frozenset({1}), deque([1]), Counter("aa"), OrderedDict(a=1)]


@tool(on_unknown="fail")
async def charge(item: Item, stamp: str, tags: dict[str, set[int]]) -> Item:
    effects.append(f"charge {item.name}")
    if not tags:
        raise ConnectionError("down")
    return item


async def weigh(item: Item) -> Decimal:
    effects.append(f"weigh {item.name}")
    if not item.price:
        raise ValueError("no price")
    return item.price * 2


class Order(Actor[Basket]):
    @handler
    async def add(self, item: Item | str) -> Item | str:
        pad = self.scratchpad
        pad.items.append(item)
        pad.stock.setdefault(UUID(int=1), Log()).append(b"\xff")
        pad.placed, pad.loose, pad.peer = PLACED, LOOSE, self.ref
        return item

    @handler
    async def check_out(self) -> None:
        stamp, user = (
            f"{self.system.new_id()} {self.system.now()}",
            self.system.lookup(Order, "users/ann"),
        )
        (item,) = await gather(partial(charge, TEA, stamp, {"a": {2, 1}}))
        await race(
            partial(charge, Item("pot", Decimal(9)), stamp, {"a": set()}), anyio.sleep_forever
        )
        with suppress(ConnectionError):
            await charge(FREE, stamp, {})
        await user.tell(Order.add, "told once")
        await user.ask(Order.add, "asked once")
        if await self.wait_for(approval, id=("order", 17)) and await self.wait_for(approval):
            self.scratchpad.items.append(item)

    @handler
    async def fail(self) -> None:
        await charge(Item("cup", Decimal(1)), "", {"a": {1}})
        await charge(Item("lid", Decimal(1)), "", {})

    @handler(raises=KeyError)
    async def refuse(self, reason: str) -> None:
        raise KeyError(reason)

    @handler
    async def count(self) -> AsyncIterator[Decimal]:
        yield Decimal(1)

    @query
    def basket(self) -> Basket:
        return self.scratchpad


async def start(system):
    return await system.spawn(Order, name="order", durable=True), await system.family(
        Order, name="users"
    )


async def publish(title: str) -> None:
    effects.append(f"publish {title}")


class Helper(Agent):
    model = ScriptedModel(by_step(call("publish", title="Tides"), "published"))
    tools = (Offer(publish, approval=True, approval_timeout=CENTURY),)


class Poster(Actor):
    @handler(raises=ValueError)
    async def post(self, firing: Firing) -> None:
        raise ValueError("refused")

    @handler(raises=OSError)
    async def meet_a_ban(self, firing: Firing) -> None:
        raise PermissionError("Your account is suspended for 80 days.")

    @handler
    async def succeed(self, firing: Firing) -> None:
        pass


class Constant(Embedder):
    async def embed(self, texts, *, is_query):
        return [[1, 0]] * len(texts)


def guards():
    return RateLimit(2, per=CENTURY, name="api"), Breaker(failures=1, cooldown=CENTURY, name="api")


@tool
async def north() -> str:
    effects.append("north")
    raise ConnectionError("down")


def baseline():
    return Baseline(name="api")


@tool
async def south() -> str:
    return "south"


async def write_the_rest(system, recording):
    async with guards()[0], hold_lease(system, "lease"):
        await guards()[1].trip("by hand")
    for _ in range(3):
        await Adaptive(north, south)()
    measured = south.options(guards=[baseline()])
    for _ in range(20):
        await measured()
    poster = await system.spawn(Poster, name="poster")
    later = Retry(on=OSError, deadline=CENTURY)
    await start_job(
        system, Every(1), poster, Poster.meet_a_ban, name="banned", verify=None, retry=later
    )
    await start_job(system, Every(1), poster, Poster.succeed, name="well", verify=None)
    job = await start_job(
        system, Every(1), poster, Poster.post, name="job", verify=None, retry=None
    )
    await start_heartbeat(
        system, [Check(lambda: Finding("low"), name="disk")], name="heart", every=CENTURY
    )
    await poster.tell(Poster.post, None)
    memory, session = Memory(embedder=Constant("constant")), Session(system, "task")
    await memory.view(system, session="task").remember(
        Note("a fact", kind="note", tags="t"), scope="session"
    )
    await session.set("plan", {1: (2, 3)})
    await session.add_turn("user", "hello")
    await session.advance("helper")
    greeter = await system.spawn(
        partial(Agent, ScriptedModel(["hi " * 200])), name="greeter", durable=True
    )
    await memory.feedback(result := await greeter.ask(Agent.run, "Greet me"), Feedback("Be brief"))
    helper = await system.spawn(Helper, name="helper", durable=True)
    await helper.options(message_id="run").tell(Helper.run, "Publish it")
    await anyio.sleep(1.5)
    await job.stop()
    async with open_trace(system) as trace:
        (await trace.recording(result.run)).save(recording)


async def write(path, recording):
    retention = Retention(**dict.fromkeys(attrs.fields_dict(Retention), CENTURY))
    async with open_system(store=path, retention=retention, trace=Tracing(largest=5000)) as system:
        await write_the_rest(system, recording)
        order, users = await start(system)
        await order.options(message_id="first").ask(Order.add, TEA)
        async with order.options(message_id="stream").stream(Order.count) as chunks:
            assert [chunk async for chunk in chunks] == [1]
        with suppress(KeyError):
            await order.options(message_id="refused").ask(Order.refuse, "closed")
        await order.tell(Order.fail)
        await order.signal(approval, True)
        await order.tell(Order.check_out)
        await order.options(priority=-1, session="s").tell(Order.add, "queued")
        await users["bob/1"].options(delay=5).tell(Order.add, "delayed")
        async with Pipeline(weigh).run(system, [TEA, FREE], name="run", durable=True) as results:
            assert len([result async for result in results]) == 2
        await anyio.sleep(1.5)
        await SQLiteStore(path).signal("later", approval, True)
        sulker = await system.spawn(Order, name="sulker", durable=True)
        await sulker.tell(Order.refuse, "never")
        await anyio.sleep(0.5)
        await sulker.stop()
        await SQLiteStore(path).retry(system.dead_letters[-1].id)
        await anyio.sleep(0.5)
        with closing(sqlite3.connect(path)) as connection:
            # Guards, patterns and bans end at fixed times, which would change the file as it ages.
            connection.execute("UPDATE records SET expires = 5e9 WHERE expires < 5e9")
            connection.execute("UPDATE records SET data = '5e9' WHERE key = 'not before'")
            for folder in (Path(__file__).parents[2], sys.base_prefix):  # In tracebacks.
                connection.execute("UPDATE records SET data = replace(data, ?, '')", [f"{folder}/"])
            connection.commit()
            connection.execute("VACUUM")
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        os._exit(0)


if __name__ == "__main__":
    anyio.run(write, *sys.argv[1:])
