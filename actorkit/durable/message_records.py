"""The stored forms of a message and of its reply. Nodes send messages in the same form."""

from __future__ import annotations

import math
from collections.abc import Collection

import attrs

from ..base import DataError
from ..codec import Arguments, Json, decode_arguments
from ..core import ActorMessage, Handler, Inbox, Origin, Runtime, SendOptions, handlers_named
from ..store import ABSENT, JsonRecord
from .storage import storage_for

_MAX_ID_LENGTH = 1000
_TURN_KINDS = ("handler", "stream")


@attrs.define(eq=False)
class MessageRecord(JsonRecord):
    handler: str
    arguments: dict[str, Json]
    time: float = 0
    """When the message was sent."""
    told: bool = False
    """Whether a sender does not wait for the reply, so that a failure must become a dead letter."""
    run: str | None = None
    """The id of the trace's run that the message begins, if it was sent from outside any turn."""
    origin: list[Json] | None = None
    """If a turn sent the message, the sender, turn, run and session of its `Origin`."""
    priority: float = 0
    due: float | None = None
    """When the message's delay ends."""
    session: str | None = None
    id: str | None = None
    timer: str | None = None
    """The name of the timer whose next tick this message is."""
    every: float | None = None
    until_exit: str | None = None
    """For a watch, the path of the actor that has not ended yet."""
    headers: dict[str, str] | None = attrs.field(default=None, kw_only=True)
    """The sender's W3C trace context."""

    # These fields say what has happened to the message's turn.
    turn: str | None = None
    """For a dead letter that was sent again, the key under which its steps were recorded."""
    cut: bool = False
    """Whether the turn has begun and was cut off. If so, it must run before any other turn."""
    interrupted: bool = False
    deaths: int | None = None
    """How many crashes of the process the next recovery blames on the message. See `crash_loop`."""
    progress: int = 0
    """How many calls had finished when `deaths` was last counted."""
    forward: Json = None
    """A `ForwardRecord`, if the turn has committed and another actor is to answer."""

    @property
    def sender(self) -> str | None:
        return self.origin[0] if self.origin else None


@attrs.define(eq=False)
class ForwardRecord(JsonRecord):
    to: str
    message: Json
    """The `MessageRecord` for the actor at that path."""


@attrs.define(eq=False)
class ReplyRecord(JsonRecord):
    """The outcome of a message that has an id. It has either a `value` or an `error`."""

    handler: str
    value: Json = ABSENT
    error: Json = ABSENT
    chunks: list[Json] = attrs.Factory(list)
    """For a stream, all the chunks that it yielded."""
    cut: bool = False
    """For a stream, whether its turn ran more than once."""


def check_options(title: str, options: SendOptions) -> None:
    if not (math.isfinite(options.priority) and math.isfinite(options.delay)):
        raise ValueError(f"{title}: a durable message needs a finite priority and delay")
    if len(options.message_id or "") > _MAX_ID_LENGTH:
        raise ValueError(f"{title}: a message_id has at most {_MAX_ID_LENGTH:,} characters")


def record_of_message(message: ActorMessage, arguments: Json, runtime: Runtime) -> MessageRecord:
    options, origin, now = message.options, message.origin, runtime.now()
    propagator, propagated = runtime.propagator, getattr(message, "propagated", None)
    return MessageRecord(
        message.handler.stable_name,
        arguments,
        now,
        told=message.reply is None,
        run=f"{runtime.id}-{message.serial}" if origin is None else None,
        origin=None if origin is None else [*origin[:4]],
        priority=options.priority,
        due=now + options.delay if options.delay else None,
        session=options.session or None,
        id=options.message_id,
        timer=options.timer,
        every=options.every,
        until_exit=options.until_exit,
        headers=(propagator and propagated and propagator.to_headers(propagated)) or None,
    )


def options_of(record: MessageRecord, delay: float) -> SendOptions:
    return SendOptions(
        record.priority,
        record.id,
        delay,
        record.session,
        record.timer,
        record.every,
        record.until_exit,
    )


def message_from(
    inbox: Inbox, record: MessageRecord, handler_kinds: Collection[str] = _TURN_KINDS
) -> ActorMessage:
    """Rebuild a message. Raise `DataError` if the actor's current code cannot handle it."""
    handler = handler_for(inbox, record, handler_kinds)
    return _rebuild(inbox, record, handler, _arguments_from(inbox, record, handler))


def message_or_failure_from(
    inbox: Inbox, record: MessageRecord, handler: Handler
) -> tuple[ActorMessage, bool]:
    """Rebuild a message that the inbox has accepted, and say whether its arguments are invalid.

    A validator may now refuse what it once accepted, such as a date. The message's turn then raises
    the `DataError`, so that the message becomes a dead letter.
    """
    try:
        return _rebuild(inbox, record, handler, _arguments_from(inbox, record, handler)), False
    except DataError as error:
        return _rebuild(inbox, record, handler.raising(error, is_declared=True), ((), {})), True


def _arguments_from(inbox: Inbox, record: MessageRecord, handler: Handler) -> Arguments:
    title = f"{inbox.path}: the stored message {record.handler}"
    codec = storage_for(inbox.runtime, title).codec
    return decode_arguments(codec, title, handler.function, record.arguments)


def handler_for(
    inbox: Inbox, record: MessageRecord, handler_kinds: Collection[str] = _TURN_KINDS
) -> Handler:
    name = record.handler
    title = f"{inbox.path}: the stored message {name}"
    handlers = [each for each in handlers_named(inbox.handlers, name) if each.kind in handler_kinds]
    if len(handlers) > 1:
        raise DataError(
            f"{title} could be for {' or '.join(each.name for each in handlers)}, which were made"
            f" from one function. What is stored is kept: add the line `{name} = <the right"
            f" handler>` to {inbox.actor_class.__name__} until its messages are done"
        )
    if not handlers and record.timer is not None:
        owner = f"watch on {record.until_exit}" if record.until_exit else f"timer {record.timer!r}"
        raise DataError(
            f"{inbox.path}: the stored {owner} tells {name}, which is no handler of"
            f" {inbox.actor_class.__name__}. What is stored is kept: add the line"
            f" `{name} = <the new handler>` to the class until you have replaced or ended it"
        )
    if not handlers:
        raise DataError(
            f"{title} has no handler in {inbox.actor_class.__name__}. What is stored is kept:"
            " bring the handler back until its messages are done"
        )
    return handlers[0]


def _rebuild(
    inbox: Inbox, record: MessageRecord, handler: Handler, arguments: Arguments
) -> ActorMessage:
    message, runtime = ActorMessage(), inbox.runtime
    message.serial = runtime.sent = runtime.sent + 1
    message.handler, (message.args, message.kwargs) = handler, arguments
    message.options = options_of(record, delay=max((record.due or 0) - runtime.now(), 0))
    run = record.run or f"{runtime.id}-{message.serial}"
    sender, turn, run, session = record.origin or (None, None, run, record.session)
    message.origin = Origin(sender, turn, run, session, first_serial=0)
    message.reply = message.consumer = None
    if runtime.propagator is not None and record.headers:
        message.propagated = runtime.propagator.from_headers(record.headers)
    return message
