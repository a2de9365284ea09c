"""A database that crashes, stays away, stops answering, or answers too late."""

import time

import pytest
from django.core.management import call_command
from django.db import connections

from django_sched import api, signals
from django_sched.engine.tick import Event
from django_sched.models import Node, Run
from django_sched.models.database import alias, utcnow
from django_sched.services.reporting import Reporter
from tests.faults.conftest import on, on_servers
from tests.faults.proxy import CLAIM, RENEWAL
from tests.faults.site import is_running, owns
from tests.waiting import ended, wait_for

FAILED = "The database failed"


@on_servers
def test_through_a_crash_and_an_outage_of_four_leases_timeouts_go_on_and_nothing_is_lost(site):
    draining = site.start(workers=3)
    ends_meanwhile, outlasts = site.begin(), site.begin("later")
    leader = site.start()
    draining.terminate()
    wait_for(lambda: site.leader() is leader)
    site.add("@every 100ms")
    times_out = site.begin("never", timeout="2s")

    site.server.crash()
    back_at = time.monotonic() + 4
    site.open()
    late = site.start(wait=False)
    wait_for(lambda: not is_running(site.noted("start", times_out)[0].pid))
    wait_for(lambda: FAILED in late.log and time.monotonic() > back_at)
    site.restart_database()

    assert (ended(ends_meanwhile).state, ended(times_out).reason) == ("completed", "timeout")
    wait_for(Run.objects.filter(reason="missed").exists)
    late.wait_until_ready()
    site.open("later")
    assert ended(outlasts).state == "completed"
    assert draining.wait(30) == 0
    assert site.finish() == {}
    assert not Run.objects.filter(reason="lost").exists()


@on("postgresql")
def test_a_scheduler_can_be_stopped_while_the_database_is_down(site):
    busy, idle = site.start(), site.start()
    run = site.begin()
    site.server.crash()

    idle.terminate()
    busy.terminate()
    assert idle.wait(30) == 0
    assert is_running(site.noted("start", run)[0].pid)
    busy.terminate()

    assert busy.wait(30) == 0


@on("sqlite", "postgresql")
def test_a_scheduler_started_before_migrate_says_so_and_waits(site):
    call_command("migrate", "django_sched", "zero", database=alias(), verbosity=0)
    scheduler = site.start(wait=False)
    wait_for(lambda: "Has `migrate` been run?" in scheduler.log)

    call_command("migrate", database=alias(), verbosity=0)

    assert ended(api.run_now(site.add())).state == "completed"


def break_the_commit_of_a_failure(site, scheduler, *, stored):
    run = site.begin(job={"failures": 1}, retries=1, retry_delay="10ms")
    broken = scheduler.proxy.break_commit(b"not this time", stored=stored)
    site.open()
    assert broken.wait(30)
    wait_for(run.task.runs.filter(attempt=2, state="completed").exists)


@on("postgresql")
@pytest.mark.parametrize("stored", [True, False])
def test_a_turn_of_one_round_trip_that_gets_no_answer_loses_and_doubles_nothing(site, stored):
    scheduler = site.start(workers=1, LEASE="10s")
    first, queued = site.begin(), api.run_now(site.add())
    wait_for(Run.objects.filter(pk=queued.pk, due_at__isnull=False).exists)
    broken = scheduler.proxy.break_commit(CLAIM, stored=stored)

    site.open()

    assert (ended(first).state, ended(queued).state) == ("completed", "completed")
    assert broken.is_set()
    assert site.finish() == {}


@on("postgresql")
def test_a_claim_that_reaches_the_database_late_does_not_stay_running(site):
    site.start(workers=1)
    first, queued = site.begin(), api.run_now(site.add())
    seen = Run.objects.filter(pk=queued.pk, due_at__isnull=False)

    wait_for(lambda: seen.update(state="running", started_at=utcnow(), owner=Node.objects.get().pk))

    assert ended(queued).reason == "lost"
    site.open()
    assert ended(first).state == "completed"


