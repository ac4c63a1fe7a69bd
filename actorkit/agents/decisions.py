"""What a durable run has decided, so that it decides the same after a deploy.

A run's choices depend on settings: its budget, its context policy, its tools and their approvals.
If a turn that runs again chose anew, it would deny or repeat work that is finished. So each choice
is recorded before the work that follows from it, and new settings apply only to new choices.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, TypeVar

from ..journal import current_journal, entered

T = TypeVar("T")


class Decisions:
    """The choices at one point of a run. Outside a durable turn, nothing is recorded."""

    def __init__(self, name: str, *identity: object) -> None:
        self._journal = journal = current_journal()
        self._step = None if journal is None else journal.match(name, *identity)

    @property
    def is_durable(self) -> bool:
        return self._step is not None

    @property
    def may_be_format_1(self) -> bool:
        """The turn was begun by the first release, which recorded no choices."""
        return self._journal is not None and self._journal.has_format_1_steps

    def has(self, name: str) -> bool:
        return self._step is not None and self._step.finished and name in self._step.value

    def decide(self, name: str, value: T, kind: object = Any) -> T:
        """Return the recorded choice, or else record this one. It is written with the next call."""
        if (step := self._step) is None:
            return value
        journal, choices = step.journal, step.value if step.finished else {}
        title = f"{journal.turn_loop.path}: the {name} of a run"
        if name in choices:
            recorded: T = journal.codec.decode(choices[name], kind, title)
            return recorded
        journal.record_note(step, choices | {name: journal.codec.encode(value, kind, title)})
        return value

    async def decide_by(self, name: str, work: Callable[[], Awaitable[T]]) -> T:
        """The same as `keep`, for a choice that takes calls of tools or models to make."""
        value: Any = None
        if self.has(name):
            await self.replay(work)
        else:
            with self.branch():
                value = await work()
        choice: T = self.decide(name, value)
        self.close_branch()
        return choice

    async def replay(self, work: Callable[[], Awaitable[object]]) -> None:
        """Go through finished work again, so that the trace shows it, but make no call.

        New code may fail here, which does not matter: the caller has the recorded outcome.
        """
        with suppress(Exception), self.branch(replay_only=True):
            await work()

    def branch(
        self, *, replay_only: bool = False, flush_later: bool = False
    ) -> AbstractContextManager[None]:
        """The calls that are made in this block are recorded as belonging to this point."""
        if (step := self._step) is None:
            return nullcontext()
        place = step.journal.branch_place(step.id)
        replay_only = replay_only or place.replay_only
        return entered(place._replace(replay_only=replay_only, flush_later=flush_later))

    def close_branch(self) -> None:
        """No later call may take a record that is left over in this lane."""
        if self._step is not None:
            self._step.journal.matcher.pass_by([self._step.id])

    async def flush(self) -> None:
        if self._journal is not None:
            await self._journal.flush()
