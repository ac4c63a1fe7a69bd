"""Reports which nodes are in the cluster, and which node has an actor."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, cast

import attrs

from ..actors import System
from ..codec import Json
from ..core import Ref, Runtime
from ..durable import cluster_of, storage_for
from ..store import Reader, kinds

if TYPE_CHECKING:
    from .node import LocalNode


@attrs.frozen
class Node:
    """One node of a cluster.

    Attributes:
        name: The node's id, which `owner_of` returns too.
        state: `"leaving"` while the node hands over its actors. `"unknown"` if its heartbeat, or
            this node's view of that heartbeat, is older than half its lease.
        host: The name of the node's machine.
        pid: The id of the node's process.
        is_self: Whether this is the system that was passed to `nodes`.
    """

    name: str
    state: Literal["alive", "leaving", "unknown"]
    host: str
    pid: int
    is_self: bool


def nodes(system: System) -> list[Node]:
    """List the nodes of a system's cluster, as the system last saw them. The list may lag.

    Args:
        system: A system that was opened with `cluster=`.

    Returns:
        One `Node` for each node that the system knows, including its own node.

    Raises:
        ValueError: The system is not in a cluster.
    """
    membership = _node_of(system._runtime).placement.membership
    return [
        Node(
            name,
            "unknown" if membership.is_stale(name) else "leaving" if it.leaving else "alive",
            it.host,
            it.pid,
            name == membership.name,
        )
        for name, it in membership.heartbeats.items()
    ]


async def owner_of(ref: Ref[Any]) -> str | None:
    """Read from the store which node has a durable actor. Only that node can commit for it.

    Args:
        ref: A durable actor, or a member of a family.

    Returns:
        The node's name, or None while no node has the actor.

    Raises:
        ValueError: The system is not in a cluster, or the actor is not durable.
        StoreError: The store cannot be read.

    A cancelled call has no effect.
    """
    if (unit := _node_of(ref._runtime).placement.unit_of(ref.path)) is None:
        raise ValueError(f"{ref.path} is not a durable actor or a member, so it has no owner")
    return (await _read_owners(storage_for(ref._runtime, "a cluster").session)).get(unit)


async def add_nodes_of_tasks(reader: Reader, rows: Iterable[Json]) -> None:
    """Name the node of each job and heartbeat in a tree's rows.

    Every node has a task for each of them, but only the owner's task does the work.
    """
    owners = await _read_owners(reader)
    for row in rows:
        if row["kind"] == "task" and row["path"] in owners:
            row["node"] = owners[row["path"]]


async def _read_owners(reader: Reader) -> dict[str, str]:
    """Return the name of the node that has each unit. A unit that no node has is left out."""
    records = await reader.read(kinds.CLUSTER, [kinds.BEAT, kinds.UNIT])
    lives = {it.key: kinds.parse(it)["life"] for it in records if it.kind == kinds.BEAT}
    units = {it.key: kinds.parse(it) for it in records if it.kind == kinds.UNIT}
    return {
        unit: it["node"]
        for unit, it in units.items()
        if it.get("node") in lives and lives[it["node"]] == it["life"]
    }


def _node_of(runtime: Runtime) -> LocalNode:
    if (node := cluster_of(runtime)) is None:
        raise ValueError('this system is in no cluster: write open_system(cluster="nats://...")')
    return cast("LocalNode", node)
