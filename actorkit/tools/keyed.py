"""A semaphore whose values each have guards of their own, such as a rate limit for each key."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from hashlib import blake2b
from typing import Any

from supervisors.utils import Watchable

from .gate import Gate, Outlook
from .guard_state import wait_for

Outlooks = list[list[Callable[[], Outlook]]]

# A guard that is reset by hand tells nobody here.
_LOOK_AGAIN = 60


def guards_for(values: Sequence[Any], each: Any, name: str) -> list[tuple[Any, ...]]:
    templates = tuple(each) if isinstance(each, list | tuple) else (each,)
    if not all(isinstance(one, Gate) and one._serves_keys for one in templates):
        raise TypeError(
            f"the semaphore {name}: each takes a RateLimit, a Breaker or a list of them"
        )
    by_id: dict[str, tuple[Any, ...]] = {}
    ids = [_id_of(value, index) for index, value in enumerate(values)]
    for index, id in enumerate(ids):  # A key that is listed twice is lent twice, under one limit.
        by_id.setdefault(id, tuple(one._for_key(f"{name}[{index}]", id) for one in templates))
    return [by_id[id] for id in ids]


def _id_of(value: object, index: int) -> str:
    """A key keeps its stored state when the list changes. The key itself is never stored."""
    if not isinstance(value, str | bytes):
        return str(index)
    return blake2b(ascii(value).encode(), digest_size=8, person=b"actorkit key").hexdigest()


class Keys:
    """Chooses among the values, by their indexes. A holder whose value is not ready swaps it for
    a better one as soon as that comes back.
    """

    def __init__(self, guards: Sequence[Sequence[Gate]], time: Callable[[], float]) -> None:
        self._guards, self._time = guards, time
        self._waiting: dict[Any, tuple[Outlooks, Watchable]] = {}

    def offer(self, index: int) -> int:
        """A value comes back. Returns the one that is left over."""
        for slot, (outlooks, news) in self._waiting.items():
            if self._ready_at(outlooks, index) < self._ready_at(outlooks, slot.index):
                slot.index, index = index, slot.index
            news.notify()
        return index

    async def choose(self, slot: Any, spare: list[int]) -> list[int]:
        """Gives the slot the best. Returns that, and those that are as good, for a cluster."""
        outlooks = [[await guard._outlook() for guard in own] for own in self._guards]
        self._waiting[slot] = outlooks, (news := Watchable())
        try:
            while (ready := self._swap_for_best(outlooks, slot, spare)) > self._time():
                if all(map(self._fails, outlooks)):
                    break
                await wait_for(
                    f"the limits of a value of {slot.name}",
                    news,
                    min(ready, self._time() + _LOOK_AGAIN),
                )
        finally:
            del self._waiting[slot]
        others = (index for index in range(len(outlooks)) if index != slot.index)
        return [slot.index, *(it for it in others if self._ready_at(outlooks, it) == -math.inf)]

    def _ready_at(self, outlooks: Outlooks, index: int) -> float:
        ready = max(outlook().ready_at for outlook in outlooks[index])
        return ready if ready > self._time() else -math.inf

    def _swap_for_best(self, outlooks: Outlooks, slot: Any, spare: list[int]) -> float:
        best = min([slot.index, *spare], key=partial(self._ready_at, outlooks))
        if best != slot.index:
            spare[spare.index(best)], slot.index = slot.index, best
        return self._ready_at(outlooks, best)

    def _fails(self, of_one_value: list[Callable[[], Outlook]]) -> bool:
        found = (outlook() for outlook in of_one_value)
        return any(fails and self._time() < at < math.inf for at, fails in found)
