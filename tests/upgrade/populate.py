"""Run with the old release: fills a database as a site would, and ends by killing the scheduler.

Its argument is that release's number.
It leaves `export.json`, `rows.pickle` and the jobs' `journal` in the current folder.
"""

import os
import pickle
import shutil
import subprocess
import sys
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import django
from django.apps import apps
from django.conf import settings
from django.core.management import call_command

from tests.waiting import ended, wait_for

os.environ["FIRST_DEPLOY"] = "1"
django.setup()

from django_sched import api, testing  # noqa: E402
from django_sched.models import Alert, Command, Dependency, Run, Task  # noqa: E402

RELEASE = sys.argv[1]
FOLDER = Path.cwd()
NOW = datetime.now(UTC)
ZONE = f"Etc/GMT{NOW.hour - 12:+}"
"""It is about noon there, so no nightly task comes due during the test."""
MAILED = {"alert_emails": "ops@example.com"}


def add(name, schedule="@manual", function="work", *, job=None, **fields):
    action, journal = f"tests.testapp.jobs.journal.{function}", str(FOLDER / "journal")
    return api.add(schedule, action, name=name, args=[journal], kwargs=job or {}, timezone=ZONE, **fields)


def deploy_with_one_more_declaration():
    testing.load_declarations()
    del os.environ["FIRST_DEPLOY"]


def simulate_four_nights():
    with testing.Clock(NOW - timedelta(days=4)) as clock:
        add("join", "@after", after=[add("at two", "0 2 * * *"), add("at three", "0 3 * * *")])
        add("report", "0 6 * * *", after=[api.Wait("join", "2h", "skip")], description="Größe 📦")
        add("retried nightly", "0 4 * * *", job={"failures": 1}, retries=1, **MAILED)
        add("paused", "0 5 * * *")
        clock.advance("1d")
        api.remove("paused")
        api.run_now("at three")  # from here on, the old release pairs it with the next day's "at two"
        clock.advance("3d")


@contextmanager
def scheduler_until_killed():
    with subprocess.Popen([sys.executable, "-m", "django", "runscheduler", "--workers=4"]) as process:
        try:
            wait_for(Task.objects.filter(name="retired", enabled=False).exists, timeout=60)
            yield
        finally:
            process.kill()


def override_declarations():
    task = api.get_task("declared")
    task.schedule, task.timeout = "0 1 29 2 *", timedelta(hours=1)
    task.save()
    Dependency.objects.create(task=api.get_task("declared follower"), prerequisite=add("added in the admin"))


def raise_alerts():
    api.run_now(add("already mailed", job={"failures": 1}, **MAILED))
    wait_for(Alert.objects.filter(mailed=True).exists)
    shutil.rmtree(settings.EMAIL_FILE_PATH)
    Path(settings.EMAIL_FILE_PATH).touch()  # no more mail can be sent
    failing = add("not yet mailed", job={"failures": 1}, **MAILED)
    add("behind a failure", "@after", after=[failing])
    api.run_now(failing)
    wait_for(Alert.objects.filter(mailed=False).exists)


def use_calendars_and_tags():
    tomorrow = NOW.astimezone(ZoneInfo(ZONE)).date() + timedelta(days=1)
    api.add_calendar("closed tomorrow", weekdays="mon-sun", closed=[tomorrow])
    add("on open days", "0 7 * * *", calendar="closed tomorrow", tags=["tenant:1", "Größe"])
    days = {"closed": ["2030-12-24..2030-12-31"], "open": ["2030-12-21"]}
    api.add_calendar("office", country="DE", subdivision="BY", **days)
    rule = "DTSTART:20900101T080000 RRULE:FREQ=MONTHLY;BYMONTHDAY=-1"
    add("month's end", rule, calendar="office", on_closed_day="previous")
    add("suspended", "0 8 * * *", tags="tenant:2")
    api.remove(add("paused and suspended", "0 8 * * *", tags="tenant:2"))
    api.remove_all(tag="tenant:2")
    api.add("0 1 29 2 *", "tests.upgrade.jobs.declared", name="declared", tags="mine", calendar="office")


def leave_fan_outs_and_a_snooze():
    source = add("list", function="split")
    add("fanned out", "@after", "part", for_each=source, retries=1, retry_delay="1h")
    add("gathered", "@after", after=[api.Wait("fanned out", needs="all")])
    add("handler", "@after", after=[api.Wait("list", on_failure="only")])
    api.run_now(source)
    api.run_now(add("snoozed", function="snooze_once", job={"duration": "1h"}))
    wait_for(Run.objects.filter(task__name="fanned out", attempt=2).exists)
    wait_for(Run.objects.filter(task__name="snoozed", snoozes=1).exists)


def leave_one_off_runs():
    task = add("reminder")
    ended(api.run_at(task, timedelta(0), key="sent", kwargs={"seconds": 0}))
    for key in ("kept", "kept", "to move", "to cancel", "cancelled", None):
        api.run_at(task, timedelta(days=1), key=key, kwargs={"seconds": 0})
    api.cancel_pending(task, "cancelled")


def leave_work_in_progress():
    retried = {"retries": 1, "retry_delay": "10ms"}
    add("gapless", "@every 300ms", catch_up="all", overlap="queue", **retried)
    add("frequent", "@every 300ms", **retried)
    ended(api.run_now(add("retried later", job={"failures": 1}, retries=1, retry_delay="1h")))
    long = add("long", "@every 300ms", job={"until": str(FOLDER / "go")}, **retried)
    add("behind the long one", "@after", after=[long], **retried)
    wait_for(long.runs.filter(reason="overlap").exists)
    wait_for(Run.objects.filter(task__name="gapless", state="completed").exists)


def edit_with_no_scheduler():
    add("added meanwhile", "@every 300ms")
    api.run_now(add("asked for meanwhile"), by="admin")
    api.backfill(add("backfilled", "0 1 * * *"), NOW - timedelta(days=3), NOW)
    api.cancel(api.run_now(add("cancelled")), by="admin")
    assert Command.objects.exists()


assert not Path(api.__file__).is_relative_to(Path(__file__).parents[2] / "django_sched"), "not the old code"
call_command("migrate", verbosity=0)
deploy_with_one_more_declaration()
simulate_four_nights()
with scheduler_until_killed():
    override_declarations()
    raise_alerts()
    if RELEASE != "0.1.0":
        use_calendars_and_tags()
        leave_fan_outs_and_a_snooze()
        leave_one_off_runs()
    leave_work_in_progress()
edit_with_no_scheduler()
if RELEASE != "0.1.0":
    api.hold(by="deploy", cause="Upgrading")

with (FOLDER / "export.json").open("w") as file:
    call_command("sched", "export", stdout=file)
models = apps.get_app_config("django_sched").get_models()
rows = {model.__name__: list(model.objects.order_by("pk").values()) for model in models}
(FOLDER / "rows.pickle").write_bytes(pickle.dumps(rows))
