"""Hosts a scheduler, with its signals, its log and `--reload`."""

import gc
import logging
import os
import signal
import subprocess
import sys
import threading
from argparse import ArgumentParser
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from django.apps import apps
from django.core.exceptions import ImproperlyConfigured, ValidationError
from django.core.management.base import BaseCommand, CommandError
from django.utils import autoreload

from django_sched import actions
from django_sched.actions import allowlist, load_module
from django_sched.api.scheduler import Scheduler
from django_sched.executors import project
from django_sched.executors.handles import LauncherHandle
from django_sched.executors.wire import Waker
from django_sched.services.reporting import ConsoleHandler, exit_if_blocked

logger = logging.getLogger("django_sched")

POLL_SECONDS = 0.1


def _cleared(ready_file: str | None) -> Path | None:
    """The path of the ready file, without the file that a killed process may have left there."""
    if not ready_file:
        return None
    path = Path(ready_file).absolute()
    if not os.access(path.parent, os.W_OK):
        raise CommandError(f"--ready-file: {path.parent} is not a folder that can be written to.")
    if path.exists() and (not path.is_file() or path.stat().st_size):
        raise CommandError(f"--ready-file: {path} exists, and is not an empty file.")
    path.unlink(missing_ok=True)
    return path


class Command(BaseCommand):
    help = "Runs scheduled tasks. SIGTERM or Ctrl-C lets running jobs finish; a second signal stops them."
    _argv: list[str] | None = None
    """The command line. None under `call_command`."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--workers", type=int, metavar="N", help="The most jobs to run at once.")
        parser.add_argument("--reload", action="store_true", help="Restart when the code changes.")
        parser.add_argument(
            "--ready-file", metavar="PATH", help="A file to keep while this process could run jobs."
        )

    def run_from_argv(self, argv: list[str]) -> None:
        project.stop_if_loading()
        # As PID 1, a process ignores a signal that has no handler. There is nothing to finish yet.
        signal.signal(signal.SIGTERM, lambda *args: os._exit(0))
        self._argv = argv
        super().run_from_argv(argv)
        exit_if_blocked()

    def execute(self, *args: Any, ready_file: str | None, **options: Any) -> Any:
        """Do what must come before the system checks, which import the jobs modules and may take long."""
        path = _cleared(ready_file)
        if self._argv and sys.platform != "win32":
            is_script = self._argv == sys.argv and os.path.isfile(sys.argv[0])
            with suppress(ImproperlyConfigured, OSError):  # the checks or the pool will report it
                LauncherHandle.prepare(os.path.abspath(sys.argv[0]) if is_script else None)
        return super().execute(*args, ready_file=path, **options)

    def handle(self, *args: Any, workers: int | None, reload: bool, verbosity: int, **options: Any) -> None:
        if workers is not None and workers < 1:
            raise CommandError("--workers must be at least 1.")
        if reload and "runscheduler" not in sys.argv:
            raise CommandError("--reload restarts the whole process, so it is only for the command line.")
        self._show_log(verbosity)
        scheduler = Scheduler(workers, ready_file=options["ready_file"])
        signals_seen = 0

        def stop(*args: object) -> None:
            nonlocal signals_seen
            signals_seen += 1
            scheduler.stop(interrupt=signals_seen > 1)

        # In a burst, the collector would walk all of Django's objects again and again.
        gc.freeze()
        gc.set_threshold(20_000)
        scheduler.start()
        signal.signal(signal.SIGINT, stop)
        signal.signal(signal.SIGTERM, stop)
        if reload:
            _reload_on_changes(scheduler, lambda: signals_seen > 0, options["pythonpath"])
        with closing(Waker()) as waker, waker.waking_on_signals():
            scheduler.stopped.add_done_callback(lambda _: waker.wake())
            while not scheduler.stopped.done():
                waker.wait(3600)
        if error := scheduler.stopped.exception():
            raise CommandError(f"The scheduler could not run: {error}") from error

    def _show_log(self, verbosity: int) -> None:
        """Print the log, unless the project's LOGGING says how much of it is wanted, and where."""
        if logger.level == logging.NOTSET:
            logger.setLevel(logging.INFO if verbosity else logging.WARNING)
        if not any(
            handler.level <= logger.level
            for handler in logger.handlers + logger.propagate * logging.root.handlers
        ):
            logger.addHandler(ConsoleHandler(self.stdout))


def _reload_on_changes(
    scheduler: Scheduler, told_to_stop: Callable[[], bool], pythonpath: str | None
) -> None:
    """Restart when the code changes. Returns only if the scheduler is told to stop, or could not start.

    `autoreload.run_with_reloader` would kill it on Ctrl-C, with its jobs running and its lease held.
    """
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
            load_module(name)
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
