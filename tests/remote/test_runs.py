"""On real workers, a run behaves as it does in the scheduler's own pool."""

from datetime import timedelta

import psutil
import pytest
from django.utils.module_loading import import_string

from django_sched import api
from django_sched.models import Node, Run, Task
from tests.remote.gates import Gate
from tests.testapp.jobs import basic, remote
from tests.waiting import ended, wait_for

pytestmark = pytest.mark.usefixtures("workers")
WORKERS = ("prefork", "threads", "tasks")
BACKENDS = ("prefork", "tasks")


def test_a_pipeline_crosses_workers(runscheduler):
    root = api.add("@manual", remote.where, name="root")
    for name in WORKERS:
        api.add("@after", remote.where, name=name, executor=name, after=[root])
    join = api.add("@after", basic.prerequisite_results, executor="celery", after=WORKERS)
    runscheduler()

    def traverse():
        at = api.run_now(root).scheduled_for
        return ended(wait_for(join.runs.filter(scheduled_for=at).first), timeout=60)

    first, second = traverse(), traverse()

    assert {name: result["worker"] for name, result in first.result.items()} == {w: w for w in WORKERS}
    for used in Run.objects.filter(pk__in=first.used):
        assert used.finished_at <= first.started_at
    for name in ("prefork", "tasks"):
        assert second.result[name] == first.result[name]  # the same pids: each worker kept its pool
    wait_for(lambda: not Node.objects.filter(remote=True).exists())


def test_a_burst_runs_each_job_once(runscheduler, tmp_path):
    (go := tmp_path / "go").touch()
    entry = {"schedule": "@manual", "action": remote.count, "args": [str(go)], "overlap": "allow"}
    tasks = [api.add(**entry, name=executor, executor=executor) for executor in ("celery", "tasks")]
    for task in tasks * 100:
        api.run_now(task)

    runscheduler()

    wait_for(lambda: Run.objects.filter(state="completed").count() == 200, timeout=60)
    assert len((tmp_path / "go.starts").read_text().split()) == 200


def test_a_timeout_stops_the_job_and_calls_back(runscheduler, tmp_path):
    runscheduler()
    gates = [Gate(tmp_path / name, name, timeout="1s", on_timeout=basic.complain) for name in WORKERS]

    for gate in gates:
        run = wait_for(gate.task.runs.filter(error__contains="the pager is down").first)
        assert (run.state, run.reason) == ("failed", "timeout")
        assert run.output.startswith("begun\n")
        assert f"run {run.pk} is failed: timeout\n" in run.output
        assert not psutil.pid_exists(*gate.starts)


def test_a_running_job_shows_its_output_and_can_be_cancelled(runscheduler, tmp_path):
    runscheduler()
    gates = [Gate(tmp_path / name, name, retries=1) for name in WORKERS]

    for gate in gates:
        run = wait_for(gate.task.runs.filter(state="running", output="begun\n", progress_done=1).first)
        assert Node.objects.get(pk=run.owner).remote
        api.cancel(run)

    for gate in gates:
        assert ended(gate.run).reason == "cancelled"
        assert not psutil.pid_exists(*gate.starts)
        assert gate.task.runs.count() == 1


def test_deleting_a_task_stops_its_job(runscheduler, tmp_path):
    runscheduler()
    gates = [Gate(tmp_path / name, name) for name in WORKERS]
    jobs = [gate.wait_until_started() for gate in gates]

    api.delete([gate.task for gate in gates])

    wait_for(lambda: not any(map(psutil.pid_exists, jobs)))
    wait_for(lambda: not Node.objects.filter(remote=True).exists())


def test_runs_get_their_own_arguments(runscheduler):
    runscheduler()
    for name in BACKENDS:
        task = api.add("@manual", remote.arguments, args=[1], kwargs={"a": 1, "b": 1}, executor=name)

        manual = ended(api.run_now(task, {"b": 2}))
        one_off = ended(api.run_at(task, timedelta(seconds=0.1), kwargs={"b": 3}))

        assert manual.result == [*manual.args, manual.kwargs] == [1, {"a": 1, "b": 2}]
        assert one_off.result == [*one_off.args, one_off.kwargs] == [1, {"a": 1, "b": 3}]


def test_a_fan_out_runs_its_parts_and_is_gathered(runscheduler):
    source = api.add("@manual", basic.echo, args=[list(range(20))])
    for name in BACKENDS:
        api.add("@after", remote.arguments, name=name, executor=name, after=[api.Wait(source, for_each=True)])
    join = api.add("@after", basic.prerequisite_results, executor="celery", after=BACKENDS)
    runscheduler()

    api.run_now(source)

    run = ended(wait_for(join.runs.first), timeout=60)
    assert run.result == {name: [[item, {}] for item in range(20)] for name in BACKENDS}


def test_a_job_can_snooze_and_skip_inside_the_middleware(runscheduler):
    runscheduler()
    for name in BACKENDS:
        task = api.add("@manual", remote.snooze_then_skip, name=f"wrapped {name}", executor=name)

        run = ended(api.run_now(task))

        assert (run.state, run.error, run.snoozes) == ("skipped", "Nothing to do.", 1)
        assert f"before, in {name}\n" in run.output


def test_a_failure_is_retried_and_logged_by_the_worker(runscheduler, workers):
    runscheduler()
    task = api.add("@manual", remote.fail_at_first, executor="prefork", retries=1, retry_delay="10ms")

    first = ended(api.run_now(task))

    assert first.reason == "error"
    assert "ValueError: not yet" in first.error
    wait_for(task.runs.filter(attempt=2, state="completed").exists)
    assert f"run {first.pk} failed (error)" in workers.started[0].log()


def test_a_job_that_outlasts_many_leases_and_its_scheduler_is_not_lost(runscheduler, tmp_path):
    first = runscheduler()
    gate = Gate(tmp_path / "go", "celery")
    gate.wait_until_started()
    first.ctrl_c()
    assert first.wait(30) == 0

    runscheduler()
    leader = wait_for(Node.objects.leader)
    wait_for(Node.objects.filter(pk=leader.pk, seen__gt=leader.seen + 4).exists)

    assert ended(gate.open().run).state == "completed"


def test_tasks_of_both_libraries_are_actions_on_every_executor(runscheduler):
    results = {
        "bound": "tests.remote.actions.bound",
        "shared": "shared",
        "with_context": "with_context",
        "asynchronous": "asynchronous",
    }
    runscheduler()
    # Not through `api.add`, which would import them here, under other settings.
    tasks = Task.objects.bulk_create(
        Task(name=f"{n} {e}", schedule="@manual", action=f"tests.remote.actions.{n}", args=[7], executor=e)
        for n in results
        for e in ("default", "celery", "tasks")
    )

    runs = {task.name: api.run_now(task.name) for task in tasks}

    for name, run in runs.items():
        assert (ended(run).error, ended(run).result) == ("", [results[name.split()[0]], 7])


def test_a_queue_with_an_executors_name_sends_an_enqueued_task_there(runscheduler, settings):
    """The worker's own settings have no such queue, as when one is removed while runs wait."""
    settings.TASKS = {"ours": {"BACKEND": "django_sched.backend.SchedBackend"}}
    where = import_string("tests.remote.queued.where")
    runscheduler()

    for name in WORKERS:
        result = where.using(queue_name=name).enqueue()
        wait_for(lambda result=result: result.refresh() or result.is_finished, timeout=60)
        assert (result.errors, result.return_value) == ([], [name, 1])
