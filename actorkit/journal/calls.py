"""Records and replays the tool calls, `gather`, `race` and named branches of a durable turn."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

import anyio

from ..base import OutcomeUnknown, ReplayDiverged, explicit_name
from ..codec import (
    Arguments,
    TypeHint,
    arguments_by_name,
    digest,
    name_and_bound_digests,
    plain_function,
    result_type,
)
from ..core import Runtime, logger
from ..store import ABSENT
from .branch_names import branch_names_for
from .inspection import digest_of_code, traits_of_tools
from .journal import Journal
from .matcher import TASK_NAMING_ADVICE, CallIdentity, Undecided
from .position import current_position, lane_part_for, use_position
from .scratchpad_watch import ScratchpadWatch
from .step import Step

T = TypeVar("T")
R = TypeVar("R")
AsyncCall = Callable[[], Awaitable[T]]

_MAX_WARNINGS = 1000


class CallStart:
    """Lets a tool record the start of its call once its guards have admitted the call.

    A call that was cut off while it only waited for its guards therefore counts as never begun.
    """

    def __init__(self, step: Step) -> None:
        self._step = step
        journal = step.journal
        self.key = digest(journal.store_id, journal.owner.turn, step.id)

    async def record_start(self) -> None:
        await self._step.journal.flush(begun=None if self._step.recorded else self._step)

    async def record_start_later(self) -> None:
        """Save a commit by writing the start together with the result, if nothing else is due.

        Only a call that may be repeated, and that needs no idempotency key, can do this.
        """
        journal = self._step.journal
        if journal.has_unwritten_steps() or not journal.owner.is_stored:
            await self.record_start()
        else:
            journal.record(self._step)

    async def record_retry_delay(self, seconds: float) -> None:
        """Record a delay that a server has asked for, so that a restart does not shorten it."""
        journal = self._step.journal
        if self._step.recorded:
            self._step.not_before = journal.turn_loop.runtime.now() + seconds
            journal.record(self._step)
            await journal.flush()

    async def wait_for_retry_delay(self) -> None:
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
        returns: TypeHint | None,
        in_a_thread: bool,
        may_repeat: bool,
        raises: tuple[type[Exception], ...],
    ) -> T:
        """Return the recorded result of a tool call, or else await `call` and record its result.

        Raises:
            OutcomeUnknown: An earlier run was cut off during the call, and `may_repeat` is false.
            ReplayDiverged: The call cannot be safely matched with the records.
        """
        journal, (title, bound) = self._journal, name_and_bound_digests(function)
        name, given = record_name or title, arguments_by_name(function, arguments)
        describe = partial(self._identify, bound=bound, given=given, hints=hints)
        step = await journal.claim(identity := describe(name, bound_to))
        if step is None and name != title and journal.matcher.has_records:
            # A deploy may have added a `record_name` to the tool since the earlier run.
            with suppress(Undecided):
                step = journal.matcher.claim(describe(title, function), is_note=False)
        step = journal.step_for(identity, step)
        work: AsyncCall[T] = partial(call, CallStart(step))
        if step.finished:
            self._check_no_change_is_lost(step, function)
        else:
            await journal.check_new_call_allowed()
            if step.recorded and not may_repeat:
                raise OutcomeUnknown(
                    f"{journal.path}: the tool {name} was cut off, and may or may not have"
                    " taken effect. Catch this error, and ask the service whether it has"
                )
            await journal.divergence.check(step, (bound, given), must_not_repeat=not may_repeat)
            if step.task is not None and not step.recorded:
                self._warn_of_identical_call(step)
            watch = ScratchpadWatch(journal.turn_loop.actor)
            # actorkit's own tools have explicit names, and need no watching.
            if explicit_name(plain_function(function)) is None and watch.is_reachable_from(
                function, arguments
            ):
                work = partial(
                    self._call_watching_scratchpad, watch, step, function, work, in_a_thread
                )
        value_type = result_type(function) if returns is None else returns
        return await journal.run(step, work, value_type, raises, in_a_thread=in_a_thread)

    def _identify(
        self,
        name: str,
        bound_to: object,
        bound: list[str | None],
        given: object,
        hints: dict[str, str],
    ) -> CallIdentity:
        traits = traits_of_tools({"": bound_to}, hints)
        identity = self._journal.identify(name, (name, bound), given, traits=traits)
        return identity._replace(has_arguments=any(bound) or bool(given))

    def _warn_of_identical_call(self, step: Step) -> None:
        """Warn the developer now, because after a restart the same situation is an error."""
        if self._journal.matcher.has_identical_call(step):
            self._warn_once(
                f"two tasks make the same call of {step.name}, so a turn that runs again could"
                f" not tell their records apart. {TASK_NAMING_ADVICE}"
            )

    async def _call_watching_scratchpad(
        self,
        watch: ScratchpadWatch,
        step: Step,
        function: Callable[..., object],
        call: AsyncCall[T],
        in_a_thread: bool,
    ) -> T:
        try:
            if not in_a_thread:
                return await watch.watch_coroutine(call)
            if self._journal.matcher.open_lanes or step.task is not None:
                return await call()  # Another task might be what changes the scratchpad.
            with watch.watch_block():
                return await call()
        finally:
            if watch.has_changed:
                step.changed_scratchpad = _code_digest_of(function)
                self._warn_once(_scratchpad_change_text(step))

    def _check_no_change_is_lost(self, step: Step, function: Callable[..., object]) -> None:
        """Raise if the skipped call changed the scratchpad, unless the tool's code has changed.

        If the code has changed, we assume that the deploy has moved the change out of the tool.
        """
        version = step.changed_scratchpad
        if version is not None and version == _code_digest_of(function):
            raise ReplayDiverged(f"{self._journal.path}: {_scratchpad_change_text(step)}")

    def _warn_once(self, text: str) -> None:
        turn_loop = self._journal.turn_loop
        given = turn_loop.runtime.service(_warnings_given)
        if text not in given and len(given) < _MAX_WARNINGS:
            given.add(text)
            logger.warning("%s: %s", turn_loop.path, text)

    @contextmanager
    def named_branch(self, name: object) -> Iterator[None]:
        journal = self._journal
        position = journal.branch_position(lane_part_for(name))._replace(is_named=True)
        if position.lane in (open_lanes := journal.matcher.open_lanes):
            raise ValueError(f"{journal.path}: two branches that run at once have one name")
        open_lanes.add(position.lane)
        try:
            with use_position(position):
                yield
        finally:
            open_lanes.discard(position.lane)

    async def gather(
        self, calls: Sequence[AsyncCall[T]], run: Callable[[list[AsyncCall[T]]], Awaitable[list[T]]]
    ) -> list[T]:
        names = branch_names_for(self._journal, calls)
        return await self._run_in_lanes(dict(zip(names, calls, strict=True)), run)

    async def race(
        self,
        calls: Sequence[AsyncCall[T]],
        run: Callable[[list[AsyncCall[T]]], Awaitable[tuple[int, T]]],
    ) -> T:
        """If an earlier run has recorded the winner, only the winning branch runs again."""
        journal = self._journal
        step = journal.match("race", [name_and_bound_digests(call) for call in calls])
        lanes = {f"{step.id}:{index}": call for index, call in enumerate(calls)}
        if step.finished:
            winner = f"{step.id}:{step.value}"
            journal.matcher.skip_lanes(lanes.keys() - {winner})
            return (await self._run_in_lanes({winner: lanes[winner]}, run))[1]
        # The lanes contain the step's id, so record the step before the branches make any call.
        journal.record_note(step, ABSENT)
        index, value = await self._run_in_lanes(lanes, run)
        journal.record_note(step, index)
        journal.matcher.skip_lanes(lanes)
        return value

    async def _run_in_lanes(
        self, calls: dict[str, AsyncCall[T]], run: Callable[[list[AsyncCall[T]]], Awaitable[R]]
    ) -> R:
        journal = self._journal
        parent, open_lanes = journal.branch_position(), journal.matcher.open_lanes
        lanes = {(*parent.lane, name): call for name, call in calls.items()}

        async def branch(lane: tuple[str, ...]) -> T:
            task = journal.turn_loop.runtime.loop.current_task()
            current_position.set(parent._replace(task=task, lane=lane, flush_later=False))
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


def _code_digest_of(function: Callable[..., object]) -> str:
    code = getattr(plain_function(function), "__code__", None)
    return "" if code is None else digest_of_code(code)


def _scratchpad_change_text(step: Step) -> str:
    return (
        f"the tool {step.name} changes the scratchpad. A turn that runs again skips a finished"
        " tool, so the change would be lost. Return the value, and let the handler store it"
    )
