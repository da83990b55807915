"""`Targets`: what each task's loss is computed against."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ppm_lightning.data.batch import Batch
from ppm_lightning.data.dataset import CaseDataset
from ppm_lightning.tasks import Task


class Targets:
    """The targets of some tasks on a dataset, on its device.

    Attributes:
        uses_waits: For each task, whether its loss is also conditioned on the wait.
    """

    def __init__(self, dataset: CaseDataset, tasks: Sequence[Task]) -> None:
        self.dataset, self.tasks = dataset, tasks
        self.uses_waits = np.array([task.make_loss().wait_output_size > 0 for task in tasks])
        self._values: dict[str, Tensor] = {}
        self._weights: dict[str, Tensor] = {}
        frame, case_counts = dataset.timeline.to_frame(), []
        for task in tasks:
            values, has_loss = task.build_loss_targets(frame)
            has_loss = has_loss & dataset.in_window
            weights = has_loss.astype(np.float32)
            favors_recent = task.config.follow_drift and dataset.is_training and dataset.has_time_order
            if favors_recent and (recency := task.compute_recency_weights(frame)) is not None:
                weights = weights * recency / recency.mean()
            self._values[task.name] = _pad(np.where(has_loss, values.T, 0).T).to(dataset.device)
            self._weights[task.name] = _pad(weights).to(dataset.device)
            case_counts.append(np.add.reduceat(has_loss, dataset.timeline.starts, dtype=np.int64))
        self._case_counts = np.stack(case_counts, 1)
        self._counts_per_event = self._case_counts.sum(0) / dataset.event_count

    @cached_property
    def labels(self) -> dict[str, Tensor]:
        """`CaseDataset.get_labels` for each task."""
        return {task.name: self.dataset.get_labels(task) for task in self.tasks}

    def add_to(self, batch: Batch, world_size: int = 1) -> Batch:
        cases = batch.case_indexes.numpy()
        counts = self._case_counts[cases].sum(0)
        # Open cases are short, so batching by length groups them. Dividing by each batch's own count would then weight
        # censored against observed targets by chance, so those tasks divide by the expected count.
        expected_counts = self._counts_per_event * self.dataset.lengths[cases].sum()
        counts = torch.from_numpy(np.where(self.uses_waits & (counts > 0), expected_counts, counts))
        return replace(
            batch,
            targets={name: values.index_select(0, batch.rows) for name, values in self._values.items()},
            weights={name: values.index_select(0, batch.rows) for name, values in self._weights.items()},
            loss_scales=(world_size / counts.clamp(min=1)).float().to(batch.rows.device, non_blocking=True),
            target_counts=counts,
        )


def _pad(values: np.ndarray) -> Tensor:
    return torch.from_numpy(np.concatenate([values, np.zeros_like(values[:1])], dtype=np.float32, casting="unsafe"))
