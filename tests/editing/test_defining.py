"""Fan-outs, periods, calendars and defaults, through `add`, declarations, `sched`, and export and import."""

import json
from datetime import UTC, date, datetime, timedelta
from uuid import uuid4

import pytest
from django.core.exceptions import ValidationError
from django.core.management import call_command

from django_sched import api, declarations
from django_sched.checks import check_declarations
from django_sched.models import Calendar, Command, Declaration, Task
from django_sched.models.database import alias
from tests.admin.pages import visit
from tests.commands import imported, sched
from tests.declaring import code  # noqa: F401
from tests.editing.test_declarations import deploy, edit, job, overridden  # noqa: F401
from tests.testapp.jobs import basic

pytestmark = pytest.mark.django_db


def add(name, schedule="@daily", action=basic.nothing, **fields):
    return api.add(schedule, action, name=name, **fields)


def edges(name):
    return dict(api.get_task(name).dependencies.values_list("prerequisite__name", "for_each"))


@pytest.fixture
def load(tmp_path):
    def load(document, *options):
        path = tmp_path / "tasks.json"
        path.write_text(json.dumps({"format": "django_sched", "version": 2, **document}))
        return sched("import", "json", str(path), *options)

    return load


def test_for_each_makes_its_source_a_prerequisite_and_stays_until_it_is_removed():
    source, other = add("source"), add("other")
    assert add("each", "@after", for_each="source").for_each == source

    add("each", "@after", after=[api.Wait("source", delay="1h"), other])
    assert edges("each") == {"source": True, "other": False}
    add("each", "@after", after=["source", "other"], for_each=other)
    assert edges("each") == {"source": False, "other": True}
    assert add("each", "@after", for_each=None).for_each is None
    assert edges("each") == {"source": False, "other": False}
    add("each", "@after", for_each=source.pk)
    add("each", "@after", after="other")
    assert edges("each") == {"other": False}


def test_a_source_may_be_another_entry():
    entry = {"schedule": "@daily", "action": basic.nothing}
    api.add_many([{**entry, "name": "each", "for_each": "source"}, {**entry, "name": "source"}])
    assert edges("each") == {"source": True}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"for_each": "a", "after": api.Wait("b", for_each=True)}, "only one prerequisite"),
        ({"for_each": "a", "after": api.Wait("a", on_failure="only")}, 'on_failure="stop"'),
        ({"for_each": "a", "after": api.Wait("a", needs="all")}, 'needs="latest"'),
        ({"for_each": "a", "action": basic.hang}, "the item is passed first"),
        ({"for_each": "a", "action": basic.echo, "kwargs": {"value": 1}}, "the item is passed first"),
        ({"for_each": ["x", "y"]}, "the one task"),
        ({"for_each": "nobody"}, "There is no task .*nobody"),
        ({"after": api.Wait("a", needs="every")}, "latest, all"),
    ],
)
def test_a_bad_fan_out_is_refused(fields, cause):
    add("a"), add("b")
    with pytest.raises(ValidationError, match=cause):
        add("each", "@after", **fields)
    assert Task.objects.count() == 2


def test_a_stored_fan_out_is_checked_with_its_item():
    task = add("each", "@after", basic.fail_unless, for_each=add("source"))

    task.full_clean()
    assert sched("check").code == 0
    with pytest.raises(ValidationError, match="missing a required argument"):
        add("each", "@after", basic.fail_unless, for_each=None)


def test_declarations_carry_the_new_options(deploy):  # noqa: F811
    api.add_calendar("office")
    jobs = (
        job("source", '"@daily", tags="b, a", calendar="office", on_closed_day="next"'),
        job("each", '"@after", for_each=source', "item"),
        job("page", '"@after", after=api.Wait(each, on_failure="only", needs="all")'),
    )
    assert deploy(*jobs) == []
    assert (edges("each"), api.get_task("source").closed_days) == ({"source": True}, "1,2,3,4,5;;;;;next")
    assert api.get_task("page").dependencies.values_list("on_failure", "needs").get() == ("only", "all")
    assert overridden("source") == overridden("each") == overridden("page") == []

    edit("source", tags=["c"], calendar=api.add_calendar("shop", weekdays="mon-sat"))
    assert declarations.reset("source") == ["tags", "calendar"]
    assert Task.objects.tagged("a").get().closed_days == "1,2,3,4,5;;;;;next"


def test_a_declared_calendar_is_checked_when_it_is_stored(deploy):  # noqa: F811
    api.add_calendar("office")
    unknown, never = deploy(
        job("b", '"@daily", calendar="ofice"'), job("a", '"0 0 * * sun", calendar="office"')
    )

    assert 'Did you mean "office"' in unknown
    assert "never fires" in never
    assert not Task.objects.filter(name__in=["a", "b"]).exists()


def as_version_1(values):
    """Drop what the first release did not know."""
    for edge in values["after"]:
        del edge["needs"], edge["for_each"]
    for name in ("tags", "calendar", "on_closed_day"):
        del values[name]


