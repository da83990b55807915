"""The outcome of a case."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ppm_lightning.distributions import Categorical, Distribution
from ppm_lightning.formatting import format_count
from ppm_lightning.logs.labels import UNSEEN
from ppm_lightning.tasks.base import DecodeOptions, Fields
from ppm_lightning.tasks.calibration import compute_prior_shift
from ppm_lightning.tasks.class_metrics import compute_class_metrics
from ppm_lightning.tasks.classification import ClassificationTask
from ppm_lightning.tasks.heads import PriorLogits

_SLOPES = torch.logspace(-2, 1, 13, base=2)
_MIN_ENTROPY = 0.1
MIN_VALIDATION_CASES = 10
"""Calibration and thresholds need this many validation cases per class."""
_MAX_RARE_PRIOR = 0.2


class Outcome(ClassificationTask):
    """The case's class, by the rule in `data.outcome`.

    Classes are neither resampled nor reweighted, which would distort the probabilities. Instead the head starts at the
    class prior, the loss is divided by the prior's entropy, and the decision thresholds are tuned for F1.
    A rare positive class with too few validation cases gets the threshold 1, so it is never predicted.
    """

    name = "outcome"
    main_metric = "roc_auc"

    @property
    def classes(self) -> list[str]:
        return self.config.outcomes

    @property
    def threshold(self) -> float | None:
        """The probability above which the positive class is predicted. None with more than two classes."""
        return float(self.state["thresholds"][1]) if len(self.classes) == 2 else None

    def describe_threshold(self) -> str:
        """Return a message about the decision rule. It is empty with more than two classes."""
        if self.threshold is None:
            return ""
        label, counts = self.classes[1], self.state.get("validation_case_counts")
        evidence = f" Validation had {format_count(counts[1], 'such case')} of {sum(counts):,}." if counts else ""
        if self.threshold == 1:
            return (
                f"No case is flagged as {label!r}: a threshold needs {MIN_VALIDATION_CASES} positive validation cases."
                f"{evidence} Rank the cases by outcome_probability instead."
            )
        return f"A case is flagged as {label!r} above a probability of {100 * self.threshold:.3g}%.{evidence}"

    def count_cases(self, timeline: pd.DataFrame) -> list[int]:
        """Return for each class the number of cases that have a scored prefix."""
        labels = timeline["outcome"][self.mask(timeline)].groupby(timeline["case_id"]).first()
        return np.bincount(labels[labels >= 0].astype(int), minlength=len(self.classes)).tolist()

    def target(self, timeline: pd.DataFrame) -> pd.Series:
        return timeline["outcome"].map({UNSEEN: "(unseen)", **dict(enumerate(self.classes))})

    def mask(self, timeline: pd.DataFrame) -> pd.Series:
        return timeline["is_prefix"] & (timeline["outcome"].notna() if "outcome" in timeline else False)

    def encode(self, timeline: pd.DataFrame) -> np.ndarray:
        return timeline["outcome"].to_numpy()

    def fit(self, timeline: pd.DataFrame) -> None:
        labels = timeline["outcome"][self.mask(timeline)].astype(int)
        self.state = self.build_initial_state(np.bincount(labels, minlength=len(self.classes)).tolist())

    @staticmethod
    def build_initial_state(class_counts: Sequence[float]) -> dict[str, Any]:
        smoothed = 1 + torch.tensor(class_counts, dtype=torch.float32)
        prior = smoothed / smoothed.sum()
        return {
            "log_shares": prior.log(),
            "entropy": max(float(torch.special.entr(prior).sum()), _MIN_ENTROPY),
            "slope": 1.0,
            "shift": torch.zeros_like(prior),
            "thresholds": torch.full_like(prior, 1 / len(prior)),
        }

    def make_head(self, width: int) -> nn.Module:
        return PriorLogits(super().make_head(width), self.state["log_shares"])

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return super().loss(output, target) / (self.state["entropy"] if self.config.scale_loss else 1)

    def decode(self, output: Tensor, decoding: DecodeOptions) -> Fields:
        return {"answer": output.argmax(-1), "probabilities": output.softmax(-1)}

    def summarize(self, distribution: Distribution, options: DecodeOptions) -> Fields:
        fields = super().summarize(distribution, options)
        if isinstance(distribution, Categorical) and distribution.thresholds:
            fields["answer"] = (fields["probabilities"] / torch.tensor(distribution.thresholds)).argmax(-1)
        return fields

    def fit_calibration(self, distribution: Categorical, timeline: pd.DataFrame) -> None:
        logits, labels = self._select_labelled(distribution, timeline)
        counts, state = labels.bincount(minlength=len(self.classes)), self.state
        case_counts = self.count_cases(timeline)
        state |= {"slope": 1.0, "shift": torch.zeros_like(state["shift"]), "validation_case_counts": case_counts}
        state["thresholds"] = torch.full_like(state["shift"], 1 / len(self.classes))
        if sum(count >= MIN_VALIDATION_CASES for count in case_counts) < 2:
            is_rare = len(self.classes) == 2 and state["log_shares"][1].exp() < _MAX_RARE_PRIOR
            if is_rare and case_counts[1] < MIN_VALIDATION_CASES:
                state["thresholds"] = torch.tensor([0.0, 1.0])
            return
        for _ in range(2):
            losses = [F.cross_entropy(self._rescale(logits, slope), labels) for slope in _SLOPES.tolist()]
            state["slope"] = float(_SLOPES[torch.stack(losses).argmin()])
            expected_counts = self._rescale(logits, state["slope"]).softmax(-1).sum(0)
            state["shift"] = state["shift"] + compute_prior_shift(expected_counts, counts)
        if min(case_counts) >= MIN_VALIDATION_CASES:
            probabilities = self._rescale(logits, state["slope"]).softmax(-1)
            state["thresholds"] = self._tune_thresholds(probabilities, labels).float()

    def apply_calibration(self, distribution: Categorical, wait_days: Tensor | None) -> Distribution:
        logits = self._rescale(distribution.values, self.state["slope"])
        return Categorical(logits, tuple(self.state["thresholds"].tolist()))

    def adopt_calibration(self, other: Self) -> None:
        names = other.state.keys() & {"slope", "shift", "thresholds", "validation_case_counts"}
        self.state |= {name: other.state[name] for name in sorted(names)}

    def metrics(self, fields: Fields, target: Tensor) -> dict[str, Tensor]:
        predicted, class_count = fields["answer"], len(self.classes)
        # A point estimate has no probabilities, so its predicted class is its ranking.
        ranking = fields["probabilities"] if "probabilities" in fields else F.one_hot(predicted.long(), class_count)
        scores = compute_class_metrics(predicted, ranking, target, class_count)
        if self.threshold is not None and "probabilities" in fields:
            scores |= {"threshold": torch.tensor(self.threshold), "positive_prefixes": (target == 1).sum()}
        return scores

    def columns(self, fields: dict[str, np.ndarray]) -> dict[str, Any]:
        predicted, probabilities = fields["answer"], fields["probabilities"]
        reported = probabilities[np.arange(len(predicted)), 1 if len(self.classes) == 2 else predicted]
        columns = {self.name: np.array(self.classes, object)[predicted], f"{self.name}_probability": reported}
        if self.classes != ["false", "true"]:
            columns |= {f"{self.name}_probability_{label}": probabilities[:, n] for n, label in enumerate(self.classes)}
        return columns

    def build_case_columns(self, fields: dict[str, np.ndarray], last_events: dict[str, Any]) -> dict[str, Any]:
        decided = last_events["decided_outcome"]
        is_decided = decided >= 0
        predicted = np.where(is_decided, decided, fields["answer"]).astype(int)
        one_hot = np.eye(len(self.classes), dtype=np.float32)[predicted]
        fields = {"answer": predicted, "probabilities": np.where(is_decided[:, None], one_hot, fields["probabilities"])}
        columns = self.columns(fields) | {f"{self.name}_decided": is_decided}
        if self.threshold is not None:
            columns[f"{self.name}_threshold"] = np.full(len(decided), self.threshold, np.float32)
        return columns

    def _rescale(self, logits: Tensor, slope: float) -> Tensor:
        """Apply temperature scaling around the prior, and the label shift."""
        log_prior = self.state["log_shares"]
        return log_prior + slope * (logits - log_prior) + self.state["shift"]

    def _tune_thresholds(self, probabilities: Tensor, labels: Tensor) -> Tensor:
        """Return the thresholds that maximise F1."""
        if (class_count := len(self.classes)) > 2:
            candidates = [(power * self.state["log_shares"]).softmax(0) for power in (0, 0.25, 0.5, 0.75, 1)]
            return max(
                candidates,
                key=lambda each: compute_class_metrics((probabilities / each).argmax(-1), None, labels, class_count)[
                    "f1"
                ],
            )
        ranked, order = probabilities[:, 1].sort(descending=True)
        next_lower = F.pad(ranked[1:], (0, 1))
        f1 = labels[order].cumsum(0) / (torch.arange(1, len(labels) + 1) + labels.sum())
        best = (f1 * (ranked > next_lower)).argmax()
        threshold = ((ranked[best] + next_lower[best]) / 2).clamp(1e-6, 1 - 1e-6)
        return torch.stack([1 - threshold, threshold])
