"""One counter for each contestant. Each has its `tell` loop in its own API, with no adapter."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Protocol

import anyio
import attrs
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream

from actorkit import Actor, Ref, handler, open_system


class Contestant(Protocol):
    def open(self) -> AbstractAsyncContextManager[None]: ...
    async def spawn(self) -> Any: ...
    async def tell_many(self, counter: Any, count: int) -> None: ...
    def ask(self, counter: Any, amount: int) -> Awaitable[int]: ...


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
    async def open(self) -> AsyncIterator[None]:
        async with open_system() as self.system:
            yield

    async def spawn(self) -> Ref[Counter]:
        return await self.system.spawn(Counter)

    async def tell_many(self, counter: Ref[Counter], count: int) -> None:
        for _ in range(count):
            await counter.tell(Counter.add, 1)

    def ask(self, counter: Ref[Counter], amount: int) -> Awaitable[int]:
        return counter.ask(Counter.add, amount)


class Floor:
    """A hand-written actor on a bounded asyncio.Queue, with a future for each reply."""

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        self.tasks = []
        yield
        for task in self.tasks:
            task.cancel()
        await asyncio.wait(self.tasks)

    async def spawn(self) -> asyncio.Queue[Any]:
        queue: asyncio.Queue[Any] = asyncio.Queue(1024)
        self.tasks.append(asyncio.create_task(self.serve(queue)))
        return queue

    async def serve(self, queue: asyncio.Queue[Any]) -> None:
        total = 0
        while True:
            amount, reply = await queue.get()
            total += amount
            if reply is not None:
                reply.set_result(total)

    async def tell_many(self, queue: asyncio.Queue[Any], count: int) -> None:
        for _ in range(count):
            await queue.put((1, None))

    async def ask(self, queue: asyncio.Queue[Any], amount: int) -> int:
        reply = asyncio.get_running_loop().create_future()
        await queue.put((amount, reply))
        return await reply


class PlainAnyio:
    """A task on a memory object stream, with an event for each reply."""

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        self.streams = []
        async with anyio.create_task_group() as self.tasks:
            yield
            for stream in self.streams:
                stream.close()

    async def spawn(self) -> MemoryObjectSendStream[Any]:
        send, receive = anyio.create_memory_object_stream(1024)
        self.streams.append(send)
        self.tasks.start_soon(self.serve, receive)
        return send

    async def serve(self, receive: MemoryObjectReceiveStream[Any]) -> None:
        total = 0
        with receive:
            async for amount, reply in receive:
                total += amount
                if reply is not None:
                    reply.append(total)
                    reply[0].set()

    async def tell_many(self, send: MemoryObjectSendStream[Any], count: int) -> None:
        for _ in range(count):
            await send.send((1, None))

    async def ask(self, send: MemoryObjectSendStream[Any], amount: int) -> int:
        reply = [anyio.Event()]
        await send.send((amount, reply))
        await reply[0].wait()
        return reply[1]
