"""What a job logs reaches the project's handlers, also those that buffer it or have a thread."""

import pytest

from tests.waiting import wait_for

JOBS = """
    import logging, time
    from django_sched import api

    @api.scheduled("@manual", name="warn")
    def warn():
        logging.getLogger("store").warning("Low stock.")

    def hang(how):
        warn()
        try:
            time.sleep(600)
        except KeyboardInterrupt:
            if how == "unwind":
                raise
"""
LISTENER = """
    import logging.handlers, queue
    records = queue.Queue()
    logging.getLogger("store").addHandler(logging.handlers.QueueHandler(records))
    logging.handlers.QueueListener(records, logging.FileHandler("store.log")).start()
"""
BUFFER = """
    import logging.handlers
    buffer = logging.handlers.MemoryHandler(100, target=logging.FileHandler("store.log"))
    logging.getLogger("store").addHandler(buffer)
    logging.getLogger("store").warning("Set up.")
"""
GRACE = 'SCHED = {"KILL_GRACE": "1s"}'
RESTARTED = """
    import os, threading
    def start(): threading.Thread(target=threading.Event().wait, daemon=True).start()
    start()
    os.register_at_fork(after_in_child=start)
"""
SENTRY = """
    from sentry_sdk.worker import BackgroundWorker
    BackgroundWorker().start()
"""


@pytest.mark.parametrize("where", ["config.py", "store/jobs.py"])
def test_a_listener_thread_gets_a_jobs_records(project, where):
    project.write({"store/jobs.py": JOBS})
    project.write({where: LISTENER})
    project.python("manage.py", "migrate")
    project.runscheduler()
    project.python("manage.py", "sched", "run", "warn", "--wait")
    wait_for(lambda: "Low stock." in (project.folder / "store.log").read_text(), timeout=10)
    assert (project.folder / "log").read_text().count("logging.handlers") == 1


@pytest.mark.parametrize("library", [RESTARTED, SENTRY], ids=["at the fork", "sentry"])
def test_a_library_that_restarts_its_thread_keeps_forked_workers(project, library):
    project.write(
        {"store/jobs.py": "from os import getpid\ndef pid(): return getpid()", "config.py": library}
    )
    project.in_pool("""
        import psutil
        worker = psutil.Process(result("pid"))
        assert worker.cmdline() == worker.parent().cmdline()
    """)


@pytest.mark.parametrize("how", ["unwind", "return", "shared"])
def test_buffered_records_are_flushed_at_a_timeout(project, how):
    project.write({"store/jobs.py": JOBS, "store/__init__.py": BUFFER, "config.py": GRACE})
    project.in_pool(f"""
        if "{how}" == "shared":
            from tests.executors.pools import DrivenSharedPool
            (shared := DrivenSharedPool()).start()
            pool.close()
            pool = shared
        assert run("hang", "{how}", timeout=0.5).reason == "timeout"
        lines = open("store.log").read().splitlines()
        assert "Low stock." in lines and lines.count("Set up.") == 1, lines
    """)
