"""The loop that takes an actor's turns, and every way in which a turn ends."""

from __future__ import annotations

import math
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, Protocol

import anyio

from mailboxes import MailboxClosed, MailboxEmpty
from supervisors.life import as_crash, is_cancellation_by_scope

from ..base import ActorCrashed, ActorStopped, Interrupted
from ..values import ATOMS, isolate
from ..waitgraph import WaitNode, Watched, current_wait_node, describe_waits_of
from .checkpoints import Checkpoint, Checkpoints
from .deadline import Deadline
from .declared_errors import declared_among
from .deduplication import SharedReply
from .events import summary
from .handlers import Handler
from .inbox import Inbox
from .message import Message, current_turn
from .signals import Key, Signal, Taken
from .stream import Stream, pump
from .turn_context import TurnContexts

if TYPE_CHECKING:
    from .cell import Cell
    from .durability import EffectLog

# How long an asker waits for a turn that has been cut off to unwind.
_UNWINDING = 1.0
# However few its turns, an actor that has not awaited for this long lets other tasks run.
_SLICE = 0.002


class Fence(Protocol):
    """Something without which a turn must not commit: a lease."""

    def covers(self, message: Message | None) -> bool: ...
    def check(self) -> None: ...


class Turns:
    """All turns share one cancel scope, which is replaced only after it has been used."""

    __slots__ = (
        "cell",
        "path",
        "inbox",
        "runtime",
        "wait_node",
        "actor",
        "checkpoints",
        "contexts",
        "message",
        "taken_signals",
        "fences",
        "ledger",
        "traced",
        "ending",
        "crash",
        "began",
        "_deadline",
        "_scope",
        "_interrupted",
        "_stuck_at",
    )

    actor: Any
    checkpoints: Checkpoints
    contexts: TurnContexts

    def __init__(self, cell: Cell, inbox: Inbox) -> None:
        self.cell = cell
        self.path = cell.path
        self.inbox = inbox
        self.runtime = inbox.runtime
        self.wait_node = WaitNode(self.path, self.runtime.loop, {}, self.runtime.report_deadlock)
        self.wait_node.serves.append(inbox.waits)
        self.message: Message | None = None
        self.taken_signals: tuple[Taken, ...] = ()
        self.fences: tuple[Fence, ...] = ()
        self.ledger: dict[str, Any] | None = None
        """JSON that a higher folder keeps beside the scratchpad, where no rollback reaches."""
        self.traced: Any = None
        """What the trace keeps for this actor, or None when tracing is off."""
        self.ending = False
        """This life takes no more turns."""
        self.crash: BaseException | None = None
        """Why, unless it is a stop."""
        self.began = -math.inf
        self._deadline = self.wait_node.deadline = Deadline(self)
        self._scope: anyio.CancelScope | None = None
        self._interrupted = False
        self._stuck_at: TracebackType | None = None

    @property
    def effect_log(self) -> EffectLog | None:
        """The record of the turn in progress, if that is durable."""
        return None

    def will_run_again(self) -> bool:
        """Whether the turn is durable, and is being cut off for a reason that is not its own."""
        return False

    def is_held_back(self) -> bool:
        """Whether the turn is durable, and is being cut off because of the store."""
        return False

    async def cancel_if_caused_by_stop(self, error: BaseException) -> None:
        """Cancel a durable turn if `error` only says that its actor is being stopped.

        The turn then runs again after the restart. Otherwise the error would be its outcome.
        """

    def end(self, crash: BaseException | None = None) -> None:
        """Cut off the turn in progress, and end this life."""
        self.ending = True
        self.crash = self.crash or crash
        if self.message is not None:
            overdue = partial(self._release_asker, self.message, self._scope)
            self.runtime.timers.call_at(self.runtime.loop.time() + _UNWINDING, overdue)
        if self._scope is not None:
            self._scope.cancel()

    def let_go(self) -> None:
        """The actor is gone. A ref may still lead here, but should not keep its state alive."""
        self.actor = self.traced = None
        self.checkpoints = Checkpoints(self.path, None)
        with suppress(AttributeError):  # It never ran.
            del self.contexts

    def interrupt(self) -> None:
        if self.message is not None and self._scope is not None and not self._was_cut():
            self._interrupted = True
            self._scope.cancel()

    async def wait_for_end_of(self, message: Message) -> None:
        text = f"waits for {self.path}.{message.handler.name} to end"
        with Watched(
            current_wait_node(),
            self.inbox.waits,
            text,
            lambda: [self.wait_node] if message.taker else [],
        ):
            while message.taker is not None:
                await self.inbox.changed()

    def answer(self, query: Handler, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        actor = self.actor
        live, actor.scratchpad = actor.scratchpad, self.checkpoints.latest()
        try:
            return isolate(query.function(actor, *args, **kwargs))
        finally:
            actor.scratchpad = live

    async def wait_for(self, key: Key, signal: Signal[Any], timeout: float | None) -> Any:
        value = await self.inbox.signals.take(key, self.wait_node, timeout)
        self.taken_signals += ((key, value),)
        return isolate(value)

    async def list_checkpoints(self) -> list[Checkpoint]:
        return self.checkpoints.list()

    async def scratchpad_at(self, checkpoint_id: int) -> Any:
        return self.checkpoints.restore(checkpoint_id)

    def write_ledger(self, key: str, value: Any) -> None:
        self.ledger = (self.ledger or {}) | {key: value}

    def push(self, chunk: Any) -> None:
        """Add a chunk to the stream of the turn in progress, from any task, without waiting."""
        self._stream().push(chunk)

    async def hand_over(self, chunk: Any) -> None:
        """The same as a `yield` in the stream's handler."""
        await self._stream().hand_over(self.wait_node, chunk)

    def _stream(self) -> Stream[Any]:
        reply = None if self.message is None else self.message.reply
        stream = reply.askers[0] if isinstance(reply, SharedReply) else reply
        assert isinstance(stream, Stream)
        return stream

    def check_fences(self) -> None:
        for fence in self.fences:
            if fence.covers(self.message):
                fence.check()

    def on_pause(self) -> None:
        """Called when it comes to wait for nothing but signals."""

    async def serve(self) -> None:
        """Take turns until `ending`."""
        try:
            while not self.ending:
                try:
                    with anyio.CancelScope() as self._scope:
                        await self._take_turns()
                except BaseException as error:
                    # A scope of the lifespan must see its cancellation, as must the supervisor's.
                    if is_cancellation_by_scope(error):
                        self.ending = True
                        self._abandon_turn(None)
                        raise
                    self._abandon_turn(as_crash(error, self.path))
                else:
                    self._abandon_turn(None)
                if not self.ending:
                    await self.runtime.loop.checkpoint()
        finally:
            self._scope = None
            self._deadline.disarm()
            current_turn.set(None)
            self.inbox.sleepers[:] = [each for each in self.inbox.sleepers if not each.done()]
            if len(self.inbox.mailbox):
                self.inbox.wake_one()  # In a pool, this worker may have been the one woken.

    async def _take_turns(self) -> None:
        """Take the turns that commit. Any other leaves `message` set, or raises."""
        inbox, runtime, actor, deadline = self.inbox, self.runtime, self.actor, self._deadline
        mailbox, checkpoints, loop = inbox.mailbox, self.checkpoints, runtime.loop
        clock, burst, interceptor = loop.time, runtime.burst, runtime.interceptor
        before_commit, listeners = runtime.before_commit, runtime.events.listeners
        clean_size = self.contexts.clean_size
        while not self.ending:
            queued = len(mailbox)
            if not queued:
                current_turn.set(None)
                message = args = reply = result = work = None  # Idle, it keeps nothing alive.
                inbox.sleepers.append(sleeper := loop.create_future())
                await sleeper
                continue
            runtime.yield_at = runtime.sent + burst
            now = clock()
            slice_end, in_demand = now + _SLICE, now - self.began < _SLICE and burst > 1
            for _ in range(queued if queued < burst else burst):
                try:
                    message = mailbox.get_nowait()
                except (MailboxEmpty, MailboxClosed):
                    break
                handler, reply = message.handler, message.reply
                if reply is not None and reply.abandoned():
                    continue
                self.message = message
                message.taker = self
                self.began = now
                if len(copy_context()) != clean_size and self.contexts.must_switch(message):
                    await self.contexts.switch(message, runtime.root.context)
                current_turn.set(message)
                deadline.at = due = now + handler.timeout
                if due < deadline.alarm_at:
                    deadline.arm()
                if interceptor is not None:
                    interceptor.turn_began(self, message)

                args = message.args
                if len(args) == 1 and not message.kwargs:  # The usual call, without unpacking.
                    work = handler.function(actor, args[0])
                else:
                    work = handler.function(actor, *args, **message.kwargs)
                try:
                    result = await (
                        work if handler.kind == "handler" else pump(work, self.hand_over)
                    )
                except BaseException as error:
                    self._stuck_at = error.__traceback__
                    raise
                if reply is not None:
                    self._interrupted = self._interrupted or reply.abandoned()
                    if type(result) not in ATOMS:
                        result = isolate(result)
                if before_commit:
                    for check in before_commit:
                        check(self)
                if self._interrupted or (self.ending and self._was_cut()):
                    return

                checkpoints.commit(handler.name, actor.scratchpad)
                self.message = message.taker = None
                self.taken_signals = ()
                if reply is not None:
                    reply.succeed(result)
                if interceptor is not None:
                    interceptor.turn_ended(self, message, "returned", result)
                if listeners:
                    self._report(message, "returned", None)
                if inbox.watched:
                    inbox.notify()
                now = clock()
                if now > slice_end or self.ending:
                    break
            deadline.at = math.inf
            # Besides being fair, this keeps it awake for an asker that comes straight back.
            if in_demand or len(mailbox):
                await loop.checkpoint()

    def _was_cut(self) -> bool:
        """An actor that stops itself is `ending` too, but finishes its turn."""
        return self._scope is not None and self._scope.cancel_called

    def _abandon_turn(self, raised: BaseException | None) -> None:
        """End a turn that did not return in time. `raised` is what escaped from it."""
        message, interrupted, stuck_at = self.message, self._interrupted, self._stuck_at
        self._interrupted, self._stuck_at, self._deadline.at = False, None, math.inf
        if message is None:
            if raised is not None:
                self.end(raised)
            return
        handler = message.handler
        title = f"{self.path}.{handler.name}"
        if raised is not None:
            self.runtime.loop.scrub(raised)
        declared = None if raised is None else declared_among(raised, handler)
        if raised is not None and declared is None:
            if self.crash is not None and raised.__context__ is None:
                raised.__context__ = self.crash
            self.ending, self.crash = True, raised

        error: BaseException
        if isinstance(self.crash, Exception):
            if self.crash.__traceback__ is None:
                self.crash.__traceback__ = stuck_at
            outcome, error = "crashed", self.crash
        elif declared is not None and not interrupted:
            outcome, error = "raised", declared
        elif interrupted and self.crash is None:
            outcome, error = "interrupted", Interrupted(f"{title} was interrupted", self.path)
        else:
            outcome, error = "stopped", self._stopped(message)
        self._conclude(message, outcome, error)

    def _conclude(self, message: Message, outcome: str, error: BaseException) -> None:
        handler = message.handler
        if outcome == "stopped":
            self.inbox.forget_id(message)  # It was rolled back, so sending it again is no repeat.
        if not (outcome in handler.commits_if and self._keep(handler)):
            self._roll_back()
        self.taken_signals = ()
        self.message = message.taker = None
        self._report(message, outcome, error)
        self._deliver_failure(message, outcome, error)
        self.inbox.notify()

    def _roll_back(self) -> None:
        self.actor.scratchpad = self.checkpoints.latest()
        if self.taken_signals:
            self.inbox.signals.give_back(self.taken_signals)

    def _keep(self, handler: Handler) -> bool:
        try:
            self.check_fences()
            self.checkpoints.commit(handler.name, self.actor.scratchpad)
        except Exception as error:
            self.end(error)
            return False
        return True

    def _deliver_failure(self, message: Message, outcome: str, error: BaseException) -> None:
        reply, crashed = message.reply, outcome == "crashed"
        if (reply is None or reply.told) and outcome != "interrupted":
            self.runtime.add_dead_letter(self.path, message, error, logged=crashed)
        if reply is not None:
            reply.fail(self.crashed(message, error) if crashed else error)

    def _release_asker(self, message: Message, scope: anyio.CancelScope | None) -> None:
        if message.taker is not self or scope is not self._scope:  # A durable one may run again.
            return
        self.runtime.logger.warning(
            "%s.%s was cut off but still runs: it is shielded, or waits for a thread",
            self.path,
            message.handler.name,
        )
        if message.reply is not None:
            crash = self.crash
            message.reply.fail(self.crashed(message, crash) if crash else self._stopped(message))

    def crashed(self, message: Message, cause: BaseException) -> ActorCrashed:
        text = f"{self.path} crashed in {message.handler.name}: {summary(cause)}"
        error = ActorCrashed(text, self.path)
        error.__cause__ = cause
        return error

    def _stopped(self, message: Message) -> ActorStopped:
        return ActorStopped(f"{self.path}.{message.handler.name} was cut off by a stop", self.path)

    def _report(self, message: Message, outcome: str, error: BaseException | None) -> None:
        if error is not None and self.runtime.interceptor is not None:
            self.runtime.interceptor.turn_ended(self, message, outcome, error)
        for observer in self.runtime.after_turn:
            observer(self.inbox.path, message, outcome)
        self.runtime.events.emit(
            "turn",
            self.path,
            name=message.handler.name,
            outcome=outcome,
            duration=self.runtime.loop.time() - self.began,
            error=error,
            within=message.lineage(self.path, self.runtime.id),
            cause=None if message.origin is None else message.origin.turn,
        )

    def time_out(self) -> None:
        if self.message is not None and not (self.ending and self._was_cut()):
            handler = self.message.handler
            title = f"{self.path}.{handler.name} passed its timeout of {handler.timeout:g} s"
            self.end(TimeoutError(f"{title}\n{describe_waits_of(self.wait_node)}"))
