"""The two ways to learn a duration: a point estimate, or a histogram that also learns from censored cases."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ppm_lightning.distributions import Histogram, PointEstimate
from ppm_lightning.tasks.base import Task
from ppm_lightning.tasks.exposure import compute_recency, find_truncated_events, sample_waits
from ppm_lightning.tasks.heads import Head, PriorLogits, SinhOutput
from ppm_lightning.tasks.losses import Loss
from ppm_lightning.tasks.weekly_profile import MIN_PROFILE_DAYS, fit_weekly_profiles
from ppm_lightning.week_clock import HOURS_PER_WEEK, WeekClock, to_local_days

SECOND = 1 / 86_400
_SINH_SCALE = 0.3
_EDGE_QUANTILES = np.r_[np.arange(1, 24) / 24, 0.98, 0.995]
_LAST_EDGE_FACTOR = 1.2
_TAIL_SURVIVALS = torch.tensor([0.8, 0.6, 0.4, 0.2, 0.1, 0.03, 0.003])
_MIN_TAIL_START_FRACTION, _MAX_TAIL_MEAN_FRACTION = 0.25, 0.5
_HISTOGRAM_LOSS_SCALE, _RANKED_LOSS_WEIGHT = 0.5, 2
# Censored-loss weight = p * (1 - 0.4 * (1 - p)), with p = open_probability. The discount limits the upward bias from
# finished cases that are misclassified as open.
_CENSORING_DISCOUNT = 0.4


def get_unit(state: dict[str, Any]) -> float:
    """Return the loss's unit in days. The median bounds it below, since nearly equal targets have no spread."""
    return max(state["spread"], state["median"] / 5, SECOND)


