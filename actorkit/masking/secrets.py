"""Keeping a lent value out of the errors that leave its block."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from supervisors.utils import MASK

from ..base import linked_errors
from ..values import field_names, is_record

# A shorter value is masked only as a whole word, or it would garble ordinary text.
_DISTINCTIVE = 8


class Scrubber:
    """Masks the text in some values wherever an error, or one that it carries, would show it."""

    def __init__(self, values: tuple[object, ...]) -> None:
        spellings = sorted(set(_spellings(values)), key=len, reverse=True)
        alternatives = "|".join(
            re.escape(text) if len(text) >= _DISTINCTIVE else rf"(?<!\w){re.escape(text)}(?!\w)"
            for text in spellings
        )
        self._pattern = re.compile(alternatives) if spellings else None
        # Stored data is refused, not masked, so only what cannot be there by chance counts: less
        # of a lent record, whose other fields may be ordinary words.
        whole = [value for value in values if isinstance(value, str) and len(value) >= _DISTINCTIVE]
        parts = [text for text in spellings if len(text) >= 2 * _DISTINCTIVE]
        self._as_json = {json.dumps(text)[1:-1] for text in whole + parts}

    def finds_in(self, json_text: str) -> bool:
        return any(secret in json_text for secret in self._as_json)

    def mask(self, text: str) -> str:
        return text if self._pattern is None else self._pattern.sub(MASK, text)

    def __call__(self, error: BaseException) -> None:
        if self._pattern is None:
            return
        for each in linked_errors(error):
            if each is error or isinstance(each, Exception):
                _scrub_one(each, self._pattern)


def credentials_in(headers: Mapping[str, str]) -> list[str]:
    """Without a scheme such as "Bearer", which a server's error may leave out."""
    return [value.rpartition(" ")[2] for value in headers.values()]


def json_spellings(text: str) -> set[str]:
    """How the text is written inside a JSON string, with and without escapes for non-ASCII."""
    return {json.dumps(text, ensure_ascii=escaped)[1:-1] for escaped in (True, False)}


def _spellings(value: object) -> Iterator[str]:
    if isinstance(value, bytes):
        value = value.decode("latin-1")
    if isinstance(value, str) and value:
        yield from (value, repr(value)[1:-1], quote(value, safe=""), quote_plus(value))
        yield from json_spellings(value)
    elif isinstance(value, dict | tuple | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _spellings(part)
    elif is_record(type(value)):
        yield from _spellings([getattr(value, name, None) for name in field_names(type(value))])


def _masked(value: Any, pattern: re.Pattern[str], depth: int = 5) -> Any:
    if type(value) is str:
        return pattern.sub(MASK, value)
    if type(value) is bytes:
        return pattern.sub(MASK, value.decode("latin-1")).encode("latin-1")
    if depth and type(value) in (tuple, list):
        return type(value)(_masked(part, pattern, depth - 1) for part in value)
    if depth and type(value) is dict:
        return {key: _masked(part, pattern, depth - 1) for key, part in value.items()}
    return value


def _scrub_one(error: BaseException, pattern: re.Pattern[str]) -> None:
    object.__setattr__(error, "args", _masked(error.args, pattern))
    vars(error).update(_masked(vars(error), pattern))
    for field in ("strerror", "filename", "filename2") if isinstance(error, OSError) else ():
        if getattr(error, field) is not None:
            setattr(error, field, _masked(getattr(error, field), pattern))
    if pattern.search(str(error)) or pattern.search(repr(error)):
        _fix_text(error, pattern.sub(MASK, str(error)))


def _fix_text(error: BaseException, text: str) -> None:
    """The text comes from some other object, such as a request: give the error one of its own."""
    kind = type(error)
    object.__setattr__(error, "args", (text,))
    if str(error) == text:
        return
    members = {"__slots__": (), "__module__": kind.__module__, "__qualname__": kind.__qualname__}
    texts = {"__str__": lambda self: text, "__repr__": lambda self: f"{kind.__name__}({text!r})"}
    try:
        object.__setattr__(error, "__class__", type(kind.__name__, (kind,), members | texts))
    except TypeError:
        pass  # A built-in error, whose text comes from the arguments that were just replaced.


def secrets_of(url: str, options: Mapping[str, Any]) -> tuple[str, ...]:
    """Those in a server's URL and in its client's options. A user without a password is a token."""
    user, colon, password = url.partition("://")[2].rpartition("@")[0].partition(":")
    found: list[Any] = [password if colon or url.startswith("postgres") else user]
    found += re.findall(r"password=([^&]*)", url)
    found += (options.get(name) for name in ("password", "token", "nkeys_seed_str"))
    return tuple(each for it in found if it and isinstance(it, str) for each in (it, unquote(it)))
