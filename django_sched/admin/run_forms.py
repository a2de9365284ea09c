"""The forms that start runs: with other arguments, as a backfill, and as a retry."""

from typing import Any

from django import forms
from django.core.exceptions import ValidationError
from django.utils.translation import gettext, gettext_lazy
from django.utils.translation import gettext_lazy as _

from django_sched import api
from django_sched.admin import graph
from django_sched.admin.arguments import ArgumentsForm
from django_sched.admin.base import digest
from django_sched.admin.fields import JSONField
from django_sched.models import Run, Task


class RunNowForm(forms.Form):
    """Keyword arguments for one run, to be laid over the task's."""

    kwargs = JSONField(
        label=_("Others, as JSON"),
        required=False,
        widget=forms.Textarea({"class": "sched-code", "rows": 2}),
        help_text=_('Keyword arguments that have no field of their own, such as {"region": "eu"}.'),
    )
    ignore_prerequisites = forms.BooleanField(label=_("Without prerequisites"), required=False)

    def __init__(self, task: Task, data: Any) -> None:
        super().__init__(data)
        dependents = Task.objects.filter(dependencies__prerequisite=task, enabled=True)
        self.followers = Task.objects.filter(pk__in=graph.followers(dependents)).only("name").order_by("name")
        if not task.dependencies.exists():
            del self.fields["ignore_prerequisites"]
        self.arguments = ArgumentsForm(
            task.action, task.args, task.kwargs, data, takes_item=task.for_each is not None
        )
        for each in self.arguments.parameters:
            if not each.keyword or each in self.arguments.positional[: len(task.args)]:
                field = self.arguments.fields[each.name]
                field.disabled, field.help_text = (
                    True,
                    gettext("Passed by position, so one run cannot change it."),
                )

    def clean(self) -> None:
        kwargs = self.cleaned_data.get("kwargs")
        if not isinstance(kwargs, dict | None):
            self.add_error("kwargs", gettext('Use a JSON object, such as {"region": "eu"}.'))
        elif "kwargs" in self.cleaned_data:
            self.cleaned_data["kwargs"] = (kwargs or {}) | self.arguments.overrides() or None
        if self.arguments.errors:
            raise ValidationError(gettext("Check the arguments."))


class PlanForm(forms.Form):
    """Shows the runs that it would make, and makes them only when asked for those very runs."""

    def dry_run(self) -> Any:
        raise NotImplementedError

    def clean(self) -> None:
        if self.errors:
            return
        try:
            self.plan = self.dry_run()
        except ValidationError as error:
            raise ValidationError(error.messages) from None
        planned = sorted((run.scheduled_for, run.task_id, run.key, run.attempt) for run in self.plan)
        self.times = [at for at, *_rest in planned[:1] + planned[-1:]]
        self.tasks = (
            Task.objects.filter(pk__in={run.task_id for run in self.plan}).only("name").order_by("name")
        )
        self.jobs = self.plan.count_jobs()
        self.token = digest(self.cleaned_data, planned, self.jobs)

    def is_confirmed(self) -> bool:
        return self.is_valid() and self.data.get("counted") == self.token


def _option(label: Any, help_text: Any, initial: bool = False) -> forms.BooleanField:
    return forms.BooleanField(label=label, help_text=help_text, required=False, initial=initial)


class BackfillForm(PlanForm):
    start = forms.DateField(label=_("First day"), widget=forms.DateInput({"type": "date"}, "%Y-%m-%d"))
    end = forms.DateField(label=_("Last day"), widget=forms.DateInput({"type": "date"}, "%Y-%m-%d"))
    downstream = _option(_("Downstream"), _("Also run the @after tasks that follow it."), initial=True)
    upstream = _option(_("Upstream"), _("Also make the runs of its prerequisites that are missing."))
    rerun = _option(_("Rerun"), _("Also repeat runs that have completed."))

    def __init__(self, task: Task, data: Any) -> None:
        super().__init__(data)
        self.task = task

    def dry_run(self) -> Any:
        return api.backfill(self.task, **self.cleaned_data, dry_run=True)


class RetryForm(PlanForm):
    downstream = _option(_("Downstream"), _("Also retry the runs that failed because of this one."))
    upstream = _option(
        _("Upstream"), _("Also make the runs of its prerequisites that failed or are missing.")
    )
    rerun = _option(_("Rerun"), _("Repeat completed runs too: this one, and those downstream or upstream."))

    def __init__(self, run: Run, data: Any) -> None:
        super().__init__(data)
        self.run = run

    def dry_run(self) -> Any:
        if self.run.covers > 1:
            return self.backfill(dry_run=True)
        return api.plan_retry(self.run, **self.cleaned_data)

    def backfill(self, **options: Any) -> Any:
        """A skipped stretch stands for several occurrences, and a retry would run only the first."""
        first, last = self.run.scheduled_for, self.run.covers_until or self.run.scheduled_for
        return api.backfill(self.run.task, first, last, **self.cleaned_data, **options)


class WakeForm(forms.Form):
    value = JSONField(
        label=gettext_lazy("Value"),
        help_text=gettext_lazy(
            'What the job is told, if anything. It is JSON, such as true, false or "yes".'
        ),
        required=False,
    )
