"""The loop that runs an actor's handlers, one message at a time. One message is one *turn*."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import TracebackType
from typing import Protocol, TypeVar

import anyio

from mailboxes import MailboxClosed, MailboxEmpty
from supervisors.utils import as_crash, is_cancellation_by_scope, leaf_errors

from ..base import ActorCrashed, ActorStopped, Future, Interrupted, Sliced, run_in_slices
from ..codec import Json
from ..values import SHARED_TYPES, NotSmall, in_slices, isolate, snapshot_if_small
from ..waitgraph import ExternalWait, WaitNode, current_wait_node, describe_waits_of
from .checkpoints import Checkpoints
from .class_info import ActorInstance
from .committer import CommitCondition, Committer, ExternalCommitter
from .events import summary
from .handlers import Handler
from .inbox import NO_ARGUMENTS, Inbox
from .message import ActorMessage, current_turn
from .signals import TakenSignal
from .stream import forward_chunks
from .supervised_node import SupervisedNode
from .timers import Deadline
from .turn_context import TurnContexts

T = TypeVar("T")

# How long an asker waits for a cancelled turn to finish its clean-up.
_CLEAN_UP_SECONDS = 1.0
# An actor that has not awaited for this long lets other tasks run, however few turns it has taken.
_TIME_SLICE = 0.002
# After a yield that brought no message, an actor goes to sleep at once this many times.
_SLEEPS_AFTER_A_MISS = 32
_NO_CHECKPOINTS = Checkpoints("", None)


class TurnObserver(Protocol):
    """Follows the turns of one actor, across its restarts."""

    def turn_failed(self, message: ActorMessage, error: BaseException) -> None:
        """Called when the handler has raised an error or crashed, before the turn is aborted."""

    def turn_ended(self, message: ActorMessage, outcome: str, error: BaseException | None) -> None:
        """Called when the turn has been committed or rolled back."""

    def actor_ended(self) -> None:
        """Called when the actor has stopped permanently, or has been passivated."""


class ForwardTask(Protocol):
    async def wait_until_sent(self) -> None: ...


class PendingForward(Protocol):
    """What a handler returns to pass its message on. See `forwarding`."""

    def summary(self) -> dict[str, object]:
        """What the interceptor gets instead of the turn's result."""

    def start(self, message: ActorMessage) -> ForwardTask: ...


