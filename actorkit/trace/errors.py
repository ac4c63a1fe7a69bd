"""Formats errors and tracebacks for the trace."""

import re
from pathlib import Path
from traceback import StackSummary, TracebackException

import anyio

from ..core import summary

_OUR_MODULES = re.compile(r"^(actorkit|supervisors|mailboxes)(\.[a-z_]+)+\.", re.MULTILINE)
_PACKAGE = Path(__file__).parents[1]
_OWN_FOLDERS = (
    "base",
    "values",
    "codec",
    "masking",
    "waitgraph",
    "core",
    "store",
    "journal",
    "durable",
    "actors",
    "tools",
    "flow",
    "trace",
)
_FRAMEWORK_PATHS = (
    *(str(_PACKAGE / folder) for folder in _OWN_FOLDERS),
    str(_PACKAGE.with_name("supervisors") / "utils"),
    str(Path(anyio.__file__).parent),
)


def error_text(error: BaseException | str) -> str:
    """Describe the error. actorkit's own errors are shown without their internal module paths."""
    return _OUR_MODULES.sub("", error if isinstance(error, str) else summary(error))


def traceback_of(error: BaseException) -> str:
    """Format the traceback without the framework's frames, which every turn and call has."""
    reports = [whole := TracebackException.from_exception(error, lookup_lines=False)]
    for report in reports:
        own = (frame for frame in report.stack if not frame.filename.startswith(_FRAMEWORK_PATHS))
        report.stack = StackSummary(own)
        reports += filter(None, (report.__cause__, report.__context__, *(report.exceptions or ())))
    return error_text("".join(whole.format()))
