"""The same actors on several nodes: NATS routes, and PostgreSQL keeps the truth."""

from .settings import Cluster, ClusterError
from .status import Node, nodes, owner_of

__all__ = ["Cluster", "ClusterError", "Node", "nodes", "owner_of"]
