"""Sampling of times within the wait after an event, at which the wait-conditioned heads are trained."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ppm_lightning.tasks.exposure import compute_exposure, compute_recency, sample_waits

EVENTS_PER_WAIT_SAMPLE = 4
_MAX_WAIT_QUANTILE = 0.9
_KNOT_COUNT = 25
_STREAM_COUNT = 8


@dataclass
class WaitQuantiles:
    """The scale of the training cases' waits.

    Attributes:
        max_wait_days: The cap on a wait's sampling weight, so that a few long waits cannot take all samples.
        knots: The quantiles of the days waited, and of the case's age.
    """

    max_wait_days: float
    knots: Tensor

    @classmethod
    def fit(cls, timeline: pd.DataFrame) -> "WaitQuantiles":
        rows, _ = sample_waits(timeline, np.inf)
        max_wait_days = float(np.quantile(timeline["wait"].to_numpy()[rows], _MAX_WAIT_QUANTILE))
        rows, wait_days = sample_waits(timeline, max_wait_days)
        age = timeline["elapsed"].to_numpy()[rows] + wait_days
        return cls(max_wait_days, torch.tensor(np.quantile([wait_days, age], np.linspace(0, 1, _KNOT_COUNT), axis=1).T))


def compute_sampling_rates(timeline: pd.DataFrame, max_wait_days: float, favors_recent: bool) -> np.ndarray:
    """Return each event's expected number of wait samples, followed by 0 for the padding row."""
    rates = compute_exposure(timeline, max_wait_days)
    rates *= compute_recency(timeline, wait_fraction=0.5) if favors_recent else 1
    rates /= EVENTS_PER_WAIT_SAMPLE * max(rates.mean(), 1e-12)
    return np.append(rates, 0).astype(np.float32)


def draw_wait_fractions(rows: np.ndarray, rates: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return for each sample its index in `rows`, and its fraction of that event's wait. Samples are stratified."""
    counts = (rates[rows] + hash_uniform(rows, seed, stream=0)).astype(int)
    indexes = np.repeat(np.arange(len(rows)), counts)
    strata = np.arange(len(indexes)) - np.repeat(np.cumsum(counts) - counts, counts)
    return indexes, (strata + hash_uniform(rows[indexes], seed, stream=1)) / counts[indexes]


def hash_uniform(rows: np.ndarray, seed: int, stream: int) -> np.ndarray:
    """Return a uniform draw per row from a hash, so that it depends on neither the batch nor the process."""
    keys = rows.astype(np.uint64) + np.uint64((_STREAM_COUNT * seed + stream) % 2**32 << 32)
    return pd.util.hash_array(keys) / 2.0**64
