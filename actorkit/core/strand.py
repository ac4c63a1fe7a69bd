"""The nodes of the wait graph."""

from __future__ import annotations

import time
from contextvars import Context, ContextVar
from random import Random
from typing import TYPE_CHECKING, Protocol

import anyio

from .loop import Loop, current_loop

if TYPE_CHECKING:
    from .deadline import Deadline
    from .runtime import Runtime
    from .waits import Wait

WaitList = dict["Wait", None]


class Holding(Protocol):
    """Something that a strand has, and that others may wait for: a semaphore's slot."""

    @property
    def name(self) -> str: ...
    def describe(self) -> str: ...


class Strand:
    """One task, as the wait graph sees it: it is running, or it is in one `Wait`."""

    __slots__ = (
        "name",
        "loop",
        "roster",
        "runtime",
        "task",
        "info",
        "wait",
        "serves",
        "holds",
        "parent",
        "paused",
        "signal_waits",
        "deadline",
    )

    def __init__(
        self, name: str, loop: Loop, roster: WaitList, runtime: Runtime | None = None
    ) -> None:
        self.name = name
        self.loop = loop
        self.runtime = runtime
        self.roster = roster
        """The waits of this strand's actor, over all its tasks. They are listed to be shown."""
        self.task: object = None
        self.info: anyio.TaskInfo | None = None
        self.wait: Wait | None = None
        self.serves: list[WaitList] = []
        """The graph's edges backwards: every wait that it may be blocking is in one of these."""
        self.holds: list[Holding] = []
        self.parent: Strand | None = None
        """The strand that waits for this branch."""
        self.paused = False
        """It waits for nothing but signals, itself or through others."""
        self.signal_waits = 0
        self.deadline: Deadline | None = None
        """An actor's, which stands still while it is paused."""

    def bind(self) -> None:
        """Make the calling task this strand."""
        self.task, self.info = self.loop.current_task(), None
        _current_strand.set(self)

    def is_cancelled(self) -> bool:
        """Its next wait will raise. For a strand that has never waited, only its task may ask."""
        if self.info is None:
            self.info = anyio.get_current_task()
        return self.info.has_pending_cancellation()

    def unbind(self) -> None:
        self.task = self.info = None

    def branch(self) -> Strand:
        """A strand for a new task that works for this one."""
        strand = Strand(self.name, self.loop, self.roster, self.runtime)
        strand.parent = self
        return strand

    def stop_serving(self, waits: WaitList) -> None:
        # By identity: two empty lists of waits are equal.
        del self.serves[next(i for i, served in enumerate(self.serves) if served is waits)]


_current_strand: ContextVar[Strand | None] = ContextVar("actorkit.current_strand", default=None)
current_runtime: ContextVar[Runtime | None] = ContextVar("actorkit.current_runtime", default=None)


def current_strand() -> Strand:
    """The calling task's strand. A task that actorkit did not start gets one of its own.

    Nothing in the graph leads to such a strand from the task that started it, since that one
    may or may not be waiting for it. This is what keeps a user's task group from false alarms.
    """
    inherited = _current_strand.get()
    try:
        if inherited is not None and inherited.task is inherited.loop.current_task():
            return inherited
    except RuntimeError:
        pass  # The context was copied from a loop of the other kind.
    loop = current_loop()
    if (
        inherited is not None
        and inherited.loop is loop
        and inherited.roster is not loop.outside_waits
    ):
        strand = Strand(inherited.name, loop, inherited.roster, inherited.runtime)
    else:
        name = (anyio.get_current_task().name or "task").rpartition(".")[2]
        name = "task" if name in ("functools", "partial") else name  # It had no name of its own.
        strand = Strand(f"<{name}>", loop, loop.outside_waits)
    strand.bind()
    return strand


def system_time() -> float:
    """Seconds since the epoch: virtual ones in a simulation, and real ones outside any loop."""
    try:
        return current_loop().now()
    except anyio.NoEventLoopError:
        return time.time()


def system_random() -> Random:
    """The system's source of chance, which a simulation seeds."""
    runtime = current_runtime.get()
    return Random() if runtime is None else runtime.random


def strand_of(context: Context, task: object) -> tuple[Strand | None, bool]:
    """The strand in another task's context, and whether it is that task's own."""
    strand = context.get(_current_strand)
    return strand, strand is not None and strand.task is task
