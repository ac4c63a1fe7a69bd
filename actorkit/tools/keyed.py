"""A semaphore whose values each have guards of their own, such as a rate limit for each key."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from hashlib import blake2b
from typing import Any

import anyio

from supervisors.life import Watchable

from ..core.strand import current_strand
from ..core.waits import Watched
from .gate import Gate

Outlook = Callable[[], tuple[float, bool]]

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
        self._outlooks: list[list[Outlook]] = []
        self._waiting: dict[Any, Watchable] = {}

    async def look(self) -> None:
        self._outlooks = [[await guard._outlook() for guard in own] for own in self._guards]

    def ready_at(self, index: int) -> float:
        return max([self._time(), *(outlook()[0] for outlook in self._outlooks[index])])

    def offer(self, index: int) -> int:
        """A value comes back. Returns the one that is left over."""
        for slot, news in self._waiting.items():
            if self.ready_at(index) < self.ready_at(slot.index):
                slot.index, index = index, slot.index
            news.notify()
        return index

    async def enter(self, slot: Any, spare: list[int], stack: AsyncExitStack) -> None:
        try:
            while (ready := self._best_for(slot, spare)) > self._time() and not self._all_fail():
                news = self._waiting.setdefault(slot, Watchable())
                text = f"waits for a value of {slot.name} that may be used"
                with Watched(current_strand(), {}, text, tuple, breakable=False):
                    with anyio.move_on_at(min(ready + 1e-6, self._time() + _LOOK_AGAIN)):
                        await news.changed()
        finally:
            self._waiting.pop(slot, None)
        for guard in self._guards[slot.index]:
            await stack.enter_async_context(guard)

    def _best_for(self, slot: Any, spare: list[int]) -> float:
        best = min([slot.index, *spare], key=self.ready_at)
        if best != slot.index and self.ready_at(best) < self.ready_at(slot.index):
            spare[spare.index(best)], slot.index = slot.index, best
        return self.ready_at(slot.index)

    def _all_fail(self) -> bool:
        """Every value has a breaker that fails fast, and is open."""
        now = self._time()
        return all(
            any(fails and now < at < math.inf for at, fails in (outlook() for outlook in own))
            for own in self._outlooks
        )
