"""Where a system's turns and their effects can be recorded, or answered from a record."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

from .current import current_runtime
from .message import Message, current_effect_log, current_turn

if TYPE_CHECKING:
    from supervisors.node import Node

    from .events import DeadLetter, Event
    from .stream import Chunks
    from .turns import Turns

T = TypeVar("T")

Opening = Callable[[], AbstractAsyncContextManager["Chunks[Any]"]]


class Effect(NamedTuple):
    """Something by which a turn reaches beyond itself."""

    kind: Literal["tool", "model", "tell", "ask", "stream", "signal", "wait"]
    name: str
    function: Callable[..., Any] | None
    """The tool or the handler, which names the arguments and declares the result."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    to: str | None = None
    """The path that it is sent to."""
    returns: Any = None
    """The type of the result, where the function does not say."""
    delay: float = 0


class Interceptor:
    """`actorkit.trace` has one that records, and one that replays. None of its hooks raises."""

    is_a_replay = False

    def tools_on_record(self) -> list[dict[str, Any]]:
        """In a replay, those that the models were offered."""
        return []

    async def effect(self, effect: Effect, work: Callable[[], Awaitable[T]]) -> T:
        return await work()

    def stream(self, effect: Effect, opening: Opening) -> AbstractAsyncContextManager[Chunks[Any]]:
        return opening()

    def note(self, name: str, value: T) -> T:
        """For JSON that would differ in another run, such as the time."""
        return value

    def turn_began(self, turns: Turns, message: Message, arguments: Any = None) -> None:
        """`arguments` is their JSON, if a durable actor has made that already."""

    def turn_ended(self, turns: Turns, message: Message, outcome: str, value: object) -> None:
        """`value` is the reply, or the error."""

    def retrying(self, error: Exception, seconds: float) -> None:
        """An attempt of the caller's tool has failed after so long."""

    def annotate(self, facts: dict[str, Any]) -> None:
        """Add JSON to the caller's call, or else to its turn."""

    def hide(self, secrets: Sequence[str]) -> None: ...
    def event(self, event: Event) -> None: ...
    def node_changed(self, what: str, node: Node, error: BaseException | None) -> None: ...
    def dead_letter_added(self, letter: DeadLetter, message: Message, is_stored: bool) -> None: ...
    def start(self) -> None: ...
    def close(self, grace: float) -> None: ...


wait_reason: ContextVar[tuple[str, str] | None] = ContextVar("actorkit.wait_reason", default=None)
"""The tool and the arguments that the caller's next signal is to approve."""


def current_interceptor() -> Interceptor | None:
    runtime = current_runtime.get()
    return None if runtime is None else runtime.interceptor


def is_recorded() -> bool:
    """Whether the caller is in a turn whose sends must pass an interceptor or an effect log."""
    message = current_turn.get()
    taker = None if message is None else message.taker
    return taker is not None and not (
        taker.runtime.interceptor is None and taker.effect_log is None
    )


def intercept(effect: Effect, work: Callable[[], Awaitable[T]]) -> Awaitable[T]:
    interceptor = current_interceptor()
    return work() if interceptor is None else interceptor.effect(effect, work)


def noted(name: str, value: T) -> T:
    """The same JSON value when a durable turn runs again, and in a replay."""
    if (log := current_effect_log()) is not None:
        value = log.note(name, value)
    return (
        value if (interceptor := current_interceptor()) is None else interceptor.note(name, value)
    )


def annotate(**facts: Any) -> None:
    if (interceptor := current_interceptor()) is not None:
        interceptor.annotate(facts)
