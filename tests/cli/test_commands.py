import io
from datetime import UTC, datetime, timedelta

import pytest
from django.core.management import call_command
from django.db import OperationalError, connections
from django.test.utils import CaptureQueriesContext

from django_sched import api
from django_sched.cli import console
from django_sched.cli.runs import unseen
from django_sched.executors.messages import Output
from django_sched.models import Run, Task
from django_sched.models.database import alias
from tests.commands import sched
from tests.testapp.jobs import basic

pytestmark = pytest.mark.django_db

NOON = datetime(2020, 1, 1, 12, tzinfo=UTC)


@pytest.fixture
def report(db):
    return api.add("0 12 * * *", basic.echo, name="report", group="sales", timezone="UTC")


def names(*args):
    return [row["name"] for row in sched("list", *args, "--json").json]


def test_list_puts_the_soonest_first_and_filters(report):
    api.add("@every 1s", basic.echo, name="soon")
    api.add("@manual", basic.echo, name="by hand")
    api.add("@every 1s", basic.echo, name="asleep", enabled=False)
    report.runs.create(scheduled_for=NOON, state="failed")
    report.runs.create(scheduled_for=NOON + timedelta(1), state="skipped")

    assert names() == ["soon", "report", "by hand", "asleep"]
    assert names("--state", "Failed") == names("--group", "sales") == names("REP") == ["report"]
    assert names("--state", "paused") == ["asleep"]
    assert sched("list", "report", json=True).json[0]["next_run_at"] == report.next_run_at.isoformat()
    heading, *rows = sched("list").out.splitlines()
    assert rows[1][heading.index("STATE") :].startswith("failed")


def test_runs_lists_the_newest_first(report):
    other = api.add("@manual", basic.echo, name="other").runs.create(scheduled_for=NOON + timedelta(2))
    old = report.runs.create(scheduled_for=NOON, state="failed", duration=timedelta(seconds=1.5))
    new = report.runs.create(scheduled_for=NOON + timedelta(1))

    def ids(*args):
        return [row["id"] for row in sched("runs", *args, "--json").json]

    assert ids() == [other.pk, new.pk, old.pk]
    assert ids("report", "--limit", "1") == [new.pk]
    assert ids(str(report.pk), "--state", "failed") == [old.pk]
    assert sched("show", old.pk, "--json").json["duration"] == 1.5


def test_stored_text_cannot_act_on_the_terminal():
    nasty = "a\x1b]0;title\x07\x9b2J\u202e\nb"
    task = api.add("@manual", basic.echo, name=nasty)
    Task.objects.update(schedule=nasty)
    run = task.runs.create(
        scheduled_for=NOON, output=f"\x1b[31mred\x1b[0m\n{nasty}", error=nasty, result=nasty
    )

    for args in (
        ["list"],
        ["runs"],
        ["show", run.pk],
        ["check"],
        ["run", nasty],
        ["run", nasty + "x"],
        ["export"],
    ):
        for form in ([], ["--json"]):
            result = sched(*args, *form)
            assert "title" in result.out + result.err
            assert (result.out + result.err).replace("\n", "").isprintable(), args
    assert len(sched("list").out.splitlines()) == 2
    assert "\nred\n" in sched("show", run.pk).out


def test_a_name_that_the_terminal_cannot_show_is_escaped():
    api.add("@manual", basic.echo, name="日報")
    out = io.TextIOWrapper(io.BytesIO(), "ascii")
    call_command("sched", "list", stdout=out)
    assert rb"\u65e5\u5831" in out.buffer.getvalue()


