"""How fast `explore` runs, and how soon it finds the bugs of the tests' corpus."""

import asyncio
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import trio

from actorkit import Actor, Ref, gather, handler, open_system
from actorkit.testing import ScheduleFailure, explore
from contestants import Counter
from workloads import Figures, check

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from corpus import PROGRAMS
from virtual_time import VirtualLoop


class Relay(Actor):
    @handler
    async def add(self, counter: Ref[Counter]) -> int:
        return await counter.ask(Counter.add, 1)


async def three_actors(sim: object) -> None:
    """Two clients each ask a relay five times, and it asks the counter: twenty messages."""

    async def client(relay: Ref[Relay]) -> int:
        return [await relay.ask(Relay.add, counter) for _ in range(5)][-1]

    async with open_system() as system:
        counter = await system.spawn(Counter)
        relays = [await system.spawn(Relay) for _ in range(2)]
        check(max(await gather(*(partial(client, relay) for relay in relays))), 10)


def explored_runs(count: int) -> Figures:
    began = time.perf_counter()
    explore(three_actors, runs=count)
    return {"rate": count / (time.perf_counter() - began)}


def plain_runs(count: int) -> Figures:
    began = time.perf_counter()
    for _ in range(count):
        trio.run(three_actors, None)
    return {"rate": count / (time.perf_counter() - began)}


def corpus() -> Iterator[tuple[str, int | str, int | str, int]]:
    """A plain run has no faults, and a virtual clock only so that a hang costs no real time."""
    no_faults = SimpleNamespace(cancel_anywhere=nullcontext, crash_anywhere=nullcontext)
    logging.getLogger("actorkit").disabled = True
    for name, program in PROGRAMS.items():
        failures = 0
        for _ in range(1000):
            with asyncio.Runner(loop_factory=VirtualLoop) as runner:
                try:
                    runner.run(asyncio.wait_for(program(no_faults, False), 20))
                except Exception:
                    failures += 1
        try:
            explore(partial(program, mended=False), runs=1000)
            yield name, "never", "", failures
        except ScheduleFailure as failure:
            yield name, failure.runs, failure.switches, failures
