"""The record of what one durable turn has done, and its use when the turn runs again."""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from anyio.lowlevel import checkpoint

from ..data.codec import dumps
from ..data.digests import Fingerprint, fingerprint
from ..data.failures import decode_error, encode_error
from ..data.form import Json
from ..errors import DataError, OutcomeUnknown, ReplayDiverged, StoreError
from ..store import Change, Conflict, Record
from ..tap import annotate
from . import kinds
from .calls import Calls
from .sends import Sends
from .writer import Write

if TYPE_CHECKING:
    from .ticket import Ticket
    from .turns import DurableTurns

T = TypeVar("T")

_MOST_STEPS = 100_000

Lane = tuple[str, ...]


class Step:
    """One call. Its `fields` get a `value` or an `error` when it has finished."""

    __slots__ = ("journal", "id", "fields")

    def __init__(self, journal: Journal, id: str, fields: dict[str, Json]) -> None:
        self.journal, self.id, self.fields = journal, id, fields

    @property
    def lane(self) -> Lane:
        return tuple(self.fields.get("lane", ()))

    @property
    def recorded(self) -> bool:
        return self.id in self.journal.steps

    @property
    def finished(self) -> bool:
        return "value" in self.fields or "error" in self.fields


class _Place(NamedTuple):
    turn: str
    """A child that the turn starts inherits its context, but not its place."""
    scope: str
    """The call that this one is made from."""
    lane: Lane
    """The calls and branches that lead here."""


_place: ContextVar[_Place | None] = ContextVar("place_in_turn", default=None)


