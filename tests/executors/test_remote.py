"""Remote executors, without a broker. tests/remote has real ones."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from importlib import import_module

import pytest
from celery import Celery
from django.core import checks
from django.db import OperationalError

from django_sched import api, signals
from django_sched.db import session
from django_sched.db.tasks import TaskStore
from django_sched.models import Command, Node, Run, Task
from django_sched.models.database import utcnow, writing
from django_sched.remote import load_backend, receiver
from django_sched.services.reporting import QueueService
from tests.testapp.brokers import TASKS, ListBackend
from tests.testapp.jobs import basic, remote
from tests.waiting import ended, wait_for

BROKERS = "tests.testapp.brokers"
BACKENDS = {
    "default": {"BACKEND": f"{TASKS}.backends.immediate.ImmediateBackend"},
    "dummy": {"BACKEND": f"{TASKS}.backends.dummy.DummyBackend"},
    "inherited": {"BACKEND": f"{BROKERS}.InheritedBackend"},
    "list": {"BACKEND": f"{BROKERS}.ListBackend", "QUEUES": ["default", "stuck"]},
}
LIST = {"BACKEND": "django_tasks", "ALIAS": "list"}
EAGER = {"BACKEND": "celery", "APP": f"{BROKERS}.eager"}


@pytest.fixture
def executors(settings, monkeypatch):
    # Before Django 6, nothing makes the handler read a changed setting.
    handler = import_module(TASKS).task_backends
    monkeypatch.setitem(vars(handler), "settings", BACKENDS)

    def configure(**entries):
        settings.SCHED = {**settings.SCHED, "LEASE": "1s", "EXECUTORS": entries}

    return configure


def problems():
    return [message.msg for message in checks.run_checks(tags=["django_sched"]) if message.is_serious()]


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({}, 'Set "BACKEND" to "shared", "process", "celery" or "django_tasks"'),
        ({"BACKEND": "celery"}, 'Set "APP"'),
        ({"BACKEND": "celery", "APP": "nowhere"}, "No module named 'nowhere'"),
        ({"BACKEND": "celery", "APP": f"{BROKERS}:TASKS"}, "is not a Celery app"),
        ({"BACKEND": "celery", "APP": f"{BROKERS}.in_memory"}, "broker is in memory"),
        (EAGER, "task_always_eager"),
        ({"BACKEND": "django_tasks"}, "ImmediateBackend, which has no workers"),
        ({**LIST, "ALIAS": "dummy"}, "DummyBackend, which has no workers"),
        ({**LIST, "ALIAS": "inherited"}, "InheritedBackend, which has no workers"),
        ({**LIST, "ALIAS": "absent"}, "TASKS setting has no entry 'absent'"),
        ({**LIST, "QUEUE": "absent"}, "Queue 'absent' is not valid"),
        ({**LIST, "QUEUE": ["a"]}, '"QUEUE" must be text'),
        ({**LIST, "APP": "mysite"}, "no option 'APP'. Choose from: ALIAS, QUEUE"),
    ],
)
def test_an_unusable_executor_is_a_check_error(executors, entry, cause):
    executors(far=entry)

    [problem] = problems()

    assert problem.startswith('SCHED["EXECUTORS"]["far"]: ')
    assert cause in problem


def test_usable_executors_pass_the_checks_but_none_may_be_called_default(executors):
    executors(a={**LIST, "BACKEND": "django.tasks"}, b={"BACKEND": "Celery", "APP": f"{BROKERS}:usable"})
    assert problems() == []

    executors(default=LIST)
    assert "always means the scheduler's own pool" in problems()[0]


def test_a_broker_gets_only_the_options_that_its_transport_takes(monkeypatch, tmp_path):
    app = Celery(set_as_current=False, fixups=[], broker=f"sqla+sqlite:///{tmp_path}/broker.sqlite3")
    monkeypatch.setattr(f"{BROKERS}.usable", app)

    with load_backend("far", {"BACKEND": "celery", "APP": f"{BROKERS}:usable"}).connect() as send:
        send("far")

    with app.connection_for_read() as broker:
        assert broker.default_channel.basic_get("celery").payload[:2] == [[], {"executor": "far"}]


def test_a_missing_library_names_its_extra(executors, monkeypatch):
    monkeypatch.setitem(sys.modules, "celery", None)
    monkeypatch.delitem(sys.modules, "django_sched.remote.celery", raising=False)
    executors(far=EAGER)

    assert "Install django-runscheduler[celery]" in problems()[0]


@pytest.mark.parametrize(("executor", "fate"), [("", "0 running"), ("removed", "0 bad_action")])
def test_an_unclaimed_run_follows_its_task_off_a_remote_executor(executors, world, executor, fate):
    executors(far=LIST)
    run = api.run_now(world.add("task", executor="far"))
    world.settle()
    assert world.messages == [("far", run.pk)]

    Task.objects.update(executor=executor)
    world.settle(sweep=True)

    assert world.history("task") == [fate]
    assert Run.objects.get().sent_at is None


def test_a_stuck_or_refused_executor_delays_neither_others_nor_shutdown(executors, transactional_db):
    executors(stuck={**LIST, "QUEUE": "stuck"}, eager=EAGER, fine=LIST)
    tasks = [api.add("@manual", basic.nothing, executor=name) for name in ("stuck", "eager", "fine", "")]
    dependent = api.add("@after", basic.nothing, after=[tasks[1]])
    stuck, eager, _fine, local = map(api.run_now, tasks)
    scheduler = api.Scheduler(workers=1)
    scheduler.start()
    try:
        assert ended(local).state == "completed"
        message = wait_for(lambda: ListBackend.messages)[0]
        assert message == ("django_sched.remote.django_tasks.run", (), {"executor": "fine"})
        assert ended(eager).reason == "bad_action"
        assert "task_always_eager" in ended(eager).error
        wait_for(dependent.runs.filter(state="failed").exists)
    finally:
        scheduler.stop().result(30)
        ListBackend.released.set()
    assert Run.objects.get(pk=stuck.pk).state == "pending"


@pytest.fixture(scope="module")
def warm_receiver():
    yield
    receiver.close()


@pytest.fixture
def sent(transactional_db, warm_receiver, executors):
    executors(far=LIST, other=LIST)

    def make(action, *args, enabled=True, by_hand=False, sent=True, executor="far", **fields):
        task = api.add("@manual", action, args=list(args), enabled=enabled, executor=executor, **fields)
        return task.runs.create(scheduled_for=utcnow(), by_hand=by_hand, sent_at=utcnow() if sent else None)

    return make


def test_a_receiver_runs_only_what_was_sent_and_may_start(sent):
    refused = [sent(basic.echo, sent=False), sent(basic.echo, enabled=False), api.cancel(sent(basic.echo))]
    by_hand = sent(basic.echo, enabled=False, by_hand=True)

    for run_id in [*(run.pk for run in refused), by_hand.pk, by_hand.pk + 1]:
        receiver.receive(run_id)

    assert list(Run.objects.exclude(owner="").values_list("pk", "result")) == [(by_hand.pk, "hello")]
    assert not Node.objects.exists()


@pytest.fixture
def long_slice(monkeypatch):
    monkeypatch.setattr("django_sched.remote.receiver.SLICE", 60)


def completed():
    return list(Run.objects.filter(state="completed").order_by("started_at"))


def test_one_message_runs_its_executors_waiting_runs_best_first(sent, long_slice, monkeypatch):
    monkeypatch.setattr("django_sched.remote.receiver.LISTED", 4)
    monkeypatch.setattr("django_sched.remote.receiver.BATCH", 2)
    for others in ({"executor": "other"}, {"sent": False}, {"enabled": False}):
        sent(basic.echo, **others)
    usual = [sent(basic.echo, number) for number in range(6)]
    urgent = sent(basic.echo, "urgent", priority=1)
    Command.objects.all().delete()

    receiver.receive(executor="far")

    assert [run.result for run in completed()] == ["urgent", *range(6)]
    assert set(Command.objects.values_list("run_id", flat=True)) == {run.pk for run in [*usual, urgent]}


def test_a_message_starts_no_further_run_after_its_slice(sent, monkeypatch):
    monkeypatch.setattr("django_sched.remote.receiver.SLICE", 0)
    first, _second = sent(basic.echo), sent(basic.echo)

    receiver.receive(executor="far")

    assert completed() == [first]


def test_a_message_that_names_a_run_wakes_only_that_runs_executor(sent, long_slice):
    first, second, _other = sent(basic.echo), sent(basic.echo), sent(basic.echo, executor="other")

    receiver.receive(second.pk)

    assert completed() == [first, second]


def test_a_listed_run_is_started_as_it_is_when_its_turn_comes(sent, long_slice, tmp_path):
    sent(basic.echo)
    slow = sent(remote.count, str(tmp_path / "go"))
    cancelled, paused, moved, edited = (sent(basic.echo, "old") for _ in range(4))

    with ThreadPoolExecutor(1) as thread:
        thread.submit(receiver.receive, executor="far")
        wait_for(Run.objects.filter(pk=slow.pk, output="begun\n").exists)
        api.cancel(cancelled)
        Task.objects.filter(runs=paused).update(enabled=False)
        Task.objects.filter(runs=moved).update(executor="other")
        Task.objects.filter(runs=edited).update(args=["new"])
        (tmp_path / "go").touch()

    assert [(run, run.result) for run in completed()[2:]] == [(edited, "new")]


def test_a_run_that_cannot_be_read_holds_up_no_other(sent, long_slice, monkeypatch):
    bad, good = sent(basic.echo, priority=1), sent(basic.echo)
    read = TaskStore.read

    def read_but_one(self, task_ids):
        if bad.task_id in task_ids:
            raise ValueError("unreadable")
        return read(self, task_ids)

    monkeypatch.setattr(TaskStore, "read", read_but_one)

    receiver.receive(executor="far")
    receiver.close()

    assert completed() == [good]


def test_a_blocked_signal_receiver_costs_no_thread_for_each_message(sent, monkeypatch):
    monkeypatch.setattr(QueueService, "stop_timeout", 0.01)
    released, threads = threading.Event(), set()

    def block(**kwargs):
        released.wait()

    signals.run_started.connect(block)
    try:
        for _ in range(3):
            receiver.receive(sent(basic.nothing).pk)
            threads.add(frozenset(threading.enumerate()))
    finally:
        signals.run_started.disconnect(block)
        released.set()
        receiver.close()

    assert (len(completed()), len(threads)) == (3, 1)


def test_a_receiver_has_written_the_retry_and_told_everyone_when_it_returns(sent):
    run, heard = sent(basic.fail, retries=1), []

    def listen(run, **kwargs):
        heard.append(run.state)

    signals.run_started.connect(listen)
    signals.run_finished.connect(listen)
    try:
        receiver.receive(run.pk)
    finally:
        signals.run_started.disconnect(listen)
        signals.run_finished.disconnect(listen)

    assert heard == ["running", "failed"]
    assert Command.objects.filter(run_id=Run.objects.get(attempt=2).pk).exists()


@pytest.mark.parametrize("stored", [True, False], ids=["unanswered", "rolled back"])
def test_a_job_runs_once_when_every_other_commit_fails(sent, monkeypatch, tmp_path, stored):
    (tmp_path / "go").touch()
    run, commits = sent(remote.count, str(tmp_path / "go")), []

    @contextmanager
    def failing(alias):
        commits.append(fails := len(commits) % 2 == 0)
        with writing(alias):
            yield
            if fails and not stored:
                raise OperationalError("gone before the commit")
        if fails:
            raise OperationalError("gone after the commit")

    monkeypatch.setattr(session, "writing", failing)
    monkeypatch.setattr("django_sched.engine.owner.RETRY", 0)

    receiver.receive(run.pk)

    assert len(commits) >= 4
    assert Run.objects.get().state == "completed"
    assert len((tmp_path / "go.starts").read_text().split()) == 1


def test_a_receiver_that_was_given_up_stops_its_job_and_attaches_its_output(sent):
    run = sent(basic.hang, timeout=timedelta(minutes=1))

    with ThreadPoolExecutor(1) as thread:
        thread.submit(receiver.receive, run.pk)
        wait_for(Run.objects.filter(output="hanging\n").exists)
        Run.objects.update(state="failed", reason="lost", finished_at=utcnow(), output="")

    run.refresh_from_db()
    assert (run.reason, run.output) == ("lost", "hanging\n")
    assert "Its process came back" in run.error


def test_a_receiver_that_is_interrupted_twice_still_records_its_job(sent, monkeypatch):
    run = sent(basic.hang)
    handle, close, interruptions = receiver.Receiver.handle, receiver.Receiver.close, [KeyboardInterrupt]

    def interrupted_handle(self, *message):
        threading.Thread(target=handle, args=(self, *message)).start()
        wait_for(Run.objects.filter(output="hanging\n").exists)
        raise KeyboardInterrupt

    def interrupted_close(self):
        if interruptions:
            raise interruptions.pop()
        close(self)

    monkeypatch.setattr(receiver.Receiver, "handle", interrupted_handle)
    monkeypatch.setattr(receiver.Receiver, "close", interrupted_close)

    with pytest.raises(KeyboardInterrupt):
        receiver.receive(run.pk)

    assert Run.objects.get().reason == "interrupted"


def test_a_receiver_with_no_run_does_not_wait_for_the_database_for_ever(sent, settings, monkeypatch):
    def down(alias):
        raise OperationalError("down")

    run = sent(basic.nothing)
    settings.SCHED = {"LEASE": "1s", "KILL_GRACE": "0s"}
    monkeypatch.setattr(session, "writing", down)

    with pytest.raises(OperationalError):
        receiver.receive(run.pk)

    assert Run.objects.get().state == "pending"
