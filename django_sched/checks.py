"""System checks. None of them opens a database connection."""

from typing import Any

from django.apps import apps
from django.conf import settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import connections, router
from django.utils.translation import gettext as _

from django_sched import conf
from django_sched.declarations import find
from django_sched.models.validation import group_warning
from django_sched.remote import load_backend
from django_sched.services import channels
from django_sched.vendors import vendor_of


@checks.register("django_sched")
def check_settings(**kwargs: Any) -> list[checks.CheckMessage]:
    _values, problems = conf.read(getattr(settings, "SCHED", {}))
    return [checks.Error(problem, id="django_sched.E001") for problem in problems]


@checks.register("django_sched")
def check_sqlite(**kwargs: Any) -> list[checks.CheckMessage]:
    alias = router.db_for_write(apps.get_model("django_sched", "Task"))
    if not (lines := vendor_of(connections[alias]).missing_options()):
        return []
    return [
        checks.Warning(
            _('While the scheduler writes to SQLite, the site can fail with "database is locked".'),
            hint=_('Add to DATABASES["%s"]["OPTIONS"]:') % alias + "".join(f"\n\t\t{line}" for line in lines),
            id="django_sched.W001",
        )
    ]


@checks.register("django_sched")
def check_executors(**kwargs: Any) -> list[checks.CheckMessage]:
    values, _problems = conf.read(getattr(settings, "SCHED", {}))
    errors: list[checks.CheckMessage] = []
    for name, entry in values.remote_executors.items():
        try:
            load_backend(name, entry)
        except ImproperlyConfigured as error:
            errors.append(checks.Error(str(error), id="django_sched.E020"))
    return errors


@checks.register("django_sched")
def check_alert_urls(**kwargs: Any) -> list[checks.CheckMessage]:
    values, _problems = conf.read(getattr(settings, "SCHED", {}))
    errors: list[checks.CheckMessage] = []
    for url in channels.urls(values.alert_urls):
        try:
            url.check()
        except channels.NotSent as error:
            errors.append(checks.Error(f"{url.name}: {error}", id="django_sched.E050"))
    return errors


@checks.register("django_sched")
def check_declarations(**kwargs: Any) -> list[checks.CheckMessage]:
    try:
        conf.get()
    except ImproperlyConfigured:  # another check says why
        return []
    found = find()
    messages: list[checks.CheckMessage] = [
        checks.Error(text, obj=name, id="django_sched.E010")
        for name, text in dict.fromkeys(found.invalid + found.stray)
    ]
    hint = _("Its jobs cannot run. The tasks that it declared are left as they are.")
    messages += [checks.Warning(text, hint, id="django_sched.W010") for text in found.unimportable.values()]
    declared = {*found.tasks, *dict(found.invalid)}
    messages += [
        checks.Warning(
            _("It waits for %r, which is not declared in code.") % prerequisite,
            hint=_("It is only stored if a task of that name exists, and only runs while that is enabled."),
            obj=name,
            id="django_sched.W011",
        )
        for name, task in found.tasks.items()
        for prerequisite in task.after
        if prerequisite not in declared
    ]
    messages += [
        checks.Warning(text, obj=name, id="django_sched.W012")
        for name, task in found.tasks.items()
        if (text := group_warning(task.values["group"]))
    ]
    return messages
