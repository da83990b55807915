from torch import Tensor

from ppm_lightning.mto.base import EPSILON
from ppm_lightning.mto.loss_weights import LossWeightMethod


class GLS(LossWeightMethod):
    """Geometric loss strategy (Chennupati et al., 2019): minimise the losses' geometric mean m, so w = m / (K L)."""

    capturable = True

    def weights(self, losses: Tensor, tasks: Tensor) -> Tensor:
        losses = losses + EPSILON
        return losses.log().mean().exp() / (len(tasks) * losses)
