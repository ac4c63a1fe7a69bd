"""`system.tree()`: a frozen view of the live supervision tree."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Literal

import attrs

from supervisors.lowlevel import Node, SupervisorNode

from ..core import ActorCell, Runtime, SupervisedNode, children_of
from ..durable import FamilySupervisor
from ..waitgraph import WaitList, WaitNode, describe_activity, line_of_wait, unsupervised_waits

NodeKind = Literal["system", "supervisor", "pool", "family", "actor", "task", "thread"]
NodeState = Literal["starting", "idle", "running", "restarting", "stopping", "stopped"]


@attrs.frozen
class TreeNode:
    """One node of `system.tree()`, with all the nodes below it. Printing it draws the tree.

    Attributes:
        path: The node's path.
        kind: What the node is.
        state: What it was doing when the tree was read.
        restarts: How many times it has been restarted.
        queued: How many messages are in its mailbox.
        handling: The name of the handler that is running, if any.
        waits: One line for each thing that its tasks hold or wait for, for each handler whose
            condition holds messages, and for its first 20 timers and watches.
        children: The nodes directly below it.
    """

    path: str
    kind: NodeKind
    state: NodeState
    restarts: int = 0
    queued: int = 0
    handling: str | None = None
    waits: tuple[str, ...] = ()
    children: tuple[TreeNode, ...] = ()

    def walk(self) -> Iterator[TreeNode]:
        """Yield this node, and then every node below it. A parent comes before its children."""
        yield self
        for child in self.children:
            yield from child.walk()

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        facts = [self.kind, f"in {self.handling}" if self.handling else self.state]
        facts += [f"{self.queued} queued"] * bool(self.queued)
        facts += [f"{self.restarts} restarts"] * bool(self.restarts)
        yield f"{self.path.rpartition('/')[2] or '/'}  ({', '.join(facts)})"
        for wait in self.waits:
            yield f"{'│' if self.children else ' '}   {wait}"
        for child in self.children:
            first, rest = ("└── ", "    ") if child is self.children[-1] else ("├── ", "│   ")
            for number, line in enumerate(child._lines()):
                yield (rest if number else first) + line


def tree_of(runtime: Runtime) -> TreeNode:
    root = _view(runtime, runtime.root)
    threads = [
        TreeNode(wait_node.name, "thread", "running", waits=_waits(wait_node, {}))
        for wait_node in runtime.leftover_threads
    ]
    outside = [
        f"{wait.wait_node.name} {_line(wait.wait_node)}"
        for wait in unsupervised_waits(runtime.loop)
    ]
    return attrs.evolve(
        root, kind="system", waits=tuple(outside), children=(*root.children, *threads)
    )


def _view(runtime: Runtime, node: Node) -> TreeNode:
    inbox = runtime.inboxes.get(node.path)
    message = node.turn_loop.message if isinstance(node, ActorCell) else None
    waits = (
        _waits(node.wait_node, node.wait_node.actor_waits)
        if isinstance(node, SupervisedNode)
        else ()
    )
    return TreeNode(
        node.path,
        kind_of(runtime, node),
        state_of(node),
        node.restarts,
        0 if inbox is None else len(inbox.mailbox),
        None if message is None else message.handler.name,
        (*waits, *(() if inbox is None else inbox.describe())),
        tuple(_view(runtime, child) for child in children_of(node)),
    )


def kind_of(runtime: Runtime, node: Node) -> NodeKind:
    if not isinstance(node, SupervisorNode):
        return "actor" if isinstance(node, ActorCell) else "task"
    if isinstance(node, FamilySupervisor):
        return "family"
    return "pool" if node.path in runtime.inboxes else "supervisor"


def state_of(node: Node) -> NodeState:
    if node.terminated:
        return "stopped"
    if node.incarnation is not None and node.incarnation.work_ended_at < math.inf:
        return "stopping"
    if node.incarnation is None or not node.incarnation.ready:
        return "restarting" if node.has_started else "starting"
    return "idle" if isinstance(node, ActorCell) and node.turn_loop.message is None else "running"


def _waits(main: WaitNode, actor_waits: WaitList) -> tuple[str, ...]:
    holding = [_line(main)] if main.holds and main.wait is None else []
    return (*holding, *(_line(wait.wait_node) for wait in actor_waits))


def _line(wait_node: WaitNode) -> str:
    place = line_of_wait(wait_node)
    return describe_activity(wait_node) + (f" at {place}" if place else "")
