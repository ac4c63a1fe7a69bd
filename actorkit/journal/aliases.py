"""Lets a record be found by the descriptions of the calls that have claimed it.

After a deploy has rotated a key or named a tool, a call matches its old record only inexactly. If
the task then makes the same call once more, the new record matches exactly. In the run after that,
the first call would prefer the new record, and the two calls would swap their results.

So the old record gets an *alias*, which is the digest, lane and traits of the call that claimed it.
Later runs find the record under its own description and under each alias. This is unrelated to the
aliases of a handler, which are its old names.

Records match in the order of their ids, so an alias has an id too, such as `ab12.000004+000000007`.
It sorts after `ab12.000004`, the latest recorded step of that digest, and before the next step. If
the digest has no step yet, `-00001` takes the place of `000004`. The last number orders the aliases
among themselves. An alias never takes a step's id, because idempotency keys depend on those ids.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import attrs

from ..codec import Json
from .step import Step

# An object that makes a random id for itself gets an alias in each run, so keep only the newest.
_MAX_ALIASES = 4
_FIELDS = ("format", "lane", "defaults", "tool_traits", "task", "task_traits")


def alias_id(digest: str, after_occurrence: int, number: int) -> str:
    return f"{digest}.{after_occurrence:06}+{number:09}"


def number_of(id: str) -> int:
    return int(id.partition("+")[2])


def add_alias(step: Step, id: str, description: Step) -> None:
    alias: Json = {name: getattr(description, name) for name in _FIELDS}
    step.aliases = dict([*(step.aliases or {}).items(), (id, alias)][-_MAX_ALIASES:])


def copies_for_aliases(step: Step) -> Iterator[Step]:
    """Yield one copy of the step for each alias, with the alias's id and description."""
    for id, alias in (step.aliases or {}).items():
        yield attrs.evolve(step, id=id, aliases=None, original=step, **alias)


def aliases_before_next_steps(step: Step, latest: Mapping[str, int]) -> dict[str, Json] | None:
    """Return the step's aliases for a journal that has dropped steps, whose ids will be reused.

    `latest` has the highest occurrence that is left of each digest.
    """
    moved = {}
    for id, alias in (step.aliases or {}).items():
        digest, _, occurrence = id.partition("+")[0].partition(".")
        moved[alias_id(digest, min(int(occurrence), latest.get(digest, -1)), number_of(id))] = alias
    return moved or None
