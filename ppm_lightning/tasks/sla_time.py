"""The task that an SLA adds: the time on its clock until the milestone."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from ppm_lightning.distributions import Histogram
from ppm_lightning.sla import Sla
from ppm_lightning.sla.clock import ClockReadings, find_activities
from ppm_lightning.sla.working_time import DAY
from ppm_lightning.tasks.base import Task
from ppm_lightning.tasks.duration import EventTime
from ppm_lightning.tasks.duration_losses import (
    SECOND,
    HistogramLoss,
    compute_edge_errors,
    compute_likelihood_loss,
    compute_surviving_fractions,
    fit_log_prior,
)
from ppm_lightning.tasks.exposure import compute_recency_rate

_WAIT_COLUMN_COUNT = 3
_BRIER_WEIGHT = 20
_TASK_WEIGHT = 4
"""At the weight of the other tasks, the shared features underfit the rare cases that breach."""
_MAX_LOG_RATIO = 10
"""Bins below the wait are not normalized, so their probabilities could overflow."""
_MAX_EDGE_RATIO, _MAX_SUBDIVISIONS = 1.5, 10


class SlaTimeLoss(HistogramLoss):
    """A `HistogramLoss` in clock time.

    A target ends with the event's wait in calendar days and in clock days, and the sampler's recency rate.

    After a wait, the output corrects the histogram at the event, and only its part beyond the wait's clock time is
    scored. `SlaTime.apply_calibration` truncates it there. The few wait samples before a milestone could not learn
    that clock time from calendar features.

    Waits are sampled in calendar time. A sample has used the same fraction of the wait's clock time as of its weekly
    working hours. That is exact unless the wait spans a holiday or a DST transition.
    """

    adds_event_output = True

    def __init__(self, task: "SlaTime") -> None:
        super().__init__(task)
        working_time = task.sla.clock.working_time
        starts, ends = (torch.tensor(working_time.typical_week, dtype=torch.float64) / DAY).float().T
        self.shift_starts = nn.Buffer(starts.clone(), persistent=False)
        self.shift_lengths = nn.Buffer(ends - starts, persistent=False)
        self.max_wait_days = max(task.config.max_wait_days, SECOND)
        self.scale *= _TASK_WEIGHT if task.config.scale_loss else 1
        self.weekly_days = working_time.weekly_total / DAY

    @staticmethod
    def fit_state(task: Any, timeline: pd.DataFrame) -> dict[str, Any]:
        converted, clock = task.convert_to_clock_time(timeline), task.sla.clock
        state = HistogramLoss.fit_state(task, converted)
        edges = _subdivide_bins(state["edges"], state["median"])
        observed, censored = task.compute_censoring(timeline)
        is_censored, has_loss = censored > observed, (observed + censored > 0) & timeline["has_real_times"].to_numpy()
        days = np.where(is_censored, converted["until_now"], task.target(timeline))
        prior = fit_log_prior(edges, days[has_loss], is_censored[has_loss])
        if clock.pause_after or not clock.working_time.is_continuous:  # Weekly profiles apply to calendar time.
            del state["profiles"]
        del state["waiting_prior"]
        return state | {"edges": edges, "waiting_edges": edges, "prior": prior}

    @staticmethod
    def build_targets(task: Any, timeline: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        converted = task.convert_to_clock_time(timeline)
        targets, has_loss = HistogramLoss.build_targets(task, converted)
        rates = np.full(len(timeline), compute_recency_rate(timeline, 0.5) * task.config.favors_recent_waits)
        return np.column_stack([targets, timeline["wait"], converted["wait"], rates]).astype(np.float32), has_loss

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        return super().forward(output, target[:, :-_WAIT_COLUMN_COUNT])

    def compute_wait_loss(self, output: Tensor, target: Tensor, wait_days: Tensor) -> Tensor:
        """Return the truncated likelihood loss plus the mean Brier score over the edges, where a limit may fall."""
        week_times, codes, days, observed, *censoring, total_days, total_clock_days, recency_rates = target.T
        start, sample, end = (self._integrate_shifts(week_times + each) for each in (0, wait_days, total_days))
        clock_wait = ((sample - start) / (end - start).clamp(min=1e-9)).clamp(0, 1) * total_clock_days
        edges, logits = self.bins.edges, self.bins.adjust_logits(output, week_times, codes)
        fractions = compute_surviving_fractions(edges, clock_wait.where(clock_wait > 0, edges[0]))
        log_probabilities = (logits - (logits + fractions.log()).logsumexp(1, keepdim=True)).clamp(max=_MAX_LOG_RATIO)
        censoring_days, censored = censoring or (None, 0)
        cdf = (log_probabilities.exp() * fractions)[:, :-1].cumsum(1)
        errors = compute_edge_errors(cdf, edges, days.where(observed > censored, torch.inf), censoring_days)
        # Waits are sampled in proportion to open_probability, which must not be counted a second time.
        likelihood_loss = compute_likelihood_loss(log_probabilities, edges, days, observed, *censoring)
        loss = likelihood_loss / (observed + censored).clamp(min=1e-9) + _BRIER_WEIGHT * errors.mean(1)
        return loss * self._compute_importance_weights(wait_days, total_days, recency_rates) * self.scale

    def to_wait_distribution(self, output: Tensor, origins: Tensor, wait_days: Tensor) -> Histogram:
        return self.to_distribution(output, torch.stack([(origins[:, 0] - wait_days) % 7, origins[:, 1]], 1))

    def _compute_importance_weights(self, wait_days: Tensor, total_days: Tensor, recency_rates: Tensor) -> Tensor:
        """Make a sample's expected weight depend on its own time, and not on how long its wait went on to last.

        The sampler takes the recency at the middle of a wait, which favours long waits, and caps their exposure.
        """
        recency = (recency_rates * (wait_days - total_days / 2)).exp()
        return recency * total_days.clamp(min=self.max_wait_days) / wait_days.clamp(min=self.max_wait_days)

    def _integrate_shifts(self, days: Tensor) -> Tensor:
        """Return the working days within `days` from a Monday 00:00."""
        weeks = (days / 7).floor()
        in_week = ((days - 7 * weeks)[:, None] - self.shift_starts).clamp(min=0).minimum(self.shift_lengths).sum(1)
        return weeks * self.weekly_days + in_week


class SlaTime(EventTime):
    """The time on an SLA's clock, in days of 24 hours, until the milestone or else until the end of the case.

    It is always learnt as a histogram, in which an open case before its milestone is censored.

    Args:
        sla: The contents of the SLA file. The option `sla` adds this task.
    """

    name = "sla_time"

    def __init__(self, sla: dict[str, Any]) -> None:
        super().__init__()
        self.sla = Sla.load(sla)
        self.init_args = {"sla": self.sla.contents}

    @property
    def loss_class(self) -> type[HistogramLoss]:
        return SlaTimeLoss

    def target(self, timeline: pd.DataFrame) -> pd.Series:
        readings = self._read_clock(timeline)
        return pd.Series((readings.used[readings.last_rows] - readings.used) / DAY, timeline.index)

    def mask(self, timeline: pd.DataFrame) -> pd.Series:
        is_pending, is_case_pending = self.sla.clock.find_pending(timeline)
        has_stopped = timeline["is_finished"] | ~is_case_pending
        return has_stopped & is_pending & timeline["is_prefix"] & timeline["has_real_times"]

    def compute_censoring(self, timeline: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        is_pending, is_case_pending = self.sla.clock.find_pending(timeline)
        censored = timeline["open_probability"].to_numpy() * is_case_pending
        return (1 - censored) * is_pending * timeline["is_prefix"].to_numpy(), censored

    def convert_to_clock_time(self, timeline: pd.DataFrame) -> pd.DataFrame:
        """Return `timeline` with `wait` and `until_now` on the clock, and without prefixes from the milestone on.

        For the censoring time of a case that has reached the milestone, the clock continues without pauses.
        """
        readings, working_time = self._read_clock(timeline), self.sla.clock.working_time
        last_rows, is_pending = readings.last_rows, readings.is_pending
        stopped = working_time.measure_durations(readings.times, readings.wait_ends, self.config.timezone) * ~is_pending
        totals = (readings.waits + stopped).cumsum()
        return timeline.assign(
            wait=readings.waits / DAY,
            until_now=(totals[last_rows] - totals + readings.waits + stopped) / DAY,
            is_prefix=timeline["is_prefix"] & is_pending,
            in_window=timeline["in_window"] & is_pending,
        )

    def compute_follow_up_days(self, timeline: pd.DataFrame) -> np.ndarray:
        is_pending, _ = self.sla.clock.find_pending(timeline)
        return np.where(is_pending, self.convert_to_clock_time(timeline)["until_now"], np.nan)

    def convert_waits(self, timeline: Any, rows: np.ndarray, wait_days: np.ndarray) -> np.ndarray:
        starts = timeline.timestamp[rows].to_numpy("datetime64[us]").view(np.int64)
        ends = starts + (wait_days * DAY).round().astype(np.int64)
        durations = self.sla.clock.working_time.measure_durations(starts, ends, self.config.timezone)
        return durations * ~find_activities(timeline.activity[rows], self.sla.clock.pause_after) / DAY

    def fit_calibration(self, distribution: Any, timeline: pd.DataFrame) -> None:
        """The wait head would not share a drift factor that is measured at events."""

    def apply_calibration(self, distribution: Any, wait_days: Tensor | None) -> Histogram:
        return distribution if wait_days is None else distribution.truncate(wait_days)

    def build_case_columns(self, fields: dict[str, np.ndarray], last_events: dict[str, Any]) -> dict[str, Any]:
        """The predictor adds the SLA's columns, which also depend on the limits."""
        return {}

    def _read_clock(self, timeline: pd.DataFrame) -> ClockReadings:
        return self.sla.clock.compute_readings(timeline, self.config.timezone)


def _subdivide_bins(edges: Tensor, median: float) -> Tensor:
    """Divide each bin above `median` geometrically, so that a limit within a wide bin is not merely interpolated."""
    parts = [edges[:1].numpy()]
    for start, end in pairwise(edges.tolist()):
        count = (
            min(math.ceil(math.log(end / start, _MAX_EDGE_RATIO)), _MAX_SUBDIVISIONS)
            if start >= median and start > 0
            else 1
        )
        parts.append(np.geomspace(start, end, count + 1)[1:] if count > 1 else np.array([end]))
    return torch.from_numpy(np.concatenate(parts, dtype=np.float32))


def get_trained_sla(tasks: Sequence[Task]) -> Sla | None:
    return next((task.sla for task in tasks if isinstance(task, SlaTime)), None)
