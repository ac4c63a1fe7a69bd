"""Stores every message of a durable agent, including those that its context has dropped."""

from __future__ import annotations

from collections.abc import Callable

from ...core import TurnLoop
from ...durable import storage_for
from ...journal import journal_of
from ...store import Record, kinds
from ..messages import Message


def recorder(turn_loop: TurnLoop | None) -> Callable[[Message], None]:
    """Return a function that stores a message when the turn ends, even if the turn crashes."""
    journal = journal_of(turn_loop)
    if not journal:
        return lambda message: None
    storage, path = storage_for(journal.turn_loop.runtime, "history"), journal.path

    def record(message: Message) -> None:
        text = storage.codec.text_of(message, Message, f"{path}: a message")
        expires = storage.runtime.now() + kinds.HISTORY.seconds_kept(storage.retention)
        journal.at_turn_end.append(
            Record(path, kinds.HISTORY, storage.new_key(), text, None, expires)
        )

    return record


async def read(turn_loop: TurnLoop, limit: int, skip: int) -> list[Message]:
    storage = storage_for(turn_loop.runtime, "history")
    title = f"{turn_loop.path}: a stored message"
    records = await storage.session.read(
        turn_loop.path, [kinds.HISTORY], limit=limit + skip, backwards=True
    )
    return [
        storage.codec.decode(kinds.parse(each), Message, title) for each in records[skip:][::-1]
    ]
