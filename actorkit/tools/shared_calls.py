"""`@shared`: a cache in which concurrent callers with equal arguments share one call."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from types import TracebackType
from typing import Generic, ParamSpec, TypeVar, cast
from weakref import WeakKeyDictionary

import anyio

from supervisors import Backoff
from supervisors.lowlevel import backoff_seconds
from supervisors.utils import as_crash, check_count, check_seconds, is_cancellation_by_scope

from ..base import Loop
from ..core import current_turn, logger, summary, system_random
from ..values import isolate
from ..waitgraph import ExternalWait, WaitList, current_wait_node
from .classifier import classify
from .definition import Args, Decorator, Kwargs, Tool, tool

P = ParamSpec("P")
R = TypeVar("R")


def shared(
    *,
    lifetime: float,
    stale: float = 0,
    backoff: Backoff = Backoff(initial=1, maximum=300),
    capacity: int = 1024,
) -> Decorator:
    """Make a tool whose callers with equal, hashable arguments share one call and its result.

    Each caller gets its own copy of the result. Results are kept only in memory. Put `@shared`
    above `@tool`, so that the tool's guards see only the real calls.

    After a failure, the function is not called again until the backoff is over, or until the time
    that the server asked for. Meanwhile callers get the stale result if there is one, or the error.

    Args:
        lifetime: The seconds for which a result is reused.
        stale: The seconds past its lifetime for which a result is still used after a failure.
        backoff: The pauses after failures.
        capacity: The number of different sets of arguments whose results are kept.

    Returns:
        A decorator for a function or a tool. The new tool raises `TypeError` for an argument that
        is not hashable.

    Raises:
        TypeError: `backoff` is not a `Backoff`.
        ValueError: Another option is invalid.

    A cancelled caller does not affect the other callers. The shared call is cancelled only when its
    last caller has left.
    """
    check_seconds("shared: lifetime", lifetime, zero=True)
    check_seconds("shared: stale", stale, zero=True)
    check_count("shared: capacity", capacity)
    if not isinstance(backoff, Backoff):
        raise TypeError(f"shared: backoff must be a Backoff, not {backoff!r}")

    def decorate(function: Callable[P, R]) -> Tool[P, R]:
        fetcher: Tool[P, R] = function if isinstance(function, Tool) else tool(function)
        cache = _Cache(fetcher, lifetime, stale, backoff, capacity)

        @functools.wraps(fetcher, updated=())
        async def call(*args: P.args, **kwargs: P.kwargs) -> R:
            return await cache.get(args, kwargs)

        return tool(call)

    return cast(Decorator, decorate)


class _CachedResult(Generic[R]):
    value: R

    def __init__(self) -> None:
        self.fresh_until = self.retry_at = -math.inf
        self.error: Exception | None = None
        self.traceback: TracebackType | None = None
        self.failures = 0
        self.pending: _SharedCall | None = None


class _SharedCall:
    """A call in progress. It has its own task, so one caller's cancellation affects no other."""

    def __init__(self) -> None:
        self.wait_node = current_wait_node().branch()
        self.waits: WaitList = {}
        self.wait_node.blocked_wait_lists.append(self.waits)
        self.scope = anyio.CancelScope()
        self.ended = anyio.Event()
        self.callers = 0


class _Cache(Generic[R]):
    def __init__(
        self,
        fetcher: Tool[..., R],
        lifetime: float,
        stale: float,
        backoff: Backoff,
        capacity: int,
    ) -> None:
        self._fetcher, self._name = fetcher, fetcher.__name__
        self._signature = inspect.signature(fetcher)
        self._lifetime, self._stale = lifetime, stale
        self._backoff, self._capacity = backoff, capacity
        self._entries: WeakKeyDictionary[Loop, OrderedDict[Hashable, _CachedResult[R]]] = (
            WeakKeyDictionary()
        )

    async def get(self, args: Args, kwargs: Kwargs) -> R:
        await anyio.lowlevel.checkpoint()
        loop = current_wait_node().loop
        entry = self._entry_for(loop, self._key_of(args, kwargs))
        if loop.time() >= max(entry.fresh_until, entry.retry_at):
            if entry.pending is None:
                entry.pending = pending = _SharedCall()
                call = functools.partial(self._fetcher, *isolate(args), **isolate(kwargs))
                loop.detach(functools.partial(self._fetch, entry, pending, call), self._name)
            await self._wait(entry, entry.pending)
        if entry.error is None or loop.time() < entry.fresh_until + self._stale:
            return isolate(entry.value)
        # Restore the original traceback, because each raise adds frames to it.
        raise entry.error.with_traceback(entry.traceback)

    def _key_of(self, args: Args, kwargs: Kwargs) -> Hashable:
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

    def _entry_for(self, loop: Loop, key: Hashable) -> _CachedResult[R]:
        entries = self._entries.setdefault(loop, OrderedDict())
        entry = entries.setdefault(key, _CachedResult())
        entries.move_to_end(key)
        if len(entries) > self._capacity:
            idle = (old for old, other in entries.items() if other.pending is None and old != key)
            for old in list(itertools.islice(idle, len(entries) - self._capacity)):
                del entries[old]
        return entry

    async def _wait(self, entry: _CachedResult[R], pending: _SharedCall) -> None:
        pending.callers += 1
        text, blockers = f"shares a call of {self._name}", [pending.wait_node]
        try:
            with ExternalWait(current_wait_node(), pending.waits, text, lambda: blockers):
                await pending.ended.wait()
        finally:
            pending.callers -= 1
            if not (pending.callers or pending.ended.is_set()):
                entry.pending = None
                pending.scope.cancel()
                with anyio.CancelScope(shield=True):  # The task must not outlive its last caller.
                    await pending.ended.wait()

    async def _fetch(
        self, entry: _CachedResult[R], pending: _SharedCall, call: Callable[[], Awaitable[R]]
    ) -> None:
        current_turn.set(None)  # Each caller records the result in its own turn.
        pending.wait_node.bind()
        time = pending.wait_node.loop.time
        try:
            with pending.scope:
                try:
                    entry.value = await call()
                except BaseException as error:
                    if is_cancellation_by_scope(error):
                        raise
                    self._record_failure(entry, as_crash(error, self._name), time())
                else:
                    entry.error, entry.failures = None, 0
                    entry.fresh_until = time() + self._lifetime
        finally:
            pending.wait_node.unbind()
            if entry.pending is pending:
                entry.pending = None
            pending.ended.set()

    def _record_failure(self, entry: _CachedResult[R], error: BaseException, now: float) -> None:
        current_wait_node().loop.scrub(error)
        pause = backoff_seconds(self._backoff, entry.failures, system_random())
        pause = max(pause, classify(error).retry_after or 0)
        entry.error = error if isinstance(error, Exception) else RuntimeError(summary(error))
        entry.traceback = error.__traceback__
        entry.failures, entry.retry_at = entry.failures + 1, now + pause
        if now < entry.fresh_until + self._stale:
            logger.warning(
                "%s serves a stale value for %.3g s: %s", self._name, pause, summary(error)
            )
