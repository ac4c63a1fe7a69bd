"""Refusing a new call that looks like the replacement of a recorded one.

A call with new arguments has no record, so it is made. That repeats an effect if the turn has only
computed the old call's arguments differently. Two cases can be recognised:

- the tool has `on_unknown="fail"`, and a recorded call of it is left over;
- a left-over call differs only in an id or a time from the system, or used the same id. This
  happens when a turn takes its ids in another order than before.
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, NamedTuple

import anyio

from ..base import ReplayDiverged
from ..codec import canonical_text, digest
from .place import names_in
from .step import Step
from .traits import FUNCTION, READS_A_QUEUE, Traits, given_data

if TYPE_CHECKING:
    from .journal import Journal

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


class _LeftOver(NamedTuple):
    step: Step
    task: Traits | None
    data: frozenset[tuple[str, str]]
    """What its task was started with."""


class DivergenceCheck:
    """It lasts for one run of a turn."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._earlier = list(journal.steps.values())
        self._left_over: dict[str, list[_LeftOver]] = {}
        """By name. Each list is made when it is first needed."""
        self._ids: set[str] = set()
        self._times: set[str] = set()
        self._in_doubt: dict[Step, str] = {}
        """Records that another task may still claim, each with its error if none does."""
        self._waiting: set[int] = set()

    def note_value(self, value: object) -> None:
        """The turn has been given this id or time."""
        if isinstance(value, float):
            self._times.add(value.hex())
        elif isinstance(value, str):
            self._ids.add(value[:8])

    def _describe_ids(self, step: Step, arguments: object) -> None:
        """Record which of the turn's ids a new call uses, and what it is without ids and times."""
        if not (self._ids or self._times):
            return
        used = []

        def without(match: re.Match[str]) -> str:
            if match[0][:8] in self._ids:
                used.append(match[0][:8])
            return "*" if match[0][:8] in self._ids or match[0] in self._times else match[0]

        text = canonical_text(arguments)
        if (general := _ID_OR_TIME.sub(without, text)) != text:
            given = sorted(given_data(step.tool_traits))
            step.digest_without_ids, step.ids = digest(general, given), sorted(set(used))

    async def check(self, step: Step, arguments: object, *, must_not_repeat: bool = False) -> None:
        """Raise `ReplayDiverged` if this call is new, and replaces a recorded one."""
        if step.recorded:
            return
        self._describe_ids(step, arguments)
        if not (must_not_repeat or step.digest_without_ids):
            return
        matcher, own = self._journal.matcher, self._describe(step)
        left_over = self._left_over_of(step.name)
        has_one_task = len({each.data for each in left_over}) == 1
        for other in left_over:
            reason = _CHANGED_ARGUMENTS if must_not_repeat else ""
            reason = _CHANGED_ID if _differs_in_ids(step, other.step) else reason
            if not reason or matcher.is_beside(other.step.lane, step.lane):
                continue
            if matcher.is_unclaimed(other.step) and self._may_replace(own, other, has_one_task):
                await self._wait_for_its_task(own, other, reason)
            self._in_doubt[other.step] = reason

    def check_at_the_end(self) -> None:
        for step, reason in self._in_doubt.items():
            if self._journal.matcher.is_unclaimed(step):
                raise self._error(step, reason.format(" Both calls were made."))

    def _left_over_of(self, name: str) -> list[_LeftOver]:
        if name not in self._left_over:
            self._left_over[name] = [self._describe(it) for it in self._earlier if it.name == name]
        is_unclaimed = self._journal.matcher.is_unclaimed
        self._left_over[name] = [it for it in self._left_over[name] if is_unclaimed(it.step)]
        return self._left_over[name]

    def _describe(self, step: Step) -> _LeftOver:
        """With the unnamed task that made the call, or that made a call which encloses it."""
        steps = self._journal.steps
        enclosing = [steps[id] for id in step.lane if id in steps]
        task = next((it.task_traits for it in (*enclosing, step) if it.task is not None), None)
        return _LeftOver(step, task, given_data(task or {}))

    def _may_replace(self, own: _LeftOver, other: _LeftOver, has_one_task: bool) -> bool:
        """Whether the caller's task may be the one that made the left-over call."""
        if own.task is None or other.task is None:
            is_a_worker = READS_A_QUEUE in (other.task or ())
            return own.task is other.task or (is_a_worker and bool(names_in(own.step.lane)))
        if (function := own.task.get(FUNCTION)) != other.task.get(FUNCTION):
            return False
        if own.data == other.data or READS_A_QUEUE in own.task:
            return True
        if function in self._journal.matcher.recognised_functions:
            return False
        # One task may have other arguments in each run, such as a temporary folder.
        return bool(own.data & other.data) or (has_one_task and not self._others_are_running())

    async def _wait_for_its_task(self, own: _LeftOver, other: _LeftOver, reason: str) -> None:
        """Return if another task claims the left-over record, or may still claim it."""
        journal, task = self._journal, anyio.get_current_task().id
        is_known_by_data = own.data and READS_A_QUEUE not in (own.task or ())
        if other.task is not None and not (is_known_by_data and own.data == other.data):
            self._waiting.add(task)
            is_claimed = await journal.wait_until(
                lambda: not journal.matcher.is_unclaimed(other.step)
            )
            if is_claimed or (reason is _CHANGED_ARGUMENTS and self._others_are_running()):
                return self._waiting.discard(task)
        raise self._error(own.step, reason.format(""))

    def _others_are_running(self) -> bool:
        """Whether the turn has a task that does not wait here, or for a task that waits here."""
        own, top = anyio.get_current_task(), id(self._journal.turn_loop.wait_node.task)
        tasks, waiting = anyio.get_running_tasks(), {own.id, *self._waiting}
        parents = {task.id: task.parent_id for task in tasks}

        def lineage(task: int | None) -> set[int]:
            found = set()
            while task is not None:
                found.add(task)
                task = parents.get(task)
            return found

        if top not in lineage(own.id):  # asyncio does not say who started its own kind of task.
            code = getattr(own.coro, "cr_code", None)
            alike = (task for task in tasks if getattr(task.coro, "cr_code", None) is code)
            return any(task.id not in waiting for task in alike)
        stuck = set[int]().union(*map(lineage, waiting))
        return any(task not in stuck and top in lineage(task) for task in parents)

    def _error(self, step: Step, reason: str) -> ReplayDiverged:
        path = self._journal.path
        return ReplayDiverged(f"{path}: this turn runs again, and calls {step.name} {reason}")


def _differs_in_ids(step: Step, other: Step) -> bool:
    if not (step.digest_without_ids and other.digest_without_ids) or step.digest == other.digest:
        return False
    shares_an_id = not set(step.ids).isdisjoint(other.ids)
    return shares_an_id or step.digest_without_ids == other.digest_without_ids
