"""The training objective, as pure functions of a network and a batch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ppm_lightning.data.batch import Batch
from ppm_lightning.data.wait_sampling import EVENTS_PER_WAIT_SAMPLE
from ppm_lightning.models.ensemble import Ensemble
from ppm_lightning.models.network import Network

_WAIT_SAMPLE_WEIGHT = 0.5 * EVENTS_PER_WAIT_SAMPLE
"""All wait samples together weigh half as much as all events."""


def compute_task_losses(network: Network, batch: Batch) -> Tensor:
    """Return each task's mean loss. Under DDP, the mean of the processes' results is the global batch's loss."""
    features = network.compute_features(batch.codes, batch.numbers, batch.context)
    return compute_head_losses(network, batch, embed_waits(network, batch), [features] * len(network.heads))


def embed_waits(network: Network, batch: Batch) -> Tensor | None:
    if batch.waits is None or not network.waiting_heads:
        return None
    return network.wait_embedding(batch.waits.features, batch.waits.context)


def compute_head_losses(
    network: Network, batch: Batch, embedded_waits: Tensor | None, task_features: Sequence[Tensor]
) -> Tensor:
    """Return `compute_task_losses` from a copy of the shared features per task. It draws no dropout masks."""
    if isinstance(network, Ensemble):
        # Each member minimises its own loss. The value is the members' mean, and the gradient is that of their sum.
        parts = network.split(embedded_waits, *task_features)
        total = torch.stack([compute_head_losses(member, batch, waits, rest) for member, waits, *rest in parts]).sum(0)
        return total.detach() / len(parts) + (total - total.detach())
    totals = [
        compute_position_losses(network, batch, name, features, embedded_waits)[1].sum()
        for name, features in zip(network.heads, task_features, strict=True)
    ]
    return torch.stack(totals) * batch.loss_scales


def compute_position_losses(
    network: Network, batch: Batch, name: str, features: Tensor, embedded_waits: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return a task's output and its weighted loss at each position, including the wait samples after it."""
    loss, targets, weights = network.losses[name], batch.targets[name], batch.weights[name]
    output, ungated_output = network.apply_head(name, features, batch.context)
    losses = loss(output, targets) * weights
    if ungated_output is not None and torch.is_grad_enabled():
        # Auxiliary loss on the ungated logits, so that the head stays accurate when the context is uninformative. It
        # contributes only a gradient, which keeps the training loss comparable to the validation loss.
        ungated_losses = loss(ungated_output, targets) * weights
        losses = losses + (ungated_losses - ungated_losses.detach())
    if (waits := batch.waits) and embedded_waits is not None and loss.wait_output_size:
        positions = waits.positions
        wait_output = network.apply_wait_head(name, features.index_select(0, positions), embedded_waits, waits.context)
        wait_losses = loss.compute_wait_loss(wait_output, targets.index_select(0, positions), waits.features[:, 0])
        wait_weights = weights.index_select(0, positions).sign() * waits.weights
        losses = losses.index_add(0, positions, wait_losses * wait_weights, alpha=_WAIT_SAMPLE_WEIGHT)
    return output, losses
