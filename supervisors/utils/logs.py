"""Loggers whose records cannot forge a line of the log, control a terminal, or show a credential.

Errors, ids and names often contain text from a user or a model. A filter on the logger cleans every
record, so the code that logs does not have to.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from functools import partial
from traceback import TracebackException

from .urls import mask_url_credentials

MULTILINE = {"is_multiline": True}
"""Pass this as `extra` for a message of our own that has several lines, such as a table."""

_CONTINUATION = "\n  | "


def safe_logger(name: str, mask: Callable[[str], str] = mask_url_credentials) -> logging.Logger:
    """Return the logger with this name, with a filter that applies `mask` and then escapes."""
    logger = logging.getLogger(name)
    logger.addFilter(partial(_clean_record, mask))
    return logger


def escape_controls(text: str) -> str:
    """Write each control character, including a line end, as Python would write it in a string."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _clean_record(mask: Callable[[str], str], record: logging.LogRecord) -> bool:
    """Clean the record. A safe one is unchanged, because error trackers group by its `msg`."""
    try:
        message = record.getMessage()
    except Exception as error:  # Logging must not raise, even if the `__str__` of an argument does.
        message = f"{record.msg} (its arguments raised {type(error).__name__})"
        record.msg, record.args = message, ()
    if getattr(record, "is_multiline", False):
        cleaned = _escape_lines(mask(message).rstrip("\n"), _CONTINUATION)
    else:
        cleaned = escape_controls(mask(message))
    if cleaned != message:
        record.msg, record.args = cleaned, ()
    if record.exc_info and record.exc_info[1] is not None:
        _clean_traceback(mask, record, record.exc_info[1])
    return True


def _clean_traceback(
    mask: Callable[[str], str], record: logging.LogRecord, error: BaseException
) -> None:
    """Formatters print a record's `exc_text`, if it has one, in place of its `exc_info`."""
    report = TracebackException.from_exception(error, compact=True)
    original = "".join(report.format()).removesuffix("\n")
    _mark_continuation_lines(report)
    marked = "".join(report.format()).removesuffix("\n")
    cleaned = _escape_lines(mask(marked), "\n")
    if cleaned != original:
        record.exc_text = cleaned
    if cleaned != marked:
        record.exc_info = None  # Some handlers format it themselves, and would show the original.


def _mark_continuation_lines(report: TracebackException) -> None:
    """Make each further line of an error's text or notes begin with a bar."""

    def marked(original: Callable[..., Iterator[str]], **options: object) -> Iterator[str]:
        yield "".join(original(**options)).removesuffix("\n").replace("\n", _CONTINUATION) + "\n"

    reports = [report]
    for each in reports:
        vars(each)["format_exception_only"] = partial(marked, each.format_exception_only)
        reports += filter(None, (each.__cause__, each.__context__, *(each.exceptions or ())))


def _escape_lines(text: str, line_end: str) -> str:
    return line_end.join(map(escape_controls, text.split("\n")))
