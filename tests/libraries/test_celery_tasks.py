"""A Celery task as an action, in a real worker."""

import pytest

TASKS = """
    import time
    from contextlib import suppress
    from datetime import UTC, datetime, timedelta
    from celery import Celery, Task
    from celery.exceptions import Ignore, Reject, Retry
    from django_sched import api

    app = Celery(backend="cache+memory://")
    app.conf.task_eager_propagates = True

    class Hooked(Task):
        def on_success(self, value, *details): print("on_success")
        def on_failure(self, error, *details): print("on_failure")
        def on_retry(self, error, *details): print("on_retry")

    class Unpicklable(Exception):
        def __init__(self, first, second): super().__init__(f"{first} and {second}")

    @app.task(bind=True, max_retries=1)
    def inner(self):
        if not self.request.retries:
            raise self.retry()
        return "inner"

    @app.task(bind=True, base=Hooked, autoretry_for=[TimeoutError], max_retries=2, default_retry_delay=7)
    def work(self, how):
        if how == "state":
            self.update_state(state="HALFWAY")
            return self.AsyncResult(self.request.id).state
        if how == "ignore": raise Ignore
        if how == "reject": raise Reject("not for us")
        if how == "fail": raise KeyError("sku")
        if how == "odd": raise Unpicklable(1, 2)
        if how == "hang": time.sleep(600)
        if how == "snooze": raise api.Snooze("1m")
        if how == "skip": raise api.Skip("Nothing new.")
        if how == "retry": raise self.retry(countdown=30, exc=OSError("busy"))
        if how == "eta": raise self.retry(eta=datetime.now(UTC) + timedelta(hours=1))
        if how == "autoretry": raise TimeoutError
        if how == "other arguments": raise self.retry(args=["state"])
        if how == "no throw": self.retry(countdown=2, throw=False)
        if how == "returned": return self.retry(countdown=2, throw=False)
        if how == "caught":
            with suppress(Exception): self.retry(countdown=2)
        if how == "then fails": self.retry(countdown=2, throw=False), {}["sku"]
        if how == "raised by hand": raise Retry(when=2)
        if how == "both": raise self.retry(countdown=2, eta=datetime.now(UTC) + timedelta(hours=1))
        if how == "text": raise self.retry(eta=(datetime.now(UTC) + timedelta(hours=1)).isoformat())
        if how == "bad text": raise self.retry(eta="soon")
        if how == "marked as failed":
            self.update_state(state="FAILURE", meta={"exc_type": "KeyError", "exc_message": "sku"})
            raise Ignore
        if how == "nested": return inner.apply(throw=False).result
"""


def in_pool(project, script):
    project.write({"store/tasks.py": TASKS})
    project.in_pool(script, before="work = lambda how, **fields: run('store.tasks:work', how, **fields)")


def test_a_task_has_its_request_and_hooks(project):
    script = """
        outcome = work("state")
        assert outcome.result == '"HALFWAY"' and "on_success" in outcome.output, outcome
        outcome = work("ignore")
        assert (outcome.reason, outcome.result) == ("", None), outcome
        assert work("reject").error.startswith("The job raised Reject")

        outcome = work("fail")
        assert outcome.error.startswith("The job raised KeyError: 'sku'"), outcome
        assert 'raise KeyError("sku")' in outcome.error and "on_failure" in outcome.output, outcome
        outcome = work("odd")
        assert "Unpicklable('1 and 2')" in outcome.error and "Unpicklable(1, 2)" in outcome.error, outcome

        outcome = work("hang", timeout=0.3)
        assert outcome.reason == "timeout" and "time.sleep(600)" in outcome.error, outcome
        for how, reason in [("snooze", "snoozed"), ("skip", "skipped_by_job")]:
            outcome = work(how)
            assert (outcome.reason, outcome.output) == (reason, ""), outcome
    """
    in_pool(project, script)


def test_a_retry_is_a_snooze_until_max_retries(project):
    script = """
        outcome = work("retry", snoozes=1)
        assert (outcome.reason, outcome.snooze) == ("snoozed", 30), outcome
        assert outcome.output.count("on_retry") == 1, outcome
        assert "busy" in outcome.error
        assert work("retry", snoozes=2).error.startswith("The job raised OSError: busy")
        assert 3500 < work("eta").snooze <= 3600
        assert work("autoretry").snooze == 7
        assert "cannot change them" in work("other arguments").error
        assert work("nested").result == '"inner"'
    """
    in_pool(project, script)


@pytest.mark.parametrize("how", ["no throw", "returned", "caught", "then fails", "raised by hand", "both"])
def test_a_retry_is_a_snooze_however_the_task_goes_on(project, how):
    script = f"""
        outcome = work({how!r})
        assert (outcome.reason, outcome.snooze) == ("snoozed", 2), outcome
        assert ("KeyError('sku')" in outcome.error) == {how == "then fails"}, outcome
    """
    in_pool(project, script)


def test_the_time_of_a_retry_may_be_text(project):
    script = """
        assert 3500 < work("text").snooze <= 3600
        outcome = work("bad text")
        assert outcome.reason == "error" and "soon" in outcome.error and "on_retry" not in outcome.output
    """
    in_pool(project, script)


def test_a_task_that_marks_itself_as_failed_and_is_ignored_fails(project):
    script = """
        outcome = work("marked as failed")
        assert outcome.reason == "error" and "FAILURE" in outcome.error and "sku" in outcome.error, outcome
        assert not work("ignore").reason
    """
    in_pool(project, script)
