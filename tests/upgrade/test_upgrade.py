"""What an old release stored opens whole, and scheduling goes on with no gap and no double.

Filling the database is the slow part, so one test does all the checks for a release and a database.
"""

import pickle
from datetime import timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest
from django.core.management import call_command
from django.db import transaction

from django_sched import api, testing
from django_sched.models import Alert, Calendar, Dependency, Hold, Run, Task
from django_sched.models.database import alias, utcnow
from tests.commands import imported
from tests.faults.audit import Audit
from tests.faults.conftest import everywhere
from tests.testapp.jobs import journal
from tests.upgrade.admin_checks import use_the_admin
from tests.upgrade.conftest import COMMITS, SETTINGS, use_old_release
from tests.waiting import ended, wait_for

FREQUENT = ("gapless", "frequent", "long", "behind the long one", "added meanwhile")
DERIVED = {"closures"}
"""Columns that only copy something else, which an upgrade may change or drop."""


def old_rows(folder):
    tables = pickle.loads((folder / "rows.pickle").read_bytes())
    return {
        name: [{column: row[column] for column in row if column not in DERIVED} for row in rows]
        for name, rows in tables.items()
    }


def stored_now(model, rows):
    """The same rows and columns, as today's code reads them."""
    return list(model.objects.filter(pk__in=[row["id"] for row in rows]).order_by("pk").values(*rows[0]))


def completed(name):
    return Run.objects.filter(task__name=name, state="completed")


def local_times(name):
    zone = ZoneInfo(api.get_task(name).timezone)
    times = completed(name).filter(by_hand=False).order_by("scheduled_for")
    return [run.scheduled_for.astimezone(zone) for run in times]


def mail(site):
    return "".join(path.read_text() for path in (site.folder / "mail").glob("*"))


@everywhere
@pytest.mark.parametrize("release", COMMITS)
def test_what_was_stored_is_kept_and_scheduling_goes_on(release, site, settings):
    settings.SCHED = {**settings.SCHED, "ALLOWED_ACTIONS": ["tests.upgrade.jobs.*"]}
    call_command("migrate", "django_sched", "zero", database=alias(), verbosity=0)
    use_old_release(release, site.url, site.folder)
    old = old_rows(site.folder)
    assert {run["state"] for run in old["Run"]} == {"pending", "running", "completed", "failed", "skipped"}

    call_command("migrate", database=alias(), verbosity=0)

    for model in (Task, Dependency, Run, Alert, Calendar, Hold):
        if rows := old.get(model.__name__):
            assert stored_now(model, rows) == rows
    assert [at.hour for at in local_times("join")] == ([3, 2, 2, 2] if release == "0.1.0" else [3, 3, 3, 3])
    with transaction.atomic(alias()):  # before a scheduler has had the chance to rewrite anything
        use_the_admin()
        transaction.set_rollback(True, alias())
    if release != "0.1.0":
        check_the_hold_and_the_tags()
        move_and_cancel_by_key()

    site.open()
    scheduler = site.start(workers=4, env={**SETTINGS, "MAIL_FOLDER": str(site.folder / "mail")})
    check_unfinished_work_is_done()
    check_alerts_carry_on(site)
    check_overrides_are_kept(release)
    end_frequent_tasks()
    scheduler.terminate()
    assert scheduler.wait(30) == 0
    check_the_next_three_nights()
    if release != "0.1.0":
        check_what_was_waiting()

    history = [run for run in old["Run"] if run["finished_at"]]
    assert stored_now(Run, history) == history
    assert Audit(journal.read(site.journal)).violations() == {}

    check_the_export(site, old)


def check_the_hold_and_the_tags():
    assert api.release().by == "deploy"
    assert [task.name for task in api.list_tasks(tag="Größe")] == ["on open days"]
    assert api.resume_all(tag="tenant:2") == 1
    assert [task.name for task in api.list_tasks(tag="tenant:2")] == ["suspended"]


def move_and_cancel_by_key():
    api.run_at("reminder", timedelta(days=2), key="to move", kwargs={"seconds": 0.001})
    assert api.cancel_pending("reminder", key="to cancel") == 1


