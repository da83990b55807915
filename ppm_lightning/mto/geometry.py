"""Norms and cosines of the tasks' gradients, and the solver that the Gram methods share."""

from functools import cached_property

import torch
from torch import Tensor

_RIDGE = 1e-10


class Geometry:
    """The non-zero gradients behind a Gram matrix. Solving on cosines is accurate for norms that are far apart.

    Args:
        gram: The dot products of all gradients.
        keep_zeros: Keep zero gradients as placeholders with norm 1 and cosines 0, so that no shape depends on the
            values. The solvers and `spread` ignore them.

    Attributes:
        nonzero: The mask of the non-zero gradients among all gradients.
        nonzero_count: Their number, as a tensor.
        gram: Their dot products.
        norms: Their norms.
        cosines: The cosines between them.
        matrix: The cosines plus a ridge of 1e-10, which makes the matrix invertible.
    """

    def __init__(self, gram: Tensor, keep_zeros: bool = False) -> None:
        self.nonzero = gram.diagonal() > 0
        self.nonzero_count = self.nonzero.sum(dtype=gram.dtype)
        self.gram = gram if keep_zeros else gram[self.nonzero][:, self.nonzero]
        self._is_placeholder = self.gram.diagonal() == 0
        self.norms = self.gram.diagonal().sqrt() + self._is_placeholder
        self.cosines = self.gram / self.norms / self.norms[:, None]
        self.matrix = self.cosines + torch.diag(self._is_placeholder.to(gram.dtype) + _RIDGE)

    def __len__(self) -> int:
        return len(self.norms)

    def spread(self, values: Tensor, fill: float) -> Tensor:
        """Return a value for each of all gradients: `values` for the non-zero ones, `fill` for the others."""
        if len(self) == len(self.nonzero):
            return values.where(self.nonzero, fill)
        return values.new_full(self.nonzero.shape, fill).masked_scatter(self.nonzero, values)

    def solve_on_subsets(self, b: Tensor) -> Tensor:
        """Return a row for each non-empty subset of the tasks: `matrix`⁻¹ b within it, and 0 outside.

        Leading dimensions of `b` are batch dimensions.
        """
        members = self._subset_members
        systems = self.matrix * members[:, None] * members[:, :, None] + torch.diag_embed(1 - members)
        return solve_positive_definite(systems, b[..., None, :] * members)

    def nonnegative_solution(self, b: Tensor) -> Tensor:
        """Return the x ≥ 0 that minimizes ½ xᵀ `matrix` x - b·x, by enumerating every support."""
        candidates = self.solve_on_subsets(b)
        candidates = candidates * (candidates >= 0).all(-1, keepdim=True)
        gain, best_index = (candidates @ b[..., None]).max(-2, keepdim=True)
        return (candidates.take_along_dim(best_index, -2) * (gain > 0)).squeeze(-2)

    @cached_property
    def _subset_members(self) -> Tensor:
        bitmasks = torch.arange(2 ** len(self), device=self.gram.device)
        return ((bitmasks[1:, None] >> bitmasks[: len(self)]) & ~self._is_placeholder).to(self.gram.dtype)


def solve_positive_definite(matrix: Tensor, b: Tensor) -> Tensor:
    """Return `matrix`⁻¹ b for batches of matrices and vectors, without the host synchronization of `linalg.solve`."""
    return torch.linalg.solve_ex(matrix, b[..., None]).result[..., 0]
