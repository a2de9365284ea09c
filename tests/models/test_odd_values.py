"""Values that databases treat differently, refuse, or cannot give back."""

import os
import subprocess
import sys
from contextlib import suppress
from functools import reduce

import pytest
from django.core.exceptions import ValidationError
from django.db import connections

from django_sched import api, declarations
from django_sched.models import SetAside, Task
from django_sched.models.database import alias, utcnow
from tests.commands import sched
from tests.declaring import code  # noqa: F401
from tests.testapp.jobs import basic

pytestmark = pytest.mark.django_db

DAMAGE = {
    "postgresql": [("ends_at", "infinity"), ("timeout", "9999999 years"), ("restarted_at", "-infinity")],
    "sqlite": [
        ("priority", ""),
        ("timeout", "soon"),
        ("starts_at", "2030-13-45 00:00"),
        ("restarted_at", ""),
    ],
    "mysql": [("timeout", -1)],
}[connections[alias()].vendor] + [("starts_at", "9999-12-31 23:59:00")]


def add(name, schedule="@daily", **fields):
    return api.add(schedule, basic.echo, name=name, **fields)


def nested(depth):
    return reduce(lambda inner, _level: [inner], range(depth), 1)


def test_names_are_exact_but_for_surrounding_spaces():
    tasks = [add(name, group=name) for name in ("Report", "report", "répórt")]

    assert [api.get_task(f"{task.name} ") for task in tasks] == tasks
    assert add("report ") == add("b", after="report").dependencies.get().prerequisite == tasks[1]
    assert list(Task.objects.filter(group="Report ")) == tasks[:1]
    assert {"Report", "report"} == {row["name"] for row in sched("list", "REPO", "--json").json}
    for unknown in ("REPORT", "a\0", "a\ud800", 2**70):
        with pytest.raises(Task.DoesNotExist):
            api.run_now(unknown)


@pytest.mark.parametrize("text", ["a\ud800", "a\0"])
def test_no_text_field_takes_what_is_not_text(text):
    for field in Task._meta.fields:
        if field.get_internal_type() in ("CharField", "TextField"):
            with pytest.raises(ValidationError) as refusal:
                api.add(**{"schedule": "@daily", "action": basic.echo, field.name: text})
            assert list(refusal.value.message_dict) == [field.name]
    assert not Task.objects.exists()
    with pytest.raises(ValidationError, match="'by'"):
        api.run_now(add("a"), by=text)


@pytest.mark.parametrize(
    "value", [2**64 + 1, -(2**63) - 1, 10**400, 1e23, 0.1 + 0.2, 5e-324, "é😀", *map(nested, (29, 34, 500))]
)
def test_an_argument_is_stored_exactly_or_refused(value):
    try:
        add("a", args=[value])
    except ValidationError as error:
        refused = list(error.message_dict)
        assert (refused, Task.objects.count()) == (["args"], 0)
    else:
        assert repr(Task.objects.get().args) == repr([value])


@pytest.mark.parametrize("field", ["name", "description", "group"])
def test_text_is_stored_exactly_or_refused(field):
    fields = {"name": "a", field: "é😀"}
    try:
        add(**fields)
    except ValidationError as error:
        refused = error.message_dict
        assert "U+1F600" in refused[field][0]
    assert list(Task.objects.values_list(field, flat=True)) in ([], ["é😀"])
    with suppress(Task.DoesNotExist):
        assert api.get_task("é😀").name == "é😀"


def test_a_batch_may_be_larger_than_a_packet():
    entries = [{"name": f"t{n}", "schedule": "@daily", "action": basic.echo} for n in range(100)]
    for letter in "xy":
        api.add_many(entry | {"args": [letter * 200_000]} for entry in entries)
        assert api.get_task("t99").args == [letter * 200_000]


@pytest.mark.parametrize(
    "fields",
    [{"starts_at": "9999-12-31 23:59"}, {"ends_at": "0001-01-02"}, {"schedule": "@at 9999-01-01 09:00"}],
)
def test_a_time_too_far_out_is_refused(fields):
    with pytest.raises(ValidationError, match="year from 1900 to 8999") as refusal:
        add("a", **fields)
    assert refusal.value.message_dict.keys() == fields.keys()


def test_the_kind_of_a_schedule_is_stored_in_its_usual_spelling():
    assert add("a", "@ AT 2090-01-01 09:00").schedule == "@at 2090-01-01 09:00"
    assert add("b", "\uff20\uff41\uff46\uff54\uff45\uff52", after="a").schedule == "@after"
    assert add("c", "@every 90m").schedule == "@every 90m"


@pytest.mark.parametrize(("column", "value"), DAMAGE)
def test_a_task_damaged_by_sql_is_named_and_stops_nothing(code, column, value):  # noqa: F811
    code('@api.scheduled("@every 7d", name="bad")\ndef bad(): pass')
    declarations.store(declarations.find())
    add("good", "@every 7d", after="bad")
    with connections[alias()].cursor() as cursor:
        cursor.execute(f"UPDATE django_sched_task SET {column} = %s WHERE name = 'bad'", [value])

    problems = sched("check", "--json").json["problems"]

    assert [(each["task"], each["field"]) for each in problems] == [("bad", column)]
    assert len(api.list_tasks()) == len(sched("list", "--json").json) == 2
    assert api.get_task("good").next_run_at
    assert [sched(*words).code for words in (["export"], ["run", "bad"], ["pause", "bad"])] == [0] * 3
    declarations.reset("bad")
    assert sched("check", "--json").json["ok"]


def test_an_edge_damaged_by_sql_is_named_and_can_be_replaced(code):  # noqa: F811
    add("a")
    code('@api.scheduled("@daily", name="bad", after="a")\ndef bad(): pass')
    declarations.store(declarations.find())
    with connections[alias()].cursor() as cursor:
        cursor.execute("UPDATE django_sched_dependency SET delay = %s", [dict(DAMAGE)["timeout"]])

    assert "bad: after: " in sched("check").out
    assert declarations.reset("bad") == ["after"]
    assert sched("check", "--json").json["ok"]


def test_check_and_show_say_why_a_task_is_set_aside():
    run = api.run_now(add("a"))
    SetAside.objects.create(task=run.task, cause="Its row is locked.", since=utcnow())

    assert "a: set aside: Its row is locked." in sched("check").out
    assert "Its row is locked." in sched("show", str(run.pk)).out


def test_a_jobs_module_can_be_imported_without_django():
    source = """
import sys
from django_sched import api
from django_sched.api import add
api.scheduled("@after", after=api.Wait("a"))(print)
assert not {"django_sched.engine", "django_sched.models"} & set(sys.modules)
"""
    env = {name: value for name, value in os.environ.items() if name != "DJANGO_SETTINGS_MODULE"}
    assert subprocess.run([sys.executable, "-c", source], env=env, check=False).returncode == 0
