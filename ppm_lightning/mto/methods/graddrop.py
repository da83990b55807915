from functools import partial

import torch
from torch import Tensor

from ppm_lightning.mto.base import check_hyperparameter
from ppm_lightning.mto.feature_gradients import FeatureGradientMethod
from ppm_lightning.mto.ranks import global_mean


class GradDrop(FeatureGradientMethod):
    """Gradient sign dropout (Chen et al., 2020).

    For each feature, keeps the gradients of one sign, drawn with a probability proportional to their magnitude.

    Args:
        leak: The fraction of a dropped gradient that is kept.
    """

    capturable = True

    def __init__(self, leak: float = 0.0) -> None:
        self.leak = check_hyperparameter("leak", leak, maximum=1)

    def scales(self, features: Tensor, gradients: Tensor) -> Tensor:
        sum_dtype = torch.promote_types(gradients.dtype, torch.float32)
        signed_sums = global_mean((features.sign() * gradients).sum(1, dtype=sum_dtype)).to(self.device)
        purity = (1 + (signed_sums.sum(0) / signed_sums.abs().sum(0)).nan_to_num(0)) / 2
        uniform = self.draw_random(partial(torch.rand, len(purity), dtype=purity.dtype, generator=self.generator))
        keep_mask = (purity - uniform).sign() * signed_sums > 0
        return self.leak + (1 - self.leak) * keep_mask.double()
