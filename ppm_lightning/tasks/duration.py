"""Tasks that predict a number of days."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from ppm_lightning.distributions import Distribution, Histogram, PointEstimate
from ppm_lightning.tasks.base import DecodeOptions, Fields, Task
from ppm_lightning.tasks.calibration import RatioQuantiles, compute_censored_quantiles
from ppm_lightning.tasks.duration_losses import HistogramLoss, PointLoss, get_unit
from ppm_lightning.tasks.exposure import find_truncated_events

_MAX_DRIFT_FACTOR = 2
_UNITS_PER_RATIO_OFFSET = 30


class TimeTask(Task):
    """A duration in days, under the L1 loss. With scaling, the loss of the best constant prediction is about 1."""

    main_metric, higher_is_better = "mae_days", False

    @property
    def loss_class(self) -> type[PointLoss | HistogramLoss]:
        return PointLoss

    @property
    def ratio_quantiles(self) -> RatioQuantiles | None:
        """The calibration of a point estimate, if it has been fitted."""
        quantiles = self.state.get("calibration")
        return RatioQuantiles(get_unit(self.state) / _UNITS_PER_RATIO_OFFSET, *quantiles) if quantiles else None

    def fit(self, timeline: pd.DataFrame) -> None:
        self.state = self.loss_class.fit_state(self, timeline)

    def build_loss_targets(self, timeline: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        return self.loss_class.build_targets(self, timeline)

    def compute_recency_weights(self, timeline: pd.DataFrame) -> np.ndarray | None:
        return self.loss_class.compute_recency_weights(timeline)

    def make_loss(self) -> PointLoss | HistogramLoss:
        return self.loss_class(self)

    def make_head(self, width: int) -> nn.Module:
        return self.make_loss().make_head(self.head, width)

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        unit = get_unit(self.state) if self.config.scale_loss else 1
        return self.criterion(output / unit, target / unit) if self.criterion else (output - target).abs() / unit

    def decode(self, output: Tensor, decoding: DecodeOptions) -> Fields:
        return self.summarize(self.make_loss().to_distribution(output), decoding)

    def summarize(self, distribution: Any, options: DecodeOptions) -> Fields:
        """Return the median as "answer", and the central interval as "low" and "high" (NaN if it is unknown)."""
        median = distribution.quantile(0.5)
        if options.interval is None:
            return {"answer": median}
        tail = (1 - options.interval) / 2
        if isinstance(distribution, PointEstimate):
            if (quantiles := self.ratio_quantiles) is None:
                return {"answer": median, "low": median * torch.nan, "high": median * torch.nan}
            distribution = quantiles.to_distribution(median.float())
            tail = quantiles.find_tail_probability(options.interval)
        return {"answer": median, "low": distribution.quantile(tail), "high": distribution.quantile(1 - tail)}

    def fit_calibration(self, distribution: Histogram | PointEstimate, timeline: pd.DataFrame) -> None:
        median = distribution.quantile(0.5)
        is_observed = torch.tensor((self.mask(timeline) & timeline["in_window"]).to_numpy(bool))
        target = torch.tensor(self.encode(timeline), dtype=torch.float32)
        if self.config.follow_drift:
            # The weighted median of the ratios minimises the absolute error. Open cases enter as lower bounds.
            ratios = target.where(is_observed, self.get_lower_bounds(timeline)) / median
            # Truncation shortens the validation durations themselves, so only their maximum indicates its reach.
            is_truncated = find_truncated_events(timeline, duration_quantile=1)
            usable = ratios.isfinite() & torch.tensor(timeline["in_window"].to_numpy() & ~is_truncated)
            if usable.any() and is_truncated.mean() < 0.5:
                factor = compute_censored_quantiles(
                    ratios[usable], median[usable], is_observed[usable], torch.tensor([0.5])
                )
                self.state["drift"] = float(factor.clamp(1 / _MAX_DRIFT_FACTOR, _MAX_DRIFT_FACTOR))
        if isinstance(distribution, PointEstimate):
            case_count = timeline["case_id"][is_observed.numpy()].nunique()
            predicted, offset = median * self.state.get("drift", 1), get_unit(self.state) / _UNITS_PER_RATIO_OFFSET
            quantiles = RatioQuantiles.fit(predicted[is_observed], target[is_observed], case_count, offset)
            self.state["calibration"] = [quantiles.boundaries, quantiles.ratios]

    def apply_calibration(self, distribution: Histogram | PointEstimate, wait_days: Tensor | None) -> Distribution:
        return replace(distribution, values=distribution.values * self.state.get("drift", 1))

    def adopt_calibration(self, other: Self) -> None:
        if "calibration" in other.state:
            self.state["calibration"] = other.state["calibration"]

    def get_lower_bounds(self, timeline: pd.DataFrame) -> Tensor:
        """Return the days that each censored target exceeds, and NaN elsewhere."""
        return torch.tensor(torch.nan)

    def baseline(self, targets: pd.Series, groups: pd.Series) -> pd.Series:
        return targets.groupby(groups).median()

    def metrics(self, fields: Fields, target: Tensor) -> dict[str, Tensor]:
        scores = {"mae_days": (fields["answer"].double() - target.double()).abs().mean()}
        if "low" in fields and not fields["low"].isnan().any():
            low, high = fields["low"].double(), fields["high"].double()
            scores["interval_coverage"] = ((low <= target) & (target <= high)).double().mean()
            scores["interval_width_days"] = (high - low).mean()
        return scores

    def columns(self, fields: dict[str, np.ndarray]) -> dict[str, Any]:
        suffixes = {"answer": "", "low": "_low", "high": "_high"}
        return {f"{self.name}_days{suffix}": fields[field] for field, suffix in suffixes.items() if field in fields}


class EventTime(TimeTask):
    """The days until a later event of the case. After a wait, its distribution is that of the residual days.

    It is learnt as a histogram. With `model.distributions=false` or a custom `loss` it is a point estimate, and its
    distribution comes from the calibration.
    """

    @abstractmethod
    def compute_censoring(self, timeline: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """Return the probabilities that each event's `target` is observed, and that it is censored by the export."""

    def compute_follow_up_days(self, timeline: pd.DataFrame) -> np.ndarray:
        """Return the longest `target` that the log could show at each event, or NaN if the event has none."""
        return timeline["until_now"].to_numpy()

    @property
    def loss_class(self) -> type[PointLoss | HistogramLoss]:
        return HistogramLoss if self.config.distributions and self.criterion is None else PointLoss

    def apply_calibration(self, distribution: Histogram | PointEstimate, wait_days: Tensor | None) -> Distribution:
        calibrated = super().apply_calibration(distribution, wait_days)
        if wait_days is None:
            return calibrated
        if isinstance(distribution, Histogram):  # Drift is measured at events only.
            return distribution.where(wait_days > 0, calibrated)  # type: ignore[arg-type]
        if quantiles := self.ratio_quantiles:
            return quantiles.to_distribution(calibrated.values.float()).condition_on_wait(wait_days)
        return PointEstimate((calibrated.values - wait_days).clamp(min=0))

    def build_case_columns(self, fields: dict[str, np.ndarray], last_events: dict[str, Any]) -> dict[str, Any]:
        """These columns count from the last event, so they include the wait so far."""
        return self.columns({name: days + last_events["wait"] for name, days in fields.items()})


