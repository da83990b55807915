import math

import torch
from torch import Tensor

from ppm_lightning.mto.base import check_hyperparameter
from ppm_lightning.mto.geometry import Geometry
from ppm_lightning.mto.gram import GradientMethod


class NashMTL(GradientMethod):
    """Multi-task learning as a bargaining game (Navon et al., 2022): the w > 0 with G w = 1 / w.

    The number of Newton iterations depends on the values, so the method computes on the CPU.

    Args:
        max_norm: The norm to which the shared gradient is clipped; 0 turns clipping off.
    """

    def __init__(self, max_norm: float = 1.0) -> None:
        self.max_norm = check_hyperparameter("max_norm", max_norm)

    def balance(self, gram: Tensor, losses: Tensor, tasks: Tensor) -> tuple[Tensor, Tensor]:
        geometry = Geometry(gram)
        # No solution exists if a non-negative combination of the gradients is 0.
        if not len(geometry) or geometry.nonnegative_solution(torch.ones_like(geometry.norms)).sum() >= 1e8:
            return torch.zeros_like(losses), torch.ones_like(losses)
        weights = _solve_bargaining(geometry.cosines) / geometry.norms
        clipping = min(1, self.max_norm / math.sqrt(len(geometry))) or 1  # The gradient's norm is always √K.
        return geometry.spread(weights * clipping, 0), geometry.spread(weights, 1)


def _solve_bargaining(cosines: Tensor) -> Tensor:
    """Solve C x = 1 / x by damped Newton steps."""
    x = torch.ones(len(cosines), dtype=cosines.dtype)
    for _ in range(100):
        residual = cosines @ x - 1 / x
        step = torch.linalg.solve(cosines + torch.diag(x**-2), residual)
        decrement = math.sqrt(max(float(residual @ step), 0))
        x = x - step / (1 + decrement)
        if decrement < 1e-7:
            break
    return x
