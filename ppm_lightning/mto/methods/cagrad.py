from typing import ClassVar

import torch
from torch import Tensor

from ppm_lightning.mto.base import check_hyperparameter
from ppm_lightning.mto.geometry import Geometry
from ppm_lightning.mto.gram import GramMethod


class CAGrad(GramMethod):
    """Conflict-averse gradient descent (Bo Liu et al., 2021).

    Maximizes the smallest dot product with a task's gradient, within c·‖g₀‖ of the mean gradient g₀.

    Args:
        c: The radius around the mean gradient, relative to its norm.
    """

    capturable = True
    grid: ClassVar = {"c": [0.1, 0.3, 0.5, 0.7, 0.9]}

    def __init__(self, c: float = 0.5) -> None:
        self.c = check_hyperparameter("c", c)

    def weights(self, geometry: Geometry) -> Tensor:
        return (1 / geometry.nonzero_count + self._solve_correction(geometry) / geometry.norms) / (1 + self.c**2)

    def _solve_correction(self, geometry: Geometry) -> Tensor:
        """Return the offset from the mean gradient as coefficients of the unit gradients.

        Each subset of the tasks is tried as the set whose dot product with the direction is smallest.
        """
        mean_norm = geometry.gram.sum().clamp(min=0).sqrt() / geometry.nonzero_count
        a, b = 1 / geometry.norms, geometry.cosines @ geometry.norms / geometry.nonzero_count
        p, q = geometry.solve_on_subsets(torch.stack([a, b]))
        t = (p @ b) / (p @ a)
        y = t[:, None] * p - q
        # NaN where y is already outside the ball of radius c * mean_norm.
        sigma = (((self.c * mean_norm) ** 2 - (y @ geometry.matrix * y).sum(1)) / (p @ a)).sqrt()
        candidates = y + sigma[:, None] * p
        is_feasible = (candidates >= 0).all(1) & (mean_norm > 1e-6 * geometry.gram.diagonal().max().sqrt())
        best_index = (t + sigma).where(is_feasible, torch.inf).argmin(0, keepdim=True)
        return candidates.where(is_feasible[:, None], 0)[best_index][0]
