"""Each task's gradient over the shared parameters, in one backward pass per task."""

import torch
from lightning import Trainer

from ppm_lightning.models.step import Step
from ppm_lightning.mto.ranks import global_mean


class Jacobian:
    """The gradients of a step's active tasks, over the global batch.

    Attributes:
        parameters: The shared parameters that are not frozen.
        losses: This rank's losses, whose gradients reach the heads but not the shared layers.
        rows: The flattened gradient of each active task, in float64.
        gram: The dot products of the rows.
    """

    def __init__(self, step: Step, trainer: Trainer) -> None:
        self.parameters = [parameter for parameter in step.shared if parameter.requires_grad]
        inputs = [step.features.detach().requires_grad_() for _ in range(step.tasks)]
        self.losses = step.losses_from(inputs)
        if self.parameters and step.features.requires_grad:
            # In float16, small gradients underflow unless they are scaled like the final loss.
            scaler, scale = getattr(trainer.precision_plugin, "scaler", None), self.losses.new_ones(())
            scale = scaler.scale(scale) if scaler else scale
            with torch.autocast(step.features.device.type, enabled=False):
                feature_gradients = torch.autograd.grad(self.losses.sum() * scale, inputs, retain_graph=True)
                gradients = [
                    gradient.flatten()
                    for task in step.active
                    for gradient in torch.autograd.grad(
                        step.features,
                        self.parameters,
                        feature_gradients[task],
                        retain_graph=True,
                        materialize_grads=True,
                    )
                ]
            self.rows = global_mean(torch.cat(gradients).view(len(step.active), -1))
            if scaler:
                self.rows /= scale
        else:
            self.parameters, self.rows = [], self.losses.new_zeros(len(step.active), 0, dtype=torch.float64)
        self.gram = self.rows @ self.rows.T
