"""Reduction over the ranks of a distributed run."""

import torch.distributed as dist
from torch import Tensor


def global_mean(values: Tensor) -> Tensor:
    """Return the mean of `values` over all ranks, detached and in float64."""
    values = values.detach().double()
    if dist.is_initialized():
        values = values / dist.get_world_size()
        dist.all_reduce(values)
    return values
