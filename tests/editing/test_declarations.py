import importlib
import sys
from datetime import timedelta

import pytest
from django.core.exceptions import ValidationError
from django.db import connections
from django.test.utils import CaptureQueriesContext

from django_sched import api, declarations, testing
from django_sched.checks import check_declarations
from django_sched.models import Task
from django_sched.models.database import alias
from tests.commands import sched
from tests.declaring import MODULE, code  # noqa: F401
from tests.testapp.jobs import basic


def job(name, arguments='"@daily"', parameters=""):
    return f"@api.scheduled({arguments}, name={name!r})\ndef {name}({parameters}): return {name!r}\n"


def prerequisites(name):
    return sorted(edge.prerequisite.name for edge in api.get_task(name).dependencies.all())


def overridden(name):
    return api.get_task(name).declaration.overridden_fields()


def edit(name, /, **fields):
    task = api.get_task(name)
    for field, value in fields.items():
        setattr(task, field, value)
    task.save()


@pytest.fixture
def deploy(code, db):  # noqa: F811
    def deploy(*jobs):
        code("".join(jobs))
        return declarations.store(declarations.find())

    return deploy


@pytest.fixture
def check(code):  # noqa: F811
    """Without the `db` fixture, so a query would fail."""

    def check(*jobs):
        code("".join(jobs))
        return [(each.id, each.msg) for each in check_declarations() if "testapp" not in str(each)]

    return check


def test_a_declared_deadline_is_watched_and_a_deploy_changes_it(deploy):
    for deadline, hour in (("'by 6am'", 6), ("'7 hours'", 7)):
        with testing.Clock(f"2030-03-0{hour} 00:00Z") as clock:
            source = job("report", f'"@daily", timezone="UTC", deadline={deadline}')
            assert deploy(source.replace("return 'report'", "raise ValueError")) == []
            clock.advance("1d8h")
            assert (clock.late[-1].deadline.hour, overridden("report")) == (hour, [])


def test_declarations_become_tasks_and_the_functions_stay_plain(deploy):
    deploy(
        job("last", '"@after", after="middle"'),
        job("first", '"0 2 * * *", timeout="20m", args=(1,), starts_at="2030-01-01 09:00"', "n"),
        job("middle", '"0 2 * * *", after=[api.Wait(first, delay="30m", on_failure="skip")]'),
        '@api.scheduled("@hourly", after=[first, middle])\ndef unnamed(): pass\n',
        'api.scheduled("@daily", name="sessions")("manage:clearsessions")\n',
    )

    first = api.get_task("first")
    assert (first.action, first.timeout, first.args) == (f"{MODULE}.first", timedelta(minutes=20), [1])
    edge = api.get_task("middle").dependencies.get()
    assert (edge.prerequisite, edge.delay, edge.on_failure) == (first, timedelta(minutes=30), "skip")
    assert prerequisites("last") == ["middle"]
    assert prerequisites(f"{MODULE}.unnamed") == ["first", "middle"]
    assert api.get_task("sessions").action == "manage:clearsessions"
    assert [overridden(task.name) for task in Task.objects.all()] == [[]] * 5
    assert sys.modules[MODULE].first(1) == "first"


@pytest.mark.parametrize("decorator", ["shared_task", "task"])
@pytest.mark.parametrize("outermost", [True, False])
def test_it_stacks_on_other_libraries_tasks(deploy, decorator, outermost):
    function = f"job_{outermost}"  # Celery remembers names
    lines = ['@api.scheduled("@daily", name="a")\n', f"@{decorator}\n"]
    deploy(
        "from celery import shared_task\nfrom django_tasks import task\n",
        *(lines if outermost else reversed(lines)),
        f"def {function}(): return 7\n",
        job("b", f'"@after", after=[{function}]'),
    )

    assert {name: run.result for name, run in testing.run_pipeline("a").items()} == {"a": 7, "b": "b"}


def test_nothing_is_written_when_nothing_has_changed(deploy):
    jobs = job("a", '"@daily", kwargs={"z": 1.5, "a": [1]}', "z, a"), job("b", '"@after", after=a')
    deploy(*jobs)
    edit("a", retries=3)

    with CaptureQueriesContext(connections[alias()]) as queries:
        deploy(*jobs)

    assert {query["sql"].split()[0] for query in queries} == {"SELECT"}


