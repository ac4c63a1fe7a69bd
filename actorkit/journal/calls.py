"""Tool calls, `gather` and `race` in a durable turn."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

import anyio

from ..base import OutcomeUnknown, ReplayDiverged, explicit_name
from ..codec import Arguments, digest, named, outline, plain_function, result_type
from ..core import Runtime, logger
from ..store import ABSENT
from .branch_names import names_of_branches
from .inspection import digest_of_code, traits_of_tools
from .journal import Journal
from .matching import HOW_TO_NAME_TASKS, CallIdentity, Undecided
from .place import NAMED, current_place, entered
from .scratchpad_changes import ScratchpadWatch
from .step import Step

T = TypeVar("T")
R = TypeVar("R")
Work = Callable[[], Awaitable[T]]

_MOST_WARNINGS = 1000


class CallStart:
    """Recorded after a tool's guards, so that a call which only waited for them has not begun."""

    def __init__(self, step: Step) -> None:
        self._step = step
        journal = step.journal
        self.key = digest(journal.store_id, journal.owner.turn, step.id)

    async def announce(self) -> None:
        step = self._step
        await step.journal.flush(begun=None if step.recorded else step)

    async def note_wait(self, seconds: float) -> None:
        """Record a pause that a server has asked for, so that a restart does not shorten it."""
        journal = self._step.journal
        if self._step.recorded:
            self._step.not_before = journal.turn_loop.runtime.now() + seconds
            journal.record(self._step)
            await journal.flush()

    async def wait_as_asked(self) -> None:
        if (until := self._step.not_before) is not None:
            await anyio.sleep(max(until - self._step.journal.turn_loop.runtime.now(), 0))


