"""`--wait`: following an occurrence through its attempts."""

import json
import math
import time
from contextlib import suppress
from datetime import timedelta
from os.path import commonprefix

from django.db import connections, reset_queries
from django.db.models import Q
from django.db.utils import InterfaceError, OperationalError
from django.utils.translation import gettext as _

from django_sched import conf
from django_sched.cli.console import Console
from django_sched.models import Hold, Node, Run
from django_sched.models.database import alias
from django_sched.rules.states import State
from django_sched.text.durations import describe_duration, format_duration
from django_sched.text.results import result_text

POLL_SECONDS = 0.2
LEASES_TO_WAIT = 3
"""How long to wait with no scheduler, or no database: a deploy may be under way."""
LANDMARK_LENGTH = 2_000


def _scheduler_is_alive(owner: str = "") -> bool:
    return Node.objects.alive().filter(Q(remote=False, stopping=False) | Q(pk=owner)).exists()


def _no_scheduler() -> str:
    return _("No scheduler is alive, and nothing runs until `manage.py runscheduler` is started.")


def warn_if_held(console: Console) -> None:
    if hold := Hold.objects.first():
        console.remark(hold.describe())


def warn_if_unattended(console: Console) -> None:
    if not _scheduler_is_alive():
        console.remark(_no_scheduler())
    warn_if_held(console)


def json_text(value: object) -> str:
    return "" if value is None else json.dumps(value, ensure_ascii=False)


def outcome(run: Run) -> str:
    values = {"id": run.pk, "state": run.state, "reason": run.reason}
    if run.state != State.COMPLETED:
        return _("Run %(id)d %(state)s (%(reason)s).") % values
    text = _("Run %(id)d completed in %(time)s.") % (
        values | {"time": describe_duration(run.duration or timedelta())}
    )
    return (
        text if run.stored_result is None else text + " " + _("Result: %s") % result_text(run.stored_result)
    )


def unseen(shown: str, output: str) -> str:
    """What is new in a job's output. Past its limit, the stored text loses its middle."""
    if output.startswith(shown):
        return output[len(shown) :]
    same = len(commonprefix([shown, output]))  # noqa: RUF071
    landmark = shown[-LANDMARK_LENGTH:]
    found = output.rfind(landmark, same)
    return output[same:] if found < 0 else output[found + len(landmark) :]


class _Follower:
    def __init__(self, console: Console, run: Run) -> None:
        self.console, self.run = console, run
        self._shown = ""

    def catch_up(self) -> None:
        # One query, and a retry is written with its failure: an ended attempt with none after it is the last.
        attempts = self.run.attempts().filter(attempt__gte=self.run.attempt)
        if not attempts:  # asked for by task and time, because a fail-over can give its id to another run
            raise Run.DoesNotExist(_("Run %d has been deleted.") % self.run.pk)
        for run in attempts:
            if run.pk != self.run.pk:
                self.console.remark(outcome(self.run) + " " + _("Attempt %d follows.") % run.attempt)
                self._shown = ""
            self.run = run
            self._show()

    def _show(self) -> None:
        run = self.run
        output = run.output if run.has_ended else run.output.rstrip("\ufffd")  # it may be half a character
        self.console.stream(unseen(self._shown, output))
        self._shown = output
        if run.has_ended:
            self.console.stream("\n" if output and not output.endswith("\n") else "")
            self.console.stream(run.error and run.error.rstrip() + "\n")


def follow(console: Console, run: Run, timeout: timedelta | None) -> tuple[Run, str]:
    """The last attempt and, if it has not ended, why the wait did."""
    follower, longest_wait = _Follower(console, run), LEASES_TO_WAIT * conf.get().lease
    deadline = math.inf if timeout is None else time.monotonic() + timeout.total_seconds()
    trouble_since = None
    with suppress(OperationalError, InterfaceError):  # the loop reports an outage, and waits for its end
        warn_if_held(console)
    while True:
        try:
            follower.catch_up()
            if follower.run.has_ended:
                return follower.run, ""
            trouble = "" if _scheduler_is_alive(follower.run.owner) else _no_scheduler()
        except (OperationalError, InterfaceError) as error:
            connections[alias()].close()
            trouble = _("The database failed: %s") % str(error).strip()
        now = time.monotonic()
        if not trouble:
            trouble_since = None
        elif trouble_since is None:
            trouble_since = now
            console.remark(trouble + " " + _("Waiting up to %s.") % format_duration(longest_wait))
        elif now - trouble_since > longest_wait.total_seconds():
            return follower.run, trouble
        if now >= deadline:
            return follower.run, _("The time to wait is up.")
        reset_queries()
        time.sleep(POLL_SECONDS)
