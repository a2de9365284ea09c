"""Text -> fire times and a description. Nothing here reads the clock or the database."""

from django_sched.schedules.kinds import Schedule
from django_sched.schedules.parsing import is_after, parse
from django_sched.schedules.zones import get_zone

__all__ = ["Schedule", "get_zone", "is_after", "parse"]
