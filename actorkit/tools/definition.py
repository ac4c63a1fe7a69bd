"""`Tool` and `@tool`: the options of a tool, and the steps of one call.

A call passes through the interceptor (`_invoke`), the journal of a durable turn (`_call_once`), the
call's context variables (`_call`) and the retry loop. Each try is an `Attempt`.
"""

from __future__ import annotations

import copy
import functools
import inspect
import math
from collections.abc import Awaitable, Callable, Iterable
from types import MethodType
from typing import (
    Any,
    Concatenate,
    Generic,
    Literal,
    NamedTuple,
    ParamSpec,
    Protocol,
    Self,
    TypeVar,
    overload,
)

import anyio

from supervisors.lowlevel import name_of
from supervisors.utils import check_choice, check_seconds

from ..base import Simulator, explicit_name
from ..codec import TypeHint
from ..core import (
    Effect,
    Runtime,
    current_interceptor,
    current_origin,
    current_runtime,
    current_turn,
    system_random,
)
from ..journal import CallStart, JournaledCalls, current_journal
from ..waitgraph import current_wait_node
from .attempt import Attempt, InlineAttempt
from .breaker import BreakerOpen
from .call_context import CallKey, ProgressListener, current_key, progress_listener
from .classifier import classify
from .guard import Admission, Guard, StartOver, current_admission
from .processes import ProcessAttempt, check_importable
from .read_only_mode import write_gates
from .retry import Retry, next_pause, retried_classes, should_retry
from .threads import ThreadAttempt, WrapperAttempt

OnUnknown = Literal["retry", "fail"]


class Render(NamedTuple):
    """Converts a tool's result before it is recorded, so the result itself need not be storable."""

    convert: Callable[[object], object]
    returns: TypeHint


Args = tuple[object, ...]
Kwargs = dict[str, object]

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
Owner = TypeVar("Owner")

_UNCHANGED: Any = object()


