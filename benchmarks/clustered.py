"""A cluster on loopback: a pool's ask, durable turns on several nodes, and a takeover.

As a program, it is one of the other processes.
"""

import asyncio
import json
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

from actorkit import Actor, Pool, gather, handler, open_system
from actorkit.cluster import Cluster

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from daemons import Nats, Postgres

LEASE, MEMBERS, SECONDS = 2, 96, 5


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


async def take_turns(url: str, servers: str, index: str, count: str) -> None:
    """Each node asks its part of the members, wherever they are."""

    async def client(key: int) -> int:
        turns = 0
        while time.time() < start + SECONDS:
            await members[str(key)].ask(Writer.step)
            turns += time.time() > start
        return turns

    async with node(url, servers) as system:
        members = await system.family(Writer, name="members")
        print("started", flush=True)
        start = float(await anyio.to_thread.run_sync(input))
        began = time.process_time(), perf_counter()
        turns = await gather(
            *(partial(client, key) for key in range(int(index), MEMBERS, int(count)))
        )
        busy = (time.process_time() - began[0]) / (perf_counter() - began[1])
        print(json.dumps([sum(turns) / SECONDS, busy]), flush=True)
        await anyio.sleep_forever()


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


def turns_on(count: int, url: str, servers: str) -> dict[str, float]:
    with ExitStack() as stack:
        children = [
            stack.enter_context(process("take_turns", url, servers, it, count))
            for it in range(count)
        ]
        time.sleep(1)
        start, began = time.time() + 1, (busy_seconds(), perf_counter())
        for child in children:
            print(start, file=child.stdin, flush=True)
        rate, busy = map(
            sum, zip(*(json.loads(it.stdout.readline()) for it in children), strict=True)
        )
        machine = (busy_seconds() - began[0]) / (perf_counter() - began[1])
    return {"rate": rate, "nodes": busy / rate, "servers": (machine - busy) / rate}


def measure() -> tuple[dict[str, float], dict[int, dict[str, float]]]:
    with Postgres() as postgres, Nats() as server:
        asks = asyncio.run(ask_and_take_over(postgres.new_database(), server.url))
        return asks, {it: turns_on(it, postgres.new_database(), server.url) for it in (1, 2, 3)}


if __name__ == "__main__":
    anyio.run({"serve_a_pool": serve_a_pool, "take_turns": take_turns}[sys.argv[1]], *sys.argv[2:])
