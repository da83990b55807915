"""The interface between a training step and the method that combines its losses."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn


@dataclass
class Step:
    """One batch, after the shared layers and before the heads.

    Attributes:
        features: The heads' input, with a row per event.
        losses_from: Computes each task's loss from that task's copy of the features. Under DDP, the
            mean of these over the ranks is the mean loss over the global batch.
        shared: The parameters that the features depend on, including frozen ones.
        active: The indices of the tasks that have a target in the global batch.
        tasks: The number of tasks.
    """

    features: Tensor
    losses_from: Callable[[Sequence[Tensor]], Tensor]
    shared: list[nn.Parameter]
    active: list[int]
    tasks: int

    def losses(self) -> Tensor:
        return self.losses_from([self.features] * self.tasks)


class LossCombiner(ABC):
    """A trainer callback that turns a step into the scalar to backpropagate. Without one, the losses are summed."""

    @abstractmethod
    def combine_losses(self, step: Step) -> Tensor: ...
