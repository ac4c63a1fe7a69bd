"""The seam that decides where a message goes. `route_from_caller` makes that choice."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import anyio
from anyio.lowlevel import checkpoint

from supervisors.lowlevel import current_incarnation, name_of

from ..base import ActorStopped, Exit
from ..codec import Arguments
from ..waitgraph import WaitNode
from .actor_cell import ActorCell
from .current import current_interceptor
from .exits import ExitListener, Unsubscribe
from .handlers import Method
from .inbox import Inbox
from .interceptor import Effect, Interceptor
from .node_control import join_node, stop_node
from .runtime import Runtime
from .signals import PausingWait, Signal, SignalKey
from .stream import Chunks, Stream
from .turn_loop import current_turn_loop

if TYPE_CHECKING:
    from .ref import Ref

T = TypeVar("T")


class Route:
    """Delivers to an inbox in this process.

    For another kind of destination, override `claims` and the operations that differ. Then pass an
    instance to `Router.add`, before any ref is used. An operation gets the sender's ref, whose
    `path` is the destination, and the arguments as a pair of `args` and `kwargs`.
    """

    def claims(self, path: str) -> bool:
        """Whether this route takes everything that the calling task sends to the path."""
        return False

    def is_placed(self, path: str) -> bool:
        """Whether this route delivers the path's messages to one durable actor, wherever it runs.

        If so, a durable turn gives each ask a message id, so that the actor handles the ask only
        once although the turn may run again.
        """
        return False

    @staticmethod
    def redirect(ref: Ref[object], path: str) -> Ref[Any]:
        """Return a ref with the sender's options, for passing a message on to another path.

        A durable turn that runs again must get the same path. If the choice can vary, use `noted`.
        """
        return type(ref)(ref._runtime, path, ref._options)

    async def tell(self, ref: Ref[object], method: Method, arguments: Arguments) -> None:
        direct = ref._bound_to(await ref._reach())
        await direct.tell(method, *arguments[0], **arguments[1])  # type: ignore[arg-type]

    async def ask(self, ref: Ref[object], method: Method, arguments: Arguments) -> object:
        direct = ref._bound_to(await ref._reach())
        return await direct.ask(method, *arguments[0], **arguments[1])

    def stream(
        self, ref: Ref[object], method: Method, arguments: Arguments
    ) -> AbstractAsyncContextManager[Chunks[Any]]:
        if ref._router.activator.manages(ref.path):
            return _stream_once_active(ref, method, arguments)
        return _open_stream(ref, ref._find(), method, arguments)

    async def signal(self, ref: Ref[object], key: SignalKey, signal: Signal[T], value: T) -> None:
        await (await ref._reach(patience=0)).signal(key, signal, value, ref._options)

    async def interrupt(self, ref: Ref[object], message_id: str | None) -> bool:
        return await (await ref._reach(patience=0)).interrupt(message_id)

    async def stop(self, ref: Ref[object]) -> None:
        inbox, caller = ref._runtime.inboxes.get(ref.path), current_incarnation.get()
        if inbox is None:
            ref._runtime.report_end_of_sleepers(ref.path)
            await checkpoint()
        elif caller and caller.node is inbox.node and isinstance(inbox.node, ActorCell):
            inbox.node.stop_after_this_turn()
        else:
            is_falling_asleep = inbox.closed and inbox.will_resume()
            if not inbox.node.terminating:
                inbox.node.last_crash = None  # It may have been waiting for its restart.
            try:
                await stop_node(inbox.node)
            finally:
                if is_falling_asleep:
                    ref._runtime.report_end_of_sleepers(ref.path)

    async def join(self, ref: Ref[object]) -> None:
        inbox = ref._runtime.inboxes.get(ref.path)
        await (checkpoint() if inbox is None else join_node(inbox.node))

    async def watch(self, ref: Ref[object], listener: ExitListener) -> Unsubscribe:
        """Call the listener once the actor has ended, or at once if there is no such actor."""
        if ref.path in ref._runtime.inboxes or ref._router.can_reach(ref.path):
            return ref._runtime.exits.add(ref.path, listener)
        listener(Exit(ref.path, None, "absent"))
        return lambda: None


LOCAL_ROUTE = Route()


class Activator:
    """Starts actors in this process when a message is sent to them. This one starts none."""

    def manages(self, path: str) -> bool:
        """Whether the path is of the kind that is started on demand, even if not right now."""
        return False

    def can_activate(self, path: str) -> bool:
        return False

    async def activate(self, path: str, patience: float | None) -> None:
        """Start the actor if that is possible. It stays in memory until the caller's next await.

        `patience` is how many seconds to wait for room among the running actors before exceeding
        their limit. None leaves that to the activator.
        """


class Router:
    """The routes of one system. `router_of` returns it."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.routes: tuple[Route, ...] = ()
        self.activator = Activator()
        self.route_of_turn: Callable[[], Route | None] = lambda: None
        """Returns a route that must take all that the calling turn sends, whatever the path."""

    def add(self, route: Route) -> None:
        """The first route that claims a path takes its messages."""
        self.routes += (route,)
        self._runtime.direct_refs, self._runtime.has_routes = False, True

    def route_to(self, path: str) -> Route:
        """The route to the path, whoever is sending."""
        for route in self.routes:
            if not self._runtime.closed and route.claims(path):
                return route
        return LOCAL_ROUTE

    def can_reach(self, path: str) -> bool:
        """Whether the actor is running in this process, or can be activated here."""
        inbox = self._runtime.inboxes.get(path)
        return (inbox is not None and not inbox.closed) or self.activator.can_activate(path)

    def is_known(self, path: str) -> bool:
        return self.can_reach(path) or self.route_to(path) is not LOCAL_ROUTE

    async def wait_until_respawned(self, path: str, user: Inbox, waiter: WaitNode) -> None:
        """Wait for an actor that `user` knew before its present start, if that actor may return."""
        if path.startswith(f"{user.path}/"):
            with suppress(ActorStopped):
                await user.wait_for_descendant(path)
        else:
            await self.wait_until_known(path, waiter)

    async def wait_until_known(self, path: str, waiter: WaitNode) -> None:
        """Give an actor the system's `startup` time to be spawned. `waiter`'s timeout is paused."""
        runtime = self._runtime
        if self.is_known(path):
            return
        wait = PausingWait(f"waits for {path} to be spawned", waiter)
        waits = runtime.waits_for_arrival.setdefault(path, {})
        waits[wait] = lambda: self.is_known(path)
        try:
            with anyio.move_on_after(runtime.root.policy.startup):
                await wait.paused()
        finally:
            del waits[wait]
            if not waits:
                del runtime.waits_for_arrival[path]


