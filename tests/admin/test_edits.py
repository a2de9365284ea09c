"""A form writes only what its user changed, whatever others did while it was open."""

from datetime import timedelta
from functools import partial

import pytest

from django_sched import api
from django_sched.models import Declaration, Run, Task
from django_sched.models.database import utcnow
from tests.admin.pages import JOB, add, at_once, declare, staff, url, visit

pytestmark = pytest.mark.django_db

REPORT, UPLOAD = "tests.testapp.jobs.typed.report", "tests.testapp.jobs.typed.upload"
SAVED = "changed successfully"


def delays(task):
    return dict(task.dependencies.values_list("prerequisite__name", "delay"))


def new_row(number, task):
    return {"dependencies-TOTAL_FORMS": number + 1, f"dependencies-{number}-prerequisite": task}


def test_an_old_form_undoes_no_field_no_edge_and_no_pause(admin_client):
    a, b, c = add("a"), add("b"), add("c")
    task = add("task", "@daily", after=[a, b], kwargs={"x": 1})
    form = visit(admin_client, "task_change", task)
    add("task", "@hourly", after=[api.Wait(a, "5m"), c], kwargs={"x": 2})
    api.remove(task)
    assert SAVED in form.press("Save", description="Mine.").words
    task.refresh_from_db()
    assert (task.description, task.schedule, task.enabled, task.kwargs) == (
        "Mine.",
        "@hourly",
        False,
        {"x": 2},
    )
    assert delays(task) == {"a": timedelta(minutes=5), "c": None}


def test_a_conflict_is_shown_once_with_the_typing_kept(admin_client):
    form = visit(admin_client, "task_change", task := add("task", "@daily"))
    add("task", "@hourly", priority=3)
    refused = form.press("Save", schedule="@weekly", description="Mine.")
    assert "Someone else has changed this to “@hourly”" in refused.words
    assert (refused.fields()["schedule"], refused.fields()["description"]) == ("@weekly", "Mine.")
    assert api.get_task(task).description == ""
    refused.press("Save")
    task.refresh_from_db()
    assert (task.schedule, task.description, task.priority) == ("@weekly", "Mine.", 3)


def test_the_same_change_by_both_is_no_conflict(admin_client):
    form = visit(admin_client, "task_change", add("task"))
    add("task", timeout="90s")
    assert SAVED in form.press("Save", timeout="1m30s").words


def test_edges_merge_and_conflict_one_by_one(admin_client):
    a, b, c = add("a"), add("b"), add("c")
    form = visit(admin_client, "task_change", task := add("task", after=[a]))
    add("task", after=[api.Wait(a, "5m"), b])
    refused = form.press("Save", {"dependencies-0-delay": "9m", **new_row(1, c)})
    assert "Someone else has set a to “5m" in refused.words
    assert SAVED in refused.press("Save").words
    assert delays(task) == {"a": timedelta(minutes=9), "b": None, "c": None}


def test_a_prerequisite_that_was_removed_or_deleted_meanwhile(admin_client):
    form = visit(admin_client, "task_change", task := add("task", after=[first := add("first")]))
    add("task", after=[])
    assert "has removed the prerequisite first" in form.press("Save", {"dependencies-0-delay": "9m"}).words
    first.delete()
    assert SAVED in form.press("Save", description="Mine.").words
    assert "That task has been deleted" in form.press("Save", new_row(1, 987654)).words
    assert delays(task) == {}


def test_saving_a_declared_task_untouched_overrides_nothing(admin_client):
    odd = {"description": "One.\n\n  Two.\n", "timeout": "1.5s", "starts_at": "2040-01-01 00:00:00.25"}
    declare(task := api.add("@daily", REPORT, name="task", args=["eu"], kwargs={"title": " a\nb"}, **odd))
    form = visit(admin_client, "task_change", task)
    api.add("@hourly", REPORT, name="task")  # as a deploy would, while the form is open
    Declaration.objects.all().delete()
    declare(api.get_task(task))
    assert SAVED in form.press("Save").words
    assert Declaration.objects.get().overridden_fields() == []


