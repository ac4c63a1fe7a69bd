"""Two processes do the same kind of work on one store, and the second fails less.

This is a simulation: the services are functions whose faults come from a seed.

    python examples/learning.py
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from random import Random

import anyio

from actorkit import Actor, Event, handler, open_system, tool
from actorkit.memory import Adaptive

chance = Random()
calls = Counter[str]()


def fail(share: float, error: Exception) -> None:
    if chance.random() < share:
        calls["failed"] += 1
        raise error


@tool(timeout=0.01)
async def render(order: int) -> str:
    if chance.random() < 0.5:
        try:
            await anyio.sleep(0.02)
        except anyio.get_cancelled_exc_class():
            calls["failed"] += 1
            raise
    return "invoice"


@tool
async def quote_north(order: int) -> int:
    fail(0.6, ConnectionError(f"no route for order {order}"))
    return 12


@tool
async def quote_south(order: int) -> int:
    fail(0.03, ConnectionError(f"no route for order {order}"))
    return 14


@tool
async def ship(order: int, postcode: str) -> str:
    fail(0 if postcode else 1, ValueError(f"order {order} has no postcode"))
    return "shipped"


def has_a_postcode(order: int, postcode: str) -> None:
    if not postcode:
        raise ValueError("not sent: the postcode is missing")


class Clerk(Actor):
    def __init__(self, adapts: bool) -> None:
        self.render = Adaptive(render, timeout=5) if adapts else render
        self.quote = Adaptive(quote_north, quote_south) if adapts else quote_north
        self.ship = Adaptive(ship, validate=has_a_postcode) if adapts else ship

    @handler(raises=(OSError, ValueError))
    async def fulfil(self, order: int, postcode: str) -> None:
        await self.render(order)
        await self.quote(order)
        await self.ship(order, postcode)


async def show(event: Event) -> None:
    if event.kind == "adaptation":
        print(f"  {event.name}: {event.outcome} {event.detail}", file=sys.stderr)


async def work(store: str, seed: int, orders: int, adapts: bool) -> None:
    chance.seed(seed)
    async with open_system(store=store, sinks=[show]) as system:
        clerk = await system.spawn(lambda: Clerk(adapts), name="clerk")
        for order in range(orders):
            try:
                await clerk.ask(Clerk.fulfil, order, "" if chance.random() < 0.25 else "N1")
            except (OSError, ValueError):
                calls["unfulfilled"] += 1
    print(json.dumps({"failed": calls["failed"], "unfulfilled": calls["unfulfilled"]}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--orders", type=int, default=60)
    parser.add_argument("--store", help="be one of the processes")
    parser.add_argument("--plain", action="store_true", help="and do not adapt")
    given = parser.parse_args()
    if given.store:
        return anyio.run(work, given.store, given.seed, given.orders, not given.plain)
    with tempfile.TemporaryDirectory() as folder:
        own = [sys.executable, __file__, f"--store={Path(folder, 'shop.db')}"]
        processes = {"without adapting": ["--plain"], "first": [], "second": []}
        for title, options in processes.items():
            options += [
                f"--seed={given.seed + 1000 * (title == 'second')}",
                f"--orders={given.orders}",
            ]
            done = subprocess.run([*own, *options], stdout=subprocess.PIPE, check=True)
            counts = json.loads(done.stdout)
            text = f"{counts['failed']} failed calls, {counts['unfulfilled']} orders unfulfilled"
            print(f"{title}: {text}", flush=True)


if __name__ == "__main__":
    main()
