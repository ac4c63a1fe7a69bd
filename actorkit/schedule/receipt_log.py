"""The receipts of one job, and how far its schedule has been followed."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator, Sequence

from supervisors.utils import Watchable

from ..core import logger
from ..durable import SystemRecords
from ..store import LAST_KEY, Change, Delete, Record, kinds
from .plan import Plan
from .receipt import Slot, Status, key_of, slot_from
from .times import moment_of

MOST_OPEN = 1000
_KEPT_IN_MEMORY = 1000
_PAGE = 500


class ReceiptLog(Watchable):
    def __init__(self, records: SystemRecords, plan: Plan) -> None:
        super().__init__()
        self.records, self._plan, self.path = records, plan, plan.path
        self.cursor = 0.0
        """Every slot up to here has a receipt."""
        self.not_before = 0.0
        """What a server or a breaker has asked for. It holds for every slot."""
        self.is_followed = False
        """Its job is running."""
        self.open: dict[str, Slot] = {}
        """Those that are not final."""

    async def load(self) -> None:
        records = self.records
        if (cursor := await records.get_json(self.path, kinds.JOB, "cursor")) is None:
            cursor = records.now()
            listing = Record("", kinds.LISTED_JOB, self.path, "null")
            await records.commit(
                [Record(self.path, kinds.JOB, "cursor", json.dumps(cursor)), listing]
            )
        not_before = await records.get_json(self.path, kinds.JOB, "not before")
        waiting = await records.session.soonest(self.path, 2 * MOST_OPEN + 1)
        self.cursor, self.not_before = cursor, not_before or 0
        if self.not_before > records.now():
            logger.warning("%s is held back until %s", self.path, moment_of(self.not_before))
        self.open = {record.key: slot_from(record.data) for record in waiting}

    async def add(self, slots: Sequence[Slot]) -> None:
        """One transaction with the cursor, so that no slot gets a second receipt or none."""
        cursor = Record(self.path, kinds.JOB, "cursor", json.dumps(slots[-1].slot))
        await self.records.commit_with_retries([cursor, *map(self._record, slots)])
        self.cursor = slots[-1].slot
        for slot in slots:
            self._saved(slot)

    async def save(self, slot: Slot, *more: Change) -> None:
        """A failure that is given up is also listed by itself, for a heartbeat to take up."""
        slot.time, key = self.records.now(), slot.key
        record = self._record(slot)
        listing: Change = Delete(self.path, kinds.FAILURE, key, key)
        if slot.status == "failed" and slot.due is None:
            listing = Record(self.path, kinds.FAILURE, key, "null", None, record.expires)
        await self.records.commit_with_retries([record, listing, *more])
        self._saved(slot)

    def hold_record(self) -> list[Change]:
        if self.not_before <= self.records.now():
            return []
        return [Record(self.path, kinds.JOB, "not before", json.dumps(self.not_before))]

    def waiting(self) -> list[Slot]:
        return [slot for slot in self.open.values() if slot.due is not None]

    async def retry(self, slot: Slot) -> None:
        """A failure stays one, with its reason, until the new attempt begins."""
        if slot.status == "skipped":
            slot.status, slot.reason = "pending", "waiting for another attempt"
        slot.is_retried, slot.is_unknown = True, False
        slot.due = max(self.records.now(), self.not_before)
        await self.save(slot)

    async def close(self, slot: Slot, status: Status, reason: str, *more: Change) -> None:
        slot.status, slot.reason, slot.due = status, reason, None
        slot.kind = slot.kind if status == "failed" else None
        await self.save(slot, *more)

    async def find(self, key: str) -> Slot | None:
        record = await self.records.get(self.path, kinds.RECEIPT, key)
        return self.open.get(key) or (None if record is None else slot_from(record.data))

    async def newest(self, limit: int, before: float | None) -> list[Slot]:
        last = LAST_KEY if before is None else key_of(before - 0.001)
        read = self.records.session.read
        found = await read(self.path, [kinds.RECEIPT], "", last, limit=limit, backwards=True)
        return [slot_from(record.data) for record in reversed(found)]

    async def pages(self) -> AsyncIterator[list[Slot]]:
        first = ""
        while page := await self.records.session.read(
            self.path, [kinds.RECEIPT], first, limit=_PAGE
        ):
            yield [slot_from(record.data) for record in page]
            first = f"{page[-1].key}~"

    async def oldest_failure(self) -> Slot | None:
        for record in await self.records.session.read(self.path, [kinds.FAILURE], limit=1):
            slot = await self.find(record.key)
            if slot is not None and slot.status == "failed" and slot.due is None:
                return slot
        return None

    def may_retry_unasked(self, slot: Slot) -> bool:
        is_held = self.not_before > self.records.now()
        return self.is_followed and not (slot.is_retried or slot.is_unknown or is_held)

    async def unlist(self, key: str, *more: Change) -> None:
        await self.records.commit([Delete(self.path, kinds.FAILURE, key, key), *more])

    def _record(self, slot: Slot) -> Record:
        seconds = kinds.RECEIPT.seconds_kept(self.records.retention)
        if (
            not self.records.is_persistent
            and (later := self._plan.slot_after(slot.slot)) is not None
        ):
            seconds = min(seconds, _KEPT_IN_MEMORY * (later - slot.slot))
        expires = None if slot.due is not None else self.records.now() + seconds
        return Record(self.path, kinds.RECEIPT, slot.key, slot.dumps(), slot.due, expires)

    def _saved(self, slot: Slot) -> None:
        if slot.due is None:
            self.open.pop(slot.key, None)
        else:
            self.open[slot.key] = slot
        self.notify()
        if slot.status == "pending":
            return
        receipt = slot.receipt(self.path)
        text = f"{receipt.slot.isoformat()}: {slot.reason}"
        self.records.runtime.events.emit("job", self.path, outcome=slot.status, detail=text)
        if slot.status == "failed" and receipt.next_retry_at is None:
            logger.error("%s gave up on %s", self.path, text)
        elif slot.status == "failed":
            logger.warning("%s failed, until %s: %s", self.path, receipt.next_retry_at, text)
