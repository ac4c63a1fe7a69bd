"""The storage behind `Log` and `Table`: immutable versions that share their unchanged pages.

Each entry has a *position*, which is its number in the order of insertion. A version keeps its
entries in *pages* of 64 positions, and its pages in *sections* of 64 pages. A new version copies
only the pages and sections that change. So a checkpoint or a rollback never visits all the entries,
and an old version can be read in slices while newer versions are made.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from itertools import chain
from typing import Any, Self

from .hash_trie import HashTrie, look_up, updated

ABSENT: Any = object()
"""Stands for the item at a position that has none."""

# A position and a value.
Entry = tuple[int, Any]
# The new entry of each key, or None if the key is deleted. New positions are in ascending order.
Changes = dict[Any, Entry | None]

_Page = dict[int, Any]
_Section = dict[int, _Page]

_PAGE_BITS = 6
_SECTION_BITS = 6
_FEW_ITEMS = 64
_EMPTY: dict[int, Any] = {}


class Version:
    """One state of a `Log`. An entry's key is its position, and its *item* is its value.

    Attributes:
        family: An object that is the same for all versions that derive from each other.
        next_position: A position that is greater than the position of every entry.
    """

    __slots__ = ("family", "next_position", "_sections", "_last_step")

    def __init__(self) -> None:
        self.family = object()
        self.next_position = 0
        self._sections: dict[int, _Section] = _EMPTY
        self._last_step: tuple[dict[int, _Section], dict[int, Any]] | None = None
        """The sections of the previous version and the items that changed, if those were few."""

    def get(self, key: Any) -> Entry | None:
        page = self._page(key >> _PAGE_BITS)
        return (key, page[key]) if key in page else None

    def items(self) -> Iterator[tuple[int, Any]]:
        """Iterate over each position and its item, in order."""
        return chain.from_iterable(map(dict.items, self._pages()))

    def values(self) -> Iterator[Any]:
        """Iterate over the items alone, in order."""
        return chain.from_iterable(map(dict.values, self._pages()))

    def reversed_items(self) -> Iterator[tuple[int, Any]]:
        for section in reversed(self._sections.values()):
            for page in reversed(section.values()):
                yield from reversed(page.items())

    def changes_since(self, older: Version | None) -> Iterator[tuple[int, Any, Any]]:
        """Yield the position, the old item and the new item wherever they are not one object.

        A missing item is `ABSENT`. Pages that the two versions share cost nothing.
        """
        if older is not None and self._last_step and self._last_step[0] is older._sections:
            for position, item in self._last_step[1].items():
                old = older._page(position >> _PAGE_BITS).get(position, ABSENT)
                if old is not item:
                    yield position, old, item
            return
        old_sections = _EMPTY if older is None else older._sections
        for _, old_section, section in _differences(old_sections, self._sections, _EMPTY):
            for _, old_page, page in _differences(old_section, section, _EMPTY):
                yield from _differences(old_page, page, ABSENT)

    def derive(self, changes: Changes) -> Self:
        return self._with_items(
            {key: entry[1] if entry else ABSENT for key, entry in changes.items()}
        )

    def _with_items(self, items: dict[int, Any]) -> Self:
        pages: dict[int, _Page] = {}
        next_position = self.next_position
        for position, item in items.items():
            if (number := position >> _PAGE_BITS) not in pages:
                pages[number] = self._page(number).copy()
            if item is ABSENT:
                del pages[number][position]
            else:
                pages[number][position] = item
                if position >= next_position:
                    next_position = position + 1
        sections = self._sections.copy()
        for number, page in pages.items():
            section_number = number >> _SECTION_BITS
            section = sections[section_number] = {**sections.get(section_number, {}), number: page}
            if not page:
                del section[number]
            if not section:
                del sections[section_number]
        newer = object.__new__(type(self))
        newer.family, newer.next_position, newer._sections = self.family, next_position, sections
        newer._last_step = (self._sections, items) if len(items) <= _FEW_ITEMS else None
        return newer

    def _page(self, number: int) -> _Page:
        page: _Page = self._sections.get(number >> _SECTION_BITS, _EMPTY).get(number, _EMPTY)
        return page

    def _pages(self) -> Iterator[_Page]:
        return chain.from_iterable(map(dict.values, self._sections.values()))


class KeyedVersion(Version):
    """One state of a `Table`. An entry's item is the pair of its key and its value."""

    __slots__ = ("_positions",)

    def __init__(self) -> None:
        super().__init__()
        self._positions: HashTrie = {}

    def get(self, key: Hashable) -> Entry | None:
        if (position := look_up(self._positions, key)) is None:
            return None
        return position, self._page(position >> _PAGE_BITS)[position][1]

    def derive(self, changes: Changes) -> Self:
        items: dict[int, Any] = {}
        moves: dict[Hashable, int | None] = {}
        for key, entry in changes.items():
            old = look_up(self._positions, key)
            if entry is not None and entry[0] == old:
                # As in a dict, the first of two equal keys stays, such as 1 before 1.0.
                items[old] = (self._page(old >> _PAGE_BITS)[old][0], entry[1])
                continue
            moves[key] = entry[0] if entry else None
            if old is not None:
                items[old] = ABSENT
            if entry is not None:
                items[entry[0]] = (key, entry[1])
        newer = self._with_items(items)
        newer._positions = updated(self._positions, moves) if moves else self._positions
        return newer


def _differences(
    old: dict[int, Any], new: dict[int, Any], missing: object
) -> Iterator[tuple[int, Any, Any]]:
    for number in old.keys() - new.keys():
        yield number, old[number], missing
    for number, part in new.items():
        if (old_part := old.get(number, missing)) is not part:
            yield number, old_part, part
