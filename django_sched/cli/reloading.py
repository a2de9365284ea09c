"""`runscheduler --reload`: Django's autoreloader sees the changes, and this process replaces itself.

`autoreload.run_with_reloader` would kill the scheduler on Ctrl-C, with its jobs running and its lease held.
"""

import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from django.apps import apps
from django.core.exceptions import ValidationError
from django.utils import autoreload

from django_sched import actions
from django_sched.actions import allowlist, loading
from django_sched.api.scheduler import Scheduler

logger = logging.getLogger("django_sched")

POLL_SECONDS = 0.1


def run(scheduler: Scheduler, told_to_stop: Callable[[], bool], pythonpath: str | None) -> None:
    """Restart when the code changes. Returns only if the scheduler is told to stop, or could not start."""
    changed = _watch()
    while not (told_to_stop() or (scheduler.stopped.done() and scheduler.stopped.exception())):
        if not changed.wait(POLL_SECONDS):
            continue
        scheduler.stop().exception()
        changed.clear()
        if told_to_stop():
            return
        errors = _errors(pythonpath)
        if told_to_stop() or changed.is_set():
            continue
        if errors:
            logger.error("The new code does not load. Nothing is scheduled until it is mended.\n%s", errors)
        else:
            sys.stdout.flush()
            os.execv(sys.executable, autoreload.get_child_arguments())


def _watch() -> threading.Event:
    changed, reloader = threading.Event(), autoreload.get_reloader()

    def note(file_path: Path, **kwargs: Any) -> bool:
        if file_path.suffix == ".py":
            logger.info("%s changed; restarting.", file_path)
            changed.set()
        return True  # or the reloader would exit

    # It watches what this process has imported, and jobs are otherwise imported only by workers.
    for name in actions.job_modules():
        with suppress(ValidationError):
            loading.load_module(name)
    own = allowlist.own_apps()
    for app in apps.get_app_configs():
        if app.name in own:
            reloader.watch_dir(Path(app.path), "**/*.py")
    autoreload.file_changed.connect(note, weak=False)
    threading.Thread(target=reloader.run, args=[threading.main_thread()], daemon=True).start()
    logger.info("Watching for changes to the code.")
    return changed


def _errors(pythonpath: str | None) -> str:
    """What `check` says of the new code, if it fails. A process that began with it would only exit."""
    program = autoreload.get_child_arguments()[: 1 - len(sys.argv)]
    command = [*program, "check", *(["--pythonpath", pythonpath] if pythonpath else [])]
    check = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    return (check.stderr.strip() or f"`check` exited with {check.returncode}.") if check.returncode else ""
