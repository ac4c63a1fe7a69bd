"""How long a server has asked us to wait, read from its error or its headers."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from .phrases import duration, instant, waits_in

# No wait is taken to be longer, so that one absurd reply does not end a program's work for good.
_LONGEST = 90 * 86_400
_MOST_TEXT = 4000
# In `x-ratelimit-reset`, a smaller number counts from now, and one far larger is in milliseconds.
_AN_EPOCH = 10**9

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
    waits = (wait, *map(_seconds, waits_in(text_of(error), now)))
    return max((each for each in waits if each is not None), default=None)


def wait_in_headers(headers: dict[str, str], now: float, *, refused: bool) -> float | None:
    """Junk, a negative number and a time that has passed all count as nothing said."""
    now = instant(headers.get("date", "")) or now  # The server's own clock, if it shows it.
    milliseconds, after = _seconds(headers.get("retry-after-ms"), 1e-3), headers.get("retry-after")
    for wait in (milliseconds, _seconds(after), _until(instant(after or ""), now)):
        if wait is not None:
            return wait
    return max((wait for wait in _resets(headers, now, refused) if wait), default=None)


def _resets(headers: dict[str, str], now: float, refused: bool) -> Iterator[float | None]:
    """The wait for each quota that is used up."""
    for name, value in headers.items():
        if "reset" not in name:
            continue
        remaining = _number(headers.get(name.replace("reset", "remaining")))
        is_spent = remaining == 0 or (remaining is None and refused)
        if not is_spent:
            continue
        if name == "x-ratelimit-reset" and (reset := _number(value)) is not None:
            reset /= 1000 if reset > 1000 * _AN_EPOCH else 1
            yield _until(reset, now) if reset > _AN_EPOCH else _seconds(reset)
        elif _BUCKET.fullmatch(name):
            if (moment := instant(value)) is not None:
                yield _until(moment, now)
            elif limit := _number(headers.get(name.replace("reset", "limit"))):
                # OpenAI's is the time until its bucket is full, and it fills evenly.
                yield _seconds(duration(value) / limit)


def _until(moment: float | None, now: float) -> float | None:
    return None if moment is None else _seconds(moment - now)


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
