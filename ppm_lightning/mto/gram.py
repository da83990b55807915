"""The family of methods that weight the tasks' gradients by their dot products."""

from abc import abstractmethod

import torch
from torch import Tensor

from ppm_lightning.models.step import Step
from ppm_lightning.mto.base import MTOMethod
from ppm_lightning.mto.geometry import Geometry
from ppm_lightning.mto.jacobian import Jacobian
from ppm_lightning.mto.loss_weights import compute_weighted_sum
from ppm_lightning.mto.ranks import global_mean


class GradientMethod(MTOMethod):
    """Gives the shared layers a weighted sum of the tasks' gradients, and each head its own gradient, scaled."""

    needs_whole_batch = True

    @abstractmethod
    def balance(self, gram: Tensor, losses: Tensor, tasks: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradient weights and the head scales. `tasks` has each task's index among all tasks."""

    def combine(self, step: Step) -> Tensor:
        jacobian, tasks = Jacobian(step, self.trainer), self._get_task_indices()
        gram, losses = jacobian.gram.to(self.device), global_mean(jacobian.losses).to(self.device)[tasks]
        # After a float16 overflow, NaN weights make the loss scaler skip the step, and NaN losses freeze `learned`.
        is_finite = gram.isfinite().all()
        if self.capturable or is_finite:
            results = self.balance(gram, losses.where(is_finite, torch.nan), tasks)
        else:
            results = losses, losses
        weights, head_scales = (values.where(is_finite, torch.nan) for values in results)
        self.monitor.add_weights(tasks, weights)
        self.monitor.add_gradients(tasks, gram)
        head_loss = compute_weighted_sum(jacobian.losses, tasks, head_scales)
        if not jacobian.parameters:
            return head_loss
        # The gradient of θ·d is d. So the last backward pass skips the backbone, while clipping, loss scaling and
        # DDP see ordinary gradients.
        parameters = torch.cat([parameter.flatten() for parameter in jacobian.parameters])
        direction = (weights.to(jacobian.rows.device) @ jacobian.rows).to(parameters.dtype)
        return (parameters * direction).sum() + head_loss

    def _should_sample_gradients(self) -> bool:
        return False  # `combine` records them at every step.


class GramMethod(GradientMethod):
    """A gradient method whose weights depend only on the Gram matrix, and whose head scales are 1."""

    @abstractmethod
    def weights(self, geometry: Geometry) -> Tensor:
        """Return a weight for each gradient in `geometry`, which omits zero gradients unless `capturable`."""

    def balance(self, gram: Tensor, losses: Tensor, tasks: Tensor) -> tuple[Tensor, Tensor]:
        geometry = Geometry(gram, keep_zeros=self.capturable)
        weights = geometry.spread(self.weights(geometry), 0) if len(geometry) else torch.zeros_like(losses)
        return weights, torch.ones_like(losses)