class Journal:
    def __init__(self, ticket: Ticket) -> None:
        self.ticket = ticket
        self.codec = ticket.inbox.storage.codec
        self.steps: dict[str, Step] = {}
        self.on_commit: list[Change] = []
        """Changes that are made in the transaction that ends the turn."""
        self._unmatched: dict[str, dict[Lane, deque[Step]]] = {}
        """By digest: what an earlier run recorded, and this one has not come to."""
        self.open_lanes: set[Lane] = set()
        """The branches of `gather` and `race` that have not ended."""
        self._passed: set[str] = set()
        """The lanes that this run will not enter: finished calls, and the losers of races."""
        self._unwritten: dict[str, Step] = {}
        self._occurrences: dict[str, int] = {}

    @property
    def turns(self) -> DurableTurns:
        return self.ticket.inbox.turns

    @property
    def running(self) -> bool:
        """Not once the handler has ended: a task that it left behind records nothing."""
        return bool(self.ticket.inbox.takers) and self.turns.running is self.ticket

    @property
    def sends(self) -> Sends:
        return Sends(self)

    @property
    def calls(self) -> Calls:
        return Calls(self)

    def restore(self, id: str, fields: dict[str, Json], *, written: bool) -> None:
        step = self.steps[id] = Step(self, id, fields)
        call, _, occurrence = id.partition(".")
        self._occurrences[call] = max(self._occurrences.get(call, 0), int(occurrence) + 1)
        if not written:
            self._unwritten[id] = step

    def begin_run(self) -> None:
        self._unmatched, self._passed, self.open_lanes = {}, set(), set()
        for id, step in sorted(self.steps.items()):
            lanes = self._unmatched.setdefault(id.partition(".")[0], {})
            lanes.setdefault(step.lane, deque()).append(step)

    def progress(self) -> int:
        return sum(step.finished and "note" not in step.fields for step in self.steps.values())

    def match(self, name: str, *arguments: object) -> Step:
        """The recorded step for this call, or a new one."""
        path, (_, scope, lane) = self.ticket.inbox.path, self.place()
        mark = fingerprint(f"{path}: a call of {name}", scope, name, arguments)
        if (step := self._claim(mark, lane)) is not None:
            return step
        if len(self.steps) >= _MOST_STEPS:
            raise DataError(
                f"{path}: a durable turn records at most {_MOST_STEPS:,} calls; go on in another"
                " message"
            )
        occurrence = self._occurrences.get(mark.digest, 0)
        self._occurrences[mark.digest] = occurrence + 1
        fields = {"name": name, "lane": lane, "defaults": mark.defaults}
        fields = {key: value for key, value in fields.items() if value}
        return Step(self, f"{mark.digest}.{occurrence:06}", fields)

    def _claim(self, mark: Fingerprint, own: Lane) -> Step | None:
        """Equal calls match in order, but never across branches that are both running: a re-run
        does not wait for what is recorded, so its branches overtake each other differently.
        """
        lanes = self._unmatched.get(mark.digest, {})
        for lane in chain([own], lanes):
            if (steps := lanes.get(lane)) and self._is_ahead(lane) and not self.is_beside(lane):
                for step in steps:
                    if mark.agrees_with(step.fields.get("defaults", {})):
                        steps.remove(step)
                        return step
        return None

    def steps_ahead(self) -> list[Step]:
        """What an earlier run recorded, and this one may still come to."""
        queues = (item for lanes in self._unmatched.values() for item in lanes.items())
        return [step for lane, steps in queues if self._is_ahead(lane) for step in steps]

    def is_beside(self, lane: Lane) -> bool:
        """Whether it is in a branch that is running beside the caller's."""
        own = self.place().lane
        return any(
            lane[:depth] in self.open_lanes and lane[:depth] != own[:depth]
            for depth in range(1, len(lane) + 1)
        )

    def _is_ahead(self, lane: Lane) -> bool:
        return self._passed.isdisjoint(lane)

    def pass_by(self, lanes: Iterable[str]) -> None:
        self._passed.update(lanes)

    def note(self, name: str, value: T) -> T:
        """The recorded JSON value, or else this one, which is written before the next effect."""
        step = self.match(name)
        if not step.finished:
            self.record(step, value=value, note=True)
        noted: T = step.fields["value"]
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
        path, turn = self.ticket.inbox.path, self.ticket.turn
        records = [
            Record(path, kinds.STEP, f"{turn}/{id}", dumps(step.fields))
            for id, step in steps.items()
        ]
        write = self.ticket.write([*records, *more])
        write.then(partial(self._written, steps, begun))
        return write

    async def flush(self, *, begun: Step | None = None) -> None:
        if self.running and (begun or self._unwritten or self.ticket.storing is None):
            await self.write(begun=begun).wait()

    def has_unwritten(self) -> bool:
        return bool(self._unwritten)

    async def run(
        self,
        step: Step,
        work: Callable[[], Awaitable[Any]],
        kind: Any,
        raises: tuple[type[Exception], ...] = (),
    ) -> Any:
        """The step's recorded outcome; or else that of `work`, once it is recorded."""
        if step.finished:
            await checkpoint()
            await self.flush()  # Its record may be one that the store had no room for.
            return self.replay(step, kind, raises)
        try:
            with self.within(step):
                value = await work()
        except Exception as error:
            await self.failed(step, error)
            raise
        if not step.finished:  # A send to a durable actor is recorded with its message.
            self.record(step, value=self.codec.encode(value, kind, self.title_of(step)))
            await self.flush()
        return value

    async def failed(self, step: Step, error: Exception, **fields: Json) -> None:
        await self.turns.wait_if_doomed()
        if not (isinstance(error, OutcomeUnknown | ReplayDiverged) or self.turns.is_held_back()):
            step.fields.update(fields)
            self.record_error(step, error)
            await self.flush()

    def record_error(self, step: Step, error: Exception) -> None:
        self.ticket.inbox.runtime.loop.scrub(error)
        self.record(step, error=encode_error(self.codec, error))

    def replay(self, step: Step, kind: Any, raises: tuple[type[Exception], ...] = ()) -> Any:
        annotate(recorded=True)
        self.pass_by([step.id])
        if "error" in step.fields:
            raise self.error_of(step, raises)
        return self.value_of(step, kind)

    def error_of(self, step: Step, raises: tuple[type[Exception], ...]) -> Exception:
        declared = (*raises, *self.ticket.message.handler.raises)
        return decode_error(self.codec, step.fields["error"], declared)

    def value_of(self, step: Step, kind: Any) -> Any:
        try:
            advice = ": keep the old type until this turn is done"
            return self.codec.decode(step.fields["value"], kind, self.title_of(step), advice)
        except DataError as error:
            self.turns.hold_back(error)
            raise

    def title_of(self, step: Step) -> str:
        return f"{self.ticket.inbox.path}: the result of {step.fields['name']}"

    def place(self) -> _Place:
        place, turn = _place.get(), self.ticket.turn
        return place if place is not None and place.turn == turn else _Place(turn, "", ())

    @contextmanager
    def within(self, step: Step) -> Iterator[None]:
        turn, _, lane = self.place()
        token = _place.set(_Place(turn, step.id, (*lane, step.id)))
        try:
            yield
        finally:
            _place.reset(token)

    def enter_lane(self, lane: Lane) -> None:
        """For the rest of the calling task."""
        _place.set(self.place()._replace(lane=lane))

    def last_changes(self) -> list[Change]:
        ticket = self.ticket
        if ticket.storing is None or not self.steps:
            return self.on_commit
        return [kinds.delete_below(ticket.inbox.path, kinds.STEP, ticket.turn), *self.on_commit]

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
