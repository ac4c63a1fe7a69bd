"""Tool calls, `gather` and `race` in a durable turn."""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio

from ..data.arguments import Arguments
from ..data.digests import digest, likeness, named, outline, title_of
from ..data.hints import result_type
from ..errors import OutcomeUnknown, ReplayDiverged

if TYPE_CHECKING:
    from .journal import Journal, Lane, Step

# How long the turn's own subtasks get to come to their recorded calls.
CATCHING_UP = 0.05

Call = Callable[[], Awaitable[Any]]


class Beginning:
    """Recorded after a tool's guards, so that a call which only waited for them has not begun."""

    def __init__(self, step: Step) -> None:
        self._step = step
        journal = step.journal
        self.key = digest(journal.ticket.inbox.storage.id, journal.ticket.turn, step.id)

    async def announce(self) -> None:
        step = self._step
        await step.journal.flush(begun=None if step.recorded else step)

    async def note_wait(self, seconds: float) -> None:
        """A server has asked for it, and a restart must not cut it short."""
        journal = self._step.journal
        if self._step.recorded:
            journal.record(self._step, not_before=journal.turns.runtime.now() + seconds)
            await journal.flush()

    async def wait_as_asked(self) -> None:
        if (until := self._step.fields.get("not_before")) is not None:
            await anyio.sleep(max(until - self._step.journal.turns.runtime.now(), 0))


class Calls:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    async def tool(
        self,
        function: Callable[..., Any],
        arguments: Arguments,
        call: Callable[[Beginning], Awaitable[Any]],
        *,
        as_text: bool,
        may_repeat: bool,
        raises: tuple[type[Exception], ...],
    ) -> Any:
        journal, name = self._journal, title_of(function)
        step = journal.match(name, outline(function), named(function, arguments))
        path = journal.ticket.inbox.path
        if not (may_repeat or step.finished):
            if step.recorded:
                raise OutcomeUnknown(
                    f"{path}: the tool {name} was cut off, and may or may not have taken effect."
                    " Catch this error to find out"
                )
            if await self._has_left_the_path(name):
                raise ReplayDiverged(
                    f"{path}: this turn runs again, and calls the tool {name} with other arguments"
                    " than before. Take time and ids from self.system, and outside data from tools"
                )
        work = partial(call, Beginning(step))
        return await journal.run(step, work, str if as_text else result_type(function), raises)

    async def _has_left_the_path(self, name: str) -> bool:
        """Whether a recorded call of this tool is left over, which no other branch will make."""
        count = None
        while True:
            ahead = self._journal.steps_ahead()
            if not any(step.fields["name"] == name for step in ahead):
                return False
            if all(self._journal.is_beside(step.lane) for step in ahead):
                return False
            if len(ahead) == count:
                return True
            count = len(ahead)
            await anyio.sleep(CATCHING_UP)

    async def gather(
        self, calls: Sequence[Call], run: Callable[[list[Call]], Awaitable[Any]]
    ) -> Any:
        """A branch is named by what it calls, so that it keeps its lane if the order changes."""
        lanes, seen = {}, Counter[str | None]()
        for call in calls:
            seen[name := likeness(call)] += 1
            lanes[f"{name}:{seen[name]}"] = call
        return await self._in_lanes(lanes, run)

    async def race(
        self, calls: Sequence[Call], run: Callable[[list[Call]], Awaitable[tuple[int, Any]]]
    ) -> Any:
        """Once a race has been won, only its winner runs again."""
        journal = self._journal
        step = journal.match("race", [outline(call) for call in calls])
        lanes = {f"{step.id}:{index}": call for index, call in enumerate(calls)}
        if step.finished:
            winner = f"{step.id}:{step.fields['value']}"
            journal.pass_by(lanes.keys() - {winner})
            return (await self._in_lanes({winner: lanes[winner]}, run))[1]
        journal.record(step, note=True)  # Its branches' calls must find their race again.
        index, value = await self._in_lanes(lanes, run)
        journal.record(step, value=index)
        journal.pass_by(lanes)
        return value

    async def _in_lanes(
        self, calls: dict[str, Call], run: Callable[[list[Call]], Awaitable[Any]]
    ) -> Any:
        journal = self._journal
        here, open_lanes = journal.place().lane, journal.open_lanes
        lanes = {(*here, name): call for name, call in calls.items()}

        async def branch(lane: Lane) -> Any:
            journal.enter_lane(lane)
            try:
                return await lanes[lane]()
            finally:
                open_lanes.discard(lane)

        open_lanes.update(lanes)
        try:
            return await run([partial(branch, lane) for lane in lanes])
        finally:
            open_lanes.difference_update(lanes)
