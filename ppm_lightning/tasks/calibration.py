"""Calibration statistics that are fitted on validation cases."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ppm_lightning.distributions import Histogram

_GROUP_COUNT, _LEVEL_COUNT = 16, 101
_LEVELS = torch.linspace(0, 1, _LEVEL_COUNT)
_MIN_GROUP_PREFIXES, _MIN_GROUP_CASES = 150, 60
_PRIOR_PSEUDO_COUNT = 10


@dataclass
class RatioQuantiles:
    """The percentiles of true / predicted days, for groups of similar point estimates.

    Attributes:
        offset: Added to each prediction, so that a prediction of 0 has a ratio.
        boundaries: The predictions that separate the groups.
        ratios: Groups x percentiles.
    """

    offset: float
    boundaries: Tensor
    ratios: Tensor

    @classmethod
    def fit(cls, predicted: Tensor, actual: Tensor, case_count: int, offset: float) -> "RatioQuantiles":
        """Groups overlap where there are too few prefixes or cases to fill them."""
        count = len(predicted)
        predicted, order = predicted.float().sort(stable=True)
        size = min(count, max(count // _GROUP_COUNT, _MIN_GROUP_PREFIXES, _MIN_GROUP_CASES * count // case_count))
        starts = ((torch.arange(_GROUP_COUNT) + 0.5) * count / _GROUP_COUNT - size / 2).long().clamp(0, count - size)
        ratios = (actual[order] / (predicted + offset))[starts[:, None] + torch.arange(size)].sort().values
        # Conformal correction: a new case falls below the k-th of n with probability k / (n + 1). The prefixes of a
        # case are correlated, so n counts cases.
        effective_size = case_count * size / count
        levels = (_LEVELS * (effective_size + 1) - 0.5) / effective_size
        boundaries = predicted[torch.arange(1, _GROUP_COUNT) * count // _GROUP_COUNT]
        return cls(offset, boundaries, ratios[:, (levels * size).long().clamp(0, size - 1)].float())

    def to_distribution(self, predicted: Tensor) -> Histogram:
        """Return the distribution of the true duration, with `predicted` as its median."""
        groups, median = torch.searchsorted(self.boundaries, predicted.contiguous()), predicted[:, None]
        days, middle = self.ratios[groups] * (median + self.offset), _LEVEL_COUNT // 2
        days = torch.cat([days[:, :middle].minimum(median), median, days[:, middle + 1 :].maximum(median)], 1)
        return Histogram(days, _LEVELS.expand_as(days))

    def find_tail_probability(self, coverage: float) -> float:
        """Return the probability to cut from each tail. With ties at 0 it can exceed (1 - `coverage`) / 2."""
        lows = self.ratios[:, : _LEVEL_COUNT // 2].contiguous()
        highs = self.ratios.flip(1)[:, : _LEVEL_COUNT // 2].contiguous()
        last, first = torch.searchsorted(self.ratios, highs, right=True) - 1, torch.searchsorted(self.ratios, lows)
        coverages = (last - first).float().mean(0) / (_LEVEL_COUNT - 1)
        return float(_LEVELS[(coverages - coverage).abs().argmin()])  # Exactly a knot, so that a bound of 0 stays 0.


def compute_censored_quantiles(values: Tensor, weights: Tensor, is_observed: Tensor, levels: Tensor) -> Tensor:
    """Return weighted Kaplan-Meier quantiles. A value that is not observed is a lower bound."""
    values, order = values.sort()
    weights = weights[order].double()
    survival = (1 - weights * is_observed[order] / weights.flip(0).cumsum(0).flip(0)).cumprod(0).nan_to_num(0)
    return values[torch.searchsorted(1 - survival, levels.double()).clamp(max=len(values) - 1)]


def compute_prior_shift(expected_counts: Tensor, observed_counts: Tensor) -> Tensor:
    """Return the shift of each class's logit that corrects for label shift."""
    return ((observed_counts + _PRIOR_PSEUDO_COUNT) / (expected_counts + _PRIOR_PSEUDO_COUNT)).log().float()
