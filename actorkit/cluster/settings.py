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
    """NATS cannot be reached when the system opens."""


class Cluster:
    """The settings with which a system joins its cluster.

    Passing a NATS URL as `open_system(cluster=...)` creates one with the defaults.

    Args:
        servers: The URLs of the NATS servers, in a list or separated by commas.
        lease: A node that is silent for this many seconds loses its actors. At least 1.
        **options: Arguments of `nats.connect`, such as `tls` and `user_credentials`.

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
