"""Finds the record of a call among the records that earlier runs of the turn have left.

The matcher gives a call its own record, or no record, or an error that says how to name the call.
`Matcher.claim` works in four stages:

1. Select the records that have the same digest of name and arguments.
2. Prefer the records whose strong traits are all equal to the call's. If there are none, also
   consider the other records. Records of other branches are left for those branches.
3. Rank the candidates by how much their tool, task and lane differ from the call's. Equal calls of
   one task match in their recorded order.
4. Claim the best candidate. If it may belong to another task or object, raise `Undecided`. The
   journal then waits for another task to claim the record, and otherwise calls `Matcher.decide`.

A record that has aliases is added once for each alias too. Claiming any copy removes them all.

Records of *format 1* were written by the first release. They have no traits, and match in order.
"""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from supervisors.utils import Watchable

from ..base import ReplayDiverged
from ..codec import Fingerprint
from .position import (
    Lane,
    TurnPosition,
    UnnamedTask,
    branch_names_in,
    is_step_id,
    numbered_branches_in,
)
from .step import Step
from .traits import (
    DEFINED_IN,
    FUNCTION,
    READS_A_QUEUE,
    Strength,
    Traits,
    TraitSet,
    differences,
    given_data,
    may_share_queue_item,
    traits_at_least,
)
from .unclaimed import UnclaimedRecords

TASK_NAMING_ADVICE = (
    "Start the tasks with actorkit.gather, or give each a name that is the same in every run:"
    " `with named_branch(customer_id):`"
)

_StrongTraits = tuple[TraitSet, TraitSet]
_RecordGroup = UnclaimedRecords[tuple[Lane, str | None], Step]
"""The steps that have the same digest and the same strong traits, by lane and task."""


class CallIdentity(NamedTuple):
    name: str
    fingerprint: Fingerprint
    has_arguments: bool
    position: TurnPosition
    tool_traits: Traits
    task: UnnamedTask | None
    """The unnamed task that is recorded with the call. It is None in a named branch."""

    @property
    def task_traits(self) -> Traits:
        return {} if self.task is None else self.task.traits

    @property
    def has_data(self) -> bool:
        """Without data, as in `new_id()`, only the task distinguishes calls of the same name."""
        return self.has_arguments or bool(given_data(self.tool_traits))


class Undecided(Exception):
    """A record matches in part, and may belong to a task that has not reached its call yet."""

    def __init__(
        self, call: CallIdentity, candidate: _RecordCandidate, *, has_rival: bool = False
    ) -> None:
        self.call, self.candidate = call, candidate
        self.has_rival = has_rival
        """Whether another record matches equally well, and has another outcome."""

    @property
    def other_task_may_claim(self) -> bool:
        return self.call.task is not None or self.candidate.step.task is not None


class _RecordCandidate(NamedTuple):
    """A record, and how much its tool, task and lane differ from a call's. Less is better."""

    tool: Strength
    task: Strength
    lane: int
    """0 for the call's own lane, 1 for a lane that encloses it, and 2 for any other."""
    difference_count: int
    step: Step

    @property
    def rank(self) -> tuple[Strength, Strength, int]:
        """Ignores STATE and WEAK differences, which must not reorder the calls of one task."""
        tool, task = (each if each >= Strength.HINT else Strength.NONE for each in self[:2])
        return Strength(tool), Strength(task), self.lane


class _RecordClaim(NamedTuple):
    candidate: _RecordCandidate
    call: CallIdentity


