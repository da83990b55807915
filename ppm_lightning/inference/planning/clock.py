"""`ProcessClock`: working time, as the hours of the week at which a log has events."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from ppm_lightning.week_clock import HOURS_PER_WEEK, WeekClock

_EPSILON_DAYS = 1e-7


@dataclass(frozen=True)
class ProcessClock:
    """Converts between days since now and working days since now. A week without holidays has 7 of each.

    Attributes:
        regular: The clock of a week without holidays.
        actual: The clock with holidays, over whole weeks from a past Monday.
        origin: The days from that Monday 00:00 to now.
    """

    regular: WeekClock
    actual: WeekClock
    origin: float

    @classmethod
    def fit(cls, event_days: np.ndarray, origin: float) -> Self:
        """Make each hour's rate proportional to its number of events. The clock stops in an hour without any."""
        hours = np.floor((event_days + origin + _EPSILON_DAYS) * 24).astype(int) % HOURS_PER_WEEK
        counts = np.bincount(hours, minlength=HOURS_PER_WEEK) if len(hours) else np.ones(HOURS_PER_WEEK)
        clock = WeekClock(torch.from_numpy(counts / counts.mean())[None])
        return cls(clock, clock, origin)

    def with_holidays(self, is_holiday: np.ndarray) -> Self:
        return replace(self, actual=self.regular.with_days_off(is_holiday))

    def without_holidays(self) -> Self:
        return replace(self, actual=self.regular)

    @property
    def longest_day(self) -> float:
        """The working days in the busiest day of the week."""
        return float(self.regular.rates.view(7, 24).mean(1).max())

    def to_working_days(self, days: np.ndarray) -> np.ndarray:
        return self.actual.to_working_days(self._origins, torch.tensor(days, dtype=torch.float64)[None])[0].numpy()

    def to_days(self, working_days: np.ndarray) -> np.ndarray:
        """Convert future times. A time at which the clock stops maps to when it resumes."""
        return self.actual.to_calendar_days(self._origins, torch.tensor(working_days + _EPSILON_DAYS)[None])[0].numpy()

    def compute_exposures(self, first_week: int, end_week: int) -> np.ndarray:
        """Return the working time of each week in that range, relative to a week without holidays."""
        return np.diff(self.to_working_days(7 * np.arange(first_week, end_week + 1))) / 7

    @property
    def _origins(self) -> torch.Tensor:
        return torch.tensor([[self.origin, 0]], dtype=torch.float64)
