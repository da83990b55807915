"""Tasks that predict a class."""

from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ppm_lightning.distributions import Categorical, Distribution
from ppm_lightning.tasks.base import DecodeOptions, Fields, Task
from ppm_lightning.tasks.calibration import compute_prior_shift
from ppm_lightning.tasks.class_metrics import compute_multiclass_metrics
from ppm_lightning.tasks.event_counts import EventCounts
from ppm_lightning.tasks.losses import END, CategoricalLoss, Loss, NextActivityLoss

END_LABEL = "(end of case)"
_NEWEST_TO_OLDEST_RATIO = 12


class ClassificationTask(Task):
    """Cross-entropy over the labels that `target` returns on the training cases.

    A label that is not in the training cases gets a negative code. It has no loss, and counts as a miss.
    """

    main_metric, higher_is_better = "accuracy", True

    @property
    def classes(self) -> list[str]:
        return self.state["classes"]

    def fit(self, timeline: pd.DataFrame) -> None:
        self.state["classes"] = sorted(self.target(timeline)[self.mask(timeline)].astype(str).unique())

    def encode(self, timeline: pd.DataFrame) -> np.ndarray:
        indexes, labels = pd.factorize(self.target(timeline).astype(str))
        codes = pd.Index(self.classes).get_indexer(labels)
        return np.append(np.where(codes < 0, -np.cumsum(codes < 0), codes), np.nan)[indexes]

    def build_loss_targets(self, timeline: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        codes, mask = super().build_loss_targets(timeline)
        return codes, mask & (codes >= 0)

    def make_head(self, width: int) -> nn.Module:
        return self.head.layers(width, len(self.classes))

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        if self.criterion:
            return self.criterion(output, target.long())
        return F.cross_entropy(output, target.long(), reduction="none")

    def make_loss(self) -> Loss:
        return CategoricalLoss(self.loss)

    def decode(self, output: Tensor, decoding: DecodeOptions) -> Fields:
        probabilities, count = output.softmax(-1), min(1 + decoding.alternatives, output.shape[1])
        top, choices = probabilities.topk(count) if count > 1 else probabilities.max(-1, keepdim=True)
        return {"answer": choices[:, 0], "choices": choices, "probabilities": top}

    def baseline(self, targets: pd.Series, groups: pd.Series) -> pd.Series:
        return compute_group_mode(targets, groups)

    def metrics(self, fields: Fields, target: Tensor) -> dict[str, Tensor]:
        return compute_multiclass_metrics(fields["answer"], target, len(self.classes))

    def columns(self, fields: dict[str, np.ndarray]) -> dict[str, Any]:
        labels, columns = np.array(self.classes, object), {}
        for rank in range(fields["choices"].shape[1]):
            name = f"{self.name}_{rank + 1}" if rank else self.name
            columns[name] = labels.take(fields["choices"][:, rank])
            columns[f"{name}_probability"] = fields["probabilities"][:, rank]
        return columns

    def _select_labelled(self, distribution: Categorical, timeline: pd.DataFrame) -> tuple[Tensor, Tensor]:
        """Return the logits and class indexes at the events that have a loss."""
        codes, has_loss = self.build_loss_targets(timeline)
        has_loss = has_loss & timeline["in_window"].to_numpy()
        return distribution.values[torch.from_numpy(has_loss)], torch.from_numpy(codes[has_loss]).long()


class NextActivity(ClassificationTask):
    """The activity of the case's next event, or the end of the case."""

    name = "next_activity"
    predicts_activity_codes = True

    @property
    def classes(self) -> list[str]:
        return [END_LABEL, *self.config.activities]

    def target(self, timeline: pd.DataFrame) -> pd.Series:
        return timeline["activity"].shift(-1).mask(timeline["is_last"], END_LABEL)

    def mask(self, timeline: pd.DataFrame) -> pd.Series:
        return ~timeline["is_last"] | timeline["is_finished"]

    def encode(self, timeline: pd.DataFrame) -> np.ndarray:
        return np.where(timeline["is_last"], END, np.roll(timeline["code"], -1))

    def fit(self, timeline: pd.DataFrame) -> None:
        self.state = {"counts": vars(EventCounts.fit(timeline))}

    def compute_recency_weights(self, timeline: pd.DataFrame) -> np.ndarray:
        is_first = timeline["position"] == 1
        ranks = timeline["timestamp"][is_first].rank(pct=True).to_numpy()
        return _NEWEST_TO_OLDEST_RATIO ** ranks[is_first.cumsum() - 1]

    def make_loss(self) -> Loss:
        return NextActivityLoss(self.loss, len(self.classes)) if self.config.distributions else super().make_loss()

    def decode(self, output: Tensor, decoding: DecodeOptions) -> Fields:
        first_code = END if decoding.may_end else END + 1
        fields = super().decode(output[:, first_code:], decoding)
        return fields | {"answer": fields["answer"] + first_code, "choices": fields["choices"] + first_code}

    def fit_calibration(self, distribution: Categorical, timeline: pd.DataFrame) -> None:
        if self.config.follow_drift:
            logits, labels = self._select_labelled(distribution, timeline)
            observed_counts = labels.bincount(minlength=len(self.classes))
            self.state["drift"] = compute_prior_shift(logits.softmax(-1).sum(0), observed_counts)

    def apply_calibration(self, distribution: Categorical, wait_days: Tensor | None) -> Distribution:
        calibrated = Categorical(distribution.values + self.state.get("drift", 0))
        if wait_days is None or not self.config.distributions:
            return calibrated
        return distribution.where(wait_days > 0, calibrated)  # Drift is measured at events only.

    def adopt_calibration(self, other: Self) -> None:
        if "anomaly_calibration" in other.state:
            self.state["anomaly_calibration"] = other.state["anomaly_calibration"]


def compute_group_mode(targets: pd.Series, groups: pd.Series) -> pd.Series:
    counts = targets.groupby([groups, targets]).size().sort_values(ascending=False, kind="stable")
    pairs = counts.index.to_frame(index=False, name=["group", "mode"])
    return pairs.drop_duplicates("group").set_index("group")["mode"]
