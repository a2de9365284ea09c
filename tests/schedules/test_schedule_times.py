from datetime import UTC, date, datetime, timedelta
from itertools import islice, takewhile
from zoneinfo import ZoneInfo

import pytest
from cronsim import CronSim
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from django_sched.schedules import parse

NEW_YORK = "America/New_York"
at = datetime.fromisoformat

# A day on which each zone's offset changes: by an hour, half an hour, two hours or a day, or at midnight.
TRANSITIONS = [
    (NEW_YORK, "2027-03-14"),
    (NEW_YORK, "2027-11-07"),
    ("Australia/Lord_Howe", "2027-04-04"),
    ("Australia/Lord_Howe", "2027-10-03"),
    ("America/Santiago", "2027-04-04"),
    ("America/Santiago", "2027-09-05"),
    ("Europe/Dublin", "2027-10-31"),
    ("Antarctica/Troll", "2027-03-28"),
    ("Antarctica/Troll", "2027-10-31"),
    ("Pacific/Apia", "2011-12-30"),
]
lines = st.tuples(
    st.sampled_from(["0", "30", "*/20", "0,15,45", "*/7", "29-31"]),
    st.sampled_from(["*", "0", "1", "2", "23", "0-3", "*/2", "0-23"]),
    st.sampled_from(["* * *", "* * *", "* * sun", "*/2 * *", "L * sat"]),
).map(" ".join)
quick = settings(derandomize=True, deadline=None, database=None, max_examples=150)


def walk(schedule, after, until):
    return list(takewhile(lambda time: time <= until, schedule.times_after(after)))


@pytest.mark.parametrize("zone", [NEW_YORK, "Australia/Lord_Howe", "America/Santiago"])
@pytest.mark.parametrize("line", ["30 2 * * *", "30 1 * * *"])
def test_a_daily_job_runs_once_on_each_day_of_a_year(line, zone):
    schedule = parse(line, zone)
    times = walk(schedule, *(datetime(year, 1, 1, tzinfo=schedule.zone) for year in (2027, 2028)))
    days = [time.astimezone(schedule.zone).date() for time in times]
    assert days == [date(2027, 1, 1) + timedelta(days=n) for n in range(365)]
    assert schedule.span(times[0], times[-1], keep=365) == (365, times)


@quick
@given(
    lines, st.sampled_from(TRANSITIONS), st.integers(-100, 30), st.integers(0, 150 * 60), st.integers(0, 60)
)
def test_span_agrees_with_walking(line, transition, start_hours, minutes, keep):
    zone, day = transition
    schedule = parse(line, zone)
    first = schedule.next_after(at(f"{day}T00:00Z") + timedelta(hours=start_hours))
    until = first + timedelta(minutes=minutes)
    times = [first, *walk(schedule, first, until)]
    assert schedule.span(first, until, keep) == (len(times), times[-keep:] if keep else [])
    assert schedule.latest_at_or_before(until) == times[-1]


@quick
@given(
    st.sampled_from(["0 0", "5/20 9-17/4", "*/7 23"]),
    st.sampled_from(["*", "*/10", "13", "L", "LW", "1,L", "20/3", "2-9/3"]),
    st.sampled_from(["*", "2", "*/5", "nov-dec", "3/4"]),
    st.sampled_from(["*", "*/2", "7", "1/2", "5-7", "mon#2", "7#1,3", "0L", "5L,2#4"]),
)
def test_cron_agrees_with_another_implementation(times, day, month, weekday):
    line, start = f"{times} {day} {month} {weekday}", at("2027-01-01T00:00Z")
    expected = list(islice(CronSim(line, start), 40))
    assume(expected)
    assert list(islice(parse(line, "UTC").times_after(start), 40)) == expected


@pytest.mark.parametrize(
    ("text", "latest"),
    [
        ("0 0 29 2 *", "2024-02-29T00:00Z"),
        ("@daily", "2027-01-01T00:00Z"),
        ("@every 7h", "2026-12-31T20:00Z"),
        ("@at 2027-01-01 00:00", "2027-01-01T00:00Z"),
        ("@at 2027-01-01 00:01", None),
        ("@after", None),
    ],
)
def test_the_latest_time(text, latest):
    found = parse(text, "UTC").latest_at_or_before(at("2027-01-01T00:00Z"), anchor=at("2027-01-01T10:00Z"))
    assert found == (latest and at(latest))


