"""What a run's span says, in either SDK. Arguments and results are left out, since they may be private."""

from django_sched.runtime.context import CurrentRun
from django_sched.runtime.exceptions import Interrupted, Skip, Snooze

TASK = "django_sched.task"
OUTCOME = "django_sched.outcome"
FAILURES = ("failed", "interrupted")


def span_name(run: CurrentRun) -> str:
    return f"{run.task_name} (on_timeout)" if run.is_callback else run.task_name


def attributes(run: CurrentRun) -> dict[str, str | int]:
    return {
        TASK: run.task_name,
        "django_sched.run_id": run.id,
        "django_sched.attempt": run.attempt,
        "django_sched.scheduled_for": run.scheduled_for.isoformat(),
    }


def outcome(error: BaseException | None) -> str:
    if error is None:
        return "completed"
    words = {Snooze: "snoozed", Skip: "skipped", Interrupted: "interrupted"}
    return next((word for kind, word in words.items() if isinstance(error, kind)), "failed")
