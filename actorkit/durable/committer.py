"""Makes the outcome of a durable turn final. The outcome is stored before any asker receives it.

The turn loop calls `begin` and `run`, and then either `commit`, or `abort` and `finish_abort`. A
turn ends in one of four ways:

- It succeeds. One transaction deletes the message, and stores the reply and the scratchpad. A
  message that is forwarded stays in the store instead: see `forwarding`.
- It fails. One transaction deletes the message, and stores the error and perhaps a dead letter.
- The actor is stopped. The message stays in the store, and runs first at the next start.
- It is *held back*, because the store fails or has data that this code cannot read. The message is
  not at fault, so it is kept for a later run.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Awaitable
from contextlib import suppress
from typing import TypeVar

import anyio
from anyio.lowlevel import cancel_shielded_checkpoint, checkpoint, checkpoint_if_cancelled

from supervisors import Backoff
from supervisors.lowlevel import backoff_seconds
from supervisors.utils import leaf_errors

from ..base import ActorStopped, DataError, ReplayDiverged, Sliced, StoreError, run_in_slices
from ..codec import Arguments, Json, chunk_type, dumps, encode_error, result_type
from ..core import (
    ActorMessage,
    Alarm,
    Checkpoint,
    CommitCondition,
    ExternalCommitter,
    Failure,
    Signal,
    SignalKey,
    Stream,
    TransientChunk,
    TurnLoop,
    is_about_to_stop,
)
from ..journal import Journal, Step
from ..store import Change, Conflict, Expect, Record, Rejected, kinds, read_all
from ..values import ATOMS, NotSmall, isolate, with_pauses
from . import crash_loop, signals
from .dead_letters import dead_letter_for
from .entries import Revision
from .inbox import DurableInbox
from .message_records import ForwardRecord, ReplyRecord
from .signals import StoredSignal
from .stored_message import DurableFailure, StoredMessage, stored_message_of
from .stored_scratchpad import StoredScratchpad

T = TypeVar("T")

_STORE_BACKOFF = Backoff(initial=0.05, maximum=2)
_STOP_CHECK_INTERVAL = 0.05
# For how long an interrupted turn may go on with its own code after its last recorded result.
_GRACE_AFTER_CATCHING_UP = 1.0
_CHANGES_FREED_AT_ONCE = 5000


class StoredCommitCondition(CommitCondition):
    """A condition that the store checks in the transaction that commits a turn."""

    @abstractmethod
    def condition(self) -> Expect: ...

    @abstractmethod
    def lose(self) -> None:
        """Called when the store has refused a commit that carried the condition."""


class StoreCommitter(ExternalCommitter):
    """It also implements the journal's `TurnControl`, where those methods are documented."""

    __slots__ = (
        "inbox",
        "stored_scratchpad",
        "has_unsaved_checkpoint",
        "wake_times",
        "running",
        "_aborted",
        "_is_outcome_decided",
        "_held_back_by",
        "_held_back_in_a_row",
        "_is_backing_off",
        "_catch_up_timer",
    )

    stored_scratchpad: StoredScratchpad

    def __init__(self, turn_loop: TurnLoop) -> None:
        super().__init__(turn_loop)
        assert isinstance(turn_loop.inbox, DurableInbox)
        self.inbox, turn_loop.inbox.committer = turn_loop.inbox, self
        self.has_unsaved_checkpoint = False
        """The latest checkpoint is not stored yet: it is new, or the lifespan has changed it."""
        self.wake_times: dict[Step, float | None] = {}
        """When each `wait_for` times out, or None if the actor must stay in memory for the wait."""
        self.running: StoredMessage | None = None
        self._aborted: tuple[Failure, BaseException] | None = None
        """How the turn failed, between `abort` and `finish_abort`."""
        self._is_outcome_decided = False
        """The turn's outcome is being written, so an interruption comes too late."""
        self._held_back_by: StoreError | DataError | None = None
        self._held_back_in_a_row = 0
        self._is_backing_off = False
        self._catch_up_timer: Alarm | None = None

    @property
    def effect_log(self) -> Journal | None:
        return None if self.running is None else self.running.journal

    # A turn that succeeds.

    async def wait_until_ready(self) -> None:
        if self._is_backing_off and not self.turn_loop.ending:
            random = self.inbox.runtime.random
            try:
                await anyio.sleep(backoff_seconds(_STORE_BACKOFF, self._held_back_in_a_row, random))
            finally:
                self._is_backing_off = False

    def on_idle(self) -> None:
        self.inbox.update_idle_state()

    async def begin(self, message: ActorMessage) -> Arguments | None:
        stored, inbox = stored_message_of(message), self.inbox
        if inbox.family is not None:
            inbox.family.mark_busy(inbox)
        inbox.store_waiting_asks()
        is_fresh = not (stored.is_stored or stored.known_failure or stored.is_refused)
        if (self.has_unsaved_checkpoint or not is_fresh) and not await self._prepare(stored):
            return None
        if stored.has_journal():
            await run_in_slices(stored.journal.begin_run(), checkpoint)
            if self.turn_loop.is_cancelled():
                return None
        arguments = message.args, message.kwargs
        if message.kwargs or not ATOMS.issuperset(map(type, message.args)):
            # The handler may change its arguments, and a later run needs the originals.
            return isolate(arguments)
        return arguments

    async def _prepare(self, stored: StoredMessage) -> bool:
        """Make the writes that must precede the turn, and return whether the turn may run."""
        if stored.first_write is not None:
            await stored.first_write.ended()
        if self.inbox.is_orphaned(stored):
            stored.mark_interrupted()
        if stored.is_interrupted and not (stored.known_failure or stored.must_catch_up()):
            stored.known_failure = "interrupted", self.inbox.interrupted_before(stored.message)
        if stored.is_refused or stored.known_failure is not None:
            return False
        try:
            if self.has_unsaved_checkpoint:
                await self.save_checkpoint()
            if stored.is_suspect:
                await crash_loop.count_crash(stored)
            elif stored.record.turn is not None and not stored.record.cut:
                # A retried dead letter already has steps, so steps do not show that it has begun.
                stored.record.cut = True
                await stored.rewrite().wait()
        except (StoreError, DataError) as error:
            self.hold_back(error)
        return stored.known_failure is None and not self.turn_loop.is_cancelled()

    async def run(self, message: ActorMessage, handler_call: Awaitable[T]) -> T:
        self.running = stored = stored_message_of(message)
        try:
            stored.begin_run()
            if stored.has_steps():
                signals.retake_signals(stored.journal)
                if stored.is_interrupted:
                    self.limit_catching_up()
            result = await handler_call
            if stored.has_steps():
                stored.journal.divergence.check_at_end_of_turn()
            return result
        except BaseException as error:
            if self.is_held_back() and isinstance(error, Exception):
                # A failure of the store must not count as a crash of the actor.
                await checkpoint_if_cancelled()
            await self.cancel_if_caused_by_stop(error)
            raise
        finally:
            self.running = None
            if self._catch_up_timer is not None:
                self.inbox.runtime.timers.cancel(self._catch_up_timer)
                self._catch_up_timer = None
                self._interrupt_now()

    def check_result(self, message: ActorMessage, result: object) -> None:
        if stored_message_of(message).id is not None and self.turn_loop.forward is None:
            title = f"{self.inbox.path}: the reply of {message.handler.name}"
            self.inbox.storage.codec.check_size(result, title)

    async def commit(self, message: ActorMessage, result: object) -> bool:
        if self.turn_loop.is_cancelled():
            return False
        stored, handler = stored_message_of(message), message.handler
        reply: ReplyRecord | ForwardRecord | None = None
        if stored.pending_forward is not None:
            reply = stored.pending_forward
        elif stored.id is not None and handler.kind == "stream":
            reply = stored.reply_record(value=None)
        elif stored.id is not None:
            title = f"{self.inbox.path}: the reply of {handler.name}"
            value = self.inbox.storage.codec.encode(result, result_type(handler.function), title)
            reply = stored.reply_record(value=value)
        try:
            await self._write_outcome(stored, reply, [], save_scratchpad=True)
        except StoreError as error:
            self._held_back_by = error
            return False
        self._reset(stored)
        return True

    async def _write_outcome(
        self,
        stored: StoredMessage,
        reply: ReplyRecord | ForwardRecord | None,
        changes: list[Change],
        *,
        save_scratchpad: bool,
    ) -> None:
        """In one transaction, delete the message and store the reply and perhaps the scratchpad."""
        turn_loop, name = self.turn_loop, stored.message.handler.name
        conditions: list[StoredCommitCondition] = []
        if save_scratchpad and turn_loop.commit_conditions:
            turn_loop.check_commit_conditions()
            conditions = [
                each
                for each in turn_loop.commit_conditions
                if isinstance(each, StoredCommitCondition) and each.covers(stored.message)
            ]
            changes += [each.condition() for each in conditions]
        self._is_outcome_decided, turn_loop.deadline.at = True, math.inf
        if save_scratchpad:
            copy, revision = await run_in_slices(
                self._copy_and_encode(name), cancel_shielded_checkpoint
            )
            changes += revision.changes
            for _, signal in turn_loop.taken_signals:
                assert isinstance(signal, StoredSignal)
                changes.append(kinds.delete_one(turn_loop.path, kinds.SIGNAL, signal.key))
        try:
            if isinstance(reply, ForwardRecord):
                await stored.write_forward(reply, changes).wait()
            else:
                await stored.write_outcome(reply, changes).wait()
        except Conflict:
            for condition in conditions:
                condition.lose()
            turn_loop.check_commit_conditions()
            raise
        if save_scratchpad:
            if len(changes) > _CHANGES_FREED_AT_ONCE:
                revision.changes.clear()
                await run_in_slices(_free(changes), cancel_shielded_checkpoint)
            revision.apply()
            turn_loop.checkpoints.keep((name, copy))
            turn_loop.taken_signals, self.has_unsaved_checkpoint = (), False
        self._held_back_in_a_row = 0
        if not isinstance(reply, ForwardRecord):
            self.inbox.close_stored_message(stored, reply)

    def _copy_and_encode(self, handler: str) -> Sliced[tuple[object, Revision]]:
        turn_loop, stored_scratchpad = self.turn_loop, self.stored_scratchpad

        def check_and_copy(scratchpad: object) -> object:
            stored_scratchpad.check_size(scratchpad)
            return turn_loop.checkpoints.prepare(handler, scratchpad)[1]

        try:
            copy = turn_loop.checkpoints.copy_if_small(turn_loop.actor.scratchpad)
        except (NotSmall, ValueError):  # `check_size` explains a value that is nested too deeply.
            pass
        else:
            return copy, (yield from stored_scratchpad.next_checkpoint(copy, handler))
        copy = yield from turn_loop.read_scratchpad(check_and_copy)
        return copy, (yield from with_pauses(stored_scratchpad.next_checkpoint(copy, handler)))

    async def _roll_back(self) -> None:
        await run_in_slices(self.turn_loop.roll_back(), cancel_shielded_checkpoint)

    def _reset(self, stored: StoredMessage) -> None:
        self._held_back_by, self._aborted, self._is_outcome_decided = None, None, False
        stored.end_isolation()
        if stored not in self.inbox.stored_messages:
            stored.break_cycles()

    # A turn that fails.

    def abort(self, message: ActorMessage, outcome: Failure, error: BaseException) -> None:
        self._aborted, self._is_outcome_decided = self._aborted or (outcome, error), True

    async def finish_abort(self) -> None:
        """Store how the turn ended. A cancellation waits until the writes have finished."""
        turn_loop, held_back_by = self.turn_loop, self._held_back_by
        if self._aborted is None or (message := turn_loop.message) is None:
            return
        stored, (outcome, error) = stored_message_of(message), self._aborted
        if stored.known_failure is not None:
            await self._fail(stored, *stored.known_failure)
        elif isinstance(held_back_by, Rejected) and outcome != "interrupted":
            await self._fail(stored, "crashed", held_back_by)  # No later attempt could succeed.
        elif held_back_by is not None and outcome != "interrupted":
            await self._roll_back()
            self._postpone(stored, held_back_by)
        elif outcome != "stopped":
            await self._fail(stored, outcome, error)
        elif not stored.is_refused:
            await self._roll_back()
            crash_loop.record_stop(stored, turn_loop.crash)
            turn_loop.report(message, outcome, error)
            self._requeue(stored, error, readers_wait=True)
        turn_loop.release(message)
        self._reset(stored)
        self.inbox.notify()

    async def _fail(
        self, stored: StoredMessage, outcome: DurableFailure, error: BaseException
    ) -> None:
        """Store the failure as the message's final outcome, with a dead letter if one is needed."""
        turn_loop, message, storage = self.turn_loop, stored.message, self.inbox.storage
        save_scratchpad = (
            outcome in message.handler.commits_if and stored.has_run and not stored.known_failure
        )
        if not save_scratchpad:
            await self._roll_back()
        has_crashed = outcome in ("crashed", "died")
        error_for_askers = turn_loop.crash_error(message, error) if has_crashed else error
        reply: ReplyRecord | None = stored.reply_record(
            error=encode_error(storage.codec, error_for_askers)
        )
        if outcome == "withdrawn" and not stored.is_asked_by_durable_turn():
            reply = None  # The message never ran, so its id may be used again.
        # A turn that has diverged is half done, and only its dead letter keeps its records.
        has_diverged = any(isinstance(each, ReplayDiverged) for each in leaf_errors(error))
        needs_letter = (has_crashed or outcome == "raised") and (stored.told or has_diverged)
        letter_id, letter = "", list[Change]()
        if needs_letter:
            work = dead_letter_for(stored, error)
            letter_id, letter = await run_in_slices(work, cancel_shielded_checkpoint)
        try:
            try:
                await self._write_outcome(stored, reply, [*letter], save_scratchpad=save_scratchpad)
            except Rejected:
                await self._roll_back()
                if not await self._write_reduced_outcome(stored, reply, letter[:1]):
                    letter_id = ""
        except Exception as write_error:
            if save_scratchpad:
                await self._roll_back()
            stored.known_failure = (outcome, error)
            stored.fail(error_for_askers)
            self._postpone(stored, write_error)
            return
        if outcome != "withdrawn":
            turn_loop.report(message, "crashed" if has_crashed else outcome, error)
        if needs_letter:
            turn_loop.runtime.add_dead_letter(
                turn_loop.path, message, error, logged=outcome == "crashed", id=letter_id
            )
        stored.fail(error_for_askers)

    async def _write_reduced_outcome(
        self, stored: StoredMessage, reply: ReplyRecord | None, letter: list[Change]
    ) -> bool:
        """Retry a rejected outcome with fewer records, and return whether the letter was stored."""
        stored.journal.at_turn_end.clear()
        with suppress(Rejected):
            await self._write_outcome(stored, reply, letter, save_scratchpad=False)
            return True
        await self._write_outcome(stored, None, [], save_scratchpad=False)
        return False

    def _postpone(self, stored: StoredMessage, cause: Exception) -> None:
        """Keep the message for a later run, after a failure that is not the message's fault."""
        error_for_askers = self.turn_loop.crash_error(stored.message, cause)
        if stored.known_failure is None:
            self.turn_loop.report(stored.message, "crashed", cause)
        if not isinstance(cause, StoreError):
            self.turn_loop.end(cause)
        elif stored.id is None and not stored.told:
            # Without an id, the asker could never get the result of a later run.
            stored.known_failure = stored.known_failure or ("withdrawn", cause)
        if not (stored.is_stored or stored.told):
            self.inbox.close_with_error(stored, error_for_askers)
            return
        self._is_backing_off = isinstance(cause, StoreError)
        self._held_back_in_a_row += 1
        self._requeue(stored, error_for_askers, readers_wait=False)
        if self._is_backing_off:
            self.inbox.fail_unstored_asks(cause)

    def _requeue(self, stored: StoredMessage, error: BaseException, *, readers_wait: bool) -> None:
        if self.inbox.closed:
            self.inbox.undeliverable(stored.message, error)
        else:
            stored.fail_transient_askers(error, readers_wait=readers_wait)
            self.inbox.queue_again(stored.message, first=True)

    def hold_back(self, error: StoreError | DataError) -> None:
        if self.turn_loop.message is not None and not self._is_outcome_decided:
            self._held_back_by = self._held_back_by or error
            self.turn_loop.cancel_turn()

    def is_held_back(self) -> bool:
        return self._held_back_by is not None

    def is_stalled(self) -> bool:
        """Whether the actor waits for the store or for a signal. A drain does not wait for it."""
        turn_loop = self.turn_loop
        return self._is_backing_off or (turn_loop.wait_node.paused and bool(turn_loop.message))

    async def wait_if_about_to_stop(self) -> None:
        if self.running is not None and self.running.is_asked_during_clean_up:
            return
        while is_about_to_stop(self.turn_loop.node):  # noqa: ASYNC110 (no event marks its end)
            await anyio.sleep(_STOP_CHECK_INTERVAL)

    async def cancel_if_caused_by_stop(self, error: BaseException) -> None:
        if all(isinstance(each, ActorStopped) for each in leaf_errors(error)):
            await self.wait_if_about_to_stop()
            if self.turn_loop.ending:
                await checkpoint_if_cancelled()

    # Interruptions. If a handler commits when it is interrupted, its turn first *catches up*: it
    # reads its recorded results. Otherwise the work of an earlier run would be lost.

    def interrupt(self) -> None:
        message = None if self._is_outcome_decided else self.turn_loop.message
        stored = None if message is None else stored_message_of(message)
        if stored is None or stored.is_suspect or not stored.must_catch_up():
            self._interrupt_now()
        elif self.running is None:
            stored.mark_interrupted()  # The handler is about to begin, and will catch up.
        elif stored.journal.is_catching_up():
            stored.mark_interrupted()
            self.limit_catching_up()
        else:
            self._interrupt_now()

    def _interrupt_now(self) -> None:
        if not self._is_outcome_decided:
            super().interrupt()
            if self.running is not None and self.running.has_steps():
                self.running.journal.matcher.notify()  # This wakes `stop_at_new_call`.

    def limit_catching_up(self) -> None:
        assert self.effect_log is not None
        runtime, has_more = self.inbox.runtime, any(self.effect_log.reachable_results())
        if self._catch_up_timer is not None:
            if has_more:
                return
            runtime.timers.cancel(self._catch_up_timer)
        seconds = min(
            self.turn_loop.node.shutdown, math.inf if has_more else _GRACE_AFTER_CATCHING_UP
        )
        self._catch_up_timer = runtime.timers.call_at(
            runtime.loop.time() + seconds, self._interrupt_now
        )

    async def stop_at_new_call(self) -> None:
        journal = self.effect_log
        assert journal is not None
        matcher, lane = journal.matcher, journal.position().lane
        while not self.turn_loop.is_cancelled() and any(
            step.task is not None or matcher.is_other_branch(step.lane, lane)
            for step in journal.reachable_results()
        ):
            await matcher.changed()
        self._interrupt_now()
        await checkpoint_if_cancelled()

    # Signals, streams, checkpoints and the ledger.

    def on_pause(self) -> None:
        if self.running is not None:
            self.running.reset_crash_count()
            self.inbox.update_idle_state()

    async def wait_for(self, key: SignalKey, signal: Signal[T], timeout: float | None) -> T:
        if (journal := self.effect_log) is None:
            raise RuntimeError(
                f"{self.inbox.path}: wait_for belongs in a turn, and this one is over"
            )
        return await signals.wait_for(journal, key, signal, timeout, self.wake_times)

    def _reader_for(self, chunk: object) -> Stream[object] | None:
        """Also keep the chunk, because a later reader with the same id gets all the chunks."""
        stored = self.running
        assert stored is not None
        if stored.id is not None and not isinstance(chunk, TransientChunk):
            handler, codec = stored.message.handler, self.inbox.storage.codec
            title = f"{self.inbox.path}: a chunk of {handler.name}"
            stored.add_chunk(codec.encode(chunk, chunk_type(handler.function), title))
        return stored.reader()

    async def list_checkpoints(self) -> list[Checkpoint]:
        return await self._read_checkpoints(None) or await super().list_checkpoints()

    async def scratchpad_at(self, checkpoint_id: int) -> object:
        [found] = await self._read_checkpoints(checkpoint_id)
        return found.scratchpad

    async def _read_checkpoints(self, only_id: int | None) -> list[Checkpoint]:
        inbox, stored, upgrade = self.inbox, self.stored_scratchpad, self.turn_loop.actor.upgrade
        with inbox.kept_awake(), stored.keeping_garbage():
            await inbox.storage.writer.settled()
            kinds_read = [kinds.CHECKPOINT, kinds.ENTRY]
            records = await read_all(inbox.storage.session, inbox.path, kinds_read)
            if inbox.closed and only_id is None:  # A new start may have deleted entries meanwhile.
                raise inbox.runtime.absent(inbox.path)
            work = with_pauses(stored.read_checkpoints(records, upgrade, only_id))
            return await run_in_slices(work, checkpoint)

    async def save_checkpoint(self) -> None:
        encoding = self.stored_scratchpad.amend_checkpoint(self.turn_loop.checkpoints.committed)
        revision = await run_in_slices(with_pauses(encoding), checkpoint)
        if revision.changes:
            await self.inbox.storage.writer.write(revision.changes).wait()
        revision.apply()
        self.has_unsaved_checkpoint = False

    def write_ledger(self, key: str, value: Json) -> None:
        """Writes keep their order, so the entry is stored before the turn's next write."""
        super().write_ledger(key, value)
        self.inbox.storage.writer.write([Record(self.inbox.path, kinds.LEDGER, key, dumps(value))])


def _free(changes: list[Change]) -> Sliced[None]:
    while changes:
        del changes[-_CHANGES_FREED_AT_ONCE:]
        yield
