"""A task's wait for an actor to handle a message, in a form that deadlock detection can follow."""

from __future__ import annotations

from collections.abc import Collection
from typing import Protocol

from ..waitgraph import Parked, WaitList, WaitNode, current_wait_node
from .conditions import HeldMessages
from .message import ActorMessage


class Recipient(Protocol):
    """What a waiting sender knows about the `Inbox` that has its message."""

    path: str
    waits: WaitList
    durable: bool
    held: HeldMessages | None

    def wait_nodes(self) -> Collection[WaitNode]: ...

    async def send(self, message: ActorMessage) -> None: ...

    async def query(self, message: ActorMessage) -> object: ...

    def withdraw(self, message: ActorMessage) -> None: ...

    def asker_left(self, message: ActorMessage, error: BaseException | None) -> None: ...


class AwaitingActor(Parked):
    """A wait for a reply, or for the next chunk of a stream."""

    __slots__ = ("inbox", "message")

    def __init__(self, wait_node: WaitNode, inbox: Recipient, message: ActorMessage) -> None:
        Parked.__init__(self, wait_node, inbox.waits)
        self.inbox = inbox
        self.message = message

    def blockers(self) -> Collection[WaitNode]:
        consumer = self.message.consumer
        return self.inbox.wait_nodes() if consumer is None else (consumer.wait_node,)

    def describe(self) -> str:
        verb = "reads the stream" if self.message.handler.kind == "stream" else "asks"
        handler, is_held = self.message.handler, self.message in (self.inbox.held or ())
        remark = f" (held by the condition at {handler.when})" if is_held else ""
        return f"{verb} {self.inbox.path}.{handler.name}{remark}"


class PendingAsk(AwaitingActor):
    """The wait of an `ask`. It is also the message's `ReplyTarget`, which saves an object."""

    __slots__ = ()
    told = False
    succeed = Parked.wake
    abandoned = Parked.is_over


async def ask_inbox(inbox: Recipient, message: ActorMessage) -> object:
    if message.handler.kind == "query":
        return await inbox.query(message)
    message.reply = asking = PendingAsk(current_wait_node(), inbox, message)
    await inbox.send(message)
    try:
        result = await asking.park()
    except BaseException:
        asking.wake()
        inbox.asker_left(asking.message, asking.error)
        raise
    del asking.message  # The two refer to each other, which only the collector could free.
    return result
