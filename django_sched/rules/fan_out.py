"""Gives a step of a fan-out its parts, and ends it when they have all ended. Pure."""

import json
from datetime import datetime
from typing import Any, NamedTuple

from django.utils.translation import gettext as _

from django_sched import limits
from django_sched.rules.rows import Ending, RunRow, WaitReason
from django_sched.rules.states import UNFINISHED, Reason, State
from django_sched.text.results import Marker, ResultNotStored
from django_sched.text.user_input import quoted
from django_sched.vendors import to_json


class Result(NamedTuple):
    run_id: int
    state: str
    value: Any

    def read(self) -> Any:
        if isinstance(self.value, Marker):
            raise ResultNotStored(self.run_id, self.value)
        return self.value


class Source(NamedTuple):
    """The run that a step fans out over."""

    result: Result
    parts: int | None
    """If it fans out too, how many parts it had."""
    part_results: list[Result]


class BadList(Exception):
    """Says why a step gets no items."""


def begin(step: RunRow, source: Source | None, attempts: list[Any], now: datetime) -> list[RunRow] | Ending:
    """Give the step its number of parts, and return those to run.

    `attempts` are those at the step and at its parts, the earlier first. Say that a step with three items is
    retried after one part failed. Only that part runs again, unless the source has run again since.
    """
    if not source:
        return _bad_list(step, None, _("Its source has no completed run."))
    try:
        items = _items(source)
    except (BadList, ResultNotStored) as error:
        return _bad_list(step, source.result.run_id, str(error))
    earlier = [row for row in attempts if row.part is None and row.attempt < step.attempt]
    is_rerun = step.repeats_parts or (bool(earlier) and earlier[-1].state == State.COMPLETED)
    step.parts, step.used = len(items), step.used or to_json([source.result.run_id])
    inputs, last_attempts = set(json.loads(step.used)), {row.part: row for row in attempts}
    parts = []
    for number, item in enumerate(items):
        last = last_attempts.get(number)
        if not last or _must_repeat(last, inputs, is_rerun=is_rerun):
            parts.append(_part(step, number, item, last.attempt + 1 if last else 1, now))
    return parts


def _bad_list(step: RunRow, source_id: int | None, error: str) -> Ending:
    cause = WaitReason(cause_task_id=step.task.source, cause_run_id=source_id)
    return Ending(step, State.FAILED, Reason.BAD_LIST, error, cause)


def _items(source: Source) -> list[Any]:
    """The source's list. If it fans out too, that is the results of its parts, but for those that skipped."""
    if source.parts is None:
        items = source.result.read()
    elif len(source.part_results) == source.parts:
        items = [part.read() for part in source.part_results if part.state == State.COMPLETED]
    else:
        raise BadList(_("Some of its source's parts have been deleted."))
    if not isinstance(items, list):
        raise BadList(_("Its source returned %s, which is not a list.") % quoted(to_json(items).strip('"')))
    if len(items) > limits.PARTS:
        text = _("Its source returned %(count)d items, and the limit is %(limit)d.")
        raise BadList(text % {"count": len(items), "limit": limits.PARTS})
    return items


def _must_repeat(part: Any, inputs: set[int], *, is_rerun: bool) -> bool:
    if part.state in UNFINISHED:
        return False
    return is_rerun or not _is_done(part) or set(json.loads(part.used or "[]")) != inputs


def _is_done(part: Any) -> bool:
    return bool(part.state == State.COMPLETED or part.reason == Reason.SKIPPED_BY_JOB)


def _part(step: RunRow, number: int, item: Any, attempt: int, now: datetime) -> RunRow:
    return RunRow(
        step.task,
        step.scheduled_for,
        step.trigger,
        due_at=now,
        attempt=attempt,
        is_manual=step.is_manual,
        interval_start=step.interval_start,
        by_hand=step.by_hand,
        ignore_prerequisites=True,
        used=step.used,
        key=f"{step.key}[{number}]",
        own_kwargs=step.own_kwargs,
        own_args=step.own_args,
        priority=step.priority,
        executor=step.executor,
        part=number,
        item=to_json(item),
    )


def gather(step: RunRow, attempts: list[Any]) -> Ending | None:
    """How the step ends, or None while a part has not ended. A part that was deleted has not completed."""
    last_attempts = {row.part: row for row in attempts}
    parts = [last_attempts.get(number) for number in range(step.parts or 0)]
    step.open_parts = sum(part.state in UNFINISHED for part in parts if part)
    if step.open_parts:
        return None
    if not (failed := [part for part in parts if not (part and _is_done(part))]):
        return Ending(step, State.COMPLETED, "", "")
    error = _("%(failed)d of its %(all)d parts did not complete.") % {
        "failed": len(failed),
        "all": len(parts),
    }
    cause = WaitReason(cause_task_id=step.task.id, cause_run_id=failed[0].id if failed[0] else None)
    return Ending(step, State.FAILED, Reason.PART_FAILED, error, cause)
