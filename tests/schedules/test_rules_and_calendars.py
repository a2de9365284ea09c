"""Recurrence rules and business calendars, held against a model that tries one day after another."""

import re
import sys
from datetime import UTC, date, datetime, time, timedelta
from functools import cache
from itertools import groupby, islice, pairwise, takewhile
from zoneinfo import ZoneInfo

import holidays
import pytest
from cronsim import CronSim
from dateutil.rrule import rrulestr
from django.core.exceptions import ValidationError
from hypothesis import given, settings
from hypothesis import strategies as st

from django_sched.schedules import ClosedDays, kind_of, parse
from django_sched.schedules.calendars import read_region, read_weekdays
from django_sched.schedules.date_lists import read_dates

at = datetime.fromisoformat
DAY = timedelta(days=1)
START, END = at("2027-01-01T00:00Z"), at("2031-01-01T00:00Z")
ZONES = [
    "UTC",
    "America/New_York",
    "Australia/Lord_Howe",
    "America/Santiago",
    "Africa/Cairo",
    "Pacific/Kiritimati",
]
WEEK = frozenset({1, 2, 3, 4, 5})
quick = settings(derandomize=True, deadline=None, database=None, max_examples=60)

rules = st.tuples(
    st.sampled_from(["20170131T023000", "20240229T000000", "20270316T013015", "20280604T233000"]),
    st.sampled_from(
        [
            *(
                "DAILY",
                "WEEKLY",
                "MONTHLY",
                "YEARLY;BYMONTH=3,11;BYMONTHDAY=7,14",
                "DAILY;BYDAY=SU;BYMONTH=3,10",
            ),
            *(
                "WEEKLY;BYDAY=SU,TU;WKST=SU",
                "WEEKLY;BYDAY=SU,TU",
                "MONTHLY;BYDAY=2TU,-1FR",
                "MONTHLY;BYMONTHDAY=-2,1",
            ),
            *("MONTHLY;BYDAY=MO,TU,WE,TH,FR;BYSETPOS=-1,2", "MONTHLY;BYDAY=SU;BYHOUR=2,9;BYSETPOS=3,-1"),
            *("YEARLY;BYDAY=20MO", "YEARLY;BYWEEKNO=2,-2;BYDAY=MO,SU", "YEARLY;BYYEARDAY=-1,60"),
            *("DAILY;BYHOUR=1,2;BYMINUTE=0,45;BYSETPOS=2,3", "YEARLY;BYDAY=FR;BYMONTHDAY=13"),
        ]
    ),
    st.sampled_from(["", "", ";INTERVAL=2", ";INTERVAL=3"]),
    st.sampled_from(["", "", ";COUNT=40", ";UNTIL=20300615T120000"]),
).map(lambda parts: "DTSTART:{}\nRRULE:FREQ={}{}{}".format(*parts))
lines = st.sampled_from(["0 18 L * *", "30 2 * * *", "0 0,9 * * sun", "30 1 1,25 * *", "15 0 * * fri,sat"])
calendars = st.builds(
    lambda region, **fields: ClosedDays(country=region[0], subdivision=region[1], **fields),
    weekdays=st.sampled_from([WEEK, frozenset({0, 1, 2, 3, 4}), frozenset({0, 5})]),
    region=st.sampled_from([("", ""), ("US", ""), ("DE", "BY")]),
    closed=st.sampled_from([frozenset(), read_dates("2027-12-20..2028-01-09, 2029-03-30")]),
    open=st.sampled_from([frozenset(), read_dates("2027-12-25, 2028-03-12")]),
    on_closed_day=st.sampled_from(["skip", "next", "previous"]),
)


@cache
def public_holidays(country, subdivision):
    return (
        set(holidays.country_holidays(country, subdivision or None, range(2017, 2032))) if country else set()
    )


def is_open(calendar, day):
    closed = day in calendar.closed or day in public_holidays(calendar.country, calendar.subdivision)
    return day in calendar.open or (int(f"{day:%w}") in calendar.weekdays and not closed)


def first_instant(wall, zone):
    """When the clock first shows this time, or the minute at which it has jumped over it."""
    while wall.replace(tzinfo=zone).astimezone(UTC).astimezone(zone).replace(tzinfo=None) != wall:
        wall = wall.replace(second=0) + timedelta(minutes=1)
    return wall.replace(tzinfo=zone).astimezone(UTC)


