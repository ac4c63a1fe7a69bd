"""Which strands wait for nothing but signals. The timeouts of their turns stand still."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .nodes import Strand


def refresh_pause(start: Strand) -> None:
    """Pause `start` if it should be, and then those that waited only for it."""
    candidates = [start]
    while candidates:
        strand = candidates.pop()
        if not strand.paused and _waits_only_for_signals(strand):
            _set_paused(strand, True)
            candidates.extend(_waiting_for(strand))


def end_pause(start: Strand) -> None:
    """`start` has stopped waiting, so the clocks that stood still because of it run again."""
    _set_paused(start, False)
    resumed = [start]
    for strand in resumed:
        for waiter in _waiting_for(strand):
            if waiter.paused:
                _set_paused(waiter, False)
                resumed.append(waiter)
    for strand in resumed:
        refresh_pause(strand)  # Some have another reason to stay paused.


def _waits_only_for_signals(start: Strand) -> bool:
    found_signal = False
    seen = {start}
    stack = [iter((start,))]
    while stack:
        strand = next(stack[-1], None)
        if strand is None:
            stack.pop()
        elif strand.signal_waits or strand.paused:
            found_signal = True
        elif strand.wait is None or strand.wait.is_over():
            return False
        elif blockers := strand.wait.blockers():
            seen.add(strand)
            stack.append(blocker for blocker in blockers if blocker not in seen)
        else:
            return False
    return found_signal


def _waiting_for(strand: Strand) -> Iterator[Strand]:
    return (wait.strand for waits in strand.serves for wait in waits)


def _set_paused(strand: Strand, paused: bool) -> None:
    strand.paused = paused
    if strand.deadline is not None:
        strand.deadline.pause() if paused else strand.deadline.resume()
