from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Never, Self

from anyio.lowlevel import checkpoint

from supervisors.branch import Branch
from supervisors.policy import check_count, check_seconds

from .cell import Cell
from .class_info import ActorClassInfo, BuiltIn, scratchpad_type
from .handlers import handlers_of
from .interceptor import Effect, intercept
from .message import current_turn
from .parent import Parent
from .ref import Ref
from .signals import Signal, key_of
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
    _actorkit_cell: Cell

    def __init_subclass__(cls, version: int | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        version = cls._actorkit_class_info.version if version is None else version
        check_count(f"{cls.__name__}: version", version)
        if inspect.iscoroutinefunction(cls.lifespan) or inspect.isasyncgenfunction(cls.lifespan):
            raise TypeError(
                f"{cls.__name__}.lifespan must `yield` once, under @asynccontextmanager"
            )
        if version > 1 and inspect.iscoroutinefunction(cls.upgrade):
            raise TypeError(f"{cls.__name__}.upgrade only converts data: write a plain `def`")
        handlers = handlers_of(BuiltIn) | handlers_of(cls)
        has_lifespan = cls.lifespan is not Actor.lifespan
        cls._actorkit_class_info = ActorClassInfo(
            handlers, has_lifespan, scratchpad_type(cls), version
        )

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        """Override this to open clients, spawn children and clean up around each life.

        It runs in the actor's own task. After a crash, a stop or a cancellation it is left
        normally, so the code after `yield` runs and can await, for at most `shutdown` seconds.
        """
        yield

    def upgrade(self, data: Any, version: int) -> Any:
        """Override this to turn the JSON of a scratchpad of an older `version` into today's."""
        return data

    @property
    def ref(self) -> Ref[Self]:
        turns = _cell_of(self).turns
        return Ref(turns.runtime, turns.inbox.path)

    @property
    def name(self) -> str:
        return _cell_of(self).name

    @name.setter
    def name(self, name: Never) -> None:
        raise AttributeError(f"{type(self).__name__}.name is set by spawn: rename your attribute")

    @property
    def system(self) -> System:
        return System(_cell_of(self).turns.runtime)

    async def wait_for(
        self, signal: Signal[T], *, id: Hashable = None, timeout: float | None = None
    ) -> T:
        """In a turn, wait for `ref.signal`; raise `TimeoutError` after `timeout` seconds.

        The turn's own timeout pauses meanwhile. The signal is consumed when the turn commits.
        """
        turns, message = _cell_of(self).turns, current_turn.get()
        if message is None or message.taker is not turns:
            raise RuntimeError(f"{turns.path}: wait_for belongs in a turn; call it from a handler")
        if timeout is not None:
            check_seconds(f"{turns.path}: timeout", timeout, zero=True)
        await checkpoint()
        wait = partial(turns.wait_for, key_of(turns.path, signal, id), signal, timeout)
        effect = Effect("wait", signal.name, None, (), {"id": id}, returns=signal.type)
        value: T = await intercept(effect, wait)
        return value

    def _children_branch(self) -> Branch:
        return _cell_of(self).branch()


def _cell_of(actor: Actor[Any]) -> Cell:
    try:
        return actor._actorkit_cell
    except AttributeError:
        raise RuntimeError(
            f"this {type(actor).__name__} has not been spawned yet: move the code from __init__"
            " to lifespan"
        ) from None
