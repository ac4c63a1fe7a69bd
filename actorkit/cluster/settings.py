from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from supervisors.utils import check_seconds

from ..base import stored_as
from ..store import address_of

_SCHEMES = ("nats://", "tls://", "ws://", "wss://")
_SHORTEST_LEASE = 1
_OURS = {"error_cb", "disconnected_cb", "reconnected_cb", "closed_cb", "max_reconnect_attempts"}


@stored_as("actorkit.cluster.settings.ClusterError")
class ClusterError(ConnectionError):
    """NATS cannot be reached at the start."""


class Cluster:
    """How a system joins its cluster. The URL of one NATS server alone is short for this.

    A node that is silent for `lease` seconds loses its actors. The `options`, such as `tls` and
    `user_credentials`, are those of `nats.connect`.
    """

    def __init__(self, servers: str | Sequence[str], *, lease: float = 10, **options: Any) -> None:
        urls = servers.split(",") if isinstance(servers, str) else servers
        is_listed = (
            isinstance(urls, list | tuple) and urls and all(isinstance(it, str) for it in urls)
        )
        if not (is_listed and all(url.strip().startswith(_SCHEMES) for url in urls)):
            raise ValueError("a cluster takes the URLs of NATS servers, which begin with nats://")
        check_seconds("Cluster: lease", lease)
        if not _SHORTEST_LEASE <= lease < math.inf:
            raise ValueError(f"Cluster: lease is at least {_SHORTEST_LEASE} second, and finite")
        if ours := sorted(options.keys() & _OURS):
            raise TypeError(f"Cluster: {ours[0]} is set by actorkit, which reconnects and logs")
        self._servers = [url.strip() for url in urls]
        self._lease, self._options = lease, options
        self._title = f"NATS at {', '.join(map(address_of, self._servers))}"

    def __repr__(self) -> str:
        return f"<Cluster {self._title}>"
