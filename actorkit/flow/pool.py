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
    """Identical actors behind one ref: the next free worker takes the next message.

    Each worker has its own scratchpad and its own restart budget. One that spends it takes the
    pool down, as a crash to the pool's parent.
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
        """Start all the workers under `parent`. If this fails or is cancelled, none is left."""
        above = parent._supervisor_node()
        inbox = Inbox(runtime_of(above), child_path(above, name, self._stem), capacity, overflow)
        shutdown, startup = above.policy.shutdown, above.policy.startup
        pool = _PoolBranch(inbox, attrs.evolve(self._policy, shutdown=shutdown, startup=startup))
        if await start_or_adopt(above, pool) is not pool:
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
        cluster, is_an_actors = cluster_of(inbox.runtime), _is_below_an_actor(above)
        if cluster is not None and name is not None and not is_an_actors:
            cluster.place_pool(inbox)
            await cluster.settle()
        return Ref(inbox.runtime, inbox.path)


def _is_below_an_actor(branch: SupervisorNode) -> bool:
    while branch.parent is not None:
        branch = branch.parent
    return branch is not branch.tree.root


class _PoolBranch(SupervisorNode):
    def __init__(self, inbox: Inbox, policy: Policy) -> None:
        super().__init__(inbox.runtime, inbox.path, policy)
        self._inbox = inbox
        inbox.node = self

    def on_terminating(self) -> None:
        super().on_terminating()
        self._inbox.close()

    def on_terminated(self) -> None:
        super().on_terminated()
        self._inbox.unregister()
