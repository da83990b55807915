from functools import partial

import torch
from torch import Tensor

from ppm_lightning.mto.geometry import Geometry
from ppm_lightning.mto.gram import GramMethod


class PCGrad(GramMethod):
    """Gradient surgery (Yu et al., 2020): removes from each gradient, in random order, its conflicting projections."""

    capturable = True

    def weights(self, geometry: Geometry) -> Tensor:
        count = len(geometry)
        orders = self.draw_random(partial(self._sample_orders, count))
        # Row i has the coefficients of task i's projected gradient. All rows advance through their orders together.
        identity = coefficients = torch.eye(count, dtype=geometry.gram.dtype, device=geometry.gram.device)
        for others in orders.T:
            projections = (coefficients @ geometry.gram).clamp(max=0) / geometry.norms**2
            coefficients = coefficients - projections * identity[others] * (1 - identity)
        return coefficients.sum(0)

    def _sample_orders(self, count: int) -> Tensor:
        return torch.stack([torch.randperm(count, generator=self.generator) for _ in range(count)])
