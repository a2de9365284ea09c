"""check, health, hold, release and test-alert."""

from argparse import Namespace
from collections import defaultdict

from django.conf import settings
from django.core.exceptions import ValidationError
from django.core.management.base import CommandError
from django.db.models import Q, prefetch_related_objects
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from django_sched import api, health, schedules
from django_sched.cli.arguments import Subcommands, find_task, user
from django_sched.cli.console import Console, Exit
from django_sched.declarations import Locked, find, rehearsed
from django_sched.editing.checking import faults
from django_sched.models import Alert, Calendar, Dependency, Hold, Node, Run, SetAside, Task
from django_sched.models.cursor import forecast
from django_sched.models.database import batched, read, utcnow
from django_sched.models.validation import group_warning
from django_sched.rules.states import UNFINISHED
from django_sched.services import outbox
from django_sched.services.channels import channels


def declare(subcommands: Subcommands) -> None:
    parser = subcommands.add("check", check, _("Check that every enabled task could still run."))
    parser.add_argument("--all", action="store_true", help=_("Paused and finished tasks too."))
    subcommands.add("health", report_health, _("Check that a scheduler leads and nothing is overdue."))
    parser = subcommands.add("hold", hold, _("Start no job and send no alert until `release`."))
    parser.add_argument("--cause", default="", metavar="TEXT", help=_("Why, for others to read."))
    subcommands.add("release", release, _("End the hold."))
    parser = subcommands.add("test-alert", test_alert, _("Send a test to ADMINS and to each of ALERT_URLS."))
    parser.add_argument("task", nargs="?", help=_("Send it only to where this task's alerts go."))


def check(console: Console, options: Namespace) -> None:
    with rehearsed(find()) as refusals:
        tasks = read(
            (Task.objects.all() if options.all else Task.objects.filter(enabled=True)).order_by("pk")
        )
        edges = read(Dependency.objects.all())
        prefetch_related_objects([task for task in tasks if task.calendar_id], "calendar")
    if not options.all:
        finished = _finished(tasks)
        tasks = [task for task in tasks if task.pk not in finished]
    edges_of = defaultdict(list)
    for edge in edges:
        edges_of[edge.task_id].append(edge)
    for warning in filter(None, map(group_warning, sorted({task.group for task in tasks}))):
        console.remark(warning)
    for calendar in Calendar.objects.order_by("name"):
        for warning in calendar.warnings(utcnow().date()):
            console.remark(_("Calendar %(name)s: %(warning)s") % {"name": calendar.name, "warning": warning})
    problems = []
    for name, cause in refusals.items():
        if isinstance(cause, Locked):
            console.remark(
                _("The declaration of %(name)s was not checked: %(cause)s") % {"name": name, "cause": cause}
            )
        else:
            problems.append({"task": name, "field": "declaration", "problem": cause})
    found = {task.pk: faults(task, edges_of[task.pk]) for task in console.progress(_("Checking"), tasks)}
    for edge in edges:
        if edge.task_id in found and (cause := _edge_fault(edge)):
            found[edge.task_id]["after"] = cause
    for task_id, cause in SetAside.objects.values_list("task", "cause"):
        if task_id in found:
            found[task_id]["set aside"] = cause
    problems += [
        {"task": task.name, "field": field, "problem": problem}
        for task in tasks
        for field, problem in found[task.pk].items()
    ]
    console.answer({"ok": not problems, "checked": len(tasks), "problems": problems})
    console.say(*("{task}: {field}: {problem}".format_map(problem) for problem in problems))
    if broken := len({problem["task"] for problem in problems}):
        message = ngettext("%d task is broken.", "%d tasks are broken.", broken) % broken
        raise CommandError(message, returncode=Exit.FAILED)
    size = len(tasks)
    console.say(ngettext("Checked %d task: no problems.", "Checked %d tasks: no problems.", size) % size)


def _finished(tasks: list[Task]) -> set[int]:
    """The ids of the @at tasks whose time has passed, and that have no run to come."""
    positions = forecast([task for task in tasks if schedules.kind_of(task.schedule) == "at"])
    over = {pk for pk, position in positions.items() if not (position.fires_at or position.problem)}
    unfinished = Run.objects.filter(state__in=UNFINISHED).values_list("task", flat=True).distinct()
    return over - {pk for ids in batched(over) for pk in unfinished.filter(task__in=ids)}


def _edge_fault(edge: Dependency) -> str:
    try:
        edge.clean_fields(exclude=["task", "prerequisite"])
    except ValidationError as error:
        return " ".join(error.messages)
    return " ".join(edge.unreadable.values())


def report_health(console: Console, options: Namespace) -> None:
    report = health.check()
    console.answer(report.as_dict())
    console.say(*report.problems)
    if not report.ok:
        raise CommandError(_("Not healthy."), returncode=Exit.FAILED)
    console.say(_("Healthy."))


def hold(console: Console, options: Namespace) -> None:
    held = api.hold(by=user(), cause=options.cause)
    console.answer({"hold": held.as_dict()})
    console.say(held.describe())


def release(console: Console, options: Namespace) -> None:
    ended = api.release(by=user())
    console.answer({"released": ended.as_dict() if ended else None})
    if not ended:
        console.say(_("Scheduling was not on hold."))
    elif ended.is_copy:
        console.say(_("Released. This copy of a database now runs its tasks as this site's own."))
    else:
        console.say(_("Released."))
    warn_if_held(console)


def scheduler_is_alive(owner: str = "") -> bool:
    return Node.objects.alive().filter(Q(remote=False, stopping=False) | Q(pk=owner)).exists()


def no_scheduler() -> str:
    return _("No scheduler is alive, and nothing runs until `manage.py runscheduler` is started.")


def warn_if_held(console: Console) -> None:
    if hold := Hold.objects.first():
        console.remark(hold.describe())


def warn_if_unattended(console: Console) -> None:
    if not scheduler_is_alive():
        console.remark(no_scheduler())
    warn_if_held(console)


def test_alert(console: Console, options: Namespace) -> None:
    if options.task:
        task = find_task(options.task)
        chosen = [each for each in channels() if each.addressed(Task.objects.filter(pk=task.pk)).exists()]
    else:
        task = Task(name=_("test"))
        chosen = [each for each in channels() if settings.ADMINS or each.key != Alert.MAIL]
    if not chosen:
        raise CommandError(
            _('Nobody would be told. Set ADMINS or SCHED["ALERT_URLS"].'), returncode=Exit.FAILED
        )
    alert = Alert(task=task, ongoing=None, text=_("%s sent this with `sched test-alert`.") % user())
    errors = {each.name: outbox.send(each, [alert]) for each in chosen}
    console.answer({name: error and repr(error) for name, error in errors.items()})
    console.say(*(f"{name}: {repr(error) if error else _('sent')}" for name, error in errors.items()))
    if any(errors.values()):
        raise CommandError(_("Not all were sent."), returncode=Exit.FAILED)
