"""Whether a dependent may start, given its inputs. Pure."""

from collections.abc import Container, Iterable
from datetime import datetime, timedelta
from typing import NamedTuple

from django.utils.translation import gettext as _

from django_sched import limits
from django_sched.rules import graph
from django_sched.rules.pairing import Input, TaskGraph
from django_sched.rules.rows import Ending, RunRow, RunSummary, WaitReason
from django_sched.rules.states import UNFINISHED, OnFailure, Reason, State, Trigger
from django_sched.text.durations import describe_duration

DEFAULT_WAIT = timedelta(minutes=1)
SKIPPED_ON_PURPOSE = (Reason.SKIPPED_BY_JOB, Reason.PREREQUISITE_SKIPPED, Reason.NOTHING_FAILED)


class Waiting(NamedTuple):
    inputs: list[Input]
    """Those that have not ended. With none, the run may start."""
    until: datetime | None


def wait_limit(delay: timedelta | None, *, is_after: bool) -> timedelta | None:
    return delay or (None if is_after else DEFAULT_WAIT)


def judge(run: RunRow, inputs: Iterable[Input], now: datetime) -> Ending | Waiting:
    unfinished, handled = [], []
    for each in inputs:
        if each.edge.on_failure == OnFailure.ONLY:
            handled.append(each)
        elif verdict := _verdict(run, each):
            return _ending(run, each, *verdict)
        if each.run.state in UNFINISHED if each.run else each.may_come:
            unfinished.append(each)
    if handled and not any(each.run.may_fail if each.run else each.may_come for each in handled):
        return _ending(run, handled[0], State.SKIPPED, Reason.NOTHING_FAILED, _("No prerequisite failed."))
    limited = [(limit, each) for each in unfinished if (limit := _limit(run, each))]
    if not limited:
        return Waiting(unfinished, None)
    limit, each = min(limited, key=lambda pair: pair[0])
    until = (run.waiting_since or now) + limit
    if run.key and run.wait_reason.waiting_until:  # it has waited as only a row
        until = min(until, run.wait_reason.waiting_until)
    if now < until:
        return Waiting(unfinished, until)
    if not each.run:
        text = _("Waited %(time)s for %(name)s, which has no run yet.")
    elif each.run.state == State.RUNNING:
        text = _("Waited %(time)s for %(name)s, which was still running.")
    else:
        text = _("Waited %(time)s for %(name)s, which had not started.")
    return _ending(run, each, State.FAILED, Reason.WAIT_TIMEOUT, text, time=describe_duration(limit))


def while_paused(tasks: TaskGraph, paused: Container[int]) -> dict[int, str | None]:
    """The state in which each task's runs will end while these are paused, if every job succeeds.

    It is None for a task that gets no runs. Say that `a` is paused, `b` is `@after` it, and `c` waits for `b`
    with a schedule of its own. Then `a` and `b` get no runs, and those of `c` fail.
    """
    runs: dict[int, RunSummary | None] = {}
    rows = {
        pk: task._replace(timing=task.timing._replace(enabled=pk not in paused))
        for pk, task in tasks.tasks.items()
    }
    for pk in graph.in_order({pk: [e.prerequisite_id for e in tasks.edges.get(pk, ())] for pk in rows}):
        if not (task := rows.get(pk)) or not (pk in paused or tasks.tasks[pk].timing.enabled):
            continue  # one that is paused already is not made worse
        run = RunSummary(0, pk, tasks.now, 1, State.COMPLETED)
        inputs = [
            Input(edge, rows[edge.prerequisite_id], tasks.now, runs[edge.prerequisite_id])
            for edge in tasks.edges.get(pk, ())
            if edge.prerequisite_id in runs
        ]
        stopped = {other for other in tasks.pacemakers(pk) if other in runs and not runs[other]}
        if stopped and stopped >= tasks.last_pacemakers(pk):
            runs[pk] = None
        elif pk in paused:
            runs[pk] = run._replace(state=State.SKIPPED, reason=Reason.DISABLED) if task.is_after else None
        elif isinstance(end := judge(RunRow(task, tasks.now), inputs, tasks.now), Ending):
            # A handler that finds nothing failed is no worse off for the pause.
            is_usual = end.reason == Reason.NOTHING_FAILED
            runs[pk] = run if is_usual else run._replace(state=end.state, reason=end.reason)
        else:
            runs[pk] = run
    return {pk: run.state if run else None for pk, run in runs.items()}


