"""Calendars, held against the `holidays` package and against lists as people write them."""

from datetime import UTC, date, datetime, timedelta
from itertools import islice

import holidays
import pytest
from django.core.exceptions import ValidationError

from django_sched import api
from django_sched.models import Calendar
from django_sched.rules.timing import ScheduleSpec, ScheduleState, reposition
from django_sched.schedules import parse
from django_sched.schedules.kinds import WallClock

day, at = date.fromisoformat, datetime.fromisoformat
THIRD_WEEKDAY = "DTSTART:20270101T090000 RRULE:FREQ=MONTHLY;BYDAY=MO,TU,WE,TH,FR;BYSETPOS=3"


def calendar(**fields):
    (made := Calendar(name="office", **fields)).clean_fields()
    return made


def days(schedule, after, count, **options):
    return [str(time.date()) for time in api.upcoming(schedule, "UTC", after, count, **options)]


def is_open(made, text):
    return days("0 9 * * *", text, 1, calendar=made) == [text]


@pytest.mark.parametrize(
    "region", ["CN", "SA", "AE", "IL", "BY", "NP", "MY 01", "NYSE", "ECB", "SSE", "XPAR"]
)
def test_without_weekdays_the_open_days_are_the_packages_working_days(region):
    country, _space, subdivision = region.partition(" ")
    theirs = holidays.country_holidays(country, subdivision or None, range(2010, 2030))
    ours = calendar(country=country, subdivision=subdivision).closed_days()
    every_day = [date(2011, 1, 1) + timedelta(number) for number in range(17 * 365)]
    assert [each for each in every_day if ours.is_open(each) != theirs.is_working_day(each)] == []


@pytest.mark.parametrize(
    ("fields", "text", "expected"),
    [
        ({"country": "CN"}, "2026-02-14", True),
        ({"country": "CN", "weekdays": "mon-fri"}, "2026-02-14", False),
        ({"country": "CN", "closed": "2026-02-14"}, "2026-02-14", False),
        ({"country": "SA"}, "2027-01-10", True),
        ({"country": "SA"}, "2027-01-08", False),
        ({"country": "nyse"}, "2027-03-26", False),
        ({"country": "New York Stock Exchange"}, "2027-03-26", False),
        ({"country": "SE"}, "2027-12-24", True),
        ({"country": "SE", "categories": "De facto"}, "2027-12-24", False),
        ({"country": "SE", "categories": ["bank"]}, "2027-01-06", False),
        ({"country": "SE", "weekdays": "mon-sun"}, "2027-01-10", True),
        ({"country": "FR", "subdivision": "GES"}, "2027-03-26", False),
        ({}, "2027-01-09", False),
    ],
)
def test_which_days_are_open(fields, text, expected):
    assert is_open(calendar(**fields), text) is expected


@pytest.mark.filterwarnings("ignore:This subdivision is deprecated")
def test_a_retired_subdivision_works_only_while_the_package_has_its_holidays():
    assert not is_open(calendar(country="DE", subdivision="BYP"), "2027-01-06")
    with pytest.raises(ValidationError, match="no subdivision"):
        calendar(country="FR", subdivision="Métropole")


@pytest.mark.parametrize(
    ("fields", "field", "words"),
    [
        ({"country": "JAN"}, "country", "ISO code"),
        ({"categories": "bank"}, "categories", "need a country"),
        ({"country": "SE", "categories": "banks"}, "categories", "It has: bank, de_facto"),
        ({"country": "SE", "categories": 5}, "categories", "no category"),
        ({"closed": holidays.financial_holidays("NYSE")}, "closed", "no years"),
        ({"open": holidays.US() + holidays.CA()}, "open", "no years"),
        ({"closed": "2027-12-24 a\0b"}, "closed", "Null"),
        ({"closed": "2027-12-24 " + "a" * 201}, "closed", "200 characters"),
    ],
)
def test_what_is_refused(fields, field, words):
    with pytest.raises(ValidationError, match=words) as refusal:
        calendar(**fields)
    assert refusal.value.message_dict.keys() == {field}


