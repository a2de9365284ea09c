"""The list of runs. It never counts them, and pages by position, so every page costs the same."""

from collections.abc import Iterator
from datetime import datetime, time
from typing import Any

from django import forms
from django.contrib import admin
from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.admin.views.main import ChangeList
from django.core.exceptions import ValidationError
from django.db.models import F, Q, QuerySet
from django.db.models.functions import Coalesce
from django.http import HttpRequest
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from django_sched.admin import history
from django_sched.admin.fields import FormFilter
from django_sched.api.reprocessing import unhandled_failures
from django_sched.models import Run, Tag, Task
from django_sched.models.database import utcnow
from django_sched.models.fields import InstantField
from django_sched.rules.states import Reason, State
from django_sched.templatetags.display import brief, local
from django_sched.text.user_input import moment

BEFORE, AFTER = "before", "after"
NEWEST_FIRST = ("-scheduled_for", "-pk")
FEW = 1_000
"""Up to this many runs that match a search are looked up first."""
SORTED = 20_000
"""Up to this many are sorted by the database, rather than met on a walk from the newest run."""


class StateFilter(admin.SimpleListFilter):
    """A cancelled run is stored as failed, but nothing went wrong with it."""

    title = _("state")
    parameter_name = "state__exact"

    def lookups(self, request: HttpRequest, model_admin: Any) -> Any:
        return [*State.choices, (Reason.CANCELLED.value, _("Cancelled"))]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Run]) -> QuerySet[Run]:
        if (state := self.value()) == Reason.CANCELLED:
            return _for_reason(queryset, state)
        if state not in State.values:
            return queryset
        return queryset.filter(history.Equal(F("state"), state)).exclude(reason=Reason.CANCELLED)


class ErrorFilter(admin.SimpleListFilter):
    """One group of the page of failed one-off runs. It has no menu until a link has chosen one."""

    title = _("not retried after")
    parameter_name = "error"

    def lookups(self, request: HttpRequest, model_admin: Any) -> Any:
        return [(error, error)] if (error := chosen_error(request)) else []

    def queryset(self, request: HttpRequest, queryset: QuerySet[Run]) -> QuerySet[Run]:
        return unhandled_failures(queryset, error) if (error := chosen_error(request)) else queryset


def chosen_error(request: HttpRequest) -> str | None:
    return request.GET.get("error", "").replace("\0", "") or None


class ReasonFilter(admin.SimpleListFilter):
    title = _("reason")
    parameter_name = "reason"

    def lookups(self, request: HttpRequest, model_admin: Any) -> Any:
        return Reason.choices

    def queryset(self, request: HttpRequest, queryset: QuerySet[Run]) -> QuerySet[Run]:
        if (reason := self.value()) not in Reason.values:
            return queryset
        return _for_reason(queryset, reason)


def _for_reason(runs: QuerySet[Run], reason: str) -> QuerySet[Run]:
    return runs.filter(reason=reason, reason__gt="")  # SQLite needs its index's own condition


class KindFilter(admin.SimpleListFilter):
    """Parts and runs whose time has not come can be very many, so the list has them only when asked."""

    title = _("show")
    parameter_name = "show"

    def lookups(self, request: HttpRequest, model_admin: Any) -> Any:
        return [("parts", _("With the parts of fan-outs")), ("later", _("Those due later"))]

    def choices(self, changelist: Any) -> Iterator[Any]:
        default, *others = super().choices(changelist)
        yield from [{**default, "display": _("Runs so far")}, *others]

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        if self.value() == "later":
            return queryset.filter(scheduled_for__gt=utcnow())
        return queryset if request.GET.get("q", "").strip() else _usually_shown(request, queryset)


def _usually_shown(request: HttpRequest, runs: Any) -> Any:
    if request.GET.get("show") == "later":
        return runs
    with_parts = request.GET.get("show") == "parts" or request.GET.get("state__exact") == State.RUNNING
    return (runs if with_parts else runs.without_parts()).so_far()


