"""Jobs for the shared executor. Runs of one action share a process, so an argument says what to do."""

import asyncio
import ctypes
import logging
import os
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from asgiref.sync import sync_to_async
from django.contrib.auth.models import Group
from django.db import connection, transaction
from django.utils import timezone

from django_sched.runtime.context import current_run
from tests.testapp.jobs import isolation

logger = logging.getLogger(__name__)


def _announce():
    sys.stdout.write(f"{os.getpid()}\n")


def _speak(word):
    print(word, current_run().id)
    logger.info("logged %s", word)
    current_run().progress(len(word), 100)
    if "/" in word:
        timezone.activate(word)


def plain(what, argument=None):
    if what == "pid":
        return os.getpid()
    if what == "zone":
        return timezone.get_current_timezone_name()
    if what == "open transaction":
        transaction.atomic().__enter__()
        return Group.objects.create(name="left open").name
    if what == "count":
        return Group.objects.count()
    if what == "speak":
        _speak(argument[0])
        argument = argument[1]
    else:
        _announce()
    if what == "sleep":
        time.sleep(600)
    while what == "spin":
        pass
    while not Path(argument).exists():
        time.sleep(0.01)
    if what == "crash":
        ctypes.string_at(0)
    return os.getpid()


async def waiting(what, argument=None):
    if what == "pid":
        return os.getpid()
    if what == "zone":
        return timezone.get_current_timezone_name()
    if what == "speak":
        await sync_to_async(_speak)(argument[0])
        argument = argument[1]
    else:
        _announce()
    if what == "sleep":
        await asyncio.sleep(600)
    if what == "cancel itself":
        asyncio.current_task().cancel()
        await asyncio.sleep(600)
    while what == "deaf":
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(600)
    if what == "sleep in a thread":
        await asyncio.to_thread(time.sleep, 600)
    if what == "sleep in an ORM thread":
        await sync_to_async(time.sleep)(600)
    if what == "fail beside a child":
        await asyncio.gather(_touch_when_cancelled(argument), asyncio.to_thread(int, "x"))
    if what == "child":
        child = asyncio.create_task(_touch_when_cancelled(argument))
        await asyncio.sleep(600, child)
    while not Path(argument).exists():
        await asyncio.sleep(0.01)
    if what == "block":
        time.sleep(600)
    while what == "block for good":
        with suppress(BaseException):
            time.sleep(600)
    if what == "hold the GIL":
        ctypes.PyDLL(None).system(b"sleep 600")
    if what == "crash":
        os._exit(7)
    return os.getpid()


async def _touch_when_cancelled(path):
    try:
        await asyncio.sleep(600)
    finally:
        Path(path).touch()


async def crash_if(crash):
    if crash:
        os._exit(7)


@cache
def _client():
    import httpx  # not on import, which would slow down every test's launcher

    return httpx.AsyncClient(trust_env=False, timeout=60)


async def fetch(url):
    return (await _client().get(url)).text


async def use_orm(what, name, gate):
    if what in ("roll back", "leave open"):
        atomic = transaction.atomic()
        await sync_to_async(atomic.__enter__)()
    if what == "iterate":
        names = []
        async for group in Group.objects.order_by("name").aiterator(chunk_size=1):
            names.append(group.name)
            await asyncio.sleep(0.6)  # an idle thread would end meanwhile
        return names
    await (Group.objects.acount() if what == "read" else Group.objects.acreate(name=name))
    _announce()
    while not Path(gate).exists():
        await asyncio.sleep(0.1)
    if what == "roll back":
        await sync_to_async(atomic.__exit__)(ValueError, ValueError(), None)
    return await Group.objects.acount()


def _use_connection(what):
    if what == "session":
        return isolation.session()[1]
    if what == "leave open":
        connection.cursor().execute("BEGIN")
    return Group.objects.create(name=what).name


async def in_thread(how, what):
    if how == "to_thread":
        return await asyncio.to_thread(_use_connection, what)
    return await sync_to_async(_use_connection, thread_sensitive=how == "orm")(what)


async def on_timeout(run):
    return run.state