@pytest.mark.parametrize(
    ("typed", "stored"),
    [
        ("2027-12-24 # Christmas Eve", "2027-12-24 # Christmas Eve"),
        ('Date,Name\r\n"2027-12-24","Christmas Eve"\r\n,', "# Date,Name\n2027-12-24 # Christmas Eve"),
        ("Holidays 2027\n• 2027-12-24 - Eve\n2. 2027-12-31", "# Holidays 2027\n2027-12-24 # Eve\n2027-12-31"),
        ("2027-12-24\n2028:\n2028-01-03", "2027-12-24\n# 2028:\n2028-01-03"),
        ("2027-12-24 00:00:00\n2027-12-31T00:00:00Z", "2027-12-24\n2027-12-31"),
        ("2027-05-27\n- 2027-12-31", "2027-05-27\n2027-12-31"),
        ("2027-12-24\u20132027-12-31\tBreak", "2027-12-24..2027-12-31 # Break"),
        ("2027-12-31, 2027-12-24", "2027-12-24\n2027-12-31"),
        ("2027-07-05 4th of July", "2027-07-05 # 4th of July"),
        ("2027-12-27 # for 2027-12-25\n# 2027-12-28", "2027-12-27 # for 2027-12-25\n# 2027-12-28"),
        ([datetime(2027, 12, 24)], "2027-12-24"),
        ({date(2027, 12, 24): "Eve"}, "2027-12-24 # Eve"),
    ],
)
def test_lists_as_people_write_them(typed, stored):
    assert calendar(closed=typed).closed == calendar(closed=stored).closed == stored


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("24 December 2027\n2027-12-31", "year first"),
        ("24. Dezember 2027\n2027-12-31", "year first"),
        ("Christmas Eve", "not a date"),
        ("2027-01-01\nEaster Monday\n2027-05-01", "not a date"),
        (["Easter Monday", "2027-05-01"], "not a date"),
        ("Christmas Eve 2027-12-24", "Start the line"),
        ("2027-12-24 13:00", "time of day"),
        ("2027-12-24 Eve, 2027-12-31 Silvester", "one date or range"),
        ("2027-12-24,2027-12-31,Break", "one date or range"),
        ("2027-12-24 until 31.12.2027", "one date or range"),
        ("2027-12-24 - 31st", "one date or range"),
        ("2027-12-24, 25 and 26", "one date or range"),
        ("2027-12-24..\n2027-12-31", "one date or range"),
        ("2027-12-24 to\n2027-12-31", "one date or range"),
    ],
)
def test_a_line_that_may_mean_other_days_is_refused(typed, words):
    with pytest.raises(ValidationError, match=words):
        calendar(closed=typed)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"country": "GB"}, "2027-03-29 (Easter Monday)"),
        ({"country": "LK"}, "no holidays of LK for 2028"),
        ({"country": "SA", "weekdays": "mon-fri"}, "2027-01-03"),
    ],
)
def test_warnings(fields, words):
    assert words in " ".join(calendar(**fields).warnings(day("2027-01-02")))


@pytest.mark.parametrize("fields", [{}, {"country": "NYSE"}, {"country": "GB", "subdivision": "ENG"}])
def test_a_complete_calendar_has_no_warning(fields):
    assert calendar(weekdays="mon-fri", **fields).warnings(day("2027-01-02")) == []


def test_bysetpos_counts_open_days_when_closed_ones_are_skipped():
    us = calendar(country="US")
    found = days(THIRD_WEEKDAY, "2027-01-01", 7, calendar=us)
    assert (found[0], found[6]) == ("2027-01-06", "2027-07-06")
    assert days(THIRD_WEEKDAY + ";COUNT=7", "2027-01-01", 9, calendar=us) == found
    assert days(THIRD_WEEKDAY.replace("=3", "=-1"), "2027-05-01", 1, calendar=us) == ["2027-05-28"]
    assert days(THIRD_WEEKDAY, "2027-01-01", 1, calendar=us, on_closed_day="next") == ["2027-01-05"]


@pytest.mark.parametrize("start", ["2027-01-04", "2029-12-31", "2027-01-01"])
@pytest.mark.parametrize(("parts", "weekday"), [("BYDAY=MO", 1), ("BYDAY=MO,SU;BYSETPOS=-1", 7)])
def test_a_week_belongs_to_the_year_that_numbers_it(start, parts, weekday):
    first = (day(start) + timedelta(3)).year
    expected = [str(date.fromisocalendar(first + 2 * number, 1, weekday)) for number in range(15)]
    rule = f"DTSTART:{start}T09:00 RRULE:FREQ=YEARLY;INTERVAL=2;BYWEEKNO=1;{parts}"
    assert days(rule, "2026-01-01", 15) == expected


