"""The demo: a shop with a flaky bank, a bug, a deadlock, and a refund that waits for approval."""

from __future__ import annotations

import logging
import random
from contextlib import suppress
from functools import partial
from pathlib import Path

import anyio
import attrs

from supervisors import Backoff

from ..actors import Actor
from ..base import ActorCrashed, Deadlock
from ..core import Signal, handler
from ..flow import gather
from ..opening import open_system
from ..schedule import Every, Firing, start_job
from ..tools import Retry, Semaphore, tool
from ..values import Log, Table

PRICES = {"kettle": 2500, "teapot": 4000, "cup": 600}
CARRIERS = ("post", "courier", "bicycle")

approval = Signal("approval", bool)
bank_keys = Semaphore.of(["demo-bank-key-1", "demo-bank-key-2"], name="bank keys")
scanner = Semaphore(1, name="scanner")
patient_retry = Retry(on=("timeout", "service"), attempts=8, backoff=Backoff(0.02))


async def remote_call(seconds: float, failures: float) -> None:
    roll = random.random()
    await anyio.sleep(seconds * (10 if roll < failures / 3 else random.uniform(0.5, 1.5)))
    if roll < failures:
        raise ConnectionError("the other side hung up")


@tool(guards=[bank_keys], timeout=0.15, retry=patient_retry)
async def charge(cents: int) -> str:
    await remote_call(0.04, failures=0.35)
    return f"receipt-{random.randrange(10_000)}"


@tool(timeout=0.1, retry=patient_retry)
async def quote(carrier: str) -> int:
    await remote_call(0.03, failures=0.15)
    return random.randrange(300, 900)


@tool(guards=[scanner])
async def scan(item: str) -> str:
    await remote_call(0.01, failures=0)
    return f"shelf {len(item)}"


class Stock(Actor[Table[str, int]]):
    @handler
    async def take(self, item: str) -> int:
        await scan(item)
        self.scratchpad[item] = self.scratchpad.get(item, 1000) - 1
        return PRICES[item]  # The deliberate bug: the shop may not sell this item.

    @handler
    async def count(self, firing: Firing) -> int:
        return sum(self.scratchpad.values())


@attrs.define
class Basket:
    paid: int = 0
    steps: Log[str] = attrs.Factory(Log)


class Order(Actor[Basket]):
    @handler
    async def place(self, item: str) -> str:
        price = await self.system.lookup(Stock, "stock").ask(Stock.take, item)
        postage = min(await gather(*(partial(quote, each) for each in CARRIERS)))
        receipt = await charge(price + postage)
        self.scratchpad.paid += price + postage
        self.scratchpad.steps.append(f"paid for a {item}")
        return receipt

    @handler
    async def refund(self) -> None:
        if await self.wait_for(approval):
            await charge(-self.scratchpad.paid)
            self.scratchpad.paid = 0
            self.scratchpad.steps.append("refunded")


class Auditor(Actor):
    @handler
    async def audit(self) -> None:
        async with scanner:  # The deliberate deadlock: the clerk needs the scanner too.
            await self.system.lookup(Clerk, "office/clerk").ask(Clerk.check)


class Clerk(Actor):
    @handler
    async def check(self) -> str:
        return await scan("cup")


async def run_shop(store: Path, seconds: float) -> None:
    logging.getLogger("actorkit").disabled = True  # The errors are in the trace.
    async with open_system(store=store) as system:
        stock = await system.spawn(Stock, name="stock", durable=True)
        orders = await system.family(Order, name="orders")
        office = await system.supervisor("office")
        await office.spawn(Clerk, name="clerk")
        auditor = await office.spawn(Auditor, name="auditor")
        await start_job(system, Every(1), stock, Stock.count, name="stocktaking", verify=None)
        await orders["ann"].ask(Order.place, "kettle")
        await orders["ann"].tell(Order.refund)
        with suppress(Deadlock):
            await auditor.ask(Auditor.audit)
        await orders["bob"].tell(Order.place, "unicorn")
        with anyio.move_on_after(seconds):
            while True:
                customers = random.sample(("cai", "dev", "eli", "fay"), 3)
                asks = (
                    partial(orders[it].ask, Order.place, random.choice([*PRICES]))
                    for it in customers
                )
                try:
                    await gather(*asks)
                except* ActorCrashed:
                    pass  # The bank was unavailable for too long.
