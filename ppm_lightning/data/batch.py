"""`Batch`: the tensors of one step. Its dataclasses are not frozen, because Lightning converts their dtypes."""

from collections.abc import Callable
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from ppm_lightning.data.context import Context


@dataclass
class WaitSamples:
    """Times within the waits after a batch's events.

    Attributes:
        positions: The flat position in the batch of the event before each sample.
        weights: 1 for a sample, and 0 for padding.
        features: The columns of `EventAnchors.get_wait_features`. The first is the days waited.
        context: The inter-case features at each sample, if the model uses them.
    """

    positions: Tensor
    weights: Tensor
    features: Tensor
    context: Context | None

    def __getitem__(self, rows: slice) -> "WaitSamples":
        context = self.context and self.context[rows]
        return WaitSamples(self.positions[rows], self.weights[rows], self.features[rows], context)


@dataclass
class Batch:
    """Cases that are padded at the end. "Per position" means one row for each of cases x positions, flattened.

    Attributes:
        case_indexes: On the host, the dataset's cases in the global batch, which all processes share.
        rows: The timeline's row per position. Padding has the number of rows in the timeline.
        codes: The categorical features, as cases x positions x features.
        numbers: The numeric features, in the same layout.
        origins: Per position, the time of the week and the activity's code, for `Loss.to_distribution`.
        context: The inter-case features per position, if the model uses them.
        waits: The wait samples, if a task is conditioned on the wait.
        targets: For each task's name, the loss's target per position.
        weights: For each task's name, the loss's weight per position, which is 0 where there is no target.
        loss_scales: For each task, the factor that turns this process's summed loss into its term of the global mean.
        target_counts: On the host, the denominator of each task's mean, which is 0 if the global batch has no target.
    """

    case_indexes: Tensor
    rows: Tensor
    codes: Tensor
    numbers: Tensor
    origins: Tensor
    context: Context | None
    waits: WaitSamples | None
    targets: dict[str, Tensor] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)
    loss_scales: Tensor = field(default_factory=lambda: torch.zeros(0))
    target_counts: Tensor = field(default_factory=lambda: torch.zeros(0))

    @property
    def active_tasks(self) -> list[int]:
        """The indexes of the tasks that have a target in the global batch."""
        return [index for index, count in enumerate(self.target_counts.tolist()) if count]

    def to(self, device: torch.device, non_blocking: bool = False) -> Self:
        """Lightning calls this before each step. A `CaseLoader`'s batches are already on the device."""
        if device == self.codes.device:
            return self
        return replace(move_to_device(self, device), case_indexes=self.case_indexes, target_counts=self.target_counts)


def move_to_device[T](value: T, device: torch.device) -> T:
    """Copy the tensors in nested dataclasses and dicts to `device`. A copy to a GPU does not synchronize."""
    return map_tensors(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"), value)


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Return `value` with `function` applied to each tensor in its nested dataclasses and dicts."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {name: map_tensors(function, item) for name, item in value.items()}
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **map_tensors(function, vars(value)))
    return value
