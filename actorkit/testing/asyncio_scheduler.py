"""Chooses an asyncio schedule, from the schedules that real asyncio can produce.

Real asyncio runs callbacks first in, first out, and timers in the order of their deadlines.
Correct programs rely on both. What varies is how late the clock is at the start of an iteration of
the loop, and in which iteration outside work ends. This scheduler varies only those two things.
"""

from __future__ import annotations

import asyncio
import gc
import itertools
import math
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable
from concurrent.futures import Executor, Future as ThreadFuture
from contextvars import Context
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

from ..base import NativeTask, current_loop
from ..base.anyio_internals import innermost_cancel_scope
from ..base.asyncio_internals import (
    awaited_future,
    call_as_task,
    has_one_thread,
    take_unretrieved_error,
)
from .asyncio_loop import Callback, IOEvents, SimulatedLoop
from .asyncio_threads import Threads, ThreadWork
from .causes import TIMEOUT_CALLBACKS, Cause, task_cause, timer_cause
from .clock import VirtualClock
from .killing import is_killed
from .scheduler import MAX_STEPS_PASSED_OVER, Scheduler, SchedulerObserver
from .strategies import Runnable, Strategy

T = TypeVar("T")
Task = asyncio.Task[object]
Future = asyncio.Future[object]

_PLAIN_CALLBACK = (-1,)
# A real timer fires a little late. Without that, rounding could make a sleep seem too short.
_TIMER_LATENESS = 1e-8
# Real time passes while the loop is busy. So does virtual time, after this many iterations.
_FREE_ITERATIONS = 1000
_ITERATIONS_PER_PAUSE = 100
_USUAL_PAUSE, _LONGEST_PAUSE = 0.001, 10.0


class _Delayed(NamedTuple):
    """Something that a task waits for, and that ends when the strategy chooses."""

    end: Callable[[], object]
    queue: Executor | None = None
    """An executor with one thread. Its work ends in order."""


