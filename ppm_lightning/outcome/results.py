"""Result tables of an outcome comparison."""

import json
from pathlib import Path

import pandas as pd
from optuna.trial import FrozenTrial, TrialState

from ppm_lightning.logs.write import write_table
from ppm_lightning.outcome.spec import CLASSICAL, DEEP, MULTI_TASK

OUTPUT_FILES = ("folds.csv", "results.csv")
METRICS = {"accuracy": "Accuracy", "precision": "Precision", "recall": "Recall", "f1": "F1", "roc_auc": "ROC AUC"}
_KEY_COLUMNS = ["log", "classifier", "prediction_point"]
_ORDER = [*DEEP, *CLASSICAL, MULTI_TASK]


def build_fold_table(trials: list[FrozenTrial]) -> pd.DataFrame:
    """Return one row per log, classifier, prediction point and fold."""
    rows = [
        {name: trial.user_attrs["point"][name] for name in ("log", "classifier")}
        | {"setting": json.dumps(report.get("setting", {})), "search_seconds": report.get("search_seconds", 0.0)}
        | row
        for trial in trials
        if trial.state == TrialState.COMPLETE
        for report in [trial.user_attrs.get("report", {})]
        for row in report.get("rows", [])
    ]
    columns = [*_KEY_COLUMNS, *METRICS, "cases", "features", "seconds", "search_seconds", "setting", "note"]
    folds = pd.DataFrame(rows).rename(columns={"point": "prediction_point"}).reindex(columns=columns)
    folds.insert(len(_KEY_COLUMNS), "fold", folds.groupby(_KEY_COLUMNS).cumcount())
    folds["order"] = folds["classifier"].map(_ORDER.index)
    return folds.sort_values(["log", "order", "prediction_point", "fold"]).drop(columns="order")


def build_result_table(folds: pd.DataFrame) -> pd.DataFrame:
    """Return one row per log, classifier and prediction point, with means and deviations over the folds."""
    groups = folds.groupby(_KEY_COLUMNS, sort=False)
    metadata = groups.agg(
        cases=("cases", "sum"),
        features=("features", "max"),
        train_seconds=("seconds", "sum"),
        **{name: (name, "first") for name in ("search_seconds", "setting", "note")},
    )
    scores = groups[list(METRICS)]
    return pd.concat([scores.mean(), scores.std().add_suffix("/std"), metadata], axis=1).reset_index()


def build_summary_table(folds: pd.DataFrame) -> pd.DataFrame:
    """Return one row per log and classifier: means and deviations over the points, and the AUC's standard error."""
    by = ["log", "classifier"]
    results = build_result_table(folds).groupby(by, sort=False)
    error = folds.groupby([*by, "fold"])["roc_auc"].mean().groupby(by).sem().rename("roc_auc/error")
    scores, seconds = results[list(METRICS)], results[["train_seconds", "search_seconds"]].sum()
    return pd.concat([scores.mean(), scores.std().add_suffix("/std"), seconds], axis=1).join(error).reset_index()


def compute_deep_lead(summary: pd.DataFrame) -> pd.DataFrame:
    """Return the deep classifiers' mean minus the classical ones' in percentage points, per log that has both."""
    deep, classical = (
        summary[summary["classifier"].isin(names)].groupby("log")[list(METRICS)] for names in (DEEP, CLASSICAL)
    )
    return (100 * (deep.mean() - classical.mean())).dropna()


def write_results(trials: list[FrozenTrial], directory: Path) -> pd.DataFrame:
    folds = build_fold_table(trials)
    for name, table in zip(OUTPUT_FILES, (folds, build_result_table(folds)), strict=True):
        write_table(table, directory / name)
    return folds
