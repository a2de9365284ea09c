"""A form saves what is on the screen, and only if nobody has changed the task since it was drawn."""

import re
from datetime import timedelta
from functools import partial
from html import unescape

import pytest
from django.utils.html import strip_tags

from django_sched import api, declarations, testing
from django_sched.admin import graph
from django_sched.models import Declaration, Run, Task
from tests.admin.pages import JOB, add, at_once, declare, finished, staff, url, visit

pytestmark = pytest.mark.django_db

REPORT, UPLOAD = "tests.testapp.jobs.typed.report", "tests.testapp.jobs.typed.upload"
SAVED = "changed successfully"


def delays(task):
    return dict(task.dependencies.values_list("prerequisite__name", "delay"))


def new_row(number, task):
    return {"dependencies-TOTAL_FORMS": number + 1, f"dependencies-{number}-prerequisite": task}


def changes(page):
    """The lines of the two lists that a conflict shows."""
    lists = page.response.text.partition('id="sched-conflict"')[2].partition("</div>")[0]
    return [
        [" ".join(unescape(strip_tags(line)).split()) for line in re.findall("<li>(.*?)</li>", half)]
        for half in lists.partition("Your changes")[::2]
    ]


def test_an_old_form_stores_nothing_and_comes_back_with_both_sides_changes(admin_client):
    a, b, c = add("a"), add("b"), add("c")
    task = add("task", "@daily", after=[a, b], kwargs={"x": 1}, calendar=api.add_calendar("office"))
    form = visit(admin_client, "task_change", task)
    add("task", "@hourly", after=[api.Wait(a, "5m"), c], kwargs={"x": 2}, calendar=None, overlap="queue")
    api.remove(task)

    refused = form.press("Save", description="Mine.", starts_at_0="2040-01-01", starts_at_1="09:00")

    assert "Nothing was saved" in refused.words
    assert api.get_task(task).description == ""
    theirs, own = changes(refused)
    labels = dict(Task._meta.get_field("overlap").choices)
    assert [line for line in theirs if not line.startswith("Calendar: office → ")] == [
        'Keyword arguments: {"x": 1} → {"x": 2}',
        "Schedule: @daily → @hourly",
        "Enabled: Yes → No",
        f"If an earlier run has not ended: {labels['skip']} → {labels['queue']}",
        "Prerequisites: a; b → a (give up waiting after: 5m); c",
    ]
    assert len(theirs) == 6
    assert own == ["Description: (blank) → Mine.", "Starts at: (blank) → 2040-01-01 09:00"]
    assert SAVED in refused.press("Save").words
    task.refresh_from_db()
    assert (task.description, task.schedule, task.kwargs) == ("Mine.", "@hourly", {"x": 2})
    assert (task.enabled, task.calendar, task.starts_at.year) == (False, None, 2040)
    assert delays(task) == {"a": timedelta(minutes=5), "c": None}


def test_typing_is_kept_through_two_conflicts_even_if_it_is_not_valid(admin_client):
    a, b = add("a"), add("b")
    form = visit(admin_client, "task_change", task := add("task", "@daily", after=[a]))
    add("task", "@hourly", priority=3)
    typed = {"schedule": "@weekly", "timeout": "soon", "kwargs": "{", "dependencies-0-delay": "later"}
    first = form.press("Save", typed)
    add("task", "@hourly", after=[a, b])
    second = first.press("Save")
    assert {name: second.fields()[name] for name in typed} == typed
    assert changes(second)[0] == ["Prerequisites: a → a; b"]
    second.press("Save", {"dependencies-0-delay": "9m"}, timeout="1m", kwargs="")
    task.refresh_from_db()
    assert (task.schedule, task.timeout.seconds, task.priority) == ("@weekly", 60, 3)
    assert delays(task) == {"a": timedelta(minutes=9), "b": None}


def test_an_argument_typed_as_json_survives_a_conflict(admin_client):
    task = api.add("@daily", REPORT, name="task", args=["eu"], kwargs={"days": 20})
    form = visit(admin_client, "task_change", task)
    visit(admin_client, "task_change", task).press("Save", {"argument-days": "5"})
    refused = form.press("Save", kwargs='{"days": 30}')
    assert refused.fields()["argument-days"] == "30"
    refused.press("Save")
    assert api.get_task(task).kwargs == {"days": 30}


