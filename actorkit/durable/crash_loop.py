"""Stops a message that kills the process from killing it again at every start.

A write before each turn would halve the rate of turns, so crashes are counted during recovery.
After a kill, the first message in each mailbox is assumed to have been running, and becomes a
*suspect*. Before a suspect runs, its record gets the count that will be true if the process dies
again. The count is reset when the turn waits, or when the actor stops in an orderly way.

Every message that was running shares the blame for a crash. So a suspect has its last two runs *in
isolation*, with no other suspect running. Only the guilty message then reaches the limit.
"""

from __future__ import annotations

from .stored_message import StoredMessage
from .suspects import RunningSuspects

_MAX_CRASHES = 5
_CRASHES_BEFORE_ISOLATION = 3


async def count_crash(suspect: StoredMessage) -> None:
    """Call this before a suspect's first run in this process. It may set `known_failure`."""
    record, progress = suspect.record, suspect.journal.restored_results
    deaths = (
        int(suspect.inbox.storage.previous_process_was_killed)
        if record.deaths is None
        else record.deaths
    )
    if deaths:
        record.cut = True
    if progress > record.progress:
        deaths = 0
    if deaths >= _MAX_CRASHES:
        text = f"the process died {deaths} times in a row while it ran, and it recorded nothing new"
        suspect.known_failure = ("died", RuntimeError(text))
    else:
        if deaths:
            await suspect.inbox.runtime.service(RunningSuspects).admit(
                suspect, deaths >= _CRASHES_BEFORE_ISOLATION
            )
        record.deaths, record.progress, suspect.is_suspect = deaths + 1, progress, False
        await suspect.rewrite().wait()


def record_stop(stored: StoredMessage, crash: BaseException | None) -> None:
    """Record that an orderly stop cancelled the turn. Only its own `sys.exit` counts as a crash."""
    record = stored.record
    record.cut |= stored.has_run
    if isinstance(crash, SystemExit):
        record.deaths = max(record.deaths or 0, 1)
    elif not (stored.is_suspect and record.deaths):  # A suspect that never ran keeps its count.
        record.deaths = 0
    if stored.is_stored:
        stored.rewrite()
        if stored.journal.has_unwritten_steps():
            stored.journal.write()
