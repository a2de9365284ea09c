"""Tags, and pausing, resuming and deleting many tasks."""

from io import StringIO

import pytest
from django.core.exceptions import ValidationError
from django.core.management import call_command
from django.db.models.signals import post_delete, post_init
from django.forms import modelform_factory

from django_sched import api
from django_sched.models import Dependency, Run, Tag, Task
from django_sched.models.database import alias, utcnow
from tests.commands import sched
from tests.testapp.jobs import basic

pytestmark = pytest.mark.django_db


def add(name, schedule="@daily", **fields):
    return api.add(schedule, basic.nothing, name=name, **fields)


def tagged(tag):
    return sorted(task.name for task in Task.objects.tagged(tag))


def enabled():
    return sorted(task.name for task in api.list_tasks())


@pytest.mark.parametrize(
    "typed", ["b, a", ["b", " a ", "b"], {"a", "b"}, "a,b,", "a\r\nb", iter("ab"), "\ufeffa, b\u200b"]
)
def test_tags_are_read_as_people_write_them(typed):
    assert add("one", tags=typed).tags == api.get_task("one").tags == ["a", "b"]


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ([42], "is not text"),
        ([""], "from 1 to 100"),
        (["x" * 101], "from 1 to 100"),
        (["a,b"], "comma"),
        (["a\0"], "invisible"),
        (["a\u200bb"], r"U\+200B"),
        ({"tenant": 42}, "a list of text"),
        (0, "a list of text"),
        ([str(number) for number in range(51)], "at most 50"),
    ],
)
def test_bad_tags_are_refused(tags, cause):
    with pytest.raises(ValidationError, match=cause) as refusal:
        add("one", tags=tags)
    assert list(refusal.value.message_dict) == ["tags"]
    assert not Task.objects.exists()


def test_tags_match_exactly_and_several_must_all_match():
    add("one", tags=["tenant:4", "eu"])
    add("two", tags=["tenant:42", "eu"])
    add("three", tags=["Tenant:4"])

    assert tagged("tenant:4") == tagged(["eu", "tenant:4"]) == ["one"]
    assert [task.name for task in api.list_tasks(tag="eu")] == ["one", "two"]
    assert [row["name"] for row in sched("list", "--tag", "eu", "--tag", "tenant:42", "--json").json] == [
        "two"
    ]
    assert 'Did you mean "tenant:4' in sched("list", "--tag", "tenant42").err


def saved(task, **options):
    task.tags = ["new"]
    task.save(**options)


@pytest.mark.parametrize(
    "retag",
    [
        lambda task: add("one", tags=["new"]),
        lambda task: api.add_many([{"name": "one", "tags": "new"}]),
        saved,
        lambda task: saved(task, update_fields=["tags"]),
        lambda task: Task.objects.tagged("old").update(tags=["new"]),
        lambda task: Task.objects.bulk_update([Task(pk=task.pk, tags=["new"])], ["tags"]),
    ],
)
def test_every_way_of_writing_keeps_the_index(retag):
    (task,) = Task.objects.bulk_create(
        [Task(name="one", schedule="@daily", action=add("x").action, tags=["old"])]
    )
    assert tagged("old") == ["one"]

    retag(task)
    assert (tagged("old"), tagged("new")) == ([], ["one"])
    api.add_many([{"name": "one", "tags": None}])
    assert not Tag.objects.exists()


@pytest.mark.parametrize("label", ["django_sched.Task", "django_sched"])
def test_a_fixture_restores_the_index(label, tmp_path):
    add("one", tags="a")
    call_command("dumpdata", label, output=tmp_path / "tasks.json", database=alias(), stdout=StringIO())
    api.delete("one")

    call_command("loaddata", tmp_path / "tasks.json", database=alias(), verbosity=0)
    assert tagged("a") == ["one"]


