from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import attrs

from supervisors.policy import check_seconds

from .handlers import Handler

if TYPE_CHECKING:
    from .durability import EffectLog
    from .turns import Turns


@attrs.frozen
class Options:
    priority: float = 0
    message_id: str | None = None
    delay: float = 0
    session: str | None = None

    def check(self, path: str) -> None:
        if not isinstance(self.priority, int | float) or self.priority != self.priority:
            raise TypeError(f"{path}: priority must be a number, not {self.priority!r}")
        check_seconds(f"{path}: delay", self.delay, zero=True)
        for option, value in (("message_id", self.message_id), ("session", self.session)):
            if not isinstance(value, str | None):
                raise TypeError(f"{path}: {option} must be text, not {value!r}")


PLAIN = Options()

Snapshot = Sequence[tuple[ContextVar[object], object]]
"""Context variables with their values."""


class Origin(NamedTuple):
    """What a turn hands on to the messages that it sends."""

    sender: str | None
    turn: str | None
    run: str
    session: str | None
    first_serial: int
    """The serial of the message from outside that began the run; 0 if it was stored."""


class Reply(Protocol):
    """Where the outcome of a message goes. A plain `tell` has none."""

    @property
    def told(self) -> bool:
        """Someone sent it without waiting, so its failure must become a dead letter."""

    def succeed(self, value: Any) -> None: ...
    def fail(self, error: BaseException) -> None: ...
    def abandoned(self) -> bool: ...


class Message:
    """`Inbox.compose` makes it and fills it in: an `__init__` would be a tenth of a tell."""

    __slots__ = (
        "serial",
        "handler",
        "args",
        "kwargs",
        "options",
        "origin",
        "reply",
        "taker",
        "variables",
    )

    serial: int
    handler: Handler
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    options: Options
    origin: Origin | None
    reply: Reply | None
    taker: Turns | None
    """The actor that is handling it at this moment."""
    variables: Snapshot
    """The sender's values. It is set only if the actor's turns take any from their senders."""

    @property
    def first_serial(self) -> int:
        return self.serial if self.origin is None else self.origin.first_serial

    def lineage(self, path: str, system_id: str) -> Origin:
        turn, origin = f"{system_id}-{self.serial}", self.origin
        if origin is None:
            return Origin(path, turn, turn, self.options.session, self.serial)
        session = self.options.session or origin.session
        return Origin(path, turn, origin.run, session, origin.first_serial)

    def as_origin(self) -> Origin | None:
        """None once the turn is over: a task that it left behind no longer speaks for it."""
        taker = self.taker
        return None if taker is None else self.lineage(taker.path, taker.runtime.id)


current_turn: ContextVar[Message | None] = ContextVar("actorkit.current_turn", default=None)


def current_priority() -> float:
    message = current_turn.get()
    return 0 if message is None else message.options.priority


def current_effect_log() -> EffectLog | None:
    message = current_turn.get()
    return None if message is None or message.taker is None else message.taker.effect_log


def current_origin() -> Origin | None:
    message = current_turn.get()
    return None if message is None else message.as_origin()
