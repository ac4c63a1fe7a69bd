"""The state of a durable message, from its acceptance until its outcome is stored."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import attrs

from ..base import DataError, StoreError
from ..codec import MAX_JSON_BYTES, Json, fast_dumps, too_large
from ..core import ActorMessage, Failure, PendingAsk, Stream
from ..journal import DURABLE_ASK_PREFIX, RESEND_PREFIX, RESEND_REPLY_SECONDS, Journal
from ..store import ABSENT, Change, Record, Write, kinds
from ..values import isolate
from .message_records import ForwardRecord, MessageRecord, ReplyRecord
from .suspects import RunningSuspects

if TYPE_CHECKING:
    from .inbox import DurableInbox

Asker = PendingAsk | Stream[object]

DurableFailure = Failure | Literal["died", "withdrawn"]
"""A message has `died` if it killed the process too often, and is `withdrawn` if it will not run.
"""


class StoredMessage:
    """The `ReplyTarget` of a durable message. The message is handled even if every asker leaves.

    A `tell` is written before it returns. An `ask` is usually written only with the first write of
    its turn, so a turn that makes no call needs just one commit.
    """

    __slots__ = (
        "inbox",
        "message",
        "key",
        "id",
        "record",
        "askers",
        "first_write",
        "last_write",
        "is_refused",
        "is_suspect",
        "is_running_as_suspect",
        "known_failure",
        "has_invalid_arguments",
        "chunks",
        "has_run",
        "is_asked_during_clean_up",
        "is_ending",
        "pending_forward",
        "_journal",
        "_chunk_bytes",
    )

    def __init__(
        self, inbox: DurableInbox, message: ActorMessage, key: str, record: MessageRecord
    ) -> None:
        self.inbox, self.message, self.key = inbox, message, key
        self.record, self.id = record, record.id
        self.askers: dict[Asker, bool] = {}
        """For each asker, whether it is a durable turn, which keeps waiting through a restart."""
        self.first_write: Write | None = None
        """The write that stores the message."""
        self.last_write = inbox.storage.writer.empty_write
        self.is_refused = False
        """The sender has been told that the message could not be stored, so it must not run."""
        self.is_suspect = False
        """The turn may have killed the previous process. See `crash_loop`."""
        self.is_running_as_suspect = False
        self.known_failure: tuple[DurableFailure, BaseException] | None = None
        """A final failure that is not stored yet. The handler will not run again."""
        self.has_invalid_arguments = False
        """The stored arguments no longer decode, so the turn will only raise that error."""
        self.chunks: list[Json] = []
        self.has_run = False
        self.is_asked_during_clean_up = False
        """The asker is stopping, and its stop waits for this turn."""
        self.is_ending = False
        """The outcome is being written, so nothing else may be written for the message."""
        self.pending_forward: ForwardRecord | None = None
        """Where the running turn will forward the message if it commits."""
        self._journal: Journal | None = None
        self._chunk_bytes = 0

    # The turn.

    @property
    def turn(self) -> str:
        return self.record.turn or self.key

    @property
    def journal(self) -> Journal:
        if self._journal is None:
            storage = self.inbox.storage
            self._journal = Journal(self, self.inbox.committer, storage.codec, storage.id)
        return self._journal

    def has_journal(self) -> bool:
        return self._journal is not None

    def has_steps(self) -> bool:
        return self._journal is not None and bool(self._journal.steps)

    def has_begun(self) -> bool:
        """A turn that has begun must run next, so that it starts from the same scratchpad."""
        return self.record.cut or (self.has_steps() and self.record.turn is None)

    def is_only_waiting(self) -> bool:
        """Whether the message's record, which is in the store, has all of its state."""
        is_written = self.is_stored and self.last_write.done and self.last_write.error is None
        is_untouched = self._journal is None and self.known_failure is None and not self.has_run
        is_special = self.is_suspect or self.is_ending or self.has_invalid_arguments
        return is_written and is_untouched and not (self.askers or is_special)

    def needs_actor(self) -> bool:
        """Whether something would be lost or left waiting if the actor left memory now."""
        record = self.record
        # Only an actor that is in memory learns of a forwarded message's reply, or of an exit.
        waits_for_news = record.forward is not None or record.until_exit is not None
        return not self.is_stored or waits_for_news or (bool(self.askers) and self.is_awaited())

    def begin_run(self) -> None:
        if self.has_run or self.has_steps():
            self.record.cut = True
        self.has_run, self.chunks, self._chunk_bytes, self.pending_forward = True, [], 0, None
        if self.record.cut and (reader := self.reader()) is not None:
            reader.restart()

    def will_start(self, path: str) -> bool:
        """Whether an earlier run started this child, outside any call that has finished."""
        if self._journal is None:
            return False
        steps, name = self._journal.steps, f"start {path}"
        for start in [step for step in steps.values() if step.name == name]:
            enclosing = (steps[id] for id in start.lane if id in steps)
            if not any(step.finished and not step.is_note for step in enclosing):
                return True
        return False

    def add_chunk(self, chunk: Json) -> None:
        self._chunk_bytes += len(fast_dumps(chunk)) + 1
        if self._chunk_bytes > MAX_JSON_BYTES:
            raise DataError(f"{self.inbox.path}: a stream with a message_id {too_large()}")
        self.chunks.append(chunk)

    def with_remaining_delay(self) -> ActorMessage:
        delay = max((self.record.due or 0) - self.inbox.runtime.now(), 0)
        self.message.options = attrs.evolve(self.message.options, delay=delay)
        return self.message

    def end_isolation(self) -> None:
        """Let other suspects run, because this turn has ended, made progress or begun to wait."""
        if self.is_running_as_suspect:
            self.inbox.runtime.service(RunningSuspects).remove(self)

    def reset_crash_count(self) -> None:
        """Stop blaming this turn if the process dies, because the turn only waits for others."""
        self.end_isolation()
        if self.record.deaths and not self.is_ending:
            self.record.deaths = 0
            self.rewrite()

    def break_cycles(self) -> None:
        """Leaving the reference cycles to the garbage collector would slow a turn by a sixth."""
        self.message.reply = self._journal = None

    # Interruptions.

    @property
    def is_interrupted(self) -> bool:
        return self.record.interrupted

    def mark_interrupted(self) -> None:
        """The mark is stored, so that a stop or a kill cannot bring the turn back."""
        if not (self.is_interrupted or self.is_ending):
            self.record.interrupted = True
            if self.is_stored:
                self.rewrite()

    def must_catch_up(self) -> bool:
        """Whether the turn must read its recorded results before an interruption ends it."""
        return "interrupted" in self.message.handler.commits_if and self.has_steps()

    def is_withdrawn(self) -> bool:
        return self.known_failure is not None and self.known_failure[0] == "withdrawn"

    # Askers.

    @property
    def told(self) -> bool:
        return self.record.told or not (self.is_asked_by_durable_turn() or self.is_awaited())

    def is_asked_by_durable_turn(self) -> bool:
        """A durable turn collects its reply even after a restart."""
        return self.id is not None and self.id.startswith(DURABLE_ASK_PREFIX)

    def is_awaited(self) -> bool:
        return not all(asker.abandoned() for asker in self.askers)

    def reader(self) -> Stream[object] | None:
        readers = (asker for asker in self.askers if isinstance(asker, Stream))
        return next((reader for reader in readers if not reader.abandoned()), None)

    def add_asker(self, asker: Asker, *, has_step: bool) -> None:
        """A durable turn in this process has a step. Other durable askers are known by the id."""
        if self.askers:
            self.askers = {other: it for other, it in self.askers.items() if not other.abandoned()}
        asker.message = self.message
        self.askers[asker] = has_step or self.is_asked_by_durable_turn()
        self.inbox.reclassify(self)

    def abandoned(self) -> bool:
        return False

    def succeed(self, value: object) -> None:
        for asker in self.askers:
            asker.succeed(isolate(value))
        self.askers = {}

    def fail(self, error: BaseException) -> None:
        """Give the error to all the askers. The message itself may still run later."""
        for asker in self.askers:
            asker.fail(error)
        self.askers = {}
        self.inbox.reclassify(self)

    def fail_transient_askers(self, error: BaseException, *, readers_wait: bool) -> None:
        """Give the error to the askers that do not wait for the turn to run again."""
        for asker, is_durable in list(self.askers.items()):
            if not (is_durable or (readers_wait and isinstance(asker, Stream))):
                asker.fail(error)
                del self.askers[asker]

    # Writes. Each write depends on the previous write, and fails if the previous write has failed.

    @property
    def is_stored(self) -> bool:
        """This is also true while the first write is in progress."""
        return self.first_write is not None

    def as_record(self) -> Record:
        return Record(self.inbox.path, kinds.MESSAGE, self.key, fast_dumps(self.record.to_json()))

    def changes_to_store(self) -> list[Change]:
        return [self.as_record(), *self.inbox.alarm_changes()]

    def write(self, changes: Sequence[Change] = ()) -> Write:
        """Write the changes, and the message too if it is not stored yet."""
        return self._write(changes if self.is_stored else [*self.changes_to_store(), *changes])

    def rewrite(self) -> Write:
        """Store a change to `record`."""
        return self._write(self.changes_to_store())

    def _write(self, changes: Sequence[Change]) -> Write:
        self.set_last_write(self.inbox.storage.writer.write(changes, self.last_write))
        return self.last_write

    def set_last_write(self, write: Write) -> None:
        """If this is the message's first write, it must contain `changes_to_store()`."""
        self.last_write = write
        if self.first_write is None:
            self.first_write = write
            write.then(self._on_first_write)

    def mark_as_stored(self) -> None:
        """Call this for a message that is in the store already, before the inbox registers it."""
        self.first_write = self.last_write

    def _on_first_write(self, error: StoreError | None) -> None:
        if error is not None:
            self.first_write = None
        self.inbox.reclassify(self)

    def reply_record(self, *, value: Json = ABSENT, error: Json = ABSENT) -> ReplyRecord:
        is_cut = self.record.cut and self.message.handler.kind == "stream"
        return ReplyRecord(self.record.handler, value, error, self.chunks, is_cut)

    def write_outcome(
        self, reply: ReplyRecord | None, other_changes: Sequence[Change] = ()
    ) -> Write:
        """Delete the message and its journal. The reply is kept if the message has an id."""
        inbox, changes = self.inbox, list(other_changes)
        if self.is_stored:
            changes.append(kinds.delete_one(inbox.path, kinds.MESSAGE, self.key))
            changes += inbox.alarm_changes(without=self)
        if self.id is not None and reply is not None:
            # A reply that a turn has not collected yet is kept as long as that turn's dead letter.
            retention_kind = kinds.LETTER if self.is_asked_by_durable_turn() else kinds.REPLY
            seconds = retention_kind.seconds_kept(inbox.storage.retention)
            seconds = RESEND_REPLY_SECONDS if self.id.startswith(RESEND_PREFIX) else seconds
            key, text = kinds.reply_key(self.id), fast_dumps(reply.to_json())
            expires = inbox.runtime.now() + seconds
            changes.append(Record(inbox.path, kinds.REPLY, key, text, None, expires))
        return self._end_turn(changes)

    def write_forward(self, forward: ForwardRecord, other_changes: Sequence[Change]) -> Write:
        """End the turn but keep the message, because its outcome comes from another actor."""
        record = attrs.evolve(self.record, forward=forward.to_json(), timer=None, every=None)
        changes = [*other_changes, self.as_record()._replace(data=fast_dumps(record.to_json()))]

        def on_written(error: StoreError | None) -> None:
            self.is_ending = False
            if error is None:
                self.record, self.first_write, self._journal = record, write, None
                self.inbox.reclassify(self)

        (write := self._end_turn([*changes, *self.inbox.alarm_changes()])).then(on_written)
        return write

    def _end_turn(self, changes: list[Change]) -> Write:
        """Write the changes, delete the journal, and store the next tick of the message's timer."""
        inbox, following = self.inbox, None
        if self._journal is not None:
            changes += self._journal.final_changes()
        if is_a_tick := self.record.timer is not None:
            following = inbox.timers.tick_after(self)
            changes += [] if following is None else following.changes_to_store()
        self.is_ending = True
        write = self.last_write = inbox.storage.writer.write(changes)
        write.then(self._on_ended)
        if is_a_tick:
            write.then(lambda error: None if error else inbox.timers.tick_ended(self, following))
        return write

    def _on_ended(self, error: StoreError | None) -> None:
        self.is_ending = error is None


def stored_message_of(message: ActorMessage) -> StoredMessage:
    assert isinstance(message.reply, StoredMessage)
    return message.reply
