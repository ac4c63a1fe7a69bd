"""The same actors on several nodes: NATS routes, and PostgreSQL keeps the truth."""

from .looking import Node, nodes, owner_of
from .settings import Cluster, ClusterError

__all__ = ["Cluster", "ClusterError", "Node", "nodes", "owner_of"]
