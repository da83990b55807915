"""Intervals of weekly counts, sized by the errors of past forecasts on the same log.

A count is negative binomial: Poisson, with a rate whose relative standard deviation is the quantity's dispersion.
"""

from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd

from ppm_lightning.inference.planning.arrivals import smooth_counts
from ppm_lightning.inference.planning.state import RECENT_WEEKS

ERROR_WEEKS = 4
"""Past forecasts are checked this many weeks ahead."""
DEFAULT_DISPERSION = 0.4
"""For a log that is too young to have past errors."""
_DISPERSIONS = np.append(1e-3, np.geomspace(0.03, 1.5, 24))
_FITTED_COVERAGE = 0.8
_GROWTH_EXPONENT, _MAX_GROWTH_WEEKS = 0.25, 26
_MIN_FREQUENT_COUNT = 5
_MAX_SERIES_COUNT = 50
_MIN_ORIGIN_WEEKS = 2


def list_rolling_errors(history: pd.DataFrame) -> pd.DataFrame:
    """Return the `errors` for `fit_dispersion` of the busiest series' smoothed levels, from each recent week."""
    counts = history.loc[history.sum(axis=1).nlargest(_MAX_SERIES_COUNT).index].to_numpy()
    parts = [np.zeros((0, 3))]
    for origin in range(max(_MIN_ORIGIN_WEEKS, counts.shape[1] - RECENT_WEEKS), counts.shape[1]):
        actual = counts[:, origin : origin + ERROR_WEEKS]
        columns = np.broadcast_arrays(smooth_counts(counts[:, :origin])[:, None], actual, np.arange(actual.shape[1]))
        parts.append(np.stack(columns, -1).reshape(-1, 3))
    return pd.DataFrame(np.concatenate(parts), columns=["expected", "actual", "week"])


def select_frequent(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the rows with an `expected` count of at least 5, or else those with any."""
    frequent = rows[rows["expected"] >= _MIN_FREQUENT_COUNT]
    return frequent if len(frequent) else rows[rows["expected"] > 0]


def fit_dispersion(errors: pd.DataFrame) -> float | None:
    """Return the least dispersion whose 80% intervals cover 80% of `errors`, or None if there are none.

    `errors` has the `expected` and `actual` counts of past forecasts, and the `week` from 0 that each was for. Rare
    series are omitted, since they say little about the rate.
    """
    if (errors := select_frequent(errors)).empty:
        return None
    expected, actual, weeks = errors[["expected", "actual", "week"]].to_numpy(float).T
    distribution, tail = _build_distribution(expected, weeks, _DISPERSIONS[:, None]), (1 - _FITTED_COVERAGE) / 2
    is_covered = (distribution.cdf(actual.round()) >= tail) & (distribution.cdf(actual.round() - 1) < 1 - tail)
    return float(_DISPERSIONS[is_covered.mean(1).clip(max=_FITTED_COVERAGE).argmax()])


def compute_count_intervals(expected: np.ndarray, dispersions: np.ndarray, interval: float) -> np.ndarray:
    """Return the lower and upper bounds of series x weeks of `expected` counts, given a dispersion per series."""
    return np.array(
        _build_distribution(expected, np.arange(expected.shape[1]), dispersions[:, None]).interval(interval)
    )


def compute_backlog_margins(history: np.ndarray, expected: np.ndarray, interval: float) -> np.ndarray:
    """Return the half-width of each week's interval, from the root mean square of the backlog's past changes.

    The changes are over as many weeks as the forecast looks ahead. Beyond half of `history`, they grow as in a
    random walk.
    """
    history, weeks = history[-2 * RECENT_WEEKS :], np.arange(1, len(expected) + 1)
    if not (max_lag := len(history) // 2):
        return _get_z_score(interval) * DEFAULT_DISPERSION * expected
    lags = weeks.clip(max=max_lag)
    variances = np.array([np.mean((history[lag:] - history[:-lag]) ** 2) for lag in lags]) * weeks / lags
    return _get_z_score(interval) * np.sqrt(np.maximum.accumulate(variances))


def _get_z_score(interval: float) -> float:
    return NormalDist().inv_cdf((1 + interval) / 2)


def _build_distribution(expected: np.ndarray, weeks: np.ndarray, dispersions: np.ndarray) -> Any:
    from scipy import stats  # It is slow to import, and `ppm predict` needs none of it.

    growth = ((weeks + 1).clip(max=_MAX_GROWTH_WEEKS) / 2) ** _GROWTH_EXPONENT
    size = (dispersions * growth) ** -2
    return stats.nbinom(size, size / (size + expected))
