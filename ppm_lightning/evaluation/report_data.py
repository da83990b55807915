"""The diagnostics in reports: errors by prefix length and activity frequency, and feature importance."""

from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from ppm_lightning.data import CaseDataset
from ppm_lightning.estimators import Estimator
from ppm_lightning.inference import Predictor
from ppm_lightning.inference.reasons import compute_importance
from ppm_lightning.tasks import Task

REPORT_DATA = "report_data.json"
_LENGTH_BIN_STARTS = np.array([1, 2, 3, 4, 5, 6, 8, 10, 15, 20, 30, 50, 100])
_RARE_ACTIVITY_FRACTION = 0.02


def build_report_data(
    predictor: Predictor, baseline: Estimator, test: CaseDataset, validation: CaseDataset
) -> dict[str, Any]:
    """Return the baseline's test errors by prefix length, its validation scores, and the model's feature importance.

    `ppm test` stores these, because `ppm report` runs no model and reads no log.
    """
    data: dict[str, Any] = {"baseline_by_length": {}, "baseline_validation": {}}
    for task in predictor.tasks:
        data["baseline_by_length"] |= compute_errors_by_length(task, *_predict_baseline(baseline, task, test))
        _, predicted, labels = _predict_baseline(baseline, task, validation)
        if len(labels):
            metrics = task.metrics({"answer": predicted}, labels)
            data["baseline_validation"][task.name] = {name: float(score) for name, score in metrics.items()}
    importance = compute_importance(predictor.estimator, test.preprocessor, test.timeline)
    return data | {"importance": importance.to_dict("records")}


def summarize_errors(predictions: pd.DataFrame, activity_counts: dict[str, int]) -> dict[str, Any]:
    """Group the errors of a test prediction table. `by_length` has [length, mean error, count] rows for each task."""
    lengths = _LENGTH_BIN_STARTS[np.searchsorted(_LENGTH_BIN_STARTS, predictions["prefix_length"], side="right") - 1]
    errors = _compute_errors(predictions)
    summary: dict[str, Any] = {
        "by_length": {
            name: error.groupby(lengths).agg(["mean", "count"]).dropna().round(4).reset_index().to_numpy().tolist()
            for name, error in errors.items()
        }
    }
    if "next_activity" in errors:
        frequency = predictions["true_next_activity"].map(activity_counts).fillna(0) / sum(activity_counts.values())
        groups = np.where(frequency < _RARE_ACTIVITY_FRACTION, "rare", "frequent")
        summary["accuracy_by_frequency"] = (1 - errors["next_activity"]).groupby(groups).mean().dropna().to_dict()
    return summary


def compute_errors_by_length(task: Task, lengths: np.ndarray, predicted: Tensor, labels: Tensor) -> dict[str, Any]:
    """Return the `by_length` of `summarize_errors` for one task's encoded predictions."""
    column = f"{task.name}_days" if task.main_metric == "mae_days" else task.name
    table = pd.DataFrame({"prefix_length": lengths, column: predicted.numpy(), f"true_{column}": labels.numpy()})
    return summarize_errors(table, {"": 1})["by_length"]


def _compute_errors(predictions: pd.DataFrame) -> dict[str, pd.Series]:
    """Return each task's error per prefix: the absolute error in days, or the 0-1 loss."""
    errors = {}
    for column in (name.removeprefix("true_") for name in predictions if name.startswith("true_")):
        predicted, actual = predictions[column], predictions[f"true_{column}"]
        if column.endswith("_days"):
            errors[column.removesuffix("_days")] = (predicted - actual).abs()
        elif column != "suffix":
            errors[column] = (predicted != actual).astype(float).where(actual.notna())
    return errors


def _predict_baseline(baseline: Estimator, task: Task, dataset: CaseDataset) -> tuple[np.ndarray, Tensor, Tensor]:
    """Return each scored prefix's length, baseline prediction and label."""
    rows, labels = dataset.get_scored_examples(task)
    distribution = baseline.predict_distributions(dataset.timeline, rows)[task.name]
    return dataset.timeline.position[rows], distribution.values, labels
