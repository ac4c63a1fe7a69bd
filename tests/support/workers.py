"""A child for supervisors' tests, which does as it is told."""

import anyio

from virtual_time import settle


class Boom(Exception):
    pass


class Worker:
    """Logs `+name` when ready and `-name` when it has ended."""

    def __init__(self, name, log, starts_in=0, stops_in=0):
        self.name, self.log, self.starts_in, self.stops_in = name, log, starts_in, stops_in
        self.failing_starts = 0
        self.started_at = []
        self.error_at_stop = None

    async def __call__(self, task_status):
        self.started_at.append(anyio.current_time())
        self._exit, self._error = anyio.Event(), None
        await anyio.sleep(self.starts_in)
        if self.failing_starts:
            self.failing_starts -= 1
            self.log.append(f"!{self.name}")
            raise Boom(f"{self.name} cannot start")
        self.log.append(f"+{self.name}")
        task_status.started(self.name)
        try:
            await self._exit.wait()
        finally:
            if self.stops_in:
                with anyio.CancelScope(shield=True):
                    await anyio.sleep(self.stops_in)
            self.log.append(f"-{self.name}")
            if self.error_at_stop:
                raise self.error_at_stop
        if self._error:
            raise self._error

    async def exit(self, error=None):
        self._error = error
        self._exit.set()
        await settle()

    async def crash(self):
        await self.exit(Boom(self.name))


async def crew(supervisor, names, log, **options):
    """Start one worker for each letter, and clear the log."""
    workers = [Worker(name, log) for name in names]
    for worker in workers:
        await supervisor.start(worker, name=worker.name, **options)
    log.clear()
    return workers


async def crash_at_once():
    raise Boom("again")
