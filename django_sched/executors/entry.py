"""What a new worker process does first."""

import os
from contextlib import suppress

from django_sched.executors import cleanup, job_threads, process, sessions, wire
from django_sched.executors.messages import SharedLimits
from django_sched.executors.shared_worker import SharedWorker
from django_sched.executors.worker import Worker


def run(directory: str, ends: wire.Ends) -> None:
    """Become the kind of worker that the pool's first message asks for."""
    process.begin(ends.lifeline)
    os.chdir(directory)  # no worker starts while it is deleted
    cleanup.after_fork()
    sessions.watch_connections()
    job_threads.watch_threads()
    channel = wire.Channel(wire.inherit(ends.channel))
    with suppress(EOFError):
        if shared := channel.receive():
            SharedWorker(ends, channel, SharedLimits(*shared)).serve()
        else:
            Worker(directory, ends, channel).serve()
