from typing import ClassVar

import torch
from torch import Tensor

from ppm_lightning.mto.base import EPSILON, Learned, check_hyperparameter
from ppm_lightning.mto.gram import GradientMethod


class GradNorm(GradientMethod):
    """Gradient normalisation (Chen et al., 2018).

    w = K softmax(θ). θ is trained so that each weighted gradient norm equals the mean one times r ** alpha, where r is
    the task's loss ratio to the first epoch, divided by the mean ratio.

    Args:
        alpha: The exponent of r. A larger one gives more weight to tasks whose loss decreases slowly.
    """

    capturable = True
    grid: ClassVar = {"alpha": [0.5, 1, 1.5, 2]}

    def __init__(self, alpha: float = 1.5) -> None:
        self.alpha = check_hyperparameter("alpha", alpha)

    def start(self, tasks: int, learning_rate: float) -> None:
        self.learned = Learned(1, tasks, lr=learning_rate)
        self.state["first_losses"] = torch.full((tasks,), torch.nan, dtype=torch.float64)

    def end_epoch(self, mean_losses: Tensor) -> None:
        self.state["first_losses"].copy_(mean_losses.where(self._is_first_epoch(), self.state["first_losses"]))

    def balance(self, gram: Tensor, losses: Tensor, tasks: Tensor) -> tuple[Tensor, Tensor]:
        is_first_epoch = self._is_first_epoch()
        weights, norms = len(tasks) * self.learned.values[tasks].softmax(0), gram.diagonal().sqrt()
        ratios = ((losses + EPSILON) / (self.state["first_losses"][tasks] + EPSILON)).nan_to_num(1)
        target_norms = (weights * norms).mean() * (ratios / ratios.mean()) ** self.alpha
        weight_gradients = norms * (weights * norms - target_norms).sign() * ~is_first_epoch
        self.learned.step(tasks, weights * (weight_gradients - weights @ weight_gradients / len(tasks)))
        return weights.masked_fill(is_first_epoch, 1), torch.ones_like(losses)

    def _is_first_epoch(self) -> Tensor:
        return self.state["first_losses"].isnan().all()
