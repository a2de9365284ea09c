"""Turns a schedule's text into fire times and a description. Nothing here reads the clock or the database."""

from django_sched.schedules.calendars import ClosedDays, OnClosedDay
from django_sched.schedules.kinds import Kind, Schedule
from django_sched.schedules.parsing import is_after, kind_of, parse
from django_sched.schedules.zones import get_zone

__all__ = ["ClosedDays", "Kind", "OnClosedDay", "Schedule", "get_zone", "is_after", "kind_of", "parse"]
