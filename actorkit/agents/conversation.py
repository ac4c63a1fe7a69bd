"""The stored form of an agent's conversations, of which there is one for each session.

All sessions share one table of messages, so switching to another session moves only a few ids.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from operator import itemgetter

import attrs

from ..base import stored_as
from ..values import Blob, Immutable, Table
from .messages import Message, labelled, replace_blobs

IdRanges = tuple[tuple[int, int], ...]
"""Ascending ranges of message ids. Each includes its start and excludes its end."""

_MAX_SESSIONS = 1000
_MAX_RANGES = 2000
_MAX_MESSAGES_DROPPED = 2000


@stored_as("Notes")
@attrs.frozen
class Notes(Immutable):
    """What the model has written with the tools of a `Notebook`.

    Attributes:
        plan: The steps that the model intends to take.
        findings: What the model has found out.
        progress: What the model has done so far.
    """

    plan: tuple[str, ...] = ()
    findings: tuple[str, ...] = ()
    progress: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "\n".join(
            f"{title.capitalize()}:\n" + "\n".join(f"- {line}" for line in lines)
            for title, lines in attrs.asdict(self).items()
            if lines
        )


@stored_as("View")
@attrs.frozen
class View(Immutable):
    """The ids of the messages that the model sees, and its notes. A mark is a saved view."""

    ids: tuple[int, ...] = ()
    masked_below: int = 0
    notes: Notes = attrs.Factory(Notes)
    steps: int = 0
    """How many steps the conversation had taken in total when this view was made."""


@stored_as("SessionState")
@attrs.frozen
class SessionState(Immutable):
    """What belongs to one session. The fields are those of `Conversation`."""

    view: View = attrs.Factory(View)
    marks: tuple[View, ...] = (View(),)
    scale: float = 1.0
    transcript: IdRanges = ()
    last_used: float | None = None
    digests: tuple[str, ...] = ()
    """The keys of the session's entries in `Conversation.files`."""

    def ids(self) -> set[int]:
        return set(self.view.ids).union(*(mark.ids for mark in self.marks))

    def has_expired(self, oldest_use: float) -> bool:
        return self.last_used is not None and self.last_used < oldest_use


