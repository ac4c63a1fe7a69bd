"""Restarting a child, or a group, within its budget."""

from __future__ import annotations

from contextlib import nullcontext
from typing import TYPE_CHECKING

import anyio

from .errors import GaveUp
from .incarnation import Incarnation
from .node import Node
from .policy import backoff_seconds
from .restart_history import History

if TYPE_CHECKING:
    from .supervisor_node import SupervisorNode


class Recovery:
    """The restarts that share one budget: a child's under `one_for_one`, else the group's."""

    def __init__(self, branch: SupervisorNode) -> None:
        self._branch = branch
        self._alone = branch.policy.strategy == "one_for_one"
        self._history = History(branch.policy.budget)
        self._scope: anyio.CancelScope | None = None
        self._members: list[Node] = []
        self._unpaid: tuple[Node, BaseException | None] | None = None
        self._disturbed = False
        self._cancelled = False
        self._revived: set[Node] = set()

    def begin(self, child: Node, incarnation: Incarnation) -> None:
        self._disturbed = True
        if self._scope is None:
            self._history.went_down(min(incarnation.work_ended_at, anyio.current_time()))
            self._unpaid = (child, incarnation.error)
            self._members = [child]
            self._scope = anyio.CancelScope()
            self._branch.tree.start_soon(self._run)
        elif child in self._revived and self._unpaid is None:
            # A sibling's death is absorbed, but not for ever: this one has been back already.
            self._unpaid = (child, incarnation.error)

    def cancel(self) -> None:
        # The scope is not enough: a task that has been woken runs on to its next await, and by
        # then the supervisor may have been restarted, with a recovery of its own.
        self._cancelled = True
        if self._scope is not None:
            self._scope.cancel()

    def will_stop(self, child: Node) -> bool:
        is_due = self._disturbed or child not in self._revived
        return self._scope is not None and is_due and child in self._affected()

    async def _run(self) -> None:
        assert self._scope is not None
        with self._scope:
            async with nullcontext() if self._alone else self._branch.one_at_a_time():
                while self._affected():
                    await self._restart_once()
        self._history.came_up(anyio.current_time())
        self._scope = self._unpaid = None
        self._revived.clear()

    async def _restart_once(self) -> None:
        pause = self._pay()
        await self._stop_affected()
        await anyio.sleep(pause)
        await self._stop_affected()
        self._disturbed = False
        for child in self._affected():
            if self._disturbed or self._cancelled:
                return
            if child.terminating:
                continue
            self._revived.add(child)
            error = await child.start_incarnation()
            if error is not None and not child.terminating:
                if child.incarnation is not None:
                    await child.incarnation.wait_ended()
                self._unpaid = self._unpaid or (child, error)
                return

    def _pay(self) -> float:
        """Charge the budget for the last failure, or give up. Returns the pause to make."""
        if self._unpaid is None:
            return 0
        (child, crash), self._unpaid = self._unpaid, None
        if not self._history.charge(crash):
            self._give_up(child, crash)
            return 0
        if len(self._history) == 1:
            return 0
        branch = self._branch
        return backoff_seconds(branch.policy.backoff, len(self._history) - 2, branch.tree.random)

    def _give_up(self, child: Node, crash: BaseException | None) -> None:
        branch, budget = self._branch, self._branch.policy.budget
        error = GaveUp(
            f"gave up on {child.path} after {budget.restarts} restarts within {budget.within:g} s:"
            f" {'it keeps returning' if crash is None else repr(crash)}",
            child.path,
            self._history.crashes() + ([] if crash is None else [crash]),
        )
        error.__cause__ = crash
        branch.tree.report("give_up", child, error)
        if branch.policy.exhausted == "stop":
            child.finish_termination()
        else:
            branch.give_up(error, self._history.downtime(anyio.current_time()))

    def _affected(self) -> list[Node]:
        """The children to restart, in order, judging by which are down at this moment."""
        if self._cancelled:
            return []
        members = self._members if self._alone else self._branch.children.values()
        kept = [child for child in members if child.has_started and not child.terminated]
        for index, child in enumerate(kept):
            if child.incarnation is None:
                return kept if self._branch.policy.strategy == "one_for_all" else kept[index:]
        return []

    async def _stop_affected(self) -> None:
        # More children may die meanwhile, which under rest_for_one widens the restart.
        while running := [child for child in self._affected() if child.incarnation is not None]:
            for child in reversed(running):
                if (incarnation := child.incarnation) is not None and not self._cancelled:
                    if child.restart == "temporary":
                        child.mark_terminating()
                    incarnation.request_stop()
                    await incarnation.enforce_shutdown()
                    await incarnation.wait_ended()
