"""One attempt of a tool: take the guards, and run the body against the timeout."""

from __future__ import annotations

import inspect
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import Any

import anyio
from anyio.lowlevel import checkpoint

from .exits import raise_exit_as_error
from .gate import Entrance

Guard = AbstractAsyncContextManager[Any]


@asynccontextmanager
async def holding(guards: Sequence[Guard]) -> AsyncIterator[None]:
    async with AsyncExitStack() as stack:
        for guard in guards:
            await stack.enter_async_context(guard)
        yield


def timed_out(name: str, timeout: float) -> TimeoutError:
    return TimeoutError(f"the tool {name} passed its timeout of {timeout:g} s")


class Attempt:
    """The time spent waiting for the guards does not count against the timeout."""

    def __init__(
        self, name: str, guards: Sequence[Guard], entrance: Entrance, timeout: float
    ) -> None:
        self.name = name
        self.guards = guards
        self.entrance = entrance
        """Comes last, also after the place in a pool of threads or processes."""
        self.timeout = timeout

    async def run(self, body: Callable[[], Any]) -> Any:
        async with holding([*self.guards, self.entrance]) if self.guards else self.entrance:
            return await self._in_time(body)

    async def wait_until_over(self) -> None:
        """After a failure, wait until nothing of this attempt is left."""

    async def _in_time(self, body: Callable[[], Awaitable[Any]]) -> Any:
        try:
            if self.timeout == math.inf:
                return await body()
            with anyio.move_on_after(self.timeout):
                return await body()
        except (SystemExit, BaseExceptionGroup) as error:
            raise_exit_as_error(self.name, error)
        raise timed_out(self.name, self.timeout)


class InlineAttempt(Attempt):
    """In a simulation: a stub, or a tool whose thread or process would not repeat."""

    async def run(self, body: Callable[[], Any]) -> Any:
        async def inline() -> Any:
            # As with a thread, other tasks run both before and after the work.
            await checkpoint()
            result = body()
            if inspect.isawaitable(result):
                return await result
            await checkpoint()
            return result

        return await super().run(inline)
