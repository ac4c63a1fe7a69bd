"""The nodes of the tree that run a program's code, and the wait nodes at or below any node."""

from __future__ import annotations

from collections.abc import Callable

from supervisors.lowlevel import Node, SupervisorNode

from ..waitgraph import WaitNode


class SupervisedNode(Node):
    """An actor or a task. It has one wait node for all its incarnations."""

    __slots__ = ()
    wait_node: WaitNode

    def blocking_wait_nodes(self) -> list[WaitNode]:
        """Its own wait node, or the nodes that delay its restart if it is not running."""
        node: Node = self
        while node.incarnation is None and node.parent is not None:
            if wait_nodes := wait_nodes_blocking_start(node, node.parent):
                return wait_nodes
            node = node.parent
        return [self.wait_node]


def _wait_nodes_in(node: Node, wanted: Callable[[Node], bool]) -> list[WaitNode]:
    """The wait nodes of the wanted actors and tasks at or below the node."""
    if not wanted(node):
        return []
    if isinstance(node, SupervisedNode):
        return [node.wait_node]
    children = node.children.values() if isinstance(node, SupervisorNode) else ()
    return [each for child in filter(wanted, children) for each in _wait_nodes_in(child, wanted)]


def _is_stopping(node: Node) -> bool:
    return node.incarnation is not None and node.incarnation.stopping


def _is_starting(node: Node) -> bool:
    return node.incarnation is not None and not node.incarnation.ready


def _is_not_terminated(node: Node) -> bool:
    return not node.terminated


def starting_wait_nodes(node: Node) -> list[WaitNode]:
    return _wait_nodes_in(node, _is_starting)


def living_wait_nodes(node: Node) -> list[WaitNode]:
    return _wait_nodes_in(node, _is_not_terminated)


def stopping_wait_nodes(node: Node) -> list[WaitNode]:
    """Nodes that have not yet been asked to stop are left out, since the request cancels them."""
    return _wait_nodes_in(node, _is_stopping)


def wait_nodes_blocking_start(node: Node, parent: SupervisorNode) -> list[WaitNode]:
    return [
        wait_node
        for other in parent.blockers_of_start(node)
        for wait_node in _wait_nodes_in(
            other, _is_stopping if _is_stopping(other) else _is_starting
        )
    ]
