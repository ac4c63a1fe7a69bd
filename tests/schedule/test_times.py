from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest

from actorkit.schedule import Cron, Every, QuietHours

CHANGES = {
    "Europe/Berlin": ("2027-03-28T01:00Z", "2027-10-31T01:00Z"),
    "America/New_York": ("2027-03-14T07:00Z", "2027-11-07T06:00Z"),
    "America/Santiago": ("2027-09-05T04:00Z", "2027-04-04T03:00Z"),
    "Australia/Lord_Howe": ("2027-10-02T15:30Z", "2027-04-03T15:00Z"),
}


def times(schedule, start, count):
    moment = datetime.fromisoformat(start) if isinstance(start, str) else start
    return [moment := schedule.after(moment) for _ in range(count)]


@pytest.mark.parametrize("zone", CHANGES)
@pytest.mark.parametrize("expression", ["0 * * * *", "30 0-23 * * *", "@hourly"])
def test_an_hourly_schedule_only_moves_forward_through_both_changes(zone, expression):
    for change in map(datetime.fromisoformat, CHANGES[zone]):
        for minutes in range(-125, 125, 10):  # Inside each copy of the repeated hour too.
            start = change + timedelta(minutes=minutes)
            found = [start, *times(Cron(expression, zone=zone), start, 5)]
            gaps = [(later - earlier).total_seconds() for earlier, later in pairwise(found)]
            assert all(0 < gap <= 2 * 3600 for gap in gaps)


@pytest.mark.parametrize("zone", CHANGES)
@pytest.mark.parametrize(
    ("expression", "count"), [("@monthly", 12), ("@daily", 365), ("30 2 * * *", 365)]
)
def test_a_year_has_one_firing_a_period(zone, expression, count):
    start = datetime(2026, 12, 31, 23, tzinfo=ZoneInfo(zone))
    days = [
        each.astimezone(ZoneInfo(zone)).date()
        for each in times(Cron(expression, zone=zone), start, count)
    ]
    assert (len(set(days)), {day.year for day in days}) == (count, {2027})


def test_a_skipped_time_fires_after_the_change_and_a_repeated_one_the_first_time():
    cron = Cron("30 2 * * *", zone="Europe/Berlin")
    assert times(cron, "2027-03-27T12:00Z", 1) == [datetime(2027, 3, 28, 1, 0, tzinfo=UTC)]
    assert times(cron, "2027-10-30T12:00Z", 2) == [
        datetime(2027, 10, 31, 0, 30, tzinfo=UTC),
        datetime(2027, 11, 1, 1, 30, tzinfo=UTC),
    ]


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("0 9 * Jan MON-fri", "0 9 * 1 1-5"),
        (" @DAILY\r\n", "0 0 * * *"),
        ("0\t09  * * 7", "0 9 * * 0"),
    ],
)
def test_case_and_spaces_make_no_difference(typed, clean):
    start = "2026-12-25T00:00Z"
    assert times(Cron(typed, zone=" europe/berlin"), start, 9) == times(
        Cron(clean, zone="Europe/Berlin"), start, 9
    )


@pytest.mark.parametrize(
    ("expression", "text"),
    [
        ("61 * * * *", "bad minute, '61': it takes 0 to 59"),
        ("* 24 * * *", "bad hour, '24'"),
        ("0 0 30 feb *", "bad day-of-month, '30'"),
        ("0 0 1 smarch *", "bad month, 'smarch'"),
        ("0 0 * * fri-mon", "bad day-of-week, 'fri-mon'"),
        ("*/0 * * * * *", "bad second"),
        ("* * *", "must have five fields"),
        ("@reboot", "or be one of @yearly"),
        ("", "must have five fields"),
    ],
)
def test_a_bad_expression_is_refused_by_its_field(expression, text):
    with pytest.raises(ValueError, match=text):
        Cron(expression)


def test_other_mistakes_are_named():
    for make, text in (
        (lambda: Cron("@daily", zone="Berlin"), "no time zone 'Berlin'"),
        (lambda: Cron("@daily").after(datetime(2027, 1, 1)), "with a time zone"),
        (lambda: Every(0), "more than 0 seconds"),
        (lambda: QuietHours("10pm", "7:00"), "like '07:30'"),
    ):
        with pytest.raises((TypeError, ValueError), match=text):
            make()


def test_an_interval_has_the_same_times_from_any_start():
    assert times(Every(90), "2027-01-01T00:00:01Z", 3)[1:] == times(
        Every(90), "2027-01-01T00:01:30Z", 2
    )
    tenths = times(Every(0.1), "2027-01-01T00:00Z", 1000)
    assert {later - earlier for earlier, later in pairwise(tenths)} == {timedelta(seconds=0.1)}


@pytest.mark.parametrize(
    ("start", "end", "quiet"), [("22:00", "7:00", [0, 6, 22]), ("07:00", "24:00", [7, 22])]
)
def test_quiet_hours_follow_their_zone(start, end, quiet):
    hours = QuietHours(start, end, zone="Asia/Tokyo")
    moments = {
        hour: datetime(2027, 1, 1, hour, tzinfo=ZoneInfo("Asia/Tokyo")) for hour in (0, 6, 7, 22)
    }
    assert [hour for hour, moment in moments.items() if moment.astimezone(UTC) in hours] == quiet
