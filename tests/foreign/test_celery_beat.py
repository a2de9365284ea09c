"""Imports from django-celery-beat's real tables, with fire times held against its own."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
import time_machine
from django_celery_beat import models as beat
from django_celery_beat.schedulers import ModelEntry
from hypothesis import given, settings
from hypothesis import strategies as st

from django_sched import api, schedules
from django_sched.models import Task
from django_sched.transfer.celery_beat import matching_all
from tests.commands import imported, sched
from tests.foreign.tasks import invoices

pytestmark = pytest.mark.django_db

NOW = datetime(2031, 1, 10, 8, 0, 20, tzinfo=UTC)
COLUMNS = ("minute", "hour", "day_of_month", "month_of_year", "day_of_week")


@pytest.fixture(autouse=True)
def clock():
    with time_machine.travel(NOW, tick=False) as traveller:
        yield traveller


def cron(line="0 2 * * *", zone="UTC"):
    fields = dict(zip(COLUMNS, line.split(), strict=True))
    return {"crontab": beat.CrontabSchedule.objects.create(**fields, timezone=zone)}


def interval(every, period):
    return {"interval": beat.IntervalSchedule.objects.create(every=every, period=period)}


def clocked(at):
    return {"clocked": beat.ClockedSchedule.objects.create(clocked_time=at), "one_off": True}


def periodic(**fields):
    return beat.PeriodicTask.objects.create(**{"name": "bill", "task": invoices.name, **fields})


def resumed():
    assert imported("celery-beat")[0][0] == "created"
    api.resume_all()
    return Task.objects.get()


def assert_beat_fires_at(clock, times):
    entry = ModelEntry(beat.PeriodicTask.objects.get())
    for at in times:
        clock.move_to(at - timedelta(seconds=1))
        assert not entry.is_due().is_due, at
        clock.move_to(at)
        assert entry.is_due().is_due, at
        entry = next(entry)


@pytest.mark.parametrize("zone", ["UTC", "America/New_York", "Asia/Kathmandu"])
@pytest.mark.parametrize(
    ("line", "ours"),
    [
        ("*/15 8-17 * * mon-fri", "*/15 8-17 * * 1-5"),
        ("0 22-0,5 * * fri-mon", "0 0,5,22,23 * * 0,1,5,6"),
        ("5 6 31 */2 *", "5 6 31 */2 *"),
        ("0 9 */2 * 1", "0 9 */2 * 1"),
        ("0 9 8-14 * tue", "0 9 * * 2#2"),
        ("0 9 13 * 0,5", "0 9 13 * */7,5"),
        ("0 9 1,15 * 1-5", "0 9 */31,15 * 1-5"),
        (
            "0 9 13 * fri",
            "DTSTART:20200101T000000 RRULE:FREQ=DAILY;BYDAY=FR;BYMONTHDAY=13;BYHOUR=9;BYMINUTE=0",
        ),
        ("0 9 1-31 * 3", "0 9 * * 3"),
        ("0 9 10 * 0-6", "0 9 10 * *"),
        ("*/90 9 * * */2", "0 9 * * 0,2,4,6"),
    ],
)
def test_a_crontab_fires_when_beat_does(clock, line, ours, zone):
    periodic(**cron(line, zone))
    task = resumed()
    assert (task.schedule, task.timezone) == (ours, zone)
    assert_beat_fires_at(clock, api.upcoming(task.schedule, task.timezone, count=40))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.sets(st.integers(1, 31), min_size=1), st.sets(st.integers(0, 6), min_size=1))
def test_both_day_fields_must_match(days, weekdays):
    schedule = schedules.parse(matching_all({0}, {0}, days, set(range(1, 13)), weekdays), "UTC")
    for day in (NOW.date() + timedelta(number) for number in range(800)):
        assert bool(schedule.pattern.times_on(day)) == (day.day in days and day.isoweekday() % 7 in weekdays)


def test_without_zone_awareness_celerys_own_zone_counts(settings):
    settings.DJANGO_CELERY_BEAT_TZ_AWARE = False
    periodic(**cron(zone="Asia/Tokyo"))
    assert resumed().timezone == "UTC"


@pytest.mark.parametrize(
    ("fields", "first"),
    [({"last_run_at": NOW - timedelta(minutes=10)}, 80), ({"start_time": NOW + timedelta(days=1)}, 1440)],
)
def test_an_interval_keeps_its_times(clock, fields, first):
    periodic(**interval(90, "minutes"), **fields)
    task = resumed()
    assert task.next_run_at == NOW + timedelta(minutes=first)
    assert_beat_fires_at(clock, [task.next_run_at, *api.upcoming(task.schedule, after=task.next_run_at)])


def test_a_clocked_task_in_a_repeated_hour_keeps_its_instant(clock):
    at = datetime(2031, 10, 26, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")).astimezone(UTC)
    periodic(**clocked(at))
    assert resumed().next_run_at == at
    assert_beat_fires_at(clock, [at])


def test_the_rest_is_carried_over_or_noted():
    expires = NOW.replace(hour=2, second=0) + timedelta(days=1)
    periodic(**cron(), args="[1]", kwargs='{"a": "é"}', queue="slow", expires=expires, one_off=True)
    periodic(**cron(), name="off", enabled=False, expire_seconds=30)

    (_, notes), (_, other_notes) = imported("celery-beat", "--group", "beat")

    task, off = Task.objects.order_by("pk")
    assert (task.action, task.args, task.kwargs) == ("tests.foreign.tasks.invoices", [1], {"a": "é"})
    assert (task.enabled, task.once, task.timeout, task.group) == (False, True, timedelta(seconds=60), "beat")
    assert "queue=slow" in notes
    assert (off.group, off.catch_up_window) == ("", timedelta(seconds=30))
    assert "disabled in the source" in other_notes
    api.resume(task)
    assert task.next_run_at is None  # it expires at the very instant of its next run


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (lambda: cron("0 9 * * 1-7"), "never 7"),
        (lambda: cron("0 9 30 2 *"), "never runs it"),
        (lambda: cron() | {"expires": NOW}, "has expired"),
        (lambda: interval(10, "seconds"), "MIN_INTERVAL"),
        (lambda: interval(0, "seconds") | {"last_run_at": NOW}, "MIN_INTERVAL"),
        (lambda: clocked(NOW - timedelta(days=1)), "has passed"),
        (lambda: cron() | {"one_off": True, "total_run_count": 1}, "has run"),
        (
            lambda: {"solar": beat.SolarSchedule.objects.create(event="sunset", latitude=0, longitude=0)},
            "solar",
        ),
        (lambda: cron() | {"task": "send mail"}, "knows no task"),
        (lambda: cron() | {"task": "celery.backend_cleanup"}, "own maintenance"),
        (lambda: cron() | {"args": "('eu',)"}, "not plain JSON"),
        (lambda: cron() | {"args": '[{"__type__": "date", "__value__": "2030-01-01"}]'}, "holds a date"),
    ],
)
def test_what_cannot_be_expressed_is_listed(fields, cause):
    periodic(**fields())
    [(outcome, notes)] = imported("celery-beat")
    assert (outcome, Task.objects.count()) == ("left_out", 0)
    assert cause in notes


def test_a_one_off_that_beat_has_finished_is_left_out(clock):
    entry = next(ModelEntry(periodic(**cron(), one_off=True)))
    entry.is_due()
    assert beat.PeriodicTask.objects.values_list("enabled", "total_run_count").get() == (False, 0)
    assert imported("celery-beat")[0][0] == "left_out"


def test_empty_tables_point_to_schedules_in_code():
    assert "beat_schedule" in sched("import", "celery-beat").out


def test_beat_really_cannot_run_weekday_seven():
    with pytest.raises(ValueError, match="7 > 6"):
        ModelEntry(periodic(**cron("0 9 * * 7")))


def test_repeating_changes_neither_side_and_needs_no_installed_app(settings):
    periodic(**cron())
    source = list(beat.PeriodicTask.objects.values()), beat.PeriodicTasks.last_change()
    resumed()
    settings.INSTALLED_APPS = ["django_sched"]
    assert imported("celery-beat", "--update") == [("unchanged", "")]
    assert Task.objects.get().enabled
    assert (list(beat.PeriodicTask.objects.values()), beat.PeriodicTasks.last_change()) == source
