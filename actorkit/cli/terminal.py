"""Prints text and tables. Control codes are escaped, so stored text cannot control the terminal."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime

import click
from rich.cells import cell_len, set_cell_size

from supervisors.utils import escape_controls

_COLOURS = dict.fromkeys(("crashed", "raised", "failed", "killed"), "red")
_COLOURS |= dict.fromkeys(("running", "restarting", "pending", "starting"), "yellow")
_COLOURS |= dict.fromkeys(("returned", "done"), "green")
_NARROWEST = 30
_UNITS = (("d", 86_400, 172_800), ("h", 3600, 7200), ("min", 60, 120), ("s", 1, 1))
"""Each unit's name, its length in seconds, and the shortest duration for which it is used."""


def echo_line(text: str = "", *, indent: int = 0, colour: str | None = None) -> None:
    click.secho(" " * indent + escape_controls(text), fg=colour)


def echo_lines(text: str, indent: int) -> None:
    for line in text.rstrip().split("\n"):
        echo_line(line, indent=indent)


def heading(text: str) -> None:
    click.echo()
    click.secho(escape_controls(text), bold=True)


def table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table. A title that begins with ">" aligns its column to the right.

    On a terminal, the last column is shortened to fit the width.
    """
    names = [title.lstrip(">") for title in titles]
    lines = [
        names,
        *(["" if it is None else escape_controls(str(it)) for it in row] for row in rows),
    ]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    if sys.stdout.isatty():
        room = shutil.get_terminal_size().columns - sum(widths[:-1]) - 2 * len(widths)
        widths[-1] = min(widths[-1], max(room, _NARROWEST))
    for line in lines:
        cells = [_fitted(*each) for each in zip(line, widths, titles, strict=True)]
        cells[-1] = cells[-1].rstrip()
        click.secho("  ".join(map(_coloured, cells)).rstrip(), bold=line is names or None)


def _fitted(text: str, width: int, title: str) -> str:
    if cell_len(text) > width:
        return set_cell_size(text, width - 1) + "…"
    gap = " " * (width - cell_len(text))
    return gap + text if title.startswith(">") else text + gap


def _coloured(cell: str) -> str:
    colour = _COLOURS.get(cell.strip())
    return cell if colour is None else click.style(cell, fg=colour)


def format_duration(amount: float | None) -> str:
    if amount is None:
        return ""
    unit, size = next((each[:2] for each in _UNITS if amount >= each[2]), ("ms", 1e-3))
    count = amount / size
    return f"{count:.{0 if count >= 100 else 1 if count >= 1 else 2}f} {unit}"


def format_time(time: float | None) -> str:
    return "" if time is None else f"{datetime.fromtimestamp(time):%Y-%m-%d %H:%M:%S}"
