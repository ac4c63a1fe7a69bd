"""`Actor`, the base class of users' actors."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Concatenate, Generic, Never, ParamSpec, Self, cast

from anyio.lowlevel import checkpoint

from supervisors.lowlevel import SupervisorNode
from supervisors.utils import check_count, check_seconds

from ..base import Exit
from ..core import (
    ActorCell,
    ActorClassInfo,
    ActorInstance,
    ActorMessage,
    BuiltInHandlers,
    Effect,
    Forward,
    Ref,
    Runtime,
    Signal,
    TurnLoop,
    Watches,
    cell_of,
    current_turn,
    handlers_of,
    intercept,
    key_of,
    scratchpad_type,
)
from ..durable import StoredForward
from .added_names import keep_own_names
from .parent import Parent
from .system import System

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    S = TypeVar("S", default=None)
else:
    from typing import TypeVar

    S = TypeVar("S")
T = TypeVar("T")
A = TypeVar("A")
P = ParamSpec("P")


class Actor(Parent, Generic[S]):
    """The base class of actors. An actor is one task with a mailbox and a scratchpad of type `S`.

    The scratchpad is the actor's state. It starts as `S()`, or as whatever `__init__` assigns to
    it. After a restart, the actor has the scratchpad of its last checkpoint, in a new instance.
    Other attributes do not survive a restart.

    A durable actor's stored scratchpad has a version. It is 1 unless the class gives another, as
    in `class Order(Actor[Basket], version=2)`. See `upgrade`.
    """

    scratchpad: S
    key: str
    """The key of a member of a family. Other actors do not have this attribute."""

    _actorkit_class_info: ClassVar[ActorClassInfo] = ActorClassInfo({}, False, S)  # type: ignore[misc]
    _actorkit_cell: ActorCell

    def __init_subclass__(cls, version: int | None = None, **options: object) -> None:
        super().__init_subclass__(**options)
        keep_own_names(cls, ("forward", "unwatch", "watch"))
        version = cls._actorkit_class_info.version if version is None else version
        check_count(f"{cls.__name__}: version", version)
        if inspect.iscoroutinefunction(cls.lifespan) or inspect.isasyncgenfunction(cls.lifespan):
            raise TypeError(
                f"{cls.__name__}.lifespan must `yield` once, under @asynccontextmanager"
            )
        if version > 1 and inspect.iscoroutinefunction(cls.upgrade):
            raise TypeError(f"{cls.__name__}.upgrade only converts data: write a plain `def`")
        handlers = handlers_of(BuiltInHandlers) | handlers_of(cls)
        has_lifespan = cls.lifespan is not Actor.lifespan
        has_conditions = any(each.when is not None for each in handlers.values())
        cls._actorkit_class_info = ActorClassInfo(
            handlers, has_lifespan, scratchpad_type(cls), version, has_conditions
        )

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        """Override this to open clients, spawn children and clean up, once for each start.

        It runs in the actor's own task. The code after `yield` also runs after a crash, a stop or
        a cancellation, and can await for at most `shutdown` seconds.

        Decorate the override with `@asynccontextmanager`, and `yield` once. `self.ref`, `self.name`
        and `self.system` work from here on, but not in `__init__`. `spawn` returns when the
        lifespan reaches its `yield`, or raises the lifespan's error. Changes to the scratchpad
        before the `yield` become part of the latest checkpoint.

        Open a client that keeps a task group or a cancel scope here, because a turn must leave none
        open. If the lifespan holds a task group, cancel the group after the `yield`. An error in
        such a group is a crash, and reaches the `yield` as a cancellation.

        The actor's children stop before the clean-up, also for a restart, and are then removed. So
        spawn them here.
        """
        yield

    def upgrade(self, data: Any, version: int) -> Any:
        """Override this to convert a scratchpad that an older version of the class has stored.

        Args:
            data: The stored scratchpad, as JSON values.
            version: The version of the class that stored it.

        Returns:
            The JSON values of the scratchpad in the current version.
        """
        return data

    @property
    def ref(self) -> Ref[Self]:
        """A ref to this actor. For a worker of a pool, it leads to the pool."""
        cell = cell_of(self)
        if cell.ref is None:
            cell.ref = Ref(cell.turn_loop.runtime, cell.turn_loop.inbox.path)
        return cell.ref

    @property
    def name(self) -> str:
        """The last part of the actor's path."""
        return cell_of(self).name

    @name.setter
    def name(self, name: Never) -> None:
        raise AttributeError(f"{type(self).__name__}.name is set by spawn: rename your attribute")

    @property
    def system(self) -> System:
        """The system that this actor runs in."""
        return System(cell_of(self).turn_loop.runtime)

    async def wait_for(
        self, signal: Signal[T], *, id: Hashable = None, timeout: float | None = None
    ) -> T:
        """In a handler, wait until someone calls `ref.signal`.

        The turn's own timeout is paused meanwhile. So are the timeouts of the turns that wait for
        nothing but this turn, as far as deadlock detection can see. The signal is consumed when the
        turn commits, so a rollback gives it back.

        Args:
            signal: The kind of signal.
            id: Only a signal with the same id ends the wait.
            timeout: How many seconds to wait, or None for no limit.

        Returns:
            The signal's value.

        Raises:
            TimeoutError: No signal came in time.
            RuntimeError: The caller is not in a turn of this actor.

        If the call is cancelled, it has taken no signal.
        """
        turn_loop, _ = _turn_of(self, "wait_for")
        if timeout is not None:
            check_seconds(f"{turn_loop.path}: timeout", timeout, zero=True)
        await checkpoint()
        wait = partial(
            turn_loop.committer.wait_for, key_of(turn_loop.path, signal, id), signal, timeout
        )
        effect = Effect("wait", signal.name, None, (), {"id": id}, returns=signal.type)
        return cast(T, await intercept(effect, wait))

    def forward(
        self,
        ref: Ref[A],
        method: Callable[Concatenate[A, P], Awaitable[T]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Let another actor answer the current message: `return self.forward(ref, method, ...)`.

        The turn commits, and then the new message is sent. Its result or error goes to the original
        asker. Meanwhile, this actor handles its next messages.

        - Return the result without awaiting it. A handler that calls `forward` and returns
          something else crashes. Nothing is sent unless the turn commits.
        - The target's error neither crashes this actor nor undoes its turn. This handler's
          `timeout` and `raises` do not apply to the target's turn.
        - A told message is told to the target, and such messages keep their order. If the target's
          mailbox is full, this actor waits before its next turn. If the message fails, it becomes a
          dead letter for the target, so `system.retry` does not repeat this turn.
        - If the asker is cancelled, the target's turn is interrupted, unless either actor is
          durable. `interrupt` on this actor no longer finds the message.
        - A forward back to the asker raises `Deadlock` in the asker.
        - If 100,000 of this actor's forwards are unanswered, it waits before its next turn.

        A durable actor stores the forward with its commit, and resumes it at its next start. A
        durable target handles the message exactly once, but a plain target may get it again after a
        kill. Give this handler the target's return annotation, because a stored reply is read by
        that type. A member of a family stays in memory until its forwards are answered.

        If a durable forwarder is stopped, even by the turn that forwards, its forwards wait for its
        next start. Its askers get `ActorStopped`, and can ask again with the same `message_id`. If
        its durable target is stopped, the forwarder waits for the system's `startup` time for the
        target to be spawned again. After that, the asker gets `ActorStopped`, and the target still
        keeps the message.

        Args:
            ref: The actor that is to answer. It may have a `priority`, a `session` or a
                `message_id`.
            method: A `@handler` of that actor's class.
            *args: The method's arguments. Mutable containers and records are copied.
            **kwargs: The method's keyword arguments.

        Returns:
            A marker that the handler must return. A type checker sees the method's result type.

        Raises:
            RuntimeError: The caller is not in a turn of this actor.
            TypeError: The method or its arguments do not fit, or either handler is a stream.
            ValueError: The ref has a `delay` or a `timer`.
            DataError: This actor is durable, and an argument cannot be stored.
        """
        turn_loop, message = _turn_of(self, "forward")
        if message.handler.kind == "stream":
            raise TypeError(f"{turn_loop.path}.{message.handler.name}: a stream cannot forward")
        _check_ref(turn_loop.path, "forward to", ref, turn_loop.runtime)
        make = StoredForward if turn_loop.inbox.durable else Forward
        turn_loop.forward = make(turn_loop, ref, method, (args, kwargs))
        return cast(T, turn_loop.forward)

    async def watch(
        self, ref: Ref[object], method: Callable[[Self, Exit], Awaitable[object]], /
    ) -> None:
        """Have this actor told an `Exit` when another actor has ended permanently.

        A restart of either actor does not end the watch. If there is no such actor, the `Exit` is
        queued at once. An actor has one watch for each path, so watching again replaces the method.

        - A watch delivers one `Exit`, and then ends. The `Exit` needs no room in the mailbox, but a
          mailbox that drops messages may drop it. It may arrive before a message that the watched
          actor has sent from another node.
        - These are not exits: a restart, a family's member going to sleep, a move to another node,
          and the closing of the system.
        - Neither a failed turn nor `ref.rollback` undoes a watch.
        - A restart stops this actor's children. So this actor gets an `Exit` for each watched
          child, unless its lifespan spawns and watches that child again.

        A durable actor keeps its watches in the store, so annotate the method's parameter as
        `Exit`. After a restart of the program, the watched actor has the system's `startup` time to
        be spawned again, and is otherwise reported as absent. A kill can come after the watched
        actor has ended and before its `Exit` is stored. The watcher is then told `"absent"`, or
        nothing if a new actor has that path.

        A member of a family stays in memory while it watches, but does not count towards the
        family's `awake` limit.

        Args:
            ref: The actor or pool to watch.
            method: A `@handler` of this actor's class, whose one argument is the `Exit`.

        Raises:
            TypeError: The method is not such a handler, or `ref` leads to a pool across nodes.
            MailboxFull: The actor already has 100,000 timers and watches.

        If the call is cancelled, the watch may or may not have begun.
        """
        inbox = cell_of(self).turn_loop.inbox
        _check_ref(inbox.path, "watch", ref, inbox.runtime)
        await inbox.extension(Watches).add(ref.path, method)

    async def unwatch(self, ref: Ref[object], /) -> None:
        """End a watch. If its `Exit` is already waiting in the mailbox, that is removed too.

        The call does nothing if this actor is stopping. A durable actor then still has the watch at
        its next start.

        Args:
            ref: The watched actor. If it is not being watched, nothing happens.

        Raises:
            TypeError: `ref` is not a ref of this system.

        If the call is cancelled, the watch may or may not have ended.
        """
        inbox = cell_of(self).turn_loop.inbox
        _check_ref(inbox.path, "unwatch", ref, inbox.runtime)
        await inbox.extension(Watches).remove(ref.path)

    def _actorkit_supervisor(self) -> SupervisorNode:
        return cell_of(self).supervisor_of_children()


def _turn_of(actor: ActorInstance, verb: str) -> tuple[TurnLoop, ActorMessage]:
    turn_loop, message = cell_of(actor).turn_loop, current_turn.get()
    if message is None or message.consumer is not turn_loop:
        raise RuntimeError(f"{turn_loop.path}: {verb} belongs in a turn; call it from a handler")
    return turn_loop, message


def _check_ref(path: str, verb: str, ref: object, runtime: Runtime) -> None:
    if not isinstance(ref, Ref):
        raise TypeError(f"{path}: cannot {verb} {ref!r}; pass the actor's ref")
    if ref._runtime is not runtime:
        raise TypeError(f"{path} cannot {verb} {ref.path}, which is in another system")
