"""`Actor`, the base class of users' actors."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Never, Self, cast

from anyio.lowlevel import checkpoint

from supervisors.lowlevel import SupervisorNode
from supervisors.utils import check_count, check_seconds

from ..core import (
    ActorCell,
    ActorClassInfo,
    BuiltInHandlers,
    Effect,
    Ref,
    Signal,
    cell_of,
    current_turn,
    handlers_of,
    intercept,
    key_of,
    scratchpad_type,
)
from .parent import Parent
from .system import System

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    S = TypeVar("S", default=None)
else:
    from typing import TypeVar

    S = TypeVar("S")
T = TypeVar("T")


class Actor(Parent, Generic[S]):
    """An agent thread: one task with its own mailbox, and a scratchpad of type `S`.

    The scratchpad starts as `S()`, or as whatever `__init__` assigns to it. It survives restarts,
    as of its last checkpoint; the instance and its other attributes do not. A durable actor's
    stored scratchpad has a version, 1 unless the class says otherwise:
    `class Order(Actor[Basket], version=2)`.
    """

    scratchpad: S
    key: str
    """Of a family's member. Other actors have none."""

    _actorkit_class_info: ClassVar[ActorClassInfo] = ActorClassInfo({}, False, S)  # type: ignore[misc]
    _actorkit_cell: ActorCell

    def __init_subclass__(cls, version: int | None = None, **options: object) -> None:
        super().__init_subclass__(**options)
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
        cls._actorkit_class_info = ActorClassInfo(
            handlers, has_lifespan, scratchpad_type(cls), version
        )

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        """Override this to open clients, spawn children and clean up around each incarnation.

        It runs in the actor's own task. After a crash, a stop or a cancellation it is left
        normally, so the code after `yield` runs and can await, for at most `shutdown` seconds.
        """
        yield

    def upgrade(self, data: Any, version: int) -> Any:
        """Override this to turn the JSON of a scratchpad of an older `version` into today's."""
        return data

    @property
    def ref(self) -> Ref[Self]:
        turn_loop = cell_of(self).turn_loop
        return Ref(turn_loop.runtime, turn_loop.inbox.path)

    @property
    def name(self) -> str:
        return cell_of(self).name

    @name.setter
    def name(self, name: Never) -> None:
        raise AttributeError(f"{type(self).__name__}.name is set by spawn: rename your attribute")

    @property
    def system(self) -> System:
        return System(cell_of(self).turn_loop.runtime)

    async def wait_for(
        self, signal: Signal[T], *, id: Hashable = None, timeout: float | None = None
    ) -> T:
        """In a turn, wait for `ref.signal`; raise `TimeoutError` after `timeout` seconds.

        The turn's own timeout pauses meanwhile. The signal is consumed when the turn commits.
        """
        turn_loop, message = cell_of(self).turn_loop, current_turn.get()
        if message is None or message.consumer is not turn_loop:
            raise RuntimeError(
                f"{turn_loop.path}: wait_for belongs in a turn; call it from a handler"
            )
        if timeout is not None:
            check_seconds(f"{turn_loop.path}: timeout", timeout, zero=True)
        await checkpoint()
        wait = partial(
            turn_loop.committer.wait_for, key_of(turn_loop.path, signal, id), signal, timeout
        )
        effect = Effect("wait", signal.name, None, (), {"id": id}, returns=signal.type)
        return cast(T, await intercept(effect, wait))

    def _supervisor_node(self) -> SupervisorNode:
        return cell_of(self).supervisor_of_children()
