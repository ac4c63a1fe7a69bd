"""Names the branches of a `gather`, so that each branch has the same lane in every run."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence

from ..codec import digest, digest_of_callable, function_name
from .inspection import traits_of_tools
from .journal import Journal
from .traits import Strength, traits_at_least


def branch_names_for(journal: Journal, calls: Sequence[Callable[[], object]]) -> list[str]:
    """Name each branch by a digest of its function and data, followed by a serial number.

    In a later run, the branches may be in another order, or their data may hold a new key. A note
    therefore records the traits of each branch, and a branch gets the name of the recorded branch
    that has the same traits.
    """
    stems = [str(digest_of_callable(call)) for call in calls]
    if len(calls) < 2:
        return [f"{stem}:1" for stem in stems]
    signatures = [_signatures_of(call, stem) for call, stem in zip(calls, stems, strict=True)]
    note = journal.match("branches", sorted(set(map(function_name, calls))))
    names = _recognise(signatures, note.value if note.finished else {})
    taken, counts = set(names.values()), Counter[str]()
    for index, stem in enumerate(stems):
        while index not in names:
            counts[stem] += 1
            if (name := f"{stem}:{counts[stem]}") not in taken:
                names[index] = name
    recorded = {names[index]: digests for index, digests in enumerate(signatures)}
    if recorded != note.value:
        journal.record_note(note, recorded)
    return [names[index] for index in range(len(calls))]


def _signatures_of(call: Callable[[], object], stem: str) -> list[str]:
    """Return four digests by which a branch can be recognised, the most exact first.

    The first two include the `stem`, so they match only if the data is equal. The other two include
    only the function's name.
    """
    traits = traits_of_tools({"": call}, {})
    strong = [traits_at_least(strength, traits) for strength in (Strength.HINT, Strength.NUMBER)]
    return [str(digest(name, each))[:12] for name in (stem, function_name(call)) for each in strong]


def _recognise(signatures: list[list[str]], recorded: dict[str, list[str]]) -> dict[int, str]:
    """Return the recorded name of each branch that can be recognised, by the branch's index.

    Branches with equal data match in order. Any other branch matches only if exactly one branch and
    one record have its signature.
    """
    names: dict[int, str] = {}
    for level, must_be_unique in enumerate([False, False, True, True]):
        free, taken = defaultdict[str, deque[str]](deque), set(names.values())
        for name, digests in recorded.items():
            if name not in taken:
                free[digests[level]].append(name)
        unnamed = {
            index: digests[level] for index, digests in enumerate(signatures) if index not in names
        }
        counts = Counter(unnamed.values())
        for index, signature in unnamed.items():
            if free[signature] and not (
                must_be_unique and max(counts[signature], len(free[signature])) > 1
            ):
                names[index] = free[signature].popleft()
    return names
