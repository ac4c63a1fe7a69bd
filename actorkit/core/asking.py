from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from ..waitgraph import Parked, WaitNode
from .message import Message

if TYPE_CHECKING:
    from .inbox import Inbox


class AwaitingActor(Parked):
    """A wait for a message to be handled."""

    __slots__ = ("inbox", "message")

    def __init__(self, wait_node: WaitNode, inbox: Inbox, message: Message) -> None:
        Parked.__init__(self, wait_node, inbox.waits)
        self.inbox = inbox
        self.message = message

    def blockers(self) -> Collection[WaitNode]:
        taker = self.message.taker
        return self.inbox.wait_nodes() if taker is None else (taker.wait_node,)

    def describe(self) -> str:
        verb = "reads the stream" if self.message.handler.kind == "stream" else "asks"
        return f"{verb} {self.inbox.path}.{self.message.handler.name}"


class Asking(AwaitingActor):
    """An `ask`: both the asker's wait and the message's reply."""

    __slots__ = ()

    told = False
    succeed = Parked.wake
    abandoned = Parked.is_over
