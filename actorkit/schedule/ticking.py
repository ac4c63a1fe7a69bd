"""Giving each slot of a job its receipt, when it falls due."""

from __future__ import annotations

import math
from collections import deque

import anyio

from ..core import logger
from .attempts import SlotRunner
from .plan import Plan
from .receipt import Slot
from .receipt_log import MOST_OPEN, ReceiptLog
from .times import moment_of


async def tick(plan: Plan, receipt_log: ReceiptLog, worker: SlotRunner) -> None:
    while True:
        slot = plan.slot_after(receipt_log.cursor)
        await receipt_log.records.sleep_until(
            math.inf if slot is None else slot + plan.delay_of(slot)
        )
        slots = await _slots_that_are_due(plan, receipt_log)
        await _apply_policies(plan, receipt_log, worker, slots)
        await receipt_log.add(slots)
        await _drop_the_overtaken(plan, receipt_log, slots[-1])


async def _slots_that_are_due(plan: Plan, receipt_log: ReceiptLog) -> list[Slot]:
    """After a long absence, all but the last thousand share one receipt."""
    now, first, count = receipt_log.records.now(), None, 0
    times: deque[float] = deque(maxlen=MOST_OPEN + 1)
    time = plan.slot_after(receipt_log.cursor)
    while time is not None and (not times or time + plan.delay_of(time) <= now):
        times.append(time)
        first, count, time = first or time, count + 1, plan.slot_after(time)
        if count % 1000 == 0:
            await anyio.lowlevel.checkpoint()
    slots = [Slot(time, now, due=now) for time in times]
    if first is not None and count > MOST_OPEN:
        since = moment_of(first).isoformat()
        _skip(slots[0], f"missed, as were the {count - MOST_OPEN - 1:,} slots since {since}")
    return slots


async def _apply_policies(
    plan: Plan, receipt_log: ReceiptLog, worker: SlotRunner, slots: list[Slot]
) -> None:
    latest, now = slots[-1], receipt_log.records.now()
    is_late = now - latest.slot - plan.delay_of(latest.slot) > plan.grace
    missed = [slot for slot in (slots if is_late else slots[:-1]) if slot.due is not None]
    for slot in missed:
        if plan.missed == "skip" or (plan.missed == "latest" and slot is not latest):
            _skip(slot, f"missed by {now - slot.slot:.0f} s")
        elif is_late:  # Or a restart would wake all that the stagger keeps apart.
            slot.due = now + plan.delay_of(latest.slot)
    if missed:
        logger.warning("%s missed %d slots (missed=%r)", plan.path, len(missed), plan.missed)
    if not is_late and (running := worker.first_attempt()) is not None:
        if plan.overlap == "skip":
            _skip(latest, f"the run of {moment_of(running.slot).isoformat()} was still going")
        elif plan.overlap == "replace":
            worker.replace()
    waiting = [slot for slot in slots if slot.due is not None]
    for slot in waiting[: max(len(receipt_log.open) + len(waiting) - MOST_OPEN, 0)]:
        _skip(slot, f"{MOST_OPEN:,} runs were already waiting")


async def _drop_the_overtaken(plan: Plan, receipt_log: ReceiptLog, latest: Slot) -> None:
    """Slots pile up behind a slow retry or a suspension, and must not all run after it."""
    if plan.missed == "all" or plan.overlap == "queue" or latest.status == "skipped":
        return
    for slot in receipt_log.waiting():
        if slot.is_fresh and slot is not latest:
            await receipt_log.close(slot, "skipped", "missed while it waited for its turn")


def _skip(slot: Slot, reason: str) -> None:
    slot.status, slot.reason, slot.due = "skipped", reason, None
