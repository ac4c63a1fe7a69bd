"""Finding a call's own record among those that an earlier run of the turn has left.

A call gets its own record, or no record, or an error that says how to name the call. Records are
first selected by the digest of the name and the arguments. Equal calls of one task match in
order. All others are told apart by their lanes and their traits.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from supervisors.utils import Watchable

from ..base import ReplayDiverged
from ..codec import Fingerprint
from .place import Lane, Place, UnnamedTask, branches_in, is_a_step, names_in
from .step import Step
from .traits import (
    DEFINED_IN,
    FUNCTION,
    READS_A_QUEUE,
    Strength,
    Traits,
    at_least,
    differences,
    given_data,
    may_have_one_item,
)
from .unclaimed import UnclaimedRecords

HOW_TO_NAME_TASKS = (
    "Start the tasks with actorkit.gather, or give each a name that is the same in every run:"
    " `with named_branch(customer_id):`"
)

_StrongTraits = tuple[frozenset[tuple[str, str]], frozenset[tuple[str, str]]]
_Queues = UnclaimedRecords[tuple[Lane, str | None], Step]
"""The steps that have one digest and the same strong traits, by lane and task."""


class CallIdentity(NamedTuple):
    name: str
    mark: Fingerprint
    has_arguments: bool
    place: Place
    tool_traits: Traits
    task: UnnamedTask | None
    """As it is recorded: None in a named branch."""

    @property
    def strong_traits(self) -> _StrongTraits:
        return _strong(self.tool_traits, {} if self.task is None else self.task.traits)

    @property
    def has_data(self) -> bool:
        """If not, as for `new_id()`, only its task tells it from other calls of its name."""
        return self.has_arguments or bool(given_data(self.tool_traits))


class Undecided(Exception):
    """A record fits in part. It may belong to another task, which has not reached its call yet."""

    def __init__(self, call: CallIdentity, fit: _Fit) -> None:
        self.call, self.fit = call, fit

    @property
    def others_may_decide(self) -> bool:
        return self.call.task is not None or self.fit.step.task is not None


class _Fit(NamedTuple):
    """How much a record differs from a call. The least is the best."""

    tool: Strength
    task: Strength
    lane: int
    """0 for the call's own lane, 1 for a lane that encloses it, and 2 for any other."""
    weak_differences: int
    step: Step

    @property
    def rank(self) -> tuple[Strength, Strength, int]:
        """State and weak traits are left out, as they must not reorder the calls of one task."""
        tool, task = (each if each >= Strength.HINT else Strength.NONE for each in self[:2])
        return Strength(tool), Strength(task), self.lane


class _Claim(NamedTuple):
    fit: _Fit
    by: CallIdentity


