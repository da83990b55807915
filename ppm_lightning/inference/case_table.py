"""The columns of a table of predictions, with a row per case."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from pandas.arrays import DatetimeArray

from ppm_lightning.data import Preprocessor, Timeline
from ppm_lightning.data.case_status import MIN_OPEN_PROBABILITY, UNCERTAIN_RANGE
from ppm_lightning.estimators.base import Distributions, Estimator
from ppm_lightning.inference.deadlines import Allowances, compute_late_probability
from ppm_lightning.inference.sla_deadlines import SlaState, is_learnt
from ppm_lightning.logs.event_log import add_days, compute_days_since, compute_days_until
from ppm_lightning.tasks import DecodeOptions, NextTime, RemainingTime, SlaTime

type Columns = dict[str, Any]

LONG_WEEKEND_DAYS = 4
_BOUND_SUFFIXES = {"answer": "", "low": "_low", "high": "_high"}


@dataclass
class CaseTable:
    """Predicts each case of `timeline` as of `now`, and builds the columns. Each array has one entry per case."""

    estimator: Estimator
    preprocessor: Preprocessor
    timeline: Timeline
    now: pd.Timestamp
    options: DecodeOptions

    def __post_init__(self) -> None:
        timeline, rows = self.timeline, self.timeline.last_rows
        self.last_events = {name: values.take(rows) for name, values in timeline.get_columns().items()}
        self.last_events["wait"] = self.wait_days = compute_days_since(self.last_events["timestamp"], self.now)
        self.as_of = pd.array([self.now.tz_convert(timeline.timestamp.tz)], timeline.timestamp.dtype).repeat(len(rows))
        self.open_probability = probability = self.last_events["open_probability"]
        self.is_open = probability >= MIN_OPEN_PROBABILITY
        self.is_uncertain = (probability >= UNCERTAIN_RANGE[0]) & (probability < UNCERTAIN_RANGE[1])

    @cached_property
    def distributions(self) -> Distributions:
        return self.estimator.predict_distributions(self.timeline, self.timeline.last_rows, self.wait_days)

    @cached_property
    def fields(self) -> dict[str, dict[str, np.ndarray]]:
        """Each task's summary of its distribution."""
        summaries = {
            task.name: task.summarize(self.distributions[task.name], self.options) for task in self.estimator.tasks
        }
        fields = {name: {key: x.numpy() for key, x in summary.items()} for name, summary in summaries.items()}
        if (next_time := fields.get(NextTime.name)) and (remaining := fields.get(RemainingTime.name)):
            # The next event cannot come after the last one.
            fields[NextTime.name] = {name: np.fmin(days, remaining[name]) for name, days in next_time.items()}
        return fields

    def build_columns(self) -> Columns:
        """Return the columns that need no option."""
        last_events = self.last_events
        columns = {"case_id": last_events["case_id"], "prefix_length": last_events["position"]}
        for task in self.estimator.tasks:
            columns |= task.build_case_columns(self.fields[task.name], last_events)
        wait_limits = self.preprocessor.status.wait_limit_days
        stall_days = wait_limits[last_events["code"].clip(0)].clip(min=min(LONG_WEEKEND_DAYS, wait_limits[0]))
        return {
            **columns,
            **self._build_days_left_columns(),
            "status": np.where(self.is_open, "open", "finished"),
            "open_probability": self.open_probability,
            "status_uncertain": self.is_uncertain,
            "stalled": self.is_open & (self.wait_days > stall_days),
            "as_of": self.as_of,
            "case_start": self.timeline.timestamp[self.timeline.starts],
            "last_activity": last_events["activity"],
            "last_event_time": last_events["timestamp"],
            "last_resource": last_events["resource"],
        }

    def build_deadline_columns(self, due: DatetimeArray) -> tuple[Columns, Allowances]:
        """Return the columns for deadlines at which the cases must have ended."""
        allowances = Allowances(compute_days_until(self.as_of, due), np.ones(len(due), bool))
        return self._build_lateness_columns(due, allowances, self.last_events["timestamp"]), allowances

    def build_sla_columns(self, state: SlaState) -> tuple[Columns, Allowances]:
        is_ticking = state.is_pending & self.is_open
        due, is_on_clock = state.compute_deadlines(is_ticking), is_learnt(state.sla, self.estimator.tasks)
        if is_on_clock:
            days = state.compute_days_left(state.is_pending)
            allowances = Allowances(days, state.is_pending, state.sla.clock, state.timezone)
            columns = self._build_lateness_columns(due, allowances, state.stop_times)
        else:
            columns, allowances = self.build_deadline_columns(due)
        columns["sla_status"] = state.compute_statuses(is_ticking, columns["overdue"])
        columns["sla_hours_left"] = 24 * state.compute_days_left(is_ticking)
        for key, suffix in _BOUND_SUFFIXES.items() if is_on_clock else ():
            columns[f"sla_hours_needed{suffix}"] = 24 * self.fields[SlaTime.name][key] * is_ticking
        return columns, allowances

    def _build_days_left_columns(self) -> Columns:
        if not (task := self.estimator.get_task(RemainingTime.name)):
            return {}
        remaining, has_ended = self.fields[task.name], ~self.is_open & ~self.is_uncertain
        columns: Columns = {
            f"days_left{suffix}": np.where(has_ended, 0, remaining[key]) for key, suffix in _BOUND_SUFFIXES.items()
        }
        # The log has no case of this total duration, so such an upper bound is extrapolated.
        max_duration = self.last_events["elapsed"] + self.wait_days + remaining["high"]
        columns["days_left_high"][~has_ended & (max_duration > task.state.get("log_span_days", np.inf))] = np.nan
        columns["expected_end"] = add_days(self.as_of, remaining["answer"])
        columns["expected_end"][has_ended] = self.last_events["timestamp"][has_ended]
        return columns

    def _build_lateness_columns(self, due: DatetimeArray, allowances: Allowances, stops: DatetimeArray) -> Columns:
        """P(late) = P(open) * P(late | open) + P(finished) * [the clock `stops` after the deadline]."""
        is_pending, is_past_due = allowances.is_pending, compute_days_until(due, self.as_of) > 0
        late_if_open = compute_late_probability(self.distributions[allowances.task_name], allowances.days)
        late_if_open[is_past_due] = 1
        late_if_finished = np.where(due.isna(), np.nan, compute_days_until(due, stops) > 0)
        mixture = late_if_finished + self.open_probability * (late_if_open - late_if_finished)
        conditions = [~is_pending, self.is_uncertain, self.is_open]
        return {
            "deadline": due,
            "overdue": np.where(self.is_open & is_pending, is_past_due, late_if_finished == 1),
            "late_probability": np.select(conditions, [late_if_finished, mixture, late_if_open], late_if_finished),
        }