def picked_from_open_days(text, calendar):
    """The times of a monthly rule whose BYSETPOS counts only open days."""
    positions = [int(each) for each in re.search("BYSETPOS=([^;]+)", text)[1].split(",")]
    start = at(text[8:23])
    until = at(text.partition("UNTIL=")[2] or "9000-01-01")
    whole_months = re.sub(";(BYSETPOS|COUNT|UNTIL)=[^;]+", "", text[:14] + "01" + text[16:])
    picked = []
    walls = takewhile(lambda wall: wall.year < 2032, rrulestr(whole_months))
    for _month, group in groupby(walls, lambda wall: (wall.year, wall.month)):
        times = [wall for wall in group if is_open(calendar, wall.date())]
        picked += sorted({times[n - (n > 0)] for n in positions if abs(n) <= len(times)})
    return [wall for wall in picked if start <= wall <= until][: 40 if "COUNT" in text else None]


def model(text, zone, calendar):
    walls = rrulestr(text) if "RRULE" in text else CronSim(text, datetime(2026, 11, 1))
    if calendar and calendar.on_closed_day == "skip" and re.search("MONTHLY.*BYSETPOS", text):
        walls = picked_from_open_days(text, calendar)
    instants = set()
    for wall in takewhile(lambda wall: wall < datetime(2031, 3, 1), walls):
        while calendar and calendar.on_closed_day != "skip" and not is_open(calendar, wall.date()):
            wall += DAY if calendar.on_closed_day == "next" else -DAY
        if not calendar or is_open(calendar, wall.date()):
            instants.add(first_instant(wall, ZoneInfo(zone)))
    return sorted(instant for instant in instants if START < instant <= END)


def assert_fires_at(schedule, expected, start=START, end=END):
    assert list(takewhile(lambda time: time <= end, schedule.times_after(start))) == expected
    if expected:
        assert schedule.span(expected[0], end, keep=7) == (len(expected), expected[-7:])
        assert schedule.latest_at_or_before(end, start) == expected[-1]
    for earlier, later in pairwise(expected[:20]):
        assert schedule.latest_at_or_before(later - timedelta.resolution, start) == earlier


def assert_agrees(text, zone, calendar):
    expected = model(text, zone, calendar)
    try:
        schedule = parse(text, zone, str(calendar or ""))
    except ValidationError as refusal:
        assert ("never fires" in refusal.messages[0], expected) == (True, [])
    else:
        assert_fires_at(schedule, expected)


@quick
@given(rules, st.sampled_from(ZONES))
def test_a_rule_agrees_with_the_model(text, zone):
    assert_agrees(text, zone, None)


@quick
@given(lines | rules, st.sampled_from(ZONES), calendars)
def test_a_calendar_agrees_with_the_model(text, zone, calendar):
    assert ClosedDays.parse(str(calendar)) == calendar
    assert_agrees(text, zone, calendar)