class Matcher(Watchable):
    """The unclaimed records of one run of a turn. It notifies its watchers of each claim."""

    def __init__(self, path: str, steps: Iterable[Step]) -> None:
        super().__init__()
        self._path = path
        self._unclaimed: dict[str, dict[_StrongTraits, _Queues]] = {}
        self._given: dict[_StrongTraits, tuple[Traits, Traits]] = {}
        """For each group of records, the data that its object and its task were given."""
        self._claimed: set[str] = set()
        self.recognised_functions: set[str | None] = set()
        """The functions of the unnamed tasks that had the same arguments as in an earlier run."""
        self._claims: dict[tuple[str, _StrongTraits], _Claim] = {}
        """The last claim of each sort of record, to notice if its owner comes later."""
        self._with_stable_objects: set[str] = set()
        """The digests of the calls whose objects have been recognised in this run."""
        self._passed: set[str] = set()
        """The lanes that this run will not enter: finished calls, and the losers of races."""
        self._task_labels: dict[object, str] = {}
        self._used_labels: set[str] = set()
        self._first_tasks: dict[tuple[object, ...], str | None] = {}
        self.open_lanes: set[Lane] = set()
        """The branches that have not ended."""
        for step in sorted(steps, key=lambda each: each.id):
            groups = self._unclaimed.setdefault(step.digest, {})
            queues = groups.setdefault(
                key := _strong(step.tool_traits, step.task_traits), _Queues()
            )
            self._given[key] = (
                dict(given_data(step.tool_traits)),
                dict(given_data(step.task_traits)),
            )
            queues.add((step.lane, step.task), step)

    @property
    def has_records(self) -> bool:
        return bool(self._unclaimed)

    def claim(self, call: CallIdentity, *, is_note: bool) -> Step | None:
        """Return the call's record, or None if it has none.

        Raises:
            Undecided: Call `decide` when no other task can be expected to claim the record.
            ReplayDiverged: The call cannot be told apart from another.
        """
        if (groups := self._unclaimed.get(call.mark.digest)) is None:
            return None
        fits = self._fits(call, [groups[key]] if (key := call.strong_traits) in groups else [])
        if not fits:
            self._check_not_given_away(call)
            fits = self._fits(call, self._similar_groups(call, is_note))
        if not fits:
            return None
        best = min(fits, key=lambda fit: (fit.rank, fit.step.id))
        if best.tool >= Strength.NUMBER:
            if self.has_stable_objects(call):
                return None
            raise Undecided(call, best)
        if is_note and best.task >= Strength.NUMBER and not _may_have_changed_task(call, fits):
            return None  # A value such as a new id belongs to the task that was given it.
        best = self._choose_between_tasks(call, [fit for fit in fits if fit.rank == best.rank])
        if _may_be_another_tasks(best, call):
            raise Undecided(call, best)
        return self._take(call, best)

    def has_stable_objects(self, call: CallIdentity) -> bool:
        """One object of this call was recognised, so an object that differs is another object."""
        return call.mark.digest in self._with_stable_objects

    def is_settled(self, undecided: Undecided) -> bool:
        is_other_object = undecided.fit.tool >= Strength.NUMBER
        is_known = is_other_object and self.has_stable_objects(undecided.call)
        return is_known or not self.is_unclaimed(undecided.fit.step)

    def is_unclaimed(self, step: Step) -> bool:
        return step.id not in self._claimed and self._passed.isdisjoint(step.lane)

    def _similar_groups(self, call: CallIdentity, is_note: bool) -> Iterator[_Queues]:
        """Leave out, without comparing their traits, the records that `claim` would not use."""
        task = {} if call.task is None else call.task.traits
        own_object, own_task = given_data(call.tool_traits), given_data(task)
        skips_objects = bool(own_object) and self.has_stable_objects(call)
        skips_tasks = is_note and bool(own_task) and READS_A_QUEUE not in task
        for traits, queues in self._unclaimed[call.mark.digest].items():
            is_other_object = skips_objects and _contradicts(own_object, self._given[traits][0])
            if not (
                is_other_object or (skips_tasks and _contradicts(own_task, self._given[traits][1]))
            ):
                yield queues

    def decide(self, undecided: Undecided) -> Step:
        """No other task has claimed the record. Take it if only the task differs, or raise."""
        call, fit = undecided.call, undecided.fit
        if fit.tool < Strength.NUMBER and call.has_data:
            return self._take(call, fit)
        found = differences(call.tool_traits, fit.step.tool_traits)
        if fit.tool < Strength.STATE:
            found = differences({} if call.task is None else call.task.traits, fit.step.task_traits)
            raise self._ambiguity(call, max(found, key=found.__getitem__, default="")) from None
        label = max(found, key=found.__getitem__)
        name = re.sub(r"\.?\(\w+\)$|\[\w+\]", "", label) or label.strip("()")
        what = "is defined elsewhere" if label == DEFINED_IN else f"has another `{name}`"
        raise ReplayDiverged(
            f"{self._path}: this turn runs again, and has a record of {call.name} with the same"
            f" arguments, but the tool now {what}. If it is still the same tool, write"
            f" tool.options(record_name={call.name!r}). If it is another tool, give it another"
            " record_name, and the call will be made"
        ) from None

    def claim_by_name(self, name: str) -> Step | None:
        """For a record of format 1 whose digest holds settings that a deploy may have changed."""
        steps = [each for each in self.steps_ahead() if each.is_format_1 and each.name == name]
        finished = [each for each in steps if each.finished]
        if len(finished) > 1:
            raise ReplayDiverged(
                f"{self._path}: this turn was begun by the first release, and has several records"
                f" of {name} with another budget. Keep the old budget until the turn is done"
            )
        for step in finished or steps:
            self._remove(step)
            return step
        return None

    def label_of(self, task: UnnamedTask, step: Step) -> str:
        """A task keeps the label of its first record, so it has one label in all runs."""
        if task.handle not in self._task_labels:
            label = step.id if step.task is None or step.task in self._used_labels else step.task
            self._task_labels[task.handle] = label
            self._used_labels.add(label)
        return self._task_labels[task.handle]

    def has_twin(self, step: Step) -> bool:
        """Whether another task has made a call in this run that looks the same in every way."""
        traits = (frozenset(each.items()) for each in (step.tool_traits, step.task_traits))
        return (
            self._first_tasks.setdefault((step.digest, step.lane, *traits), step.task) != step.task
        )

    def steps_ahead(self) -> Iterator[Step]:
        """What an earlier run recorded, and this one may still come to."""
        for groups in self._unclaimed.values():
            for queues in groups.values():
                for (lane, _), steps in queues.items():
                    if self._passed.isdisjoint(lane):
                        yield from steps

    def pass_by(self, lanes: Iterable[str]) -> None:
        self._passed.update(lanes)
        self.notify()

    def is_beside(self, lane: Lane, own: Lane) -> bool:
        """Whether `lane` belongs to other work than `own`, which will claim its own records."""
        if lane == own:
            return False
        names = names_in(lane)
        is_open = any(
            lane[:depth] in self.open_lanes and lane[:depth] != own[:depth]
            for depth in range(1, len(lane) + 1)
        )
        return is_open or names != names_in(own)[: len(names)] or _is_in_a_twin(lane, own)

    def _fits(self, call: CallIdentity, groups: Iterable[_Queues]) -> list[_Fit]:
        """One for the first record of each lane and task that the call may take from."""
        own, fits = call.place.lane, []
        for queues in groups:
            # The usual case needs no look at the other lanes, of which there may be thousands.
            has_own = call.task is None and (own, None) in queues
            for lane, task in [(own, None)] if has_own else queues:
                if self._passed.isdisjoint(lane) and not self.is_beside(lane, own):
                    step = queues.first((lane, task), lambda each: _is_usable(each, call))
                    fits += [] if step is None else [_fit_of(step, call)]
        return fits

    def _choose_between_tasks(self, call: CallIdentity, fits: list[_Fit]) -> _Fit:
        """The branches of an earlier `gather` count as tasks, if the caller is in a branch."""
        first_of_each: dict[tuple[str | None, Lane], _Fit] = {}
        for fit in sorted(fits, key=lambda fit: fit.step.id):
            branches = branches_in(fit.step.lane) if branches_in(call.place.lane) else ()
            first_of_each.setdefault((fit.step.task, branches), fit)
        least = min(fit.weak_differences for fit in first_of_each.values())
        best, *rivals = (fit for fit in first_of_each.values() if fit.weak_differences == least)
        if any(_outcome_of(each.step) != _outcome_of(best.step) for each in rivals):
            raise self._ambiguity(call)
        return best

    def _check_not_given_away(self, call: CallIdentity) -> None:
        """Raise if another call has taken a record that fits this call at least as well."""
        if (claim := self._claims.get((call.mark.digest, call.strong_traits))) is None:
            return
        step, taker = claim.fit.step, claim.by
        if self.is_beside(step.lane, call.place.lane) or (call.task is None) != (step.task is None):
            return
        if taker.strong_traits != call.strong_traits:
            raise self._ambiguity(call)
        is_other_task = call.task and taker.task and call.task.handle is not taker.task.handle
        if is_other_task and _fit_of(step, call).weak_differences <= claim.fit.weak_differences:
            raise self._ambiguity(call)

    def _take(self, call: CallIdentity, fit: _Fit) -> Step:
        step = fit.step
        key = step.digest, _strong(step.tool_traits, step.task_traits)
        if step.is_format_1:
            self._check_order_of_format_1(call, self._claims.get(key))
            self._claims[key] = _Claim(fit, call)
        elif step.finished or any(fit.rank[:2]):
            self._claims[key] = _Claim(fit, call)
        if given_data(step.tool_traits) and given_data(call.tool_traits):
            self._with_stable_objects.add(step.digest)
        if call.task is not None:
            self.label_of(call.task, step)
            if fit.task < Strength.NUMBER:
                self.recognised_functions.add(call.task.traits.get(FUNCTION))
        self._remove(step)
        return step

    def _check_order_of_format_1(self, call: CallIdentity, earlier: _Claim | None) -> None:
        """Such records match in order, which is a guess if two tasks call different objects."""
        if earlier and earlier.by.task and call.task:
            found = differences(earlier.by.tool_traits, call.tool_traits).values()
            is_other_task = earlier.by.task.handle is not call.task.handle
            if is_other_task and max(found, default=0) >= Strength.NUMBER:
                raise ReplayDiverged(
                    f"{self._path}: this turn was begun by the first release, whose records of"
                    f" {call.name} do not say which object was called. If the tasks make their"
                    " calls in the same order in each run, write"
                    f" tool.options(record_name={call.name!r}) to match the records in order"
                )

    def _remove(self, step: Step) -> None:
        groups, key = self._unclaimed[step.digest], _strong(step.tool_traits, step.task_traits)
        groups[key].claim((step.lane, step.task), step)
        self._claimed.add(step.id)
        if not groups[key]:
            del groups[key]
        self.notify()

    def _ambiguity(self, call: CallIdentity, differing: str = "") -> ReplayDiverged:
        advice = HOW_TO_NAME_TASKS
        if call.task is None and call.tool_traits:
            advice = "Give each tool a name of its own: tool.options(record_name=...)"
        reason = f" It was made by a task with another `{differing}`." if differing else ""
        return ReplayDiverged(
            f"{self._path}: this turn runs again, and cannot tell which call of {call.name} a"
            f" record belongs to.{reason} {advice}. Such a name helps only turns that begin later"
        )


