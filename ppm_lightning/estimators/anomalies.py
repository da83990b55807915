"""Anomaly scores: likelihood ratios between kinds of deviation and the model, and their calibration.

A case of n events has n + 1 steps: one to each event, and one for the time since its last event. A step's ratio for a
skip, an insertion or a repetition is P(the case with that deviation undone) / P(the case), in which the steps after the
deviation are assumed to cancel. So one pass over the case gives all ratios, and a rare branch that continues regularly
has a low one. A case's ratio is the mean over its steps, which does not grow with its length.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ppm_lightning.data.case_status import MIN_OPEN_PROBABILITY
from ppm_lightning.data.timeline import Timeline
from ppm_lightning.distributions import Distribution, Histogram
from ppm_lightning.estimators.base import Estimator
from ppm_lightning.tasks import NextActivity, NextTime
from ppm_lightning.tasks.event_counts import EventCounts
from ppm_lightning.tasks.losses import END

FLAGGED_FRACTION = 0.01
MAX_REPEAT_LENGTH = 3
# The threshold is the validation cases' 99th percentile, clipped to the range from 3 to max(30, 15 * upper quartile).
# The minimum keeps a process without deviations from having its top 1% flagged. The maximum keeps anomalous validation
# cases from hiding other anomalies, and its quartile allows for a process that is irregular throughout.
_MIN_THRESHOLD, _MAX_THRESHOLD, _QUARTILE_FACTOR = 3, 30, 15
_MAX_REPEAT_DISTANCE = 5
# Prior weights, relative to 1 for a skip, an insertion and a random activity.
_PRECEDENCE_WEIGHT, _REPEAT_WEIGHT, _RECURRENCE_WEIGHT, _LOOP_WEIGHT = 0.5, 0.08, 0.5, 0.02
_RESOURCE_WEIGHT, _WAIT_WEIGHT = 0.25, 0.02
# A histogram ends at a finite wait. So below this survival probability, a Pareto tail is the survival's lower bound.
_TAIL_SURVIVAL, _TAIL_EXPONENT, _TAIL_OFFSET_DAYS = 0.01, 1.5, 1 / 24
_MIN_PROBABILITY = 1e-12
_MAX_CALIBRATION_CASES, _MAX_CALIBRATION_EVENTS = 2000, 50_000
_LOGITS_PER_CHUNK, _MIN_CLASS_COUNT = 4_000_000, 100


class Evidence:
    """The likelihood ratios of some cases. Unless stated otherwise, an array has an entry per step.

    Attributes:
        first_steps: Each case's first step.
        rows: The timeline's row of the event that the step reaches. For a case's last step, the row after the case.
        codes: That event's activity code, or `END`.
        probabilities: Steps x codes, as predicted before the step.
        waits: The distribution of the wait after each event, if the model has one.
        is_open: For each case, whether another event may follow.
    """

    def __init__(self, estimator: Estimator, timeline: Timeline) -> None:
        task = estimator.get_task(NextActivity.name)
        assert task
        self.timeline, self.counts = timeline, EventCounts(**task.state["counts"])
        self.first_steps = timeline.starts + np.arange(timeline.case_count)
        self.rows = np.insert(np.arange(len(timeline)), timeline.offsets[1:], timeline.offsets[1:])
        self.codes = self._pad_steps(timeline.code.clip(0), END)
        self._positions = self._pad_steps(timeline.position - 1, timeline.lengths)
        self._remaining_counts = np.repeat(timeline.lengths, timeline.lengths + 1) - self._positions

        # With `wait_days`, a calibrated point estimate becomes a histogram too.
        distributions = estimator.predict_distributions(timeline, np.arange(len(timeline)), np.zeros(len(timeline)))
        following = distributions[NextActivity.name].values.double().softmax(1).clamp_(min=_MIN_PROBABILITY)
        first = self.counts.predict_first_activity(following.shape[1])
        self.probabilities = np.insert(following.numpy(), timeline.starts, first.numpy(), axis=0)
        self.waits: Any = distributions.get(NextTime.name)
        self._wait_survival = _compute_wait_survival(self.waits, timeline)
        self.is_open = timeline.open_probability[timeline.last_rows] >= MIN_OPEN_PROBABILITY
        pending = self.is_open * self._wait_survival[timeline.last_rows]
        self._pending = self._pad_steps(np.zeros(len(timeline)), pending)

    @cached_property
    def ratios(self) -> dict[str, np.ndarray]:
        """The weighted likelihood ratio of each kind of deviation.

        Most count by their excess over 1, so that a loop which the model expects adds nothing.
        """
        timeline, class_count = self.timeline, self.probabilities.shape[1]
        observed = self._compute_likelihoods(self.probabilities)
        after_one = self.counts.advance_distributions(torch.from_numpy(self.probabilities))
        after_skip = ((after_one + self.counts.advance_distributions(after_one)) / 2).numpy()
        ratios = {"skip": (self._compute_likelihoods(after_skip) / observed - 1).clip(0)}

        joint = observed
        for length in range(1, MAX_REPEAT_LENGTH + 1):
            joint = joint * np.roll(observed, -length)
            deletion = (
                self._compute_likelihoods(self.probabilities, length) / joint * (length <= self._remaining_counts)
            )
            ratios[f"repeat {length}"] = _REPEAT_WEIGHT * (deletion - 1).clip(0) * self._count_earlier_copies(length)
            if length == 1:
                ratios["unexpected"] = (deletion + 1 / observed) / class_count

        codes = timeline.code.clip(0)
        hazards, survival = self.counts.compute_repeat_probabilities(codes, timeline.position == 1)
        loops = _RECURRENCE_WEIGHT * (1 / hazards - 1) + _LOOP_WEIGHT * (1 / survival.clip(_MIN_PROBABILITY) - 1)
        resources = self.counts.compute_resource_ratios(codes, pd.Index(timeline.resource))
        is_new_pair = ~pd.MultiIndex.from_arrays(
            [timeline.repeat(timeline.starts), codes, timeline.resource]
        ).duplicated()
        precedences = self.counts.compute_precedence_ratios(self.codes, self._positions == 0)
        is_observed = self._pad_steps(np.ones(len(timeline), bool), ~self.is_open)
        return ratios | {
            "precedence": _PRECEDENCE_WEIGHT * (precedences - 1).clip(0).mean(0) * is_observed,
            "loop": self._pad_steps(loops, 0),
            # An assignment counts once per case.
            "resource": self._pad_steps(_RESOURCE_WEIGHT * (resources - 1).clip(0) * is_new_pair, 0),
            "wait": np.insert(_WAIT_WEIGHT / self._wait_survival * ~timeline.is_last, timeline.starts, 0),
        }

    @cached_property
    def case_ratios(self) -> np.ndarray:
        """Each case's mean ratio per step. It is infinite if the case has an unknown activity."""
        means = np.add.reduceat(sum(self.ratios.values()), self.first_steps) / (self.timeline.lengths + 1)
        return np.where(np.minimum.reduceat(self.timeline.code, self.timeline.starts) < 0, np.inf, means)

    def find_skipped_code(self, step: int) -> int:
        """Return the most probable activity to be missing before the step, or else the most probable one at all."""
        probabilities = torch.from_numpy(self.probabilities[step])
        candidates = 1 + probabilities[1:].topk(min(len(probabilities) - 1, _MIN_CLASS_COUNT)).indices
        after_one = self.counts.advance_distributions(
            probabilities * (candidates[:, None] == torch.arange(len(probabilities)))
        )
        likelihoods = (after_one + self.counts.advance_distributions(after_one))[:, self.codes[step]]
        return int(candidates[likelihoods.argmax()])

    def _compute_likelihoods(self, probabilities: np.ndarray, offset: int = 0) -> np.ndarray:
        """Return the probability, under each step's `probabilities`, of what was observed `offset` steps later.

        After an open case's last event, that is P(end) + P(another event) * P(its wait exceeds the wait so far).
        """
        matched = probabilities[np.arange(len(self.codes)), np.roll(self.codes, -offset)]
        return matched + np.roll(self._pending, -offset) * (probabilities.sum(1) - matched)

    def _count_earlier_copies(self, length: int) -> np.ndarray:
        """Return how often the `length` activities from each step on have occurred shortly before it."""
        counts = np.zeros(len(self.codes))
        for lag in range(length, length + _MAX_REPEAT_DISTANCE + 1):
            is_equal = (self.codes == np.roll(self.codes, lag)) & (self._positions >= lag)
            counts += np.all([np.roll(is_equal, -index) for index in range(length)], axis=0)
        return counts

    def _pad_steps(self, event_values: np.ndarray, last_values: np.ndarray | int) -> np.ndarray:
        return np.insert(event_values, self.timeline.offsets[1:], last_values)


