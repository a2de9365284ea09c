import json
from datetime import UTC, datetime, timedelta

import pytest

from django_sched import api, declarations, testing
from django_sched.models import Calendar, Command, Dependency, Task
from django_sched.models.task import FIELDS
from tests.commands import imported, sched
from tests.declaring import code  # noqa: F401
from tests.testapp.jobs import basic

pytestmark = pytest.mark.django_db

ECHO = "tests.testapp.jobs.basic.echo"
EVERYTHING = {
    "name": "Überblick 日報",
    "description": 'Two\r\n"lines" ',
    "schedule": "0 2 * * MON",
    "action": "tests.testapp.jobs.basic.nothing",
    "args": [1, 1.5, True, None, "1", {"a": []}],
    "kwargs": {"région": "🙂"},
    "tags": ["région", "tenant:42"],
    "timezone": "Asia/Tokyo",
    "calendar": "office",
    "on_closed_day": "next",
    "enabled": False,
    "once": True,
    "timeout": timedelta(days=1, microseconds=1),
    "on_timeout": "tests.testapp.jobs.basic.complain",
    "overlap": "replace",
    "catch_up": "all",
    "catch_up_window": timedelta(0),
    "retries": 3,
    "retry_delay": timedelta(minutes=1),
    "priority": -2,
    "group": "sales",
    "lock": "reports:{key}",
    "jitter": timedelta(seconds=5),
    "starts_at": datetime(2020, 10, 25, 1, 30, 0, 1, tzinfo=UTC),
    "ends_at": datetime(2090, 1, 1, tzinfo=UTC),
    "executor": "default",
    "deadline": "by 06:00",
    "alert_emails": "a@example.com, b@example.com",
}


def snapshot():
    edges = Dependency.objects.values_list("task__name", "prerequisite__name", "delay", "on_failure")
    return {row["name"]: row for row in Task.objects.values(*FIELDS)}, set(edges)


def wipe():
    Dependency.objects.all().delete()
    Task.objects.all().delete()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tasks.json"


def write(path, *tasks, **header):
    tasks = [{"schedule": "@daily", "action": ECHO, **task} for task in tasks]
    path.write_text(json.dumps({"format": "django_sched", "version": 1, "tasks": tasks, **header}))
    return path


def test_export_then_import_loses_nothing(path):
    assert EVERYTHING.keys() == FIELDS.keys()
    api.add_calendar("office")
    full = api.add(**EVERYTHING)
    passed = Task.objects.create(name="passed", schedule="@at 2020-01-01 09:00", action=ECHO)
    api.add("@after", ECHO, name="a follower", after=[api.Wait(full, "90m", "skip"), passed])
    Task.objects.create(name="broken", schedule="whenever", action="os.system", timezone="Mars", args={})
    Task.objects.create(
        name="orphan", schedule="@after", action=ECHO, executor="gone", overlap="Odd", retries=9999
    )
    before, text = snapshot(), sched("export").out
    path.write_text(text)
    wipe()

    assert sched("import", "json", path, "--dry-run").code == 0
    assert not Task.objects.exists()
    assert "Broken: schedule" in sched("import", "json", path).out
    assert snapshot() == before
    assert sched("export").out == text
    assert {outcome for outcome, _notes in imported("json", path)} == {"unchanged"}


def test_a_declared_task_arrives_as_one_with_its_overrides(path, code):  # noqa: F811
    code(
        '@api.scheduled("@daily", name="z")\ndef z(): pass\n'
        '@api.scheduled("@daily", name="y")\ndef y(): pass\n'
        '@api.scheduled("@after", name="a", after=["z", "y"])\ndef a(): pass\n'
    )
    declarations.store(declarations.find())
    Task.objects.filter(name="a").update(retries=4)
    path.write_text(sched("export").out)
    wipe()

    assert sched("import", "json", path).code == 0

    assert api.get_task("a").declaration.overridden_fields() == ["retries"]
    assert declarations.store(declarations.find()) == []
    assert api.get_task("a").retries == 4


