"""The inbox of a durable actor, which stores the messages that it accepts.

The mailbox in memory mirrors the messages in the store. `send` queues a message and creates its
`StoredMessage`. A message that has an id first passes through `deduplication`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Protocol, TypeVar

import anyio

from mailboxes import Overflow
from supervisors.lowlevel import current_incarnation

from ..base import ActorStopped, Deadlock, Sliced, SliceMeter, StoreError, run_at_once
from ..codec import (
    Arguments,
    Json,
    TypeMismatch,
    dumps,
    encode_arguments,
    is_larger,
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
    current_turn_loop,
)
from ..journal import (
    DURABLE_ASK_PREFIX,
    RESEND_PREFIX,
    Step,
    TurnControl,
    changes_of,
    current_journal,
    step_of,
    stored_with,
    will_run_again,
    works_for_parent,
)
from ..store import ABSENT, Change, Record, Write, kinds, signal_fields
from .deduplication import StoredIds
from .delays import StoredDelays
from .interruption import interrupt_message
from .message_records import ReplyRecord, check_options, record_of_message
from .paths import is_called_from
from .signals import StoredSignal, signal_key
from .storage import Storage
from .stored_message import StoredMessage
from .timers import StoredTimers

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


class InboxCommitter(TurnControl, Protocol):
    """What an inbox and the journals of its messages need from `StoreCommitter`."""

    def is_stalled(self) -> bool: ...


class DurableInbox(Inbox):
    __slots__ = (
        "storage",
        "family",
        "family_above",
        "committer",
        "stored_messages",
        "needing_actor",
        "ids",
        "active_senders",
        "is_suspended",
        "_unstored_asks",
    )

    durable = True
    committer: InboxCommitter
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
        self.needing_actor: dict[StoredMessage, None] = {}
        """The stored messages for which `needs_actor` may be true. A stop looks only at these."""
        self.ids = StoredIds(self)
        self.active_senders = 0
        """How many tasks are inside `kept_awake`."""
        self.is_suspended = False
        """True if the actor is stopped only to leave memory, or to move to another node."""
        self._unstored_asks: list[StoredMessage] = []
        """The asks with an id that have arrived since the last turn began."""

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
        return self._delays is not None and len(self._delays.dormant) > 0

    def next_delay_end(self) -> float:
        return math.inf if self._delays is None else self._delays.next_due_time()

    def has_messages_due(self) -> bool:
        """Whether an open inbox has a message that is neither delayed nor held by a condition."""
        delayed = 0 if self._delays is None else self._delays.count_whole()
        return len(self.stored_messages) > delayed + len(self.held or ())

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
        stored = self.next_to_run() if message_id is None else self.ids.unfinished(message_id)
        return stored is not None and await interrupt_message(stored)

    def next_to_run(self) -> StoredMessage | None:
        """Return the running message, or else a message that was cut off and will run next."""
        message = self.turn_loop.message or next(self.mailbox.queued(), None)
        if message is None or not isinstance(stored := message.reply, StoredMessage):
            return None
        return stored if message.consumer is not None or stored.has_begun() else None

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
                await self.enqueue_or_wait(message)
                await self.accept(message, arguments)
            else:
                await self.ids.send(message, options.message_id, arguments)

    def encode_arguments(self, message: ActorMessage) -> Json:
        title, call = f"{self.path}.{message.handler.name}", (message.args, message.kwargs)
        return encode_arguments(self.storage.codec, title, message.handler.function, call)

    async def enqueue_or_wait(self, message: ActorMessage) -> None:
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
        stored = StoredMessage(self, message, self.storage.new_key(), record)
        self.register_stored_message(stored)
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

    def register_stored_message(self, stored: StoredMessage) -> None:
        stored.message.reply, self.stored_messages[stored] = stored, None
        if stored.needs_actor():
            self.needing_actor[stored] = None
        if stored.id is not None:
            self.ids.add(stored.id, stored)

    def reclassify(self, stored: StoredMessage) -> None:
        """Call this after a change that affects `StoredMessage.needs_actor`."""
        if stored in self.stored_messages and stored.needs_actor():
            self.needing_actor[stored] = None
        else:
            self.needing_actor.pop(stored, None)

    def close_stored_message(self, stored: StoredMessage, reply: ReplyRecord | None = None) -> None:
        self.stored_messages.pop(stored, None)
        self.needing_actor.pop(stored, None)
        if stored.id is not None:
            self.ids.remove(stored.id, stored, reply)

    def close_with_error(
        self, stored: StoredMessage, error: BaseException, reply: ReplyRecord | None = None
    ) -> None:
        self.close_stored_message(stored, reply)
        stored.fail(error)

    def forget_loaded_messages(self) -> None:
        """A load that has failed must not look as if it had found all the stored work."""
        self.stored_messages, self.needing_actor = {}, {}
        self.ids.clear()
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
        if isinstance(stored, StoredMessage):
            self.reclassify(stored)
        self.update_idle_state()

    def take_waiting(self) -> Iterator[ActorMessage]:
        """Leave out each message that is stored and has no asker, because it needs nothing."""
        super().take_waiting()
        running = self.turn_loop.message
        return (
            stored.message
            for stored in list(self.needing_actor)
            # The committer ends the running message, and `forwarding` ends forwarded messages.
            if stored.message is not running and stored.record.forward is None
            if not stored.is_ending
        )

    def unregister(self) -> None:
        super().unregister()
        # The actor may start again at once, so its last writes cannot be left for later. Its task
        # has already waited for them, unless a crash had ended that task.
        if (failing := self.runtime.emptying.get(self)) is not None:
            run_at_once(failing)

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
        self.runtime.finish_in_background(self._fail_unstored_asks(cause))

    def _fail_unstored_asks(self, cause: Exception) -> Sliced[None]:
        meter = SliceMeter()
        for stored in list(self.needing_actor):
            searched = 0
            if not (stored.is_stored or stored.told) and self.remove_queued(stored.message):
                searched = len(self.mailbox)  # The removal may have searched all of them.
                self.close_with_error(stored, self.turn_loop.crash_error(stored.message, cause))
            if meter.is_full_after(searched):
                yield

    def has_pending_work(self, last_serial: int) -> bool:
        """A stalled turn is safe in the store, so a closing system need not wait for it."""
        is_stalled = self.turn_loops and self.committer.is_stalled()
        return not is_stalled and super().has_pending_work(last_serial)
