import threading
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from django.core import serializers
from django.core.exceptions import ValidationError
from django.db import connections
from django.db.models import Max, RestrictedError

from django_sched import api, limits
from django_sched.models import Command, Dependency, Run, Task
from tests.testapp.jobs import basic

pytestmark = pytest.mark.django_db

ECHO = "tests.testapp.jobs.basic.echo"


def add(name, schedule="@daily", **fields):
    return api.add(schedule, basic.nothing, name=name, **fields)


def test_add_takes_functions_and_durations_as_people_write_them():
    first = api.add(" 0 2 * * * ", basic.echo, args=("eu",), timeout="20m", on_timeout=basic.complain)
    second = api.add("@after", ECHO, timezone="europe/paris", after=[api.Wait(first.name, "1h 30m", "skip")])

    first, edge = api.get_task(first.pk), second.dependencies.get()
    assert (first.name, first.args, first.timeout) == (ECHO, ["eu"], timedelta(minutes=20))
    assert (first.on_timeout, first.overlap) == ("tests.testapp.jobs.basic.complain", "skip")
    assert (second.name, second.timezone, second.overlap) == (f"{ECHO} 2", "Europe/Paris", "queue")
    assert (edge.prerequisite, edge.delay, edge.on_failure) == (first, timedelta(minutes=90), "skip")
    assert second.pk > first.pk
    assert (first.state, second.next_run_at) == ("pending", None)


def test_adding_a_name_again_changes_only_what_is_passed():
    task = add("b", timeout="1m", after=add("a"))
    api.remove(task)

    again = add("b", "@hourly", priority=2)

    assert (again.pk, again.enabled, again.timeout, again.priority) == (
        task.pk,
        False,
        timedelta(minutes=1),
        2,
    )
    assert again.dependencies.count() == 1
    assert add("b", after=[]).dependencies.count() == 0


@pytest.mark.parametrize(
    ("fields", "field", "cause"),
    [
        ({"schedule": "0 0 30 2 *"}, "schedule", "never fires"),
        ({"schedule": "@at 2001-01-01 09:00"}, "schedule", "already passed"),
        ({"schedule": "* " * 300}, "schedule", "500"),
        ({"schedule": "@after"}, "after", "needs a prerequisite"),
        ({"timezone": "Europe/Pariss"}, "timezone", "Europe/Paris"),
        ({"action": "os.system"}, "action", "ALLOWED_ACTIONS"),
        ({"action": lambda: None}, "action", "lambda"),
        ({"on_timeout": "os.abort"}, "on_timeout", "ALLOWED_ACTIONS"),
        ({"args": [1, 2]}, "args", "argument"),
        ({"schedule": timedelta(milliseconds=1)}, "schedule", "MIN_INTERVAL"),
        ({"overlap": "Queue"}, "overlap", "skip, queue, allow, replace"),
        ({"timout": "3s"}, "timout", "Did you mean timeout"),
        ({"region": "eu"}, "region", "kwargs={'region'"),
        ({"ends_at": "9999-12-31 23:00-05:00"}, "ends_at", "year"),
        ({"args": "eu"}, "args", "JSON list"),
        ({"args": [float("nan")]}, "args", "not JSON"),
        ({"args": ["a\0b"]}, "args", "Null"),
        ({"args": ["\ud800"]}, "args", "not JSON"),
        ({"args": ["x" * limits.ARGUMENT_BYTES]}, "args", "limit"),
        ({"kwargs": {"colour": 1}}, "kwargs", "colour"),
        ({"kwargs": {"value": datetime.min}}, "kwargs", "JSON"),
        ({"timeout": 5}, "timeout", "5s"),
        ({"timeout": "0s"}, "timeout", "above zero"),
        ({"overlap": "sometimes"}, "overlap", "sometimes"),
        ({"name": "a\0"}, "name", "Null"),
        ({"executor": "cloud"}, "executor", "EXECUTORS"),
        ({"alert_emails": "ops@example.com; ops"}, "alert_emails", "'ops'"),
        ({"starts_at": "2030-02-01T00:00Z", "ends_at": "2030-01-01T00:00Z"}, "ends_at", "before"),
        ({"timout": "5m"}, "timout", "no such field"),
        ({"after": ["nobody"]}, "after", "nobody"),
        ({"after": ["a", "a"]}, "after", "twice"),
        ({"after": [api.Wait("a", on_failure="shrug")]}, "after", "shrug"),
    ],
)
def test_a_refusal_names_the_field_and_the_cause_and_stores_nothing(fields, field, cause):
    add("a")
    with pytest.raises(ValidationError) as refusal:
        api.add(**{"schedule": "@daily", "action": ECHO, **fields})

    assert list(refusal.value.message_dict) == [field]
    assert cause in refusal.value.messages[0]
    assert (Task.objects.count(), Command.objects.count()) == (1, 1)


