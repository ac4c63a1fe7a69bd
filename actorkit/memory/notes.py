from __future__ import annotations

import math
from collections.abc import Iterable
from datetime import datetime
from typing import Any, Literal, get_args

import attrs

from supervisors.utils import check_choice

from ..base import stored_as
from ..codec import dumps
from ..store import Record, kinds
from ..values import Immutable
from .scopes import GLOBAL, SESSION, Scope

Kind = Literal["lesson", "note", "example"]
NOTE_KINDS: tuple[Kind, ...] = get_args(Kind)

_LONGEST = {"text": 100_000, "title": 2000, "summary": 2000, "source": 500}
MOST_TAGS = 32
_LONGEST_TAG = 100
_LAST_SECOND = 253_402_000_000


def tags_from(given: str | Iterable[str]) -> tuple[str, ...]:
    tags = [given] if isinstance(given, str) else list(given)
    for tag in tags:
        if not (isinstance(tag, str) and 0 < len(tag.strip()) <= _LONGEST_TAG and "," not in tag):
            raise ValueError(
                f"a tag is 1 to {_LONGEST_TAG} characters but commas, not {tag!r:.100}"
            )
    return tuple(dict.fromkeys(" ".join(tag.casefold().split()) for tag in tags))


def _seconds(time: float | datetime | None) -> float | None:
    if isinstance(time, datetime):
        time = time.timestamp()
    if not (time is None or (isinstance(time, int | float) and 0 <= time < _LAST_SECOND)):
        raise ValueError(f"a note's times are datetimes, or seconds since 1970, not {time!r:.100}")
    return None if time is None else float(time)


@stored_as("Note")
@attrs.frozen
class Note(Immutable):
    """A lesson is advice. A note is a fact, and has neighbours: the notes next to it from its
    `source`. An example's `title` is a task, and its `text` a good answer.

    Memory fills in the fields from `id` on. `count` says how often it was remembered, and
    `supersedes` holds the texts that it has corrected.
    """

    text: str
    kind: Kind = attrs.field(default="lesson", kw_only=True)
    title: str = attrs.field(default="", kw_only=True)
    summary: str = attrs.field(default="", kw_only=True)
    tags: tuple[str, ...] = attrs.field(default=(), kw_only=True, converter=tags_from)
    source: str = attrs.field(default="", kw_only=True)
    time: float | None = attrs.field(default=None, kw_only=True, converter=_seconds)
    expires: float | None = attrs.field(default=None, kw_only=True, converter=_seconds)
    id: str = attrs.field(default="", kw_only=True)
    scope: Scope = attrs.field(default="private", kw_only=True)
    count: int = attrs.field(default=1, kw_only=True)
    supersedes: tuple[str, ...] = attrs.field(default=(), kw_only=True)

    def __attrs_post_init__(self) -> None:
        check_choice("a note's kind", self.kind, NOTE_KINDS)
        for name, most in _LONGEST.items():
            if not isinstance(text := getattr(self, name), str):
                raise TypeError(f"a note's {name} is text, not {text!r:.100}")
            if len(text) > most:
                raise ValueError(f"a note's {name} has at most {most:,} characters: split it")
        if not self.text.strip():
            raise ValueError("a note's text must not be blank")
        if len(self.tags) > MOST_TAGS:
            raise ValueError(f"a note has at most {MOST_TAGS} tags")
        if self.kind == "example" and not self.title.strip():
            raise ValueError("an example's title is its task: it must not be blank")


def wording_of(note: Note) -> str:
    """What it is found by. An example is found by its task alone."""
    parts = [note.title] if note.kind == "example" else [note.title, note.summary, note.text]
    return "\n".join(filter(None, parts))


def is_live(note: Note, now: float) -> bool:
    return (math.inf if note.expires is None else note.expires) > now


def scope_of(owner: str) -> Scope:
    return "global" if owner == GLOBAL else "session" if owner.startswith(SESSION) else "private"


_STORED = [each for each in attrs.fields(Note) if each.name not in ("id", "scope")]


def record_of(owner: str, note: Note) -> Record:
    fields = {it.name: value for it in _STORED if (value := getattr(note, it.name)) != it.default}
    return Record(owner, kinds.NOTE, note.id, dumps(fields), None, note.expires)


def note_from(record: Record) -> Note:
    fields: dict[str, Any] = kinds.parse(record)
    with kinds.reading(record.owner):
        fields["supersedes"] = tuple(fields.get("supersedes", ()))
        return Note(**fields, id=record.key, scope=scope_of(record.owner))
