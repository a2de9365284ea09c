"""Jobs that behave and misbehave in the ways that a worker must survive."""

import asyncio
import ctypes
import itertools
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from django.conf import settings
from django.contrib.auth.models import Group
from django.db import connection, transaction
from django.utils import timezone, translation

from django_sched.runtime.context import current_run

logger = logging.getLogger(__name__)
_leak = []


def nothing():
    pass


def pid():
    return os.getpid()


def echo(value):
    return value


def setting(name):
    return getattr(settings, name)


def fail(how):
    print("before")
    match how:
        case "raise":
            raise ValueError("no\0 good \ud800")
        case "return":
            return KeyError("given back")
        case "exit":
            sys.exit(3)
        case "keyboard":
            raise KeyboardInterrupt
        case "huge":
            raise ValueError("x" * 1_000_000)
        case "_exit":
            os._exit(7)
        case "segfault":
            ctypes.string_at(0)
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
    return sys.exit(0)


def chatter():
    print("printed")
    print("complained", file=sys.stderr)
    logger.debug("whispered")
    logger.info("informed")
    logging.getLogger("django.server").info("served")
    logging.getLogger("django").warning("warned")
    subprocess.run("echo child >/dev/stdout; cat", shell=True, check=True)
    os.write(1, b"\0\xff")
    print("\ud800", end="")


def flood(megabytes):
    print("first")
    for _ in range(megabytes):
        os.write(1, b"x" * 2**20)
    print("last")


def _hold(gate):
    while not os.path.exists(gate):
        time.sleep(0.01)


def wait(gate):
    print(os.getpid())
    current_run().progress(3, 10)
    _hold(gate)
    return os.getpid()


def hang(how):
    try:
        if how in ("child", "loop in C"):
            print(subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 600"]).pid)
        if how == "loop in C":  # announced from C, so that no interruption can come in between
            sum(itertools.chain(map(os.write, [1], [b"%d\n" % os.getpid()]), range(10**15)))
        print(os.getpid())
        time.sleep(600)
    except Exception:
        print("caught")
    except BaseException:
        if how == "swallow":
            return "fine"
        if how == "persist":
            time.sleep(600)
        raise
    finally:
        print("unwound")


async def hang_async():
    try:
        print(os.getpid())
        await asyncio.sleep(600)
    finally:
        print("unwound", await Group.objects.acount())


def hang_in_transaction():
    with transaction.atomic():
        Group.objects.create(name="undone")
        hang("sleep")


def hang_in_query():
    slow = {
        "postgresql": "SELECT pg_sleep(600)",
        "mysql": "SELECT SLEEP(20)",
        "sqlite": "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT 1 FROM n) SELECT count(*) FROM n",
    }
    with connection.cursor() as cursor:
        cursor.execute(slow[connection.vendor])


def abandon(what):
    if what == "child":
        return subprocess.Popen(["sh", "-c", "while :; do echo late; sleep 0.01; done"]).pid
    if what == "grandchild":
        return int(subprocess.check_output("sleep 600 >/dev/null & echo $!", shell=True))
    if what == "thread":
        threading.Thread(target=lambda: [print("late") or time.sleep(0.01) for _ in range(6000)]).start()
    elif what == "memory":
        _leak.append(b"x" * 300 * 2**20)
    elif what == "stdout":
        sys.stdout.close()
    elif what == "descriptor":
        os.close(1)
    elif what == "handler":
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    return os.getpid()


def fork_and_return():
    if child := os.fork():
        os.waitpid(child, 0)
    return bool(child)


def terminate_children():
    forked = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
    forked.start()
    forked.terminate()
    forked.join()
    program = subprocess.Popen(["sleep", "600"])
    program.send_signal(signal.SIGINT)
    with multiprocessing.get_context("spawn").Pool(1) as processes:
        return forked.exitcode, program.wait(), processes.map(abs, [-1])


def make_group(name):
    Group.objects.create(name=name)


def leave_state(in_transaction):
    timezone.activate("Asia/Tokyo")
    translation.activate("fr")
    connection.force_debug_cursor = True
    if in_transaction:
        transaction.atomic().__enter__()
    else:
        transaction.set_autocommit(False)
    make_group("uncommitted")


def read_state():
    logged = len(connection.queries_log)
    return [timezone.get_current_timezone_name(), translation.get_language(), logged, Group.objects.count()]


def _describe():
    run = current_run()
    return [run.id, run.task_name, run.attempt, run.last_success and run.last_success.day, run.results]


def describe():
    return _describe()


async def describe_async():
    return _describe()


def describe_in_thread():
    with ThreadPoolExecutor() as threads:
        return threads.submit(lambda: current_run().id).result()


def page(run):
    return [run.pk, run.reason]


def count_start(path):
    with Path(path).open("a") as file:
        file.write("started\n")
    return os.getpid()


def sleep():
    time.sleep(600)
