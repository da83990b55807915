"""Calibration: a step after training that corrects an estimator by its errors on the validation cases."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from ppm_lightning.data.dataset import CaseDataset
from ppm_lightning.data.timeline import Timeline
from ppm_lightning.estimators.anomalies import fit_anomaly_calibration
from ppm_lightning.estimators.base import Decoder, Distributions, Estimator
from ppm_lightning.tasks import Task

_MAX_LOGIT_COUNT = 50_000_000
"""Bounds the memory: a larger validation set is subsampled by case."""
_MIN_OUTPUT_SIZE = 100


def fit_calibration(estimator: Estimator, validation: CaseDataset) -> None:
    """Fit each task's calibration to the `estimator`'s predictions on `validation`, and store it in the task."""
    timeline = validation.timeline.update(in_window=validation.in_window)
    max_event_count = _MAX_LOGIT_COUNT // max(len(validation.preprocessor.encoder.activities), _MIN_OUTPUT_SIZE)
    if len(timeline) > max_event_count:
        timeline = timeline.take(np.arange(0, timeline.case_count, -(-len(timeline) // max_event_count)))
    distributions, frame = estimator.predict_distributions(timeline, np.arange(len(timeline))), timeline.to_frame()
    for task in estimator.tasks:
        if (task.build_loss_targets(frame)[1] & timeline.in_window).any():
            task.fit_calibration(distributions[task.name], frame)
    fit_anomaly_calibration(CalibratedEstimator(estimator), timeline)


class CalibratedEstimator(Estimator):
    """Applies each task's calibration to the predictions of `estimator`."""

    def __init__(self, estimator: Estimator) -> None:
        self.estimator, self.tasks = estimator, estimator.tasks

    def predict_distributions(
        self, timeline: Timeline, rows: np.ndarray, wait_days: np.ndarray | None = None
    ) -> Distributions:
        distributions = self.estimator.predict_distributions(timeline, rows, wait_days)
        waits = [None if wait_days is None else task.convert_waits(timeline, rows, wait_days) for task in self.tasks]
        return _apply_calibration(self.tasks, distributions, waits)

    def start_decoding(self, timeline: Timeline, rows: np.ndarray) -> Decoder:
        return _CalibratedDecoder(self.tasks, self.estimator.start_decoding(timeline, rows))

    def select_tasks(self, names: Collection[str]) -> Self:
        return type(self)(self.estimator.select_tasks(names))


@dataclass
class _CalibratedDecoder(Decoder):
    tasks: list[Task]
    decoder: Decoder

    def predict_distributions(self, wait_days: np.ndarray) -> Distributions:
        return _apply_calibration(
            self.tasks, self.decoder.predict_distributions(wait_days), [wait_days] * len(self.tasks)
        )

    def append(self, kept: np.ndarray, codes: np.ndarray, gaps: np.ndarray) -> Decoder:
        return _CalibratedDecoder(self.tasks, self.decoder.append(kept, codes, gaps))


def _apply_calibration(
    tasks: list[Task], distributions: Distributions, waits: Sequence[np.ndarray | None]
) -> Distributions:
    tensors = [None if days is None else torch.tensor(days, dtype=torch.float32) for days in waits]
    return {
        task.name: task.apply_calibration(distributions[task.name], days)
        for task, days in zip(tasks, tensors, strict=True)
    }
