"""`./example_project/demo` in a fresh copy of the repository."""

import re
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from urllib.parse import urlencode, urljoin
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

import psutil
import pytest

from tests.conftest import ROOT
from tests.packaging.newcomer import ENV, in_terminal, query, tracked
from tests.waiting import wait_for

pytestmark = pytest.mark.timeout(400)

ENDED = """SELECT name, state, reason FROM django_sched_run JOIN django_sched_task task ON task.id = task_id
    WHERE finished_at IS NOT NULL"""


@pytest.fixture
def clone(tmp_path):
    folder = tmp_path / "my projects #1"
    for name in tracked():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    return folder


@contextmanager
def demo(clone, **env):
    """Gives the URL and the password. Afterwards, Ctrl-C twice must end every process."""
    with in_terminal("./example_project/demo", cwd=clone, log=clone.parent / "log", **env) as process:
        wait_for(lambda: " ready" in process.output() or process.poll() is not None, timeout=300)
        yield re.search(r"Admin: +(\S+).*Password: (\S+)", process.output(), re.DOTALL).groups()
        children = psutil.Process(process.pid).children(recursive=True)
        process.ctrl_c()
        wait_for(lambda: "Stopping" in process.output() or process.poll() is not None)
        if "waiting for 0" not in process.output():
            process.ctrl_c()
        assert process.wait(30) == 0
        wait_for(lambda: not any(map(is_alive, children)))


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def log_in(url, password):
    """Returns the page at `url`, having fetched its style sheets."""
    browser = build_opener(ProxyHandler({}), HTTPCookieProcessor())
    with browser.open(url) as form:
        token = re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', form.read().decode())[1]
    fields = {"username": "demo", "password": password, "csrfmiddlewaretoken": token}
    with browser.open(form.url, urlencode(fields).encode()) as response:
        page = response.read().decode()
    for sheet in re.findall(r'href="(/static/[^"]+)"', page):
        browser.open(urljoin(url, sheet)).close()
    return page


def order(url):
    """Order a product. Returns a function that fetches the page which follows."""
    browser = build_opener(ProxyHandler({}), HTTPCookieProcessor())
    with browser.open(urljoin(url, "/order/")) as form:
        token = re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', form.read().decode())[1]
    fields = {"product": 1, "quantity": 2, "region": "eu", "csrfmiddlewaretoken": token}
    with browser.open(form.url, urlencode(fields).encode()) as response:
        return lambda: browser.open(response.url).read().decode()


def test_the_demo_sets_itself_up_runs_jobs_and_can_be_run_again(clone, tmp_path):
    database = clone / "example_project/db.sqlite3"
    expected = {
        ("load", "completed", ""),
        ("sum reorders", "completed", ""),
        ("plan reviews", "completed", ""),
        ("sync supplier", "failed", "timeout"),
        ("print labels", "failed", "error"),
    }
    with demo(clone) as (url, password):
        assert url.startswith("http://127.0.0.1:")
        assert "reserve stock" in log_in(url, password)
        receipt = order(url)
        wait_for(lambda: "Sent a receipt for 2 x Assam tea." in receipt(), timeout=60)
        wait_for(lambda: expected <= set(query(database, ENDED)), timeout=60)
        wait_for(lambda: query(database, "SELECT 1 FROM django_sched_run WHERE snoozes > 0"))
    assert query(database, "SELECT 1 FROM django_sched_run WHERE key LIKE 'order %'")
    assert query(database, "SELECT 1 FROM shop_dailysales WHERE revenue > 0")
    tasks = query(database, "SELECT * FROM django_sched_task")

    with ExitStack() as stack:
        with suppress(OSError):  # then it is taken already
            stack.enter_context(socket.create_server(("127.0.0.1", 8000)))
        elsewhere = tmp_path / "another project.sqlite3"
        url, new_password = stack.enter_context(demo(clone, DATABASE_URL=f"sqlite:///{elsewhere}"))
        assert ":8000/" not in url
        assert new_password != password
        assert "reserve stock" in log_in(url, new_password)
    assert query(database, "SELECT * FROM django_sched_task") == tasks
    assert not elsewhere.exists()


def test_an_old_python_is_named_as_the_cause(clone, tmp_path):
    old = tmp_path / "python3"
    old.write_text('#!/bin/sh\n[ "$1" = --version ] && echo Python 3.9.2\n')
    old.chmod(0o755)

    done = subprocess.run(
        clone / "example_project/demo", env=ENV | {"PYTHON": old}, capture_output=True, text=True
    )

    assert done.returncode == 1
    assert re.search(r"needs Python 3\.11 or later.*Python 3\.9\.2", done.stderr)
