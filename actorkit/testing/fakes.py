"""Fake tool bodies for `Simulation.stub`."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any, ParamSpec, TypeVar

import anyio

from supervisors.utils import check_count, check_seconds

from ..base import current_loop

P = ParamSpec("P")
R = TypeVar("R")


def slow(fake: Callable[P, Awaitable[R] | R], seconds: float) -> Callable[P, Awaitable[R]]:
    """Return a fake that takes some time to answer.

    Args:
        fake: A plain or async function that gives the answer.
        seconds: How long each call sleeps before it calls `fake`.

    Returns:
        An async function for `Simulation.stub`. If it is cancelled during the sleep, `fake` is not
        called.

    Raises:
        TypeError: `fake` is not a function.
    """
    _check(fake)
    check_seconds("slow: seconds", seconds, zero=True)

    async def slow_fake(*args: P.args, **kwargs: P.kwargs) -> R:
        await anyio.sleep(seconds)
        return await _awaited(fake(*args, **kwargs))

    return slow_fake


def flaky(
    fake: Callable[P, Awaitable[R] | R],
    failures: int = 1,
    error: Callable[[], Exception] = ConnectionError,
) -> Callable[P, Awaitable[R]]:
    """Return a fake that fails at first, and then works.

    Args:
        fake: A plain or async function that answers the later calls.
        failures: The number of calls that fail at the start of each run.
        error: Makes the error that those calls raise.

    Returns:
        An async function for `Simulation.stub`.

    Raises:
        TypeError: `fake` is not a function.
    """
    _check(fake)
    check_count("flaky: failures", failures, least=0)
    run, remaining = None, failures

    async def flaky_fake(*args: P.args, **kwargs: P.kwargs) -> R:
        nonlocal run, remaining
        if run is not current_loop():
            run, remaining = current_loop(), failures
        if remaining:
            remaining -= 1
            raise error()
        return await _awaited(fake(*args, **kwargs))

    return flaky_fake


async def hangs(*args: object, **kwargs: object) -> Any:
    """A fake that never returns, as in `sim.stub(tool, hangs)`.

    Only a cancellation, such as the tool's timeout, ends the call. It leaves nothing behind.

    Args:
        *args: Ignored.
        **kwargs: Ignored.
    """
    await anyio.sleep_forever()


def _check(fake: object) -> None:
    if not callable(fake):
        raise TypeError(f"a fake is a function: write lambda *args: {fake!r}")


async def _awaited(result: Awaitable[R] | R) -> R:
    return await result if inspect.isawaitable(result) else result
