import json
from datetime import UTC, datetime, timedelta
from itertools import islice
from pathlib import Path

import pytest
from django.core.exceptions import ValidationError
from hypothesis import given, settings
from hypothesis import strategies as st

from django_sched.schedules import get_zone, is_after, kind_of, parse

NOW = datetime(2027, 1, 1, tzinfo=UTC)


def cases(name):
    path = Path(__file__).parent.parent / "cases" / f"{name}.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()]


def upcoming(schedule, after=NOW, count=20):
    return list(islice(schedule.times_after(after), count))


@pytest.fixture(autouse=True)
def default_settings(settings):
    settings.SCHED = {}
    settings.TIME_ZONE = "UTC"


@pytest.mark.parametrize("case", cases("schedules"), ids=lambda case: f"{case['schedule']} {case['tz']}")
def test_fire_times(case):
    expected = [datetime.fromisoformat(time) for time in case["next"]]
    schedule = parse(case["schedule"], case["tz"])
    assert upcoming(schedule, datetime.fromisoformat(case["after"]), len(expected)) == expected
    assert schedule.span(expected[0], expected[-1], keep=99) == (len(expected), expected)


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        *((case["typed"], case["same_as"]) for case in cases("typed")),
        ("0 9 * * mon\u2013fri", "0 9 * * 1-5"),
        ("\ufeff\u201c0 9 \u2217 \u2217 \u2217\u201d\r\n", "0 9 * * *"),
        ("0, 30 9 * * Mon - Fri", "0,30 9 * * 1-5"),
        ("0 9 * Sept Tues,Thurs", "0 9 * 9 2,4"),
        ("0 9 * * 5-0", "0 9 * * 0,5,6"),
        ("0 9 * * 7-2", "0 9 * * 0-2"),
        ("0 9 * * FriL", "0 9 * * 5L"),
        ("0 9 * * Monday#2", "0 9 * * 1#2"),
        ("*/60 * * * *", "@hourly"),
        ("@AT 2027-3-1t9:00", "@at 2027-03-01 09:00:00"),
        ("@at 2027-03-01 11:00 +02:00", "@at 2027-03-01 09:00 UTC"),
    ],
)
def test_typed_forms(typed, clean):
    assert upcoming(parse(typed)) == upcoming(parse(clean)) != []


@pytest.mark.parametrize("case", cases("refused"), ids=lambda case: case["why"])
def test_refused(case):
    with pytest.raises(ValidationError) as refusal:
        parse(case["schedule"])
    assert len(refusal.value.messages) == 1


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("0 24 * * *", 'hour field, "24" is not a number from 0 to 23'),
        ("*/90 * * * *", '"@every 90m"'),
        ("0 22-2 * * *", '"22-23,0-2"'),
        ("0 0 * * sat-mon", '"6,0-1"'),
        ("0 0 * * mon#6", "from 1 to 5"),
        ("0 0 12 * * ?", '"0 12 * * *"'),
        ("*/30 * * * * *", '"@every 30s"'),
        ("0 0 * * * /usr/bin/backup --all", '"0 0 * * *"'),
        ("CRON_TZ=UTC 0 0 * * *", "time zone"),
        ("0 0 30 2 *", "never fires"),
        ("0 0 */31 * mon#2", "never fires"),
        ("every 5 minutes", '"@every 5 minutes"'),
        ("@dayly", '"@daily"'),
        ("@after extract", 'remove "extract"'),
        ("@every 29s", "at least 30s"),
        ("@at 2027-03-01", "24-hour time"),
        ("@at 03/01/2027 09:00", "24-hour time"),
        ("@at 2027-03-01 9:00 pm", "24-hour time"),
        ("@at 2027-02-30 09:00", "no such time"),
        ("@at 9999-12-31 23:59 -05:00", "no such time"),
        ("DTSTART:99991231T000000 RRULE:FREQ=DAILY", "1900 to 8999"),
        ("100%s * * * *", '"100%s"'),
        ("1," * 300 + "1 * * * *", "at most 500 characters"),
        (None, "is text"),
    ],
)
def test_a_refusal_names_the_cause(text, words):
    with pytest.raises(ValidationError) as refusal:
        parse(text)
    assert words in refusal.value.messages[0]


def test_a_time_that_the_zone_always_skips_is_refused():
    assert parse("*/20 2 * 3 sun#2").next_after(NOW)
    with pytest.raises(ValidationError, match="America/New_York always skip"):
        parse("*/20 2 * 3 sun#2", "America/New_York")


