import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ppm_lightning.models.backbones.base import Backbone, check_sizes
from ppm_lightning.models.dropout import Dropout


class CNN(Backbone):
    """Causal convolutions, dilated 1, 2, 4 and so on, with max pooling and a running mean over the prefix.

    Args:
        filters: The filters in each layer.
        layers: The number of layers.
        kernel: The number of positions that a filter sees.
        dropout: The dropout rate after each layer.
    """

    trains_in_bfloat16 = True

    def __init__(self, filters: int = 64, layers: int = 3, kernel: int = 3, dropout: float = 0.1) -> None:
        check_sizes(dropout, filters=filters, layers=layers, kernel=kernel)
        super().__init__(filters, 2 * filters)
        self.layers = nn.Sequential(*(_Layer(filters, kernel, 2**index, dropout) for index in range(layers)))

    def forward(self, events: Tensor) -> Tensor:
        states = self.layers(events)
        lengths = torch.arange(1, states.shape[1] + 1, device=states.device)[:, None]
        return torch.cat([states, states.cumsum(1) / lengths], -1)


class _Layer(nn.Module):
    """A matrix product over shifted copies. On short cases it beats `Conv1d`, as it skips taps before position 0."""

    def __init__(self, filters: int, kernel: int, dilation: int, dropout: float) -> None:
        super().__init__()
        self.kernel, self.dilation = kernel, dilation
        self.taps = nn.Linear(kernel * filters, filters)
        self.dropout = Dropout(dropout)

    def forward(self, states: Tensor) -> Tensor:
        length = states.shape[1]
        # An exported graph serves every length, so it keeps all taps.
        reach = math.inf if torch.compiler.is_exporting() else length
        delays = [tap * self.dilation for tap in range(1, self.kernel) if tap * self.dilation < reach]
        windows = torch.cat([states, *(_shift_right(states, delay) for delay in delays)], -1) if delays else states
        states = F.linear(windows.flatten(0, 1), self.taps.weight[:, : windows.shape[-1]], self.taps.bias).relu_()
        states = states.unflatten(0, (-1, length))
        if self.dilation < reach:
            previous = _shift_right(states, self.dilation)
            states = previous + (states - previous).relu_()  # max(states, previous), with a cheaper backward pass.
        return self.dropout(states)


def _shift_right(states: Tensor, steps: int) -> Tensor:
    if torch.compiler.is_exporting():  # Negative padding fails where `steps` exceeds the length.
        return F.pad(states, (0, 0, steps, 0))[:, :-steps]
    return F.pad(states, (0, 0, steps, -steps))
