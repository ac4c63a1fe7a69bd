"""Lessons as a Markdown file that people edit."""

from __future__ import annotations

import os
import re
from datetime import UTC, datetime
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import attrs
from anyio import to_thread

from .collection import Collection
from .effects import Commit
from .notes import Note
from .search.periods import MONTHS

File = str | os.PathLike[str]

_LARGEST_FILE = 50_000_000
_MOST_PROBLEMS = 20
_UNTITLED = "Lesson"
_FIELDS = ("summary", "tags", "source", "time", "expires", "id")
_HEADING = re.compile(r" {0,3}##(?:[ \t]+(.*?))?(?:[ \t]+#+)?[ \t]*")
_TIGHT_HEADING = re.compile(r"##[^#\s]")
_FIELD = re.compile(r"\s*[-*+]\s+\**(\w+)\**\s*[:\uff1a]\**\s*(.*)")
_FENCE = re.compile(r"\s*(```|~~~)")
# At the start of a line of text, these would mean something else.
_SPECIAL = re.compile(r"^(?=\\*(?: {0,3}#|\s*(?:```|~~~|[-*+]\s)))", re.MULTILINE)
_ESCAPE = re.compile(rf"^\\{_SPECIAL.pattern[1:]}", re.MULTILINE)
_SECTION = re.compile(r" {0,3}#[ \t].*")
_DAY_FIRST = re.compile(
    r"(?P<day>\d\d?)(?:st|nd|rd|th)?\.?[ -](?P<month>[a-z]{3,})\.?,?[ -](?P<year>\d{4})"
)
_MONTH_FIRST = re.compile(
    r"(?P<month>[a-z]{3,})\.? (?P<day>\d\d?)(?:st|nd|rd|th)?,? (?P<year>\d{4})"
)
_YEAR_FIRST = re.compile(r"(?P<year>\d{4})[-/.年](?P<month>\d\d?)[-/.月](?P<day>\d\d?)日?")


async def export(collection: Collection, file: File) -> int:
    lessons = await _lessons_of(collection)
    await to_thread.run_sync(_save, Path(file), list(lessons.values()))
    return len(lessons)


async def take_over(collection: Collection, file: File, prune: bool, commit: Commit) -> int:
    found, known = await to_thread.run_sync(_load, Path(file)), await _lessons_of(collection)
    changed = [edited for it in found if it.id in known and (edited := _edited(known[it.id], it))]
    # So that a file without ids can be imported twice, and counts once.
    unnamed = {(_one_line(it.title), _tidy(it.text)): it for it in known.values()}
    superseded = {_tidy(text) for it in known.values() for text in it.supersedes}
    new, kept = [], {it.id for it in found}
    for lesson in (it for it in found if it.id not in known):
        if lesson.text in superseded:
            continue
        if (old := unnamed.get((lesson.title, lesson.text))) is None:
            new.append(lesson)
        elif old.id not in kept:
            kept.add(old.id)
            changed += filter(None, [_edited(old, lesson)])
    removed = [id for id in known if id not in kept] if prune else []
    await collection.write(
        commit, new=new, changed=changed, removed=removed, result=lambda _: len(found)
    )
    return len(found)


async def _lessons_of(collection: Collection) -> dict[str, Note]:
    return {it.id: it async for page in collection.pages() for it in page if it.kind == "lesson"}


def _edited(old: Note, read: Note) -> Note | None:
    """A file rounds times and tidies white space, which is no edit."""
    [as_written] = _parse(_entry_of(old).split("\n"), [])
    names = ("text", "title", *_FIELDS[:-1])
    changes = {
        it: getattr(read, it) for it in names if getattr(read, it) != getattr(as_written, it)
    }
    if read.time is None:
        changes.pop("time", None)
    if "text" in changes:
        changes.setdefault("summary", "")
    return attrs.evolve(old, **changes) if changes else None


def _save(file: Path, lessons: list[Note]) -> None:
    text = "\n".join(["# Lessons\n", *map(_entry_of, lessons)])
    file.write_text(text, "utf-8", "backslashreplace")


