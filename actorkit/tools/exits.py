"""Turns `sys.exit` in a tool into an ordinary error of that one call."""

from __future__ import annotations

import inspect
import signal
from collections.abc import Iterator
from itertools import pairwise
from traceback import walk_tb
from types import FrameType
from typing import NoReturn

from supervisors.utils import leaf_errors

from ..core import Terminated


def raise_exit_as_error(
    name: str, error: SystemExit | BaseExceptionGroup[BaseException]
) -> NoReturn:
    """Raise `error` again, with a `RuntimeError` in place of an exit that the tool called.

    Libraries such as argparse and click exit when their input is invalid, and a model may have
    written that input. An exit that a signal caused is meant for the program, and passes unchanged.
    """
    exits = [leaf for leaf in leaf_errors(error) if isinstance(leaf, SystemExit)]
    if not exits or any(map(_was_caused_by_a_signal, exits)):
        raise error
    text = f"the tool {name} called sys.exit({exits[0].code!r}){_argparse_message(exits[0])}"
    failure = RuntimeError(text).with_traceback(exits[0].__traceback__)
    if isinstance(error, BaseExceptionGroup) and (others := error.split(SystemExit)[1]):
        raise BaseExceptionGroup(error.message, [failure, *others.exceptions]) from None
    raise failure from None


def _was_caused_by_a_signal(error: SystemExit) -> bool:
    """Python runs a signal handler on top of whatever code is running, which may be a tool."""
    if isinstance(error, Terminated):
        return True
    handlers = {getattr(signal.getsignal(it), "__code__", None) for it in signal.valid_signals()}
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    # A handler that has uninstalled itself still has the interrupted frame among its arguments.
    return any(
        frame.f_code in handlers or any(it is caller for it in _arguments_of(frame))
        for caller, frame in pairwise(frames)
    )


def _arguments_of(frame: FrameType) -> Iterator[object]:
    names, star_args, _, values = inspect.getargvalues(frame)
    yield from map(values.get, names)
    if star_args is not None and isinstance(rest := values.get(star_args), tuple):
        yield from rest


def _argparse_message(error: SystemExit) -> str:
    """Find argparse's reason. It prints the reason to stderr, which the model cannot read."""
    for frame, _ in walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__") == "argparse" and frame.f_code.co_name == "error":
            return f": {frame.f_locals.get('message')}"
    return ""
