"""The few things that actorkit takes from asyncio and trio directly, because anyio lacks them.

- A `Future` shows at once that its waiter was cancelled, which decides whether a turn may commit.
  It also costs a fraction of an `anyio.Event`.
- A detached task can outlive its caller. A thread cannot be killed, so such a task holds the
  thread's guards until the thread ends.
- A daemon thread does not keep the process alive if it hangs.
"""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Generator, Hashable
from concurrent.futures import Future as ThreadFuture
from contextvars import copy_context
from functools import partial
from types import ModuleType, coroutine
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar
from weakref import WeakSet

import anyio
from anyio.lowlevel import EventLoopToken, current_token

from .anyio_internals import as_worker_thread, asyncio_cancellation_check
from .asyncio_internals import current_task_getter
from .trio_internals import is_cancelled, is_real_clock

if TYPE_CHECKING:
    import trio

    from .simulator import Simulator

T = TypeVar("T")
NativeTask: TypeAlias = "asyncio.Task[object] | trio.lowlevel.Task"

_MAX_KEPT_SCRUBBERS = 100


class Future(Protocol):
    """Wakes one task, once. It also counts as done when that task has been cancelled."""

    def done(self) -> bool: ...
    def set_result(self, result: None, /) -> None: ...
    def __await__(self) -> Generator[Any, None, None]: ...


class SecretMasker(Protocol):
    """Knows the secret values that one semaphore lends, and masks them in errors and texts."""

    key: Hashable

    def __call__(self, error: BaseException, /) -> None: ...
    def finds_in(self, json_text: str, /) -> bool: ...
    def mask(self, text: str, /) -> str: ...


class Loop:
    """One run of an asyncio or trio event loop. `current_loop` returns it."""

    time: Callable[[], float]
    current_task: Callable[[], NativeTask | None]
    create_future: Callable[[], Future]
    checkpoint: Callable[[], Awaitable[None]]
    is_cancelled: Callable[[NativeTask], bool]
    """Whether the task's present or next wait will raise a cancellation."""
    is_real: bool
    """False if the loop runs in virtual time."""

    def __init__(self, token: EventLoopToken) -> None:
        self.token = token
        self.thread = threading.current_thread()
        self.thread_id = threading.get_ident()
        self.signal_waits = 0
        self.simulator: Simulator | None = None
        self.scrubbers: WeakSet[SecretMasker] = WeakSet()
        self._kept_scrubbers: dict[Hashable, SecretMasker] = {}
        self.semaphores: WeakSet[Any] = WeakSet()
        """The state of each semaphore that has been used in this loop, for the dashboard."""
        self.epoch: float | None = None

    def now(self) -> float:
        """Seconds since the epoch. Virtual time continues from one system to the next."""
        if self.is_real:
            return time.time()  # The loop's own clock stands still while the machine sleeps.
        if self.epoch is None:
            self.epoch = time.time() - self.time()
        return self.epoch + self.time()

    def runs_in_another_thread(self) -> bool:
        return self.thread is not threading.current_thread() and self.thread.is_alive()

    def keep_scrubber(self, scrubber: SecretMasker) -> None:
        """Keep the latest scrubbers alive, because a lent secret can outlive its semaphore."""
        kept = self._kept_scrubbers
        kept.pop(scrubber.key, None)
        kept[scrubber.key] = scrubber
        if len(kept) > _MAX_KEPT_SCRUBBERS:
            del kept[next(iter(kept))]

    def has_secret(self, json_text: str) -> bool:
        return bool(self.scrubbers) and any(each.finds_in(json_text) for each in self.scrubbers)

    def scrub(self, error: BaseException) -> None:
        """Mask every secret that has been lent in this loop. Call it before reporting an error."""
        if isinstance(error, Exception):
            for scrubber in self.scrubbers:
                scrubber(error)

    def detach(self, work: Callable[[], Coroutine[Any, Any, None]], name: str) -> None:
        """Run `work`, which must not raise, until it returns or the loop ends."""
        raise NotImplementedError

    def run_in_thread(self, function: Callable[[], T]) -> Awaitable[T]:
        """Call `function` in a thread that delays neither a cancellation nor the program's exit."""
        raise NotImplementedError


