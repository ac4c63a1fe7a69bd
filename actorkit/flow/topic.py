from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

from anyio.lowlevel import checkpoint

from mailboxes import MailboxFull

from ..base import ActorStopped, Deadlock, stored_as
from ..core import (
    LOCAL_ROUTE,
    Inbox,
    Message,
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

_Subscription = tuple[Ref[Any], Callable[..., Any]]


class Topic(Generic[E]):
    """Tells each event of one type to every subscribed actor, each with its own copy.

    A full subscriber follows its own overflow policy, and does not keep the event from the others.
    """

    def __init__(self, type: type[E], *, name: str | None = None) -> None:
        self.name = name or getattr(type, "__name__", str(type))
        self._type, self._is_named = type, name is not None
        self._subscriptions: dict[_Subscription, Inbox | None] = {}
        """None for a family's member, whose subscription lasts while it sleeps."""
        self._prune_at = 64

    def __repr__(self) -> str:
        return f"<Topic {self.name}: {len(self._subscriptions)} subscriptions>"

    def subscribe(self, ref: Ref[A], method: Callable[[A, E], Awaitable[object]]) -> None:
        """Tell `method` of `ref` each event, until its actor stops. Twice is the same as once."""
        inbox = None
        if (cluster := cluster_of(ref._runtime)) is not None and self._is_named:
            cluster.listen(self.name, self._take_from_afar)
        if not ref._router.activator.manages(ref.path) and ref._route is LOCAL_ROUTE:
            inbox, _ = _compose(ref, method, None)  # Refuses a wrong method before the first event.
        if len(self._subscriptions) >= self._prune_at:
            self._prune()
            self._prune_at = 2 * len(self._subscriptions) + 64
        self._subscriptions[ref, method] = inbox

    def unsubscribe(self, ref: Ref[Any]) -> None:
        self._subscriptions = {
            key: inbox for key, inbox in self._subscriptions.items() if key[0] != ref
        }

    async def publish(self, event: E) -> None:
        """Return once every mailbox has the event, or has dropped or refused it.

        If this is cancelled while it waits for room, only the full subscribers miss the event.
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
        data = {
            "id": id,
            "told": told,
            "event": storage_for(runtime, "").codec.encode(event, self._type, self.name),
        }
        if (journal := current_journal()) is None or not journal.did_before(f"publish {self.name}"):
            if journal is not None:
                await journal.flush()
            cluster.broadcast(self.name, data)
        await self._tell_all(event, id, ())

    async def _take_from_afar(self, data: Any) -> None:
        runtime = current_runtime.get()
        assert runtime is not None
        self._prune()
        event = storage_for(runtime, "").codec.decode(data["event"], self._type, self.name)
        await self._tell_all(event, str(data["id"]), data["told"])

    async def _tell_all(self, event: E, id: str | None, told: Sequence[list[str]]) -> None:
        """Every node may have subscribed the same durable actor, which the `id` makes one."""
        waiting: list[Callable[[], Awaitable[Exception | None]]] = []
        for (ref, method), known in self._subscriptions.items():
            if id is not None:
                if ref._runtime is not current_runtime.get() or [ref.path, method.__name__] in told:
                    continue
                if ref._is_placed():
                    ref = ref.options(message_id=f"{id} {method.__name__}")
            if known is None or known.durable or is_recorded():
                waiting.append(partial(_tell_in_its_own_time, ref, method, event))
                continue
            inbox, message = _compose(ref, method, event)
            try:
                if not inbox.send_nowait(message):
                    waiting.append(partial(_send_when_there_is_room, inbox, message))
            except MailboxFull as error:
                inbox.undeliverable(message, error.with_traceback(None))
        if waiting:
            for failure in await gather(*waiting):
                if failure is not None:
                    raise failure

    def _prune(self) -> None:
        self._subscriptions = {
            (ref, method): inbox
            for (ref, method), inbox in self._subscriptions.items()
            if (ref._router.is_known(ref.path) if inbox is None else not inbox.closed)
        }


def _compose(ref: Ref[Any], method: object, event: object) -> tuple[Inbox, Message]:
    inbox = ref._find()
    return inbox, inbox.make_message("handler", method, (event,), {}, ref._options)


@stored_as("_send_when_there_is_room")
async def _send_when_there_is_room(inbox: Inbox, message: Message) -> Deadlock | None:
    """Raises nothing, which would cost the other slow subscribers their event."""
    try:
        await inbox.send(message)
    except (ActorStopped, Deadlock) as error:
        inbox.undeliverable(message, error)
        return error if isinstance(error, Deadlock) else None
    return None


@stored_as("_tell_in_its_own_time")
async def _tell_in_its_own_time(ref: Ref[Any], method: Any, event: object) -> Exception | None:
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
