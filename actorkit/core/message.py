"""A message on its way to a handler, and the protocols of those that send and handle it."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from typing import NamedTuple, Protocol

import attrs

from supervisors.utils import check_seconds

from ..waitgraph import WaitNode
from .handlers import Handler

_MAX_TIMER_NAME = 1000
_MIN_TIMER_PERIOD = 0.001
_MAX_TIMER_SECONDS = 100 * 366 * 86_400


@attrs.frozen
class SendOptions:
    """What `ref.options(...)` sets."""

    priority: float = 0
    message_id: str | None = None
    delay: float = 0
    session: str | None = None
    timer: str | None = None
    every: float | None = None
    until_exit: str | None = None
    """For the timer of a watch, the watched path. `Actor.watch` sets it."""

    def check(self, path: str) -> None:
        if not isinstance(self.priority, (int, float)) or self.priority != self.priority:
            raise TypeError(f"{path}: priority must be a number, not {self.priority!r}")
        if self.delay is not DEFAULT_OPTIONS.delay:
            check_seconds(f"{path}: delay", self.delay, zero=True)
        for option in ("message_id", "session", "timer"):
            if (value := getattr(self, option)) is not None and not isinstance(value, str):
                raise TypeError(f"{path}: {option} must be text, not {value!r}")
        if self.timer is not None or self.every is not None:
            self._check_timer(path)

    def _check_timer(self, path: str) -> None:
        name = self.timer
        if name is None:
            raise ValueError(f'{path}: every needs a name, as in options(timer="poll", every=5)')
        if not (0 < len(name) <= _MAX_TIMER_NAME and name.isprintable()) or name.startswith("$"):
            raise ValueError(
                f"{path}: a timer's name is 1 to {_MAX_TIMER_NAME:,} printable characters, and does"
                f" not begin with $; got {name!r:.100}"
            )
        if self.message_id is not None:
            raise ValueError(f"{path}: a timer is identified by its name, and takes no message_id")
        if self.every is not None:
            check_seconds(f"{path}: every", self.every)
        if max(self.delay, self.every or 0) > _MAX_TIMER_SECONDS:
            raise ValueError(f"{path}: a timer's delay and every must be finite, up to 100 years")
        if self.every is not None and self.every < _MIN_TIMER_PERIOD:
            raise ValueError(f"{path}: every must be at least {_MIN_TIMER_PERIOD} seconds")


DEFAULT_OPTIONS = SendOptions()

Snapshot = Sequence[tuple[ContextVar[object], object]]
"""Context variables with their values."""


class Origin(NamedTuple):
    """Which turn sent a message. A *run* is an outside message with all the turns it causes."""

    sender: str | None
    turn: str | None
    run: str
    session: str | None
    first_serial: int
    """The serial of the message that began the run, or 0 if this system did not send it."""


class ReplyTarget(Protocol):
    """Receives the outcome of a message. A `tell` without a message id has none."""

    @property
    def told(self) -> bool:
        """Whether a sender is not waiting, so that a failure must become a dead letter."""

    def succeed(self, value: object) -> None: ...

    def fail(self, error: BaseException) -> None: ...

    def abandoned(self) -> bool:
        """Whether nobody wants the outcome any more, so that the turn can be skipped."""


class Consumer(Protocol):
    """What a message knows about the `TurnLoop` that handles it, or the task that forwards it."""

    path: str
    system_id: str
    wait_node: WaitNode

    def interrupt(self) -> None: ...

    async def wait_for_end_of(self, message: ActorMessage) -> None: ...


class ActorMessage:
    """One call of a handler. `Inbox.make_message` sets the attributes.

    There is no `__init__`, because calling one would make a `tell` a tenth slower.
    """

    __slots__ = (
        "serial",
        "handler",
        "args",
        "kwargs",
        "options",
        "run_origin",
        "sent_by",
        "reply",
        "consumer",
        "variables",
        "propagated",
    )

    serial: int
    handler: Handler
    args: tuple[object, ...]
    kwargs: dict[str, object]
    options: SendOptions
    run_origin: Origin | None
    """The origin of this message, or of an earlier one with the same run and session."""
    sent_by: tuple[str, str, int] | None
    """In the latter case, the sender's path, the id of its system, and the serial of its turn."""
    reply: ReplyTarget | None
    consumer: Consumer | None
    """None before and after the message's turn."""
    variables: Snapshot
    """The sender's context variables. It is set only if the actor's turns inherit any."""
    propagated: object
    """The value of the system's `Propagator`. It is not set if there is none."""

    @property
    def origin(self) -> Origin | None:
        """Which turn sent the message. It is built on demand, because often nothing reads it."""
        if self.sent_by is not None and (earlier := self.run_origin) is not None:
            path, system_id, serial = self.sent_by
            self.origin = tuple.__new__(Origin, (path, f"{system_id}-{serial}", *earlier[2:]))
        return self.run_origin

    @origin.setter
    def origin(self, origin: Origin | None) -> None:
        self.run_origin, self.sent_by = origin, None

    @property
    def first_serial(self) -> int:
        return self.serial if self.run_origin is None else self.run_origin.first_serial

    @property
    def began_elsewhere(self) -> bool:
        """Whether its run began before this system was opened, or on another node."""
        return not self.first_serial

    @property
    def session(self) -> str | None:
        return self.options.session or (self.run_origin and self.run_origin.session) or None

    def lineage(self, path: str, system_id: str) -> Origin:
        """The origin of whatever the actor at `path` sends while it handles this message."""
        turn, origin = f"{system_id}-{self.serial}", self.run_origin
        # Each recorded turn comes here, and a named tuple's own constructor is slow.
        if origin is None:
            return tuple.__new__(Origin, (path, turn, turn, self.options.session, self.serial))
        session = self.options.session or origin.session
        return tuple.__new__(Origin, (path, turn, origin.run, session, origin.first_serial))

    def as_origin(self) -> Origin | None:
        """None after the turn, because a task that the turn left behind is not part of it."""
        consumer = self.consumer
        return None if consumer is None else self.lineage(consumer.path, consumer.system_id)


current_turn: ContextVar[ActorMessage | None] = ContextVar("actorkit.current_turn", default=None)
"""The message whose turn the running code is part of."""


current_query: ContextVar[ActorMessage | None] = ContextVar("actorkit.current_query", default=None)
"""The query that the running code is answering."""


def current_priority() -> float:
    message = current_turn.get()
    return 0 if message is None else message.options.priority


def current_origin() -> Origin | None:
    message = current_turn.get()
    return None if message is None else message.as_origin()
