"""The same actors on several nodes: NATS routes, and PostgreSQL keeps the truth."""

from .settings import Cluster, ClusterError
from .status import Node, nodes, owner_of

__all__ = ["Cluster", "ClusterError", "Node", "nodes", "owner_of"]

# For the other folders of actorkit. These names are not public.
from typing import TYPE_CHECKING

from .joining import join_cluster as join_cluster

if TYPE_CHECKING:  # Importing these needs an extra.
    from .node import OwnNode as OwnNode