def test_a_line_break_survives_a_one_line_box(admin_client):
    task = add("task", alert_emails="a@example.org\nb@example.org")
    form = visit(admin_client, "task_change", task)
    assert SAVED in form.press("Save", alert_emails=form.fields()["alert_emails"].replace("\n", "")).words
    assert api.get_task(task).alert_emails == "a@example.org\nb@example.org"


def test_a_form_from_before_a_new_secret_key_asks_to_be_checked(admin_client):
    form = visit(admin_client, "task_change", add("task"))
    refused = form.press("Save", _shown="signed:with:another")
    assert "too old" in refused.words
    assert SAVED in refused.press("Save").words


@pytest.mark.django_db(transaction=True)
def test_simultaneous_saves_merge_or_conflict():
    task, other = add("task"), add("other")
    clients = [staff("view_task", "change_task") for _ in range(4)]
    for turn in range(1, 4):
        edits = [{"description": str(turn)}, {"priority": turn}, {"retries": turn}, {"retries": turn + 10}]
        forms = [visit(client, "task_change", task) for client in clients]
        pages = at_once(*(partial(form.press, "Save", edit) for form, edit in zip(forms, edits, strict=True)))
        saved = [SAVED in page.words for page in pages]
        assert saved in ([True, True, True, False], [True, True, False, True])
        task.refresh_from_db()
        assert (task.description, task.priority, task.retries) == (str(turn), turn, turn + 10 * saved[3])
    forms = [visit(client, "task_change", task) for client in clients[:2]]
    at_once(
        *(
            partial(form.press, "Save", new_row(0, each))
            for form, each in zip(forms, [other, add("b")], strict=True)
        )
    )
    assert delays(task) == {"other": None, "b": None}


@pytest.mark.django_db(transaction=True)
def test_a_post_that_is_sent_again_acts_once(admin_client):
    page = visit(admin_client, "task_overview", add("task"))
    first, second = at_once(*[partial(page.press, "Run now")] * 2)
    assert (
        first.address
        == second.address
        == page.press("Run now").address
        == url("run_change", Run.objects.get())
    )
    save = partial(visit(admin_client, "task_add").press, "Save", name="new", action=JOB, schedule="@daily")
    assert not any("already exists" in each.words for each in [*at_once(save, save), save()])
    visit(admin_client, "task_overview", api.get_task("task")).press("Run now")
    assert (Task.objects.count(), Run.objects.count()) == (2, 2)


def test_arguments_are_typed_into_a_field_each(admin_client):
    blank = visit(admin_client, "task_add").press("Save", name="task", action=REPORT, schedule="@daily")
    assert "Blank means 7" in blank.words
    wrong = blank.press("Save", {"argument-days": "many"})
    assert "Enter a whole number" in wrong.words
    assert "missing a required" not in wrong.words
    assert "This field is required" in blank.press("Save").words
    typed = {"region": '"us"', "days": "3", "draft": "true", "title": "42", "shops": "[1, 2]", "note": "a b"}
    blank.press("Save", {f"argument-{name}": value for name, value in typed.items()})
    expected = {"region": "us", "days": 3, "draft": True, "title": "42", "shops": [1, 2], "note": "a b"}
    assert (Task.objects.get().args, Task.objects.get().kwargs) == ([], expected)


def test_changing_one_argument_leaves_the_others_as_they_are_stored(admin_client):
    task = api.add("@daily", REPORT, name="task", args=["eu", 3], kwargs={"title": "x", "draft": "odd"})
    form = visit(admin_client, "task_change", task)
    assert (form.fields()["argument-days"], form.fields()["argument-draft"]) == ("3", '"odd"')
    api.add("@daily", REPORT, name="task", args=["us", 4])
    refused = form.press("Save", {"argument-days": "5", "argument-title": ""})
    assert "Someone else has changed this to “4”" in refused.words
    refused.press("Save")
    task.refresh_from_db()
    assert (task.args, task.kwargs) == (["us", 5], {"draft": "odd"})


@pytest.mark.parametrize(
    ("name", "stored", "typed", "expected"),
    [
        ("shops", {}, "[]", {"shops": []}),
        ("shops", {"shops": []}, "", {}),
        ("shops", {"shops": []}, "[ ]", {"shops": []}),
        ("note", {"note": []}, "{}", {"note": {}}),
        ("note", {}, "null", {"note": None}),
    ],
)
def test_an_empty_argument_is_not_a_blank_field(admin_client, name, stored, typed, expected):
    task = api.add("@daily", REPORT, args=["eu"], kwargs=stored)
    visit(admin_client, "task_change", task).press("Save", {f"argument-{name}": typed})
    assert api.get_task(task).kwargs == expected


