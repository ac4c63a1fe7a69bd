"""What a path leads to: the mailbox of one actor or pool, with its ids, delays and signals."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import chain, islice
from threading import get_ident
from typing import TYPE_CHECKING, Protocol, Self, TypeVar, cast

from mailboxes import Mailbox, MailboxClosed, MailboxFull, Overflow
from supervisors.lowlevel import Node
from supervisors.utils import Watchable

from ..base import ActorStopped, Interrupted, Sliced, run_in_slices, run_one_slice
from ..codec import Arguments
from ..values import SHARED_TYPES, isolate
from ..waitgraph import ExternalWait, WaitList, WaitNode, current_wait_node, recheck_wait
from .conditions import ConditionalQueue, HeldMessages
from .deduplication import Deduplicator
from .delays import Delays, PlainDelays
from .handlers import Handler, HandlerKind, Method, misuse
from .message import (
    DEFAULT_OPTIONS,
    ActorMessage,
    SendOptions,
    Snapshot,
    current_query,
    current_turn,
)
from .named_timers import NamedTimers
from .runtime import Runtime
from .signals import Signal, SignalKey, Signals, check_value
from .turn_context import UNSET, take_snapshot

if TYPE_CHECKING:
    from .turn_loop import TurnLoop


class Extension(Protocol):
    """State that a higher module keeps for one inbox."""

    def close(self) -> None:
        """Called when the inbox closes."""


class IdleWaiter(Protocol):
    """The part of a future through which a message wakes a turn loop."""

    def done(self) -> bool: ...

    def set_result(self, result: None, /) -> None: ...


T = TypeVar("T")
E = TypeVar("E", bound=Extension)

_MAX_TIMERS_DESCRIBED = 20
# A closed inbox lets other tasks run after failing this many messages. Each may be logged.
_FAILURES_PER_STEP = 50
_NO_KEYWORDS: dict[str, object] = {}
NO_ARGUMENTS: Arguments = ((), _NO_KEYWORDS)


class Inbox(Watchable):
    """An inbox outlives the restarts of its actor. It notifies its watchers when a turn ends."""

    __slots__ = (
        "runtime",
        "path",
        "node",
        "mailbox",
        "actor_class",
        "handlers",
        "turn_loops",
        "is_shared",
        "idle_waiters",
        "waits",
        "closed",
        "variables",
        "held",
        "_deduplicator",
        "_delays",
        "_signals",
        "_timers",
        "_extensions",
    )

    durable = False

    node: Node
    """The actor or the pool. `ref.stop` and `ref.join` act on it."""

    def __init__(self, runtime: Runtime, path: str, capacity: int, overflow: Overflow) -> None:
        super().__init__()
        self.runtime = runtime
        self.path = path
        on_drop = None if overflow == "wait" else self._dropped
        try:
            self.mailbox: Mailbox[ActorMessage] = Mailbox(capacity, overflow, on_drop=on_drop)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        self.actor_class: type = object
        self.handlers: dict[Method, Handler] = {}
        self.turn_loops: list[TurnLoop] = []
        """One for an actor, and one for each worker of a pool."""
        self.is_shared = False
        """Whether it belongs to a pool."""
        self.idle_waiters: list[IdleWaiter] = []
        self.waits: WaitList = {}
        self.closed = False
        self.variables: Snapshot = ()
        """The context variables that turns take from senders, with the last sender's values."""
        self.held: HeldMessages | None = None
        """None unless one of the actor's handlers has a condition."""
        # These are made on first use, because most actors never need them.
        self._deduplicator: Deduplicator | None = None
        self._delays: Delays | None = None
        self._signals: Signals | None = None
        self._timers: NamedTimers | None = None
        self._extensions: dict[object, Extension] | None = None

    @property
    def deduplicator(self) -> Deduplicator:
        self._deduplicator = self._deduplicator or Deduplicator(self.path)
        return self._deduplicator

    @property
    def delays(self) -> Delays:
        self._delays = self._delays or PlainDelays(self, self.runtime)
        return self._delays

    @property
    def signals(self) -> Signals:
        self._signals = self._signals or Signals(self.path)
        return self._signals

    @property
    def timers(self) -> NamedTimers:
        self._timers = self._timers or NamedTimers(self, self.runtime)
        return self._timers

    def extension(self, make: Callable[[Self], E]) -> E:
        """Return this inbox's one result of `make`, which is called at the first request."""
        extensions = self._extensions = self._extensions or {}
        if make not in extensions:
            extensions[make] = make(self)
        return cast(E, extensions[make])

    @property
    def has_signals(self) -> bool:
        """False if the actor has never been sent a signal."""
        return self._signals is not None

    def is_empty(self) -> bool:
        return not (len(self.mailbox) or self.held)

    def make_message(
        self,
        kind: HandlerKind,
        method: Method,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        options: SendOptions,
    ) -> ActorMessage:
        """Check the call, and copy the arguments so that the sender cannot change them later."""
        handler = self.handlers.get(method)
        if handler is None or handler.kind != kind:
            raise self.misuse(method)
        if kwargs or len(args) not in handler.arities:
            handler.check_call(self.path, args, kwargs)
            args, kwargs = self.copy_arguments(handler, args, kwargs)
        else:
            kwargs = _NO_KEYWORDS  # Queued empty dicts would keep the garbage collector busy.
            for arg in args:
                if type(arg) not in SHARED_TYPES:
                    args, kwargs = self.copy_arguments(handler, args, kwargs)
                    break
        runtime, turn, message = self.runtime, current_turn.get(), ActorMessage()
        message.serial = runtime.sent = runtime.sent + 1
        message.handler = handler
        message.args = args
        message.kwargs = kwargs
        message.options = options
        if turn is None or (sender := turn.consumer) is None:
            message.run_origin = message.sent_by = None
        elif turn.run_origin is None or turn.options.session:  # A run or a session begins.
            message.run_origin, message.sent_by = turn.lineage(sender.path, sender.system_id), None
        else:
            message.run_origin = turn.run_origin
            message.sent_by = sender.path, sender.system_id, turn.serial
        message.reply = message.consumer = None
        if self.variables:  # Messages share one snapshot for as long as no value changes.
            for variable, value in self.variables:
                if variable.get(UNSET) is not value:
                    self.variables = take_snapshot(dict(self.variables))
                    break
            message.variables = self.variables
        if runtime.propagator is not None:
            message.propagated = runtime.propagator.capture()
        return message

    def copy_arguments(
        self, handler: Handler, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Arguments:
        """Several arguments are copied together, so that the copies share what they shared."""
        if kwargs:
            return isolate((args, kwargs))
        return (isolate(args[0]),) if len(args) == 1 else isolate(args), _NO_KEYWORDS

    def offer(self, message: ActorMessage) -> bool:
        """The fast path: queue the message without an await. If this returns False, use `send`."""
        if message.options is not DEFAULT_OPTIONS:
            return False
        if message.serial >= self.runtime.yield_at and message.reply is None:
            return False  # The sender must yield. An asker is about to do that anyway.
        if self.idle_waiters:
            self.check_thread()
            self.wake_one()
        try:
            self.mailbox.put_nowait(message)
        except MailboxFull:
            return False
        return True

    async def send(self, message: ActorMessage) -> None:
        """Queue the message, or raise. If this is cancelled, nothing was sent."""
        self.check_thread()
        if message.serial >= self.runtime.yield_at:
            await self.runtime.end_burst()
        if message.options.timer is not None:
            await self.set_timer(message)
        elif not self.send_nowait(message):
            await self.wait_for_room(message)
            if message.options.message_id is not None:
                if self.deduplicator.knows(message):  # The same id arrived during the wait.
                    self.mailbox.remove(message)
                    self.deduplicator.join(message)
                else:
                    self.deduplicator.open(message)

    async def set_timer(self, message: ActorMessage) -> None:
        if message.reply is not None:
            raise TypeError(f"{self.path}: a timer gives no reply, so set it with tell")
        if self.closed:
            raise self.runtime.absent(self.path)
        await self.timers.set(message)

    def send_nowait(self, message: ActorMessage) -> bool:
        """Queue the message, or raise, or return False if its sender has to wait for room."""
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

    def enqueue(self, message: ActorMessage) -> bool:
        """Queue a message whose delay, if any, has ended. Return False if it must wait for room."""
        if message.options.timer is not None:
            self.enqueue_regardless(message, message.options.priority)
            return True
        try:
            self.mailbox.put_nowait(message, message.options.priority)
        except MailboxFull:
            if self.mailbox.overflow == "wait":
                return False
            raise self._full() from None
        self.wake_one()
        return True

    def enqueue_regardless(self, message: ActorMessage, priority: float) -> None:
        self.mailbox.restore(message, priority)
        self.wake_one()

    def queue_again(self, message: ActorMessage, *, first: bool) -> None:
        """Delay or queue a message that was accepted before, even if the mailbox is full."""
        if message.options.delay and not first:
            self.delays.restore(message)
        else:
            self.enqueue_regardless(message, math.inf if first else message.options.priority)

    async def wait_for_room(self, message: ActorMessage) -> None:
        text = f"waits for room in the mailbox of {self.path}"
        try:
            with ExternalWait(current_wait_node(), self.waits, text, self._blockers_of_senders):
                await self.mailbox.put(message, message.options.priority)
        except MailboxClosed:
            raise self.runtime.absent(self.path) from None
        self.room_was_taken()

    def queue_for(self, turn_loop: TurnLoop) -> Mailbox[ActorMessage] | ConditionalQueue:
        """Return what the turn loop takes its messages from."""
        if not turn_loop.actor._actorkit_class_info.has_conditions:
            return self.mailbox
        if self.held is None:
            self.held = HeldMessages()
        return ConditionalQueue(self, self.held, turn_loop.path, turn_loop.actor)

    def skips_condition(self, message: ActorMessage) -> bool:
        # A replay gives the actor its recorded scratchpad only when the turn begins.
        return self.runtime.interceptor is not None and self.runtime.interceptor.is_a_replay

    def message_was_held(self) -> None:
        while self.idle_waiters:
            self.wake_one()

    def may_release_held(self) -> bool:
        """Whether held messages have yet to be tried against the latest scratchpad."""
        return bool(self.held and self.held.unchecked)

    def room_was_taken(self) -> None:
        """A waiting sender has filled a free place, so the other waiting senders may be stuck."""
        self.wake_one()
        for turn_loop in self.turn_loops:
            recheck_wait(turn_loop.wait_node)

    def wake_one(self) -> None:
        while self.idle_waiters:
            waiter = self.idle_waiters.pop(0)
            if not waiter.done():
                waiter.set_result(None)
                return

    def consumer_left(self, path: str) -> None:
        if self.held is not None:
            self.held.remove_queue(path)
        self.idle_waiters = [each for each in self.idle_waiters if not each.done()]
        if len(self.mailbox):
            self.wake_one()  # In a pool, the worker that left may have been woken for a message.

    def wait_nodes(self) -> Collection[WaitNode]:
        """The wait nodes that a queued message is waiting for."""
        if self.closed:
            return ()  # The message is about to fail, whatever the actor does.
        if len(self.turn_loops) == 1:
            return self.turn_loops[0].node.blocking_wait_nodes()
        return [node for loop in self.turn_loops for node in loop.node.blocking_wait_nodes()]

    def ending_turn_began(self) -> float:
        """Return when the turn began that the calling task is ending."""
        task = self.runtime.loop.current_task()
        began = (each.began for each in self.turn_loops if each.wait_node.task is task)
        return next(began, self.runtime.loop.time())

    def describe(self) -> list[str]:
        """One line for each condition that holds messages, each timer and each watch."""
        timers = self._timers.describe() if self._timers else iter(())
        lines = [
            *(self.held.describe() if self.held else ()),
            *islice(timers, _MAX_TIMERS_DESCRIBED),
        ]
        return lines + ["has more timers or watches"] * (next(timers, None) is not None)

    def misuse(self, method: Method) -> TypeError:
        return misuse(self.actor_class, self.path, method, self.handlers.get(method))

    def handler_named(self, name: str) -> Handler | None:
        return next((each for each in self.handlers.values() if each.name == name), None)

    def check_thread(self) -> None:
        if get_ident() != self.runtime.loop.thread_id:
            raise RuntimeError(
                f"{self.path} lives in another thread's event loop: reach it through"
                " anyio.from_thread"
            )

    async def signal(
        self, key: SignalKey, signal: Signal[T], value: T, options: SendOptions
    ) -> None:
        check_value(self.path, signal, value)
        self.signals.check_room(key)
        self.signals.keep(key, isolate(value))

    async def wait_until_started(self) -> None:
        """Wait until the lifespan has been entered, if the actor has only just been activated."""

    async def wait_for_descendant(self, path: str) -> None:
        """Wait if a turn that runs again is about to spawn the actor at `path` again."""

    async def query(self, message: ActorMessage) -> object:
        await self.wait_until_started()
        idle = (each for each in self.turn_loops if each.message is None)
        turn_loop, handler = next(idle, self.turn_loops[0]), message.handler
        token = current_query.set(message)
        try:
            if not handler.is_async_query:
                return await turn_loop.run_query(message)
            return isolate(await handler.function(turn_loop.actor, *message.args, **message.kwargs))
        finally:
            current_query.reset(token)

    def asker_left(self, message: ActorMessage, error: BaseException | None) -> None:
        """An asker has stopped waiting. `error` is None if it was cancelled."""
        if message.reply is not None and message.reply.abandoned():
            self.withdraw(message)

    def withdraw(self, message: ActorMessage) -> None:
        """Remove the message or interrupt its turn, because nobody wants the reply any more."""
        self.forget_id(message)
        if message.consumer is not None:
            message.consumer.interrupt()
        else:
            self.remove_queued(message)

    async def interrupt(self, message_id: str | None) -> bool:
        running = [
            (turn_loop, message)
            for turn_loop in self.turn_loops
            if (message := turn_loop.message) and message_id in (None, message.options.message_id)
        ]
        for turn_loop, _ in running:
            turn_loop.interrupt()
        for turn_loop, message in running:
            await turn_loop.wait_for_end_of(message)
        if running or message_id is None:
            return bool(running)
        return self._interrupt_waiting(message_id)

    def _interrupt_waiting(self, message_id: str) -> bool:
        message = self.deduplicator.unfinished(message_id)
        if message is None or not self.remove_queued(message):
            return False
        assert message.reply is not None
        message.reply.fail(self.interrupted_before(message))
        return True

    def interrupted_before(self, message: ActorMessage) -> Interrupted:
        text = f"{self.path}.{message.handler.name} was interrupted before its turn"
        return Interrupted(text, self.path)

    def stopped_before(self, message: ActorMessage) -> ActorStopped:
        text = f"{self.path} stopped before it handled {message.handler.name}"
        return ActorStopped(text, self.path)

    def undeliverable(self, message: ActorMessage, error: BaseException) -> None:
        self.forget_id(message)  # It never ran, so its id may be used again.
        reply = message.reply
        if self.closed and message.options.timer is not None:
            return
        if reply is None or reply.told:
            self.runtime.add_dead_letter(self.path, message, error, logged=False)
        if reply is not None:
            reply.fail(error)

    def has_pending_work(self, last_serial: int) -> bool:
        """Whether it has a message of a run that began at or before the serial `last_serial`."""
        for turn_loop in self.turn_loops:
            if turn_loop.message is not None and turn_loop.message.first_serial <= last_serial:
                return True
        if self.is_empty():
            return False
        held = self.held if self.held and self.may_release_held() else ()
        return any(each.first_serial <= last_serial for each in chain(self.mailbox.queued(), held))

    def close(self) -> None:
        """Refuse new messages, and fail the waiting messages. A long backlog fails in slices."""
        if self.closed:
            return
        self.closed = True
        self.mailbox.close()
        if self._timers is not None:
            self._timers.close()
        for extension in list(self._extensions.values()) if self._extensions else ():
            extension.close()
        if self._delays or not self.is_empty():
            self._begin_emptying()
        self.notify()

    def take_waiting(self) -> Iterator[ActorMessage]:
        """Remove the held, queued and delayed messages, in a time that does not depend on them."""
        held = () if self.held is None else self.held.take_all()
        delayed = () if self._delays is None else self._delays.release_all()
        return chain(held, self.mailbox.take_all(), delayed)

    def _begin_emptying(self) -> None:
        """Fail the first slice of the waiting messages now, and any others in the background."""
        failing = self._fail_each(self.take_waiting())
        if not run_one_slice(failing):
            self.runtime.emptying[self] = failing
            self.runtime.start_soon(partial(self._finish_emptying, failing))
            self.wake_one()  # The actor's task waits for the last of them before it ends.

    def _fail_each(self, messages: Iterator[ActorMessage]) -> Sliced[None]:
        for count, message in enumerate(messages, 1):
            self.undeliverable(message, self.stopped_before(message))
            if count % _FAILURES_PER_STEP == 0:
                yield

    async def _finish_emptying(self, failing: Sliced[None]) -> None:
        try:
            await run_in_slices(failing, self.runtime.loop.checkpoint, must_finish=True)
        finally:
            del self.runtime.emptying[self]
            self.notify()

    async def wait_until_emptied(self) -> None:
        while self in self.runtime.emptying:
            await self.changed()

    def register(self) -> None:
        self.runtime.inboxes[self.path] = self
        self.runtime.arrived(self.path)

    def unregister(self) -> None:
        self.close()
        self.variables = ()  # A ref may outlive the actor, and must not keep these values alive.
        if self.runtime.inboxes.get(self.path) is self:
            del self.runtime.inboxes[self.path]
            if self.path in self.runtime.exits.by_path and not self.will_resume():
                self.runtime.exits.report(self.path, self.node.last_crash)

    def will_resume(self) -> bool:
        """Whether the actor, which has stopped, is expected to go on later or elsewhere."""
        return not self.runtime.root.supervising

    def _blockers_of_senders(self) -> Collection[WaitNode]:
        full = len(self.mailbox) >= self.mailbox.capacity
        return self.wait_nodes() if full else ()

    def remove_queued(self, message: ActorMessage) -> bool:
        found = bool(message.options.delay) and self.delays.release(message)
        found = found or (self.held is not None and self.held.remove(message))
        found = found or self.mailbox.remove(message)
        self.notify()
        return found

    def forget_id(self, message: ActorMessage) -> None:
        if message.options.message_id is not None:
            self.deduplicator.forget(message)

    def _dropped(self, message: ActorMessage) -> None:
        self.undeliverable(message, self._full())

    def _full(self) -> MailboxFull:
        box = self.mailbox
        return MailboxFull(
            f"the mailbox of {self.path} is full (capacity={box.capacity},"
            f" overflow={box.overflow!r})"
        )
