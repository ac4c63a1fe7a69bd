"""Exports lessons to a Markdown file that people can edit, and imports such a file.

Each lesson is a `##` heading, then a list of fields such as `- tags: ops`, then the text.
"""

from __future__ import annotations

import os
import re
from datetime import UTC, datetime
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import attrs
from anyio import to_thread

from .collection import NoteCollection
from .effects import Commit
from .notes import Note
from .search.periods import MONTHS

File = str | os.PathLike[str]

_MAX_FILE_SIZE = 50_000_000
_MAX_PROBLEMS = 20
_UNTITLED = "Lesson"
_FIELDS = ("summary", "tags", "source", "time", "expires", "id")
_HEADING = re.compile(r" {0,3}##(?:[ \t]+(.*?))?(?:[ \t]+#+)?[ \t]*")
_HEADING_WITHOUT_SPACE = re.compile(r"##[^#\s]")
_FIELD = re.compile(r"\s*[-*+]\s+\**(\w+)\**\s*[:\uff1a]\**\s*(.*)")
_FENCE = re.compile(r"\s*(```|~~~)")
# A line of a lesson's text that looks like a heading, a code fence or a field needs a backslash.
_NEEDS_ESCAPE = re.compile(r"^(?=\\*(?: {0,3}#|\s*(?:```|~~~|[-*+]\s)))", re.MULTILINE)
_ESCAPE = re.compile(rf"^\\{_NEEDS_ESCAPE.pattern[1:]}", re.MULTILINE)
_SECTION = re.compile(r" {0,3}#[ \t].*")
_DAY_FIRST = re.compile(
    r"(?P<day>\d\d?)(?:st|nd|rd|th)?\.?[ -](?P<month>[a-z]{3,})\.?,?[ -](?P<year>\d{4})"
)
_MONTH_FIRST = re.compile(
    r"(?P<month>[a-z]{3,})\.? (?P<day>\d\d?)(?:st|nd|rd|th)?,? (?P<year>\d{4})"
)
_YEAR_FIRST = re.compile(r"(?P<year>\d{4})[-/.年](?P<month>\d\d?)[-/.月](?P<day>\d\d?)日?")


async def export_file(collection: NoteCollection, file: File) -> int:
    lessons = await _lessons_of(collection)
    await to_thread.run_sync(_save, Path(file), list(lessons.values()))
    return len(lessons)


async def import_file(
    collection: NoteCollection, file: File, prune: bool, commit: Commit[int]
) -> int:
    found, known = await to_thread.run_sync(_load, Path(file)), await _lessons_of(collection)
    changed = [edited for it in found if it.id in known and (edited := _edited(known[it.id], it))]
    # An entry without a known id is matched by its content, so a second import changes nothing.
    by_content = {(_one_line(it.title), _normalise_space(it.text)): it for it in known.values()}
    superseded = {_normalise_space(text) for it in known.values() for text in it.supersedes}
    new, kept = [], {it.id for it in found}
    for lesson in (it for it in found if it.id not in known):
        if lesson.text in superseded:
            continue
        if (old := by_content.get((lesson.title, lesson.text))) is None:
            new.append(lesson)
        elif old.id not in kept:
            kept.add(old.id)
            changed += filter(None, [_edited(old, lesson)])
    removed = [id for id in known if id not in kept] if prune else []
    await collection.write(
        lambda changes, _: commit(changes, len(found)), new=new, changed=changed, removed=removed
    )
    return len(found)


async def _lessons_of(collection: NoteCollection) -> dict[str, Note]:
    return {it.id: it async for page in collection.pages() for it in page if it.kind == "lesson"}


def _edited(old: Note, parsed: Note) -> Note | None:
    """Return `old` with the edits that a person made in the file, or None if there are none.

    An export rounds times and normalises white space. Those differences do not count as edits.
    """
    [as_written] = _parse(_format_lesson(old).split("\n"), [])
    changes = {
        name: getattr(parsed, name)
        for name in ("text", "title", *_FIELDS[:-1])
        if getattr(parsed, name) != getattr(as_written, name)
    }
    if parsed.time is None:
        changes.pop("time", None)
    if "text" in changes:
        changes.setdefault("summary", "")
    return attrs.evolve(old, **changes) if changes else None


def _save(file: Path, lessons: list[Note]) -> None:
    text = "\n".join(["# Lessons\n", *map(_format_lesson, lessons)])
    file.write_text(text, "utf-8", "backslashreplace")


def _format_lesson(lesson: Note) -> str:
    fields = {
        "summary": lesson.summary,
        "tags": ", ".join(lesson.tags),
        "source": lesson.source,
        "time": _format_date(lesson.time),
        "expires": _format_date(lesson.expires),
        "id": lesson.id,
    }
    lines = [f"- {name}: {_one_line(value)}\n" for name, value in fields.items() if value]
    head, text = (
        f"## {_one_line(lesson.title) or _UNTITLED}\n\n{''.join(lines)}\n",
        _normalise_space(lesson.text),
    )
    # Escape the text only if the parser would not read it back unchanged.
    problems: list[tuple[int, str]] = []
    round_trips = [it.text for it in _parse((head + text).split("\n"), problems)] == [text]
    return head + (text if round_trips and not problems else _NEEDS_ESCAPE.sub(r"\\", text)) + "\n"


