"""Keeping a message that kills the process from doing so for ever.

A write before each turn would halve the rate of turns, so deaths are counted at recovery. The
message that is first in line after a kill is assumed to have been running, and becomes a *suspect*.
Its record gets the count that the next recovery should assume. A wait or an orderly stop resets it.

Every message that was running shares the blame for a death. So a suspect has its last two runs in
isolation: no other suspect runs beside it, and only the guilty one reaches the limit.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import anyio

from supervisors.utils import Watchable

from ..core import Runtime

if TYPE_CHECKING:
    from .stored_message import StoredMessage

_MOST_DEATHS = 5
_ISOLATED_FROM = 3
# The running suspect may have no timeout, and may be waiting for the suspect that is kept back.
_LONGEST_WAIT = 300


class _Suspects(Watchable):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__()
        self.running: dict[StoredMessage, bool] = {}
        """For each suspect, whether it runs in isolation."""

    def in_the_way(self, is_isolated: bool) -> list[StoredMessage]:
        return [other for other, isolated in self.running.items() if isolated or is_isolated]

    async def admit(self, suspect: StoredMessage, is_isolated: bool) -> None:
        with anyio.move_on_after(_LONGEST_WAIT):
            while self.in_the_way(is_isolated):
                await self.changed()
        for other in self.in_the_way(is_isolated):
            reset_crash_count(other)
        self.running[suspect], suspect.is_running_as_suspect = is_isolated, True


async def count_death(suspect: StoredMessage) -> None:
    """Call this before a suspect's first run in this process. It may set `known_failure`."""
    record, progress = suspect.record, suspect.journal.progress()
    deaths = int(suspect.inbox.storage.follows_a_kill) if record.deaths is None else record.deaths
    if deaths:
        record.cut = True
    if progress > record.progress:
        deaths = 0
    if deaths >= _MOST_DEATHS:
        text = f"the process died {deaths} times in a row while it ran, and it recorded nothing new"
        suspect.known_failure = ("died", RuntimeError(text))
    else:
        if deaths:
            await suspect.inbox.runtime.service(_Suspects).admit(suspect, deaths >= _ISOLATED_FROM)
        record.deaths, record.progress, suspect.is_suspect = deaths + 1, progress, False
        await suspect.rewrite().wait()


def end_isolation(stored: StoredMessage) -> None:
    """Its turn has ended, made progress or begun to wait, so other suspects may run."""
    if stored.is_running_as_suspect:
        stored.is_running_as_suspect = False
        suspects = stored.inbox.runtime.service(_Suspects)
        del suspects.running[stored]
        suspects.notify()


def reset_crash_count(stored: StoredMessage) -> None:
    """Its turn waits for others, so it is not to blame if the process dies now."""
    end_isolation(stored)
    if stored.record.deaths and not stored.ending:
        stored.record.deaths = 0
        stored.rewrite()


def record_stop(stored: StoredMessage, crash: BaseException | None) -> None:
    """Its turn was cancelled by an orderly stop. Only its own `sys.exit` counts as a death."""
    record = stored.record
    record.cut |= stored.has_run
    if isinstance(crash, SystemExit):
        record.deaths = max(record.deaths or 0, 1)
    elif not (stored.is_suspect and record.deaths):  # A suspect that never ran keeps its count.
        record.deaths = 0
    if stored.is_stored:
        stored.rewrite()
        if stored.journal.has_unwritten():
            stored.journal.write()