class PointLoss(Loss):
    """The task's own loss, on one output in days."""

    def __init__(self, task: Task) -> None:
        super().__init__(task.loss)
        self.median, self.unit = task.state["median"], get_unit(task.state)

    @staticmethod
    def fit_state(task: Any, timeline: pd.DataFrame) -> dict[str, Any]:
        return _fit_scale(task.target(timeline)[task.mask(timeline)].to_numpy())

    @staticmethod
    def build_targets(task: Any, timeline: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        return task.encode(timeline), task.mask(timeline).to_numpy(bool)

    @staticmethod
    def compute_recency_weights(timeline: pd.DataFrame) -> np.ndarray | None:
        return None

    def make_head(self, head: Head, width: int) -> nn.Module:
        return SinhOutput(head.layers(width, 1), self.median, _SINH_SCALE * self.unit)

    def to_distribution(self, output: Tensor, origins: Tensor | None = None) -> PointEstimate:
        return PointEstimate(output.cpu().clamp(min=0))


class Bins(nn.Module):
    """The bins of a histogram, and the share of working time that each has from a given time of the week.

    A bin's logit is offset by the logarithm of its mean rate, so the network learns only what the weekly profile does
    not explain. Bins that end within `min_days` get no offset.
    """

    def __init__(self, edges: Tensor, state: dict[str, Any], min_days: float) -> None:
        super().__init__()
        self.edges = nn.Buffer(edges, persistent=False)
        self.clock = None
        if "profiles" not in state:
            return
        rates, profile_indexes = state["profiles"]
        self.clock = WeekClock(rates)
        # The last entry serves the activities past the last code of the training timeline.
        self.profile_indexes = nn.Buffer(F.pad(profile_indexes, (0, 1)), persistent=False)
        starts = (torch.arange(HOURS_PER_WEEK) + 0.5) / 24
        origins = torch.cartesian_prod(torch.arange(len(rates)).to(starts), starts).flip(1)
        mean_rates = self.clock.to_working_days(origins, edges.double()[None]).diff() / edges.double().diff()
        offsets = mean_rates.log().where(edges[1:] > min_days, 0)
        self.offsets = nn.Buffer(F.pad(offsets[:, :-1], (0, 1)).float(), persistent=False)

    def adjust_logits(self, logits: Tensor, week_times: Tensor, codes: Tensor) -> Tensor:
        if self.clock is None:
            return logits
        hours = (week_times * 24).long() % HOURS_PER_WEEK
        return logits + self.offsets.index_select(0, self._find_profiles(codes) * HOURS_PER_WEEK + hours)

    def to_distribution(self, logits: Tensor, origins: Tensor | None, edge_count: int) -> Histogram:
        if self.clock is None or origins is None:
            histogram = Histogram.from_logits(logits.cpu(), self.edges.cpu(), edge_count)
        else:
            week_times, codes = origins.to(logits.device).T
            histogram = Histogram.from_logits(
                self.adjust_logits(logits, week_times, codes).cpu(), self.edges.cpu(), edge_count
            )
            origins = torch.stack([week_times, self._find_profiles(codes)], 1).cpu()
            histogram = replace(histogram, clock=self.clock, origins=origins)
        return histogram

    def _find_profiles(self, codes: Tensor) -> Tensor:
        return self.profile_indexes[codes.long().clamp(max=len(self.profile_indexes) - 1)]


class HistogramLoss(Loss):
    """The censored likelihood plus the ranked probability score, on one logit per bin.

    A target has the columns time of the week, activity code, days and observed probability. If any case is open, it
    also has the days until the export and the censored probability. The wait-conditioned output predicts the residual
    duration, with its own bins.
    """

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.bins = Bins(task.state["edges"], task.state, MIN_PROFILE_DAYS)
        self.wait_bins = Bins(task.state["waiting_edges"], task.state, 0)
        self.log_prior, self.unit = task.state["prior"], get_unit(task.state)
        self.max_known_days = task.state.get("max_known_days")
        self.wait_log_prior = nn.Buffer(task.state.get("waiting_prior", torch.zeros(())), persistent=False)
        self.wait_output_size = len(self.wait_bins.edges) - 1
        self.scale = _HISTOGRAM_LOSS_SCALE if task.config.scale_loss else 1

    @staticmethod
    def fit_state(task: Any, timeline: pd.DataFrame) -> dict[str, Any]:
        observed, censored = task.compute_censoring(timeline)
        is_censored = censored > observed
        days = np.maximum(np.where(is_censored, timeline["until_now"], task.target(timeline).fillna(0)), 0)
        rows, wait_days = sample_waits(timeline, task.config.max_wait_days)
        residual_days = np.maximum(days[rows], timeline["wait"].to_numpy()[rows]) - wait_days
        is_prefix = (timeline["is_prefix"] & timeline["has_real_times"]).to_numpy()
        edges, has_loss = _fit_edges(days[is_prefix]), HistogramLoss.build_targets(task, timeline)[1]
        wait_edges = _fit_edges(residual_days)
        return _fit_scale(days[is_prefix]) | {
            "edges": edges,
            "prior": fit_log_prior(edges, days[has_loss], is_censored[has_loss]),
            "waiting_edges": wait_edges,
            "waiting_prior": fit_log_prior(wait_edges, residual_days, is_censored[rows]),
            "log_span_days": float(timeline["until_now"][timeline["has_real_times"]].max()),
            "max_known_days": float(days[is_prefix].max()),
            "profiles": list(fit_weekly_profiles(timeline, days, observed * is_prefix, task.config.timezone)),
        }

    @staticmethod
    def build_targets(task: Any, timeline: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        observed, censored = task.compute_censoring(timeline)
        week_times = to_local_days(timeline["timestamp"].array, task.config.timezone) % 7
        columns = [week_times, timeline["code"].clip(0), task.target(timeline).fillna(0), observed]
        if censored.any():
            columns += [timeline["until_now"], censored]
        has_loss = (observed + censored > 0) & timeline["has_real_times"].to_numpy()
        return np.stack(columns, 1, dtype=np.float32), has_loss

    @staticmethod
    def compute_recency_weights(timeline: pd.DataFrame) -> np.ndarray | None:
        """Recent events weigh more, unless their cases are short by selection."""
        is_truncated = find_truncated_events(timeline, duration_quantile=0.9)
        return compute_recency(timeline, wait_fraction=0) * ~is_truncated if is_truncated.mean() < 0.5 else None

    def make_head(self, head: Head, width: int) -> nn.Module:
        # From a uniform start, censored cases would move probability into the tail only slowly.
        return PriorLogits(head.layers(width, len(self.log_prior)), self.log_prior)

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        week_times, codes, days, observed, *censoring = target.T
        log_probabilities = self.bins.adjust_logits(output, week_times, codes).log_softmax(1)
        likelihood_loss = compute_likelihood_loss(log_probabilities, self.bins.edges, days, observed, *censoring)
        censoring_days, censored = censoring or (None, 0)
        days = days.where(observed > censored, torch.inf)
        ranked_loss = _compute_ranked_loss(log_probabilities, self.bins.edges, days, censoring_days) * (
            observed + censored
        )
        return (likelihood_loss + ranked_loss * (_RANKED_LOSS_WEIGHT / self.unit)) * self.scale

    def compute_wait_loss(self, output: Tensor, target: Tensor, wait_days: Tensor) -> Tensor:
        (week_times, codes, days, observed, *censoring), edges = target.T, self.wait_bins.edges
        log_probabilities = self.wait_bins.adjust_logits(
            output + self.wait_log_prior, week_times + wait_days, codes
        ).log_softmax(1)
        if not censoring:
            return compute_likelihood_loss(log_probabilities, edges, days - wait_days, observed) * self.scale
        (censoring_days, censored), observed = censoring, observed * (days >= wait_days)
        residuals = days - wait_days, observed, censoring_days - wait_days, censored
        # Waits are sampled in proportion to open_probability, which must not be counted a second time.
        return (
            compute_likelihood_loss(log_probabilities, edges, *residuals)
            / (observed + censored).clamp(min=1e-9)
            * self.scale
        )

    def to_distribution(self, output: Tensor, origins: Tensor | None = None) -> Histogram:
        histogram = self.bins.to_distribution(output, origins, len(self.wait_bins.edges))
        return self._extend_tail(histogram, torch.zeros(len(output)))

    def to_wait_distribution(self, output: Tensor, origins: Tensor, wait_days: Tensor) -> Histogram:
        histogram = self.wait_bins.to_distribution(output + self.wait_log_prior, origins, len(self.bins.edges))
        return self._extend_tail(histogram, wait_days)

    def _extend_tail(self, histogram: Histogram, wait_days: Tensor) -> Histogram:
        """Replace the durations that the log has hardly seen, those past the last inner edge, by an exponential tail.

        Its hazard continues each row's mean hazard over the second half of the range before it.
        """
        if self.max_known_days is None:
            return histogram
        last_inner_edge = float(self.bins.edges[-2])
        start = (last_inner_edge - wait_days).clamp(min=_MIN_TAIL_START_FRACTION * last_inner_edge)
        cdf, halfway_cdf = histogram.cdf(start)[:, None], histogram.cdf(start / 2)[:, None]
        start, survival = start[:, None], 1 - cdf
        mean_days = (start / 2 / ((1 - halfway_cdf) / survival).log().clamp(min=0)).nan_to_num(0)
        mean_days = mean_days.clamp(max=_MAX_TAIL_MEAN_FRACTION * self.max_known_days)
        values = torch.cat([histogram.values.minimum(start), start - mean_days * _TAIL_SURVIVALS.log()], 1)
        cumulative = torch.cat(
            [histogram.cumulative.minimum(cdf), 1 - survival * F.pad(_TAIL_SURVIVALS[:-1], (0, 1))], 1
        )
        return replace(histogram, values=values, cumulative=cumulative)


def _fit_scale(days: np.ndarray) -> dict[str, Any]:
    """Return the median and the mean absolute deviation from it."""
    median = float(np.median(days))
    return {"median": median, "spread": float(np.abs(days - median).mean())}


def _fit_edges(days: np.ndarray) -> Tensor:
    """Return edges at quantiles. The first bin holds exactly 0, and a value at several quantiles gets a narrow bin."""
    values, counts = np.unique(np.quantile(days, _EDGE_QUANTILES).astype(np.float32), return_counts=True)
    tied = values[counts > 1]
    last_edge = _LAST_EDGE_FACTOR * days.max() + SECOND
    edges = np.r_[-SECOND, 0, values[counts == 1], tied * 0.999, tied * 1.001, last_edge]
    return torch.from_numpy(np.unique(edges.astype(np.float32)))


def fit_log_prior(edges: Tensor, days: np.ndarray, is_censored: np.ndarray) -> Tensor:
    """Return each bin's marginal log probability, by the actuarial life-table estimate."""
    bins = np.searchsorted(edges[1:-1].numpy(), days.astype(np.float32))
    observed, censored = (np.bincount(bins[mask], minlength=len(edges) - 1) for mask in (~is_censored, is_censored))
    at_risk = (observed + censored)[::-1].cumsum()[::-1] - censored / 2
    hazard = np.append(((observed + 0.5) / (at_risk + 1))[:-1], 1)
    survival: np.ndarray = np.r_[1, np.cumprod(1 - hazard[:-1])]
    return torch.tensor(np.log(hazard * survival), dtype=torch.float32)


def compute_likelihood_loss(
    log_probabilities: Tensor, edges: Tensor, days: Tensor, observed: Tensor, *censoring: Tensor
) -> Tensor:
    """Return the negative log-likelihood. A censoring time past the last inner edge counts as the last bin."""
    loss = observed * F.nll_loss(log_probabilities, torch.bucketize(days.contiguous(), edges[1:-1]), reduction="none")
    if not censoring:
        return loss
    censoring_days, censored = censoring
    log_survival = ((log_probabilities.exp() * compute_surviving_fractions(edges, censoring_days)).sum(1) + 1e-7).log()
    return loss - censored * (1 - _CENSORING_DISCOUNT * (1 - censored)) * log_survival


def compute_surviving_fractions(edges: Tensor, days: Tensor) -> Tensor:
    """Return for each of `days` the fraction of each bin that lies beyond it. The last bin always does."""
    return ((edges[1:] - days.minimum(edges[-2])[:, None]) / edges.diff()).clamp_(0, 1)


def _compute_ranked_loss(
    log_probabilities: Tensor, edges: Tensor, days: Tensor, censoring_days: Tensor | None
) -> Tensor:
    """Return the ranked probability score in days."""
    errors = compute_edge_errors(log_probabilities[:, :-1].exp().cumsum(1), edges, days, censoring_days)
    return errors @ ((edges[1:] + edges[:-1].clamp(min=0)) / 2).diff().to(errors.dtype)


def compute_edge_errors(cdf: Tensor, edges: Tensor, days: Tensor, censoring_days: Tensor | None) -> Tensor:
    """Return the squared error of `cdf` at each inner edge.

    Edges past `censoring_days` are masked for observed durations too, since short ones would otherwise weigh more.
    """
    errors = (cdf - (days[:, None] <= edges[1:-1]).to(edges.dtype)).square()
    return errors if censoring_days is None else errors * (edges[1:-1] < censoring_days[:, None])