class JournaledCalls:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    async def tool(
        self,
        function: Callable[..., object],
        arguments: Arguments,
        call: Callable[[CallStart], Awaitable[T]],
        *,
        record_name: str | None,
        bound_to: object,
        hints: dict[str, str],
        as_text: bool,
        in_a_thread: bool,
        may_repeat: bool,
        raises: tuple[type[Exception], ...],
    ) -> T:
        journal, (title, bound) = self._journal, outline(function)
        name, given = record_name or title, named(function, arguments)
        describe = partial(self._identify, bound=bound, given=given, hints=hints)
        step = await journal.claim(identity := describe(name, bound_to))
        if step is None and name != title and journal.matcher.has_records:
            with suppress(Undecided):  # A deploy may have given the same tool a name.
                step = journal.matcher.claim(describe(title, function), is_note=False)
        step = step or journal.new_step(identity)
        work: Work[T] = partial(call, CallStart(step))
        if step.finished:
            self._check_that_nothing_is_lost(step, function)
        else:
            await journal.before_a_new_call()
            if step.recorded and not may_repeat:
                raise OutcomeUnknown(
                    f"{journal.path}: the tool {name} was cut off, and may or may not have"
                    " taken effect. Catch this error to find out"
                )
            await journal.divergence.check(step, (bound, given), must_not_repeat=not may_repeat)
            if step.task is not None and not step.recorded:
                self._warn_of_twin(step)
            watch = ScratchpadWatch(journal.turn_loop.actor)  # Our own tools need no watching.
            if explicit_name(plain_function(function)) is None and watch.is_within_reach_of(
                function, arguments
            ):
                work = partial(self._watching, watch, step, function, work, in_a_thread)
        kind = str if as_text else result_type(function)
        return await journal.run(step, work, kind, raises, in_a_thread=in_a_thread)

    def _identify(
        self, name: str, bound_to: object, bound: list[object], given: object, hints: dict[str, str]
    ) -> CallIdentity:
        traits = traits_of_tools({"": bound_to}, hints)
        identity = self._journal.identify(name, (name, bound), given, traits=traits)
        return identity._replace(has_arguments=any(bound) or bool(given))

    def _warn_of_twin(self, step: Step) -> None:
        """A developer should hear of it before a restart in production turns it into an error."""
        if self._journal.matcher.has_twin(step):
            self._warn_once(
                f"two tasks make the same call of {step.name}, so a turn that runs again could"
                f" not tell their records apart. {HOW_TO_NAME_TASKS}"
            )

    async def _watching(
        self, watch: ScratchpadWatch, step: Step, function: object, call: Work[T], in_a_thread: bool
    ) -> T:
        try:
            if not in_a_thread:
                return await watch.in_this_task(call)
            if self._journal.matcher.open_lanes or step.task is not None:
                return await call()  # A change might be the work of another task.
            with watch.meanwhile():
                return await call()
        finally:
            if watch.has_changed:
                step.changed_scratchpad = _version_of(function)
                self._warn_once(_must_not_change(step))

    def _check_that_nothing_is_lost(self, step: Step, function: object) -> None:
        """If the tool's code is new, the deploy is taken to have moved the change out of it."""
        version = step.changed_scratchpad
        if version is not None and version == _version_of(function):
            raise ReplayDiverged(f"{self._journal.path}: {_must_not_change(step)}")

    def _warn_once(self, text: str) -> None:
        turn_loop = self._journal.turn_loop
        given = turn_loop.runtime.service(_warnings_given)
        if text not in given and len(given) < _MOST_WARNINGS:
            given.add(text)
            logger.warning("%s: %s", turn_loop.path, text)

    @contextmanager
    def named_branch(self, name: object) -> Iterator[None]:
        journal = self._journal
        if (mark := digest(name)) is None:
            raise TypeError(f"a branch's name is data, such as text, not {type(name).__name__}")
        place = journal.branch_place(NAMED + mark)._replace(is_named=True)
        if place.lane in (open_lanes := journal.matcher.open_lanes):
            raise ValueError(f"{journal.path}: two branches that run at once have one name")
        open_lanes.add(place.lane)
        try:
            with entered(place):
                yield
        finally:
            open_lanes.discard(place.lane)

    async def gather(
        self, calls: Sequence[Work[T]], run: Callable[[list[Work[T]]], Awaitable[list[T]]]
    ) -> list[T]:
        names = names_of_branches(self._journal, calls)
        return await self._in_lanes(dict(zip(names, calls, strict=True)), run)

    async def race(
        self, calls: Sequence[Work[T]], run: Callable[[list[Work[T]]], Awaitable[tuple[int, T]]]
    ) -> T:
        """Once a race has been won, only its winner runs again."""
        journal = self._journal
        step = journal.match("race", [outline(call) for call in calls])
        lanes = {f"{step.id}:{index}": call for index, call in enumerate(calls)}
        if step.finished:
            winner = f"{step.id}:{step.value}"
            journal.matcher.pass_by(lanes.keys() - {winner})
            return (await self._in_lanes({winner: lanes[winner]}, run))[1]
        journal.record_note(step, ABSENT)  # Its branches' calls must find their race again.
        index, value = await self._in_lanes(lanes, run)
        journal.record_note(step, index)
        journal.matcher.pass_by(lanes)
        return value

    async def _in_lanes(
        self, calls: dict[str, Work[T]], run: Callable[[list[Work[T]]], Awaitable[R]]
    ) -> R:
        journal = self._journal
        here, open_lanes = journal.branch_place(), journal.matcher.open_lanes
        lanes = {(*here.lane, name): call for name, call in calls.items()}

        async def branch(lane: tuple[str, ...]) -> T:
            owner = journal.turn_loop.runtime.loop.current_task()
            current_place.set(here._replace(owner=owner, lane=lane, flush_later=False))
            try:
                return await lanes[lane]()
            finally:
                open_lanes.discard(lane)

        open_lanes.update(lanes)
        try:
            return await run([partial(branch, lane) for lane in lanes])
        finally:
            open_lanes.difference_update(lanes)


def _warnings_given(runtime: Runtime) -> set[str]:
    return set()


def _version_of(function: object) -> str:
    code = getattr(plain_function(function), "__code__", None)
    return "" if code is None else digest_of_code(code)


def _must_not_change(step: Step) -> str:
    return (
        f"the tool {step.name} changes the scratchpad. A turn that runs again skips a finished"
        " tool, so the change would be lost. Return the value, and let the handler store it"
    )
