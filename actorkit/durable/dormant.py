"""The compact form of a durable actor's delayed messages.

An actor may have 100,000 delayed messages. As ordinary objects, they would make every full run of
the garbage collector slow. A *dormant* message is one plain tuple that holds the message's JSON.
The collector stops visiting a plain tuple of atoms, although it always visits a `NamedTuple`.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Generic, NamedTuple, TypeVar

from ..base import Sliced
from ..codec import loads
from ..core import ActorMessage, Handler, Inbox, Origin, Snapshot
from .message_records import MessageRecord, message_or_failure_from, options_of

K = TypeVar("K", bound=Hashable)

_LEAST_DELAY = 1e-9
_FREED_IN_A_SLICE = 2000


class _Dormant(NamedTuple):
    """The names of a dormant message's fields. Only the plain tuple of the values is kept."""

    key: str
    text: str
    """The JSON of the `MessageRecord`."""
    handler_index: int
    # These attributes of the `ActorMessage` are not in its record.
    serial: int
    origin: tuple[object, ...] | None
    variables: Snapshot | None
    propagated: object


class Revived(NamedTuple):
    message: ActorMessage
    key: str
    record: MessageRecord
    has_invalid_arguments: bool


class DormantMessages(Generic[K]):
    """The dormant messages of one inbox, each under a *place* that the caller chooses."""

    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox
        self._tuples: dict[K, tuple[object, ...]] = {}
        self._handlers: list[Handler] = []
        """A tuple that held its handler would be visited by the garbage collector."""
        self.place_of_id: dict[str, K] = {}
        self.place_of_timer: dict[str, K] = {}

    def __len__(self) -> int:
        return len(self._tuples)

    def add(
        self, place: K, message: ActorMessage, key: str, record: MessageRecord, text: str
    ) -> None:
        if message.handler not in self._handlers:
            self._handlers.append(message.handler)
        self._tuples[place] = _Dormant(
            key=key,
            text=text,
            handler_index=self._handlers.index(message.handler),
            serial=message.serial,
            origin=None if message.origin is None else message.origin[:],
            variables=getattr(message, "variables", None),
            propagated=getattr(message, "propagated", None),
        )[:]
        if record.id is not None:
            self.place_of_id[record.id] = place
        if record.timer is not None:
            self.place_of_timer[record.timer] = place

    def revive(self, place: K) -> Revived:
        """Remove the message, and return it as an ordinary object."""
        dormant = _Dormant._make(self._tuples.pop(place))
        record, handler = self._record_and_handler(dormant)
        if record.id is not None:
            del self.place_of_id[record.id]
        if record.timer is not None:
            del self.place_of_timer[record.timer]
        message, is_invalid = message_or_failure_from(self._inbox, record, handler)
        # A delay marks the message as delayed, even if its time has come.
        message.options = options_of(record, max((record.due or 0) - record.time, _LEAST_DELAY))
        message.serial, message.propagated = dormant.serial, dormant.propagated
        message.origin = None if dormant.origin is None else Origin._make(dormant.origin)
        if dormant.variables is not None:
            message.variables = dormant.variables
        return Revived(message, dormant.key, record, is_invalid)

    def ticks(self) -> Iterator[tuple[str, MessageRecord, Handler]]:
        """Yield the name, the record and the handler of each timer. The ticks stay dormant."""
        for name, place in self.place_of_timer.items():
            yield name, *self._record_and_handler(_Dormant._make(self._tuples[place]))

    def clear(self) -> Sliced[None]:
        """Even freeing 100,000 messages takes too long for one piece."""
        for table in (self.place_of_id, self.place_of_timer, self._tuples):
            while table:
                for _ in range(min(len(table), _FREED_IN_A_SLICE)):
                    table.popitem()
                yield

    def _record_and_handler(self, dormant: _Dormant) -> tuple[MessageRecord, Handler]:
        return MessageRecord.from_json(loads(dormant.text)), self._handlers[dormant.handler_index]
