"""What tells two calls apart when they have the same name and arguments.

A trait is one value that a tool is bound to (an attribute of its `self`, or a variable of its
closure), or that a task holds. Only a digest of the value is stored. `inspection.py` collects them.

Objects also hold clients, counters and keys that differ between runs. So each trait has a
`Strength`, which says what it proves when the trait differs from the recorded one.
"""

from __future__ import annotations

from enum import IntEnum

from ..codec import digest

Traits = dict[str, str]
"""By label: one digit for the strength, and then the digest."""

# A label in parentheses describes code, not data.
CLASS, FUNCTION, DEFINED_IN, CODE = "(class)", "(function)", "(defined in)", "(code)"
READS_A_QUEUE = "(reads a queue)"
LOCAL = ":"
"""Separates a function's name from the name of its local variable, in a label."""

_NONE = str(digest(None))[:4]


class Strength(IntEnum):
    NONE = 0
    WEAK = 1
    """A flag or a list. It only chooses between the records of different tasks."""
    STATE = 2
    """Text that the object's own code changes, or a credential that a task holds."""
    HINT = 3
    """An object's credential, a value that it made for itself, or a task's local variable."""
    NUMBER = 4
    """An int that the object or task was given."""
    IDENTITY = 5
    """Text, or other immutable data, that the object or task was given."""


def differences(one: Traits, other: Traits) -> dict[str, Strength]:
    """A trait that only one side has proves nothing: a deploy may have added or removed it."""
    found = {
        name: Strength(int(min(value[0], other[name][0])))
        for name, value in one.items()
        if name in other and value[1:] != other[name][1:]
    }
    if DEFINED_IN in found and CODE in found:  # It was neither just moved nor just edited.
        found[DEFINED_IN] = Strength.IDENTITY
    return found


def at_least(strength: Strength, traits: Traits) -> frozenset[tuple[str, str]]:
    return frozenset(item for item in traits.items() if int(item[1][0]) >= strength)


def given_data(traits: Traits) -> frozenset[tuple[str, str]]:
    """The data that an object or a task was given, without names from the code."""
    given = at_least(Strength.NUMBER, traits)
    return frozenset(it for it in given if not it[0].endswith(")") and it[1][1:5] != _NONE)


def may_have_one_item(one: Traits, other: Traits) -> bool:
    """Whether two workers of a queue have a local variable in common, which may be their item."""
    shared = at_least(Strength.HINT, one) & at_least(Strength.HINT, other)
    return READS_A_QUEUE in one and any(LOCAL in name and name[-1] != ")" for name, _ in shared)
