"""`Cluster`, the settings with which a system joins a cluster."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from supervisors.utils import check_seconds

from ..base import stored_as
from ..store import address_of

_SCHEMES = ("nats://", "tls://", "ws://", "wss://")
_SHORTEST_LEASE = 1
_RESERVED_OPTIONS = {
    "error_cb",
    "disconnected_cb",
    "reconnected_cb",
    "closed_cb",
    "max_reconnect_attempts",
}


@stored_as("actorkit.cluster.settings.ClusterError")
class ClusterError(ConnectionError):
    """NATS cannot be reached, or refuses the connection, when the system opens.

    A credentials file that is missing or malformed also causes this error. An outage that begins
    later does not, because the node reconnects by itself.
    """


class Cluster:
    """The settings with which a system joins its cluster.

    Passing a NATS URL as `open_system(cluster=...)` creates one with the defaults.

    **Shared actors.** A durable actor, a job or a heartbeat runs on one node. A node that stands by
    lists it as `NAME (placement)` in its tree. `ref.stop()` stops an actor for all nodes. After the
    `stop()` of a job or a heartbeat, another node takes it over. `ref.checkpoints()` and
    `job.retry()` work only on the node that runs the actor or the job. `erase`, `purge` and
    `family.keys()` work on any node. The trace lists the runs of the newest node first.

    **Messages.** A tell or a signal for another node is stored before the call returns, in the
    sending turn's transaction. About 10,000 of them may wait for one actor. A message of over
    256 KiB is sent through the store instead of NATS.

    **Pools, topics and guards.** A named `Pool` deduplicates message ids only within a node, and
    accepts no signals. The subscribers of a named `Topic` that the publisher's node knows receive
    an event as they would a `tell`. A named guard costs one or two commits for each call, and its
    priorities apply only within a node.

    **Deadlocks.** If asks and streams form a cycle across nodes, one of them raises `Deadlock`
    within a second. A cycle is not detected if it leads through a pool, a `race`, a semaphore slot
    on another node or a full queue of tells for another node, or while NATS is down. Such a cycle
    ends only through a timeout. While a turn waits for a signal, the timeouts of its askers on
    other nodes are paused too.

    **Trust.** Any client that can publish under `actorkit.>` is trusted as a node. It can call the
    declared handlers of shared actors and pools, with arguments that are checked against their
    types. It can also interrupt, stop, erase and purge those actors, and a purge deletes any
    sessions that it names. A message that is malformed, or larger than 256 KiB, becomes a dead
    letter when it arrives through NATS. At most 100 such dead letters are made in a minute.
    Credentials never appear in a log or an error.

    Args:
        servers: The URLs of the NATS servers, in a list or separated by commas. A URL begins with
            `nats://`, `tls://`, `ws://` or `wss://`.
        lease: A node that is silent for this many seconds loses its actors. At least 1. Each
            commit checks the lease's fencing number, so a node that has lost its lease can commit
            nothing.
        **options: Arguments of `nats.connect`, such as `tls`. For a server that authenticates with
            JWTs, pass the path of the credentials file as `user_credentials`.

    Raises:
        ValueError: A URL is not a NATS URL, or the lease is out of range.
        TypeError: An option is one that actorkit sets itself, to reconnect or to log.
    """

    def __init__(self, servers: str | Sequence[str], *, lease: float = 10, **options: Any) -> None:
        urls = servers.split(",") if isinstance(servers, str) else servers
        is_list_of_texts = (
            isinstance(urls, list | tuple) and urls and all(isinstance(it, str) for it in urls)
        )
        if not (is_list_of_texts and all(url.strip().startswith(_SCHEMES) for url in urls)):
            raise ValueError("a cluster takes the URLs of NATS servers, which begin with nats://")
        check_seconds("Cluster: lease", lease)
        if not _SHORTEST_LEASE <= lease < math.inf:
            raise ValueError(f"Cluster: lease is at least {_SHORTEST_LEASE} second, and finite")
        if reserved := sorted(options.keys() & _RESERVED_OPTIONS):
            raise TypeError(f"Cluster: {reserved[0]} is set by actorkit, which reconnects and logs")
        self._servers = [url.strip() for url in urls]
        self._lease, self._options = lease, options
        self._title = f"NATS at {', '.join(map(address_of, self._servers))}"

    def __repr__(self) -> str:
        return f"<Cluster {self._title}>"
