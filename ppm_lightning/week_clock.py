"""`WeekClock`: a time scale that runs faster at the hours of the week at which more happens."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from pandas.arrays import DatetimeArray
from torch import Tensor
from torch.nn import functional as F

HOURS_PER_WEEK = 168
_FIRST_MONDAY = np.datetime64("1969-12-29")


def to_local_days(timestamps: DatetimeArray, timezone: str) -> np.ndarray:
    """Return the wall-clock time in `timezone` as days since a Monday 00:00. Modulo 7 it is the time of the week."""
    return (timestamps.tz_convert(timezone).tz_localize(None).to_numpy() - _FIRST_MONDAY) / np.timedelta64(1, "D")


@dataclass(frozen=True)
class WeekClock:
    """Converts between calendar days and working days, which are the integral of a rate over calendar time.

    In each method, a row of `origins` is a start as days since Monday 00:00, and the index of its profile.

    Attributes:
        rates: Positive rates as profiles x hours, from Monday 00:00. They cover whole weeks, and then repeat.
    """

    rates: Tensor

    def to_working_days(self, origins: Tensor, days: Tensor) -> Tensor:
        """Convert rows x columns of calendar `days` since each origin."""
        starts, profiles = origins[:, :1].double(), origins[:, 1:].long()
        totals = self._integrate(profiles, starts + F.pad(days, (1, 0)))  # Column 0 is at the start.
        return totals[:, 1:] - totals[:, :1]

    def to_calendar_days(self, origins: Tensor, working_days: Tensor) -> Tensor:
        """The inverse of `to_working_days`."""
        starts, profiles, hour_count = origins[:, :1].double(), origins[:, 1:].long(), self.rates.shape[1]
        totals, period_totals = working_days + self._integrate(profiles, starts), self._cumulative[profiles, -1]
        periods = (totals / period_totals).floor()
        totals = totals - periods * period_totals
        # Adding each profile's offset makes the flattened table ascending, so that one search serves all profiles.
        offsets = torch.arange(len(self.rates))[:, None] * (self._cumulative.max() + 1)
        indexes = torch.searchsorted((self._cumulative + offsets).flatten(), totals + offsets[profiles, 0], right=True)
        hours = (indexes - 1 - profiles * (hour_count + 1)).clamp(0, hour_count - 1)
        within_hour = (totals - self._cumulative[profiles, hours]) / self.rates[profiles, hours]
        return ((periods * hour_count + hours) / 24 + within_hour - starts).clamp(min=0)

    def with_days_off(self, is_day_off: np.ndarray) -> "WeekClock":
        """Return a clock over whole weeks from this Monday, in which a day off has its profile's quietest weekday."""
        by_day = self.rates.unflatten(1, (7, 24))
        quietest = by_day[torch.arange(len(by_day)), by_day.sum(2).argmin(1)][:, None]
        by_day = by_day.repeat(1, len(is_day_off) // 7, 1)
        return WeekClock(quietest.where(torch.from_numpy(is_day_off)[:, None], by_day).flatten(1))

    @cached_property
    def _cumulative(self) -> Tensor:
        return F.pad(self.rates.cumsum(1), (1, 0)) / 24

    def _integrate(self, profiles: Tensor, days: Tensor) -> Tensor:
        hours, hour_count = (days * 24).nan_to_num(0).floor(), self.rates.shape[1]
        indexes = (hours % hour_count).long()
        completed = (hours // hour_count) * self._cumulative[profiles, -1] + self._cumulative[profiles, indexes]
        return completed + (days - hours / 24) * self.rates[profiles, indexes]
