import gc
import logging
import os
import signal
import sys
from argparse import ArgumentParser
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.core.management.base import BaseCommand, CommandError

from django_sched.api.scheduler import Scheduler
from django_sched.cli import reloading
from django_sched.executors import project
from django_sched.executors.handles import LauncherHandle
from django_sched.executors.wire import Waker
from django_sched.services.reporting import ConsoleHandler, exit_if_blocked

logger = logging.getLogger("django_sched")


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

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--workers", type=int, metavar="N", help="The most jobs to run at once.")
        parser.add_argument("--reload", action="store_true", help="Restart when the code changes.")
        parser.add_argument(
            "--ready-file", metavar="PATH", help="A file to keep while this process could run jobs."
        )

    def run_from_argv(self, argv: list[str]) -> None:
        project.stop_if_loading()
        # Both come before the jobs modules are imported, which may take long.
        # As PID 1, a process ignores a signal that has no handler. There is nothing to finish yet.
        signal.signal(signal.SIGTERM, lambda *args: os._exit(0))
        with suppress(CommandError):  # `handle` reports it
            _cleared(self.create_parser(*argv[:2]).parse_args(argv[2:]).ready_file)
        # Before the system checks, which import the commands that declared tasks name.
        if sys.platform != "win32":
            is_script = argv == sys.argv and os.path.isfile(argv[0])
            with suppress(ImproperlyConfigured, OSError):  # the checks or the pool will report it
                LauncherHandle.prepare(os.path.abspath(argv[0]) if is_script else None)
        super().run_from_argv(argv)
        exit_if_blocked()

    def handle(self, *args: Any, workers: int | None, reload: bool, verbosity: int, **options: Any) -> None:
        if workers is not None and workers < 1:
            raise CommandError("--workers must be at least 1.")
        if reload and "runscheduler" not in sys.argv:
            raise CommandError("--reload restarts the whole process, so it is only for the command line.")
        self._show_log(verbosity)
        scheduler = Scheduler(workers, ready_file=_cleared(options["ready_file"]))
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
            reloading.run(scheduler, lambda: signals_seen > 0, options["pythonpath"])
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
