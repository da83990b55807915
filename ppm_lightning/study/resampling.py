"""Bootstrap confidence intervals over the test cases.

A row per case would make a large study's database huge. So the cases are assigned at random to groups, the same for
every trial of a log, and a trial keeps each group's totals. Resampling those groups resamples whole cases.
"""

import zlib
from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np
from torch import Tensor

from ppm_lightning.data import CaseDataset
from ppm_lightning.tasks import Task

_GROUP_COUNT, _RESAMPLE_COUNT = 50, 2000
_MIN_GROUPS = 10
CONFIDENCE_LEVEL = 0.95

Totals = list[Sequence[float]]
"""For each group, the sum of the prefixes' scores; and for each group, the number of prefixes."""


def compute_group_totals(task: Task, dataset: CaseDataset, rows: np.ndarray, predicted: Tensor) -> dict[str, Totals]:
    """Return the totals of the `predicted` values at `rows`, or {} unless the main metric is a mean over prefixes."""
    labels = dataset.get_labels(task)[rows].double()
    if task.main_metric not in ("accuracy", "mae_days"):
        return {}
    values = (predicted == labels).double() if task.main_metric == "accuracy" else (predicted - labels).abs()
    is_scored = dataset.timeline.is_prefix[rows] & ~labels.isnan().numpy()
    cases = dataset.timeline.find_cases(rows[is_scored])
    count = min(_GROUP_COUNT, len(dataset))
    groups = np.random.RandomState(0).permutation(len(dataset))[cases] % count
    sums = np.bincount(groups, values.numpy()[is_scored], count)
    return {task.name: [[float(f"{total:.6g}") for total in sums], np.bincount(groups, minlength=count).tolist()]}


def resample_scores(trials: Iterable[Totals | None], seed_key: str) -> np.ndarray | None:
    """Return the trials' mean score in each resample. Calls with the same `seed_key` give paired resamples."""
    totals = list(trials)
    if not totals or any(trial is None or np.count_nonzero(trial[1]) < _MIN_GROUPS for trial in totals):
        return None
    sums, counts = np.array(totals).transpose(1, 2, 0)
    draws = _draw_group_counts(len(sums), seed_key)
    return ((draws @ sums) / (draws @ counts).clip(min=1)).mean(axis=1)


def average_resamples(resampled: Sequence[np.ndarray | None]) -> np.ndarray | None:
    """Return the mean of paired resamples, or None if any is missing."""
    return None if any(values is None for values in resampled) else np.mean(np.array(resampled), axis=0)


def compute_interval(resampled: np.ndarray | None) -> tuple[float, float]:
    if resampled is None or not np.isfinite(resampled).all():
        return np.nan, np.nan
    low, high = np.quantile(resampled, [(1 - CONFIDENCE_LEVEL) / 2, (1 + CONFIDENCE_LEVEL) / 2])
    return float(low), float(high)


@cache
def _draw_group_counts(group_count: int, seed_key: str) -> np.ndarray:
    """Return how often each resample draws each group."""
    random = np.random.RandomState(zlib.crc32(seed_key.encode()))
    return random.multinomial(group_count, np.full(group_count, 1 / group_count), _RESAMPLE_COUNT).astype(float)
