"""The same counter in other frameworks."""

import os
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import count as counting
from typing import Any

import pykka
from autogen_core import (
    AgentId,
    DefaultTopicId,
    MessageContext,
    RoutedAgent,
    SingleThreadedAgentRuntime,
    TypeSubscription,
    message_handler,
)


class PykkaCounter(pykka.ThreadingActor):
    total = 0

    def on_receive(self, message: int) -> int:
        self.total += message
        return self.total


class Pykka:
    """Its calls block, which costs nothing here: no other task shares the event loop."""

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        yield
        pykka.ActorRegistry.stop_all()

    async def spawn(self) -> Any:
        return PykkaCounter.start()

    async def tell_many(self, counter: Any, count: int) -> None:
        for _ in range(count):
            counter.tell(1)

    async def ask(self, counter: Any, amount: int) -> int:
        return counter.ask(amount)


@dataclass
class Add:
    amount: int


class AutogenCounter(RoutedAgent):
    def __init__(self) -> None:
        super().__init__("a counter")
        self.total = 0

    @message_handler
    async def add(self, message: Add, ctx: MessageContext) -> int:
        self.total += message.amount
        return self.total


class Autogen:
    """It has no tell, so that is a publication with one subscriber. Agents start on first use."""

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        os.environ["AUTOGEN_DISABLE_RUNTIME_TRACING"] = "true"
        self.keys = counting()
        self.runtime = SingleThreadedAgentRuntime()
        await AutogenCounter.register(self.runtime, "counter", AutogenCounter)
        await self.runtime.add_subscription(TypeSubscription("default", "counter"))
        self.runtime.start()
        yield
        await self.runtime.stop_when_idle()

    async def spawn(self) -> AgentId:
        return AgentId("counter", str(next(self.keys)))

    async def tell_many(self, counter: AgentId, count: int) -> None:
        topic = DefaultTopicId(source=counter.key)
        for _ in range(count):
            await self.runtime.publish_message(Add(1), topic)
        await self.runtime.stop_when_idle()  # An ask could otherwise overtake the publications.
        self.runtime.start()

    def ask(self, counter: AgentId, amount: int) -> Awaitable[int]:
        return self.runtime.send_message(Add(amount), counter)