@pytest.mark.parametrize(
    ("typed", "kind", "text", "description"),
    [
        ("00 09 ? * Monday-FRI", "cron", "0 9 * * mon-fri", "At 09:00 on Monday to Friday"),
        ("@Hourly", "cron", "@hourly", "Every hour"),
        ("@every 90 min", "every", "@every 1h30m", "Every 1h30m"),
        ("@at 2027-3-1T9:00", "at", "@at 2027-03-01 09:00", "Once, at 2027-03-01 09:00"),
        ("@at 2027-03-01 09:00:30Z", "at", "@at 2027-03-01 09:00:30+00:00", "Once, at 2027-03-01 18:00:30"),
        (" @AFTER\u200b\n", "after", "@after", "Whenever its prerequisites run"),
        ("@manual", "manual", "@manual", "Only when started by hand"),
    ],
)
def test_kinds(typed, kind, text, description):
    schedule = parse(typed, "Asia/Tokyo")
    assert (schedule.kind, schedule.text, schedule.describe()) == (kind, text, description)
    assert schedule.interval == (timedelta(minutes=90) if kind == "every" else None)
    assert kind_of(typed) == kind
    assert is_after(typed) == (kind == "after")


@pytest.mark.parametrize(
    ("text", "description"),
    [
        ("* * * * *", "Every minute"),
        ("*/45 * * * *", "Every hour at minutes 0 and 45"),
        ("*/15 9-17 * * *", "Every 15 minutes from 09:00 to 17:45"),
        ("*/10 9,17 * * *", "Every 10 minutes during hours 9 and 17"),
        ("5 */2 * * *", "Every 2 hours at minute 5"),
        ("0 */5 * * *", "At minute 0 of hours 0, 5, 10, 15 and 20"),
        ("0 0 1-31 * mon", "At 00:00 every day"),
        ("0 0 1 * 0-7", "At 00:00 every day"),
        ("0 0 13 * fri", "At 00:00 on day 13 of the month and on Friday"),
        ("0 0 1-7 * */7", "At 00:00 on days 1 to 7 of the month if that is Sunday"),
        ("0 0 L 1,7 *", "At 00:00 on the last day of the month in January and July"),
        ("0 9,17 * * mon#2", "At 09:00 and 17:00 on the second Monday of the month"),
    ],
)
def test_descriptions(text, description):
    assert parse(text).describe() == description


def test_parsing_follows_the_settings(settings):
    assert parse("@every 1m").zone.key == "UTC"
    settings.TIME_ZONE = "Asia/Tokyo"
    assert parse("@every 1m").zone.key == "Asia/Tokyo"
    settings.SCHED = {"MIN_INTERVAL": "2m"}
    with pytest.raises(ValidationError, match="at least 2m"):
        parse("@every 1m")


@pytest.mark.parametrize("typed", ["America/New_York", " america / new york\n", "AMERICA/NEW_YORK"])
def test_typed_zones(typed):
    assert get_zone(typed).key == "America/New_York"


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("Europe/Pariss", 'Did you mean "Europe/Paris"'),
        ("new york", 'Did you mean "America/New_York"'),
        ("UTC+2", "name a place"),
        ("America", "not a time zone"),
        ("../zoneinfo/UTC", "not a time zone"),
        ("/usr/share/zoneinfo/UTC", "not a time zone"),
        ("localtime", "not a time zone"),
        ("a\0b" * 1000, "not a time zone"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_refused_zones(typed, words):
    with pytest.raises(ValidationError, match=words):
        get_zone(typed)


pieces = st.sampled_from([*"*?,-/#L0 ", "1", "5", "7", "29", "31", "60", "LW", "mon", "SUN", "feb", "\u0663"])
terms = st.sampled_from(["*", "*", "1", "2", "7", "*/2", "1-5", "2/3"]) | st.lists(
    pieces, min_size=1, max_size=4
).map("".join)
RULE_PIECES = [
    "DAILY",
    "YEARLY",
    ";BYDAY=",
    "-53MO",
    ";COUNT=",
    "2",
    ";UNTIL=99991231T235959Z",
    ";",
    ",",
    "\u0663",
]
texts = st.one_of(
    st.text(max_size=30),
    st.lists(terms, min_size=5, max_size=6).map(" ".join),
    st.text("0123456789.:, -hmsMd", max_size=12).map("@every {}".format),
    st.lists(st.sampled_from(RULE_PIECES), max_size=4)
    .map("".join)
    .map("DTSTART:20270316 RRULE:FREQ={}".format),
    st.datetimes().map("@at {}".format),
    st.text(" @\u00a0\"'", max_size=3).map("{0}after".format),
)


@settings(derandomize=True, deadline=None, database=None, max_examples=400)
@given(texts, st.sampled_from(["", "Australia/Lord_Howe"]))
def test_any_text_is_read_or_refused(text, zone):
    try:
        schedule = parse(text, zone)
    except ValidationError as refusal:
        assert len(refusal.messages) == 1
        assert not is_after(text)
        return
    assert schedule.describe()
    assert kind_of(text) == schedule.kind
    assert parse(schedule.text, zone) == schedule
    times = upcoming(schedule, count=3)
    assert sorted({NOW, *times}) == [NOW, *times]
