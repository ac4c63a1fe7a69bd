"""Starting the children of a system's supervisors: actors, tasks and other supervisors."""

from __future__ import annotations

from typing import TypeVar

from supervisors.lowlevel import (
    Incarnation,
    Node,
    NotRunning,
    Restart,
    SupervisorNode,
    TaskFunction,
    TaskNode,
)

from ..base import ActorStopped
from ..waitgraph import WaitNode
from .actor_cell import ActorCell
from .current import current_effect_log
from .message import current_turn
from .node_control import finish_start
from .runtime import current_runtime, runtime_of
from .supervised_node import SupervisedNode

N = TypeVar("N", bound=Node)


class SupervisedTask(TaskNode, SupervisedNode):
    """An async function as a child. `Parent.start` makes one."""

    def __init__(
        self,
        parent: SupervisorNode,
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
        self.wait_node.blocked_wait_lists.append({})

    async def run(self, incarnation: Incarnation) -> None:
        current_runtime.set(runtime_of(self))
        self.wait_node.bind()
        try:
            await super().run(incarnation)
        finally:
            self.wait_node.unbind()


def children_of(node: Node) -> list[Node]:
    """The children of a supervisor, or the children that an actor has spawned."""
    supervisor = node.children if isinstance(node, ActorCell) else node
    return list(supervisor.children.values()) if isinstance(supervisor, SupervisorNode) else []


async def start_or_adopt(parent: SupervisorNode, node: N) -> N:
    """Start the child. A turn that runs again gets the child that it started the first time."""
    log = current_effect_log()
    if log is not None and log.was_done_in_earlier_run(f"start {node.path}"):
        earlier = parent.children.get(node.name)
        if isinstance(earlier, type(node)) and not earlier.terminating:
            return earlier
    await start_child(parent, node)
    return node


async def start_child(parent: SupervisorNode, node: Node) -> None:
    runtime = runtime_of(parent)
    runtime.sent += 1  # Like a tell, a start yields only once in a burst.
    if runtime.sent >= runtime.yield_at:
        await runtime.end_burst()
    if current_turn.get() is not None:
        node.context.run(current_turn.set, None)  # A child is not part of the turn that starts it.
    try:
        if not parent.begin_add(node):
            await finish_start(parent, node)
    except NotRunning as error:
        raise ActorStopped(str(error), node.path) from None


def is_about_to_stop(node: Node) -> bool:
    """Whether a shutdown, or the restart of a group, has begun and will reach this node."""
    while (parent := node.parent) is not None:
        if parent.is_about_to_stop(node):
            return True
        owner = runtime_of(node).inboxes.get(parent.path) if parent.parent is None else None
        node = parent if owner is None else owner.node  # An actor's children stop with it.
    return False
