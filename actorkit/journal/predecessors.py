"""Keeps the equal calls of one task in order when a deploy has changed how they are described.

After a deploy has rotated a key or named a tool, a call matches its old record only in part. If the
task then makes the same call once more, the new record matches exactly. In the run after that, the
first call would prefer the new record. So a new record lists its *predecessors*, which are the
records that its caller has claimed in part. A call that matches it gets those records first.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable

from .step import Step
from .traits import Strength, Traits, differences


class Predecessors:
    """The predecessors that one run of a turn has found, and those that earlier runs recorded."""

    def __init__(self) -> None:
        self._claimed_in_part: dict[Hashable, dict[str, Traits]] = {}
        """For each caller, the ids of the records, and the traits that its task had at the time."""
        self._successors: dict[Hashable, Step] = {}
        self._recorded: dict[str, deque[Step]] = {}

    def __bool__(self) -> bool:
        """Whether this run has claimed any record in part."""
        return bool(self._claimed_in_part)

    def add_partial_claim(self, caller: Hashable, step: Step, task_traits: Traits) -> None:
        self._claimed_in_part.setdefault(caller, {})[step.id] = task_traits

    def list_in(self, new: Step, caller: Hashable) -> None:
        """List the predecessors in a new step, except those that a recorded step lists already."""
        claimed = self._claimed_in_part.get(caller, {})
        # A step is not recorded if its call is cancelled before it begins.
        if (successor := self._successors.pop(caller, None)) and successor.recorded:
            for id in successor.predecessors or ():
                del claimed[id]
        if claimed:
            new.predecessors = {id: _changed(it, new.task_traits) for id, it in claimed.items()}
            self._successors[caller] = new

    def first_of(
        self,
        step: Step,
        task_traits: Traits,
        is_unclaimed: Callable[[Step], bool],
        is_usable: Callable[[Step], bool],
    ) -> Step | None:
        """Return the predecessor that a call must claim instead of `step`, if there is one."""
        if not (listed := step.predecessors):
            return None
        if (queue := self._recorded.get(step.id)) is None:
            steps = step.journal.steps
            queue = self._recorded[step.id] = deque(steps[id] for id in listed if id in steps)
        while queue and not is_unclaimed(queue[0]):
            queue.popleft()
        # A variable such as a worker's item may show that the call really is the later one.
        agreeing = (task_traits.keys() & step.task_traits.keys()).difference(
            differences(task_traits, step.task_traits)
        )
        candidates = (it for it in queue if agreeing.isdisjoint(listed[it.id]))
        return next((it for it in candidates if is_unclaimed(it) and is_usable(it)), None)


def _changed(before: Traits, after: Traits) -> list[str]:
    return [label for label, it in differences(before, after).items() if it >= Strength.HINT]