def _format_date(time: float | None) -> str:
    return "" if time is None else datetime.fromtimestamp(time, UTC).isoformat(" ", "seconds")


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _normalise_space(text: str) -> str:
    return "\n".join(line.rstrip() for line in re.split(r"\r\n?|\n", text)).strip()


def _load(file: Path) -> list[Note]:
    if file.stat().st_size > _MAX_FILE_SIZE:
        raise ValueError(f"{file} is larger than {_MAX_FILE_SIZE:,} bytes")
    try:
        text = file.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{file}, line {line}: this is not UTF-8; save the file so") from None
    problems: list[tuple[int, str]] = []
    lessons = _parse(text.split("\n"), problems)
    if not (lessons or problems or re.fullmatch(r"\s*#\s.*\s*", text)):
        problems.append((1, "there is no lesson; each begins with a line such as `## Its title`"))
    if problems:
        listed = (f"{file}, line {line}: {text}" for line, text in problems[:_MAX_PROBLEMS])
        raise ValueError("\n".join([*listed, "Nothing was imported."]))
    return lessons


def _parse(lines: list[str], problems: list[tuple[int, str]]) -> list[Note]:
    """Return the valid lessons. Append a line number and a message to `problems` for each error."""
    starts, fence = [], None
    for index, line in enumerate(lines):
        if (mark := _FENCE.match(line)) and (fence is None or mark[1] == fence[1]):
            fence = (index, mark[1]) if fence is None else None
        elif fence is None and _HEADING.fullmatch(line):
            starts.append(index)
        elif fence is None and _SECTION.fullmatch(line):
            lines[index] = ""  # People group lessons under `#` headings, which are not content.
        elif fence is None and _HEADING_WITHOUT_SPACE.match(line):
            problems.append((index + 1, "a heading needs a space after ##"))
    if fence is not None:
        problems.append((fence[0] + 1, "this block of code is never closed"))
    lessons, ids = [], set()
    for start, end in zip(starts, [*starts[1:], len(lines)], strict=False):
        if (lesson := _parse_lesson(lines, start, end, problems)) is None:
            continue
        if lesson.id in ids:
            problems.append((start + 1, "an earlier lesson has this id; remove it from a copy"))
        ids |= {lesson.id} - {""}
        lessons.append(lesson)
    return lessons


def _parse_lesson(
    lines: list[str], start: int, end: int, problems: list[tuple[int, str]]
) -> Note | None:
    heading = _HEADING.fullmatch(lines[start])
    title = _one_line(heading[1] or "") if heading else ""
    fields: dict[str, Any] = {}
    index = start + 1
    try:
        while index < end:
            field = _FIELD.fullmatch(lines[index])
            if field and (name := field[1].lower()) in _FIELDS and name not in fields:
                fields[name] = _parse_field(name, _one_line(field[2]))
            elif field and (get_close_matches(name, _FIELDS) or _FIELD.fullmatch(lines[index - 1])):
                raise ValueError(
                    f"{field[1]!r} is not one of {', '.join(_FIELDS)}, each given once"
                )
            elif lines[index].strip():
                break
            index += 1
        body = _normalise_space("\n".join(lines[index:end]))
        last = _FIELD.fullmatch(body.rpartition("\n")[2])
        if last and last[1].lower() in _FIELDS:
            index = max(at for at in range(index, end) if lines[at].strip())
            raise ValueError(f"{last[1]} belongs between the heading and the text")
        text, index = _ESCAPE.sub("", body), start
        return Note(text, title="" if title == _UNTITLED else title, **fields)
    except ValueError as error:
        problems.append((index + 1, str(error)))
        return None


def _parse_field(name: str, text: str) -> list[str] | datetime | str | None:
    if name == "tags":
        return [tag for tag in re.split("[,\uff0c\u3001]", text) if tag.strip()]
    if name in ("time", "expires"):
        return _parse_date(text) if text and text.lower() != "never" else None
    return text.lower() if name == "id" else text


def _parse_date(text: str) -> datetime:
    """A date without a time zone is in UTC."""
    matches = (each.fullmatch(text.lower()) for each in (_YEAR_FIRST, _DAY_FIRST, _MONTH_FIRST))
    try:
        if date := next(filter(None, matches), None):
            named = (at for at, it in enumerate(MONTHS, 1) if it.startswith(date["month"]))
            month = int(date["month"]) if date["month"].isdigit() else next(named, 0)
            return datetime(int(date["year"]), month, int(date["day"]), tzinfo=UTC)
        moment = datetime.fromisoformat(text.upper().removesuffix(" UTC"))
    except ValueError:
        raise ValueError(f"{text!r:.50} is no date, or could be two: write 2026-01-31") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
