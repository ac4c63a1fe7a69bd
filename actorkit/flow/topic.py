"""Publish and subscribe between actors, on one node or across a cluster."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, Generic, TypedDict, TypeVar

from anyio.lowlevel import checkpoint

from mailboxes import MailboxFull

from ..base import ActorStopped, Deadlock, stored_as
from ..codec import Json
from ..core import (
    LOCAL_ROUTE,
    ActorMessage,
    Inbox,
    Method,
    Ref,
    current_runtime,
    has_shallow_type,
    is_recorded,
    noted,
    router_of,
)
from ..durable import cluster_of, storage_for
from ..journal import RESEND_PREFIX, current_journal
from .branches import gather

A = TypeVar("A")
E = TypeVar("E")

_Subscription = tuple[Ref[object], Callable[..., Awaitable[object]]]


class _Broadcast(TypedDict):
    """An event for the other nodes. `told` has the paths and methods that the publisher tells."""

    id: str
    told: list[list[str]]
    event: Json


class Topic(Generic[E]):
    """Sends each published event to every subscribed actor. Each actor gets its own copy.

    A subscriber whose mailbox is full follows its own overflow policy, and does not delay the event
    for other subscribers. With `"wait"`, the publisher waits after the other subscribers have the
    event. With another policy, the lost event becomes a dead letter.

    Args:
        type: The type of the events.
        name: The name in errors. In a cluster, a named topic reaches the subscribers of all nodes.
    """

    def __init__(self, type: type[E], *, name: str | None = None) -> None:
        self.name = name or getattr(type, "__name__", str(type))
        self._type, self._is_named = type, name is not None
        self._subscriptions: dict[_Subscription, Inbox | None] = {}
        """The inbox is None for a remote actor or a family member.

        A member stays subscribed while it is passivated, when it has no inbox.
        """
        self._prune_at = 64

    def __repr__(self) -> str:
        return f"<Topic {self.name}: {len(self._subscriptions)} subscriptions>"

    def subscribe(self, ref: Ref[A], method: Callable[[A, E], Awaitable[object]]) -> None:
        """Send each later event to an actor. Subscribing again changes nothing.

        The subscription survives the actor's restarts, and ends when the actor stops.

        Args:
            ref: The actor.
            method: A `@handler` of the actor's class that takes the event as its one argument.

        Raises:
            ActorStopped: No actor has the ref's path.
            TypeError: `method` is not such a handler.
        """
        inbox = None
        if (cluster := cluster_of(ref._runtime)) is not None and self._is_named:
            cluster.listen(self.name, self._receive_broadcast)
        if not ref._router.activator.manages(ref.path) and ref._route is LOCAL_ROUTE:
            # Making a message now rejects an invalid method before the first event.
            inbox, _ = _make_message(ref, method, None)
        if len(self._subscriptions) >= self._prune_at:
            self._prune()
            self._prune_at = 2 * len(self._subscriptions) + 64
        self._subscriptions[ref, method] = inbox

    def unsubscribe(self, ref: Ref[Any]) -> None:
        """Remove all of an actor's subscriptions to this topic.

        Args:
            ref: The actor. If it has no subscription, nothing happens.
        """
        self._subscriptions = {
            key: inbox for key, inbox in self._subscriptions.items() if key[0] != ref
        }

    async def publish(self, event: E) -> None:
        """Send the event, and return once every mailbox has accepted, dropped or refused it.

        If the call is cancelled while it waits for room, only the full subscribers miss the event.

        Args:
            event: A value of the topic's type. Each subscriber is told a copy.

        Raises:
            TypeError: The event does not have the topic's type.
            Deadlock: A full subscriber is waiting, directly or not, for the caller.
        """
        if not has_shallow_type(event, self._type):
            raise TypeError(f"the topic {self.name} cannot carry a {type(event).__name__}")
        await checkpoint()
        self._prune()
        runtime = current_runtime.get()
        if runtime is None or (cluster := cluster_of(runtime)) is None or not self._is_named:
            return await self._tell_all(event, None, ())
        id = noted("an event's id", f"{RESEND_PREFIX}{runtime.random.getrandbits(96):024x}")
        told = [
            [ref.path, method.__name__]
            for ref, method in self._subscriptions
            if router_of(runtime).route_to(ref.path) is not LOCAL_ROUTE
        ]
        data: _Broadcast = {
            "id": id,
            "told": told,
            "event": storage_for(runtime, "").codec.encode(event, self._type, self.name),
        }
        if (journal := current_journal()) is None or not journal.was_done_in_earlier_run(
            f"publish {self.name}"
        ):
            if journal is not None:
                await journal.flush()
            cluster.broadcast(self.name, data)
        await self._tell_all(event, id, ())

    async def _receive_broadcast(self, data: _Broadcast) -> None:
        runtime = current_runtime.get()
        assert runtime is not None
        self._prune()
        event = storage_for(runtime, "").codec.decode(data["event"], self._type, self.name)
        await self._tell_all(event, str(data["id"]), data["told"])

    async def _tell_all(self, event: E, id: str | None, told: Sequence[list[str]]) -> None:
        """Several nodes may have subscribed the same durable actor, so `id` removes duplicates."""
        slow_sends: list[Callable[[], Awaitable[Exception | None]]] = []
        for (ref, method), cached_inbox in self._subscriptions.items():
            if id is not None:
                if ref._runtime is not current_runtime.get() or [ref.path, method.__name__] in told:
                    continue
                if ref._is_placed():
                    ref = ref.options(message_id=f"{id} {method.__name__}")
            if cached_inbox is None or cached_inbox.durable or is_recorded():
                slow_sends.append(partial(_tell_through_ref, ref, method, event))
                continue
            inbox, message = _make_message(ref, method, event)
            try:
                if not inbox.send_nowait(message):
                    slow_sends.append(partial(_send_when_room, inbox, message))
            except MailboxFull as error:
                inbox.undeliverable(message, error.with_traceback(None))
        if slow_sends:
            for failure in await gather(*slow_sends):
                if failure is not None:
                    raise failure

    def _prune(self) -> None:
        self._subscriptions = {
            (ref, method): inbox
            for (ref, method), inbox in self._subscriptions.items()
            if (ref._router.is_known(ref.path) if inbox is None else not inbox.closed)
        }


def _make_message(ref: Ref[object], method: Method, event: object) -> tuple[Inbox, ActorMessage]:
    inbox = ref._find()
    return inbox, inbox.make_message("handler", method, (event,), {}, ref._options)


@stored_as("_send_when_there_is_room")
async def _send_when_room(inbox: Inbox, message: ActorMessage) -> Deadlock | None:
    """Return the error, since raising it would cancel the sends to other slow subscribers."""
    try:
        await inbox.send(message)
    except (ActorStopped, Deadlock) as error:
        inbox.undeliverable(message, error)
        return error if isinstance(error, Deadlock) else None
    return None


@stored_as("_tell_in_its_own_time")
async def _tell_through_ref(
    ref: Ref[Any], method: Callable[..., Awaitable[object]], event: object
) -> Exception | None:
    try:
        await ref.tell(method, event)
    except Exception as error:
        if not isinstance(error, MailboxFull | ActorStopped):
            return error
        if (inbox := ref._runtime.inboxes.get(ref.path)) is not None:
            message = inbox.make_message("handler", method, (event,), {}, ref._options)
            ref._runtime.add_dead_letter(
                ref.path, message, error.with_traceback(None), logged=False
            )
    return None
