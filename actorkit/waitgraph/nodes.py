"""The nodes of the wait graph. There is one for each task."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar
from typing import TYPE_CHECKING, Protocol
from weakref import WeakKeyDictionary

import anyio

from ..base import Deadlock, Loop, NativeTask, current_loop

if TYPE_CHECKING:
    from .waits import Wait

WaitList = dict["Wait", None]
"""An ordered set of waits."""

DeadlockReporter = Callable[[str, Deadlock], None]
"""A function that receives the name of the node in which `Deadlock` is raised, and the error."""


class Holding(Protocol):
    """Something that a task holds and that others may wait for, such as a semaphore's slot."""

    @property
    def name(self) -> str: ...

    def describe(self) -> str: ...


class PausableDeadline(Protocol):
    def pause(self) -> None: ...

    def resume(self) -> None: ...

    def time_left(self) -> float: ...


class WaitNode:
    """One task, as the wait graph sees it. The task is either running or in one `Wait`."""

    __slots__ = (
        "name",
        "loop",
        "actor_waits",
        "reporter",
        "task",
        "wait",
        "blocked_wait_lists",
        "holds",
        "parent",
        "paused",
        "signal_waits",
        "deadline",
    )

    def __init__(
        self, name: str, loop: Loop, actor_waits: WaitList, reporter: DeadlockReporter | None = None
    ) -> None:
        self.name = name
        self.loop = loop
        self.reporter = reporter
        """None if no supervisor started this task or any of its ancestors."""
        self.actor_waits = actor_waits
        """The waits of all the tasks that share this node's name. They are only displayed."""
        self.task: NativeTask | None = None
        self.wait: Wait | None = None
        self.blocked_wait_lists: list[WaitList] = []
        """The graph's edges in reverse. See `possible_waiters`."""
        self.holds: list[Holding] = []
        self.parent: WaitNode | None = None
        """The node that started this node as a branch, and waits for it."""
        self.paused = False
        """The task waits only for signals, directly or through other tasks."""
        self.signal_waits = 0
        self.deadline: PausableDeadline | None = None
        """A timeout whose clock stops while the node is paused."""

    def bind(self) -> None:
        """Make this the node of the calling task."""
        self.task = self.loop.current_task()
        _current_wait_node.set(self)

    def is_cancelled(self) -> bool:
        """Whether the task's present or next wait will raise a cancellation."""
        return self.task is not None and self.loop.is_cancelled(self.task)

    def unbind(self) -> None:
        self.task = None

    def branch(self) -> WaitNode:
        """Make a node for a new task that does part of this task's work."""
        wait_node = WaitNode(self.name, self.loop, self.actor_waits, self.reporter)
        wait_node.parent = self
        return wait_node

    def possible_waiters(self) -> Iterator[WaitNode]:
        """Yield every node that this node may be blocking, and possibly others."""
        lists = list(self.blocked_wait_lists)
        if by_path := _subtree_waits.get(self.loop):
            names = self.name.split("/")
            paths = ("/".join(names[:depth]) for depth in range(len(names) + 1))
            lists += (by_path[path] for path in paths if path in by_path)
        return (wait.wait_node for waits in lists for wait in waits)

    def stop_serving(self, waits: WaitList) -> None:
        """Remove the list from `blocked_wait_lists`. It is found by identity, not by equality."""
        index = next(i for i, each in enumerate(self.blocked_wait_lists) if each is waits)
        del self.blocked_wait_lists[index]


_current_wait_node: ContextVar[WaitNode | None] = ContextVar(
    "actorkit.current_wait_node", default=None
)
default_reporter: ContextVar[DeadlockReporter | None] = ContextVar(
    "actorkit.default_reporter", default=None
)
"""The reporter for a deadlock in which no node has a reporter of its own."""
_unsupervised_waits: WeakKeyDictionary[Loop, WaitList] = WeakKeyDictionary()
_subtree_waits: WeakKeyDictionary[Loop, dict[str, WaitList]] = WeakKeyDictionary()


def unsupervised_waits(loop: Loop) -> WaitList:
    """Return the waits of the tasks that no supervisor has started."""
    return _unsupervised_waits.setdefault(loop, {})


@contextmanager
def waits_for_subtree(loop: Loop, path: str) -> Iterator[WaitList]:
    """Give the list for a wait that any node at or below the path may block.

    The nodes find the list by their names, so the cost does not depend on how many there are.
    Begin the wait before the first await in the block.
    """
    by_path = _subtree_waits.setdefault(loop, {})
    waits = by_path.setdefault(path, {})
    try:
        yield waits
    finally:
        if not waits:
            by_path.pop(path, None)


def current_wait_node() -> WaitNode:
    """Return the calling task's node. A task that actorkit did not start gets a new one.

    No edge leads to such a node from the task that started it, because that task may or may not
    be waiting for it. This is why a user's task group never causes a false deadlock.
    """
    inherited = _current_wait_node.get()
    try:
        if inherited is not None and inherited.task is inherited.loop.current_task():
            return inherited
    except RuntimeError:
        pass  # The context was copied from an event loop of the other backend.
    unsupervised = unsupervised_waits(loop := current_loop())
    if (
        inherited is not None
        and inherited.loop is loop
        and inherited.actor_waits is not unsupervised
    ):
        wait_node = WaitNode(inherited.name, loop, inherited.actor_waits, inherited.reporter)
    else:
        name = (anyio.get_current_task().name or "task").rpartition(".")[2]
        name = "task" if name in ("functools", "partial") else name  # A partial has no name.
        wait_node = WaitNode(f"<{name}>", loop, unsupervised)
    wait_node.bind()
    return wait_node


def wait_node_of(context: Context, task: NativeTask | None) -> tuple[WaitNode | None, bool]:
    """Return the node in another task's context, and whether it is that task's own node."""
    wait_node = context.get(_current_wait_node)
    return wait_node, wait_node is not None and wait_node.task is task