@pytest.mark.django_db(transaction=True)
def test_a_declaration_of_the_first_release_is_not_overridden_or_rewritten(deploy, admin_client):  # noqa: F811
    jobs = job("first"), job("second", '"@after", after=first')
    deploy(*jobs)
    for declaration in Declaration.objects.all():
        as_version_1(declaration.defaults)
        declaration.save()
    call_command("migrate", database=alias(), verbosity=0)
    edit("first", tags=["mine"])
    Command.objects.all().delete()

    assert "overridden: tags" in visit(admin_client, "task_changelist").words
    assert (overridden("first"), overridden("second")) == (["tags"], [])
    assert deploy(*jobs) == []
    assert not Command.objects.exists()


def test_a_declaration_that_old_code_stores_after_the_upgrade_is_mended(deploy, admin_client):  # noqa: F811
    deploy(job("first"))
    declaration = Declaration.objects.get()
    as_version_1(declaration.defaults)
    declaration.save()
    edit("first", tags=["mine"])

    assert "first" in visit(admin_client, "task_changelist").words
    assert deploy(job("first")) == []
    assert (api.get_task("first").tags, overridden("first")) == (["mine"], ["tags"])


def test_an_export_of_version_1_imports_whole_and_leaves_tags_alone(deploy, load, admin_client):  # noqa: F811
    deploy(job("first"), job("second", '"@after", after=api.Wait(first, delay="1h")'))
    records = sched("export").json["tasks"]
    for record in records:
        as_version_1(record)
        as_version_1(record["declared"]["defaults"])
    api.delete(Task.objects.all())

    assert load({"version": 1, "tasks": records}).code == 0
    assert overridden("second") == []
    assert api.get_task("second").dependencies.get().delay == timedelta(hours=1)
    assert len(records) == Task.objects.count()
    edit("first", tags=["mine"])
    load({"version": 1, "tasks": records})
    assert api.get_task("first").tags == ["mine"]
    assert "overridden: tags" in visit(admin_client, "task_changelist").words


def test_an_export_carries_fan_outs_tags_and_the_calendars_of_its_tasks(tmp_path):
    api.add_calendar("unused")
    source = add("source", tags="a", calendar=api.add_calendar("office", closed=["2030-12-24"]))
    add("each", "@after", basic.fail_unless, tags="a", for_each=source)
    assert len(sched("export").json["calendars"]) == 2
    (path := tmp_path / "tasks.json").write_text(sched("export", "--tag", "a").out)
    api.delete(tag="a")
    Calendar.objects.all().delete()

    sched("import", "json", str(path), "--dry-run")
    assert not Calendar.objects.exists()
    assert imported("json", str(path)) == [("created", "")] * 3
    assert imported("json", str(path)) == [("unchanged", "")] * 3
    assert sched("export", "--tag", "a").out == path.read_text()
    assert (api.get_task("source").closed_days, edges("each")) == (source.closed_days, {"source": True})


def test_an_import_refuses_a_bad_or_unknown_calendar(load):
    record = {"name": "one", "schedule": "@daily", "action": add("x").action, "calendar": "office"}

    assert "There is no calendar" in load({"tasks": [record]}).err
    assert "is not a date" in load({"tasks": [record], "calendars": [{"name": "office", "open": "x"}]}).err
    assert load({"tasks": [record], "calendars": [{"name": "office", "closed": ["2030-01-01"]}]}).code == 0


@pytest.mark.parametrize(
    "change",
    [
        lambda schedule: add("one", schedule),
        lambda schedule: api.add_many([{"name": "one", "schedule": schedule}]),
        lambda schedule: edit("one", schedule=schedule),
    ],
)
def test_the_default_overlap_follows_the_schedule(change):
    add("one", after=add("source"))
    for schedule, overlap in [("@after", "queue"), ("@hourly", "skip")]:
        change(schedule)
        assert api.get_task("one").overlap == overlap

    assert add("one", "@after", overlap="skip").overlap == api.get_task("one").overlap == "skip"
    add("one", overlap="allow")
    change("@after")
    assert api.get_task("one").overlap == "allow"


@pytest.mark.parametrize(
    ("start", "end"),
    [("2030-03-05 09:00", "2030-12-31"), (datetime(2030, 3, 5, 9), date(2030, 12, 31))],
)
def test_a_period_is_in_the_tasks_zone_and_includes_its_last_day(start, end, load):
    fields = {"timezone": "America/New_York", "starts_at": start, "ends_at": end}
    common = {"schedule": "@daily", "action": add("added", **fields).action}
    Task.objects.create(name="created", **common, **fields)
    load({"tasks": [{"name": "imported", **common, **{name: str(fields[name]) for name in fields}}]})

    period = datetime(2030, 3, 5, 14, tzinfo=UTC), datetime(2031, 1, 1, 4, 59, 59, tzinfo=UTC)
    assert list(Task.objects.values_list("starts_at", "ends_at")) == [period] * 3


def test_only_a_new_at_time_resumes_a_paused_task(world):
    api.remove(world.add("once", "@at 2030-01-01 00:01"))
    assert not world.add("once", "@at 2030-01-01T00:01:00Z", priority=1).enabled
    assert not world.add("once", "@hourly").enabled
    assert not world.add("once", "@at 2030-01-01 00:03", enabled=False).enabled

    world.add("once", "@at 2030-01-01 00:02")
    world.advance("5m")
    assert world.history("once") == ["2 running"]


