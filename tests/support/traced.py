"""A small shop that the tests of the trace share, and ways to look at it."""

import json
from contextlib import asynccontextmanager
from functools import partial

import anyio
import attrs
from click.testing import CliRunner

from actorkit import Actor, Log, Retry, Signal, handler, open_system, tool
from actorkit.cli import main
from actorkit.trace import open_trace

approval = Signal("approval", bool)
effects = []


@attrs.frozen
class Offer:
    cents: int


@tool(retry=Retry(on=ConnectionError, backoff=None))
async def price(item: str) -> Offer:
    effects.append(item)
    await anyio.sleep(0.01)
    if item == "flaky" and effects.count(item) % 2:
        raise ConnectionError("away")
    if item == "unknown":
        raise LookupError(item)
    return Offer(100 * len(item))


@attrs.define
class Basket:
    total: int = 0
    items: Log[str] = attrs.Factory(Log)


class Stock(Actor):
    @handler
    async def take(self, item: str) -> Offer:
        return await price(item)


class Order(Actor[Basket]):
    @handler
    async def add(self, item: str) -> int:
        offer = await self.system.lookup(Stock, "stock").ask(Stock.take, item)
        self.scratchpad.total += offer.cents
        self.scratchpad.items.append(item)
        return self.scratchpad.total

    @handler
    async def average(self, without: int = 0) -> float:
        return self.scratchpad.total / (len(self.scratchpad.items) - without)

    @handler
    async def refund(self, id: int) -> bool:
        return await self.wait_for(approval, id=id)


@asynccontextmanager
async def shop(store, durable=True, **options):
    effects.clear()
    async with open_system(store=store, drain=0, **options) as system:
        await system.spawn(Stock, name="stock")
        yield system, await system.spawn(Order, name="order", durable=durable)


async def newest(source, what="spans"):
    async with open_trace(source) as trace:
        [run] = await trace.runs(1)
        return run if what == "run" else await getattr(trace, what)(run.id)


def outline(spans):
    return [(each.kind, each.name, each.outcome) for each in spans]


def command(*words, **options):
    return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False, **options)


def report(*words):
    done = command(*words, "--json")
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


async def beside(function, *args):
    """The command has an event loop of its own."""
    return await anyio.to_thread.run_sync(partial(function, *args))
