"""Work that one durable actor does for its parent ends with the parent's turn.

A member of a team has its task in its own stored mailbox. If the team's turn is interrupted while
the member is not running, the member would otherwise resume the task when it is next spawned.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..core.inbox import Inbox
from . import kinds

if TYPE_CHECKING:
    from .stored_message import StoredMessage


def works_for(inbox: Inbox | None, parent: Inbox) -> bool:
    if inbox is None or not inbox.durable or inbox.path.rpartition("/")[0] != parent.path:
        return False
    return bool(
        inbox.takers and getattr(inbox.takers[0].actor, "_actorkit_works_for_parent", False)
    )


def is_orphaned(stored_message: StoredMessage) -> bool:
    """Whether the parent's turn that asked for this message is over, or has been interrupted."""
    if stored_message.id is None or not stored_message.is_collected():
        return False
    parent = stored_message.inbox.runtime.inboxes.get(
        stored_message.fields.get("origin", [None])[0]
    )
    if parent is None or not works_for(stored_message.inbox, parent):
        return False
    turn = stored_message.id.removeprefix(kinds.COLLECTED).partition("/")[0]
    unfinished: list[StoredMessage] = getattr(parent, "stored_messages", [])
    return not any(each.turn == turn and not each.is_interrupted for each in unfinished)
