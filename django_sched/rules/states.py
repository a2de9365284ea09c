"""The words stored on tasks and runs. Importable without models, so pure code can use them."""

from django.db.models import TextChoices
from django.utils.translation import gettext_lazy as _


class State(TextChoices):
    PENDING = "pending", _("Pending")
    RUNNING = "running", _("Running")
    COMPLETED = "completed", _("Completed")
    FAILED = "failed", _("Failed")
    SKIPPED = "skipped", _("Skipped")


class Reason(TextChoices):
    ERROR = "error", _("Raised an error")
    TIMEOUT = "timeout", _("Timed out")
    CRASHED = "crashed", _("Crashed")
    INTERRUPTED = "interrupted", _("Interrupted by a shutdown")
    LOST = "lost", _("Lost with its scheduler")
    CANCELLED = "cancelled", _("Cancelled")
    BAD_ACTION = "bad_action", _("Bad action")
    PREREQUISITE_FAILED = "prerequisite_failed", _("A prerequisite failed")
    PREREQUISITE_MISSING = "prerequisite_missing", _("A prerequisite is missing")
    WAIT_TIMEOUT = "wait_timeout", _("Gave up waiting")
    OVERLAP = "overlap", _("An earlier run had not ended")
    MISSED = "missed", _("Missed")
    DISABLED = "disabled", _("Paused")
    PREREQUISITE_SKIPPED = "prerequisite_skipped", _("A prerequisite was skipped")
    SKIPPED_BY_JOB = "skipped_by_job", _("Skipped by its job")
    NOTHING_FAILED = "nothing_failed", _("Nothing had failed")
    SNOOZE_LIMIT = "snooze_limit", _("Snoozed too often")
    BAD_LIST = "bad_list", _("Its source gave no usable list")
    PART_FAILED = "part_failed", _("A part failed")


class Trigger(TextChoices):
    """What made the occurrence. Later attempts keep it."""

    SCHEDULE = "schedule", _("Schedule")
    CATCH_UP = "catch_up", _("Catch-up")
    AFTER = "after", _("Prerequisites")
    MANUAL = "manual", _("Manual")
    BACKFILL = "backfill", _("Backfill")
    ONE_OFF = "one_off", _("One-off")


class WaitingFor(TextChoices):
    """What holds a pending run back."""

    TURN = "turn", _("An earlier run of its task")
    TIME = "time", _("Its start time")
    PREREQUISITE = "prerequisite", _("A prerequisite")
    GROUP = "group", _("Room in its group")
    PARTS = "parts", _("Its parts")
    LOCK = "lock", _("Its lock")
    RATE = "rate", _("Its group's rate limit")


class Overlap(TextChoices):
    SKIP = "skip", _("Skip the new run")
    QUEUE = "queue", _("Let one run wait its turn")
    ALLOW = "allow", _("Run both at once")
    REPLACE = "replace", _("Cancel the earlier run")


class CatchUp(TextChoices):
    LATEST = "latest", _("Run the latest")
    SKIP = "skip", _("Skip them")
    ALL = "all", _("Run them all, oldest first")


class OnFailure(TextChoices):
    STOP = "stop", _("fail this task too")
    SKIP = "skip", _("run anyway")
    ONLY = "only", _("run only then")


class Needs(TextChoices):
    LATEST = "latest", _("its latest run")
    ALL = "all", _("all its runs since this task's previous one")


SNOOZED = "snoozed"
"""The reason in a job's outcome when it is to be called again. It is never stored."""

UNFINISHED = (State.PENDING, State.RUNNING)
NEVER_RAN = (Reason.OVERLAP, Reason.MISSED, Reason.DISABLED)
RETRYABLE = (Reason.ERROR, Reason.TIMEOUT, Reason.CRASHED, Reason.INTERRUPTED, Reason.LOST)
CAUSED_BY_PREREQUISITE = (Reason.PREREQUISITE_FAILED, Reason.PREREQUISITE_MISSING, Reason.WAIT_TIMEOUT)
