"""Reads the status, the headers and the requested wait from an HTTP response or its error."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ..store import DAY
from .wait_phrases import parse_duration, parse_time, waits_in_text

# Waits are capped, so that one absurd response cannot stop a program's work for ever.
_MAX_WAIT = 90 * DAY
_MAX_TEXT = 4000
# In `x-ratelimit-reset`, a number below this is seconds from now. A number above it is a Unix time,
# which is in milliseconds if it is a thousand times larger.
_MIN_UNIX_TIME = 10**9

_BUCKET = re.compile(r"x-ratelimit-reset-[\w-]+|anthropic-ratelimit-[\w-]+-reset")


def headers_of(source: object) -> dict[str, str]:
    """Find the headers of a response or error from urllib, httpx, requests, aiohttp or an SDK."""
    for holder in (source, _attribute(source, "response")):
        headers = holder if isinstance(holder, Mapping) else _attribute(holder, "headers")
        if hasattr(headers, "items"):
            return {str(name).lower(): str(value).strip() for name, value in headers.items()}
    return {}


def status_of(error: object) -> int | None:
    for holder in (error, _attribute(error, "response")):
        for name in ("status_code", "status"):
            if isinstance(status := _attribute(holder, name), int) and 400 <= status < 600:
                return int(status)
    return None


def text_of(error: BaseException) -> str:
    body = _attribute(_attribute(error, "response"), "text")
    try:
        text = str(error)
    except Exception:
        text = ""
    return f"{text[:_MAX_TEXT]}\n{body[:_MAX_TEXT] if isinstance(body, str) else ''}"


def wait_in_error(error: BaseException, now: float) -> float | None:
    own = _attribute(error, "retry_after")
    wait = _seconds(own) if isinstance(own, int | float | str) else None
    if wait is None:
        wait = wait_in_headers(headers_of(error), now, refused=status_of(error) == 429)
    waits = (wait, *map(_seconds, waits_in_text(text_of(error), now)))
    return max((each for each in waits if each is not None), default=None)


def wait_in_headers(headers: dict[str, str], now: float, *, refused: bool) -> float | None:
    """Return the requested wait. Invalid values, negative numbers and past times are ignored.

    `refused` means that the status was 429, so a quota without a count is taken to be used up.
    """
    now = parse_time(headers.get("date", "")) or now  # Prefer the server's own clock.
    milliseconds, after = _seconds(headers.get("retry-after-ms"), 1e-3), headers.get("retry-after")
    for wait in (milliseconds, _seconds(after), _until(parse_time(after or ""), now)):
        if wait is not None:
            return wait
    return max((wait for wait in _resets(headers, now, refused) if wait), default=None)


def _resets(headers: dict[str, str], now: float, refused: bool) -> Iterator[float | None]:
    """Yield the wait for each quota that is used up."""
    for name, value in headers.items():
        if "reset" not in name:
            continue
        remaining = _number(headers.get(name.replace("reset", "remaining")))
        is_spent = remaining == 0 or (remaining is None and refused)
        if not is_spent:
            continue
        if name == "x-ratelimit-reset" and (reset := _number(value)) is not None:
            reset /= 1000 if reset > 1000 * _MIN_UNIX_TIME else 1
            yield _until(reset, now) if reset > _MIN_UNIX_TIME else _seconds(reset)
        elif _BUCKET.fullmatch(name):
            if (moment := parse_time(value)) is not None:
                yield _until(moment, now)
            elif limit := _number(headers.get(name.replace("reset", "limit"))):
                # OpenAI gives the time until its bucket is full. One token takes a share of that.
                yield _seconds(parse_duration(value) / limit)


def _until(moment: float | None, now: float) -> float | None:
    return None if moment is None else _seconds(moment - now)


def _number(value: float | str | None) -> float | None:
    try:
        number = math.nan if value is None else float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if 0 <= number < math.inf else None


def _seconds(value: float | str | None, unit: float = 1) -> float | None:
    number = _number(value)
    return None if number is None else min(number * unit, _MAX_WAIT)


def _attribute(source: object, name: str) -> Any:
    try:
        return getattr(source, name, None)
    except Exception:  # For example, the `text` of an unread response raises.
        return None