def _may_be_another_tasks(fit: _Fit, call: CallIdentity) -> bool:
    if call.has_data:  # The call's own data agrees, so only a clearly different task is in doubt.
        return fit.task == Strength.IDENTITY
    if call.task is None and fit.step.task is None:
        return False
    # A task that was started with data of its own is not recognised by its credentials.
    is_known = call.task is not None and given_data(call.task.traits)
    return fit.task >= (Strength.HINT if is_known else Strength.STATE) or fit.tool >= Strength.STATE


def _contradicts(own: frozenset[tuple[str, str]], recorded: Traits) -> bool:
    return any(recorded.get(label, value) != value for label, value in own)


def _is_in_a_twin(lane: Lane, own: Lane) -> bool:
    """Whether the lanes lead through different records of one call, such as two agents' runs."""
    serials = dict(part.split(".") for part in own if is_a_step(part))
    parts = (part.split(".") for part in lane if is_a_step(part))
    return any(serials.get(digest, serial) != serial for digest, serial in parts)


def _strong(tool_traits: Traits, task_traits: Traits) -> _StrongTraits:
    return at_least(Strength.HINT, tool_traits), at_least(Strength.HINT, task_traits)


def _is_usable(step: Step, call: CallIdentity) -> bool:
    place = call.place
    if place.replay_only and not (
        step.finished and (step.is_format_1 or step.lane[-1:] == place.lane[-1:])
    ):
        return False
    return call.mark.agrees_with(step.defaults)


def _fit_of(step: Step, call: CallIdentity) -> _Fit:
    task = call.task
    if step.task is not None and names_in(step.lane) != names_in(call.place.lane):
        task = call.task or call.place.started_by  # A deploy has given the task a name.
    of_tool = differences(call.tool_traits, step.tool_traits)
    of_task = differences({} if task is None else task.traits, step.task_traits)
    if (task is None) != (step.task is None) and not step.is_format_1:
        of_task["is unnamed"] = Strength.NUMBER
    tool, own = (max(each.values(), default=Strength.NONE) for each in (of_tool, of_task))
    lane = call.place.lane
    distance = 0 if step.lane == lane else 1 if step.lane == lane[: len(step.lane)] != () else 2
    return _Fit(tool, own, distance, len(of_tool) + len(of_task), step)


def _may_have_changed_task(call: CallIdentity, fits: list[_Fit]) -> bool:
    """Workers that take items from one queue may take them in another order in each run."""
    traits = {} if call.task is None else call.task.traits
    return any(may_have_one_item(traits, fit.step.task_traits) for fit in fits)


def _outcome_of(step: Step) -> tuple[object, object]:
    return step.value, step.error
