"""These tests start their own database servers, whatever DATABASE_URL says. Pick one with `-k mariadb`."""

import ctypes
import sys
from contextlib import ExitStack

import environ
import pytest
from django.core.management import call_command
from django.db import connections

from django_sched.api import one_offs
from django_sched.models.database import alias
from tests.faults.site import Site
from tests.servers import SERVERS, MariaDB, PostgreSQL

PR_SET_CHILD_SUBREAPER = 36


class Latin1(PostgreSQL):
    encoding = ("--locale=C", "--encoding=LATIN1")


class Utf8mb3(MariaDB):
    charset = "utf8mb3"


KINDS = {
    **SERVERS,
    "postgresql-latin1": Latin1,
    "mariadb-utf8mb3": Utf8mb3,
    "mariadb-small-packets": lambda: MariaDB("--max-allowed-packet=64K"),
}


def on(*databases):
    return pytest.mark.parametrize("site", databases, indirect=True)


on_servers = on("postgresql", "mariadb")
everywhere = on("sqlite", "postgresql", "mariadb", "mysql")


@pytest.fixture(scope="session")
def servers():
    """Each is started when a test first needs it."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # adopt orphans, so that they can be found
    sys.setswitchinterval(0.0005)  # the proxies are threads here, and must not wait 5 ms for each message
    started = {}
    with ExitStack() as stack:
        yield lambda name: started.get(name) or started.setdefault(name, stack.enter_context(KINDS[name]()))


@pytest.fixture
def site(request, servers, tmp_path, django_db_blocker):
    """While the test lasts, this process's models use the site's database too."""
    server = None if request.param == "sqlite" else servers(request.param)
    url = server.url if server else f"sqlite:///{tmp_path}/db.sqlite3"
    name, site = alias(), Site(url, server, tmp_path)
    usual = connections[name], connections.settings[name]
    config = environ.Env.db_url_config(url)
    connections.settings[name] = connections.configure_settings({"default": config})["default"]
    del connections[name]
    one_offs._targets.clear()  # they were read from another database
    with django_db_blocker.unblock():
        try:
            if server:
                server.start()
            call_command("migrate", database=name, verbosity=0)
            call_command("flush", database=name, verbosity=0, interactive=False)
            yield site
        finally:
            connections[name].close()
            connections[name], connections.settings[name] = usual
            for process in site.schedulers[-4:]:
                print(process.pid, process.log[-2_000:])
            site.close()
