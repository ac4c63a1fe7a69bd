"""Finds the strings of the JSON inside a text, with their field names, and replaces them.

An agent's tool results and a model's arguments are JSON as text. That text is also quoted in
prompts and errors, truncated, and read in pages, so a JSON parser would refuse most copies of it.
This scanner accepts any fragment, and Python's notation too. It reads each character once, and
leaves everything that it does not replace exactly as it was.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from ..values import CONVERSION_COST, count_work

_START = re.compile(
    r"""[{\[(] (?=[\s{\[(]{0,40}+["'])            # A bracket before a string.
      | (["']) [\w .$-]{1,100}+ \1 (?=\s{0,9}:)   # A quoted name before a colon.
      | \b\w{1,100}+ = (?=b?["'])                 # A keyword argument.
    """,
    re.VERBOSE,
)
# A string ends at the end of its line if it has no closing quote, because the text was cut there.
_TOKEN = re.compile(
    r"""[\s,]*+(?:
        b?(?P<quote>["']) (?P<body>(?:(?!(?P=quote))[^\\\n][^"'\\\n]*+|\\.?)*+) (?P=quote)?
            (?P<colon>\s{0,9}:)?
      | (?P<open>[\w.]*+[{\[(])
      | (?P<close>[}\])])
      | (?P<word>[\w.+*-]++) (?P<equals>[=:])?
      | <[^<>\n]{0,200}>
    )""",
    re.VERBOSE,
)
_END_OF_PAIR = re.compile(r"\s{0,40}[\])]")


@dataclass(slots=True)
class _Container:
    field: str
    """The name of the nearest field that holds the container."""
    key: str | None = None
    """The name that was read last, if its value has not been read yet."""
    first_item: str | None = None
    items: int = 0


def replace_fields(
    text: str, field: str, replace: Callable[[str, str], str], is_secret: Callable[[str], bool]
) -> str:
    """Return the text with `replace(name, string)` in place of each string of its JSON.

    The name is that of the nearest field, or `field` if there is none, or empty for a key. Inside a
    field for which `is_secret` is true, every string gets that field's name.
    """
    pieces, copied, position = [], 0, 0
    while start := _START.search(text, position):
        position, stack = start.start(), [_Container(field)]
        while token := _TOKEN.match(text, position):
            count_work(CONVERSION_COST)
            position, inner = token.end(), stack[-1]
            name = inner.field if inner.key is None or is_secret(inner.field) else inner.key
            inner.key = None
            if token["quote"]:
                value, encode = _decoded(token)
                if token["colon"]:
                    name, inner.key = "", value
                elif inner.items == 0:
                    inner.first_item = value
                elif inner.items == 1 and inner.first_item and is_secret(inner.first_item):
                    # This may be a pair of a name and its value, as in a list of headers.
                    name = inner.first_item if _END_OF_PAIR.match(text, position) else name
                if (replacement := replace(name, value)) != value:
                    pieces += [text[copied : token.start("body")], encode(replacement)]
                    copied = token.end("body")
            elif token["open"]:
                stack.append(_Container(name))
            elif token["close"] and len(stack) > 1:
                stack.pop()
            elif token["equals"]:
                inner.key = token["word"]
            inner.items += 1
            if len(stack) == 1 and stack[0].key is None:
                break
        position = max(position, start.end())
    return "".join([*pieces, text[copied:]]) if pieces else text


def _decoded(token: re.Match[str]) -> tuple[str, Callable[[str], str]]:
    """Return the value of a string, and a function that writes a value in the same notation."""
    body = token["body"]
    if "\\" not in body:
        return body, _escaped if token["quote"] == '"' else str
    with suppress(ValueError):
        return json.loads(f'"{body}"', strict=False), _escaped
    return body, str


def _escaped(value: str) -> str:
    return json.dumps(value, ensure_ascii=False)[1:-1]
