"""Every query that the engine makes.

The frequent ones are written by hand, because building an ORM query takes longer than running a quick job.
"""

from django_sched.db.lease import LeaseStore
from django_sched.db.runs import RunStore
from django_sched.db.sql import Sql, Stale, WriteBatch
from django_sched.db.tasks import TaskStore

__all__ = ["Stale", "Store", "WriteBatch"]


class Store:
    """Belongs to the thread that made it, like the Django connection inside. `owner` names this process."""

    def __init__(self, owner: str = "") -> None:
        self.sql = Sql()
        self.tasks = TaskStore(self.sql)
        self.runs = RunStore(self.sql, owner)
        self.lease = LeaseStore(self.sql, owner)
