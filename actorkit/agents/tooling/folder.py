"""The files of a workspace. These functions block, and no path that they take leads outside."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from ..errors import ToolError
from ..messages import sendable, start_of, tokens_in

RESULTS = "results"

_RESULTS_KEPT = 1000
_LARGEST_FILE = 16_000_000
# A longer line counts as several, so that a megabyte of JSON can be read by range too.
_LONGEST_LINE = 1000


class Folder:
    def __init__(self, root: Path) -> None:
        self._root = root

    def list(self, path: str, tokens: int) -> str:
        sizes = (f"{self._name(each)} ({each.stat().st_size} bytes)" for each in self._files(path))
        return _page(sizes, tokens, "There are more: name a folder.") or "There are no files."

    def grep(self, text: str, path: str, tokens: int) -> str:
        wanted = [each.strip().casefold() for each in text.split("|") if each.strip()]
        if not wanted:
            raise ToolError("Give some text to look for.")
        found = (
            f"{self._name(file)}:{number}: {line}"
            for file in self._files(path)
            if _is_text(file)
            for number, line in _lines(file, wanted)
        )
        return _page(found, tokens, "There are more: narrow the search.") or "Nothing was found."

    def read(self, path: str, start: int, lines: int, tokens: int) -> str:
        if not (file := self._inside(path)).is_file():
            raise ToolError(f"There is no file {path!r}.")
        if not _is_text(file):
            raise ToolError(f"{path!r} is not UTF-8 text.")
        if start < 1 or lines < 1:
            raise ToolError("start and lines count from 1.")
        page: list[str] = []
        for number, line in _lines(file):
            if number >= start:
                tokens -= tokens_in(line) + 3
                if page and (tokens < 0 or len(page) == lines):
                    return "\n".join([*page, f"[It goes on at line {number}.]"])
                page.append(f"{number}: {line}")
        return "\n".join(page) or f"The file ends before line {start}."

    def write(self, path: str, text: str, append: bool) -> str:
        file = self._inside(path)
        if file == self._root.resolve() or (file.exists() and not file.is_file()):
            raise ToolError(f"{path!r} is not a file.")
        earlier = file.stat().st_size if append and file.exists() else 0
        if earlier + len(data := sendable(text).encode()) > _LARGEST_FILE:
            raise ToolError(f"A file holds at most {_LARGEST_FILE:,} bytes.")
        _replace(file, file.read_bytes() + data if earlier else data)
        return f"Wrote {len(data)} bytes to {self._name(file)}."

    def keep_result(self, path: str, text: str) -> None:
        _replace(file := self._inside(path), text.encode())
        ages = {}
        for other in file.parent.glob("result-*.txt"):
            try:
                ages[other] = other.lstat().st_mtime
            except FileNotFoundError:
                pass  # Another agent has just removed it.
        for old in sorted(ages, key=ages.__getitem__)[:-_RESULTS_KEPT]:
            old.unlink(missing_ok=True)

    def _inside(self, path: str) -> Path:
        root = self._root.resolve()
        try:
            place = (root / path).resolve()
        except (ValueError, OSError, RuntimeError):
            raise ToolError(f"{path!r} is not a valid path.") from None
        # With a loop of links in it, `resolve` may give up part of the way.
        is_resolved = not any(each.is_symlink() for each in (place, *place.parents))
        if not (place.is_relative_to(root) and is_resolved):
            raise ToolError(f"{path!r} is outside the workspace.")
        return place

    def _files(self, path: str) -> Iterator[Path]:
        """Links, hidden files and anything but plain files are passed over."""
        top = self._inside(path)
        if top.is_file():
            yield top
        elif not top.is_dir() and top != self._root.resolve():
            raise ToolError(f"There is no file or folder {path!r}.")
        for folder, folders, names in os.walk(top):
            folders[:] = sorted(each for each in folders if not each.startswith("."))
            files = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
            yield from (file for file in files if file.is_file() and not file.is_symlink())

    def _name(self, file: Path) -> str:
        return file.relative_to(self._root.resolve()).as_posix()


def _replace(file: Path, data: bytes) -> None:
    """Whole or not at all. It also leaves alone whatever a hard link shares the file with."""
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".{uuid.uuid4().hex}")
    try:
        draft.write_bytes(data)
        if file.exists():
            draft.chmod(file.stat().st_mode & 0o777)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def _is_text(file: Path) -> bool:
    try:
        with file.open("rb") as opened:
            return b"\0" not in opened.read(4096)
    except OSError:
        return False


def _lines(file: Path, holding: list[str] | None = None) -> Iterator[tuple[int, str]]:
    with file.open(encoding="utf-8-sig", errors="replace") as opened:
        before = ""
        for number, line in enumerate(iter(partial(opened.readline, _LONGEST_LINE), ""), 1):
            # A match may begin in the piece before, if that was only a part of this line.
            folded = line.casefold()
            if holding is None or any(
                text in before[max(len(before) - len(text) + 1, 0) :] + folded for text in holding
            ):
                yield number, line.removesuffix("\n")
            before = "" if line.endswith("\n") else folded


def _page(lines: Iterable[str], tokens: int, more: str) -> str:
    page: list[str] = []
    for line in lines:
        if tokens_in(line) + 1 > tokens:
            return "\n".join([*(page or [start_of(line, tokens)]), f"[{more}]"])
        tokens -= tokens_in(line) + 1
        page.append(line)
    return "\n".join(page)
