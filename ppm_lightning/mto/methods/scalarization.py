import itertools
from typing import Any

import torch
from torch import Tensor

from ppm_lightning.errors import UserError
from ppm_lightning.mto.base import check_hyperparameter
from ppm_lightning.mto.loss_weights import LossWeightMethod


class Scalarization(LossWeightMethod):
    """Fixed weights (Xin et al., 2022).

    Args:
        weights: One for each task, in the order of `model.tasks`, not normalized. By default 1/K each.
    """

    capturable = True
    reads_losses = False

    def __init__(self, weights: list[float] | None = None) -> None:
        self.fixed_weights = (
            None if weights is None else [check_hyperparameter("weights", weight) for weight in weights]
        )

    @classmethod
    def search_grid(cls, tasks: int) -> list[dict[str, Any]]:
        tenths = itertools.product(range(1, 10), repeat=tasks)
        return [{"weights": [tenth / 10 for tenth in point]} for point in tenths if sum(point) == 10]

    def start(self, tasks: int, learning_rate: float) -> None:
        weights = [1 / tasks] * tasks if self.fixed_weights is None else self.fixed_weights
        if len(weights) != tasks or not any(weights):
            raise UserError(f"`mto.weights` needs one weight for each of the {tasks} tasks, not all 0; got {weights}.")
        self._weights = torch.tensor(weights, dtype=torch.float64, device=self.device)

    def weights(self, losses: Tensor, tasks: Tensor) -> Tensor:
        return self._weights[tasks]
