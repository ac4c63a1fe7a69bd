"""Removes known secrets, such as the values that a semaphore lends, from errors and text."""

import json
import re
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from supervisors.utils import MASK

from ..base import linked_errors
from ..values import field_names, is_record

# A shorter secret is masked only as a whole word, because it may be part of an ordinary word.
_DISTINCTIVE_LENGTH = 8


class Scrubber:
    """Masks the strings in the given values. Call it to mask an error and its linked errors."""

    def __init__(self, values: tuple[object, ...]) -> None:
        spellings = sorted(set(_spellings(values)), key=len, reverse=True)
        alternatives = "|".join(
            re.escape(text)
            if len(text) >= _DISTINCTIVE_LENGTH
            else rf"(?<!\w){re.escape(text)}(?!\w)"
            for text in spellings
        )
        self._pattern = re.compile(alternatives) if spellings else None
        # Data that contains a secret is refused, not masked, so a match by chance must be unlikely.
        # A string inside a record must be twice as long, because it may be an ordinary word.
        whole = [
            value
            for value in values
            if isinstance(value, str) and len(value) >= _DISTINCTIVE_LENGTH
        ]
        parts = [text for text in spellings if len(text) >= 2 * _DISTINCTIVE_LENGTH]
        self._as_json = {json.dumps(text)[1:-1] for text in whole + parts}
        self.key: Hashable = frozenset(spellings), frozenset(self._as_json)
        """Scrubbers with equal keys behave alike."""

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
    """Return each value without a scheme such as "Bearer", which a server's error may omit."""
    return [value.rpartition(" ")[2] for value in headers.values()]


def json_spellings(text: str) -> set[str]:
    """Return the text as written in a JSON string, with and without escapes for non-ASCII."""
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
        _replace_text(error, pattern.sub(MASK, str(error)))


def _replace_text(error: BaseException, text: str) -> None:
    """Replace the text of an error that builds its text from another object, such as a request."""
    cls = type(error)
    object.__setattr__(error, "args", (text,))
    if str(error) == text:
        return
    members = {"__slots__": (), "__module__": cls.__module__, "__qualname__": cls.__qualname__}
    texts = {"__str__": lambda self: text, "__repr__": lambda self: f"{cls.__name__}({text!r})"}
    # A built-in class refuses this, but its text comes from the arguments that were just replaced.
    with suppress(TypeError):
        object.__setattr__(error, "__class__", type(cls.__name__, (cls,), members | texts))


def secrets_of(url: str, options: Mapping[str, object]) -> tuple[str, ...]:
    """Return the secrets in a server's URL and in its client's options.

    Except in a PostgreSQL URL, a user name without a password is a token.
    """
    user, colon, password = url.partition("://")[2].rpartition("@")[0].partition(":")
    found: list[object] = [password if colon or url.startswith("postgres") else user]
    found += re.findall(r"password=([^&]*)", url)
    found += (options.get(name) for name in ("password", "token", "nkeys_seed_str"))
    return tuple(
        form for text in found if text and isinstance(text, str) for form in (text, unquote(text))
    )
