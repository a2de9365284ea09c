from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime
from functools import partial

import pytest
from django.core.exceptions import ValidationError
from django.db import connection, connections
from django.db.models import ProtectedError

from django_sched import api, testing
from django_sched.models import Calendar, Command, Cursor, Task
from django_sched.models.calendar import with_old_calendar
from tests.admin.pages import url, visit
from tests.commands import sched

pytestmark = pytest.mark.django_db

NOTHING = "tests.testapp.jobs.basic.nothing"
FRIDAY = "2030-12-20 12:00"


def test_a_calendar_is_stored_in_its_usual_spelling():
    closed = (day for day in ["2030/12/27", date(2030, 12, 24), "2030-12-28 to 2030-12-29"])
    api.add_calendar(
        " office ", country="germany", subdivision="by", weekdays="Sunday-Thursday", closed=closed
    )
    stored = Calendar.objects.values_list(
        "name", "weekdays", "country", "subdivision", "closed", "open"
    ).get()
    assert stored == ("office", "mon-thu,sun", "DE", "BY", "2030-12-24\n2030-12-27..2030-12-29", "")


def test_adding_again_replaces():
    first = api.add_calendar("office", country="DE")
    assert api.add_calendar("office", closed=["2030-12-24"]).pk == first.pk
    assert Calendar.objects.values_list("country", "closed").get() == ("", "2030-12-24")


@pytest.mark.parametrize(
    ("arguments", "fields"),
    [
        ({"name": " "}, {"name"}),
        ({"name": "a\0b"}, {"name"}),
        ({"name": "a" * 101}, {"name"}),
        ({"weekdays": [], "closed": "24.12.2030", "country": "Narnia"}, {"weekdays", "closed", "country"}),
        ({"weekdays": "fri-mon"}, {"weekdays"}),
        ({"country": "US", "subdivision": "BY"}, {"subdivision"}),
        ({"closed": ["2030-12-24"], "open": ["2030-12-24"]}, {"open"}),
    ],
)
def test_a_bad_calendar_is_refused_by_field(arguments, fields):
    with pytest.raises(ValidationError) as refusal:
        api.add_calendar(**{"name": "office", **arguments})
    assert refusal.value.message_dict.keys() == fields
    assert not Calendar.objects.exists()


def add(schedule, name="job", **fields):
    return api.add(schedule, NOTHING, name=name, timezone="UTC", calendar="office", **fields)


def times(runs, name="job"):
    return [f"{run.scheduled_for:%d %H:%M}" for run in runs if run.task.name == name]


@pytest.mark.parametrize("edit", [partial(api.add_calendar, "office"), Calendar.objects.update])
def test_an_edit_moves_the_tasks_of_a_running_scheduler(edit):
    api.add_calendar("office")
    with testing.Clock(FRIDAY + "Z") as clock:
        add("0 9 * * *")
        add("0 9 24 * *", "next", on_closed_day="next")
        add("@every 13h", "interval")
        assert times(clock.advance("3d")) == ["23 09:00"]
        edit(closed="2030-12-24..2030-12-26", open="2030-12-28")
        runs = clock.advance("6d")
    assert times(runs) == ["27 09:00", "28 09:00"]
    assert times(runs, "next") == ["27 09:00"]
    assert times(runs, "interval") == ["23 18:00", "27 00:00", "27 13:00", "28 02:00", "28 15:00"]


def test_a_backfill_and_a_rule_without_dtstart_respect_it():
    api.add_calendar("office", closed=["2026-12-22"])
    task = add("RRULE:FREQ=DAILY;INTERVAL=2", starts_at=datetime.fromisoformat("2026-12-18 09:00Z"))
    assert [time.day for time in api.backfill_times(task, "2026-12-17", "2026-12-29")] == [18, 24, 28]


def test_saving_without_a_change_disturbs_no_task():
    calendar = api.add_calendar("office")
    add("@daily")
    Command.objects.all().delete()
    calendar.name = "renamed"
    calendar.save()
    assert not Command.objects.exists()


def test_a_stale_task_does_not_bring_back_the_old_days():
    api.add_calendar("office")
    stale = add("@daily")
    calendar = api.add_calendar("office", weekdays="sat")
    stale.save()
    assert Task.objects.get().closed_days == str(calendar.closed_days())


def test_an_edit_that_would_stop_a_task_for_good_is_refused():
    calendar = api.add_calendar("office")
    add("0 9 * * fri")
    calendar.weekdays = "mon-thu"
    for attempt in calendar.full_clean, calendar.save:
        with pytest.raises(ValidationError, match=r'"job" first\. This never fires'):
            attempt()
    assert Calendar.objects.get().weekdays == ""
    with pytest.raises(ProtectedError):
        calendar.delete()


