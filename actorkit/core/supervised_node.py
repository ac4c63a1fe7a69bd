"""Starting, stopping and joining nodes of the tree, as waits that deadlock detection can follow."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from anyio.lowlevel import checkpoint

from supervisors.lowlevel import Node, SupervisorNode

from ..waitgraph import ExternalWait, WaitNode, current_wait_node, waits_for_subtree
from .runtime import runtime_of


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


@contextmanager
def _awaiting(node: Node, verb: str, blockers: Callable[[], list[WaitNode]]) -> Iterator[None]:
    waiter, text = current_wait_node(), f"{verb} {node.path or 'the system'}"
    with waits_for_subtree(waiter.loop, node.path) as waits:
        with ExternalWait(waiter, waits, text, blockers, needs_all=True):
            yield


async def finish_start(parent: SupervisorNode, node: Node) -> None:
    """Await this if `parent.begin_add` has returned False."""
    # If nobody can wait for the caller, the caller is in no cycle.
    if not current_wait_node().blocked_wait_lists:
        await parent.finish_add(node)
        return
    may_queue = not parent.is_starting_the_caller()

    def blockers() -> list[WaitNode]:
        if node.incarnation is None and may_queue and not node.terminated:
            return wait_nodes_blocking_start(node, parent)
        return _wait_nodes_in(node, _is_starting)

    with _awaiting(node, "starts", blockers):
        await parent.finish_add(node)


async def stop_node(node: Node) -> None:
    node.begin_stop()
    with _awaiting(node, "stops", lambda: stopping_wait_nodes(node)):
        await checkpoint()
        await _wait_until_stopped(node)


async def join_node(node: Node) -> None:
    def blockers() -> list[WaitNode]:
        if isinstance(node, SupervisorNode) and node.terminating:
            return stopping_wait_nodes(node)
        return _wait_nodes_in(node, _is_not_terminated)

    with _awaiting(node, "joins", blockers):
        await checkpoint()
        await (
            node.join()
            if isinstance(node, SupervisorNode) and not node.terminating
            else _wait_until_stopped(node)
        )


async def _wait_until_stopped(node: Node) -> None:
    await node.wait_terminated()
    # An actor that had crashed has no task that could wait for its backlog to fail.
    if (runtime := runtime_of(node)).emptying:
        await runtime.wait_until_emptied(node.path)
