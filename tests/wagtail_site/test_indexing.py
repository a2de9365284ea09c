"""A site made by `wagtail start`. Wagtail uses the backport's classes, even on Django 6."""

from tests.libraries.conftest import Project

SETTINGS = """
INSTALLED_APPS += ["django_sched"]
TASKS = {"default": {"BACKEND": "django_sched.backend.SchedBackend"}}
"""
START = """
import django
django.setup()
from home.models import HomePage
from wagtail.models import Page
from django_sched.models import Run
from tests.waiting import wait_for

def found():
    return [page.title for page in Page.objects.search("marmalade")]
"""
PUBLISH = """
page = HomePage.objects.get().add_child(instance=HomePage(title="Marmalade", slug="marmalade"))
page.save_revision().publish()
assert Run.objects.filter(state="pending", task__name__contains="search").exists()
assert found() == []
"""
SEARCH = """
wait_for(lambda: not Run.objects.unfinished().exists(), timeout=60)
assert not (errors := list(Run.objects.exclude(state="completed").values_list("error"))), errors
assert found() == ["Marmalade"]
"""


def test_a_published_page_is_found_once_the_scheduler_has_indexed_it(tmp_path):
    (folder := tmp_path / "site").mkdir()
    project = Project(folder)
    for name in ("config.py", "manage.py"):
        (folder / name).unlink()
    del project.env["DJANGO_SETTINGS_MODULE"]
    project.python("-m", "wagtail.bin.wagtail", "start", "cms", ".")
    project.env["DJANGO_SETTINGS_MODULE"] = "cms.settings.dev"
    project.write({"cms/settings/dev.py": SETTINGS})
    project.python("manage.py", "migrate")
    project.python("-c", START + PUBLISH)

    scheduler = project.runscheduler()
    try:
        project.python("-c", START + SEARCH)
    finally:
        scheduler.kill()
        scheduler.wait()
