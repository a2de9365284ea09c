from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from django.core.exceptions import ValidationError

from django_sched.rules.deadlines import parse


@pytest.mark.parametrize(
    ("typed", "stored"),
    [
        ("4h", "4h"),
        (" 90 Minutes", "1h30m"),
        ("by 06:00", "by 06:00"),
        ("By\N{NO-BREAK SPACE}6:00:00", "by 06:00"),
        ("by 6am", "by 06:00"),
        ("by 12:30 a.m.", "by 00:30"),
        ("by 12 PM", "by 12:00"),
    ],
)
def test_spellings(typed, stored):
    assert str(parse(typed)) == stored


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("06:00", "could be a time of day or a duration"),
        ("06:00:00", "could be a time of day or a duration"),
        ("by 6", "no time of day"),
        ("by 24:00", "no time of day"),
        ("by 13pm", "no time of day"),
        ("by 06:00 UTC", "time zone"),
        ("4", "no unit"),
        ("0", "at least 1s"),
    ],
)
def test_refusals(typed, cause):
    with pytest.raises(ValidationError, match=cause):
        parse(typed)


@pytest.mark.parametrize("text", ["4h", "by 06:00", "by 02:30", "by 01:30"])
@pytest.mark.parametrize("day", [datetime(2030, 3, 9, tzinfo=UTC), datetime(2030, 11, 2, tzinfo=UTC)])
def test_a_deadline_passes_exactly_at_its_time_also_when_the_clocks_change(text, day):
    deadline, zone = parse(text), ZoneInfo("America/New_York")
    for at in (day + timedelta(minutes=30 * n) for n in range(120)):
        due = deadline.of(at, zone)
        assert at < due <= at + timedelta(hours=25)
        assert deadline.passed(due - timedelta(seconds=1), zone) < at <= deadline.passed(due, zone)
