from torch import Tensor

from ppm_lightning.mto.base import Learned
from ppm_lightning.mto.loss_weights import LossWeightMethod


class UW(LossWeightMethod):
    """Uncertainty weighting (Kendall, Gal and Cipolla, 2018): minimise Σ (exp(-s) L + s) / 2, learning s too."""

    capturable = True

    def start(self, tasks: int, learning_rate: float) -> None:
        self.learned = Learned(-0.5, tasks, lr=learning_rate)

    def weights(self, losses: Tensor, tasks: Tensor) -> Tensor:
        weights = (-self.learned.values[tasks]).exp() / 2
        self.learned.step(tasks, 0.5 - weights * losses)
        return weights
