"""The `Backbone` interface and its checks."""

import copy
from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor, nn

from ppm_lightning.components import Component
from ppm_lightning.errors import UserError


class Backbone(Component, nn.Module, ABC):
    """A causal sequence model: its output at position i depends only on positions <= i."""

    trains_in_bfloat16: ClassVar[bool] = False
    """Whether it trains faster in mixed precision, on a CPU with bfloat16 instructions."""

    learning_rate: ClassVar[float] = 0.003
    """The default learning rate for a model with this backbone."""

    def __init__(self, input_width: int, output_width: int) -> None:
        super().__init__()
        self.input_width, self.output_width = input_width, output_width

    @abstractmethod
    def forward(self, events: Tensor) -> Tensor:
        """Map (cases, positions, `input_width`) to (cases, positions, `output_width`)."""

    def extend(self, events: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        """Append `events` to the state `memory`. Return the last position's output and the new state, a row per case.

        This implementation encodes the whole prefix again. A recurrent backbone can override it.
        """
        prefix = events if memory is None else torch.cat([memory, events], 1)
        return self(prefix)[:, -1], prefix


def copy_backbone(backbone: Backbone) -> Backbone:
    """Deep-copy a backbone. `copy.deepcopy` alone rejects the non-leaf tensors that `weight_norm` caches."""
    attributes = (value for module in backbone.modules() for value in vars(module).values())
    memo = {
        id(value): value.detach().clone() for value in attributes if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(backbone, memo)


@torch.no_grad()
def check_causal(backbone: Backbone) -> None:
    """Reject a backbone that reads later events: it would leak the targets, and fail on running cases."""
    name, probe = type(backbone).__name__, copy_backbone(backbone).to("cpu", torch.float32).train()
    events = torch.randn(2, 8, backbone.input_width, generator=torch.Generator().manual_seed(0)).float()
    outputs = []
    for inputs in (events, torch.cat([events[:, :3], 1 - events[:, 3:]], 1)):
        with torch.random.fork_rng([]):  # Use the same dropout mask in both passes.
            outputs.append(probe(inputs))
    if (shape := tuple(outputs[0].shape)) != (expected := (2, 8, backbone.output_width)):
        raise UserError(f"The backbone {name} returns the shape {shape}, but its output_width implies {expected}.")
    if not torch.allclose(outputs[0][:, :3], outputs[1][:, :3], atol=1e-4):
        raise UserError(
            f"The backbone {name} is not causal: later events change its output at earlier ones, so it would see the "
            "targets. Look for a bidirectional layer, a missing mask, padding on the right or batch normalisation."
        )


def check_sizes(dropout: float, **sizes: int) -> None:
    if not 0 <= dropout < 1:
        raise UserError(f"`model.backbone.dropout` must be in [0, 1); got {dropout}.")
    for name, size in sizes.items():
        if size < 1:
            raise UserError(f"`model.backbone.{name}` must be >= 1; got {size}.")
