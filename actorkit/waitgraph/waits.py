"""The edges of the wait graph: every way in which actorkit makes a task wait."""

from __future__ import annotations

from collections.abc import Callable, Collection
from types import TracebackType
from typing import Any

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from ..base import Deadlock
from .deadlock import check_for_deadlock
from .nodes import WaitList, WaitNode
from .pausing import end_pause, refresh_pause


class Wait:
    """A task's wait for any one of its `blockers`, or for all of them if `needs_all` is set."""

    __slots__ = ("wait_node", "_listed_in")

    needs_all = False
    breakable = True
    """Whether `Deadlock` may be raised in this wait to break a cycle."""
    cancellable = True
    semaphore_name: str | None = None
    """The name of the semaphore that the task waits for, if there is one."""

    def __init__(self, wait_node: WaitNode, listed_in: WaitList) -> None:
        self.wait_node = wait_node
        self._listed_in = listed_in

    def blockers(self) -> Collection[WaitNode]:
        """Return the nodes that the task waits for. There are none if it waits for no task."""
        raise NotImplementedError

    def describe(self) -> str:
        raise NotImplementedError

    def is_over(self) -> bool:
        """Whether the task has been woken, although it has not run yet."""
        raise NotImplementedError

    def break_with(self, error: Deadlock) -> None:
        raise NotImplementedError

    def begin(self) -> None:
        wait_node = self.wait_node
        wait_node.wait = self
        wait_node.actor_waits[self] = self._listed_in[self] = None
        if wait_node.blocked_wait_lists:  # Otherwise no task can wait for this one: no cycle.
            check_for_deadlock(wait_node)
        if wait_node.loop.signal_waits:
            refresh_pause(wait_node)

    def end(self) -> None:
        wait_node = self.wait_node
        wait_node.wait = None
        del wait_node.actor_waits[self], self._listed_in[self]
        if wait_node.paused:
            end_pause(wait_node)


class Parked(Wait):
    """A wait that ends when another task calls `wake`."""

    __slots__ = ("future", "value", "error")

    def __init__(self, wait_node: WaitNode, listed_in: WaitList) -> None:
        self.wait_node = wait_node
        self._listed_in = listed_in
        self.future = wait_node.loop.create_future()
        self.value: Any = None
        self.error: BaseException | None = None

    def is_over(self) -> bool:
        return self.future.done()

    def wake(self, value: object = None) -> None:
        if not self.future.done():
            self.value = value
            self.future.set_result(None)

    def fail(self, error: BaseException) -> None:
        if not self.future.done():
            self.error = error
            self.future.set_result(None)

    def break_with(self, error: Deadlock) -> None:
        self.fail(error)

    async def park(self, has_checked: bool = False) -> Any:
        """`has_checked` says that the task has just found that it is not cancelled."""
        # On asyncio, anyio never cancels a task that is always woken before anyio gets to run.
        if not has_checked and self.wait_node.is_cancelled():
            await checkpoint_if_cancelled()
        self.begin()
        try:
            await self.future
        finally:
            self.end()
        if self.error is not None:
            raise self.error
        return self.value


class ExternalWait(Wait):
    """Adds any other kind of wait to the graph. Put `with ExternalWait(...)` around the await."""

    __slots__ = ("_text", "_blockers", "_scope", "_error", "needs_all", "breakable")

    def __init__(
        self,
        wait_node: WaitNode,
        listed_in: WaitList,
        text: str,
        blockers: Callable[[], Collection[WaitNode]],
        *,
        needs_all: bool = False,
        breakable: bool = True,
    ) -> None:
        super().__init__(wait_node, listed_in)
        self.needs_all, self.breakable = needs_all, breakable
        self._text, self._blockers = text, blockers
        self._scope = anyio.CancelScope() if breakable else None
        self._error: Deadlock | None = None

    def blockers(self) -> Collection[WaitNode]:
        return self._blockers()

    def describe(self) -> str:
        return self._text

    def is_over(self) -> bool:
        return self._error is not None

    def break_with(self, error: Deadlock) -> None:
        assert self._scope is not None
        self._error = error
        self._scope.cancel()

    def __enter__(self) -> None:
        if self._scope is not None:
            self._scope.__enter__()
        self.begin()

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.end()
        if self._scope is not None:
            self._scope.__exit__(error_type, error, traceback)
            if self._error is not None and self._scope.cancelled_caught:
                raise self._error from None


def recheck_wait(wait_node: WaitNode) -> None:
    """Call this when the blockers of a waiting task have changed, which may cause a deadlock."""
    check_for_deadlock(wait_node)
    if wait_node.loop.signal_waits:
        refresh_pause(wait_node)
