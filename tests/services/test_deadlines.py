"""Late alerts, through the real loop on a simulated clock. tests/acceptance has real schedulers."""

from datetime import time, timedelta
from unittest import mock

import pytest
from django.core.exceptions import ValidationError
from django.urls import reverse

from django_sched import api, health, metrics, testing
from django_sched.models import Alert, Run, Task
from django_sched.services.deadlines import Check, Watch
from django_sched.services.pruning import prune
from tests.commands import sched
from tests.testapp.jobs import basic
from tests.world import JOB, START


@pytest.fixture
def check(world, settings):
    """Lets time pass, and returns the alerts that a scheduler which has just started would then store."""
    settings.ADMINS = ["ops@example.com"]

    def check(duration="0"):
        world.advance(duration)
        watch = Watch()
        watch.look_for_deadlines()
        return watch.check_some()

    return check


@pytest.fixture
def report(world):
    world.add("transform", "@after", after=world.add("extract", "0 2 * * *"))
    world.instant = dict.fromkeys(["extract", "transform", "report"], "")
    return world.add("report", "@after", after="transform", deadline="by 06:00")


def late_names():
    return [task.name for task in health.late(Task.objects.all())]


def test_a_punctual_run_sends_none_even_while_it_is_rerun(world, report, check):
    world.advance("3h")
    del world.instant["report"]
    api.retry(world.runs("report")[0], rerun=True)
    assert check("4h") == []
    assert not Alert.objects.exists()


@pytest.mark.parametrize(
    ("step", "outcome", "why"),
    [
        ("extract", None, '"extract" is still running.'),
        ("report", None, '"report" is still running.'),
        ("extract", "error", '"extract" failed: raised an error.'),
        ("transform", "skipped_by_job", '"transform" was skipped: skipped by its job.'),
        ("extract", "snoozed", '"extract" has snoozed.'),
        ("extract", "paused", '"extract" is paused.'),
        ("transform", "paused", '"transform" is paused.'),
    ],
)
def test_one_alert_names_the_step_at_the_root(world, report, check, step, outcome, why):
    world.instant[step] = outcome
    if outcome == "paused":
        api.remove(step)
    elif not outcome:
        del world.instant[step]
    assert check("5h59m") == []
    [late] = check("1m30s")
    assert (late.task, late.step) == ("report", step)
    assert late.text.startswith(
        "The run for 2030-01-01 02:00:00+00:00 had not completed by 2030-01-01 06:00:00"
    )
    assert late.text.endswith(why)
    assert check("10m") == []
    assert Alert.objects.get(kind="late").text == f"{late.text} {late.details}".strip()


def test_an_outage_gives_one_alert_for_all_that_was_late(world, report, check):
    assert check("7h") == []
    world.outage("3d")
    [late] = check()
    assert late.text.endswith('"report" has completed since. 2 earlier runs were late too.')
    assert late_names() == []


@pytest.mark.parametrize("excuse", ["skipped", "paused", "paused then", "new", "once", "ended", "pruned"])
def test_there_is_none_for_an_occurrence_that_was_not_owed(world, report, check, settings, excuse):
    if excuse == "skipped":
        world.instant["report"] = "skipped_by_job"
    elif excuse.startswith("paused"):
        api.remove("report")
    elif excuse in ("once", "ended"):
        world.add("extract", "0 2 * * *", **{"once": True} if excuse == "once" else {"ends_at": "2030-01-01"})
    world.advance("51h")
    if excuse == "paused then":
        api.resume("report")
    elif excuse == "new":
        world.add("other", "0 2 * * *", deadline="2h")
    elif excuse == "pruned":
        settings.SCHED = {**settings.SCHED, "KEEP_RUNS": "1h"}
        assert prune(world.now)
    assert check("4h") == []


def test_only_the_deadlines_since_it_was_set_count_and_a_change_repeats_nothing(world, check):
    world.instant["task"] = "error"
    world.add("task", "@daily")
    world.advance("2d3h")
    world.add("task", "@daily", deadline="2h")
    assert check() == []
    [late] = check("1d")
    assert "earlier" not in late.text
    Task.objects.update(deadline="4h")
    assert check("2h") == []


