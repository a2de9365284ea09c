"""What the pages say, held against what the real planner does."""

from datetime import timedelta

import pytest
from django.utils import timezone

from django_sched import api
from django_sched.admin.graph import impact_of_pausing
from django_sched.admin.timeline import upcoming
from django_sched.models import Run, Task
from tests.admin.pages import part, scheduler, url, visit, words


@pytest.fixture
def says(world, admin_client):
    """The sentence on the page of a task's last run."""

    def sentence(name):
        world.advance("1s")  # the engine notes why a run waits once it has waited this long
        world.turn(beat=True)
        return part(admin_client.get(url("run_change", world.runs(name)[-1])), "sched-sentence")

    return sentence


@pytest.fixture
def preview(world, admin_client):
    def ask(element, schedule, **typed):
        return part(admin_client.get(url("task_preview"), {"schedule": schedule, **typed}), element)

    return ask


def test_without_a_scheduler_pages_say_how_to_start_one(world, admin_client):
    run = api.run_now(world.add("task"))
    scheduler("dead", leads=False, silence=60, busy=5)
    assert "because no scheduler is running" in words(admin_client.get(url("run_change", run)))
    assert "manage.py runscheduler" in part(admin_client.get(url("task_changelist")), "sched-banner")
    scheduler(busy=3, backlog=17)
    scheduler("spare", leads=False)
    assert part(admin_client.get(url("task_changelist")), "sched-banner") == ""
    page = admin_client.get(url("node_changelist"))
    roles = {node.pk: label for node, _kind, label in page.context["rows"]}
    assert roles == {"leader": "Leading", "spare": "Standing by", "dead": "Silent"}
    assert "3 of 8 17" in words(page)
    assert "5 of 8" not in words(page)


def test_behind_an_earlier_run_and_skipped_for_it(world, says):
    world.add("queues", "* * * * *", overlap="queue")
    world.add("skips", "* * * * *")
    world.advance("2m")
    assert says("queues").startswith("Waiting its turn behind the run of ")
    assert says("skips").endswith("had not ended. See the run of 00:01 UTC.")


def test_a_replaced_run_links_to_the_newer_one(world, admin_client):
    world.add("task", "* * * * *", overlap="replace")
    world.advance("2m")
    page = visit(admin_client, "run_change", world.runs("task")[0])
    assert "cancelled by a newer run" in page.words
    assert page.links["the run of 00:02 UTC"] == url("run_change", world.runs("task")[1])


def test_jitter_and_retry_delay(world, says):
    world.add("jittery", "@at 2030-01-01 00:01", timezone="UTC", jitter="100d")
    api.run_now(world.add("flaky", retries=1, retry_delay="1h"))
    world.advance("1m")
    world.finish("flaky", "error")
    assert says("jittery").endswith("delayed by jitter.")
    assert says("flaky").endswith("after its retry delay.")


def test_waiting_for_a_prerequisite_and_giving_up(world, says, admin_client):
    slow = api.run_now(extract := world.add("extract"))
    world.advance("1s")
    api.run_now(world.add("report", after=[extract, api.Wait(world.add("new"), "1h")]))
    world.settle()
    assert says("report") == "Waiting for extract (running). It gives up in 59 s."
    world.advance("61s")
    page = admin_client.get(url("run_change", world.runs("report")[0])).text
    assert f'which was still running. See <a href="{url("run_change", slow)}">extract</a>.' in page


def test_no_room_in_the_group_no_worker_and_sent_away(settings, world, admin_client):
    settings.SCHED = {"GROUP_LIMITS": {"db": 1}}
    world.workers = 2
    world.replace_scheduler()
    api.run_now(world.add("first", group="db"))
    world.settle()
    grouped = api.run_now(world.add("second", group="db"))
    api.run_now(world.add("third"))
    plain = api.run_now(world.add("fourth"))
    world.advance("2s")
    world.settle(beat=True)
    scheduler(workers=2, busy=2)
    assert "group db, which is taken by first" in words(admin_client.get(url("run_change", grouped)))
    assert "Waiting for a free worker: 2 of 2 are busy" in words(admin_client.get(url("run_change", plain)))
    Run.objects.filter(pk=plain.pk).update(sent_at=world.now)
    assert "none of its workers has taken it" in words(admin_client.get(url("run_change", plain)))


def test_an_after_task_shows_its_coming_times_or_why_it_has_none(world, admin_client):
    join = world.add("join", "@after", after=[world.add("a", "0 2 * * *"), world.add("b", "0 3 * * *")])
    page = words(admin_client.get(url("task_overview", join)))
    assert (
        "a: The next run, at 2030-01-01 03:00:00 UTC, pairs with its run of 2030-01-01 02:00:00 UTC" in page
    )
    assert "2030-01-05 03:00:00 UTC" in page
    api.remove("a")
    page = words(admin_client.get(url("task_overview", join)))
    assert "It is paused, so this task gets no new input" in page
    assert "03:00:00" not in page


