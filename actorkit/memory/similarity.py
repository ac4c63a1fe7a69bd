"""Whether two notes say the same, or contradict each other, as far as their words tell.

Embeddings cannot tell: "always retry" and "never retry" are nearer than most paraphrases.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cache
from typing import Literal

from .notes import Note
from .search.words import FILLERS, terms_of

Relation = Literal["same", "opposed", "differs"]

_EMPHASIS = "always please should must just really very ever need"
_DENIAL = "not no never avoid without"
_ARTICLES = frozenset(("a", "an", "the", "do", "does", "also"))
_FIGURE = re.compile(r"-?\d+(?:[.,:]\d+)*|[<>=+#%$€£]")
_DENIED_IN_CHINESE = re.compile("不要|不能|不|(?<![特区分识类级个性告差])别|勿|没有|禁止")
# What is more than a word with its punctuation, such as code, must agree to the letter.
_WORD = re.compile(r"""["'(“]?([^\W\d_]+(?:['\u2019][^\W\d_]+)?)?[)"'”.,;:!?]*""")
_CHINESE_PUNCTUATION = re.compile("[\u3001\u3002\uff01\uff0c\uff1a\uff1b\uff1f]")
_SAME_SUBJECT = 0.6


@cache
def _terms(words: str) -> frozenset[str]:
    return frozenset(terms_of(words))


class Gist:
    def __init__(self, text: str) -> None:
        terms = terms_of(_DENIED_IN_CHINESE.sub("", text))
        slight = _terms(_EMPHASIS) | _ARTICLES
        self.figures = _FIGURE.findall(text)
        self.words = [term for term in terms_of(text) if term not in slight]
        parts = _CHINESE_PUNCTUATION.sub(" ", text).split()
        self.signs = [it.rstrip(".,;:!?") or it for it in parts if not _WORD.fullmatch(it)]
        self.denials = sum(map(_terms(_DENIAL).__contains__, terms))
        self.denials += len(_DENIED_IN_CHINESE.findall(text))
        unimportant = FILLERS | _terms(_DENIAL)
        self.subject = {it for it in terms if it not in unimportant | slight and not it.isdigit()}


def compare(one: Note, other: Note) -> tuple[Relation | None, float]:
    """With how much of their subjects they share. Only lessons contradict each other."""
    if one.kind != other.kind or (one.kind == "note" and one.source != other.source):
        return None, 0
    titles = Gist(one.title), Gist(other.title)
    this, that = Gist(one.text), Gist(other.text)
    has_one_title = not (one.title and other.title) or _says_the_same(*titles)
    if has_one_title and _says_the_same(this, that) and (this.words or one.text == other.text):
        return "same", 1
    shared = _overlap(this.subject, that.subject)
    is_one_matter = has_one_title or _overlap(*(it.subject for it in titles)) >= _SAME_SUBJECT
    if one.kind != "lesson" or not is_one_matter or shared < _SAME_SUBJECT:
        return None, shared
    if this.denials % 2 != that.denials % 2:
        return ("opposed" if this.subject == that.subject else "differs"), shared
    if this.figures and that.figures and this.figures != that.figures:
        return ("opposed" if this.subject == that.subject else "differs"), shared
    is_replaced = this.subject - that.subject and that.subject - this.subject
    is_turned = this.subject == that.subject and _order_of(this) != _order_of(that)
    has_other_signs = this.subject == that.subject and this.signs != that.signs
    return ("differs" if is_replaced or is_turned or has_other_signs else None), shared


def _says_the_same(this: Gist, that: Gist) -> bool:
    """One more word may change everything, so only wording, emphasis and endings may differ."""
    return (this.words, this.signs) == (that.words, that.signs)


def _overlap(one: set[str], other: set[str]) -> float:
    return 2 * len(one & other) / (len(one) + len(other)) if one or other else 0


def _order_of(gist: Gist) -> list[str]:
    return [word for word in gist.words if word in gist.subject]


def contradicted(note: Note, others: Iterable[Note], *, surely: bool) -> list[Note]:
    """Those on the very same subject; or else, unless it must be sure, the one that is nearest."""
    found = [(*compare(note, other), other) for other in others]
    if (opposed := [other for relation, _, other in found if relation == "opposed"]) or surely:
        return opposed
    shares = [(shared, other) for relation, shared, other in found if relation == "differs"]
    nearest = [other for shared, other in shares if shared == max(each for each, _ in shares)]
    return nearest if len(nearest) == 1 else []
