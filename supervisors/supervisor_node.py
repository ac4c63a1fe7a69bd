"""A supervisor as a node of the tree: it starts and stops its children in order."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING

import anyio
from anyio.lowlevel import checkpoint

from .errors import GaveUp, NotRunning
from .incarnation import Incarnation, current_incarnation
from .node import CHILDREN_PER_STEP, Node
from .policy import Policy, Restart
from .restarter import Restarter

if TYPE_CHECKING:
    from .tree import Tree


class SupervisorNode(Node):
    """A node whose work is to keep its children running, as its `policy` says."""

    is_task = False
    starts_in_order = False  # A new supervisor has no children, so it is ready at once.

    def __init__(
        self,
        tree: Tree,
        path: str,
        policy: Policy,
        restart: Restart = "transient",
        on_give_up: Callable[[GaveUp], None] | None = None,
    ) -> None:
        # A supervisor needs no time limits of its own, because each of its children has them.
        super().__init__(tree, path, restart, math.inf, math.inf)
        self.policy = policy
        self.children: dict[str, Node] = {}
        self.supervising = False
        self._on_give_up = on_give_up
        """Receives the error when a supervisor that has no parent gives up."""
        self.running_restarters: dict[Restarter, None] = {}
        self._group_restarter: Restarter | None = None
        self._restart_scope: anyio.CancelScope | None = None
        """Surrounds the restart of the children, after a restart of this supervisor."""
        self._tasks_below = 0

    @cached_property
    def _start_lock(self) -> anyio.Lock:
        return anyio.Lock(fast_acquire=True)

    async def add(self, child: Node) -> None:
        """Start a new child. If this fails or is cancelled, nothing is kept."""
        if not self.begin_add(child):
            await self.finish_add(child)

    def begin_add(self, child: Node) -> bool:
        """The part of `add` that needs no wait. If it returns False, await `finish_add` at once."""
        if self._must_queue(child) or child.terminating or not self._is_up():
            return False
        self._keep(child)
        try:
            return child.launch().ready
        except BaseException:
            child.begin_stop()
            raise

    async def finish_add(self, child: Node) -> None:
        if child.incarnation is None:
            while not (self._is_up() or self.is_starting_the_caller()):
                if self.terminating or self.parent is None:
                    raise NotRunning(f"cannot start {child.path}: its parent has stopped")
                await self.changed()
            self._keep(child)
        try:
            if child.incarnation is not None:
                error = await child.wait_until_ready(child.incarnation)
            else:
                async with self.one_at_a_time() if self._must_queue(child) else nullcontext():
                    error = await self._start_first_incarnation(child)
            if error is not None:
                await _raise_failed_start(error)
        except BaseException:
            child.begin_stop()
            if child.incarnation is not None:
                with anyio.CancelScope(shield=True):
                    await child.incarnation.wait_ended_or_stuck()
            raise

    def _check_name_is_free(self, name: str) -> None:
        if name in self.children:
            raise ValueError(
                f"{self.children[name].path} already exists: stop it first, or choose another name,"
                " or pass no name to have one generated"
            )

    async def join(self) -> None:
        await checkpoint()
        while self._tasks_below:
            await self.changed()

    def one_at_a_time(self) -> AbstractAsyncContextManager[None]:
        # With the lock, a child that is starting would wait for its own start to finish.
        return nullcontext() if self.is_starting_the_caller() else self._start_lock

    def blockers_of_start(self, child: Node) -> list[Node]:
        """Return the children whose start or stop must end before `child` can start."""
        in_order = self.policy.strategy != "one_for_one" or not self._is_up()
        if not in_order and (child.has_started or not child.starts_in_order):
            return []
        return [
            other
            for other in self.children.values()
            if (incarnation := other.incarnation) is not None
            and not other.terminating
            and (not incarnation.ready or incarnation.stopping)
            and (in_order or (other.starts_in_order and not other.has_started))
        ]

    def is_about_to_stop(self, child: Node) -> bool:
        """Whether a shutdown or a restart has begun that will reach `child`."""
        restarter = self._group_restarter
        return not self.supervising or (restarter is not None and restarter.will_stop(child))

    def prepare(self, incarnation: Incarnation) -> None:
        self.supervising = True
        self._group_restarter = None
        incarnation.on_stop = self._stop_supervising
        if self.children:
            self._restart_scope = anyio.CancelScope()
        else:
            self._restart_scope = None
            incarnation.started()
            self.notify()

    async def run(self, incarnation: Incarnation) -> None:
        try:
            if self._restart_scope is not None:
                with self._restart_scope:
                    await self._restart_children()
                    incarnation.started()
                    self.notify()
            while self.supervising:
                await incarnation.changed()
        finally:
            self._stop_supervising()
            with anyio.CancelScope(shield=True):
                await self._stop_children(incarnation)

    def child_exited(self, child: Node, incarnation: Incarnation) -> None:
        if child.terminating or not child.has_started or child.restart == "temporary":
            child.finish_termination()
        elif incarnation.stopping or not incarnation.ready:
            pass  # Whoever stopped or started it decides what comes next.
        elif incarnation.error is None and child.restart == "transient":
            child.finish_termination()
        elif self.supervising:
            self._restarter_of(child).begin(child, incarnation)

    def give_up(self, error: GaveUp, downtime: float) -> None:
        if self._on_give_up is not None:
            self._on_give_up(error)
        elif self.incarnation is not None:
            self.incarnation.fail(error)
            # The time that the children were down is not running time in the parent's budget.
            self.incarnation.work_ended_at = anyio.current_time() - downtime
        self._stop_supervising()

    def remove(self, child: Node) -> None:
        del self.children[child.name]
        self._count_tasks(-child.is_task)

    def on_terminating(self) -> None:
        self.notify()

    def on_terminated(self) -> None:
        for child in reversed(list(self.children.values())):
            child.finish_termination()

    def _must_queue(self, child: Node) -> bool:
        return child.starts_in_order or self.policy.strategy != "one_for_one"

    def _keep(self, child: Node) -> None:
        self._check_name_is_free(child.name)
        child.parent = self
        self.children[child.name] = child
        self._count_tasks(child.is_task)

    def _is_up(self) -> bool:
        return self.supervising and self.incarnation is not None and self.incarnation.ready

    def is_starting_the_caller(self) -> bool:
        incarnation = current_incarnation.get()
        node = None if incarnation is None else incarnation.node
        while node is not None and node.parent is not self:
            node = node.parent
        return (
            self.supervising
            and node is not None
            and node.incarnation is not None
            and not node.incarnation.ready
        )

    def _count_tasks(self, change: int) -> None:
        ancestor: SupervisorNode | None = self
        while ancestor is not None:
            ancestor._tasks_below += change
            if not ancestor._tasks_below:
                ancestor.notify()
            ancestor = ancestor.parent

    def _restarter_of(self, child: Node) -> Restarter:
        if self.policy.strategy == "one_for_one":
            child.restarter = child.restarter or Restarter(self)
            return child.restarter
        self._group_restarter = self._group_restarter or Restarter(self)
        return self._group_restarter

    async def _start_first_incarnation(self, child: Node) -> BaseException | None:
        if child.terminating or not self.supervising:
            return NotRunning(f"{child.path} was stopped before it started")
        return await child.start_incarnation()

    async def _restart_children(self) -> None:
        async with self._start_lock:
            for count, child in enumerate(list(self.children.values()), 1):
                if count % CHILDREN_PER_STEP == 0:
                    await checkpoint()
                if not self.supervising:
                    await anyio.sleep_forever()  # The scope has been cancelled, so this raises.
                error = None if child.terminating else await child.start_incarnation()
                if error is not None and not child.terminating:
                    raise error

    def _stop_supervising(self) -> None:
        if not self.supervising:
            return
        self.supervising = False
        if self.incarnation is not None:
            self.incarnation.notify()
        if self._restart_scope is not None:
            self._restart_scope.cancel()
        for restarter in self.running_restarters:
            restarter.cancel()

    async def _stop_children(self, own_incarnation: Incarnation) -> None:
        remaining = list(self.children.values())
        unfinished: list[Incarnation] = []
        while remaining:
            child = remaining.pop()  # A stopped child is freed now, not with all the others.
            child.restarter = None
            if self.terminating or child.restart == "temporary" or not child.has_started:
                child.mark_terminating()
            if (incarnation := child.incarnation) is not None:
                incarnation.request_stop()
                if not (incarnation.ended or self.policy.together):
                    await incarnation.wait_ended_or_stuck()
                if not incarnation.ended:
                    unfinished.append(incarnation)
            elif child.terminating:
                child.finish_termination()
            if remaining and len(remaining) % CHILDREN_PER_STEP == 0:
                await checkpoint()
        for incarnation in unfinished:
            await incarnation.wait_ended_or_stuck()
        for incarnation in unfinished:
            if not incarnation.ended:
                own_incarnation.mark_stuck()
                await incarnation.wait_ended()


async def _raise_failed_start(error: BaseException) -> None:
    if isinstance(error, Exception):
        raise error
    # SystemExit or KeyboardInterrupt is already ending the tree, and must be raised only once.
    await checkpoint()
    raise NotRunning("the program is ending") from error
