"""Finds the line of the user's own code at which a task waits or an error was raised."""

from __future__ import annotations

import functools
import linecache
import site
import sysconfig
from collections.abc import Iterable
from pathlib import PurePath
from types import FrameType
from typing import NamedTuple

from ..waitgraph import LIBRARY_PREFIXES, Line

_FRAMEWORKS = (*LIBRARY_PREFIXES, "_pytest.")
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))


class Location(NamedTuple):
    source: str = ""
    place: str = ""
    """`file:line`, followed by the place in a library if the line has called one."""
    function: str = ""
    """The name of the outermost function."""


def locate(lines: Iterable[Line]) -> Location:
    """Describe the innermost line of the user's code. `lines` begins with the outermost frame."""
    shown = [line for line in lines if not is_framework(line[0])]
    if not shown:
        return Location()
    own = [line for line in shown if not _is_installed(line[0].f_code.co_filename)] or shown
    frame, number = own[-1]
    place = _place(*own[-1])
    if own[-1] is not shown[-1]:
        place += f" (in {_place(*shown[-1])})"
    source = linecache.getline(frame.f_code.co_filename, number).strip()
    return Location(source, place, own[0][0].f_code.co_name)


def is_framework(frame: FrameType) -> bool:
    return bool(frame.f_globals.get("__name__", "").startswith(_FRAMEWORKS))


def _place(frame: FrameType, number: int) -> str:
    file = frame.f_code.co_filename
    package = frame.f_globals.get("__package__") if _is_installed(file) else None
    return f"{package.partition('.')[0] + '/' if package else ''}{PurePath(file).name}:{number}"


@functools.lru_cache(maxsize=4096)
def _is_installed(file: str) -> bool:
    return any(map(PurePath(file).is_relative_to, _INSTALLED))