class NextTime(EventTime):
    """The time until the case's next event."""

    name = "next_time"

    def target(self, timeline: pd.DataFrame) -> pd.Series:
        return timeline["gap"].shift(-1)

    def mask(self, timeline: pd.DataFrame) -> pd.Series:
        return ~timeline["is_last"] & timeline["has_real_times"]

    def compute_censoring(self, timeline: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        is_last = timeline["is_last"].to_numpy()
        return 1.0 - is_last, timeline["open_probability"].to_numpy() * is_last


class RemainingTime(EventTime):
    """The time until the case's last event."""

    name = "remaining_time"

    def target(self, timeline: pd.DataFrame) -> pd.Series:
        return timeline["duration"] - timeline["elapsed"]

    def mask(self, timeline: pd.DataFrame) -> pd.Series:
        return timeline["is_finished"] & timeline["is_prefix"] & timeline["has_real_times"]

    def compute_censoring(self, timeline: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        open_probability = timeline["open_probability"].to_numpy()
        return (1 - open_probability) * timeline["is_prefix"].to_numpy(), open_probability

    def get_lower_bounds(self, timeline: pd.DataFrame) -> Tensor:
        is_censored = ~timeline["is_finished"] & timeline["has_real_times"]
        return torch.tensor(np.where(is_censored, timeline["until_now"], np.nan), dtype=torch.float32)
