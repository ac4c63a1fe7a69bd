"""How a message gets from a ref to its actor. `route_from_caller` makes that choice."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from anyio.lowlevel import checkpoint

from supervisors.life import current_life
from supervisors.node import name_of

from ..codec import Arguments
from . import supervised
from .cell import Cell
from .inbox import Inbox
from .interceptor import Effect, Interceptor, current_interceptor, is_recorded
from .message import current_effect_log
from .signals import Key, Signal
from .stream import Chunks, Stream

if TYPE_CHECKING:
    from .ref import Ref

T = TypeVar("T")

Method = Callable[..., object]
"""A handler or a query, as it is written in its class."""


class Route:
    """Delivers to a mailbox in this process.

    For another kind of destination, override `claims` and the operations that differ, and add an
    instance to `Runtime.routes` before any ref is used.
    """

    def claims(self, path: str) -> bool:
        """Whether this route takes everything that the calling task sends to the path."""
        return False

    def is_placed(self, path: str) -> bool:
        """Whether the path belongs to a single durable actor, which may be in another process."""
        return False

    async def tell(self, ref: Ref[Any], method: Method, arguments: Arguments) -> None:
        direct = ref._bound_to(await ref._reach())
        await direct.tell(method, *arguments[0], **arguments[1])  # type: ignore[arg-type]

    async def ask(self, ref: Ref[Any], method: Method, arguments: Arguments) -> object:
        direct = ref._bound_to(await ref._reach())
        return await direct.ask(method, *arguments[0], **arguments[1])

    def stream(
        self, ref: Ref[Any], method: Method, arguments: Arguments
    ) -> AbstractAsyncContextManager[Chunks[Any]]:
        if ref._runtime.is_member(ref.path):
            return _stream_once_awake(ref, method, arguments)
        return _open_stream(ref, ref._find(), method, arguments)

    async def signal(self, ref: Ref[Any], key: Key, signal: Signal[T], value: T) -> None:
        await (await ref._reach(patience=0)).signal(key, signal, value, ref._options)

    async def interrupt(self, ref: Ref[Any], message_id: str | None) -> bool:
        return await (await ref._reach(patience=0)).interrupt(message_id)

    async def stop(self, ref: Ref[Any]) -> None:
        inbox, life = ref._runtime.inboxes.get(ref.path), current_life.get()
        if inbox is None:
            await checkpoint()
        elif life and life.node is inbox.node and isinstance(inbox.node, Cell):
            inbox.node.stop_after_this_turn()
        else:
            await supervised.stop(inbox.node)

    async def join(self, ref: Ref[Any]) -> None:
        inbox = ref._runtime.inboxes.get(ref.path)
        await (checkpoint() if inbox is None else supervised.join(inbox.node))


LOCAL = Route()


def route_to(ref: Ref[Any]) -> Route:
    """The route to the actor, whoever is sending."""
    return ref._runtime.route_to(ref.path) or LOCAL


def route_from_caller(ref: Ref[Any]) -> Route:
    """A message from a turn passes the interceptor, then the effect log, and then `route_to`."""
    if not is_recorded():
        return route_to(ref)
    log, interceptor = current_effect_log(), current_interceptor()
    route = route_to(ref) if log is None else log.route
    return route if interceptor is None else _InterceptedRoute(interceptor, route)


def _open_stream(ref: Ref[Any], inbox: Inbox, method: Method, arguments: Arguments) -> Stream[Any]:
    return Stream(inbox, inbox.compose("stream", method, *arguments, ref._options))


@asynccontextmanager
async def _stream_once_awake(
    ref: Ref[Any], method: Method, arguments: Arguments
) -> AsyncIterator[Chunks[Any]]:
    async with _open_stream(ref, await ref._reach(), method, arguments) as chunks:
        yield chunks


class _InterceptedRoute(Route):
    """Shows each message to the interceptor, which may answer it or let it take the next route."""

    def __init__(self, interceptor: Interceptor, route: Route) -> None:
        self._interceptor, self._route = interceptor, route

    async def tell(self, ref: Ref[Any], method: Method, arguments: Arguments) -> None:
        send = partial(self._route.tell, ref, method, arguments)
        await self._interceptor.effect(_effect("tell", ref, method, arguments), send)

    async def ask(self, ref: Ref[Any], method: Method, arguments: Arguments) -> object:
        send = partial(self._route.ask, ref, method, arguments)
        return await self._interceptor.effect(_effect("ask", ref, method, arguments), send)

    def stream(
        self, ref: Ref[Any], method: Method, arguments: Arguments
    ) -> AbstractAsyncContextManager[Chunks[Any]]:
        opening = partial(self._route.stream, ref, method, arguments)
        return self._interceptor.stream(_effect("stream", ref, method, arguments), opening)

    async def signal(self, ref: Ref[Any], key: Key, signal: Signal[T], value: T) -> None:
        effect = Effect("signal", signal.name, None, (), {"value": value, "id": key[1]}, ref.path)
        await self._interceptor.effect(effect, partial(self._route.signal, ref, key, signal, value))


def _effect(
    verb: Literal["tell", "ask", "stream"], ref: Ref[Any], method: Method, arguments: Arguments
) -> Effect:
    return Effect(verb, name_of(method), method, *arguments, ref.path, None, ref._options.delay)
