"""Restarting a child, or a group of children, within a restart budget."""

from __future__ import annotations

from contextlib import nullcontext
from typing import TYPE_CHECKING

import anyio
from anyio.lowlevel import checkpoint

from .errors import GaveUp
from .incarnation import Incarnation
from .node import CHILDREN_PER_STEP, Node
from .policy import backoff_seconds
from .restart_history import RestartHistory

if TYPE_CHECKING:
    from .supervisor_node import SupervisorNode


class Restarter:
    """Carries out the restarts that share one budget.

    Under `one_for_one` each child has its own restarter. Otherwise all the children share one.
    """

    def __init__(self, supervisor: SupervisorNode) -> None:
        self._supervisor = supervisor
        self._is_one_for_one = supervisor.policy.strategy == "one_for_one"
        self._history = RestartHistory(supervisor.policy.budget)
        self._scope: anyio.CancelScope | None = None
        self._members: list[Node] = []
        self._uncounted_failure: tuple[Node, BaseException | None] | None = None
        self._has_new_exit = False
        """A child has exited since the restarter last stopped the affected children."""
        self._cancelled = False
        self._restarted: set[Node] = set()

    def begin(self, child: Node, incarnation: Incarnation) -> None:
        self._has_new_exit = True
        if self._scope is None:
            self._history.went_down(min(incarnation.work_ended_at, anyio.current_time()))
            self._uncounted_failure = (child, incarnation.error)
            self._members = [child]
            self._scope = anyio.CancelScope()
            self._supervisor.running_restarters[self] = None
            self._supervisor.tree.start_soon(self._run)
        elif child in self._restarted and self._uncounted_failure is None:
            # A crash during a group restart counts only if that child was already restarted.
            self._uncounted_failure = (child, incarnation.error)

    def cancel(self) -> None:
        # Cancelling the scope is not enough. A task that has been woken runs until its next await,
        # and by then the supervisor may have been restarted and have a new restarter.
        self._cancelled = True
        if self._scope is not None:
            self._scope.cancel()

    def will_stop(self, child: Node) -> bool:
        is_due = self._has_new_exit or child not in self._restarted
        return self._scope is not None and is_due and child in self._affected()

    async def _run(self) -> None:
        assert self._scope is not None
        with self._scope:
            async with nullcontext() if self._is_one_for_one else self._supervisor.one_at_a_time():
                while self._affected():
                    await self._restart_once()
        self._history.came_up(anyio.current_time())
        self._scope = self._uncounted_failure = None
        self._restarted.clear()
        del self._supervisor.running_restarters[self]

    async def _restart_once(self) -> None:
        pause = self._count_failure()
        await self._stop_affected()
        await anyio.sleep(pause)
        await self._stop_affected()
        self._has_new_exit = False
        for count, child in enumerate(self._affected(), 1):
            if count % CHILDREN_PER_STEP == 0:
                await checkpoint()
            if self._has_new_exit or self._cancelled:
                return
            if child.terminating:
                continue
            self._restarted.add(child)
            error = await child.start_incarnation()
            if error is not None and not child.terminating:
                if child.incarnation is not None:
                    await child.incarnation.wait_ended()
                self._uncounted_failure = self._uncounted_failure or (child, error)
                return

    def _count_failure(self) -> float:
        """Count the last failure against the budget, or give up. Return the seconds to wait."""
        if self._uncounted_failure is None:
            return 0
        (child, crash), self._uncounted_failure = self._uncounted_failure, None
        if not self._history.try_restart(crash):
            self._give_up(child, crash)
            return 0
        if len(self._history) == 1:
            return 0
        backoff, random = self._supervisor.policy.backoff, self._supervisor.tree.random
        return backoff_seconds(backoff, len(self._history) - 2, random)

    def _give_up(self, child: Node, crash: BaseException | None) -> None:
        supervisor, budget = self._supervisor, self._supervisor.policy.budget
        error = GaveUp(
            f"gave up on {child.path} after {budget.restarts} restarts within {budget.within:g} s:"
            f" {'it keeps returning' if crash is None else repr(crash)}",
            child.path,
            self._history.crashes() + ([] if crash is None else [crash]),
        )
        error.__cause__ = crash
        supervisor.tree.report("give_up", child, error)
        if supervisor.policy.exhausted == "stop":
            child.finish_termination()
        else:
            supervisor.give_up(error, self._history.downtime(anyio.current_time()))

    def _affected(self) -> list[Node]:
        """Return the children to restart, in order, given which are down at this moment."""
        if self._cancelled:
            return []
        members = self._members if self._is_one_for_one else self._supervisor.children.values()
        kept = [child for child in members if child.has_started and not child.terminated]
        for index, child in enumerate(kept):
            if child.incarnation is None:
                return kept if self._supervisor.policy.strategy == "one_for_all" else kept[index:]
        return []

    async def _stop_affected(self) -> None:
        # More children may exit meanwhile. Under rest_for_one, that can add to the affected ones.
        while running := [child for child in self._affected() if child.incarnation is not None]:
            for count, child in enumerate(reversed(running), 1):
                if count % CHILDREN_PER_STEP == 0:
                    await checkpoint()
                if (incarnation := child.incarnation) is not None and not self._cancelled:
                    if child.restart == "temporary":
                        child.mark_terminating()
                    incarnation.request_stop()
                    await incarnation.wait_ended()
