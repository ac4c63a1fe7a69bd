"""Deciding in a replay whether today's value is the recorded one, although the record is masked."""

from __future__ import annotations

import re

from supervisors.utils import MASK

from ..codec import Json

# An agent puts this line before the start of a result that is too long to be shown whole.
_CUT_RESULT = re.compile(r"\[The start of (\d+) characters; [^\n]*\]\n")
# A workspace names the file for such a result by a digest of the text.
_RESULT_FILE = re.compile(r"result-[0-9a-f]{16}\.txt")


def matches(recorded: Json, today: Json) -> bool:
    """`***` matches any text, on either side: today's values are made from masked ones too."""
    if recorded == today:
        return True
    if not (isinstance(recorded, str) and isinstance(today, str)):
        return False
    recorded, today = (_RESULT_FILE.sub("result.txt", it) for it in (recorded, today))
    return _fits(recorded, today) or _fits(today, recorded) or _is_cut_elsewhere(recorded, today)


def _fits(masked: str, text: str) -> bool:
    if MASK not in masked:
        return masked == text
    first, *middle, last = masked.split(MASK)
    pattern = re.escape(first) + "".join(f"(?>.*?{re.escape(part)})" for part in middle)
    return bool(re.fullmatch(f"{pattern}.*{re.escape(last)}", text, re.DOTALL))


def _is_cut_elsewhere(recorded: str, today: str) -> bool:
    """Masking changes the length of a result, so a replay cuts it at another place, or not at all.

    The same length with another cut means that the code has changed, which is a real difference.
    """
    if not (_CUT_RESULT.match(recorded) or _CUT_RESULT.match(today)):
        return False
    (old_length, old), (new_length, new) = map(_length_and_start, (recorded, today))
    return old_length != new_length and (_fits(old + MASK, new) or _fits(new + MASK, old))


def _length_and_start(result: str) -> tuple[int, str]:
    cut = _CUT_RESULT.match(result)
    return (len(result), result) if cut is None else (int(cut[1]), result[cut.end() :])
