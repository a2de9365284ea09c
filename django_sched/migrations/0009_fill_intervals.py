"""Gives old runs the start of their intervals, where the stored runs show it for certain.

The others get theirs from the schedule, when it is read.
"""

from collections import Counter, defaultdict
from itertools import pairwise
from typing import Any

from django.apps.registry import Apps
from django.db import migrations
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.models import Max


def fill_intervals(apps: Apps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    runs = apps.get_model("django_sched", "Run")._base_manager.using(schema_editor.connection.alias)
    tasks = apps.get_model("django_sched", "Task")._base_manager.using(schema_editor.connection.alias)
    followers = _followers(apps, schema_editor.connection.alias)
    occurrences = runs.filter(key="", is_manual=False).order_by("scheduled_for", "attempt")
    occurrences = occurrences.only("scheduled_for", "attempt", "trigger", "state", "covers_until")
    for task_id in tasks.exclude(schedule__iregex="^@(after|manual)").values_list("pk", flat=True):
        starts, pipeline = _starts(list(occurrences.filter(task=task_id))), [task_id]
        while starts and pipeline:
            attempts = list(occurrences.filter(task=(current := pipeline.pop())))
            pipeline += followers[current]
            for run in attempts:
                run.interval_start = starts.get(run.scheduled_for)
            runs.bulk_update(
                [run for run in attempts if run.interval_start], ["interval_start"], batch_size=200
            )
    # A completed run whose interval is still unknown may have covered any time before it that has no run.
    periods = apps.get_model("django_sched", "PrunedPeriod")._base_manager.using(
        schema_editor.connection.alias
    )
    unknown = runs.filter(key="", is_manual=False, state="completed", interval_start=None).values_list("task")
    for task_id, latest in list(unknown.annotate(Max("scheduled_for"))):
        periods.filter(task=task_id, end__lt=latest).update(end=latest)


def _followers(apps: Apps, alias: str) -> defaultdict[int, list[int]]:
    """By task, the `@after` tasks whose only prerequisite it is. They have its intervals."""
    edges = apps.get_model("django_sched", "Dependency")._base_manager.using(alias)
    pairs = list(edges.filter(task__schedule__iexact="@after").values_list("task", "prerequisite"))
    sizes, followers = Counter(task_id for task_id, _other in pairs), defaultdict(list)
    for task_id, prerequisite in pairs:
        if sizes[task_id] == 1:
            followers[prerequisite].append(task_id)
    return followers


def _starts(attempts: list[Any]) -> dict[Any, Any]:
    """The scheduler leaves a run for every occurrence, so each of those starts where the one before ended.

    But pruning spares the latest success, the latest run that was not skipped, and unfinished runs. The
    runs that came after one of these may be gone.
    """
    completed = [run for run in attempts if run.state == "completed"]
    unskipped = [run for run in attempts if run.state != "skipped"]
    unfinished = [run for run in attempts if run.state in ("pending", "running")]
    spared = {run.scheduled_for for run in completed[-1:] + unskipped[-1:] + unfinished}
    made = [run for run in attempts if run.attempt == 1 and run.trigger in ("schedule", "catch_up")]
    return {
        run.scheduled_for: end
        for before, run in pairwise(made)
        if before.scheduled_for not in spared
        and (end := before.covers_until or before.scheduled_for) < run.scheduled_for
    }


class Migration(migrations.Migration):
    dependencies = [("django_sched", "0008_remember_pruned_history")]

    operations = [
        migrations.RunPython(fill_intervals, migrations.RunPython.noop, hints={"model_name": "run"})
    ]