def _limit(run: RunRow, each: Input) -> timedelta | None:
    """Runs that were retried, backfilled or started together have lost the head start of their schedules."""
    if each.run:
        started_together = run.by_hand and each.run.scheduled_for == run.scheduled_for
        if started_together or run.trigger == Trigger.BACKFILL or run.attempt > 1:
            return None
    return wait_limit(each.edge.delay, is_after=run.task.is_after)


def _verdict(run: RunRow, each: Input) -> tuple[str, str, str] | None:
    """The state, reason and sentence with which this input ends the run, if it does."""
    other, runs_anyway = each.run, each.edge.on_failure == OnFailure.SKIP
    if other and _passes_skip_on(run, each):
        return None if runs_anyway else (State.SKIPPED, Reason.PREREQUISITE_SKIPPED, _skipped())
    if why := _why_unusable(run, each):
        return State.FAILED, Reason.PREREQUISITE_MISSING, why
    if other.state == State.COMPLETED if other else each.may_come or each.is_empty:
        return None
    if each.too_many:
        text = _("It needs more than %d runs of %%(name)s, which is the limit.") % limits.INPUTS
        return State.FAILED, Reason.PREREQUISITE_MISSING, text
    if not other or (other.reason == Reason.MISSED and not runs_anyway):
        text = _("%(name)s has no run for %(at)s.") if each.at else _("%(name)s has no earlier run.")
        return State.FAILED, Reason.PREREQUISITE_MISSING, text
    if other.state in UNFINISHED or runs_anyway:
        return None
    text = _("%(name)s failed: %(why)s.") if other.state == State.FAILED else _skipped()
    return State.FAILED, Reason.PREREQUISITE_FAILED, text


def _skipped() -> str:
    return _("%(name)s was skipped: %(why)s.")


def _passes_skip_on(run: RunRow, each: Input) -> bool:
    """Whether the prerequisite's run was left out on purpose, so that nothing behind it has failed."""
    if not (each.run and each.task):
        return False
    is_paused_step = each.run.reason == Reason.DISABLED and each.task.is_after and run.task.is_after
    return is_paused_step or each.run.reason in SKIPPED_ON_PURPOSE


def _why_unusable(run: RunRow, each: Input) -> str:
    """Why this prerequisite cannot be relied on, whatever the edge says about failures."""
    task, other = each.task, each.run
    if not task:
        return "" if other or each.may_come else _("A prerequisite has been deleted.")
    if other and other.reason == Reason.BAD_ACTION:
        return _("%(name)s is broken: its action cannot be run.")
    if (
        other
        and other.scheduled_for == run.scheduled_for
        and (other.state == State.COMPLETED or other.by_hand or other.key)
    ):
        return ""
    if (
        other
        and other.state == State.COMPLETED
        and (task.is_done or (task.runs_once and not task.timing.once))
    ):
        return ""
    if not task.timing.enabled:
        return _("%(name)s is paused.")
    if task.position and task.position.problem:
        return _("%(name)s is broken: %(problem)s")
    if task.timing.ends_at and run.scheduled_for > task.timing.ends_at:
        return _("%(name)s is past its end date.")
    return ""


def _ending(run: RunRow, each: Input, state: str, reason: str, text: str, **details: str) -> Ending:
    task, other = each.task, each.run
    details |= {
        "name": task.name if task else _("a task that is set aside"),
        "at": each.at.isoformat(" ", "seconds") if each.at else "",
        "why": str(dict(Reason.choices).get(other.reason, other.reason)).lower() if other else "",
        "problem": task.position.problem if task and task.position else "",
    }
    cause = WaitReason(cause_task_id=each.edge.prerequisite_id, cause_run_id=other.id if other else None)
    return Ending(run, state, reason, text % details, cause)
