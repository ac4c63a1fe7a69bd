"""One upstream call for many callers."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable
from types import TracebackType
from typing import Any, cast
from weakref import WeakKeyDictionary

import anyio

from supervisors import Backoff
from supervisors.lowlevel import backoff_seconds
from supervisors.utils import as_crash, check_count, check_seconds, is_cancellation_by_scope

from ..base import Loop
from ..core import current_turn, logger, summary, system_random
from ..values import isolate
from ..waitgraph import WaitList, Watched, current_wait_node
from .classifier import classify
from .definition import Decorator, Tool, tool


def shared(
    *,
    lifetime: float,
    stale: float = 0,
    backoff: Backoff = Backoff(initial=1, maximum=300),
    capacity: int = 1024,
) -> Decorator:
    """Make a tool whose callers with equal arguments share one call, and its result for `lifetime`.

    After a failure it is not called again before the `backoff`, or the server's own time. Until
    then callers get the last result, for `stale` seconds past its lifetime, and then the error.
    """
    check_seconds("shared: lifetime", lifetime, zero=True)
    check_seconds("shared: stale", stale, zero=True)
    check_count("shared: capacity", capacity)
    if not isinstance(backoff, Backoff):
        raise TypeError(f"shared: backoff must be a Backoff, not {backoff!r}")

    def decorate(function: Callable[..., Any]) -> Tool[..., Any]:
        fetcher: Tool[..., Any] = function if isinstance(function, Tool) else tool(function)
        cache = _Cache(fetcher, lifetime, stale, backoff, capacity)

        @functools.wraps(fetcher, updated=())
        async def call(*args: Any, **kwargs: Any) -> Any:
            return await cache.get(args, kwargs)

        return tool(call)

    return cast(Decorator, decorate)


class _Entry:
    def __init__(self) -> None:
        self.value: Any = None
        self.fresh_until = self.rests_until = -math.inf
        self.error: Exception | None = None
        self.traceback: TracebackType | None = None
        self.failures = 0
        self.flight: _Flight | None = None


class _Flight:
    """It has a task of its own, so that no caller's cancellation is the others'."""

    def __init__(self) -> None:
        self.wait_node = current_wait_node().branch()
        self.waits: WaitList = {}
        self.wait_node.serves.append(self.waits)
        self.scope = anyio.CancelScope()
        self.over = anyio.Event()
        self.callers = 0


class _Cache:
    def __init__(
        self,
        fetcher: Tool[..., Any],
        lifetime: float,
        stale: float,
        backoff: Backoff,
        capacity: int,
    ) -> None:
        self._fetcher, self._name = fetcher, fetcher.__name__
        self._signature = inspect.signature(fetcher)
        self._lifetime, self._stale = lifetime, stale
        self._backoff, self._capacity = backoff, capacity
        self._entries: WeakKeyDictionary[Loop, OrderedDict[Hashable, _Entry]] = WeakKeyDictionary()

    async def get(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        await anyio.lowlevel.checkpoint()
        loop = current_wait_node().loop
        entry = self._entry_for(loop, self._key_of(args, kwargs))
        if loop.time() >= max(entry.fresh_until, entry.rests_until):
            if entry.flight is None:
                entry.flight = flight = _Flight()
                call = functools.partial(self._fetcher, *isolate(args), **isolate(kwargs))
                loop.detach(functools.partial(self._fetch, entry, flight, call), self._name)
            await self._wait(entry, entry.flight)
        if entry.error is None or loop.time() < entry.fresh_until + self._stale:
            return isolate(entry.value)
        raise entry.error.with_traceback(entry.traceback)  # Each raise would lengthen it.

    def _key_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        key = (bound.args, tuple(sorted(bound.kwargs.items())))
        try:
            hash(key)
        except TypeError as error:
            raise TypeError(
                f"{self._name} is shared by its arguments, but got an {error}"
            ) from None
        return key

    def _entry_for(self, loop: Loop, key: Hashable) -> _Entry:
        entries = self._entries.setdefault(loop, OrderedDict())
        entry = entries.setdefault(key, _Entry())
        entries.move_to_end(key)
        if len(entries) > self._capacity:
            idle = (old for old, other in entries.items() if other.flight is None and old != key)
            for old in list(itertools.islice(idle, len(entries) - self._capacity)):
                del entries[old]
        return entry

    async def _wait(self, entry: _Entry, flight: _Flight) -> None:
        flight.callers += 1
        text, blockers = f"shares a call of {self._name}", [flight.wait_node]
        try:
            with Watched(current_wait_node(), flight.waits, text, lambda: blockers):
                await flight.over.wait()
        finally:
            flight.callers -= 1
            if not (flight.callers or flight.over.is_set()):
                entry.flight = None
                flight.scope.cancel()
                with anyio.CancelScope(shield=True):  # No task outlives the last of its callers.
                    await flight.over.wait()

    async def _fetch(self, entry: _Entry, flight: _Flight, call: Callable[[], Any]) -> None:
        current_turn.set(None)  # Each caller's turn records its own call.
        flight.wait_node.bind()
        time = flight.wait_node.loop.time
        try:
            with flight.scope:
                try:
                    entry.value = await call()
                except BaseException as error:
                    if is_cancellation_by_scope(error):
                        raise
                    self._failed(entry, as_crash(error, self._name), time())
                else:
                    entry.error, entry.failures = None, 0
                    entry.fresh_until = time() + self._lifetime
        finally:
            flight.wait_node.unbind()
            if entry.flight is flight:
                entry.flight = None
            flight.over.set()

    def _failed(self, entry: _Entry, error: BaseException, now: float) -> None:
        current_wait_node().loop.scrub(error)
        pause = backoff_seconds(self._backoff, entry.failures, system_random())
        pause = max(pause, classify(error).retry_after or 0)
        entry.error = error if isinstance(error, Exception) else RuntimeError(summary(error))
        entry.traceback = error.__traceback__
        entry.failures, entry.rests_until = entry.failures + 1, now + pause
        if now < entry.fresh_until + self._stale:
            logger.warning(
                "%s serves a stale value for %.3g s: %s", self._name, pause, summary(error)
            )
