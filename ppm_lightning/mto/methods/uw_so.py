from typing import ClassVar

from torch import Tensor

from ppm_lightning.mto.base import EPSILON, check_hyperparameter
from ppm_lightning.mto.loss_weights import LossWeightMethod


class UWSO(LossWeightMethod):
    """Soft optimal uncertainty weighting (Kirchdorfer et al., 2024): w = softmax(1 / (T L)).

    Args:
        T: The temperature. A higher one gives more even weights.
    """

    capturable = True
    grid: ClassVar = {"T": [1, 3, 5, 7, 10, 15, 20]}

    def __init__(self, T: float = 1.0) -> None:
        self.T = check_hyperparameter("T", T, positive=True)

    def weights(self, losses: Tensor, tasks: Tensor) -> Tensor:
        return (1 / (self.T * (losses + EPSILON))).softmax(0)
