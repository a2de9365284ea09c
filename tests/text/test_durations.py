from datetime import timedelta

import pytest
from django.core.exceptions import ValidationError
from django.utils.duration import duration_string
from hypothesis import given, settings
from hypothesis import strategies as st

from django_sched import limits
from django_sched.text.durations import describe_duration, format_duration, parse_duration

quick = settings(derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [
        ("90s", 90),
        ("1h 30m", 5400),
        ("1H30M", 5400),
        ("1.5H", 5400),
        (".5h", 1800),
        ("5 minutes", 300),
        ("\ufeff5\u00a0Min ", 300),
        ("\u201c20m\u201d", 1200),
        ("1 hour, 5 minutes and 2 seconds", 3902),
        ("30 days", 2_592_000),
        ("2w", 1_209_600),
        ("350MS", 0.35),
        ("0", 0),
        ("0s", 0),
        ("1:30:00", 5400),
        (timedelta(minutes=2), 120),
    ],
)
def test_reads(typed, seconds):
    assert parse_duration(typed) == timedelta(seconds=seconds)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        (30, '"30s"'),
        (1.5, '"1.5s"'),
        ("30", '"30m"'),
        ("1h30", '"30m"'),
        ("5M", "minutes or months"),
        ("5mm", "not a unit"),
        ("2 months", "no fixed length"),
        ("1:30", '"1h30m" or "1m30s"'),
        ("1,5h", '"1.5h"'),
        ("1.2.3s", "no unit"),
        ("-5m", "negative"),
        ("\u22125m", "negative"),
        (timedelta(seconds=-1), "negative"),
        ("36501d", "at most"),
        ("9" * 400 + "d", "at most"),
        (timedelta.max, "at most"),
        ("1s" * 1000, "characters"),
        ("", "not a duration"),
        ("soon", "not a duration"),
        (None, "timedelta or text"),
        (True, "timedelta or text"),
    ],
)
def test_refuses(typed, message):
    with pytest.raises(ValidationError, match=message):
        parse_duration(typed)


@quick
@given(st.timedeltas(timedelta(0), limits.DURATION))
def test_reads_back_what_is_written(duration):
    for write in (format_duration, duration_string, str):
        assert parse_duration(write(duration)) == duration


@pytest.mark.parametrize(
    ("seconds", "exact", "rounded"),
    [
        (0, "0s", "0 s"),
        (0.35, "350ms", "350 ms"),
        (0.9999, "999.9ms", "1 s"),
        (1.54, "1s540ms", "1.5 s"),
        (59.7, "59s700ms", "1 min"),
        (5400, "1h30m", "1 h 30 min"),
        (7510, "2h5m10s", "2 h 5 min"),
        (86_399, "23h59m59s", "1 day"),
        (180_060, "2d2h1m", "2 days 2 h"),
    ],
)
def test_writes(seconds, exact, rounded):
    assert format_duration(timedelta(seconds=seconds)) == exact
    assert describe_duration(timedelta(seconds=seconds)) == rounded
