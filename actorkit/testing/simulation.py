"""What a scenario is given."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from random import Random
from typing import Any

import anyio
import attrs

from ..base import stored_as
from ..core import Ref, TurnLoop
from ..store import Store
from ..tools import Tool
from .killing import Program, SimulatedStore, current_program


@stored_as("actorkit.testing.simulation.InjectedCrash")
class InjectedCrash(Exception):
    """What `crash_anywhere` makes a turn fail with."""


@attrs.define(eq=False)
class Fault:
    text: str
    is_possible: Callable[[], bool]
    inject: Callable[[], None]


@attrs.define(eq=False)
class FaultInjector:
    """Counts the points of a run from 1, over all its blocks. A run is struck at most once."""

    _target: int
    _on_injection: Callable[[str], None]
    armed: list[Fault] = attrs.Factory(list)
    points: int = 0
    injected: bool = False

    def pass_point(self, fault: Fault) -> None:
        if self.injected or not fault.is_possible():
            return
        self.points += 1
        if self.points == self._target:
            self.injected = True
            self._on_injection(fault.text)
            fault.inject()


class Simulation:
    """One run of a scenario. `random` is seeded by the run, for the scenario's own choices.

    `store` is empty at the start of each run, and outlives the systems that open it.
    """

    def __init__(
        self, faults: FaultInjector, stubs: dict[object, Callable[..., object]], random: Random
    ) -> None:
        self.random = random
        self.store: Store = SimulatedStore()
        self._faults = faults
        self._stubs = stubs

    @contextmanager
    def cancel_anywhere(self) -> Iterator[anyio.CancelScope]:
        """In successive runs, cancel the block at each moment at which it is suspended.

        That is between every two steps of any task, so also after it has been woken and before
        it runs. Gives the cancel scope, whose `cancelled_caught` says what happened.
        """
        with anyio.CancelScope() as scope:
            fault = Fault("the block is cancelled", lambda: not scope.cancel_called, scope.cancel)
            self._faults.armed.append(fault)
            try:
                yield scope
            finally:
                self._faults.armed.remove(fault)

    @contextmanager
    def kill_anywhere(self) -> Iterator[anyio.CancelScope]:
        """In successive runs, end the system inside as `kill -9` would, at each moment.

        From then on its writes, sends and tool calls have no effect, and its errors do not count.
        Gives a cancel scope, whose `cancel_called` says whether it was killed.
        """
        program = Program()
        fault = Fault("the program is killed", lambda: not program.killed, program.kill)
        token = current_program.set(program)
        self._faults.armed.append(fault)
        try:
            with program.scope:
                yield program.scope
        except Exception:
            if not program.killed:
                raise
        finally:
            self._faults.armed.remove(fault)
            current_program.reset(token)

    def crash_anywhere(self, ref: Ref[Any]) -> AbstractContextManager[object]:
        """In successive runs, crash the actor at each moment of its turns.

        Those are the moments at which a turn is suspended, and the one just before it commits.
        It covers the messages sent up to the end of the block, and all that they cause.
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
        """For this run, replace the tool's body by `fake`, plain or async.

        Its guards, timeout and retries stay.
        """
        if not isinstance(tool, Tool):
            raise TypeError(f"only a @tool can be stubbed, and {tool!r} is not one")
        if not callable(fake):
            raise TypeError(f"the fake for {tool.__name__} must be a function, not {fake!r}")
        self._stubs[tool._identity] = fake