def test_an_import_updates_by_name_and_tells_the_scheduler(path):
    first = api.add("@daily", ECHO, name="first", args=[1])
    second = api.add("@daily", ECHO, name="second", after=first)
    untouched = api.add("@daily", basic.nothing, name="untouched")
    Command.objects.all().delete()
    write(
        path,
        {"name": "first", "args": [True], "after": "untouched"},
        {"name": "second", "schedule": "@hourly"},
    )

    assert imported("json", path) == [
        ("updated", "Changed: args, after."),
        ("updated", "Changed: schedule, after."),
    ]

    assert api.get_task(first).args[0] is True
    assert api.get_task(first).restarted_at == first.restarted_at
    assert api.get_task(second).restarted_at > second.restarted_at
    assert list(Dependency.objects.values_list("task", "prerequisite")) == [(first.pk, untouched.pk)]
    assert set(Command.objects.values_list("task_id", flat=True)) == {first.pk, second.pk}


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        ({"schedule": "61 * * * *"}, "minute field"),
        ({"action": "os.system"}, "ALLOWED_ACTIONS"),
        ({"timout": "5m"}, 'Did you mean "timeout"?'),
        ({"timeout": 5}, "has no unit"),
        ({"retries": 1.5}, "cannot be stored"),
        ({"starts_at": 5}, "cannot be stored"),
        ({"args": [float("nan")]}, "cannot be stored"),
        ({"args": ["\0"], "enabled": False}, "cannot be stored"),
        ({"description": "\ud800"}, "cannot be stored"),
        ({"overlap": "sometimes"}, "is not one of"),
        ({"name": "x" * 201}, "at most 200"),
        ({"name": "good"}, "Two entries"),
        ({"declared": {"module": "x"}}, "is not as"),
        ({"name": None}, "It lacks: name"),
        ({"after": ["nonesuch"]}, "There is no task 'nonesuch'"),
        ({"after": ["bad"]}, "cycle"),
        ({"after": [{"task": "good", "on_failure": "panic"}]}, "is not one of"),
    ],
)
def test_one_bad_task_stops_the_whole_import(path, task, cause):
    result = sched("import", "json", write(path, {"name": "good"}, {"name": "bad", **task}))
    assert (result.code, Task.objects.count()) == (2, 0)
    assert cause in result.err


def test_a_task_that_cannot_run_here_can_be_stored_on_request(path):
    assert sched("import", "json", write(path, {"name": "x", "executor": "gone"}), "--allow-broken").code == 0
    assert Task.objects.get().executor == "gone"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format": "django_sched", "version": 4, "tasks": []}', 'version "4"'),
        ('{"format": "django_sched", "version": 1, "tasks": [', "not JSON"),
        ('{"format": "django_sched", "version": 1, "version": 2}', "two values"),
        ('[{"model": "django_sched.task"}]', "not a file from `sched export`"),
        ("[" * 100_000, "not JSON"),
    ],
    ids=["newer", "cut", "repeated key", "dumpdata", "deep"],
)
def test_a_file_of_another_kind_is_refused(path, text, cause):
    path.write_text(text)
    assert cause in sched("import", "json", path).err


def test_values_typed_by_hand_mean_the_same(path):
    api.add("@daily", ECHO, name="x", catch_up="all", retries=2, timeout="90s", once=True)
    write(path, {"name": " x ", "catch_up": " ALL", "retries": "2", "timeout": "1m 30s", "once": "true"})
    assert imported("json", path) == [("unchanged", "")]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_export_that_windows_saved_reads_the_same(path, encoding):
    api.add_calendar("office")
    api.add(**EVERYTHING)
    path.write_text(sched("export").out, encoding, newline="\r\n")
    assert imported("json", path) == [("unchanged", "")] * 2


def test_a_calendar_arrives_with_its_week_categories_and_names(path):
    api.add_calendar("office", country="SE", categories=["de_facto"], closed="2030-01-02 Stocktaking")
    path.write_text(sched("export").out)
    Calendar.objects.all().delete()
    assert sched("import", "json", path).code == 0
    stored = Calendar.objects.values_list("weekdays", "categories", "closed").get()
    assert stored == ("", "de_facto", "2030-01-02 # Stocktaking")


@pytest.mark.parametrize(("version", "weekdays"), [(2, "mon-fri"), ("2", "mon-fri"), (3, "")])
def test_a_calendar_without_weekdays_means_what_it_did_in_its_version(path, version, weekdays):
    sched("import", "json", write(path, version=version, calendars=[{"name": "office", "country": "SA"}]))
    assert Calendar.objects.get().weekdays == weekdays


def test_a_once_task_that_has_completed_arrives_paused(path):
    with testing.Clock("2030-01-01 00:00") as clock:
        api.add("@hourly", basic.nothing, name="done", once=True)
        api.add("@yearly", basic.nothing, name="to do", once=True)
        clock.advance("2h")
    path.write_text(sched("export").out)
    assert "2 unchanged" in sched("import", "json", path).out
    wipe()
    assert "has completed" in sched("import", "json", path).out
    assert dict(Task.objects.values_list("name", "enabled")) == {"done": False, "to do": True}
