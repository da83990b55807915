from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ppm_lightning.models.backbones.base import Backbone, check_sizes
from ppm_lightning.models.dropout import Dropout

_INPUT_WIDTH = 64


class LSTM(Backbone):
    """Stacked LSTM layers.

    Args:
        width: The units in each layer.
        layers: The number of layers.
        dropout: The dropout rate between layers.
    """

    trains_in_bfloat16 = True

    def __init__(self, width: int = 128, layers: int = 2, dropout: float = 0.1) -> None:
        check_sizes(dropout, width=width, layers=layers)
        super().__init__(_INPUT_WIDTH, width)
        self.layers = nn.ModuleList(nn.LSTM(size, width) for size in [_INPUT_WIDTH] + [width] * (layers - 1))
        self.dropout = Dropout(dropout)

    def forward(self, events: Tensor) -> Tensor:
        states = events.transpose(0, 1)
        # Under autocast, cuDNN's LSTM computes in float16 even if bfloat16 is asked for, and then without loss scaling.
        avoids_autocast = events.is_cuda and torch.get_autocast_dtype("cuda") == torch.bfloat16
        with torch.autocast("cuda", enabled=False) if avoids_autocast else nullcontext():
            states = states.to(next(self.parameters())) if avoids_autocast else states
            for index, layer in enumerate(self.layers):
                states, _ = layer(self.dropout(states) if index else states)
        return states.transpose(0, 1)

    def extend(self, events: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        states, layer_states = events.transpose(0, 1), []
        for index, layer in enumerate(self.layers):
            initial_state = None if memory is None else memory[:, index].transpose(0, 1).contiguous().split(1)
            states, final_state = layer(states, initial_state)
            layer_states.append(torch.cat(final_state).transpose(0, 1))
        return states[-1], torch.stack(layer_states, 1)


class SmallLSTM(LSTM):
    """The default backbone. With the default recipe it predicts as well as the paper's LSTM, in half the time.

    Args:
        width: The units in its one layer.
    """

    trains_in_bfloat16 = False
    learning_rate = 0.008

    def __init__(self, width: int = 64) -> None:
        super().__init__(width, layers=1)


def migrate_backbone_spec(spec: dict[str, Any]) -> dict[str, Any]:
    """In formats 1 and 2, `SmallLSTM` had the argument `units`, which a `width` other than None overrode."""
    if spec["class_path"] != "ppm_lightning.models.SmallLSTM":
        return spec
    arguments = {name: value for name, value in spec["init_args"].items() if value is not None}
    units = arguments.pop("units", None)
    return spec | {"init_args": arguments if units is None else {"width": units} | arguments}