def test_overrides_survive_a_deploy_and_can_be_reset(deploy):
    deploy(job("a"), job("b"), job("c", '"@daily", after=a, timeout="1m"'))
    edit("c", schedule="@hourly", name="renamed", enabled=False)
    api.add("@hourly", f"{MODULE}.c", name="renamed", after=["b"])

    deploy(job("a"), job("b"), job("c", '"@weekly", after=[a, b], timeout="2m"'))

    task = api.get_task("renamed")
    assert (task.schedule, task.enabled, task.timeout) == ("@hourly", False, timedelta(minutes=2))
    assert prerequisites("renamed") == ["b"]
    assert overridden("renamed") == ["name", "schedule", "enabled", "after"]
    assert declarations.reset(task, ["schedule"]) == ["schedule"]
    assert (task.schedule, task.enabled) == ("@weekly", False)
    assert declarations.reset(task) == ["name", "after"]
    assert declarations.reset(task, ["enabled"]) == ["enabled"]
    assert (task.name, task.enabled, prerequisites("c"), overridden("c")) == ("c", True, ["a", "b"], [])


def test_only_a_new_schedule_restarts_a_task(deploy):
    deploy(job("a", '"@every 1h"'), job("b", '"@every 1h"'))
    before = {task.name: task.next_run_at for task in Task.objects.all()}

    deploy(job("a", '"@every 1h", retries=2'), job("b", '"@every 2h"'))

    assert api.get_task("a").next_run_at == before["a"]
    assert api.get_task("b").next_run_at > before["b"] + timedelta(hours=1)


def test_an_edge_can_be_turned_round(deploy):
    deploy(job("a"), job("b", '"@daily", after="a"'))

    assert deploy(job("a", '"@daily", after="b"'), job("b")) == []
    assert (prerequisites("a"), prerequisites("b")) == (["b"], [])


def test_a_declaration_is_retired_with_its_history_and_comes_back_as_it_was(deploy):
    api.add("@daily", basic.nothing, name="by hand")
    deploy(job("a"), job("paused"))
    run = testing.run("a")
    api.remove("paused")

    deploy()
    assert [task.name for task in api.list_tasks()] == ["by hand"]
    assert api.get_task("a").declaration.retired
    assert overridden("a") == []

    deploy(job("a"), job("paused"))
    task = api.get_task("a")
    assert (task.enabled, task.declaration.retired, list(task.runs.all())) == (True, False, [run])
    assert overridden("paused") == ["enabled"]


@pytest.mark.parametrize("broken", [job("a", '"@hourly"') + "import missing\n", job("a", '"@hourlyy"')])
def test_broken_code_leaves_its_tasks_alone(deploy, broken):
    deploy(job("a"))

    deploy(broken)

    task = api.get_task("a")
    assert (task.schedule, task.enabled, task.declaration.retired) == ("@daily", True, False)


def test_a_task_made_by_hand_keeps_its_name(deploy):
    theirs = api.add("@hourly", basic.nothing, name="a")

    [problem] = deploy(job("a"), job("b"))

    assert "Another task is named 'a'" in problem
    assert Task.objects.get(declaration=None, schedule="@hourly") == theirs
    assert api.get_task("b").declaration
    with pytest.raises(ValidationError, match="not declared"):
        declarations.reset("a")


def test_a_deleted_task_is_declared_anew_with_its_edges(deploy):
    jobs = job("a"), job("b", '"@after", after=a')
    deploy(*jobs)
    api.get_task("b").dependencies.all().delete()
    api.get_task("a").delete()

    deploy(*jobs)

    assert (prerequisites("b"), overridden("b")) == (["a"], [])


def test_a_task_is_not_stored_without_its_prerequisite(deploy):
    [problem] = deploy(job("a", '"@daily", after="by hand"'))
    assert "There is no task 'by hand'" in problem
    assert not Task.objects.exists()

    api.add("@daily", basic.nothing, name="by hand")
    assert deploy(job("a", '"@daily", after="by hand"')) == []
    assert prerequisites("a") == ["by hand"]


