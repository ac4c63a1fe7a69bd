"""asyncio's own event loop, with the hooks through which a scheduler controls it.

The loop's queue is untouched, so callbacks always run first in, first out. The subclass replaces
only what comes from outside: the clock, the wait for I/O, and threads.
"""

from __future__ import annotations

import asyncio
import heapq
import itertools
import math
import selectors
from collections.abc import Callable, Coroutine, Generator, Iterator
from concurrent.futures import Executor
from contextvars import Context, copy_context
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar, cast

from ..base.asyncio_internals import SelectorLoop
from .clock import UPTIME, VirtualClock

if TYPE_CHECKING:
    from _typeshed import FileDescriptorLike

T = TypeVar("T")
Callback = Callable[..., object]
IOEvents = list[tuple[selectors.SelectorKey, int]]


class LoopController(Protocol):
    def call_soon(
        self, callback: Callback, *args: object, context: Context | None = None
    ) -> asyncio.Handle: ...

    def poll(self, is_idle: bool) -> IOEvents:
        """Called at the start of each iteration of the loop, in place of waiting for I/O."""

    def run_in_executor(
        self, executor: Executor | None, work: Callable[[], T]
    ) -> asyncio.Future[T]:
        """Implement `run_in_executor`. An executor of None asks for a new thread."""

    def touched_real_world(self, what: str) -> None: ...

    def timer_is_set(self, callback: Callback) -> Callback:
        """Return what the timer is to call."""

    def task_is_cancelled(self, task: asyncio.Task[Any]) -> None: ...


class Timer(NamedTuple):
    when: float
    """The seconds since the start of the run."""
    serial: int
    """Timers with one deadline fire in order, as they do with a clock that never stands still."""
    handle: asyncio.TimerHandle
    callback: Callback
    args: tuple[object, ...]
    context: Context
    owner: object
    """The task that waits for the timer."""


class _RepeatableHash:
    """Gives sets of tasks and futures an order that depends on the seed, and not on addresses."""

    _hash: int

    def __hash__(self) -> int:
        return self._hash


class _Future(_RepeatableHash, asyncio.Future[Any]):
    pass


class _Task(_RepeatableHash, asyncio.Task[Any]):
    def cancel(self, msg: object = None) -> bool:
        # Cancelling a task that has failed would make asyncio forget that nobody saw its error.
        if self.done():
            return False
        cast(SimulatedLoop, self.get_loop())._controller.task_is_cancelled(self)
        return super().cancel(msg)


# These names appear in the user's error messages.
_Future.__name__, _Task.__name__ = "Future", "Task"


class _Selector(selectors.DefaultSelector):
    controller: LoopController | None = None
    has_had_sockets = False

    def select(self, timeout: float | None = None) -> IOEvents:
        assert self.controller is not None
        return self.controller.poll(is_idle=timeout is None)

    def register(
        self, fileobj: FileDescriptorLike, events: int, data: object = None
    ) -> selectors.SelectorKey:
        if self.controller is not None:  # Before that, the loop registers its own wake-up socket.
            self.has_had_sockets = True
            self.controller.touched_real_world("a real socket or process")
        return super().register(fileobj, events, data)


class SimulatedLoop(SelectorLoop):
    def __init__(self, controller: LoopController, clock: VirtualClock, seed: int) -> None:
        self._controller, self._clock = controller, clock
        self._io = _Selector()
        self._timers: list[Timer] = []
        self._queued_timers: dict[int, Timer] = {}
        self._serials, self._task_numbers = itertools.count(), itertools.count(1)
        self._hashes = (hash((seed, serial)) for serial in itertools.count())
        self._users_executor: Executor | None = None
        self.has_call_from_thread = False
        super().__init__(self._io)
        self._io.controller = controller
        self.enqueue = super().call_soon
        """asyncio's own `call_soon`, through which the controller adds to the queue."""
        self.call_soon = controller.call_soon  # type: ignore[method-assign]
        self.set_debug(False)  # Debug mode measures callbacks by the clock, and names addresses.
        self.set_task_factory(self._new_task)

    # What the scheduler uses.

    def has_sockets(self) -> bool:
        return self._io.has_had_sockets and len(self._io.get_map()) > 1

    def wait_for_io(self, seconds: float) -> IOEvents:
        return selectors.DefaultSelector.select(self._io, seconds)

    def next_deadline(self) -> float:
        timers = self._timers
        while timers and timers[0].handle.cancelled():
            heapq.heappop(timers)
        return timers[0].when if timers else math.inf

    def next_timer_ends_a_sleep(self) -> bool:
        """Unlike a timeout's timer, a sleep's timer has a future and its result as arguments."""
        args = self._timers[0].args if self.next_deadline() < math.inf else ()
        return len(args) == 2 and isinstance(args[0], asyncio.Future)

    def timers(self) -> Iterator[Timer]:
        """The timers that have not fired yet."""
        timers = itertools.chain(self._timers, self._queued_timers.values())
        return (timer for timer in timers if not timer.handle.cancelled())

    def queue_due_timers(self) -> None:
        while self._timers and self.next_deadline() <= self._clock.now:
            timer = heapq.heappop(self._timers)
            self._queued_timers[timer.serial] = timer
            self.call_soon(self._fire, timer, context=timer.context)

    def _fire(self, timer: Timer) -> None:
        del self._queued_timers[timer.serial]
        # An earlier callback of the same iteration may have cancelled the timer.
        if not timer.handle.cancelled():
            timer.callback(*timer.args)

    # The methods of an event loop.

    def time(self) -> float:
        return UPTIME + self._clock.now

    def call_soon_threadsafe(
        self, callback: Callback, *args: object, context: Context | None = None
    ) -> asyncio.Handle:
        handle = super().call_soon_threadsafe(callback, *args, context=context)
        self.has_call_from_thread = True
        return handle

    def call_at(
        self,
        when: float,
        callback: Callback,
        *args: object,
        context: Context | None = None,
        owner: object = None,
    ) -> asyncio.TimerHandle:
        context = copy_context() if context is None else context
        handle = asyncio.TimerHandle(when, callback, args, self, context)
        if when < math.inf:
            owner, serial = owner or asyncio.current_task(self), next(self._serials)
            callback = self._controller.timer_is_set(callback)
            timer = Timer(when - UPTIME, serial, handle, callback, args, context, owner)
            heapq.heappush(self._timers, timer)
        return handle

    def create_future(self) -> asyncio.Future[Any]:
        future = _Future(loop=self)
        future._hash = next(self._hashes)
        return future

    def set_default_executor(self, executor: Executor) -> None:
        super().set_default_executor(executor)  # type: ignore[arg-type]
        self._users_executor = executor

    def run_in_executor(
        self, executor: Executor | None, func: Callable[..., T], *args: object
    ) -> asyncio.Future[T]:
        return self._controller.run_in_executor(
            executor or self._users_executor, partial(func, *args)
        )

    def _new_task(
        self,
        loop: asyncio.AbstractEventLoop,
        coroutine: Coroutine[Any, Any, T] | Generator[Any, None, T],
        /,
        **options: Any,
    ) -> asyncio.Task[T]:
        task = _Task.__new__(_Task)
        task._hash = next(self._hashes)  # The constructor already puts the task into a set.
        # asyncio's default names count the tasks of the whole process.
        options["name"] = options.get("name") or f"Task-{next(self._task_numbers)}"
        _Task.__init__(task, coroutine, loop=loop, **options)
        return task
