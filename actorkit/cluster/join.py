"""Joining a cluster. The modules that need the extra `cluster` are imported only here."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from ..base import needs_extra
from ..durable import Storage
from .settings import Cluster

if TYPE_CHECKING:
    from .node import LocalNode


@asynccontextmanager
async def join_cluster(storage: Storage, cluster: Cluster) -> AsyncIterator[LocalNode]:
    with needs_extra("cluster", "A cluster"):
        from .nats_connection import open_connection
        from .node import LocalNode

    async with open_connection(cluster) as connection:
        node = LocalNode(storage, connection, cluster._lease)
        await node.open()
        yield node
