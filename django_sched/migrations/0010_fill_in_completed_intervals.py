from collections import defaultdict
from datetime import datetime
from itertools import pairwise
from typing import Any

from django.apps.registry import Apps
from django.db import migrations
from django.db.backends.base.schema import BaseDatabaseSchemaEditor


def fill_in_intervals(apps: Apps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    """Give completed runs their intervals, or a backfill under a new schedule would repeat their time."""
    connection, model = schema_editor.connection, apps.get_model("django_sched", "Run")
    runs = model._base_manager.using(connection.alias).filter(key="", is_manual=False)
    completed = runs.filter(state="completed", interval_start=None)
    prepare = model._meta.get_field("interval_start").get_db_prep_value
    update = f"UPDATE {model._meta.db_table} SET interval_start = %s WHERE id = %s"
    for leader, task_ids in _by_leader(apps, connection.alias).items():
        starts = _starts(runs.filter(task=leader))
        for task_id in task_ids if starts else ():
            times = completed.filter(task=task_id).values_list("pk", "scheduled_for")
            if rows := [(prepare(starts[at], connection), pk) for pk, at in times if at in starts]:
                with connection.cursor() as cursor:
                    cursor.executemany(update, rows)


def _starts(runs: Any) -> dict[datetime, datetime]:
    """For each fire time of one task, the one before it. A scheduler leaves none without a run."""
    made = runs.filter(attempt=1, trigger__in=["schedule", "catch_up"]).order_by("scheduled_for")
    times = list(made.values_list("scheduled_for", "covers_until"))
    return {at: until or before for (before, until), (at, _) in pairwise(times)}


def _by_leader(apps: Apps, alias: str) -> dict[int, list[int]]:
    """The tasks, by the one whose fire times they have. An `@after` task has its only prerequisite's."""
    tasks, edges = (
        apps.get_model("django_sched", name)._base_manager.using(alias) for name in ("Task", "Dependency")
    )
    prerequisites, groups = defaultdict(list), defaultdict(list)
    for task_id, other in edges.filter(task__schedule__iexact="@after").values_list("task", "prerequisite"):
        prerequisites[task_id].append(other)
    for task_id in tasks.values_list("pk", flat=True):
        leader, seen = task_id, set()
        while len(prerequisites[leader]) == 1 and leader not in seen:
            seen.add(leader)
            [leader] = prerequisites[leader]
        groups[leader].append(task_id)
    return groups


class Migration(migrations.Migration):
    dependencies = [("django_sched", "0009_fill_intervals")]

    operations = [
        migrations.RunPython(fill_in_intervals, migrations.RunPython.noop, hints={"model_name": "run"})
    ]
