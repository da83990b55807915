"""An exponential moving average of the weights, for validation and checkpoints."""

from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor

_MAX_WINDOW_STEPS = 500


class ExponentialMovingAverage(WeightAveraging):
    """Updates the average with weight 1 / min(1 + step / 4, 500), so that the initial weights decay quickly.

    The parent deep-copies the module, which fails for a backbone with `weight_norm`. This copies only the parameters.
    Outside training steps the module holds the average, so every checkpoint does too.
    """

    def __init__(self) -> None:
        super().__init__()
        self._parameters: list[Tensor] = []
        self._inactive_weights: list[
            Tensor
        ] = []  # The trained weights while the module holds the average, and vice versa.
        self._holds_average = True

    @property
    def state_key(self) -> str:
        return "RunningAverage"  # The key in stored checkpoints.

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._inactive_weights, self._holds_average = [], True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._parameters = list(pl_module.parameters())
        pairs = zip(self._inactive_weights or self._parameters, self._parameters, strict=True)
        self._inactive_weights = [weights.detach().to(parameter, copy=True) for weights, parameter in pairs]

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._swap_weights(False)

    @torch.no_grad()
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        torch._foreach_lerp_(
            self._inactive_weights, self._parameters, 1 / min(1 + trainer.global_step / 4, _MAX_WINDOW_STEPS)
        )

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._swap_weights(True)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The average stays in the module until the next training step."""

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._swap_weights(True)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._swap_weights(True)

    def state_dict(self) -> dict[str, Any]:
        return {"trained_weights": self._inactive_weights} if self._holds_average else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._inactive_weights = state_dict["trained_weights"]

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """`state_dict` has all that resuming needs."""

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """`load_state_dict` gets all that resuming needs."""

    @torch.no_grad()
    def _swap_weights(self, use_average: bool) -> None:
        """Load the average into the module if `use_average`, and else the trained weights."""
        if use_average != self._holds_average:
            for parameter, inactive in zip(self._parameters, self._inactive_weights, strict=True):
                current = parameter.clone()
                parameter.copy_(inactive)
                inactive.copy_(current)
            self._holds_average = use_average
