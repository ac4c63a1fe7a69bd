"""A durable message, from when it is accepted until the store knows how it ended."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from ..base import DataError, StoreError
from ..codec import MOST_BYTES, Json, decode_arguments, dumps, too_large
from ..core.asking import Asking
from ..core.handlers import handlers_named
from ..core.inbox import Inbox
from ..core.message import PLAIN, Message, Options, Origin
from ..core.stream import Stream
from ..values import isolate
from . import kinds
from .current import storage_for
from .journal import Journal
from .store import Change, Record
from .writer import Write

if TYPE_CHECKING:
    from ..core.runtime import Runtime
    from .inbox import DurableInbox

Asker = Asking | Stream[Any]


class StoredMessage:
    """It is the message's `Reply`. Its askers come and go, and it never depends on them."""

    __slots__ = (
        "inbox",
        "message",
        "key",
        "id",
        "fields",
        "askers",
        "storing",
        "void",
        "suspect",
        "is_running_as_suspect",
        "verdict",
        "chunks",
        "has_run",
        "for_clean_up",
        "_journal",
        "last_write",
        "ending",
        "_chunk_bytes",
    )

    def __init__(self, inbox: DurableInbox, message: Message, key: str, fields: Json) -> None:
        self.inbox, self.message, self.key = inbox, message, key
        self.id: str | None = fields.get("id")
        self.fields = fields
        """Its record. Those that have their usual values are left out."""
        self.askers: dict[Asker, bool] = {}
        """For each, whether it is a durable turn, which waits through a restart."""
        self.storing: Write | None = None
        """The write that stores it. An ask has none until its turn first writes."""
        self.void = False
        """Its sender was told that it could not be stored."""
        self.suspect = False
        """Its turn may be what ended the last process."""
        self.is_running_as_suspect = False
        self.verdict: tuple[str, BaseException] | None = None
        """It has failed and will not run again, but the store does not know that yet."""
        self.chunks: list[Json] = []
        self.has_run = False
        self.for_clean_up = False
        """Its asker is stopping."""
        self._journal: Journal | None = None
        self.last_write = inbox.storage.writer.nothing
        self.ending = False
        """Its acknowledgement is being written, so nothing more may be."""
        self._chunk_bytes = 0

    @property
    def told(self) -> bool:
        """Nobody will hear of its failure, unless it becomes a dead letter."""
        return "told" in self.fields or not (self.is_collected() or self.is_awaited())

    @property
    def turn(self) -> str:
        """Names its recorded calls, which stay its own when it is sent again as a dead letter."""
        turn: str = self.fields.get("turn", self.key)
        return turn

    @property
    def journal(self) -> Journal:
        self._journal = self._journal or Journal(self)
        return self._journal

    def has_steps(self) -> bool:
        return self._journal is not None and bool(self._journal.steps)

    def has_begun(self) -> bool:
        """Then it must go on from the scratchpad that it began with, ahead of any other."""
        return "cut" in self.fields or (self.has_steps() and "turn" not in self.fields)

    @property
    def is_interrupted(self) -> bool:
        """Its turn may still read its recorded results, but makes no further call."""
        return "interrupted" in self.fields

    def mark_interrupted(self) -> None:
        """The mark is stored, so that a stop or a kill cannot bring the turn back."""
        if not (self.is_interrupted or self.ending):
            self.fields["interrupted"] = True
            if self.storing is not None:
                self.write([], rewrite=True)

    def keeps_recorded_work(self) -> bool:
        """Whether its turn must catch up with an earlier run before an interruption ends it."""
        return "interrupted" in self.message.handler.commits_if and self.has_steps()

    def will_start(self, path: str) -> bool:
        """Whether an earlier run started this child, and not inside a call that has finished."""
        steps = {} if self._journal is None else self._journal.steps
        done = {id for id, step in steps.items() if step.finished and not step.is_note}
        return any(it.name == f"start {path}" and done.isdisjoint(it.lane) for it in steps.values())

    def was_stored(self) -> None:
        self.storing = self.last_write

    def refreshed(self) -> Message:
        """The message, with what is left of its delay."""
        delay = max(self.fields.get("due", 0) - self.inbox.runtime.now(), 0)
        self.message.options = attrs.evolve(self.message.options, delay=delay)
        return self.message

    def begin_run(self) -> None:
        if self._journal is not None:
            self._journal.begin_run()
        if self.has_run or self.has_steps():
            self.fields["cut"] = True
        self.has_run, self.chunks, self._chunk_bytes = True, [], 0
        if "cut" in self.fields and (reader := self.reader()) is not None:
            reader.restart()

    def let_go(self) -> None:
        """It is over. Cycles that are left to the garbage collector cost a sixth of a turn."""
        self.message.reply = self._journal = None

    def add_chunk(self, chunk: Json) -> None:
        self._chunk_bytes += len(dumps(chunk)) + 1
        if self._chunk_bytes > MOST_BYTES:
            raise DataError(f"{self.inbox.path}: a stream with a message_id {too_large()}")
        self.chunks.append(chunk)

    def reply(self, **outcome: Json) -> Json:
        """What a later ask with the same id gets: a `value` or an `error`."""
        if self.message.handler.kind == "stream":
            outcome |= {"chunks": self.chunks, "cut": "cut" in self.fields}
        return {"handler": self.fields["handler"], **outcome}

    def is_withdrawn(self) -> bool:
        return self.verdict is not None and self.verdict[0] == "withdrawn"

    def is_collected(self) -> bool:
        return self.id is not None and self.id.startswith(kinds.COLLECTED)

    def is_awaited(self) -> bool:
        return not all(asker.abandoned() for asker in self.askers)

    def reader(self) -> Stream[Any] | None:
        readers = (asker for asker in self.askers if isinstance(asker, Stream))
        return next((reader for reader in readers if not reader.abandoned()), None)

    def join(self, asker: Asker, is_durable: bool) -> None:
        if self.askers:
            self.askers = {one: it for one, it in self.askers.items() if not one.abandoned()}
        asker.message = self.message
        self.askers[asker] = is_durable

    def abandoned(self) -> bool:
        return False

    def succeed(self, value: Any) -> None:
        for asker in self.askers:
            asker.succeed(isolate(value))
        self.askers = {}

    def fail(self, error: BaseException) -> None:
        """Its askers stop waiting, whether or not the message is over."""
        for asker in self.askers:
            asker.fail(error)
        self.askers = {}

    def fail_for_now(self, error: BaseException, *, readers_wait: bool) -> None:
        for asker, is_durable in list(self.askers.items()):
            if not (is_durable or (readers_wait and isinstance(asker, Stream))):
                asker.fail(error)
                del self.askers[asker]

    def record(self) -> list[Change]:
        record = Record(self.inbox.path, kinds.MESSAGE, self.key, dumps(self.fields))
        return [record, *self.inbox.alarm()]

    def write(self, changes: Sequence[Change], *, rewrite: bool = False) -> Write:
        """Make changes that presuppose the message, and so store it first if need be."""
        own = self.record() if rewrite or self.storing is None else []
        write = self.inbox.storage.writer.write([*own, *changes], self.last_write)
        self.rides_on(write)
        return write

    def rides_on(self, write: Write) -> None:
        self.last_write = write
        if self.storing is None:
            self.storing = write
            write.then(self._stored)

    def end(self, reply: Json | None, more: Sequence[Change] = ()) -> Write:
        """Acknowledge it. The reply is kept only if it has an id to be asked for by."""
        inbox, changes = self.inbox, list(more)
        if self.storing is not None:
            changes.append(kinds.delete_one(inbox.path, kinds.MESSAGE, self.key))
            changes += inbox.alarm(without=self)
        if self._journal is not None:
            changes += self._journal.last_changes()
        if self.id is not None and reply is not None:
            retention = inbox.storage.retention
            seconds = retention.dead_letters if self.is_collected() else retention.message_ids
            seconds = kinds.PASSING_REPLIES_LAST if self.id.startswith(kinds.PASSING) else seconds
            text, until = dumps(reply), inbox.runtime.now() + seconds
            key = kinds.reply_key(self.id)
            changes.append(Record(inbox.path, kinds.REPLY, key, text, None, until))
        self.ending = True
        self.last_write = inbox.storage.writer.write(changes)
        self.last_write.then(self._ended)
        return self.last_write

    def _ended(self, error: StoreError | None) -> None:
        self.ending = error is None

    def _stored(self, error: StoreError | None) -> None:
        if error is not None:
            self.storing = None


