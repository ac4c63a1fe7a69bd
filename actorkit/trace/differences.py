"""Where two JSON values differ."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from itertools import zip_longest
from operator import eq
from typing import Any, NamedTuple

from ..codec import Json

ABSENT: Any = object()

Same = Callable[[Json, Json], bool]


class Change(NamedTuple):
    place: str
    was: Json
    now: Json


def changes(was: Json, now: Json, same: Same = eq, place: str = "") -> Iterator[Change]:
    if isinstance(was, dict) and isinstance(now, dict):
        for key in was | now:
            step = f".{key}" if key.isidentifier() else f"[{json.dumps(key, ensure_ascii=False)}]"
            yield from changes(was.get(key, ABSENT), now.get(key, ABSENT), same, place + step)
    elif isinstance(was, list) and isinstance(now, list):
        trimmed = _trimmed(was, now) if same is eq else 0
        yield from (Change(f"{place}[{index}]", was[index], ABSENT) for index in range(trimmed))
        for index, pair in enumerate(zip_longest(was[trimmed:], now, fillvalue=ABSENT)):
            yield from changes(*pair, same, f"{place}[{index}]")
    elif isinstance(was, bool) != isinstance(now, bool) or not same(was, now):
        yield Change(place, was, now)


def _trimmed(was: list[Json], now: list[Json]) -> int:
    """How many were cut from its front, as from a `Log`, if that explains the rest."""
    start = was.index(now[0]) if now and now[0] in was else 0
    return start if was[start:] == now[: len(was) - start] else 0
