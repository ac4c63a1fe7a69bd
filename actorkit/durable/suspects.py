"""Keeps a suspect that runs in isolation apart from all other suspects. See `crash_loop`."""

from __future__ import annotations

from typing import Protocol

import anyio

from supervisors.utils import Watchable

from ..core import Runtime

# The wait is limited, because the running suspect may have no timeout and may itself be waiting for
# the suspect that is not admitted.
_MAX_WAIT_SECONDS = 300


class Suspect(Protocol):
    """A `StoredMessage` whose turn may have killed the previous process."""

    is_running_as_suspect: bool

    def reset_crash_count(self) -> None: ...


class RunningSuspects(Watchable):
    """Get it from `Runtime.service`."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__()
        self._running: dict[Suspect, bool] = {}
        """For each suspect, whether it runs in isolation."""

    async def admit(self, suspect: Suspect, is_isolated: bool) -> None:
        with anyio.move_on_after(_MAX_WAIT_SECONDS):
            while self._conflicting(is_isolated):
                await self.changed()
        for other in self._conflicting(is_isolated):
            other.reset_crash_count()
        self._running[suspect], suspect.is_running_as_suspect = is_isolated, True

    def remove(self, suspect: Suspect) -> None:
        suspect.is_running_as_suspect = False
        del self._running[suspect]
        self.notify()

    def _conflicting(self, is_isolated: bool) -> list[Suspect]:
        return [other for other, isolated in self._running.items() if isolated or is_isolated]
