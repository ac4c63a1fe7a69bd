"""A tool in a thread, which cannot be killed and so keeps its guards until it ends."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from ..core import current_runtime, logger
from ..waitgraph import WaitList, Watched, current_wait_node
from .attempt import Attempt, Guard, holding, timed_out
from .exits import raise_exit_as_error
from .gate import Entrance, StartOver


class ThreadAttempt(Attempt):
    """The guards are held by a detached task, so that the caller can leave without them."""

    def __init__(
        self, name: str, guards: Sequence[Guard], entrance: Entrance, timeout: float
    ) -> None:
        super().__init__(name, guards, entrance, timeout)
        self._caller = current_wait_node()
        self._keeper = self._caller.branch()
        self._waits: WaitList = {}
        self._keeper.serves.append(self._waits)
        self._runtime = current_runtime.get()
        self._timer = anyio.CancelScope()
        self._waiting_for_guards = anyio.CancelScope()
        self._over = anyio.Event()
        self._begun = self._abandoned = False
        self._value: Any = None
        self._error: BaseException | None = None

    async def run(self, body: Callable[[], Any]) -> Any:
        await checkpoint_if_cancelled()
        self._caller.loop.detach(lambda: self._keep(body), self.name)
        wait = Watched(
            self._caller, self._waits, f"calls {self.name}", lambda: [self._keeper], breakable=False
        )
        try:
            with self._timer, wait:
                await self._over.wait()
        finally:
            if not self._over.is_set():
                self._abandon()
        if self._abandoned:
            # A breaker must hear of it now: the thread may never end.
            self.entrance.finish(error := timed_out(self.name, self.timeout))
            raise error
        if self._error is not None:
            raise self._error
        return self._value

    async def wait_until_over(self) -> None:
        await self._over.wait()

    def _abandon(self) -> None:
        self._abandoned = True
        self._keeper.name = f"{self.name} (leftover thread)"
        if not self._begun:
            self._waiting_for_guards.cancel()
        elif self._runtime is not None:
            self._runtime.leftover_threads[self._keeper] = None

    async def _keep(self, body: Callable[[], Any]) -> None:
        self._keeper.bind()
        try:
            with self._waiting_for_guards:
                limiter = anyio.to_thread.current_default_thread_limiter()
                async with holding([*self.guards, limiter, self.entrance]):
                    await self._run_guarded(body)
        except anyio.get_cancelled_exc_class():
            self._error = RuntimeError(f"the event loop ended while {self.name} ran")
            raise
        except BaseException as error:
            self._error = error
            if self._abandoned and not isinstance(error, TimeoutError | StartOver):
                logger.warning("%s failed after its caller left", self.name, exc_info=error)
        finally:
            self._keeper.unbind()
            if self._runtime is not None:
                self._runtime.leftover_threads.pop(self._keeper, None)
            self._over.set()

    async def _run_guarded(self, body: Callable[[], Any]) -> None:
        await checkpoint_if_cancelled()  # To its guards, a call that was given up is no success.
        self._begun = True
        self._timer.deadline = anyio.current_time() + self.timeout
        self._value = await self._caller.loop.run_in_thread(lambda: _call(self.name, body))
        if self._timer.cancelled_caught:
            raise timed_out(self.name, self.timeout)  # The guards see what the caller saw.


def _call(name: str, body: Callable[[], Any]) -> Any:
    try:
        value = body()
    except StopIteration as error:  # No future can carry this one.
        raise RuntimeError("the tool raised StopIteration") from error
    except (SystemExit, BaseExceptionGroup) as error:
        raise_exit_as_error(name, error)
    if inspect.iscoroutine(value):
        value.close()
        raise TypeError(f"{value.__name__} is async under a plain wrapper: make that async too")
    return value