class MomentField(forms.CharField):
    """A day, or a day and a time, in the viewer's zone. A day alone stands for its time `day_at`."""

    def __init__(self, label: Any, day_at: time) -> None:
        super().__init__(label=label, required=False, widget=forms.TextInput({"type": "date"}))
        self.day_at = day_at

    def to_python(self, value: Any) -> Any:
        text = super().to_python(value)
        return moment(text, timezone.get_current_timezone(), day_at=self.day_at) if text else None

    def prepare_value(self, value: Any) -> Any:
        return value and value[:10]


class DateRangeForm(forms.Form):
    since = MomentField(_("First day"), time.min)
    until = MomentField(_("Last day"), time.max)

    def clean(self) -> None:
        since, until = self.cleaned_data.get("since"), self.cleaned_data.get("until")
        if since and until and until < since:
            self.add_error("until", _("The end is before the start."))

    def narrow(self, runs: QuerySet[Run]) -> QuerySet[Run]:
        bounds = {
            "scheduled_for__gte": self.cleaned_data["since"],
            "scheduled_for__lte": self.cleaned_data["until"],
        }
        return runs.filter(**{lookup: at for lookup, at in bounds.items() if at})

    def describe(self) -> str:
        return " → ".join(_day_or_time(self.cleaned_data[name]) for name in self.fields)


def _day_or_time(at: datetime | None) -> str:
    if not at:
        return "…"
    return f"{local(at):%Y-%m-%d}" if local(at).time() in (time.min, time.max) else brief(at)


class DateRangeFilter(FormFilter):
    title = _("dates")
    form_class = DateRangeForm


class ExactTaskForm(forms.Form):
    task = forms.IntegerField(required=False, widget=forms.HiddenInput)
    name = forms.CharField(label=_("Exact name"), required=False, max_length=200)

    def clean(self) -> None:
        given = {"pk": self.cleaned_data.get("task"), "name": self.cleaned_data.get("name")}
        wanted = {field: value for field, value in given.items() if value}
        self.found = Task.objects.only("name").filter(**wanted).first() if wanted else None
        if wanted and not self.found:
            self.add_error("name", _("There is no such task."))

    def narrow(self, runs: QuerySet[Run]) -> QuerySet[Run]:
        return runs.filter(history.of_task(self.found.pk)) if self.found else runs

    def describe(self) -> str:
        return str(self.found or "")


class TaskFilter(FormFilter):
    title = _("task")
    form_class = ExactTaskForm

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        # Failures are few, so here PostgreSQL may know that the task is busy, and walk through those.
        is_failure = chosen_error(request) or request.GET.get(StateFilter.parameter_name) == State.FAILED
        if is_failure and self.form.is_valid() and self.form.found:
            return queryset.filter(task=self.form.found.pk)
        return super().queryset(request, queryset)


class RunChangeList(ChangeList):
    model_admin: Any

    def get_queryset(self, request: HttpRequest, exclude_parameters: Any = None) -> Any:
        # These are not filters: choosing a filter, or searching, starts again from the newest run.
        for name in (BEFORE, AFTER):
            self.params.pop(name, None)
            self.filter_params.pop(name, None)
        return super().get_queryset(request, exclude_parameters)

    def get_ordering(self, request: HttpRequest, queryset: Any) -> Any:
        has_one_state = request.GET.get(StateFilter.parameter_name) in State.values
        return ["-state", *NEWEST_FIRST] if has_one_state else NEWEST_FIRST

    def get_results(self, request: HttpRequest) -> None:
        found, has_newer, has_older = self._page(request)
        tasks = Task.objects.only("name").in_bulk({run.task_id for run in found})
        self.links = self.model_admin.get_links(request)
        self.result_list = [run for run in found if run.task_id in tasks]
        later = _later_attempts(found)
        for run in self.result_list:
            run.task, run.links, run.later = tasks[run.task_id], self.links, later.get(run.pk)
        self.newest_url = self.get_query_string()
        self.newer_url = self.older_url = None
        if has_newer:
            self.newer_url = self.get_query_string({AFTER: _position(found[0])}) if found else self.newest_url
        if has_older:
            self.older_url = self.get_query_string({BEFORE: _position(found[-1])})
        chosen = (spec.form.found for spec in self.filter_specs if isinstance(spec, TaskFilter))
        self.only_task = next(chosen, None)
        self.result_count = self.full_result_count = len(self.result_list)
        self.multi_page = has_newer or has_older

    def _page(self, request: HttpRequest) -> tuple[list[Any], bool, bool]:
        """The runs, and whether there are newer ones and older ones."""
        size = self.list_per_page
        runs = self.queryset.defer(*history.LARGE).select_related(None)
        if AFTER in request.GET:
            at, pk = _read_position(request.GET[AFTER])
            newer = runs.filter(Q(scheduled_for__gt=at) | Q(pk__gt=pk), scheduled_for__gte=at).reverse()
            if len(found := list(newer[: size + 1])) > size:
                return found[size - 1 :: -1], True, True
        elif BEFORE in request.GET:
            at, pk = _read_position(request.GET[BEFORE])
            runs = runs.filter(Q(scheduled_for__lt=at) | Q(pk__lt=pk), scheduled_for__lte=at)
        found = list(runs[: size + 1])
        return found[:size], BEFORE in request.GET, len(found) > size