@pytest.mark.parametrize("week", [52, 53])
def test_the_last_weeks_are_those_of_iso_8601(week):
    sundays = (date(2027, 1, 10) + timedelta(weeks=number) for number in range(9_000))
    expected = [*islice((str(each) for each in sundays if each.isocalendar().week == week), 25)]
    assert days(f"DTSTART:20270110 RRULE:FREQ=YEARLY;BYWEEKNO={week};BYDAY=SU", "2027-01-09", 25) == expected


@pytest.mark.parametrize("zone", ["Eastern Standard Time", '"(UTC-05:00) Eastern Time"'])
def test_a_windows_zone_is_quoted_as_it_was_typed(zone):
    with pytest.raises(ValidationError) as refusal:
        parse(f"DTSTART;TZID={zone}:20270316T110000 RRULE:FREQ=DAILY")
    assert zone in refusal.value.messages[0]
    assert "IANA" in refusal.value.messages[0]


@pytest.mark.parametrize(
    ("schedule", "policy", "now", "closed", "expected"),
    [
        # It has run, and moves into the future.
        ("0 9 * * mon", "next", "03-08 12:00", "03-08", "03-15 09:00"),
        ("@at 2027-03-08 09:00", "next", "03-08 12:00", "03-08", None),
        (THIRD_WEEKDAY, "skip", "03-03 12:00", "03-02", "04-05 09:00"),
        # It lands on one that has not run.
        ("0 9,18 * * *", "next", "03-08 12:00", "03-08", "03-09 09:00"),
        # It has not run, and moves into the past.
        ("0 18 L * *", "previous", "03-31 08:00", "03-31", "03-30 18:00"),
        ("@at 2027-03-09 09:00", "previous", "03-08 12:00", "03-09", "03-08 09:00"),
        (THIRD_WEEKDAY.replace("=3", "=-1"), "skip", "03-31 08:00", "03-31", "03-30 09:00"),
        # It lands on one that has run.
        ("0 9 * * *", "previous", "03-08 12:00", "03-09", "03-10 09:00"),
    ],
)
def test_an_edit_of_the_calendar_neither_repeats_nor_loses_an_occurrence(
    schedule, policy, now, closed, expected
):
    def timing(**fields):
        text = str(calendar(**fields).closed_days(policy))
        return ScheduleSpec(schedule, "UTC", True, False, None, None, datetime(2027, 1, 1, tzinfo=UTC), text)

    now, before = at(f"2027-{now}Z"), timing().parse()
    position = ScheduleState(timing(), before.next_after(now), before.latest_at_or_before(now))
    for dates in f"2027-{closed}", f"2027-{closed}\n2027-12-24":  # a second edit changes nothing
        position, skipped = reposition(position, timing(closed=dates), now)
        assert (position.next_at, skipped) == (expected and at(f"2027-{expected}Z"), None)


@pytest.mark.parametrize(("now", "expected"), [("01-04 12:00", "01-06"), ("01-05 12:00", "02-03")])
def test_a_position_that_was_counted_over_all_days_runs_once(now, expected):
    now, start = at(f"2027-{now}Z"), datetime(2027, 1, 1, tzinfo=UTC)
    old = ScheduleSpec(THIRD_WEEKDAY, "UTC", True, False, None, None, start)
    position = ScheduleState(old, old.parse().next_after(now), old.parse().latest_at_or_before(now))
    new = old._replace(closed_days=str(calendar(country="US").closed_days()))
    assert reposition(position, new, now)[0].next_at == at(f"2027-{expected} 09:00Z")


def test_reopening_past_days_does_not_walk_through_their_times(monkeypatch):
    def timing(**fields):
        text = str(calendar(weekdays="mon-sun", **fields).closed_days())
        return ScheduleSpec("* * * * *", "UTC", True, False, None, None, at("2026-12-01 00:00Z"), text)

    asked, counterparts = [], WallClock.counterparts
    monkeypatch.setattr(WallClock, "counterparts", lambda *args: asked.append(args) or counterparts(*args))
    old = ScheduleState(
        timing(closed="2027-01-01..2027-01-31"), at("2027-02-01 00:00Z"), at("2026-12-31 23:59Z")
    )
    assert reposition(old, timing(), at("2027-01-21 12:00Z"))[0].next_at == at("2027-01-21 12:01Z")
    assert len(asked) < 5
