"""Messages that come twice or never, and workers, schedulers and brokers that die."""

import base64
import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest
from billiard.pool import SIG_SOFT_TIMEOUT
from django.db import connection

from django_sched import api
from django_sched.models import Node, Run
from django_sched.models.database import utcnow, writing
from django_sched.remote.publisher import PREFETCHED, QUEUED
from tests.faults.proxy import Proxy
from tests.remote.conftest import APP
from tests.remote.gates import Gate
from tests.testapp.jobs import basic
from tests.waiting import ended, wait_for


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def queued(redis):
    """The arguments of each message in the private queue, oldest first."""
    bodies = (json.loads(message)["body"] for message in reversed(redis.lrange("private", 0, -1)))
    return [json.loads(base64.b64decode(body))[:2] for body in bodies]


def stored_messages(status):
    with connection.cursor() as cursor:
        table = "django_tasks_database_dbtaskresult"
        cursor.execute(f"SELECT id FROM {table} WHERE queue_name = 'other' AND status = %s", [status])
        return cursor.fetchall()


def test_a_redelivered_message_starts_nothing(runscheduler, workers, redis, tmp_path):
    runscheduler()
    gate = Gate(tmp_path / "go", "private")
    message = wait_for(lambda: redis.lindex("private", 0))
    assert queued(redis)[0] == [[], {"executor": "private"}]
    worker, done = workers.started[1], f"[{json.loads(message)['headers']['id']}] succeeded"

    redis.lpush("threads", message)
    gate.wait_until_started()
    redis.lpush("threads", message)
    wait_for(lambda: worker.log().count(done) == 1)
    run = ended(gate.open().run)
    redis.lpush("threads", message)
    wait_for(lambda: worker.log().count(done) == 3)

    assert len(gate.starts) == 1
    assert (run.state, run.finished_at) == ("completed", ended(run).finished_at)


def test_lost_messages_are_sent_again_without_flooding_a_queue(runscheduler, private, redis):
    task = api.add("@manual", basic.nothing, executor="private", overlap="allow")
    for _ in range(100):
        api.run_now(task)
    runscheduler()

    wait_for(lambda: redis.llen("private") > QUEUED + PREFETCHED)  # one has been sent again
    assert redis.llen("private") < 2 * QUEUED

    redis.delete("private")
    private.celery("solo", "private", "--pool=solo")
    wait_for(lambda: task.runs.filter(state="completed").count() == 100, timeout=60)


def test_a_message_of_the_last_release_runs_the_run_that_it_names(workers, process_env):
    task = api.add("@manual", basic.nothing, executor="prefork")
    run = task.runs.create(scheduled_for=utcnow(), sent_at=utcnow())

    call = ["call", "django_sched.run", f"--args=[{run.pk}]", "--queue=prefork"]
    subprocess.run([sys.executable, "-m", "celery", "-A", APP, *call], env=process_env, check=True)

    assert ended(run).state == "completed"


def test_no_run_waits_behind_a_long_one_while_a_worker_is_free(runscheduler, private, tmp_path):
    for name in ("one", "two"):  # the busy one goes on prefetching
        private.celery(name, "private", "--concurrency=1")
    private.wait_until_ready()
    runscheduler(LEASE="10m")  # so that nothing is sent again
    Gate(tmp_path / "never", "private").wait_until_started()
    quick = api.add("@manual", basic.nothing, executor="private")

    assert [ended(api.run_now(quick)).state for _ in range(6)] == ["completed"] * 6


def test_the_hold_keeps_back_runs_that_were_sent_already(runscheduler, private, redis):
    runscheduler(LEASE="10m")  # so that only the release can bring new messages
    tasks = [api.add("@manual", basic.nothing, executor=name) for name in ("private", "private tasks")]
    runs = api.run_many(tasks)
    message = wait_for(lambda: queued(redis) and stored_messages("READY"))[0]

    api.hold()
    celery = private.celery("solo", "private", "--pool=solo")
    private.tasks("db", "other")
    wait_for(lambda: "succeeded" in celery.log() and message in stored_messages("SUCCESSFUL"), timeout=60)
    assert [run.state for run in Run.objects.all()] == ["pending"] * 2

    api.release()
    assert [ended(run).state for run in runs] == ["completed"] * 2


def test_runs_wait_for_a_broker_that_is_down_and_nothing_else_does(runscheduler, workers, broker):
    scheduler = runscheduler()
    remote = api.add("@manual", basic.nothing, executor="celery", overlap="allow")
    others = [api.add("@manual", basic.nothing, executor=name) for name in ("default", "tasks")]
    assert ended(api.run_now(remote)).state == "completed"

    broker.crash()
    try:
        waiting = api.run_now(remote)
        wait_for(lambda: "Executor 'celery' cannot take runs" in scheduler.log)
        assert [ended(api.run_now(task)).state for task in others] == ["completed"] * 2
        assert Run.objects.get(pk=waiting.pk).state == "pending"
    finally:
        broker.start()

    assert ended(waiting, timeout=60).state == "completed"
    assert scheduler.log.count("cannot take runs") == scheduler.log.count("takes runs again") == 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
