"""Lets a record be found by the description of the call that last claimed it.

After a deploy has rotated a key or named a tool, a call matches its old record only inexactly. If
the task then makes the same call once more, the new record matches exactly. In the run after that,
the first call would prefer the new record, and the two calls would swap their results.

So the old record gets an *alias*, which is the digest, lane and traits of the call that claimed it.
Later runs find the record under its own description and under each alias.
"""

from __future__ import annotations

from collections.abc import Iterator

import attrs

from ..codec import Json
from .step import Step

# An object that makes a random id for itself has another description in each run.
_MAX_ALIASES = 4
_FIELDS = ("format", "lane", "defaults", "tool_traits", "task", "task_traits")


def alias_id(digest: str, next_occurrence: int, serial: int) -> str:
    """Return an id that sorts after the ids of the digest's steps, and before that of the next.

    It uses up no occurrence, because the next step's idempotency key depends on its id.
    """
    return f"{digest}.{next_occurrence - 1:06}+{serial:09}"


def serial_of(id: str) -> int:
    return int(id.partition("+")[2])


def add_alias(step: Step, id: str, description: Step) -> None:
    alias: Json = {name: getattr(description, name) for name in _FIELDS}
    step.aliases = dict([*(step.aliases or {}).items(), (id, alias)][-_MAX_ALIASES:])


def copies_for_aliases(step: Step) -> Iterator[Step]:
    """Yield one copy of the step for each alias, with the alias's id and description."""
    for id, alias in (step.aliases or {}).items():
        yield attrs.evolve(step, id=id, aliases=None, original=step, **alias)
