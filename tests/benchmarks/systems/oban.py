"""Cron entries in code, and async jobs on uvloop, 1,000 at once."""

import asyncio
import json

import uvloop
from oban import Oban, schema, worker
from oban._scheduler import Scheduler, register_scheduled

from tests.benchmarks import jobs
from tests.benchmarks.systems.base import Base, daily, postgresql_url, select_one
from tests.benchmarks.trial import FOLDER, hold, mark_ready, utc


def fire_once_when_released(at):
    """Make its cron loop evaluate the minute `at` at the burst's instant, and no minute after it."""

    async def sleep_until(scheduler, target):
        await (asyncio.Event().wait() if scheduler._last_target else asyncio.to_thread(hold))

    Scheduler._next_minute = lambda scheduler: utc(at)
    Scheduler._sleep_until = sleep_until


def worker_for(work):
    @worker(queue="default")
    class Work:
        async def process(self, job):
            await jobs.async_job(job.id, work)  # a cron entry has no arguments

    return Work


class System(Base):
    def migrate(self):
        async def install():
            pool = await Oban.create_pool(postgresql_url())
            await schema.install(pool)
            await pool.close()

        asyncio.run(install())

    def seed(self, names, at, work="nothing"):
        (FOLDER / "schedules").write_text(json.dumps([len(names), at, work]))

    def serve(self, role):
        uvloop.run(self._serve(role, *json.loads((FOLDER / "schedules").read_text())))

    async def _serve(self, role, size, at, work):
        Work = worker_for(work)
        for _ in range(size):
            register_scheduled(daily(at), Work)
        if burst := (FOLDER / "held").exists():
            fire_once_when_released(at)
        pool = await Oban.create_pool(postgresql_url(), min_size=4, max_size=10)
        async with Oban(pool=pool, queues={"default": 1_000}):
            if not burst:
                mark_ready(role)
            await asyncio.Event().wait()

    def recorded(self):
        return select_one("SELECT count(*) FROM oban_jobs WHERE state = 'completed'")


class Queue(System):
    """Jobs stored beforehand."""

    async def _serve(self, role, size, at, work):
        Work = worker_for(work)
        pool = await Oban.create_pool(postgresql_url(), min_size=4, max_size=10)
        app = Oban(pool=pool, queues={"default": 1_000})
        await app.enqueue_many([Work.new() for _ in range(size)])
        await asyncio.to_thread(hold)
        async with app:
            await asyncio.Event().wait()
