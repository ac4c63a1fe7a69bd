"""The tasks of one supervision tree, and the block that they cannot outlive."""

from __future__ import annotations

import itertools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from random import Random
from typing import Literal

import anyio
from anyio.abc import TaskGroup

from .branch import Branch
from .errors import as_one_error, lone_error
from .life import Life, current_life
from .node import Node
from .policy import Policy

Happening = Literal["start", "stop", "crash", "restart", "give_up"]


class Tree:
    def __init__(self, policy: Policy, logger: logging.Logger, random: Random) -> None:
        self.logger = logger
        self.random = random
        self.serials = itertools.count(1)
        self.root = Branch(self, "", policy, on_give_up=self.end_with)
        self._errors: list[BaseException] = []
        self._block = anyio.CancelScope()
        self._tasks: TaskGroup

    def report(self, what: Happening, node: Node, error: BaseException | None = None) -> None:
        if what == "crash":
            self.logger.error("%s crashed", node.path, exc_info=error)
        elif what == "give_up":
            self.logger.error("%s", error)

    def on_closed(self) -> None:
        """Called when the last child has ended."""

    def start_life(self, life: Life) -> None:
        node = life.node
        self._tasks.create_task(life.run(), name=node.path or "root", context=node.context)

    def start_soon(self, chore: Callable[[], Awaitable[None]]) -> None:
        """Run a piece of the tree's own work. The block waits for it."""
        self._tasks.create_task(self._do(chore), name=chore.__qualname__, context=self.root.context)

    def end_with(self, error: BaseException) -> None:
        """Cancel the block, stop the children in order, and raise `error` from the block."""
        self._keep(lone_error(error))
        self._block.cancel()
        self.root.begin_stop()

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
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
            self._keep(lone_error(error))  # trio delivers Ctrl-C through the task group.
        if self._errors:
            raise as_one_error(self._errors, "several errors ended the supervision tree")
        if cancellation is not None:
            raise cancellation

    async def _keep_tasks(self, opened: anyio.Event, left: anyio.Event) -> None:
        # The children live in a task group of their own that is never cancelled. The shutdown
        # then survives asyncio's Task.cancel() on the block, and anyio does not revisit every
        # child at each step of it to deliver a cancellation.
        with anyio.CancelScope(shield=True):
            async with anyio.create_task_group() as self._tasks:
                try:
                    self.root.launch()
                    opened.set()
                    await left.wait()
                finally:
                    self.root.begin_stop()
                    try:
                        await self.root.wait_gone()
                    finally:
                        self.on_closed()

    async def _do(self, chore: Callable[[], Awaitable[None]]) -> None:
        current_life.set(None)
        try:
            await chore()
        except anyio.get_cancelled_exc_class():
            raise
        except BaseException as error:
            self.end_with(error)

    def _keep(self, error: BaseException) -> None:
        # One Ctrl-C can surface in several tasks, and should still leave the block alone.
        repeated = isinstance(error, KeyboardInterrupt | SystemExit) and any(
            type(kept) is type(error) for kept in self._errors
        )
        if not repeated and error not in self._errors:
            self._errors.append(error)
