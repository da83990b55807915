"""The layers between the shared features and a task's output."""

import math
from abc import ABC, abstractmethod

from torch import Tensor, nn

from ppm_lightning.components import Component


class Head(Component, ABC):
    """Builds a task's layers once the output size is known."""

    @abstractmethod
    def layers(self, inputs: int, outputs: int) -> nn.Module:
        """Return a module from events x `inputs` to events x `outputs`."""


class LinearHead(Head):
    """One linear layer."""

    def layers(self, inputs: int, outputs: int) -> nn.Module:
        return nn.Linear(inputs, outputs)


class MLPHead(Head):
    """A hidden layer followed by a linear layer.

    Args:
        width: The number of hidden units.
    """

    def __init__(self, width: int = 64) -> None:
        self.width = width

    def layers(self, inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(nn.Linear(inputs, self.width), nn.ReLU(), nn.Linear(self.width, outputs))


class PriorLogits(nn.Module):
    """Adds a fixed `log_prior` to the logits of `layers`, so that training starts near the prior."""

    def __init__(self, layers: nn.Module, log_prior: Tensor) -> None:
        super().__init__()
        self.layers, self.log_prior = layers, nn.Buffer(log_prior.clone(), persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        return self.layers(features) + self.log_prior


class SinhOutput(nn.Module):
    """Computes `scale` * sinh(x + offset), which spans minutes to months. At x = 0 it returns `median`."""

    def __init__(self, layers: nn.Module, median: float, scale: float) -> None:
        super().__init__()
        self.layers, self.scale, self.offset = layers, scale, math.asinh(median / scale)

    def forward(self, features: Tensor) -> Tensor:
        return self.scale * (self.layers(features).squeeze(-1) + self.offset).clamp(-10, 10).sinh()
