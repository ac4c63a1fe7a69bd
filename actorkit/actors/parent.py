"""What the system, a supervisor and an actor have in common: they start children."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import supervisors
from mailboxes import Overflow
from supervisors import Backoff, RestartBudget
from supervisors.lowlevel import (
    Exhausted,
    Restart,
    Strategy,
    SupervisorNode,
    TaskFunction,
    child_path,
    child_time_limits,
    name_of,
)

from ..core import (
    ActorCell,
    Inbox,
    Ref,
    SupervisedTask,
    join_node,
    runtime_of,
    start_or_adopt,
    stop_node,
)
from ..durable import spawn_durable, storage_for

if TYPE_CHECKING:
    from .actor import Actor

A = TypeVar("A", bound="Actor[Any]")


class Parent:
    """The system, a supervisor or an actor."""

    def _supervisor_node(self) -> SupervisorNode:
        raise NotImplementedError

    async def spawn(
        self,
        factory: Callable[[], A],
        *,
        name: str | None = None,
        restart: Restart = "transient",
        capacity: int = 1024,
        overflow: Overflow = "wait",
        durable: bool = False,
        shutdown: float | None = None,
        startup: float | None = None,
    ) -> Ref[A]:
        """Start an actor, and return once its lifespan has been entered.

        `factory` is called again for each restart. A spawn that fails or is cancelled leaves
        nothing behind. A `durable` actor carries on from what the store holds for its path.
        """
        parent = self._supervisor_node()
        runtime, path = runtime_of(parent), child_path(parent, name, name_of(factory))
        check_factory(path, factory)
        rules = (restart, *child_time_limits(parent, path, restart, shutdown, startup))
        if not durable:
            inbox = Inbox(runtime, path, capacity, overflow)
            await start_or_adopt(parent, ActorCell(inbox, path, factory, *rules))
        elif name is None:
            raise ValueError(f"a durable {name_of(factory)} needs a name, to find its state by")
        else:
            storage = storage_for(runtime, f"{path}: durable=True")
            await spawn_durable(storage, parent, path, factory, capacity, overflow, rules)
        return Ref(runtime, path)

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
    ) -> Supervisor:
        """Start a supervisor, whose children share its strategy."""
        parent = self._supervisor_node()
        policy = parent.policy.for_subtree(
            shutdown,
            startup,
            strategy=strategy,
            budget=budget,
            backoff=backoff,
            exhausted=exhausted,
        )
        branch = SupervisorNode(parent.tree, child_path(parent, name, "supervisor"), policy)
        return Supervisor(await start_or_adopt(parent, branch))

    async def start(
        self,
        function: TaskFunction,
        *,
        name: str | None = None,
        restart: Restart = "transient",
        shutdown: float | None = None,
        startup: float | None = None,
    ) -> Child:
        """Run an async function as a supervised task, and return once it is ready."""
        parent = self._supervisor_node()
        task = SupervisedTask(parent, function, name, restart, shutdown, startup)
        return Child(await start_or_adopt(parent, task))


def check_factory(path: str, factory: object) -> None:
    if not callable(factory):
        cls = type(factory).__name__
        raise TypeError(
            f"{path}: a restart needs a new instance, so pass a class or a function:"
            f" {cls} or partial({cls}, ...), not {factory!r}"
        )


class Child(supervisors.Child):
    """A supervised task, across its restarts."""

    async def stop(self) -> None:
        """Stop it for good, and wait for its clean-up. A cancellation ends only the wait."""
        await stop_node(self._node)

    async def join(self) -> None:
        """Wait until the task has ended for good; for a supervisor, until all below it have."""
        await join_node(self._node)


class Supervisor(Child, Parent):
    """Starts, stops and restarts its children within a budget."""

    _node: SupervisorNode

    def _supervisor_node(self) -> SupervisorNode:
        return self._node
