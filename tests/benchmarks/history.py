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
