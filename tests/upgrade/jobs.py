import os

from django_sched import api


@api.scheduled("0 0 29 2 *", name="declared", timeout="20m", retries=2)
def declared():
    pass


@api.scheduled("@after", name="declared follower", after=[declared])
def follower():
    pass


def retired():
    pass


if "FIRST_DEPLOY" in os.environ:
    api.scheduled("0 0 29 2 *", name="retired")(retired)
