"""The program that wrote tests/store/fixtures/format-1.db, and died with all of it unfinished.

Every later version must open that file, so neither it nor these classes may change.
To write it: `python tests/support/format_1.py FILE`.
"""

import enum
import os
import sqlite3
import sys
from collections.abc import AsyncIterator
from contextlib import closing
from datetime import datetime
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
    Breaker,
    Log,
    Pipeline,
    RateLimit,
    Ref,
    Retention,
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
from actorkit.trace import Tracing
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
PLACED = datetime(2026, 10, 25, 2, 30, tzinfo=ZoneInfo("Europe/Berlin"), fold=1)
LOOSE = {1: (2.5, {"a"}, Path("x/y")), "$type": None}


@tool(on_unknown="fail")
async def charge(item: Item, stamp: str, tags: dict[str, set[int]]) -> Item:
    effects.append(f"charge {item.name}")
    if not tags:
        raise ConnectionError("down")
    return item


async def weigh(item: Item) -> Decimal:
    effects.append(f"weigh {item.name}")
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
        await user.tell(Order.add, "told once")
        await user.ask(Order.add, "asked once")
        if await self.wait_for(approval, id=("order", 17)) and await self.wait_for(approval):
            self.scratchpad.items.append(item)

    @handler
    async def fail(self) -> None:
        await charge(Item("cup", Decimal(1)), "", {"a": {1}})
        await charge(Item("lid", Decimal(1)), "", {})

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
    tools = (Offer(publish, approval=True, patience=CENTURY),)


class Poster(Actor):
    @handler(raises=ValueError)
    async def post(self, firing: Firing) -> None:
        raise ValueError("refused")


class Constant(Embedder):
    async def embed(self, texts, *, is_query):
        return [[1, 0]] * len(texts)


def guards():
    return RateLimit(2, per=CENTURY, name="api"), Breaker(failures=1, cooldown=CENTURY, name="api")


@tool
async def north() -> str:
    effects.append("north")
    raise ConnectionError("down")


@tool
async def south() -> str:
    return "south"


async def write_the_rest(system):
    async with guards()[0], hold_lease(system, "lease"):
        await guards()[1].trip("by hand")
    for _ in range(3):
        await Adaptive(north, south)()
    poster = await system.spawn(Poster, name="poster")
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
    await memory.feedback(await greeter.ask(Agent.run, "Greet me"), Feedback("Be brief"))
    helper = await system.spawn(Helper, name="helper", durable=True)
    await helper.options(message_id="run").tell(Helper.run, "Publish it")
    await anyio.sleep(1.5)
    await job.stop()


async def write(path):
    retention = Retention(**dict.fromkeys(attrs.fields_dict(Retention), CENTURY))
    async with open_system(store=path, retention=retention, trace=Tracing(largest=5000)) as system:
        await write_the_rest(system)
        order, users = await start(system)
        await order.options(message_id="first").ask(Order.add, TEA)
        async with order.options(message_id="stream").stream(Order.count) as chunks:
            assert [chunk async for chunk in chunks] == [1]
        await order.tell(Order.fail)
        await order.signal(approval, True)
        await order.tell(Order.check_out)
        await order.options(priority=-1, session="s").tell(Order.add, "queued")
        await users["bob/1"].options(delay=3).tell(Order.add, "delayed")
        async with Pipeline(weigh).run(system, [TEA], name="run", durable=True) as results:
            assert [result.value async for result in results] == [5]
        await anyio.sleep(1.5)
        await SQLiteStore(path).signal("later", approval, True)
        with closing(sqlite3.connect(path)) as connection:
            # Guards and patterns expire by fixed times, which would change the file as it ages.
            connection.execute("UPDATE records SET expires = 5e9 WHERE expires < 5e9")
            for folder in (Path(__file__).parents[2], sys.base_prefix):  # In tracebacks.
                connection.execute("UPDATE records SET data = replace(data, ?, '')", [f"{folder}/"])
            connection.commit()
            connection.execute("VACUUM")
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        os._exit(0)


if __name__ == "__main__":
    anyio.run(write, sys.argv[1])
