"""One run of a child, from its start to the end of its clean-up."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

import anyio

from .utils import Watchable, as_crash, as_one_error

if TYPE_CHECKING:
    from .node import Node

# A task that still runs this long after its clean-up was cancelled is reported as stuck.
_SECONDS_TO_UNWIND = 1.0

current_incarnation: ContextVar[Incarnation | None] = ContextVar(
    "supervisors.current_incarnation", default=None
)


class Incarnation(Watchable):
    """One run of a child, in one task. Each restart creates a new incarnation.

    This object is also the `task_status` that the child receives.
    """

    __slots__ = (
        "node",
        "on_stop",
        "is_deferred",
        "ready",
        "stopping",
        "stuck",
        "ended",
        "error",
        "work_ended_at",
        "_overdue",
        "_task",
        "_scope",
    )

    def __init__(self, node: Node) -> None:
        super().__init__()
        self.node = node
        self.on_stop: Callable[[], None] | None = None
        """Is called to ask the child to stop. If it is None, the child is cancelled instead."""
        self.is_deferred = False
        """True while the child has no task, because it has had no work.

        `prepare` may set it for a child that is ready and has an `on_stop`. `begin` ends it.
        """
        self.ready = self.stopping = self.stuck = self.ended = self._overdue = False
        self.error: BaseException | None = None
        self.work_ended_at = math.inf
        """When the child stopped working, which can be long before its clean-up ends."""
        self._scope: anyio.CancelScope | None = None

    def begin(self) -> None:
        """Start the task."""
        self.is_deferred = False
        # A node that has set `on_stop` in `prepare` is never cancelled, so it needs no scope.
        if self.on_stop is None:
            self._scope = anyio.CancelScope()
        self._task = self.node.tree.start_task(self._run(), self.node)

    async def _run(self) -> None:
        current_incarnation.set(self)
        try:
            if self._scope is None:
                await self.node.run(self)
            else:
                with self._scope:
                    await self.node.run(self)
        except BaseException as error:
            self.fail(as_crash(error, self.node.path))
        self._end()

    def _end(self) -> None:
        self.ended, self.is_deferred, self._task = True, False, None
        self.node.tree.shutdown_timer.clear(self)
        self.notify()
        self.node.incarnation_ended(self)

    def started(self, value: object = None) -> None:
        if self.ready:
            raise RuntimeError(f"{self.node.path} called task_status.started() twice")
        if not self.stopping:
            self.ready = True
            self.node.became_ready(value)
            self.notify()

    def fail(self, error: BaseException) -> None:
        if self.error is None or self.error is error:
            self.error = error
        else:
            self.error = as_one_error([self.error, error], f"{self.node.path} failed twice")

    def request_stop(self) -> None:
        """Ask the child to stop. Its clean-up is cancelled if that takes too long."""
        if self.stopping or self.ended:
            return
        self.stopping = True
        if self.is_deferred:
            self._end()
        else:
            self.begin_clean_up()
            (self.on_stop or self._cancel)()

    def cut_short(self) -> None:
        """Stop the child, and cancel its clean-up too."""
        self.request_stop()
        self._cancel()

    def begin_clean_up(self) -> None:
        """Start the `shutdown` time limit, unless the child has stopped working earlier."""
        if self.work_ended_at == math.inf and not self.ended:
            self.work_ended_at = now = self.node.tree.time()
            self.node.tree.shutdown_timer.set(self, now + self.node.shutdown)

    def set_time_limit(self, seconds: float) -> None:
        """Restart the time limit of the clean-up."""
        self.node.tree.shutdown_timer.set(self, self.node.tree.time() + seconds)

    def mark_stuck(self) -> None:
        """Let the other children continue to stop, although this one has not ended."""
        self.stuck = True
        self.node.tree.shutdown_timer.clear(self)
        self.notify()

    async def wait_ended_or_stuck(self) -> None:
        if not (self.ended or self.stuck):
            # Most children end in one step, and a yield is the cheapest way to wait for that.
            await self.node.tree.checkpoint()
        while not (self.ended or self.stuck):
            await self.changed()

    async def wait_ended(self) -> None:
        while not self.ended:
            await self.changed()

    def on_overdue(self) -> None:
        node = self.node
        if not self._overdue:
            self._overdue = True
            node.tree.logger.warning(
                "%s did not stop within %g s: cancelling its clean-up", node.path, node.shutdown
            )
            self._cancel()
            self.set_time_limit(_SECONDS_TO_UNWIND)
        elif not self.stuck:
            node.tree.logger.warning(
                "%s still runs: it ignores cancellation, and Python cannot kill a task", node.path
            )
            self.mark_stuck()

    def _cancel(self) -> None:
        if self._scope is not None:
            self._scope.cancel()


@contextmanager
def until_stopped() -> Iterator[None]:
    """Mark the part of a supervised task that a stop cancels.

    The code after the block is not cancelled, so it can await, for at most `shutdown` seconds.

    Raises:
        RuntimeError: The caller is not a supervised task, or has used `until_stopped` already.
    """
    incarnation = current_incarnation.get()
    if incarnation is None or incarnation.on_stop is not None:
        raise RuntimeError("until_stopped() belongs in a supervised task, once, around its work")
    try:
        with anyio.CancelScope() as scope:
            incarnation.on_stop = scope.cancel
            yield
    finally:
        incarnation.begin_clean_up()
