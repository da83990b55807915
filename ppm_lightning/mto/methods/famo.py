from typing import Any, ClassVar

import torch
from lightning import Trainer
from torch import Tensor

from ppm_lightning.mto.base import EPSILON, Learned, check_hyperparameter
from ppm_lightning.mto.loss_weights import LossWeightMethod
from ppm_lightning.mto.ranks import global_mean


class FAMO(LossWeightMethod):
    """Fast adaptive multitask optimisation (Bo Liu et al., 2023).

    w ∝ softmax(ξ) / L. After each step, ξ moves towards the tasks whose loss had the smallest relative decrease.

    Args:
        lr: The learning rate of ξ.
        gamma: The weight decay of ξ.
    """

    capturable = True
    grid: ClassVar = {"gamma": [0.0001, 0.001, 0.01]}

    def __init__(self, lr: float = 0.025, gamma: float = 0.001) -> None:
        self.lr, self.gamma = check_hyperparameter("lr", lr), check_hyperparameter("gamma", gamma)

    def start(self, tasks: int, learning_rate: float) -> None:
        self.learned = Learned(0, tasks, lr=self.lr, weight_decay=self.gamma)
        self._losses_before = torch.zeros(tasks, dtype=torch.float64, device=self.device)

    def weights(self, losses: Tensor, tasks: Tensor) -> Tensor:
        self._losses_before.index_copy_(0, tasks, losses)
        weights = self.learned.values[tasks].softmax(0) / (losses + EPSILON)
        return weights / weights.sum()

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if not self._active:
            return
        with torch.no_grad(), trainer.precision_plugin.train_step_context():
            losses_after = global_mean(pl_module.make_step(batch).losses()).to(self.device)
        tasks = self._get_task_indices()
        log_ratios = ((self._losses_before + EPSILON) / (losses_after + EPSILON))[tasks].log()
        probabilities = self.learned.values[tasks].softmax(0)
        self.learned.step(tasks, probabilities * (log_ratios - probabilities @ log_ratios))
