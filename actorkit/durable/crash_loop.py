"""Keeping a message that kills the process from doing so for ever.

A write before each turn would halve their rate, so deaths are counted at recovery: the message
that is first in line after a kill is taken to have been running. Its record then gets the number
that the next recovery should assume, which a wait or an orderly stop takes back.

Every message that was running shares the blame for a death. So a suspect has its last two runs in
isolation: no other suspect runs beside it, and only the guilty one reaches the limit.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import anyio

from supervisors.life import Watchable

if TYPE_CHECKING:
    from ..core.runtime import Runtime
    from .stored_message import StoredMessage

_MOST = 5
_ISOLATED_FROM = 3
# The suspect that runs may have no timeout, and may be waiting for the one that is kept back.
_LONGEST_WAIT = 300


class _Suspects(Watchable):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__()
        self.running: dict[StoredMessage, bool] = {}
        """For each, whether it runs in isolation."""

    def in_the_way(self, is_isolated: bool) -> list[StoredMessage]:
        return [other for other, isolated in self.running.items() if isolated or is_isolated]

    async def admit(self, stored_message: StoredMessage, is_isolated: bool) -> None:
        with anyio.move_on_after(_LONGEST_WAIT):
            while self.in_the_way(is_isolated):
                await self.changed()
        for other in self.in_the_way(is_isolated):
            reset_crash_count(other)
        self.running[stored_message], stored_message.is_running_as_suspect = is_isolated, True


async def count(stored_message: StoredMessage) -> None:
    """Before the first run of a suspect in this process. It may give the message its verdict."""
    fields, progress = stored_message.fields, stored_message.journal.progress()
    deaths = fields.get("deaths", int(stored_message.inbox.storage.follows_a_kill))
    if deaths:
        fields["cut"] = True
    if progress > fields.get("progress", 0):
        deaths = 0
    if deaths >= _MOST:
        text = f"the process died {deaths} times in a row while it ran, and it recorded nothing new"
        stored_message.verdict = ("died", RuntimeError(text))
    else:
        if deaths:
            await stored_message.inbox.runtime.service(_Suspects).admit(
                stored_message, deaths >= _ISOLATED_FROM
            )
        fields |= {"deaths": deaths + 1, "progress": progress}
        stored_message.suspect = False
        await stored_message.write([], rewrite=True).wait()


def end_isolation(stored_message: StoredMessage) -> None:
    """Its turn has ended, made progress or begun to wait, so other suspects may run."""
    if stored_message.is_running_as_suspect:
        stored_message.is_running_as_suspect = False
        suspects = stored_message.inbox.runtime.service(_Suspects)
        del suspects.running[stored_message]
        suspects.notify()


def reset_crash_count(stored_message: StoredMessage) -> None:
    """It waits for others, so a death now is not its doing."""
    end_isolation(stored_message)
    if stored_message.fields.get("deaths") and not stored_message.ending:
        stored_message.fields["deaths"] = 0
        stored_message.write([], rewrite=True)


def cut_off(stored_message: StoredMessage, crash: BaseException | None) -> None:
    """Its turn was stopped in good order, unless that was by its own `sys.exit`."""
    fields = stored_message.fields
    if stored_message.has_run:
        fields["cut"] = True
    if isinstance(crash, SystemExit):
        fields["deaths"] = max(fields.get("deaths", 0), 1)
    elif not (stored_message.suspect and fields.get("deaths")):
        # A suspect that only waited keeps its count.
        fields["deaths"] = 0
    if stored_message.storing is not None:
        stored_message.write([], rewrite=True)
        if stored_message.journal.has_unwritten():
            stored_message.journal.write()
