from collections.abc import Container
from dataclasses import dataclass, field, fields

from django_sched.db.rows import Ending, RunRow, TaskRow
from django_sched.db.tasks import Move


@dataclass
class Decisions:
    """What one step of the planner wants stored. Each task's share can be stored without the others'."""

    moves: list[Move] = field(default_factory=list)
    """Cursors to create or move."""
    new: list[RunRow] = field(default_factory=list)
    """Runs to add."""
    admitted: list[RunRow] = field(default_factory=list)
    """Stored runs that get a `due_at`: their first, or a corrected one."""
    endings: list[Ending] = field(default_factory=list)
    """Runs to end without a job. They may be among the new ones."""
    replaced: list[Ending] = field(default_factory=list)
    """Runs to cancel, if the newer run that is their cause could be added."""
    fanned_out: list[RunRow] = field(default_factory=list)
    """Steps whose parts are among the new runs."""
    unsent: list[RunRow] = field(default_factory=list)
    """Runs to take back from a remote executor."""
    noted: list[RunRow] = field(default_factory=list)
    """Runs that wait for something other than their rows say."""
    deleted: list[int] = field(default_factory=list)
    """Tasks that have gone, and may have left rows behind."""

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def task_ids(self) -> list[int]:
        return list(dict.fromkeys(_task_id(item) for items in vars(self).values() for item in items))

    def only(self, task_ids: Container[int]) -> "Decisions":
        lists = (getattr(self, each.name) for each in fields(self))
        return Decisions(*([item for item in items if _task_id(item) in task_ids] for items in lists))


def _task_id(item: Move | RunRow | Ending | int) -> int:
    if isinstance(item, int):
        return item
    task: TaskRow = item.run.task if isinstance(item, Ending) else item.task
    return task.id
