"""The beats of a heartbeat, and what becomes of their findings."""

from __future__ import annotations

import json
import logging
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import anyio
import attrs
from anyio.abc import TaskStatus

from supervisors.node import name_of

from ..core.errors import StoreError
from ..core.events import logger, summary
from ..core.ref import Ref
from ..core.store import Record
from ..flow.branches import gather
from ..tools.replies import status_of
from ..tools.tool import Tool
from .job import Job
from .receipt import Receipt
from .records import Records
from .times import QuietHours, moment_of, share_of

HEARTBEAT = "heartbeat"

_URGENT_PRIORITY = 1000
_LONGEST_TEXT = 2000


@attrs.frozen
class Finding:
    """What a check returns when something is wrong. The heartbeat fills in `check`."""

    text: str = attrs.field(validator=attrs.validators.instance_of(str))
    urgent: bool = False
    check: str = ""


@attrs.frozen
class Check:
    """A function without arguments that returns a `Finding`, or None if all is well."""

    function: Callable[[], object]
    critical: bool = attrs.field(default=False, kw_only=True)
    name: str = attrs.field(kw_only=True)

    @name.default
    def _of_its_function(self) -> str:
        return name_of(self.function)


@attrs.frozen
class Routine:
    path: str
    checks: dict[str, Tool[..., Any]]
    critical: frozenset[str]
    every: float
    per_beat: int
    alert: tuple[Ref[Any], Callable[..., Any]] | None
    quiet: QuietHours | None
    jobs: tuple[Job, ...]
    ping: Tool[..., Any] | None
    stagger: float
    timeout: float


@attrs.define
class Memory:
    """What a heartbeat stores. Each dict is by the name of a check."""

    last_beat: float | None = None
    stale_at: float = 0
    healthy: bool = False
    last_ran: dict[str, float] = attrs.Factory(dict)
    findings: dict[str, dict[str, Any]] = attrs.Factory(dict)
    """The finding of each check's last run."""
    held: dict[str, dict[str, Any]] = attrs.Factory(dict)
    """Urgent findings that have not been delivered."""
    next_job: int = 0


class Beats:
    def __init__(self, records: Records, routine: Routine) -> None:
        self.records, self._routine, self._path = records, routine, routine.path
        self.memory = Memory()
        self.is_running = False

    def findings(self) -> tuple[Finding, ...]:
        return tuple(Finding(**fields) for fields in self.memory.findings.values())

    async def run(self, *, task_status: TaskStatus[None]) -> None:
        routine, records = self._routine, self.records
        with records.running(self._path):
            await self._load()
            self.is_running = True
            try:
                task_status.started()
                now, last = records.now(), self.memory.last_beat
                due = now + routine.stagger * share_of(self._path)
                if last is not None and last <= now <= last + routine.every:
                    due = last + routine.every  # A restart brings no beat forward.
                while True:
                    await records.sleep_until(due)
                    await self._beat()
                    due += routine.every * max(math.ceil((records.now() - due) / routine.every), 1)
            finally:
                self.is_running = False

    async def _load(self) -> None:
        memory = Memory(**await self.records.get_json(self._path, HEARTBEAT) or {})
        for by_name in (memory.last_ran, memory.findings):
            for gone in by_name.keys() - self._routine.checks.keys():
                del by_name[gone]
        self.memory = memory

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
        await self._move_a_failure_on()
        await self._deliver()
        try:
            await self.records.commit([self._record()])
        except StoreError:  # The checks must go on, above all now.
            memory.healthy = False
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
            if before is not None:
                self._report("cleared", Finding("all is well again", check=name))
            return
        memory.findings[name] = fields = attrs.asdict(finding)
        if finding.urgent and (name in memory.held or not (before and before["urgent"])):
            memory.held[name] = fields
        if fields != before:
            self._report("urgent" if finding.urgent else "routine", finding)

    async def _move_a_failure_on(self) -> None:
        jobs, memory = self._routine.jobs, self.memory
        for _ in jobs:
            job, memory.next_job = (
                jobs[memory.next_job % len(jobs)],
                memory.next_job % len(jobs) + 1,
            )
            if (name := f"/{job.path}") in memory.held:
                continue  # Its last one has not been heard yet.
            with anyio.move_on_after(self._routine.timeout), suppress(StoreError):
                if isinstance(moved := await job._move_a_failure_on(), Receipt):
                    text = f"gave up on {moved.slot.isoformat()}: {moved.reason}"
                    self._report("urgent", finding := Finding(text, True, job.path))
                    memory.held[name] = attrs.asdict(finding)
                    await job._hand_over(moved, self._record())
                if moved:
                    return

    def _record(self) -> Record:
        return Record(self._path, HEARTBEAT, "", json.dumps(attrs.asdict(self.memory)))

    async def _deliver(self) -> None:
        routine, held = self._routine, self.memory.held
        is_quiet = routine.quiet is not None and moment_of(self.records.now()) in routine.quiet
        for name in [name for name in held if name in routine.critical or not is_quiet]:
            try:
                if routine.alert is not None:
                    with anyio.fail_after(routine.timeout):
                        await _interrupt_with(*routine.alert, Finding(**held[name]))
            except Exception as error:
                logger.error("%s cannot deliver an alert yet: %s", self._path, summary(error))
                return
            del held[name]

    async def _ping(self, ping: Tool[..., Any]) -> None:
        try:
            await ping()
        except Exception as error:  # Its text may hold the URL, which is often a secret.
            text = f"the uptime URL did not answer: {status_of(error) or type(error).__name__}"
            self._report("routine", Finding(text, check="ping"))

    def _report(self, outcome: str, finding: Finding) -> None:
        level = {"urgent": logging.ERROR, "routine": logging.WARNING}.get(outcome, logging.INFO)
        logger.log(level, "%s: %s: %r", self._path, finding.check, finding.text)
        events = self.records.runtime.events
        events.emit("finding", self._path, name=finding.check, outcome=outcome, detail=finding.text)


async def _interrupt_with(ref: Ref[Any], method: Callable[..., Any], finding: Finding) -> None:
    """The alert is queued first, so that no other message gets in between."""
    inbox = await ref._reach(patience=0)

    def make_way() -> None:
        turns = [taker for taker in inbox.takers if taker.message is not None]
        if len(turns) == len(inbox.takers):  # A pool may have a worker to spare.
            for taker in turns[:1]:
                if taker.message and taker.message.handler is not inbox.handlers.get(method):
                    taker.interrupt()

    if len(inbox.mailbox) >= inbox.mailbox.capacity:
        make_way()
    await ref.options(priority=_URGENT_PRIORITY).tell(method, finding)
    if any(message.handler is inbox.handlers.get(method) for message in inbox.mailbox.queued()):
        make_way()
