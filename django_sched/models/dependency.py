from typing import Any

from django.db import models
from django.utils.translation import gettext_lazy as _

from django_sched.models.database import PrimaryQuerySet, Readable, writing
from django_sched.models.fields import TextDurationField, one_of
from django_sched.rules.states import Needs, OnFailure


class Dependency(Readable):
    task = models.ForeignKey(
        "django_sched.Task",
        models.CASCADE,
        related_name="dependencies",
        verbose_name=_("task"),
        db_index=False,
    )
    prerequisite = models.ForeignKey(
        "django_sched.Task", models.RESTRICT, related_name="dependents", verbose_name=_("prerequisite")
    )
    delay = TextDurationField(
        _("give up waiting after"),
        null=True,
        blank=True,
        help_text=_("Blank means 1 minute, or no limit for an @after task."),
    )
    on_failure = models.CharField(
        _("if it fails"), max_length=10, **one_of(OnFailure), default=OnFailure.STOP.value
    )
    needs = models.CharField(
        _("needs"), max_length=10, **one_of(Needs), default=Needs.LATEST.value, db_default=Needs.LATEST.value
    )
    for_each = models.BooleanField(_("run once for each item of its result"), default=False, db_default=False)

    objects = PrimaryQuerySet["Dependency"].as_manager()

    class Meta:
        verbose_name = _("prerequisite")
        verbose_name_plural = _("prerequisites")
        base_manager_name = "objects"
        constraints = [models.UniqueConstraint(fields=["task", "prerequisite"], name="sched_edge_unique")]

    def __str__(self) -> str:
        return _("%(task)s after %(prerequisite)s") % {"task": self.task, "prerequisite": self.prerequisite}

    def save(self, **kwargs: Any) -> None:
        """Raises `ValidationError` for a cycle: `graph` checks on `pre_save`, and locks until the commit."""
        with writing(kwargs.get("using")):
            super().save(**kwargs)


EDGE_FIELDS = {field.name: field for field in Dependency._meta.fields[1:] if not field.is_relation}
"""An edge's options. `Wait` has an attribute for each."""
