"""Connects a store to a system, and starts durable actors and families."""

from __future__ import annotations

from mailboxes import Overflow
from supervisors.lowlevel import Restart, SupervisorNode

from ..core import ActorCell, Factory, Runtime, router_of, start_or_adopt
from ..journal import JournalRoute, current_journal
from ..store import Retention, StoreSession
from .cell import DurableActorCell
from .dead_letters import DeadLetterStore
from .external_requests import ExternalRequests
from .family import Families, FamilySupervisor
from .inbox import DurableInbox
from .shard_count import agree_on_shards
from .storage import Storage


async def open_storage(
    runtime: Runtime, session: StoreSession, retention: Retention, *, is_shared: bool
) -> Storage:
    """Connect a store to a system that has not started. `is_shared` is true in a cluster."""
    storage, router = Storage(runtime, session, retention, is_shared), router_of(runtime)
    await storage.open()
    runtime.plugins.append(storage)
    await runtime.service(DeadLetterStore).load()
    await (requests := runtime.service(ExternalRequests)).read_new()
    runtime.plugins.append(requests)
    runtime.drainables.append(requests)
    runtime.direct_refs = False
    router.activator, router.route_of_turn = runtime.service(Families), _journal_route
    return storage


def _journal_route() -> JournalRoute | None:
    return None if (journal := current_journal()) is None else JournalRoute(journal)


async def spawn_durable(
    storage: Storage,
    parent: SupervisorNode,
    path: str,
    factory: Factory,
    capacity: int,
    overflow: Overflow,
    rules: tuple[Restart, float, float],
) -> None:
    """`rules` are the child's `restart`, `shutdown` and `startup` options."""

    def new_cell() -> ActorCell:
        family = storage.runtime.service(Families).above(path)
        inbox = DurableInbox(storage, path, capacity, overflow, family_above=family)
        return DurableActorCell(inbox, factory, *rules)

    cell = new_cell()  # This checks the options, even if another node is to run the actor.
    if storage.cluster is None or storage.cluster.is_placed(parent.path):
        await start_or_adopt(parent, cell)
    else:
        await storage.cluster.place_actor(parent, path, new_cell)


async def start_family(
    storage: Storage,
    parent: SupervisorNode,
    path: str,
    factory: Factory,
    awake: int,
    idle: float,
    capacity: int,
    shards: int | None = None,
) -> int:
    """Return the family's number of shards."""
    count = await agree_on_shards(storage, path, shards)
    family = FamilySupervisor(storage, path, factory, awake, idle, capacity, count)
    await start_or_adopt(parent, family)
    if storage.cluster is not None:
        await storage.cluster.settle()
    return count
