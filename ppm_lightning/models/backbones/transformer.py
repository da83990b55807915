import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ppm_lightning.errors import UserError
from ppm_lightning.models.backbones.base import Backbone, check_sizes
from ppm_lightning.models.dropout import Dropout


class Transformer(Backbone):
    """Causal self-attention. Its sinusoidal positions work for a case of any length.

    Args:
        width: The size of the state at each position.
        layers: The number of layers.
        heads: The attention heads in each layer.
        feed_forward: The hidden size of each layer's feed-forward block.
        dropout: The dropout rate on each block's output.
    """

    trains_in_bfloat16 = True

    def __init__(
        self, width: int = 128, layers: int = 2, heads: int = 8, feed_forward: int = 512, dropout: float = 0.1
    ) -> None:
        check_sizes(dropout, width=width, layers=layers, heads=heads, feed_forward=feed_forward)
        if width % heads or width % 2:
            raise UserError(
                f"`model.backbone.width` must be even, and a multiple of `model.backbone.heads={heads}`; got {width}."
            )
        super().__init__(width, width)
        self.layers = nn.Sequential(*(_Layer(width, heads, feed_forward, dropout) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.frequencies = nn.Buffer(10_000 ** -torch.linspace(0, 1, width // 2), persistent=False)

    def forward(self, events: Tensor) -> Tensor:
        angles = torch.arange(events.shape[1], device=events.device)[:, None] * self.frequencies
        return self.norm(self.layers(events + torch.cat([angles.sin(), angles.cos()], -1)))


class _Layer(nn.Module):
    """Unlike PyTorch's layer it has no attention dropout, which needs O(length^2) memory on a CPU."""

    def __init__(self, width: int, heads: int, feed_forward: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Sequential(nn.Linear(width, width), Dropout(dropout))
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, feed_forward),
            nn.ReLU(),
            nn.Linear(feed_forward, width),
            Dropout(dropout),
        )

    def forward(self, states: Tensor) -> Tensor:
        projected = self.project(states)
        with torch.autocast("cpu", enabled=False):  # A CPU's attention is seven times slower in bfloat16.
            projected = projected.to(self.merge[0].weight) if states.is_cpu else projected
            query, key, value = projected.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
            attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        states = states + self.merge(attended.transpose(1, 2).flatten(2))
        return states + self.feed_forward(states)
