"""Calibration errors, and margins: half the width of a 95% confidence interval, with the case as the sampling unit."""

import numpy as np
import pandas as pd
import torch

from ppm_lightning.data import CaseDataset
from ppm_lightning.estimators import Estimator
from ppm_lightning.models.predictions import PrefixPredictions
from ppm_lightning.tasks import Task
from ppm_lightning.tasks.base import Fields

MIN_CASE_COUNT = 30
"""Fewer cases give no verdict on a coverage or an accuracy."""
_CONFIDENCE_LEVEL = 0.95
_GROUP_COUNT = 20
_MAX_PREFIXES = 20_000


def compute_gap_margins(
    predictions: PrefixPredictions, tasks: list[Task], dataset: CaseDataset, baseline: Estimator
) -> dict[str, float]:
    """Return for each `TASK/METRIC` the margin of the model's score minus the baseline's.

    This is the delete-a-group jackknife over whole cases. It needs few resamples, so it works for any metric.
    """
    rows, margins = predictions.rows.numpy(), {}
    shuffled_cases = np.random.default_rng(0).permutation(len(dataset))
    cases = shuffled_cases[dataset.timeline.find_cases(rows)]
    baseline_distributions = baseline.predict_distributions(dataset.timeline, rows)
    for task in tasks:
        fields = predictions.fields[task.name] | {"target": dataset.get_labels(task)[rows]}
        is_scored = dataset.timeline.is_prefix[rows] & ~fields["target"].isnan().numpy()
        if not is_scored.any():
            continue
        # A large log is subsampled by case. The variance is inversely proportional to the sample size.
        is_sampled = is_scored & (cases <= np.sort(cases[is_scored])[:_MAX_PREFIXES][-1])
        scale = np.sqrt(is_sampled.sum() / is_scored.sum())
        groups = np.unique(cases[is_sampled], return_inverse=True)[1] % _GROUP_COUNT
        baseline_values = baseline_distributions[task.name].values
        sampled = torch.from_numpy(np.flatnonzero(is_sampled))
        resamples = [sampled[groups != group] for group in range(groups.max() + 1)] if groups.any() else []
        gaps = [
            _compute_gaps(task, {name: values[kept] for name, values in fields.items()}, baseline_values[kept])
            for kept in resamples
        ]
        for metric in gaps[0] if gaps else ():
            values = [gap[metric] for gap in gaps if metric in gap]
            if len(values) == len(gaps):
                margins[f"{task.name}/{metric}"] = float(scale * _compute_jackknife_margin(np.array(values)))
    return margins


def compute_mean_margin(values: pd.Series, case_ids: pd.Series) -> float:
    """Return the margin of the mean of `values`, by the delete-one-case jackknife. NaN for fewer than 2 cases."""
    cases = values.astype(float).groupby(case_ids)
    if cases.ngroups < 2:
        return np.nan
    return _compute_jackknife_margin(((values.sum() - cases.sum()) / (len(values) - cases.size())).to_numpy())


def compute_calibration_bins(probabilities: pd.Series, events: pd.Series) -> pd.DataFrame:
    """Return the mean `predicted` probability and the `observed` frequency for each decile of `probabilities`."""
    deciles = np.ceil(10 * probabilities.rank(method="first", pct=True))
    return (
        pd.DataFrame({"predicted": probabilities, "observed": events}, dtype=float).groupby(deciles.to_numpy()).mean()
    )


def compute_calibration_error(probabilities: pd.Series, events: pd.Series) -> float:
    bins = compute_calibration_bins(probabilities, events)
    return float((bins["predicted"] - bins["observed"]).abs().mean())


def _compute_jackknife_margin(estimates: np.ndarray) -> float:
    """Return the margin of a statistic from `estimates` that each omit one group."""
    from scipy.special import stdtrit  # Its import is slow, and `ppm fit` loads this module.

    degrees = len(estimates) - 1
    return float(stdtrit(degrees, (1 + _CONFIDENCE_LEVEL) / 2) * np.sqrt(degrees * estimates.var()))


def _compute_gaps(task: Task, fields: Fields, baseline_values: torch.Tensor) -> dict[str, float]:
    model_scores, baseline_scores = (
        task.metrics(fields, fields["target"]),
        task.metrics({"answer": baseline_values}, fields["target"]),
    )
    return {metric: float(model_scores[metric] - score) for metric, score in baseline_scores.items()}
