"""`Journal`, which holds the steps of one durable turn, writes them and replays them."""

from __future__ import annotations

import heapq
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from threading import get_ident
from typing import Any, TypeVar

import anyio
from anyio.lowlevel import checkpoint

from ..base import (
    DataError,
    NotRecorded,
    OutcomeUnknown,
    ReplayDiverged,
    Sliced,
    SliceMeter,
    StoreError,
)
from ..codec import Codec, Json, TypeHint, decode_error, encode_error, fast_dumps, fingerprint
from ..core import TurnLoop, annotate, current_turn_loop
from ..store import ABSENT, Change, Conflict, Delete, Record, Write, kinds
from .aliases import add_alias, alias_id, copies_for_aliases, number_of
from .divergence import DivergenceCheck
from .inspection import traits_of_caller
from .interfaces import JournaledMessage, TurnControl
from .matcher import CallIdentity, Matcher, Undecided
from .position import TurnPosition, UnnamedTask, current_position, lane_part_for, use_position
from .step import Step
from .traits import Traits

T = TypeVar("T")

_MAX_STEPS = 100_000
_MOST_UNWRITTEN = 1000  # One write encodes all the unwritten steps in one piece.
_FORMAT = 2


class Journal:
    """The steps of one message's turn, across all the runs of that turn."""

    def __init__(
        self, owner: JournaledMessage, control: TurnControl, codec: Codec, store_id: str
    ) -> None:
        self.owner, self.control, self.codec, self.store_id = owner, control, codec, store_id
        self.turn_loop, self.path = control.turn_loop, control.turn_loop.path
        self.steps: dict[str, Step] = {}
        self.at_turn_end: list[Change] = []
        """Changes to make in the transaction that ends the turn."""
        self.has_format_1_steps = False
        self.restored_results = 0
        """How many calls had finished when the journal was read from the store."""
        self.signal_keys: set[str] = set()
        """The keys of the stored signals that the steps have taken."""
        self._erased_paths: list[str] = []
        """The paths of the actors whose state is deleted when the turn ends."""
        self._unwritten: dict[str, Step] = {}
        self._occurrences: dict[str, int] = {}
        self._last_alias_number = 0
        self._reset_run()

    @property
    def running(self) -> bool:
        """False once the handler has ended, so that a task which outlives it records nothing."""
        return self.control.running is self.owner

    def restore(self, id: str, data: Json) -> None:
        """Add a step that is in the store, or that the caller is about to write."""
        step = self.steps[id] = Step.from_json(data, journal=self, id=id)
        self._occurrences[step.digest] = max(
            self._occurrences.get(step.digest, 0), step.occurrence + 1
        )
        if step.aliases:
            self._last_alias_number = max(self._last_alias_number, *map(number_of, step.aliases))
        self.has_format_1_steps |= step.is_format_1
        self.restored_results += step.finished and not step.is_note
        self._erased_paths += step.erase or ()
        if step.signal is not None:
            self.signal_keys.add(step.signal)

    def begin_run(self) -> Sliced[None]:
        """Make the steps of the earlier runs available to a new run."""
        self._reset_run()
        meter, copies = SliceMeter(), dict[str, Step]()
        for each in [*self.steps.values()]:
            copies.update((it.id, it) for it in copies_for_aliases(each))
            if meter.is_full_after():
                yield
        ids = [*self.steps, *copies]
        heapq.heapify(ids)  # Unlike a sort, a heap puts the ids in order a few at a time.
        while ids:
            if step := self.steps.get(id := heapq.heappop(ids)) or copies.get(id):
                self.matcher.add(step)
            if meter.is_full_after():
                yield

    def _reset_run(self) -> None:
        self.matcher = Matcher(self.path)
        self.divergence = DivergenceCheck(self)
        self._wait_deadline: float | None = None
        self._inexact_claims: dict[str, list[tuple[Step, Step]]] = {}
        """By the call's digest, each record that still needs an alias, and the description."""
        # The new run adds its records again.
        self.at_turn_end = [each for each in self.at_turn_end if not isinstance(each, Record)]

    def is_catching_up(self) -> bool:
        return any(not step.is_note for step in self.matcher.reachable_steps())

    def reachable_results(self) -> Iterator[Step]:
        """Yield the finished calls that this run can still reach without making a call."""
        for step in self.matcher.reachable_steps():
            if step.finished and not step.is_note:
                enclosing = (self.steps[id] for id in step.lane if id in self.steps)
                if all(each.finished or each.is_note for each in enclosing):
                    yield step

    def identify(self, name: str, *arguments: object, traits: Traits | None = None) -> CallIdentity:
        """Describe a call that the running task is about to make."""
        position = self.position()
        digests = fingerprint(f"{self.path}: a call of {name}", position.scope, name, arguments)
        is_in_a_thread = position.task is None
        running = None if is_in_a_thread else self.turn_loop.runtime.loop.current_task()
        task = position.unnamed_task(running)
        if position.is_named and task is position.started_by:
            task = None
        return CallIdentity(name, digests, any(arguments), position, traits or {}, task)

    def match(self, name: str, *arguments: object) -> Step:
        """Return the recorded step of a note, or else a new step. This method never waits."""
        call = self.identify(name, *arguments)
        try:
            step = self.matcher.claim(call, is_note=True)
        except Undecided as undecided:
            step = self.matcher.decide(undecided)
        return self.step_for(call, step)

    async def match_call(self, name: str, *arguments: object, traits: Traits | None = None) -> Step:
        """Return the recorded step of a call that has an effect, or else a new step."""
        call = self.identify(name, *arguments, traits=traits)
        return self.step_for(call, await self.claim(call))

    async def claim(self, call: CallIdentity) -> Step | None:
        """Return the call's record. If it may be another task's, first let that task claim it."""
        while True:
            try:
                return self.matcher.claim(call, is_note=False)
            except Undecided as error:
                undecided = error
            is_settled = partial(self.matcher.is_settled, undecided)
            if not (undecided.other_task_may_claim and await self.wait_until(is_settled)):
                return self.matcher.decide(undecided)

    async def wait_until(self, condition: Callable[[], bool]) -> bool:
        """Wait for other tasks to claim records. All such waits of a run share one time limit."""
        if self._wait_deadline is None:
            self._wait_deadline = anyio.current_time() + self.turn_loop.runtime.root.policy.startup
        with anyio.CancelScope(deadline=self._wait_deadline):
            while not condition():
                await self.matcher.changed()
        return condition()

    def step_for(self, call: CallIdentity, claimed: Step | None) -> Step:
        """Return the record that the call has claimed, or else a new step. This may start a write.

        A record that describes the call inexactly gets an alias before the digest's next new step.
        """
        if claimed is None:
            return self._new_step(call)
        if not self.matcher.describes_exactly(claimed, call):
            claims = self._inexact_claims.setdefault(digest := call.fingerprint.digest, [])
            claims.append((claimed, self._describe(call, claimed.id)))
            if len(claims) >= _MOST_UNWRITTEN:  # Otherwise one write would have to encode them all.
                self._record_aliases(digest)
        return claimed

    def _new_step(self, call: CallIdentity) -> Step:
        if len(self.steps) >= _MAX_STEPS:
            raise DataError(
                f"{self.path}: a durable turn records at most {_MAX_STEPS:,} calls; go on in"
                " another message"
            )
        self._write_if_due()
        # Aliases matter only once the digest gets a new step, so most re-runs write none.
        if (digest := call.fingerprint.digest) in self._inexact_claims:
            self._record_aliases(digest)
        occurrence = self._occurrences.get(digest, 0)
        self._occurrences[digest] = occurrence + 1
        return self._describe(call, f"{digest}.{occurrence:06}")

    def _describe(self, call: CallIdentity, id: str) -> Step:
        lane, defaults = call.position.lane, call.fingerprint.defaults
        step = Step(self, id, call.name, _FORMAT, lane, defaults, call.tool_traits)
        if call.task is not None:
            step.task, step.task_traits = self.matcher.label_of(call.task, step), call.task.traits
        return step

    def _record_aliases(self, digest: str) -> None:
        self._write_if_due()
        latest = self._occurrences.get(digest, 0) - 1
        while latest >= 0 and f"{digest}.{latest:06}" not in self.steps:
            latest -= 1  # A later run will use the id of an unrecorded step again.
        for step, description in self._inexact_claims.pop(digest):
            if step.recorded:  # A step is dropped if its start cannot be written.
                self._last_alias_number += 1
                add_alias(step, alias_id(digest, latest, self._last_alias_number), description)
                self.record(step)

    def _write_if_due(self) -> None:
        # A tool's thread may ask for an id or the time, but only the event loop's thread may write.
        is_due = len(self._unwritten) >= _MOST_UNWRITTEN and self.running
        if is_due and get_ident() == self.turn_loop.runtime.loop.thread_id:
            self.write()

    def note(self, name: str, value: T) -> T:
        """Return the recorded JSON value, or else record `value` before the next effect."""
        step = self.match(name)
        if not step.finished:
            self.record_note(step, value)
        noted: T = step.value
        if name in ("now", "new_id"):
            self.divergence.register_id_or_time(noted)
        return noted

    def was_done_in_earlier_run(self, name: str) -> bool:
        step = self.match(name)
        if not (recorded := step.recorded):
            self.record_note(step)
        return recorded

    def record(self, step: Step) -> None:
        """Include the step in the next write, in the state that the step has at that time."""
        if self.running:
            self.steps[step.id] = self._unwritten[step.id] = step

    def record_note(self, step: Step, value: Json = None) -> None:
        step.value, step.is_note = value, True
        self.record(step)

    def write(self, other_changes: Sequence[Change] = (), *, begun: Step | None = None) -> Write:
        """Start to write the unwritten steps and `other_changes` in one transaction.

        `begun` is a step whose effect waits for this write. If the write fails, the effect does not
        happen, so the step is dropped.
        """
        if begun is not None:
            self.record(begun)
        steps, self._unwritten = self._unwritten, {}
        path, turn = self.path, self.owner.turn
        records = [
            Record(path, kinds.STEP, f"{turn}/{id}", fast_dumps(step.to_json()))
            for id, step in steps.items()
        ]
        write = self.owner.write([*records, *other_changes])
        write.then(partial(self._on_written, steps, begun))
        return write

    async def flush(self, *, begun: Step | None = None) -> None:
        if self.running and (begun or self._unwritten or not self.owner.is_stored):
            await self.write(begun=begun).wait()

    def has_unwritten_steps(self) -> bool:
        return bool(self._unwritten)

    async def run(
        self,
        step: Step,
        work: Callable[[], Awaitable[T]],
        value_type: TypeHint,
        raises: tuple[type[Exception], ...] = (),
        *,
        in_a_thread: bool = False,
    ) -> T:
        """Return the step's recorded outcome, or else await `work` and record its outcome."""
        if step.finished:
            await checkpoint()
            await self.flush()  # An earlier write of the step may have failed.
            recorded: T = self.replay(step, value_type, raises)
            return recorded
        await self.check_new_call_allowed()
        try:
            with self._inside_call(step, in_a_thread):
                value = await work()
            # A result that cannot be encoded is recorded as an error, so the call is not repeated.
            if not step.finished:  # A send to a durable actor is recorded with its message.
                step.value = self.encode_result(step, value, value_type)
                self.record(step)
        except Exception as error:
            await self.failed(step, error)
            raise
        self.owner.end_isolation()
        await self._write_outcome()
        return value

    def encode_result(self, step: Step, value: object, value_type: TypeHint) -> Json:
        try:
            return self.codec.encode(value, value_type, self.title_of(step))
        except DataError:
            step.took_effect = True
            raise

    async def check_new_call_allowed(self) -> None:
        """Raise, or cancel the turn, if the caller may only replay finished calls."""
        if self.position().replay_only:
            raise NotRecorded
        if self.owner.is_interrupted and self.running:
            await self.control.stop_at_new_call()

    async def failed(self, step: Step, error: Exception, chunks: Json = ABSENT) -> None:
        await self.control.wait_if_about_to_stop()
        if not (isinstance(error, OutcomeUnknown | ReplayDiverged) or self.control.is_held_back()):
            step.value = step.value if chunks is ABSENT else chunks
            self.record_error(step, error)
            await self._write_outcome()

    async def _write_outcome(self) -> None:
        if self._unwritten and not self.position().flush_later:
            await self.flush()

    def record_error(self, step: Step, error: Exception) -> None:
        self.turn_loop.runtime.loop.scrub(error)
        step.error = encode_error(self.codec, error)
        self.record(step)

    def replay(
        self, step: Step, value_type: TypeHint, raises: tuple[type[Exception], ...] = ()
    ) -> Any:
        annotate(recorded=True)
        self.matcher.skip_lanes([step.id])
        if self.owner.is_interrupted and self.running:
            self.control.limit_catching_up()
        if step.error is not ABSENT:
            raise self.error_of(step, raises)
        return self.value_of(step, value_type)

    def error_of(self, step: Step, raises: tuple[type[Exception], ...]) -> Exception:
        declared = (*raises, *self.owner.message.handler.raises)
        return decode_error(self.codec, step.error, declared)

    def value_of(self, step: Step, value_type: TypeHint) -> Any:
        try:
            advice = ": keep the old type until this turn is done"
            return self.codec.decode(step.value, value_type, self.title_of(step), advice)
        except DataError as error:
            self.control.hold_back(error)
            raise

    def title_of(self, step: Step) -> str:
        return f"{self.path}: the result of {step.name}"

    def position(self) -> TurnPosition:
        position, turn = current_position.get(), self.owner.turn
        if position is None or position.turn != turn:
            return TurnPosition(turn, self.turn_loop.wait_node.task)
        if position.branch_namer is None or (name := position.branch_namer()) is None:
            return position
        branch = position._replace(lane=(*position.lane, lane_part_for(name)), branch_namer=None)
        return self._for_caller(branch, None)

    def _inside_call(self, step: Step, in_a_thread: bool) -> AbstractContextManager[None]:
        """Enter a call. The calls nested in it match only the records nested in the same step."""
        task = None if in_a_thread else self.turn_loop.runtime.loop.current_task()
        return use_position(
            TurnPosition(self.owner.turn, task, step.id, (*self.position().lane, step.id))
        )

    def branch_position(self, *names: str) -> TurnPosition:
        """Return the position of a new branch, with the running task as its `task`."""
        position, task = self.position(), self.turn_loop.runtime.loop.current_task()
        started_by = position.unnamed_task(task)
        is_named = position.is_named and started_by is position.started_by
        lane = (*position.lane, *names)
        return position._replace(task=task, lane=lane, started_by=started_by, is_named=is_named)

    def position_for(self, caller: object) -> TurnPosition:
        """Return the current position, with `caller` in place of the task that a framework made."""
        return self._for_caller(self.position(), caller)

    def _for_caller(self, position: TurnPosition, caller: object) -> TurnPosition:
        traits = traits_of_caller(caller)
        return position._replace(
            task=self.turn_loop.runtime.loop.current_task(),
            started_by=UnnamedTask(frozenset(traits.items()), traits),
            is_named=False,
        )

    def erase_when_the_turn_ends(self, note: Step, paths: Sequence[str]) -> None:
        """The paths are recorded in the note, because a later run may not reach this call."""
        if note.erase is None:
            note.erase = list(paths)
            self.record(note)
            if note.recorded:
                self._erased_paths += paths

    def final_changes(self) -> list[Change]:
        changes: list[Change] = [
            Delete(path, kind)
            for path in self._erased_paths
            for kind in (*kinds.OF_AN_ACTOR, kinds.REPLY)
        ]
        if self.owner.is_stored and self.steps:
            changes.append(kinds.delete_below(self.path, kinds.STEP, self.owner.turn))
        return [*changes, *self.at_turn_end]

    def _on_written(
        self, steps: dict[str, Step], begun: Step | None, error: StoreError | None
    ) -> None:
        if error is None:
            return
        self._unwritten = steps | self._unwritten
        if begun is not None:
            self.steps.pop(begun.id, None)
            self._unwritten.pop(begun.id, None)
        # After a conflict, the caller retries.
        if self.running and not isinstance(error, Conflict):
            self.control.hold_back(error)


def journal_of(turn_loop: TurnLoop | None) -> Journal | None:
    """Return the journal of the actor's turn, if the actor is durable and a handler is running."""
    log = None if turn_loop is None else turn_loop.committer.effect_log
    return log if isinstance(log, Journal) else None


def current_journal() -> Journal | None:
    return journal_of(current_turn_loop())


def will_run_again(turn_loop: TurnLoop | None) -> bool:
    """Whether a durable turn is being cancelled by a stop or by a failure of the store."""
    journal = journal_of(turn_loop)
    return journal is not None and (journal.turn_loop.ending or journal.control.is_held_back())
