"""`EventCounts`: the training frequencies that anomaly scores need, and that no head of the network predicts."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional as F

from ppm_lightning.tasks.losses import END

_KEY_BASE = 2**32
_MIN_REPEAT_PRIOR = 0.25
_MAX_FREQUENT_CODES = 48
_NEW_RESOURCE_FACTOR = 0.1
"""Staff changes, so a resource that training never saw is weaker evidence than a known one at the wrong activity."""


@dataclass
class EventCounts:
    """Counts over the training cases. Most probabilities discount them, so that a case is not evidence for itself.

    The first three tables are sparse: each has a column per entry, and the rows activity code, second key and count.

    Attributes:
        transitions: The second key is the next activity's code. `END` stands for both the start and the end of a case.
        occurrences: The second key is k, and the count is that of the cases in which the activity occurs >= k times.
        assignments: The second key is an index into `resources`.
        precedences: `frequent_codes` x 2 x codes: how often a code occurred without, and with, that activity earlier
            in its case.
    """

    transitions: Tensor
    occurrences: Tensor
    assignments: Tensor
    resources: list[str]
    frequent_codes: list[int]
    precedences: Tensor

    @classmethod
    def fit(cls, timeline: pd.DataFrame) -> Self:
        codes, is_first = timeline["code"].to_numpy().clip(0), timeline["position"].to_numpy() == 1
        end_indexes = 1 + np.flatnonzero(timeline["is_last"] & timeline["is_finished"])
        steps, is_first_step = np.insert(codes, end_indexes, END), np.insert(is_first, end_indexes, False)
        frequent_codes, class_count = (
            pd.Series(codes).value_counts().index[:_MAX_FREQUENT_CODES].tolist(),
            codes.max() + 1,
        )
        precedences = [
            np.bincount(is_earlier * class_count + steps, minlength=2 * class_count).reshape(2, -1)
            for is_earlier in _iterate_earlier_masks(frequent_codes, steps, is_first_step)
        ]
        resource_indexes, resources = pd.factorize(timeline["resource"])
        return cls(
            _count_pairs(np.where(is_first_step, END, np.roll(steps, 1)), steps),
            _count_pairs(codes, _group_by_case(np.ones(len(codes), int), codes, is_first).cumsum().to_numpy()),
            _count_pairs(codes, resource_indexes),
            resources.tolist(),
            frequent_codes,
            torch.from_numpy(np.stack(precedences)),
        )

    def predict_first_activity(self, class_count: int) -> Tensor:
        """Return the distribution of a case's first code."""
        _, codes, counts = self.transitions[:, self.transitions[0] == END]
        smoothed = torch.full((class_count,), 1 / class_count, dtype=torch.float64).index_add(0, codes, counts.double())
        return smoothed / smoothed.sum()

    def advance_distributions(self, probabilities: Tensor) -> Tensor:
        """Return each row's distribution of codes one Markov step later. The probability of `END` is dropped."""
        table, class_count = self.transitions[:, self.transitions[0] != END], probabilities.shape[1]
        sources, targets, counts = table[:, table[1].argsort(stable=True)]
        weights = counts / (sources.bincount(counts.double(), class_count)[sources] + 1)
        # A product with a sparse matrix: each target's bag sums the probabilities of its sources.
        offsets = torch.searchsorted(targets, torch.arange(class_count))
        return F.embedding_bag(sources, probabilities.T.contiguous(), offsets, mode="sum", per_sample_weights=weights).T

    def compute_repeat_probabilities(self, codes: np.ndarray, is_first: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return P(count >= k | count >= k - 1) and P(count >= k | count >= 1) at each activity's k-th occurrence."""
        numbers = _group_by_case(np.ones(len(codes), int), codes, is_first).cumsum().to_numpy()
        activities, ranks, counts = self.occurrences.numpy()
        repeats, totals = (_sum_by_code(activities, (counts - 1) * mask, codes) for mask in (ranks > 1, 1))
        prior = np.maximum(repeats / (totals + 1), _MIN_REPEAT_PRIOR)
        reached, eligible = ((_look_up(self.occurrences, codes, k) - 1).clip(0) for k in (numbers, numbers - 1))
        hazards = np.where(numbers > 1, (reached + prior) / (eligible + 1), 1)
        return hazards, _group_by_case(hazards, codes, is_first).cumprod().to_numpy()

    def compute_resource_ratios(self, codes: np.ndarray, resources: pd.Index) -> np.ndarray:
        """Return P(resource) / P(resource | activity), with absolute discounting."""
        activities, table_indexes, counts = self.assignments.numpy()
        indexes = pd.Index(self.resources).get_indexer(resources)
        marginal = np.bincount(table_indexes, counts)[indexes] / counts.sum()
        totals, resource_counts = (_sum_by_code(activities, x, codes) for x in (counts, np.ones(len(counts))))
        discounted = (_look_up(self.assignments, codes, indexes) - 1).clip(0)
        ratios = totals / (discounted / marginal + resource_counts.clip(1))
        return np.where(indexes < 0, _NEW_RESOURCE_FACTOR, 1) * ratios

    def compute_precedence_ratios(self, codes: np.ndarray, is_first: np.ndarray) -> np.ndarray:
        """Return `frequent_codes` x `codes`: 1 / P(that activity is earlier in the case, or is not | the code)."""
        table = self.precedences.numpy()
        table = np.pad(table, [(0, 0), (0, 0), (0, max(codes.max() + 1 - table.shape[2], 0))])
        ratios = table.sum(1, keepdims=True) / (table.clip(1) - 0.5)
        masks = _iterate_earlier_masks(self.frequent_codes, codes, is_first)
        return np.stack([rows[is_earlier.astype(int), codes] for rows, is_earlier in zip(ratios, masks, strict=True)])

    def count_assignments(self, code: int, resource: str) -> tuple[int, int]:
        """Return how often `resource` performed the activity, and how often the activity occurred."""
        _, indexes, counts = self.assignments[:, self.assignments[0] == code]
        index = self.resources.index(resource) if resource in self.resources else -1
        return int(counts[indexes == index].sum()), int(counts.sum())

    def find_occurrence_quantile(self, code: int, level: float) -> int:
        """Return a quantile of the activity's count per case, over the cases that have it."""
        counts = self.occurrences[2, self.occurrences[0] == code]
        return max(int((counts > (1 - level) * counts[:1].sum()).sum()), 1)


def _iterate_earlier_masks(targets: list[int], codes: np.ndarray, is_first: np.ndarray) -> Iterator[np.ndarray]:
    """Yield for each of `targets` whether it occurs before each of `codes` in the same case."""
    case_starts = np.flatnonzero(is_first)[is_first.cumsum() - 1]
    for target in targets:
        earlier_counts = np.append(0, codes[:-1] == target).cumsum()
        yield earlier_counts > earlier_counts[case_starts]


def _group_by_case(values: np.ndarray, codes: np.ndarray, is_first: np.ndarray) -> pd.api.typing.SeriesGroupBy:
    """Group `values` by case and activity."""
    return pd.Series(values).groupby(is_first.cumsum() * _KEY_BASE + codes, sort=False)


def _count_pairs(codes: np.ndarray, second_keys: np.ndarray) -> Tensor:
    keys, counts = np.unique(codes.astype(np.int64) * _KEY_BASE + second_keys, return_counts=True)
    return torch.from_numpy(np.stack([*np.divmod(keys, _KEY_BASE), counts]))


def _look_up(table: Tensor, codes: np.ndarray, second_keys: np.ndarray) -> np.ndarray:
    """Return each pair's count, which is 0 if `table` lacks it."""
    table_codes, table_keys, counts = table.numpy()
    keys = pd.Index(table_codes * _KEY_BASE + table_keys)
    return np.append(counts, 0)[keys.get_indexer(codes.astype(np.int64) * _KEY_BASE + second_keys)]


def _sum_by_code(table_codes: np.ndarray, values: np.ndarray, codes: np.ndarray) -> np.ndarray:
    return np.bincount(table_codes, values, codes.max() + 1)[codes]
