"""The backtest's baseline: what followed earlier waits that were at least as long, after the same activity."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ppm_lightning.data.dataset import CaseDataset
from ppm_lightning.data.timeline import Timeline
from ppm_lightning.distributions import Histogram, PointEstimate
from ppm_lightning.estimators.base import Baseline, Distributions
from ppm_lightning.tasks import NextActivity, RemainingTime, Task
from ppm_lightning.tasks.calibration import compute_censored_quantiles

_MIN_SAMPLE_COUNT = 5
_BINS_PER_DOUBLING = 4
_LEVELS = torch.arange(101, dtype=torch.float64) / 100


class KaplanMeier(Baseline):
    """Predicts the remaining time, with open cases as censored, and the most frequent next activity."""

    name = "kaplan_meier"

    def fit(self, tasks: Sequence[Task], train: CaseDataset, validation: CaseDataset | None = None) -> Self:
        self.tasks = [task for task in tasks if task.name in (NextActivity.name, RemainingTime.name)]
        return self.fit_timeline(train.timeline)

    def fit_timeline(self, timeline: Timeline) -> Self:
        is_open = ~timeline.is_finished
        columns = {
            "code": timeline.code,
            "next_code": np.where(timeline.is_last, np.nan, np.roll(timeline.code, -1)),
            "wait": timeline.wait,
            "remaining": np.where(is_open, timeline.until_now, timeline.duration - timeline.elapsed),
            "is_observed": ~is_open,
        }
        self._waits = pd.DataFrame(columns)[is_open | ~timeline.is_last]
        return self

    def predict_distributions(
        self, timeline: Timeline, rows: np.ndarray, wait_days: np.ndarray | None = None
    ) -> Distributions:
        # Cases with about the same wait share one estimate, so that the cost does not grow with their number.
        wait_days = np.zeros(len(rows)) if wait_days is None else wait_days
        wait_bins = np.floor(np.log2(wait_days.clip(1e-6)) * _BINS_PER_DOUBLING)
        groups, group_indexes = np.unique(np.c_[timeline.code[rows], wait_bins], axis=0, return_inverse=True)
        by_code = dict(iter(self._waits.groupby("code")))
        estimates = [
            self._estimate(by_code.get(code, self._waits), 2 ** (wait_bin / _BINS_PER_DOUBLING))
            for code, wait_bin in groups
        ]
        indices = torch.from_numpy(group_indexes)
        days = torch.stack([quantiles for quantiles, _ in estimates])[indices]
        return {
            RemainingTime.name: Histogram(days, _LEVELS.expand_as(days)),
            NextActivity.name: PointEstimate(torch.tensor([code for _, code in estimates])[indices]),
        }

    def _estimate(self, same_activity: pd.DataFrame, wait_days: float) -> tuple[Tensor, float]:
        """Return the quantiles of the residual time, and the next activity's code (NaN if none ever followed)."""
        longer = same_activity[same_activity["wait"] > wait_days]
        next_codes = (longer if longer["next_code"].count() >= _MIN_SAMPLE_COUNT else same_activity)["next_code"]
        if longer["is_observed"].sum() < _MIN_SAMPLE_COUNT:
            longer = self._waits[self._waits["wait"] > wait_days]
        if longer.empty:
            return torch.zeros_like(_LEVELS), float(next_codes.mode().min())
        remaining, is_observed = (torch.tensor(longer[name].to_numpy()) for name in ("remaining", "is_observed"))
        quantiles = compute_censored_quantiles(remaining, torch.ones_like(remaining), is_observed, _LEVELS)
        return quantiles - wait_days, float(next_codes.mode().min())
