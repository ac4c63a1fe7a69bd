"""The lanes of the branches of one `gather`, which must be the same in each run of the turn."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Sequence

from ..codec import digest, likeness, title_of
from .inspection import traits_of_tools
from .journal import Journal
from .traits import Strength, at_least


def names_of_branches(journal: Journal, calls: Sequence[object]) -> list[str]:
    """A branch is named by its function and its data, and by a number if others have the same.

    In a later run the branches may be in another order, or their data may hold a new key. Each
    then gets the name of the recorded branch that has its traits.
    """
    stems = [str(likeness(call)) for call in calls]
    if len(calls) < 2:
        return [f"{stem}:1" for stem in stems]
    marks = [_marks_of(call, stem) for call, stem in zip(calls, stems, strict=True)]
    note = journal.match("branches", sorted(set(map(title_of, calls))))
    names = _recognise(marks, note.value if note.finished else {})
    taken, counts = set(names.values()), Counter[str]()
    for index, stem in enumerate(stems):
        while index not in names:
            counts[stem] += 1
            if (name := f"{stem}:{counts[stem]}") not in taken:
                names[index] = name
    recorded = {names[index]: own for index, own in enumerate(marks)}
    if recorded != note.value:
        journal.record_note(note, recorded)
    return [names[index] for index in range(len(calls))]


def _marks_of(call: object, stem: str) -> list[str]:
    """Digests by which a branch can be recognised, the most exact first.

    The first two hold the stem, so they need equal data. The others hold the function's name.
    """
    traits = traits_of_tools({"": call}, {})
    strong = [at_least(strength, traits) for strength in (Strength.HINT, Strength.NUMBER)]
    return [str(digest(name, each))[:12] for name in (stem, title_of(call)) for each in strong]


def _recognise(marks: list[list[str]], recorded: dict[str, list[str]]) -> dict[int, str]:
    """Branches with the same data match in order. Others must be the only ones with their mark."""
    names: dict[int, str] = {}
    for level, must_be_alone in enumerate([False, False, True, True]):
        free, taken = defaultdict[str, deque[str]](deque), set(names.values())
        for name, own in recorded.items():
            if name not in taken:
                free[own[level]].append(name)
        left = {index: own[level] for index, own in enumerate(marks) if index not in names}
        counts = Counter(left.values())
        for index, mark in left.items():
            if free[mark] and not (must_be_alone and max(counts[mark], len(free[mark])) > 1):
                names[index] = free[mark].popleft()
    return names
