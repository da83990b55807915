"""`ProcessState`: a log as of now, with the model that continues it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from ppm_lightning.calendars import find_holidays
from ppm_lightning.data import Preprocessor, Timeline
from ppm_lightning.data.case_status import rewind_log
from ppm_lightning.errors import UserError
from ppm_lightning.estimators import Estimator
from ppm_lightning.inference.planning.clock import ProcessClock
from ppm_lightning.logs import EventLog
from ppm_lightning.logs.event_log import DAY, compute_days_since
from ppm_lightning.tasks import NextActivity, NextTime

WEEK_DAYS = 7
MAX_WEEKS = 104
HISTORY_WEEKS = 78
"""Only the open cases and the events of this many weeks affect a forecast or a simulation."""
RECENT_WEEKS = 26
"""The period from which working hours, resources and capacities are estimated."""
INCOMPLETE_LOG = (
    "The log has too few finished cases to show the whole process. Export the finished cases of the last months too."
)
_MIN_FINISHED_CASES = 5


@dataclass(frozen=True)
class ProcessState:
    """What is known at `now`. In this package, a day is a number of days since `now`, so past days are negative.

    Attributes:
        timeline: The events of `log`, in the same rows.
        calendar: The country whose holidays apply.
    """

    estimator: Estimator
    preprocessor: Preprocessor
    log: EventLog
    timeline: Timeline
    now: pd.Timestamp
    calendar: str | None = None

    def rewind(self, weeks: int) -> Self:
        """Return the state as an export that many `weeks` ago would have shown it."""
        now = self.now - weeks * WEEK_DAYS * DAY
        log = rewind_log(self.log, now, self.preprocessor.options)
        return replace(self, log=log, timeline=self.preprocessor.transform(log, validate=False), now=now)

    @property
    def can_roll_out(self) -> bool:
        return all(self.estimator.get_task(task.name) for task in (NextActivity, NextTime))

    @property
    def is_complete(self) -> bool:
        """False for an export of the open cases alone, which lacks most arrivals and events."""
        finished_count = int(self.timeline.is_finished[self.timeline.last_rows].sum())
        if quantiles := self.preprocessor.context_quantiles:
            return quantiles.has_enough_finished_cases(finished_count, len(self.timeline))
        return finished_count >= _MIN_FINISHED_CASES

    @cached_property
    def open_probability(self) -> np.ndarray:
        """Each case's probability of being open."""
        return self.timeline.open_probability[self.timeline.last_rows].astype(float)

    @cached_property
    def wait_days(self) -> np.ndarray:
        """The days since each case's last event."""
        return compute_days_since(self.timeline.timestamp[self.timeline.last_rows], self.now)

    @cached_property
    def event_days(self) -> np.ndarray:
        """The day of each event by the local clock, on which every week has the same hours."""
        local_times = self.timeline.timestamp.tz_localize(None).to_numpy()
        return (local_times - self.now.tz_localize(None).to_datetime64()) / DAY.to_timedelta64()

    @cached_property
    def history_weeks(self) -> int:
        """The number of whole weeks that the log covers, from 1 to `HISTORY_WEEKS`."""
        first_day = self.event_days.min(where=self.timeline.has_real_times, initial=0)
        return int(np.clip(-first_day // WEEK_DAYS, 1, HISTORY_WEEKS))

    @cached_property
    def recent_rows(self) -> np.ndarray:
        """The events of the last `RECENT_WEEKS` weeks that have any."""
        return self.select_recent(np.arange(len(self.timeline)))

    @cached_property
    def clock(self) -> ProcessClock:
        """The working time of the process."""
        return self.fit_clock(self.recent_rows)

    def select_recent(self, rows: np.ndarray) -> np.ndarray:
        """Return those of `rows` that have real times within `RECENT_WEEKS` of the latest one."""
        rows = rows[self.timeline.has_real_times[rows]]
        days = self.event_days[rows]
        return rows[days > days.max(initial=-np.inf) - RECENT_WEEKS * WEEK_DAYS]

    def fit_clock(self, rows: np.ndarray) -> ProcessClock:
        """Return the clock that advances at the hours of the week of the events at `rows`, except on holidays."""
        local_now = self.now.tz_localize(None)
        monday = local_now.normalize() - (local_now.weekday() + HISTORY_WEEKS * WEEK_DAYS) * DAY
        clock = ProcessClock.fit(self.event_days[rows], (local_now - monday) / DAY)
        if not self.calendar:
            return clock
        return clock.with_holidays(find_holidays(self.calendar, monday, HISTORY_WEEKS + MAX_WEEKS + 1))

    def compute_recency_weights(self, rows: np.ndarray, half_life_days: float) -> np.ndarray:
        """Return a weight for each of `rows` that halves with every `half_life_days` of age. They add up to 1."""
        days = self.event_days[rows]
        weights = 0.5 ** ((days.max(initial=-np.inf) - days) / half_life_days)
        return weights / weights.sum()

    def to_timestamps(self, days: np.ndarray) -> pd.DatetimeIndex:
        """Return the times of future `days`, which are rounded up to seconds."""
        local_times = self.now.tz_localize(None) + pd.to_timedelta(days, "D").ceil("s")
        is_summer_time = np.zeros(len(days), bool)  # An ambiguous time is the later one.
        return local_times.tz_localize(self.now.tz, is_summer_time, "shift_forward").as_unit(
            self.timeline.timestamp.unit
        )


def check_weeks(weeks: int) -> None:
    if not (isinstance(weeks, int | np.integer) and 1 <= weeks <= MAX_WEEKS):
        raise UserError(f"`weeks` takes an integer from 1 to {MAX_WEEKS}; got {weeks}.")
