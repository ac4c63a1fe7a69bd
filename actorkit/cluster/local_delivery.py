"""Delivers to the actors that this node holds, for local and remote senders alike."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

import anyio

from mailboxes import MailboxFull

from ..base import ActorCrashed, ActorStopped, DataError, Exit, StoreError, stored_as
from ..core import LOCAL_ROUTE, Inbox, Ref, Runtime, join_node, stop_node
from ..durable import Eraser, Purger, Subject
from .envelopes import MessageRequest
from .outbox import Outbox, activate_inbox
from .placement import TICK, Placement
from .units import group_of, top_actor_of

T = TypeVar("T")

# The caller notices a move by itself. This check only frees the old node of the call.
_MOVE_CHECK_SECONDS = 30


@stored_as("actorkit.cluster.home.Moved")
class Moved(Exception):
    """This node does not have the actor, or no longer has it."""


class LocalDelivery:
    def __init__(self, runtime: Runtime, placement: Placement, outbox: Outbox) -> None:
        self._runtime, self._placement, self._outbox = runtime, placement, outbox

    def holds(self, unit: str) -> bool:
        return self._placement.owner_of(unit) == self._placement.membership.name

    def may_overtake_tells(self, request: MessageRequest) -> bool:
        """Whether the sender or this node knows of a tell that may still be in the outbox."""
        return not request.query and (
            request.after_tells or self._outbox.is_delivering(request.path)
        )

    async def with_inbox(
        self,
        unit: str | None,
        path: str,
        work: Callable[[Inbox], Awaitable[T]],
        *,
        outbox_first: bool,
    ) -> T:
        """Call `work` with the inbox of an actor, or of a pool if `unit` is None.

        Use `outbox_first` if the outbox may hold earlier tells from the same sender.
        """
        if unit is None:
            return await work(self._runtime.find(path))
        if not self.holds(unit):
            raise Moved
        fence = self._placement.held[unit]
        try:
            if outbox_first:
                await self._outbox.deliver(unit, path)
            if (inbox := await activate_inbox(self._placement, self._runtime, unit, path)) is None:
                raise self._runtime.absent(path)
            return await work(inbox)
        except (ActorStopped, ActorCrashed, StoreError):
            if self._placement.held.get(unit) != fence or self._runtime.root.terminating:
                raise Moved from None
            raise

    async def run_command(
        self, unit: str | None, path: str, verb: str, argument: str | None
    ) -> bool | None:
        """Carry out an `CommandRequest`. Only an interrupt has a result."""
        if unit is None or not isinstance(argument, str | None):
            raise DataError(f"{path} takes no such order")
        if verb == "interrupt":
            if argument is not None and self.holds(unit):  # The message may be in the outbox.
                with anyio.move_on_after(4 * TICK), suppress(MailboxFull, ActorStopped):
                    await self._outbox.deliver(unit, path)
            return await self.with_inbox(
                unit, path, lambda inbox: inbox.interrupt(argument), outbox_first=False
            )
        if not self.holds(unit):
            raise Moved
        inbox, fence = self._runtime.inboxes.get(path), self._placement.held[unit]
        if verb == "erase":
            await self._runtime.service(Eraser).erase_here(path)
        elif verb == "purge" and (subject := Subject.from_text(argument or "")).path == path:
            await self._runtime.service(Purger).purge_here(subject)
        elif verb not in ("stop", "join"):
            raise DataError(f"{path} takes no such order")
        elif inbox is not None:
            await (stop_node if verb == "stop" else join_node)(inbox.node)
            if verb == "join" and self._has_moved(unit, fence):
                raise Moved
        return None

    @asynccontextmanager
    async def watching(
        self, unit: str | None, path: str
    ) -> AsyncIterator[Callable[[], Awaitable[Exit]]]:
        """Watch an actor of this node. The function that this gives waits for the exit."""
        if unit is None:
            raise DataError(f"{path} is a pool across nodes, which cannot be watched")
        if (group := self._placement.groups.get(group_of(unit))) is not None:
            await group.wait_until_ready()
        if top_actor_of(path, unit) != path and self.holds(unit):  # Its parent may spawn it again.
            with suppress(ActorStopped):
                await activate_inbox(self._placement, self._runtime, unit, path)
        if not self.holds(unit):
            raise Moved
        exits, has_ended = list[Exit](), anyio.Event()

        def on_exit(exit: Exit) -> None:
            exits.append(exit)
            has_ended.set()

        async def wait_for_exit() -> Exit:
            while not exits:
                if unit not in self._placement.held:
                    raise Moved
                with anyio.move_on_after(_MOVE_CHECK_SECONDS):
                    await has_ended.wait()
            return exits[0]

        unsubscribe = await LOCAL_ROUTE.watch(Ref(self._runtime, path), on_exit)
        try:
            yield wait_for_exit
        finally:
            unsubscribe()

    def _has_moved(self, unit: str, fence: int) -> bool:
        # A single actor that has stopped permanently gives up its unit too, and its group with it.
        return self._placement.held.get(unit) != fence and group_of(unit) in self._placement.groups