def test_a_time_of_day_is_in_the_zone_of_the_pipeline(world, check):
    root = world.add("root", "0 2 * * *", timezone="America/New_York")
    world.add("report", "@after", after=root, timezone="", deadline=time(6))
    [late] = check("12h")
    assert late.deadline == START + timedelta(hours=11)


def test_an_edit_upstream_moves_the_next_check(world, report):
    watch = Watch()
    watch.look_for_deadlines()
    world.add("report", "@after", deadline="1h")
    watch.check_some()
    assert watch.next_times.key_of(report.pk) > START + timedelta(hours=2)
    watch.take_edits([world.add("extract", "30 0 * * *").pk])
    watch.check_some()
    assert watch.next_times.key_of(report.pk) <= START + timedelta(minutes=90)


def test_a_punctual_task_is_not_checked_at_its_deadline(world):
    task, watch = world.add("task", "@hourly", deadline="1h"), Watch()
    world.instant["task"] = ""
    world.advance("61m")
    watch.look_for_deadlines()
    for _check in range(4):
        world.advance(max(watch.next_times.first_key() - world.now, timedelta(0)))
        assert watch.check_some() == []
        assert watch.next_times.key_of(task.pk).minute != 0


def test_manual_runs_count_only_for_a_task_without_fire_times(world, report, check):
    world.add("export", "@after", after=world.add("button"), deadline="1h")
    world.advance("10m")
    world.instant["report"] = "error"
    api.run_now("button"), api.run_now("report")
    world.settle()
    world.instant["report"] = ""
    assert [(late.task, late.step) for late in check("7h")] == [("export", "button")]


def test_of_two_schedulers_only_one_alerts(world, report, check):
    world.instant["extract"] = "error"
    world.advance("7h")
    first, second = Check([report.pk], world.now), Check([report.pk], world.now)
    assert len(first.store()) == 1
    with pytest.raises(RuntimeError):
        second.store()
    assert Alert.objects.count() == 1


def test_a_deadline_that_cannot_be_read_holds_up_no_other(world, report, check, caplog):
    Task.objects.filter(name="extract").update(deadline="soon")
    world.instant["extract"] = "error"
    assert [late.task for late in check("7h")] == ["report"]
    assert '"soon" is not a duration' in caplog.text


def test_a_task_is_shown_as_late_until_the_night_is_mended(world, report, check, admin_client):
    def gauges():
        samples = (sample for family in metrics.Collector().collect() for sample in family.samples)
        return [(sample.labels, sample.value) for sample in samples if "late" in sample.name]

    world.instant["extract"] = "error"
    check("7h")
    page = admin_client.get(reverse("admin:django_sched_task_changelist"), {"status": "late"})
    assert [(task.name, task.status.badge[1]) for task in page.context["cl"].result_list] == [
        ("report", "Late")
    ]
    assert "1 late" in page.content.decode()
    assert gauges() == [({}, 1), ({"task": "report"}, 1)]
    listed = sched("list", "--state", "late").out
    assert ("report" in listed, "extract" in listed) == (True, False)

    world.instant["extract"] = ""
    api.run_now("extract")
    world.settle()
    assert late_names() == ["report"]
    api.retry(Run.objects.get(task__name="extract", state="failed"))
    world.settle()
    assert gauges() == [({}, 0), ({"task": "report"}, 0)]


def test_the_test_clock_stops_at_each_deadline(db):
    extract = api.add("0 2 * * *", basic.nothing, name="extract", timezone="UTC")
    api.add("@after", basic.echo, name="report", after=extract, deadline=timedelta(hours=4))
    with (
        mock.patch.object(basic, "nothing", side_effect=[None, OSError, OSError, None]),
        testing.Clock("2030-03-01 00:00Z") as clock,
    ):
        clock.advance("4d")
        alerts = clock.late
    assert [(late.deadline.day, late.deadline.hour, late.step) for late in alerts] == [
        (2, 6, "extract"),
        (3, 6, "extract"),
    ]


def test_a_bad_deadline_stores_nothing(db):
    with pytest.raises(ValidationError, match="deadline"):
        api.add("@daily", basic.nothing, deadline="06:00")
    assert not Task.objects.exists()


@pytest.mark.parametrize("resume", [api.resume, lambda name: api.add("@after", JOB, name=name, enabled=True)])
def test_a_deadline_that_passed_during_a_pause_does_not_alert_at_its_end(world, report, check, resume):
    world.instant["extract"] = "error"
    assert check("3h") == []
    api.remove("report")
    world.instant["extract"] = ""
    assert check("3d5h") == []
    resume("report")
    assert check("1m") == []


