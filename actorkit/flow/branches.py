"""`gather` and `race`: task groups that the wait graph can see into."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

import anyio
from anyio.abc import TaskGroup

from supervisors.utils import as_crash, as_one_error, check_count, is_cancellation_by_scope

from ..base import Deadlock
from ..journal import JournaledCalls, current_journal
from ..waitgraph import (
    Wait,
    WaitList,
    WaitNode,
    current_wait_node,
    recheck_wait,
    refresh_pause,
    stuck_behind,
)

T = TypeVar("T")
Call = Callable[[], Awaitable[T]]


async def gather(*calls: Call[T], limit: int | None = None) -> list[T]:
    """Run the calls side by side, at most `limit` at a time, and return their results in order.

    The first error cancels the rest. Once they have ended it is raised as itself, or in an
    `ExceptionGroup` if others failed too.
    """
    _check_calls("gather", calls)
    if limit is not None:
        check_count("gather: limit", limit)
    run, journal = partial(_gather, limit=limit), current_journal()
    results: list[T] = await (
        run(calls) if journal is None else JournaledCalls(journal).gather(calls, run)
    )
    return results


async def _gather(calls: Sequence[Call[Any]], limit: int | None) -> list[Any]:
    branches = _Gather(calls)
    await branches.run(limit or len(calls))
    branches.raise_errors()
    return branches.results


async def race(*calls: Call[T]) -> T:
    """Run the calls side by side, and return the first success once the rest are cancelled.

    If all fail, their errors are raised in an `ExceptionGroup`; a lone error is raised as itself.
    """
    _check_calls("race", calls)
    if not calls:
        raise ValueError("race needs at least one call")
    journal = current_journal()
    winner: T = (
        (await _race(calls))[1]
        if journal is None
        else await JournaledCalls(journal).race(calls, _race)
    )
    return winner


async def _race(calls: Sequence[Call[Any]]) -> tuple[int, Any]:
    branches = _Race(calls)
    await branches.run(len(calls))
    branches.raise_errors()
    return branches.winners[0]


def named_branch(name: object) -> AbstractContextManager[None]:
    """Name a part of a durable turn, so that its calls find their own records in a later run.

    Use it in a task that you start yourself, if another task may make the same calls:
    `with named_branch(customer_id): ...`. The branches of `gather` and `race` need no name.
    Outside a durable turn it does nothing.

    Args:
        name: Text or other data. It must be the same in every run of the turn.

    Returns:
        A context manager for a plain `with` statement.

    Raises:
        TypeError: The name is not data.
        ValueError: Another task is inside a branch of this name.
    """
    journal = current_journal()
    return nullcontext() if journal is None else JournaledCalls(journal).named_branch(name)


def _check_calls(name: str, calls: Sequence[object]) -> None:
    wrong = [call for call in calls if not callable(call)]
    for call in wrong:
        if inspect.iscoroutine(call):
            call.close()
    if wrong:
        raise TypeError(
            f"{name} takes functions, each as an argument of its own: write"
            f" {name}(partial(fetch, url), ...) or {name}(*calls), not {wrong[0]!r}"
        )


class _Branches(Wait):
    # The error goes to the branch that waits, and reaches the caller from there.
    breakable = False
    # A cancelled caller still waits for its branches.
    cancellable = False

    def __init__(self, calls: Sequence[Call[Any]]) -> None:
        self._waits: WaitList = {}
        super().__init__(current_wait_node(), self._waits)
        self._unstarted = enumerate(calls)
        self._running: dict[WaitNode, None] = {}
        self._context = copy_context()
        self._group: TaskGroup
        self.errors: list[BaseException] = []

    def blockers(self) -> Collection[WaitNode]:
        return self._running

    def is_over(self) -> bool:
        return not self._running

    def succeeded(self, index: int, value: object) -> None:
        raise NotImplementedError

    def failed(self, error: BaseException) -> None:
        raise NotImplementedError

    async def run(self, at_once: int) -> None:
        self.begin()
        try:
            async with anyio.create_task_group() as self._group:
                for _ in range(at_once):
                    if not self._start_next():
                        break
        finally:
            self.end()
        await anyio.lowlevel.checkpoint_if_cancelled()

    def raise_errors(self) -> None:
        # An exit is not wrapped, and a deadlock is one however many branches met it.
        for error in self.errors:
            if not isinstance(error, Exception):
                raise error
        others = [error for error in self.errors if not isinstance(error, Deadlock)]
        if len(others) < len(self.errors) and not (others and self.needs_all):
            raise next(error for error in reversed(self.errors) if isinstance(error, Deadlock))
        if self.errors:
            raise as_one_error(self.errors, f"{len(self.errors)} calls failed")

    def _start_next(self) -> bool:
        index, call = next(self._unstarted, (0, None))
        if call is None or self._group.cancel_scope.cancel_called:
            return False
        wait_node = self.wait_node.branch()
        wait_node.serves.append(self._waits)
        self._running[wait_node] = None
        self._group.create_task(self._run_branch(wait_node, index, call), context=self._context)
        return True

    async def _run_branch(self, wait_node: WaitNode, index: int, call: Call[Any]) -> None:
        wait_node.bind()
        try:
            try:
                value = await call()
            finally:
                del self._running[wait_node]
                wait_node.unbind()
        except BaseException as error:
            if is_cancellation_by_scope(error):
                raise
            self.failed(as_crash(error, f"a branch of {wait_node.name}"))
        else:
            self.succeeded(index, value)
            self._start_next()
        self._branch_ended()

    def _branch_ended(self) -> None:
        raise NotImplementedError


class _Gather(_Branches):
    needs_all = True

    def __init__(self, calls: Sequence[Call[Any]]) -> None:
        super().__init__(calls)
        self.results: list[Any] = [None] * len(calls)

    def describe(self) -> str:
        return f"gathers {len(self._running)} of {len(self.results)} calls"

    def succeeded(self, index: int, value: object) -> None:
        self.results[index] = value

    def failed(self, error: BaseException) -> None:
        self.errors.append(error)
        self._group.cancel_scope.cancel()

    def _branch_ended(self) -> None:
        # It has lost no way forward, but those that are left may all be waiting for signals.
        if self.wait_node.loop.signal_waits:
            refresh_pause(self.wait_node)


class _Race(_Branches):
    def __init__(self, calls: Sequence[Call[Any]]) -> None:
        super().__init__(calls)
        self.winners: list[tuple[int, Any]] = []

    def describe(self) -> str:
        return f"races {len(self._running)} calls"

    def succeeded(self, index: int, value: object) -> None:
        self.winners.append((index, value))
        self._group.cancel_scope.cancel()

    def failed(self, error: BaseException) -> None:
        self.errors.append(error)
        # If the others are stuck too, it is the same deadlock: it is reported once.
        hopeless = isinstance(error, Deadlock) and stuck_behind(self.wait_node)
        if hopeless or not isinstance(error, Exception):
            self._group.cancel_scope.cancel()

    def raise_errors(self) -> None:
        if self.winners:
            self.errors = [error for error in self.errors if not isinstance(error, Exception)]
        super().raise_errors()

    def _branch_ended(self) -> None:
        recheck_wait(self.wait_node)
