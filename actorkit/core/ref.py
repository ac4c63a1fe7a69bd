"""`Ref`, the handle through which every message is sent."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from contextlib import AbstractAsyncContextManager
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, overload

from anyio.lowlevel import checkpoint, checkpoint_if_cancelled

from supervisors.lowlevel import current_incarnation

from ..base import ActorStopped, stored_as
from ..values import Address
from ..waitgraph import current_wait_node
from .actor_cell import ActorCell, rollback
from .checkpoints import Checkpoint
from .inbox import Inbox
from .message import DEFAULT_OPTIONS, ActorMessage, SendOptions
from .named_timers import cancel_timer
from .pending_ask import PendingAsk
from .routes import LOCAL_ROUTE, Route, Router, route_from_caller, router_of
from .runtime import Runtime
from .signals import Signal, key_of
from .stream import Chunks

A_co = TypeVar("A_co", covariant=True)
P = ParamSpec("P")
T = TypeVar("T")


@stored_as("Ref")
class Ref(Address, Generic[A_co]):
    """A handle for sending messages to the actor at one path.

    A ref stays valid across restarts, and reaches whichever actor has the path now. Refs come from
    `spawn`, `system.lookup` and `self.ref`. Sending through a ref while no actor has its path
    raises `ActorStopped`. Refs to the same path in the same system are equal.
    """

    __slots__ = ("_runtime", "_options", "_inbox")

    def __init__(self, runtime: Runtime, path: str, options: SendOptions = DEFAULT_OPTIONS) -> None:
        self._runtime = runtime
        self._path = path
        self._options = options
        self._inbox: Inbox | None = None

    @property
    def name(self) -> str:
        """The last part of the actor's path."""
        return self._path.rpartition("/")[2]

    def __repr__(self) -> str:
        return f"<Ref {self._path}>"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Ref):
            return NotImplemented
        return self._runtime is other._runtime and self._path == other._path

    def __hash__(self) -> int:
        return hash(self._path)

    def __deepcopy__(self, memo: object) -> Ref[A_co]:
        return self

    def options(
        self,
        *,
        priority: float | None = None,
        message_id: str | None = None,
        delay: float | None = None,
        session: str | None = None,
        timer: str | None = None,
        every: float | None = None,
    ) -> Ref[A_co]:
        """Return a ref to the same actor, with options for the messages sent through it.

        A timer belongs to the actor that gets its messages, which are called ticks:

        - The first tick comes after `delay`. Without `every`, it is the only tick.
        - `every` follows a fixed schedule, so slow turns cause no drift. Ticks that were missed, or
          that find the previous tick still queued, are merged into one tick.
        - Replacing or cancelling a timer also removes its tick from the mailbox.
        - A tick needs no room in the mailbox. If its turn fails, it becomes a dead letter, and the
          timer continues.
        - A timer survives a restart of its actor. Neither a failed turn nor `rollback` undoes it. A
          plain actor's timers end when the actor stops. A closing system does not wait for future
          ticks.
        - An actor has at most 100,000 timers and watches. In a pool across nodes, each node has its
          own timers.

        Args:
            priority: Messages with a higher priority are handled first. The default is 0. The
                priority also ranks the turn's waits at semaphores.
            message_id: Messages with the same id are handled once, and every asker gets the same
                outcome. A plain actor remembers its last 10,000 ids. It forgets the id of a message
                that was dropped, was cancelled by a stop, or lost its asker. `interrupt` finds a
                message by its id.
            delay: How many seconds to wait before the message enters the mailbox. At most 100,000
                delayed messages can wait for one actor. If a plain actor stops before the message
                is due, the message becomes a dead letter.
            session: A label that passes to all that the turn sends, and appears in its events.
            timer: Makes `tell` set the actor's timer of this name, which replaces any earlier
                setting. A name has 1 to 1,000 printable characters, and does not begin with `$`.
            every: Repeats the timer at this interval in seconds, until `cancel_timer`. It is at
                least 0.001. Neither `every` nor a timer's `delay` may exceed 100 years.

        Returns:
            A new ref, which keeps this ref's other options. This ref is unchanged.

        Raises:
            TypeError: An option has the wrong type.
            ValueError: An option is out of range, `every` is given without `timer`, or `timer` is
                given with `message_id`.
        """
        old = self._options
        options = SendOptions(
            old.priority if priority is None else priority,
            old.message_id if message_id is None else message_id,
            old.delay if delay is None else delay,
            old.session if session is None else session,
            old.timer if timer is None else timer,
            old.every if every is None else every,
            old.until_exit,
        )
        options.check(self._path)
        return Ref(self._runtime, self._path, options)

    async def tell(
        self,
        method: Callable[Concatenate[A_co, P], Awaitable[object]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> None:
        """Send a message, and return once the mailbox has accepted it.

        For a durable actor, it returns once the message is on disk. If the message fails later, it
        becomes a dead letter.

        Args:
            method: A `@handler` of the actor's class, such as `Counter.add`.
            *args: The method's arguments. Mutable containers and records are copied.
            **kwargs: The method's keyword arguments.

        Raises:
            ActorStopped: No actor has this path.
            MailboxFull: The mailbox is full, and the actor was spawned with `overflow="reject"`. Or
                the actor already has 100,000 delayed messages, or 100,000 timers and watches.
            Deadlock: The mailbox is full, and the actor is the caller or is waiting for the caller.
            TypeError: The method is not a handler of this actor, or the arguments do not fit it.
            DataError: The actor is durable, and an argument cannot be saved.

        For a plain actor, the call suspends only if the mailbox is full, and once in a long burst
        of messages. If it is cancelled there, nothing was sent. For a durable actor, a cancel scope
        waits for a write that has begun, and the call then returns normally. After asyncio's
        `Task.cancel`, or if the actor is on another node, a cancelled call may have sent the
        message. Use a `message_id` to make it safe to send again.
        """
        inbox = self._inbox  # A cached inbox is the fast path. Without one, a route is chosen.
        if inbox is None or inbox.closed:
            if (route := route_from_caller(self)) is not LOCAL_ROUTE:
                return await route.tell(self, method, (args, kwargs))
            inbox = await self._reach()
        message = inbox.make_message("handler", method, args, kwargs, self._options)
        if not inbox.offer(message):
            await inbox.send(message)

    @overload
    async def ask(
        self,
        method: Callable[Concatenate[A_co, P], Awaitable[T]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T: ...
    @overload
    async def ask(
        self, method: Callable[Concatenate[A_co, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    async def ask(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Send a message and wait for the handler's return value. A `@query` is answered at once.

        There is no timeout argument. Use `anyio.fail_after` around the call.

        Args:
            method: A `@handler` or `@query` of the actor's class, such as `Counter.add`.
            *args: The method's arguments. Mutable containers and records are copied.
            **kwargs: The method's keyword arguments.

        Returns:
            A copy of what the method returned.

        Raises:
            ActorCrashed: The handler timed out, or raised an error that it did not declare. An
                error that it declares in `raises` is raised here as itself.
            ActorStopped: No actor has this path, or the actor stopped before it answered.
            Deadlock: The actor is waiting, directly or not, for the caller.
            Interrupted: The turn was interrupted.
            MailboxFull: The mailbox was full and rejected or dropped the message, or the actor
                already holds 100,000 messages for its conditions.
            DataError: The actor is durable, and an argument cannot be saved.
            TypeError: The method does not belong to this actor, or the arguments do not fit it.

        If the call is cancelled, a queued message is withdrawn and a running turn is interrupted.
        A durable actor handles the message anyway, even if the message was still queued. If the
        call is cancelled before the message has reached the mailbox, nothing was sent.
        """
        inbox = self._inbox
        if inbox is None or inbox.closed:
            if (route := route_from_caller(self)) is not LOCAL_ROUTE:
                return await route.ask(self, method, (args, kwargs))
            inbox = await self._reach()
        handler = inbox.handlers.get(method)
        if handler is not None and handler.kind == "query":
            return await self._query(
                inbox.make_message("query", method, args, kwargs, self._options)
            )
        wait_node = current_wait_node()
        if wait_node.is_cancelled():
            await checkpoint_if_cancelled()
        message = inbox.make_message("handler", method, args, kwargs, self._options)
        message.reply = asking = PendingAsk(wait_node, inbox, message)
        if not (is_queued := inbox.offer(message)):
            await inbox.send(message)
            if asking.is_over():
                await checkpoint()  # A repeated id may be answered without any wait.
        try:
            result = await asking.park(has_checked=is_queued)
        except BaseException:
            asking.wake()
            inbox.asker_left(asking.message, asking.error)
            raise
        del asking.message  # The two refer to each other, which only the collector could free.
        return result

    def stream(
        self,
        method: Callable[Concatenate[A_co, P], AsyncIterator[T]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> AbstractAsyncContextManager[Chunks[T]]:
        """Read what an async generator handler yields: `async with ref.stream(...) as chunks`.

        The generator runs to its first `yield`. After that, it continues only when the reader asks
        for another chunk, so the reader's time counts against the turn's timeout.

        Args:
            method: A `@handler` of the actor's class that is an async generator.
            *args: The method's arguments. Mutable containers and records are copied.
            **kwargs: The method's keyword arguments.

        Returns:
            An async context manager that gives an async iterator over copies of the chunks. The
                iterator raises the errors of `ask`. If a durable turn begins again, the iterator's
                `restarted` becomes True, and it raises `StreamRestarted` if you have read any
                chunk.

        Leaving the block early, or cancelling it, interrupts the turn unless the actor is durable.
        With `interrupted="commit"`, the scratchpad then has the changes up to the last chunk that
        was read. The block opens no cancel scope, so it is safe to use inside another generator,
        such as the response generator of a web framework.
        """
        return route_from_caller(self).stream(self, method, (args, kwargs))

    async def signal(self, signal: Signal[T], value: T, *, id: Hashable = None) -> None:
        """Give a value to a turn's `wait_for`. If no turn is waiting yet, the value is kept.

        A signal does not go through the mailbox. An actor keeps at most 10,000 signals. After that,
        it accepts only the signals that a turn is waiting for.

        Args:
            signal: The kind of signal.
            value: A value of the signal's type.
            id: Only a `wait_for` with the same id takes the value.

        Raises:
            ActorStopped: No actor has this path.
            MailboxFull: The actor already keeps 10,000 signals that no turn has taken.
            TypeError: The value has the wrong type.

        If the call is cancelled, a plain actor on this node has not received the signal. Any other
        actor may have received it.
        """
        await checkpoint()
        await route_from_caller(self).signal(self, key_of(self._path, signal, id), signal, value)

    async def cancel_timer(self, name: str) -> None:
        """Cancel one of the actor's timers. If there is no such timer, nothing happens.

        A tick that is waiting in the mailbox is removed too. A tick that is running continues.

        The call does nothing if an actor that is stopping makes it on itself. A durable actor then
        still has the timer at its next start.

        Args:
            name: The name that was given to `options(timer=...)`.

        Raises:
            ActorStopped: No actor has this path.
            TypeError: `name` is not text.
            ValueError: `name` is not a valid name for a timer.

        If this call is itself cancelled, the timer may still be set. It is safe to call again.
        """
        if name is None:
            raise TypeError(f"{self._path}: cancel_timer takes the name of a timer, not None")
        timer, caller = Ref[A_co](self._runtime, self._path), current_incarnation.get()
        timer = timer.options(timer=name)
        if caller is None or caller.node.path != self._path or not caller.node.terminating:
            await timer.tell(cancel_timer)

    async def interrupt(self, message_id: str | None = None) -> bool:
        """Interrupt a turn, and wait until the turn and its async tools have ended.

        The asker gets `Interrupted`, and the actor continues with its next message. A told message
        that is interrupted does not become a dead letter. If the handler has already ended, its
        commit completes and the asker gets its reply, although this call may return True.

        Args:
            message_id: The id of the message to interrupt, which may still be queued. By default,
                the turn in progress is interrupted.

        Returns:
            Whether there was anything to interrupt.

        Raises:
            ActorStopped: No actor has this path.

        Cancelling this call does not undo an interruption that has begun.
        """
        await checkpoint()
        return await self._route.interrupt(self, message_id)

    async def stop(self) -> None:
        """Stop the actor permanently, cancel its turn, and wait for its clean-up.

        A plain actor's waiting messages have all failed when the call returns. Their askers get
        `ActorStopped`, and told messages become dead letters. While a long backlog fails, other
        tasks still run.

        An actor that stops itself finishes its turn first, so its call returns at once. Stopping a
        stopped actor does nothing.

        Raises:
            ActorStopped: The system has closed.
            Deadlock: The actor's clean-up is waiting, directly or not, for the caller.

        If this call is cancelled, the actor still stops.
        """
        self._check_open()
        await self._route.stop(self)

    async def join(self) -> None:
        """Wait until the actor has stopped permanently. A restart does not end the wait.

        If no actor has this path, the call returns at once.

        Raises:
            ActorStopped: The system has closed.
            Deadlock: The actor is waiting, directly or not, for the caller.

        Cancelling this call ends only the wait.
        """
        self._check_open()
        await self._route.join(self)

    async def checkpoints(self) -> list[Checkpoint]:
        """Return copies of the last three committed scratchpads.

        Returns:
            Up to three checkpoints, oldest first. A durable actor keeps them on disk.

        Raises:
            ActorStopped: No actor has this path.
            TypeError: The ref leads to a pool, or the actor runs on another node.

        The call only reads, so cancelling it changes nothing.
        """
        await checkpoint()
        if self._is_placed() and not self._router.can_reach(self._path):
            raise TypeError(f"{self._path} is on another node: run `actorkit checkpoints`")
        inbox = await self._reach_single("checkpoints")
        return await inbox.turn_loops[0].committer.list_checkpoints()

    async def rollback(self, checkpoint_id: int) -> None:
        """Restore the scratchpad of an earlier checkpoint.

        This is a turn like any other: it waits in the mailbox, and makes a new checkpoint.

        Args:
            checkpoint_id: The `id` of one of the results of `checkpoints`.

        Raises:
            LookupError: The actor no longer keeps that checkpoint.
            ActorStopped: No actor has this path, or the actor stopped before the rollback.
            TypeError: The ref leads to a pool, which has no single scratchpad.

        Cancelling the call has the same effect as cancelling an `ask`.
        """
        if not isinstance(checkpoint_id, int):
            raise TypeError(
                f"{self._path}: rollback takes a checkpoint's id, not {checkpoint_id!r}"
            )
        if not self._is_placed():
            await self._reach_single("rollback")
        await self.ask(rollback, checkpoint_id)

    @property
    def _router(self) -> Router:
        return router_of(self._runtime)

    @property
    def _route(self) -> Route:
        return self._router.route_to(self._path)

    def _bound_to(self, inbox: Inbox) -> Ref[A_co]:
        """Return a ref that skips every route and leads to this inbox. Use it at once."""
        direct: Ref[A_co] = Ref(self._runtime, self._path, self._options)
        direct._inbox = inbox
        return direct

    def _is_placed(self) -> bool:
        return self._route.is_placed(self._path)

    async def _is_durable(self) -> bool:
        if (route := self._route) is not LOCAL_ROUTE:
            return route.is_placed(self._path)
        return (await self._reach()).durable

    def _find(self) -> Inbox:
        self._inbox = None
        return self._use(self._runtime.find(self._path))

    def _use(self, inbox: Inbox) -> Inbox:
        inbox.check_thread()
        if self._runtime.direct_refs:
            self._inbox = inbox
        elif (simulator := self._runtime.loop.simulator) is not None:
            simulator.check_alive()
        return inbox

    async def _reach(self, patience: float | None = None) -> Inbox:
        """Return the inbox, and activate its actor if needed. Use it before the next await."""
        inbox = self._runtime.inboxes.get(self._path)
        if inbox is not None and not inbox.closed:
            return self._use(inbox)
        await self._router.activator.activate(self._path, patience)
        try:
            return self._find()
        except ActorStopped:
            await checkpoint()  # Otherwise a retry loop would never let the actor start.
            raise

    def _check_open(self) -> None:
        if self._runtime.closed:
            raise self._runtime.absent(self._path)

    async def _reach_single(self, verb: str) -> Inbox:
        inbox = await self._reach()
        if not isinstance(inbox.node, ActorCell):
            raise TypeError(f"{self._path} is a pool, with a scratchpad for each worker: no {verb}")
        return inbox

    async def _query(self, message: ActorMessage) -> object:
        await checkpoint()  # Otherwise a loop that polls a query would starve the actor.
        return await (await self._reach()).query(message)
