"""The public interface: `open_supervisor`, and the handles of supervisors and their children."""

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
    """A handle to a supervised task. It stays valid when the task is restarted."""

    def __init__(self, node: Node) -> None:
        self._node = node

    @property
    def path(self) -> str:
        """The names of its ancestors and its own name, joined with slashes."""
        return self._node.path

    @property
    def restarts(self) -> int:
        """How many times it has been restarted."""
        return self._node.restarts

    @property
    def value(self) -> Any:
        """What the task last passed to `task_status.started`."""
        return self._node.value

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.path or '(root)'}>"

    async def stop(self) -> None:
        """Stop the child permanently, and wait for its clean-up.

        If this call is cancelled, the child still stops.
        """
        self._node.begin_stop()
        await checkpoint()
        await self._node.wait_terminated()

    async def join(self) -> None:
        """Wait until the child has ended and will not be restarted.

        The child's error is not raised here. Cancelling this call ends only the wait.
        """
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

        Args:
            function: An async function that needs no arguments. If it has a parameter named
                `task_status`, it is ready when it calls `task_status.started()`.
            name: The child's name. By default, one is generated from the function's name.
            restart: Whether the child is restarted after any exit (`"permanent"`), after a crash
                (`"transient"`) or never (`"temporary"`).
            shutdown: Seconds allowed for its clean-up. The default is the supervisor's.
            startup: Seconds allowed for it to become ready. The default is the supervisor's.

        Returns:
            A handle to the child.

        Raises:
            ValueError: An option is invalid, or the name is in use.
            TypeError: `function` is not an async function, or needs arguments.
            TimeoutError: The child was not ready within `startup` seconds.
            RuntimeError: The supervisor has stopped, or the child ended before it was ready.

        An error that the child raises before it is ready is raised here. If the start fails or is
        cancelled, the supervisor does not keep the child.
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
        """Start a supervisor as a child of this supervisor.

        Args:
            name: The last part of the supervisor's path.
            strategy: Which children restart when one exits: that child (`"one_for_one"`), all of
                them (`"one_for_all"`), or that child and the later children (`"rest_for_one"`).
            budget: How many restarts are allowed before the supervisor gives up.
            backoff: The waits between restarts, or None to restart at once.
            exhausted: Whether giving up crashes the supervisor with `GaveUp` (`"escalate"`) or
                stops only the failing child (`"stop"`).
            shutdown: Seconds allowed for each child's clean-up. The default is the parent's.
            startup: Seconds allowed for each child to become ready. The default is the parent's.

        Returns:
            The new supervisor.

        Raises:
            ValueError: An option is invalid, or the name is in use.
            TypeError: `budget` or `backoff` has the wrong type.
            RuntimeError: This supervisor has stopped.

        If the call is cancelled, no supervisor is left behind.
        """
        policy = self._node.policy.for_subtree(
            shutdown,
            startup,
            strategy=strategy,
            budget=budget,
            backoff=backoff,
            exhausted=exhausted,
        )
        node = SupervisorNode(self._node.tree, child_path(self._node, name, "supervisor"), policy)
        await checkpoint()
        await self._node.add(node)
        return Supervisor(node)

    async def join(self) -> None:
        """Wait until no task is left below this supervisor. Cancelling ends only the wait."""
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

    Args:
        strategy: Which children restart when one exits: that child (`"one_for_one"`), all of them
            (`"one_for_all"`), or that child and those started after it (`"rest_for_one"`).
        budget: How many restarts are allowed before the supervisor gives up.
        backoff: The waits between restarts, or None to restart at once.
        exhausted: Whether giving up raises `GaveUp` (`"escalate"`) or stops only the failing
            child (`"stop"`).
        shutdown: The default number of seconds allowed for a child's clean-up.
        startup: The default number of seconds allowed for a child to become ready.

    Returns:
        An async context manager that gives the root `Supervisor`.

    Raises:
        GaveUp: The restart budget was exhausted. The body of the block is cancelled first.

    If the block is cancelled, the children still stop in order, and none outlives the block.
    A single error leaves the block as itself, never inside an exception group.
    """
    return _open(Policy(strategy, budget, backoff, exhausted, shutdown, startup))


@asynccontextmanager
async def _open(policy: Policy) -> AsyncIterator[Supervisor]:
    tree = Tree(policy, _logger, Random())
    async with tree.open():
        yield Supervisor(tree.root)
