"""What named guards share: records that are compared and set, and the slots of semaphores."""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import anyio

from supervisors.utils import Watchable

from ..base import StoreError
from ..codec import Json, dumps
from ..durable import Storage
from ..store import Conflict, Expect, Record, kinds
from ..waitgraph import ExternalWait, current_wait_node
from .channel import EnvelopeChannel
from .placement import TICK, Placement

_TO_LET_ANOTHER_IN = 0.02


class _Line(Watchable):
    def __init__(self) -> None:
        super().__init__()
        self.turn = anyio.Lock(fast_acquire=True)
        self.wanted_until = self.not_before = 0.0
        self.news = 0
        self.held: set[int] = set()


class Sharing:
    def __init__(self, storage: Storage, placement: Placement, channel: EnvelopeChannel) -> None:
        self._storage, self._runtime, self._channel = storage, storage.runtime, channel
        self._placement, self._membership = placement, placement.membership
        self._lines: dict[str, _Line] = {}

    async def update(self, owner: str, change: Callable[[Json], Json]) -> Json:
        while True:
            record = await self._storage.get(owner, kinds.SHARED_GUARD, "")
            old = None if record is None else record.data
            if (new := change(json.loads(old or "{}"))) is None:
                return json.loads(old or "{}")
            after = Record(
                owner,
                kinds.SHARED_GUARD,
                "",
                dumps(new),
                None,
                self._runtime.now() + kinds.SHARED_GUARD.seconds_kept(),
            )
            with suppress(Conflict), anyio.CancelScope(shield=True):
                await self._storage.session.commit(
                    [Expect(owner, kinds.SHARED_GUARD, "", old), after]
                )
                return new

    async def claim(self, name: str, indexes: list[int]) -> tuple[int, Callable[[], None]]:
        line, time = self._lines.setdefault(name, _Line()), self._runtime.loop.time
        with ExternalWait(
            current_wait_node(), {}, f"waits for {name} on other nodes", tuple, breakable=False
        ):
            while True:
                async with line.turn:
                    await anyio.sleep(max(line.not_before - time(), 0))
                    news = line.news
                    if (found := await self._try(name, line, indexes)) is not None:
                        return found
                self._channel.to_all({"verb": "slot", "name": name, "wanted": True})
                with anyio.move_on_after(TICK if news == line.news else 0):
                    await line.changed()

    def heard(self, envelope: Json) -> None:
        if (line := self._lines.get(envelope["name"])) is not None:
            if envelope["wanted"]:
                line.wanted_until = self._runtime.loop.time() + 2 * TICK
            else:
                line.news += 1
                line.notify()

    async def _try(
        self, name: str, line: _Line, indexes: list[int]
    ) -> tuple[int, Callable[[], None]] | None:
        """Beats are read after the slots, so a holder that is not listed is dead."""
        own, prefix = self._membership, f"{dumps(name)} "
        slots = await self._storage.session.read(kinds.CLUSTER, [kinds.SLOT], prefix, f"{prefix}~")
        beats = await self._storage.session.read(kinds.CLUSTER, [kinds.BEAT]) if slots else []
        alive = {dumps([it.key, kinds.parse(it)["life"]]) for it in beats if it.key != own.name}
        holders = {int(it.key[len(prefix) :]): it.data for it in slots}
        index = next(
            (it for it in indexes if it not in line.held and holders.get(it) not in alive), None
        )
        if index is None or not own.life:
            return None
        record = Record(kinds.CLUSTER, kinds.SLOT, f"{prefix}{index}", dumps([own.name, own.life]))
        try:
            await own.commit([Expect(*record[:3], holders.get(index)), record])
        except Conflict:
            line.news += own.is_sure()
            return None
        line.held.add(index)
        return index, partial(self._give_back, name, line, index, record)

    def _give_back(self, name: str, line: _Line, index: int, record: Record) -> None:
        def given(error: StoreError | None) -> None:
            line.held.discard(index)
            if (now := self._runtime.loop.time()) < line.wanted_until:
                line.not_before = now + _TO_LET_ANOTHER_IN  # Or this node would always be quicker.
            self.heard(news := {"verb": "slot", "name": name, "wanted": False})
            self._channel.to_all(news)

        self._storage.writer.write([Expect(*record[:4]), kinds.delete_one(*record[:3])]).then(given)
