"""The longest time for which large state keeps the event loop from running another task.

A bystander sleeps for a millisecond again and again, and notes its longest wait. Pauses of the
garbage collector count too. Only the preparation of each workload is outside the measurement.
"""

import gc
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from time import perf_counter

import anyio
import attrs

from actorkit import Actor, DataError, Ref, System, Table, handler, open_system, query
from actorkit.agents import Agent
from realistic import Order, chat_agent, converse, finish_trace, new_order, new_system
from workloads import Figures, check

DAY = 86_400


@asynccontextmanager
async def bystander() -> AsyncIterator[Figures]:
    """`stall` is the longest wait, and `own` is the longest if garbage collection is left out."""
    figures, collecting, collection_began = {"stall": 0.0, "own": 0.0}, 0.0, 0.0

    def time_collection(phase: str, details: object) -> None:
        nonlocal collecting, collection_began
        if phase == "start":
            collection_began = perf_counter()
        else:
            collecting += perf_counter() - collection_began

    async def watch() -> None:
        nonlocal collecting
        while "seconds" not in figures:
            before, collecting = perf_counter(), 0.0
            await anyio.sleep(0.001)
            waited = perf_counter() - before
            figures["stall"] = max(figures["stall"], waited)
            figures["own"] = max(figures["own"], waited - collecting)

    gc.collect()
    gc.callbacks.append(time_collection)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(watch)
        await anyio.sleep(0.01)
        began = perf_counter()
        yield figures
        figures["seconds"] = perf_counter() - began
    gc.callbacks.remove(time_collection)


@attrs.define
class Stock:
    orders: Table[int, Order] = attrs.Factory(Table)
    handled: int = 0


class Warehouse(Actor[Stock]):
    @handler
    async def fill(self, start: int, stop: int) -> None:
        self.scratchpad.orders.update((key, new_order(key)) for key in range(start, stop))

    @handler
    async def touch(self, key: int) -> int:
        self.scratchpad.orders[key].number += 1
        return len(self.scratchpad.orders)

    @handler
    async def touch_all(self) -> None:
        """The handler lets other tasks run, so that any stall is in the commit."""
        orders = self.scratchpad.orders
        for key in range(len(orders)):
            orders[key].number += 1
            if key % 1000 == 0:
                await anyio.sleep(0.001)

    @handler
    async def handle(self, order: Order) -> int:
        self.scratchpad.handled += 1
        return self.scratchpad.handled

    @handler
    async def accept(self, value: list[float] | list[dict[str, int]]) -> None:
        pass

    @query
    def handled(self) -> int:
        return self.scratchpad.handled


class ClosedWarehouse(Warehouse):
    @handler
    async def handle(self, order: Order) -> int:
        await anyio.sleep_forever()


async def fill(warehouse: Ref[Warehouse], size: int) -> None:
    for start in range(0, size, 1000):
        await warehouse.ask(Warehouse.fill, start, min(start + 1000, size))


async def traced_table(size: int, turns: int = 5_000) -> Figures:
    async with new_system(with_store=True) as system:
        warehouse = await system.spawn(Warehouse)
        await fill(warehouse, size)
        await finish_trace(system, with_store=True)
        async with bystander() as figures:
            for turn in range(turns):
                check(await warehouse.ask(Warehouse.touch, turn * 7919 % size), size)
            await finish_trace(system, with_store=True)
    return figures


Step = Callable[[System], Awaitable[None]]


async def after_restart(prepare: Step, resume: Step) -> Figures:
    """Measure a second opening of the store, from before it opens until it has closed."""
    with tempfile.TemporaryDirectory() as folder:
        async with open_system(store=Path(folder, "store.db"), drain=0) as system:
            await prepare(system)
        del system
        async with bystander() as figures:
            async with open_system(store=Path(folder, "store.db")) as system:
                await resume(system)
    return figures


async def spawn_warehouse(system: System, cls: type = Warehouse, **options) -> Ref[Warehouse]:
    return await system.spawn(cls, name="warehouse", durable=True, **options)


async def durable_table(size: int) -> Figures:
    async def prepare(system: System) -> None:
        await fill(await spawn_warehouse(system), size)

    async def resume(system: System) -> None:
        warehouse = await spawn_warehouse(system)
        check(await warehouse.ask(Warehouse.touch, size - 1), size)

    return await after_restart(prepare, resume)


