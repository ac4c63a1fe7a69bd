"""The record of what one durable turn has done, and its use when the turn runs again."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import anyio
from anyio.lowlevel import checkpoint

from ..base import DataError, NotRecorded, OutcomeUnknown, ReplayDiverged, StoreError
from ..codec import Json, decode_error, dumps, encode_error, fingerprint
from ..core.interceptor import annotate
from . import crash_loop, kinds
from .calls import JournaledCalls
from .divergence import DivergenceCheck
from .matching import CallIdentity, Matcher, Undecided
from .place import Place, current_place, entered
from .route import JournalRoute
from .step import Step
from .store import Change, Conflict, Delete, Record
from .traits import Traits
from .writer import Write

if TYPE_CHECKING:
    from .stored_message import StoredMessage
    from .turns import DurableTurns

T = TypeVar("T")

_MOST_STEPS = 100_000
_FORMAT = 2


class Journal:
    def __init__(self, stored_message: StoredMessage) -> None:
        self.stored_message = stored_message
        self.codec = stored_message.inbox.storage.codec
        self.steps: dict[str, Step] = {}
        self.on_commit: list[Change] = []
        """Changes that are made in the transaction that ends the turn."""
        self.has_format_1_steps = False
        self._unwritten: dict[str, Step] = {}
        self._occurrences: dict[str, int] = {}
        self.begin_run()

    @property
    def turns(self) -> DurableTurns:
        return self.stored_message.inbox.turns

    @property
    def running(self) -> bool:
        """Not once the handler has ended: a task that it left behind records nothing."""
        return bool(self.stored_message.inbox.takers) and self.turns.running is self.stored_message

    @property
    def route(self) -> JournalRoute:
        return JournalRoute(self)

    @property
    def calls(self) -> JournaledCalls:
        return JournaledCalls(self)

    def restore(self, id: str, fields: dict[str, Json], *, written: bool) -> None:
        step = self.steps[id] = Step(self, id, fields)
        call, _, occurrence = id.partition(".")
        self._occurrences[call] = max(self._occurrences.get(call, 0), int(occurrence) + 1)
        self.has_format_1_steps |= step.is_format_1
        if not written:
            self._unwritten[id] = step

    def begin_run(self) -> None:
        self.matcher = Matcher(self.stored_message.inbox.path, self.steps.values())
        self.divergence = DivergenceCheck(self)
        self._waits_end_at: float | None = None

    def progress(self) -> int:
        return sum(step.finished and not step.is_note for step in self.steps.values())

    def is_catching_up(self) -> bool:
        return any(not step.is_note for step in self.matcher.steps_ahead())

    def results_ahead(self) -> Iterator[Step]:
        """The finished calls that this run can still come to without making a call."""
        for step in self.matcher.steps_ahead():
            if step.finished and not step.is_note:
                enclosing = (self.steps[id] for id in step.lane if id in self.steps)
                if all(each.finished or each.is_note for each in enclosing):
                    yield step

    def identify(self, name: str, *arguments: object, traits: Traits | None = None) -> CallIdentity:
        """Describe a call that the running task is about to make."""
        place = self.place()
        mark = fingerprint(f"{self.turns.path}: a call of {name}", place.scope, name, arguments)
        task = place.unnamed_task(self.turns.runtime.loop.current_task())
        if place.is_named and task is place.started_by:
            task = None
        return CallIdentity(name, mark, any(arguments), place, traits or {}, task)

    def match(self, name: str, *arguments: object) -> Step:
        """The recorded step for a value or a decision, or else a new step. It never waits."""
        call = self.identify(name, *arguments)
        try:
            step = self.matcher.claim(call, is_note=True)
        except Undecided as undecided:
            step = self.matcher.decide(undecided)
        return step or self.new_step(call)

    async def match_call(self, name: str, *arguments: object, traits: Traits | None = None) -> Step:
        """The recorded step for a call that has an effect, or else a new step."""
        call = self.identify(name, *arguments, traits=traits)
        return await self.claim(call) or self.new_step(call)

    async def claim(self, call: CallIdentity) -> Step | None:
        """If a record may be another task's, that task first gets the chance to claim it."""
        while True:
            try:
                return self.matcher.claim(call, is_note=False)
            except Undecided as error:
                undecided = error
            is_settled = partial(self.matcher.is_settled, undecided)
            if not (undecided.others_may_decide and await self.wait_until(is_settled)):
                return self.matcher.decide(undecided)

    async def wait_until(self, condition: Callable[[], bool]) -> bool:
        """Wait for other tasks to claim records. All such waits of a run share one time limit."""
        if self._waits_end_at is None:
            self._waits_end_at = anyio.current_time() + self.turns.runtime.root.policy.startup
        with anyio.CancelScope(deadline=self._waits_end_at):
            while not condition():
                await self.matcher.changed()
        return condition()

    def new_step(self, call: CallIdentity) -> Step:
        if len(self.steps) >= _MOST_STEPS:
            raise DataError(
                f"{self.turns.path}: a durable turn records at most {_MOST_STEPS:,} calls; go on in"
                " another message"
            )
        digest, defaults = call.mark
        occurrence = self._occurrences.get(digest, 0)
        self._occurrences[digest] = occurrence + 1
        fields: dict[str, Json] = {"name": call.name, "format": _FORMAT}
        optional = {"lane": call.place.lane, "defaults": defaults, "tool": call.tool_traits}
        fields |= {key: value for key, value in optional.items() if value}
        step = Step(self, f"{digest}.{occurrence:06}", fields)
        if call.task is not None:
            fields["task"] = self.matcher.label_of(call.task, step)
            fields["task traits"] = call.task.traits
        return step

    def note(self, name: str, value: T) -> T:
        """The recorded JSON value, or else this one, which is written before the next effect."""
        step = self.match(name)
        if not step.finished:
            self.record(step, value=value, note=True)
        noted: T = step.fields["value"]
        if name in ("now", "new_id"):
            self.divergence.note_value(noted)
        return noted

    def did_before(self, name: str) -> bool:
        step = self.match(name)
        recorded = step.recorded
        if not recorded:
            self.record(step, value=None, note=True)
        return recorded

    def record(self, step: Step, **fields: Json) -> None:
        """It goes to the store with the next write."""
        step.fields.update(fields)
        if self.running:
            self.steps[step.id] = self._unwritten[step.id] = step

    def write(self, more: Sequence[Change] = (), *, begun: Step | None = None) -> Write:
        """`begun` is an effect that depends on this write: if it fails, the step never was."""
        if begun is not None:
            self.record(begun)
        steps, self._unwritten = self._unwritten, {}
        path, turn = self.stored_message.inbox.path, self.stored_message.turn
        records = [
            Record(path, kinds.STEP, f"{turn}/{id}", dumps(step.fields))
            for id, step in steps.items()
        ]
        write = self.stored_message.write([*records, *more])
        write.then(partial(self._written, steps, begun))
        return write

    async def flush(self, *, begun: Step | None = None) -> None:
        if self.running and (begun or self._unwritten or self.stored_message.storing is None):
            await self.write(begun=begun).wait()

    def has_unwritten(self) -> bool:
        return bool(self._unwritten)

    async def run(
        self,
        step: Step,
        work: Callable[[], Awaitable[Any]],
        kind: Any,
        raises: tuple[type[Exception], ...] = (),
        *,
        in_a_thread: bool = False,
    ) -> Any:
        """The step's recorded outcome; or else that of `work`, once it is recorded."""
        if step.finished:
            await checkpoint()
            await self.flush()  # Its record may be one that the store had no room for.
            return self.replay(step, kind, raises)
        await self.before_a_new_call()
        try:
            with self.within(step, in_a_thread):
                value = await work()
            # A result that cannot be stored is the call's failure: the call is over all the same.
            if not step.finished:  # A send to a durable actor is recorded with its message.
                self.record(step, value=self.encode_result(step, value, kind))
        except Exception as error:
            await self.failed(step, error)
            raise
        crash_loop.end_isolation(self.stored_message)
        await self._write_outcome()
        return value

    def encode_result(self, step: Step, value: object, kind: Any) -> Json:
        try:
            return self.codec.encode(value, kind, self.title_of(step))
        except DataError:
            step.fields["took effect"] = True
            raise

    async def before_a_new_call(self) -> None:
        """Return only if the turn may do something that no earlier run has finished."""
        if self.place().replay_only:
            raise NotRecorded
        if self.stored_message.is_interrupted and self.running:
            await self.turns.stop_at_new_call()

    async def failed(self, step: Step, error: Exception, **fields: Json) -> None:
        await self.turns.wait_if_doomed()
        if not (isinstance(error, OutcomeUnknown | ReplayDiverged) or self.turns.is_held_back()):
            step.fields.update(fields)
            self.record_error(step, error)
            await self._write_outcome()

    async def _write_outcome(self) -> None:
        if self._unwritten and not self.place().flush_later:
            await self.flush()

    def record_error(self, step: Step, error: Exception) -> None:
        self.stored_message.inbox.runtime.loop.scrub(error)
        self.record(step, error=encode_error(self.codec, error))

    def replay(self, step: Step, kind: Any, raises: tuple[type[Exception], ...] = ()) -> Any:
        annotate(recorded=True)
        self.matcher.pass_by([step.id])
        if self.stored_message.is_interrupted and self.running:
            self.turns.limit_catching_up()
        if "error" in step.fields:
            raise self.error_of(step, raises)
        return self.value_of(step, kind)

    def error_of(self, step: Step, raises: tuple[type[Exception], ...]) -> Exception:
        declared = (*raises, *self.stored_message.message.handler.raises)
        return decode_error(self.codec, step.fields["error"], declared)

    def value_of(self, step: Step, kind: Any) -> Any:
        try:
            advice = ": keep the old type until this turn is done"
            return self.codec.decode(step.fields["value"], kind, self.title_of(step), advice)
        except DataError as error:
            self.turns.hold_back(error)
            raise

    def title_of(self, step: Step) -> str:
        return f"{self.stored_message.inbox.path}: the result of {step.name}"

    def place(self) -> Place:
        place, turn = current_place.get(), self.stored_message.turn
        if place is not None and place.turn == turn:
            return place
        return Place(turn, self.turns.wait_node.task)

    def within(self, step: Step, in_a_thread: bool) -> AbstractContextManager[None]:
        """Calls that a tool makes are matched only with those that the same call made before."""
        owner = None if in_a_thread else self.turns.runtime.loop.current_task()
        return entered(
            Place(self.stored_message.turn, owner, step.id, (*self.place().lane, step.id))
        )

    def branch_place(self, *names: str) -> Place:
        """The place of a branch that the running task opens, and runs until it sets `owner`."""
        place, task = self.place(), self.turns.runtime.loop.current_task()
        started_by = place.unnamed_task(task)
        is_named = place.is_named and started_by is place.started_by
        lane = (*place.lane, *names)
        return place._replace(owner=task, lane=lane, started_by=started_by, is_named=is_named)

    def erase_when_the_turn_ends(self, note: Step, paths: Sequence[str]) -> None:
        """It is recorded, because a later run of the turn may not come this way."""
        if "erase" not in note.fields:
            self.record(note, erase=list(paths))

    def last_changes(self) -> list[Change]:
        stored_message = self.stored_message
        changes: list[Change] = [
            Delete(path, kind)
            for step in self.steps.values()
            for path in step.fields.get("erase", ())
            for kind in (*kinds.OF_AN_ACTOR, kinds.REPLY)
        ]
        if stored_message.storing is not None and self.steps:
            changes.append(
                kinds.delete_below(stored_message.inbox.path, kinds.STEP, stored_message.turn)
            )
        return [*changes, *self.on_commit]

    def _written(
        self, steps: dict[str, Step], begun: Step | None, error: StoreError | None
    ) -> None:
        if error is None:
            return
        self._unwritten = steps | self._unwritten
        if begun is not None:
            self.steps.pop(begun.id, None)
            self._unwritten.pop(begun.id, None)
        if self.running and not isinstance(error, Conflict):  # Its writer tries again.
            self.turns.hold_back(error)
