"""Declaring subcommands, and reading what is typed after them."""

import getpass
import heapq
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import copy
from difflib import get_close_matches

from django.core.exceptions import ValidationError
from django.db.models import QuerySet
from django.utils.translation import gettext as _

from django_sched import api
from django_sched.actions.tasks import result_lookup
from django_sched.cli.console import Console
from django_sched.editing.writer import find_tasks
from django_sched.models import Run, Tag, Task
from django_sched.models.fields import StorageCheck
from django_sched.models.task import TaskQuerySet
from django_sched.text.user_input import quoted

Handler = Callable[[Console, Namespace], None]

ID_DIGITS = 18


class Subcommands:
    def __init__(self, parser: ArgumentParser) -> None:
        self._common = [action for action in parser._actions if action.dest not in ("help", "version")]
        self._parsers = parser.add_subparsers(title=_("subcommands"), metavar="SUBCOMMAND", required=True)

    def add(self, name: str, handler: Handler, summary: str) -> ArgumentParser:
        parser = self._parsers.add_parser(name, help=summary, description=summary)
        parser.set_defaults(handler=handler)
        parser.add_argument("--json", action="store_true", help=_("Print one JSON value."))
        for action in map(copy, self._common):  # so that --settings and the like may come last
            action.default = action.help = SUPPRESS
            parser._add_action(action)
        return parser


def user() -> str:
    """Who is shown as having started or cancelled a run."""
    with suppress(KeyError, OSError):  # a container's user may have no name
        return f"{getpass.getuser()} (sched)"
    return "sched"


def _id(text: str) -> int | None:
    digits = text.removeprefix("#")
    return int(digits) if digits.isdecimal() and len(digits) <= ID_DIGITS else None


def find_task(typed: str) -> Task:
    """The task with this name or, failing that, this id."""
    name = typed.strip()
    found = find_tasks([name, _id(name)])
    if task := found.get(name) or found.get(_id(name)):
        return task
    names = Task.objects.values_list("name", flat=True)
    raise ValidationError(_("There is no task %s.") % quoted(name) + _suggestion(name, names))


def add_filters(parser: ArgumentParser) -> None:
    parser.add_argument("--group", help=_("Only the tasks of this group."))
    parser.add_argument("--tag", action="append", help=_("Only the tasks with this tag. It can be repeated."))


def filtered(options: Namespace) -> QuerySet[Task]:
    """The tasks that --group and --tag leave. A group or tag that no task has is a mistake."""
    tasks = Task.objects.all() if options.group is None else _in_group(options.group)
    for tag in options.tag or ():
        if not Task.objects.tagged(tag).exists():
            tags = Tag.objects.values_list("name", flat=True).distinct()
            raise ValidationError(_("No task has the tag %s.") % quoted(tag) + _suggestion(tag, tags))
        tasks = tasks.tagged(tag)
    return tasks


def _in_group(typed: str) -> TaskQuerySet:
    group = typed.strip()
    tasks = Task.objects.none() if StorageCheck().problem(group) else Task.objects.filter(group=group)
    if group and tasks.exists():
        return tasks
    groups = Task.objects.exclude(group="").values_list("group", flat=True).distinct()
    raise ValidationError(_("No task is in the group %s.") % quoted(group) + _suggestion(group, groups))


def _suggestion(typed: str, names: Iterable[str]) -> str:
    typed = typed.lower()[:200]
    by_lower = {name.lower(): name for name in names}
    near = get_close_matches(typed, by_lower) or heapq.nsmallest(
        3, (name for name in by_lower if typed in name), key=len
    )
    return " " + _("Did you mean %s?") % ", ".join(quoted(by_lower[name]) for name in near) if near else ""


def find_run(typed: str) -> Run:
    text = typed.strip()
    if (pk := _id(text)) is None and not result_lookup(text):
        raise ValidationError(_("%s is not a run's id. `sched runs` lists them.") % quoted(typed))
    try:
        return api.get_run(text if pk is None else pk)
    except Run.DoesNotExist as error:
        raise ValidationError(str(error)) from None


def count(number: int, option: str, most: int) -> int:
    if not 1 <= number <= most:
        raise ValidationError(_("%(option)s is from 1 to %(most)d.") % {"option": option, "most": most})
    return number
