"""Carrying out a job's slots, one at a time: preflight, the message, and `verify`."""

from __future__ import annotations

import math
from contextlib import suppress

import anyio

from supervisors.lowlevel import name_of

from ..base import (
    ActorCrashed,
    ActorStopped,
    Interrupted,
    OutcomeUnknown,
    ReplayDiverged,
    StoreError,
    stored_as,
)
from ..core import summary
from ..journal import COLLECTED_PREFIX
from ..store import kinds
from ..tools import BreakerOpen, Diagnosed, classify, covers, next_pause
from .plan import Plan
from .receipt import Firing, Slot, Status
from .receipt_log import ReceiptLog
from .times import moment_of

_LONGEST_REASON = 1000

Outcome = tuple[Status, str]


@stored_as("actorkit.schedule.attempts.NotVerified")
class NotVerified(Diagnosed):
    pass


class SlotRunner:
    def __init__(self, plan: Plan, receipt_log: ReceiptLog) -> None:
        self._plan, self._receipt_log, self._records = plan, receipt_log, receipt_log.records
        self._current: Slot | None = None
        self._scope = anyio.CancelScope()
        self._stage = ""

    def first_attempt(self) -> Slot | None:
        """The run in progress, unless it is the retry of an older slot."""
        slot = self._current
        return slot if slot is not None and slot.attempts == 1 else None

    def replace(self) -> None:
        if self._stage != "verify":  # Its work is done, and only its receipt would be wrong.
            self._scope.cancel()

    async def run(self) -> None:
        receipt_log = self._receipt_log
        while True:
            slot = min(receipt_log.waiting(), key=_turn_of, default=None)
            due = math.inf if slot is None else max(_turn_of(slot)[0], receipt_log.not_before)
            if slot is None or due > self._records.now():
                await self._records.sleep_until(due, receipt_log)
                continue
            if self._plan.missed == "skip" and self._has_waited_too_long(slot):
                await receipt_log.close(slot, "skipped", "missed while it waited for its turn")
                continue
            self._current, self._stage = slot, ""
            try:
                await self._attempt(slot)
            finally:
                self._current = None
            await anyio.lowlevel.checkpoint()

    def _has_waited_too_long(self, slot: Slot) -> bool:
        is_late = self._records.now() - _turn_of(slot)[0] > self._plan.grace
        return is_late and slot.is_fresh and self._plan.overlap != "queue"

    async def _attempt(self, slot: Slot) -> None:
        is_resumed = slot.status == "pending" and slot.sent_to is not None
        slot.attempts += not is_resumed
        slot.began = slot.began or self._records.now()
        outcome: Outcome | None = ("skipped", "replaced by the next run before it had finished")
        with anyio.CancelScope() as self._scope:
            try:
                outcome = await self._carry_out(slot)
            except Exception as error:
                outcome = await self._failed(slot, error)
        if self._scope.cancelled_caught:
            if slot.sent_to == "durable":  # A plain actor's turn has ended with its asker.
                with suppress(ActorStopped, StoreError):
                    await self._plan.ref.interrupt(self._message_id(slot))
            slot.sent_to = None
        changes = self._receipt_log.hold_record()
        if slot.sends and slot.sent_to is None:
            reply = kinds.reply_key(self._message_id(slot))
            changes.append(kinds.delete_one(self._plan.ref.path, kinds.REPLY, reply))
        if outcome is None:
            await self._receipt_log.save(slot, *changes)
        else:
            await self._receipt_log.close(slot, *outcome, *changes)

    async def _carry_out(self, slot: Slot) -> Outcome:
        plan = self._plan
        # An earlier attempt may have had its effect after all, or late.
        if slot.sends and await self._is_verified(slot):
            return "done", "verified"
        if slot.sent_to == "plain":
            slot.sent_to, self._stage = None, "the handler"
            raise OutcomeUnknown("it was cut off by a restart")
        if slot.sent_to is None:
            for check in plan.preflight:
                self._stage = f"the preflight check {name_of(check)}"
                if (verdict := await check(self._firing(slot))) is not None and not verdict:
                    if slot.failure is not None:
                        return "failed", f"{slot.failure}; then {self._stage} said no"
                    return "skipped", f"{self._stage} said no"
        await self._send(slot)
        if plan.verify is None:
            return "done", "the handler returned; there is no verify"
        if not await self._is_verified(slot):
            raise NotVerified("the handler returned, but verify found nothing")
        return "done", "verified"

    async def _send(self, slot: Slot) -> None:
        ref, self._stage = self._plan.ref, f"{self._plan.ref.path}.{name_of(self._plan.method)}"
        if slot.sent_to is None:
            slot.sent_to = "durable" if await ref._is_durable() else "plain"
            slot.sends += 1
        slot.status, slot.reason = "pending", "running"
        # Before it leaves, so that a restart knows that it may have.
        await self._receipt_log.save(slot)
        if slot.sent_to == "durable":
            ref = ref.options(message_id=self._message_id(slot))
        try:
            await ref.ask(self._plan.method, self._firing(slot))
        except Exception as error:
            # A durable actor may still have the message. Asking by the same id finds out.
            is_kept = isinstance(error, ActorStopped) and error.path == ref.path
            if slot.sent_to == "plain" or not (is_kept or isinstance(_cause(error), StoreError)):
                slot.sent_to = None
            raise
        slot.sent_to = None

    async def _is_verified(self, slot: Slot) -> bool:
        self._stage = "verify"
        return self._plan.verify is not None and bool(await self._plan.verify(self._firing(slot)))

    async def _failed(self, slot: Slot, error: Exception) -> Outcome | None:
        """None if it will be tried again."""
        runtime, retry, cause = self._records.runtime, self._plan.retry, _cause(error)
        runtime.loop.scrub(error)
        now, diagnosis = runtime.now(), classify(error)
        is_ours = isinstance(error, NotVerified)
        reason = str(error) if is_ours else f"{self._stage}: {summary(cause)}"[:_LONGEST_REASON]
        slot.kind, slot.failure = diagnosis.kind, reason
        if diagnosis.retry_after:
            self._receipt_log.not_before = max(
                self._receipt_log.not_before, now + diagnosis.retry_after
            )
        was_cut_off = isinstance(cause, OutcomeUnknown | ReplayDiverged | Interrupted)
        if was_cut_off and self._plan.verify is None:
            slot.is_unknown = True
            return "failed", f"with no verify, its outcome is unknown: {reason}"
        is_harmless = is_ours or was_cut_off or isinstance(cause, BreakerOpen)
        if retry is not None and (is_harmless or covers(retry, cause, diagnosis)):
            spent = now - (slot.began or now)
            pause = next_pause(retry, diagnosis, slot.attempts, runtime.random, spent=spent)
            if pause is not None:
                slot.status, slot.reason, slot.due = "failed", reason, now + pause
                return None
        if slot.sends and self._stage != "verify" and not diagnosis.retry_after:
            with suppress(Exception):  # A request that timed out may well have arrived.
                if await self._is_verified(slot):
                    return "done", "verified"
        return "failed", reason

    def _firing(self, slot: Slot) -> Firing:
        return Firing(self._plan.path, moment_of(slot.slot), slot.attempts)

    def _message_id(self, slot: Slot) -> str:
        """Of the kind whose reply is kept until it is collected, and makes no dead letter."""
        return f"{COLLECTED_PREFIX}{self._plan.path}@{slot.key}#{slot.sends}"


def _turn_of(slot: Slot) -> tuple[float, float]:
    return slot.due or 0, slot.slot


def _cause(error: Exception) -> BaseException:
    return (error.__cause__ or error) if isinstance(error, ActorCrashed) else error
