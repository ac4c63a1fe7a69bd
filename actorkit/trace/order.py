"""Holding a replayed turn to the order in which its calls were made, and ended."""

from __future__ import annotations

import anyio

from .spans import Fields
from .timeline import beginning

_OTHER_BRANCHES = 0.05


class ReplayOrder:
    def __init__(self, calls: list[Fields]) -> None:
        ended = (it for it in calls if "beside" in it and it["outcome"] in ("returned", "raised"))
        ids = [it["id"] for it in sorted(ended, key=lambda it: it["start"] + it["duration"])]
        self._before = dict(zip(ids[1:], ids, strict=False))
        self._answered = {id: anyio.Event() for id in ids}
        self._count = 0
        self._latest: Fields | None = None

    def overtaker_of(self, call: Fields) -> Fields | None:
        """Of the calls in the turn's own task: one that came after it, and today came before."""
        if "beside" in call:
            return None
        if self._latest is not None and beginning(self._latest) > beginning(call):
            return self._latest
        self._latest = call
        return None

    async def wait_for_turn(self, call: Fields) -> None:
        """Branches hear their results in the recorded order, as long as any of them moves."""
        if (before := self._before.get(call["id"])) is not None:
            count = None
            while count != self._count and not self._answered[before].is_set():
                count = self._count
                with anyio.move_on_after(_OTHER_BRANCHES):
                    await self._answered[before].wait()
        if call["id"] in self._answered:
            self._answered[call["id"]].set()
            self._count += 1