@stored_as("Conversation")
@attrs.define
class Conversation:
    """The messages and their views. A message never changes, and is kept while a view lists it."""

    messages: Table[int, Message] = attrs.Factory(Table)
    view: View = attrs.Factory(View)
    marks: tuple[View, ...] = attrs.Factory(lambda: (View(),))
    next_id: int = 0
    scale: float = 1.0
    """The ratio of the provider's token count to our estimate."""
    session: str | None = None
    """The session of the latest turn. The other fields, apart from the tables, belong to it."""
    files: Table[str, Blob] = attrs.Factory(Table)
    """The content of each attachment that a view shows, by digest. Messages hold references."""
    transcript: IdRanges | None = None
    """The messages that a chat window shows. In format 1 it is None, and follows from the views."""
    last_used: float | None = None
    """When the session last had a turn. It is None if there is no session, so nothing expires."""
    other_sessions: Table[str, SessionState] = attrs.Factory(Table)
    """The least recently used comes first. The key "" stands for no session."""

    def current_state(self) -> SessionState:
        ranges = self.transcript
        if ranges is None:
            ranges = ((0, self.next_id),) if self.view.ids else ()
        return SessionState(self.view, self.marks, self.scale, ranges, self.last_used)

    def state_of(self, session: str | None, oldest_use: float) -> SessionState:
        if session == self.session:
            state = self.current_state()
        else:
            state = self.other_sessions.get(session or "") or SessionState()
        return SessionState() if state.has_expired(oldest_use) else state

    def messages_by_id(self, ids: Iterable[int]) -> Iterator[tuple[int, Message]]:
        """Yield these messages, with the content that `files` has for their attachments."""
        for id in ids:
            message = self.messages[id]
            message = message if message.id else labelled(message, str(id), None)
            if message.attachments:
                message = replace_blobs(message, lambda it: self.files.get(it.digest) or it)
            yield id, message

    def latest_messages(
        self, state: SessionState, ranges: IdRanges, count: int
    ) -> dict[int, Message]:
        """Return the session's last `count` messages in the ranges, and the notes among them."""
        ids = (id for id in sorted(state.ids(), reverse=True) if has_id(ranges, id))
        messages: dict[int, Message] = {}
        for id, message in self.messages_by_id(ids):
            if count <= 0:
                break
            messages[id] = message
            count -= message.status != "note"
        return messages

    def switch_to(self, session: str | None, now: float, oldest_use: float) -> list[Blob]:
        """Make the session the current one. Return the files of the sessions that have expired."""
        others, left = self.other_sessions, self.current_state()
        is_staying = session == self.session and not left.has_expired(oldest_use)
        if not is_staying and (left.ids() or left.transcript):
            attachments = (each for id in left.ids() for each in self.messages[id].attachments)
            digests = tuple(sorted({each._data.digest for each in attachments}))
            others[self.session or ""] = attrs.evolve(left, digests=digests)
        dropped = self._drop_old_sessions(session or "", oldest_use)
        if not is_staying:
            self._set_state(others.pop(session or "", SessionState()))
        self.session, self.last_used = session, None if session is None else now
        return dropped

    def clear(self, *, all_sessions: bool) -> list[Blob]:
        """Empty the current conversation, and return the files that no other session needs."""
        if all_sessions:
            self.other_sessions.clear()
        if self.other_sessions:
            for id in self.current_state().ids():
                self.messages.pop(id, None)
        else:
            self.messages.clear()
        self._set_state(SessionState())
        return self.drop_files([*self.files])

    def drop_files(self, digests: Iterable[str]) -> list[Blob]:
        """Remove and return these files, except for those that another session needs."""
        if not (digests := [each for each in digests if each in self.files]):
            return []
        needed = {digest for state in self.other_sessions.values() for digest in state.digests}
        return [self.files.pop(digest) for digest in digests if digest not in needed]

    def _set_state(self, state: SessionState) -> None:
        self.view, self.marks = state.view, state.marks
        self.scale, self.transcript = state.scale, state.transcript

    def _drop_old_sessions(self, wanted: str, oldest_use: float) -> list[Blob]:
        states = {key: state for key, state in self.other_sessions._plain_items() if key}
        expired = [key for key, state in states.items() if state.has_expired(oldest_use)]
        # All sessions may expire at once. Nobody can see them, so most can wait for later turns.
        dropped, room = {wanted} & set(expired), _MAX_MESSAGES_DROPPED
        for key in expired:
            if room > 0:
                dropped.add(key)
                room -= len(states[key].view.ids)
        others = [key for key in states if key != wanted and key not in dropped]
        return self._drop_sessions([*sorted(dropped), *others[:-_MAX_SESSIONS]])

    def _drop_sessions(self, keys: Iterable[str]) -> list[Blob]:
        digests: list[str] = []
        for state in map(self.other_sessions.pop, keys):
            digests += state.digests
            for id in state.ids():
                self.messages.pop(id, None)
        own = (self.messages.get(id) for id in self.current_state().ids()) if digests else ()
        needed = {each._data.digest for message in own if message for each in message.attachments}
        return self.drop_files(each for each in dict.fromkeys(digests) if each not in needed)


def with_id(ranges: IdRanges, id: int) -> IdRanges:
    """Add an id that is larger than all those in the ranges."""
    if ranges and ranges[-1][1] == id:
        return (*ranges[:-1], (ranges[-1][0], id + 1))
    return (*ranges, (id, id + 1))[-_MAX_RANGES:]


def ids_below(ranges: IdRanges, limit: int) -> IdRanges:
    return tuple((start, min(end, limit)) for start, end in ranges if start < limit)


def has_id(ranges: IdRanges, id: int) -> bool:
    index = bisect_right(ranges, id, key=itemgetter(0))
    return index > 0 and id < ranges[index - 1][1]