def test_a_deadline_that_comes_after_a_pause_counts(world, report, check):
    world.instant["extract"] = "error"
    world.advance("3h")
    api.remove("report")
    world.advance("1h")
    api.resume("report")
    assert [late.step for late in check("3h")] == ["extract"]


@pytest.mark.parametrize(
    "edit", [{"schedule": "0 1 * * *"}, {"schedule": "@manual"}, {"timezone": "Europe/Berlin"}], ids=str
)
@pytest.mark.parametrize("outcome", ["error", ""])
def test_an_edit_of_the_schedule_neither_hides_nor_invents_a_late_night(world, report, check, edit, outcome):
    world.instant["extract"] = outcome
    world.advance("3h")
    world.add("extract", **{"schedule": "0 2 * * *", **edit})
    assert [late.step for late in check("4h")] == (["extract"] if outcome else [])


def test_an_edit_of_the_deadline_before_it_passes_moves_it(world, report, check):
    world.instant["extract"] = "error"
    world.advance("3h")
    world.add("report", "@after", deadline="by 08:00")
    assert check("4h") == []
    assert [late.deadline.hour for late in check("2h")] == [8]


@pytest.mark.parametrize("schedule", ["@every 1d", "@daily"])
def test_a_root_that_stays_paused_is_reported_each_night(world, check, schedule):
    world.add("report", "@after", after=world.add("root", schedule), deadline="2h")
    world.instant = {"root": "", "report": ""}
    assert check("1d3h") == []
    api.remove("root")
    for _night in range(3):
        assert [late.text.endswith('"root" is paused.') for late in check("1d")] == [True]


def test_a_join_names_the_input_that_it_lacks(world, check):
    inputs = [world.add("first", "0 1 * * *"), world.add("last", "0 2 * * *")]
    world.add("join", "@after", after=inputs, deadline="1h")
    world.instant = dict.fromkeys(["first", "last", "join"], "")
    assert check("4h") == []
    api.remove("last")
    assert [late.step for late in check("1d")] == ["last"]
    api.resume("last")
    world.instant["first"] = "error"
    assert [late.step for late in check("1d")] == ["first"]


def test_a_task_is_not_late_outside_its_own_period(world, report, check):
    world.add("report", "@after", starts_at="2030-01-03", ends_at="2030-01-04")
    for _night in range(6):
        assert check("1d") == []


@pytest.mark.parametrize(("delay", "is_late"), [("10m", False), ("5h", True)])
def test_a_retry_counts_if_it_completes_in_time(world, check, delay, is_late):
    world.add("task", "0 2 * * *", deadline="30m", retries=1, retry_delay=delay)
    world.instant["task"] = lambda job: "error" if job.attempt == 1 else ""
    assert [late.text.endswith("waits to be retried.") for late in check("2h31m")] == [True] * is_late


def test_a_fan_out_is_late_while_a_part_runs(world, check):
    source = world.add("source", "0 2 * * *")
    world.add("step", "@after", after=api.Wait(source, for_each=True), deadline="1h")
    world.results["source"], world.instant["source"] = lambda job: [1, 2], ""
    assert [late.step for late in check("4h")] == ["step"]


def test_a_night_with_nothing_to_do_does_not_end_the_lateness(world, report, check):
    world.instant["report"] = "error"
    check("7h")
    world.instant["report"] = "skipped_by_job"
    assert check("1d") == []
    assert late_names() == ["report"]


def test_deadlines_that_passed_during_a_hold_give_one_alert(world, report, check):
    api.hold()
    world.advance("2d7h")
    api.release()
    assert [late.task for late in check("1m")] == ["report"]


def test_export_and_import_keep_a_deadline_and_alert_for_no_past_night(world, report, check, tmp_path):
    (path := tmp_path / "tasks.json").write_text(sched("export").out)
    world.instant["extract"] = "error"
    world.add("report", "@after", deadline="")
    world.advance("2d7h")
    assert sched("import", "json", str(path)).code == 0
    assert (api.get_task("report").deadline, check()) == ("by 06:00", [])
    assert len(check("1d")) == 1