def test_pause_and_resume_one_a_group_or_all(report):
    api.add("@daily", basic.echo, name="other")

    assert sched("pause", "--group", "sales").out == "Paused 1 task.\n"
    assert names("--state", "paused") == ["report"]
    assert sched("pause", "--all", "--json").json == {"changed": 1, "unchanged": 1}
    assert sched("resume", "other", "nonesuch").code == 2
    assert names("--state", "paused") == ["other", "report"]
    assert sched("resume", "other").code == 0
    assert names("--state", "paused") == ["report"]


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["run", "reprot"], 'Did you mean "report"?'),
        (["runs", "po"], 'Did you mean "report"?'),
        (["run", "9" * 30], "There is no task"),
        (["run", "a\0\udcff"], "There is no task"),
        (["run", "report", "--timeout", "5"], "has no unit"),
        (["run", "report", "--wait"], "inside a transaction"),
        (["pause", "--group", "sale"], 'Did you mean "sales"?'),
        (["pause", "--group", ""], "No task is in the group"),
        (["pause"], "or --all"),
        (["pause", "report", "--all"], "or --all"),
        (["cancel", "report"], "not a run's id"),
        (["retry", "999999999"], "There is no run"),
        (["runs", "--limit", "0"], "--limit is from 1"),
        (["next", "61 * * * *"], "minute field"),
        (["next", "0", "2", "README.md", "docs"], "in quotes"),
        (["next", "@daily", "--timezone", "Europe/Pariss"], "Europe/Paris"),
        (["backfill", "report", "01/02/2020", "2020-03-01"], "year first"),
        (["backfill", "report", "2020-03-02", "2020-03-01"], "before the start"),
        (["import", "json"], "Name the json file"),
        (["import", "json", "nonesuch.json"], "No such file"),
        (["import", "json", "x", "--timezone", "UTC"], "only for: crontab"),
        (["import", "django-q"], "no table django_q_schedule"),
        (["import", "celery-beat", "--database", "nonesuch"], "DATABASES has no entry"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(report, args, cause):
    result = sched(*args, "--json")

    assert result.code == 2
    assert cause in result.err
    assert cause in result.json["error"]
    assert not Run.objects.exists()
    assert Task.objects.get().enabled


def test_missing_tables_suggest_migrate():
    def missing(*args):
        raise OperationalError("no such table: django_sched_task")

    with connections[alias()].execute_wrapper(missing):
        result = sched("list")
    assert (result.code, "migrate" in result.err) == (4, True)


def test_run_cancel_and_retry(report):
    queued = sched("run", "report", "--ignore-prerequisites", "--json")
    run = Run.objects.get(pk=queued.json["id"], ignore_prerequisites=True)
    assert "No scheduler is alive" in queued.err
    assert run.requested_by.endswith("(sched)")
    assert "has not ended" in sched("retry", run.pk).err
    assert sched("cancel", run.pk, "--json").json["reason"] == "cancelled"
    second = sched("retry", run.pk, "--json").json
    assert (second["attempt"], second["state"]) == (2, "pending")
    Run.objects.filter(pk=second["id"]).update(state="completed")
    assert sched("cancel", second["id"]).code == 1


def test_backfill_includes_the_whole_last_day(report):
    args = ("backfill", "report", "2020-01-01", "2020-1-3")
    assert sched(*args, "--dry-run").out.endswith("Would queue 3 runs.\n")
    assert not Run.objects.exists()
    assert sched(*args, "--json").json[-1]["scheduled_for"] == "2020-01-03T12:00:00+00:00"
    assert "Nothing to do" in sched(*args).out


def test_next_shows_local_times_across_a_change_of_clocks():
    args = ("next", "30 2 * * *", "--timezone", "Europe/Paris", "--after", "2027-03-27", "--count", "2")
    assert sched(*args).out.splitlines() == [
        "At 02:30 every day (Europe/Paris)",
        "Sat 2027-03-27 02:30:00+01:00",
        "Sun 2027-03-28 03:00:00+02:00",
    ]


def test_check_finds_what_no_longer_resolves(report):
    Task.objects.create(name="over", schedule="@at 2020-01-01 00:00", action=report.action)
    Task.objects.create(name="paused", schedule="@after", action=report.action, enabled=False)
    assert sched("check").code == 0

    Task.objects.filter(name="report").update(kwargs={"gone": 1}, on_timeout="tests.testapp.jobs.basic.gone")
    result = sched("check", "--all", "--json")

    assert result.code == 1
    found = [(problem["task"], problem["field"]) for problem in result.json["problems"]]
    assert found == [("report", "kwargs"), ("report", "on_timeout"), ("paused", "after")]


def test_health_fails_without_a_scheduler():
    result = sched("health", "--json")
    assert (result.code, result.json["ok"]) == (1, False)


def test_long_work_reports_progress_unless_told_to_be_quiet(report, monkeypatch):
    monkeypatch.setattr(console, "PROGRESS_SECONDS", 0)
    assert sched("check").err == "Checking: 0/1\n"
    assert sched("check", "-v", "0").err == sched("-v", "0", "check").err == ""


@pytest.mark.parametrize("args", [["list"], ["runs"], ["check"], ["export"], ["pause", "--all"]])
def test_more_tasks_take_no_more_queries(args):
    def queries(size):
        for task in api.add_many({"schedule": "@daily", "action": basic.echo} for _ in range(size)):
            task.runs.create(scheduled_for=NOON)
        with CaptureQueriesContext(connections[alias()]) as captured:
            assert sched(*args).code == 0
        return len(captured)

    assert queries(2) == queries(30)


def test_following_output_that_has_lost_its_middle_repeats_nothing():
    output, shown, printed = Output(), "", ""
    chunks = ["".join(f"{part} {line}\n" for line in range(10_000)) for part in range(8)]
    for chunk in chunks:
        output.add(chunk.encode())
        printed += unseen(shown, output.text())
        shown = output.text()
    assert printed == "".join(chunks)
