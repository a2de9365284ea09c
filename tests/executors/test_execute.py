"""Calling a job in this process: plain, async, and beside others."""

import asyncio
import gc
import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from django_sched import api, limits
from django_sched.executors.execute import execute, execute_async
from tests.executors.pools import job as pool_job

together = threading.Barrier(3)
ENDINGS = {
    "snooze": lambda: api.Snooze("1m", "No file yet."),
    "skip": lambda: api.Skip("No new rows."),
    "number": lambda: api.Snooze(60),
    "words": lambda: api.Snooze("soon"),
    "cancelled": asyncio.CancelledError,
    "exit": lambda: SystemExit(3),
}


def end(how):
    try:
        raise ENDINGS[how]()
    except OSError:
        return "caught"


async def end_async(how):
    await asyncio.sleep(0)
    end(how)


def run_in_thread():
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(lambda: api.current_run().id).result()


def run_beside_others():
    together.wait(10)
    seen = api.current_run().id
    together.wait(10)
    return seen


async def run_on_loop():
    await asyncio.sleep(0)
    return [api.current_run().id, await asyncio.to_thread(lambda: api.current_run().id)]


async def wait_forever():
    await asyncio.Event().wait()


def long_list():
    return ["x" * limits.RESULT_BYTES]


def job(name, *args, **fields):
    return pool_job("", *args, action=f"{__name__}.{name}", **fields)


@pytest.fixture(autouse=True)
def allowed(settings):
    settings.SCHED = {"ALLOWED_ACTIONS": [f"{__name__}.*"]}


@pytest.fixture(params=["plain", "async", "shared loop"])
def ending(request):
    if request.param == "shared loop":
        return lambda how: asyncio.run(execute_async(job("end_async", how)))
    return lambda how: execute(job("end" if request.param == "plain" else "end_async", how))


def test_a_snooze_is_not_an_error(ending, caplog):
    outcome = ending("snooze")
    assert (outcome.reason, outcome.snooze, outcome.error) == ("snoozed", 60, "No file yet.")
    assert not caplog.records


def test_a_skip_is_not_an_error(ending, caplog):
    outcome = ending("skip")
    assert (outcome.reason, outcome.error) == ("skipped_by_job", "No new rows.")
    assert not caplog.records


@pytest.mark.parametrize(
    ("how", "sentence"),
    [
        ("number", "ValueError: Cannot snooze. 60 has no unit."),
        ("words", 'ValueError: Cannot snooze. "soon" is not a duration.'),
        ("cancelled", "CancelledError"),
        ("exit", "SystemExit: 3"),
    ],
)
def test_other_endings_fail_the_run_with_their_cause(ending, how, sentence):
    outcome = ending(how)
    assert outcome.reason == "error"
    assert outcome.error.startswith(f"The job raised {sentence}")


def test_a_snooze_survives_the_way_back_from_a_process_pool():
    assert pickle.loads(pickle.dumps(api.Snooze(delay="1m", message="Wait."))).delay == timedelta(minutes=1)


def test_a_thread_that_a_job_starts_sees_its_run():
    assert execute(job("run_in_thread", run_id=7)).result == "7"
    assert api.current_run() is None


def test_jobs_on_threads_each_see_their_own_run():
    with ThreadPoolExecutor(3) as threads:
        outcomes = threads.map(
            lambda pk: execute(job("run_beside_others", run_id=pk), shared=True), [1, 2, 3]
        )
        assert [outcome.result for outcome in outcomes] == ["1", "2", "3"]


def test_jobs_on_one_event_loop_each_see_their_own_run():
    async def main():
        return await asyncio.gather(*(execute_async(job("run_on_loop", run_id=pk)) for pk in (1, 2)))

    assert [json.loads(outcome.result) for outcome in asyncio.run(main())] == [[1, 1], [2, 2]]


def test_cancelling_an_async_job_is_left_to_the_caller():
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(execute_async(job("wait_forever")), 0.01))


def test_the_source_of_a_fan_out_may_return_more():
    assert json.loads(execute(job("long_list", is_source=True)).result) == long_list()
    assert "result not stored" in execute(job("long_list")).result


async def forget_await():
    return wait_forever()


async def forget_iteration():
    def work():
        yield

    return work()


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("name", ["forget_await", "forget_iteration"])
def test_an_async_job_that_returns_its_work_undone_fails(name):
    for outcome in (execute(job(name)), asyncio.run(execute_async(job(name)))):
        assert outcome.reason == "error"
        assert "ran none of its code" in outcome.error
    gc.collect()  # so that Python warns here, and not in a later test