@on_servers
def test_a_commit_without_an_answer_loses_and_doubles_nothing_whether_or_not_it_went_through(site):
    scheduler = site.start()
    for stored in (True, False):
        broken = scheduler.proxy.break_commit(CLAIM, stored=stored)
        assert ended(api.run_now(site.add())).state == "completed"
        assert broken.is_set()

        (site.folder / "go").unlink(missing_ok=True)
        break_the_commit_of_a_failure(site, scheduler, stored=stored)
    assert FAILED in scheduler.log
    assert site.finish() == {}


@on_servers
def test_a_connection_that_silently_stops_answering_is_replaced(site):
    scheduler = site.start()
    run = site.begin()

    scheduler.proxy.mute = True
    assert scheduler.proxy.before(RENEWAL, lambda link: scheduler.proxy.silence()).wait(30)
    before = scheduler.proxy.accepted
    site.open()
    wait_for(lambda: scheduler.proxy.accepted > before + 2)  # its two threads hang in connecting, too
    scheduler.proxy.mute = False

    assert ended(run).state == "completed"
    assert ended(api.run_now(site.add())).state == "completed"
    assert site.finish() == {}


@on("postgresql")
def test_after_its_connection_is_cut_the_scheduler_listens_again(site):
    scheduler = site.start()
    listening = scheduler.proxy.before(b"LISTEN", lambda link: None)

    scheduler.proxy.cut()
    unheard = api.run_now(site.add())

    assert listening.wait(30)
    assert ended(unheard).state == "completed"


@on("postgresql")
def test_the_first_signal_after_a_restart_of_the_database_is_sent(site):
    run, heard, reporter = api.run_now(site.add()), [], Reporter()

    def receiver(run, **kwargs):
        heard.append(run.pk)

    signals.run_started.connect(receiver)
    reporter.start()
    reporter.report([Event(run.pk, run.task_id, "", "running")])
    wait_for(lambda: heard)
    site.server.stop()
    site.restart_database()

    reporter.report([Event(run.pk, run.task_id, "", "running")])
    reporter.stop()
    signals.run_started.disconnect(receiver)

    assert heard == [run.pk, run.pk]


@on("postgresql")
def test_a_run_whose_outcome_the_database_forgot_in_a_fail_over_does_not_stay_running(site):
    scheduler = site.start()
    run = ended(api.run_now(site.add(retries=1, retry_delay="10ms")))

    Run.objects.filter(pk=run.pk).update(state="running", finished_at=None)
    scheduler.proxy.cut()

    assert ended(run).reason == "lost"
    assert site.finish() == {}


@on("sqlite")
@pytest.mark.parametrize("state", ["pending", "running"])
def test_an_ended_run_that_someone_sets_back_holds_nothing_up(site, state):
    task = site.add()
    Run.objects.create(
        task=task,
        state=state,
        **dict.fromkeys(["scheduled_for", "started_at", "finished_at"], task.restarted_at),
    )
    scheduler = site.start(wait=False)

    assert owns(scheduler, ended(api.run_now(task)).owner)


@on("pgbouncer")
def test_behind_pgbouncer_a_pipeline_runs_and_no_session_is_left_changed(site):
    scheduler = site.start(wait=False)
    listened = scheduler.proxy.before(b"LISTEN", lambda link: None)
    last = site.add("@after", after=[site.add("@every 100ms")])

    wait_for(lambda: last.runs.filter(state="completed").count() >= 5)

    with connections[alias()].cursor() as cursor:
        for _ in range(5):  # the pool lends its sessions in turn
            cursor.execute(
                "SELECT current_setting('lock_timeout'), (SELECT count(*) FROM pg_listening_channels())"
            )
            assert cursor.fetchone() == ("0", 0)
    assert not listened.is_set()
    assert site.finish() == {}