def test_an_argument_can_be_set_to_the_other_persons_value_after_a_conflict(admin_client):
    task = api.add("@daily", REPORT, name="task", args=["eu"], kwargs={"days": 20})
    form = visit(admin_client, "task_change", task)
    api.add("@daily", REPORT, name="task", kwargs={"days": 5})
    form.press("Save", kwargs='{"days": 30}').press("Save", {"argument-days": "5"})
    assert api.get_task(task).kwargs == {"days": 5}


def test_an_argument_that_is_changed_in_both_places_is_refused(admin_client):
    form = visit(admin_client, "task_change", api.add("@daily", REPORT, args=["eu"], kwargs={"days": 1}))
    assert "Keep one of the two" in form.press("Save", {"argument-days": "2"}, kwargs='{"days": 3}').words
    assert SAVED in form.press("Save", {"argument-days": "3"}, kwargs='{"days": 3}').words


def test_a_prerequisite_that_both_added_is_kept(admin_client):
    form = visit(admin_client, "task_change", task := add("task"))
    add("task", after=[api.Wait(first := add("first"), "2h", "skip")])
    refused = form.press("Save", new_row(0, first))
    assert "first (give up waiting after: 2h, if it fails: " in changes(refused)[0][0]
    refused.press("Save", {"dependencies-0-on_failure": "skip"})
    assert task.dependencies.values_list("prerequisite", "on_failure").get() == (first.pk, "skip")


def test_a_form_can_be_saved_after_someone_changed_the_action(admin_client):
    form = visit(admin_client, "task_change", task := api.add("@daily", REPORT, name="task", args=["eu"]))
    api.add("@daily", UPLOAD, name="task", args=["host", "word"])
    refused = form.press("Save", description="Mine.")
    assert refused.fields()["argument-host"] == '"host"'
    assert SAVED in refused.press("Save").words
    task.refresh_from_db()
    assert (task.action, task.args, task.description) == (UPLOAD, ["host", "word"], "Mine.")


def test_a_prerequisite_that_was_removed_or_deleted_meanwhile(admin_client):
    form = visit(admin_client, "task_change", task := add("task", after=[first := add("first")]))
    add("task", after=[])
    assert changes(form.press("Save"))[0] == ["Prerequisites: first → (none)"]
    first.delete()
    refused = form.press("Save", description="Mine.")
    assert "That task has been deleted" in refused.press("Save", new_row(0, 987654)).words
    assert SAVED in refused.press("Save").words
    assert delays(task) == {}


def test_a_calendar_that_has_changed_is_not_overwritten(admin_client):
    form = visit(admin_client, "calendar_change", api.add_calendar("office"))
    calendar = api.add_calendar("office", weekdays="mon-sat")
    refused = form.press("Save", closed="2030-12-24")
    assert [len(lines) for lines in changes(refused)] == [1, 1]
    refused.press("Save")
    calendar.refresh_from_db()
    assert (calendar.weekdays, calendar.closed) == ("mon-sat", "2030-12-24")


@pytest.mark.parametrize(
    ("row", "cause"),
    [({"delay": "0s"}, "above zero"), ({"prerequisite": "", "on_failure": "skip"}, "Choose a task")],
)
def test_no_option_of_a_prerequisite_is_dropped(admin_client, row, cause):
    form = visit(admin_client, "task_change", add("task"))
    typed = new_row(0, add("first")) | {f"dependencies-0-{name}": value for name, value in row.items()}
    assert cause in form.press("Save", typed).words


@pytest.mark.parametrize("name", ["days", "title", "shops", "note"])
def test_a_stored_null_is_shown_and_kept(admin_client, name):
    task = api.add("@daily", REPORT, args=["eu"], kwargs={name: None})
    form = visit(admin_client, "task_change", task)
    assert form.fields()[f"argument-{name}"] == "null"
    form.press("Save", {"argument-draft": "true"})
    assert api.get_task(task).kwargs == {name: None, "draft": True}


