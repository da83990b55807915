"""The error of `days_left` on open cases, estimated from one export in which the longest cases have not ended."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from ppm_lightning.atomic_io import write_text
from ppm_lightning.data import Timeline
from ppm_lightning.data.history import MICROSECONDS_PER_DAY
from ppm_lightning.data.splits import Partition
from ppm_lightning.estimators import Estimator
from ppm_lightning.inference import Predictor
from ppm_lightning.logs import EventLog
from ppm_lightning.tasks import DecodeOptions, RemainingTime
from ppm_lightning.training.run_directory import OPEN_CASE_SCORES

_CUTOFF_QUANTILES = np.linspace(0.1, 0.8, 8)
_IMPUTATION_LEVELS = (np.arange(20) + 0.5) / 20
_MAX_CASE_COUNT = 1000


def score_open_cases(predictor: Predictor, log: EventLog, interval: float = 0.8) -> dict[str, float]:
    """Predict the cases that were open at 8 cutoffs in the test period, and score their days left.

    A case that is still open at the log's end is censored. Its end is imputed by `_impute_residual_days`.
    `min_mae_days` imputes nothing: it assumes for each censored case the end that is closest to the prediction.

    The result is empty if the model has no remaining_time task, or if no case was open.
    """
    estimator = predictor.estimator
    if not (task := estimator.get_task(RemainingTime.name)):
        return {}
    timeline = build_labeled_timeline(predictor, log)
    if not (sample := _sample_open_cases(timeline, predictor)):
        return {}
    max_observed_days = timeline.duration[timeline.is_finished & timeline.has_real_times].max(initial=0)
    timeline, cutoffs = sample
    rows, cutoffs = _find_open_prefixes(timeline, cutoffs)
    wait_days = (cutoffs - timeline.keys.time[rows]) / MICROSECONDS_PER_DAY
    distribution = estimator.predict_distributions(timeline, rows, wait_days)[task.name]
    fields = task.summarize(distribution, DecodeOptions(interval=interval))
    median, low, high = (fields[name].double().numpy()[:, None] for name in ("answer", "low", "high"))

    is_censored = ~timeline.is_finished[rows]
    observed_days = np.where(is_censored, timeline.until_now[rows], (timeline.duration - timeline.elapsed)[rows])
    observed_days = (observed_days - wait_days)[:, None]
    residual_days = _impute_residual_days(estimator, timeline, max_observed_days)
    days_left = observed_days + np.where(is_censored[:, None], residual_days[timeline.find_cases(rows)], 0)
    min_errors = np.where(is_censored[:, None], (observed_days - median).clip(0), np.abs(observed_days - median))
    scores = {
        "cases": timeline.case_count,
        "censored_fraction": float(is_censored.mean()),
        "mae_days": float(np.abs(days_left - median).mean()),
        "min_mae_days": float(min_errors.mean()),
    }
    if not np.isnan(low).any():  # An uncalibrated point estimate has no interval.
        scores["interval_coverage"] = float(((days_left >= low) & ~(days_left > high)).mean())  # NaN is unbounded.
    return {"interval": interval} | {f"days_left/{name}": score for name, score in scores.items()}


def write_open_case_scores(predictor: Predictor, log: EventLog, run_directory: Path) -> None:
    """Store `score_open_cases` under the keys that it has in metrics.json."""
    scores = {f"test/{name}": score for name, score in score_open_cases(predictor, log).items()}
    write_text(run_directory / OPEN_CASE_SCORES, json.dumps(scores, indent=2) + "\n")


def build_labeled_timeline(predictor: Predictor, log: EventLog) -> Timeline:
    """Return all cases of `log`, with their status as in scoring and with the whole log as context."""
    preprocessor = predictor.preprocessor
    timeline = preprocessor.build_timeline(log, Partition.from_events(log.events))
    return timeline.update(history=preprocessor.extend_history(log, log.events, log.now))


def _impute_residual_days(estimator: Estimator, timeline: Timeline, max_observed_days: float) -> np.ndarray:
    """Return 20 quantiles of each case's days left at the log's end, from the model's distribution at that time.

    If the case's duration exceeds `max_observed_days` with probability above 0.1, no data supports the spread of that
    distribution. It is then replaced by the memoryless (exponential) one with the same median.
    """
    rows, wait_days = timeline.last_rows, timeline.wait[timeline.last_rows]
    residual: Any = estimator.predict_distributions(timeline, rows, wait_days)[RemainingTime.name]
    quantiles = torch.stack([residual.quantile(level) for level in _IMPUTATION_LEVELS], 1).numpy()
    is_extrapolated = timeline.elapsed[rows] + wait_days + residual.quantile(0.9).numpy() > max_observed_days
    exponential_quantiles = -np.log2(1 - _IMPUTATION_LEVELS) * residual.quantile(0.5).numpy()[:, None]
    return np.where(is_extrapolated[:, None], exponential_quantiles, quantiles)


def _sample_open_cases(timeline: Timeline, predictor: Predictor) -> tuple[Timeline, np.ndarray] | None:
    """Return up to 1,000 cases that were open at a cutoff, and the cutoffs in microseconds.

    Training cases count if they started before every held-out case. Without them a temporal split would have no old
    open cases, which have the largest errors.
    """
    case_ids, times = pd.Index(timeline.case_id[timeline.starts]), timeline.keys.time
    is_valid = timeline.has_real_times[timeline.starts]
    is_held_out = is_valid & case_ids.isin(predictor.preprocessor.provenance.filter_new_cases(case_ids))
    if not is_held_out.any():
        return None
    cutoffs = np.quantile(times[timeline.repeat(is_held_out)], _CUTOFF_QUANTILES, method="lower")
    start_times = times[timeline.starts]
    is_eligible = is_held_out | (is_valid & (start_times < start_times[is_held_out].min()))
    cases = np.flatnonzero(is_eligible & _mark_open_cases(timeline, cutoffs).any(1))
    if not len(cases):
        return None
    return timeline.take(np.sort(np.random.default_rng(0).permutation(cases)[:_MAX_CASE_COUNT])), cutoffs


def _mark_open_cases(timeline: Timeline, cutoffs: np.ndarray) -> np.ndarray:
    """Return a mask of cases x cutoffs."""
    start_times, end_times = (timeline.keys.time[rows, None] for rows in (timeline.starts, timeline.last_rows))
    return (start_times <= cutoffs) & ((end_times > cutoffs) | ~timeline.is_finished[timeline.starts, None])


def _find_open_prefixes(timeline: Timeline, cutoffs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return for each pair of a cutoff and a case that was open then: the row of its latest event, and the cutoff."""
    cases, cutoff_indexes = _mark_open_cases(timeline, cutoffs).nonzero()
    lengths = np.add.reduceat(timeline.keys.time[:, None] <= cutoffs, timeline.starts, dtype=int)
    return timeline.starts[cases] + lengths[cases, cutoff_indexes] - 1, cutoffs[cutoff_indexes]
