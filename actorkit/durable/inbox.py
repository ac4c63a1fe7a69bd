"""The inbox of a durable actor, which stores messages and deduplicates them by their ids.

The mailbox in memory mirrors the messages in the store. `send` queues a message and creates its
`StoredMessage`. If the message has an id, there are three cases:

- The id has a stored reply. The asker gets that reply, and no turn runs.
- The id belongs to an unfinished message. The asker joins the askers of that message.
- The id is new. The message is accepted like any other.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Protocol, TypeVar

import anyio
from anyio.lowlevel import checkpoint

from mailboxes import Overflow
from supervisors.lowlevel import current_incarnation

from ..base import ActorStopped, Deadlock, OutcomeUnknown, StoreError
from ..codec import (
    Arguments,
    Json,
    TypeMismatch,
    chunk_type,
    decode_error,
    dumps,
    encode_arguments,
    encode_error,
    is_larger,
    result_type,
)
from ..core import (
    DEFAULT_OPTIONS,
    ActorMessage,
    Handler,
    Inbox,
    PendingAsk,
    SendOptions,
    Signal,
    SignalKey,
    Stream,
    TurnLoop,
    children_of,
    current_turn_loop,
    handlers_named,
)
from ..journal import (
    DURABLE_ASK_PREFIX,
    RESEND_PREFIX,
    Step,
    changes_of,
    current_journal,
    step_of,
    stored_with,
    will_run_again,
    works_for_parent,
)
from ..store import ABSENT, Change, Record, Write, kinds, signal_fields
from .delays import StoredDelays
from .message_records import MessageRecord, ReplyRecord, check_options, record_of_message
from .paths import is_called_from
from .signals import StoredSignal, signal_key
from .storage import Storage
from .stored_message import StoredMessage, stored_message_of
from .timers import StoredTimers

if TYPE_CHECKING:
    from .committer import StoreCommitter

T = TypeVar("T")

MESSAGE_IS_KEPT = "the message is kept for its next start"
_ALWAYS_AWAKE = nullcontext()
_COPIED_UNCHECKED = 1_000_000  # Characters of JSON.


class Passivator(Protocol):
    """The methods of `FamilySupervisor` that an inbox calls."""

    def mark_busy(self, inbox: DurableInbox) -> None: ...

    def mark_idle(self, inbox: DurableInbox) -> None: ...

    def member_opened(self, inbox: DurableInbox) -> None: ...

    def member_terminated(self, inbox: DurableInbox) -> None: ...

    def child_terminated(self, inbox: DurableInbox) -> None: ...

    def alarm_while_awake(self, inbox: DurableInbox, busy: bool) -> Change: ...

    def alarm_for_child(self, path: str) -> list[Change]: ...


class _ReplyLookup:
    """An id that senders are checking, and its reply if a turn stores one during their check."""

    senders = 0
    reply: ReplyRecord | None = None


class DurableInbox(Inbox):
    __slots__ = (
        "storage",
        "family",
        "family_above",
        "committer",
        "stored_messages",
        "active_senders",
        "is_suspended",
        "_by_id",
        "_reply_lookups",
        "_unstored_asks",
    )

    durable = True
    committer: StoreCommitter
    _delays: StoredDelays | None
    _timers: StoredTimers | None

    def __init__(
        self,
        storage: Storage,
        path: str,
        capacity: int,
        overflow: Overflow,
        *,
        family: Passivator | None = None,
        family_above: Passivator | None = None,
    ) -> None:
        super().__init__(storage.runtime, path, capacity, overflow)
        if overflow not in ("wait", "reject"):
            raise ValueError(
                f"{path}: a durable actor drops no message, so overflow is 'wait' or 'reject',"
                f" not {overflow!r}"
            )
        self.storage, self.family = storage, family
        self.family_above = family_above
        """The family, if the actor is a descendant of one of its members."""
        self.stored_messages: dict[StoredMessage, None] = {}
        """The unfinished messages, except for the dormant messages in `delays`."""
        self.active_senders = 0
        """How many tasks are inside `kept_awake`."""
        self.is_suspended = False
        """True if the actor is stopped only to leave memory, or to move to another node."""
        self._by_id: dict[str, StoredMessage] = {}
        self._unstored_asks: list[StoredMessage] = []
        """The asks with an id that have arrived since the last turn began."""
        self._reply_lookups: dict[str, _ReplyLookup] = {}

    @property
    def turn_loop(self) -> TurnLoop:
        return self.committer.turn_loop

    @property
    def timers(self) -> StoredTimers:
        self._timers = self._timers or StoredTimers(self)
        return self._timers

    @property
    def delays(self) -> StoredDelays:
        self._delays = self._delays or StoredDelays(self)
        return self._delays

    def has_dormant_messages(self) -> bool:
        return self._delays is not None and self._delays.has_dormant()

    def next_delay_end(self) -> float:
        return math.inf if self._delays is None else self._delays.next_due_time()

    def will_resume(self) -> bool:
        names, inboxes = self.path.split("/"), self.runtime.inboxes
        ancestors = (inboxes.get("/".join(names[:end])) for end in range(1, len(names)))
        return super().will_resume() or any(
            isinstance(each, DurableInbox) and each.is_suspended for each in (self, *ancestors)
        )

    def kept_awake(self) -> AbstractContextManager[None]:
        return _ALWAYS_AWAKE if self.family is None else self._counted_as_sender()

    @contextmanager
    def _counted_as_sender(self) -> Iterator[None]:
        self.active_senders += 1
        try:
            yield
        finally:
            self.active_senders -= 1
            self.update_idle_state()

    def update_idle_state(self) -> None:
        self.notify()
        if self.family is not None:
            self.family.mark_idle(self)

    async def wait_until_started(self) -> None:
        if not is_called_from(self.path):
            with self.kept_awake():
                while not (self.node.has_started or self.closed):
                    await self.changed()
        if self.closed:
            raise self.runtime.absent(self.path)

    async def wait_for_descendant(self, path: str) -> None:
        await self.wait_until_started()
        name = path.removeprefix(f"{self.path}/").partition("/")[0]
        child, inboxes = f"{self.path}/{name}", self.runtime.inboxes
        with self.kept_awake(), anyio.move_on_after(self.node.shutdown):
            while child not in inboxes and any(
                each.will_start(child) for each in self.stored_messages
            ):
                await self.runtime.arrivals.changed()
        if child != path and child in inboxes:
            await inboxes[child].wait_for_descendant(path)

    async def interrupt(self, message_id: str | None) -> bool:
        await self.wait_until_started()
        stored = self.next_to_run() if message_id is None else self._unfinished(message_id)
        if stored is None or stored.record.forward is not None:
            return False
        if stored.is_ending and stored.message.consumer is None:
            return False
        if stored.message.consumer is not None or stored.must_catch_up():
            await self._interrupt_turn(stored)
        elif not await self._interrupt_queued(stored):
            return False
        await self._interrupt_orphans()
        return True

    def next_to_run(self) -> StoredMessage | None:
        """Return the running message, or else a message that was cut off and will run next."""
        message = self.turn_loop.message or next(self.mailbox.queued(), None)
        if message is None or not isinstance(stored := message.reply, StoredMessage):
            return None
        return stored if message.consumer is not None or stored.has_begun() else None

    async def _interrupt_turn(self, stored: StoredMessage) -> None:
        stored.mark_interrupted()
        turn_loop, message = self.turn_loop, stored.message
        with self.kept_awake():
            # If the message is next in line, its turn catches up and ends by itself.
            while stored in self.stored_messages and not (
                self.closed or turn_loop.message or self.committer.is_stalled()
            ):
                await self.changed()
            if message.consumer is not None:
                turn_loop.interrupt()
                await turn_loop.wait_for_end_of(message)
            if stored in self.stored_messages and stored.is_stored:
                # The turn has not ended, so the interruption must be stored before we return.
                await stored.last_write.wait()

    async def _interrupt_orphans(self) -> None:
        for child in children_of(self.node):
            inbox = self.runtime.inboxes.get(child.path)
            if isinstance(inbox, DurableInbox) and works_for_parent(inbox, self):
                for stored in [each for each in inbox.stored_messages if inbox.is_orphaned(each)]:
                    with suppress(ActorStopped):
                        await inbox.interrupt(stored.id)

    def is_orphaned(self, stored: StoredMessage) -> bool:
        """Whether the parent's turn that asked for this message has ended or was interrupted.

        A team's member has its task in its own stored mailbox. If the team's turn is interrupted
        while the member is not running, the member must not resume the task later.
        """
        if stored.id is None or not stored.is_asked_by_durable_turn():
            return False
        parent = self.runtime.inboxes.get(stored.record.sender or "")
        if parent is None or not works_for_parent(self, parent):
            return False
        turn = stored.id.removeprefix(DURABLE_ASK_PREFIX).partition("/")[0]
        unfinished = parent.stored_messages if isinstance(parent, DurableInbox) else ()
        return not any(each.turn == turn and not each.is_interrupted for each in unfinished)

    def skips_condition(self, message: ActorMessage) -> bool:
        """A turn that has begun, or that will only store its failure, is never held."""
        stored = message.reply
        assert isinstance(stored, StoredMessage)
        is_over = stored.is_refused or stored.is_interrupted or stored.known_failure is not None
        return is_over or stored.has_run or stored.has_begun()

    def message_was_held(self) -> None:
        self.store_waiting_asks()

    def copy_arguments(
        self, handler: Handler, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Arguments:
        """Refuse an oversized argument first, because copying it could take seconds."""
        try:
            is_large = is_larger((args, kwargs) if kwargs else args, _COPIED_UNCHECKED)
        except TypeMismatch:
            is_large = False  # It is nested too deeply, which the copy reports.
        if is_large and handler.kind != "query":
            title = f"{self.path}.{handler.name}"
            encode_arguments(self.storage.codec, title, handler.function, (args, kwargs))
        return super().copy_arguments(handler, args, kwargs)

    def offer(self, message: ActorMessage) -> bool:
        return False

    async def send(self, message: ActorMessage) -> None:
        self.check_thread()
        if (options := message.options) is not DEFAULT_OPTIONS:
            check_options(f"{self.path}.{message.handler.name}", options)
            if options.timer is not None:
                return await self.set_timer(message)
        arguments = self.encode_arguments(message)
        with self.kept_awake():
            if options.message_id is None:
                await self._enqueue_or_wait(message)
                await self.accept(message, arguments)
            else:
                await self._send_with_id(message, options.message_id, arguments)

    def encode_arguments(self, message: ActorMessage) -> Json:
        title, call = f"{self.path}.{message.handler.name}", (message.args, message.kwargs)
        return encode_arguments(self.storage.codec, title, message.handler.function, call)

    async def _send_with_id(self, message: ActorMessage, id: str, arguments: Json) -> None:
        lookup = self._reply_lookups.get(id) or self._reply_lookups.setdefault(id, _ReplyLookup())
        lookup.senders += 1
        reply_before = lookup.reply
        try:
            record = None
            if not self.knows_id(id):
                record = await self.storage.replies.get(self.path, kinds.reply_key(id))
            if record is None and lookup.reply is reply_before and not self.knows_id(id):
                self._check_not_asked_before(message)
                await self._enqueue_or_wait(message)
                if lookup.reply is reply_before and not self.knows_id(id):
                    return await self.accept(message, arguments)
                self.remove_queued(message)  # The same id arrived during the wait.
        finally:
            lookup.senders -= 1
            if not lookup.senders:
                del self._reply_lookups[id]
        if (stored := self._unfinished(id)) is None:
            reply = lookup.reply if record is None else ReplyRecord.from_json(kinds.parse(record))
            assert reply is not None
            self._answer_from_record(message, reply)
        elif stored.is_withdrawn() and stored.is_ending:
            while self._by_id.get(id) is stored and stored.is_ending:
                await stored.last_write.ended()
                await checkpoint()
            await self._send_with_id(message, id, arguments)
        else:
            await self._join(stored, message)

    def _check_not_asked_before(self, message: ActorMessage) -> None:
        if (step := step_of(message.options)) is not None and step.recorded:
            raise OutcomeUnknown(
                f"{self.path}.{message.handler.name} was asked by an earlier run of this turn,"
                " and its reply is no longer kept"
            )

    async def _enqueue_or_wait(self, message: ActorMessage) -> None:
        """Queue the message. No other task runs between the queueing and the return."""
        if message.serial >= self.runtime.yield_at:
            await self.runtime.end_burst()
        if self.closed:
            raise self.runtime.absent(self.path)
        if message.options.delay:
            self.delays.hold(message)
        elif not self.enqueue(message):
            await self.wait_for_room(message)

    async def accept(self, message: ActorMessage, arguments: Json) -> None:
        """Make the `StoredMessage` of a newly queued message, and store it if that is needed."""
        asker, step, changes = message.reply, step_of(message.options), changes_of(message.options)
        record = record_of_message(message, arguments, self.runtime)
        stored = self.open_stored_message(message, self.storage.new_key(), record)
        if isinstance(asker, PendingAsk | Stream):
            stored.add_asker(asker, has_step=step is not None)
            incarnation = current_incarnation.get()
            stored.is_asked_during_clean_up = (
                incarnation is not None and incarnation.work_ended_at < math.inf
            )
        if step is not None:  # Otherwise a chain of sends would keep all its turns in memory.
            message.options = stored_with(message.options)
        if step is not None and step.journal.running:
            if asker is not None:
                # The asked turn may be a suspect, which must be able to run. See `crash_loop`.
                step.journal.owner.end_isolation()
            step.value, step.sent = (None, False) if asker is None else (ABSENT, True)
            write = step.journal.write([*changes, *stored.changes_to_store()], begun=step)
            stored.set_last_write(write)
        elif asker is None or message.options.delay:
            stored.write(changes)
        else:
            if stored.id is not None and not stored.id.startswith(RESEND_PREFIX):
                self._unstored_asks.append(stored)
                if self._is_busy():
                    self.store_waiting_asks()
            return
        await self.wait_until_stored(stored, stored.last_write)
        if message.options.delay:
            self.delays.make_dormant(stored)

    def _is_busy(self) -> bool:
        turn_loop, incarnation = self.turn_loop, self.turn_loop.node.incarnation
        is_starting = incarnation is None or not incarnation.ready
        is_slow_to_start = incarnation is None or turn_loop.actor._actorkit_class_info.has_lifespan
        is_in_a_turn = turn_loop.message is not None or self.committer.is_stalled()
        return is_in_a_turn or len(self.mailbox) > 1 or (is_starting and is_slow_to_start)

    def store_waiting_asks(self) -> None:
        """Store the asks with ids that have to wait. An ask that runs at once needs no write."""
        waiting, self._unstored_asks = self._unstored_asks, []
        for stored in waiting:
            is_waiting = stored in self.stored_messages and stored.message.consumer is None
            if is_waiting and not stored.is_stored and not stored.is_ending:
                stored.write()

    async def wait_until_stored(self, stored: StoredMessage, write: Write) -> None:
        def refuse_if_failed(error: StoreError | None) -> None:
            if error is not None:
                stored.is_refused = True
                self.remove_queued(stored.message)
                self.close_with_error(stored, error)

        write.then(refuse_if_failed)
        await write.wait()

    async def _join(self, stored: StoredMessage, message: ActorMessage) -> None:
        self._check_same_handler(message, stored.record.handler)
        asker, step = message.reply, step_of(message.options)
        if stored.is_withdrawn():
            stored.known_failure = None  # The withdrawn message is wanted again.
        if isinstance(asker, Stream):
            if stored.reader() is not None:
                raise ValueError(f"{self.path}: the stream {stored.id!r} already has a reader")
            asker.catch_up(self._decode_chunks(message, stored.chunks), restarted=stored.record.cut)
        if isinstance(asker, PendingAsk | Stream):
            stored.add_asker(asker, has_step=step is not None)
            if step is not None:
                # The asker only waits, and the asked turn has its own crash count.
                step.journal.owner.reset_crash_count()
        elif not stored.is_ending:  # A tell returns only when the message is stored.
            was_told, stored.record.told = stored.record.told, True
            await (stored.write() if was_told else stored.rewrite()).wait()
        else:
            await stored.last_write.wait()

    def _answer_from_record(self, message: ActorMessage, reply: ReplyRecord) -> None:
        self._check_same_handler(message, reply.handler)
        asker, handler, codec = message.reply, message.handler, self.storage.codec
        if asker is None:
            return
        if isinstance(asker, Stream):
            asker.catch_up(self._decode_chunks(message, reply.chunks), restarted=reply.cut)
        if reply.error is not ABSENT:
            asker.fail(decode_error(codec, reply.error, handler.raises))
        elif isinstance(asker, Stream):
            asker.succeed(None)
        else:
            title = f"{self.path}: the stored reply of {handler.name}"
            asker.succeed(codec.decode(reply.value, result_type(handler.function), title))

    def _decode_chunks(self, message: ActorMessage, chunks: list[Json]) -> list[object]:
        title = f"{self.path}: a stored chunk of {message.handler.name}"
        value_type = chunk_type(message.handler.function)
        return [self.storage.codec.decode(chunk, value_type, title) for chunk in chunks]

    def _check_same_handler(self, message: ActorMessage, name: str) -> None:
        if message.handler not in handlers_named(self.handlers, name):
            raise ValueError(
                f"{self.path}: the message_id {message.options.message_id!r} was already used for"
                f" {name}; give this message another"
            )

    def open_stored_message(
        self, message: ActorMessage, key: str, record: MessageRecord
    ) -> StoredMessage:
        return self.register_stored_message(StoredMessage(self, message, key, record))

    def register_stored_message(self, stored: StoredMessage) -> StoredMessage:
        stored.message.reply, self.stored_messages[stored] = stored, None
        if stored.id is not None:
            self._by_id[stored.id] = stored
        return stored

    def close_stored_message(self, stored: StoredMessage, reply: ReplyRecord | None = None) -> None:
        self.stored_messages.pop(stored, None)
        if stored.id is not None and self._by_id.get(stored.id) is stored:
            del self._by_id[stored.id]
            if reply is not None and stored.id in self._reply_lookups:
                self._reply_lookups[stored.id].reply = reply

    def close_with_error(
        self, stored: StoredMessage, error: BaseException, reply: ReplyRecord | None = None
    ) -> None:
        self.close_stored_message(stored, reply)
        stored.fail(error)

    def knows_id(self, id: str | None) -> bool:
        return id is not None and self._unfinished(id) is not None

    def _unfinished(self, id: str) -> StoredMessage | None:
        if self._delays is not None:
            self._delays.revive_id(id)
        return self._by_id.get(id)

    def forget_loaded_messages(self) -> None:
        """A load that has failed must not look as if it had found all the stored work."""
        self.stored_messages, self._by_id = {}, {}
        self.delays.release_all()
        self.delays.forget_due_time()

    def enqueue(self, message: ActorMessage) -> bool:
        if not message.options.delay:
            return super().enqueue(message)
        self.enqueue_regardless(message, message.options.priority)
        return True

    def alarm_changes(self, without: StoredMessage | None = None) -> list[Change]:
        """Return the update of a member's alarm, which wakes the member if it has stored work."""
        if self.family is None:
            family = self.family_above
            return [] if family is None or without else family.alarm_for_child(self.path)
        others = (other for other in self.stored_messages if other is not without)
        busy = without is None or any(other.is_stored and not other.is_ending for other in others)
        return [self.family.alarm_while_awake(self, busy or self.has_dormant_messages())]

    async def signal(
        self, key: SignalKey, signal: Signal[T], value: T, options: SendOptions
    ) -> None:
        fields = signal_fields(self.storage.codec, self.path, signal, value, key[1])
        await self.store_signal(fields, step=step_of(options))

    async def store_signal(
        self, fields: Json, other_changes: Sequence[Change] = (), step: Step | None = None
    ) -> None:
        key = signal_key(self.storage.codec, self.path, fields)
        self.signals.check_room(key)
        stored = StoredSignal(self.storage.new_key(), fields["value"])
        changes = [Record(self.path, kinds.SIGNAL, stored.key, dumps(fields)), *other_changes]
        if self.has_dormant_messages() or any(each.is_stored for each in self.stored_messages):
            changes += self.alarm_changes()
        write = self.write_for_sender(changes, step)

        def keep_if_stored(error: StoreError | None) -> None:
            if error is None:
                self.signals.keep(key, stored)

        write.then(keep_if_stored)
        with self.kept_awake():
            await write.wait()

    def write_for_sender(self, changes: Sequence[Change], step: Step | None) -> Write:
        """Write the changes together with the step of the durable turn that has caused them."""
        if step is None:
            return self.storage.writer.write(changes)
        step.value = None
        return step.journal.write(changes, begun=step)

    def asker_left(self, message: ActorMessage, error: BaseException | None) -> None:
        """Only a deadlock withdraws an ask, because the same cycle would form again if it ran."""
        stored = message.reply
        if not isinstance(stored, StoredMessage):
            pass
        elif isinstance(error, Deadlock):
            is_wanted = stored.is_awaited() or stored.record.told
            if not (is_wanted or message.consumer or stored.has_run or stored.has_begun()):
                stored.known_failure = ("withdrawn", error)
                if self.held is not None and self.held.remove(message):
                    self.queue_again(message, first=False)
        elif stored.is_asked_by_durable_turn() and error is None:
            # Unless the asker's turn will run again, nobody will collect a failure.
            will_never_collect = current_journal() and not will_run_again(current_turn_loop())
            if will_never_collect and not stored.is_ending:
                stored.record.told = True
                stored.rewrite()
        self.update_idle_state()

    async def _interrupt_queued(self, stored: StoredMessage) -> bool:
        if not self.remove_queued(stored.message):
            return False
        error = self.interrupted_before(stored.message)
        reply = stored.reply_record(error=encode_error(self.storage.codec, error))

        def ended(failure: StoreError | None) -> None:
            if failure is None:
                self.close_with_error(stored, error, reply)
            elif not (self.closed or stored.is_refused):
                self.queue_again(stored.with_remaining_delay(), first=False)

        write = stored.write_outcome(reply)
        write.then(ended)
        with self.kept_awake():
            await write.wait()
        return True

    def fail_waiting(self, messages: list[ActorMessage]) -> None:
        """A message that is stored and has no asker needs nothing, and there may be very many."""
        backlog = map(stored_message_of, messages)
        super().fail_waiting([it.message for it in backlog if it.askers or not it.is_stored])

    def undeliverable(self, message: ActorMessage, error: BaseException) -> None:
        """Fail the askers of a stopped actor. The message stays in the store for the next start."""
        stored = message.reply
        assert isinstance(stored, StoredMessage)
        # A sender that gave an id, or stopped waiting, expects the message to be handled.
        if (
            not stored.is_stored
            and not stored.is_refused
            and (stored.id or not stored.is_awaited())
        ):
            stored.write()
        if stored.is_stored:
            error = ActorStopped(f"{error}; {MESSAGE_IS_KEPT}", self.path)
        stored.fail(error)

    def fail_unstored_asks(self, cause: Exception) -> None:
        """While the store fails, the asks behind a stored message would otherwise wait for ever."""
        for stored in [it for it in self.stored_messages if not it.is_stored and not it.told]:
            if self.remove_queued(stored.message):
                self.close_with_error(stored, self.turn_loop.crash_error(stored.message, cause))

    def has_pending_work(self, last_serial: int) -> bool:
        """A stalled turn is safe in the store, so a closing system need not wait for it."""
        is_stalled = self.turn_loops and self.committer.is_stalled()
        return not is_stalled and super().has_pending_work(last_serial)
