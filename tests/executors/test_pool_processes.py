"""How a pool's processes start, come and go, and end."""

import os
import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psutil
import pytest
from django.conf import settings as live_settings

from django_sched import limits
from django_sched.executors import supervisor
from django_sched.executors.pool import BootError
from tests.executors.pools import DrivenPool, is_gone, job
from tests.waiting import wait_for


@pytest.fixture
def pool():
    with DrivenPool(3) as pool:
        yield pool


def launcher_of(pool):
    return psutil.Process(pool.result("pid")).parent()


def test_it_grows_on_demand_and_shrinks_to_one(monkeypatch, tmp_path):
    monkeypatch.setattr(supervisor, "IDLE_SECONDS", 0.3)
    with DrivenPool(3) as pool:
        launcher = launcher_of(pool)
        pids = {pool.begin("wait", str(tmp_path / "gate"))[1][0] for _ in range(3)}
        assert len(pids) == 3
        (tmp_path / "gate").touch()
        pool.outcomes(3)
        wait_for(lambda: len(launcher.children()) == 1)

        wait_for(lambda: pool.warm({"shop.jobs.report": 50}) or len(launcher.children()) == 3)
        wait_for(lambda: len(launcher.children()) == 1)


def test_a_job_that_a_dead_worker_never_read_goes_to_another(pool, tmp_path):
    worker = pool.result("count_start", str(tmp_path / "first"))
    os.kill(worker, signal.SIGSTOP)
    wait_for(lambda: psutil.Process(worker).status() == psutil.STATUS_STOPPED)
    pool.submit(job("count_start", str(tmp_path / "starts")))
    os.kill(worker, signal.SIGKILL)
    assert pool.outcome().reason == ""
    assert (tmp_path / "starts").read_text() == "started\n"


def test_it_outlives_its_launcher(pool, tmp_path):
    launcher = launcher_of(pool)
    pool.begin("wait", str(tmp_path / "gate"))
    _, [doomed] = pool.begin("hang", "sleep")
    launcher.kill()
    wait_for(lambda: is_gone(launcher.pid))
    os.kill(doomed, signal.SIGKILL)
    assert pool.outcome().reason == "crashed"
    assert pool.result("echo", 1) == 1
    (tmp_path / "gate").touch()
    assert pool.outcome().reason == ""


def test_shutdown_signals_disturb_no_job(pool, tmp_path):
    launcher = launcher_of(pool)
    _, [worker] = pool.begin("wait", str(tmp_path / "gate"))
    for number in (signal.SIGTERM, signal.SIGINT):
        launcher.send_signal(number)
        os.kill(worker, number)
    (tmp_path / "gate").touch()
    assert pool.outcome().reason == ""
    assert launcher_of(pool) == launcher


def test_a_callback_has_its_own_limit(pool, monkeypatch):
    monkeypatch.setattr(limits, "CALLBACK_TIME", timedelta(milliseconds=100))
    outcome = pool.run("nothing", timeout=600, is_callback=True, on_timeout="tests.testapp.jobs.pool.sleep")
    assert outcome.reason == "timeout"
    assert "100ms" in outcome.error


def test_a_second_pool_spawns_from_a_thread_and_closes_alone(pool, settings):
    settings.SCHED = {**settings.SCHED, "START_METHOD": "spawn"}
    settings.SHOP_NAME = "Corner"
    other = DrivenPool(1)
    with ThreadPoolExecutor() as threads:
        threads.submit(other.start).result()
    try:
        assert other.result("setting", "SHOP_NAME") == "Corner"
        assert "testserver" in other.result("setting", "ALLOWED_HOSTS")  # put there by the test runner
        launcher = launcher_of(other)
        _, pids = other.begin("hang", "child", lines=2)
    finally:
        other.close()
    assert [outcome.reason for outcome in other.collect()] == ["interrupted"]
    assert all(is_gone(pid) for pid in [launcher.pid, *pids])
    assert pool.result("echo", 1) == 1


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_start_names_why_workers_cannot_boot(settings, monkeypatch, method):
    monkeypatch.setattr(supervisor, "BOOT_ATTEMPTS", 1)
    settings.SCHED = {"START_METHOD": method}
    monkeypatch.setattr(live_settings, "LOGGING_CONFIG", "absent_module.configure")
    with pytest.raises(BootError, match="No module named 'absent_module'"):
        DrivenPool().start()