class Matcher(Watchable):
    """The unclaimed records of one run of a turn. It notifies its watchers of each claim."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._path = path
        self._unclaimed: dict[str, dict[_StrongTraits, _RecordGroup]] = {}
        self._given_data: dict[_StrongTraits, tuple[Traits, Traits]] = {}
        """For each group of records, the data that was given to its object and to its task."""
        self._claimed: set[str] = set()
        self._copies: dict[Step, list[Step]] = {}
        """For each record that has aliases, the copies that stand for them."""
        self.recognised_functions: set[str | None] = set()
        """The functions of the unnamed tasks that have the same arguments as in an earlier run."""
        self._last_claims: dict[tuple[str, _StrongTraits], _RecordClaim] = {}
        """The last claim in each group of records, in case the record's true owner comes later."""
        self._digests_with_stable_objects: set[str] = set()
        self._skipped_lanes: set[str] = set()
        """The lanes that this run will not enter: those of finished calls, and of lost races."""
        self._task_labels: dict[Hashable, str] = {}
        self._used_labels: set[str] = set()
        self._first_callers: dict[tuple[str, Lane, TraitSet, TraitSet], str | None] = {}
        self.open_lanes: set[Lane] = set()
        """The lanes of the branches that have not ended."""

    def add(self, step: Step) -> None:
        """Add the record of an earlier run. Records must be added in the order of their ids."""
        key = _strong_traits(step)
        group = self._unclaimed.setdefault(step.digest, {}).setdefault(key, _RecordGroup())
        group.add((step.lane, step.task), step)
        if step.original is not None:
            self._copies.setdefault(step.original, []).append(step)
        self._given_data[key] = (
            dict(given_data(step.tool_traits)),
            dict(given_data(step.task_traits)),
        )

    @property
    def has_records(self) -> bool:
        return bool(self._unclaimed)

    def claim(self, call: CallIdentity, *, is_note: bool) -> Step | None:
        """Return the call's record, or None if it has none.

        Raises:
            Undecided: Call `decide` when no other task can be expected to claim the record.
            ReplayDiverged: The call cannot be told apart from another.
        """
        if (groups := self._unclaimed.get(call.fingerprint.digest)) is None:
            return None
        key = _strong_traits(call)
        candidates = self._candidates(call, [groups[key]] if key in groups else [])
        if not candidates:
            self._check_not_claimed_by_other(call)
            candidates = self._candidates(call, self._similar_groups(call, is_note))
        if not candidates:
            return None
        best = min(candidates, key=lambda each: (each.rank, each.step.id))
        if best.tool >= Strength.NUMBER:  # The record is of a call on another object.
            if self.has_stable_objects(call):
                return None
            raise Undecided(call, best)
        if is_note and best.task >= Strength.NUMBER and not _may_have_new_worker(call, candidates):
            return None  # A value such as a new id belongs to the task that received it.
        best = self._choose_between_tasks(call, [it for it in candidates if it.rank == best.rank])
        if _may_belong_to_other_task(best, call):
            raise Undecided(call, best)
        return self._take(call, best)

    def describes_exactly(self, step: Step, call: CallIdentity) -> bool:
        """Whether the record, or one of its aliases, has the call's digest, lane and traits."""
        own = call.fingerprint.digest, call.position.lane, call.task is None, _strong_traits(call)
        return any(
            (it.digest, it.lane, it.task is None, _strong_traits(it)) == own
            for it in (step, *self._copies.get(step, ()))
        )

    def has_stable_objects(self, call: CallIdentity) -> bool:
        """Whether this run has recognised an object on which the same call was made.

        If so, the traits of such objects are the same in each run, and an object with different
        traits really is another object.
        """
        return call.fingerprint.digest in self._digests_with_stable_objects

    def is_settled(self, undecided: Undecided) -> bool:
        is_other_object = undecided.candidate.tool >= Strength.NUMBER
        is_known = is_other_object and self.has_stable_objects(undecided.call)
        return is_known or not self.is_unclaimed(undecided.candidate.step)

    def is_unclaimed(self, step: Step) -> bool:
        return step.id not in self._claimed and self._skipped_lanes.isdisjoint(step.lane)

    def _similar_groups(self, call: CallIdentity, is_note: bool) -> Iterator[_RecordGroup]:
        """Yield the call's groups of records, but cheaply skip groups that `claim` would reject."""
        own_object, own_task = given_data(call.tool_traits), given_data(call.task_traits)
        skips_objects = bool(own_object) and self.has_stable_objects(call)
        skips_tasks = is_note and bool(own_task) and READS_A_QUEUE not in call.task_traits
        for traits, group in self._unclaimed[call.fingerprint.digest].items():
            if skips_objects and _contradicts(own_object, self._given_data[traits][0]):
                continue
            if not (skips_tasks and _contradicts(own_task, self._given_data[traits][1])):
                yield group

    def decide(self, undecided: Undecided) -> Step:
        """Take a record that no other task has claimed if only the task differs, or else raise."""
        call, candidate = undecided.call, undecided.candidate
        if undecided.has_rival:
            raise self._ambiguity_error(call) from None
        if candidate.tool < Strength.NUMBER and call.has_data:
            return self._take(call, candidate)
        found = differences(call.tool_traits, candidate.step.tool_traits)
        if candidate.tool < Strength.STATE:
            found = differences(call.task_traits, candidate.step.task_traits)
            raise self._ambiguity_error(
                call, max(found, key=found.__getitem__, default="")
            ) from None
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
        """Claim a record of format 1, whose digest includes settings that a deploy may change."""
        steps = [each for each in self.reachable_steps() if each.is_format_1 and each.name == name]
        finished = [each for each in steps if each.finished]
        if len(finished) > 1:
            raise ReplayDiverged(
                f"{self._path}: this turn was begun by the first release, and has several records"
                f" of {name} with another budget. Keep the old budget until the turn is done"
            )
        if (step := next(iter(finished or steps), None)) is not None:
            self._remove(step)
        return step

    def label_of(self, task: UnnamedTask, step: Step) -> str:
        """A task keeps the label of its first record, so it has the same label in all runs."""
        if task.handle not in self._task_labels:
            label = step.id if step.task is None or step.task in self._used_labels else step.task
            self._task_labels[task.handle] = label
            self._used_labels.add(label)
        return self._task_labels[task.handle]

    def has_identical_call(self, step: Step) -> bool:
        """Whether another task has made a call with the same digest, lane and traits."""
        traits = frozenset(step.tool_traits.items()), frozenset(step.task_traits.items())
        first_task = self._first_callers.setdefault((step.digest, step.lane, *traits), step.task)
        return first_task != step.task

    def reachable_steps(self) -> Iterator[Step]:
        """Yield the unclaimed records that this run may still reach."""
        for groups in self._unclaimed.values():
            for group in groups.values():
                for (lane, _), steps in group.items():
                    if self._skipped_lanes.isdisjoint(lane):
                        yield from (it for it in steps if it.original is None)

    def skip_lanes(self, lanes: Iterable[str]) -> None:
        self._skipped_lanes.update(lanes)
        self.notify()

    def is_other_branch(self, lane: Lane, own: Lane) -> bool:
        """Whether `lane` is in another branch than `own`. That branch claims its own records."""
        if lane == own:
            return False
        names = branch_names_in(lane)
        is_open = any(
            lane[:depth] in self.open_lanes and lane[:depth] != own[:depth]
            for depth in range(1, len(lane) + 1)
        )
        return (
            is_open
            or names != branch_names_in(own)[: len(names)]
            or _is_under_other_occurrence(lane, own)
        )

    def _candidates(
        self, call: CallIdentity, groups: Iterable[_RecordGroup]
    ) -> list[_RecordCandidate]:
        """Return the first usable record of each lane and task from which the call may claim."""
        own, candidates = call.position.lane, []
        for group in groups:
            # Usually the call's own lane has a record, so skip the other lanes (maybe thousands).
            has_own = call.task is None and (own, None) in group
            for lane, task in [(own, None)] if has_own else group:
                if self._skipped_lanes.isdisjoint(lane) and not self.is_other_branch(lane, own):
                    step = group.first((lane, task), lambda each: self._may_claim(each, call))
                    candidates += [] if step is None else [_compare(step, call)]
        return candidates

    def _may_claim(self, step: Step, call: CallIdentity) -> bool:
        """An alias that fits only loosely must not give away another branch's or task's record."""
        if (original := step.original) is not None:
            if step.lane != (own := call.position.lane) and self.is_other_branch(
                original.lane, own
            ):
                return False
            is_other_task = _compare(original, call).task == Strength.IDENTITY
            if is_other_task and _compare(step, call).task >= Strength.NUMBER:
                return False
        return _is_usable(step, call)

    def _choose_between_tasks(
        self, call: CallIdentity, candidates: list[_RecordCandidate]
    ) -> _RecordCandidate:
        """Return the closest candidate. Raise if an equally close candidate has another outcome.

        If the caller is in a branch, each branch of an earlier `gather` counts as a task.
        """
        first_of_each: dict[tuple[str | None, Lane], _RecordCandidate] = {}
        for candidate in sorted(candidates, key=lambda candidate: candidate.step.id):
            branches = (
                numbered_branches_in(candidate.step.lane)
                if numbered_branches_in(call.position.lane)
                else ()
            )
            first_of_each.setdefault((candidate.step.task, branches), candidate)
        least = min(candidate.difference_count for candidate in first_of_each.values())
        best, *rivals = (it for it in first_of_each.values() if it.difference_count == least)
        if any(
            (it.step.value, it.step.error) != (best.step.value, best.step.error) for it in rivals
        ):
            if best.task == Strength.IDENTITY:  # The tasks that made the records may still come.
                raise Undecided(call, best, has_rival=True)
            raise self._ambiguity_error(call)
        return best

    def _check_not_claimed_by_other(self, call: CallIdentity) -> None:
        """Raise if another call has claimed a record that matches this call at least as well."""
        key = _strong_traits(call)
        if (claim := self._last_claims.get((call.fingerprint.digest, key))) is None:
            return
        step, claimant = claim.candidate.step, claim.call
        is_only_one_unnamed = (call.task is None) != (step.task is None)
        if self.is_other_branch(step.lane, call.position.lane) or is_only_one_unnamed:
            return
        if _strong_traits(claimant) != key:
            raise self._ambiguity_error(call)
        is_other_task = call.task and claimant.task and call.task.handle != claimant.task.handle
        if (
            is_other_task
            and _compare(step, call).difference_count <= claim.candidate.difference_count
        ):
            raise self._ambiguity_error(call)

    def _take(self, call: CallIdentity, candidate: _RecordCandidate) -> Step:
        step = candidate.step
        key = step.digest, _strong_traits(step)
        if step.is_format_1:
            self._check_order_of_format_1(call, self._last_claims.get(key))
        if step.is_format_1 or step.finished or any(candidate.rank[:2]):
            self._last_claims[key] = _RecordClaim(candidate, call)
        if (original := step.original) is not None and original.digest == step.digest:
            # A later call may still have the record's original traits. It must raise, not repeat.
            own_claim = _RecordClaim(_compare(original, call), call)
            self._last_claims[original.digest, _strong_traits(original)] = own_claim
        if given_data(step.tool_traits) and given_data(call.tool_traits):
            self._digests_with_stable_objects.add(step.digest)
        if call.task is not None:
            self.label_of(call.task, step)
            if candidate.task < Strength.NUMBER:
                self.recognised_functions.add(call.task.traits.get(FUNCTION))
        self._remove(step)
        return original or step

    def _check_order_of_format_1(self, call: CallIdentity, earlier: _RecordClaim | None) -> None:
        """Raise if two tasks call different objects, because matching in order would be a guess."""
        if earlier and earlier.call.task and call.task:
            found = differences(earlier.call.tool_traits, call.tool_traits).values()
            is_other_task = earlier.call.task.handle != call.task.handle
            if is_other_task and max(found, default=0) >= Strength.NUMBER:
                raise ReplayDiverged(
                    f"{self._path}: this turn was begun by the first release, whose records of"
                    f" {call.name} do not say which object was called. If the tasks make their"
                    " calls in the same order in each run, write"
                    f" tool.options(record_name={call.name!r}) to match the records in order"
                )

    def _remove(self, step: Step) -> None:
        original = step.original or step
        for each in (original, *self._copies.get(original, ())):
            groups, key = self._unclaimed[each.digest], _strong_traits(each)
            groups[key].claim((each.lane, each.task), each)
            self._claimed.add(each.id)
            if not groups[key]:
                del groups[key]
        self.notify()

    def _ambiguity_error(self, call: CallIdentity, differing: str = "") -> ReplayDiverged:
        advice = TASK_NAMING_ADVICE
        if call.task is None and call.tool_traits:
            advice = "Give each tool a name of its own: tool.options(record_name=...)"
        reason = f" It was made by a task with another `{differing}`." if differing else ""
        return ReplayDiverged(
            f"{self._path}: this turn runs again, and cannot tell which call of {call.name} a"
            f" record belongs to.{reason} {advice}. Such a name helps only turns that begin later"
        )


