"""`Ensemble`: several networks that train side by side, and predict as one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ppm_lightning.data.context import Context
from ppm_lightning.distributions import Categorical
from ppm_lightning.models.network import Network, ParallelBackbones
from ppm_lightning.tasks.duration_losses import HistogramLoss
from ppm_lightning.tasks.losses import CategoricalLoss


class Ensemble(Network):
    """A `Network` whose intermediate tensors are those of its `members`, concatenated along the last axis.

    The members share their tasks, and thus their classes and bins. So the mixture of their distributions is again a
    head's output: the logarithm of their mean probabilities. Other outputs are averaged.
    """

    def __init__(self, members: Sequence[Network]) -> None:
        nn.Module.__init__(self)
        self.members: Any = nn.ModuleList(members)
        # These are views of the members' layers. Registering them would store each weight twice.
        vars(self).update(
            embedding=_ParallelEmbeddings(member.embedding for member in members),
            wait_embedding=_ParallelEmbeddings(member.wait_embedding for member in members),
            backbone=ParallelBackbones([member.backbone for member in members]),
            **{name: getattr(members[0], name) for name in ("heads", "waiting_heads", "losses")},
        )

    @property
    def device(self) -> torch.device:
        return self.members[0].device

    def get_members(self) -> list[Network]:
        return list(self.members)

    def join_features(self, states: Tensor, events: Tensor, context: Context | None) -> Tensor:
        return torch.cat([member.join_features(*inputs, context) for member, *inputs in self.split(states, events)], 1)

    def apply_head(self, name: str, features: Tensor, context: Context | None) -> tuple[Tensor, None]:
        outputs = [
            member.apply_head(name, member_features, context)[0] for member, member_features in self.split(features)
        ]
        return self._mix_outputs(name, outputs), None

    def apply_wait_head(self, name: str, features: Tensor, embedded_wait: Tensor, context: Context | None) -> Tensor:
        parts = self.split(features, embedded_wait)
        return self._mix_outputs(name, [member.apply_wait_head(name, *inputs, context) for member, *inputs in parts])

    def get_shared_parameters(self) -> list[nn.Parameter]:
        return [weights for member in self.members for weights in member.get_shared_parameters()]

    def split(self, *tensors: Tensor | None) -> list[tuple[Any, ...]]:
        """Return each member with its part of each of `tensors`."""
        count = len(self.members)
        parts = ([None] * count if tensor is None else tensor.chunk(count, -1) for tensor in tensors)
        return list(zip(self.members, *parts, strict=True))

    def _mix_outputs(self, name: str, outputs: list[Tensor]) -> Tensor:
        if isinstance(self.losses[name], CategoricalLoss | HistogramLoss):
            return Categorical.mix([Categorical(logits) for logits in outputs]).values
        return torch.stack(outputs).mean(0)


class _ParallelEmbeddings(nn.ModuleList):
    def forward(self, *inputs: Any) -> Tensor:
        return torch.cat([embedding(*inputs) for embedding in self], -1)

    def count_activities(self, codes: Tensor) -> Tensor:
        return self[0].count_activities(codes)  # type: ignore[operator]
