"""Calendars and their tasks, stored as 0.2.0 stored them, with its tables."""

from datetime import datetime

import pytest
from django.core.management import call_command
from django.db import connections
from django.db.migrations.loader import MigrationLoader

from django_sched.models import Calendar, Task
from django_sched.models.database import alias

RELEASED = ("django_sched", "0003_count_used_retries")
THIRD_WEEKDAY = "DTSTART:20270101T090000 RRULE:FREQ=MONTHLY;BYDAY=MO,TU,WE,TH,FR;BYSETPOS=3"


def at(day):
    return day and datetime.fromisoformat(f"2027-{day} 09:00Z")


@pytest.mark.django_db(transaction=True)
def test_tasks_keep_their_days_and_no_occurrence_runs_twice(world):
    call_command("migrate", "django_sched", "zero", database=alias(), verbosity=0)
    call_command("migrate", *RELEASED, database=alias(), verbosity=0)
    old = MigrationLoader(connections[alias()]).project_state(RELEASED).apps

    def create(model, **fields):
        return old.get_model("django_sched", model)._base_manager.using(alias()).create(**fields)

    def add(name, schedule, country, last, coming, subdivision=""):
        calendar = create("Calendar", name=name, country=country, subdivision=subdivision)
        timing = {"schedule": schedule, "timezone": "UTC", "enabled": True, "once": False}
        timing |= {"restarted_at": at("01-01"), "closures": f"1,2,3,4,5;{country};{subdivision};;;skip"}
        action = "tests.testapp.jobs.basic.nothing"
        task = create("Task", name=name, action=action, overlap="skip", calendar=calendar, **timing)
        create("Cursor", task=task, last_at=at(last), next_at=at(coming), **timing)

    add("ran today", THIRD_WEEKDAY, "US", "01-05", "02-03")
    add("to come", THIRD_WEEKDAY.replace("=3", "=4"), "US", None, "01-06")
    add("old week", "0 9 8,10 1 *", "SA", None, "01-08")
    add("old code", "0 9 25,26 3 *", "FR", None, "03-25", subdivision="GES")

    call_command("migrate", database=alias(), verbosity=0)

    assert set(Calendar.objects.values_list("weekdays", flat=True)) == {"mon-fri"}
    world.set_clock(datetime.fromisoformat("2027-01-05 12:00Z"))
    for _part in range(3):  # each sweep looks at a third of the tasks
        world.settle(sweep=True)
    world.advance("84d")
    days = {
        task.name: [f"{run.scheduled_for:%m-%d}" for run in world.runs(task.name)]
        for task in Task.objects.all()
    }
    assert days == {
        "ran today": ["02-03", "03-03"],
        "to come": ["01-07", "02-04", "03-04"],
        "old week": ["01-08"],
        "old code": ["03-25"],
    }
