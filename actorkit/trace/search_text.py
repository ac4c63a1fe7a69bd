"""Defines what text a search finds in a span, for both the index and the search itself."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator

from ..codec import Json
from .spans import SpanFields
from .values import SUMMARY, untagged

PATH_FIELDS = ("path", "to")
VALUE_FIELDS = ("input", "output")
_TEXT_FIELDS = ("name", "error", "text", "reason", "session", *PATH_FIELDS)

# Only ASCII punctuation and white space separate words. JSON escapes no other character once
# `_as_text` has written it, so each word of a text is a part of a word of that text's JSON.
_SEPARATORS = bytes(it if it > 127 or chr(it).isalnum() else ord(" ") for it in range(256))
# These are spelled differently in stored JSON and in the text that people see.
_JSON_SYNTAX = re.compile(r'[\x00-\x1f"\\]|[,:] ?|[][{}]|^ ')
# So is a number with an exponent: 1e-05 may be stored as 0.00001.
_EXPONENT = re.compile(r"(?<![\w.])[\d.]*e[-+]\d{0,3}(?!\w)")
_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')

Words = dict[bytes, None]
"""A dict has the same order in every process, so the words need no sorting."""

_as_text = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


def distinct_texts(spans: list[SpanFields]) -> dict[str, set[str]]:
    """Return the values of each searchable field that holds text. Most spans repeat them."""
    present = set[str]().union(*spans)
    return {
        name: {span[name] for span in spans if name in span} if name in present else set()
        for name in _TEXT_FIELDS
    }


def inputs_and_outputs(spans: list[SpanFields]) -> list[Json]:
    """A long value has only its summary here."""
    values = [span[name] for name in VALUE_FIELDS for span in spans if name in span]
    return [it[SUMMARY] if type(it) is dict and SUMMARY in it else it for it in values]


def folded(value: Json) -> str:
    """Return the value's JSON text without differences of letter case."""
    return _as_text(value).casefold()


def folded_record(data: str) -> str:
    """Like `folded`, for a value that is already JSON text."""
    return folded(json.loads(data)) if "\\u" in data else data.casefold()


def words_in(text: str) -> list[bytes]:
    return text.encode(errors="surrogatepass").translate(_SEPARATORS).split()


def words_of_json(text: str) -> Words:
    """Return the words of JSON text, or of a piece of it that cuts no string in two."""
    if "\\u" in text:
        text = _JSON_STRING.sub(lambda string: _as_text(json.loads(string[0])), text)
    return dict.fromkeys(words_in(text.casefold()))


def joined(words: Iterable[bytes]) -> str:
    return b" ".join(words).decode(errors="surrogatepass")


class Phrase:
    """A text to search for, in any letter case."""

    def __init__(self, text: str) -> None:
        self._text = text.casefold()
        stored = _EXPONENT.sub("\n", self._text)
        self._words = joined(words_in(stored)).split(" ")
        self._pieces = _JSON_SYNTAX.split(stored)

    def may_be_among(self, words: str) -> bool:
        """Whether a text that consists of these words could contain the phrase."""
        return all(word in words for word in self._words)

    def may_be_in_record(self, data: str) -> bool:
        """A quick test of JSON text. If it returns False, `is_in` is False for all its parts."""
        text = folded_record(data)
        return all(piece in text for piece in self._pieces)

    def is_in_span(self, span: SpanFields) -> bool:
        values = [span[name] for name in _TEXT_FIELDS if name in span] + inputs_and_outputs([span])
        text = folded(values)
        return all(piece in text for piece in self._pieces) and any(map(self.is_in, values))

    def is_in(self, value: Json) -> bool:
        """Whether the phrase is in a text inside the value, or in the value as it is displayed."""
        if isinstance(value := untagged(value), str):
            return self._text in value.casefold()
        return self._text in folded(value) or any(
            self._text in text.casefold() for text in _texts_in(value)
        )


def _texts_in(value: Json) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from _texts_in(item)
