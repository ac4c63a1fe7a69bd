"""Starting, stopping and joining nodes of the tree, as waits that deadlock detection can follow."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from anyio.lowlevel import checkpoint

from supervisors.lowlevel import Node, SupervisorNode

from ..waitgraph import ExternalWait, WaitNode, current_wait_node, waits_for_subtree
from .runtime import runtime_of
from .supervised_node import (
    living_wait_nodes,
    starting_wait_nodes,
    stopping_wait_nodes,
    wait_nodes_blocking_start,
)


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
        return starting_wait_nodes(node)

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
        return living_wait_nodes(node)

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
