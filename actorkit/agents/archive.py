"""Keeps what has left an agent's scratchpad: its history, retired messages and their attachments.

The *history* of a durable agent has every message in full. A message is *retired* when the model no
longer sees it, but the transcript still shows it. A stored message holds only references to its
attachments. The content of an attachment is in the conversation for as long as the model may see
it, and then moves to a record of its own.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Mapping, Sequence

from anyio.lowlevel import cancel_shielded_checkpoint, checkpoint

from ..base import Sliced, SliceMeter, run_in_slices
from ..codec import TypeHint
from ..core import TurnLoop
from ..durable import storage_for
from ..journal import journal_of
from ..store import Record, kinds
from ..values import Blob
from .attachments import MAX_BYTES
from .context import Leftovers
from .conversation import IdRanges
from .messages import Message, labelled, message_size, replace_blobs

# A reply with messages must fit in an envelope between nodes.
_MAX_BYTES_READ = 2 * MAX_BYTES
# The limits of an agent that is not durable.
_MAX_MESSAGES_IN_MEMORY = 10_000
_MAX_SIZE_IN_MEMORY = 20_000_000


class Archive:
    """A durable agent's records are written when the turn ends, even if the turn crashes.

    A rollback makes an agent use some ids again. A retired message is then replaced when its id is
    retired again, and until then the scratchpad's message with that id hides it. A note is never
    retired, so dropping a note deletes the retired message with its id.
    """

    def __init__(self, turn_loop: TurnLoop, *, has_transcript: bool) -> None:
        self._turn_loop, self._path = turn_loop, turn_loop.path
        self._is_durable, self._has_transcript = turn_loop.inbox.durable, has_transcript
        self._retired: OrderedDict[int, Message] = OrderedDict()
        """For a durable agent, only the messages that the turn in progress has yet to write."""
        self._size = 0
        """The size of the retired messages, if the agent is not durable."""

    def add_to_history(self, message: Message) -> None:
        if self._is_durable:
            self._write(kinds.HISTORY, None, replace_blobs(message, Blob.reference), Message)

    async def keep(self, leftovers: Leftovers, history: Sequence[Message] = ()) -> None:
        """A summary retires most of a window at once, so the records are made in slices.

        The transcript is complete before the first pause, and a cancellation waits for the last.
        """
        if not self._has_transcript:
            leftovers = Leftovers(blobs=leftovers.blobs)
        for id in leftovers.note_ids:
            self._forget(id)
        for message in leftovers.messages:
            self._retire(message)
        if self._is_durable:
            await run_in_slices(self._write_all(leftovers, history), cancel_shielded_checkpoint)

    def _retire(self, message: Message) -> None:
        if self._is_durable:
            self._retired[int(message.id)] = message
            return
        self._forget(id := int(message.id))
        self._retired[id] = message
        self._size += message_size(message)
        while len(self._retired) > _MAX_MESSAGES_IN_MEMORY or self._size > _MAX_SIZE_IN_MEMORY:
            self._forget(next(iter(self._retired)))

    def _write_all(self, leftovers: Leftovers, history: Sequence[Message]) -> Sliced[None]:
        meter = SliceMeter()
        for message in history:
            self.add_to_history(message)
            if meter.is_full_after(len(message.text)):
                yield
        for blob in leftovers.blobs:
            self._write(kinds.ATTACHMENT, blob.digest, blob, Blob)
            if meter.is_full_after(blob.size):
                yield
        if (journal := journal_of(self._turn_loop)) is not None:
            for key in map(_key_of, leftovers.note_ids):
                journal.at_turn_end.append(kinds.delete_one(self._path, kinds.RETIRED_MESSAGE, key))
        for message in leftovers.messages:
            stored = replace_blobs(message, Blob.reference)
            self._write(kinds.RETIRED_MESSAGE, _key_of(int(message.id)), stored, Message)
            if meter.is_full_after(len(message.text)):
                yield

    def turn_ended(self) -> None:
        if self._is_durable:
            self._retired.clear()

    def _forget(self, id: int) -> None:
        if (message := self._retired.pop(id, None)) is not None and not self._is_durable:
            self._size -= message_size(message)

    def _write(self, kind: kinds.Kind, key: str | None, value: object, hint: TypeHint) -> None:
        if (journal := journal_of(self._turn_loop)) is not None:
            storage = storage_for(self._turn_loop.runtime, "history")
            text = storage.codec.text_of(value, hint, f"{self._path}: a message")
            expires = storage.runtime.now() + kind.seconds_kept(storage.retention)
            record = Record(self._path, kind, key or storage.new_key(), text, None, expires)
            journal.at_turn_end.append(record)

    async def read_history(self, files: Mapping[str, Blob], limit: int, skip: int) -> list[Message]:
        storage = storage_for(self._turn_loop.runtime, "history")
        read, count = storage.session.read, limit + skip
        records = await read(self._path, [kinds.HISTORY], limit=count, backwards=True)
        messages = await run_in_slices(self._messages_in(records[skip:]), checkpoint)
        return await self._with_files(messages, files)

    async def read_transcript(
        self, ranges: IdRanges, held: Mapping[int, Message], files: Mapping[str, Blob], limit: int
    ) -> list[Message]:
        """Return the last `limit` messages in the ranges, oldest first, without the notes.

        `held` has the messages that are still in the conversation. It is copied before any wait.
        """
        held = {**self._retired, **held}
        held_ids = sorted(held)
        found: list[Message] = []
        for start, end in reversed(ranges):
            if (missing := limit - len(found)) <= 0:
                break
            ids = held_ids[bisect_left(held_ids, start) : bisect_left(held_ids, end)]
            part = {id: held[id] for id in ids}
            if self._is_durable and not _ends_with_enough(part, start, end, missing):
                part = await self._read_retired(start, end, missing) | part
            shown = (part[id] for id in sorted(part, reverse=True) if part[id].status != "note")
            found += [*shown][:missing]
        return await self._with_files(found, files)

    async def _read_retired(self, start: int, end: int, limit: int) -> dict[int, Message]:
        session = storage_for(self._turn_loop.runtime, "history").session
        first, last = _key_of(start), _key_of(end - 1)
        records = await session.read(
            self._path, [kinds.RETIRED_MESSAGE], first, last, limit=limit, backwards=True
        )
        messages = await run_in_slices(self._messages_in(records), checkpoint)
        return {int(record.key): it for record, it in zip(records, messages, strict=True)}

    def _messages_in(self, records: Sequence[Record]) -> Sliced[list[Message]]:
        codec = storage_for(self._turn_loop.runtime, "history").codec
        title, meter = f"{self._path}: a stored message", SliceMeter()
        messages: list[Message] = []
        for record in records:
            message: Message = codec.decode(kinds.parse(record), Message, title)
            if not message.id:
                message = labelled(message, f"history-{record.key}", None)
            messages.append(message)
            if meter.is_full_after(len(message.text)):
                yield
        return messages

    async def _with_files(
        self, newest_first: Sequence[Message], files: Mapping[str, Blob]
    ) -> list[Message]:
        """Return the messages oldest first. Only the newest attachments have their content."""
        blobs: dict[str, Blob] = {}
        size = 0
        for blob in (it._data for each in newest_first for it in each.attachments if it.size):
            if (size := size + blob.size) > _MAX_BYTES_READ:
                break
            if blob.digest not in blobs:
                blobs[blob.digest] = await self._content_of(blob, files)
        return [
            replace_blobs(message, lambda blob: blobs.get(blob.digest) or blob.reference())
            for message in reversed(newest_first)
        ]

    async def _content_of(self, blob: Blob, files: Mapping[str, Blob]) -> Blob:
        if blob.data or blob.digest in files or not self._is_durable:
            return files.get(blob.digest) or blob
        storage = storage_for(self._turn_loop.runtime, "history")
        if (record := await storage.get(self._path, kinds.ATTACHMENT, blob.digest)) is not None:
            blob = storage.codec.decode(kinds.parse(record), Blob, f"{self._path}: an attachment")
        return blob


def _key_of(id: int) -> str:
    return f"{id:012}"


def _ends_with_enough(messages: Mapping[int, Message], start: int, end: int, count: int) -> bool:
    """Whether the last `count` messages of the range are all here, so that no read is needed."""
    for id in reversed(range(start, end)):
        if not count or id not in messages:
            return not count
        count -= messages[id].status != "note"
    return True
