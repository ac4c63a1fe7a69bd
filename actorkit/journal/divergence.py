"""Refuses a new call that looks like a recorded call with changed arguments.

A call with new arguments has no record, so normally it is made. That repeats an effect if this run
has only computed the arguments of an old call differently. A *leftover* is a record that no call of
this run has claimed. The check recognises two cases:

- The tool has `on_unknown="fail"`, and there is a leftover of the same tool.
- A leftover differs from the call only in an id or a time from the system, or uses the same id.
  This happens when a run takes its ids in another order than the earlier run.
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, NamedTuple

import anyio
from anyio.lowlevel import checkpoint

from ..base import ReplayDiverged, Sliced, run_in_slices
from ..codec import Json, canonical_text, digest
from .position import branch_names_in
from .step import Step
from .traits import FUNCTION, READS_A_QUEUE, Traits, TraitSet, given_data

if TYPE_CHECKING:
    from .journal import Journal

_STEPS_IN_A_SLICE = 1000
# A program may use only the start of an id. The second alternative is a float in canonical form.
_ID_OR_TIME = re.compile(r"0x1\.[0-9a-f]+p\+\d+|[0-9a-f]{8,32}")
_CHANGED_ARGUMENTS = (
    "with other arguments than before.{} Take time and ids from self.system, and outside data from"
    " tools"
)
_CHANGED_ID = (
    "with another id or time than before.{} Call system.new_id() and system.now() in the same order"
    " in every run, or inside `with named_branch(...)`. Do not let that order depend on which task"
    " finishes first"
)


class _TaskStep(NamedTuple):
    step: Step
    task: Traits | None
    task_data: TraitSet
    """The arguments that the task was started with."""


class DivergenceCheck:
    """The state of the check during one run of a turn."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._earlier_steps = list(journal.steps.values())
        self._leftovers: dict[str, list[_TaskStep]] = {}
        """The leftovers by the name of their call. Each list is built when it is first needed."""
        self._ids: set[str] = set()
        self._times: set[str] = set()
        self._suspected: dict[Step, str] = {}
        """Leftovers that another task may still claim, each with the error text if none does."""
        self._waiting_task_ids: set[int] = set()

    def register_id_or_time(self, value: Json) -> None:
        if isinstance(value, float):
            self._times.add(value.hex())
        elif isinstance(value, str):
            self._ids.add(value[:8])

    def _record_ids_used(self, step: Step, arguments: object) -> None:
        """Store in the step the ids that it uses, and its digest with ids and times masked."""
        if not (self._ids or self._times):
            return
        used = []

        def mask(match: re.Match[str]) -> str:
            if match[0][:8] in self._ids:
                used.append(match[0][:8])
            return "*" if match[0][:8] in self._ids or match[0] in self._times else match[0]

        text = canonical_text(arguments)
        if (masked := _ID_OR_TIME.sub(mask, text)) != text:
            given = sorted(given_data(step.tool_traits))
            step.digest_without_ids, step.ids = digest(masked, given), sorted(set(used))

    async def check(self, step: Step, arguments: object, *, must_not_repeat: bool = False) -> None:
        """Raise `ReplayDiverged` if the call is new and appears to replace a recorded call."""
        if step.recorded:
            return
        self._record_ids_used(step, arguments)
        if not (must_not_repeat or step.digest_without_ids):
            return
        matcher, own = self._journal.matcher, self._with_task(step)
        search = self._find_rivals(step, must_not_repeat)
        rivals, has_one_task = await run_in_slices(search, checkpoint)
        for count, (other, reason) in enumerate(rivals, 1):
            if count % _STEPS_IN_A_SLICE == 0:
                await checkpoint()
            if matcher.is_other_branch(other.step.lane, step.lane):
                continue
            if matcher.is_unclaimed(other.step) and self._may_replace(own, other, has_one_task):
                await self._wait_for_claim_or_raise(own, other, reason)
            self._suspected[other.step] = reason

    def check_at_end_of_turn(self) -> None:
        for step, reason in self._suspected.items():
            if self._journal.matcher.is_unclaimed(step):
                raise self._error(step, reason.format(" Both calls were made."))

    def _find_rivals(
        self, step: Step, must_not_repeat: bool
    ) -> Sliced[tuple[list[tuple[_TaskStep, str]], bool]]:
        """Return the leftovers that the step may replace, each with the text of its error.

        The second result says whether all the leftovers of the step's name are from one task.
        """
        matcher = self._journal.matcher
        if step.name not in self._leftovers:
            self._leftovers[step.name] = yield from self._leftovers_of(step.name)
        leftovers, rivals, tasks = [], [], set()
        for count, other in enumerate(self._leftovers[step.name], 1):
            if matcher.is_unclaimed(other.step):
                leftovers.append(other)
                tasks.add(other.task_data)
                reason = _CHANGED_ARGUMENTS if must_not_repeat else ""
                reason = _CHANGED_ID if _differs_in_ids(step, other.step) else reason
                if reason:
                    rivals.append((other, reason))
            if count % _STEPS_IN_A_SLICE == 0:
                yield
        self._leftovers[step.name] = leftovers
        return rivals, len(tasks) == 1

    def _leftovers_of(self, name: str) -> Sliced[list[_TaskStep]]:
        leftovers = []
        for count, step in enumerate(self._earlier_steps, 1):
            if step.name == name and self._journal.matcher.is_unclaimed(step):
                leftovers.append(self._with_task(step))
            if count % _STEPS_IN_A_SLICE == 0:
                yield
        return leftovers

    def _with_task(self, step: Step) -> _TaskStep:
        """Find the unnamed task that made the call, or that made an enclosing call."""
        steps = self._journal.steps
        enclosing = [steps[id] for id in step.lane if id in steps]
        task = next((it.task_traits for it in (*enclosing, step) if it.task is not None), None)
        return _TaskStep(step, task, given_data(task or {}))

    def _may_replace(self, own: _TaskStep, other: _TaskStep, has_one_task: bool) -> bool:
        """Whether the calling task may be the task that made the leftover call."""
        if own.task is None or other.task is None:
            is_a_worker = READS_A_QUEUE in (other.task or ())
            return own.task is other.task or (is_a_worker and bool(branch_names_in(own.step.lane)))
        if (function := own.task.get(FUNCTION)) != other.task.get(FUNCTION):
            return False
        if own.task_data == other.task_data or READS_A_QUEUE in own.task:
            return True
        if function in self._journal.matcher.recognised_functions:
            return False
        # The same task may get other arguments in each run, such as a temporary folder.
        return bool(own.task_data & other.task_data) or (
            has_one_task and not self._others_are_running()
        )

    async def _wait_for_claim_or_raise(self, own: _TaskStep, other: _TaskStep, reason: str) -> None:
        """Raise unless another task claims the leftover, or may still claim it."""
        journal, task = self._journal, anyio.get_current_task().id
        is_known_by_data = own.task_data and READS_A_QUEUE not in (own.task or ())
        if other.task is not None and not (is_known_by_data and own.task_data == other.task_data):
            self._waiting_task_ids.add(task)
            is_claimed = await journal.wait_until(
                lambda: not journal.matcher.is_unclaimed(other.step)
            )
            if is_claimed or (reason is _CHANGED_ARGUMENTS and self._others_are_running()):
                return self._waiting_task_ids.discard(task)
        raise self._error(own.step, reason.format(""))

    def _others_are_running(self) -> bool:
        """Whether the turn has a task that is not blocked, directly or not, by this check."""
        own, turn_task = anyio.get_current_task(), id(self._journal.turn_loop.wait_node.task)
        tasks, waiting = anyio.get_running_tasks(), {own.id, *self._waiting_task_ids}
        parents = {task.id: task.parent_id for task in tasks}

        def with_ancestors(task: int | None) -> set[int]:
            found = set()
            while task is not None:
                found.add(task)
                task = parents.get(task)
            return found

        # A native asyncio task has no known parent, so look for tasks that run the same function.
        if turn_task not in with_ancestors(own.id):
            code = getattr(own.coro, "cr_code", None)
            similar = (task for task in tasks if getattr(task.coro, "cr_code", None) is code)
            return any(task.id not in waiting for task in similar)
        blocked = set[int]().union(*map(with_ancestors, waiting))
        return any(task not in blocked and turn_task in with_ancestors(task) for task in parents)

    def _error(self, step: Step, reason: str) -> ReplayDiverged:
        path = self._journal.path
        return ReplayDiverged(f"{path}: this turn runs again, and calls {step.name} {reason}")


def _differs_in_ids(step: Step, other: Step) -> bool:
    if not (step.digest_without_ids and other.digest_without_ids) or step.digest == other.digest:
        return False
    shares_an_id = not set(step.ids or ()).isdisjoint(other.ids or ())
    return shares_an_id or step.digest_without_ids == other.digest_without_ids
