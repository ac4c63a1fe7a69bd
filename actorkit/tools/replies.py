"""How long a server has asked us to wait, read from its headers or its words."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

# No wait is taken to be longer, so that one absurd reply does not end a program's work for good.
_LONGEST = 90 * 86_400
_MOST_TEXT = 4000
# A smaller number in `x-ratelimit-reset` counts seconds from now, not from 1970.
_AN_EPOCH = 10**9

_UNITS = {"ms": 1e-3, "mil": 1e-3, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_PART = (
    r"(\d{1,12}(?:\.\d+)?) ?"
    r"(milliseconds?|ms|seconds?|secs?|s|minutes?|mins?|m|hours?|hrs?|h|days?|d|weeks?)(?![a-z])"
)
_LEAD = r"\b(?:suspended|banned|blocked|locked|limited|try again|retry|wait|resets?)\b[^.\n]{0,40}?"
_FOR_A_WHILE = re.compile(rf"{_LEAD}(?<![\w.:-])((?:{_PART},? ?){{1,4}})", re.IGNORECASE)
_UNTIL = re.compile(
    rf"{_LEAD}\b(?:until|at|after|on):? ("
    r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z| ?[+-]\d\d:?\d\d)?)?"
    r"|(?:\w{3}, )?\d\d? \w{3} \d{4} \d\d:\d\d:\d\d (?:GMT|UTC|[+-]\d{4})"
    r"|\d{10}\b)",
    re.IGNORECASE,
)
_BUCKET = re.compile(r"x-ratelimit-reset-[\w-]+|anthropic-ratelimit-[\w-]+-reset")


def headers_of(source: Any) -> dict[str, str]:
    """Of a response or of its error, as urllib, httpx, requests, aiohttp and the SDKs keep them."""
    for place in (source, _attribute(source, "response")):
        headers = place if isinstance(place, Mapping) else _attribute(place, "headers")
        if hasattr(headers, "items"):
            return {str(name).lower(): str(value).strip() for name, value in headers.items()}
    return {}


def status_of(error: Any) -> int | None:
    for place in (error, _attribute(error, "response")):
        for name in ("status_code", "status"):
            if isinstance(status := _attribute(place, name), int) and 400 <= status < 600:
                return int(status)
    return None


def text_of(error: BaseException) -> str:
    body = _attribute(_attribute(error, "response"), "text")
    try:
        text = str(error)
    except Exception:
        text = ""
    return f"{text[:_MOST_TEXT]}\n{body[:_MOST_TEXT] if isinstance(body, str) else ''}"


def wait_in_error(error: BaseException, now: float) -> float | None:
    own = _attribute(error, "retry_after")
    wait = _seconds(own) if isinstance(own, int | float | str) else None
    if wait is None:
        wait = wait_in_headers(headers_of(error), now, refused=status_of(error) == 429)
    return _wait_in_text(text_of(error), now) if wait is None else wait


def wait_in_headers(headers: dict[str, str], now: float, *, refused: bool) -> float | None:
    """Junk, a negative number and a time that has passed all count as nothing said."""
    now = _instant(headers.get("date", "")) or now  # The server's own clock, if it shows it.
    milliseconds, after = _seconds(headers.get("retry-after-ms"), 1e-3), headers.get("retry-after")
    for wait in (milliseconds, _seconds(after), _until(_instant(after or ""), now)):
        if wait is not None:
            return wait
    return max((wait for wait in _resets(headers, now, refused) if wait), default=None)


def _resets(headers: dict[str, str], now: float, refused: bool) -> Iterator[float | None]:
    """The wait for each quota that is used up."""
    for name, value in headers.items():
        if "reset" not in name:
            continue
        remaining = _number(headers.get(name.replace("reset", "remaining")))
        if not (refused if remaining is None else remaining == 0):
            continue
        if name == "x-ratelimit-reset" and (reset := _number(value)) is not None:
            yield _until(reset, now) if reset > _AN_EPOCH else _seconds(reset)
        elif _BUCKET.fullmatch(name):
            if (instant := _instant(value)) is not None:
                yield _until(instant, now)
            elif limit := _number(headers.get(name.replace("reset", "limit"))):
                # OpenAI's is the time until its bucket is full, and it fills evenly.
                yield _seconds(_duration(value) / limit)


def _wait_in_text(text: str, now: float) -> float | None:
    if (found := _UNTIL.search(text)) is not None:
        return _until(float(found[1]) if found[1].isdigit() else _instant(found[1]), now)
    found = _FOR_A_WHILE.search(text)
    return None if found is None else _seconds(_duration(found[1]))


def _duration(text: str) -> float:
    parts = re.findall(_PART, text.lower())
    return sum(float(count) * _UNITS.get(unit[:3], _UNITS[unit[0]]) for count, unit in parts)


def _instant(text: str) -> float | None:
    """RFC 3339 or an HTTP date. Without a zone it is UTC."""
    for parse in (datetime.fromisoformat, parsedate_to_datetime):
        try:
            moment = parse(text.upper())
            return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
        except (ValueError, OverflowError):
            continue
    return None


def _until(instant: float | None, now: float) -> float | None:
    return None if instant is None else _seconds(instant - now)


def _number(value: Any) -> float | None:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if 0 <= number < math.inf else None


def _seconds(value: Any, unit: float = 1) -> float | None:
    number = _number(value)
    return None if number is None else min(number * unit, _LONGEST)


def _attribute(source: object, name: str) -> Any:
    try:
        return getattr(source, name, None)
    except Exception:  # Such as the text of a response that has not been read.
        return None