def _may_belong_to_other_task(candidate: _RecordCandidate, call: CallIdentity) -> bool:
    if call.has_data:  # The data agrees, so only a clearly different task raises a doubt.
        return candidate.task == Strength.IDENTITY
    if call.task is None and candidate.step.task is None:
        return False
    # A task that was started with data is recognised by that data, not by its credentials.
    is_known = given_data(call.task_traits)
    return (
        candidate.task >= (Strength.HINT if is_known else Strength.STATE)
        or candidate.tool >= Strength.STATE
    )


def _contradicts(own: TraitSet, recorded: Traits) -> bool:
    return any(recorded.get(label, value) != value for label, value in own)


def _is_under_other_occurrence(lane: Lane, own: Lane) -> bool:
    """Whether the lanes are inside different occurrences of one call, such as two agents' runs."""
    serials = dict(part.split(".") for part in own if is_step_id(part))
    parts = (part.split(".") for part in lane if is_step_id(part))
    return any(serials.get(digest, serial) != serial for digest, serial in parts)


def _strong_traits(call: CallIdentity | Step) -> _StrongTraits:
    return (
        traits_at_least(Strength.HINT, call.tool_traits),
        traits_at_least(Strength.HINT, call.task_traits),
    )


def _is_usable(step: Step, call: CallIdentity) -> bool:
    position = call.position
    if position.replay_only and not (
        step.finished and (step.is_format_1 or step.lane[-1:] == position.lane[-1:])
    ):
        return False
    return call.fingerprint.agrees_with(step.defaults)


def _compare(step: Step, call: CallIdentity) -> _RecordCandidate:
    task = call.task
    if step.task is not None and branch_names_in(step.lane) != branch_names_in(call.position.lane):
        task = call.task or call.position.started_by  # A deploy has given the task a name.
    of_tool = differences(call.tool_traits, step.tool_traits)
    of_task = differences({} if task is None else task.traits, step.task_traits)
    if (task is None) != (step.task is None) and not step.is_format_1:
        of_task["is unnamed"] = Strength.NUMBER
    tool, own = (max(each.values(), default=Strength.NONE) for each in (of_tool, of_task))
    lane = call.position.lane
    distance = 0 if step.lane == lane else 1 if step.lane == lane[: len(step.lane)] != () else 2
    return _RecordCandidate(tool, own, distance, len(of_tool) + len(of_task), step)


def _may_have_new_worker(call: CallIdentity, candidates: list[_RecordCandidate]) -> bool:
    """Workers that share a queue may divide its items differently in each run."""
    return any(may_share_queue_item(call.task_traits, it.step.task_traits) for it in candidates)
