from torch import Tensor

from ppm_lightning.mto.geometry import Geometry
from ppm_lightning.mto.gram import GramMethod


class MGDA(GramMethod):
    """Multiple-gradient descent (Désidéri, 2012; Sener and Koltun, 2018): the min-norm convex combination."""

    capturable = True

    def weights(self, geometry: Geometry) -> Tensor:
        weights = geometry.nonnegative_solution(1 / geometry.norms) / geometry.norms
        return weights / weights.sum()
