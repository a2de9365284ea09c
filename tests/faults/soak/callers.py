"""Threads that use the queue as a site's requests would, all through the soak."""

import random
import threading
from collections import Counter
from contextlib import contextmanager
from datetime import timedelta

from django.db import Error, connections, transaction
from django.db.models import Count

from django_sched import api
from django_sched.models import Run
from django_sched.models.database import alias, utcnow, writing
from tests.testapp.jobs import journal
from tests.testapp.queued import task

THREADS = 3
RATE_LIMITS = {"psp": "6/4s"}
LOCKED = ("charge", "charge, shared", "charge, remote")


@task
def enqueued(path, failures):
    return journal.work(path, failures=failures)


class Callers:
    def __init__(self, site, seed):
        self.site, self.seed, self.stopping = site, seed, threading.Event()
        self.done, self.errors, self.doubly_waiting = Counter(), [], []
        own = {"args": [site.journal], "retries": 2, "retry_delay": "50ms"}
        for name, executor in zip(LOCKED, ["", "shared", "celery"], strict=True):
            api.add(
                "@manual", journal.charge, name=name, executor=executor, lock="customer:{customer}", **own
            )
        api.add("@manual", journal.charge, name="limited", group="psp", **own)
        api.add("@manual", enqueued, name=enqueued.module_path, retries=2, retry_delay="50ms")

    @contextmanager
    def calling(self):
        threads = [threading.Thread(target=self._call, args=[number]) for number in range(THREADS)]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self.stopping.set()
            for thread in threads:
                thread.join()

    def _call(self, number):
        rng = random.Random(f"{self.seed} {number}")
        calls = [self.replace, self.replace, self.keep, self.cancel, self.enqueue, self.fill_the_rate]
        while not self.stopping.wait(rng.uniform(0, 0.3)):
            began, call = utcnow(), rng.choice(calls)
            try:
                with writing():
                    call(rng)
                    transaction.set_rollback(rng.random() < 0.1, alias())
                self.done[call.__name__] += 1
                waiting = Run.objects.filter(state="pending", task__name__in=LOCKED)
                self.doubly_waiting += waiting.values("task", "key").annotate(n=Count("pk")).filter(n__gt=1)
            except Exception as error:
                self.errors.append((began, utcnow(), error))
                connections.close_all()
        connections.close_all()

    def unexplained_errors(self, outages):
        """In an outage the database may refuse a call. So may MySQL while a table is being altered."""
        return [
            (began, error)
            for began, ended, error in self.errors
            if not (
                isinstance(error, Error) and any(began <= end and start <= ended for start, end in outages)
            )
        ]

    # The calls. There are few keys and customers, so that they meet.

    def replace(self, rng, replace=True):
        kwargs = {"customer": rng.randrange(2), "trouble": rng.choice(["", "fail", "snooze"])}
        when = timedelta(seconds=rng.choice([0, 0, 0.2]))
        api.run_at(rng.choice(LOCKED), when, key=rng.choice("xy"), kwargs=kwargs, replace=replace)

    def keep(self, rng):
        self.replace(rng, replace=False)

    def cancel(self, rng):
        api.cancel_pending(rng.choice(LOCKED), key=rng.choice("xy"))

    def enqueue(self, rng):
        enqueued.enqueue(self.site.journal, rng.randrange(2))

    def fill_the_rate(self, rng):
        if Run.objects.filter(state="pending", task__name="limited").count() < 4:
            api.enqueue_many("limited", [{"customer": 0, "trouble": trouble} for trouble in ("", "", "fail")])