@pytest.mark.parametrize(("zone", "day"), TRANSITIONS)
@pytest.mark.parametrize("line", ["*/10 * * * *", "0,10,20,30,40,50 0-23 * * *"])
def test_span_can_start_and_end_inside_a_transition(line, zone, day):
    schedule = parse(line, zone)
    times = walk(schedule, at(f"{day}T00:00Z") - timedelta(hours=12), at(f"{day}T12:00Z"))
    for index, time in enumerate(times):
        assert schedule.span(time, times[-1]) == (len(times) - index, times[-1:])
        assert schedule.span(times[0], time) == (index + 1, [time])
        assert schedule.latest_at_or_before(time) == time
        assert not index or schedule.latest_at_or_before(time - timedelta.resolution) == times[index - 1]


def test_span_counts_decades_without_walking_them():
    first, until = at("2027-01-01T00:00Z"), at("2057-01-01T00:00Z")
    minutes = (until - first) // timedelta(minutes=1)
    last = [until - timedelta(minutes=1), until]
    assert parse("* * * * *", NEW_YORK).span(first, until, keep=2) == (minutes + 1, last)
    assert parse("@every 30s").span(first, until + timedelta(seconds=29)) == (2 * minutes + 1, [until])


@pytest.mark.parametrize("text", ["@daily", "@every 1d", "@at 2027-01-01 00:00"])
def test_span_of_one_or_none(text):
    schedule, first = parse(text, "UTC"), at("2027-01-01T00:00Z")
    assert schedule.span(first, first + timedelta(hours=1), keep=5) == (1, [first])
    assert schedule.span(first, first, keep=0) == (1, [])
    assert schedule.span(first, first - timedelta.resolution) == (0, [])


def test_the_two_passes_of_an_hour_are_different_questions():
    schedule, local = parse("*/30 * * * *", NEW_YORK), datetime(2027, 11, 7, 1, 10, tzinfo=ZoneInfo(NEW_YORK))
    assert schedule.next_after(local) == at("2027-11-07T05:30Z")
    assert schedule.next_after(local.replace(fold=1)) == at("2027-11-07T06:30Z")


def test_an_interval_is_elapsed_time():
    local = datetime(2027, 3, 13, 12, tzinfo=ZoneInfo(NEW_YORK))
    assert parse("@every 1d", NEW_YORK).next_after(local).isoformat() == "2027-03-14T17:00:00+00:00"


@pytest.mark.parametrize(
    ("moment", "instant"),
    [
        ("2027-03-01 09:00", "2027-03-01T14:00Z"),
        ("2027-03-14 02:30:15", "2027-03-14T07:00Z"),
        ("2027-11-07 01:30", "2027-11-07T05:30Z"),
        ("2027-11-07T01:30-05:00", "2027-11-07T06:30Z"),
    ],
)
def test_at_fires_once(moment, instant):
    assert list(parse(f"@at {moment}", NEW_YORK).times_after(at("2027-01-01T00:00Z"))) == [at(instant)]


@pytest.mark.parametrize(
    ("line", "day"),
    [
        ("0 0 L 2 *", "2027-02-28"),
        ("0 0 LW 1 *", "2027-01-29"),
        ("0 0 * * mon#2", "2027-01-11"),
        ("0 0 * * 0L", "2027-01-31"),
        ("0 0 * 2 mon#5", "2044-02-29"),
    ],
)
def test_counted_days(line, day):
    assert parse(line, "UTC").next_after(at("2027-01-01T00:00Z")) == at(f"{day}T00:00Z")


@pytest.mark.parametrize("text", ["@after", "@manual", "@at 2020-01-01 00:00", "@yearly", "@every 1d"])
@pytest.mark.parametrize("zone", [NEW_YORK, "Asia/Tokyo"])
def test_no_next_time(text, zone):
    assert parse(text, zone).next_after(datetime.max.replace(tzinfo=UTC)) is None
