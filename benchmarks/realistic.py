"""Workloads that look like real programs, each with a twin that is written by hand.

A message passes a record, and the scratchpad has containers. A twin does the same job on
`asyncio.Queue`, with no copies, checkpoints, timeouts or trace. Each workload checks its own
result, and returns the CPU time of the whole process, which includes the store's thread.
"""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from time import perf_counter, process_time

import anyio
import attrs

from actorkit import (
    Actor,
    Done,
    Log,
    Pipeline,
    Ref,
    System,
    gather,
    handler,
    open_system,
    query,
    tool,
)
from actorkit.agents import Agent, Request, ScriptedModel, ToolCall
from actorkit.trace import open_trace
from durable import kilobyte
from workloads import Figures, check

RING_SIZE = 100
WORKERS = 4
KEYS = [f"key-{number}" for number in range(10)]


@attrs.define
class Order:
    number: int
    items: list[str]


@attrs.define
class Account:
    orders: int = 0
    recent: list[str] = attrs.Factory(lambda: list(KEYS))
    totals: dict[str, int] = attrs.Factory(lambda: dict.fromkeys(KEYS, 0))
    history: Log[str] = attrs.Factory(Log)


def new_order(number: int) -> Order:
    return Order(number, [f"item-{number}", "gift wrap"])


def book(account: Account, order: Order) -> int:
    account.orders += 1
    account.recent[order.number % 10] = order.items[0]
    account.totals[KEYS[order.number % 10]] += 1
    return account.orders


@tool
async def do_nothing() -> None:
    pass


class Clerk(Actor[Account]):
    @handler
    async def place(self, order: Order) -> int:
        return book(self.scratchpad, order)

    @handler
    async def place_with_receipt(self, order: Order) -> int:
        self.scratchpad.history.append(kilobyte())
        return book(self.scratchpad, order)

    @handler
    async def call_three_tools(self) -> int:
        for _ in range(3):
            await do_nothing()
        self.scratchpad.orders += 1
        return self.scratchpad.orders

    @query
    def receipts(self) -> int:
        return len(self.scratchpad.history)


@asynccontextmanager
async def new_system(with_store: bool) -> AsyncIterator[System]:
    with tempfile.TemporaryDirectory() as folder:
        async with open_system(store=Path(folder, "store.db") if with_store else None) as system:
            yield system


async def finish_trace(system: System, with_store: bool) -> None:
    """Write the last of the trace, so that its cost is within the measured time."""
    if with_store:
        async with open_trace(system):
            pass


async def asks(count: int, with_store: bool = False) -> Figures:
    async with new_system(with_store) as system:
        clerk = await system.spawn(Clerk)
        began = process_time()
        for number in range(count):
            total = await clerk.ask(Clerk.place, new_order(number))
        await finish_trace(system, with_store)
        check(total, count)
        return {"cpu": process_time() - began}


async def asks_twin(count: int) -> Figures:
    queue = asyncio.Queue(1024)

    async def serve() -> None:
        account = Account(history=[])
        while True:
            order, reply = await queue.get()
            reply.set_result(book(account, order))

    server = asyncio.create_task(serve())
    began = process_time()
    for number in range(count):
        reply = asyncio.get_running_loop().create_future()
        await queue.put((new_order(number), reply))
        total = await reply
    check(total, count)
    server.cancel()
    return {"cpu": process_time() - began}


async def tool_calls(count: int, with_store: bool = False) -> Figures:
    async with new_system(with_store) as system:
        clerk = await system.spawn(Clerk)
        began = process_time()
        for _ in range(count):
            total = await clerk.ask(Clerk.call_three_tools)
        await finish_trace(system, with_store)
        check(total, count)
        return {"cpu": process_time() - began}


class Relay(Actor[int]):
    def __init__(self, ring: list[Ref["Relay"]], position: int, finished: anyio.Event) -> None:
        self.ring, self.following, self.finished = ring, (position + 1) % RING_SIZE, finished

    @handler
    async def pass_on(self, hops_left: int) -> None:
        self.scratchpad += 1
        if hops_left:
            await self.ring[self.following].tell(Relay.pass_on, hops_left - 1)
        else:
            self.finished.set()

    @handler
    async def visits(self) -> int:
        return self.scratchpad


