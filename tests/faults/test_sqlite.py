"""SQLite as `startproject` leaves it: a rollback journal, and five seconds' wait for a lock."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event

from django.contrib.auth.models import User
from django.db import connections
from django.urls import reverse

from django_sched import api
from django_sched.models import Node, Run, Task
from tests.faults.conftest import on
from tests.testapp.jobs import basic, journal
from tests.waiting import ended, wait_for

SAVES = int(os.environ.get("SQLITE_SAVES", 20))


@on("sqlite")
def test_a_job_that_holds_the_write_lock_is_stopped_at_its_timeout_and_scheduling_goes_on(site):
    leader, _standby = site.start(), site.start()
    bystander = site.begin()
    site.add("@every 200ms")

    run = api.run_now(api.add("@manual", journal.hold_write_lock, args=[site.journal], timeout="6s"))

    wait_for(lambda: site.noted("start", run))
    wait_for(lambda: "database is locked" in leader.log)
    assert ended(run).reason == "timeout"
    site.open()
    assert ended(bystander).state == "completed"
    assert site.finish() == {}


@on("sqlite")
def test_a_saturated_scheduler_locks_out_neither_the_admin_nor_readers(site, client):
    """Any wait of five seconds raises "database is locked"."""
    client.force_login(User.objects.create_superuser("admin"))
    task = api.add("@daily", basic.nothing, name="edited")
    api.add_many({"schedule": "@every 50ms", "action": basic.nothing, "overlap": "queue"} for _ in range(150))
    scheduler = site.start(workers=8, LEASE="10s")
    wait_for(Node.objects.filter(backlog__gt=0).exists)
    url = reverse("admin:django_sched_task_change", args=[task.pk])
    form = {"name": task.name, "schedule": task.schedule, "action": task.action, "enabled": "on"}
    form |= {"dependencies-TOTAL_FORMS": 0, "dependencies-INITIAL_FORMS": 0}
    done, reads, saves = Event(), [], []

    def read():
        while not done.wait(0.02):
            reads.append(timed(Task.objects.get, pk=task.pk)[0])
        connections.close_all()

    with ThreadPoolExecutor(1) as thread:
        reader, before = thread.submit(read), Run.objects.filter(state="completed").count()
        try:
            for number in range(SAVES):
                seconds, response = timed(client.post, url, form | {"description": f"save {number}"})
                assert response.status_code == 302
                saves.append(seconds)
                time.sleep(0.02)  # each must win the lock from the scheduler afresh
        finally:
            done.set()
        reader.result()

    completed = Run.objects.filter(state="completed").count() - before
    for name, times in [("saves", sorted(saves)), ("reads", sorted(reads))]:
        print(f"\n{len(times)} {name}: median {times[len(times) // 2]:.3f} s, longest {times[-1]:.3f} s")
    print(f"{completed} runs completed meanwhile")
    assert Task.objects.get(pk=task.pk).description == f"save {SAVES - 1}"
    assert completed > SAVES
    assert Node.objects.get().backlog > 0
    assert scheduler.poll() is None


def timed(function, *args, **kwargs):
    start = time.monotonic()
    result = function(*args, **kwargs)
    return time.monotonic() - start, result
