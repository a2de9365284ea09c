"""SCHED["MIDDLEWARE"] around plain and async jobs."""

import asyncio
import sys
import threading
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar

import pytest
from asgiref.sync import sync_to_async
from django.contrib.auth.models import Group
from django.core import checks
from django.db import transaction

from django_sched import api, testing
from django_sched.executors.execute import execute, execute_async, runs_on_loop
from tests.executors.pools import job as pool_job

seen = []
tenant = ContextVar("tenant", default=None)
on_connection = threading.local()


class Outer:
    def __init__(self, run):
        self.name = type(self).__name__

    def __enter__(self):
        seen.append(self.name)

    def __exit__(self, kind, error, frames):
        seen.append((self.name, kind))


class Inner(Outer): ...


class OnLoop(Outer):
    async_capable = True

    def __enter__(self):
        seen.append(asyncio.current_task().get_name())


@contextmanager
def sets_tenant(run):
    token = tenant.set(run.kwargs["name"])
    on_connection.tenant = run.kwargs["name"]
    yield
    tenant.reset(token)


def swallows(run):
    return suppress(BaseException)


def fails_before(run):
    raise LookupError("no tenant")


@contextmanager
def fails_after(run):
    yield
    raise LookupError("no commit")


@contextmanager
def snoozes_on_errors(run):
    try:
        yield
    except OSError:
        raise api.Snooze("1m") from None


def skips(run):
    raise api.Skip("The tenant is suspended.")


def atomic(run):
    return transaction.atomic()


def bare_generator(run):
    yield


@asynccontextmanager
async def is_async(run):
    yield


def takes_nothing(): ...


class ForRequests:
    def __init__(self, get_response): ...


def work(how="return", name=""):
    seen.append("job")
    if how == "raise":
        raise OSError("down")
    if how == "exit":
        sys.exit(0)
    return (
        OSError("down") if how == "return error" else [tenant.get(), getattr(on_connection, "tenant", None)]
    )


async def work_async(how="return", name=""):
    assert tenant.get() == (name or None)
    return await sync_to_async(work)(how)


async def add_group(fails):
    await Group.objects.acreate(name=str(fails))
    assert not fails


@pytest.fixture
def use(settings):
    def use(*names):
        paths = [f"{__name__}.{name}" for name in names]
        settings.SCHED = {"ALLOWED_ACTIONS": [f"{__name__}.*"], "MIDDLEWARE": paths}

    seen.clear()
    return use


@pytest.fixture(params=["plain", "async", "shared loop"])
def run(request):
    def run(*args, **fields):
        name = "work" if request.param == "plain" else "work_async"
        job = pool_job("", *args, action=f"{__name__}.{name}", **fields)
        return asyncio.run(execute_async(job)) if request.param == "shared loop" else execute(job)

    return run


@pytest.mark.parametrize(
    ("how", "kind"), [("return", None), ("exit", None), ("raise", OSError), ("return error", OSError)]
)
def test_middleware_nests_in_order_and_sees_how_the_job_ended(use, run, how, kind):
    use("Outer", "Inner")
    assert run(how).reason == ("error" if kind else "")
    assert seen == ["Outer", "Inner", "job", ("Inner", kind), ("Outer", kind)]


def test_what_middleware_sets_reaches_the_job_and_its_queries(use, run):
    use("sets_tenant")
    assert run(kwargs='{"name": "acme"}').result == '["acme", "acme"]'


def test_only_async_capable_middleware_is_entered_on_a_shared_loop(use):
    use("OnLoop", "Inner")
    job = pool_job("", "raise", action=f"{__name__}.work_async")
    assert not runs_on_loop(job)
    use("OnLoop")
    assert runs_on_loop(job)
    assert "OSError" in asyncio.run(execute_async(job)).error
    assert seen[0].startswith("Task-")
    assert seen[1:] == ["job", ("OnLoop", OSError)]


def test_middleware_cannot_hide_a_failure(use, run):
    use("Outer", "swallows")
    assert run("raise").error.startswith("The job raised OSError: down")
    assert seen[-1] == ("Outer", OSError)


@pytest.mark.parametrize(("name", "called"), [("fails_before", []), ("fails_after", ["job"])])
def test_middleware_that_raises_fails_the_run_and_is_named(use, run, name, called):
    use("Outer", name)
    assert run().error.startswith(f"The middleware {__name__}.{name} raised LookupError")
    assert seen == ["Outer", *called, ("Outer", LookupError)]


def test_middleware_can_skip_a_run_or_snooze_after_an_error(use, run, caplog):
    use("skips")
    assert (run().reason, seen) == ("skipped_by_job", [])
    use("snoozes_on_errors")
    assert run("raise").snooze == 60
    assert not caplog.records


def test_middleware_is_entered_around_a_callback(use):
    use("Outer")
    execute(pool_job("", is_callback=True, on_timeout=f"{__name__}.takes_nothing"))
    assert seen == ["Outer", ("Outer", None)]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("absent", "It cannot be imported"),
        ("seen", "takes one argument"),
        ("takes_nothing", "takes one argument"),
        ("bare_generator", "Decorate it with @contextlib.contextmanager"),
        ("is_async", "It is async"),
        ("ForRequests", "It is not a context manager"),
    ],
)
def test_a_bad_entry_fails_the_checks_and_no_job_runs_without_it(use, name, cause):
    use(name)
    [error] = [each for each in checks.run_checks(tags=["django_sched"]) if each.id == "django_sched.E030"]
    assert cause in error.msg
    outcome = execute(pool_job("", action=f"{__name__}.work"))
    assert (outcome.reason, seen) == ("bad_action", [])
    assert cause in outcome.error


def test_the_test_helpers_use_middleware(use, db):
    use("atomic")
    for fails in (True, False):
        testing.run(api.add("@manual", add_group, name=str(fails), args=[fails]))
    assert [group.name for group in Group.objects.all()] == ["False"]