@pytest.mark.parametrize("pasted", ["a\u200b b", "\ufeffa b", "a\u00a0b", "a\u200d b\u200e"])
def test_a_pasted_name_makes_no_lookalike(admin_client, pasted):
    add("a b")
    form = visit(admin_client, "task_add")
    assert "already exists" in form.press("Save", name=pasted, action=JOB, schedule="@daily").words


def test_a_name_keeps_the_joiners_that_it_needs_and_those_that_were_stored(admin_client):
    name = "\U0001f469\u200d\U0001f4bb"
    visit(admin_client, "task_add").press("Save", name=name, action=JOB, schedule="@daily")
    visit(admin_client, "task_change", add("old\u200b")).press("Save", priority=1)
    assert dict(Task.objects.values_list("name", "priority")) == {name: 0, "old\u200b": 1}


@pytest.mark.parametrize("field", ["schedule", "after", "action"])
def test_a_reset_stores_nothing_that_the_form_would_refuse(admin_client, field):
    first = add("first")
    code = {"schedule": "@after", "after": [first]} if field == "schedule" else {"schedule": "@daily"}
    here = (
        {"schedule": "@after", "after": [first]} if field == "after" else {"schedule": "@daily", "after": []}
    )
    declare(task := api.add(action=REPORT, name="task", args=["eu"], **code))
    api.add(action=JOB, name="task", args=[], **here)
    before = Declaration.objects.get().overridden_fields()

    label = "prerequisites" if field == "after" else field
    assert "Nothing was reset" in visit(admin_client, "task_overview", task).press(f"Reset {label}").words

    assert Declaration.objects.get().overridden_fields() == before
    assert declarations.reset(task) == before


def test_saving_a_declared_task_untouched_overrides_nothing(admin_client):
    odd = {"description": "One.\n\n  Two.\n", "timeout": "1.5s", "starts_at": "2040-01-01 00:00:00.25"}
    declare(task := api.add("@daily", REPORT, name="task", args=["eu"], kwargs={"title": " a\nb"}, **odd))
    form = visit(admin_client, "task_change", task)
    api.add("@hourly", REPORT, name="task")  # as a deploy would, while the form is open
    Declaration.objects.all().delete()
    declare(api.get_task(task))
    assert SAVED in form.press("Save").press("Save").words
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
def test_of_simultaneous_saves_one_is_stored_and_no_edit_is_lost():
    task, others = add("task"), [add("a"), add("b")]
    edits = [{"description": "x"}, {"priority": 1}, *(new_row(0, other) for other in others)]
    forms = [visit(staff("view_task", "change_task"), "task_change", task) for _ in edits]
    saves = [partial(form.press, "Save", edit) for form, edit in zip(forms, edits, strict=True)]
    while saves:
        refused = [page for page in at_once(*saves) if SAVED not in page.words]
        assert len(refused) == len(saves) - 1
        saves = [partial(page.press, "Save") for page in refused]
    task.refresh_from_db()
    assert (task.description, task.priority, delays(task)) == ("x", 1, {"a": None, "b": None})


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


def test_a_manual_task_may_leave_a_required_argument_to_its_runs(admin_client):
    blank = visit(admin_client, "task_add").press("Save", name="task", action=REPORT, schedule="@daily")
    blank.press("Save", {"argument-days": "3"}, schedule="@manual")
    page = visit(admin_client, "task_run_with", Task.objects.get(kwargs={"days": 3}))
    assert "missing a required argument: 'region'" in page.press("Run with these").words
    assert not Run.objects.exists()
    page.press("Run with these", {"argument-region": '"us"'})
    assert Run.objects.get().kwargs == {"days": 3, "region": "us"}


def test_changing_one_argument_leaves_the_others_as_they_are_stored(admin_client):
    task = api.add("@daily", REPORT, name="task", args=["eu", 3], kwargs={"title": "x", "draft": "odd"})
    form = visit(admin_client, "task_change", task)
    assert (form.fields()["argument-days"], form.fields()["argument-draft"]) == ("3", '"odd"')
    api.add("@daily", REPORT, name="task", args=["us", 4])
    refused = form.press("Save", {"argument-days": "5", "argument-title": ""})
    assert changes(refused)[1] == ["days: 3 → 5", "title: x → (blank)"]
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


