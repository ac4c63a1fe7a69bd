"""An address: the messages for one actor, or for the workers of one pool."""

from __future__ import annotations

from collections.abc import Collection
from threading import get_ident
from typing import TYPE_CHECKING, Any

from mailboxes import Mailbox, MailboxClosed, MailboxFull
from mailboxes.mailbox import Overflow
from supervisors.life import Watchable
from supervisors.node import Node

from ..base import ActorStopped, Future, Interrupted
from ..values import ATOMS, isolate
from ..waitgraph import WaitList, WaitNode, Watched, current_wait_node, recheck_wait
from .deduplication import Deduplicator
from .delays import Delays
from .handlers import Handler, Kind, misuse
from .message import PLAIN, Message, Options, Snapshot, current_turn
from .runtime import Runtime
from .signals import Key, Signal, Signals
from .turn_context import UNSET, take_snapshot

if TYPE_CHECKING:
    from .turns import Turns


_NO_KEYWORDS: dict[str, Any] = {}


class Inbox(Watchable):
    __slots__ = (
        "runtime",
        "path",
        "node",
        "mailbox",
        "actor_class",
        "handlers",
        "takers",
        "sleepers",
        "waits",
        "closed",
        "variables",
        "_deduplicator",
        "_delays",
        "_signals",
    )

    durable = False

    node: Node
    """What is stopped and joined through a ref."""

    def __init__(self, runtime: Runtime, path: str, capacity: int, overflow: Overflow) -> None:
        super().__init__()
        self.runtime = runtime
        self.path = path
        on_drop = None if overflow == "wait" else self._dropped
        try:
            self.mailbox: Mailbox[Message] = Mailbox(capacity, overflow, on_drop=on_drop)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        self.actor_class: type = object
        self.handlers: dict[Any, Handler] = {}
        self.takers: list[Turns] = []
        self.sleepers: list[Future] = []
        self.waits: WaitList = {}
        self.closed = False
        self.variables: Snapshot = ()
        """The context variables that turns take from senders, with the last sender's values."""
        # Most actors never need these three.
        self._deduplicator: Deduplicator | None = None
        self._delays: Delays | None = None
        self._signals: Signals | None = None

    @property
    def deduplicator(self) -> Deduplicator:
        self._deduplicator = self._deduplicator or Deduplicator(self.path)
        return self._deduplicator

    @property
    def delays(self) -> Delays:
        self._delays = self._delays or Delays(self)
        return self._delays

    @property
    def signals(self) -> Signals:
        self._signals = self._signals or Signals(self.path)
        return self._signals

    def compose(
        self,
        kind: Kind,
        method: object,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        options: Options,
    ) -> Message:
        handler = self.handlers.get(method)
        if handler is None or handler.kind != kind:
            raise self.misuse(method)
        if kwargs or len(args) not in handler.arities:
            handler.check_call(self.path, args, kwargs)
            args, kwargs = isolate((args, kwargs))
        else:
            kwargs = _NO_KEYWORDS  # Queued empty dicts would keep the garbage collector busy.
            for arg in args:
                if type(arg) not in ATOMS:
                    args = isolate(args)
                    break
        runtime, turn, message = self.runtime, current_turn.get(), Message()
        message.serial = runtime.sent = runtime.sent + 1
        message.handler = handler
        message.args = args
        message.kwargs = kwargs
        message.options = options
        message.origin = None if turn is None else turn.as_origin()
        message.reply = message.taker = None
        if self.variables:  # Messages share one snapshot for as long as no value changes.
            for variable, value in self.variables:
                if variable.get(UNSET) is not value:
                    self.variables = take_snapshot(dict(self.variables))
                    break
            message.variables = self.variables
        return message

    def offer(self, message: Message) -> bool:
        """Take the message at once if that is possible; if not, `send` must take it."""
        if message.options is not PLAIN:
            return False
        if message.serial >= self.runtime.yield_at and message.reply is None:
            return False  # An asker need not end a burst: it is about to wait anyway.
        if self.sleepers:
            self.check_thread()
            self.wake_one()
        try:
            self.mailbox.put_nowait(message)
        except MailboxFull:
            return False
        return True

    async def send(self, message: Message) -> None:
        """Take the message, or raise. If this is cancelled, nothing was sent."""
        self.check_thread()
        if message.serial >= self.runtime.yield_at:
            await self.runtime.end_burst()
        if not self.send_nowait(message):
            await self.wait_for_room(message)
            if message.options.message_id is not None:
                if self.deduplicator.knows(message):  # The same id arrived during the wait.
                    self.mailbox.remove(message)
                    self.deduplicator.join(message)
                else:
                    self.deduplicator.open(message)

    def send_nowait(self, message: Message) -> bool:
        """Take the message, or raise, or return False if its sender has to wait for room."""
        if self.closed:
            raise self.runtime.absent(self.path)
        options, reply = message.options, message.reply
        if options.message_id is not None:
            if self.deduplicator.knows(message):
                self.deduplicator.join(message)
                return True
            self.deduplicator.open(message)
        try:
            if options.delay:
                self.delays.hold(message)
                return True
            if self.enqueue(message):
                return True
        except MailboxFull:
            self.forget_id(message)
            raise
        self.forget_id(message)
        message.reply = reply
        return False

    def enqueue(self, message: Message) -> bool:
        try:
            self.mailbox.put_nowait(message, message.options.priority)
        except MailboxFull:
            if self.mailbox.overflow == "wait":
                return False
            raise self._full() from None
        self.wake_one()
        return True

    async def wait_for_room(self, message: Message) -> None:
        text = f"waits for room in the mailbox of {self.path}"
        try:
            with Watched(current_wait_node(), self.waits, text, self._holding_up_senders):
                await self.mailbox.put(message, message.options.priority)
        except MailboxClosed:
            raise self.runtime.absent(self.path) from None
        self.room_was_taken()

    def room_was_taken(self) -> None:
        """A sender that waited has got in. For the others, the room that they saw is gone."""
        self.wake_one()
        for taker in self.takers:
            recheck_wait(taker.wait_node)

    def wake_one(self) -> None:
        while self.sleepers:
            sleeper = self.sleepers.pop(0)
            if not sleeper.done():
                sleeper.set_result(None)
                return

    def wait_nodes(self) -> Collection[WaitNode]:
        """Those that a queued message waits for."""
        return [wait_node for taker in self.takers for wait_node in taker.cell.standing_for()]

    def misuse(self, method: object) -> TypeError:
        return misuse(self.actor_class, self.path, method, self.handlers.get(method))

    def handler_named(self, name: str) -> Handler | None:
        return next((each for each in self.handlers.values() if each.name == name), None)

    def check_thread(self) -> None:
        if get_ident() != self.runtime.loop.thread.ident:
            raise RuntimeError(
                f"{self.path} lives in another thread's event loop: reach it through"
                " anyio.from_thread"
            )

    async def signal(self, key: Key, signal: Signal[Any], value: object, options: Options) -> None:
        self.signals.check(key, signal, value)
        self.signals.keep(key, isolate(value))

    async def entered(self) -> None:
        """Wait for the lifespan of an actor that the caller may just have woken."""

    async def wait_for_descendant(self, path: str) -> None:
        """Wait if a turn that runs again is about to spawn the actor at `path` again."""

    async def query(self, message: Message) -> Any:
        await self.entered()
        taker = next((taker for taker in self.takers if taker.message is None), self.takers[0])
        return taker.answer(message.handler, message.args, message.kwargs)

    def asker_left(self, message: Message, error: BaseException | None) -> None:
        """`error` is what its wait was broken with, if it was not cancelled."""
        if message.reply is not None and message.reply.abandoned():
            self.withdraw(message)

    def withdraw(self, message: Message) -> None:
        """Nobody wants the answer any more."""
        self.forget_id(message)
        if message.taker is not None:
            message.taker.interrupt()
        else:
            self._take_out(message)

    async def interrupt(self, message_id: str | None) -> bool:
        running = [
            (taker, message)
            for taker in self.takers
            if (message := taker.message) and message_id in (None, message.options.message_id)
        ]
        for taker, _ in running:
            taker.interrupt()
        for taker, message in running:
            await taker.wait_for_end_of(message)
        if running or message_id is None:
            return bool(running)
        return self._interrupt_waiting(message_id)

    def _interrupt_waiting(self, message_id: str) -> bool:
        message = self.deduplicator.unfinished(message_id)
        if message is None or not self._take_out(message):
            return False
        assert message.reply is not None
        message.reply.fail(self.interrupted_before(message))
        return True

    def interrupted_before(self, message: Message) -> Interrupted:
        text = f"{self.path}.{message.handler.name} was interrupted before its turn"
        return Interrupted(text, self.path)

    def undeliverable(self, message: Message, error: BaseException) -> None:
        self.forget_id(message)  # It never ran, so sending it again is no repeat.
        reply = message.reply
        if reply is None or reply.told:
            self.runtime.add_dead_letter(self.path, message, error, logged=False)
        if reply is not None:
            reply.fail(error)

    def has_pending_work(self, last_serial: int) -> bool:
        """Whether a message from a trace that began by then is queued or being handled."""
        return any(
            taker.message is not None and taker.message.first_serial <= last_serial
            for taker in self.takers
        ) or any(message.first_serial <= last_serial for message in self.mailbox.queued())

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self.mailbox.close()
        waiting = [self.mailbox.get_nowait() for _ in range(len(self.mailbox))]
        for message in waiting + (self.delays.release_all() if self._delays else []):
            self.undeliverable(message, self.stopped_before(message))
        self.notify()

    def stopped_before(self, message: Message) -> ActorStopped:
        text = f"{self.path} stopped before it handled {message.handler.name}"
        return ActorStopped(text, self.path)

    def register(self) -> None:
        self.runtime.inboxes[self.path] = self
        self.runtime.arrived()

    def unregister(self) -> None:
        self.close()
        self.variables = ()  # A ref may outlive the actor, and must not keep these values alive.
        if self.runtime.inboxes.get(self.path) is self:
            del self.runtime.inboxes[self.path]

    def _holding_up_senders(self) -> Collection[WaitNode]:
        full = len(self.mailbox) >= self.mailbox.capacity
        return self.wait_nodes() if full else ()

    def _take_out(self, message: Message) -> bool:
        found = bool(message.options.delay) and self.delays.release(message)
        found = found or self.mailbox.remove(message)
        self.notify()
        return found

    def forget_id(self, message: Message) -> None:
        if message.options.message_id is not None:
            self.deduplicator.forget(message)

    def _dropped(self, message: Message) -> None:
        self.undeliverable(message, self._full())

    def _full(self) -> MailboxFull:
        box = self.mailbox
        return MailboxFull(
            f"the mailbox of {self.path} is full (capacity={box.capacity},"
            f" overflow={box.overflow!r})"
        )
