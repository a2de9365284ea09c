"""What the parser suggests for the spellings of other systems."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from django.core.exceptions import ValidationError
from hypothesis import given, settings
from hypothesis import strategies as st

from django_sched.schedules import parse


@pytest.fixture(autouse=True)
def default_settings(settings):
    settings.SCHED = {}


def refusal(text):
    with pytest.raises(ValidationError) as caught:
        parse(text, "UTC")
    [message] = caught.value.messages
    return message


def suggestions(message):
    return re.findall(r'"([^"]+)"', message.partition("Did you mean")[2])


@pytest.mark.parametrize(
    ("typed", "words", "expected"),
    [
        ("0 2 * * ? *", "AWS", ["0 2 * * *"]),
        ("0 0 1 * ? *", "AWS", ["0 0 1 * *"]),
        ("0 15 ? * 2-6 *", "AWS", ["0 15 * * mon-fri"]),
        ("cron(0 2 * * ? *)", "AWS", ["0 2 * * *"]),
        ("cron(0/10 * ? * MON-FRI *)", "AWS", ["0/10 * * * mon-fri"]),
        ("rate(5 minutes)", "AWS", ["@every 5 minutes"]),
        ("at(2027-03-01T09:00:00)", "AWS", ["@at 2027-03-01 09:00:00"]),
        ("0 2 * * ? 2028", "no year field", []),
        ("0 9 15W * ? *", "AWS", []),
        ("0 0 12 ? * 2-6", "Quartz", ["0 12 * * mon-fri"]),
        ("0 15 10 ? * 6L", "Quartz", ["15 10 * * friL"]),
        ("0 15 10 ? * 6#3", "Quartz", ["15 10 * * fri#3"]),
        ("0 15 10 ? * 2/2 *", "Quartz", ["15 10 * * mon-sat/2"]),
        ("0 15 10 ? * L", "Quartz", ["15 10 * * sat"]),
        ("0 15 10 ? * 0", "from 1 to 7", []),
        ("30 15 10 * * ?", "on the minute", []),
        ("H 2 * * *", "Jenkins", ["0 2 * * *"]),
        ("H/15 H(9-16)/2 H * *", "Jenkins", ["*/15 9-16/2 1 * *"]),
        ("H H 1 * 1", "either day field", []),
        ("Mon..Fri 09:00", "systemd", ["0 9 * * mon-fri"]),
        ("OnCalendar=*-*-01 02:30:00", "systemd", ["30 2 1 * *"]),
        ("OnCalendar=weekly", "systemd", ["0 0 * * mon"]),
        ("*:0/15", "systemd", ["0/15 * * * *"]),
        ("*-*~01 18:00", "systemd", ["0 18 L * *"]),
        ("Sat *-*-1..7 18:00", "either day field", []),
        ("every day at 9am", "words", ["0 9 * * *"]),
        ("every month", "words", ["@monthly"]),
        ("every other monday", "INTERVAL=2", []),
        ("0 9 * * * Europe/Paris", "time zone", ["0 9 * * *"]),
        ("@daily 12am", "words", ["0 0 * * *"]),
        ("weekdays at 07:30", "words", ["30 7 * * mon-fri"]),
        ("every weekday at 7", "words", ["0 7 * * mon-fri"]),
        ("weekends 9:00", "words", ["0 9 * * sat,sun"]),
        ("at noon on Mondays and Thursdays", "words", ["0 12 * * mon,thu"]),
        ("Monday to Friday, 5:30 p.m.", "words", ["30 17 * * mon-fri"]),
        ("every hour", "words", ["@every 1h"]),
        ("every weekday", "mon-fri", []),
        ("every other monday at 9", "", []),
        ("every 2 days at 9am", "", []),
        ("every 5 seconds", "at least 30s", []),
        ("0 0 12 * * *", "seconds", ["0 12 * * *", "0 0 12 * *"]),
        ("0 30 9 * * mon-fri", "seconds", ["30 9 * * mon-fri"]),
        ("*/30 * 9 * * *", "seconds", ["*/30 * 9 * *"]),
        ("*/90 9-17 * * *", "starts over", []),
        ("0 */36 * * *", "starts over", ["@every 36h"]),
        ("5m", "", ["@every 5m"]),
        ("@evry 5m", "not a schedule", ["@every 5m"]),
        ("@biweekly", "not a schedule", []),
        ("2027-03-01 09:00:00+00:00", "@at", ["@at 2027-03-01 09:00:00+00:00"]),
        (datetime(2027, 3, 1, 9, tzinfo=UTC), "run_at", []),
    ],
)
def test_a_suggestion_means_what_was_typed(typed, words, expected):
    message = refusal(typed)
    assert words in message
    assert suggestions(message) == expected
    assert all(parse(each, "UTC") for each in expected)


@pytest.mark.parametrize(
    ("field", "numbers"),
    [
        ("1", {1}),
        ("7", {7}),
        ("1,3-4", {1, 3, 4}),
        ("*/2", {1, 3, 5, 7}),
        ("4/2", {4, 6}),
        ("1-7/3", {1, 4, 7}),
    ],
)
def test_quartz_counts_weekdays_from_sunday(field, numbers):
    [suggestion] = suggestions(refusal(f"0 0 12 ? * {field}"))
    start = datetime(2027, 1, 1, 12, tzinfo=UTC)
    _count, times = parse(suggestion, "UTC").span(start, start + timedelta(days=7), keep=9)
    assert {time.isoweekday() % 7 + 1 for time in times[1:]} == numbers


def test_a_wrapped_range_keeps_its_step():
    assert '"21,23,1,3"' in refusal("0 21-4/2 * * *")


FIELDS = ["*", "*", "?", "0", "0", "2", "31", "2-6", "*/90", "*/5", "H", "L", "6#3", "feb", "2028", "\u0663"]
WORDS = [
    "every",
    "@every",
    "@dayly",
    "day",
    "weekdays",
    "at",
    "9am",
    "25:00",
    "07:30",
    "Mon..Fri",
    "*-*-31",
    "5s",
]


@settings(derandomize=True, deadline=None, database=None, max_examples=500)
@given(
    st.lists(st.sampled_from(FIELDS), min_size=5, max_size=7) | st.lists(st.sampled_from(WORDS), max_size=4)
)
def test_every_suggestion_is_accepted(words):
    try:
        parse(" ".join(words), "UTC")
    except ValidationError as error:
        assert all(parse(each, "UTC") for each in suggestions(error.messages[0]))
