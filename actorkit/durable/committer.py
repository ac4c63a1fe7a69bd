"""The committer of a durable actor. However a turn ends, the store learns it before the asker."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from supervisors import Backoff
from supervisors.lowlevel import backoff_seconds
from supervisors.utils import leaf_errors

from ..base import ActorStopped, DataError, ReplayDiverged, StoreError
from ..codec import Arguments, Json, chunk_type, dumps, encode_error, result_type
from ..core import (
    Alarm,
    Checkpoint,
    ExternalCommitter,
    Failure,
    Message,
    Signal,
    SignalKey,
    Stream,
    TransientChunk,
    TurnLoop,
    is_about_to_stop,
    unknown_checkpoint,
)
from ..journal import Journal, Step
from ..store import Change, Conflict, Record, Rejected, kinds
from ..values import ATOMS, isolate
from . import crash_loop, signals
from .commit_condition import StoredCommitCondition
from .dead_letters import dead_letter_for
from .inbox import DurableInbox
from .message_records import ReplyRecord
from .signals import StoredSignal
from .stored_message import DurableFailure, StoredMessage
from .stored_scratchpad import StoredScratchpad

T = TypeVar("T")

_WHILE_THE_STORE_FAILS = Backoff(initial=0.05, maximum=2)
_STOP_CHECK_INTERVAL = 0.05
# For how long an interrupted turn may go on with its own code after its last recorded result.
_AFTER_CATCHING_UP = 1.0


class StoreCommitter(ExternalCommitter):
    """It is also the `TurnControl` of its turns' journals, which documents those methods."""

    __slots__ = (
        "inbox",
        "stored_scratchpad",
        "has_unsaved_checkpoint",
        "wake_times",
        "running",
        "_aborted",
        "_is_decided",
        "_held_back_by",
        "_failures",
        "_is_backing_off",
        "_catching_up",
    )

    stored_scratchpad: StoredScratchpad

    def __init__(self, turn_loop: TurnLoop) -> None:
        super().__init__(turn_loop)
        assert isinstance(turn_loop.inbox, DurableInbox)
        self.inbox, turn_loop.inbox.committer = turn_loop.inbox, self
        self.has_unsaved_checkpoint = False
        """The latest checkpoint is the first, or the lifespan has changed it."""
        self.wake_times: dict[Step, float | None] = {}
        """When each `wait_for` times out. None means that the actor must stay in memory for it."""
        self.running: StoredMessage | None = None
        self._aborted: tuple[Failure, BaseException] | None = None
        """How the turn failed, between `abort` and `finish_abort`."""
        self._is_decided = False
        """The turn's outcome is being written, so an interruption comes too late."""
        self._held_back_by: StoreError | DataError | None = None
        self._failures = 0
        """How many turns in a row have been held back."""
        self._is_backing_off = False
        self._catching_up: Alarm | None = None

    @property
    def effect_log(self) -> Journal | None:
        return None if self.running is None else self.running.journal

    # A turn that succeeds.

    async def wait_until_ready(self) -> None:
        if self._is_backing_off and not self.turn_loop.ending:
            random = self.inbox.runtime.random
            try:
                await anyio.sleep(backoff_seconds(_WHILE_THE_STORE_FAILS, self._failures, random))
            finally:
                self._is_backing_off = False

    def on_idle(self) -> None:
        self.inbox.may_be_idle()

    async def begin(self, message: Message) -> Arguments | None:
        stored, inbox = _stored(message), self.inbox
        if inbox.family is not None:
            inbox.family.mark_busy(inbox)
        inbox.store_waiting_asks()
        is_fresh = not (stored.is_stored or stored.known_failure or stored.is_refused)
        if (self.has_unsaved_checkpoint or not is_fresh) and not await self._prepare(stored):
            return None
        arguments = message.args, message.kwargs
        if message.kwargs or not ATOMS.issuperset(map(type, message.args)):
            return isolate(arguments)  # The handler may change them, and then run again.
        return arguments

    async def _prepare(self, stored: StoredMessage) -> bool:
        """Make the writes that must precede the turn. Returns whether the turn may run."""
        if stored.first_write is not None:
            await stored.first_write.ended()
        if self.inbox.is_orphaned(stored):
            stored.mark_interrupted()
        if stored.is_interrupted and not (stored.known_failure or stored.keeps_recorded_work()):
            stored.known_failure = "interrupted", self.inbox.interrupted_before(stored.message)
        if stored.is_refused or stored.known_failure is not None:
            return False
        try:
            if self.has_unsaved_checkpoint:
                await self.save_checkpoint()
            if stored.is_suspect:
                await crash_loop.count_death(stored)
            elif stored.record.turn is not None and not stored.record.cut:
                stored.record.cut = True  # A dead letter's old steps cannot show that it began.
                await stored.rewrite().wait()
        except (StoreError, DataError) as error:
            self.hold_back(error)
        return stored.known_failure is None and not self.turn_loop.is_cancelled()

    async def run(self, message: Message, handler_call: Awaitable[T]) -> T:
        self.running = stored = _stored(message)
        try:
            stored.begin_run()
            if stored.has_steps():
                signals.reserve(stored.journal)
                if stored.is_interrupted:
                    self.limit_catching_up()
            result = await handler_call
            if stored.has_steps():
                stored.journal.divergence.check_at_the_end()
            return result
        except BaseException as error:
            if self.is_held_back() and isinstance(error, Exception):
                await checkpoint_if_cancelled()  # The store's failure is not the actor's crash.
            await self.cancel_if_caused_by_stop(error)
            raise
        finally:
            self.running = None
            if self._catching_up is not None:
                self.inbox.runtime.timers.cancel(self._catching_up)
                self._catching_up = None
                self._interrupt_now()

    async def commit(self, message: Message, result: object) -> bool:
        if self.turn_loop.is_cancelled():
            return False
        stored, handler, reply = _stored(message), message.handler, None
        if stored.id is not None and handler.kind == "stream":
            reply = stored.reply(value=None)
        elif stored.id is not None:
            title = f"{self.inbox.path}: the reply of {handler.name}"
            value = self.inbox.storage.codec.encode(result, result_type(handler.function), title)
            reply = stored.reply(value=value)
        try:
            await self._write_outcome(stored, reply, [], keep=True)
        except StoreError as error:
            self._held_back_by = error
            return False
        self._reset(stored)
        return True

    async def _write_outcome(
        self, stored: StoredMessage, reply: ReplyRecord | None, changes: list[Change], *, keep: bool
    ) -> None:
        """One transaction deletes the message, and has the reply and, if `keep`, the scratchpad."""
        turn_loop, name = self.turn_loop, stored.message.handler.name
        conditions: list[StoredCommitCondition] = []
        if keep and turn_loop.commit_conditions:
            turn_loop.check_commit_conditions()
            conditions = [
                each
                for each in turn_loop.commit_conditions
                if isinstance(each, StoredCommitCondition) and each.covers(stored.message)
            ]
            changes += [each.condition() for each in conditions]
        if keep:
            checkpoint = turn_loop.checkpoints.prepare(name, turn_loop.actor.scratchpad)
            revision = self.stored_scratchpad.next_checkpoint(turn_loop.actor.scratchpad, name)
            changes += revision.changes
            for _, signal in turn_loop.taken_signals:
                assert isinstance(signal, StoredSignal)
                changes.append(kinds.delete_one(turn_loop.path, kinds.SIGNAL, signal.key))
        self._is_decided, turn_loop.deadline.at = True, math.inf
        try:
            await stored.end(reply, changes).wait()
        except Conflict:
            for condition in conditions:
                condition.lose()
            turn_loop.check_commit_conditions()
            raise
        if keep:
            revision.done()
            turn_loop.checkpoints.keep(checkpoint)
            turn_loop.taken_signals, self.has_unsaved_checkpoint = (), False
        self._failures = 0
        self.inbox.close_stored_message(stored, reply)

    def _reset(self, stored: StoredMessage) -> None:
        self._held_back_by, self._aborted, self._is_decided = None, None, False
        stored.end_isolation()
        if stored not in self.inbox.stored_messages:
            stored.break_cycles()

    # A turn that fails.

    def abort(self, message: Message, outcome: Failure, error: BaseException) -> None:
        self._aborted, self._is_decided = self._aborted or (outcome, error), True

    async def finish_abort(self) -> None:
        """A cancellation waits for the writes, so this is never cut short."""
        turn_loop, held_back_by = self.turn_loop, self._held_back_by
        if self._aborted is None or (message := turn_loop.message) is None:
            return
        stored, (outcome, error) = _stored(message), self._aborted
        if stored.known_failure is not None:
            await self._fail(stored, *stored.known_failure)
        elif isinstance(held_back_by, Rejected) and outcome != "interrupted":
            await self._fail(stored, "crashed", held_back_by)  # No later attempt could succeed.
        elif held_back_by is not None and outcome != "interrupted":
            turn_loop.roll_back()
            self._postpone(stored, held_back_by)
        elif outcome != "stopped":
            await self._fail(stored, outcome, error)
        elif not stored.is_refused:
            turn_loop.roll_back()
            crash_loop.record_stop(stored, turn_loop.crash)
            turn_loop.report(message, outcome, error)
            self._keep_for_later(stored, error, readers_wait=True)
        turn_loop.release(message)
        self._reset(stored)
        self.inbox.notify()

    async def _fail(
        self, stored: StoredMessage, outcome: DurableFailure, error: BaseException
    ) -> None:
        """Store the failure as the message's final outcome, with a dead letter if one is needed."""
        turn_loop, message, storage = self.turn_loop, stored.message, self.inbox.storage
        keep = outcome in message.handler.commits_if and stored.has_run and not stored.known_failure
        if not keep:
            turn_loop.roll_back()
        has_crashed = outcome in ("crashed", "died")
        for_askers = turn_loop.crash_error(message, error) if has_crashed else error
        reply: ReplyRecord | None = stored.reply(error=encode_error(storage.codec, for_askers))
        if outcome == "withdrawn" and not stored.is_collected():
            reply = None  # It never ran, so its id may be used again.
        # A turn that has diverged is half done, and only its dead letter keeps its records.
        has_diverged = any(isinstance(each, ReplayDiverged) for each in leaf_errors(error))
        needs_letter = (has_crashed or outcome == "raised") and (stored.told or has_diverged)
        letter_id, letter = dead_letter_for(stored, error) if needs_letter else ("", [])
        try:
            try:
                await self._write_outcome(stored, reply, [*letter], keep=keep)
            except Rejected:
                turn_loop.roll_back()
                letter_id = letter_id if await self._write_less(stored, reply, letter[:1]) else ""
        except Exception as write_error:
            if keep:
                turn_loop.roll_back()
            stored.known_failure = (outcome, error)
            stored.fail(for_askers)
            self._postpone(stored, write_error)
            return
        if outcome != "withdrawn":
            turn_loop.report(message, "crashed" if has_crashed else outcome, error)
        if needs_letter:
            turn_loop.runtime.add_dead_letter(
                turn_loop.path, message, error, logged=outcome == "crashed", id=letter_id
            )
        stored.fail(for_askers)

    async def _write_less(
        self, stored: StoredMessage, reply: ReplyRecord | None, letter: list[Change]
    ) -> bool:
        """The store has rejected a part of the outcome. Returns whether the letter was stored."""
        stored.journal.on_commit.clear()
        with suppress(Rejected):
            await self._write_outcome(stored, reply, letter, keep=False)
            return True
        await self._write_outcome(stored, None, [], keep=False)
        return False

    def _postpone(self, stored: StoredMessage, cause: Exception) -> None:
        """The store fails, or holds what this code cannot read. The message is not to blame."""
        for_askers = self.turn_loop.crash_error(stored.message, cause)
        if stored.known_failure is None:
            self.turn_loop.report(stored.message, "crashed", cause)
        if not isinstance(cause, StoreError):
            self.turn_loop.end(cause)
        elif stored.id is None and not stored.told:  # Its asker could never learn of a later run.
            stored.known_failure = stored.known_failure or ("withdrawn", cause)
        if not (stored.is_stored or stored.told):
            self.inbox.close_stored_message(stored)
            stored.fail(for_askers)
            return
        self._is_backing_off = isinstance(cause, StoreError)
        self._failures += 1
        self._keep_for_later(stored, for_askers, readers_wait=False)
        if self._is_backing_off:
            self.inbox.fail_unstored_asks(cause)

    def _keep_for_later(
        self, stored: StoredMessage, error: BaseException, *, readers_wait: bool
    ) -> None:
        if self.inbox.closed:
            self.inbox.undeliverable(stored.message, error)
        else:
            stored.fail_for_now(error, readers_wait=readers_wait)
            self.inbox.queue_again(stored.message, first=True)

    def hold_back(self, error: StoreError | DataError) -> None:
        if self.turn_loop.message is not None and not self._is_decided:
            self._held_back_by = self._held_back_by or error
            self.turn_loop.cancel_turn()

    def is_held_back(self) -> bool:
        return self._held_back_by is not None

    def is_stalled(self) -> bool:
        """Whether the actor waits for the store or for a signal, so that a drain must not wait."""
        turn_loop = self.turn_loop
        return self._is_backing_off or (turn_loop.wait_node.paused and bool(turn_loop.message))

    async def wait_if_about_to_stop(self) -> None:
        if self.running is not None and self.running.is_from_clean_up:
            return
        while is_about_to_stop(self.turn_loop.node):  # noqa: ASYNC110 (no event marks its end)
            await anyio.sleep(_STOP_CHECK_INTERVAL)

    async def cancel_if_caused_by_stop(self, error: BaseException) -> None:
        if all(isinstance(each, ActorStopped) for each in leaf_errors(error)):
            await self.wait_if_about_to_stop()
            if self.turn_loop.ending:
                await checkpoint_if_cancelled()

    # Interruptions. A turn that commits when it is interrupted first catches up with its journal,
    # or it would lose the work of an earlier run.

    def interrupt(self) -> None:
        message = None if self._is_decided else self.turn_loop.message
        stored = None if message is None else _stored(message)
        if stored is None or stored.is_suspect or not stored.keeps_recorded_work():
            self._interrupt_now()
        elif self.running is None:
            stored.mark_interrupted()  # Its handler is about to begin, and will catch up.
        elif stored.journal.is_catching_up():
            stored.mark_interrupted()
            self.limit_catching_up()
        else:
            self._interrupt_now()

    def _interrupt_now(self) -> None:
        if not self._is_decided:
            super().interrupt()
            if self.running is not None and self.running.has_steps():
                self.running.journal.matcher.notify()  # This wakes `stop_at_new_call`.

    def limit_catching_up(self) -> None:
        assert self.effect_log is not None
        runtime, has_more = self.inbox.runtime, any(self.effect_log.results_ahead())
        if self._catching_up is not None:
            if has_more:
                return
            runtime.timers.cancel(self._catching_up)
        seconds = min(self.turn_loop.node.shutdown, math.inf if has_more else _AFTER_CATCHING_UP)
        self._catching_up = runtime.timers.call_at(
            runtime.loop.time() + seconds, self._interrupt_now
        )

    async def stop_at_new_call(self) -> None:
        journal = self.effect_log
        assert journal is not None
        matcher, lane = journal.matcher, journal.place().lane
        while not self.turn_loop.is_cancelled() and any(
            step.task is not None or matcher.is_beside(step.lane, lane)
            for step in journal.results_ahead()
        ):
            await matcher.changed()
        self._interrupt_now()
        await checkpoint_if_cancelled()

    # Signals, streams, checkpoints and the ledger.

    def on_pause(self) -> None:
        if self.running is not None:
            self.running.reset_crash_count()
            self.inbox.may_be_idle()

    async def wait_for(self, key: SignalKey, signal: Signal[T], timeout: float | None) -> object:
        if (journal := self.effect_log) is None:
            raise RuntimeError(
                f"{self.inbox.path}: wait_for belongs in a turn, and this one is over"
            )
        return await signals.wait_for(journal, key, signal, timeout, self.wake_times)

    def _reader_for(self, chunk: object) -> Stream[object] | None:
        """The chunk is also kept, because a later reader with the same id gets all the chunks."""
        stored = self.running
        assert stored is not None
        if stored.id is not None and not isinstance(chunk, TransientChunk):
            handler, codec = stored.message.handler, self.inbox.storage.codec
            title = f"{self.inbox.path}: a chunk of {handler.name}"
            stored.add_chunk(codec.encode(chunk, chunk_type(handler.function), title))
        return stored.reader()

    async def list_checkpoints(self) -> list[Checkpoint]:
        readers = await self._checkpoint_readers()
        return [read() for read in readers.values()] or await super().list_checkpoints()

    async def scratchpad_at(self, checkpoint_id: int) -> object:
        readers = await self._checkpoint_readers()
        if checkpoint_id not in readers:
            raise unknown_checkpoint(self.inbox.path, checkpoint_id, [*readers])
        return readers[checkpoint_id]().scratchpad

    async def _checkpoint_readers(self) -> dict[int, Callable[[], Checkpoint]]:
        inbox, upgrade = self.inbox, self.turn_loop.actor.upgrade
        with inbox.kept_awake():
            records = await inbox.storage.session.read(inbox.path, [kinds.CHECKPOINT, kinds.ENTRY])
        return self.stored_scratchpad.read_all(records, upgrade)

    async def save_checkpoint(self) -> None:
        revision = self.stored_scratchpad.amendment(self.turn_loop.checkpoints.latest())
        if revision.changes:
            await self.inbox.storage.writer.write(revision.changes).wait()
        revision.done()
        self.has_unsaved_checkpoint = False

    def write_ledger(self, key: str, value: Json) -> None:
        """Writes keep their order, so this is on disk before whatever the turn writes next."""
        super().write_ledger(key, value)
        self.inbox.storage.writer.write([Record(self.inbox.path, kinds.LEDGER, key, dumps(value))])


def _stored(message: Message) -> StoredMessage:
    assert isinstance(message.reply, StoredMessage)
    return message.reply
