"""Workloads that compare actorkit with itself at two sizes, or watch it under load."""

import gc
import sys
import time
from typing import Any

import anyio
import attrs
import psutil
from anyio.lowlevel import checkpoint

from actorkit import Actor, Done, Log, Pipeline, Table, handler, open_system
from contestants import Counter
from workloads import Figures, check


@attrs.define
class Archive:
    table: Table[int, list[int]] = attrs.Factory(Table)
    log: Log[list[int]] = attrs.Factory(Log)


class Archivist(Actor[Archive]):
    @handler
    async def fill(self, size: int) -> None:
        self.scratchpad.table.update((key, [0]) for key in range(size))
        self.scratchpad.log.extend([0] for _ in range(size))

    @handler
    async def touch(self, field: str, key: int) -> int:
        entry: list[int] = getattr(self.scratchpad, field)[key]
        entry[0] += 1
        return entry[0]


async def touch_one_entry(field: str, size: int, turns: int = 10_000) -> Figures:
    async with open_system() as system:
        archivist = await system.spawn(Archivist)
        await archivist.ask(Archivist.fill, size)
        gc.collect()
        began = time.perf_counter()
        for turn in range(turns):
            await archivist.tell(Archivist.touch, field, turn * 7919 % size)
        check(await archivist.ask(Archivist.touch, field, 0), 1 + -(-turns // size))
        return {"seconds": (time.perf_counter() - began) / turns}


async def long_pipeline(count: int) -> Figures:
    """Python's live memory blocks after the first tenth of the items, and at most afterwards."""

    async def double(number: int) -> int:
        return 2 * number

    samples, total, began = [], 0, time.perf_counter()
    pipeline: Pipeline[int, Any] = Pipeline(double, workers=8).then(double, workers=2)
    async with open_system() as system, pipeline.run(system, range(count), ordered=True) as results:
        async for result in results:
            assert isinstance(result, Done)
            total += result.value
            if (result.item + 1) % (count // 10) == 0:
                gc.collect()
                samples.append(sys.getallocatedblocks())
    check(total, 2 * count * (count - 1))
    return {"growth": max(samples) / samples[0], "rate": count / (time.perf_counter() - began)}


async def busy_sender(count: int) -> Figures:
    """The most messages, and the longest time, between two steps of a bystander."""
    sent, most, longest = 0, 0, 0.0

    async def bystander() -> None:
        nonlocal most, longest
        while sent < count:
            before, began = sent, time.perf_counter()
            await checkpoint()
            most, longest = max(most, sent - before), max(longest, time.perf_counter() - began)

    async with open_system() as system, anyio.create_task_group() as tasks:
        counter = await system.spawn(Counter, capacity=count)
        tasks.start_soon(bystander)
        while sent < count:
            await counter.tell(Counter.add, 1)
            sent += 1
        check(await counter.ask(Counter.add, 0), count)
    return {"messages": most, "seconds": longest}


async def fan_out_and_batch(count: int) -> Figures:
    """As `long_pipeline`, but each item becomes two values, which are then added up in batches."""
    samples, total, began = [], 0, time.perf_counter()
    pipeline = (
        Pipeline(abs).flat_map(lambda number: (number, number), workers=4).batch(50).then(sum)
    )
    async with open_system() as system, pipeline.run(system, range(count)) as results:
        async for result in results:
            assert isinstance(result, Done)
            total += result.value
            if results.progress.done >= (len(samples) + 1) * count // 10:
                gc.collect()
                samples.append(sys.getallocatedblocks())
    check(total, count * (count - 1))
    return {"growth": max(samples) / samples[0], "rate": count / (time.perf_counter() - began)}


class Gatekeeper(Actor[int]):
    @handler
    async def add(self) -> int:
        self.scratchpad += 1
        return self.scratchpad

    @handler(when=lambda self: self.scratchpad < 0)
    async def enter(self) -> None: ...

    @handler
    async def open(self) -> None:
        self.scratchpad = -1


async def turns_beside_held(held: int) -> Figures:
    async with open_system() as system:
        ref = await system.spawn(Gatekeeper)
        for _ in range(held):
            await ref.tell(Gatekeeper.enter)
        await ref.ask(Gatekeeper.add)
        began = time.perf_counter()
        for _ in range(20_000):
            await ref.tell(Gatekeeper.add)
        check(await ref.ask(Gatekeeper.add), 20_002)
        seconds = time.perf_counter() - began
        await ref.tell(Gatekeeper.open)
    return {"seconds": seconds}


async def start_and_stop(count: int) -> Figures:
    """The seconds to start and to stop idle actors, and the memory that the process gains."""
    gc.collect()
    memory_before, began = _resident_bytes(), time.perf_counter()
    async with open_system() as system:
        for _ in range(count):
            last = await system.spawn(Counter)
        check(await last.ask(Counter.add, 1), 1)
        started, memory = time.perf_counter(), _resident_bytes() - memory_before
    return {"start": started - began, "stop": time.perf_counter() - started, "bytes": memory}


def _resident_bytes() -> int:
    return psutil.Process().memory_info().rss
