"""A remote worker's side: take a message, and own the executor's waiting runs as a scheduler would."""

import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing, suppress
from itertools import groupby, islice
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from django.db import Error as DatabaseError
from django.db import OperationalError, connections

from django_sched import conf, tracing
from django_sched.db import Store
from django_sched.db.runs import SentRuns
from django_sched.db.session import Watchdog
from django_sched.db.sql import instant
from django_sched.engine.owner import Control, Owner, process_name
from django_sched.engine.tick import Agenda, Tick
from django_sched.executors.pool import Pool, ProcessPool
from django_sched.models import Run
from django_sched.models.command import notify
from django_sched.models.database import batched, utcnow
from django_sched.remote.publisher import SLICE
from django_sched.rules.rows import RunRow
from django_sched.rules.timing import READ_AHEAD
from django_sched.services.base import KEEP_CONNECTION
from django_sched.services.reporting import Reporter

QUICK_BEAT = 0.1
"""Seconds for which a worker with quick jobs puts off telling the leader, and trusts what it has read."""
SLOW_BEAT = 0.4
LISTED = 500
"""Waiting runs whose ids are read at once."""
BATCH = 100
"""Those of them that are read in full at once, from the second run onwards."""
TRIED_FIRST = 4
"""The next run is usually among the first few of its batch, and a query for few takes half as long."""

_idle: list["Receiver"] = []
"""One is made for each message that this process handles at once, and kept with its warm pool."""
os.register_at_fork(after_in_child=_idle.clear)


def receive(run_id: int | None = None, executor: str = "") -> None:
    """Run some of the executor's waiting runs. Returns when they have ended, or at once if there is none.

    A message that 0.1.0 queued names a run, and stands for that run's executor.
    """
    if run_id:
        executor = Run.objects.filter(pk=run_id).values_list("task__executor", flat=True).first() or ""
    try:
        receiver = _idle.pop()
    except IndexError:
        receiver = Receiver()
    try:
        receiver.handle(executor)
    except BaseException:
        try:
            receiver.close()
        except BaseException:  # a Celery worker that is shutting down raises its soft time limit twice
            receiver.close()
        raise
    _idle.append(receiver)


def close() -> None:
    """End the idle pools. A process that exits need not call this: they end with it."""
    while _idle:
        _idle.pop().close()


class Message(NamedTuple):
    executor: str
    handled: Future[None]


class Receiver:
    """Works in a thread of its own, clear of the caller's transaction and of what its signals raise."""

    def __init__(self) -> None:
        self._control = Control()
        self._pool = ProcessPool(1, self._control.waker.wake)
        self._messages = SimpleQueue[Message | None]()
        self._thread = threading.Thread(target=self._serve, name="django_sched receiver", daemon=True)
        self._ended = threading.Event()  # a join that a signal interrupts takes the thread for dead

    def handle(self, executor: str) -> None:
        if not self._thread.ident:
            self._pool.start()  # before any claim, so that a worker which cannot start takes no run
            self._thread.start()
        self._messages.put(message := Message(executor, Future()))
        message.handled.result()

    def close(self) -> None:
        """Stop the job, if there is one, as interrupted."""
        self._control.stop(0)
        self._messages.put(None)
        if self._thread.ident:
            self._ended.wait()
        self._pool.close()
        self._control.waker.close()

    @tracing.untraced()
    def _serve(self) -> None:
        with closing(RemoteWorker(self._pool, self._control)) as worker:
            while message := self._next_message(worker):
                try:
                    worker.serve(message.executor)
                except Exception as error:
                    message.handled.set_exception(error)
                else:
                    message.handled.set_result(None)
        self._ended.set()

    def _next_message(self, worker: "RemoteWorker") -> Message | None:
        """Close the connection when idle, before MySQL would: our session's limit is most of a lease."""
        with suppress(Empty):
            return self._messages.get(timeout=min(KEEP_CONNECTION, conf.get().lease.total_seconds() / 2))
        worker.disconnect()
        return self._messages.get()


