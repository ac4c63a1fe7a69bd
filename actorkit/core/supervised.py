"""Nodes of the supervision tree that the wait graph can see."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from anyio.lowlevel import checkpoint

from supervisors.branch import Branch
from supervisors.life import Life
from supervisors.node import Node, TaskFunction, TaskNode
from supervisors.policy import Restart

from ..waitgraph import WaitList, WaitNode, Watched, current_wait_node
from .current import current_runtime
from .runtime import Runtime


class Supervised(Node):
    """An actor or a task. It has one wait node for all its lives."""

    __slots__ = ()

    wait_node: WaitNode


class Task(TaskNode, Supervised):
    def __init__(
        self,
        parent: Branch,
        function: TaskFunction,
        name: str | None,
        restart: Restart,
        shutdown: float | None,
        startup: float | None,
    ) -> None:
        super().__init__(parent, function, name, restart, shutdown, startup)
        runtime = runtime_of(parent)
        self.wait_node = WaitNode(self.path, runtime.loop, {}, runtime.report_deadlock)
        # Starts, stops and joins can wait for it, so its own waits must be checked for cycles.
        self.wait_node.serves.append({})

    async def run(self, life: Life) -> None:
        current_runtime.set(runtime_of(self))
        self.wait_node.bind()
        try:
            await super().run(life)
        finally:
            self.wait_node.unbind()


def runtime_of(node: Node) -> Runtime:
    assert isinstance(node.tree, Runtime)
    return node.tree


def _members(node: Node, wanted: Callable[[Node], bool]) -> Iterator[Supervised]:
    if not wanted(node):
        return
    if isinstance(node, Supervised):
        yield node
    elif isinstance(node, Branch):
        for child in node.children.values():
            yield from _members(child, wanted)


def _is_stopping(node: Node) -> bool:
    return node.life is not None and node.life.stopping


def _is_starting(node: Node) -> bool:
    return node.life is not None and not node.life.ready


def _is_there(node: Node) -> bool:
    return not node.gone


def stopping_wait_nodes(node: Node) -> list[WaitNode]:
    """Those whose turn to stop has not come do not count: they will be cancelled when it does."""
    return [member.wait_node for member in _members(node, _is_stopping)]


def wait_nodes_in_the_way_of(node: Node, parent: Branch) -> list[WaitNode]:
    return [
        member.wait_node
        for other in parent.in_the_way_of(node)
        for member in _members(other, _is_stopping if _is_stopping(other) else _is_starting)
    ]


@contextmanager
def _awaiting(node: Node, verb: str, blockers: Callable[[], list[WaitNode]]) -> Iterator[None]:
    waits: WaitList = {}
    text = f"{verb} {node.path or 'the system'}"
    with ExitStack() as stack:
        for member in _members(node, _is_there):
            member.wait_node.serves.append(waits)
            stack.callback(member.wait_node.stop_serving, waits)
        with Watched(current_wait_node(), waits, text, blockers, needs_all=True):
            yield


async def start(parent: Branch, node: Node) -> None:
    if not current_wait_node().serves:  # Nobody can wait for the caller, so it is in no cycle.
        await parent.add(node)
        return
    may_queue = not parent.is_starting_the_caller()

    def blockers() -> list[WaitNode]:
        if node.life is None and may_queue and not node.gone:
            return wait_nodes_in_the_way_of(node, parent)
        return [member.wait_node for member in _members(node, _is_starting)]

    with _awaiting(node, "starts", blockers):
        await parent.add(node)


async def stop(node: Node) -> None:
    node.begin_stop()
    with _awaiting(node, "stops", lambda: stopping_wait_nodes(node)):
        await checkpoint()
        await node.wait_gone()


async def join(node: Node) -> None:
    def blockers() -> list[WaitNode]:
        if isinstance(node, Branch) and node.leaving:
            return stopping_wait_nodes(node)
        return [member.wait_node for member in _members(node, _is_there)]

    with _awaiting(node, "joins", blockers):
        await checkpoint()
        await (node.join() if isinstance(node, Branch) and not node.leaving else node.wait_gone())


def is_doomed(node: Node) -> bool:
    """Whether a shutdown or a group's restart is about to stop it."""
    while (parent := node.parent) is not None:
        if parent.is_about_to_stop(node):
            return True
        owner = runtime_of(node).inboxes.get(parent.path) if parent.parent is None else None
        node = parent if owner is None else owner.node  # An actor's children go when it does.
    return False
