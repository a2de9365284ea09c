"""Commands as someone would run them who has only just got the project."""

import os
import signal
import sqlite3
import subprocess
from contextlib import closing, contextmanager, suppress

from tests.conftest import ROOT

OURS = ("DJANGO_SETTINGS_MODULE", "PYTHONPATH", "DATABASE_URL", "VIRTUAL_ENV")
ENV = {name: value for name, value in os.environ.items() if name not in OURS}


def run(*command, cwd=ROOT):
    done = subprocess.run(
        command, cwd=cwd, env=ENV, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


def tracked(folder="."):
    """The files that a clone would have."""
    return [name for name in run("git", "ls-files", "-z", folder).split("\0") if (ROOT / name).is_file()]


@contextmanager
def in_terminal(*command, cwd, log, **env):
    """A process that leads a group of its own, with `output()` and `ctrl_c()`."""
    with log.open("w") as file:
        process = subprocess.Popen(
            command, cwd=cwd, env=ENV | env, stdout=file, stderr=file, start_new_session=True
        )
    process.output, process.ctrl_c = log.read_text, lambda: os.killpg(process.pid, signal.SIGINT)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(process.output()[-10_000:])


def query(database, sql):
    with closing(sqlite3.connect(database, timeout=30)) as connection:
        return connection.execute(sql).fetchall()
