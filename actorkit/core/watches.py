"""The watches of one actor.

A watch has two parts. Its message is a timer of the watcher, so it is recorded, kept and replaced
as any timer is. Its *subscription* exists only in memory, and releases that message.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import anyio
import attrs

from ..base import Exit, Sliced, SliceMeter
from ..waitgraph import current_wait_node
from .exits import Unsubscribe
from .handlers import Method
from .inbox import Inbox
from .message import SendOptions, current_turn
from .named_timers import cancel_timer
from .ref import Ref
from .routes import router_of


@attrs.define(eq=False)
class _Subscription:
    unsubscribe: Unsubscribe | None = None
    exit: Exit | None = None
    changes_in_progress: int = 0
    resuming: anyio.CancelScope | None = None

    def end(self) -> None:
        if self.resuming is not None:
            self.resuming.cancel()
        if self.unsubscribe is not None:
            self.unsubscribe()


class Watches:
    """Get it from `Inbox.extension`."""

    def __init__(self, inbox: Inbox) -> None:
        self._inbox, self._runtime = inbox, inbox.runtime
        self._subscriptions: dict[str, _Subscription] = {}

    async def add(self, path: str, method: Method) -> None:
        with self._changing(path) as subscription:
            # The subscription comes first, because the actor may end while the message is sent.
            turn, is_resuming = current_turn.get(), subscription.resuming is not None
            may_be_early = is_resuming or (turn is not None and turn.began_elsewhere)
            if not may_be_early or router_of(self._runtime).is_known(path):
                await self._subscribe(path, subscription)
            elif not is_resuming and subscription.unsubscribe is None:
                self._subscribe_later(path, subscription)
            ref = self._own_ref(SendOptions(timer=_timer_for(path), until_exit=path))
            # The real exit replaces this argument when the message is released.
            await ref.tell(method, Exit(path, None, "absent"))  # type: ignore[arg-type]

    async def remove(self, path: str) -> None:
        if self._inbox.closed:
            return
        with self._changing(path):
            await self._own_ref(SendOptions(timer=_timer_for(path))).tell(cancel_timer)

    def resume(self, path: str) -> None:
        """Subscribe for a watch whose message was made before the actor's present start."""
        self._subscribe_later(path, self._subscriptions.setdefault(path, _Subscription()))

    def _subscribe_later(self, path: str, subscription: _Subscription) -> None:
        subscription.resuming = scope = anyio.CancelScope()
        self._runtime.start_soon(partial(self._resume, path, subscription, scope))

    def close(self) -> None:
        subscriptions, self._subscriptions = self._subscriptions, {}
        self._runtime.finish_in_background(_end_each(subscriptions))

    async def _resume(
        self, path: str, subscription: _Subscription, scope: anyio.CancelScope
    ) -> None:
        """The watched actor may be spawned later than its watcher, and is not absent until then."""
        inbox = self._inbox
        with scope:
            waiter = current_wait_node()
            waiter.name = f"<a watch of {inbox.path}>"
            await router_of(self._runtime).wait_until_respawned(path, inbox, waiter)
            if not scope.cancel_called:
                subscription.resuming = None
                with self._changing(path):
                    await self._subscribe(path, subscription)

    async def _subscribe(self, path: str, subscription: _Subscription) -> None:
        if subscription.resuming is not None:
            subscription.resuming.cancel()
            subscription.resuming = None
        if subscription.unsubscribe is None:
            ref: Ref[object] = Ref(self._runtime, path)
            unsubscribe = await ref._route.watch(ref, partial(self._on_exit, subscription))
            if subscription.unsubscribe is None and self._subscriptions.get(path) is subscription:
                subscription.unsubscribe = unsubscribe
            else:
                unsubscribe()

    def _on_exit(self, subscription: _Subscription, exit: Exit) -> None:
        subscription.exit = exit
        self._settle(exit.path, subscription)

    @contextmanager
    def _changing(self, path: str) -> Iterator[_Subscription]:
        """An exit that arrives inside this block is reported afterwards, if it is still wanted."""
        subscription = self._subscriptions.setdefault(path, _Subscription())
        subscription.changes_in_progress += 1
        try:
            yield subscription
        finally:
            subscription.changes_in_progress -= 1
            self._settle(path, subscription)

    def _settle(self, path: str, subscription: _Subscription) -> None:
        if subscription.changes_in_progress or self._subscriptions.get(path) is not subscription:
            return
        timers = self._inbox.timers
        message = timers.ticks.get(_timer_for(path))
        if message is None or message.options.until_exit is None:
            self._drop(path)
        elif subscription.exit is not None:
            self._drop(path)
            timers.release(message, subscription.exit)

    def _drop(self, path: str) -> None:
        self._subscriptions.pop(path).end()

    def _own_ref(self, options: SendOptions) -> Ref[Any]:
        return Ref(self._runtime, self._inbox.path, options)


def _end_each(subscriptions: dict[str, _Subscription]) -> Sliced[None]:
    meter = SliceMeter()
    while subscriptions:
        subscriptions.popitem()[1].end()
        if meter.is_full_after():
            yield


def _timer_for(path: str) -> str:
    return f"$watch {path}"
