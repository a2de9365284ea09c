"""A missing value selects nothing, and a value of the wrong type is not stored as its text."""

import enum
import json
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from django.core.exceptions import ValidationError
from django.utils.translation import gettext_lazy

from django_sched import api, declarations
from django_sched.models import Task
from tests.admin.pages import JOB, add, declare
from tests.commands import sched
from tests.editing.test_declarations import check, code, job  # noqa: F401

pytestmark = pytest.mark.django_db


def states():
    return dict(Task.objects.values_list("name", "enabled"))


@pytest.fixture
def tasks():
    add("None", tags="a")
    add("paused", enabled=False, tags="a")
    return states()


@pytest.mark.parametrize("call", ["remove_all", "resume_all"])
@pytest.mark.parametrize(
    "selector",
    [
        {"tag": None},
        {"tag": ""},
        {"tag": []},
        {"tag": [None]},
        {"group": None},
        {"group": ""},
        {"group": " "},
        {"group": ["psp", "x"]},
        {"tasks": None},
        {"tag": "a", "group": None},
        {"tasks": ["None", "paused"], "tag": None},
    ],
    ids=str,
)
def test_a_missing_value_pauses_and_resumes_nothing(tasks, call, selector):
    with pytest.raises(ValidationError):
        getattr(api, call)(**selector)
    assert states() == tasks


def test_a_missing_value_lists_and_deletes_nothing(tasks):
    with pytest.raises(ValidationError, match="tag"):
        api.list_tasks(tag=None)
    with pytest.raises(ValidationError, match="tag"):
        api.delete(Task.objects.all(), tag=None)
    with pytest.raises(ValidationError, match="None"):
        api.delete(None, tag="a")
    assert states() == tasks


@pytest.mark.parametrize("call", ["get_task", "remove", "run_now"])
def test_none_is_not_the_name_of_a_task(tasks, call):
    with pytest.raises(Task.DoesNotExist):
        getattr(api, call)(None)


def test_none_resets_no_field():
    declare(add("declared"))
    add("declared", retries=3)
    with pytest.raises(ValidationError, match="None"):
        declarations.reset("declared", None)
    assert declarations.reset("declared") == ["retries"]


@pytest.mark.parametrize("command", ["pause", "resume", "delete", "export"])
@pytest.mark.parametrize(
    "words", [[""], ["--tag", ""], ["--group", ""], ["--tag", "a", "--tag", ""]], ids=str
)
def test_an_empty_shell_variable_selects_nothing(tasks, command, words):
    assert sched(command, *words).code
    assert states() == tasks


@pytest.mark.parametrize("field", ["name", "group", "description", "executor", "timezone", "alert_emails"])
@pytest.mark.parametrize("value", [[["psp", "x"]], ("psp", None), {"psp"}, b"psp", True, object()], ids=type)
def test_only_text_is_stored_as_text(field, value):
    with pytest.raises(ValidationError, match="not text") as refusal:
        api.add("@manual", JOB, **{field: value})
    assert list(refusal.value.message_dict) == [field]
    assert not Task.objects.exists()


@pytest.mark.parametrize("fields", [{"priority": 1.5}, {"retries": True}, {"retries": float("inf")}], ids=str)
def test_a_number_is_not_rounded(fields):
    with pytest.raises(ValidationError, match="whole number"):
        add("task", **fields)


class Group(str, enum.Enum):  # noqa: UP042
    PSP = "psp"


@pytest.mark.parametrize(
    ("value", "text"),
    [(42, "42"), (0, "0"), (UUID(int=0), str(UUID(int=0))), (gettext_lazy("psp"), "psp"), (Group.PSP, "psp")],
)
def test_what_has_one_plain_text_is_taken(value, text):
    add(value, group=value, timezone=ZoneInfo("Asia/Tokyo"), priority=2.0)
    stored = Task.objects.values_list("name", "group", "timezone", "priority").get()
    assert stored == (text, text, "Asia/Tokyo", 2)
    assert api.remove_all(group=value) == 1


def test_a_declaration_takes_only_text(check):  # noqa: F811
    problems = check(job("a", '"@daily", group=["psp", "x"]'), 'api.scheduled("@daily", name=["b"])(a)')
    assert [text.partition(":")[0] for _id, text in problems if "not text" in text] == ["group", "name"]


def test_an_import_takes_only_text(tmp_path):
    record = {"name": "task", "schedule": "@manual", "action": JOB, "group": True}
    (file := tmp_path / "tasks.json").write_text(
        json.dumps({"format": "django_sched", "version": 2, "tasks": [record]})
    )
    assert "not text" in sched("import", "json", str(file)).err
