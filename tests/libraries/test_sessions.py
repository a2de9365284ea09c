"""What shared async jobs see of PostgreSQL: their own sessions, and a bounded number of them."""

from textwrap import dedent

import pytest

from tests.servers import PostgreSQL

SETTINGS = """
    import environ
    DATABASES = {"default": environ.Env().db()}
"""
JOBS = """
    import asyncio
    from functools import cache
    from asgiref.sync import sync_to_async
    from django.db import connection
    from django.db.models import CharField, Func, Value
    from django_sched.models import Task
    from psycopg_pool import AsyncConnectionPool

    def sql(text):
        with connection.cursor() as cursor:
            cursor.execute(text)
            return cursor.fetchone()[0] if cursor.description else None

    async def insert(tenant):
        await sync_to_async(sql)(f"SET search_path = {tenant}")
        await asyncio.sleep(0.01)
        await sync_to_async(sql)(f"INSERT INTO orders VALUES ('{tenant}')")

    async def enter(tenant):
        entering = Func(Value(tenant), function="enter_tenant", output_field=CharField())
        return await Task.objects.order_by().values_list(entering, flat=True).aget()

    def rename_and_close(name):
        was = sql("SHOW application_name")
        sql(f"SET application_name = {name}")
        connection.close()
        return was

    async def increment():
        await sync_to_async(sql)("SELECT pg_advisory_lock(1)")
        value = await sync_to_async(sql)("SELECT value FROM counter")
        await asyncio.sleep(0.01)
        await sync_to_async(sql)(f"UPDATE counter SET value = {value + 1}")
        await sync_to_async(sql)("SELECT pg_advisory_unlock(1)")

    COUNT = "SELECT count(*), pg_sleep(0.1) FROM pg_stat_activity WHERE backend_type = 'client backend'"

    async def count_0(): return await asyncio.to_thread(sql, COUNT)
    async def count_1(): return await count_0()
    async def count_2(): return await sync_to_async(sql, thread_sensitive=False)(COUNT)
    async def count_3(): return await sync_to_async(sql)(COUNT)

    @cache
    def library_pool(url): return AsyncConnectionPool(url, min_size=1, open=False)

    async def use_library(url):
        import os
        await library_pool(url).open()
        async with library_pool(url).connection() as other:
            await other.close()  # so that a background task of the pool must make the next one
        return os.getpid()
"""
SHARED = """
from tests.executors.pools import DrivenSharedPool, job
from store.jobs import sql
pool.close()
pool = DrivenSharedPool(threads=16)
pool.start()
def run_all(calls):
    pool.submit_many(job("", *args, action=f"store.jobs.{name}") for name, *args in calls)
    outcomes = pool.outcomes(len(calls))
    assert {outcome.error for outcome in outcomes} == {""}, outcomes
    return [json.loads(outcome.result or "null") for outcome in outcomes]
"""


@pytest.fixture(scope="module")
def server():
    with PostgreSQL() as server:
        yield server


@pytest.fixture
def in_shared_pool(project, server):
    project.write({"config.py": SETTINGS, "store/jobs.py": JOBS})
    project.env["DATABASE_URL"] = server.url
    return lambda script: project.in_pool(SHARED + dedent(script))


def test_each_row_goes_to_its_tenants_schema(in_shared_pool):
    in_shared_pool("""
        for tenant in "ab":
            sql(f"CREATE SCHEMA {tenant}; CREATE TABLE {tenant}.orders (tenant text)")
        run_all([("insert", tenant) for tenant in "ab" * 40])
        for tenant in "ab":
            assert sql(f"SELECT array_agg(tenant) FROM {tenant}.orders") == [tenant] * 40
    """)


def test_what_a_stored_function_sets_does_not_reach_other_runs(in_shared_pool):
    in_shared_pool("""
        sql("CREATE TABLE django_sched_task AS SELECT 1 AS id")
        sql(
            "CREATE FUNCTION enter_tenant(tenant text) RETURNS text LANGUAGE sql AS $$ "
            "SELECT nullif(was, set_config('shop.tenant', tenant, false)) "
            "FROM current_setting('shop.tenant', true) was $$"
        )
        assert [result("enter", tenant) for tenant in "abc"] == [None] * 3
    """)


def test_a_job_that_closes_its_connection_puts_no_session_back_in_djangos_pool(project, in_shared_pool):
    project.write({"config.py": 'DATABASES["default"]["OPTIONS"] = {"pool": {"min_size": 1}}'})
    in_shared_pool("""
        assert [result("rename_and_close", name) for name in "abc"] == [""] * 3
    """)


def test_an_advisory_lock_guards_a_counter(in_shared_pool):
    in_shared_pool("""
        sql("CREATE TABLE counter AS SELECT 0 AS value")
        run_all([("increment",)] * 30)
        assert sql("SELECT value FROM counter") == 30
    """)


def test_the_number_of_connections_holds_over_all_actions(in_shared_pool):
    in_shared_pool("""
        most = max(run_all([(f"count_{number}",) for number in range(4)] * 16))
        assert 4 < most <= 16 + 2 * 4, most
    """)


def test_a_librarys_background_tasks_serve_later_runs(in_shared_pool):
    in_shared_pool("""
        import os
        assert len({result("use_library", os.environ["DATABASE_URL"]) for _ in range(4)}) == 1
    """)