def test_a_finished_task_neither_blocks_an_edit_nor_breaks():
    api.add_calendar("office")
    with testing.Clock(FRIDAY) as clock:
        add("@at 2030-12-23 09:00")
        assert times(clock.advance("4d")) == ["23 09:00"]
        api.add_calendar("office", weekdays="tue-fri")
    assert Task.objects.get().timing.parse().kind == "at"


@pytest.mark.django_db(transaction=True)
def test_concurrent_edits_and_additions_leave_every_task_up_to_date():
    def edit_and_add(number):
        try:
            api.add_calendar("office", closed=[date(2030, 1, number)])
            add("@daily", f"job {number}")
        finally:
            connections.close_all()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(edit_and_add, range(1, 21)))
    assert [task.closed_days for task in Task.objects.all()] == [
        str(Calendar.objects.get().closed_days())
    ] * 20


def test_an_upsert_moves_the_tasks():
    api.add_calendar("office")
    add("0 9 * * *")
    target = {"unique_fields": ["name"]} if connection.features.supports_update_conflicts_with_target else {}
    Calendar.objects.bulk_create(
        [Calendar(name="office", weekdays="sun")], update_conflicts=True, update_fields=["weekdays"], **target
    )
    assert Task.objects.get().next_run_at.isoweekday() == 7


def test_a_running_scheduler_runs_a_moved_occurrence_once():
    api.add_calendar("office")
    with testing.Clock(FRIDAY + "Z") as clock:
        add("0 9 23 * *", "ran", on_closed_day="next")
        add("0 9 24 * *", "to come", on_closed_day="previous")
        assert times(clock.advance("3d"), "ran") == ["23 09:00"]
        api.add_calendar("office", closed="2030-12-24")
        runs = clock.advance("1h")
        api.add_calendar("office", closed="2030-12-23")
        runs += clock.advance("5d")
    assert (times(runs, "ran"), times(runs, "to come")) == ([], ["23 09:00"])


def test_the_form_and_check_name_the_days_that_a_country_alone_leaves_open(admin_client):
    assert (
        "Easter Monday"
        in visit(admin_client, "calendar_add").press("Save", name="office", country="GB").words
    )
    assert "Easter Monday" in visit(admin_client, "calendar_change", Calendar.objects.get()).words
    add("@daily")
    result = sched("check")
    assert (result.code, "Easter Monday" in result.err) == (0, True)


def test_the_form_takes_categories_and_names(admin_client):
    typed = {
        "name": "office",
        "country": "SE",
        "categories": "de_facto",
        "closed": "2030-01-02 <b>Stocktaking",
    }
    visit(admin_client, "calendar_add").press("Save", **typed)
    page = admin_client.get(url("calendar_change", Calendar.objects.get()), {"year": 2030}).content.decode()
    assert "Wed 2 Jan</strong>: &lt;b&gt;Stocktaking" in page
    assert "Tue 24 Dec</strong>" in page


def test_the_sweep_finds_an_edit_that_sent_no_signal(world):
    api.add_calendar("office", weekdays="sun")
    world.add("one", "0 9 * * *", calendar="office")
    world.advance("1m")
    Calendar.objects.update(weekdays="mon-sun")
    for _part in range(3):  # each sweep looks at a third of the tasks
        world.settle(sweep=True)
    assert Cursor.objects.get().next_at == datetime.fromisoformat("2030-01-01 09:00Z")


def test_copies_that_differ_only_at_their_ends_are_told_apart(world):
    api.add_calendar("office", closed="2031-01-01..2033-01-01")
    tasks = [world.add(name, "0 9 * * *", calendar="office") for name in "abc"]
    world.advance("1m")
    assert with_old_calendar(Task.objects.all()) == []
    Cursor.objects.filter(task=tasks[1]).update(
        closed_days=tasks[1].closed_days.replace("20330101", "20330102")
    )
    assert with_old_calendar(Task.objects.all()) == [tasks[1].pk]


@pytest.mark.parametrize(
    ("edit", "words"), [({"closed": "soon"}, "not a date"), ({"weekdays": "sat"}, "never")]
)
def test_a_bad_edit_that_was_not_checked_stops_its_tasks_until_it_is_mended(world, edit, words):
    api.add_calendar("office")
    world.add("one", "0 9 * * mon-fri", calendar="office")
    Calendar.objects.update(**edit)
    world.advance("1d")
    assert (len(world.runs("one")), words in Cursor.objects.get().problem) == (0, True)
    api.add_calendar("office")
    world.advance("1d")
    assert len(world.runs("one")) == 1


def test_a_single_time_moves_when_its_day_is_closed_later():
    with testing.Clock(FRIDAY) as clock:
        api.add_calendar("office")
        api.add("@at 2030-12-23 12:00", NOTHING, calendar="office", on_closed_day="next")
        clock.advance("1h")

        api.add_calendar("office", closed=["2030-12-23"])

        assert [run.scheduled_for.day for run in clock.advance("7d")] == [24]
