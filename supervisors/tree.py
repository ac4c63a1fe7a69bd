"""A whole supervision tree: its root, its tasks, and the `async with` block that owns them."""

from __future__ import annotations

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from functools import partial
from random import Random
from typing import Any, Literal

import anyio
from anyio.abc import TaskGroup
from anyio.lowlevel import current_token

from .ctrl_c import first_ctrl_c_goes_to_the_main_task
from .incarnation import current_incarnation
from .node import Node
from .policy import Policy
from .shutdown_timer import ShutdownTimer
from .supervisor_node import SupervisorNode
from .utils import as_crash, as_one_error, is_cancellation_by_scope, unwrap_single_error

TreeEvent = Literal["start", "stop", "crash", "restart", "give_up"]


class Tree:
    """Runs the tasks of all nodes.

    A subclass may override `report`, `new_name`, `before_closing` and `on_closed`.
    """

    def __init__(self, policy: Policy, logger: logging.Logger, random: Random) -> None:
        self.logger = logger
        self.random = random
        self.serials = itertools.count(1)
        self.root = SupervisorNode(self, "", policy, on_give_up=self.end_with)
        self._errors: list[BaseException] = []
        self._block = anyio.CancelScope()
        token = current_token()
        native = token.native_token
        self._asyncio_loop = native if isinstance(native, asyncio.AbstractEventLoop) else None
        # These are anyio's functions, without the search for the backend at each call.
        self.time = token.backend_class.current_time
        self.checkpoint = token.backend_class.checkpoint
        self.create_cancel_scope = token.backend_class.create_cancel_scope
        self.shutdown_timer = ShutdownTimer(self.start_soon)
        self._tasks: TaskGroup

    def report(self, what: TreeEvent, node: Node, error: BaseException | None = None) -> None:
        """Called when a node starts, stops, crashes, restarts or is given up."""
        if what == "crash":
            self.logger.error("%s crashed", node.path, exc_info=error)
        elif what == "give_up":
            self.logger.error("%s", error)

    def new_name(self, stem: str) -> str:
        return f"{stem}~{next(self.serials)}"

    async def before_closing(self) -> None:
        """Awaited when the last child has ended, before `on_closed`."""

    def on_closed(self) -> None:
        """Called when the last child has ended."""

    def start_task(self, coroutine: Coroutine[Any, Any, None], node: Node) -> object:
        """Start an incarnation's task. The caller must keep the result until the task ends.

        The block waits for the root, and each supervisor waits for its children. On asyncio a bare
        task is therefore safe, and anyio's bookkeeping would make an actor a third slower to start.
        """
        name = node.path or "root"
        if self._asyncio_loop is not None:
            return asyncio.Task(
                coroutine, loop=self._asyncio_loop, name=name, context=node.context.copy()
            )
        return self._tasks.create_task(coroutine, name=name, context=node.context)

    def start_soon(self, function: Callable[[], Awaitable[None]]) -> None:
        """Run a background task of the tree itself, such as a restart. The block waits for it."""
        self._tasks.create_task(
            self._run_own_task(function), name=_task_name(function), context=self.root.context
        )

    def end_with(self, error: BaseException) -> None:
        """Cancel the block, stop the children in order, and raise `error` from the block."""
        self._add_error(unwrap_single_error(error))
        self._block.cancel()
        self.root.begin_stop()

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        with first_ctrl_c_goes_to_the_main_task():
            async with self._open():
                yield

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[None]:
        opened, left = anyio.Event(), anyio.Event()
        cancellation: BaseException | None = None
        try:
            async with anyio.create_task_group() as host:
                host.start_soon(self._host_tasks, opened, left, name="supervision tree")
                try:
                    with self._block:
                        await opened.wait()
                        yield
                except anyio.get_cancelled_exc_class():
                    raise
                except BaseException as error:
                    self._add_error(error)
                finally:
                    left.set()
        except anyio.get_cancelled_exc_class() as error:
            cancellation = error
        except BaseException as error:
            # trio delivers Ctrl-C through the task group.
            self._add_error(unwrap_single_error(error))
        if self._errors:
            raise as_one_error(self._errors, "several errors ended the supervision tree")
        if cancellation is not None:
            raise cancellation

    async def _host_tasks(self, opened: anyio.Event, left: anyio.Event) -> None:
        # The tree's tasks are not children of the task that opened the block, and only their
        # supervisors cancel them. The shutdown therefore keeps its order even after asyncio's
        # Task.cancel(), which ignores shields.
        with anyio.CancelScope(shield=True):
            async with anyio.create_task_group() as self._tasks:
                try:
                    self.root.launch()
                    opened.set()
                    await left.wait()
                finally:
                    self.root.begin_stop()
                    try:
                        await self.root.wait_terminated()
                        await self.before_closing()
                    finally:
                        self.shutdown_timer.close()
                        self.on_closed()

    async def _run_own_task(self, function: Callable[[], Awaitable[None]]) -> None:
        current_incarnation.set(None)
        try:
            await function()
        except BaseException as error:
            if is_cancellation_by_scope(error):
                raise
            self.end_with(as_crash(error, _task_name(function)))

    def _add_error(self, error: BaseException) -> None:
        # One Ctrl-C can be raised in several tasks. The block should raise it only once.
        repeated = isinstance(error, KeyboardInterrupt | SystemExit) and any(
            type(kept) is type(error) for kept in self._errors
        )
        if not repeated and error not in self._errors:
            self._errors.append(error)


def _task_name(function: Callable[[], Awaitable[None]]) -> str:
    return (function.func if isinstance(function, partial) else function).__qualname__
