"""check and health."""

from argparse import Namespace
from collections import defaultdict

from django.core.exceptions import ValidationError
from django.core.management.base import CommandError
from django.db.models import prefetch_related_objects
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from django_sched import health, schedules
from django_sched.cli.arguments import Subcommands
from django_sched.cli.console import Console, Exit
from django_sched.declarations import Locked, find, rehearsed
from django_sched.editing.checking import faults
from django_sched.models import Calendar, Dependency, Run, SetAside, Task
from django_sched.models.cursor import forecast
from django_sched.models.database import batched, read, utcnow
from django_sched.models.validation import group_warning
from django_sched.rules.states import UNFINISHED


def declare(subcommands: Subcommands) -> None:
    parser = subcommands.add("check", check, _("Check that every enabled task could still run."))
    parser.add_argument("--all", action="store_true", help=_("Paused and finished tasks too."))
    subcommands.add("health", report_health, _("Check that a scheduler leads and nothing is overdue."))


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
