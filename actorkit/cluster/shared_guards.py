"""The state that named guards share across nodes: records, and the slots of semaphores."""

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
from .envelopes import SlotNotice
from .membership import Membership, heartbeats_in
from .placement import TICK

# A node that frees a slot would always be the first to claim it again. So if another node is
# waiting, it holds back for this many seconds.
_FAIRNESS_DELAY = 0.02


class _SlotClaims(Watchable):
    """The slots of one named semaphore that this node holds, and its attempts to claim more."""

    def __init__(self) -> None:
        super().__init__()
        self.claiming = anyio.Lock(fast_acquire=True)
        self.wanted_until = self.not_before = 0.0
        self.version = 0  # Grows whenever another attempt to claim a slot might succeed.
        self.held: set[int] = set()


class SharedGuards:
    def __init__(self, storage: Storage, membership: Membership, channel: EnvelopeChannel) -> None:
        self._storage, self._runtime = storage, storage.runtime
        self._membership, self._channel = membership, channel
        self._semaphores: dict[str, _SlotClaims] = {}

    async def update(self, owner: str, change: Callable[[Json], Json]) -> Json:
        while True:
            record = await self._storage.get(owner, kinds.SHARED_GUARD, "")
            old = None if record is None else record.data
            if (new := change(json.loads(old or "{}"))) is None:
                return json.loads(old or "{}")
            expires = self._runtime.now() + kinds.SHARED_GUARD.seconds_kept()
            record = Record(owner, kinds.SHARED_GUARD, "", dumps(new), None, expires)
            with suppress(Conflict), anyio.CancelScope(shield=True):
                await self._storage.session.commit([Expect(*record[:3], old), record])
                return new

    async def claim(self, name: str, indexes: list[int]) -> tuple[int, Callable[[], None]]:
        state, time = self._semaphores.setdefault(name, _SlotClaims()), self._runtime.loop.time
        with ExternalWait(
            current_wait_node(), {}, f"waits for {name} on other nodes", tuple, breakable=False
        ):
            while True:
                async with state.claiming:
                    await anyio.sleep(max(state.not_before - time(), 0))
                    version = state.version
                    if (found := await self._try_claim(name, state, indexes)) is not None:
                        return found
                self._channel.to_all(SlotNotice(name, wanted=True))
                with anyio.move_on_after(TICK if version == state.version else 0):
                    await state.changed()

    def on_notice(self, notice: SlotNotice) -> None:
        if (state := self._semaphores.get(notice.name)) is not None:
            if notice.wanted:
                state.wanted_until = self._runtime.loop.time() + 2 * TICK
            else:
                state.version += 1
                state.notify()

    async def _try_claim(
        self, name: str, state: _SlotClaims, indexes: list[int]
    ) -> tuple[int, Callable[[], None]] | None:
        own, prefix = self._membership, f"{dumps(name)} "
        slots = await self._storage.session.read(kinds.CLUSTER, [kinds.SLOT], prefix, f"{prefix}~")
        # The heartbeats are read after the slots, so a holder without a heartbeat is dead.
        beats = await self._storage.session.read(kinds.CLUSTER, [kinds.BEAT]) if slots else []
        alive = {
            dumps([node, it.epoch]) for node, it in heartbeats_in(beats).items() if node != own.name
        }
        holders = {int(it.key[len(prefix) :]): it.data for it in slots}
        index = next(
            (it for it in indexes if it not in state.held and holders.get(it) not in alive), None
        )
        if index is None or not own.epoch:
            return None
        record = Record(kinds.CLUSTER, kinds.SLOT, f"{prefix}{index}", dumps([own.name, own.epoch]))
        try:
            await own.commit([Expect(*record[:3], holders.get(index)), record])
        except Conflict:
            state.version += own.is_lease_safe()  # Retry at once, unless the lease may be lost.
            return None
        state.held.add(index)
        return index, partial(self._release, name, state, index, record)

    def _release(self, name: str, state: _SlotClaims, index: int, record: Record) -> None:
        def on_written(error: StoreError | None) -> None:
            state.held.discard(index)
            if (now := self._runtime.loop.time()) < state.wanted_until:
                state.not_before = now + _FAIRNESS_DELAY
            self.on_notice(notice := SlotNotice(name, wanted=False))
            self._channel.to_all(notice)

        changes = Expect(*record[:4]), kinds.delete_one(*record[:3])
        self._storage.writer.write(changes).then(on_written)
