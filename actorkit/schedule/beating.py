"""The beats of a heartbeat."""

from __future__ import annotations

import logging
import math
from functools import partial
from typing import Any

import anyio
import attrs
from anyio.abc import TaskStatus

from ..base import StoreError
from ..core import logger, summary
from ..durable import SystemRecords
from ..flow import gather
from ..store import kinds
from ..tools import Tool
from .alerts import Alerts
from .routine import Finding, Memory, Routine
from .times import moment_of, share_of

_LONGEST_TEXT = 2000


class Beats:
    _alerts: Alerts

    def __init__(self, records: SystemRecords, routine: Routine) -> None:
        self.records, self._routine, self._path = records, routine, routine.path
        self.memory = Memory()
        self.is_running = False

    def findings(self) -> tuple[Finding, ...]:
        return tuple(Finding(**fields) for fields in self.memory.findings.values())

    async def run(self, *, task_status: TaskStatus[None]) -> None:
        with self.records.running(self._path):
            await self._load()
            self.is_running = True
            try:
                task_status.started()
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._alerts.run)
                    await self._beat_for_ever()
            finally:
                self.is_running = False

    async def _load(self) -> None:
        routine = self._routine
        memory = self.memory = Memory(
            **await self.records.get_json(self._path, kinds.HEARTBEAT) or {}
        )
        for by_name in (memory.last_ran, memory.findings):
            for gone in by_name.keys() - routine.checks.keys():
                del by_name[gone]
        memory.alerted = [name for name in memory.alerted if name in routine.checks]
        if not routine.critical <= memory.last_ran.keys():
            memory.stale_at = 0  # The last beat says nothing of a new check.
        self._alerts = Alerts(self.records, routine, memory)

    async def _beat_for_ever(self) -> None:
        every, records, last = self._routine.every, self.records, self.memory.last_beat
        due = (now := records.now()) + self._routine.stagger * share_of(self._path)
        if last is not None and self.memory.stale_at and last <= now <= last + every:
            due = last + every  # A restart brings no beat forward.
        while True:
            await records.sleep_until(due)
            await self._beat()
            due += every * max(math.ceil((records.now() - due) / every), 1)

    async def _beat(self) -> None:
        routine, memory, began = self._routine, self.memory, self.records.now()
        others = [name for name in routine.checks if name not in routine.critical]
        others.sort(key=lambda name: memory.last_ran.get(name, -math.inf))
        names = [*sorted(routine.critical), *others[: routine.per_beat]]
        findings = await gather(*(partial(self._check, name) for name in names))
        for name, finding in zip(names, findings, strict=True):
            memory.last_ran[name] = began
            self._note(name, finding)
        memory.healthy = routine.critical.isdisjoint(memory.findings)
        memory.last_beat, memory.stale_at = began, self.records.now() + 2 * routine.every
        try:
            with anyio.move_on_after(routine.timeout):
                await self._move_a_failure_on()
            await self.records.commit([memory.record(self._path)])
        except StoreError:  # The checks must go on, above all now.
            memory.healthy = False
        self._alerts.notify()
        if memory.healthy and routine.ping is not None:
            await self._ping(routine.ping)

    async def _check(self, name: str) -> Finding | None:
        try:
            if not isinstance(finding := await self._routine.checks[name](), Finding | None):
                raise TypeError(f"it must return a Finding or None, not a {type(finding).__name__}")
        except Exception as error:
            self.records.runtime.loop.scrub(error)
            finding = Finding(f"the check failed: {summary(error)}", name in self._routine.critical)
        if finding is None:
            return None
        text = "***" if self.records.runtime.loop.has_secret(finding.text) else finding.text
        return Finding(text[:_LONGEST_TEXT], bool(finding.urgent), name)

    def _note(self, name: str, finding: Finding | None) -> None:
        """A check alerts once for each spell of trouble, or it would interrupt its own remedy."""
        memory = self.memory
        before = memory.findings.pop(name, None)
        if finding is None:
            memory.held.pop(name, None)
            memory.alerted = [other for other in memory.alerted if other != name]
            if before is not None:
                self._report("cleared", Finding("all is well again", check=name))
            return
        memory.findings[name] = attrs.asdict(finding)
        if finding.urgent and name not in memory.alerted:
            memory.alerted.append(name)
            self._alerts.hold(name, finding)
        if memory.findings[name] != before:
            self._report("urgent" if finding.urgent else "routine", finding)

    async def _move_a_failure_on(self) -> None:
        """Replay one that was given up; or, if that is no use, make it an alert."""
        books, memory = self._routine.books, self.memory
        for _ in books:
            memory.next_job = (memory.next_job + 1) % len(books)
            receipt_log = books[memory.next_job]
            name = f"/{receipt_log.path}"  # Apart from the names of checks.
            if name in memory.held or (slot := await receipt_log.oldest_failure()) is None:
                continue
            if receipt_log.may_retry_unasked(slot):
                return await receipt_log.retry(slot)
            text = f"gave up on {moment_of(slot.slot).isoformat()}: {slot.reason}"
            self._report("urgent", finding := Finding(text, True, receipt_log.path))
            self._alerts.hold(name, finding)
            return await receipt_log.unlist(slot.key, memory.record(self._path))

    async def _ping(self, ping: Tool[..., Any]) -> None:
        try:
            await ping()
        except Exception as error:
            text = f"the uptime URL did not answer: {error}"
            self._report("routine", Finding(text, check="ping"))

    def _report(self, outcome: str, finding: Finding) -> None:
        level = {"urgent": logging.ERROR, "routine": logging.WARNING}.get(outcome, logging.INFO)
        logger.log(level, "%s: %s: %r", self._path, finding.check, finding.text)
        events = self.records.runtime.events
        events.emit("finding", self._path, name=finding.check, outcome=outcome, detail=finding.text)
