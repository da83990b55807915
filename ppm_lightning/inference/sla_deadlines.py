"""The deadlines of an SLA, and the choice between a run's SLA and the one that is given for a prediction."""

import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
from pandas.arrays import DatetimeArray

from ppm_lightning.data import Timeline
from ppm_lightning.errors import UserError
from ppm_lightning.formatting import format_count, format_values
from ppm_lightning.logs import EventLog
from ppm_lightning.logs.attributes import get_latest_values
from ppm_lightning.sla import Sla, SlaSource
from ppm_lightning.sla.clock import ClockReadings
from ppm_lightning.sla.working_time import DAY
from ppm_lightning.tasks import RemainingTime, Task
from ppm_lightning.tasks.sla_time import get_trained_sla

NO_SLA = "none"
"""The value of `sla` that disables the run's SLA."""
PENDING_STATUSES = ("running", "paused")
_NAT = np.iinfo(np.int64).min


def resolve_sla(tasks: list[Task], source: SlaSource | None, has_deadline: bool) -> Sla | None:
    """Return the SLA that applies: `source`, or else the run's unless a deadline is given."""
    trained = get_trained_sla(tasks)
    if source is None or source == NO_SLA:
        return None if has_deadline or source else trained
    if has_deadline:
        raise UserError("Set either `sla` or `deadline`, not both.")
    sla = Sla.load(source)
    if is_learnt(sla, tasks) or (sla.clock.runs_to_case_end and any(isinstance(t, RemainingTime) for t in tasks)):
        return sla
    if trained is None:
        raise UserError("This model has not learnt the time to the SLA's milestone. Fit a model with this `sla`.")
    raise UserError(
        f"The SLA differs from the model's in {format_values(sla.clock.list_differences(trained.clock))}. Only "
        "'within' and 'holidays' can change after training, so fit a model with this `sla`."
    )


def is_learnt(sla: Sla, tasks: list[Task]) -> bool:
    """Return whether one of `tasks` predicts the time on the clock of `sla`."""
    trained = get_trained_sla(tasks)
    return trained is not None and not sla.clock.list_differences(trained.clock)


def choose_timezone(sla: Sla, trained_timezone: str, timeline: Timeline) -> str:
    """Return the time zone of the working hours: the run's, also for an export that is written in another."""
    timezone = str(timeline.timestamp.tz)
    if trained_timezone == "UTC" != timezone and not sla.clock.working_time.is_continuous:
        raise UserError(
            f"The model was trained with working hours in UTC, but the log is in {timezone}. "
            f"Fit a model with `data.timezone={timezone}`."
        )
    return trained_timezone


def summarize_clocks(sla: Sla, log: EventLog, timezone: str, is_finished: np.ndarray | bool) -> pd.DataFrame:
    """Return a row per case as of the log's end, indexed by its id. `is_finished` is in the order of the log's cases.

    `stop_time` is NaT while the clock has not stopped. `breached` is 1 or 0, and NaN if that is not known yet.
    """
    timeline = Timeline.from_events(log.events, log.now)
    state = SlaState.compute(sla, log, timeline, timezone)
    is_ticking = state.is_pending & np.logical_not(is_finished)
    deadlines = state.compute_deadlines(is_ticking)
    is_breached = np.where(is_ticking, log.now > deadlines, state.stop_times > deadlines)
    columns = {
        "has_milestone": ~state.is_pending,
        "stop_time": pd.Series(state.stop_times).mask(is_ticking).array,
        "deadline": deadlines,
        "breached": np.where(deadlines.isna() | (is_ticking & ~is_breached), np.nan, is_breached),
    }
    return pd.DataFrame(columns, pd.Index(timeline.case_id[timeline.starts], name="case_id"))


@dataclass(frozen=True)
class SlaState:
    """An SLA's clock for the cases of a timeline, as of its `now`. Durations are in microseconds.

    Attributes:
        readings: The clock at each event.
        stop_rows: The row of each case's milestone, or of its last event if it has not reached the milestone.
        limits: Each case's limit, which is 0 if it has none.
    """

    sla: Sla
    timezone: str
    timeline: Timeline
    readings: ClockReadings
    stop_rows: np.ndarray
    limits: np.ndarray

    @classmethod
    def compute(cls, sla: Sla, log: EventLog, timeline: Timeline, timezone: str) -> "SlaState":
        """`timeline` has the events of `log`. A limit follows the latest value of `sla.by` up to the milestone."""
        readings, last_rows = sla.clock.compute_readings(timeline, timezone), timeline.last_rows
        pending_counts = np.add.reduceat(readings.is_pending, timeline.starts, dtype=np.int64)
        stop_rows = np.minimum(timeline.starts + pending_counts, last_rows)
        codes, texts = get_latest_values(sla.get_limit_column(log), timeline.repeat(timeline.starts))
        used_codes, indexes = np.unique(
            np.where(codes[stop_rows] >= 0, codes[stop_rows], codes[last_rows]), return_inverse=True
        )
        limits = sla.get_limits(texts[code] for code in used_codes)[indexes]
        return cls(sla, timezone, timeline, readings, stop_rows, limits)

    @property
    def is_pending(self) -> np.ndarray:
        """Whether each case has yet to reach the milestone."""
        return self.readings.is_pending[self.timeline.last_rows]

    @property
    def stop_times(self) -> DatetimeArray:
        return self.timeline.timestamp[self.stop_rows]

    def compute_days_left(self, is_ticking: np.ndarray) -> np.ndarray:
        """Return the limit minus the clock time so far, or NaN. The clock counts up to now where `is_ticking`."""
        used = self.readings.used[self.stop_rows] + self.readings.waits[self.stop_rows] * is_ticking
        return np.where(self.limits > 0, (self.limits - used) / DAY, np.nan)

    def compute_deadlines(self, is_ticking: np.ndarray) -> DatetimeArray:
        """Return when each clock reached its limit, or else when it would without further pauses.

        A clock that `is_ticking` continues from now, and another from the event at which it stopped.
        """
        readings, timeline = self.readings, self.timeline
        # Continue from the last event at which the clock was below the limit.
        below_counts = np.add.reduceat(readings.used < timeline.repeat(self.limits), timeline.starts, dtype=np.int64)
        rows = np.minimum(timeline.starts + (below_counts - 1).clip(0), self.stop_rows)
        is_paused = is_ticking & (rows == self.stop_rows) & ~readings.is_running[rows]
        starts = np.where(is_paused, readings.wait_ends[rows], readings.times[rows])
        times = self.sla.clock.working_time.add_durations(starts, self.limits - readings.used[rows], self.timezone)
        deadlines = np.where(self.limits > 0, times, _NAT).view("datetime64[us]")
        return pd.array(deadlines).tz_localize("UTC").tz_convert(timeline.timestamp.tz)

    def compute_statuses(self, is_ticking: np.ndarray, is_overdue: np.ndarray) -> np.ndarray:
        is_running = self.readings.is_running[self.stop_rows]
        return np.select([is_ticking & is_running, is_ticking, is_overdue], [*PENDING_STATUSES, "missed"], "met")

    def warn_about_missing_limits(self, is_ticking: np.ndarray) -> None:
        if len(case_ids := self.timeline.case_id[self.stop_rows[is_ticking & (self.limits == 0)]]):
            warnings.warn(
                f"The {self.sla.by} is empty in {format_count(len(case_ids), 'open case')}, so the SLA gives no "
                f"deadline to {format_values(case_ids, 5)}. Add a 'default' beside its 'values'.",
                stacklevel=5,
            )
