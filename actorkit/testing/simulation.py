"""`Simulation`, through which a scenario stubs tools and allows faults, and the fault injector."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from random import Random
from typing import TYPE_CHECKING, Any, Literal

import anyio
import attrs

from supervisors.utils import check_choice

from ..base import anyio_internals, current_loop, stored_as
from ..core import Ref, TurnLoop
from ..store import Store
from ..tools import Tool
from .killing import Program, SimulatedStore, current_program

if TYPE_CHECKING:
    from .scheduler import Scheduler


@stored_as("actorkit.testing.simulation.InjectedCrash")
class InjectedCrash(Exception):
    """The error with which `crash_anywhere` makes a turn fail.

    An asker gets `ActorCrashed`, with this error as its `__cause__`.
    """


@attrs.define(eq=False)
class Fault:
    text: str
    is_possible: Callable[[], bool]
    inject: Callable[[], None]


@attrs.define(eq=False)
class FaultInjector:
    """Counts the points at which a fault is possible, and injects one fault at the target point.

    Points are numbered from 1, across all the `*_anywhere` blocks of a run.
    """

    _target: int
    _on_injection: Callable[[str], None]
    armed: list[Fault] = attrs.Factory(list)
    points: int = 0
    injected: bool = False

    @contextmanager
    def arming(self, fault: Fault) -> Iterator[None]:
        self.armed.append(fault)
        try:
            yield
        finally:
            self.armed.remove(fault)

    def pass_point(self, fault: Fault) -> None:
        if self.injected or not fault.is_possible():
            return
        self.points += 1
        if self.points == self._target:
            self.injected = True
            self._on_injection(fault.text)
            fault.inject()


class Simulation:
    """The argument of a scenario. Each run gets a new `Simulation`.

    The `*_anywhere` blocks say where a fault may happen. A run has at most one fault, however many
    blocks the scenario has, and some runs have none.

    Attributes:
        random: A generator for the scenario's own random choices. The run seeds it.
        store: A store that is empty at the start of each run. It outlives the systems that open it.
    """

    def __init__(
        self,
        faults: FaultInjector,
        stubs: dict[object, Callable[..., object]],
        random: Random,
        scheduler: Scheduler,
    ) -> None:
        self.random = random
        self.store: Store = SimulatedStore()
        self._faults = faults
        self._stubs = stubs
        self._scheduler = scheduler

    @contextmanager
    def cancel_anywhere(
        self, *, by: Literal["both", "scope", "task"] = "both"
    ) -> Iterator[anyio.CancelScope]:
        """Cancel the block at a different moment in each run.

        The block can be cancelled between any two steps of any task. This includes the moment after
        the block has been woken and before it runs. The scenario continues after the block.

        Args:
            by: How the block is cancelled on asyncio. "task" calls `Task.cancel()`, as
                `asyncio.timeout` does: it interrupts one await, even inside a shielded scope.
                "scope" cancels an anyio cancel scope: it interrupts every await that is not
                shielded. "both" tries each way at each moment. trio has only cancel scopes.

        Yields:
            A cancel scope. Its `cancelled_caught` says whether the block was cancelled, in either
            way. Its `cancel_called` is also true if the block swallowed the cancellation.
        """
        check_choice("cancel_anywhere: by", by, ("both", "scope", "task"))
        task = current_loop().current_task()
        with anyio.CancelScope() as scope, ExitStack() as ways:
            if by != "task" or not isinstance(task, asyncio.Task):
                text = "the block is cancelled"
                if isinstance(task, asyncio.Task):
                    text += ' by="scope", which also cancels the awaits of its clean-up'
                fault = Fault(text, lambda: not scope.cancel_called, scope.cancel)
                ways.enter_context(self._faults.arming(fault))
            if by != "scope" and isinstance(task, asyncio.Task):
                ways.enter_context(self._cancelling_task(task, scope))
            yield scope

    @contextmanager
    def _cancelling_task(
        self, task: asyncio.Task[object], scope: anyio.CancelScope
    ) -> Iterator[None]:
        """Cancel the task as `asyncio.timeout` does, and let `scope` catch the cancellation."""
        earlier_requests, was_cancelled = task.cancelling(), False

        def cancel() -> None:
            nonlocal was_cancelled
            was_cancelled = task.cancel()

        text = "the block is cancelled by Task.cancel()"
        try:
            with self._faults.arming(Fault(text, lambda: not scope.cancel_called, cancel)):
                try:
                    yield
                finally:
                    if was_cancelled:
                        task.uncancel()
                        scope.cancel()
        except asyncio.CancelledError:
            if was_cancelled and task.cancelling() <= earlier_requests:
                raise anyio_internals.cancellation_of(scope) from None
            raise

    @contextmanager
    def kill_anywhere(self) -> Iterator[anyio.CancelScope]:
        """Kill the system that the block opens, at a different moment in each run.

        This simulates `kill -9`. After the kill, the block's writes, sends and tool calls have no
        effect, and its errors are ignored. Tasks that it has started with `asyncio.create_task` are
        cancelled. Unlike in a real kill, `finally` blocks still run.

        Open the system inside the block, with `store=sim.store`. The scenario continues after the
        block, and can open that store again.

        Yields:
            A cancel scope. Its `cancel_called` says whether the block was killed.
        """
        program = Program()
        fault = Fault("the program is killed", lambda: not program.killed, program.kill)
        token = current_program.set(program)
        try:
            with self._faults.arming(fault), program.scope:
                yield program.scope
        except Exception:
            if not program.killed:
                raise
        finally:
            current_program.reset(token)
            if program.killed:
                self._scheduler.cancel_killed_work()

    def crash_anywhere(self, ref: Ref[Any]) -> AbstractContextManager[object]:
        """Crash an actor with `InjectedCrash`, at a different moment of its turns in each run.

        The actor can crash wherever a turn is suspended, and just before a turn commits. This
        covers the messages that are sent up to the end of the `with` block, and everything that
        they cause.

        Args:
            ref: The ref that `spawn` returned.

        Returns:
            A context manager for a plain `with` statement.

        Raises:
            TypeError: `ref` is not a ref.
        """
        if not isinstance(ref, Ref):
            raise TypeError(f"crash_anywhere takes the ref that spawn returned, not {ref!r}")
        runtime, path = ref._runtime, ref.path
        text, last_serial = f"{path} is made to crash", math.inf

        def in_a_turn() -> list[TurnLoop]:
            inbox = runtime.inboxes.get(path)
            return [
                turn_loop
                for turn_loop in (inbox.turn_loops if inbox else ())
                if turn_loop.message
                and turn_loop.message.first_serial <= last_serial
                and not turn_loop.ending
            ]

        def crash(turn_loop: TurnLoop) -> None:
            turn_loop.end(InjectedCrash(f"{path} was crashed by crash_anywhere"))

        def before_commit(turn_loop: TurnLoop) -> None:
            self._faults.pass_point(
                Fault(text, lambda: turn_loop in in_a_turn(), lambda: crash(turn_loop))
            )

        def close() -> None:
            nonlocal last_serial
            last_serial = runtime.sent

        self._faults.armed.append(
            Fault(text, lambda: bool(in_a_turn()), lambda: crash(self.random.choice(in_a_turn())))
        )
        runtime.before_commit.append(before_commit)
        block = ExitStack()
        block.callback(close)
        return block

    def stub(self, tool: Tool[..., Any], fake: Callable[..., object]) -> None:
        """Replace a tool's body for this run. The tool's guards, timeout and retries still apply.

        Args:
            tool: A function that is decorated with `@tool`.
            fake: A plain or async function that is called with the tool's arguments.

        Raises:
            TypeError: `tool` is not a tool, or `fake` is not a function.
        """
        if not isinstance(tool, Tool):
            raise TypeError(f"only a @tool can be stubbed, and {tool!r} is not one")
        if not callable(fake):
            raise TypeError(f"the fake for {tool.__name__} must be a function, not {fake!r}")
        self._stubs[tool._identity] = fake
