"""Who is in the cluster, and who has what."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, cast

import attrs

from ..actors import System
from ..core import Ref, Runtime
from ..durable import cluster_of, storage_for
from ..store import kinds

if TYPE_CHECKING:
    from .node import OwnNode


@attrs.frozen
class Node:
    """It is `unknown` when it, or this node's view of it, is older than half its lease."""

    name: str
    state: Literal["alive", "leaving", "unknown"]
    host: str
    pid: int
    is_self: bool


def nodes(system: System) -> list[Node]:
    """As last seen, which may lag."""
    membership = _node_of(system._runtime).placement.membership
    return [
        Node(
            name,
            "unknown" if membership.is_stale(name) else "leaving" if it["leaving"] else "alive",
            it["host"],
            it["pid"],
            name == membership.name,
        )
        for name, it in membership.beats.items()
    ]


async def owner_of(ref: Ref[Any]) -> str | None:
    """The name of the one node that can commit for a durable actor, as the store has it now.

    None while no node can.
    """
    if (unit := _node_of(ref._runtime).placement.unit_of(ref.path)) is None:
        raise ValueError(f"{ref.path} is not a durable actor or a member, so it has no owner")
    records = await storage_for(ref._runtime, "a cluster").session.read(
        kinds.CLUSTER, [kinds.BEAT, kinds.UNIT]
    )
    found = {(it.kind, it.key): kinds.parse(it) for it in records}
    tenure = found.get((kinds.UNIT, unit), {})
    beat = found.get((kinds.BEAT, tenure.get("node", "")))
    return tenure["node"] if beat is not None and beat["life"] == tenure["life"] else None


def _node_of(runtime: Runtime) -> OwnNode:
    if cluster_of(runtime) is None:
        raise ValueError('this system is in no cluster: write open_system(cluster="nats://...")')
    return cast("OwnNode", cluster_of(runtime))
