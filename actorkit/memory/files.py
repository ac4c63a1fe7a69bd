"""Reads and writes the content of notes' attachments, which has records of its own."""

from __future__ import annotations

from ..core import Runtime
from ..store import Record, kinds
from ..values import Blob
from .notes import Note, with_content
from .scopes import CallerIdentity
from .search.catalogue import catalogue_for
from .service import MemoryService

_MAX_BYTES_READ = 40_000_000
_TITLE = "a note's attachment"


class NoteFiles:
    def __init__(self, runtime: Runtime, owner: str) -> None:
        self._service, self._owner = runtime.service(MemoryService), owner
        self._catalogue = runtime.service(catalogue_for)

    def records_for(self, note: Note) -> list[Record]:
        """Raises `DataError` if the content contains a secret."""
        if (file := note._attachment) is None or not file.content.data:
            return []
        data = self._service.codec.text_of(file.content, Blob, _TITLE)
        return [Record(self._owner, kinds.NOTE_FILE, note.id, data, None, note.expires)]

    async def loaded(self, note: Note) -> Note:
        """Add the attachment's content, unless it has been deleted or replaced meanwhile."""
        if (file := note._attachment) is None or not file.lacks_content:
            return note
        record = await self._service.records.get(self._owner, kinds.NOTE_FILE, note.id)
        if record is None:
            return note
        content: Blob = await self._catalogue.compute(
            file.content.size // 1000,
            lambda: self._service.codec.decode(kinds.parse(record), Blob, _TITLE),
        )
        return with_content(note, content) if content == file.content else note


async def with_contents(notes: list[Note], caller: CallerIdentity) -> list[Note]:
    """Add the content of the first attachments, up to a limit on their total size."""
    room, result = _MAX_BYTES_READ, []
    for note in notes:
        room -= note._attachment.content.size if note._attachment else 0
        if note._attachment and room >= 0:
            note = await NoteFiles(caller.runtime, caller.owner(note.scope)).loaded(note)
        result.append(note)
    return result


def with_content_of(given: Note, stored: Note) -> Note:
    """Add to a note that has just been stored the content that it was given."""
    file = given._attachment
    return with_content(stored, file.content) if file and file == stored._attachment else stored


def check_content(note: Note) -> None:
    if note._attachment is not None and note._attachment.lacks_content:
        raise ValueError(
            f"{note.attachment!r} lacks its content, so it cannot be stored."
            " If it is from a note, read that note with memory.get(id)"
        )
