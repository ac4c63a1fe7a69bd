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
    """Something that can start children: the system, a supervisor or an actor."""

    def _actorkit_supervisor(self) -> SupervisorNode:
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

        Args:
            factory: The actor's class, or a function that returns a new instance. It is called
                again for each restart.
            name: The last part of the actor's path. By default, one is generated. A name is
                printable text without `/` that does not end in `~` and digits.
            restart: Whether the actor is restarted after any exit (`"permanent"`), after a crash
                (`"transient"`) or never (`"temporary"`).
            capacity: How many messages the mailbox holds.
            overflow: What happens when the mailbox is full. The sender waits (`"wait"`) or gets
                `MailboxFull` (`"reject"`), or a message of the lowest priority is dropped
                (`"drop_oldest"`, `"drop_newest"`).
            durable: Whether the actor's state and messages are kept in the store. A durable actor
                needs a name, and continues from what the store holds for its path.
            shutdown: Seconds allowed for its clean-up. The default is the parent's.
            startup: Seconds allowed for entering its lifespan. The default is the parent's.

        Returns:
            A ref to the actor.

        Raises:
            ValueError: An option is invalid, or the name is in use.
            TypeError: `factory` is not callable, or does not return a new `Actor`.
            ActorStopped: The parent has stopped.
            TimeoutError: The lifespan was not entered within `startup` seconds.

        An error from the factory or the lifespan is raised here. A spawn that fails or is cancelled
        leaves no actor behind.
        """
        parent = self._actorkit_supervisor()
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
        """Start a supervisor as a child.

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
            The new supervisor, which can start children of its own.

        Raises:
            ValueError: An option is invalid, or the name is in use.
            TypeError: `budget` or `backoff` has the wrong type.
            ActorStopped: The parent has stopped.

        If the call is cancelled, no supervisor is left behind.
        """
        parent = self._actorkit_supervisor()
        policy = parent.policy.for_subtree(
            shutdown,
            startup,
            strategy=strategy,
            budget=budget,
            backoff=backoff,
            exhausted=exhausted,
        )
        node = SupervisorNode(parent.tree, child_path(parent, name, "supervisor"), policy)
        return Supervisor(await start_or_adopt(parent, node))

    async def start(
        self,
        function: TaskFunction,
        *,
        name: str | None = None,
        restart: Restart = "transient",
        shutdown: float | None = None,
        startup: float | None = None,
    ) -> Child:
        """Run an async function as a supervised task, and return once the task is ready.

        Args:
            function: An async function that needs no arguments. If it has a parameter named
                `task_status`, it is ready when it calls `task_status.started()`.
            name: The last part of the task's path. By default, one is generated.
            restart: Whether the task is restarted after any exit (`"permanent"`), after a crash
                (`"transient"`) or never (`"temporary"`).
            shutdown: Seconds allowed for its clean-up. The default is the parent's.
            startup: Seconds allowed for it to become ready. The default is the parent's.

        Returns:
            A handle with the members of `supervisors.Child`.

        Raises:
            ValueError: An option is invalid, or the name is in use.
            TypeError: `function` is not an async function, or needs arguments.
            TimeoutError: The task was not ready within `startup` seconds.
            ActorStopped: The parent has stopped.

        An error that the task raises before it is ready is raised here. A start that fails or is
        cancelled leaves no task behind.
        """
        parent = self._actorkit_supervisor()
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
    """A handle to a supervised task. Deadlock detection follows its `stop` and `join`."""

    async def stop(self) -> None:
        """Stop the child permanently, and wait for its clean-up.

        Raises:
            Deadlock: The child's clean-up is waiting, directly or not, for the caller.

        If this call is cancelled, the child still stops.
        """
        await stop_node(self._node)

    async def join(self) -> None:
        """Wait until the task has ended permanently, or until a supervisor has no task left.

        Raises:
            Deadlock: The child is waiting, directly or not, for the caller.

        Cancelling this call ends only the wait.
        """
        await join_node(self._node)


class Supervisor(Child, Parent):
    """Starts, stops and restarts its children within a budget. `Parent.supervisor` makes one."""

    _node: SupervisorNode

    def _actorkit_supervisor(self) -> SupervisorNode:
        return self._node
