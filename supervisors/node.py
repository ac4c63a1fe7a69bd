"""`Node`, the base class of all that a supervisor supervises, and `TaskNode` for functions."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from contextvars import Context, copy_context
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio

from .errors import NotRunning
from .failure_time import track_failure_time
from .incarnation import Incarnation
from .policy import RESTARTS, Restart
from .utils import Watchable, check_choice, check_name, check_seconds

if TYPE_CHECKING:
    from .restarter import Restarter
    from .supervisor_node import SupervisorNode
    from .tree import Tree

TaskFunction = Callable[..., Awaitable[object]]

CHILDREN_PER_STEP = 100
"""How many children a supervisor starts or stops before it lets other tasks run."""


class Node(Watchable):
    """A child of a supervisor. The node stays the same while its incarnations come and go.

    A subclass implements `run`, and may override `prepare`, `on_terminating` and `on_terminated`.
    """

    __slots__ = (
        "tree",
        "parent",
        "name",
        "path",
        "restart",
        "shutdown",
        "startup",
        "context",
        "incarnation",
        "restarter",
        "restarts",
        "value",
        "last_crash",
        "has_started",
        "terminating",
        "terminated",
        "_startup_limit",
    )

    starts_in_order = True
    """Whether its first start waits for its siblings' starts, even under `one_for_one`."""
    is_task = True
    """Whether `Supervisor.join` waits for it."""

    def __init__(
        self, tree: Tree, path: str, restart: Restart, shutdown: float, startup: float
    ) -> None:
        super().__init__()
        self._startup_limit: anyio.CancelScope | None = None
        self.tree = tree
        self.parent: SupervisorNode | None = None
        self.path = path
        self.name = path.rpartition("/")[2]
        self.restart = restart
        self.shutdown = shutdown
        self.startup = startup
        # Each incarnation gets the context variables of the first start, not of the last crash.
        self.context = copy_context()
        self.incarnation: Incarnation | None = None
        self.restarter: Restarter | None = None
        self.restarts = 0
        self.value: Any = None
        self.last_crash: Exception | None = None
        """The error that ended the latest incarnation, until the next one is ready."""
        self.has_started = False
        """Its first start succeeded."""
        self.terminating = False
        """It will not be started again."""
        self.terminated = False

    def prepare(self, incarnation: Incarnation) -> None:
        """Called before the task of each incarnation is created. An error here fails the start."""

    async def run(self, incarnation: Incarnation) -> None:
        """Do the child's work. Call `incarnation.started()` once the child is ready."""
        raise NotImplementedError

    def on_terminating(self) -> None:
        """Called once, as soon as it is certain that the child will not be restarted."""

    def on_terminated(self) -> None:
        """Called once, when the last incarnation has ended."""

    def launch(self) -> Incarnation:
        incarnation = Incarnation(self)
        self.prepare(incarnation)
        self.incarnation = incarnation
        if not incarnation.is_deferred:
            incarnation.begin()
        return incarnation

    async def start_incarnation(self) -> BaseException | None:
        """Start an incarnation and wait until it is ready. Return the error if the start fails."""
        try:
            incarnation = self.launch()
        except Exception as error:
            if self.has_started:
                self.tree.report("crash", self, error)
            return error
        return None if incarnation.ready else await self.wait_until_ready(incarnation)

    async def wait_until_ready(self, incarnation: Incarnation) -> BaseException | None:
        """Return the error if the start fails."""
        with anyio.move_on_after(self.startup) as self._startup_limit:
            while not (incarnation.ready or incarnation.ended):
                await incarnation.changed()
        self._startup_limit = None
        if incarnation.ready:
            return None
        if not (incarnation.ended or incarnation.stopping):
            incarnation.fail(TimeoutError(f"{self.path} was not ready within {self.startup:g} s"))
            incarnation.request_stop()
        await incarnation.wait_ended_or_stuck()
        if incarnation.error is not None:
            return incarnation.error
        if incarnation.stopping:
            return NotRunning(f"{self.path} was stopped before it was ready")
        return RuntimeError(f"{self.path} returned without calling task_status.started()")

    def restart_startup_limit(self) -> None:
        """Give a child that is starting its whole `startup` time again, as it has made progress."""
        limit, incarnation = self._startup_limit, self.incarnation
        if limit is not None and incarnation is not None and not incarnation.stopping:
            limit.deadline = anyio.current_time() + self.startup

    def became_ready(self, value: object) -> None:
        self.value, self.last_crash = value, None
        self.restarts += self.has_started
        self.tree.report("restart" if self.has_started else "start", self)
        self.has_started = True

    def incarnation_ended(self, incarnation: Incarnation) -> None:
        self.incarnation = None
        if isinstance(incarnation.error, Exception) and not self.terminating:
            self.last_crash = incarnation.error
        if incarnation.error is not None and not isinstance(incarnation.error, Exception):
            self.tree.end_with(incarnation.error)
            self.mark_terminating()
        elif incarnation.error is not None and (self.has_started or self.terminating):
            self.tree.report("crash", self, incarnation.error)
        elif incarnation.ready:
            self.tree.report("stop", self)
        if self.parent is None:
            self.finish_termination()
        else:
            self.parent.child_exited(self, incarnation)

    def mark_terminating(self) -> None:
        if not self.terminating:
            self.terminating = True
            self.on_terminating()

    def begin_stop(self) -> None:
        """Begin to stop permanently. The stop continues whether or not anyone waits for it."""
        self.mark_terminating()
        if self.restarter is not None:
            self.restarter.cancel()
        if self.incarnation is None:
            self.finish_termination()
        else:
            self.incarnation.request_stop()

    def finish_termination(self) -> None:
        if self.terminated:
            return
        self.mark_terminating()
        self.terminated = True
        # The context refers to the incarnation that started this node, and would keep it in memory.
        self.context = Context()
        if self.parent is not None:
            self.parent.remove(self)
        self.on_terminated()
        self.last_crash = None  # Its traceback would keep the child's state in memory.
        self.notify()

    async def wait_terminated(self) -> None:
        while not self.terminated:
            await self.changed()


