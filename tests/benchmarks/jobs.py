"""What every system runs. Each job first appends its name and the time to a file."""

import os
import time

from django.contrib.contenttypes.models import ContentType

_starts = os.open(os.path.join(os.environ["BENCH_FOLDER"], "starts"), os.O_WRONLY | os.O_APPEND)


def job(name, work="nothing"):
    os.write(_starts, f"{name} {time.time()}\n".encode())
    if work == "query":
        ContentType.objects.filter(pk=1).first()
    elif work == "cpu":
        until = time.thread_time() + 0.1
        while time.thread_time() < until:
            sum(range(1_000))


def heartbeat():
    pass