async def touched_table(size: int, durable: bool = False) -> Figures:
    async with new_system(with_store=durable) as system:
        warehouse = await system.spawn(Warehouse, name="warehouse", durable=durable)
        await fill(warehouse, size)
        await finish_trace(system, with_store=durable)
        async with bystander() as figures:
            for _ in range(4):  # The last turns also delete the entries that the first ones wrote.
                await warehouse.ask(Warehouse.touch_all)
    return figures


class DictWarehouse(Actor[dict[int, Order]]):
    def __init__(self, orders: dict[int, Order]) -> None:
        self.scratchpad = orders

    @handler(raises=KeyError)
    async def touch(self, key: int) -> None:
        self.scratchpad[key].number += 1

    @query
    def size(self) -> int:
        return len(self.scratchpad)


async def use_dict(system: System, orders: dict[int, Order], size: int, durable: bool) -> None:
    """Spawn the actor, and have it commit, roll back and answer a query."""
    factory = partial(DictWarehouse, orders)
    warehouse = await system.spawn(factory, name="warehouse", durable=durable, startup=60)
    for key in 0, 1, 2, 3, -1:
        with suppress(KeyError):
            await warehouse.ask(DictWarehouse.touch, key)
    check(await warehouse.ask(DictWarehouse.size), size)


async def plain_dict(size: int) -> Figures:
    orders = {key: new_order(key) for key in range(size)}
    async with open_system() as system, bystander() as figures:
        await use_dict(system, orders, size, durable=False)
    return figures


async def durable_dict(size: int) -> Figures:
    async def prepare(system: System) -> None:
        await use_dict(system, {key: new_order(key) for key in range(size)}, size, durable=True)

    return await after_restart(prepare, partial(use_dict, orders={}, size=size, durable=True))


async def send_concurrently(count: int, send: Callable[[int], Awaitable[None]]) -> None:
    numbers = iter(range(count))

    async def sender() -> None:
        for number in numbers:
            await send(number)

    async with anyio.create_task_group() as tasks:
        for _ in range(100):
            tasks.start_soon(sender)


async def timers(count: int) -> Figures:
    async def prepare(system: System) -> None:
        warehouse = await spawn_warehouse(system)

        async def set_timer(number: int) -> None:
            timer = warehouse.options(timer=f"order-{number}", delay=DAY + number)
            await timer.tell(Warehouse.handle, new_order(number))

        await send_concurrently(count, set_timer)

    async def resume(system: System) -> None:
        warehouse = await spawn_warehouse(system)
        check(await warehouse.ask(Warehouse.handle, new_order(0)), 1)

    return await after_restart(prepare, resume)


async def backlog(count: int) -> Figures:
    async def prepare(system: System) -> None:
        closed = await spawn_warehouse(system, ClosedWarehouse, capacity=count)
        await send_concurrently(count, lambda n: closed.tell(Warehouse.handle, new_order(n)))

    async def resume(system: System) -> None:
        warehouse = await spawn_warehouse(system, capacity=count)
        check(await warehouse.ask(Warehouse.handle, new_order(0)), count + 1)

    return await after_restart(prepare, resume)


async def conversation(runs: int) -> Figures:
    async def spawn(system: System) -> Ref[Agent]:
        return await system.spawn(chat_agent, name="chat", durable=True)

    async def prepare(system: System) -> None:
        await converse(await spawn(system), runs)

    async def resume(system: System) -> None:
        await converse(await spawn(system), 1)

    return await after_restart(prepare, resume)


async def refusal(value: list[float] | list[dict[str, int]]) -> Figures:
    async with new_system(with_store=True) as system:
        warehouse = await spawn_warehouse(system)
        began = perf_counter()
        try:
            await warehouse.ask(Warehouse.accept, value)
        except DataError:
            return {"seconds": perf_counter() - began}
    raise AssertionError("the value was not refused")


async def refuse_floats(count: int) -> Figures:
    return await refusal([number / 7 for number in range(count)])


async def refuse_dicts(count: int) -> Figures:
    return await refusal([{"number": n, "quantity": n, "price": n} for n in range(count)])
