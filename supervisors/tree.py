"""The tasks of one supervision tree, and the block that they cannot outlive."""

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
from .supervisor_node import SupervisorNode
from .utils import as_crash, as_one_error, is_cancellation_by_scope, unwrap_single_error

TreeEvent = Literal["start", "stop", "crash", "restart", "give_up"]


class Tree:
    def __init__(self, policy: Policy, logger: logging.Logger, random: Random) -> None:
        self.logger = logger
        self.random = random
        self.serials = itertools.count(1)
        self.root = SupervisorNode(self, "", policy, on_give_up=self.end_with)
        self._errors: list[BaseException] = []
        self._block = anyio.CancelScope()
        self._native_loop = current_token().native_token
        self._tasks: TaskGroup

    def report(self, what: TreeEvent, node: Node, error: BaseException | None = None) -> None:
        if what == "crash":
            self.logger.error("%s crashed", node.path, exc_info=error)
        elif what == "give_up":
            self.logger.error("%s", error)

    def new_name(self, stem: str) -> str:
        return f"{stem}~{next(self.serials)}"

    def on_closed(self) -> None:
        """Called when the last child has ended."""

    def start_task(self, incarnation: Coroutine[Any, Any, None], node: Node) -> object:
        """Start the task of a life. The caller must keep what this returns until the life ends.

        The block waits for the root's life, as each life waits for those below it. So on asyncio a
        bare task will do, and anyio's bookkeeping would make an actor a third dearer to start.
        """
        name = node.path or "root"
        if isinstance(self._native_loop, asyncio.AbstractEventLoop):
            return asyncio.Task(
                incarnation, loop=self._native_loop, name=name, context=node.context.copy()
            )
        return self._tasks.create_task(incarnation, name=name, context=node.context)

    def start_soon(self, chore: Callable[[], Awaitable[None]]) -> None:
        """Run a piece of the tree's own work. The block waits for it."""
        self._tasks.create_task(self._do(chore), name=_title(chore), context=self.root.context)

    def end_with(self, error: BaseException) -> None:
        """Cancel the block, stop the children in order, and raise `error` from the block."""
        self._keep(unwrap_single_error(error))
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
            async with anyio.create_task_group() as keeper:
                keeper.start_soon(self._keep_tasks, opened, left, name="supervision tree")
                try:
                    with self._block:
                        await opened.wait()
                        yield
                except anyio.get_cancelled_exc_class():
                    raise
                except BaseException as error:
                    self._keep(error)
                finally:
                    left.set()
        except anyio.get_cancelled_exc_class() as error:
            cancellation = error
        except BaseException as error:
            self._keep(unwrap_single_error(error))  # trio delivers Ctrl-C through the task group.
        if self._errors:
            raise as_one_error(self._errors, "several errors ended the supervision tree")
        if cancellation is not None:
            raise cancellation

    async def _keep_tasks(self, opened: anyio.Event, left: anyio.Event) -> None:
        # The tree's tasks are apart from the block's, and only their supervisors cancel them. So
        # the shutdown keeps its order even under asyncio's Task.cancel(), which pierces shields.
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
                    finally:
                        self.on_closed()

    async def _do(self, chore: Callable[[], Awaitable[None]]) -> None:
        current_incarnation.set(None)
        try:
            await chore()
        except BaseException as error:
            if is_cancellation_by_scope(error):
                raise
            self.end_with(as_crash(error, _title(chore)))

    def _keep(self, error: BaseException) -> None:
        # One Ctrl-C can surface in several tasks, and should still leave the block alone.
        repeated = isinstance(error, KeyboardInterrupt | SystemExit) and any(
            type(kept) is type(error) for kept in self._errors
        )
        if not repeated and error not in self._errors:
            self._errors.append(error)


def _title(chore: Callable[[], object]) -> str:
    return (chore.func if isinstance(chore, partial) else chore).__qualname__
