"""`system.tree()`: a frozen view of the live supervision tree."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Literal

import attrs

from supervisors.branch import Branch
from supervisors.node import Node

from ..waitgraph import WaitList, WaitNode, describe_activity, line_of_wait, unsupervised_waits
from .cell import Cell
from .runtime import Runtime
from .supervised import Supervised

Kind = Literal["system", "supervisor", "pool", "family", "actor", "task", "thread"]
State = Literal["starting", "idle", "running", "restarting", "stopping", "stopped"]


@attrs.frozen
class TreeNode:
    """One node of the tree, with all that is below it. Printing it draws the tree."""

    path: str
    kind: Kind
    state: State
    restarts: int = 0
    queued: int = 0
    handling: str | None = None
    waits: tuple[str, ...] = ()
    children: tuple[TreeNode, ...] = ()

    def walk(self) -> Iterator[TreeNode]:
        """This node, and every node below it."""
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
    branch = node.children if isinstance(node, Cell) else node
    children = branch.children.values() if isinstance(branch, Branch) else ()
    message = node.turns.message if isinstance(node, Cell) else None
    return TreeNode(
        node.path,
        kind_of(runtime, node),
        state_of(node),
        node.restarts,
        0 if inbox is None else len(inbox.mailbox),
        None if message is None else message.handler.name,
        _waits(node.wait_node, node.wait_node.roster) if isinstance(node, Supervised) else (),
        tuple(_view(runtime, child) for child in children),
    )


def kind_of(runtime: Runtime, node: Node) -> Kind:
    if not isinstance(node, Branch):
        return "actor" if isinstance(node, Cell) else "task"
    if runtime.durability is not None and runtime.durability.is_family(node):
        return "family"
    return "pool" if node.path in runtime.inboxes else "supervisor"


def state_of(node: Node) -> State:
    if node.gone:
        return "stopped"
    if node.life is not None and node.life.ran_until < math.inf:
        return "stopping"
    if node.life is None or not node.life.ready:
        return "restarting" if node.established else "starting"
    return "idle" if isinstance(node, Cell) and node.turns.message is None else "running"


def _waits(main: WaitNode, roster: WaitList) -> tuple[str, ...]:
    wait_nodes = [main] * (bool(main.holds) and main.wait is None) + [
        wait.wait_node for wait in roster
    ]
    return tuple(map(_line, wait_nodes))


def _line(wait_node: WaitNode) -> str:
    place = line_of_wait(wait_node)
    return describe_activity(wait_node) + (f" at {place}" if place else "")