def fields_of(message: Message, arguments: Json, runtime: Runtime) -> Json:
    options, origin, now = message.options, message.origin, runtime.now()
    fields = {"handler": message.handler.stored_name, "arguments": arguments, "time": now}
    if message.reply is None:
        fields["told"] = True
    if origin is None:
        fields["run"] = f"{runtime.id}-{message.serial}"
    else:
        fields["origin"] = origin[:4]
    if options is not PLAIN:
        due = options.delay and now + options.delay
        given = {"priority": options.priority, "due": due, "session": options.session}
        fields |= {name: value for name, value in given.items() if value}
        if options.message_id is not None:
            fields["id"] = options.message_id
    return fields


def message_from(
    inbox: Inbox, fields: Json, wanted: Collection[str] = ("handler", "stream")
) -> Message:
    """Raises `DataError` if today's code has no place for it."""
    name, runtime = fields["handler"], inbox.runtime
    title = f"{inbox.path}: the stored message {name}"
    handlers = [each for each in handlers_named(inbox.handlers, name) if each.kind in wanted]
    if len(handlers) > 1:
        raise DataError(
            f"{title} could be for {' or '.join(each.name for each in handlers)}, which were made"
            f" from one function. What is stored is kept: add the line `{name} = <the right"
            f" handler>` to {inbox.actor_class.__name__} until its messages are done"
        )
    if not handlers:
        raise DataError(
            f"{title} has no handler in {inbox.actor_class.__name__}. What is stored is kept:"
            " bring the handler back until its messages are done"
        )
    [handler] = handlers
    message = Message()
    message.serial = runtime.sent = runtime.sent + 1
    message.handler = handler
    codec, function = storage_for(runtime, title).codec, handler.function
    message.args, message.kwargs = decode_arguments(codec, title, function, fields["arguments"])
    delay = max(fields.get("due", 0) - runtime.now(), 0)
    priority, session = fields.get("priority", 0), fields.get("session")
    message.options = Options(priority, fields.get("id"), delay, session)
    run = fields.get("run") or f"{runtime.id}-{message.serial}"
    sender, turn, run, session = fields.get("origin") or (None, None, run, session)
    message.origin = Origin(sender, turn, run, session, first_serial=0)
    message.reply = message.taker = None
    return message
