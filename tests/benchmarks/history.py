"""Stored runs, made by the database itself because a million through the ORM would take minutes."""

from datetime import timedelta

from django.db import connection

from django_sched.models import Run, Task
from django_sched.models.database import utcnow


def seed_history(per_task, age=timedelta(0)):
    """Hourly runs of every task, ending `age` ago. One in twenty has failed."""
    for hours in range(per_task, 0, -1):
        at, duration = utcnow() - age - timedelta(hours=hours), timedelta(seconds=1 + hours % 7)
        values = {"scheduled_for": at, "due_at": at, "started_at": at, "finished_at": at + duration}
        values |= {
            "duration": duration,
            "attempt": 1,
            "trigger": "schedule",
            "output": "Fetched 12 orders.\n",
        }
        fields = [Run._meta.get_field(name) for name in values]
        with connection.cursor() as cursor:
            cursor.execute(
                f"""INSERT INTO {Run._meta.db_table}
                    (task_id, state, reason, {", ".join(map(connection.ops.quote_name, values))})
                SELECT id, CASE (id + {hours}) %% 20 WHEN 0 THEN 'failed' ELSE 'completed' END,
                    CASE (id + {hours}) %% 20 WHEN 0 THEN 'error' ELSE '' END{", %s" * len(values)}
                FROM {Task._meta.db_table}""",
                [field.get_db_prep_value(values[field.name], connection) for field in fields],
            )


def seed_one_offs(task, batches, start, span, state="pending"):
    """One-off runs with keys and locks, spread over `span`. A batch has as many as there are tasks.

    Of those that are not pending, one in twenty has failed.
    """
    example = Run(task=task, trigger="one_off", scheduled_for=start)
    example.join_lane()
    step = span / batches / Task.objects.count() // timedelta(microseconds=1)
    interval = {"postgresql": "{} * INTERVAL '1 microsecond'", "mysql": "INTERVAL {} MICROSECOND"}
    for batch in range(batches):
        first = (start + span * batch / batches).replace(tzinfo=None)
        at = f"TIMESTAMP '{first}' + {interval[connection.vendor].format(f'id * {step}')}"
        values = {
            "task_id": str(task.pk),
            "scheduled_for": at,
            "key": f"CONCAT('customer:', id, ':{first:%j%H%M%S}')",
            "lock": "CONCAT('customer:', id)",
            "attempt": "1",
            "trigger": "'one_off'",
            "own_kwargs": """'{"name": "customer"}'""",
        }
        if state == "pending":
            values |= {"state": "'pending'", "lane": f"'{example.lane}'", "ready_at": at}
        else:
            outcomes = {"state": ("failed", state), "reason": ("error", ""), "error_class": ("OSError", "")}
            values |= dict.fromkeys(["due_at", "started_at", "finished_at"], at)
            values["duration"] = "'0'"
            for name, (bad, good) in outcomes.items():
                values[name] = f"CASE id % 20 WHEN 0 THEN '{bad}' ELSE '{good}' END"
        with connection.cursor() as cursor:
            cursor.execute(
                f"""INSERT INTO {Run._meta.db_table} ({", ".join(map(connection.ops.quote_name, values))})
                SELECT {", ".join(values.values())} FROM {Task._meta.db_table}"""
            )
