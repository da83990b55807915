"""Learning at which hours of the week a duration can end, such as office hours or the days of a payment run."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ppm_lightning.tasks.exposure import compute_recency
from ppm_lightning.week_clock import HOURS_PER_WEEK, to_local_days

MIN_PROFILE_DAYS = 1 / 24
"""A shorter duration follows its own event, at whatever hour that happened."""
_MAX_ACTIVITY_PROFILES = 32
_FOLD_COUNT, _EM_ITERATIONS = 8, 20
_MIN_UNIFORM_WEIGHT = 0.01


def fit_weekly_profiles(
    timeline: pd.DataFrame, days: np.ndarray, weights: np.ndarray, timezone: str
) -> tuple[Tensor, Tensor]:
    """Estimate the relative rate by hour of the week at which the `days` after each event end.

    The most frequent activities get a profile each, and the others share profile 0. A profile is a mixture of five
    estimates: the activity's own and the pooled hour-of-week frequencies, each also as weekday x hour of day, and a
    uniform rate. The mixture weights maximise the likelihood of held-out weeks, so a log that does not follow the week
    gets a flat profile.

    Returns:
        The rates as profiles x 168 with a mean of 1, and the profile index of each activity code.
    """
    weights = weights * compute_recency(timeline, wait_fraction=0) * (days > MIN_PROFILE_DAYS)
    codes = timeline["code"].to_numpy().clip(0)
    activity_weights = np.bincount(codes, weights)
    frequent_codes = np.argsort(-activity_weights, kind="stable")[:_MAX_ACTIVITY_PROFILES]
    frequent_codes = frequent_codes[activity_weights[frequent_codes] > 0]
    profile_indexes = np.zeros(len(activity_weights), np.int64)
    profile_indexes[frequent_codes] = np.arange(1, len(frequent_codes) + 1)

    rows, profile_count = np.flatnonzero(weights), len(frequent_codes) + 1
    end_days = to_local_days(timeline["timestamp"].array[rows], timezone) + days[rows]
    end_hours = np.floor(end_days * 24 + 1e-6).astype(np.int64)  # A midnight must not round into the day before.
    cell_indexes, cells = pd.factorize(end_hours * profile_count + profile_indexes[codes[rows]])
    # The square root keeps one batch of many cases from dominating its hour.
    cell_weights = np.sqrt(np.bincount(cell_indexes, weights[rows], len(cells)))
    hours, profiles = np.divmod(cells, profile_count)
    counts = np.zeros((_FOLD_COUNT, profile_count, HOURS_PER_WEEK))
    np.add.at(counts, (hours // HOURS_PER_WEEK % _FOLD_COUNT, profiles, hours % HOURS_PER_WEEK), cell_weights)

    held_out_estimates = _build_estimates(counts.sum(0) - counts)
    mixture = np.full((profile_count, 1, held_out_estimates.shape[-1]), 1 / held_out_estimates.shape[-1])
    for _ in range(_EM_ITERATIONS):
        joint = held_out_estimates * mixture
        totals = np.einsum("fph,fphe->pe", counts / joint.sum(-1), joint) + 0.2  # A weak Dirichlet prior.
        mixture = (totals / totals.sum(1, keepdims=True))[:, None]
    rates = (_build_estimates(counts.sum(0)) * mixture).sum(-1) * (1 - _MIN_UNIFORM_WEIGHT) + _MIN_UNIFORM_WEIGHT
    return torch.from_numpy(rates), torch.from_numpy(profile_indexes)


def _build_estimates(counts: np.ndarray) -> np.ndarray:
    """Map counts of shape (..., profiles, 168) to the five estimates of the rate, along a new last axis."""
    pooled = counts.sum(-2, keepdims=True) + 1e-9
    estimates = [np.ones_like(counts)]
    for table in (np.broadcast_to(pooled, counts.shape), counts + 1e-6 * pooled / pooled.mean(-1, keepdims=True)):
        by_day = table.reshape(*table.shape[:-1], 7, 24)
        product = by_day.sum(-1, keepdims=True) * by_day.sum(-2, keepdims=True)
        estimates += [table, product.reshape(table.shape)]
    stacked = np.stack(estimates, -1)
    return stacked / stacked.mean(-2, keepdims=True)
