"""Gradient-boosted trees on the network's split, targets and inputs."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from ppm_lightning.data.dataset import CaseDataset
from ppm_lightning.data.timeline import Timeline
from ppm_lightning.distributions import Categorical, PointEstimate
from ppm_lightning.errors import UserError
from ppm_lightning.estimators.base import Baseline, Distributions
from ppm_lightning.tasks import ClassificationTask, Task, TimeTask

_ACTIVITY_LAGS = 3
_MAX_CATEGORIES = 250  # scikit-learn's limit is 255.
_MAX_COUNTED_ACTIVITIES = 100
_PARAMETERS = {
    "learning_rate": 0.07,
    "max_iter": 500,
    "n_iter_no_change": 20,
    "l2_regularization": 1,
    "random_state": 0,
}


class TabularFeatures:
    """A flat matrix per event: the network's inputs, the last activities, the previous resource and activity counts.

    Attributes:
        categorical_count: The number of leading columns that are categorical. A rare category is -1.
    """

    def __init__(self, train: CaseDataset) -> None:
        self._encoder = train.preprocessor.encoder
        columns = self._build_categorical_columns(train.timeline, train.codes[:-1].numpy())
        self._categories = [pd.Series(column).value_counts().index[:_MAX_CATEGORIES] for column in columns]
        self.categorical_count = len(columns)

    def build_examples(self, task: Task, dataset: CaseDataset) -> tuple[np.ndarray, np.ndarray]:
        """Return the features and the encoded targets of the prefixes on which `task` is scored."""
        rows, labels = dataset.get_scored_examples(task)
        return self.transform(dataset.timeline)[rows], labels.numpy()

    def transform(self, timeline: Timeline) -> np.ndarray:
        """Return the features, with a row per event."""
        codes, numbers = (tensor.numpy() for tensor in self._encoder.encode(timeline))
        pairs = zip(self._categories, self._build_categorical_columns(timeline, codes), strict=True)
        categorical = [categories.get_indexer(column) for categories, column in pairs]
        is_activity = categorical[0][:, None] == np.arange(min(len(self._categories[0]), _MAX_COUNTED_ACTIVITIES))
        counts = pd.DataFrame(is_activity.astype(np.int32)).groupby(timeline.repeat(timeline.starts)).cumsum()
        return np.column_stack([*categorical, numbers, timeline.position, counts]).astype(np.float32)

    @staticmethod
    def _build_categorical_columns(timeline: Timeline, codes: np.ndarray) -> list[np.ndarray]:
        def shift(column: np.ndarray, lag: int) -> np.ndarray:
            return np.where(timeline.position > lag, np.roll(column, lag), -1)

        activities = [shift(codes[:, 0], lag) for lag in range(_ACTIVITY_LAGS + 1)]
        return [*activities, shift(codes[:, 1], 1), *codes.T[1:]]


class Boosting(Baseline):
    """One scikit-learn model per task, which stops early on the validation cases."""

    name = "boosting"

    def fit(self, tasks: Sequence[Task], train: CaseDataset, validation: CaseDataset | None = None) -> Self:
        self.tasks, self._features = list(tasks), TabularFeatures(train)
        self._models = {task.name: self._fit_task(task, train, validation) for task in tasks}
        return self

    def predict_distributions(
        self, timeline: Timeline, rows: np.ndarray, wait_days: np.ndarray | None = None
    ) -> Distributions:
        inputs = self._features.transform(timeline)[rows]
        distributions: Distributions = {}
        for task in self.tasks:
            model = self._models[task.name]
            if isinstance(task, ClassificationTask):
                probabilities = np.zeros((len(rows), len(task.classes)))
                probabilities[:, model.classes_.astype(int)] = model.predict_proba(inputs)[:, : len(model.classes_)]
                distributions[task.name] = Categorical(torch.from_numpy(probabilities).log())
            else:
                values = torch.from_numpy(model.predict(inputs))
                distributions[task.name] = PointEstimate(values.clamp(min=0) if isinstance(task, TimeTask) else values)
        return distributions

    def _fit_task(self, task: Task, train: CaseDataset, validation: CaseDataset | None) -> Any:
        from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor  # A slow import.

        inputs, labels = self._features.build_examples(task, train)
        if not len(labels):
            raise UserError(f"No training prefix has a target for {task.name}.")
        val_inputs, val_labels = (
            self._features.build_examples(task, validation) if validation else (inputs[:0], labels[:0])
        )
        if isinstance(task, ClassificationTask):
            is_known = np.isin(val_labels, labels)
            val_inputs, val_labels = val_inputs[is_known], val_labels[is_known]
            model = HistGradientBoostingClassifier(**_PARAMETERS)
        else:
            model = HistGradientBoostingRegressor("absolute_error", **_PARAMETERS)
        stopping = {"X_val": val_inputs, "y_val": val_labels} if len(val_labels) else {}
        categorical_features = list(range(self._features.categorical_count))
        model.set_params(categorical_features=categorical_features, early_stopping=bool(stopping))
        return model.fit(inputs, labels, **stopping)
