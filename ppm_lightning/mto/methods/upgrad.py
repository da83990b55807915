from torch import Tensor

from ppm_lightning.mto.geometry import Geometry
from ppm_lightning.mto.gram import GramMethod


class UPGrad(GramMethod):
    """Unconflicting projection (Quinton and Rey, 2024): the mean of the projections onto the cone J y ≥ 0."""

    capturable = True

    def weights(self, geometry: Geometry) -> Tensor:
        corrections = geometry.nonnegative_solution(-geometry.cosines)
        return (1 + geometry.norms @ corrections / geometry.norms) / geometry.nonzero_count