class Tool(Generic[P, R]):
    """A function with its guards, timeout and retries. Make it with `@tool`, and await a call.

    A call takes the function's arguments, and returns its result or raises the error of its last
    attempt. A call can also raise `TimeoutError`, an error of a guard such as `BreakerOpen` or
    `Deadlock`, and in a durable turn `OutcomeUnknown` or `ReplayDiverged`. `tool` describes where
    the function runs, and what a cancellation leaves behind.
    """

    __name__: str
    _effect_kind: Literal["tool", "model"] = "tool"
    _wants_approval: Callable[[], Awaitable[bool]] | None = None
    """An agent calls this before each call of the tool, to learn whether it needs approval."""
    _hints: Callable[..., dict[str, str]] | None = None
    """For a built-in tool, maps the arguments to the traits that identify a recorded call."""
    _records_start = True
    """Whether a call waits until the store knows that it has begun."""

    def __init__(self, function: Callable[..., Any], run_in: str | None) -> None:
        if not callable(function):
            raise TypeError(f"@tool goes on a function, not on {function!r}")
        functools.update_wrapper(self, function, updated=())
        self.__name__ = name = name_of(function)
        self._tool_function = function
        self._identity = object()  # Copies share this, so a stub replaces the copies too.
        self._attempt = _attempt_class_for(function, name, run_in)
        self._guards: tuple[Guard, ...] = ()
        self._timeout = math.inf
        self._retry: Retry | None = None
        self._on_unknown: OnUnknown = "retry"
        self._fallback: Tool[..., R] | None = None
        self._writes = False
        self._on_progress: ProgressListener | None = None
        self._record_name: str | None = None
        self._bound_to: object = None if explicit_name(function) else function
        """The object that distinguishes this tool from others of its name in a durable record."""

    def __repr__(self) -> str:
        return f"<tool {self.__name__}>"

    def _actorkit_described_by(self) -> object:
        return self._record_name if self._bound_to is None else self._bound_to

    def options(
        self,
        *,
        guards: Iterable[Guard] = _UNCHANGED,
        timeout: float | None = _UNCHANGED,
        retry: Retry | None = _UNCHANGED,
        fallback: Callable[..., object] | None = _UNCHANGED,
        writes: bool = _UNCHANGED,
        on_unknown: OnUnknown = _UNCHANGED,
        on_progress: ProgressListener | None = _UNCHANGED,
        record_name: str | None = None,
    ) -> Self:
        """Return a copy of the tool with some options replaced.

        Options that you leave out keep their values. The copy shares the original's guards.

        Args:
            guards: Async context managers that replace all of the tool's guards.
            timeout: The seconds that an attempt may take, or None for no limit.
            retry: Which failures are tried again, or None for no retries.
            fallback: A function that is called instead while one of the tool's breakers is open.
            writes: Whether `read_only` forbids the tool.
            on_unknown: As for `tool`.
            on_progress: A plain or async function that is called with each value that the tool
                gives to `report_progress`. An async function is awaited, so it can slow the tool
                down.
            record_name: The name of the tool in the record of a durable turn. It replaces the
                function's name, its closure and the object that the tool is already bound to.

        Returns:
            The new tool. The original is unchanged.

        Raises:
            TypeError: An option has the wrong type, or `on_progress` is given for a process tool.
            ValueError: `timeout` or `on_unknown` is invalid.
        """
        clone, name = copy.copy(self), f"the tool {self.__name__}"
        if guards is not _UNCHANGED:
            clone._guards = _checked_guards(name, guards)
        if timeout is not _UNCHANGED:
            clone._timeout = math.inf if timeout is None else timeout
            check_seconds(f"{name}: timeout", clone._timeout)
        if retry is not _UNCHANGED:
            if not isinstance(retry, Retry | None):
                raise TypeError(f"{name}: write retry=Retry(attempts=..., on=...), not {retry!r}")
            clone._retry = retry
        if fallback is not _UNCHANGED:
            clone._fallback = (
                fallback if isinstance(fallback, Tool | None) else Tool(fallback, None)
            )
        if writes is not _UNCHANGED:
            clone._writes = bool(writes)
        if on_unknown is not _UNCHANGED:
            check_choice(f"{name}: on_unknown", on_unknown, ("retry", "fail"))
            clone._on_unknown = on_unknown
        if on_progress is not _UNCHANGED:
            if self._attempt is ProcessAttempt and on_progress is not None:
                raise TypeError(f"{name} runs in a process, which cannot report progress")
            clone._on_progress = on_progress
        if record_name is not None:
            if not (isinstance(record_name, str) and record_name):
                raise TypeError(
                    f"{name}: record_name is text that is not empty, not {record_name!r}"
                )
            clone._record_name, clone._bound_to = record_name, None
        return clone

    @overload
    def __get__(self, owner: None, cls: type) -> Self: ...
    @overload
    def __get__(self: Tool[Concatenate[Owner, Q], R], owner: Owner, cls: type) -> Tool[Q, R]: ...
    def __get__(self, owner: object, cls: type | None = None) -> Any:
        # A tool that is a class attribute, but was defined outside the class, takes no `self`.
        scope = getattr(self, "__qualname__", "").rpartition(".")[0]
        is_method = inspect.isfunction(self._tool_function) and scope and not scope.endswith(">")
        if owner is None or not is_method:
            return self
        bound = copy.copy(self)
        bound._tool_function = MethodType(self._tool_function, owner)
        functools.update_wrapper(bound, bound._tool_function, updated=())
        bound._bound_to = owner if self._bound_to is None else bound._tool_function
        bound._fallback = self._fallback and self._fallback.__get__(owner, type(owner))
        return bound

    async def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R = await self._invoke(args, kwargs)
        return result

    def _invoke(self, args: Args, kwargs: Kwargs, render: Render | None = None) -> Awaitable[Any]:
        """Call the tool. With `render`, the converted value is the result, also in a record."""
        if (interceptor := current_interceptor()) is None:
            return self._call_once(args, kwargs, render)
        function, returns = self._tool_function, render and render.returns
        effect = Effect(self._effect_kind, self.__name__, function, args, kwargs, None, returns)
        return interceptor.effect(effect, functools.partial(self._call_once, args, kwargs, render))

    def _call_once(self, args: Args, kwargs: Kwargs, render: Render | None) -> Awaitable[object]:
        """Call the tool, unless the journal of a durable turn already has the result."""
        call = functools.partial(self._call, args, kwargs, render)
        if (journal := current_journal()) is None:
            return call(None)
        return JournaledCalls(journal).tool(
            self._tool_function,
            (args, kwargs),
            call,
            record_name=self._record_name,
            bound_to=self._bound_to,
            hints={} if self._hints is None else self._hints(*args, **kwargs),
            returns=render and render.returns,
            in_a_thread=issubclass(self._attempt, ThreadAttempt),
            may_repeat=self._on_unknown == "retry",
            raises=retried_classes(self._retry),
        )

    async def _call(
        self, args: Args, kwargs: Kwargs, render: Render | None, start: CallStart | None
    ) -> Any:
        outer = progress_listener.get(), current_key.get(), current_admission.get()
        runtime = current_runtime.get()
        progress_listener.set(self._on_progress)
        key = None if start is None else start.key
        current_key.set(CallKey(key, None if runtime is None else runtime.random))
        try:
            return await self._call_with_retries(args, kwargs, render, start)
        finally:
            progress_listener.set(outer[0])
            current_key.set(outer[1])
            current_admission.set(outer[2])

    async def _call_with_retries(
        self, args: Args, kwargs: Kwargs, render: Render | None, start: CallStart | None
    ) -> object:
        loop = current_wait_node().loop
        (attempt_class, body), began = self._body_for(loop.simulator, args, kwargs), loop.time()
        guards = (*write_gates.get(), *self._guards) if self._writes else self._guards
        announce, attempts_made = None, 0
        if start is not None:
            announce = start.record_start if self._records_start else start.record_start_later
            await start.wait_for_retry_delay()
        while True:
            admission = Admission(self.__name__, (args, kwargs), announce, attempts_made > 0)
            current_admission.set(admission)
            attempt_began = loop.time()
            attempt = attempt_class(self.__name__, guards, admission, self._timeout)
            try:
                result = await self._run(attempt, body)
            except StartOver:
                continue
            except Exception as error:
                if self._fallback and isinstance(error, BreakerOpen) and admission.is_pending:
                    break
                attempts_made += 1
                if self._retry is None or not should_retry(
                    self._retry, error, diagnosis := classify(error)
                ):
                    raise
                times = {"spent": loop.time() - began, "patience": _time_left()}
                pause = next_pause(self._retry, diagnosis, attempts_made, system_random(), **times)
                if pause is None:
                    raise
                if (interceptor := current_interceptor()) is not None:
                    interceptor.retrying(error, loop.time() - attempt_began)
            else:
                return result if render is None else render.convert(result)
            if start is not None and diagnosis.retry_after:
                await start.record_retry_delay(diagnosis.retry_after)
            await attempt.wait_until_ended()
            await anyio.sleep(pause)
        return await self._fallback._invoke(args, kwargs, render)

    def _body_for(
        self, simulator: Simulator | None, args: Args, kwargs: Kwargs
    ) -> tuple[type[Attempt[R]], Callable[[], R]]:
        if simulator is None:
            return self._attempt, functools.partial(self._tool_function, *args, **kwargs)
        stub = simulator.stubs.get(self._identity)
        is_async = stub is None and self._attempt is Attempt
        attempt_class: type[Attempt[R]] = Attempt if is_async else InlineAttempt
        body = functools.partial(stub or self._tool_function, *args, **kwargs)
        return attempt_class, functools.partial(_unless_killed, simulator, body)

    def _run(self, attempt: Attempt[R], body: Callable[[], R]) -> Awaitable[R]:
        runtime = current_runtime.get()
        if runtime is None or not runtime.events.listeners:
            return attempt.run(body)
        return self._run_reported(runtime, attempt, body)

    async def _run_reported(
        self, runtime: Runtime, attempt: Attempt[R], body: Callable[[], R]
    ) -> R:
        began, outcome, failure = runtime.loop.time(), "cancelled", None
        try:
            result = await attempt.run(body)
            outcome = "returned"
            return result
        except StartOver:
            outcome = ""
            raise
        except Exception as error:
            outcome, failure = "raised", error
            runtime.loop.scrub(error)
            raise
        finally:
            if outcome:
                runtime.events.emit(
                    "tool_call",
                    current_wait_node().name,
                    name=self.__name__,
                    outcome=outcome,
                    duration=runtime.loop.time() - began,
                    error=failure,
                    within=current_origin(),
                )


