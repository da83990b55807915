from torch import Tensor

from ppm_lightning.mto.base import Learned
from ppm_lightning.mto.geometry import Geometry, solve_positive_definite
from ppm_lightning.mto.gram import GradientMethod


class IMTL(GradientMethod):
    """Impartial multi-task learning, the hybrid variant (Liyang Liu et al., 2021).

    Learns loss scales exp(s) that minimise Σ (exp(s) L - s), and then takes the direction that projects
    equally onto every task's unit gradient. With three tasks or more a weight can be negative.
    """

    capturable = True

    def start(self, tasks: int, learning_rate: float) -> None:
        self.learned = Learned(0, tasks, lr=learning_rate)

    def balance(self, gram: Tensor, losses: Tensor, tasks: Tensor) -> tuple[Tensor, Tensor]:
        scales, geometry = self.learned.values[tasks].exp(), Geometry(gram, keep_zeros=True)
        self.learned.step(tasks, scales * losses - 1)
        v = solve_positive_definite(geometry.matrix, geometry.nonzero.to(gram.dtype)) / (scales * geometry.norms)
        alpha = (v / v.sum()).where(v.sum().abs() > 1e-12 * v.abs().sum(), 1 / geometry.nonzero_count)
        return scales * geometry.spread(alpha, 0), scales