def test_a_retired_prerequisite_fails_its_dependent(deploy):
    deploy(job("a"), job("b", '"@daily", after="a"'))
    deploy(job("b", '"@daily", after="a"'))

    assert testing.run_pipeline("b")["b"].reason == "prerequisite_missing"


def test_a_cycle_through_an_edge_made_by_hand_is_refused(deploy):
    deploy(job("a"))
    api.add("@daily", basic.nothing, name="by hand", after="a")

    [problem] = deploy(job("a", '"@hourly", after="by hand"'))

    assert "cycle" in problem
    assert (api.get_task("a").schedule, prerequisites("a")) == ("@daily", [])


def test_an_override_that_the_new_code_cannot_take_is_reported(deploy):
    deploy(job("a", parameters="region='eu'"))
    edit("a", kwargs={"region": "us"})

    [problem] = deploy(job("a"))

    assert "no longer fits" in problem
    assert "region" in problem


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (job("a", '"0 0 30 2 *"'), "schedule: "),
        (job("a", "None"), "Give a schedule"),
        (job("a", "5"), "schedule: "),
        (job("a", parameters="region"), "do not fit"),
        (job("a", '"@daily", timout="1m"'), "timout: A task has no such field"),
        (job("a", '"@daily", timeout=5'), "timeout: "),
        (job("a", '"@daily", enabled="perhaps"'), "True or False"),
        (job("a") + job("a"), "Another declaration has this name"),
        (job("a", '"@daily", after="b"') + job("b", '"@daily", after=a'), "cycle: "),
        (job("a", '"@daily", after="a"'), "cycle: a → a"),
        (job("a", '"@after"'), "needs a prerequisite"),
        (job("a", '"@daily", after=print'), "builtins.print is neither"),
        (job("a") + job("b", '"@daily", after=[a, "a"]'), "listed twice"),
        (job("a") + job("b", '"@daily", after=api.Wait(a, delay="soon")'), "delay: "),
        (job("a") + 'api.scheduled("@daily")(a)\n' + job("b", '"@daily", after=a'), "more than once"),
        (job("_a"), "private"),
        ("@api.scheduled\ndef a(): pass\n", "Give a schedule"),
    ],
)
def test_a_bad_declaration_is_a_check_error(check, source, words):
    messages = check(source)

    assert {id for id, _text in messages} == {"django_sched.E010"}
    assert words in messages[0][1]


def test_doubts_are_warnings(check):
    assert check(job("a", '"@at 2001-01-01 09:00"')) == []
    assert [id for id, _text in check("import missing")] == ["django_sched.W010"]
    assert [id for id, _text in check(job("a", '"@daily", after="other"'))] == ["django_sched.W011"]


def test_a_reload_does_not_declare_twice(code):  # noqa: F811
    code(job("a"))
    importlib.reload(importlib.import_module(MODULE))

    assert list(declarations.find().tasks) == ["a"]


def test_a_declaration_that_no_scheduler_would_find_is_an_error(check, tmp_path, request):
    (tmp_path / "elsewhere.py").write_text("from django_sched import api\n" + job("a"))
    request.addfinalizer(lambda: sys.modules.pop("elsewhere"))

    [(id, text)] = check("import elsewhere")

    assert id == "django_sched.E010"
    assert "declared in elsewhere" in text


def test_a_retired_task_is_resumed_only_by_name(deploy):
    deploy(job("a"), job("b"))
    deploy(job("a"))
    sched("pause", "--all")
    sched("resume", "--all")
    assert [task.name for task in api.list_tasks()] == ["a"]
    assert "retired" in sched("list", "b").out
    sched("resume", "b")
    assert api.get_task("b").enabled


def test_sched_check_judges_the_tasks_as_this_code_would_store_them(deploy, code):  # noqa: F811
    deploy(job("gone"))
    api.add("@daily", basic.nothing, name="taken")
    code(job("new") + job("taken"))
    answer = sched("check", "--json").json
    assert [(each["task"], each["field"]) for each in answer["problems"]] == [("taken", "declaration")]
    assert {task.name for task in api.list_tasks()} == {"gone", "taken"}


def test_reset_refuses_a_misspelt_field(deploy):
    deploy(job("a"))
    with pytest.raises(ValidationError, match="scheduel"):
        declarations.reset("a", ["scheduel"])
