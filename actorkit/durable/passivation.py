"""Whether a family's member may leave memory, and until when."""

from __future__ import annotations

import math

from supervisors.branch import Branch
from supervisors.node import Node

from ..core.cell import Cell
from ..core.signals import Pausing
from ..waitgraph import WaitNode
from .cell import DurableCell
from .inbox import DurableInbox


def is_working(inbox: DurableInbox) -> bool:
    """One that is will tell its family when it no longer is."""
    turns = inbox.turns
    if inbox.visitors or not turns.cell.established:
        return True
    return not turns.wait_node.paused if turns.message else bool(len(inbox.mailbox))


def next_work(inbox: DurableInbox) -> float:
    stored = (
        stored_message
        for stored_message in inbox.stored_messages
        if stored_message.storing is not None
    )
    return min((stored_message.fields.get("due", 0) for stored_message in stored), default=math.inf)


def may_sleep_until(cell: DurableCell) -> float | None:
    turns, inbox = cell.turns, cell.turns.inbox
    if any(
        stored_message.is_awaited() or stored_message.storing is None
        for stored_message in inbox.stored_messages
    ):
        return None
    if turns.message is None:
        return None if has_work_below(cell) else next_work(inbox)
    # A turn that only waits for signals can be cut off, and run again when one comes.
    times = [time for time in turns.wakings.values() if time is not None]
    has_children = cell.children is not None and cell.children.children
    if has_children or not 0 < len(times) == len(turns.wakings) == _signal_waits(cell.wait_node):
        return None
    return min(times)


def has_work_below(node: Node) -> bool:
    branch = node.children if isinstance(node, Cell) else node
    for child in branch.children.values() if isinstance(branch, Branch) else ():
        if isinstance(child, Cell):
            inbox = child.turns.inbox
            if child.turns.message or len(inbox.mailbox) or getattr(inbox, "stored_messages", None):
                return True
        if has_work_below(child):
            return True
    return False


def _signal_waits(wait_node: WaitNode) -> float:
    """How many it is in, through `gather` and `race`; infinite if a branch does anything else."""
    if isinstance(wait_node.wait, Pausing):
        return 1
    branches = () if wait_node.wait is None else wait_node.wait.blockers()
    if not branches or any(branch.parent is not wait_node for branch in branches):
        return math.inf
    return sum(map(_signal_waits, branches))
