import pytest

from django_sched import api
from django_sched.admin.graph import impact_of_pausing
from django_sched.models import Run


@pytest.mark.parametrize(
    ("paused", "second", "failing"),
    [
        (["first"], "20 * * * *", True),
        (["second"], "20 * * * *", False),
        (["second"], "10 * * * *", True),
        (["first", "second"], "10 * * * *", False),
        (["first"], "@manual", False),
    ],
)
def test_the_warning_says_what_becomes_of_a_join(world, paused, second, failing):
    world.add("join", "@after", after=[world.add("first", "10 * * * *"), world.add("second", second)])
    world.add("last", "@after", after="join")
    world.instant = dict.fromkeys(["first", "second", "join", "last"], "")
    world.settle()

    impact = impact_of_pausing([api.get_task(name).pk for name in paused])
    for name in paused:
        api.remove(name)
    world.advance("1h")

    states = Run.objects.filter(task__name__in=["join", "last"]).values_list("state", flat=True)
    assert list(states) == (["failed", "failed"] if failing else [])
    named, others = (impact.failing, impact.idle) if failing else (impact.idle, impact.failing)
    assert ([task.name for task in named], others) == (["join", "last"], [])
