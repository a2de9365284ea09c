import os

from celery import Celery, signals

from tests.benchmarks.trial import mark_ready

app = Celery("benchmarks", broker=os.environ["REDIS_URL"])
app.conf.update(timezone="UTC", CELERY_DB_REUSE_MAX=100_000)


@signals.worker_ready.connect
def _worker_ready(**kwargs):
    mark_ready("worker")
