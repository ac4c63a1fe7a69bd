"""Bringing a heartbeat's urgent findings to its actor, in a task of their own."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import attrs

from supervisors.utils import Watchable

from ..base import ActorStopped, StoreError
from ..core import LOCAL_ROUTE, Inbox, Ref, logger, summary
from ..durable import SystemRecords
from .routine import Finding, Memory, Routine
from .times import moment_of

_PRIORITY = 1000
_LOOK_FOR_THE_END_OF_QUIET = 60


class Alerts(Watchable):
    """An alert is stored before it is sent, and kept until its handler has returned."""

    def __init__(self, records: SystemRecords, routine: Routine, memory: Memory) -> None:
        super().__init__()
        self._records, self._routine, self._memory = records, routine, memory

    def hold(self, name: str, finding: Finding) -> None:
        if self._routine.alert is not None:
            self._memory.held[name] = {"finding": attrs.asdict(finding), "id": self._new_id()}

    async def run(self) -> None:
        """It looks again after each beat, which is also when a failed alert is repeated."""
        routine, records, held = self._routine, self._records, self._memory.held
        failed: set[str] = set()
        while routine.alert is not None:
            is_quiet = routine.quiet is not None and moment_of(records.now()) in routine.quiet
            due = (name for name in held if name in routine.critical or not is_quiet)
            if (name := next((name for name in due if name not in failed), None)) is None:
                wait = _LOOK_FOR_THE_END_OF_QUIET if held and is_quiet else math.inf
                await records.sleep_until(records.now() + wait, self)
                failed.clear()
            elif not await self._deliver(name, *routine.alert):
                failed.add(name)

    async def _deliver(self, name: str, ref: Ref[Any], method: Callable[..., Any]) -> bool:
        held, path = self._memory.held, self._routine.path
        alert = held[name]
        await self._save()
        try:
            ref = ref.options(priority=_PRIORITY, message_id=alert["id"])
            await _interrupt_with(ref, method, Finding(**alert["finding"]))
        except Exception as error:
            self._records.runtime.loop.scrub(error)
            logger.error("%s could not deliver an alert, and keeps it: %s", path, summary(error))
            if not isinstance(error, ActorStopped):  # A stopped actor may still have the message.
                alert["id"] = self._new_id()
            return False
        if held.get(name) is alert:
            del held[name]
        await self._save()
        return True

    async def _save(self) -> None:
        with suppress(StoreError):  # The alert may be about that very disk.
            await self._records.commit([self._memory.record(self._routine.path)])

    def _new_id(self) -> str:
        return f"alert-{self._records.runtime.random.getrandbits(96):024x}"


async def _interrupt_with(ref: Ref[Any], method: Callable[..., Any], finding: Finding) -> None:
    """The alert is queued first, so that no other message gets in between."""
    if ref._route is not LOCAL_ROUTE:
        # A remote mailbox cannot be rearranged, so the interrupt has to come first.
        if ref._is_placed():
            await ref.interrupt()
        return await ref.tell(method, finding)
    inbox = await ref._reach(patience=0)
    if len(inbox.mailbox) >= inbox.mailbox.capacity:
        _make_way(inbox, method)
    await ref.tell(method, finding)
    if any(
        message.options.message_id == ref._options.message_id for message in inbox.mailbox.queued()
    ):
        _make_way(inbox, method)
    await ref.ask(method, finding)  # By its id, this is the same message.


def _make_way(inbox: Inbox, method: object) -> None:
    """Unless a pool has a worker to spare, or the turn is about another alert."""
    messages = [turn_loop.message for turn_loop in inbox.turn_loops]
    if all(messages) and (first := messages[0]) and first.handler is not inbox.handlers.get(method):
        inbox.turn_loops[0].interrupt()