class AsyncioScheduler(Scheduler):
    """Implements the loop's `LoopController`."""

    def __init__(
        self,
        strategy: Strategy,
        observer: SchedulerObserver,
        clock: VirtualClock,
        jumps: float,
        steps: int,
        *,
        seed: int,
        delay_yields: bool,
        threads: Threads,
    ) -> None:
        super().__init__(strategy, observer, clock, jumps, steps)
        self._seed, self._delay_yields = seed, delay_yields
        self._contexts: dict[NativeTask, Context] = {}
        self._delayed: dict[Runnable, _Delayed] = {}
        self._arriving: list[NativeTask] = []
        """The tasks whose outside work has ended, and which the loop has not woken yet."""
        self._threads = threads
        self._last_steps: dict[object, int] = {}
        self._real_work: dict[asyncio.Future[Any], NativeTask] = {}
        self._unreported_real_wait: str | None = None
        self._finds_causes = observer.keeps_timeline()
        self._acting: Cause | NativeTask | None = None
        """The task of the present step, or the cause of the plain callback that is running."""
        self._cancelled_since_step: set[NativeTask] = set()
        self._has_queued = self._has_ended = False
        self._busy_iterations, self._pause = 0, _USUAL_PAUSE
        self._iterations_without_wake_up = 0

    def run(self, main: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._loop = SimulatedLoop(self, self.clock, self._seed)
        self._injector = self._loop.create_future()
        """Stands for the task that injects faults."""
        self._loop.set_exception_handler(self._on_loop_error)
        self._threads.begin_run()
        try:
            # `Runner.run` would turn Ctrl-C into a cancellation, which a scenario may swallow.
            with asyncio.Runner(loop_factory=lambda: self._loop):
                self._loop.run_until_complete(self._run_main(main))
        finally:
            self._threads.end_run()
            self._report_unretrieved_errors()
            self._has_ended = True

    def _report_unretrieved_errors(self) -> None:
        # The collector has been off, so every future of this run is in its youngest generation.
        young = (each for each in gc.get_objects(0) if issubclass(type(each), asyncio.Future))
        futures = (each for each in young if each not in self.known)
        for future in cast(Iterable[Future], itertools.chain(self.known, futures)):
            if future.get_loop() is self._loop and (error := take_unretrieved_error(future)):
                where = f"a {'task' if future in self.known else 'future'} that nobody awaited"
                context = self._contexts.get(cast(Task, future), Context())
                if not is_killed(context):
                    self._observer.unnoticed(where, error, self._last_steps.get(future))

    async def _run_main(self, main: Callable[[], Awaitable[None]]) -> None:
        cast(Task, self._last.task).set_name("scenario")
        # actorkit puts no future into a set, so it can use asyncio's own class, which is faster.
        current_loop().create_future = partial(asyncio.Future, loop=self._loop)
        await main()

    def _on_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if (error := context.get("exception")) is not None and not self._has_ended:
            where = "a future or task that nobody awaited"
            self._observer.unnoticed("a callback" if "handle" in context else where, error)

    def wait_for_outside_work(self) -> Awaitable[None]:
        job, future = ThreadFuture[None](), self._loop.create_future()
        job.set_result(None)
        self._delay(partial(_copy_outcome, job, future))
        return future

    def live_tasks(self) -> Collection[NativeTask]:
        # `all_tasks` also visits the uncollected tasks of earlier runs, so unwinding rarely asks.
        if self._unwinding % 1000 == 0:
            for task in asyncio.all_tasks(self._loop):
                if task not in self.known:  # An eager task starts without the loop.
                    self._register(task, Context())
        return [task for task in self.known if not cast(Task, task).done()]

    def coroutine_of(self, task: NativeTask) -> object:
        return cast(Task, task).get_coro()

    def context_of(self, task: NativeTask) -> Context:
        return self._contexts[task]

    def may_wake_by_itself(self, task: NativeTask) -> bool:
        live = self.live_tasks()
        key = self.known[task].key
        expecting = {
            *(timer.owner for timer in self._loop.timers()),
            *(each.task for each in self._delayed),
            *self._arriving,
            *self._real_work.values(),
        }
        for each in (it for it in live if self.known[it].key[: len(key)] == key):
            future = awaited_future(cast(Task, each))
            if each in expecting or future is None or future.done():
                return True
        return self._expects_real_world()

    def cancel_killed_work(self) -> None:
        for timer in list(self._loop.timers()):
            if is_killed(timer.context):
                timer.handle.cancel()
        for task in self.live_tasks():
            if is_killed(self._contexts[task]):
                cast(Task, task).cancel()

    def _next_deadline(self) -> float:
        return self._loop.next_deadline() + _TIMER_LATENESS

    def _cancel_through_shields(self, tasks: Iterable[NativeTask]) -> None:
        for task in cast(Iterable[Task], tasks):
            # `Task.cancel` would also cut short the clean-up that anyio and the supervisors do.
            if (scope := innermost_cancel_scope(task)) is not None:
                scope.cancel()
            else:
                task.cancel()

    # Steps. Each callback of the loop is one step.

    def call_soon(
        self, callback: Callback, *args: object, context: Context | None = None
    ) -> asyncio.Handle:
        runnable, task = None, getattr(callback, "__self__", None)
        # A method of a task resumes that task, except when a program schedules `task.cancel`.
        if isinstance(task, asyncio.Task) and getattr(callback, "__name__", "") != "cancel":
            runnable = self.known.get(task) or self._register(task, context or Context())
            if args and not cast(Future, args[0]).cancelled():
                self._iterations_without_wake_up = 0
                if self._finds_causes and (cause := self._present_cause()):
                    self._observer.woken(task, cause)
            elif args and task not in self._cancelled_since_step:
                # Its future was cancelled. For an actor's task, that is the only sign.
                self.task_is_cancelled(task)
            may_delay = self._delay_yields and task is asyncio.current_task(self._loop)
            if may_delay and self._try_to_delay(partial(self.call_soon, callback, context=context)):
                return asyncio.Handle(callback, args, self._loop, context)
        elif self._finds_causes:
            callback = partial(self._call_because_of, self._present_cause(), callback)
        self._has_queued = True
        return self._loop.enqueue(self._step, runnable, callback, args, context=context)

    def _register(self, task: Task, context: Context) -> Runnable:
        runnable = Runnable(task, self._next_child_key() if self.known else ())
        if not self.known:
            self._last = runnable
        self.known[task], self._contexts[task] = runnable, context
        self._iterations_without_wake_up = 0
        return runnable

    def _step(
        self, runnable: Runnable | None, callback: Callback, args: tuple[object, ...]
    ) -> None:
        if self._unwinding:
            callback(*args)
            return
        self.order.append(_PLAIN_CALLBACK if runnable is None else runnable.key)
        if runnable is not None:
            runnable.steps, runnable.passed_over = runnable.steps + 1, 0
            self._last, self._idle_since, self._acting = runnable, None, runnable.task
            self._cancelled_since_step.discard(runnable.task)
        try:
            callback(*args)
        finally:
            self._acting = None
            if runnable is not None:
                self._last_steps[runnable.task] = len(self.order)
                self._observer.stepped(runnable.task)
            if (what := self._unreported_real_wait) is not None:
                self._unreported_real_wait = None
                self._report_real_wait(what)
            # A fault comes after a step, because it may cancel the handle of the next step.
            if self._observer.has_faults():
                call_as_task(self._injector, self._observer.between_steps)

    # Causes. A plain callback inherits the cause of whatever has scheduled it.

    def timer_is_set(self, callback: Callback) -> Callback:
        if not self._finds_causes:
            return callback
        is_timeout = getattr(callback, "__qualname__", "") in TIMEOUT_CALLBACKS
        cause = timer_cause("a timeout" if is_timeout else "a timer", self._present_cause())
        return partial(self._call_because_of, cause, callback)

    def task_is_cancelled(self, task: Task) -> None:
        if self._finds_causes and task in self.known and (cause := self._present_cause()):
            self._cancelled_since_step.add(task)
            self._observer.cancelled(task, cause)

    def _present_cause(self) -> Cause | None:
        if (acting := self._acting) is None or isinstance(acting, Cause):
            return acting
        return task_cause(acting, self.coroutine_of(acting))

    def _call_because_of(self, cause: Cause | None, callback: Callback, *args: object) -> None:
        self._acting = cause
        try:
            callback(*args)
        finally:
            self._acting = None

    # The start of each iteration of the loop.

    def poll(self, is_idle: bool) -> IOEvents:
        self._has_queued, loop = not is_idle, self._loop
        if events := loop.wait_for_io(0) if loop.has_sockets() else []:
            self._has_queued = True
        if self._must_unwind():
            while self._delayed:
                self._delayed.pop(next(iter(self._delayed))).end()
            self._unwind(idle=self._unwinding > 0 and not self._has_queued)
            return events
        if self._has_queued or self._delayed or self._is_timer_due():
            self._let_time_pass_while_busy()
        else:
            self._busy_iterations, self._pause = 0, _USUAL_PAUSE
            if self._expects_real_world() and self._should_wait_in_real_time(self._next_deadline()):
                return loop.wait_for_io(0.001)
            if loop.has_call_from_thread:
                loop.has_call_from_thread = False
                return loop.wait_for_io(0)
            if (deadline := self._next_deadline()) == math.inf:
                self._unwind(idle=True)
                return []
            self._sleep_until(deadline)
        self._choose_what_arrives()
        return events

    def _is_timer_due(self) -> bool:
        return self._loop.next_deadline() <= self.clock.now

    def _let_time_pass_while_busy(self) -> None:
        self._busy_iterations += 1
        self._iterations_without_wake_up += 1
        busy = self._busy_iterations
        if busy < _FREE_ITERATIONS or busy % _ITERATIONS_PER_PAUSE or self._is_timer_due():
            return
        # Time speeds up if tasks only poll for a sleeper, or the run would reach its step limit.
        is_polling = self._iterations_without_wake_up >= _ITERATIONS_PER_PAUSE
        is_near_limit = len(self.order) > self._step_limit / 2
        pause = _USUAL_PAUSE
        if is_near_limit or (is_polling and self._loop.next_timer_ends_a_sleep()):
            pause = self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        self.clock.move_to(min(self.clock.now + pause, self._next_deadline()))

    def _choose_what_arrives(self) -> None:
        """By default the clock is on time, and outside work ends when the loop would be idle."""
        while True:
            if not ((may_jump := self._may_jump()) or self._delayed):
                return
            delayed = self._first_of_each_executor()
            if delayed and len(self.order) - delayed[0].woke_at_step > MAX_STEPS_PASSED_OVER:
                self._delayed.pop(delayed[0]).end()
                continue
            # The task that ran last stands for the choice to go on with what is queued.
            is_busy = self._has_queued or self._is_timer_due()
            choices = [self._last, *delayed] if is_busy or not delayed else delayed
            chosen = self._choose(choices, choices[0], may_jump)
            if chosen is self._last:
                chosen.passed_over += 1  # The next decision must have another `DecisionPoint`.
                return
            if chosen is None:
                self._loop.queue_due_timers()
                continue
            if chosen is not choices[0]:
                self._observer.forced("what {} waits for ends now", chosen.task)
            self._delayed.pop(chosen).end()

    # Outside work.

    def _first_of_each_executor(self) -> list[Runnable]:
        first: dict[object, Runnable] = {}
        for runnable, delayed in self._delayed.items():
            first.setdefault(delayed.queue or runnable, runnable)
        return list(first.values())

    def _new_delay(self) -> Runnable:
        return Runnable(self._last.task, self._next_child_key(), woke_at_step=len(self.order))

    def _try_to_delay(self, resume: Callable[[], object]) -> bool:
        delay = self._new_delay()
        if self._unwinding or self._choose([self._last, delay], self._last, False) is not delay:
            self._last.passed_over += 1
            return False
        self._observer.forced("{} is delayed at its next checkpoint or sleep(0)", delay.task)
        self._delayed[delay] = _Delayed(resume)
        return True

    def _delay(self, end: Callable[[], object], executor: Executor | None = None) -> None:
        queue = executor if executor is not None and has_one_thread(executor) else None
        delay = self._new_delay()

        def queue_the_end() -> None:
            self._arriving.append(delay.task)
            self._loop.call_soon(run_the_end)

        def run_the_end() -> None:
            self._arriving.remove(delay.task)
            end()

        self._delayed[delay] = _Delayed(queue_the_end, queue)

    def run_in_executor(
        self, executor: Executor | None, work: Callable[[], T]
    ) -> asyncio.Future[T]:
        future, caller = self._loop.create_future(), self._last.task
        thread = ThreadWork(self._threads, executor, work)

        def follow_thread() -> None:
            if (seconds := thread.wait_for_pause()) is not None:
                self._loop.call_at(self._loop.time() + seconds, end_sleep, owner=caller)
            elif thread.job.done():
                self._delay(partial(_copy_outcome, thread.job, future), executor)
            else:
                self.touched_real_world("a real thread")
                self._real_work[real := asyncio.wrap_future(thread.job, loop=self._loop)] = caller
                real.add_done_callback(self._real_work.pop)
                real.add_done_callback(lambda _: _copy_outcome(real, future))
                future.add_done_callback(lambda _: thread.job.cancel())

        def end_sleep() -> None:
            thread.end_sleep()
            follow_thread()

        follow_thread()
        return future

    def touched_real_world(self, what: str) -> None:
        self._unreported_real_wait = what

    def _report_real_wait(self, what: str) -> None:
        """asyncio connects in tasks of its own, so the user's line may be in an ancestor."""
        key = self._last.key
        lineage = [task for task, each in self.known.items() if key[: len(each.key)] == each.key]
        self._observer.waited_for_real_world(what, *reversed(lineage))

    def _expects_real_world(self) -> bool:
        if self._real_work or self._loop.has_sockets():
            return True
        # An idle thread of an earlier run must not make each virtual sleep take real time.
        if has_threads := self._threads.has_others(
            of_earlier_runs=self._next_deadline() == math.inf
        ):
            self._report_real_wait("a real thread")
        return has_threads


def _copy_outcome(job: ThreadFuture[T] | asyncio.Future[T], future: asyncio.Future[T]) -> None:
    if job.cancelled():
        future.cancel()
    elif (error := job.exception()) is not None and not future.done():
        future.set_exception(error)
    elif not future.done():
        future.set_result(job.result())
