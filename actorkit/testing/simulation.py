"""What a scenario is given."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from random import Random
from typing import Any

import anyio

from ..core.ref import Ref
from ..core.turns import Turns
from ..tools.tool import Tool
from .faults import Fault, Faults


class InjectedCrash(Exception):
    """What `crash_anywhere` makes a turn fail with."""


class Simulation:
    """One run of a scenario. `random` is seeded by the run, for the scenario's own choices."""

    def __init__(
        self, faults: Faults, stubs: dict[object, Callable[..., Any]], random: Random
    ) -> None:
        self.random = random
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

    def crash_anywhere(self, ref: Ref[Any]) -> AbstractContextManager[object]:
        """In successive runs, crash the actor at each moment of its turns, until the block ends.

        Those are the moments at which a turn is suspended, and the one just before it commits.
        """
        runtime, path = ref._runtime, ref.path
        text = f"{path} is made to crash"

        def in_a_turn() -> list[Turns]:
            inbox = runtime.inboxes.get(path)
            return (
                [each for each in inbox.takers if each.message and not each.ending] if inbox else []
            )

        def crash(turns: Turns) -> None:
            turns.end(InjectedCrash(f"{path} was crashed by crash_anywhere"))

        def before_commit(turns: Turns) -> None:
            if turns in in_a_turn():
                self._faults.pass_a_point(Fault(text, lambda: True, lambda: crash(turns)))

        fault = Fault(
            text, lambda: bool(in_a_turn()), lambda: crash(self.random.choice(in_a_turn()))
        )
        self._faults.armed.append(fault)
        runtime.before_commit.append(before_commit)
        block = ExitStack()
        block.callback(self._faults.armed.remove, fault)
        block.callback(runtime.before_commit.remove, before_commit)
        return block

    def stub(self, tool: Tool[..., Any], fake: Callable[..., Any]) -> None:
        """For this run, replace the tool's body by `fake`, plain or async.

        Its guards, timeout and retries stay.
        """
        if not isinstance(tool, Tool):
            raise TypeError(f"only a @tool can be stubbed, and {tool!r} is not one")
        if not callable(fake):
            raise TypeError(f"the fake for {tool.__name__} must be a function, not {fake!r}")
        self._stubs[tool._identity] = fake
