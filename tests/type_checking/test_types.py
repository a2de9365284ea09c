"""mypy and pyright, run as a user would: they flag mistakes, and accept the manual's own examples."""

import json
import os
import re
import subprocess
import sys
from textwrap import dedent
from typing import get_args, get_type_hints

import pytest

from django_sched import api, models
from django_sched.editing.scheduled import Options
from django_sched.models.dependency import EDGE_FIELDS
from django_sched.models.task import FIELDS
from tests.conftest import ROOT
from tests.site.test_docs import FENCE, PAGES

JOBS = """
from datetime import timedelta
from zoneinfo import ZoneInfo

from django_sched import api
from django_sched.models import Task


@api.scheduled("0 2 * * *", retries=3, overlap="queue", timeout=timedelta(hours=1), timezone=ZoneInfo("UTC"))
def extract(region: str = "eu") -> int:
    if run := api.current_run():
        start, end = run.interval
        print(start and end - start)
    return 1


@api.scheduled("@after", after=[api.Wait(extract, on_failure="skip"), "other"])
def load() -> None:
    api.current_run().interval  # mistake


task = api.add("@daily", extract, name="extract", tags=["a"], kwargs={"region": "us"})
print(task.runs.filter(state="failed").count(), [run.task.name for run in task.runs.all()])
print(task.dependencies.count(), task.declaration.overridden_fields(), Task.objects.tagged("a").count())

api.add("@daily", extract, retires=3)  # mistake
api.add("@daily", extract, overlap="qeue")  # mistake
api.add("@daily", extract, group=["psp", "x"])  # mistake
api.scheduled("@daily", retires=3)  # mistake
api.scheduled("@daily", catch_up="al")  # mistake
api.Wait("extract", on_failure="contnue")  # mistake
api.remove_all(tag=None)  # mistake
api.run_soon("extract")  # mistake
extract(region=1)  # mistake
task.rnus  # mistake
"""


def examples_of(page):
    """A page's examples as one module, each on the line that it has in the page."""
    text, code = page.read_text(), ""
    for block in FENCE.finditer(text):
        if block["language"] == "python" and not block["not_run"]:
            code += "\n" * (text.count("\n", 0, block.start("code")) - code.count("\n")) + dedent(
                block["code"]
            )
    return code


@pytest.fixture
def project(tmp_path):
    (tmp_path / "jobs.py").write_text(JOBS)
    for page in PAGES:
        (tmp_path / f"page_{re.sub(r'[^a-z]', '_', page.stem.lower())}.py").write_text(examples_of(page))
    return tmp_path


def output_of(project, *command, **env):
    done = subprocess.run(
        [sys.executable, "-m", *command], cwd=project, env=os.environ | env, capture_output=True, text=True
    )
    assert done.returncode == 1, done.stdout + done.stderr
    return done.stdout


def mypy(project):
    # A page is a story, in which a name is often used again for something else.
    options = ["--check-untyped-defs", "--allow-redefinition", "--disable-error-code=no-redef"]
    options += ["--follow-imports=silent", "--ignore-missing-imports", "--output=json"]
    output = output_of(
        project, "mypy", *options, ".", MYPYPATH=f"{ROOT}{os.pathsep}{ROOT / 'example_project'}"
    )
    found = (json.loads(line) for line in output.splitlines() if line.startswith("{"))
    return [(each["file"], each["line"], each["message"]) for each in found if each["severity"] == "error"]


def pyright(project):
    settings = {"extraPaths": [str(ROOT), str(ROOT / "example_project")], "reportRedeclaration": False}
    (project / "pyrightconfig.json").write_text(json.dumps(settings))
    options = ["--outputjson", "--pythonpath", sys.executable]
    output = output_of(project, "pyright", *options, PYRIGHT_PYTHON_IGNORE_WARNINGS="1")  # asks for no update
    return [
        (os.path.basename(each["file"]), each["range"]["start"]["line"] + 1, each["message"])
        for each in json.loads(output)["generalDiagnostics"]
        if each["severity"] == "error"
    ]


@pytest.mark.parametrize("checker", [mypy, pyright])
def test_each_mistake_is_flagged_and_nothing_else(project, checker):
    mistakes = {("jobs.py", n) for n, line in enumerate(JOBS.split("\n"), 1) if line.endswith("# mistake")}

    errors = checker(project)

    assert not (wrong := [error for error in errors if error[:2] not in mistakes]), "\n".join(map(str, wrong))
    assert {error[:2] for error in errors} == mistakes


def test_the_types_have_every_field_and_every_choice():
    names = {"Task": models.Task, "Calendar": models.Calendar}
    hints = get_type_hints(Options, localns=names) | get_type_hints(api.Wait, localns=names)

    assert Options.__optional_keys__ == FIELDS.keys() - {"schedule", "action"} | {"after", "for_each"}
    for name, field in (FIELDS | EDGE_FIELDS).items():
        if field.choices:
            assert set(get_args(hints[name])) == dict(field.choices).keys()
