"""A remote worker's side: take a message, and own the runs that it offers as a scheduler would."""

import os
import threading
import time
from concurrent.futures import Future
from contextlib import closing, suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

from django.db import Error as DatabaseError
from django.db import OperationalError, connections

from django_sched import conf, tracing
from django_sched.db.session import Watchdog
from django_sched.engine.control import LoopControl
from django_sched.executors.process_pool import ProcessPool
from django_sched.remote.loop import RemoteLoop
from django_sched.services.base import KEEP_CONNECTION
from django_sched.services.reporting import Reporter

_idle: list["Receiver"] = []
"""One is made for each message that this process handles at once, and kept with its warm pool."""
os.register_at_fork(after_in_child=_idle.clear)


def receive(run_id: int | None = None, executor: str = "") -> None:
    """Run some of the executor's waiting runs, or the one run that an earlier release's message names.

    Returns when they have ended, or at once if there is none to claim.
    """
    try:
        receiver = _idle.pop()
    except IndexError:
        receiver = Receiver()
    try:
        receiver.handle(run_id, executor)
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
    run_id: int | None
    executor: str
    handled: Future[None]


class Receiver:
    """Works in a thread of its own, clear of the caller's transaction and of what its signals raise."""

    def __init__(self) -> None:
        self._control = LoopControl()
        self._control.may_lead = False
        self._pool = ProcessPool(1, self._control.waker.wake)
        self._reporter = Reporter()
        self._messages = SimpleQueue[Message | None]()
        self._thread = threading.Thread(target=self._serve, name="django_sched receiver", daemon=True)
        self._ended = threading.Event()  # a join that a signal interrupts takes the thread for dead

    def handle(self, run_id: int | None, executor: str) -> None:
        if not self._thread.ident:
            self._pool.start()  # before any claim, so that a worker which cannot start takes no run
            self._thread.start()
        self._messages.put(message := Message(run_id, executor, Future()))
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
        loop = RemoteLoop(self._pool, self._control, lambda events, _: self._reporter.report(events))
        self._reporter.start()
        with closing(Watchdog()) as watchdog:
            while message := self._next_message(loop):
                try:
                    self._run_to_end(message, loop, watchdog)
                except Exception as error:
                    message.handled.set_exception(error)
                else:
                    message.handled.set_result(None)
        loop.session.close()
        connections.close_all()
        self._reporter.stop()
        self._ended.set()

    def _next_message(self, loop: RemoteLoop) -> Message | None:
        """Close the connection when idle, before MySQL would: our session's limit is most of a lease."""
        with suppress(Empty):
            return self._messages.get(timeout=min(KEEP_CONNECTION, conf.get().lease.total_seconds() / 2))
        loop.session.close()
        return self._messages.get()

    def _run_to_end(self, message: Message, loop: RemoteLoop, watchdog: Watchdog) -> None:
        began = time.monotonic()
        longest_outage = (conf.get().kill_grace + conf.get().lease).total_seconds()
        loop.offer(message.run_id, message.executor)
        while not loop.is_done:
            if self._control.stopping:
                loop.runner.interrupt()
            loop.step(watchdog)
            # A run that was never claimed gets another message, and one that is left behind ends as lost.
            since = began if loop.runner.is_idle else self._control.interrupt_at
            if loop.trouble and time.monotonic() - since > longest_outage:
                raise OperationalError(loop.trouble)
        with suppress(DatabaseError), watchdog.watching():
            loop.store.lease.leave()
        self._reporter.flush()  # the process may exit as soon as the message is done
