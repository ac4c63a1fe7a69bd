"""Runs short jobs in tasks that are kept for later jobs.

Starting and ending a task for each remote ask would add about a sixth to the ask's cost.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial

import attrs

from ..base import Future
from ..core import Runtime

Job = Callable[[], Awaitable[None]]

_MAX_IDLE = 1000


@attrs.define
class _IdleTask:
    wakeup: Future
    next_job: Job | None = None


class ReusableTasks:
    """Each job starts at once. A job must not leave a context variable set for the next job."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._idle: list[_IdleTask] = []
        self._is_closed = False

    def start_soon(self, job: Job) -> None:
        while self._idle:
            if not (task := self._idle.pop()).wakeup.done():
                task.next_job = job
                return task.wakeup.set_result(None)
        self._runtime.start_soon(partial(self._run_jobs, job))

    def close(self) -> None:
        """End the idle tasks now, and each other task after its job."""
        self._is_closed = True
        for task in self._idle:
            if not task.wakeup.done():
                task.wakeup.set_result(None)
        self._idle.clear()

    async def _run_jobs(self, job: Job | None) -> None:
        while job is not None:
            await job()
            del job  # An idle task must not keep the last message in memory.
            job = await self._wait_for_job()

    async def _wait_for_job(self) -> Job | None:
        if self._is_closed or len(self._idle) >= _MAX_IDLE:
            return None
        self._idle.append(task := _IdleTask(self._runtime.loop.create_future()))
        await task.wakeup
        return task.next_job
