"""The paper's index-based encoding: a block of one-hot and numeric features for each event of a prefix."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from ppm_lightning.data.timeline import PREFIX
from ppm_lightning.logs.attributes import find_attribute
from ppm_lightning.outcome.folds import Cases

_MIN_PRESENT_FRACTION = 0.99


@dataclass
class EncodedPrefixes:
    """Sparse features of shape (cases, events, attributes): each one's index in its event's block, and its value."""

    indices: np.ndarray
    values: np.ndarray
    width: int

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, cases: np.ndarray) -> "EncodedPrefixes":
        return EncodedPrefixes(self.indices[cases], self.values[cases], self.width)

    @property
    def feature_count(self) -> int:
        return self.indices.shape[1] * self.width

    def flatten(self) -> "EncodedPrefixes":
        """Concatenate the blocks of each case into a single block."""
        offsets = np.arange(0, self.feature_count, self.width, dtype=np.int32)
        indices = self.indices + offsets[:, None]
        return EncodedPrefixes(
            indices.reshape(len(self), 1, -1), self.values.reshape(len(self), 1, -1), self.feature_count
        )

    def to_csr(self) -> sparse.csr_array:
        flat = self.flatten()
        row_offsets = np.arange(len(self) + 1, dtype=np.int32) * flat.indices.shape[2]
        matrix = sparse.csr_array(
            (flat.values.ravel(), flat.indices.ravel(), row_offsets), (len(self), flat.width), copy=True
        )
        matrix.eliminate_zeros()
        return matrix


class Prefixes:
    """The unscaled features of the first `point` events of each case that is scored at that prediction point.

    Attributes:
        cases: The indices of those cases.
    """

    def __init__(self, cases: Cases, point: int) -> None:
        self.cases = np.flatnonzero(cases.last_point >= point)
        rows = (cases.starts[self.cases, None] + np.arange(point)).ravel()
        encoder, events = cases.data.preprocessor.encoder, cases.data.log.events.take(rows)
        timeline = cases.data.dataset("train").timeline.take_rows(rows, np.full(len(self.cases), point))
        weekdays, numbers = encoder.compute_raw_features(timeline)
        codes = {name: _factorize(pd.Series(timeline.get_feature(name))) for name in encoder.vocabularies}

        def get_raw_and_filled(name: str, filled: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """Return a column's raw and forward-filled values, each of shape (cases, point). NaN is missing."""
            source = find_attribute(events, name.removeprefix(PREFIX)) if name.startswith(PREFIX) else None
            raw = np.where(events[source].isna(), np.nan, filled) if source else filled
            return raw.reshape(-1, point), filled.reshape(-1, point)

        self._numbers = [
            get_raw_and_filled(name, column) for name, column in zip(encoder.number_names, numbers.T, strict=True)
        ]
        self._codes = [get_raw_and_filled(name, column) for name, column in ({"weekday": weekdays} | codes).items()]

    def encode(self, training_cases: np.ndarray) -> EncodedPrefixes:
        """Encode all prefixes. The attributes, vocabularies and scales are fitted on `training_cases` only."""
        train = np.searchsorted(self.cases, training_cases)
        indices, values, width = [], [], 0
        for column in _select_present(self._numbers, train):
            training_values = column[train]
            values.append(np.nan_to_num((column - np.nanmean(training_values)) / (np.nanstd(training_values) or 1)))
            indices.append(np.full(column.shape, width))
            width += 1
        for column in _select_present(self._codes, train):
            vocabulary = pd.Index(np.unique(column[train])).dropna()
            codes = vocabulary.get_indexer(column.ravel()).reshape(column.shape)
            values.append(codes >= 0)
            indices.append(width + codes.clip(0))
            width += len(vocabulary)
        return EncodedPrefixes(np.stack(indices, 2, dtype=np.int32), np.stack(values, 2, dtype=np.float32), width)


def _factorize(column: pd.Series) -> np.ndarray:
    return np.where(column == "", np.nan, pd.factorize(column)[0])


def _select_present(columns: list[tuple[np.ndarray, np.ndarray]], train: np.ndarray) -> list[np.ndarray]:
    """Select the columns with few missing training values. One that is constant within cases is forward-filled."""
    candidates = [
        raw if (np.diff(filled[train]) ** 2 > 0).any() else filled  # A comparison with NaN is false.
        for raw, filled in columns
    ]
    return [column for column in candidates if np.isfinite(column[train]).mean() >= _MIN_PRESENT_FRACTION]
