"""The tell, ask and spawn workloads, and one counter for each contestant.

A contestant is an async context manager that yields `spawn`; a counter has `tell` and `ask`.
Each has its loops written out in its own API, so that no adapter's call is timed.
"""

import asyncio
import gc
import time
import tracemalloc
from contextlib import asynccontextmanager
from itertools import pairwise

import anyio
import attrs

from actorkit import Actor, handler, open_system


@attrs.define
class Tally:
    total: int = 0


class Counter(Actor[Tally]):
    @handler
    async def add(self, amount: int) -> int:
        self.scratchpad.total += amount
        return self.scratchpad.total


class Actorkit:
    @asynccontextmanager
    async def open(self):
        async with open_system() as self.system:
            yield

    async def spawn(self):
        return await self.system.spawn(Counter)

    async def tell_many(self, counter, count):
        for _ in range(count):
            await counter.tell(Counter.add, 1)

    def ask(self, counter, amount):
        return counter.ask(Counter.add, amount)


class Floor:
    """A hand-written actor on a bounded asyncio.Queue, with a future for each reply."""

    @asynccontextmanager
    async def open(self):
        self.tasks = []
        yield
        for task in self.tasks:
            task.cancel()
        await asyncio.wait(self.tasks)

    async def spawn(self):
        queue = asyncio.Queue(1024)
        self.tasks.append(asyncio.create_task(self.serve(queue)))
        return queue

    async def serve(self, queue):
        total = 0
        while True:
            amount, reply = await queue.get()
            total += amount
            if reply is not None:
                reply.set_result(total)

    async def tell_many(self, queue, count):
        for _ in range(count):
            await queue.put((1, None))

    async def ask(self, queue, amount):
        reply = asyncio.get_running_loop().create_future()
        await queue.put((amount, reply))
        return await reply


class PlainAnyio:
    """A task on a memory object stream, with an event for each reply."""

    @asynccontextmanager
    async def open(self):
        self.streams = []
        async with anyio.create_task_group() as self.tasks:
            yield
            for stream in self.streams:
                stream.close()

    async def spawn(self):
        send, receive = anyio.create_memory_object_stream(1024)
        self.streams.append(send)
        self.tasks.start_soon(self.serve, receive)
        return send

    async def serve(self, receive):
        total = 0
        with receive:
            async for amount, reply in receive:
                total += amount
                if reply is not None:
                    reply.append(total)
                    reply[0].set()

    async def tell_many(self, send, count):
        for _ in range(count):
            await send.send((1, None))

    async def ask(self, send, amount):
        reply = [anyio.Event()]
        await send.send((amount, reply))
        await reply[0].wait()
        return reply[1]


def check(got, expected):
    if got != expected:
        raise AssertionError(f"the counter reads {got}, not {expected}")


async def tell(contestant, count):
    async with contestant.open():
        counter = await contestant.spawn()
        began = time.perf_counter()
        await contestant.tell_many(counter, count)
        check(await contestant.ask(counter, 0), count)
        return {"rate": count / (time.perf_counter() - began)}


async def ask(contestant, count):
    async with contestant.open():
        counter = await contestant.spawn()
        stamps = [time.perf_counter()]
        for _ in range(count):
            total = await contestant.ask(counter, 1)
            stamps.append(time.perf_counter())
        check(total, count)
    times = sorted(after - before for before, after in pairwise(stamps))
    return {
        "rate": count / (stamps[-1] - stamps[0]),
        "p50": times[count // 2],
        "p99": times[count * 99 // 100],
    }


async def _spawn_and_ask(contestant, count):
    counters = [await contestant.spawn() for _ in range(count)]
    for counter in counters:
        check(await contestant.ask(counter, 1), 1)
    return counters


async def spawn(contestant, count):
    began = time.perf_counter()
    async with contestant.open():
        await _spawn_and_ask(contestant, count)
        rate = count / (time.perf_counter() - began)
    return {"rate": rate, "seconds_with_stop": time.perf_counter() - began}


async def memory(contestant, count):
    """Python's allocations for each live actor. A thread's stack is not among them."""
    async with contestant.open():
        gc.collect()
        tracemalloc.start()
        counters = await _spawn_and_ask(contestant, count)
        gc.collect()
        used = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    return {"bytes": used / len(counters)}