def test_after_a_conflict_an_argument_can_be_set_back_and_others_still_conflict(admin_client):
    task = api.add("@daily", REPORT, name="task", args=["eu"], kwargs={"days": 1})
    form = visit(admin_client, "task_change", task)
    api.add("@daily", REPORT, name="task", kwargs={"days": 2, "title": "theirs"})
    first = form.press("Save", {"argument-days": "3"})
    second = first.press("Save", {"argument-days": "1", "argument-title": "mine"})
    assert "changed this to “theirs”" in second.words
    second.press("Save")
    assert api.get_task(task).kwargs == {"days": 1, "title": "mine"}


def test_a_viewer_gets_no_link_to_a_calendar_that_is_closed_to_them():
    task = add("task", "@daily", calendar=(calendar := api.add_calendar("office")))
    assert (
        url("calendar_change", calendar) not in visit(staff("view_task"), "task_change", task).links.values()
    )
    assert "office" in visit(staff("view_task", "view_calendar"), "task_change", task).links


def test_a_runs_page_drops_terminal_colours(admin_client):
    red = "\x1b[31mred\x1b[0m alert"
    run = add("task").runs.create(
        scheduled_for=utcnow(), state="failed", reason="error", output=red, error=f"{red}\n{red}"
    )
    assert visit(admin_client, "run_change", run).words.count("red alert") == 3


def test_a_command_gets_fields_from_its_parser(admin_client, settings):
    settings.SCHED = {"ALLOWED_ACTIONS": ["manage:check"]}
    form = visit(admin_client, "task_change", task := api.add("@daily", "manage:check", args=["auth"]))
    typed = {"argument-args": '["auth", "admin"]', "argument-deploy": "true", "argument-fail_level": '"INFO"'}
    form.press("Save", typed)
    task.refresh_from_db()
    assert (task.args, task.kwargs) == (["auth", "admin"], {"deploy": True, "fail_level": "INFO"})


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ('{"a": 1,}', "Remove the comma"),
        ('{"ok": True}', 'not True, False and None. Did you mean {"ok": true}?'),
        ("{'a': 1}", "straight double quotes"),
        ("{“a”: 1}", "straight double quotes"),
        ('{"a": 1\n"b": 2}', "(line 2, column 1). Expecting ','"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=lambda text: text[:12],
)
def test_broken_json_is_told_its_own_fault(admin_client, typed, cause):
    refused = visit(admin_client, "task_change", add("task")).press("Save", kwargs=typed)
    assert cause in refused.words
    assert refused.fields()["kwargs"].replace("\r", "") == typed


def test_secrets_are_masked_for_those_who_may_only_view(admin_client):
    options = {
        "api_key": "hunter2",
        "more": ["--token", "hunter2", "--pass=hunter2", "x://me:hunter2@db/?key=hunter2"],
    }
    declare(
        task := api.add(
            "@daily", UPLOAD, name="task", args=["example", "hunter2"], kwargs={"options": options}
        )
    )
    api.add("@daily", UPLOAD, name="task", args=["other", "hunter22"], kwargs={})
    viewer = staff("view_task", "view_run", "run_task")
    pages = [url("task_changelist"), url("task_overview", task), url("task_change", task)]
    for page in pages:
        assert "hunter2" in admin_client.get(page).text
        assert "hunter2" not in (text := viewer.get(page).text)
        assert "example" in text
        assert "_shown" not in text
    assert viewer.get(url("task_arguments"), {"task": task.pk, "action": UPLOAD}).status_code == 403


def test_saving_warns_of_what_would_surprise(admin_client, settings):
    settings.SCHED = {"GROUP_LIMITS": {"reports": 1}}
    form = visit(admin_client, "task_change", add("task", after=[add("first", enabled=False)]))
    saved = form.press("Save", group="reprots").words
    assert 'Did you mean "reports"?' in saved
    assert "prerequisites are paused: first" in saved