def _later_attempts(runs: list[Run]) -> dict[int, Run]:
    """For each failed run among these that has been retried, the last attempt."""
    failed = [run for run in runs if run.state == State.FAILED]
    either = Q(pk__in=[])
    for run in failed:
        either |= Q(task=run.task_id, scheduled_for=run.scheduled_for, key=run.key, attempt__gt=run.attempt)
    last = {_identity(run): run for run in history.light().filter(either).order_by("attempt")}
    found = {run: last.get(_identity(run)) for run in failed}
    return {run.pk: later for run, later in found.items() if later and later.attempt > run.attempt}


def _identity(run: Run) -> tuple[int, datetime, str]:
    return run.task_id, run.scheduled_for, run.key


def _position(run: Run) -> str:
    return f"{run.scheduled_for.isoformat()}_{run.pk}"


def _read_position(text: str) -> tuple[datetime | None, int]:
    at, _underscore, pk = text.partition("_")
    try:
        return InstantField().to_python(at), int(pk)
    except (ValidationError, ValueError, OverflowError) as error:
        raise IncorrectLookupParameters(error) from None


def search(request: HttpRequest, runs: QuerySet[Run], text: str) -> QuerySet[Run]:
    """By part of a task's name, its tag, the start of a key, a lock or a run's number.

    In quotes, the text is a task's whole name. `#123` is only a number.
    """
    if not text:
        return runs
    digits = text.removeprefix("#")
    numbered = runs.filter(pk=int(digits)) if digits.isdecimal() and len(digits) < 19 else runs.none()
    if text[0] == "#" and digits.isdecimal():
        return numbered
    is_quoted = text[0] in '"“' and text[-1] in '"”'
    tagged = Q(pk__in=Tag.objects.filter(name=text).values("task"))
    named = Q(name__iexact=text[1:-1]) if is_quoted else Q(name__icontains=text) | tagged
    # With the ids spelled out, the database knows whether few runs match or many, and picks its index.
    tasks = list(Task.objects.filter(named).values_list("pk", flat=True))
    found: QuerySet[Run] = numbered | _usually_shown(request, runs).filter(task__in=tasks)
    of_tasks = Run.objects.filter(task__in=tasks).newest_first().values("task")
    are_many = of_tasks[:SORTED].count() == SORTED
    # These include the runs for a later time, such as a customer's reminder.
    # MySQL uses its index only for `istartswith`, and PostgreSQL only for `startswith`.
    for match in (
        () if is_quoted else (Q(key__startswith=text, key__istartswith=text), Q(lock=text, lock__gt=""))
    ):
        # Given the condition, the database might walk all runs in order to find these few.
        ids = list(Run.objects.filter(match).values_list("pk", flat=True)[: FEW + 1])
        found |= runs.filter(match if len(ids) > FEW else Q(pk__in=ids))
        are_many |= len(ids) > FEW
    if are_many:
        return found.order_by(*NEWEST_FIRST)
    # The same order, but no index has it. So the database cannot walk through a backlog of other runs.
    return found.order_by(Coalesce("scheduled_for", "due_at").desc(), "-pk")
