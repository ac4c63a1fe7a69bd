"""Computes the signature of a failure, which is equal for all occurrences of the same problem.

A signature is the place of the failure and the error's text, without ids, numbers, addresses and
quoted values.
"""

import re

from ...trace import SpanFields

_MAX_LENGTH = 200
_VARIABLE_PARTS = re.compile(
    r"""(?P<status>\b(?:HTTP(?:[ ]Error)?|status|code|error)[:=]?[ ]'?[1-5]\d\d\b)
    |(?<!\w)'[^'\n]*'|"[^"\n]*"|https?://\S+|[\w.+-]+@[\w.-]+
    |(?<![\w-])(?=[\w-]*\d)[\w-]+(?:[.,:]\d+)*|\b[a-f]{8,}\b""",
    re.VERBOSE | re.IGNORECASE,
)


def signature_of(place: str, error: str) -> str:
    """The error's type and an HTTP status are kept, because they distinguish problems."""
    kind, colon, text = error.partition("\n")[0][: 5 * _MAX_LENGTH].partition(": ")
    text = _VARIABLE_PARTS.sub(lambda match: match["status"] or "#", text)
    return f"{place}: {kind}{colon}{text}"[:_MAX_LENGTH]


def signature_in(span: SpanFields) -> str:
    """The place is the handler and not the actor, because the members of a family fail alike."""
    place = span.get("name") or span["kind"]
    return signature_of(place, span.get("error") or "it did not end in time")
