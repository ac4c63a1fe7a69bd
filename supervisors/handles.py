"""What users hold: the block, its supervisors and their children."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from random import Random
from typing import Any

from anyio.lowlevel import checkpoint

from .node import Node, TaskFunction, TaskNode, child_path
from .policy import Backoff, Exhausted, Policy, Restart, RestartBudget, Strategy
from .supervisor_node import SupervisorNode
from .tree import Tree
from .utils import safe_logger

_logger = safe_logger("supervisors")


class Child:
    """A supervised task, across its restarts."""

    def __init__(self, node: Node) -> None:
        self._node = node

    @property
    def path(self) -> str:
        return self._node.path

    @property
    def restarts(self) -> int:
        return self._node.restarts

    @property
    def value(self) -> Any:
        """What the task last passed to `task_status.started`."""
        return self._node.value

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.path or '(root)'}>"

    async def stop(self) -> None:
        """Stop it for good, and wait for its clean-up. A cancellation ends only the wait."""
        self._node.begin_stop()
        await checkpoint()
        await self._node.wait_terminated()

    async def join(self) -> None:
        """Wait until it has ended and will not be restarted."""
        await checkpoint()
        await self._node.wait_terminated()


class Supervisor(Child):
    """Starts, stops and restarts its children within a budget."""

    _node: SupervisorNode

    async def start(
        self,
        function: TaskFunction,
        *,
        name: str | None = None,
        restart: Restart = "transient",
        shutdown: float | None = None,
        startup: float | None = None,
    ) -> Child:
        """Run `function` as a child, and return once it is ready.

        If it takes `task_status`, it is ready when it calls `task_status.started()`. A start
        that fails or is cancelled leaves nothing behind.
        """
        child = TaskNode(self._node, function, name, restart, shutdown, startup)
        await checkpoint()
        await self._node.add(child)
        return Child(child)

    async def supervisor(
        self,
        name: str,
        *,
        strategy: Strategy = "one_for_one",
        budget: RestartBudget = RestartBudget(),
        backoff: Backoff | None = Backoff(),
        exhausted: Exhausted = "escalate",
        shutdown: float | None = None,
        startup: float | None = None,
    ) -> "Supervisor":
        """Start a supervisor as a child."""
        policy = self._node.policy.for_subtree(
            shutdown,
            startup,
            strategy=strategy,
            budget=budget,
            backoff=backoff,
            exhausted=exhausted,
        )
        branch = SupervisorNode(self._node.tree, child_path(self._node, name, "supervisor"), policy)
        await checkpoint()
        await self._node.add(branch)
        return Supervisor(branch)

    async def join(self) -> None:
        """Wait until no task is left below this supervisor."""
        await self._node.join()


def open_supervisor(
    *,
    strategy: Strategy = "one_for_one",
    budget: RestartBudget = RestartBudget(),
    backoff: Backoff | None = Backoff(),
    exhausted: Exhausted = "escalate",
    shutdown: float = 5,
    startup: float = 30,
) -> AbstractAsyncContextManager[Supervisor]:
    """Open a supervision tree. Leaving the block stops the children, in reverse order.

    A spent budget cancels the block and raises `GaveUp` from it. A lone error leaves the block
    as itself, never inside an exception group.
    """
    return _open(Policy(strategy, budget, backoff, exhausted, shutdown, startup))


@asynccontextmanager
async def _open(policy: Policy) -> AsyncIterator[Supervisor]:
    tree = Tree(policy, _logger, Random())
    async with tree.open():
        yield Supervisor(tree.root)