def _time_left() -> float:
    """The seconds until a cancel scope or the turn's timeout interrupts the caller."""
    left, message = anyio.current_effective_deadline() - anyio.current_time(), current_turn.get()
    deadline = message and message.consumer and message.consumer.wait_node.deadline
    return min(left, deadline.time_left()) if deadline else left


def _unless_killed(simulator: Simulator, body: Callable[[], R]) -> R:
    simulator.check_alive()
    return body()


def is_async_function(function: Callable[..., object]) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def _attempt_class_for(
    function: Callable[..., object], name: str, run_in: str | None
) -> type[Attempt[Any]]:
    outer = function
    while isinstance(function, functools.partial):
        function = function.func
    if inspect.isasyncgenfunction(function) or inspect.isgeneratorfunction(function):
        raise TypeError(f"the tool {name} is a generator: return a value, and use report_progress")
    if is_async_function(function):
        if run_in is not None:
            raise TypeError(f"the tool {name} is async: run_in is for a plain `def`")
        return Attempt
    check_choice(f"the tool {name}: run_in", run_in or "thread", ("thread", "process"))
    if run_in == "process":
        check_importable(outer, name)
        return ProcessAttempt
    wraps_async = inspect.iscoroutinefunction(inspect.unwrap(function))
    return WrapperAttempt if wraps_async else ThreadAttempt