def test_the_form_points_out_a_faster_prerequisite(world, preview):
    hourly = world.add("hourly", "@hourly").pk
    assert "runs more often" in preview("sched-pairings", "@daily", after=f"{hourly}:latest:")
    assert "Warning" not in (text := preview("sched-pairings", "@daily", after=f"{hourly}:all:"))
    assert "needs all its runs" in text


def test_an_occurrence_shows_the_runs_that_belong_together(world, admin_client):
    root = world.add("root", "0 * * * *")
    world.add("late", "30 * * * *", after=[world.add("follower", "@after", after=[root])])
    world.instant = dict.fromkeys(["root", "follower", "late"], "")
    world.advance("135m")

    def linked(run):
        nodes = admin_client.get(url("run_change", run)).context["graph"]["nodes"]
        return {node["name"]: node["url"] for node in nodes}

    first = {
        "root": world.runs("root")[0],
        "follower": world.runs("follower")[0],
        "late": world.runs("late")[1],
    }
    for run in first.values():
        assert linked(run) == {name: url("run_change", each) for name, each in first.items()}
    assert linked(world.runs("root")[1])["late"] == url("task_overview", api.get_task("late"))


def test_the_preview_gives_five_times_in_the_task_zone(preview):
    text = preview("sched-times", "0 2 * * MON", timezone="america/new york")
    assert "(America/New_York) Mon 2030-01-07 02:00:00 EST in 6 days" in text
    assert text.count("EST") == 5
    assert "not a time zone" in preview("sched-times", "@daily", timezone="Mars")
    assert "no fire time" in preview("sched-times", "@daily", ends_at_0="2020-01-01", ends_at_1="00:00")


def test_the_preview_keeps_an_unchanged_interval_and_follows_a_prerequisite(world, preview):
    task = world.add("task", "@every 1h", timezone="UTC")
    world.advance("10m")
    assert "01:00:00 UTC in 50 min" in preview("sched-times", "@every 1h", timezone="UTC", task=task.pk)
    assert "02:10:00 UTC in 2 h" in preview("sched-times", "@every 2h", timezone="UTC", task=task.pk)
    assert "01:00:00 UTC in 50 min" in preview("sched-times", "@every 1h", timezone="UTC", after=task.pk)


def test_pairing_warns_of_yesterdays_run_and_of_a_short_wait(world, preview):
    extract = world.add("extract", "5 2 * * *", timezone="UTC")
    follower = world.add("follower", "@after", after=[extract])
    world.advance("3h")
    world.finish("extract")
    Run.objects.filter(task=extract).update(duration=timedelta(minutes=20))

    def pairing(schedule, prerequisite, delay=""):
        return preview("sched-pairings", schedule, timezone="UTC", after=f"{prerequisite.pk}::{delay}")

    for prerequisite in (extract, follower):
        early = pairing("0 2 * * *", prerequisite)
        assert "at 2030-01-02 02:00:00 UTC, pairs with its run of 2030-01-01 02:05:00 UTC" in early
        assert "Warning: It is due 5 min after this task" in early
    assert "usually takes 20 min, but this task gives up waiting after 1 min" in pairing("5 2 * * *", extract)
    for sound in (
        pairing("5 2 * * *", extract, "30m"),
        pairing("0 3 * * *", extract),
        pairing("@after", extract),
    ):
        assert "Warning" not in sound


def test_the_filters_agree_with_the_badges(world, admin_client):
    for name in ("fine", "failing", "mended", "bad schedule", "bad action"):
        world.add(name, "@manual", group="g" if name == "fine" else "")
    world.add("overdue", "@every 1h")
    world.add("paused", "@every 1h", enabled=False)
    for name, reason in (("failing", "error"), ("mended", "error"), ("mended", "")):
        api.run_now(name)
        world.settle()
        world.finish(name, reason)
    Task.objects.filter(name="bad schedule").update(schedule="never")
    Task.objects.filter(name="bad action").update(action="tests.testapp.jobs.basic.gone")
    world.outage("2h")

    def listed(**query):
        tasks = admin_client.get(url("task_changelist"), query).context["cl"].result_list
        return {task.name: task.status.badge[0] for task in tasks}

    assert listed(status="failing") == {"failing": "failed"}
    assert listed(status="overdue") == {"overdue": "overdue"}
    assert listed(status="paused") == {"paused": "paused"}
    assert listed(group="g") == {"fine": "idle"}
    assert listed(q="mend") == {"mended": "completed"}
    assert listed(status="broken") == {"bad schedule": "broken", "bad action": "broken"}
    world.settle(sweep=True)
    assert listed(status="broken") == {"bad schedule": "broken", "bad action": "broken"}
    for name in ("overview", "change", "backfill"):
        assert "Broken:" in words(admin_client.get(url(f"task_{name}", api.get_task("bad schedule"))))