def _entry_of(lesson: Note) -> str:
    fields: dict[str, Any] = {name: getattr(lesson, name) for name in _FIELDS} | {
        "tags": ", ".join(lesson.tags)
    }
    for name in ("time", "expires"):
        if fields[name] is not None:
            fields[name] = datetime.fromtimestamp(fields[name], UTC).isoformat(" ", "seconds")
    lines = [f"- {name}: {_one_line(value)}\n" for name, value in fields.items() if value]
    head, text = (
        f"## {_one_line(lesson.title) or _UNTITLED}\n\n{''.join(lines)}\n",
        _tidy(lesson.text),
    )
    problems: list[tuple[int, str]] = []
    is_plain = [it.text for it in _parse((head + text).split("\n"), problems)] == [text]
    return head + (text if is_plain and not problems else _SPECIAL.sub(r"\\", text)) + "\n"


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _tidy(text: str) -> str:
    return "\n".join(line.rstrip() for line in re.split(r"\r\n?|\n", text)).strip()


def _load(file: Path) -> list[Note]:
    if file.stat().st_size > _LARGEST_FILE:
        raise ValueError(f"{file} is larger than {_LARGEST_FILE:,} bytes")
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
        listed = (f"{file}, line {line}: {text}" for line, text in problems[:_MOST_PROBLEMS])
        raise ValueError("\n".join([*listed, "Nothing was imported."]))
    return lessons


def _parse(lines: list[str], problems: list[tuple[int, str]]) -> list[Note]:
    starts, fence = [], None
    for place, line in enumerate(lines):
        if (mark := _FENCE.match(line)) and (fence is None or mark[1] == fence[1]):
            fence = (place, mark[1]) if fence is None else None
        elif fence is None and _HEADING.fullmatch(line):
            starts.append(place)
        elif fence is None and _SECTION.fullmatch(line):
            lines[place] = ""  # People group their lessons under such headings.
        elif fence is None and _TIGHT_HEADING.match(line):
            problems.append((place + 1, "a heading needs a space after ##"))
    if fence is not None:
        problems.append((fence[0] + 1, "this block of code is never closed"))
    lessons, ids = [], set()
    for start, end in zip(starts, [*starts[1:], len(lines)], strict=False):
        if (lesson := _lesson_in(lines, start, end, problems)) is None:
            continue
        if lesson.id in ids:
            problems.append((start + 1, "an earlier lesson has this id; remove it from a copy"))
        ids |= {lesson.id} - {""}
        lessons.append(lesson)
    return lessons


def _lesson_in(
    lines: list[str], start: int, end: int, problems: list[tuple[int, str]]
) -> Note | None:
    heading = _HEADING.fullmatch(lines[start])
    title = _one_line(heading[1] or "") if heading else ""
    fields: dict[str, Any] = {}
    place = start + 1
    try:
        while place < end:
            field = _FIELD.fullmatch(lines[place])
            if field and (name := field[1].lower()) in _FIELDS and name not in fields:
                fields[name] = _value_of(name, _one_line(field[2]))
            elif field and (get_close_matches(name, _FIELDS) or _FIELD.fullmatch(lines[place - 1])):
                raise ValueError(
                    f"{field[1]!r} is not one of {', '.join(_FIELDS)}, each given once"
                )
            elif lines[place].strip():
                break
            place += 1
        body = _tidy("\n".join(lines[place:end]))
        last = _FIELD.fullmatch(body.rpartition("\n")[2])
        if last and last[1].lower() in _FIELDS:
            place = max(at for at in range(place, end) if lines[at].strip())
            raise ValueError(f"{last[1]} belongs between the heading and the text")
        text, place = _ESCAPE.sub("", body), start
        return Note(text, title="" if title == _UNTITLED else title, **fields)
    except ValueError as error:
        problems.append((place + 1, str(error)))
        return None


def _value_of(name: str, text: str) -> Any:
    if name == "tags":
        return [tag for tag in re.split("[,\uff0c\u3001]", text) if tag.strip()]
    if name in ("time", "expires"):
        return _moment(text) if text and text.lower() != "never" else None
    return text.lower() if name == "id" else text


def _moment(text: str) -> datetime:
    """In UTC, unless it says otherwise."""
    spellings = (each.fullmatch(text.lower()) for each in (_YEAR_FIRST, _DAY_FIRST, _MONTH_FIRST))
    try:
        if date := next(filter(None, spellings), None):
            named = (at for at, it in enumerate(MONTHS, 1) if it.startswith(date["month"]))
            month = int(date["month"]) if date["month"].isdigit() else next(named, 0)
            return datetime(int(date["year"]), month, int(date["day"]), tzinfo=UTC)
        moment = datetime.fromisoformat(text.upper().removesuffix(" UTC"))
    except ValueError:
        raise ValueError(f"{text!r:.50} is no date, or could be two: write 2026-01-31") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
