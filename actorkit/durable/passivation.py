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
    # Only another message can release a held message, and that message wakes the member.
    waiting = (it for it in inbox.stored_messages if it.message not in (inbox.held or ()))
    times = (each.record.due or 0 for each in waiting if each.is_stored)
    return min(min(times, default=math.inf), inbox.next_delay_end())


def may_sleep_until(cell: DurableActorCell) -> float | None:
    """Return when the member must be woken, or None if it must stay in memory."""
    turn_loop, inbox = cell.turn_loop, cell.inbox
    if any(stored.is_awaited() or not stored.is_stored for stored in inbox.stored_messages):
        return None
    if any(stored.record.forward or stored.record.until_exit for stored in inbox.stored_messages):
        return None  # Only a member that is in memory learns of the reply or the exit.
    if turn_loop.message is None:
        return None if has_work_below(cell) else next_due_time(inbox)
    # A turn that only waits for signals can be cut off, and run again when a signal arrives.
    times = [time for time in inbox.committer.wake_times.values() if time is not None]
    if children_of(cell) or not 0 < len(times) == len(inbox.committer.wake_times):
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
