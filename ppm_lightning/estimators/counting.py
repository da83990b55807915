"""The counting baseline: an n-gram model over the last three activities, with back-off."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ppm_lightning.data.dataset import CaseDataset
from ppm_lightning.data.encoder import MAX_ACTIVITIES
from ppm_lightning.data.timeline import Timeline
from ppm_lightning.distributions import PointEstimate
from ppm_lightning.estimators.base import Baseline, Distributions
from ppm_lightning.tasks import Task

_MIN_COUNTS = {3: 5, 2: 5, 1: 1, 0: 1}
"""For each n-gram order, how often an n-gram must occur in training to be used."""


class Counting(Baseline):
    """Predicts each task's best constant after the last three activities, or after fewer where those are rare.

    Attributes:
        tables: For each task's name and each order, the n-gram keys and their predictions.
    """

    name = "counting"
    tables: dict[str, list[tuple[Tensor, Tensor]]]

    def fit(self, tasks: Sequence[Task], train: CaseDataset, validation: CaseDataset | None = None) -> Self:
        self.tasks, self.tables = list(tasks), {task.name: [] for task in tasks}
        frame, ngram_keys = train.timeline.to_frame(), _compute_ngram_keys(train.timeline)
        for task in tasks:
            is_scored = train.timeline.is_prefix & task.mask(frame).to_numpy(bool)
            targets = pd.Series(task.encode(frame)[is_scored], dtype=float)
            for keys, min_count in zip(ngram_keys, _MIN_COUNTS.values(), strict=True):
                groups = pd.Series(keys[is_scored])
                table = task.baseline(targets, groups)
                table = table[groups.value_counts()[table.index] >= min_count]
                self.tables[task.name].append((torch.tensor(table.index.to_numpy()), torch.tensor(table.to_numpy())))
        return self

    def predict_distributions(
        self, timeline: Timeline, rows: np.ndarray, wait_days: np.ndarray | None = None
    ) -> Distributions:
        ngram_keys = [pd.Series(keys[rows]) for keys in _compute_ngram_keys(timeline)]
        distributions: Distributions = {}
        for name, tables in self.tables.items():
            predictions = pd.Series(np.nan, range(len(rows)))
            for keys, (table_keys, values) in zip(ngram_keys, tables, strict=True):
                predictions = predictions.fillna(keys.map(pd.Series(values.numpy(), table_keys.numpy())))
            distributions[name] = PointEstimate(torch.tensor(predictions.to_numpy()))
        return distributions


def _compute_ngram_keys(timeline: Timeline) -> list[np.ndarray]:
    """Return for each order an integer that identifies each event's last activities."""
    codes, keys = timeline.code.clip(0), [np.zeros(len(timeline), np.int64)]
    for lag in range(max(_MIN_COUNTS)):
        keys.append(keys[-1] * (MAX_ACTIVITIES + 1) + np.roll(codes, lag) * (timeline.position > lag))
    return [keys[order] for order in _MIN_COUNTS]
