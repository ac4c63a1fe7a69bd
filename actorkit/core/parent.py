"""What the system, a supervisor and an actor have in common: they start children."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import supervisors
from mailboxes.mailbox import Overflow
from supervisors.branch import Branch
from supervisors.errors import NotRunning
from supervisors.node import Node, TaskFunction, limits, name_of, place
from supervisors.policy import Backoff, Exhausted, Restart, RestartBudget, Strategy

from ..base import ActorStopped
from . import supervised
from .cell import Cell
from .inbox import Inbox
from .message import current_effect_log, current_turn
from .ref import Ref
from .supervised import Task, runtime_of

if TYPE_CHECKING:
    from .actor import Actor

A = TypeVar("A", bound="Actor[Any]")
N = TypeVar("N", bound=Node)


class Parent:
    """The system, a supervisor or an actor."""

    def _children_branch(self) -> Branch:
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
        parent = self._children_branch()
        runtime, path = runtime_of(parent), place(parent, name, name_of(factory))
        check_factory(path, factory)
        rules = (restart, *limits(parent, path, restart, shutdown, startup))
        if not durable:
            inbox = Inbox(runtime, path, capacity, overflow)
            await start_or_adopt(parent, Cell(inbox, path, factory, *rules))
        elif name is None:
            raise ValueError(f"a durable {name_of(factory)} needs a name, to find its state by")
        else:
            durability = runtime.durability_for(f"{path}: durable=True")
            await durability.spawn(parent, path, factory, capacity, overflow, rules)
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
        parent = self._children_branch()
        policy = parent.policy.for_branch(
            shutdown,
            startup,
            strategy=strategy,
            budget=budget,
            backoff=backoff,
            exhausted=exhausted,
        )
        branch = Branch(parent.tree, place(parent, name, "supervisor"), policy)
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
        parent = self._children_branch()
        task = Task(parent, function, name, restart, shutdown, startup)
        return Child(await start_or_adopt(parent, task))


def check_factory(path: str, factory: object) -> None:
    if not callable(factory):
        cls = type(factory).__name__
        raise TypeError(
            f"{path}: a restart needs a new instance, so pass a class or a function:"
            f" {cls} or partial({cls}, ...), not {factory!r}"
        )


async def start_or_adopt(parent: Branch, node: N) -> N:
    """A durable turn that runs again may find the child that it started the first time."""
    if (log := current_effect_log()) is not None and log.did_before(f"start {node.path}"):
        earlier = parent.children.get(node.name)
        if isinstance(earlier, type(node)) and not earlier.leaving:
            return earlier
    await start_child(parent, node)
    return node


async def start_child(parent: Branch, node: Node) -> None:
    runtime = runtime_of(parent)
    runtime.sent += 1  # Like a tell, a start yields only once in a burst.
    if runtime.sent >= runtime.yield_at:
        await runtime.end_burst()
    if current_turn.get() is not None:
        node.context.run(current_turn.set, None)  # A child is not part of the turn that starts it.
    try:
        await supervised.start(parent, node)
    except NotRunning as error:
        raise ActorStopped(str(error), node.path) from None


class Child(supervisors.Child):
    """A supervised task, across its restarts."""

    async def stop(self) -> None:
        """Stop it for good, and wait for its clean-up. A cancellation ends only the wait."""
        await supervised.stop(self._node)

    async def join(self) -> None:
        """Wait until the task has ended for good; for a supervisor, until all below it have."""
        await supervised.join(self._node)


class Supervisor(Child, Parent):
    """Starts, stops and restarts its children within a budget."""

    _node: Branch

    def _children_branch(self) -> Branch:
        return self._node
