"""Time zones by name, and the instants at which their clocks show a given time."""

import difflib
import re
from bisect import bisect_left
from datetime import UTC, datetime, timedelta
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from django.conf import settings
from django.core.exceptions import ValidationError
from django.utils.translation import gettext as _

from django_sched.text.user_input import quoted, tidy


def get_zone(name: str) -> ZoneInfo:
    """The zone with this IANA name; `settings.TIME_ZONE` if it is blank."""
    key = _key(name or "") or _key(settings.TIME_ZONE)
    if key in _names():  # never hand typed text to ZoneInfo, which opens it as a path
        return ZoneInfo(_names()[key])
    if re.fullmatch(r"(utc|gmt)?_?[+-]_?[\d:]+", key):
        hint = _('An offset ignores daylight saving: name a place, such as "Europe/Paris".')
    elif likely := _likely(key):
        hint = _('Did you mean "%s"?') % likely
    else:
        hint = _('Use an IANA name, such as "Europe/Paris" or "UTC".')
    raise ValidationError(_("%s is not a time zone.") % quoted(name or settings.TIME_ZONE) + " " + hint)


def _key(name: object) -> str:
    return re.sub(" ?/ ?", "/", tidy(str(name)[:200])).replace(" ", "_").lower()


@cache
def _names() -> dict[str, str]:
    # "localtime" is a link that differs from one machine to the next.
    return {name.lower(): name for name in sorted(available_timezones() - {"localtime"})}


def _likely(key: str) -> str | None:
    cities = {each.rpartition("/")[2]: name for each, name in _names().items()}
    for typed, names in ((key, _names()), (key.rpartition("/")[2], cities)):
        if near := difflib.get_close_matches(typed, names, n=1, cutoff=0.85):
            return names[near[0]]
    return None


def every_instant(wall: datetime, zone: ZoneInfo) -> tuple[datetime, ...]:
    """When the clock shows this naive time: never in a gap, twice in a repeated hour."""
    first, second = _readings(wall, zone)
    if first == second:
        return (first,)
    return (first, second) if first < second else ()


def one_instant(wall: datetime, zone: ZoneInfo) -> datetime:
    """When the clock first shows this naive time, or jumps over it."""
    first, second = _readings(wall, zone)
    if first <= second:
        return first
    start, offset = second.replace(microsecond=0), first.astimezone(zone).utcoffset()

    def has_jumped(seconds: int) -> bool:
        return (start + timedelta(seconds=seconds)).astimezone(zone).utcoffset() == offset

    gap = range(int((first - second).total_seconds()) + 1)
    return start + timedelta(seconds=bisect_left(gap, True, key=has_jumped))


def _readings(wall: datetime, zone: ZoneInfo) -> tuple[datetime, datetime]:
    """The time read with the offset before a nearby transition, and with the one after it."""
    return (
        wall.replace(tzinfo=zone, fold=0).astimezone(UTC),
        wall.replace(tzinfo=zone, fold=1).astimezone(UTC),
    )