def test_a_form_shows_tags_with_commas():
    form_class, task = modelform_factory(Task, fields=["tags"]), add("one", tags=["a", "b"])

    assert form_class(instance=task)["tags"].value() == "a, b"
    assert not form_class({"tags": "b,a"}, instance=task).has_changed()
    form_class({"tags": "c"}, instance=task).save()
    assert tagged("c") == ["one"]


@pytest.mark.parametrize("call", [api.remove_all, api.resume_all, api.delete, api.list_tasks])
@pytest.mark.parametrize("tag", ["", " ", []])
def test_a_blank_tag_does_not_mean_every_task(call, tag):
    with pytest.raises(ValidationError, match="blank"):
        call(tag=tag)


def test_resuming_all_undoes_only_pausing_all():
    for name, tag in [("running", "a"), ("paused before", "a"), ("paused during", "a"), ("suspended", "b")]:
        add(name, tags=tag)
    api.remove("paused before")
    assert api.remove_all(tag="b") == 1

    assert (api.remove_all(), api.remove_all()) == (2, 0)
    api.remove("paused during")
    assert "3 tasks were paused separately" in sched("resume", "--all").out
    assert (api.resume_all(), enabled()) == (0, ["running"])
    assert (api.resume_all(tag="b"), enabled()) == (1, ["running", "suspended"])
    assert sched("resume", "--all", "--force", "--json").json["changed"] == 2


def test_resuming_a_tag_leaves_what_was_paused_before_and_then_forgets_it():
    add("one", tags="a")
    add("two", tags="a", enabled=False)
    sched("pause", "--tag", "a")
    api.resume_all(tag="a")
    assert enabled() == ["one"]

    add("two", enabled=True)
    api.remove_all()
    api.resume_all()
    assert enabled() == ["one", "two"]


def test_a_sliced_queryset_can_be_paused():
    add("one"), add("two")
    assert api.remove_all(Task.objects.order_by("name")[:1]) == 1
    assert enabled() == ["two"]


def test_deleting_is_refused_with_the_names_of_the_dependents():
    add("load", "@after", tags="a", after=add("extract", tags="a"))
    add("report", "@after", after="load")

    with pytest.raises(ValidationError, match='dependents: "report"'):
        api.delete(tag="a")
    with pytest.raises(ValidationError, match="Name the task"):
        api.delete()
    assert sched("delete", "load", "--dry-run").code == 2
    assert api.delete("report") == 1
    assert "Would delete 2 tasks" in sched("delete", "--tag", "a", "--dry-run").out
    assert sched("delete", "--tag", "a", "--json").json == {"deleted": True, "tasks": ["extract", "load"]}
    assert not (Task.objects.exists() or Dependency.objects.exists() or Tag.objects.exists())


def test_deleting_loads_no_run_even_if_the_site_watches_every_deletion():
    for task in (add("one", tags="a"), add("two")):
        task.runs.create(scheduled_for=utcnow(), state="completed")
    seen = set()

    def watch(sender, **kwargs):
        seen.add(sender)

    for signal in (post_init, post_delete):
        signal.connect(watch)
    try:
        api.delete("one")
    finally:
        for signal in (post_init, post_delete):
            signal.disconnect(watch)
    assert Task in seen
    assert Run not in seen
    assert Run.objects.get().task.name == "two"


def test_deleting_stops_the_running_job(world):
    api.run_now(world.add("slow"))
    world.settle()
    assert world.names_running() == ["slow"]

    api.delete("slow")
    world.settle(sweep=True)
    assert (world.names_running(), Run.objects.count()) == ([], 0)


def test_an_import_refuses_a_bad_tag_on_a_paused_task_too(tmp_path):
    add("one", tags=["tenant:42"], enabled=False)
    (file := tmp_path / "tasks.json").write_text(sched("export").out.replace("tenant:42", "tenant,42"))

    assert "has a comma" in sched("import", "json", str(file)).err
    assert tagged("tenant:42") == ["one"]
