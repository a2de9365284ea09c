"""RFC 5545 recurrence rules: the days and times that one matches.

dateutil selects the days, one year at a time. INTERVAL, BYSETPOS, COUNT and UNTIL are applied here, because
dateutil would walk from DTSTART for every answer, and on to the year 9999 for a rule that never fires.
So is BYWEEKNO, because dateutil misnumbers the week at the start of some years.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from datetime import MAXYEAR, date, datetime
from functools import lru_cache
from itertools import islice
from typing import Any

from dateutil import rrule
from django.core.exceptions import ValidationError
from django.utils.translation import gettext as _

from django_sched.schedules.kinds import DAY, HORIZON
from django_sched.schedules.rule_parts import DayFilter, RuleParts
from django_sched.schedules.wall_clock import SECOND, Pattern, WallClock, seconds_of_day
from django_sched.schedules.wording import describe_rule
from django_sched.schedules.zones import one_instant

LONGEST_PERIOD = {"DAILY": DAY, "WEEKLY": 7 * DAY, "MONTHLY": 31 * DAY, "YEARLY": 366 * DAY}


class Rule(WallClock):
    kind = "rule"


class RulePattern(Pattern):
    def __init__(self, rule: RuleParts, counted: Callable[[date], bool] = bool) -> None:
        """`counted` says which days BYSETPOS counts. By default all are."""
        if rule.interval * LONGEST_PERIOD[rule.frequency] > HORIZON:
            raise ValidationError(_("A rule's INTERVAL can be at most 50 years."))
        self.rule, self.counted, self.first_day = rule, counted, rule.start.date()
        self.first_period = self._period(self.first_day)
        if rule.days.weeks and not _is_in_weeks(self.first_day, rule.days):
            self.first_period = self.first_day.year  # 1 January can be in the last week of the year before
        self.times = array("I", [h * 3600 + m * 60 + rule.second for h in rule.hours for m in rule.minutes])
        self.end = datetime.max
        if rule.repeats:
            self.end = self._occurrence(rule.repeats)
        elif until := rule.until:
            midnight = datetime.fromordinal(until.astimezone(rule.zone).toordinal())
            walls = (midnight + seconds * SECOND for seconds in self.times)
            in_time = (wall for wall in walls if one_instant(wall, rule.zone) <= until)
            self.end = max(in_time, default=midnight - SECOND)
        self.last_day = self.end.date()

    def describe(self) -> str:
        return describe_rule(self.rule)

    def times_on(self, day: date) -> Sequence[int]:
        if not self.first_day <= day <= self.last_day or not self._selects(day):
            return ()
        period = self._period(day)
        if (period - self.first_period) % self.rule.interval:
            return ()
        times: Sequence[int] = self.times
        if self.rule.positions:
            picks = _cached_picks(self, period).values()
            times = sorted({seconds_of_day(wall) for wall in picks if wall.date() == day})
        if day == self.first_day:
            times = times[bisect_left(times, seconds_of_day(self.rule.start)) :]
        if day == self.last_day:
            times = times[: bisect_right(times, seconds_of_day(self.end))]
        return times

    def occurrences_at(self, wall: datetime) -> list[Any]:
        if not self.rule.positions:
            return [wall]
        period = self._period(wall.date())
        return [(period, position) for position, at in _cached_picks(self, period).items() if at == wall]

    def time_of(self, occurrence: Any) -> datetime | None:
        if not self.rule.positions:
            return super().time_of(occurrence)
        period, position = occurrence
        return _cached_picks(self, period).get(position)

    def _selects(self, day: date) -> bool:
        return day in _selected_days(self.rule.days, day.year)

    def _period(self, day: date) -> int:
        """The number of the day, week, month or year that this day is in."""
        match self.rule.frequency:
            case "DAILY":
                return day.toordinal()
            case "WEEKLY":  # day 1 was a Monday
                return (day.toordinal() - 1 - self.rule.days.week_start) // 7
            case "MONTHLY":
                return day.year * 12 + day.month - 1
        return _middle_of_week(day, self.rule.days).year if self.rule.days.weeks else day.year

    def _first_day_of(self, period: int) -> date:
        match self.rule.frequency:
            case "DAILY":
                return date.fromordinal(period)
            case "WEEKLY":
                return date.fromordinal(period * 7 + 1 + self.rule.days.week_start)
            case "MONTHLY":
                return date(period // 12, period % 12 + 1, 1)
        return date(period, 1, 1)

    def _picks(self, period: int) -> Mapping[int, datetime]:
        """The local time at each of BYSETPOS's positions among all those in a period."""
        first, length = self._first_day_of(period), LONGEST_PERIOD[self.rule.frequency].days
        nearby = (first + number * DAY for number in range(-3, length + 3))  # a week can span New Year
        days = [
            day for day in nearby if self._period(day) == period and self._selects(day) and self.counted(day)
        ]
        picks = {}
        for position in self.rule.positions:
            if abs(position) <= len(days) * len(self.times):
                day, time = divmod(position - 1 if position > 0 else position, len(self.times))
                picks[position] = datetime.fromordinal(days[day].toordinal()) + self.times[time] * SECOND
        return picks

    def _occurrence(self, number: int) -> datetime:
        """The local time of the occurrence with this number, or of the last if there are fewer."""
        wall = self.rule.start - SECOND
        while number and (walls := [*islice(self.times_after(wall), number)]):
            wall, number = walls[-1], number - len(walls)
            if number and wall.year - self.first_day.year > 100:
                raise ValidationError(_("Its COUNT lasts for more than 100 years. Leave it out."))
        return wall


_cached_picks = lru_cache(maxsize=4_096)(RulePattern._picks)


@lru_cache(maxsize=1_024)
def _selected_days(days: DayFilter, year: int) -> frozenset[date]:
    # Given both plain and numbered weekdays at once, dateutil would need a day to match both.
    plain = [rrule.weekday(day) for day, nth in days.weekdays if not nth]
    numbered = [rrule.weekday(day, nth) for day, nth in days.weekdays if nth]
    return frozenset(
        moment.date()
        for weekdays in ([plain, numbered] if days.weekdays else [list(rrule.weekdays)])
        if weekdays
        for moment in rrule.rrule(
            rrule.YEARLY,
            dtstart=datetime(year, 1, 1),
            interval=MAXYEAR,  # so that it stops after this year
            bymonth=days.months or (range(1, 13) if days.counts_in_month else None),
            byyearday=days.year_days or None,
            bymonthday=days.month_days or None,
            byweekday=weekdays,
        )
        if not days.weeks or _is_in_weeks(moment.date(), days)
    )


def _middle_of_week(day: date, days: DayFilter) -> date:
    """A week belongs to the year that has four of its days, and so its middle one."""
    return day + (3 - (day.weekday() - days.week_start) % 7) * DAY


def _is_in_weeks(day: date, days: DayFilter) -> bool:
    middle = _middle_of_week(day, days)
    before, after = (middle - date(middle.year, 1, 1)).days, (date(middle.year, 12, 31) - middle).days
    return before // 7 + 1 in days.weeks or -(after // 7 + 1) in days.weeks
