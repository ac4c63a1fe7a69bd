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

    def changes_since(self, older: Version | None) -> Iterator[tuple[int, Any, Any]]:
        """Yield the position, the old item and the new item wherever they may differ.

        A missing item is `ABSENT`. Pages that the two versions share cost nothing.
        """
        if older is not None and self._last_step and self._last_step[0] is older._sections:
            for position, item in self._last_step[1].items():
                if (old := older._at(position)) is not item:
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

    def _at(self, position: int) -> Any:
        return self._page(position >> _PAGE_BITS).get(position, ABSENT)

    def _page(self, number: int) -> _Page:
        page: _Page = self._sections.get(number >> _SECTION_BITS, _EMPTY).get(number, _EMPTY)
        return page

    def _pages(self) -> Iterator[_Page]:
        return chain.from_iterable(map(dict.values, self._sections.values()))


class KeyedVersion(Version):
    """One state of a `Table`. An entry's item is the pair of its key and its value.

    The keys have pages of their own, because the garbage collector would visit each stored pair.
    """

    __slots__ = ("_keys", "_positions")

    def __init__(self) -> None:
        super().__init__()
        self._keys = Version()
        self._positions: HashTrie = {}

    def get(self, key: Hashable) -> Entry | None:
        if (position := look_up(self._positions, key)) is None:
            return None
        return position, self._page(position >> _PAGE_BITS)[position]

    def items(self) -> Iterator[tuple[int, Any]]:
        return zip(chain.from_iterable(self._pages()), self.values(), strict=True)

    def values(self) -> Iterator[Any]:
        return zip(self._keys.values(), super().values(), strict=True)

    def reversed_keys(self) -> Iterator[Any]:
        for section in reversed(self._keys._sections.values()):
            for page in reversed(section.values()):
                yield from reversed(page.values())

    def changes_since(self, older: Version | None) -> Iterator[tuple[int, Any, Any]]:
        old_keys = older._keys if isinstance(older, KeyedVersion) else Version()
        for position, old, new in super().changes_since(older):
            yield (
                position,
                old if old is ABSENT else (old_keys._at(position), old),
                new if new is ABSENT else (self._keys._at(position), new),
            )
        if older is None or old_keys is self._keys:
            return
        # After a rollback, another key may have taken a position, and have the very same value.
        for position, old_key, key in self._keys.changes_since(old_keys):
            if (value := self._at(position)) is older._at(position):
                yield position, (old_key, value), (key, value)

    def derive(self, changes: Changes) -> Self:
        values: dict[int, Any] = {}
        keys: dict[int, Any] = {}
        moves: dict[Hashable, int | None] = {}
        for key, entry in changes.items():
            old, new = look_up(self._positions, key), entry[0] if entry else None
            if new != old:
                moves[key] = new
                if old is not None:
                    keys[old] = values[old] = ABSENT
                if new is not None:
                    keys[new] = key
            if entry:
                values[entry[0]] = entry[1]
        newer = self._with_items(values)
        newer._keys = self._keys._with_items(keys) if moves else self._keys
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
