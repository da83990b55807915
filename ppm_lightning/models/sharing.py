"""Soft parameter sharing: parallel branches of the network, and how each task combines them."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from ppm_lightning.components import Component
from ppm_lightning.errors import UserError


class Sharing(Component, ABC):
    """Replaces the one shared backbone by several branches on a shared embedding.

    A branch is a copy of the backbone followed by a dense layer. MTO methods treat the branches and the exchange as
    shared parameters, and a task's mixer as part of its head.
    """

    @abstractmethod
    def count_branches(self, task_count: int) -> int:
        """Return the number of branches for a model with `task_count` tasks."""

    def make_exchange(self, branch_count: int, width: int) -> nn.Module:
        """Return a module between the backbones and the dense layers, on events x branches x `width`."""
        return nn.Identity()

    @abstractmethod
    def make_mixer(self, task_index: int, branch_count: int, width: int) -> nn.Module:
        """Return a module from events x branches x `width` to one task's features, as events x `width`."""


class MMoE(Sharing):
    """Multi-gate mixture of experts (Ma et al., 2018). Each task weights the branches by its own softmax gate.

    The paper's gate reads the experts' input. Here that is a sequence, so the gate reads the experts' outputs.

    Args:
        experts: The number of branches.
    """

    def __init__(self, experts: int = 3) -> None:
        if experts < 2:
            raise UserError(f"`model.sharing.experts` must be >= 2; got {experts}.")
        self.experts = experts

    def count_branches(self, task_count: int) -> int:
        return self.experts

    def make_mixer(self, task_index: int, branch_count: int, width: int) -> nn.Module:
        return _SoftmaxGate(branch_count, width)


class CrossStitch(Sharing):
    """Cross-stitch units (Misra et al., 2016). Each task has a branch, and learns a linear combination of all of them.

    One unit follows the backbones, and one the dense layers.

    Args:
        diagonal_weight: The initial weight of a task's own branch. The other branches divide the rest of 1 equally.
    """

    def __init__(self, diagonal_weight: float = 0.9) -> None:
        if not 0 <= diagonal_weight <= 1:
            raise UserError(f"`model.sharing.diagonal_weight` must be in [0, 1]; got {diagonal_weight}.")
        self.diagonal_weight = diagonal_weight

    def count_branches(self, task_count: int) -> int:
        return task_count

    def make_exchange(self, branch_count: int, width: int) -> nn.Module:
        return _LinearCombination(self._build_initial_weights(branch_count))

    def make_mixer(self, task_index: int, branch_count: int, width: int) -> nn.Module:
        return _LinearCombination(self._build_initial_weights(branch_count)[task_index].clone())

    def _build_initial_weights(self, branch_count: int) -> Tensor:
        other_weight = (1 - self.diagonal_weight) / max(branch_count - 1, 1)
        return torch.full((branch_count, branch_count), other_weight).fill_diagonal_(self.diagonal_weight)


class _SoftmaxGate(nn.Module):
    def __init__(self, branch_count: int, width: int) -> None:
        super().__init__()
        self.logits = nn.Linear(branch_count * width, branch_count)

    def forward(self, branches: Tensor) -> Tensor:
        return (self.logits(branches.flatten(1)).softmax(1)[..., None] * branches).sum(1)


class _LinearCombination(nn.Module):
    """The last axis of `weights` runs over the input's branches."""

    def __init__(self, weights: Tensor) -> None:
        super().__init__()
        self.weights = nn.Parameter(weights)

    def forward(self, branches: Tensor) -> Tensor:
        return (self.weights[..., None] * (branches[:, None] if self.weights.ndim == 2 else branches)).sum(-2)