def test_add_many_resolves_names_within_the_batch_and_is_all_or_nothing():
    add("old")
    entries = [
        {"name": "b", "schedule": "@after", "action": ECHO, "after": ["a", "old"]},
        {"name": "a", "schedule": "@daily", "action": ECHO},
        {"name": "old", "schedule": "@hourly", "action": ECHO},
    ]
    with pytest.raises(ValidationError, match="bad: "):
        api.add_many([*entries, {"name": "bad", "schedule": "@never", "action": ECHO}])
    assert Task.objects.get().schedule == "@daily"

    b, a, old = api.add_many(entries)

    assert {edge.prerequisite for edge in b.dependencies.all()} == {a, old}
    assert api.get_task("old").schedule == "@hourly"


def test_a_cycle_is_refused_with_its_path():
    a = add("a")
    c = add("c", after=add("b", after=a))

    with pytest.raises(ValidationError, match=r"a → b → c → a|b → c → a → b|c → a → b → c"):
        add("a", after=c)
    with pytest.raises(ValidationError, match="a → a"):
        Dependency.objects.create(task=a, prerequisite=a)
    assert not a.dependencies.exists()


@pytest.mark.django_db(transaction=True)
def test_two_concurrent_edits_cannot_each_add_half_of_a_cycle():
    pairs = [(add(f"a{n}"), add(f"b{n}")) for n in range(10)]
    together, refused = threading.Barrier(2), []

    def link(direction):
        for task, prerequisite in (pair[::direction] for pair in pairs):
            together.wait(30)
            try:
                Dependency.objects.create(task=task, prerequisite=prerequisite)
            except ValidationError:
                refused.append(task)
        connections.close_all()

    threads = [threading.Thread(target=link, args=[direction]) for direction in (1, -1)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()

    assert len(refused) == Dependency.objects.count() == 10


def test_too_many_prerequisites_are_refused(monkeypatch):
    monkeypatch.setattr(limits, "PREREQUISITES", 1)
    with pytest.raises(ValidationError, match="at most 1 "):
        add("c", after=[add("a"), add("b")])


def test_a_prerequisite_is_deleted_only_with_its_dependents():
    a = add("a")
    add("b", after=a)
    with pytest.raises(RestrictedError):
        a.delete()

    Task.objects.all().delete()
    assert not Dependency.objects.exists()


def test_list_remove_and_resume():
    manual, late, soon = add("manual", "@manual"), add("late", "@every 2h"), add("soon", "@every 1h")
    assert api.list_tasks() == [soon, late, manual]

    api.remove(soon.pk)
    assert (api.list_tasks(), api.get_task("soon").next_run_at) == ([late, manual], None)
    assert (api.remove_all(), api.list_tasks()) == (2, [])

    api.resume("late")
    assert api.list_tasks() == [late]
    with pytest.raises(Task.DoesNotExist, match="nobody"):
        api.remove("nobody")


def test_saving_a_stale_instance_does_not_restart_the_schedule():
    stale = add("a", "@every 1h")
    api.remove("a")
    api.resume("a")
    due = api.get_task("a").next_run_at

    stale.description = "edited"
    stale.save()

    assert api.get_task("a").next_run_at == due


def test_cancel_leaves_an_ended_run_alone():
    run = api.cancel(api.run_now(add("a")), by="first")
    assert api.cancel(run.pk, by="second").cancelled_by == "first"
    assert api.retry(run).attempt == 2


def test_upcoming_reads_a_naive_time_in_the_schedules_zone():
    times = api.upcoming("0 9 * * *", ZoneInfo("Asia/Tokyo"), after=datetime(2030, 1, 1, 8), count=2)
    assert times == [datetime(2030, 1, day, tzinfo=UTC) for day in (1, 2)]


@pytest.mark.parametrize("use_tz", [True, False])
def test_both_passes_of_a_repeated_hour_are_stored_apart(settings, use_tz):
    settings.USE_TZ, settings.TIME_ZONE = use_tz, "America/New_York"
    task, times = add("a"), [datetime(2030, 11, 3, hour, 30, tzinfo=UTC) for hour in (5, 6)]
    for at in times:
        task.runs.create(scheduled_for=at)

    assert [run.scheduled_for for run in task.runs.order_by("scheduled_for")] == times
    assert Run.objects.filter(scheduled_for__gt=times[0]).aggregate(at=Max("scheduled_for"))["at"] == times[1]


@pytest.mark.parametrize("days", [(date(2024, 2, 28), date(2024, 2, 29)), ("2024-02-28", "2024-02-29")])
def test_a_range_of_days_includes_the_last(days):
    task = api.add("0 23 * * *", basic.nothing, timezone="America/Chicago")
    assert api.backfill_times(task, *days) == api.upcoming(task.schedule, task.timezone, days[0], count=2)


def test_several_tasks_are_paused_by_name():
    _, b, c = add("a"), add("b"), add("c")
    assert (api.remove_all(["a", b]), api.list_tasks()) == (2, [c])


def test_tasks_survive_a_fixture():
    add("b", timeout="1.5s", jitter="40d", after=api.Wait(add("a"), "90s"))
    before = list(Task.objects.values("name", "timeout", "jitter", "dependencies__delay").order_by("pk"))
    fixture = serializers.serialize("json", [*Task.objects.all(), *Dependency.objects.all()])
    Task.objects.all().delete()
    Command.objects.all().delete()

    for stored in serializers.deserialize("json", fixture):
        stored.save()

    assert (
        list(Task.objects.values("name", "timeout", "jitter", "dependencies__delay").order_by("pk")) == before
    )
    assert Command.objects.count() == 3


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: api.retry("latest"), Run.DoesNotExist, "no run 'latest'"),
        (lambda: api.cancel(add("a")), Run.DoesNotExist, "no run <Task: a>"),
        (lambda: api.delete(basic.echo), Task.DoesNotExist, "no task"),
        (lambda: api.run_many(None), Task.DoesNotExist, "no task"),
        (lambda: api.add_many(None), ValidationError, "list of dicts"),
        (lambda: api.add_many({"schedule": "@daily", "action": ECHO}), ValidationError, "list of dicts"),
        (lambda: api.upcoming("@daily", count=-1), ValidationError, "whole number"),
    ],
)
def test_an_argument_of_the_wrong_kind_gets_a_message(call, error, cause):
    with pytest.raises(error, match=cause):
        call()


def test_a_list_of_names_is_read_in_one_query(django_assert_max_num_queries):
    names = [add(f"task {number}").name for number in range(30)]
    with django_assert_max_num_queries(15, connection=connections[Task.objects.db]):
        assert api.remove_all(names) == 30


def test_a_cancelled_run_no_longer_says_what_it_waited_for(world):
    task = world.add("a", overlap="queue")
    api.run_now(task)
    waiting = api.run_now(task)
    world.advance("5s")
    world.settle(beat=True)
    waiting.refresh_from_db()
    assert waiting.waiting_for == "turn"

    run = api.cancel(waiting)

    assert (run.waiting_for, run.cause_task_id, run.cause_run_id) == ("", None, None)
