from torch import Tensor

from ppm_lightning.mto.base import EPSILON
from ppm_lightning.mto.loss_weights import LossWeightMethod


class UWO(LossWeightMethod):
    """Optimal uncertainty weighting (Kirchdorfer et al., 2024): w = 1 / L."""

    capturable = True

    def weights(self, losses: Tensor, tasks: Tensor) -> Tensor:
        return 1 / (losses + EPSILON)