async def ring(hops: int) -> Figures:
    relays, finished = [], anyio.Event()
    async with open_system() as system:
        for position in range(RING_SIZE):
            relays.append(await system.spawn(partial(Relay, relays, position, finished)))
        began = process_time()
        await relays[0].tell(Relay.pass_on, hops)
        await finished.wait()
        cpu = process_time() - began
        check(sum([await relay.ask(Relay.visits) for relay in relays]), hops + 1)
    return {"cpu": cpu}


async def ring_twin(hops: int) -> Figures:
    queues, finished = [asyncio.Queue(1024) for _ in range(RING_SIZE)], asyncio.Event()
    visits = [0] * RING_SIZE

    async def relay(position: int) -> None:
        inbox, following = queues[position], queues[(position + 1) % RING_SIZE]
        while True:
            hops_left = await inbox.get()
            visits[position] += 1
            if hops_left:
                await following.put(hops_left - 1)
            else:
                finished.set()

    tasks = [asyncio.create_task(relay(position)) for position in range(RING_SIZE)]
    await asyncio.sleep(0)
    began = process_time()
    await queues[0].put(hops)
    await finished.wait()
    cpu = process_time() - began
    check(sum(visits), hops + 1)
    for task in tasks:
        task.cancel()
    return {"cpu": cpu}


async def unchanged(number: int) -> int:
    return number


async def pipeline(count: int) -> Figures:
    stages = Pipeline(unchanged, workers=WORKERS).then(unchanged, workers=WORKERS)
    async with open_system() as system:
        total, began = 0, process_time()
        async with stages.run(system, range(count)) as results:
            async for result in results:
                assert isinstance(result, Done)
                total += result.value
        check(total, sum(range(count)))
        return {"cpu": process_time() - began}


async def pipeline_twin(count: int) -> Figures:
    """Each queue holds two items for each worker, as a stage's buffer does by default."""
    first, second, results = (asyncio.Queue(2 * WORKERS) for _ in range(3))

    async def feed() -> None:
        for number in range(count):
            await first.put(number)

    async def work(source: asyncio.Queue, sink: asyncio.Queue) -> None:
        while True:
            await sink.put(await unchanged(await source.get()))

    total, began = 0, process_time()
    jobs = [feed(), *(work(*pair) for pair in [(first, second), (second, results)] * WORKERS)]
    tasks = [asyncio.create_task(job) for job in jobs]
    for _ in range(count):
        total += await results.get()
    for task in tasks:
        task.cancel()
    check(total, sum(range(count)))
    return {"cpu": process_time() - began}


async def durable_asks(path: Path, agents: int, steps: int, history: bool = True) -> float:
    """A contestant for `durable.measure`. Each ask has an id, and appends a kilobyte."""

    async def drive(clerk: Ref[Clerk]) -> None:
        for step in range(steps):
            with_id = clerk.options(message_id=f"order-{step}")
            check(await with_id.ask(Clerk.place_with_receipt, new_order(step)), step + 1)

    async def spawn_all(system: System) -> list[Ref[Clerk]]:
        return [await system.spawn(Clerk, name=f"{n}", durable=True) for n in range(agents)]

    async with open_system(store=path) as system:
        clerks = await spawn_all(system)
        began = perf_counter()
        await gather(*(partial(drive, clerk) for clerk in clerks))
        await finish_trace(system, with_store=True)
        seconds = perf_counter() - began
    async with open_system(store=path) as system:
        for clerk in await spawn_all(system):
            check(await clerk.ask(Clerk.receipts), steps)
    return seconds


async def look_up(key: str) -> str:
    """Look up a key."""
    return f"The value of {key} is {kilobyte()[:200]}."


def chat_agent() -> Agent:
    """In each run, the model calls one tool and then answers."""

    def script(request: Request) -> object:
        if not request.tools:
            return "A summary of the conversation so far."
        if request.messages[-1].role == "user":
            return ToolCall("look_up", {"key": request.messages[-1].text})
        return f"I found it. {kilobyte()[:200]}"

    return Agent(ScriptedModel(script), instructions="Answer briefly.", tools=[look_up])


async def converse(agent: Ref[Agent], runs: int) -> None:
    for number in range(runs):
        check((await agent.ask(Agent.run, f"What is item {number}?")).steps, 2)


async def conversation(runs: int) -> Figures:
    async with new_system(with_store=True) as system:
        agent = await system.spawn(chat_agent, name="chat", durable=True)
        began = process_time()
        await converse(agent, runs)
        await finish_trace(system, with_store=True)
        return {"cpu": process_time() - began}
