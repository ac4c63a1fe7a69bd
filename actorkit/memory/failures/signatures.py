"""What failures have in common, once ids and numbers are taken out."""

import re

from ...trace import Fields

_LONGEST = 200
_PARTICULARS = re.compile(
    r"""(?P<status>\b(?:HTTP(?:[ ]Error)?|status|code|error)[:=]?[ ]'?[1-5]\d\d\b)
    |(?<!\w)'[^'\n]*'|"[^"\n]*"|https?://\S+|[\w.+-]+@[\w.-]+
    |(?<![\w-])(?=[\w-]*\d)[\w-]+(?:[.,:]\d+)*|\b[a-f]{8,}\b""",
    re.VERBOSE | re.IGNORECASE,
)


def signature_of(place: str, error: str) -> str:
    """An error's type and an HTTP status stay, since they tell failures apart."""
    kind, colon, text = error.partition("\n")[0][: 5 * _LONGEST].partition(": ")
    text = _PARTICULARS.sub(lambda match: match["status"] or "#", text)
    return f"{place}: {kind}{colon}{text}"[:_LONGEST]


def signature_in(span: Fields) -> str:
    """An actor goes by its handler, since the members of a family fail alike."""
    place = span.get("name") or span["kind"]
    return signature_of(place, span.get("error") or "it did not end in time")
