"""The address of a durable actor. Its mailbox mirrors the messages in the store."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio
from anyio.lowlevel import checkpoint

from mailboxes.mailbox import Overflow
from supervisors.life import current_life

from ..base import ActorStopped, Deadlock, OutcomeUnknown, StoreError
from ..codec import (
    Json,
    chunk_type,
    decode_error,
    dumps,
    encode_arguments,
    encode_error,
    result_type,
)
from ..core.asking import Asking
from ..core.handlers import handlers_named
from ..core.inbox import Inbox
from ..core.message import PLAIN, Message, Options
from ..core.signals import Key, Signal
from ..core.stream import Stream
from . import crash_loop, kinds
from .current import current_journal
from .interrupts import is_orphaned, works_for
from .send_options import changes_of, step_of, stored_with
from .signals import StoredSignal, signal_fields, signal_key
from .store import Change, Record
from .stored_message import StoredMessage, fields_of
from .writer import Write

if TYPE_CHECKING:
    from .family import FamilySupervisor
    from .step import Step
    from .storage import Storage
    from .turns import DurableTurns

_LONGEST_ID = 1000
_ALWAYS_AWAKE = nullcontext()


class DurableInbox(Inbox):
    __slots__ = (
        "storage",
        "family",
        "above",
        "stored_messages",
        "visitors",
        "_by_id",
        "_lookups",
        "_unstored",
    )

    durable = True

    def __init__(
        self,
        storage: Storage,
        path: str,
        capacity: int,
        overflow: Overflow,
        family: FamilySupervisor | None = None,
    ) -> None:
        super().__init__(storage.runtime, path, capacity, overflow)
        if overflow not in ("wait", "reject"):
            raise ValueError(
                f"{path}: a durable actor drops no message, so overflow is 'wait' or 'reject',"
                f" not {overflow!r}"
            )
        self.storage, self.family = storage, family
        self.above = None if family else storage.family_above(path)
        """The family of the member that spawned it."""
        self.stored_messages: dict[StoredMessage, None] = {}
        self.visitors = 0
        """Senders that are not done with it yet, so that it must stay awake."""
        self._by_id: dict[str, StoredMessage] = {}
        self._unstored: list[StoredMessage] = []
        """The asks with an id that have arrived since the last turn began."""
        self._lookups: list[tuple[str | None, list[Json]]] = []
        """Each id that is being looked up, and its reply if that comes meanwhile."""

    @property
    def turns(self) -> DurableTurns:
        turns: Any = self.takers[0]
        return turns  # type: ignore[no-any-return]

    def visited(self) -> AbstractContextManager[None]:
        return _ALWAYS_AWAKE if self.family is None else self._kept_awake()

    @contextmanager
    def _kept_awake(self) -> Iterator[None]:
        self.visitors += 1
        try:
            yield
        finally:
            self.visitors -= 1
            self.may_be_idle()

    def may_be_idle(self) -> None:
        self.notify()
        if self.family is not None:
            self.family.rests(self)

    async def entered(self) -> None:
        life = current_life.get()
        if life is None or not f"{life.node.path}/".startswith(f"{self.path}/"):
            with self.visited():
                while not (self.node.established or self.closed):
                    await self.changed()
        if self.closed:
            raise self.runtime.absent(self.path)

    async def wait_for_descendant(self, path: str) -> None:
        await self.entered()
        name = path.removeprefix(f"{self.path}/").partition("/")[0]
        child, inboxes = f"{self.path}/{name}", self.runtime.inboxes
        with self.visited(), anyio.move_on_after(self.node.shutdown):
            while child not in inboxes and any(
                each.will_start(child) for each in self.stored_messages
            ):
                await self.runtime.arrivals.changed()
        if child != path and child in inboxes:
            await inboxes[child].wait_for_descendant(path)

    async def interrupt(self, message_id: str | None) -> bool:
        await self.entered()
        stored_message = self._next_to_run() if message_id is None else self._by_id.get(message_id)
        if stored_message is None or (
            stored_message.ending and stored_message.message.taker is None
        ):
            return False
        if stored_message.message.taker is not None or stored_message.keeps_recorded_work():
            await self._interrupt_turn(stored_message)
        elif not await self._end_before_its_turn(stored_message):
            return False
        await self._interrupt_orphans()
        return True

    def _next_to_run(self) -> StoredMessage | None:
        """The turn in progress, or else one that was cut off and is about to run again."""
        message = self.turns.message or next(self.mailbox.queued(), None)
        if message is None or not isinstance(stored_message := message.reply, StoredMessage):
            return None
        return stored_message if message.taker is not None or stored_message.has_begun() else None

    async def _interrupt_turn(self, stored_message: StoredMessage) -> None:
        stored_message.mark_interrupted()
        turns, message = self.turns, stored_message.message
        with self.visited():
            # If it is next in line, it catches up and ends by itself.
            while stored_message in self.stored_messages and not (
                self.closed or turns.message or turns.is_stalled()
            ):
                await self.changed()
            if message.taker is not None:
                turns.interrupt()
                await turns.wait_for_end_of(message)
            if stored_message in self.stored_messages and stored_message.storing is not None:
                # It has not ended, so the mark must be on disk.
                await stored_message.last_write.wait()

    async def _interrupt_orphans(self) -> None:
        cell = self.turns.cell
        for child in list(cell.children.children.values()) if cell.children else ():
            inbox = self.runtime.inboxes.get(child.path)
            if isinstance(inbox, DurableInbox) and works_for(inbox, self):
                for stored_message in [each for each in inbox.stored_messages if is_orphaned(each)]:
                    with suppress(ActorStopped):
                        await inbox.interrupt(stored_message.id)

    def offer(self, message: Message) -> bool:
        return False

    async def send(self, message: Message) -> None:
        self.check_thread()
        options, title = message.options, f"{self.path}.{message.handler.name}"
        if options is not PLAIN:
            check_options(title, options)
        call = (message.args, message.kwargs)
        arguments = encode_arguments(self.storage.codec, title, message.handler.function, call)
        with self.visited():
            if options.message_id is None:
                await self._make_room(message)
                await self._admit(message, arguments)
            else:
                await self._send_with_id(message, options.message_id, arguments)

    async def _send_with_id(self, message: Message, id: str, arguments: Json) -> None:
        replies: list[Json] = []
        self._lookups.append(lookup := (id, replies))
        try:
            if id not in self._by_id:
                record = await self.storage.get(self.path, kinds.REPLY, kinds.reply_key(id))
                replies += [kinds.parse(record)] if record else []
            if not (replies or id in self._by_id):
                self._refuse_to_repeat(message)
                await self._make_room(message)
                if not (replies or id in self._by_id):
                    return await self._admit(message, arguments)
                self._take_out(message)  # Its twin got in during the wait.
        finally:
            self._lookups[:] = [other for other in self._lookups if other is not lookup]
        if (stored_message := self._by_id.get(id)) is None:
            self._answer(message, replies[-1])
        elif stored_message.is_withdrawn() and stored_message.ending:
            while self._by_id.get(id) is stored_message and stored_message.ending:
                await stored_message.last_write.ended()
                await checkpoint()
            await self._send_with_id(message, id, arguments)
        else:
            await self._join(stored_message, message)

    def _refuse_to_repeat(self, message: Message) -> None:
        if (step := step_of(message.options)) is not None and step.recorded:
            raise OutcomeUnknown(
                f"{self.path}.{message.handler.name} was asked by an earlier run of this turn,"
                " and its reply is no longer kept"
            )

    async def _make_room(self, message: Message) -> None:
        """Queue it. Nothing else runs between that and the return."""
        if message.serial >= self.runtime.yield_at:
            await self.runtime.end_burst()
        if self.closed:
            raise self.runtime.absent(self.path)
        if message.options.delay:
            self.delays.hold(message)
        elif not self.enqueue(message):
            await self.wait_for_room(message)

    async def _admit(self, message: Message, arguments: Json) -> None:
        asker, step = message.reply, step_of(message.options)
        fields = fields_of(message, arguments, self.runtime)
        stored_message = self.open_stored_message(message, self.storage.new_key(), fields)
        if isinstance(asker, Asking | Stream):
            stored_message.join(asker, step is not None or self._is_for_a_far_turn(stored_message))
            life = current_life.get()
            stored_message.for_clean_up = life is not None and life.ran_until < math.inf
        if step is not None:  # Or a chain of sends would keep all its turns in memory.
            message.options = stored_with(message.options)
        if step is not None and step.journal.running:
            if asker is not None:
                # The turn that it asks may be a suspect.
                crash_loop.end_isolation(step.journal.stored_message)
            step.fields |= {"value": None} if asker is None else {"sent": True}
            stored_message.rides_on(step.journal.write(stored_message.record(), begun=step))
        elif asker is None or message.options.delay:
            stored_message.write(changes_of(message.options))
        else:
            if stored_message.id is not None and not stored_message.id.startswith(kinds.PASSING):
                self._unstored.append(stored_message)
                if self._is_busy():
                    self.store_waiting_asks()
            return
        await self.stored_or_void(stored_message, stored_message.last_write)

    def _is_busy(self) -> bool:
        turns, life = self.turns, self.turns.cell.life
        is_starting = life is None or not life.ready
        is_slow_to_start = life is None or turns.actor._actorkit_class_info.has_lifespan
        is_in_a_turn = turns.message is not None or turns.is_stalled()
        return is_in_a_turn or len(self.mailbox) > 1 or (is_starting and is_slow_to_start)

    def store_waiting_asks(self) -> None:
        """An ask with an id that has to wait is stored. One that runs at once saves the commit."""
        waiting, self._unstored = self._unstored, []
        for stored_message in waiting:
            is_waiting = (
                stored_message in self.stored_messages and stored_message.message.taker is None
            )
            if is_waiting and stored_message.storing is None and not stored_message.ending:
                stored_message.write([])

    def _is_for_a_far_turn(self, stored_message: StoredMessage) -> bool:
        return self.storage.cluster is not None and stored_message.is_collected()

    async def stored_or_void(self, stored_message: StoredMessage, write: Write) -> None:
        def void_if_failed(error: StoreError | None) -> None:
            if error is not None:
                stored_message.void = True
                self._take_out(stored_message.message)
                self.close_stored_message(stored_message)
                stored_message.fail(error)

        write.then(void_if_failed)
        await write.wait()

    async def _join(self, stored_message: StoredMessage, message: Message) -> None:
        self._check_same(message, stored_message.fields["handler"])
        asker, step = message.reply, step_of(message.options)
        if stored_message.is_withdrawn():
            stored_message.verdict = None  # It is wanted after all.
        if isinstance(asker, Stream):
            if stored_message.reader() is not None:
                raise ValueError(
                    f"{self.path}: the stream {stored_message.id!r} already has a reader"
                )
            asker.restarted = "cut" in stored_message.fields
            asker.catch_up(self._decode_chunks(message, stored_message.chunks))
        if isinstance(asker, Asking | Stream):
            stored_message.join(asker, step is not None or self._is_for_a_far_turn(stored_message))
            if step is not None:
                # The turn that it waits for has its own count.
                crash_loop.reset_crash_count(step.journal.stored_message)
        elif not stored_message.ending:  # A tell promises that the message is on disk.
            rewrite, stored_message.fields["told"] = "told" not in stored_message.fields, True
            await stored_message.write([], rewrite=rewrite).wait()
        else:
            await stored_message.last_write.wait()

    def _answer(self, message: Message, reply: Json) -> None:
        self._check_same(message, reply["handler"])
        asker, handler, codec = message.reply, message.handler, self.storage.codec
        if asker is None:
            return
        if isinstance(asker, Stream):
            asker.restarted = reply.get("cut", False)
            asker.catch_up(self._decode_chunks(message, reply.get("chunks", [])))
        if "error" in reply:
            asker.fail(decode_error(codec, reply["error"], handler.raises))
        elif isinstance(asker, Stream):
            asker.succeed(None)
        else:
            title = f"{self.path}: the stored reply of {handler.name}"
            asker.succeed(codec.decode(reply["value"], result_type(handler.function), title))

    def _decode_chunks(self, message: Message, chunks: list[Json]) -> list[Any]:
        title = f"{self.path}: a stored chunk of {message.handler.name}"
        kind = chunk_type(message.handler.function)
        return [self.storage.codec.decode(chunk, kind, title) for chunk in chunks]

    def _check_same(self, message: Message, name: str) -> None:
        if message.handler not in handlers_named(self.handlers, name):
            raise ValueError(
                f"{self.path}: the message_id {message.options.message_id!r} was already used for"
                f" {name}; give this message another"
            )

    def open_stored_message(self, message: Message, key: str, fields: Json) -> StoredMessage:
        stored_message = message.reply = StoredMessage(self, message, key, fields)
        self.stored_messages[stored_message] = None
        if stored_message.id is not None:
            self._by_id[stored_message.id] = stored_message
        return stored_message

    def close_stored_message(self, stored_message: StoredMessage, reply: Json = None) -> None:
        self.stored_messages.pop(stored_message, None)
        if stored_message.id is not None and self._by_id.get(stored_message.id) is stored_message:
            del self._by_id[stored_message.id]
            for id, replies in self._lookups:
                if id == stored_message.id and reply is not None:
                    replies.append(reply)

    def knows_id(self, id: str | None) -> bool:
        return id in self._by_id

    def queue_again(self, message: Message, *, first: bool) -> None:
        """It was accepted once, so the capacity does not apply."""
        if message.options.delay and not first:
            self.delays.restore(message)
        else:
            self.mailbox.restore(message, math.inf if first else message.options.priority)
            self.wake_one()

    def enqueue(self, message: Message) -> bool:
        if not message.options.delay:
            return super().enqueue(message)
        self.mailbox.restore(message, message.options.priority)  # It has fallen due.
        self.wake_one()
        return True

    def alarm(self, without: StoredMessage | None = None) -> list[Change]:
        """Keeps a member's alarm true: while it has stored work, a new system must wake it."""
        if self.family is None:
            return [] if self.above is None or without else self.above.alarm_for_child(self.path)
        others = (other for other in self.stored_messages if other is not without)
        busy = without is None or any(other.storing and not other.ending for other in others)
        return [self.family.alarm_while_awake(self, busy)]

    async def signal(self, key: Key, signal: Signal[Any], value: object, options: Options) -> None:
        fields = signal_fields(self.storage.codec, self.path, signal, value, key[1])
        await self.store_signal(fields, step=step_of(options))

    async def store_signal(
        self, fields: Json, more: Sequence[Change] = (), step: Step | None = None
    ) -> None:
        key = signal_key(self.storage.codec, self.path, fields)
        self.signals.check_room(key)
        stored = StoredSignal(self.storage.new_key(), fields["value"])
        changes = [Record(self.path, kinds.SIGNAL, stored.key, dumps(fields)), *more]
        if any(stored_message.storing is not None for stored_message in self.stored_messages):
            changes += self.alarm()
        if step is None:
            write = self.storage.writer.write(changes)
        else:
            step.fields["value"] = None
            write = step.journal.write(changes, begun=step)
        write.then(partial(self._signal_written, key, stored))
        with self.visited():
            await write.wait()

    def _signal_written(self, key: Key, stored: StoredSignal, error: StoreError | None) -> None:
        if error is None:
            self.signals.keep(key, stored)

    def asker_left(self, message: Message, error: BaseException | None) -> None:
        """Only a deadlock takes an ask back: the same cycle would form again if it ran."""
        stored_message = message.reply
        if isinstance(stored_message, StoredMessage) and isinstance(error, Deadlock):
            is_wanted = stored_message.is_awaited() or "told" in stored_message.fields
            if not (
                is_wanted or message.taker or stored_message.has_run or stored_message.has_begun()
            ):
                stored_message.verdict = ("withdrawn", error)
        elif (
            isinstance(stored_message, StoredMessage)
            and stored_message.is_collected()
            and error is None
        ):
            # Unless its turn was cut off and will come back, nobody will collect its failure.
            journal = current_journal()
            if journal and not (stored_message.ending or journal.turns.will_run_again()):
                stored_message.fields["told"] = True
                stored_message.write([], rewrite=True)
        self.may_be_idle()

    async def _end_before_its_turn(self, stored_message: StoredMessage) -> bool:
        if not self._take_out(stored_message.message):
            return False
        error = self.interrupted_before(stored_message.message)
        reply = stored_message.reply(error=encode_error(self.storage.codec, error))

        def ended(failure: StoreError | None) -> None:
            if failure is None:
                self.close_stored_message(stored_message, reply)
                stored_message.fail(error)
            elif not (self.closed or stored_message.void):
                self.queue_again(stored_message.refreshed(), first=False)

        write = stored_message.end(reply)
        write.then(ended)
        with self.visited():
            await write.wait()
        return True

    def undeliverable(self, message: Message, error: BaseException) -> None:
        """The actor has stopped. Its messages wait in the store for the next one."""
        stored_message = message.reply
        assert isinstance(stored_message, StoredMessage)
        # Whoever gave an id, or stopped waiting, counts on the message being handled.
        if (
            stored_message.storing is None
            and not stored_message.void
            and (stored_message.id or not stored_message.is_awaited())
        ):
            stored_message.write([])
        if stored_message.storing is not None:
            error = ActorStopped(f"{error}; the message is kept for its next start", self.path)
        stored_message.fail(error)

    def turn_away_unstored(self, obstacle: Exception) -> None:
        """While the store fails, the asks behind a stored message would wait without end."""
        for stored_message in [
            one for one in self.stored_messages if one.storing is None and not one.told
        ]:
            if self._take_out(stored_message.message):
                self.close_stored_message(stored_message)
                stored_message.fail(self.turns.crashed(stored_message.message, obstacle))

    def has_pending_work(self, last_serial: int) -> bool:
        """What only waits is safe in the store, and need not hold up a closing system."""
        return not (self.takers and self.turns.is_stalled()) and super().has_pending_work(
            last_serial
        )


def check_options(title: str, options: Options) -> None:
    if not (math.isfinite(options.priority) and math.isfinite(options.delay)):
        raise ValueError(f"{title}: a durable message needs a finite priority and delay")
    if len(options.message_id or "") > _LONGEST_ID:
        raise ValueError(f"{title}: a message_id has at most {_LONGEST_ID:,} characters")
