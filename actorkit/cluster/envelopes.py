"""The records that nodes send to each other.

On the wire, an envelope is a JSON object with its `verb`, its fields, and the name of its sender
under `from`. Versions with the same stored format run side by side, so a key must never change.
"""

from __future__ import annotations

from typing import ClassVar

import attrs

from ..base import DataError
from ..codec import Json, fast_dumps
from ..store import ABSENT, NOT_STORED, JsonRecord, stored_under


@attrs.define(eq=False)
class Envelope(JsonRecord):
    verb: ClassVar[str]
    sender: str = attrs.field(default="", kw_only=True, metadata=NOT_STORED)  # Set on arrival.

    def to_text(self, sender: str) -> str:
        return fast_dumps({"verb": self.verb, **self.to_json(), "from": sender})


# Requests. `call` is the id of the call, which `RemoteCalls.open_call` fills in.


@attrs.define(eq=False)
class MessageRequest(Envelope):
    handler_kinds: ClassVar[tuple[str, ...]]
    path: str
    message: Json = None  # A `MessageRecord`, unchecked until `messages.decode_message` reads it.
    query: bool = False
    # The reader of a stream sends the request again for each chunk, with the next number.
    chunk_number: int | None = attrs.field(default=None, metadata=stored_under("n"))
    call: str = ABSENT
    # False if the outbox holds no earlier tell from the sender, so the receiver need not read it.
    after_tells: bool = True


class AskRequest(MessageRequest):
    verb = "ask"
    handler_kinds = ("handler", "query")


class TellRequest(MessageRequest):
    """A tell to a pool. A tell to a durable actor goes through the `Outbox` instead."""

    verb = "tell"
    handler_kinds = ("handler",)


class StreamRequest(MessageRequest):
    verb = "stream"
    handler_kinds = ("stream",)


@attrs.define(eq=False)
class CommandRequest(Envelope):
    """Asks an actor's node to interrupt, stop, join, erase or purge the actor."""

    verb = "order"
    chunk_number = None
    path: str
    order: str
    argument: str | None
    call: str = ABSENT


@attrs.define(eq=False)
class ForgetRequest(Envelope):
    """Asks one node to remove a purged subject from its memory."""

    verb = "forget"
    chunk_number = None
    node: str
    path: str
    subject: str
    call: str = ABSENT


@attrs.define(eq=False)
class WatchRequest(Envelope):
    """Is answered like a stream. The first chunk confirms the watch, and the second is the exit."""

    verb = "watch"
    path: str
    chunk_number: int | None = attrs.field(default=None, metadata=stored_under("n"))
    call: str = ABSENT


Request = MessageRequest | CommandRequest | ForgetRequest | WatchRequest


# Envelopes about calls that are in progress.


@attrs.define(eq=False)
class CallAnswer(Envelope):
    """Exactly one of `value`, `error`, `moved`, `lost` and `chunk` is set."""

    verb = "answer"
    call: str
    chunk_number: int | None = attrs.field(metadata=stored_under("n"))
    value: Json = ABSENT
    error: Json = ABSENT
    moved: bool = False  # The node does not have the actor.
    lost: bool = False  # The node does not have the stream, which began on another node.
    chunk: Json = ABSENT
    again: bool = False  # The stream starts again, and `chunk` is only a placeholder.
    restarted: bool | None = None  # The value of `Chunks.restarted` on the answering node.
    path: str | None = None  # A large answer is stored, and a purge finds it by this path.


@attrs.define(eq=False)
class CallsInProgress(Envelope):
    verb = "working"
    calls: dict[str, bool]  # For each call's id, whether its turn is waiting for a signal.


@attrs.define(eq=False)
class CallCancellation(Envelope):
    verb = "cancel"
    call: str
    deadlock: bool


@attrs.define(eq=False)
class DeadlockProbe(Envelope):
    verb = "probe"
    call: str
    origin: str  # The id of the call that sent the first probe.
    rows: list[list[str]]  # The name, activity and source line of each task that it has passed.


# Notices, which get no answer.


class PlacementNotice(Envelope):
    """The cluster's records have changed, so the other nodes should read them now."""

    verb = "look"


@attrs.define(eq=False)
class OutboxNotice(Envelope):
    verb = "post"
    path: str


@attrs.define(eq=False)
class SlotNotice(Envelope):
    verb = "slot"
    name: str
    wanted: bool  # True if the sender is waiting for the semaphore, False if it has freed a slot.


@attrs.define(eq=False)
class TopicEvent(Envelope):
    verb = "event"
    topic: str
    data: Json


@attrs.define(eq=False)
class LargePointer(Envelope):
    """Stands for an envelope that is in the store. Only `EnvelopeChannel` sees it."""

    verb = "large"
    key: str


_CLASSES: dict[str, type[Envelope]] = {
    cls.verb: cls
    for cls in (
        AskRequest,
        TellRequest,
        StreamRequest,
        CommandRequest,
        ForgetRequest,
        WatchRequest,
        CallAnswer,
        CallsInProgress,
        CallCancellation,
        DeadlockProbe,
        PlacementNotice,
        OutboxNotice,
        SlotNotice,
        TopicEvent,
    )
}


def envelope_from(data: Json) -> Envelope:
    """Raises if the verb is unknown or a field is missing. The fields' types are not checked."""
    if (cls := _CLASSES.get(data["verb"])) is None:
        raise DataError(f"there is no verb {data['verb']!r:.100}")
    return cls.from_json(data, sender=data["from"])
