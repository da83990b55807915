"""A model whose losses and gradients are given, so that a test can read the update of a real training step."""

import torch
from lightning import LightningModule, Trainer

from ppm_lightning.models.step import Step


def make_tensor(values):
    return torch.tensor(values, dtype=torch.float64)


class LinearTasks(LightningModule):
    """Task k's loss has the value `losses[k]`, the gradient `gradients[k]` at the features, and 1 at its own head."""

    learning_rate = 0.001

    def __init__(self, gradients, features=None, prepare=None):
        super().__init__()
        self.gradients, self.prepare = gradients, prepare
        self.task_names = [str(task) for task in range(len(gradients))]
        self.features = torch.nn.Parameter(torch.zeros_like(gradients[0]) if features is None else features)
        self.heads = torch.nn.Parameter(torch.zeros(len(gradients), dtype=torch.float64))
        self.head_scales, self.logged_scores = [], {}

    def on_train_start(self):
        if self.prepare:
            self.prepare()

    def make_step(self, batch):
        active = batch.get("active", [True] * len(self.gradients))
        values = make_tensor(batch["losses" if torch.is_grad_enabled() else "losses_after"])

        def compute_losses(features):
            linear_terms = torch.stack(
                [
                    ((inputs - inputs.detach()) * gradient).sum()
                    for inputs, gradient in zip(features, self.gradients, strict=True)
                ]
            )
            return (values + linear_terms + self.heads) * make_tensor(active)

        active_indices = [task for task, is_active in enumerate(active) if is_active]
        return Step(self.features * 1, compute_losses, [self.features], active_indices, len(active))

    def training_step(self, batch):
        return self.method.combine_losses(self.make_step(batch))

    def on_after_backward(self):
        self.head_scales.append(self.heads.grad.clone())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)

    def compute_epoch_losses(self):
        return torch.ones(len(self.gradients), dtype=torch.float64)

    def log_scores(self, scores):
        self.logged_scores |= scores

    def fit_steps(self, method, steps):
        options = {
            "logger": False,
            "enable_checkpointing": False,
            "enable_progress_bar": False,
            "enable_model_summary": False,
        }
        self.method = method
        loader = torch.utils.data.DataLoader(steps, batch_size=None, collate_fn=lambda step: step)
        Trainer(accelerator="cpu", max_epochs=1, callbacks=[method], **options).fit(self, loader)
        return self


def compute_direction(method, jacobian):
    """Return the gradient of the shared parameters after one step of `method`."""
    return LinearTasks(jacobian[:, None]).fit_steps(method, [{"losses": [1.0] * len(jacobian)}]).features.grad[0]
