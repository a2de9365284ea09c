"""A scheduler: the loop, with its pools, services and publishers, in a thread of the calling process."""

import atexit
import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from pathlib import Path

from django.db import Error as DatabaseError
from django.db import connections

from django_sched import conf, tracing
from django_sched.db import Store
from django_sched.db.session import Watchdog
from django_sched.engine.loop import Loop
from django_sched.engine.owner import Control, process_name
from django_sched.engine.tick import Tick
from django_sched.executors.messages import SharedLimits
from django_sched.executors.pool import Pool, ProcessPool, commands_pool
from django_sched.executors.shared_pool import SharedPool
from django_sched.remote.publisher import Publishers
from django_sched.services import base as services
from django_sched.services import holds
from django_sched.services.alerts import AlertService
from django_sched.services.code_versions import VersionCoordinator
from django_sched.services.deadlines import DeadlineService
from django_sched.services.pruning import Pruner
from django_sched.services.reporting import Reporter

logger = logging.getLogger("django_sched")


class Scheduler:
    """The engine, in a thread of the calling process. `manage.py runscheduler` hosts one."""

    def __init__(self, workers: int | None = None, *, ready_file: Path | None = None) -> None:
        if workers is not None and workers < 1:
            raise ValueError("workers must be at least 1")
        self.workers = workers
        self.ready_file = ready_file
        """A file that exists while this scheduler could run jobs."""
        self.stopped = Future[None]()
        """Done when the scheduler has stopped. It holds the exception if it could not start."""
        self.stopped.set_result(None)
        self._controls: list[Control] = []
        """Of the current loop, and of earlier ones whose jobs are still running."""
        self._lock = threading.RLock()  # a signal handler may call `stop` in the middle of `start`

    def start(self) -> None:
        """Begin scheduling, or standing by. Does nothing if that has begun."""
        with self._lock:
            if not self.stopped.done() and not self._controls[-1].stopping:
                return
            workers, control = self.workers or conf.get().workers, Control(may_lead=None)
            self._controls = [control] if self.stopped.done() else [*self._controls, control]
            earlier, self.stopped = self.stopped, Future()
            self.stopped.set_running_or_notify_cancel()
            arguments = (workers, control, earlier, self.stopped)
            threading.Thread(target=self._run, args=arguments, name="django_sched", daemon=True).start()

    def stop(self, *, interrupt: bool = False) -> Future[None]:
        """End scheduling. The future is done when the runs in flight have ended; `interrupt` stops them."""
        grace = conf.get().shutdown_grace
        with self._lock:
            for control in self._controls:
                control.stop(0 if interrupt else math.inf if grace is None else grace.total_seconds())
            return self.stopped

    @tracing.untraced()
    def _run(self, workers: int, control: Control, earlier: Future[None], stopped: Future[None]) -> None:
        def finish() -> None:
            wait([self.stop()])

        atexit.register(finish)
        try:
            _Process(workers, control, self.ready_file).run()
            wait([earlier])
        except BaseException as error:
            stopped.set_exception(error)
        else:
            stopped.set_result(None)
        finally:
            atexit.unregister(finish)
            control.waker.close()