def test_after_a_conflict_an_argument_can_be_set_back(admin_client):
    task = api.add("@daily", REPORT, name="task", args=["eu"], kwargs={"days": 1})
    form = visit(admin_client, "task_change", task)
    api.add("@daily", REPORT, name="task", kwargs={"days": 2, "title": "theirs"})
    first = form.press("Save", {"argument-days": "3"})
    second = first.press("Save", {"argument-days": "1", "argument-title": "mine"})
    assert SAVED in second.words
    assert api.get_task(task).kwargs == {"days": 1, "title": "mine"}


def test_a_viewer_gets_no_link_to_a_calendar_that_is_closed_to_them():
    task = add("task", "@daily", calendar=(calendar := api.add_calendar("office")))
    assert (
        url("calendar_change", calendar) not in visit(staff("view_task"), "task_change", task).links.values()
    )
    assert "office" in visit(staff("view_task", "view_calendar"), "task_change", task).links


def test_a_runs_page_drops_terminal_colours(admin_client):
    red = "\x1b[31mred\x1b[0m alert"
    run = finished(add("task"), error=red, output=red)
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


@pytest.mark.parametrize(
    "text",
    [
        "Server=x;Password=hunter2;",
        "Server=x;Pwd=hunter2;",
        '{"password": "hunter2"}',
        "Authorization: Bearer hunter2",
        "https://hunter2@example.org/",
    ],
)
def test_a_whole_value_is_masked_if_anything_in_it_looks_secret(text):
    task = add("task", args=["plain", text], kwargs={"options": {"more": [text]}})
    for page in ("task_overview", "task_change"):
        shown = visit(staff("view_task"), page, task).response.text
        assert "plain" in shown
        assert "hunter2" not in shown


@pytest.mark.parametrize(
    ("page", "lookup"),
    [
        ("task", "kwargs__icontains"),
        ("task", "kwargs__password"),
        ("task", "args"),
        ("task", "declaration__defaults__icontains"),
        ("run", "own_kwargs__icontains"),
        ("run", "task__kwargs__icontains"),
        ("calendar", "tasks__kwargs__icontains"),
    ],
)
def test_a_lists_address_cannot_be_used_to_guess_an_argument(page, lookup):
    viewer = staff("view_task", "view_run", "view_calendar")
    assert viewer.get(url(f"{page}_changelist"), {lookup: "h"}).status_code == 400


def test_run_with_takes_a_task_that_has_text_in_its_args_and_names_its_followers(admin_client):
    task = api.add("@manual", UPLOAD, args=["example", "word"])
    add("next", "@after", after=[task])
    page = visit(admin_client, "task_run_with", task)
    assert "use its result: next" in page.words
    page.press("Run with these", {"argument-options": "[1]"})
    assert Run.objects.get().own_kwargs == {"options": [1]}


def test_run_with_gives_an_emptied_field_its_default(admin_client):
    stored = {"day": "2030-01-01", "rate": "2", "folder": "/in", "unit": "kg"}
    task = api.add("@manual", "tests.testapp.jobs.typed.convert", kwargs=stored)
    visit(admin_client, "task_run_with", task).press(
        "Run with these", {f"argument-{name}": "" for name in stored}
    )
    assert Run.objects.get().own_kwargs == {"day": "2020-02-29", "rate": "1.50", "folder": "out", "unit": "g"}


def test_an_old_attempts_graph_shows_no_later_attempt():
    first = api.add("@manual", "tests.testapp.jobs.basic.fail", name="first")
    second = add("second", "@after", after=[first])
    with testing.Clock() as clock:
        run = api.run_now(first)
        clock.advance("1m")
        add("first")
        retried = api.retry(run)
        clock.advance("1m")
    for attempt in (run, retried):
        attempt.refresh_from_db()
        shown = graph.occurrence(attempt, graph.Pipeline.of(first.pk))
        assert (shown[second.pk].attempt, shown[second.pk].state) == (attempt.attempt, attempt.state)


def test_saving_warns_of_what_would_surprise(admin_client, settings):
    settings.SCHED = {"GROUP_LIMITS": {"reports": 1}}
    form = visit(admin_client, "task_change", add("task", after=[add("first", enabled=False)]))
    saved = form.press("Save", group="reprots").words
    assert 'Did you mean "reports"?' in saved
    assert "prerequisites are paused: first" in saved
