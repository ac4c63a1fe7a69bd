"""Nodes of the supervision tree that the wait graph can see."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from anyio.lowlevel import checkpoint

from supervisors.branch import Branch
from supervisors.life import Life
from supervisors.node import Node, TaskFunction, TaskNode
from supervisors.policy import Restart

from .runtime import Runtime
from .strand import Strand, WaitList, current_runtime, current_strand
from .waits import Watched


class Supervised(Node):
    """An actor or a task. It has one strand for all its lives."""

    __slots__ = ()

    strand: Strand
    waits: WaitList
    """The waits for it, which its strand serves."""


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
        self._runtime = runtime_of(parent)
        self.strand = Strand(self.path, self._runtime.loop, {})
        self.waits = {}
        self.strand.serves.append(self.waits)

    async def run(self, life: Life) -> None:
        current_runtime.set(self._runtime)
        self.strand.bind()
        try:
            await super().run(life)
        finally:
            self.strand.unbind()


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


def stopping_strands(node: Node) -> list[Strand]:
    """Those whose turn to stop has not come do not count: they will be cancelled when it does."""
    return [member.strand for member in _members(node, _is_stopping)]


@contextmanager
def _awaiting(node: Node, verb: str, wanted: Callable[[Node], bool]) -> Iterator[None]:
    waits: WaitList = {}
    wait = Watched(
        current_strand(),
        waits,
        f"{verb} {node.path or 'the system'}",
        lambda: [member.strand for member in _members(node, wanted)],
        needs_all=True,
    )
    with ExitStack() as stack:
        for member in _members(node, _is_there):
            member.strand.serves.append(waits)
            stack.callback(member.strand.stop_serving, waits)
        with wait:
            yield


async def start(parent: Branch, node: Node) -> None:
    strand = current_strand()
    if strand.serves and isinstance(node, Supervised):
        with _awaiting(node, "starts", _is_starting):
            await parent.add(node)
    else:
        await parent.add(node)


async def stop(node: Node) -> None:
    node.begin_stop()
    with _awaiting(node, "stops", _is_stopping):
        await checkpoint()
        await node.wait_gone()


async def join(node: Node) -> None:
    with _awaiting(node, "joins", _is_stopping if node.leaving else _is_there):
        await checkpoint()
        await (node.join() if isinstance(node, Branch) and not node.leaving else node.wait_gone())
