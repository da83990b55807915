"""The labelled cases of a log, and their folds, which all classifiers share."""

from dataclasses import dataclass

import numpy as np

from ppm_lightning.data import EventLogDataModule, Preprocessor
from ppm_lightning.data.splits import Partition, make_split
from ppm_lightning.errors import UserError

_VALIDATION_FRACTION = 0.15
_SEARCH_TEST_FRACTION = 0.25
_MIN_CLASS_SIZE = 4


@dataclass
class Fold:
    """Case indices. A classifier without early stopping also trains on `validation`."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray

    def select(self, mask: np.ndarray) -> "Fold":
        parts = [cases.compress(mask[cases]) for cases in (self.train, self.validation, self.test)]
        return Fold(*parts)


class Cases:
    """A log's labelled cases, truncated at the last prediction point.

    Attributes:
        data: The data module, with the whole log as its training cases.
        starts: Each case's first row in the log.
        classes: The outcome's classes.
        labels: Each case's class index.
        last_point: The last prediction point at which each case is long enough and its outcome still undecided.
        folds: The folds of the cross-validation.
        search: The holdout split for the hyperparameter search.
    """

    def __init__(self, data: EventLogDataModule, points: int, folds: int, seed: int) -> None:
        if data.options.outcome is None:
            raise UserError("The log has no outcome. Declare one in its entry, such as 'outcome: {contains: Reject}'.")
        self.data = data.with_split(make_split(Partition.from_events(data.log.events)))
        # Fitted directly, since the data module would silently drop a named log's default rule if it did not apply.
        self.data.preprocessor = Preprocessor(**vars(data.options)).fit(data.log)
        dataset, labels = self.data.dataset("train"), self.data.preprocessor.labels
        assert labels is not None
        timeline, self.starts, self.classes = dataset.timeline.to_frame(), dataset.timeline.starts, labels.classes
        has_target = timeline["outcome"].notna() & timeline["is_prefix"]
        self.labels = timeline["outcome"].fillna(-1).to_numpy(int)[self.starts]
        self.last_point = np.add.reduceat(has_target.to_numpy(), self.starts, dtype=int).clip(max=points)
        self._min_class_size = max(folds, _MIN_CLASS_SIZE)
        self.points = [
            point for point in range(1, points + 1) if self.count_classes(point).min() >= self._min_class_size
        ]
        if not self.points:
            rarest = self.count_classes(1).argmin()
            raise UserError(
                f"The class {self.classes[rarest]!r} is too rare for {folds} folds: {self.count_classes(1)[rarest]} of "
                f"its cases are finished and undecided at their first event, and {self._min_class_size} are needed.\n"
                "Lower 'folds', merge classes with 'positive', or use a larger log."
            )
        # Assigning cases round-robin in this order stratifies each partition by class at every prediction point.
        order = np.lexsort((np.random.default_rng(seed).random(len(self.labels)), self.last_point, self.labels))
        order = order[self.last_point[order] > 0]
        self.folds = [_make_fold(order, np.arange(len(order)) % folds == index) for index in range(folds)]
        self.search = _make_fold(order, _select_evenly(len(order), _SEARCH_TEST_FRACTION))

    def count_classes(self, point: int) -> np.ndarray:
        return np.bincount(self.labels[self.last_point >= point], minlength=len(self.classes))


def _make_fold(order: np.ndarray, is_test: np.ndarray) -> Fold:
    remaining = order[~is_test]
    is_validation = _select_evenly(len(remaining), _VALIDATION_FRACTION)
    return Fold(remaining[~is_validation], remaining[is_validation], order[is_test])


def _select_evenly(count: int, fraction: float) -> np.ndarray:
    """Return a mask that selects `fraction` of `count` items at even intervals, including the last."""
    return np.diff(np.ceil(np.arange(count + 1) * fraction - 1e-9))[::-1] > 0
