"""Jobs that keep state on their connections, and that hand work to threads and tasks."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

from asgiref.sync import sync_to_async
from django.contrib.auth.models import Group, Permission
from django.db import DatabaseError, close_old_connections, connection, connections, transaction
from django.db.models.expressions import RawSQL

_SET = {
    "postgresql": "SET application_name = '{}'",
    "mysql": "SET @mark = {}",
    "sqlite": "PRAGMA cache_size = {}",
}
_GET = {"postgresql": "SHOW application_name", "mysql": "SELECT @mark", "sqlite": "PRAGMA cache_size"}
_IN_A_QUERY = {
    "postgresql": ("current_setting('application_name')", "set_config('application_name', '{}', false)"),
    "mysql": ("@mark", "@mark := {}"),
}


def mark(number=None):
    """Put a number in the database session. Returns the one that was there."""
    with connection.cursor() as cursor:
        cursor.execute(_GET[connection.vendor])
        found = cursor.fetchone()[0]
        if number:
            cursor.execute(_SET[connection.vendor].format(number))
    return str(found)


def mark_through(how, number):
    """Change the session without asking Django for a cursor. Returns the number that was there."""
    permissions = Permission.objects.all()
    permissions.exists()
    if how == "orm" and connection.vendor in _IN_A_QUERY:  # SQLite has no function for it
        read, write = _IN_A_QUERY[connection.vendor]
        found = permissions.annotate(mark=RawSQL(read, [])).values_list("mark", flat=True)[0]
        permissions.annotate(mark=RawSQL(write.format(number), [])).first()
    else:
        cursor = connection.connection.cursor()
        cursor.execute(_GET[connection.vendor])
        found = cursor.fetchall()[0][0]
        cursor.execute(_SET[connection.vendor].format(number))
    return str(found)


_module_pool = ThreadPoolExecutor(1)


def mark_in_module_pool(number):
    return _module_pool.submit(mark, number).result()


async def mark_twice(number):
    before = await sync_to_async(mark)(number)
    await asyncio.sleep(0.01)
    return [before, await sync_to_async(mark)()]


async def mark_in_thread(number):
    return await asyncio.to_thread(mark, number)


_opened = []


async def are_earlier_connections_closed():
    closed = [each.connection is None for each in _opened]
    await Group.objects.acount()
    _opened.append(await sync_to_async(connections.__getitem__)("default"))
    return closed


_few = asyncio.Semaphore(2)


async def iterate_in_turns():
    names = []
    async with _few:
        await Group.objects.acount()
    async for group in Group.objects.order_by("name").aiterator(chunk_size=1):
        async with _few:
            names.append((await Group.objects.aget(pk=group.pk)).name)
    return names


@cache
def _barrier(count):
    return asyncio.Barrier(count)


async def mark_and_meet(number, count):
    await sync_to_async(mark)(number)
    await _barrier(count).wait()
    return await sync_to_async(mark)()


def _write_slowly(gate):
    with transaction.atomic():
        Group.objects.create(name="late")
        Path(f"{gate}.begun").touch()
        while not Path(gate).exists():
            time.sleep(0.01)


def _work_until_interrupted(gate):
    try:
        _write_slowly(gate)
    except KeyboardInterrupt:
        Path(f"{gate}.interrupted").touch()
        raise


async def write_async(how, gate):
    if how == "to_thread":
        await asyncio.to_thread(_work_until_interrupted, gate)
    else:
        await sync_to_async(_work_until_interrupted, thread_sensitive=how == "orm")(gate)


def write_plain(how, gate):
    if how == "own loop":
        return write_async("orm", gate)
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_work_until_interrupted, gate).result()


def _leave_open():
    transaction.set_autocommit(False)
    Group.objects.create(name="left open")


def _leave_open_in_second_thread():
    leave_open_in_thread("thread")


def close_in_transaction(how):
    if how == "atomic":
        with transaction.atomic():
            Group.objects.create(name="lost")
            connection.close()
    else:
        _leave_open()
        if how == "after an error":
            with suppress(DatabaseError):
                connection.cursor().execute("SELECT nothing")
        close_old_connections()


async def close_in_transaction_async(how):
    await sync_to_async(close_in_transaction)(how)


async def leave_open_and_catch():
    await asyncio.gather(asyncio.to_thread(_leave_open), return_exceptions=True)


def leave_open_in_thread(how):
    if how == "thread of a thread":
        with ThreadPoolExecutor(1) as pool:
            pool.submit(_leave_open_in_second_thread)
    elif how == "module pool":
        _module_pool.submit(_leave_open).result()
    elif how == "pool":
        with ThreadPoolExecutor(1) as pool:
            pool.submit(_leave_open)
    else:
        (thread := threading.Thread(target=_leave_open)).start()
        thread.join()


def leave_thread():
    threading.Thread(target=lambda: time.sleep(600)).start()


_kept_tasks = set()


async def _wait_for(gate):
    while not Path(gate).exists():
        await asyncio.sleep(0.01)


async def _write_later(path):
    try:
        await asyncio.sleep(600)
    finally:
        Path(path).touch()


async def leave_task(path, gate=None):
    if gate:
        print(0)
        return await _wait_for(gate)
    _kept_tasks.add(asyncio.create_task(_write_later(path)))
    return await asyncio.sleep(0)


class Client:
    """Answers through a background task, which the first run to use it starts."""

    def __init__(self):
        self._requests = asyncio.Queue()
        self._task = asyncio.create_task(self._serve())

    async def _serve(self):
        while True:
            (await self._requests.get()).set_result("answer")

    async def ask(self):
        self._requests.put_nowait(answer := asyncio.get_running_loop().create_future())
        return await answer


_client = cache(Client)


async def ask(gate):
    await _client().ask()
    print(0)
    await _wait_for(gate)
    answer = await _client().ask()
    Path(f"{gate}.answered").touch()
    return answer
