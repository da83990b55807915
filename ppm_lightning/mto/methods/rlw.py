from functools import partial

import torch
from torch import Tensor

from ppm_lightning.mto.loss_weights import LossWeightMethod


class RLW(LossWeightMethod):
    """Random loss weighting (Lin et al., 2022): w = softmax(z), with z standard normal and new at each step."""

    capturable = True
    reads_losses = False

    def weights(self, losses: Tensor, tasks: Tensor) -> Tensor:
        logits = self.draw_random(partial(torch.randn, len(tasks), dtype=losses.dtype, generator=self.generator))
        return logits.softmax(0)
