"""Installed outside the checkout, into a bare virtualenv and an untouched `startproject`."""

import shutil
import sys
from zipfile import ZipFile

import pytest

from tests.conftest import ROOT
from tests.packaging.newcomer import in_terminal, query, run, tracked
from tests.waiting import wait_for

pytestmark = pytest.mark.timeout(400)

JOB = """
def greet(name):
    print(f"Hello, {name}")
"""
ADD_TASK = """
from django_sched import api
api.run_now(api.add("@daily", "mysite.jobs.greet", args=["world"]))
"""
OPEN_ADMIN = """
import re
from django.contrib.auth.models import User
from django.contrib.staticfiles import finders
from django.test import Client

client = Client(HTTP_HOST="localhost")
client.force_login(User.objects.create_superuser("ann"))
for path in ("task/", "task/add/", "task/1/change/", "run/", "run/1/change/", "node/"):
    response = client.get(f"/admin/django_sched/{path}", follow=True)
    assert response.status_code == 200 and response.request["PATH_INFO"] != "/admin/", path
    for name in re.findall(r'"/static/(django_sched/[^"]+)"', response.text):
        assert finders.find(name), name
        print(name)
"""


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    [built] = folder.glob("*.whl")
    return built


def test_the_wheel_holds_the_whole_package_and_nothing_else(wheel):
    with ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}

    assert names >= {*tracked("django_sched"), "django_sched/py.typed"}
    assert {name.split("/")[0] for name in names} == {"django_sched"}
    assert {"templates", "static", "migrations"} <= {name.split("/")[1] for name in names}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_one_line_in_installed_apps_is_enough(source, request, tmp_path):
    python, site = tmp_path / "venv/bin/python", tmp_path / "mysite"
    package = request.getfixturevalue("wheel") if source == "wheel" else f"git+{ROOT.as_uri()}"
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    run(python, "-m", "pip", "install", package, cwd=tmp_path)
    run(python, "-m", "django", "startproject", "mysite", cwd=tmp_path)
    settings = site / "mysite/settings.py"
    settings.write_text(
        settings.read_text().replace("INSTALLED_APPS = [", 'INSTALLED_APPS = ["django_sched",')
    )
    (site / "mysite/jobs.py").write_text(JOB)

    def manage(*arguments):
        return run(python, "manage.py", *arguments, cwd=site)

    manage("migrate")
    assert "No changes detected" in manage("makemigrations", "--check")
    manage("shell", "-c", ADD_TASK)
    with in_terminal(python, "manage.py", "runscheduler", cwd=site, log=tmp_path / "log") as scheduler:
        wait_for(lambda: " completed" in scheduler.output() or scheduler.poll() is not None, timeout=60)
        scheduler.ctrl_c()
        assert scheduler.wait(30) == 0

    runs = query(site / "db.sqlite3", "SELECT state, output FROM django_sched_run WHERE by_hand")
    assert runs == [("completed", "Hello, world\n")]
    assert "mysite.jobs.greet" in manage("sched", "list")
    assert ".css" in manage("shell", "-c", OPEN_ADMIN)


def test_the_strings_can_be_translated(tmp_path):
    app = shutil.copytree(ROOT / "django_sched", tmp_path / "app")
    (app / "locale").mkdir(exist_ok=True)

    output = run(sys.executable, "-P", "-m", "django", "makemessages", "--locale=de", cwd=app)

    assert "warning" not in output
    catalog = (app / "locale/de/LC_MESSAGES/django.po").read_text()
    assert 'msgid "Timed out"' in catalog
    assert "#: templates/" in catalog.replace("#: ./", "#: ")
