"""Chooses which value a semaphore lends, when each value (a key) has its own guards."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from hashlib import blake2b
from typing import TYPE_CHECKING

from supervisors.utils import Watchable

from .breaker import Breaker
from .guard import Gate
from .guard_state import Availability, wait_for
from .rate_limit import RateLimit

if TYPE_CHECKING:
    from .semaphore import SemaphoreSlot

KeyGuards = tuple[RateLimit | Breaker, ...]
# For each key, a function for each of its guards that tells when the call could pass that guard.
Probes = list[list[Callable[[], Availability]]]

# `reset()` on a guard does not wake the waiters in this module, so they also poll.
_POLL_SECONDS = 60


def copy_guards_for_keys(
    values: Sequence[object], each: Gate | Sequence[Gate], name: str
) -> list[KeyGuards]:
    templates = tuple(each) if isinstance(each, list | tuple) else (each,)
    if not all(isinstance(guard, RateLimit | Breaker) for guard in templates):
        raise TypeError(
            f"the semaphore {name}: each takes a RateLimit, a Breaker or a list of them"
        )
    by_id: dict[str, KeyGuards] = {}
    ids = [_id_of(value, index) for index, value in enumerate(values)]
    for index, id in enumerate(ids):  # A repeated key is lent twice, but has one set of guards.
        by_id.setdefault(
            id, tuple(guard._copy_for_key(f"{name}[{index}]", id) for guard in templates)
        )
    return [by_id[id] for id in ids]


def _id_of(value: object, index: int) -> str:
    """A text key's id is its hash, so its stored state survives a change to the list.

    The key itself is never stored.
    """
    if not isinstance(value, str | bytes):
        return str(index)
    return blake2b(ascii(value).encode(), digest_size=8, person=b"actorkit key").hexdigest()


class KeySelector:
    """Chooses among keys by index. A holder whose key is not ready swaps it for a better key."""

    def __init__(self, guards: Sequence[KeyGuards], time: Callable[[], float]) -> None:
        self._guards, self._time = guards, time
        self._waiting: dict[SemaphoreSlot, tuple[Probes, Watchable]] = {}

    def offer(self, index: int) -> int:
        """Offer a released key to the waiting holders, and return the key that is left over."""
        for slot, (probes, changes) in self._waiting.items():
            if self._ready_at(probes, index) < self._ready_at(probes, slot.index):
                slot.index, index = index, slot.index
            changes.notify()
        return index

    async def choose(self, slot: SemaphoreSlot, spare: list[int]) -> list[int]:
        """Give the slot the key that is ready first, and wait for that key.

        Returns that key, followed by the other keys that are ready. A cluster claims one of them.
        """
        probes = [
            [await guard._availability_probe() for guard in guards] for guards in self._guards
        ]
        self._waiting[slot] = probes, (changes := Watchable())
        try:
            while (ready := self._swap_for_best(probes, slot, spare)) > self._time():
                if all(map(self._fails_fast, probes)):
                    break
                await wait_for(
                    f"the limits of a value of {slot.name}",
                    changes,
                    min(ready, self._time() + _POLL_SECONDS),
                )
        finally:
            del self._waiting[slot]
        others = (index for index in range(len(probes)) if index != slot.index)
        return [slot.index, *(it for it in others if self._ready_at(probes, it) == -math.inf)]

    def _ready_at(self, probes: Probes, index: int) -> float:
        ready = max(probe().ready_at for probe in probes[index])
        return ready if ready > self._time() else -math.inf

    def _swap_for_best(self, probes: Probes, slot: SemaphoreSlot, spare: list[int]) -> float:
        best = min([slot.index, *spare], key=partial(self._ready_at, probes))
        if best != slot.index:
            spare[spare.index(best)], slot.index = slot.index, best
        return self._ready_at(probes, best)

    def _fails_fast(self, probes_of_key: list[Callable[[], Availability]]) -> bool:
        found = (probe() for probe in probes_of_key)
        return any(fails and self._time() < at < math.inf for at, fails in found)
