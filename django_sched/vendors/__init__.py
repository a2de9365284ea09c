"""All that differs between the databases, in one class for each."""

from typing import Any

from django_sched.vendors.base import Vendor
from django_sched.vendors.mysql import MySQL
from django_sched.vendors.postgresql import PostgreSQL
from django_sched.vendors.sqlite import SQLite

_CLASSES: dict[str, type[Vendor]] = {"mysql": MySQL, "postgresql": PostgreSQL, "sqlite": SQLite}


def vendor_of(connection: Any) -> Vendor:
    """Jobs may also use databases that cannot hold the app's tables. Those get the base class."""
    return _CLASSES.get(connection.vendor, Vendor)(connection)
