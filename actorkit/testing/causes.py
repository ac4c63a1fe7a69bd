"""Says what has cancelled or woken a task. Only a run that keeps a timeline looks for causes."""

from __future__ import annotations

import asyncio
import sys
from traceback import walk_stack

import attrs

from ..base import NativeTask
from ..waitgraph import Line
from .frames import Location, is_framework, locate

# The callbacks of the timers of `asyncio.timeout` and of anyio's cancel scopes.
TIMEOUT_CALLBACKS = ("Timeout._on_timeout", "CancelScope._timeout")
_OWN_PACKAGES = ("actorkit.", "supervisors.")
_WAIT_FOR = asyncio.wait_for.__code__


@attrs.frozen(eq=False)
class Cause:
    """One act of a task or of a timer. It may cancel or wake several tasks."""

    by: NativeTask | str
    """The task, or a description such as "a timeout"."""
    location: Location = attrs.Factory(Location)
    """Where the task has acted, or where the timer was set. Frames would keep objects alive."""
    is_direct: bool = False
    """Whether the user's code has acted by itself, and not through actorkit."""


def _running_lines(coroutine: object) -> tuple[Line, ...]:
    """Return the stack of a coroutine, outermost frame first, or () if it is not running."""
    outermost, lines = getattr(coroutine, "cr_frame", None), list[Line]()
    for line in walk_stack(sys._getframe(2)):
        lines.append(line)
        if line[0] is outermost:
            return tuple(reversed(lines))
    return ()


def task_cause(task: NativeTask, coroutine: object) -> Cause:
    """Describe what the task is doing at this moment."""
    lines = _running_lines(coroutine)
    cause = Cause(task, locate(lines), _is_direct(lines))
    return timer_cause("a timeout", cause) if _is_timeout(lines) else cause


def timer_cause(what: str, setter: Cause | None) -> Cause:
    """actorkit shares its timers, so the line that happened to set one of them would mislead."""
    if setter is not None and setter.is_direct:
        return attrs.evolve(setter, by=what)
    return Cause("a timer of actorkit")


def _is_timeout(lines: tuple[Line, ...]) -> bool:
    """Whether the task is doing the work of a timer."""
    functions = [frame.f_code for frame, _ in lines]
    # On Python 3.11, the task that waits in `wait_for` cancels the inner task by itself.
    if sys.version_info < (3, 12) and _WAIT_FOR in functions:
        return not isinstance(sys.exception(), asyncio.CancelledError)
    # anyio sets no timer for a deadline that has already passed.
    return any(each.co_qualname in TIMEOUT_CALLBACKS for each in functions)


def _is_direct(lines: tuple[Line, ...]) -> bool:
    for frame, _ in reversed(lines):
        if not is_framework(frame):
            return True
        module = frame.f_globals.get("__name__", "")
        if module.startswith(_OWN_PACKAGES) and not module.startswith(__package__):
            return False
    return False
