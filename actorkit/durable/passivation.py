"""Decides whether a family's member may leave memory, and when it must be woken."""

from __future__ import annotations

import math

from supervisors.lowlevel import Node

from ..core import ActorCell, PausingWait, children_of
from ..waitgraph import WaitNode
from .cell import DurableActorCell
from .inbox import DurableInbox


def is_working(inbox: DurableInbox) -> bool:
    turn_loop = inbox.turn_loop
    if inbox.active_senders or not turn_loop.node.has_started:
        return True
    if turn_loop.message:
        return not turn_loop.wait_node.paused
    return bool(len(inbox.mailbox)) or inbox.may_release_held()


def next_due_time(inbox: DurableInbox) -> float:
    """Return when an actor that has stopped has work again. Any past time means at once."""
    now, earliest = inbox.runtime.now(), inbox.next_delay_end()
    # Few messages are not due, because most delayed messages are dormant.
    for stored in inbox.stored_messages:
        if stored.is_stored:
            earliest = min(earliest, stored.record.due or 0)
        if earliest <= now:
            break
    return earliest


def may_sleep_until(cell: DurableActorCell) -> float | None:
    """Return when the member must be woken, or None if it must stay in memory."""
    turn_loop, inbox = cell.turn_loop, cell.inbox
    if any(stored.needs_actor() for stored in inbox.needing_actor):
        return None
    if turn_loop.message is None:
        if has_work_below(cell):
            return None
        # Only another message can release a held message, and that message wakes the member.
        return 0 if inbox.has_messages_due() else inbox.next_delay_end()
    # A turn that only waits for signals can be cut off, and run again when a signal arrives.
    times = [time for time in cell.committer.wake_times.values() if time is not None]
    if children_of(cell) or not 0 < len(times) == len(cell.committer.wake_times):
        return None
    return min(times) if len(times) == _count_signal_waits(cell.wait_node) else None


def has_work_below(node: Node) -> bool:
    for child in children_of(node):
        if isinstance(child, ActorCell):
            inbox = child.turn_loop.inbox
            if child.turn_loop.message or len(inbox.mailbox) or inbox.held:
                return True
            if isinstance(inbox, DurableInbox) and (
                inbox.stored_messages or inbox.has_dormant_messages()
            ):
                return True
        if has_work_below(child):
            return True
    return False


def _count_signal_waits(wait_node: WaitNode) -> float:
    """Count the turn's waits for signals. Return infinity if any branch does something else."""
    if isinstance(wait_node.wait, PausingWait):
        return 1
    branches = () if wait_node.wait is None else wait_node.wait.blockers()
    if not branches or any(each.parent is not wait_node for each in branches):
        return math.inf
    return sum(map(_count_signal_waits, branches))