class _Process:
    """One life of a scheduler, from its start until its last job has ended."""

    def __init__(self, workers: int, control: Control, ready_file: Path | None) -> None:
        self.name, self.workers, self.control = process_name(), workers, control
        self.pools = local_pools(workers, control.waker.wake)
        # A dump may be restored under a running scheduler.
        self.loop = Loop(Store(self.name), self.pools, control, before_planning=holds.hold_if_copy)
        self.reporter, self.alerts, self.pruner = Reporter(), AlertService(), Pruner()
        self.deadlines = DeadlineService(on_late=self.alerts.check_all)
        self.versions = VersionCoordinator(self.name, control.permit)
        self.services = (self.alerts, self.deadlines, self.pruner, self.versions)
        self.publishers = Publishers(control.waker.wake)
        self._ready_file, self._is_ready = ready_file, False
        self._role, self._status = "", (False, False)
        self._unstored_since = math.inf

    def run(self) -> None:
        with closing(Watchdog()) as watchdog:
            try:
                self.reporter.start()
                for service in self.services:
                    service.start()
                self.publishers.start()
                for pool in self.pools.values():
                    pool.start()
                while not self._has_finished():
                    if tick := self.loop.step(watchdog):
                        self._committed(tick)
                    elif self.loop.owner.trouble:
                        self.versions.check_for_copy()  # another database may answer in its place
                    self.loop.refuse(self.publishers.take_refused())
                    self._show_ready(self._could_run_jobs())
            finally:
                self._show_ready(False)
                self._close(watchdog)

    def _committed(self, tick: Tick) -> None:
        leading = self.loop.leading
        held = leading and not self.loop.planner
        self.publishers.send(
            [run.executor or run.task.executor for run in tick.sent], leading=bool(self.loop.planner)
        )
        role = "scheduling" if leading else "stopping" if self.control.stopping else "standing by"
        role = "on hold" if held else role
        if role != self._role and (self.control.may_lead is not None or self.control.stopping):
            self._role = role
            if role == "stopping":
                logger.info("Stopping. Jobs still running: %d.", self.loop.runner.jobs)
            else:
                logger.info(
                    "Scheduler %s is ready: %s, with up to %d workers.", self.name, role, self.workers
                )
        self._tell_services(tick, leading=leading, held=held)

    def _tell_services(self, tick: Tick, *, leading: bool, held: bool) -> None:
        """None of these calls waits. Only a leader knows whether scheduling is `held`."""
        self.reporter.report(tick.events)
        self.alerts.notice(tick.events)
        self.deadlines.notice(tick.edited_tasks)
        if (leading, held) != self._status:
            self._status, self.pruner.leading = (leading, held), leading and not held
            self.deadlines.lead(leading and not held)
            if leading:  # take up what the last leader left, or what has waited for the release
                self.alerts.check_all()
                self.pruner.wake()
                self.versions.wake()
        if tick.saw_peer:  # a scheduler that is alone does not poll for newer code
            self.versions.wake()

    def _could_run_jobs(self) -> bool:
        """Whether it has reached the database, loaded its jobs and can start workers, and is not stopping."""
        has_started = self.control.may_lead is not None and self.versions.is_sound
        return has_started and not (self.control.stopping or self.loop.runner.problem)

    def _show_ready(self, is_ready: bool) -> None:
        if self._ready_file and is_ready != self._is_ready:
            self._is_ready = is_ready
            try:
                if is_ready:
                    self._ready_file.touch()
                else:
                    self._ready_file.unlink(missing_ok=True)
            except OSError as error:
                logger.error("The ready file cannot be changed: %s", error)

    def _has_finished(self) -> bool:
        if not self.control.stopping:
            return False
        loop, now = self.loop, time.monotonic()
        if now >= self.control.interrupt_at:
            loop.runner.interrupt()
        if loop.runner.is_idle:
            return not loop.leading or bool(loop.owner.trouble)
        # Outcomes that cannot be stored are given up at last. Another scheduler ends their runs as lost.
        if loop.owner.trouble:
            since = self.control.interrupt_at
        else:
            since = self._unstored_since = math.inf if loop.runner.jobs else min(self._unstored_since, now)
        return now - since > (conf.get().kill_grace + conf.get().lease).total_seconds()

    def _close(self, watchdog: Watchdog) -> None:
        self.publishers.stop()
        for pool in self.pools.values():
            pool.close()
        if self.loop.owner.session.is_connected:
            with suppress(DatabaseError), watchdog.watching():
                self.loop.leave()
        self.loop.owner.session.close()
        connections.close_all()
        logger.info("Scheduler %s has stopped.", self.name)
        services.stop(*self.services)
        self.reporter.stop()


def local_pools(workers: int, notify: Callable[[], object]) -> dict[str, Pool]:
    """A pool for each executor whose jobs run in the scheduler's own processes, by name."""
    pools: dict[str, Pool] = {conf.LOCAL_EXECUTOR: ProcessPool(workers, notify)}
    for name, entry in conf.get().local_executors.items():
        if entry["BACKEND"] == "process":
            pools[name] = ProcessPool(entry["WORKERS"], notify, on_demand=True)
        else:
            pools[name] = SharedPool(SharedLimits(entry["CONCURRENCY"], entry["THREADS"]), notify)
            pools[commands_pool(name)] = ProcessPool(min(workers, entry["THREADS"]), notify, on_demand=True)
    return pools
