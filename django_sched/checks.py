"""System checks. None of them opens a database connection."""

import json
import re
from typing import Any

from django.apps import apps
from django.conf import settings
from django.core import checks
from django.db import connections, router
from django.utils.translation import gettext as _

from django_sched import conf

_SETS_WAL = re.compile(r"journal_mode\s*[=(]\s*['\"]?wal\b", re.IGNORECASE)


@checks.register("django_sched")
def check_settings(**kwargs: Any) -> list[checks.CheckMessage]:
    _values, problems = conf.read(getattr(settings, "SCHED", {}))
    return [checks.Error(problem, id="django_sched.E001") for problem in problems]


@checks.register("django_sched")
def check_sqlite(**kwargs: Any) -> list[checks.CheckMessage]:
    alias = router.db_for_write(apps.get_model("django_sched", "Task"))
    connection: Any = connections[alias]
    if connection.vendor != "sqlite" or connection.is_in_memory_db():
        return []
    lines = missing_sqlite_options(connection.settings_dict["OPTIONS"])
    if not lines:
        return []
    return [
        checks.Warning(
            _('While the scheduler writes to SQLite, the site can fail with "database is locked".'),
            hint=_('Add to DATABASES["%s"]["OPTIONS"]:') % alias + "".join(f"\n\t\t{line}" for line in lines),
            id="django_sched.W001",
        )
    ]


def missing_sqlite_options(options: dict[str, Any]) -> list[str]:
    lines = []
    if str(options.get("transaction_mode")).upper() not in ("IMMEDIATE", "EXCLUSIVE"):
        lines.append('"transaction_mode": "IMMEDIATE",')
    if not _SETS_WAL.search(commands := options.get("init_command") or ""):
        lines.append('"init_command": ' + json.dumps(f"PRAGMA journal_mode=WAL;{commands}") + ",")
    return lines