class RemoteWorker:
    """An owner of runs that never leads. One tick records a run and claims the next."""

    def __init__(self, pool: Pool, control: Control) -> None:
        self._store, self._control = Store(process_name()), control
        self._owner = Owner(self._store, {conf.LOCAL_EXECUTOR: pool}, control, remote=True)
        self._runner = self._owner.runner
        self._untold: set[int] = set()
        """The runs that have changed since the leader was last told."""
        self._watchdog, self._reporter = Watchdog(), Reporter()
        self._reporter.start()

    def serve(self, executor: str) -> None:
        """Claim one run, and further ones until `SLICE` has passed. Returns when the last has ended."""
        began, waiting, has_looked = time.monotonic(), WaitingRuns(executor), False
        while not (self._runner.is_idle and (has_looked or self._control.stopping)):
            if self._control.stopping:
                self._runner.interrupt()
            try:
                with self._watchdog.watching():
                    agenda = self._owner.wait(self._beat_every(began) if has_looked else 0)
                    may_claim = not has_looked or time.monotonic() < began + SLICE
                    self._tick(
                        agenda or Agenda(), waiting, may_claim=may_claim and not self._control.stopping
                    )
                has_looked = True
            except Exception as error:
                waiting = WaitingRuns(executor)  # a claim fails if its task was paused after it was listed
                self._owner.recover(error, self._watchdog)
                self._give_up_if_cut_off(began)
        with suppress(DatabaseError), self._watchdog.watching():
            self._store.lease.leave()
        self._reporter.flush()  # the process may exit as soon as the message is done

    def disconnect(self) -> None:
        self._owner.session.close()

    def close(self) -> None:
        self.disconnect()
        connections.close_all()
        self._watchdog.close()
        self._reporter.stop()

    def _tick(self, agenda: Agenda, waiting: "WaitingRuns", *, may_claim: bool) -> None:
        with self._owner.tick(agenda, utcnow(), only_claims=True) as tick:
            if agenda.beat:
                self._owner.beat()
                waiting.forget_rows()
            self._runner.record(tick)
            claimed = self._claim(tick, waiting) if may_claim else []
            untold = {*self._untold, *tick.completed_runs, *tick.changed_runs, *claimed}
            # While one success follows another, the leader hears of them only at each beat.
            if agenda.beat or tick.changed_runs or tick.changed_tasks or not claimed:
                notify(runs=untold, tasks=tick.changed_tasks)
                untold = set()
        self._untold = untold
        self._reporter.report(tick.events)

    def _claim(self, tick: Tick, waiting: "WaitingRuns") -> list[int]:
        runs, claimed = waiting.lock_each(tick), []
        while self._runner.free_workers().total[conf.LOCAL_EXECUTOR] > 0 and (run := next(runs, None)):
            run.sent = False  # from here on it is like a local run
            self._runner.claim(tick, [run])
            claimed.append(run.id)
        return claimed

    def _beat_every(self, began: float) -> float:
        return QUICK_BEAT if self._untold or time.monotonic() < began + SLICE else SLOW_BEAT

    def _give_up_if_cut_off(self, began: float) -> None:
        """A run that was never claimed gets another message, and one that is left behind ends as lost."""
        since = began if self._runner.is_idle else self._control.interrupt_at
        longest_outage = (conf.get().kill_grace + conf.get().lease).total_seconds()
        if self._owner.trouble and time.monotonic() - since > longest_outage:
            raise OperationalError(self._owner.trouble)


class WaitingRuns:
    """Finds an executor's next run. To look through all that wait takes longer than a quick job does."""

    def __init__(self, executor: str) -> None:
        self._executor = executor
        self._batches: list[dict[int, int]] = []
        """The task of each listed run. The runs of a batch have one priority, and the best batch is first."""
        self._rows: dict[int, RunRow] = {}
        self._read_at_once = 1

    def lock_each(self, tick: Tick) -> Iterator[RunRow]:
        """Lock the waiting runs, one at a time and best first."""
        yield from self._lock_listed(tick)
        listed = SentRuns(tick.store.sql).waiting(self._executor, tick.now + READ_AHEAD, LISTED)
        self._batches = [
            {run.id: run.task_id for run in sorted(batch)}
            for _priority, runs in groupby(listed, lambda run: run.priority)
            for batch in batched(runs, BATCH)
        ]
        yield from self._lock_listed(tick)

    def forget_rows(self) -> None:
        """Read the runs again before they are claimed, since their tasks may have been edited."""
        self._rows = {}

    def _lock_listed(self, tick: Tick) -> Iterator[RunRow]:
        while self._batches:
            batch, sent = self._batches[0], SentRuns(tick.store.sql)
            if not (row := sent.lock_first(islice(batch, TRIED_FIRST)) or sent.lock_first(batch)):
                del self._batches[0]
                continue
            if not _is_as_read(row, self._rows.get(row.id)):
                self._read(tick, {pk: task_id for pk, task_id in batch.items() if pk >= row.id})
            for run_id in [pk for pk in batch if pk <= row.id]:  # other workers have the earlier ones
                del batch[run_id]
            run = self._rows.pop(row.id, None)
            if run and (run.executor or run.task.executor) == self._executor:
                yield run

    def _read(self, tick: Tick, task_by_run: dict[int, int]) -> None:
        run_ids = list(task_by_run)[: self._read_at_once]
        self._read_at_once = BATCH

        def read(task_ids: list[int]) -> list[RunRow]:
            own = [pk for pk in run_ids if task_by_run[pk] in task_ids]
            return tick.store.runs.read(own, tick.store.tasks.read(task_ids))

        self._rows = {run.id: run for run in tick.quarantine.read({task_by_run[pk] for pk in run_ids}, read)}


def _is_as_read(row: Any, run: RunRow | None) -> bool:
    """It is not if another worker has snoozed it since, or if a fail-over has given its id to another run."""
    stored = row.task_id, instant(row.scheduled_for), row.key, row.attempt, row.snoozes
    return run is not None and stored == (run.task.id, run.scheduled_for, run.key, run.attempt, run.snoozes)