@coroutine
def _yield_to_asyncio() -> Generator[None, None, None]:
    """What `asyncio.sleep(0)` does, without a second coroutine."""
    yield


class _AsyncioLoop(Loop):
    def __init__(self, token: EventLoopToken) -> None:
        super().__init__(token)
        self._native = asyncio.get_running_loop()
        self._detached: set[asyncio.Task[None]] = set()
        stock_clock = type(self._native).time is asyncio.BaseEventLoop.time
        self.time = (
            time.monotonic
            if stock_clock and "time" not in vars(self._native)
            else self._native.time
        )
        self.is_real = self.time is time.monotonic or type(self._native).__module__ == "uvloop"
        self.current_task = current_task_getter(self._native)
        self.checkpoint = _yield_to_asyncio
        self.create_future = self._native.create_future
        if type(self._native).create_future is asyncio.BaseEventLoop.create_future:
            self.create_future = partial(asyncio.Future, loop=self._native)  # This saves a call.
        self.is_cancelled = asyncio_cancellation_check()

    def detach(self, work: Callable[[], Coroutine[Any, Any, None]], name: str) -> None:
        task = self._native.create_task(work(), name=name)
        self._detached.add(task)
        task.add_done_callback(self._detached.discard)

    def run_in_thread(self, function: Callable[[], T]) -> Awaitable[T]:
        # On asyncio, anyio's threads are not daemons, so a hung one would delay Ctrl-C.
        outcome: ThreadFuture[T] = ThreadFuture()
        outcome.set_running_or_notify_cancel()

        def work() -> None:
            with as_worker_thread(self.token):
                try:
                    outcome.set_result(function())
                except BaseException as error:
                    outcome.set_exception(error)

        threading.Thread(target=copy_context().run, args=[work], daemon=True).start()
        return asyncio.wrap_future(outcome)


class _TrioLoop(Loop):
    def __init__(self, token: EventLoopToken) -> None:
        import trio

        super().__init__(token)
        self.lowlevel = trio.lowlevel
        self.time = trio.lowlevel.current_clock().current_time
        self.is_real = is_real_clock(trio.lowlevel.current_clock())
        self.current_task = trio.lowlevel.current_task
        self.checkpoint = trio.lowlevel.checkpoint
        self.is_cancelled = is_cancelled
        self.create_future = lambda: _TrioFuture(trio.lowlevel)

    def detach(self, work: Callable[[], Coroutine[Any, Any, None]], name: str) -> None:
        self.lowlevel.spawn_system_task(work, name=name, context=copy_context())

    def run_in_thread(self, function: Callable[[], T]) -> Awaitable[T]:
        own_limit = anyio.CapacityLimiter(1)  # The caller already holds the shared limiter.
        return anyio.to_thread.run_sync(function, abandon_on_cancel=True, limiter=own_limit)


class _TrioFuture:
    __slots__ = ("_lowlevel", "_sleeper", "_done")

    def __init__(self, lowlevel: ModuleType) -> None:
        self._lowlevel = lowlevel
        self._sleeper: trio.lowlevel.Task | None = None
        self._done = False

    def done(self) -> bool:
        return self._done

    def set_result(self, result: None, /) -> None:
        self._done = True
        if self._sleeper is not None:
            self._lowlevel.reschedule(self._sleeper)

    def __await__(self) -> Generator[Any, None, None]:
        if not self._done:
            self._sleeper = self._lowlevel.current_task()
            yield from self._lowlevel.wait_task_rescheduled(self._abort).__await__()

    def _abort(self, raise_cancel: trio.lowlevel.RaiseCancelT) -> object:
        self._done = True
        return self._lowlevel.Abort.SUCCEEDED


_this_thread = threading.local()


def current_loop() -> Loop:
    token = current_token()
    loop: Loop | None = getattr(_this_thread, "loop", None)
    if loop is None or loop.token.native_token is not token.native_token:
        on_asyncio = isinstance(token.native_token, asyncio.AbstractEventLoop)
        loop = _this_thread.loop = (_AsyncioLoop if on_asyncio else _TrioLoop)(token)
    return loop