@pytest.mark.parametrize("zone", ZONES)
@pytest.mark.parametrize("minutes", [173, 24 * 60, 5000])
def test_an_interval_keeps_counting_through_closed_days(zone, minutes):
    calendar, step, end = ClosedDays(WEEK, "US"), timedelta(minutes=minutes), START + 400 * DAY
    times = [START + number * step for number in range(1, (end - START) // step + 1)]
    expected = [time for time in times if is_open(calendar, time.astimezone(ZoneInfo(zone)).date())]
    assert_fires_at(parse(f"@every {minutes}m", zone, str(calendar)), expected, end=end)


def test_a_weekly_interval_on_a_closed_weekday_has_no_next_time():
    assert parse("@every 7d", "UTC", str(ClosedDays(WEEK))).next_after(at("2027-01-03T12:00Z")) is None


@pytest.mark.parametrize(
    ("policy", "day"), [("next", "2027-03-15T13:00Z"), ("previous", "2027-03-12T14:00Z")]
)
def test_a_single_time_moves_and_keeps_its_time_of_day(policy, day):
    schedule = parse("@at 2027-03-13 09:00", "America/New_York", str(ClosedDays(WEEK, on_closed_day=policy)))
    assert list(schedule.times_after(START)) == [at(day)]


@pytest.mark.parametrize(
    ("text", "policy", "words"),
    [
        ("0 9 * * sun", "skip", "never fires"),
        ("0 9 25 12 *", "skip", "never fires"),
        ("@at 2027-03-13 09:00", "skip", "never fires"),
        ("DTSTART:20270313 RRULE:FREQ=DAILY;COUNT=2", "skip", "never fires"),
        ("DTSTART:20270313T090000Z RRULE:FREQ=DAILY", "skip", "task's time zone"),
        ("@every 1h", "next", "not move"),
        ("@after", "skip", "prerequisites"),
    ],
)
def test_what_a_calendar_cannot_apply_to_is_refused(text, policy, words):
    with pytest.raises(ValidationError, match=words):
        parse(text, "Europe/Berlin", str(ClosedDays(WEEK, "DE", on_closed_day=policy)))


@pytest.mark.parametrize(
    "typed",
    [
        "DTSTART:20270316T110000\r\nRRULE:FREQ=WEEKLY;INTERVAL=2\r\n",
        "DTSTART:20270316T110000RRULE:FREQ=WEEKLY;INTERVAL=2",
        r"DTSTART:20270316T110000\nRRULE:FREQ=WEEKLY;INTERVAL=2",
        "rrule:freq=weekly; interval=2; dtstart:2027-03-16T11:00",
        "FREQ=WEEKLY;DTSTART=20270316T110000;INTERVAL=2",
    ],
)
def test_typed_rules(typed):
    assert kind_of(typed) == "rule"
    assert parse(typed).text == "DTSTART:20270316T110000 RRULE:FREQ=WEEKLY;INTERVAL=2"


@pytest.mark.parametrize(
    ("text", "starts_at", "times"),
    [
        ("RRULE:FREQ=WEEKLY;COUNT=2", "2027-03-25T10:00Z", ["2027-03-25T10:00Z", "2027-04-01T09:00Z"]),
        ("RRULE:FREQ=DAILY;COUNT=1", "2027-03-25T10:00:00.5Z", ["2027-03-25T10:00:01Z"]),
        ("DTSTART:20270301 RRULE:FREQ=DAILY;COUNT=1", "2027-03-25T10:00Z", ["2027-02-28T23:00Z"]),
        ("DTSTART;TZID=Asia/Tokyo:20270301T090000 RRULE:FREQ=DAILY;COUNT=1", None, ["2027-03-01T00:00Z"]),
        ("DTSTART:20270301T090000Z RRULE:FREQ=DAILY;UNTIL=20270301", None, ["2027-03-01T09:00Z"]),
        ("DTSTART:20271031T023000 RRULE:FREQ=DAILY;UNTIL=20271031T011000Z", None, ["2027-10-31T00:30Z"]),
        (
            "DTSTART:20270301 RRULE:FREQ=MONTHLY;BYDAY=MO,1TU;COUNT=2",
            None,
            ["2027-02-28T23:00Z", "2027-03-01T23:00Z"],
        ),
        (
            "DTSTART:20270303T120000 RRULE:FREQ=WEEKLY;BYDAY=MO,FR;BYSETPOS=1;COUNT=1",
            None,
            ["2027-03-08T11:00Z"],
        ),
    ],
)
def test_starts_and_ends(text, starts_at, times):
    schedule = parse(text, "Europe/Paris", starts_at=starts_at and at(starts_at))
    assert list(islice(schedule.times_after(START), 5)) == [*map(at, times)]


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ("FREQ=DAILY;BYMONTH=2;BYMONTHDAY=30", "never fires"),
        ("FREQ=DAILY;INTERVAL=7;BYDAY=MO", "never fires"),
        ("FREQ=YEARLY;BYDAY=MO,TU,WE,TH,FR;BYSETPOS=300;COUNT=9", "never fires"),
        ("FREQ=DAILY;UNTIL=20270101", "never fires"),
        ("FREQ=HOURLY", "use cron or @every"),
        ("FREQ=DAILY;INTERVAL=0", "from 1 to"),
        ("FREQ=YEARLY;INTERVAL=51", "50 years"),
        ("FREQ=YEARLY;COUNT=9999", "100 years"),
        ("FREQ=DAILY;BYSECOND=1,2", "BYSECOND"),
        ("FREQ=DAILY;COUNT=2;UNTIL=20280101", "not both"),
        ("FREQ=DAILY;UNTIL=20270230", "UNTIL is a date"),
        ("FREQ=WEEKLY;BYDAY=2TU", "needs FREQ=MONTHLY"),
        ("FREQ=MONTHLY;BYDAY=6TU", "from 1 to 5"),
        ("FREQ=WEEKLY;BYDAY=TUE", "not one of MO"),
        ("FREQ=WEEKLY;BYMONTHDAY=1", "cannot be used"),
        ("FREQ=WEEKLY;BYEASTER=0", "not a part"),
        ("FREQ=DAILY EXDATE:20270317T110000", "use a calendar"),
    ],
)
def test_a_refused_rule_names_the_cause(rule, words):
    with pytest.raises(ValidationError, match=words):
        parse(f"DTSTART:20270316T110000 RRULE:{rule}")


