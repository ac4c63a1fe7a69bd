"""Schedules and quiet hours, and helper functions for times and time zones."""

from __future__ import annotations

import math
from datetime import UTC, datetime, time, tzinfo
from functools import cache
from hashlib import blake2b
from zoneinfo import ZoneInfo, available_timezones

from supervisors.utils import check_seconds

from ..base import needs_extra

_ALIASES = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_FIELDS = {
    "second": "0 to 59",
    "minute": "0 to 59",
    "hour": "0 to 23",
    "day-of-month": "1 to 31, or L, and a day that the month has",
    "month": "1 to 12, or jan to dec",
    "day-of-week": "0 to 7, or sun to sat",
}


class Cron:
    """A schedule that follows a cron expression. It needs the extra `cron`.

    When daylight saving skips a fixed time, that time fires right after the change. When it repeats
    a fixed time, only the first occurrence fires. An expression with `*` for its minute or hour, or
    with six fields, follows elapsed time instead.

    Args:
        expression: Five fields, six fields with seconds first, or one of "@hourly", "@daily",
            "@weekly", "@monthly" and "@yearly". Names may be in any letter case.
        zone: The time zone of the expression, such as "Europe/Berlin", in any letter case.

    Raises:
        ValueError: The expression or the zone is invalid.
        ImportError: The extra `cron` is not installed.
    """

    def __init__(self, expression: str, *, zone: str = "UTC") -> None:
        if not isinstance(expression, str):
            raise TypeError(f"a cron expression is text, such as '0 9 * * mon', not {expression!r}")
        self.expression, self._zone = expression, _zone_named(zone)
        self._fields = _ALIASES.get(expression.strip().lower(), expression)
        self._check_expression()

    def __repr__(self) -> str:
        return f"Cron({self.expression!r}, zone={str(self._zone)!r})"

    def after(self, moment: datetime) -> datetime | None:
        """Return the first scheduled time after a moment.

        Args:
            moment: A datetime with a time zone.

        Returns:
            The time in UTC, or None if the schedule has no later time.

        Raises:
            TypeError: `moment` has no time zone.
        """
        from cronsim import CronSim

        start = _timestamp_of(moment)
        # Inside the repeated hour, cronsim may begin with a time that has passed.
        times = CronSim(self._fields, moment.astimezone(self._zone))
        return next((each.astimezone(UTC) for each in times if each.timestamp() > start), None)

    def _check_expression(self) -> None:
        with needs_extra("cron", "Cron"):
            from cronsim import CronSim, CronSimError
        title, parts = f"the cron expression {self.expression!r:.100}", self._fields.split()
        if len(parts) not in (5, 6):
            raise ValueError(
                f"{title} must have five fields (minute, hour, day-of-month, month, day-of-week),"
                f" or six with seconds first, or be one of {', '.join(_ALIASES)}"
            )
        try:
            CronSim(self._fields, datetime.now(UTC))
        except CronSimError as error:
            field = str(error).removeprefix("Bad ")
            given = dict(zip(reversed(_FIELDS), reversed(parts), strict=False))[field]
            raise ValueError(
                f"{title} has a bad {field}, {given!r:.40}: it takes {_FIELDS[field]}, with ranges"
                " that rise"
            ) from None


class Every:
    """A schedule with a fixed period. It counts from 1970, so a restart does not move the times.

    For example, `Every(3600)` fires on the hour.

    Args:
        seconds: The period, from 0.001 to 10**9.

    Raises:
        ValueError: The period is out of range.
    """

    def __init__(self, seconds: float) -> None:
        check_seconds("Every", seconds)
        if not 0.001 <= seconds <= 10**9:
            raise ValueError(f"Every takes from 0.001 to 10**9 seconds, not {seconds!r}")
        self.seconds = seconds

    def __repr__(self) -> str:
        return f"Every({self.seconds!r})"

    def after(self, moment: datetime) -> datetime | None:
        """Return the first scheduled time after a moment.

        Args:
            moment: A datetime with a time zone.

        Returns:
            The time in UTC.

        Raises:
            TypeError: `moment` has no time zone.
        """
        step, start = round(self.seconds * 1000), round(_timestamp_of(moment) * 10**6) // 1000
        return utc_datetime((start // step + 1) * step / 1000)


class QuietHours:
    """A daily period in which only a heartbeat's critical checks alert.

    `moment in hours` tells whether a datetime is inside the period.

    Args:
        start: When the period begins, such as "22:00".
        end: When the period ends, such as "07:00". It may be on the next day.
        zone: The time zone of both times, such as "Europe/Berlin".

    Raises:
        ValueError: A time or the zone is invalid, or the two times are equal.
    """

    def __init__(self, start: str, end: str, *, zone: str = "UTC") -> None:
        self._start, self._end, self._zone = (
            _time_of_day(start),
            _time_of_day(end),
            _zone_named(zone),
        )
        if self._start == self._end:
            raise ValueError(f"quiet hours from {start} to {end} are either all day or never")

    def __contains__(self, moment: datetime) -> bool:
        now = moment.astimezone(self._zone).time()
        if self._start < self._end:
            return self._start <= now < self._end
        return now >= self._start or now < self._end


def _zone_named(name: str) -> tzinfo:
    if not isinstance(name, str):
        raise TypeError(f"a zone is a name, such as 'Europe/Berlin', not {name!r}")
    if name.strip().upper() == "UTC":
        return UTC
    if (canonical := _zones().get(name.strip().lower())) is None:
        raise ValueError(f"there is no time zone {name!r:.100}: write one like 'Europe/Berlin'")
    return ZoneInfo(canonical)


@cache
def _zones() -> dict[str, str]:
    return {name.lower(): name for name in available_timezones()}


def utc_datetime(timestamp: float) -> datetime:
    return datetime.fromtimestamp(timestamp, UTC)


def stable_fraction(*names: str | float) -> float:
    """Hash the names to a number from 0 to 1, which is evenly spread and equal in every process."""
    return int.from_bytes(blake2b(ascii(names).encode(), digest_size=6).digest()) / 2**48


def check_finite_seconds(option: str, seconds: float, *, zero: bool = False) -> None:
    check_seconds(option, seconds, zero=zero)
    if seconds == math.inf:
        raise ValueError(f"{option} must be finite")


def _timestamp_of(moment: datetime) -> float:
    if not isinstance(moment, datetime) or moment.tzinfo is None:
        raise TypeError(f"give a datetime with a time zone, not {moment!r}")
    return moment.timestamp()


def _time_of_day(text: str) -> time:
    try:
        return datetime.strptime("0:00" if text == "24:00" else text.strip(), "%H:%M").time()
    except (ValueError, AttributeError):
        raise ValueError(f"a time of day is like '07:30' or '22:00', not {text!r}") from None