class TurnLoop:
    """Runs the turns of one actor, across its restarts.

    A turn that succeeds is committed in `_take_turns`. Any other turn leaves that method, and
    `_abort_turn` works out how it ended. All turns share one cancel scope, which is replaced only
    after it has been cancelled, because a scope for each turn would cost more than a whole `tell`.
    """

    __slots__ = (
        "node",
        "path",
        "inbox",
        "runtime",
        "system_id",
        "wait_node",
        "committer",
        "actor",
        "checkpoints",
        "contexts",
        "message",
        "forward",
        "taken_signals",
        "commit_conditions",
        "ledger",
        "interceptor_state",
        "observer",
        "ending",
        "crash",
        "began",
        "deadline",
        "_scope",
        "_idle_waiter",
        "_interrupted",
        "_handler_traceback",
    )

    # The `ActorCell` sets these three before it calls `serve`.
    actor: ActorInstance
    checkpoints: Checkpoints
    contexts: TurnContexts

    def __init__(
        self, node: SupervisedNode, inbox: Inbox, make_committer: Callable[[TurnLoop], Committer]
    ) -> None:
        self.node, self.path, self.inbox = node, node.path, inbox
        self.runtime = runtime = inbox.runtime
        self.system_id = runtime.id
        self.wait_node = WaitNode(self.path, runtime.loop, {}, runtime.report_deadlock)
        self.wait_node.blocked_wait_lists.append(inbox.waits)
        self.message: ActorMessage | None = None
        """The message of the turn in progress."""
        self.forward: PendingForward | None = None
        """The latest result of `Actor.forward` in that turn."""
        self.taken_signals: tuple[TakenSignal, ...] = ()
        self.commit_conditions: tuple[CommitCondition, ...] = ()
        self.ledger: dict[str, Json] | None = None
        """The values of `Committer.write_ledger`."""
        self.interceptor_state: object = None
        """Whatever the system's `Interceptor` keeps for this actor."""
        self.observer: TurnObserver | None = None
        self.ending = False
        """True if this incarnation takes no more turns."""
        self.crash: BaseException | None = None
        """The error that ends this incarnation. It is None for a stop."""
        self.began = -math.inf
        """When the latest turn began, on the event loop's clock."""
        self.deadline = self.wait_node.deadline = Deadline(runtime.timers, runtime.loop, self)
        self._scope: anyio.CancelScope | None = None
        self._idle_waiter: Future | None = None
        self._interrupted = False
        self._handler_traceback: TracebackType | None = None
        """Where the handler was when an error or a cancellation ended it."""
        self.committer = make_committer(self)

    async def serve(self) -> None:
        """Take turns until `ending` is set, and abort each turn that does not commit.

        `external` is the committer if it has steps to await, and None if commits are in memory.
        """
        external = self.committer if isinstance(self.committer, ExternalCommitter) else None
        try:
            while not self.ending:
                try:
                    with self.runtime.create_cancel_scope() as self._scope:
                        if self.message is not None:
                            await self.committer.finish_abort()
                        if external is not None:
                            await external.wait_until_ready()
                        await self._take_turns(external)
                except BaseException as error:
                    # The lifespan's or the supervisor's scope must see its own cancellation.
                    if is_cancellation_by_scope(error):
                        self.ending = True
                        self._abort_turn(None)
                        raise
                    self._abort_turn(as_crash(error, self.path))
                else:
                    self._abort_turn(None)
                if not self.ending:
                    await self.runtime.loop.checkpoint()
        finally:
            self._scope = self._idle_waiter = None
            self.deadline.disarm()
            current_turn.set(None)
            self.inbox.consumer_left(self.path)
            if self.message is not None:
                await self.committer.finish_abort()

    async def _take_turns(self, external: ExternalCommitter | None) -> None:
        """Take turns for as long as they commit.

        Returning or raising while `self.message` is set makes `serve` abort that turn. The steps
        are numbered as in docs/architecture.md. Every message passes through here, so the code
        avoids calls and attribute lookups, and yields to other tasks only once in a burst.
        """
        inbox, runtime, actor, deadline = self.inbox, self.runtime, self.actor, self.deadline
        mailbox, checkpoints, loop = inbox.queue_for(self), self.checkpoints, runtime.loop
        clock, burst, interceptor = loop.time, runtime.burst, runtime.interceptor
        before_commit, listeners = runtime.before_commit, runtime.events.listeners
        contexts, propagator = self.contexts, runtime.propagator
        count_queued = mailbox.__len__  # A direct call takes a third of the time of `len`.
        queued, sleeps_left = count_queued(), 1
        while not self.ending:
            if not queued:
                # An idle actor must not keep its last message alive.
                current_turn.set(None)
                message = reply = result = call = arguments = forward = None
                args, kwargs = NO_ARGUMENTS
                if external is not None:
                    external.on_idle()
                self._idle_waiter = waiter = loop.create_future()
                inbox.idle_waiters.append(waiter)
                await waiter
                queued = count_queued()
                continue
            runtime.yield_at = runtime.sent + burst  # Senders may send another burst of messages.
            now = clock()
            slice_end = now + _TIME_SLICE
            turns_left = queued if queued < burst else burst
            while turns_left:
                # 4. Begin the turn.
                turns_left -= 1
                try:
                    message = mailbox.get_nowait()
                except (MailboxEmpty, MailboxClosed):
                    if external is not None and count_queued():
                        await loop.checkpoint()  # A `ConditionalQueue` has paused a long search.
                    break
                handler, reply = message.handler, message.reply
                if reply is not None and reply.abandoned():
                    continue
                self.message = message
                message.consumer = self
                self.began = now
                # The size shows cheaply that the context has no variable of an earlier request.
                if len(contexts.current) != contexts.clean_size and contexts.must_switch(message):
                    await contexts.switch(message)
                current_turn.set(message)
                if propagator is not None:
                    propagator.enter(getattr(message, "propagated", None))
                if external is None:
                    args, kwargs = message.args, message.kwargs
                elif (arguments := await external.begin(message)) is None:
                    return
                else:
                    (args, kwargs), now = arguments, clock()
                deadline.at = now + handler.timeout  # `TurnContexts.drive` arms it if necessary.
                if interceptor is not None:
                    interceptor.turn_began(self, message)

                # 5. Run the handler.
                if len(args) == 1 and not kwargs:  # The most common call is faster without `*`.
                    call = handler.function(actor, args[0])
                else:
                    call = handler.function(actor, *args, **kwargs)
                if handler.kind == "stream":
                    call = forward_chunks(call, self.committer.send_chunk)
                try:
                    result = await (call if external is None else external.run(message, call))
                except BaseException as error:
                    self._handler_traceback = error.__traceback__
                    raise

                # 6. Commit.
                if (forward := self.forward) is not None and result is not forward:
                    raise TypeError(
                        f"{self.path}.{handler.name} called forward, and must return its result"
                    )
                if reply is not None:
                    self._interrupted = self._interrupted or reply.abandoned()
                    if type(result) not in SHARED_TYPES:
                        if external is not None:
                            external.check_result(message, result)
                        result = isolate(result)
                if before_commit:
                    for check in before_commit:
                        check(self)
                # A handler can return although an interruption, a timeout or a stop cancelled it.
                if self._interrupted or (self.ending and self.is_cancelled()):
                    return
                if external is None:
                    if not checkpoints.commit_if_small(handler.name, actor.scratchpad):
                        await self.committer.commit_in_slices(message)
                elif not await external.commit(message, result):
                    return

                # 7. Reply and report. The first two lines are `release`, without the call.
                self.message = message.consumer = None
                self.taken_signals = ()
                if forward is not None:
                    await self._pass_on(message, forward)
                    break
                if reply is not None:
                    reply.succeed(result)
                if interceptor is not None:
                    interceptor.turn_ended(self, message, "returned", result)
                if listeners or self.observer:
                    self.report(message, "returned", None)
                if inbox.watched:  # For example, a closing system is waiting for this turn.
                    inbox.notify()
                if not turns_left or self.ending or (now := clock()) > slice_end:
                    break
            deadline.at = math.inf
            queued = count_queued()
            if external is not None:
                continue  # Its commit has already yielded.
            if queued or not (sleeps_left or burst == 1):
                # Let other tasks run. In a dialogue, the next message comes meanwhile, which
                # saves going to sleep.
                await loop.checkpoint()
                queued = count_queued()
                sleeps_left = 0 if queued else _SLEEPS_AFTER_A_MISS
            elif sleeps_left:
                sleeps_left -= 1

    async def _pass_on(self, message: ActorMessage, forward: PendingForward) -> None:
        """Step 7 for a turn that forwards its message. The reply comes from the other actor."""
        self.forward, self.deadline.at = None, math.inf
        task, interceptor = None, self.runtime.interceptor
        if interceptor is None or not interceptor.is_a_replay:
            task = forward.start(message)
        elif message.reply is not None:
            message.reply.succeed(None)
        if interceptor is not None:
            interceptor.turn_ended(self, message, "returned", forward.summary())
        self.report(message, "returned", None)
        self.inbox.notify()
        if task is not None:
            await task.wait_until_sent()

    def _abort_turn(self, escaped: BaseException | None) -> None:
        """End the turn in progress, if there is one. `escaped` is the error that it raised."""
        message, self.forward = self.message, None
        interrupted, self._interrupted = self._interrupted, False
        handler_traceback, self._handler_traceback = self._handler_traceback, None
        self.deadline.at = math.inf
        if message is None:
            if escaped is not None:
                self.end(escaped)
            return
        if escaped is not None:
            self.runtime.loop.scrub(escaped)  # This masks any secret in the error's text.
        declared = None if escaped is None else _declared_error(escaped, message.handler)
        if escaped is not None and declared is None:
            if self.crash is not None and escaped.__context__ is None:
                escaped.__context__ = self.crash
            self.ending, self.crash = True, escaped

        if isinstance(self.crash, Exception):
            if self.crash.__traceback__ is None:  # A timeout shows where the turn was waiting.
                self.crash.__traceback__ = handler_traceback
            if self.observer is not None:
                self.observer.turn_failed(message, self.crash)
            simulator = self.runtime.loop.simulator
            if simulator is not None and message.reply is not None and message.reply.abandoned():
                simulator.asker_missed(f"{self.path}.{message.handler.name}", self.crash)
            self.committer.abort(message, "crashed", self.crash)
        elif declared is not None and not interrupted:
            if self.observer is not None:
                self.observer.turn_failed(message, declared)
            self.committer.abort(message, "raised", declared)
        elif interrupted and self.crash is None:
            text = f"{self.path}.{message.handler.name} was interrupted"
            self.committer.abort(message, "interrupted", Interrupted(text, self.path))
        else:
            self.committer.abort(message, "stopped", self._stop_error(message))

    # Ending a turn from outside.

    def end(self, crash: BaseException | None = None) -> None:
        """Cancel the turn in progress, and end this incarnation."""
        self.ending = True
        self.crash = self.crash or crash
        if self.message is not None:
            on_overdue = partial(self._fail_asker_early, self.message, self._scope)
            self.runtime.timers.call_at(self.runtime.loop.time() + _CLEAN_UP_SECONDS, on_overdue)
        if (incarnation := self.node.incarnation) is not None and incarnation.is_deferred:
            incarnation.begin()
        elif self._idle_waiter is None or self._idle_waiter.done():
            self.cancel_turn()
        else:
            self._idle_waiter.set_result(None)  # Waking a task costs a fraction of cancelling it.

    def interrupt(self) -> None:
        """End the turn in progress with `Interrupted`. The actor goes on to its next message."""
        self.committer.interrupt()

    def cancel_as_interrupted(self) -> None:
        """For the committer, which decides when an interruption takes effect."""
        if self.message is not None and self._scope is not None and not self.is_cancelled():
            self._interrupted = True
            self._scope.cancel()

    def cancel_turn(self) -> None:
        if self._scope is not None:
            self._scope.cancel()

    def is_cancelled(self) -> bool:
        """This is not the same as `ending`: an actor that stops itself finishes its turn."""
        return self._scope is not None and self._scope.cancel_called

    def is_recorded(self) -> bool:
        return self.runtime.interceptor is not None or self.committer.effect_log is not None

    def on_timeout(self) -> None:
        if self.message is not None and not (self.ending and self.is_cancelled()):
            handler = self.message.handler
            title = f"{self.path}.{handler.name} passed its timeout of {handler.timeout:g} s"
            self.end(TimeoutError(f"{title}\n{describe_waits_of(self.wait_node)}"))

    def on_pause(self) -> None:
        """Called when the turn begins to wait for nothing but signals, which pauses its timeout."""
        self.committer.on_pause()

    async def wait_for_end_of(self, message: ActorMessage) -> None:
        text = f"waits for {self.path}.{message.handler.name} to end"
        with ExternalWait(
            current_wait_node(),
            self.inbox.waits,
            text,
            lambda: [self.wait_node] if message.consumer is self else [],
        ):
            while message.consumer is self:
                await self.inbox.changed()

    def _fail_asker_early(self, message: ActorMessage, scope: anyio.CancelScope | None) -> None:
        """A turn that ignores its cancellation must not keep its asker waiting."""
        if message.consumer is not self or scope is not self._scope:  # It has ended, or runs again.
            return
        if self.committer.is_copying:  # Its handler has ended, and its outcome is on the way.
            return
        self.runtime.logger.warning(
            "%s.%s was cut off but still runs: it is shielded, or waits for a thread",
            self.path,
            message.handler.name,
        )
        if (reply := message.reply) is not None:
            crash = self.crash
            reply.fail(self.crash_error(message, crash) if crash else self._stop_error(message))

    # The steps from which a committer builds its `commit` and `abort`.

    def check_commit_conditions(self) -> None:
        for condition in self.commit_conditions:
            if condition.covers(self.message):
                condition.check()

    def read_scratchpad(self, read: Callable[[object], T]) -> Sliced[T]:
        """Apply a function to the live scratchpad, in slices unless it might change meanwhile."""
        if not self.actor._actorkit_class_info.has_lifespan:  # A lifespan may have tasks.
            # Python raises this error if a stray task resizes a container during a pause.
            with suppress(RuntimeError):
                return (yield from in_slices(read, self.actor.scratchpad))
        return read(self.actor.scratchpad)

    def roll_back(self) -> Sliced[None]:
        """Restore the last checkpoint, and give back the signals that the turn has taken."""
        actor = self.actor
        try:
            actor.scratchpad = snapshot_if_small(self.checkpoints.committed)
        except NotSmall:
            actor.scratchpad = yield from in_slices(self.checkpoints.latest)
        if self.taken_signals:
            self.inbox.signals.give_back(self.taken_signals)

    def release(self, message: ActorMessage) -> None:
        """Mark the turn as over. Once its askers have their outcome, call `inbox.notify`."""
        self.message = message.consumer = None
        self.taken_signals = ()

    def report(self, message: ActorMessage, outcome: str, error: BaseException | None) -> None:
        """Emit the event for a turn's end. The interceptor is told here only of a failure."""
        if error is not None and self.runtime.interceptor is not None:
            self.runtime.interceptor.turn_ended(self, message, outcome, error)
        if self.observer is not None:
            self.observer.turn_ended(message, outcome, error)
        for observer in self.runtime.after_turn:
            observer(self.inbox.path, message, outcome)
        self.runtime.events.emit(
            "turn",
            self.path,
            name=message.handler.name,
            outcome=outcome,
            duration=self.runtime.loop.time() - self.began,
            error=error,
            within=message.lineage(self.path, self.system_id),
            cause=None if message.origin is None else message.origin.turn,
        )

    def crash_error(self, message: ActorMessage, cause: BaseException) -> ActorCrashed:
        """The error that the asker of a crashed turn gets."""
        text = f"{self.path} crashed in {message.handler.name}: {summary(cause)}"
        error = ActorCrashed(text, self.path)
        error.__cause__ = cause
        return error

    def _stop_error(self, message: ActorMessage) -> ActorStopped:
        return ActorStopped(f"{self.path}.{message.handler.name} was cut off by a stop", self.path)

    # Outside any turn.

    async def run_query(self, query: ActorMessage) -> object:
        """Run a `@query` on the last checkpoint, even while a turn is changing the scratchpad."""
        actor, checkpoints = self.actor, self.checkpoints  # A stop may drop them meanwhile.
        if self.committer.is_copying:
            await self.committer.wait_until_copied()
        try:
            copy = snapshot_if_small(checkpoints.committed)
        except NotSmall:
            copy = await run_in_slices(in_slices(checkpoints.latest), self.runtime.loop.checkpoint)
        live, actor.scratchpad = actor.scratchpad, copy
        try:
            return isolate(query.handler.function(actor, *query.args, **query.kwargs))
        finally:
            actor.scratchpad = live

    def free_state(self) -> None:
        """The actor has stopped permanently. A ref may outlive it, and must not keep its state."""
        if self.observer is not None:
            self.observer.actor_ended()
        self.actor = self.interceptor_state = self.observer = None  # type: ignore[assignment]
        # An external commit may still complete, and needs checkpoints of its own.
        self.checkpoints = Checkpoints(self.path, None) if self.inbox.durable else _NO_CHECKPOINTS
        if hasattr(self, "contexts"):  # It may never have run.
            del self.contexts


def current_turn_loop() -> TurnLoop | None:
    """The loop whose turn the caller is part of. It is None once that turn is over."""
    message = current_turn.get()
    consumer = None if message is None else message.consumer
    return consumer if isinstance(consumer, TurnLoop) else None


def _declared_error(error: BaseException, handler: Handler) -> BaseException | None:
    """Return the error for the asker, if the handler declares all the errors in a group.

    The result is never a group, or the asker's `except` would depend on how many tasks failed.
    """
    if isinstance(error, handler.raises):
        return error
    first, *others = errors = list(leaf_errors(error))
    if not all(isinstance(each, handler.raises) for each in errors):
        return None
    for other in others:
        first.add_note(f"Raised at the same time: {summary(other)}")
    return first
