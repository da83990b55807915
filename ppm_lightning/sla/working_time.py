"""Arithmetic in working time. Timestamps and durations are in integer microseconds, so results are exact."""

from dataclasses import dataclass, field
from datetime import date
from functools import lru_cache

import numpy as np
import pandas as pd

from ppm_lightning.calendars import find_working_days, list_holidays

MINUTE = 60_000_000
HOUR = 60 * MINUTE
DAY = 24 * HOUR
WEEK = 7 * DAY

type Intervals = tuple[tuple[int, int], ...]
"""Disjoint (start, end) pairs in ascending order, in wall-clock time since Monday 00:00. None spans a midnight."""

ALL_WEEK: Intervals = tuple((day * DAY, (day + 1) * DAY) for day in range(7))
# Earlier and later timestamps are placeholders. Clipping them bounds the size of the table of working periods.
_MIN_TIME, _MAX_TIME = np.array(["1900-01-01", "2200-01-01"], "datetime64[us]").view(np.int64)
_MIN_WORKING_WEEKS_PER_YEAR = 26


@dataclass(frozen=True)
class WorkingTime:
    """When a clock runs.

    Attributes:
        hours: The weekly working hours. None means the whole of each working day of `calendar`, or else always.
        calendar: The country whose public holidays are excluded.
        holidays: Other excluded dates. They differ from year to year, so equality ignores them.
    """

    hours: Intervals | None = None
    calendar: str | None = None
    holidays: tuple[date, ...] = field(default=(), compare=False)

    @property
    def is_continuous(self) -> bool:
        return self.hours in (None, ALL_WEEK) and not (self.calendar or self.holidays)

    @property
    def typical_week(self) -> Intervals:
        """The working hours of a week without holidays. A calendar's weekend is approximated by Saturday and Sunday."""
        return self.hours or (ALL_WEEK[:5] if self.calendar else ALL_WEEK)

    @property
    def weekly_total(self) -> int:
        return sum(end - start for start, end in self.typical_week)

    def measure_durations(self, starts: np.ndarray, ends: np.ndarray, timezone: str) -> np.ndarray:
        """Return the working time from each of `starts` to each of `ends`."""
        if self.is_continuous:
            return ends - starts
        times = np.stack([starts, ends]).clip(_MIN_TIME, _MAX_TIME)
        totals = self._get_periods(times, 0, timezone).integrate(times)
        return totals[1] - totals[0]

    def add_durations(self, starts: np.ndarray, durations: np.ndarray, timezone: str) -> np.ndarray:
        """Return the earliest time at which each of `durations` of working time has passed since its start."""
        if self.is_continuous:
            return starts + durations
        starts = starts.clip(_MIN_TIME, _MAX_TIME)
        max_duration = int(durations.max(initial=0))
        closed_year_count = len(self.holidays) // 52
        extra_years = max_duration // (_MIN_WORKING_WEEKS_PER_YEAR * self.weekly_total) + closed_year_count
        periods = self._get_periods(starts, extra_years, timezone)
        return np.maximum(periods.invert(periods.integrate(starts) + durations), starts)

    def _get_periods(self, times: np.ndarray, extra_years: int, timezone: str) -> "_Periods":
        first, last = np.array([times.min(), times.max()], "datetime64[us]").astype("datetime64[Y]").astype(int) + 1970
        return _build_periods(self, self.holidays, timezone, range(first - 1, last + extra_years + 2))


@dataclass(frozen=True)
class _Periods:
    """Consecutive working periods in UTC. `totals` has the working time before each, followed by that of all."""

    starts: np.ndarray
    totals: np.ndarray

    def integrate(self, times: np.ndarray) -> np.ndarray:
        indexes = (np.searchsorted(self.starts, times, side="right") - 1).clip(0)
        return np.minimum(self.totals[indexes] + (times - self.starts[indexes]).clip(0), self.totals[indexes + 1])

    def invert(self, totals: np.ndarray) -> np.ndarray:
        indexes = (np.searchsorted(self.totals, totals) - 1).clip(0, len(self.starts) - 1)
        return self.starts[indexes] + totals - self.totals[indexes]


@lru_cache(64)
def _build_periods(working_time: WorkingTime, holidays: tuple[date, ...], timezone: str, years: range) -> _Periods:
    dates = pd.date_range(f"{years.start}-01-01", f"{years.stop}-01-01", inclusive="left", unit="us")
    if working_time.calendar and working_time.hours:
        holidays = (*holidays, *list_holidays(working_time.calendar, years))
    elif working_time.calendar:
        dates = dates[find_working_days(working_time.calendar, dates)]
    dates = dates.difference(pd.DatetimeIndex(holidays)).as_unit("us")
    midnights, weekdays = dates.to_numpy().view(np.int64), dates.day_of_week.to_numpy()
    bounds = np.concatenate(
        [
            midnights[weekdays == start // DAY, None] + np.array([start, end]) - start // DAY * DAY
            for start, end in working_time.hours or ALL_WEEK
        ]
    )
    local = pd.DatetimeIndex(np.sort(bounds.ravel()).view("datetime64[us]"))
    # A repeated wall-clock time means its first occurrence, and a skipped one the moment of the transition.
    instants = local.tz_localize(timezone, ambiguous=np.ones(len(local), bool), nonexistent="shift_forward")
    starts, ends = instants.to_numpy("datetime64[us]").view(np.int64).reshape(-1, 2).T
    return _Periods(starts.copy(), np.append(0, (ends - starts).cumsum()))
