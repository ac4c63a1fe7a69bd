"""`step`: a tool call whose name and identity are chosen at run time."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Iterable
from contextlib import nullcontext
from typing import Any, TypedDict, TypeVar, Unpack, overload

import anyio

from supervisors.utils import check_seconds

from ..codec import TypeHint, result_type
from ..core import current_interceptor, system_time
from ..journal import current_journal, use_position
from .attempt import Attempt
from .definition import OnUnknown, Render, Tool, is_async_function
from .guard import Guard
from .retry import Retry
from .threads import WrapperAttempt

T = TypeVar("T")


class StepOptions(TypedDict, total=False):
    """The options of a `step`. Each means the same as for `tool`.

    Attributes:
        guards: Async context managers that each attempt enters in order.
        timeout: The seconds that an attempt may take, or None for no limit.
        retry: Which failures are tried again.
        writes: Whether `read_only` forbids the step.
        on_unknown: Whether a step that was cut off is repeated (`"retry"`), or raises
            `OutcomeUnknown` (`"fail"`).
    """

    guards: Iterable[Guard]
    timeout: float | None
    retry: Retry | None
    writes: bool
    on_unknown: OnUnknown


@overload
async def step(
    name: str,
    key: object,
    function: Callable[[], Awaitable[T]],
    *,
    returns: TypeHint = None,
    caller: object = None,
    **options: Unpack[StepOptions],
) -> T: ...
@overload
async def step(
    name: str,
    key: object,
    function: Callable[[], T],
    *,
    returns: TypeHint = None,
    caller: object = None,
    **options: Unpack[StepOptions],
) -> T: ...
async def step(
    name: str,
    key: object,
    function: Callable[[], object],
    *,
    returns: TypeHint = None,
    caller: object = None,
    **options: Unpack[StepOptions],
) -> object:
    """Call a function as a tool, under a name that is chosen at run time.

    In a durable turn the outcome is recorded. When the turn runs again, a step with the same name
    and key returns that outcome, and the function is not called.

    Args:
        name: The name of the step in the record and in the trace.
        key: Data that identifies this call, such as its arguments. It must be the same in every run
            of the turn. The trace shows it, and guards get it as the call's only argument.
        function: A function without parameters. An `async def` runs in the caller's task. Any
            other function runs in a thread, and a coroutine that it returns is awaited.
        returns: The type of the result, if the function does not declare it.
        caller: Whose call this is, such as the user of a request. Pass it if a framework starts the
            tasks that call `step`. It then replaces the task in telling equal calls apart.
        **options: `guards`, `timeout`, `retry`, `writes` and `on_unknown`, as for `tool`.

    Returns:
        The function's result.

    Raises:
        TypeError: `name` is not text or is empty, `function` is not callable, or an option is
            unknown.
        ValueError: An option has an invalid value.
        DataError: In a durable turn, the key is not data, or the result cannot be stored.
        OutcomeUnknown: An earlier run was cut off in this step, and `on_unknown` is "fail".
        ReplayDiverged: The step cannot be safely matched with the records of an earlier run.

    A step that is cancelled records no outcome, so it counts as cut off.
    """
    return await StepTool(name, function, options).run(key, returns, caller)


def in_durable_turn() -> bool:
    """Return whether the caller's steps and tool calls are answered from records if they have any.

    That is so in a handler of a durable actor, in the tasks and tools that the handler starts, and
    in a `replay`.
    """
    interceptor = current_interceptor()
    return current_journal() is not None or (interceptor is not None and interceptor.is_a_replay)


async def durable_sleep(seconds: float, *, caller: object = None) -> None:
    """Sleep. A durable turn that runs again sleeps only until the time that it first chose.

    The actor takes no other message meanwhile, and the turn's timeout still applies. For a long
    wait, end the turn and send a message with a `delay` instead.

    Args:
        seconds: How long to sleep.
        caller: As for `step`.

    Raises:
        ValueError: `seconds` is not a number, or is negative.

    If the sleep is cancelled, its end time stays recorded for a later run of the same turn.
    """
    check_seconds("durable_sleep: seconds", seconds, zero=True)

    async def end_time() -> float:
        return system_time() + seconds

    # `seconds` is not in the key, because it is often computed from the current time.
    end = await step("durable_sleep", None, end_time, caller=caller)
    await anyio.sleep(max(end - system_time(), 0))


class StepTool(Tool[[object], Any]):
    """A tool for one call. Its only argument is the key, which the function does not receive."""

    def __init__(
        self, name: str, function: Callable[[], object], options: StepOptions, *, title: str = ""
    ) -> None:
        """A `title` replaces the name everywhere but in the record."""
        if not (isinstance(name, str) and name):
            raise TypeError(f"a step's name is text that is not empty, not {name!r:.100}")
        if not callable(function):
            if inspect.iscoroutine(function):
                function.close()
            raise TypeError(
                f"the step {name} takes a function, such as partial(charge, 5), and not the result"
                " of calling one"
            )
        if unknown := options.keys() - StepOptions.__optional_keys__:
            raise TypeError(f"the step {name} has no option {min(unknown)}")
        super().__init__(_WithoutKey(function), None)
        is_async = is_async_function(function)
        self.__name__, self._attempt = title or name, Attempt if is_async else WrapperAttempt
        self._record_name, self._bound_to = name, None
        self._step_options = options

    async def run(self, key: object, returns: TypeHint, caller: object) -> Any:
        configured = self.options(**self._step_options) if self._step_options else self
        render = Render(_unchanged, returns or result_type(self._tool_function))
        journal = None if caller is None else current_journal()
        with nullcontext() if journal is None else use_position(journal.position_for(caller)):
            return await configured._invoke((key,), {}, render)


class _WithoutKey:
    __signature__ = inspect.signature(lambda key: None)

    def __init__(self, function: Callable[[], object]) -> None:
        self.__wrapped__ = function

    def __call__(self, key: object) -> object:
        return self.__wrapped__()


def _unchanged(value: object) -> object:
    return value