def check_what_was_waiting():
    sent = list(completed("reminder").order_by("finished_at").values_list("key", "own_kwargs"))
    assert len(sent) == 4  # one has no key of the caller's
    assert sent[:2] == [("sent", {"seconds": 0}), ("kept", {"seconds": 0})]
    assert sent[-1] == ("to move", {"seconds": 0.001})
    assert completed("snoozed").get().snoozes == 1
    assert sorted(completed("fanned out").exclude(part=None).values_list("part", "attempt")) == [
        (0, 1),
        (1, 2),
        (2, 1),
    ]
    assert completed("gathered").count() == 1
    assert len(local_times("on open days")) == 2


def check_unfinished_work_is_done():
    upgraded_at = utcnow()
    for name in FREQUENT:
        wait_for(completed(name).filter(scheduled_for__gt=upgraded_at).exists)
    first_attempts = api.get_task("long").runs.order_by("scheduled_for", "attempt")[:2]
    assert [(run.state, run.reason) for run in first_attempts] == [("failed", "lost"), ("completed", "")]
    wait_for(lambda: completed("asked for meanwhile").exists() and completed("backfilled").count() == 3)
    assert not api.get_task("gapless").runs.filter(reason="missed").exists()


def check_alerts_carry_on(site):
    wait_for(lambda: "not yet mailed" in mail(site))
    assert "already mailed" not in mail(site)
    assert "retried nightly" not in mail(site)

    mended = api.get_task("already mailed")
    mended.kwargs = {}
    mended.save()
    assert ended(api.run_now(mended)).state == "completed"
    wait_for(lambda: "already mailed" in mail(site))  # that it has recovered


def check_overrides_are_kept(release):
    declared, follower = api.get_task("declared"), api.get_task("declared follower")
    assert (declared.schedule, declared.timeout, declared.retries) == ("0 1 29 2 *", timedelta(hours=1), 2)
    overrides = {"schedule", "timeout"} | (set() if release == "0.1.0" else {"tags", "calendar"})
    assert set(declared.declaration.overridden_fields()) == overrides
    assert api.get_task("retired").declaration.retired
    assert follower.declaration.overridden_fields() == ["after"]


def end_frequent_tasks():
    Task.objects.filter(schedule__startswith="@every").update(ends_at=utcnow())
    wait_for(lambda: not any(api.get_task(name).next_run_at for name in FREQUENT))
    wait_for(lambda: not Run.objects.filter(task__name__in=FREQUENT, finished_at=None).exists())


def check_the_next_three_nights():
    with testing.Clock() as clock:
        clock.advance("3d")
    retried = completed("retried later").get()
    assert (retried.attempt, retried.retries_used) == (2, 1)
    assert len(local_times("paused")) == 1
    for name in ("at two", "at three", "join", "report", "retried nightly"):
        days = [at.date() for at in local_times(name)]
        assert [(later - earlier).days for earlier, later in pairwise(days)] == [1] * 6, name
    for join in completed("join").order_by("-scheduled_for")[:3]:  # back in step from the first night
        used = Run.objects.filter(pk__in=join.used).order_by("scheduled_for")
        assert [join.scheduled_for - run.scheduled_for for run in used] == [timedelta(hours=1), timedelta(0)]
    assert [at.hour for at in local_times("join")[-3:]] == [3, 3, 3]


def without_ids(tasks, edges, calendars):
    """The rows by name, with names in the place of ids. An export does not say how a task was paused."""
    names = {task["id"]: task["name"] for task in tasks}
    calendar_by_id = {calendar["id"]: calendar | {"id": None} for calendar in calendars}
    not_exported = dict.fromkeys(["id", "restarted_at", "paused_with", "stays_paused"])
    found = {
        task["name"]: task
        | not_exported
        | {"calendar_id": calendar_by_id.get(task.get("calendar_id")), "after": {}}
        for task in tasks
    }
    for edge in edges:
        options = {name: value for name, value in edge.items() if not name.endswith("id")}
        found[names[edge["task_id"]]]["after"][names[edge["prerequisite_id"]]] = options
    return found


def check_the_export(site, old):
    """It is imported whole into an empty database, and runs."""
    call_command("flush", database=alias(), verbosity=0, interactive=False)

    imported("json", str(site.folder / "export.json"))

    tables = [old["Task"], old["Dependency"], old.get("Calendar", [])]
    models = zip((Task, Dependency, Calendar), tables, strict=True)
    new = [model.objects.values(*rows[0]) if rows else [] for model, rows in models]
    assert without_ids(*new) == without_ids(*tables)
    assert api.get_task("declared follower").declaration.overridden_fields() == ["after"]
    with testing.Clock() as clock:
        clock.advance("400ms")
    assert [name for name in FREQUENT if not completed(name).exists()] == []
