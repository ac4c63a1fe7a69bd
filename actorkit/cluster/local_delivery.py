"""Reaching an actor that this node has, whoever is asking."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

import anyio

from mailboxes import MailboxFull

from ..base import ActorCrashed, ActorStopped, DataError, StoreError, stored_as
from ..codec import Json
from ..core import Inbox, Message, PendingAsk, join_node, stop_node
from ..durable import Eraser, Purger, Storage, Subject
from ..waitgraph import current_wait_node
from .layout import group_of
from .outbox import Outbox, reach
from .placement import TICK, Placement

T = TypeVar("T")


@stored_as("actorkit.cluster.home.Moved")
class Moved(Exception):
    """This node does not have the actor, or not any more."""


class LocalDelivery:
    def __init__(self, storage: Storage, placement: Placement, outbox: Outbox) -> None:
        self._storage, self._runtime = storage, storage.runtime
        self._placement, self._outbox = placement, outbox

    def has(self, unit: str) -> bool:
        return self._placement.owner_of(unit) == self._placement.membership.name

    async def visit(
        self,
        unit: str | None,
        path: str,
        work: Callable[[Inbox], Awaitable[T]],
        *,
        outbox: bool = True,
    ) -> T:
        """The outbox is delivered first, since it may hold earlier tells from this sender."""
        if unit is None:
            return await work(self._runtime.find(path))
        if not self.has(unit):
            raise Moved
        fence = self._placement.held[unit]
        try:
            if outbox:
                await self._outbox.deliver(unit, path)
            if (inbox := await reach(self._placement, self._runtime, unit, path)) is None:
                raise self._runtime.absent(path)
            return await work(inbox)
        except (ActorStopped, ActorCrashed, StoreError):
            if self._placement.held.get(unit) != fence or self._runtime.root.terminating:
                raise Moved from None
            raise

    async def ask(self, inbox: Inbox, message: Message) -> Any:
        if message.handler.kind == "query":
            return await inbox.query(message)
        message.reply = asking = PendingAsk(current_wait_node(), inbox, message)
        await inbox.send(message)
        try:
            return await asking.park()
        except BaseException:
            asking.wake()
            inbox.asker_left(asking.message, asking.error)
            raise

    async def order(self, unit: str | None, path: str, verb: str, argument: Json) -> Json:
        if unit is None or not isinstance(argument, str | None):
            raise DataError(f"{path} takes no such order")
        if verb == "interrupt":
            if argument is not None and self.has(unit):  # That message may be in the outbox.
                with anyio.move_on_after(4 * TICK), suppress(MailboxFull, ActorStopped):
                    await self._outbox.deliver(unit, path)
            return await self.visit(
                unit, path, lambda inbox: inbox.interrupt(argument), outbox=False
            )
        if not self.has(unit):
            raise Moved
        inbox, fence = self._runtime.inboxes.get(path), self._placement.held[unit]
        if verb == "erase":
            await self._runtime.service(Eraser).erase_here(path)
        elif verb == "purge" and (subject := Subject.from_text(argument or "")).path == path:
            await self._storage.runtime.service(Purger).purge_here(subject)
        elif verb not in ("stop", "join"):
            raise DataError(f"{path} takes no such order")
        elif inbox is not None:
            await (stop_node if verb == "stop" else join_node)(inbox.node)
            if verb == "join" and self._has_moved(unit, fence):
                raise Moved
        return None

    def _has_moved(self, unit: str, fence: int) -> bool:
        """A single actor that has stopped for good gives up its unit, too."""
        return self._placement.held.get(unit) != fence and group_of(unit) in self._placement.groups
