import torch
from torch import Tensor

from ppm_lightning.mto.base import EPSILON, check_hyperparameter
from ppm_lightning.mto.loss_weights import LossWeightMethod


class DWA(LossWeightMethod):
    """Dynamic weight average (Liu, Johns and Davison, 2019).

    w = K softmax(r / T), where r is the ratio of a task's mean losses in the last two epochs.

    Args:
        T: The temperature. A higher one gives more even weights.
    """

    capturable = True
    reads_losses = False

    def __init__(self, T: float = 2.0) -> None:
        self.T = check_hyperparameter("T", T, positive=True)

    def start(self, tasks: int, learning_rate: float) -> None:
        self.state = {name: torch.full((tasks,), torch.nan, dtype=torch.float64) for name in ("older", "newer")}

    def end_epoch(self, mean_losses: Tensor) -> None:
        self.state["older"].copy_(self.state["newer"])
        self.state["newer"].copy_(mean_losses)

    def weights(self, losses: Tensor, tasks: Tensor) -> Tensor:
        ratios = ((self.state["newer"] + EPSILON) / (self.state["older"] + EPSILON)).nan_to_num(1)
        return len(tasks) * (ratios[tasks] / self.T).softmax(0)
