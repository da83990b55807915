"""Dropout that is cheap on a CPU."""

import torch
from torch import Tensor, nn

_LEVELS = 2**16


class Dropout(nn.Dropout):
    """PyTorch draws a number per element, one at a time. On a CPU this cuts each 64-bit draw in four."""

    def forward(self, values: Tensor) -> Tensor:
        if not (self.training and self.p and values.is_cpu):
            return super().forward(values)
        draws = torch.empty(-(-values.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        keep = draws.view(torch.int16)[: values.numel()].view(values.shape).float()
        return values * keep.gt_((self.p - 0.5) * _LEVELS).mul_(1 / (1 - self.p)).to(values.dtype)
