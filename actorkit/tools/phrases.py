"""Waits that are named in words. Only set phrases count: a false one shuts a tool for weeks."""

from __future__ import annotations

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

_DAY = 86_400
_UNITS = {
    1e-3: "milliseconds?|ms",
    1: "seconds?|secs?|s",
    60: "minutes?|mins?|m",
    3600: "hours?|hrs?|h",
    _DAY: "days?|d",
    7 * _DAY: "weeks?",
    31 * _DAY: "months?",
}
_NUMBER = r"(?:\d{1,3}(?:,\d{3}){1,3}|\d{1,12})(?:\.\d{1,9})?"
_PART = rf"{_NUMBER} ?(?:{'|'.join(_UNITS.values())})(?![a-z])"
_BARRED = r"(?:suspended|banned|blocked|locked(?: out)?|disabled|rate.?limited)"
_COME_BACK = (
    r"(?:try again|retry|resets|will (?:be )?reset|regain access"
    r"|(?:suspension|ban) (?:ends|expires))"
)

_FOR_A_WHILE = re.compile(
    rf"\b(?:{_COME_BACK} (?:in|after)|{_BARRED} for(?: the next)?|please wait(?: for)?)"
    rf" (?:about |at least )?((?:{_PART},? ?(?:and )?){{1,4}})"
)
_UNTIL = re.compile(
    rf"\b(?:{_BARRED}\b[^\n]{{0,60}}?\buntil|{_COME_BACK} (?:at|after|on)):? "
    r"(?:(?P<day>\d{4}-\d\d-\d\d)"
    r"(?:(?:t|,? at |,? )(?P<hour>\d\d?):(?P<rest>\d\d(?::\d\d(?:\.\d{1,9})?)?)"
    r"(?: ?(?P<half>[ap]m)\b)?(?: ?(?:utc|gmt)? ?(?P<offset>[+-]\d\d:?\d\d))?)?"
    r"|(?P<http>(?:\w{3}, )?\d\d? \w{3} \d{4} \d\d:\d\d:\d\d (?:gmt|utc|[+-]\d{4}))"
    r"|(?P<epoch>\d{10})\b)"
)


def waits_in(text: str, now: float) -> Iterator[float]:
    text = text.lower()
    for found in _FOR_A_WHILE.finditer(text):
        yield duration(found[1])
    for found in _UNTIL.finditer(text):
        if (moment := _moment_in(found)) is not None:
            yield moment - now


def duration(text: str) -> float:
    """Such as `6m0s`, or `1 hour and 30 minutes`."""
    return sum(
        float(count.replace(",", "")) * seconds
        for seconds, unit in _UNITS.items()
        for count in re.findall(rf"({_NUMBER}) ?(?:{unit})(?![a-z])", text)
    )


def instant(text: str) -> float | None:
    """RFC 3339 or an HTTP date. Without a zone it is UTC."""
    for parse in (datetime.fromisoformat, parsedate_to_datetime):
        try:
            moment = parse(text.upper())
            return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
        except (ValueError, OverflowError):
            continue
    return None


def _moment_in(found: re.Match[str]) -> float | None:
    if found["day"] is None:
        return instant(found["http"]) if found["http"] else float(found["epoch"])
    if found["hour"] is None:  # A day alone may mean its end.
        start = instant(found["day"])
        return None if start is None else start + _DAY
    hour = int(found["hour"])
    if found["half"]:
        hour = hour % 12 + (12 if found["half"] == "pm" else 0)
    return instant(f"{found['day']}T{hour:02}:{found['rest']}{found['offset'] or ''}")