def test_neither_a_reset_nor_a_deploy_resumes_a_paused_task(deploy):  # noqa: F811
    deploy(job("one"))
    edit("one", enabled=False, priority=1)
    assert declarations.reset("one") == ["priority"]

    deploy(job("one", '"@daily", enabled=False'))
    deploy(job("one"))
    assert not api.get_task("one").enabled
    assert declarations.reset("one", ["enabled"]) == ["enabled"]
    assert api.get_task("one").enabled


def test_check_ignores_an_at_task_that_is_over(world):
    world.add("once", "@at 2030-01-01 00:01")
    world.advance("2m")
    Task.objects.update(action="tests.testapp.jobs.basic.gone")
    assert sched("check").code == 1

    world.finish("once")
    assert (sched("check").code, sched("check", "--all").code) == (0, 1)


def saved(task, calendar, **options):
    task.calendar = calendar
    task.save(**options)


@pytest.mark.parametrize(
    "give",
    [
        saved,
        lambda task, calendar: saved(task, calendar, update_fields=["calendar"]),
        lambda task, calendar: add("one", calendar=calendar),
        lambda task, calendar: api.add_many([{"name": "one", "calendar": calendar and calendar.name}]),
        lambda task, calendar: Task.objects.update(calendar=calendar),
    ],
)
def test_every_way_of_writing_copies_the_calendar_as_it_is_stored(give):
    task, stale = add("one"), api.add_calendar("office")
    api.add_calendar("office", weekdays="mon")

    give(task, stale)
    assert api.get_task("one").closed_days == "1;;;;;skip"
    give(task, None)
    assert api.get_task("one").closed_days == ""


@pytest.mark.parametrize(
    ("fields", "field", "cause"),
    [
        ({"calendar": "ofice"}, "calendar", 'Did you mean "office"'),
        ({"calendar": ["office"]}, "calendar", "its name"),
        ({"schedule": "0 0 * * sun"}, "calendar", "never fires"),
        ({"schedule": "@after", "after": "source"}, "calendar", "Give the calendar to them"),
        ({"schedule": "@every 1h", "on_closed_day": "next"}, "on_closed_day", "but not move"),
        ({"calendar": None, "on_closed_day": "next"}, "on_closed_day", "with a calendar"),
        ({"on_closed_day": "later"}, "on_closed_day", "skip, next, previous"),
        ({"schedule": "DTSTART:20200101T000000 RRULE:FREQ=DAILY;COUNT=3"}, "schedule", "have passed"),
        ({"kwargs": {"user": {"id": uuid4()}}}, "kwargs", "kwargs['user']['id'] is a UUID"),
        ({"args": [{uuid4(): 1}]}, "args", "A key of args[0] is a UUID"),
    ],
)
def test_refusals_name_the_field_and_the_cause(fields, field, cause):
    api.add_calendar("office"), add("source")
    with pytest.raises(ValidationError) as refusal:
        add("one", **{"calendar": "office", **fields})
    assert cause in refusal.value.message_dict[field][0]


def test_a_task_follows_its_calendar_from_the_moment_it_is_added(world):
    api.add_calendar("office", closed=["2030-01-02"])
    task = world.add("one", "@daily", calendar="office")
    assert task.next_run_at == datetime(2030, 1, 3, tzinfo=UTC)

    world.advance("2d1m")
    assert [run.scheduled_for.day for run in world.runs("one")] == [3]


def test_a_rule_is_stored_on_one_line_and_may_start_at_starts_at():
    assert "\n" not in add("one", "DTSTART:20300101T090000\nRRULE:FREQ=DAILY").schedule
    assert add("two", "RRULE:FREQ=DAILY", starts_at="2030-01-01 09:00").pk


def test_previews_and_the_list_show_the_calendar():
    office = api.add_calendar("office")
    add("one", calendar=office, on_closed_day="previous")
    options = ["--calendar", "office", "--on-closed-day", "previous", "--after", "2030-03-01", "--json"]

    (friday,) = api.upcoming(
        "0 18 L * *", "UTC", "2030-03-01", 1, calendar="office", on_closed_day="previous"
    )
    assert friday == datetime(2030, 3, 29, 18, tzinfo=UTC)
    assert sched("next", "0 18 L * *", *options).json["times"][0].startswith("2030-03-29T18:00")
    assert "@daily (office: previous)" in sched("list").out


def test_a_misspelt_group_gets_a_warning(settings, caplog, code):  # noqa: F811
    settings.SCHED = {**settings.SCHED, "GROUP_LIMITS": {"reports": 1}}
    code(job("declared", '"@daily", group="Reports"'))
    for group in ("reports", "sales", "reprots"):
        add(group, group=group)

    assert [message[-23:] for message in caplog.messages] == ['Did you mean "reports"?']
    assert 'group "reprots"' in sched("check").err
    assert "django_sched.W012" in [message.id for message in check_declarations()]
