"""The message ids of a durable actor. A repeated id is one message, which has one outcome.

If a message has an id, there are three cases:

- The id has a stored reply. The asker gets that reply, and no turn runs.
- The id belongs to an unfinished message. The asker joins the askers of that message.
- The id is new. The message is accepted like any other.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from anyio.lowlevel import checkpoint

from ..base import OutcomeUnknown
from ..codec import Json, chunk_type, decode_error, result_type
from ..core import ActorMessage, PendingAsk, Stream, handlers_named
from ..journal import step_of
from ..store import ABSENT, kinds
from .message_records import ReplyRecord
from .stored_message import StoredMessage

if TYPE_CHECKING:
    from .inbox import DurableInbox


class _ReplyLookup:
    """An id that senders are checking, and its reply if a turn stores one during their check."""

    senders = 0
    reply: ReplyRecord | None = None


class StoredIds:
    __slots__ = ("_inbox", "_unfinished", "_lookups")

    def __init__(self, inbox: DurableInbox) -> None:
        self._inbox = inbox
        self._unfinished: dict[str, StoredMessage] = {}
        """The messages that have an id, except for dormant messages."""
        self._lookups: dict[str, _ReplyLookup] = {}

    def add(self, id: str, stored: StoredMessage) -> None:
        self._unfinished[id] = stored

    def remove(self, id: str, stored: StoredMessage, reply: ReplyRecord | None) -> None:
        if self._unfinished.get(id) is stored:
            del self._unfinished[id]
            if reply is not None and id in self._lookups:
                self._lookups[id].reply = reply

    def clear(self) -> None:
        self._unfinished = {}

    def unfinished(self, id: str) -> StoredMessage | None:
        """Return the unfinished message that has the id. A dormant message is revived."""
        if self._inbox.has_dormant_messages():
            self._inbox.delays.revive_id(id)
        return self._unfinished.get(id)

    async def send(self, message: ActorMessage, id: str, arguments: Json) -> None:
        inbox = self._inbox
        lookup = self._lookups.get(id) or self._lookups.setdefault(id, _ReplyLookup())
        lookup.senders += 1
        reply_before = lookup.reply
        try:
            record = None
            if self.unfinished(id) is None:
                record = await inbox.storage.replies.get(inbox.path, kinds.reply_key(id))
            if record is None and lookup.reply is reply_before and self.unfinished(id) is None:
                self._check_not_asked_before(message)
                await inbox.enqueue_or_wait(message)
                if lookup.reply is reply_before and self.unfinished(id) is None:
                    return await inbox.accept(message, arguments)
                inbox.remove_queued(message)  # The same id arrived during the wait.
        finally:
            lookup.senders -= 1
            if not lookup.senders:
                del self._lookups[id]
        if (stored := self.unfinished(id)) is None:
            reply = lookup.reply if record is None else ReplyRecord.from_json(kinds.parse(record))
            assert reply is not None
            self._answer_from_record(message, reply)
        elif stored.is_withdrawn() and stored.is_ending:
            while self._unfinished.get(id) is stored and stored.is_ending:
                await stored.last_write.ended()
                await checkpoint()
            await self.send(message, id, arguments)
        else:
            await self._join(stored, message)

    def _check_not_asked_before(self, message: ActorMessage) -> None:
        if (step := step_of(message.options)) is not None and step.recorded:
            raise OutcomeUnknown(
                f"{self._inbox.path}.{message.handler.name} was asked by an earlier run of this"
                " turn, and its reply is no longer kept"
            )

    async def _join(self, stored: StoredMessage, message: ActorMessage) -> None:
        self._check_same_handler(message, stored.record.handler)
        asker, step = message.reply, step_of(message.options)
        if stored.is_withdrawn():
            stored.known_failure = None  # The withdrawn message is wanted again.
        if isinstance(asker, Stream):
            if stored.reader() is not None:
                path = self._inbox.path
                raise ValueError(f"{path}: the stream {stored.id!r} already has a reader")
            asker.catch_up(self._decode_chunks(message, stored.chunks), restarted=stored.record.cut)
        if isinstance(asker, PendingAsk | Stream):
            stored.add_asker(asker, has_step=step is not None)
            if step is not None:
                # The asker only waits, and the asked turn has its own crash count.
                step.journal.owner.reset_crash_count()
            inbox = self._inbox
            if inbox.closed and not (stored.is_ending or stored.message is inbox.turn_loop.message):
                # The actor stopped while the id was looked up, so no turn will answer this asker.
                inbox.undeliverable(stored.message, inbox.stopped_before(stored.message))
        elif not stored.is_ending:  # A tell returns only when the message is stored.
            was_told, stored.record.told = stored.record.told, True
            await (stored.write() if was_told else stored.rewrite()).wait()
        else:
            await stored.last_write.wait()

    def _answer_from_record(self, message: ActorMessage, reply: ReplyRecord) -> None:
        self._check_same_handler(message, reply.handler)
        asker, handler, codec = message.reply, message.handler, self._inbox.storage.codec
        if asker is None:
            return
        if isinstance(asker, Stream):
            asker.catch_up(self._decode_chunks(message, reply.chunks), restarted=reply.cut)
        if reply.error is not ABSENT:
            asker.fail(decode_error(codec, reply.error, handler.raises))
        elif isinstance(asker, Stream):
            asker.succeed(None)
        else:
            title = f"{self._inbox.path}: the stored reply of {handler.name}"
            asker.succeed(codec.decode(reply.value, result_type(handler.function), title))

    def _decode_chunks(self, message: ActorMessage, chunks: list[Json]) -> list[object]:
        title = f"{self._inbox.path}: a stored chunk of {message.handler.name}"
        value_type = chunk_type(message.handler.function)
        return [self._inbox.storage.codec.decode(chunk, value_type, title) for chunk in chunks]

    def _check_same_handler(self, message: ActorMessage, name: str) -> None:
        if message.handler not in handlers_named(self._inbox.handlers, name):
            raise ValueError(
                f"{self._inbox.path}: the message_id {message.options.message_id!r} was already"
                f" used for {name}; give this message another"
            )