def router_of(runtime: Runtime) -> Router:
    return runtime.service(Router)


def route_from_caller(ref: Ref[object]) -> Route:
    """Return the first route that a message from the running task takes.

    A message from a turn passes the interceptor first, and then `Router.route_of_turn`.
    """
    if (turn_loop := current_turn_loop()) is None or not turn_loop.is_recorded():
        return ref._route if ref._runtime.has_routes else LOCAL_ROUTE
    route = router_of(turn_loop.runtime).route_of_turn() or ref._route
    interceptor = current_interceptor()
    return route if interceptor is None else _InterceptedRoute(interceptor, route)


def _open_stream(
    ref: Ref[object], inbox: Inbox, method: Method, arguments: Arguments
) -> Stream[object]:
    return Stream(inbox, inbox.make_message("stream", method, *arguments, ref._options))


@asynccontextmanager
async def _stream_once_active(
    ref: Ref[object], method: Method, arguments: Arguments
) -> AsyncIterator[Chunks[object]]:
    async with _open_stream(ref, await ref._reach(), method, arguments) as chunks:
        yield chunks


class _InterceptedRoute(Route):
    """Shows each message to the interceptor, which may answer it or let it take the next route."""

    def __init__(self, interceptor: Interceptor, route: Route) -> None:
        self._interceptor, self._route = interceptor, route

    async def tell(self, ref: Ref[object], method: Method, arguments: Arguments) -> None:
        send = partial(self._route.tell, ref, method, arguments)
        await self._interceptor.effect(_effect("tell", ref, method, arguments), send)

    async def ask(self, ref: Ref[object], method: Method, arguments: Arguments) -> object:
        send = partial(self._route.ask, ref, method, arguments)
        return await self._interceptor.effect(_effect("ask", ref, method, arguments), send)

    def stream(
        self, ref: Ref[object], method: Method, arguments: Arguments
    ) -> AbstractAsyncContextManager[Chunks[object]]:
        open_stream = partial(self._route.stream, ref, method, arguments)
        return self._interceptor.stream(_effect("stream", ref, method, arguments), open_stream)

    async def signal(self, ref: Ref[object], key: SignalKey, signal: Signal[T], value: T) -> None:
        effect = Effect("signal", signal.name, None, (), {"value": value, "id": key[1]}, ref.path)
        await self._interceptor.effect(effect, partial(self._route.signal, ref, key, signal, value))


def _effect(
    verb: Literal["tell", "ask", "stream"], ref: Ref[object], method: Method, arguments: Arguments
) -> Effect:
    return Effect(verb, name_of(method), method, *arguments, ref.path, None, ref._options)
