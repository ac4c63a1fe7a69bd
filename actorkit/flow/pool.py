"""A pool of identical actors that share one mailbox."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import anyio
import attrs

from mailboxes import Overflow
from supervisors import Backoff, RestartBudget
from supervisors.lowlevel import Policy, SupervisorNode, child_path, name_of
from supervisors.utils import check_count

from ..actors import Actor, Parent, check_factory
from ..core import ActorCell, Inbox, Ref, runtime_of, start_child, start_or_adopt, stop_node
from ..durable import cluster_of

A = TypeVar("A", bound=Actor[Any])


class Pool(Generic[A]):
    """Identical actors behind one ref. The next free worker takes the next message.

    Each worker has its own scratchpad and its own restart budget. If a worker exceeds its budget,
    the whole pool fails, and the pool's parent handles that as a crash.

    The workers share one mailbox, and `self.ref` in a worker is the pool's ref. A query is answered
    by a free worker, if there is one. `ref.checkpoints` and `ref.rollback` raise `TypeError`.
    `ref.stop` stops the whole pool. If a worker calls it, that worker's turn is cancelled too.

    Args:
        factory: An actor class, or a function that returns a new actor.
        workers: The number of actors.
        budget: How often each worker may be restarted.
        backoff: The pauses before restarts, or None for no pause.

    Raises:
        TypeError: `factory` is not callable, or `budget` or `backoff` has the wrong type.
        ValueError: `workers` is not a whole number of at least 1.
    """

    def __init__(
        self,
        factory: Callable[[], A],
        *,
        workers: int,
        budget: RestartBudget = RestartBudget(),
        backoff: Backoff | None = Backoff(),
    ) -> None:
        self._stem = f"{name_of(factory)}Pool"
        check_factory(self._stem, factory)
        check_count(f"{self._stem}: workers", workers)
        self._factory = factory
        self._workers = workers
        self._policy = Policy(budget=budget, backoff=backoff, together=True)

    async def start(
        self,
        parent: Parent,
        *,
        name: str | None = None,
        capacity: int = 1024,
        overflow: Overflow = "wait",
    ) -> Ref[A]:
        """Start all the workers. If this fails or is cancelled, no worker is left running.

        Args:
            parent: The system, supervisor or actor that supervises the pool.
            name: The last part of the pool's path. By default a name is generated.
            capacity: The number of messages that the shared mailbox holds.
            overflow: What a send does when the mailbox is full.

        Returns:
            The ref of the whole pool.

        Raises:
            ValueError: An option is invalid, or the name is in use.
            ActorStopped: The parent has stopped.

        An error from a worker's factory or lifespan is raised here.
        """
        supervisor = parent._actorkit_supervisor()
        inbox = Inbox(
            runtime_of(supervisor), child_path(supervisor, name, self._stem), capacity, overflow
        )
        shutdown, startup = supervisor.policy.shutdown, supervisor.policy.startup
        pool = _PoolSupervisor(
            inbox, attrs.evolve(self._policy, shutdown=shutdown, startup=startup)
        )
        if await start_or_adopt(supervisor, pool) is not pool:
            return Ref(inbox.runtime, inbox.path)
        try:
            for number in range(1, self._workers + 1):
                path = f"{inbox.path}/worker-{number}"
                await start_child(
                    pool, ActorCell(inbox, path, self._factory, "permanent", shutdown, startup)
                )
        except BaseException:
            with anyio.CancelScope(shield=True):
                await stop_node(pool)
            raise
        cluster = cluster_of(inbox.runtime)
        if cluster is not None and name is not None and not _is_below_an_actor(supervisor):
            cluster.place_pool(inbox)
            await cluster.settle()
        return Ref(inbox.runtime, inbox.path)


def _is_below_an_actor(node: SupervisorNode) -> bool:
    while node.parent is not None:
        node = node.parent
    return node is not node.tree.root


class _PoolSupervisor(SupervisorNode):
    def __init__(self, inbox: Inbox, policy: Policy) -> None:
        super().__init__(inbox.runtime, inbox.path, policy)
        self._inbox = inbox
        inbox.node, inbox.is_shared = self, True

    def on_terminating(self) -> None:
        super().on_terminating()
        self._inbox.close()

    def on_terminated(self) -> None:
        super().on_terminated()
        self._inbox.unregister()
