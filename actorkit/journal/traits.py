"""Traits, which distinguish two calls that have the same name and arguments.

A trait is one value that a tool is bound to (an attribute of its `self`, or a variable of its
closure), or that a task holds. Only a digest of the value is stored. `inspection` collects traits.

Objects also hold clients, counters and keys, which differ between runs. So each trait has a
`Strength`. The greater the strength, the more surely a different value means a different object or
task. A *strong* trait has at least the strength `HINT`.
"""

from __future__ import annotations

from enum import IntEnum

from ..codec import digest

Traits = dict[str, str]
"""Maps a label to one digit for the strength, followed by the digest of the value."""

TraitSet = frozenset[tuple[str, str]]

# A label in parentheses describes code, not data.
CLASS, FUNCTION, DEFINED_IN, CODE = "(class)", "(function)", "(defined in)", "(code)"
READS_A_QUEUE = "(reads a queue)"
LOCAL_SEPARATOR = ":"
"""In a label, this separates the name of a function from the name of its local variable."""

_DIGEST_OF_NONE = str(digest(None))[:4]


class Strength(IntEnum):
    NONE = 0
    WEAK = 1
    """A flag or a list. It is used only to choose between the records of different tasks."""
    STATE = 2
    """Text that the object's own code changes, or a credential that a task holds."""
    HINT = 3
    """An object's credential, a value that an object generated, or a task's local variable."""
    NUMBER = 4
    """An int that the object or task was given."""
    IDENTITY = 5
    """Text, or other immutable data, that the object or task was given."""


def differences(one: Traits, other: Traits) -> dict[str, Strength]:
    """Return the strength of each trait that both sides have with different values.

    A trait that only one side has proves nothing, because a deploy may have added or removed it.
    """
    found = {
        name: Strength(int(min(value[0], other[name][0])))
        for name, value in one.items()
        if name in other and value[1:] != other[name][1:]
    }
    # A function that is both moved and edited counts as another function.
    if DEFINED_IN in found and CODE in found:
        found[DEFINED_IN] = Strength.IDENTITY
    return found


def traits_at_least(strength: Strength, traits: Traits) -> TraitSet:
    return frozenset(item for item in traits.items() if int(item[1][0]) >= strength)


def given_data(traits: Traits) -> TraitSet:
    """Return the data that an object or a task was given, without the traits that describe code."""
    given = traits_at_least(Strength.NUMBER, traits)
    return frozenset(
        it for it in given if not it[0].endswith(")") and it[1][1:5] != _DIGEST_OF_NONE
    )


def may_share_queue_item(one: Traits, other: Traits) -> bool:
    """Whether two workers of a queue have an equal local variable, which may be the same item."""
    shared = traits_at_least(Strength.HINT, one) & traits_at_least(Strength.HINT, other)
    return READS_A_QUEUE in one and any(
        LOCAL_SEPARATOR in name and name[-1] != ")" for name, _ in shared
    )