def _checked_guards(name: str, guards: Iterable[Guard]) -> tuple[Guard, ...]:
    if not isinstance(guards, Iterable):
        raise TypeError(f"{name}: guards takes a list, as in guards=[{guards!r}]")
    checked = tuple(guards)
    for guard in checked:
        single_use = inspect.isasyncgen(getattr(guard, "gen", None))
        if single_use or not hasattr(guard, "__aenter__"):
            raise TypeError(
                f"{name}: a guard is an async context manager that can be entered many times,"
                f" such as a Semaphore; {guard!r} is not"
            )
    return checked


class Decorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Awaitable[R]], /) -> Tool[P, R]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Tool[P, R]: ...


@overload
def tool(function: Callable[P, Awaitable[R]], /) -> Tool[P, R]: ...
@overload
def tool(function: Callable[P, R], /) -> Tool[P, R]: ...
@overload
def tool(
    *,
    guards: Iterable[Guard] = (),
    timeout: float | None = None,
    retry: Retry | None = None,
    fallback: Callable[..., object] | None = None,
    writes: bool = False,
    on_unknown: OnUnknown = "retry",
    record_name: str | None = None,
    run_in: Literal["thread", "process"] | None = None,
) -> Decorator: ...
def tool(
    function: Callable[..., object] | None = None,
    /,
    *,
    guards: Iterable[Guard] = (),
    timeout: float | None = None,
    retry: Retry | None = None,
    fallback: Callable[..., object] | None = None,
    writes: bool = False,
    on_unknown: OnUnknown = "retry",
    record_name: str | None = None,
    run_in: Literal["thread", "process"] | None = None,
) -> Any:
    """Make a function a tool, which is called with `await`, inside an actor or outside.

    An `async def` runs in the caller's task. A plain `def` runs in a thread, or in a worker
    process. A plain `functools.wraps` wrapper of an `async def` also runs in a thread, and the
    coroutine that it returns is then awaited. Tools share anyio's default limits of 40 threads, and
    one process for each core.

    A process tool must be defined at the top level of a module, and its arguments and result must
    be picklable. The script needs an `if __name__ == "__main__":` guard.

    Rate limits and breakers are checked again just before the function begins, so a wait for a
    later guard never lets a call through too early. If the call must then wait for a suspension to
    end, it releases its guards and starts over. A call that another guard refuses does not count
    against a rate limit or a breaker.

    If the function calls `sys.exit`, as argparse does for invalid arguments, the call raises
    `RuntimeError` and the system keeps running. In a durable turn, each call is recorded.

    Args:
        function: An `async def` or a plain `def`, which may be a method.
        guards: Async context managers that can be entered many times, such as semaphores. Each
            attempt enters them in order, and they see the attempt's error.
        timeout: The seconds that an attempt may take before it raises `TimeoutError`. The wait for
            a guard, a thread or a worker process does not count. None means no limit.
        retry: Which failures are tried again. No guard is held during the pause.
        fallback: A function that is called with the same arguments, instead of raising
            `BreakerOpen`, while one of the tool's breakers is open.
        writes: Whether `read_only` forbids the tool.
        on_unknown: What a durable turn does when it runs again after this call was cut off.
            `"retry"` calls the tool again, and `"fail"` raises `OutcomeUnknown`.
        record_name: The name of the tool in the record of a durable turn. It replaces the
            function's name and its closure. The `self` of a method still counts.
        run_in: Where a plain `def` runs: in a `"thread"` (the default) or in a `"process"`.

    Returns:
        A `Tool`, or a decorator that makes one if `function` is not given.

    Raises:
        TypeError: The function is a generator, `run_in` is given for an `async def`, or an option
            has the wrong type.
        ValueError: An option has an invalid value.

    At a timeout or a cancellation, an `async def` is cancelled and a process is killed. A thread
    cannot be stopped: the caller continues at once, and the thread keeps its guards until it ends.
    A retry waits for that thread, however long it takes. The thread is shown in `system.tree()`,
    and does not keep the program from exiting.
    """

    def decorate(function: Callable[P, R]) -> Tool[P, R]:
        plain: Tool[P, R] = Tool(function, run_in)
        return plain.options(
            guards=guards,
            timeout=timeout,
            retry=retry,
            fallback=fallback,
            writes=writes,
            on_unknown=on_unknown,
            record_name=record_name,
        )

    return decorate if function is None else decorate(function)