def iterate_evidence(estimator: Estimator, timeline: Timeline) -> Iterator[Evidence]:
    """Yield the evidence of consecutive groups of cases, which bounds the memory."""
    chunk_size = _LOGITS_PER_CHUNK // max(len(estimator.tasks[0].config.activities), _MIN_CLASS_COUNT)
    boundaries = 1 + np.flatnonzero(np.diff(timeline.starts // chunk_size))
    for cases in np.split(np.arange(timeline.case_count), boundaries):
        yield Evidence(estimator, timeline.take(cases))


def fit_anomaly_calibration(estimator: Estimator, validation: Timeline) -> None:
    """Store the sorted log ratios of the `validation` cases in the next-activity task, if `estimator` has one.

    Cases with an unknown activity are left out: they are always flagged, and the refitted model knows their activities.
    """
    task = estimator.get_task(NextActivity.name)
    if task is None or "counts" not in task.state:
        return
    stride = max(-(-validation.case_count // _MAX_CALIBRATION_CASES), -(-len(validation) // _MAX_CALIBRATION_EVENTS))
    sample = validation.take(np.arange(0, validation.case_count, stride))
    ratios = np.concatenate([evidence.case_ratios for evidence in iterate_evidence(estimator, sample)])
    task.state["anomaly_calibration"] = torch.from_numpy(np.log(np.sort(ratios[np.isfinite(ratios)]))).float()


def compute_anomaly_scores(ratios: np.ndarray, calibration: Tensor | None) -> np.ndarray:
    """Return 1 - p, where p is the conformal p-value of each case's ratio among the validation cases.

    Past their maximum, p falls as 1 / ratio. It is clipped so that p = `FLAGGED_FRACTION` within the thresholds' range.
    """
    p_values, max_threshold = np.ones(len(ratios)), _MAX_THRESHOLD
    if calibration is not None and (count := len(calibration)):
        knots, log_ratios = calibration.numpy().astype(float), np.log(ratios)
        p_values = np.interp(log_ratios, knots, np.arange(count, 0, -1) / (count + 1), left=1)
        p_values *= np.exp((knots[-1] - log_ratios).clip(max=0))
        max_threshold = max(max_threshold, _QUARTILE_FACTOR * np.exp(np.quantile(knots, 0.75)))
    lower, upper = (FLAGGED_FRACTION * threshold / ratios for threshold in (_MIN_THRESHOLD, max_threshold))
    return 1 - p_values.clip(lower, upper).clip(max=1)


def _compute_wait_survival(waits: Distribution | None, timeline: Timeline) -> np.ndarray:
    """Return P(wait > the observed wait) after each event. It is 1 without a distribution or real timestamps."""
    if not isinstance(waits, Histogram):
        return np.ones(len(timeline))
    days, tail_start = timeline.wait.clip(0), waits.quantile(1 - _TAIL_SURVIVAL).numpy()
    tail = _TAIL_SURVIVAL * ((tail_start + _TAIL_OFFSET_DAYS) / (days + _TAIL_OFFSET_DAYS)) ** _TAIL_EXPONENT
    survival = np.maximum(1 - waits.cdf(torch.from_numpy(days)).numpy(), tail.clip(max=_TAIL_SURVIVAL))
    return np.where(timeline.has_real_times & (days > 0), survival, 1)