def test_times_are_in_the_viewers_zone(world, admin_client):
    world.add("task", "12 0 * * *", timezone="UTC")
    with timezone.override("Asia/Tokyo"):
        assert "in 12 min09:12 JST" in words(admin_client.get(url("task_changelist")))


def test_the_timeline_counts_a_pile_up_with_the_tasks_that_follow(world, admin_client):
    tasks = [world.add(f"task {n}", "30 0 * * *", timezone="UTC") for n in range(3)]
    world.add("follower", "@after", after=tasks[:1])
    world.add("alone", "40 0 * * *", timezone="UTC")
    with timezone.override("UTC"):
        for _before_and_after in range(2):
            world.settle()
            assert "Busiest: 4 runs due in the 1 min from 00:30 UTC" in words(
                admin_client.get(url("task_timeline"))
            )
            assert "Busiest: 1 run " in words(admin_client.get(url("task_timeline"), {"q": "follower"}))
            world.advance("45m")


def test_the_timeline_foresees_what_the_engine_then_does(world, admin_client):
    first, second = world.add("first", "10,40 * * * *"), world.add("second", "20,50 * * * *")
    world.add("join", "@after", after=[first, second])
    world.add("once", "*/5 * * * *", once=True)
    world.add("jittery", "*/15 * * * *", jitter="4m")
    world.add("paused", "* * * * *", enabled=False)
    foreseen = upcoming(world.now, world.now + timedelta(minutes=59)).times
    world.instant = {task.name: "" for task in Task.objects.all()}
    world.advance("59m")
    for task in Task.objects.all():
        runs = [run for run in world.runs(task.name) if run.state == "completed"]
        due = [run.due_at if task.jitter else run.scheduled_for for run in runs]
        assert list(foreseen.get(task.pk, [])) == due, task.name


def test_a_bar_of_the_timeline_opens_its_tasks_and_runs(world, admin_client):
    for name, schedule in (("b", "30 0 * * *"), ("c", "30 0 * * *"), ("z", "10 0 * * *"), ("a", "@manual")):
        world.add(name, schedule)

    def rows(page):
        return [row["name"] for row in page.response.context["rows"]]

    with timezone.override("UTC"):
        page, busiest = visit(admin_client, "task_timeline"), "2 runs due in the 1 min from 00:30 UTC"
        assert "Tue 1 Jan" in page.words
        assert (rows(page), rows(page.follow(busiest))) == (["z", "b", "c"], ["b", "c"])
        world.advance("45m")
        chosen = visit(admin_client, "task_timeline").follow(busiest)
        assert chosen.links["b"] == url("run_change", world.runs("b")[0])
        assert len(chosen.response.context["chosen"]["runs"]) == 2


def test_the_preview_knows_of_once_and_of_a_pause(preview):
    assert (
        preview("sched-times", "@daily", timezone="UTC", typed="", enabled="on", once="on").count(":00 UTC")
        == 1
    )
    assert preview("sched-times", "@daily", typed="").endswith("It is paused, so it has no coming run.")


@pytest.mark.parametrize("paused", ["root", "after stop"])
def test_the_pause_question_foretells_what_the_engine_does(world, paused):
    world.add("root", "0 * * * *")
    for first in ("root", "after stop", "clock stop", "after stop after stop"):
        for kind, schedule in (("after", "@after"), ("clock", "0 * * * *")):
            for policy in ("stop", "skip", "only"):
                name = f"{kind} {policy} {first}".removesuffix(" root")
                world.add(name, schedule, after=[api.Wait(first, on_failure=policy)])
    world.instant = {task.name: "" for task in Task.objects.all()}
    world.advance("90m")
    ran = set(Run.objects.filter(state="completed").values_list("task__name", flat=True))
    impact = impact_of_pausing([api.get_task(paused).pk])
    api.remove(paused)
    since = world.now
    world.advance("1h")
    states = dict(Run.objects.filter(scheduled_for__gt=since).values_list("task__name", "state"))
    assert {task.name for task in impact.failing} == {name for name in states if states[name] == "failed"}
    stopped = {name for name in ran - {paused} if states.get(name, "skipped") == "skipped"}
    assert {task.name for task in impact.idle} & ran == stopped