def test_a_rule_needs_a_start():
    with pytest.raises(ValidationError, match="or set starts_at"):
        parse("RRULE:FREQ=DAILY")


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ("WEEKLY;INTERVAL=2", "every 2 weeks on Tuesday, from 2027-03-16"),
        ("DAILY;COUNT=3", "every day, from 2027-03-16, 3 times"),
        ("YEARLY", "every year on day 16 of the month in March, from 2027-03-16"),
        (
            "MONTHLY;BYDAY=2TU,-1FR",
            "every month on the 2nd Tuesday of the month and the last Friday of the month",
        ),
        ("MONTHLY;BYDAY=FR;BYMONTHDAY=13", "every month on day 13 of the month if that is Friday, from"),
        (
            "MONTHLY;BYDAY=MO,TU,WE,TH,FR;BYSETPOS=-2",
            "every month on Monday to Friday, but only the 2nd to last",
        ),
    ],
)
def test_rules_in_words(rule, words):
    assert parse(f"DTSTART:20270316T110000 RRULE:FREQ={rule}").describe().startswith(f"At 11:00 {words}")


def test_a_calendar_in_words():
    assert parse("0 18 L * *", "UTC", str(ClosedDays(WEEK, on_closed_day="previous"))).describe() == (
        "At 18:00 on the last day of the month, or on the previous open day if that day is closed"
    )


@pytest.mark.parametrize(
    "typed", ["mon-fri", "Monday to Friday", "Mon\u2013Wed, thu fri", ["mon-thu", "FRI"]]
)
def test_typed_weekdays(typed):
    assert read_weekdays(typed) == WEEK


@pytest.mark.parametrize(
    "typed",
    [
        "\ufeff2027-12-24\r\n\r\n2027/12/25; 2027-12-26,",
        "2027-12-24 \u2013 2027-12-26",
        [date(2027, 12, 24), "2027-12-25..2027-12-26"],
    ],
)
def test_typed_dates(typed):
    assert read_dates(typed) == {date(2027, 12, day) for day in (24, 25, 26)}


@pytest.mark.parametrize("typed", [("de", "by"), ("Germany", "Bayern"), ("DEU", " DE-BY ")])
def test_typed_regions(typed):
    assert read_region(*typed) == ("DE", "BY")


@pytest.mark.parametrize(
    ("read", "typed", "words"),
    [
        (read_weekdays, [""], "At least one"),
        (read_weekdays, [[0, 1]], "Name the open weekdays"),
        (read_weekdays, ["mon#2"], "every week"),
        (read_dates, ["01/02/2027"], "year first"),
        (read_dates, [[datetime.combine(date(2027, 1, 2), time(9))]], "only the date"),
        (read_dates, ["2027-02-01..2027-01-01"], "backwards"),
        (read_dates, ["2027-01-01..8000-01-01"], "at most 1000"),
        (read_region, ["XX", ""], "ISO code"),
        (read_region, ["DE", "Texas"], "It has: BB"),
        (read_region, ["", "BY"], "needs a country"),
        (ClosedDays.parse, ["1,2;DE"], "damaged"),
    ],
)
def test_a_refused_calendar_names_the_cause(read, typed, words):
    with pytest.raises(ValidationError, match=words):
        read(*typed)


def test_without_the_extra_only_public_holidays_are_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "holidays", None)
    assert parse("1 2 * * *", "UTC", str(ClosedDays(WEEK))).next_after(START)
    with pytest.raises(ValidationError, match=r"\[holidays\]"):
        parse("1 2 * * *", "UTC", str(ClosedDays(WEEK, "NZ")))
