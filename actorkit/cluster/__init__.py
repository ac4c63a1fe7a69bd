"""Runs the same actors on several nodes. NATS carries the calls, and PostgreSQL holds the state."""

from .settings import Cluster, ClusterError
from .status import Node, nodes, owner_of

__all__ = ["Cluster", "ClusterError", "Node", "nodes", "owner_of"]

# For the other folders of actorkit. These names are not public.
from typing import TYPE_CHECKING

from .join import join_cluster as join_cluster
from .status import add_nodes_of_tasks as add_nodes_of_tasks

if TYPE_CHECKING:  # Importing these needs an extra.
    from .node import LocalNode as LocalNode