class TaskNode(Node):
    """An async function as a child."""

    __slots__ = ("_function", "_takes_status")

    def __init__(
        self,
        parent: SupervisorNode,
        function: TaskFunction,
        name: str | None,
        restart: Restart,
        shutdown: float | None,
        startup: float | None,
    ) -> None:
        if inspect.iscoroutine(function):
            function.close()
            raise TypeError(
                f"start takes a function, so that it can be called again: pass"
                f" {function.__name__} or partial({function.__name__}, ...), not its result"
            )
        path = child_path(parent, name, name_of(function))
        if not callable(function):
            raise TypeError(f"{path}: start takes an async function, not {function!r}")
        super().__init__(
            parent.tree, path, restart, *child_time_limits(parent, path, restart, shutdown, startup)
        )
        self._function = function
        signature = inspect.signature(function)
        self._takes_status = "task_status" in signature.parameters
        try:
            signature.bind(**({"task_status": None} if self._takes_status else {}))
        except TypeError as error:
            raise TypeError(f"{path}: {error}; give it with functools.partial") from None

    async def run(self, incarnation: Incarnation) -> None:
        restarted = self.has_started
        work = self._function(task_status=incarnation) if self._takes_status else self._function()
        if not inspect.isawaitable(work):
            raise TypeError(f"{self.path} must be an async function: write `async def`")
        if not self._takes_status:
            incarnation.started()
        # Tracking costs a little at each await, so it begins only with the first restart.
        await (track_failure_time(work, incarnation) if restarted else work)


def name_of(function: object) -> str:
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def child_path(parent: SupervisorNode, name: str | None, stem: str) -> str:
    """The path of a new child, whose name is generated from `stem` if it has none."""
    if name is None:
        name = parent.tree.new_name(stem)
    else:
        check_name(name)
    return f"{parent.path}/{name}" if parent.path else name


def child_time_limits(
    parent: SupervisorNode,
    path: str,
    restart: Restart,
    shutdown: float | None,
    startup: float | None,
) -> tuple[float, float]:
    """Check a child's options, and return its `shutdown` and `startup`."""
    if restart not in RESTARTS:
        check_choice(f"{path}: restart", restart, RESTARTS)
    if shutdown is not None:
        check_seconds(f"{path}: shutdown", shutdown, zero=True)
    if startup is not None:
        check_seconds(f"{path}: startup", startup)
    return (
        parent.policy.shutdown if shutdown is None else shutdown,
        parent.policy.startup if startup is None else startup,
    )
