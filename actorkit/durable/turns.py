"""The turns of a durable actor: however one ends, the store hears of it before the asker."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from supervisors.errors import leaves
from supervisors.policy import Backoff, pause_for

from ..base import ActorStopped, DataError, ReplayDiverged, StoreError
from ..codec import Json, chunk_type, dumps, encode_error, result_type
from ..core.cell import Cell
from ..core.checkpoints import Checkpoint, unknown_checkpoint
from ..core.inbox import Inbox
from ..core.message import Message, current_turn
from ..core.signals import Key, Pausing, Signal
from ..core.stream import Fleeting, Stream, pump
from ..core.supervised import is_doomed
from ..core.timers import Alarm
from ..core.turns import Turns
from ..values import ATOMS, isolate
from . import crash_loop, kinds, signals
from .fence import StoredFence
from .inbox import DurableInbox
from .interrupts import is_orphaned
from .journal import Journal
from .store import Change, Conflict, Record, Rejected
from .stored_message import StoredMessage
from .stored_scratchpad import StoredScratchpad

_WHILE_THE_STORE_FAILS = Backoff(initial=0.05, maximum=2)
_DOOM_CHECK = 0.05
# For how long an interrupted turn may go on with its own code after its last recorded result.
_AFTER_CATCHING_UP = 1.0


class DurableTurns(Turns):
    __slots__ = (
        "state",
        "unsaved",
        "wakings",
        "running",
        "_ended",
        "_sealed",
        "_obstacle",
        "_failures",
        "_backing_off",
        "_catching_up",
    )

    inbox: DurableInbox
    state: StoredScratchpad

    def __init__(self, cell: Cell, inbox: Inbox) -> None:
        super().__init__(cell, inbox)
        self.unsaved = False
        """The latest checkpoint is new, or was changed by the lifespan, and is not stored yet."""
        self.wakings: dict[object, float | None] = {}
        """For each `wait_for`, when it times out; None if a member must not sleep in it."""
        self.running: StoredMessage | None = None
        """Whose handler is running."""
        self._ended: tuple[str, BaseException] | None = None
        """How the turn failed, until the store has been told."""
        self._sealed = False
        """The turn's outcome is decided."""
        self._obstacle: StoreError | DataError | None = None
        self._failures = 0
        self._backing_off = False
        self._catching_up: Alarm | None = None

    @property
    def journal(self) -> Journal | None:
        return None if self.running is None else self.running.journal

    effect_log = journal

    def interrupt(self) -> None:
        stored_message = (
            None if self.message is None or self._sealed else _stored_message_of(self.message)
        )
        if (
            stored_message is None
            or stored_message.suspect
            or not stored_message.keeps_recorded_work()
        ):
            self._interrupt_now()
        elif self.running is None:
            stored_message.mark_interrupted()  # Its handler is about to begin, and will catch up.
        elif stored_message.journal.is_catching_up():
            stored_message.mark_interrupted()
            self.limit_catching_up()
        else:
            self._interrupt_now()

    def _interrupt_now(self) -> None:
        if not self._sealed:
            super().interrupt()
            if self.running is not None and self.running.has_steps():
                self.running.journal.matcher.notify()  # For `stop_at_new_call`.

    def limit_catching_up(self) -> None:
        """An interrupted turn runs on until its first new call, unless it waits for too long."""
        assert self.journal is not None
        timers, has_more = self.runtime.timers, any(self.journal.results_ahead())
        if self._catching_up is not None:
            if has_more:
                return
            timers.cancel(self._catching_up)
        seconds = self.cell.shutdown if has_more else min(self.cell.shutdown, _AFTER_CATCHING_UP)
        self._catching_up = timers.call_at(self.runtime.loop.time() + seconds, self._interrupt_now)

    async def stop_at_new_call(self) -> None:
        """Cancel the interrupted turn, once its other tasks have read their results.

        It returns only inside a shielded scope, so that a clean-up can still make its calls.
        """
        journal = self.journal
        assert journal is not None
        matcher, lane = journal.matcher, journal.place().lane
        while not self._was_cut() and any(
            step.task is not None or matcher.is_beside(step.lane, lane)
            for step in journal.results_ahead()
        ):
            await matcher.changed()
        self._interrupt_now()
        await checkpoint_if_cancelled()

    def hold_back(self, obstacle: StoreError | DataError) -> None:
        """Cut off the turn for a reason that is not its own, and keep its message."""
        if self.message is not None and not self._sealed and self._scope is not None:
            self._obstacle = self._obstacle or obstacle
            self._scope.cancel()

    def is_held_back(self) -> bool:
        return self._obstacle is not None

    def will_run_again(self) -> bool:
        return self.running is not None and (self.ending or self.is_held_back())

    def is_stalled(self) -> bool:
        """It waits for something that a closing system will not bring."""
        return self._backing_off or (self.wait_node.paused and self.message is not None)

    def on_pause(self) -> None:
        if self.running is not None:
            crash_loop.reset_crash_count(self.running)
            self.inbox.may_be_idle()

    async def wait_for(self, key: Key, signal: Signal[Any], timeout: float | None) -> Any:
        if self.journal is None:
            raise RuntimeError(f"{self.path}: wait_for belongs in a turn, and this one is over")
        return await signals.wait_for(self.journal, key, signal, timeout)

    async def wait_for_arrival(self, path: str) -> None:
        """Stored work begins as soon as its actor is spawned, which may be before its peers are."""
        runtime, message = self.runtime, self.message
        if (
            message is None
            or message.first_serial
            or is_doomed(self.cell)
            or runtime.can_reach(path)
        ):
            return
        runtime.expected[wait := Pausing(f"waits for {path} to be spawned", self.wait_node)] = path
        try:
            with anyio.move_on_after(runtime.root.policy.startup):
                await wait.paused()
        finally:
            del runtime.expected[wait]

    async def wait_if_doomed(self) -> None:
        """An error that a shutdown or a group's restart has caused must not decide the turn.

        Those that it calls may be stopped before it is, so it waits to be cut off in its turn.
        """
        if self.running is not None and self.running.for_clean_up:
            return  # The stop is waiting for this very turn.
        while is_doomed(self.cell):  # noqa: ASYNC110 (a restart that is called off gives no notice)
            await anyio.sleep(_DOOM_CHECK)

    async def cancel_if_caused_by_stop(self, error: BaseException) -> None:
        if all(isinstance(each, ActorStopped) for each in leaves(error)):
            await self.wait_if_doomed()
            if self.ending:
                await checkpoint_if_cancelled()

    async def list_checkpoints(self) -> list[Checkpoint]:
        stored = await self._stored_checkpoints()
        return [read() for read in stored.values()] or self.checkpoints.list()

    async def scratchpad_at(self, checkpoint_id: int) -> Any:
        stored = await self._stored_checkpoints()
        if checkpoint_id not in stored:
            raise unknown_checkpoint(self.path, checkpoint_id, [*stored])
        return stored[checkpoint_id]().scratchpad

    async def _stored_checkpoints(self) -> dict[int, Callable[[], Checkpoint]]:
        upgrade = self.actor.upgrade
        with self.inbox.visited():
            session = self.inbox.storage.session
            records = await session.read(self.path, [kinds.CHECKPOINT, kinds.ENTRY])
        return self.state.read_all(records, upgrade)

    async def save_checkpoint(self) -> None:
        save = self.state.amendment(self.checkpoints.latest())
        if save.changes:
            await self.inbox.storage.writer.write(save.changes).wait()
        save.done()
        self.unsaved = False

    async def serve(self) -> None:
        try:
            await super().serve()
        finally:
            await self._settle()

    async def _take_turns(self) -> None:
        await self._settle()
        inbox, loop = self.inbox, self.runtime.loop
        while not self.ending:
            if self._backing_off:
                await self._back_off()
            if not len(inbox.mailbox):
                current_turn.set(None)
                inbox.may_be_idle()
                inbox.sleepers.append(sleeper := loop.create_future())
                await sleeper
            elif not await self._take(inbox.mailbox.get_nowait()):
                return

    async def _back_off(self) -> None:
        try:
            await anyio.sleep(
                pause_for(_WHILE_THE_STORE_FAILS, self._failures, self.runtime.random)
            )
        finally:
            self._backing_off = False

    async def _take(self, message: Message) -> bool:
        """Whether the turn committed. If not, it leaves `message` set, or raises."""
        stored_message, handler, runtime = (
            _stored_message_of(message),
            message.handler,
            self.runtime,
        )
        self.message, message.taker, self.began = message, self, runtime.loop.time()
        await self.contexts.switch(message, runtime.root.context)
        current_turn.set(message)
        if self.inbox.family is not None:
            self.inbox.family.works(self.inbox)
        self.inbox.store_waiting_asks()
        is_ready = not (
            stored_message.storing or stored_message.verdict or stored_message.void or self.unsaved
        )
        if not (is_ready or await self._make_ready(stored_message)):
            return False
        self.running = stored_message
        if runtime.interceptor is not None:
            runtime.interceptor.turn_began(self, message, stored_message.fields["arguments"])
        stored_message.begin_run()
        if stored_message.has_steps():
            signals.reserve(stored_message.journal)
            if stored_message.is_interrupted:
                self.limit_catching_up()
        self._deadline.at = runtime.loop.time() + handler.timeout
        if self._deadline.at < self._deadline.alarm_at:
            self._deadline.arm()
        try:
            args, kwargs = message.args, message.kwargs
            if kwargs or not ATOMS.issuperset(map(type, args)):
                args, kwargs = isolate((args, kwargs))  # It may change them, and run again.
            work = handler.function(self.actor, *args, **kwargs)
            streams = handler.kind == "stream"
            result = await (pump(work, self.hand_over) if streams else work)
            if stored_message.has_steps():
                stored_message.journal.divergence.check_at_the_end()
        except BaseException as error:
            if self._obstacle is not None and isinstance(error, Exception):
                return False  # However the handler passes it on, it is not the actor's crash.
            await self.cancel_if_caused_by_stop(error)
            self._stuck_at = error.__traceback__
            raise
        finally:
            self.running = None
            if self._catching_up is not None:
                runtime.timers.cancel(self._catching_up)
                self._catching_up = None
                self._interrupt_now()
        for check in runtime.before_commit:
            check(self)
        return not self._was_cut() and await self._commit(stored_message, result)

    async def _make_ready(self, stored_message: StoredMessage) -> bool:
        if stored_message.storing is not None:
            await stored_message.storing.ended()
        if is_orphaned(stored_message):
            stored_message.mark_interrupted()
        if (
            stored_message.is_interrupted
            and stored_message.verdict is None
            and not stored_message.keeps_recorded_work()
        ):
            stored_message.verdict = (
                "interrupted",
                self.inbox.interrupted_before(stored_message.message),
            )
        if stored_message.void or stored_message.verdict is not None:
            return False
        try:
            if self.unsaved:
                await self.save_checkpoint()
            if stored_message.suspect:
                await crash_loop.count(stored_message)
            elif "turn" in stored_message.fields and "cut" not in stored_message.fields:
                # A dead letter's old steps cannot show that it began.
                stored_message.fields["cut"] = True
                await stored_message.write([], rewrite=True).wait()
        except (StoreError, DataError) as obstacle:
            self.hold_back(obstacle)
        return stored_message.verdict is None and not self._was_cut()

    def write_ledger(self, key: str, value: Json) -> None:
        """Writes keep their order, so this is on disk before whatever the turn writes next."""
        super().write_ledger(key, value)
        self.inbox.storage.writer.write([Record(self.path, kinds.LEDGER, key, dumps(value))])

    def push(self, chunk: Any) -> None:
        if (reader := self._keep_chunk(chunk)) is not None:
            reader.push(chunk)

    async def hand_over(self, chunk: Any) -> None:
        if (reader := self._keep_chunk(chunk)) is not None:
            await reader.hand_over(self.wait_node, chunk)
        else:
            await self.runtime.loop.checkpoint()

    def _keep_chunk(self, chunk: Any) -> Stream[Any] | None:
        """Whoever asks again by id is owed the chunks from the first. Returns today's reader."""
        stored_message = self.running
        assert stored_message is not None
        if stored_message.id is not None and not isinstance(chunk, Fleeting):
            handler = stored_message.message.handler
            title, kind = f"{self.path}: a chunk of {handler.name}", chunk_type(handler.function)
            stored_message.add_chunk(self.inbox.storage.codec.encode(chunk, kind, title))
        return stored_message.reader()

    async def _commit(self, stored_message: StoredMessage, result: Any) -> bool:
        message, handler, value = stored_message.message, stored_message.message.handler, None
        if stored_message.id is not None and handler.kind != "stream":
            title, kind = f"{self.path}: the reply of {handler.name}", result_type(handler.function)
            value = self.inbox.storage.codec.encode(result, kind, title)
        result = isolate(result)
        try:
            reply = None if stored_message.id is None else stored_message.reply(value=value)
            await self._acknowledge(stored_message, reply, keep=True)
        except StoreError as obstacle:
            self._obstacle = obstacle
            return False
        stored_message.succeed(result)
        self._turn_is_over(message)
        if self.runtime.interceptor is not None:
            self.runtime.interceptor.turn_ended(self, message, "returned", result)
        if self.runtime.events.listeners:
            self._report(message, "returned", None)
        return True

    async def _acknowledge(
        self,
        stored_message: StoredMessage,
        reply: Json,
        *,
        keep: bool,
        more: list[Change] | None = None,
    ) -> None:
        """One transaction for the reply, the message's removal and, with `keep`, the scratchpad."""
        changes, name = more or [], stored_message.message.handler.name
        fences: Sequence[StoredFence] = ()
        if keep and self.fences:
            self.check_fences()
            fences = [
                fence
                for fence in self.fences
                if isinstance(fence, StoredFence) and fence.covers(self.message)
            ]
            changes += [fence.condition() for fence in fences]
        if keep:
            saved = self.checkpoints.prepare(name, self.actor.scratchpad)
            save = self.state.next_checkpoint(self.actor.scratchpad, name)
            changes += save.changes
            for _, stored in self.taken_signals:
                changes.append(kinds.delete_one(self.path, kinds.SIGNAL, stored.key))
        self._sealed, self._deadline.at = True, math.inf
        try:
            await stored_message.end(reply, changes).wait()
        except Conflict:
            for fence in fences:
                fence.lose()
            self.check_fences()
            raise
        if keep:
            save.done()
            self.checkpoints.keep(saved)
            self.taken_signals, self.unsaved = (), False
        self._failures = 0
        self.inbox.close_stored_message(stored_message, reply)

    def _turn_is_over(self, message: Message) -> None:
        self.message = message.taker = self._obstacle = self._ended = None
        self.taken_signals, self._sealed = (), False
        crash_loop.end_isolation(stored_message := _stored_message_of(message))
        if stored_message not in self.inbox.stored_messages:
            stored_message.let_go()
        self.inbox.notify()

    def _conclude(self, message: Message, outcome: str, error: BaseException) -> None:
        self._ended, self._sealed = self._ended or (outcome, error), True

    async def _settle(self) -> None:
        """Finish a turn that did not commit. This never raises, and is never cut short."""
        if self._ended is None or (message := self.message) is None:
            return
        stored_message, (outcome, error) = _stored_message_of(message), self._ended
        if stored_message.verdict is not None:
            await self._fail(stored_message, *stored_message.verdict)
        elif isinstance(self._obstacle, Rejected) and outcome != "interrupted":
            # No later attempt could succeed.
            await self._fail(stored_message, "crashed", self._obstacle)
        elif self._obstacle is not None and outcome != "interrupted":
            self._roll_back()
            self._put_off(stored_message, self._obstacle)
        elif outcome != "stopped":
            await self._fail(stored_message, outcome, error)
        elif not stored_message.void:
            self._roll_back()
            crash_loop.cut_off(stored_message, self.crash)
            self._report(message, outcome, error)
            self._keep_for_later(stored_message, error, readers_wait=True)
        self._turn_is_over(message)

    async def _fail(
        self, stored_message: StoredMessage, outcome: str, error: BaseException
    ) -> None:
        message, storage = stored_message.message, self.inbox.storage
        keep = (
            outcome in message.handler.commits_if
            and stored_message.has_run
            and stored_message.verdict is None
        )
        if not keep:
            self._roll_back()
        heard = self.crashed(message, error) if outcome in ("crashed", "died") else error
        reply = stored_message.reply(error=encode_error(storage.codec, heard))
        if outcome == "withdrawn" and not stored_message.is_collected():
            reply = None  # It never ran, so sending it again is no repeat.
        # A turn that has diverged is half done, and only its dead letter keeps its records.
        has_diverged = any(isinstance(each, ReplayDiverged) for each in leaves(error))
        is_lost = outcome in ("crashed", "raised", "died") and (stored_message.told or has_diverged)
        letter_id, letter = (
            storage.letters.write_for(stored_message, error) if is_lost else ("", [])
        )
        try:
            try:
                await self._acknowledge(stored_message, reply, keep=keep, more=list(letter))
            except Rejected:
                self._roll_back()
                letter_id = await self._drop(stored_message, reply, letter_id, letter[:1])
        except Exception as obstacle:
            if keep:
                self._roll_back()
            stored_message.verdict = (outcome, error)
            stored_message.fail(heard)
            self._put_off(stored_message, obstacle)
            return
        if outcome != "withdrawn":
            self._report(message, outcome.replace("died", "crashed"), error)
        if is_lost:
            self.runtime.add_dead_letter(
                self.path, message, error, logged=outcome == "crashed", id=letter_id
            )
        stored_message.fail(heard)

    async def _drop(
        self, stored_message: StoredMessage, reply: Json, letter_id: str, letter: list[Change]
    ) -> str:
        """The store rejects a part of the turn's ending, so store less. Returns the letter's id."""
        stored_message.journal.on_commit.clear()
        with suppress(Rejected):
            await self._acknowledge(stored_message, reply, keep=False, more=letter)
            return letter_id
        await self._acknowledge(stored_message, None, keep=False)
        return ""

    def _put_off(self, stored_message: StoredMessage, obstacle: Exception) -> None:
        """The store fails, or holds what this code cannot read. The message is not to blame."""
        heard = self.crashed(stored_message.message, obstacle)
        if stored_message.verdict is None:
            self._report(stored_message.message, "crashed", obstacle)
        if not isinstance(obstacle, StoreError):
            self.end(obstacle)
        elif stored_message.id is None and not stored_message.told:
            # Its asker could never learn of a later run.
            stored_message.verdict = stored_message.verdict or ("withdrawn", obstacle)
        if stored_message.storing is None and not stored_message.told:
            self.inbox.close_stored_message(stored_message)
            stored_message.fail(heard)
            return
        self._backing_off = isinstance(obstacle, StoreError)
        self._failures += 1
        self._keep_for_later(stored_message, heard, readers_wait=False)
        if self._backing_off:
            self.inbox.turn_away_unstored(obstacle)

    def _keep_for_later(
        self, stored_message: StoredMessage, error: BaseException, *, readers_wait: bool
    ) -> None:
        if self.inbox.closed:
            self.inbox.undeliverable(stored_message.message, error)
        else:
            stored_message.fail_for_now(error, readers_wait=readers_wait)
            self.inbox.queue_again(stored_message.message, first=True)


def _stored_message_of(message: Message) -> StoredMessage:
    assert isinstance(message.reply, StoredMessage)
    return message.reply
