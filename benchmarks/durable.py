"""Committed steps in a SQLite file with WAL and synchronous=FULL, and what only actorkit is asked.

A contestant takes the file, the number of agents and the steps of each, checks its own work, and
returns the seconds that the steps took. A step makes a fresh kilobyte. With `history` it appends
that to the agent's conversation, and otherwise replaces the agent's state by it.
"""

import gc
import os
import sqlite3
import tempfile
import tracemalloc
from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from time import perf_counter

import anyio
import attrs

from actorkit import Actor, Family, Log, gather, handler, open_system, query
from actorkit.trace import open_trace
from workloads import Figures

Contestant = Callable[[Path, int, int, bool], Awaitable[float]]


def kilobyte() -> str:
    return os.urandom(512).hex()


async def measure(contestant: Contestant, agents: int, steps: int, history: bool) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        seconds = await contestant(Path(folder, "steps.db"), agents, steps, history)
        return {"rate": agents * steps / seconds, "seconds": seconds, "bytes": _size_of(folder)}


def _size_of(folder: str) -> int:
    return sum(file.stat().st_size for file in Path(folder).iterdir())


@attrs.define
class State:
    steps: int = 0
    text: str = ""


class Agent(Actor[State]):
    @handler
    async def step(self) -> None:
        self.scratchpad.steps += 1
        self.scratchpad.text = kilobyte()

    @query
    def steps(self) -> int:
        return self.scratchpad.steps


class Talker(Actor[Log[str]]):
    @handler
    async def step(self) -> None:
        self.scratchpad.append(kilobyte())

    @query
    def steps(self) -> int:
        return len(self.scratchpad)


async def actorkit(path: Path, agents: int, steps: int, history: bool) -> float:
    cls = Talker if history else Agent

    async def drive(ref) -> None:
        for _ in range(steps):
            await ref.ask(cls.step)

    async def spawn_all(system):
        return [await system.spawn(cls, name=f"{n}", durable=True) for n in range(agents)]

    async with open_system(store=path) as system:
        refs = await spawn_all(system)
        began = perf_counter()
        await gather(*(partial(drive, ref) for ref in refs))
        async with open_trace(system):  # So that the last of the trace is written within the time.
            seconds = perf_counter() - began
    async with open_system(store=path) as system:
        for ref in await spawn_all(system):
            assert await ref.ask(cls.steps) == steps
    return seconds


async def floor(path: Path, agents: int, steps: int, history: bool) -> float:
    """Bare sqlite3, with one transaction for a step of every agent."""
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
            " CREATE TABLE states (id INTEGER PRIMARY KEY, text TEXT)"
        )
        began = perf_counter()
        for step in range(steps):
            rows = [(agent + agents * step * history, kilobyte()) for agent in range(agents)]
            with connection:
                connection.executemany("REPLACE INTO states VALUES (?, ?)", rows)
        return perf_counter() - began


async def _use(family: Family[Talker], members: int, turns: int) -> None:
    keys = iter(range(members))

    async def client() -> None:
        for key in keys:
            for turn in range(turns):
                await family[f"{key}"].options(message_id=f"{turn}").ask(Talker.step)

    await gather(*[client] * 100)


async def reopening(finished_turns: int, rounds: int = 15) -> Figures:
    """Open a store, let ten members finish the message that each has waiting, and close it."""
    times = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "agents.db")
        async with open_system(store=path) as system:
            await _use(await system.family(Talker, name="agents"), finished_turns // 10, 10)
        for attempt in range(rounds):
            async with open_system(store=path, drain=0) as system:
                family = await system.family(Stuck, name="agents")
                for key in range(10):
                    await family[f"waiting-{key}"].tell(Talker.step)
            began = perf_counter()
            async with open_system(store=path) as system:
                await system.family(Talker, name="agents")
            times.append(perf_counter() - began)
            async with open_system(store=path) as system:
                family = await system.family(Talker, name="agents")
                assert await family["waiting-9"].ask(Talker.steps) == attempt + 1
    return {"seconds": sorted(times)[rounds // 2]}


class Stuck(Talker):
    @handler
    async def step(self) -> None:
        await anyio.sleep_forever()


async def family_memory(members: int) -> Figures:
    """What Python holds once each member has taken a turn, with 1,000 allowed awake."""
    with tempfile.TemporaryDirectory() as folder:
        tracemalloc.start()
        async with open_system(store=Path(folder, "agents.db")) as system:
            await _use(await system.family(Talker, name="agents", idle=3600), members, 1)
            gc.collect()
            size = tracemalloc.get_traced_memory()[0]
            tracemalloc.stop()
    return {"bytes": size}
