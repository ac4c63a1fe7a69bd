"""Recognises credentials by their form or by their field's name, without knowing their values."""

from __future__ import annotations

import re
from functools import lru_cache

from supervisors.utils import MASK, mask_url_credentials

from .embedded_fields import replace_fields

MAX_JSON_NESTING = 8
"""How many levels of JSON text inside JSON text are read."""

_SECRET_NAME = re.compile(
    r"(api_?key|secret(_?(access_?)?key)?|private_?key|passw(or)?d(_?confirmation)?|passphrase"
    r"|(^|_)pwd|authorization|cookie|credentials?"
    r"|(^|(access|api|auth|bearer|refresh|id|session)_?)token)$"
)
# Every name that `_SECRET_NAME` matches ends in one of these words. Punctuation must follow the
# word, so that ordinary prose does not match.
_END_OF_A_SECRET_NAME = re.compile(
    r"(?:key|secret|passw(?:or)?d|confirmation|passphrase|pwd|authorization|cookie|credentials?"
    r"""|token)["'=:\\]"""
)
# JSON's escapes can hide a name, or the punctuation of a URL.
_ESCAPED_ASCII = re.compile(r"\\(?:/|u00[2-7])")
# Each alternative begins with a literal, which lets the search skip most of a text.
_WELL_KNOWN_TOKEN = re.compile(
    r"sk-(?<![a-zA-Z0-9]sk-)[\w-]{20,}|gh[pousr]_\w{30,}|github_pat_\w{30,}|xox[abps]-[\w-]{20,}"
    r"|AKIA[0-9A-Z]{16}|AIza[\w-]{35}|hf_[a-zA-Z]{30,}|Bearer [\w.~+/=-]{16,}"
)


def mask_credentials(text: str, field: str = "", nesting: int = 0) -> str:
    """Mask the secret fields of any JSON in the text, URL credentials and well-known tokens."""
    if is_secret_name(field):
        return MASK
    if has_quotes(text) and nesting < MAX_JSON_NESTING and may_have_secret_fields(text):
        text = replace_fields(
            text,
            field,
            lambda name, string: mask_credentials(string, name, nesting + 1),
            is_secret_name,
        )
    return mask_by_form(text)


def mask_by_form(text: str) -> str:
    """Mask URL credentials and well-known tokens."""
    return _WELL_KNOWN_TOKEN.sub(MASK, mask_url_credentials(text))


def has_quotes(text: str) -> bool:
    return '"' in text or "'" in text


def may_have_secret_fields(text: str) -> bool:
    """A fast test that lets most texts skip the slower scan for fields."""
    if "\\" in text and (_ESCAPED_ASCII.search(text) or ("://" in text and "@" in text)):
        return True
    return _END_OF_A_SECRET_NAME.search(text.lower()) is not None


@lru_cache(maxsize=4096)
def _is_secret_ending(ending: str) -> bool:
    return bool(_SECRET_NAME.search(ending.lower().replace("-", "_")))


def is_secret_name(field: str) -> bool:
    return _is_secret_ending(field[-40:])
