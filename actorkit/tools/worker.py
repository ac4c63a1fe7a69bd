"""What runs in a worker process, around a tool."""

import importlib
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..core import leave_sigterm_to_parent
from .exits import raise_exit_as_error
from .idempotency import CallKey, current_key
from .semaphore import lent_by_name


def load(module: str, name: str) -> None:
    # Ctrl-C and systemd signal the whole process group, but the parent decides what ends when.
    signal.signal(signal.SIGINT, lambda number, frame: None)
    leave_sigterm_to_parent()
    getattr(importlib.import_module(module), name)


def call(
    module: str,
    name: str,
    lent: dict[str, Any],
    key: str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    load(module, name)
    lent_by_name.set(lent)
    current_key.set(CallKey(key))
    found = getattr(sys.modules[module], name)
    try:
        with _pipes_to_the_parent_hidden():
            try:
                return getattr(found, "_tool_function", found)(*args, **kwargs)
            except (SystemExit, BaseExceptionGroup) as error:
                raise_exit_as_error(name, error)
    except Exception as error:
        frames = traceback.format_tb(error.__traceback__)[1:]
        error.add_note("In the worker process:\n" + "".join(frames).rstrip())
        try:
            pickle.loads(pickle.dumps(error))
        except Exception:
            raise _WithoutInit(error) from None
        raise


@contextmanager
def _pipes_to_the_parent_hidden() -> Iterator[None]:
    """anyio talks to the worker over its standard streams, which a subprocess would inherit."""
    saved = [os.dup(0), os.dup(1)]
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    try:
        yield
    finally:
        for number, pipe in enumerate(saved):
            os.dup2(pipe, number)
            os.close(pipe)


class _WithoutInit(Exception):
    """Arrives as the error that it wraps, whose `__init__` takes other arguments than `args`."""

    def __reduce__(self) -> tuple[Any, ...]:
        (error,) = self.args
        return _rebuild, (type(error), error.args), vars(error)


def _rebuild(kind: type[Exception], args: tuple[Any, ...]) -> Exception:
    error = kind.__new__(kind)
    error.args = args
    return error
