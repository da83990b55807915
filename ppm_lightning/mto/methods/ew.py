import torch
from torch import Tensor

from ppm_lightning.mto.loss_weights import LossWeightMethod


class EW(LossWeightMethod):
    """Equal weights: the plain sum of the losses."""

    capturable = True
    reads_losses = False

    def weights(self, losses: Tensor, tasks: Tensor) -> Tensor:
        return torch.ones_like(losses)
