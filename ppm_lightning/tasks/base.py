"""The `Task` interface."""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from torch import Tensor, nn

from ppm_lightning.components import Component
from ppm_lightning.distributions import Distribution, PointEstimate
from ppm_lightning.errors import UserError
from ppm_lightning.tasks.heads import Head, LinearHead
from ppm_lightning.tasks.losses import Loss

Fields = dict[str, Tensor]
"""Named tensors with one row per prefix."""


@dataclass(frozen=True)
class TaskConfig:
    """What a task needs from the preprocessor and the model's options.

    Attributes:
        activities: The activity vocabulary. The first activity has code 1.
        outcomes: The outcome's classes, if one is declared.
        scale_loss: Scale the loss to about the magnitude of the other tasks' losses.
        follow_drift: Weight recent cases more, and correct predictions by their bias on the validation cases.
        distributions: Learn distributions conditioned on the wait since the last event, instead of point estimates.
        max_wait_days: The cap on a wait's sampling weight.
        timezone: The time zone of the weekly profiles.
        favors_recent_waits: Whether recent waits are sampled more often.
    """

    activities: list[str]
    outcomes: list[str]
    scale_loss: bool
    follow_drift: bool
    distributions: bool
    max_wait_days: float
    timezone: str
    favors_recent_waits: bool = True


@dataclass(frozen=True)
class DecodeOptions:
    """How a distribution is summarised.

    Attributes:
        may_end: Allow the end of the case as the next activity.
        alternatives: The number of runner-up classes to return.
        interval: The coverage of the prediction interval, or None for no interval.
    """

    may_end: bool = False
    alternatives: int = 0
    interval: float | None = None

    def __post_init__(self) -> None:
        if self.interval is not None and not 0 < self.interval < 1:
            raise UserError(f"`interval` must be between 0 and 1, such as 0.8; got {self.interval}.")


class Task(Component, ABC):
    """One quantity to predict at every event. Its methods get the timeline as a DataFrame with one row per event.

    Args:
        head: The layers from the shared features to the output. By default one linear layer.
        loss: A PyTorch loss that replaces the task's default, such as `torch.nn.HuberLoss()`.

    Attributes:
        state: What the task has fitted outside its head, as plain values and CPU tensors. Checkpoints store it.
            Replace its values instead of changing them in place.
    """

    name: ClassVar[str]
    main_metric: ClassVar[str]
    """The metric that studies compare."""
    higher_is_better: ClassVar[bool]
    predicts_activity_codes: ClassVar[bool] = False
    """Whether the output has a logit per activity code, which inter-case features may then raise."""

    config: TaskConfig

    def __init__(self, head: Head | None = None, loss: nn.Module | None = None) -> None:
        self.head = head or LinearHead()
        criterion: Any = copy.deepcopy(loss)
        if criterion is not None:
            criterion.reduction = "none"
        self.criterion = criterion
        self.state: dict[str, Any] = {}

    @abstractmethod
    def target(self, timeline: pd.DataFrame) -> pd.Series:
        """Return the true value at each event. It is read only where `mask` is true."""

    @abstractmethod
    def mask(self, timeline: pd.DataFrame) -> pd.Series:
        """Return True at the events that have a target."""

    def encode(self, timeline: pd.DataFrame) -> np.ndarray:
        """Return the target as a number."""
        return self.target(timeline).to_numpy(float)

    def build_loss_targets(self, timeline: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """Return the loss's target at each event, and the mask of the events that have a loss."""
        return self.encode(timeline), self.mask(timeline).to_numpy(bool)

    def compute_recency_weights(self, timeline: pd.DataFrame) -> np.ndarray | None:
        """Return each event's weight in the training loss, or None for equal weights."""
        return None

    def fit(self, timeline: pd.DataFrame) -> None:
        """Fill `state` from the training cases."""

    @abstractmethod
    def make_head(self, width: int) -> nn.Module:
        """Return a module from events x `width` shared features to the task's output."""

    @abstractmethod
    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        """Return the loss at each event."""

    def make_loss(self) -> Loss:
        """Return the loss object, which also turns the head's output into a distribution."""
        return Loss(self.loss)

    @abstractmethod
    def decode(self, output: Tensor, decoding: DecodeOptions) -> Fields:
        """Return the prediction as "answer", comparable to the encoded target, and any fields that `columns` needs."""

    def summarize(self, distribution: Distribution, options: DecodeOptions) -> Fields:
        """Return the fields of `decode` for any estimator's distribution."""
        if isinstance(distribution, PointEstimate):
            return {"answer": distribution.values}
        return self.decode(distribution.values, options)

    def fit_calibration(self, distribution: Any, timeline: pd.DataFrame) -> None:
        """Update `state` from the uncalibrated distribution at each event of the validation cases."""

    def apply_calibration(self, distribution: Any, wait_days: Tensor | None) -> Distribution:
        """Return the calibrated distribution, `wait_days` after each event. None means at the event itself."""
        return distribution

    def convert_waits(self, timeline: Any, rows: np.ndarray, wait_days: np.ndarray) -> np.ndarray:
        """Return the waits after `rows` of a `Timeline` on the time scale that `apply_calibration` expects."""
        return wait_days

    def adopt_calibration(self, other: Self) -> None:
        """Copy from another model the calibration that remains valid after training on its validation cases."""

    @abstractmethod
    def baseline(self, targets: pd.Series, groups: pd.Series) -> pd.Series:
        """Return the best constant prediction for each group of encoded targets. The counting baseline uses it."""

    @abstractmethod
    def metrics(self, fields: Fields, target: Tensor) -> dict[str, Tensor]:
        """Return the scores, pooled over all prefixes."""

    @abstractmethod
    def columns(self, fields: dict[str, np.ndarray]) -> dict[str, Any]:
        """Return the task's columns in a table of predictions. The first is the prediction."""

    def build_case_columns(self, fields: dict[str, np.ndarray], last_events: dict[str, Any]) -> dict[str, Any]:
        """Return `columns` for running cases. `last_events` has each timeline column at their last events."""
        return self.columns(fields)
