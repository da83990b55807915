"""The family of methods that weight the losses, and need one backward pass."""

from abc import abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from ppm_lightning.models.step import Step
from ppm_lightning.mto.base import MTOMethod
from ppm_lightning.mto.ranks import global_mean


class LossWeightMethod(MTOMethod):
    """Minimizes a weighted sum of the losses."""

    reads_losses: ClassVar[bool] = True
    """If False, `weights` receives ones, and a step synchronizes with neither the device nor other ranks."""

    @abstractmethod
    def weights(self, losses: Tensor, tasks: Tensor) -> Tensor:
        """Return a weight for each loss. `tasks` has each loss's index among all of the model's tasks."""

    def combine(self, step: Step) -> Tensor:
        losses, tasks = step.losses(), self._get_task_indices()
        if self.reads_losses:
            active_losses = global_mean(losses).to(self.device)[tasks]
        else:
            active_losses = torch.ones_like(tasks, dtype=torch.float64)
        weights = self.weights(active_losses, tasks)
        self.monitor.add_weights(tasks, weights)
        return compute_weighted_sum(losses, tasks, weights)


def compute_weighted_sum(losses: Tensor, tasks: Tensor, weights: Tensor) -> Tensor:
    """Tasks outside `tasks` stay in the autograd graph with weight 0, because DDP expects every head's gradient."""
    if len(tasks) < len(losses):
        weights = weights.new_zeros(len(losses)).index_copy_(0, tasks, weights)
    return (losses * weights.to(losses, non_blocking=True)).sum()