def test_the_next_leader_sends_what_a_frozen_broker_held_up(runscheduler, workers, broker, number):
    first = runscheduler()
    task = api.add("@manual", basic.nothing, executor="prefork")

    broker.process.send_signal(signal.SIGSTOP)
    try:
        run = api.run_now(task)
        wait_for(task.runs.filter(sent_at__isnull=False).exists)
        first.send_signal(number)
        assert first.wait(8) == (0 if number == signal.SIGTERM else -number)  # before any socket times out
    finally:
        broker.process.send_signal(signal.SIGCONT)
    runscheduler()

    assert ended(run, timeout=60).state == "completed"


def test_a_killed_worker_takes_its_job_with_it(runscheduler, workers, private, tmp_path):
    whole = [private.celery("main", "private", "--concurrency=1"), private.tasks("db", "other")]
    runscheduler()
    child = Gate(tmp_path / "child", "prefork", retries=1, retry_delay="10ms")
    gates = [child, Gate(tmp_path / "main", "private"), Gate(tmp_path / "db", "private tasks")]
    jobs = [gate.wait_until_started() for gate in gates]

    [prefork_child] = psutil.Process(workers.started[0].pid).children()
    for process in (prefork_child, *whole):
        os.kill(process.pid, signal.SIGKILL)

    wait_for(lambda: all(map(is_gone, jobs)))
    assert [ended(gate.run).reason for gate in gates] == ["lost"] * 3
    child.open()
    wait_for(child.task.runs.filter(attempt=2, state="completed").exists)


@pytest.fixture
def outage(private):
    """Within it, the database gives no answer to the workers that this test starts."""
    if connection.vendor == "sqlite":
        yield writing
        return
    proxy = Proxy(connection.settings_dict["PORT"])
    url = private.env["DATABASE_URL"].replace(f":{connection.settings_dict['PORT']}/", f":{proxy.port}/")
    private.env = {**private.env, "DATABASE_URL": url}

    @contextmanager
    def silence():
        proxy.silence()
        yield

    yield silence
    proxy.close()


def test_a_timeout_holds_while_the_database_is_silent(runscheduler, private, outage, tmp_path):
    private.celery("solo", "private", "--pool=solo")
    scheduler = runscheduler()
    gate = Gate(tmp_path / "go", "private", timeout="3s")
    job = gate.wait_until_started()
    scheduler.terminate()  # or it would rightly give the worker up
    scheduler.wait()

    with outage():
        wait_for(lambda: is_gone(job))

    assert (ended(gate.run).reason, ended(gate.run).output) == ("timeout", "begun\n")


def test_a_stopping_worker_finishes_its_job(runscheduler, private, tmp_path):
    celery, database = private.celery("main", "private", "--concurrency=1"), private.tasks("db", "other")
    runscheduler()
    gates = [Gate(tmp_path / "main", "private"), Gate(tmp_path / "db", "private tasks")]
    jobs = [gate.wait_until_started() for gate in gates]

    for process in (celery, database):
        process.terminate()
    wait_for(lambda: "Warm shutdown" in celery.log() and "shutting down gracefully" in database.log())

    assert [ended(gate.open().run).state for gate in gates] == ["completed"] * 2
    assert (celery.wait(30), database.wait(30)) == (0, 0)
    wait_for(lambda: all(map(is_gone, jobs)))


def test_celerys_soft_time_limit_interrupts_the_job(runscheduler, workers, tmp_path):
    runscheduler()
    gate = Gate(tmp_path / "go", "prefork")
    job = gate.wait_until_started()

    [child] = psutil.Process(workers.started[0].pid).children()
    child.send_signal(SIG_SOFT_TIMEOUT)

    assert ended(gate.run).reason == "interrupted"
    assert is_gone(job)
    assert ended(api.run_now(gate.open().task)).state == "completed"


def test_a_gevent_worker_keeps_timeouts_and_runs_jobs_side_by_side(runscheduler, private, tmp_path):
    private.celery("gevent", "private", "--pool=gevent", "--concurrency=4")
    runscheduler()
    lasting = Gate(tmp_path / "lasting", "private")
    lasting.wait_until_started()
    late = Gate(tmp_path / "late", "private", timeout="1s", on_timeout=basic.complain)

    run = wait_for(late.task.runs.filter(error__contains="the pager is down").first, timeout=60)

    assert run.reason == "timeout"
    assert is_gone(*late.starts)
    assert ended(lasting.open().run).state == "completed"


def test_a_worker_with_lasting_connections_logs_no_error_after_an_idle_spell(runscheduler, private):
    """On MySQL, our session has the server end a connection that idles for most of a lease."""
    private.env = {**private.env, "CONN_MAX_AGE": "600"}
    worker = private.celery("solo", "private", "--pool=solo")
    runscheduler()
    task = api.add("@manual", basic.nothing, executor="private")
    ended(api.run_now(task), timeout=60)
    leader = Node.objects.leader()
    wait_for(Node.objects.filter(pk=leader.pk, seen__gt=leader.seen + 2.5).exists)

    assert ended(api.run_now(task)).state == "completed"
    assert not re.findall(r".*(?:: ERROR/|database failed|answers again).*", worker.log())
