"""Every message of a durable agent, whatever its context has dropped."""

from __future__ import annotations

from collections.abc import Callable

from ...core.turns import Turns
from ...durable import kinds
from ...durable.current import journal_of, storage_for
from ...durable.store import Record
from ..messages import Message


def recorder(turns: Turns | None) -> Callable[[Message], object]:
    """What it is given is stored when the turn ends, also in a crash."""
    journal = journal_of(turns)
    if not journal:
        return id
    storage, path = journal.stored_message.inbox.storage, journal.stored_message.inbox.path

    def record(message: Message) -> None:
        text = storage.codec.text_of(message, Message, f"{path}: a message")
        expires = storage.runtime.now() + storage.retention.history
        journal.on_commit.append(
            Record(path, kinds.HISTORY, storage.new_key(), text, None, expires)
        )

    return record


async def read(turns: Turns, limit: int, skip: int) -> list[Message]:
    storage, title = storage_for(turns.runtime, "history"), f"{turns.path}: a stored message"
    records = await storage.session.read(
        turns.path, [kinds.HISTORY], limit=limit + skip, backwards=True
    )
    return [
        storage.codec.decode(kinds.parse(each), Message, title) for each in records[skip:][::-1]
    ]
