"""What a supervisor supervises. Subclassing `Node` is how actorkit supervises its actors."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from contextvars import Context, copy_context
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio

from .errors import NotRunning
from .life import Life, Watchable
from .policy import RESTARTS, Restart, check_choice, check_name, check_seconds
from .unwinding import noting_when_it_failed

if TYPE_CHECKING:
    from .branch import Branch
    from .recovery import Recovery
    from .tree import Tree

TaskFunction = Callable[..., Awaitable[object]]


class Node(Watchable):
    """A child across all its lives."""

    __slots__ = (
        "tree",
        "parent",
        "name",
        "path",
        "restart",
        "shutdown",
        "startup",
        "context",
        "life",
        "recovery",
        "restarts",
        "value",
        "established",
        "leaving",
        "gone",
    )

    starts_in_line = True
    """Whether its first start waits for its siblings' even where they are independent."""
    is_task = True

    def __init__(
        self, tree: Tree, path: str, restart: Restart, shutdown: float, startup: float
    ) -> None:
        super().__init__()
        self.tree = tree
        self.parent: Branch | None = None
        self.path = path
        self.name = path.rpartition("/")[2]
        self.restart = restart
        self.shutdown = shutdown
        self.startup = startup
        # Each life starts from the context of the first start, not from that of a crashed life.
        self.context = copy_context()
        self.life: Life | None = None
        self.recovery: Recovery | None = None
        self.restarts = 0
        self.value: Any = None
        self.established = False
        """Its first start succeeded."""
        self.leaving = False
        """It will not be started again."""
        self.gone = False

    def prepare(self, life: Life) -> None:
        """Called before the task of each life exists. An error here is a failed start."""

    async def run(self, life: Life) -> None:
        raise NotImplementedError

    def on_leaving(self) -> None:
        """Called once, as soon as it is certain that this is the last life."""

    def on_gone(self) -> None:
        """Called once, when the last life is over."""

    def launch(self) -> Life:
        life = Life(self)
        self.prepare(life)
        self.life = life
        life.begin()
        return life

    async def bring_up(self) -> BaseException | None:
        """Start a life and wait until it is ready. Returns the error of a failed start."""
        try:
            life = self.launch()
        except Exception as error:
            if self.established:
                self.tree.report("crash", self, error)
            return error
        if life.ready:
            return None
        with anyio.move_on_after(self.startup):
            while not (life.ready or life.ended):
                await life.changed()
        if life.ready:
            return None
        if not (life.ended or life.stopping):
            life.fail(TimeoutError(f"{self.path} was not ready within {self.startup:g} s"))
            life.request_stop()
        await life.escort()
        if life.error is not None:
            return life.error
        if life.stopping:
            return NotRunning(f"{self.path} was stopped before it was ready")
        return RuntimeError(f"{self.path} returned without calling task_status.started()")

    def became_ready(self, value: object) -> None:
        self.value = value
        self.restarts += self.established
        self.tree.report("restart" if self.established else "start", self)
        self.established = True

    def life_ended(self, life: Life) -> None:
        self.life = None
        if life.error is not None and not isinstance(life.error, Exception):
            self.tree.end_with(life.error)
            self.leave()
        elif life.error is not None and (self.established or self.leaving):
            self.tree.report("crash", self, life.error)
        elif life.ready:
            self.tree.report("stop", self)
        if self.parent is None:
            self.forget()
        else:
            self.parent.child_exited(self, life)

    def leave(self) -> None:
        if not self.leaving:
            self.leaving = True
            self.on_leaving()

    def begin_stop(self) -> None:
        """Stop for good. The stop goes on whether or not anyone waits for it."""
        self.leave()
        if self.recovery is not None:
            self.recovery.cancel()
        if self.life is None:
            self.forget()
        elif not self.life.stopping:
            self.life.request_stop()
            self.tree.start_soon(self.life.escort)

    def forget(self) -> None:
        if self.gone:
            return
        self.leave()
        self.gone = True
        self.context = Context()  # It leads to the starter's life, and from there to earlier ones.
        if self.parent is not None:
            self.parent.remove(self)
        self.on_gone()
        self.notify()

    async def wait_gone(self) -> None:
        while not self.gone:
            await self.changed()


class TaskNode(Node):
    """An async function as a child."""

    __slots__ = ("_function", "_takes_status")

    def __init__(
        self,
        parent: Branch,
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
        path = place(parent, name, name_of(function))
        if not callable(function):
            raise TypeError(f"{path}: start takes an async function, not {function!r}")
        super().__init__(
            parent.tree, path, restart, *limits(parent, path, restart, shutdown, startup)
        )
        self._function = function
        signature = inspect.signature(function)
        self._takes_status = "task_status" in signature.parameters
        try:
            signature.bind(**({"task_status": None} if self._takes_status else {}))
        except TypeError as error:
            raise TypeError(f"{path}: {error}; give it with functools.partial") from None

    async def run(self, life: Life) -> None:
        restarted = self.established
        work = self._function(task_status=life) if self._takes_status else self._function()
        if not inspect.isawaitable(work):
            raise TypeError(f"{self.path} must be an async function: write `async def`")
        if not self._takes_status:
            life.started()
        # Watching costs a little at each await, so it begins with the first restart.
        await (noting_when_it_failed(work, life) if restarted else work)


def name_of(function: object) -> str:
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def place(parent: Branch, name: str | None, stem: str) -> str:
    """The path of a new child, whose name is generated from `stem` if it has none."""
    if name is None:
        name = parent.tree.new_name(stem)
    else:
        check_name(name)
    return f"{parent.path}/{name}" if parent.path else name


def limits(
    parent: Branch, path: str, restart: Restart, shutdown: float | None, startup: float | None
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
