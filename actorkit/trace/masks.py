"""Masking secrets in what the trace stores."""

from __future__ import annotations

import os
import re
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial

from supervisors.utils import MASK

from ..base import Loop
from ..codec import TAG, TAGGED_VALUE, Json, fast_dumps
from ..core import logger
from ..masking import (
    MAX_JSON_NESTING,
    Scrubber,
    has_quotes,
    is_secret_name,
    json_spellings,
    mask_by_form,
    may_have_secret_fields,
    replace_fields,
)
from ..tracing import Redact

_SECRET_VARIABLE = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD)$")
_BASE64 = re.compile(r"[A-Za-z0-9+/]{11,}={0,2}")
_BASE64_STRING = re.compile(r'"[A-Za-z0-9+/]{11,}+"')
_MIN_KEY_LENGTH = 8
"""A shorter key is not masked, because it could be an ordinary word."""
_SHORTEST_IN_ENVIRONMENT = 12
_MAX_SECRETS = 1000
# Every text is searched for each of the values that were seen in secret fields, so few are kept.
_MAX_SEEN = 64
_LENGTHS_OF_SEEN = range(6, 4096)
_SHORTEST_SEEN_WORD = 12


class Masks:
    """Masks the texts of one system's trace, and then applies the user's `redact` to them."""

    def __init__(self, loop: Loop, redact: Redact | None) -> None:
        self._loop, self._redact = loop, redact
        self._secrets: dict[str, None] = {}
        self._scrubber = Scrubber(())
        self._seen: dict[str, None] = {}
        """The latest values of secret fields, which a model or an error may repeat anywhere."""
        self._has_failed = False
        variables = (it for name, it in os.environ.items() if _SECRET_VARIABLE.search(name.upper()))
        self.hide(it for it in variables if len(it) >= _SHORTEST_IN_ENVIRONMENT)

    def hide(self, secrets: Iterable[str]) -> None:
        if new := [it for it in secrets if it not in self._secrets and len(it) >= _MIN_KEY_LENGTH]:
            self._secrets = dict.fromkeys([*self._secrets, *new][-_MAX_SECRETS:])
            self._scrubber = Scrubber(tuple(self._secrets))

    def text(self, field: str, text: str, nesting: int = 0) -> str:
        """`nesting` is how many levels of JSON text surround this text."""
        if is_secret_name(field):
            self._remember(text)
            return MASK
        if has_quotes(text) and nesting < MAX_JSON_NESTING and self._must_scan(text):
            replace = partial(self.text, nesting=nesting + 1)
            text = replace_fields(text, field, replace, is_secret_name)
        # The key of a dict has no field. Skip keys, because a replay needs them unchanged.
        if self._seen and field:
            text = self._without_seen(text)
        text = mask_by_form(self._scrubbed(text))
        # Bytes are stored as base64, so look for secrets in the decoded bytes too.
        if (self._secrets or self._loop.scrubbers) and _BASE64.fullmatch(text):
            with suppress(ValueError):
                masked = self._scrubbed(raw := b64decode(text).decode("latin-1"))
                text = text if masked == raw else b64encode(masked.encode("latin-1")).decode()
        return text if self._redact is None else self._redacted(self._redact, field, text)

    def json(self, field: str, data: Json) -> Json:
        """Mask each text in the data, under the name of the nearest field that contains it."""
        if type(data) is str:
            return self.text(field, data)
        if type(data) is list:
            if is_pair_of_texts(data) and is_secret_name(data[0]):
                return [self.text(field, data[0]), MASK]  # A name and its value, as in headers.
            return [self.json(field, item) for item in data]
        if type(data) is not dict:
            return data
        return {
            key: item if inner is None else self.json(inner, item)
            for key, inner, item in self.entries(field, data.items(), is_tagged=TAG in data)
        }

    def entries(
        self, field: str, items: Iterable[tuple[str, Json]], *, is_tagged: bool
    ) -> Iterator[tuple[str, str | None, Json]]:
        """Yield each masked key of a dict, the field under which to mask its item, and the item.

        The field is None for a type's tag, which is never masked.
        """
        is_secret = is_secret_name(field)
        for key, item in items:
            if not is_tagged:  # The keys of a plain dict may be user data, so mask them too.
                yield self.text("", key), field if is_secret else key, item
            elif key == TAG:
                yield key, None, item
            else:
                yield key, field if is_secret or key == TAGGED_VALUE else key, item

    def json_and_text(self, field: str, data: Json, text: str) -> tuple[Json, str]:
        """Mask data whose JSON text is known, and return both. The data may be returned uncopied.

        Most values have no secret. One look at their text shows that, and saves walking them.
        """
        if self._redact is None and not is_secret_name(field) and not self._may_have_secret(text):
            return data, text
        data = self.json(field, data)
        return data, fast_dumps(data)

    def _may_have_secret(self, json_text: str) -> bool:
        """If this is False, `json` would change nothing. Keep it in step with `text` and `json`."""
        # An escape can hide a secret. The rules for "@" and "=" depend on where a text ends.
        if "\\" in json_text or "@" in json_text or "=" in json_text:
            return True
        if may_have_secret_fields(json_text) or mask_by_form(json_text) != json_text:
            return True
        if self._seen and any(map(json_text.__contains__, self._seen)):
            return True
        if not (self._secrets or self._loop.scrubbers):
            return False
        return self._scrubbed(json_text) != json_text or bool(_BASE64_STRING.search(json_text))

    def _must_scan(self, text: str) -> bool:
        return self._redact is not None or may_have_secret_fields(text)

    def _remember(self, secret: str) -> None:
        is_word = len(secret) < _SHORTEST_SEEN_WORD and (secret.isalpha() or secret.isdigit())
        if len(secret) in _LENGTHS_OF_SEEN and not is_word and MASK not in secret:
            for spelling in {secret, *json_spellings(secret)}:
                self._seen.pop(spelling, None)
                self._seen[spelling] = None
            while len(self._seen) > _MAX_SEEN:
                del self._seen[next(iter(self._seen))]

    def _without_seen(self, text: str) -> str:
        # Replace the longest first, because one secret may contain another.
        for secret in sorted(filter(text.__contains__, self._seen), key=len, reverse=True):
            text = text.replace(secret, MASK)
        return text

    def _scrubbed(self, text: str) -> str:
        text = self._scrubber.mask(text)
        for scrubber in self._loop.scrubbers or ():  # Iterating even an empty `WeakSet` is slow.
            text = scrubber.mask(text)
        return text

    def _redacted(self, redact: Redact, field: str, text: str) -> str:
        try:
            if not isinstance(result := redact(field, text), str):
                raise TypeError(f"it must return text, not {type(result).__name__}")
        except Exception:
            if not self._has_failed:
                logger.exception("the trace's redact failed, so the text is masked whole")
            self._has_failed, result = True, MASK
        return result


def is_pair_of_texts(items: list[Json]) -> bool:
    return len(items) == 2 and type(items[0]) is type(items[1]) is str
