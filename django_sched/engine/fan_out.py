"""Gives a step of a fan-out its parts, and ends it when they have all ended."""

import json
from datetime import datetime
from typing import Any

from django.utils.translation import gettext as _

from django_sched import limits
from django_sched.db import Store
from django_sched.db.sql import to_json
from django_sched.engine.recorder import Decisions
from django_sched.models import Run
from django_sched.rules.rows import Ending, RunRow, WaitReason
from django_sched.rules.states import UNFINISHED, Reason, State
from django_sched.text.results import ResultNotStored
from django_sched.text.user_input import quoted


class BadList(Exception):
    """Says why a step gets no items."""


def advance(store: Store, step: RunRow, decisions: Decisions, now: datetime) -> None:
    attempts = store.runs.of_step(step)
    parts = {row.part: row for row in attempts if row.part is not None}
    if step.parts is not None:
        if ending := _gather(step, [parts.get(number) for number in range(step.parts)]):
            decisions.endings.append(ending)
        return
    source = store.runs.source_of(step)
    try:
        items = _items(source)
    except (BadList, ResultNotStored) as error:
        cause = WaitReason(cause_task_id=step.task.source, cause_run_id=source.pk if source else None)
        decisions.endings.append(Ending(step, State.FAILED, Reason.BAD_LIST, str(error), cause))
        return
    assert source
    earlier = [row for row in attempts if row.part is None and row.attempt < step.attempt]
    is_rerun = step.repeats_parts or (bool(earlier) and earlier[-1].state == State.COMPLETED)
    step.parts, step.used = len(items), step.used or to_json([source.pk])
    decisions.fanned_out.append(step)
    inputs = set(json.loads(step.used))
    for number, item in enumerate(items):
        last = parts.get(number)
        if not last or _must_repeat(last, inputs, is_rerun=is_rerun):
            decisions.new.append(_part(step, number, item, last.attempt + 1 if last else 1, now))


def _items(source: Run | None) -> list[Any]:
    """The source's list. If it fans out too, that is the results of its parts, but for those that skipped."""
    if not source:
        raise BadList(_("Its source has no completed run."))
    if source.parts is None:
        items = source.result
    elif len(parts := source.part_runs().only("state", "result")) == source.parts:
        items = [part.result for part in parts if part.state == State.COMPLETED]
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
        part=number,
        item=to_json(item),
    )


def _gather(step: RunRow, parts: list[Any]) -> Ending | None:
    """How the step ends, or None while a part has not ended. A part that was deleted is None."""
    if any(part and part.state in UNFINISHED for part in parts):
        return None
    if not (failed := [part for part in parts if not (part and _is_done(part))]):
        return Ending(step, State.COMPLETED, "", "")
    error = _("%(failed)d of its %(all)d parts did not complete.") % {
        "failed": len(failed),
        "all": len(parts),
    }
    cause = WaitReason(cause_task_id=step.task.id, cause_run_id=failed[0].id if failed[0] else None)
    return Ending(step, State.FAILED, Reason.PART_FAILED, error, cause)
