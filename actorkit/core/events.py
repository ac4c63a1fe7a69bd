"""Events and dead letters, and the delivery of events to the sinks."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Generic, Literal, TypeVar

import anyio
import attrs

from mailboxes import Mailbox
from supervisors.utils import MULTILINE, as_crash, is_cancellation_by_scope, safe_logger

from ..base import Deadlock
from ..masking import mask_credentials
from .message import Origin, current_origin

T = TypeVar("T")

logger = safe_logger("actorkit", mask_credentials)

EventKind = Literal[
    "start",
    "stop",
    "crash",
    "restart",
    "give_up",
    "turn",
    "tool_call",
    "dead_letter",
    "deadlock",
    "blocked",
    "rate_limit",
    "breaker",
    "anomaly",
    "job",
    "finding",
    "lease",
    "node",
    "agent",
    "memory",
    "adaptation",
]

CYCLE_SEPARATOR = " -> "
_SINK_BACKLOG = 10_000


@attrs.frozen
class Event:
    """Something that happened in a system, as a sink receives it.

    An event holds only text and numbers, and never an argument or a result. A field that does not
    apply to its kind is None.

    Attributes:
        kind: What happened.
        time: When it happened, in seconds since the epoch.
        path: The actor or task that it concerns.
        name: The handler, tool or guard that it concerns.
        outcome: How a turn or a call ended.
        duration: How many seconds a turn or a call took.
        error: The type and text of the error, with credentials masked.
        traceback: The traceback of a crash.
        turn: The id of the turn in which it happened.
        cause: The id of the turn that sent this turn's message.
        run: The id of the outside message that led to this turn.
        session: The `session` option of that message.
        detail: More text, which depends on the kind.
    """

    kind: EventKind
    time: float
    path: str
    name: str | None = None
    outcome: str | None = None
    duration: float | None = None
    error: str | None = None
    traceback: str | None = attrs.field(default=None, repr=False)
    turn: str | None = None
    cause: str | None = None
    run: str | None = None
    session: str | None = None
    detail: str | None = None


Sink = Callable[[Event], Awaitable[object]]


@attrs.frozen
class DeadLetter:
    """A message that was sent with `tell`, and that failed or could not be delivered.

    Attributes:
        path: The recipient.
        handler: The name of the handler.
        args: The message's positional arguments.
        kwargs: The message's keyword arguments.
        error: Why it failed.
        message_id: The message's id, if it had one.
        sender: The path of the actor that sent it, or None if no actor did.
        time: When it failed, in seconds since the epoch.
        id: The value to pass to `system.retry`.
    """

    path: str
    handler: str
    args: tuple[Any, ...] = attrs.field(repr=False)
    kwargs: dict[str, Any] = attrs.field(repr=False)
    error: BaseException
    message_id: str | None
    sender: str | None
    time: float
    id: str


class Events:
    def __init__(self, sinks: Iterable[Sink], now: Callable[[], float]) -> None:
        self.feeds = [SinkFeed(sink) for sink in sinks]
        self.listeners: list[Callable[[Event], None]] = [feed.take for feed in self.feeds]
        """Called at once with each event, so they must be quick and must not raise."""
        self.on_event: Callable[[Event], None] | None = None
        """The interceptor's `event` hook."""
        self._now = now

    def emit(
        self,
        kind: EventKind,
        path: str,
        *,
        name: str | None = None,
        outcome: str | None = None,
        duration: float | None = None,
        error: BaseException | None = None,
        within: Origin | None = None,
        cause: str | None = None,
        detail: str | None = None,
    ) -> None:
        # An interceptor learns of these two kinds through other hooks, with their values.
        on_event = None if kind in ("turn", "tool_call") else self.on_event
        if not (self.listeners or on_event):
            return
        _, turn, run, session, _ = within or (None,) * 5
        event = Event(
            kind,
            self._now(),
            path,
            name and mask_credentials(name),
            outcome,
            duration,
            None if error is None else mask_credentials(summary(error)),
            _masked_traceback(error) if error and kind == "crash" else None,
            turn,
            cause,
            run,
            session,
            detail and mask_credentials(detail),
        )
        for listener in self.listeners:
            listener(event)
        if on_event is not None:
            on_event(event)

    def deadlock(self, path: str, error: Deadlock) -> None:
        logger.error("Deadlock: %s", error, extra=MULTILINE)
        cycle = CYCLE_SEPARATOR.join(error.cycle)
        self.emit("deadlock", path, error=error, within=current_origin(), detail=cycle)

    def close(self, grace: float) -> None:
        for feed in self.feeds:
            feed.close(grace)


def summary(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).rstrip()


def _masked_traceback(error: BaseException) -> str:
    return mask_credentials("".join(traceback.format_exception(error)))


class SinkFeed(Generic[T]):
    """A sink with a task and a backlog of its own, so that nothing waits for it."""

    def __init__(self, sink: Callable[[T], Awaitable[object]], backlog: int = _SINK_BACKLOG):
        if not (
            inspect.iscoroutinefunction(sink) or inspect.iscoroutinefunction(type(sink).__call__)
        ):
            raise TypeError(f"the sink {sink!r} is not async: write `async def sink(event)`")
        self._sink = sink
        self.backlog = Mailbox[T](backlog, "drop_oldest", on_drop=self._count_drop)
        self._scope = anyio.CancelScope()
        self._drops = self._failures = 0

    def take(self, event: T) -> None:
        if not self.backlog.closed:
            self.backlog.put_nowait(event)

    def close(self, grace: float) -> None:
        self.backlog.close()
        self._scope.deadline = anyio.current_time() + grace

    async def run(self) -> None:
        with self._scope:
            async for event in self.backlog:
                await self._deliver(event)
                # Actors take many turns for each yield to the scheduler; a sink must keep up.
                for _ in range(len(self.backlog)):
                    await self._deliver(self.backlog.get_nowait())
        if self._scope.cancelled_caught:
            logger.warning("the sink %r did not take its last events in time", self._sink)

    async def _deliver(self, event: T) -> None:
        try:
            await self._sink(event)
        except BaseException as error:
            if is_cancellation_by_scope(error) or not isinstance(as_crash(error, ""), Exception):
                raise
            self._failures += 1
            if _is_worth_logging(self._failures):
                logger.exception("the sink %r failed (%d times)", self._sink, self._failures)

    def _count_drop(self, event: T) -> None:
        self._drops += 1
        if _is_worth_logging(self._drops):
            logger.warning("the sink %r lags: %d events were dropped", self._sink, self._drops)


def _is_worth_logging(count: int) -> bool:
    """True for 1, 10, 100 and so on."""
    return str(count).rstrip("0") == "1"
