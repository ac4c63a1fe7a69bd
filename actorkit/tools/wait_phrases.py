"""Finds waits in the text of an error, such as "try again in 30s".

Only fixed phrases are recognised, because a false match could disable a tool for weeks.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

from ..store import DAY

_UNITS = {
    1e-3: "milliseconds?|ms",
    1: "seconds?|secs?|s",
    60: "minutes?|mins?|m",
    3600: "hours?|hrs?|h",
    DAY: "days?|d",
    7 * DAY: "weeks?",
    31 * DAY: "months?",
}
_NUMBER = r"(?:\d{1,3}(?:,\d{3}){1,3}|\d{1,12})(?:\.\d{1,9})?"
_PART = rf"{_NUMBER} ?(?:{'|'.join(_UNITS.values())})(?![a-z])"
_BLOCKED = r"(?:suspended|banned|blocked|locked(?: out)?|disabled|rate.?limited)"
_TRY_AGAIN = (
    r"(?:try again|retry|resets|will (?:be )?reset|regain access"
    r"|(?:suspension|ban) (?:ends|expires))"
)

_FOR_DURATION = re.compile(
    rf"\b(?:{_TRY_AGAIN} (?:in|after)|{_BLOCKED} for(?: the next)?|please wait(?: for)?)"
    rf" (?:about |at least )?((?:{_PART},? ?(?:and )?){{1,4}})"
)
_UNTIL = re.compile(
    rf"\b(?:{_BLOCKED}\b[^\n]{{0,60}}?\buntil|{_TRY_AGAIN} (?:at|after|on)):? "
    r"(?:(?P<day>\d{4}-\d\d-\d\d)"
    r"(?:(?:t|,? at |,? )(?P<hour>\d\d?):(?P<rest>\d\d(?::\d\d(?:\.\d{1,9})?)?)"
    r"(?: ?(?P<half>[ap]m)\b)?(?: ?(?:utc|gmt)? ?(?P<offset>[+-]\d\d:?\d\d))?)?"
    r"|(?P<http>(?:\w{3}, )?\d\d? \w{3} \d{4} \d\d:\d\d:\d\d (?:gmt|utc|[+-]\d{4}))"
    r"|(?P<epoch>\d{10})\b)"
)


def waits_in_text(text: str, now: float) -> Iterator[float]:
    text = text.lower()
    for match in _FOR_DURATION.finditer(text):
        yield parse_duration(match[1])
    for match in _UNTIL.finditer(text):
        if (moment := _moment_in(match)) is not None:
            yield moment - now


def parse_duration(text: str) -> float:
    """Parse a duration such as `6m0s` or `1 hour and 30 minutes` into seconds."""
    return sum(
        float(count.replace(",", "")) * seconds
        for seconds, unit in _UNITS.items()
        for count in re.findall(rf"({_NUMBER}) ?(?:{unit})(?![a-z])", text)
    )


def parse_time(text: str) -> float | None:
    """Parse an RFC 3339 or HTTP date into a Unix time. A time without a zone is UTC."""
    for parse in (datetime.fromisoformat, parsedate_to_datetime):
        try:
            moment = parse(text.upper())
            return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
        except (ValueError, OverflowError):
            continue
    return None


def _moment_in(match: re.Match[str]) -> float | None:
    if match["day"] is None:
        return parse_time(match["http"]) if match["http"] else float(match["epoch"])
    if match["hour"] is None:  # A date without a time may mean the end of that day.
        start = parse_time(match["day"])
        return None if start is None else start + DAY
    hour = int(match["hour"])
    if match["half"]:
        hour = hour % 12 + (12 if match["half"] == "pm" else 0)
    return parse_time(f"{match['day']}T{hour:02}:{match['rest']}{match['offset'] or ''}")