def test_jobs_wait_for_the_workers_that_fit_in_the_descriptors():
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with DrivenPool(16) as pool:
        resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 40, limit[1]))
        try:
            for number in range(60):
                pool.submit(job(["pid", "nothing"][number % 2]))
            assert {outcome.reason for outcome in pool.outcomes(60)} == {""}
            assert (0 < pool.capacity < 16, pool.problem) == (True, "")
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limit)
        wait_for(lambda: pool.warm({"shop.jobs.report": 16}) or pool.capacity == 16)


def test_without_its_directory_it_gives_jobs_back_and_recovers(tmp_path, monkeypatch):
    (release := tmp_path / "release").mkdir()
    monkeypatch.chdir(release)
    with DrivenPool() as pool:
        pool.result("pid")
        monkeypatch.chdir(tmp_path)
        release.rmdir()
        pool.submit(waiting := job("pid"))
        wait_for(lambda: pool.problem)
        assert str(release) in pool.problem
        assert (pool.capacity, pool.withdraw(), pool.collect()) == (0, [waiting], [])
        release.mkdir()
        wait_for(lambda: pool.capacity == 2)
        assert (pool.problem, pool.result("echo", 1)) == ("", 1)


def test_pools_share_a_launcher(pool):
    with DrivenPool() as other:
        assert launcher_of(other) == launcher_of(pool)
        launcher = launcher_of(other)
    assert launcher_of(pool) == launcher


def test_exceptions_reach_the_log_handlers_and_not_the_output(monkeypatch, tmp_path, capfd):
    config = {
        "version": 1,
        "disable_existing_loggers": False,
        "handlers": {
            "file": {"class": "logging.FileHandler", "filename": tmp_path / "log"},
            "console": {"class": "logging.StreamHandler", "level": "WARNING"},
        },
        "root": {"handlers": ["file", "console"]},
    }
    monkeypatch.setattr(live_settings, "LOGGING", config)  # an override would configure this process too
    with DrivenPool() as pool:
        assert pool.run("fail", "exit").output == "before\n"
        output = pool.run("chatter").output
    assert output.count("informed") == output.count("warned") == 1
    log = (tmp_path / "log").read_text()
    assert "fail raised SystemExit" in log
    assert "sys.exit(3)" in log
    assert "informed" not in log
    assert "sys.exit(3)" in capfd.readouterr().err


# No settings module, no `if __name__` guard, and the pool is in a daemon process, as in a Celery worker.
HOST = """
import multiprocessing, os, time, django
from django.conf import settings
apps = ["django.contrib.contenttypes", "django.contrib.auth", "django_sched", "tests.testapp"]
settings.configure(INSTALLED_APPS=apps)
django.setup()
from tests.executors.pools import DrivenPool

def host():
    pool = DrivenPool()
    pool.start()
    _, pids = pool.begin("hang", "loop in C", lines=2)
    if not os.fork():  # it must not keep the workers alive
        time.sleep(600)
    print(os.getpid(), *pids, flush=True)
    time.sleep(600)

process = multiprocessing.get_context("fork").Process(target=host, daemon=True)
process.start()
time.sleep(600)
"""


@pytest.mark.parametrize("launcher_too", [False, True])
def test_nothing_outlives_a_killed_host(launcher_too, settings):
    environment = {key: value for key, value in os.environ.items() if key != "DJANGO_SETTINGS_MODULE"}
    with subprocess.Popen(
        [sys.executable, "-c", HOST],
        cwd=settings.BASE_DIR.parent,
        env=environment,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as script:
        try:
            host, child, worker = map(int, script.stdout.readline().split())
            launcher = psutil.Process(worker).parent()
            if launcher_too:
                launcher.kill()
            os.kill(host, signal.SIGKILL)
            wait_for(lambda: all(map(is_gone, [launcher.pid, worker, child])))
        finally:
            os.killpg(script.pid, signal.SIGKILL)
