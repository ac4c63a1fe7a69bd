"""Keeping a message that kills the process from doing so for ever.

A write before each turn would halve their rate, so deaths are counted at recovery: the message
that is first in line after a kill is taken to have been running. Its record then gets the number
that the next recovery should assume, which a wait or an orderly stop takes back.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .ticket import Ticket

_MOST = 5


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
        fields |= {"deaths": deaths + 1, "progress": progress}
        ticket.suspect = False
        await ticket.write([], rewrite=True).wait()


def excuse(ticket: Ticket) -> None:
    """It waits for others, so a death now is not its doing."""
    if ticket.fields.get("deaths") and not ticket.ending:
        ticket.fields["deaths"] = 0
        ticket.write([], rewrite=True)


def cut_off(ticket: Ticket, crash: BaseException | None) -> None:
    """Its turn was stopped in good order, unless that was by its own `sys.exit`."""
    fields = ticket.fields
    if ticket.has_run:
        fields["cut"] = True
    fields["deaths"] = max(fields.get("deaths", 0), 1) if isinstance(crash, SystemExit) else 0
    if ticket.storing is not None:
        ticket.write([], rewrite=True)
        if ticket.journal.has_unwritten():
            ticket.journal.write()
