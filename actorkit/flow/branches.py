"""`gather` and `race`: task groups whose branches are visible to deadlock detection."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import copy_context
from functools import partial
from typing import Any, Generic, TypeVar

import anyio
from anyio.abc import TaskGroup

from supervisors.utils import as_crash, as_one_error, check_count, is_cancellation_by_scope

from ..base import Deadlock
from ..journal import JournaledCalls, current_journal, use_position
from ..waitgraph import (
    Wait,
    WaitList,
    WaitNode,
    current_wait_node,
    deadlocked_subgraph,
    recheck_wait,
    refresh_pause,
)

T = TypeVar("T")
Call = Callable[[], Awaitable[T]]


async def gather(*calls: Call[T], limit: int | None = None) -> list[T]:
    """Run the calls concurrently, and wait for all of them.

    The first error cancels the other calls, and is raised once they have ended. Unlike a task
    group, `gather` is visible to deadlock detection.

    Args:
        *calls: Async functions without arguments, such as `partial(fetch, url)`.
        limit: The maximum number of calls that run at once. By default there is no limit.

    Returns:
        The results, in the order of the calls.

    Raises:
        TypeError: A call is not a function.
        ValueError: `limit` is not a whole number of at least 1.
        ExceptionGroup: Several calls failed. A single error is raised without a group.

    If `gather` is cancelled, it cancels the running calls and waits until they have ended. It
    starts no further call.
    """
    _check_calls("gather", calls)
    if limit is not None:
        check_count("gather: limit", limit)
    run, journal = partial(_gather, limit=limit), current_journal()
    return await (run(calls) if journal is None else JournaledCalls(journal).gather(calls, run))


async def _gather(calls: Sequence[Call[T]], limit: int | None) -> list[T]:
    branches = _Gather(calls)
    await branches.run(min(limit or len(calls), len(calls)))
    return branches.results


async def race(*calls: Call[T]) -> T:
    """Run the calls concurrently, and return the first successful result.

    The other calls are cancelled, and have ended when `race` returns. Unlike a task group, `race`
    is visible to deadlock detection.

    Args:
        *calls: Async functions without arguments, such as `partial(fetch, url)`.

    Returns:
        The result of the first call that returned.

    Raises:
        TypeError: A call is not a function.
        ValueError: There is no call.
        ExceptionGroup: All calls failed. A single error is raised without a group.

    If `race` is cancelled, it cancels all the calls and waits until they have ended.
    """
    _check_calls("race", calls)
    if not calls:
        raise ValueError("race needs at least one call")
    if (journal := current_journal()) is None:
        return (await _race(calls))[1]
    return await JournaledCalls(journal).race(calls, _race)


async def _race(calls: Sequence[Call[T]]) -> tuple[int, T]:
    branches = _Race(calls)
    await branches.run(len(calls))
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


def branches_named_by(namer: Callable[[], object]) -> AbstractContextManager[None]:
    """Name the branches of a framework that starts its own tasks, as `named_branch` would.

    Args:
        namer: It is called before each recorded call inside the block, in the calling task. It
            returns the name of the branch that the call belongs to, or None if there is none.

    Returns:
        A context manager for a plain `with` statement. Outside a durable turn it does nothing.
    """
    if (journal := current_journal()) is None:
        return nullcontext()
    return use_position(journal.position()._replace(branch_namer=namer))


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


class _Branches(Wait, Generic[T]):
    # `Deadlock` is raised in the branch that waits, and reaches the caller from there.
    breakable = False
    # A cancelled caller still waits for its branches.
    cancellable = False

    def __init__(self, calls: Sequence[Call[T]]) -> None:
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

    def succeeded(self, index: int, value: T) -> None:
        raise NotImplementedError

    def failed(self, error: BaseException) -> None:
        raise NotImplementedError

    async def run(self, at_once: int) -> None:
        self.begin()
        try:
            async with anyio.create_task_group() as self._group:
                for _ in range(at_once):
                    self._start_next()
        finally:
            self.end()
        await anyio.lowlevel.checkpoint_if_cancelled()
        self.raise_errors()

    def raise_errors(self) -> None:
        # An exit is never wrapped in a group. A deadlock is raised once, even if several branches
        # were part of it.
        for error in self.errors:
            if not isinstance(error, Exception):
                raise error
        others = [error for error in self.errors if not isinstance(error, Deadlock)]
        if len(others) < len(self.errors) and not (others and self.needs_all):
            raise next(error for error in reversed(self.errors) if isinstance(error, Deadlock))
        if self.errors:
            raise as_one_error(self.errors, f"{len(self.errors)} calls failed")

    def _start_next(self) -> None:
        index, call = next(self._unstarted, (0, None))
        if call is None or self._group.cancel_scope.cancel_called:
            return
        wait_node = self.wait_node.branch()
        wait_node.blocked_wait_lists.append(self._waits)
        self._running[wait_node] = None
        self._group.create_task(self._run_branch(wait_node, index, call), context=self._context)

    async def _run_branch(self, wait_node: WaitNode, index: int, call: Call[T]) -> None:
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
            self.errors.append(failure := as_crash(error, f"a branch of {wait_node.name}"))
            self.failed(failure)
        else:
            self.succeeded(index, value)
            self._start_next()
        self._branch_ended()

    def _branch_ended(self) -> None:
        raise NotImplementedError


class _Gather(_Branches[T]):
    needs_all = True

    def __init__(self, calls: Sequence[Call[T]]) -> None:
        super().__init__(calls)
        self.results: list[Any] = [None] * len(calls)

    def describe(self) -> str:
        return f"gathers {len(self._running)} of {len(self.results)} calls"

    def succeeded(self, index: int, value: T) -> None:
        self.results[index] = value

    def failed(self, error: BaseException) -> None:
        self._group.cancel_scope.cancel()

    def _branch_ended(self) -> None:
        # A finished branch cannot cause a deadlock here. But all the remaining branches may be
        # waiting for signals, which pauses the timeout.
        if self.wait_node.loop.signal_waits:
            refresh_pause(self.wait_node)


class _Race(_Branches[T]):
    def __init__(self, calls: Sequence[Call[T]]) -> None:
        super().__init__(calls)
        self.winners: list[tuple[int, T]] = []

    def describe(self) -> str:
        return f"races {len(self._running)} calls"

    def succeeded(self, index: int, value: T) -> None:
        self.winners.append((index, value))
        self._group.cancel_scope.cancel()

    def failed(self, error: BaseException) -> None:
        # If the other branches are stuck too, they are in the same deadlock. Report it only once.
        all_stuck = isinstance(error, Deadlock) and deadlocked_subgraph(self.wait_node)
        if all_stuck or not isinstance(error, Exception):
            self._group.cancel_scope.cancel()

    def raise_errors(self) -> None:
        if self.winners:
            self.errors = [error for error in self.errors if not isinstance(error, Exception)]
        super().raise_errors()

    def _branch_ended(self) -> None:
        recheck_wait(self.wait_node)
