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
    Log,
    Pipeline,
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


async def write(path):
    retention = Retention(message_ids=CENTURY, dead_letters=CENTURY, pipelines=CENTURY)
    async with open_system(store=path, retention=retention) as system:
        order, users = await start(system)
        await order.options(message_id="first").ask(Order.add, TEA)
        async with order.options(message_id="stream").stream(Order.count) as chunks:
            assert [chunk async for chunk in chunks] == [1]
        await order.tell(Order.fail)
        await order.signal(approval, True)
        await order.tell(Order.check_out)
        await order.options(priority=-1, session="s").tell(Order.add, "queued")
        await users["bob/1"].options(delay=2).tell(Order.add, "delayed")
        async with Pipeline(weigh).run(system, [TEA], name="run", durable=True) as results:
            assert [result.value async for result in results] == [5]
        await anyio.sleep(1)
        await SQLiteStore(path).signal("later", approval, True)
        with closing(sqlite3.connect(path)) as connection:
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        os._exit(0)


if __name__ == "__main__":
    anyio.run(write, sys.argv[1])
