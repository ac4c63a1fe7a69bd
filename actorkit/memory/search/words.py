"""The terms of a text."""

from __future__ import annotations

import atexit
import re
import sqlite3
import sys
import threading
import unicodedata
from functools import cache, lru_cache

_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003ffff"
# Python's \w leaves out the vowel signs of India's scripts, which would break up their words.
_WORD = re.compile(rf"([{_UNSPACED}]+)|(?:[^\W_{_UNSPACED}]|[\u0900-\u0963\u0981-\u0dff])+")
_NOT = re.compile(r"(?:\b(?:ca|wo))?n['\u2019]t\b|\bcannot\b")
_LONGEST_WORD = 64
_FILLERS = """a about all also am an and any are as at be been but by can could did do does for from
    had has have he her him his how i if in into is it its me my of on or our s she so some t than
    that the their them then there these they this those to too us was we were what when where which
    who whom why will with would you your"""

FILLERS = frozenset(_FILLERS.split())

_stemming = threading.Lock()


def terms_of(text: str) -> tuple[str, ...]:
    """In order. A script without spaces gives each character, and each pair."""
    terms: list[str] = []
    for word in _WORD.finditer(_NOT.sub(" not", unicodedata.normalize("NFKC", text).casefold())):
        if run := word[1]:
            parts = (run[at : at + size] for at in range(len(run)) for size in (1, 2))
            terms += map(sys.intern, list(parts)[:-1])
        else:
            terms.append(_stem(word[0][:_LONGEST_WORD]))
    return tuple(terms)


def telling(terms: tuple[str, ...]) -> list[str]:
    return [term for term in terms if term not in FILLERS]


def asked_for(query: str) -> list[str]:
    """One character of Chinese matches nearly anything, so it counts only where it stands alone."""
    terms = terms_of(query)
    paired = {char for it in terms if len(it) == 2 and _is_unspaced(it) for char in it}
    return list(dict.fromkeys(it for it in telling(terms) or terms if it not in paired))


def _is_unspaced(term: str) -> bool:
    word = _WORD.match(term)
    return word is not None and word[1] is not None


@lru_cache(maxsize=100_000)
def _stem(word: str) -> str:
    """By the Porter stemmer that comes with SQLite, which also takes off accents."""
    if word in FILLERS or word.isdigit():
        return sys.intern(word)
    with _stemming:
        stemmer = _stemmer()
        stemmer.execute("INSERT INTO word VALUES (?)", (word,))
        stems = stemmer.execute("SELECT term FROM stems").fetchall()
        stemmer.rollback()
    is_usable = len(stems) == 1 and stems[0][0] not in FILLERS  # "use" must not become "us".
    return sys.intern(stems[0][0] if is_usable else "use" if stems == [("us",)] else word)


@cache
def _stemmer() -> sqlite3.Connection:
    connection = sqlite3.connect(":memory:", check_same_thread=False)
    connection.executescript(
        "CREATE VIRTUAL TABLE word USING fts5(text, tokenize=porter, content='');"
        "CREATE VIRTUAL TABLE stems USING fts5vocab(word, instance)"
    )
    atexit.register(connection.close)
    return connection
