"""A cluster on loopback: a pool's ask, durable turns with local and remote askers, and a takeover.

As a program, it is one of the other processes.
"""

import asyncio
import json
import operator
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from time import perf_counter

import anyio
import nats

from actorkit import Actor, Pool, Ref, gather, handler, open_system
from actorkit.cluster import Cluster, nodes, owner_of

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from daemons import Nats, Postgres

LEASE, MEMBERS, SECONDS = 2, 96, 5
# How many nodes run when every asker is on its member's node, when none is, and when a third are.
NODES = {"local": 1, "remote": 2, "mixed": 3}


class Echo(Actor):
    @handler
    async def echo(self, number: int) -> int:
        return number


class Writer(Actor[str]):
    @handler
    async def step(self) -> int:
        self.scratchpad = os.urandom(512).hex()
        return os.getpid()


def node(url: str, servers: str):
    return open_system(store=url, cluster=Cluster(servers, lease=LEASE))


async def serve_a_pool(url: str, servers: str) -> None:
    async def echo(message) -> None:
        await message.respond(message.data)

    await (await nats.connect(servers)).subscribe("echo", "workers", echo)
    async with node(url, servers) as system:
        await Pool(Echo, workers=4).start(system, name="pool")
        await system.spawn(Writer, name="one", durable=True)
        print("started", flush=True)
        await anyio.sleep_forever()


async def take_turns(url: str, servers: str, askers: str, index: str, count: str) -> None:
    """One of `count` nodes. Between them they ask every member, each from one task."""

    async def is_asked_from_here(key: int) -> bool:
        if askers == "mixed":
            return key % int(count) == int(index)
        owner = await owner_of(members[str(key)])
        assert owner is not None, "the shards are still moving"
        is_local = any(it.is_self and it.name == owner for it in nodes(system))
        return is_local == (askers == "local")

    async def keep_asking(member: Ref[Writer]) -> None:
        nonlocal turns
        while True:
            pid = await member.ask(Writer.step)
            assert askers == "mixed" or (pid == os.getpid()) == (askers == "local")
            turns += 1

    async def report_counters() -> None:
        while True:
            await anyio.to_thread.run_sync(input)
            print(json.dumps([turns, time.process_time()]), flush=True)

    turns = 0
    async with node(url, servers) as system:
        members = await system.family(Writer, name="members")
        print("started", flush=True)
        await anyio.to_thread.run_sync(input)
        asked = [members[str(key)] for key in range(MEMBERS) if await is_asked_from_here(key)]
        await gather(report_counters, *(partial(keep_asking, it) for it in asked))


@contextmanager
def process(*words: object) -> Iterator[subprocess.Popen[str]]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, __file__, *map(str, words)], **pipes) as child:
        try:
            assert child.stdout.readline() == "started\n"
            yield child
        finally:
            child.kill()


async def ask_and_take_over(url: str, servers: str) -> dict[str, float]:
    async def rate(ask) -> float:
        began = perf_counter()
        for _ in range(2000):
            await ask()
        return 2000 / (perf_counter() - began)

    with process("serve_a_pool", url, servers) as other:
        client = await nats.connect(servers)
        async with node(url, servers) as system:
            ours = partial(system.lookup(Echo, "pool").ask, Echo.echo, 1)
            bare = partial(client.request, "echo", b"1", 5)
            rates = [(await rate(ours), await rate(bare)) for _ in range(9)]
            one = await system.spawn(Writer, name="one", durable=True)
            assert await one.ask(Writer.step) == other.pid
            other.kill()
            began = perf_counter()
            assert await one.ask(Writer.step) == os.getpid()
            takeover = perf_counter() - began
        await client.close()
    ours, bare = map(statistics.median, zip(*rates, strict=True))
    return {"ours": ours, "bare": bare, "takeover": takeover}


def busy_seconds() -> float:
    """Of the whole machine."""
    user, nice, system, _, _, irq, soft = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + soft) / os.sysconf("SC_CLK_TCK")


def turns_with(askers: str, url: str, servers: str) -> dict[str, float]:
    def prompt() -> None:
        for child in children:
            print(file=child.stdin, flush=True)

    def counters() -> tuple[float, ...]:
        prompt()
        reports = [json.loads(child.stdout.readline()) for child in children]
        return *map(sum, zip(*reports, strict=True)), busy_seconds(), perf_counter()

    with ExitStack() as stack:
        children = [
            stack.enter_context(process("take_turns", url, servers, askers, it, NODES[askers]))
            for it in range(NODES[askers])
        ]
        time.sleep(LEASE)  # The shards come to rest.
        prompt()
        time.sleep(1)  # The members wake.
        before = counters()
        time.sleep(SECONDS)
        turns, in_nodes, in_all, seconds = map(operator.sub, counters(), before)
    return {
        "rate": turns / seconds,
        "nodes": in_nodes / turns,
        "servers": (in_all - in_nodes) / turns,
    }


def measure() -> tuple[dict[str, float], dict[str, dict[str, float]]]:
    """Return the figures of the pool and the takeover, and those of each kind of asker.

    The first has the asks a second of `ours` and of `bare` nats-py, and the seconds of a
    `takeover`. The second has, for each key of `NODES`, the `rate` of turns a second, and the CPU
    seconds of a turn in all the `nodes` together and in the `servers`.
    """
    with Postgres() as postgres, Nats() as server:
        asks = asyncio.run(ask_and_take_over(postgres.new_database(), server.url))
        return asks, {it: turns_with(it, postgres.new_database(), server.url) for it in NODES}


if __name__ == "__main__":
    anyio.run({"serve_a_pool": serve_a_pool, "take_turns": take_turns}[sys.argv[1]], *sys.argv[2:])
