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
    from .ticket import Ticket

_MOST = 5
_ISOLATED_FROM = 3
# The suspect that runs may have no timeout, and may be waiting for the one that is kept back.
_LONGEST_WAIT = 300


class _Suspects(Watchable):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__()
        self.running: dict[Ticket, bool] = {}
        """For each, whether it runs in isolation."""

    def in_the_way(self, is_isolated: bool) -> list[Ticket]:
        return [other for other, isolated in self.running.items() if isolated or is_isolated]

    async def admit(self, ticket: Ticket, is_isolated: bool) -> None:
        with anyio.move_on_after(_LONGEST_WAIT):
            while self.in_the_way(is_isolated):
                await self.changed()
        for other in self.in_the_way(is_isolated):
            excuse(other)
        self.running[ticket], ticket.is_running_as_suspect = is_isolated, True


async def count(ticket: Ticket) -> None:
    """Before the first run of a suspect in this process. It may give the message its verdict."""
    fields, progress = ticket.fields, ticket.journal.progress()
    deaths = fields.get("deaths", int(ticket.inbox.storage.follows_a_kill))
    if deaths:
        fields["cut"] = True
    if progress > fields.get("progress", 0):
        deaths = 0
    if deaths >= _MOST:
        text = f"the process died {deaths} times in a row while it ran, and it recorded nothing new"
        ticket.verdict = ("died", RuntimeError(text))
    else:
        if deaths:
            await ticket.inbox.runtime.service(_Suspects).admit(ticket, deaths >= _ISOLATED_FROM)
        fields |= {"deaths": deaths + 1, "progress": progress}
        ticket.suspect = False
        await ticket.write([], rewrite=True).wait()


def end_isolation(ticket: Ticket) -> None:
    """Its turn has ended, made progress or begun to wait, so other suspects may run."""
    if ticket.is_running_as_suspect:
        ticket.is_running_as_suspect = False
        suspects = ticket.inbox.runtime.service(_Suspects)
        del suspects.running[ticket]
        suspects.notify()


def excuse(ticket: Ticket) -> None:
    """It waits for others, so a death now is not its doing."""
    end_isolation(ticket)
    if ticket.fields.get("deaths") and not ticket.ending:
        ticket.fields["deaths"] = 0
        ticket.write([], rewrite=True)


def cut_off(ticket: Ticket, crash: BaseException | None) -> None:
    """Its turn was stopped in good order, unless that was by its own `sys.exit`."""
    fields = ticket.fields
    if ticket.has_run:
        fields["cut"] = True
    if isinstance(crash, SystemExit):
        fields["deaths"] = max(fields.get("deaths", 0), 1)
    elif not (
        ticket.suspect and fields.get("deaths")
    ):  # A suspect that only waited keeps its count.
        fields["deaths"] = 0
    if ticket.storing is not None:
        ticket.write([], rewrite=True)
        if ticket.journal.has_unwritten():
            ticket.journal.write()
