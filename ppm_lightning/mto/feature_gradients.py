"""The family of methods that rescale the tasks' gradients at the output of the shared layers."""

from abc import abstractmethod

from torch import Tensor

from ppm_lightning.models.step import Step
from ppm_lightning.mto.base import MTOMethod


class FeatureGradientMethod(MTOMethod):
    """Scales each task's gradient per feature in a tensor hook, so one backward pass is enough."""

    needs_whole_batch = True

    @abstractmethod
    def scales(self, features: Tensor, gradients: Tensor) -> Tensor:
        """Return tasks x features scales, from this rank's events x features and each task's gradient of them."""

    def combine(self, step: Step) -> Tensor:
        if not step.features.requires_grad:  # All shared parameters are frozen.
            return step.losses().sum()
        features, tasks = step.features.detach(), self._get_task_indices()

        def rescale_gradients(gradients: Tensor) -> Tensor:
            scales = self.scales(features, gradients)  # An inactive task's gradient is 0.
            self.monitor.add_weights(tasks, scales[tasks].mean(1))
            return gradients * scales.to(gradients)[:, None]

        task_features = step.features.expand(step.tasks, -1, -1)
        task_features.register_hook(rescale_gradients)
        return step.losses_from(task_features.unbind()).sum()
