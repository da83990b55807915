"""Result tables of a study: selection by validation loss, and Δm."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from optuna.trial import FrozenTrial

from ppm_lightning.logs.write import write_table
from ppm_lightning.study.queue import INTERRUPTED_REASON, was_interrupted
from ppm_lightning.study.resampling import average_resamples, compute_interval, resample_scores
from ppm_lightning.study.trial_config import BASELINE, TrialConfig, to_choice
from ppm_lightning.tasks import TASKS

OUTPUT_FILES = ("trials.csv", "results.csv")
TASK_KEY_PREFIX = "task "
"""Prefix of the storage attributes that record each task's main metric."""
GROUP_KEYS = ["log", "variant", "backbone", "tasks", "mto"]
SETTING_KEYS = [*GROUP_KEYS, "mto_options", "learning_rate", "options"]


@dataclass
class Metric:
    """The score by which a study compares models on a task."""

    task: str
    name: str
    higher_is_better: bool

    @property
    def column(self) -> str:
        return f"test/{self.task}/{self.name}"

    @property
    def sign(self) -> int:
        """The factor that makes lower values better."""
        return -1 if self.higher_is_better else 1

    def compute_change(self, score: Any, reference: Any) -> Any:
        """Return the change from `reference` to `score` in percent. Negative is better."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return 100 * self.sign * (score - reference) / np.where(reference == 0, np.nan, reference)


class Results:
    """A study's tables.

    Args:
        trials: The stored trials.
        metadata: The user attributes of the study's storage record.

    Attributes:
        trials: One row per trial. The column `report` holds its report, and `point` its `TrialConfig`.
        selected: The trials of each group's selected setting.
        metrics: The main metric of each task that has scores, by task name.
        axes: The options that the file's `grid` or `search.space` varied.
    """

    def __init__(self, trials: list[FrozenTrial], metadata: dict[str, Any]) -> None:
        configured = (trial for trial in trials if "point" in trial.user_attrs)
        rows = [_build_row(trial, TrialConfig(**trial.user_attrs["point"])) for trial in configured]
        self.trials = pd.DataFrame(rows, columns=None if rows else [*SETTING_KEYS, "seed", "state", "report", "point"])
        self.trials["learning_rate"] = self.trials["learning_rate"].astype(float)  # A baseline has none.
        self.axes = list(dict.fromkeys(name for config in self.trials["point"] for name in config.axes))
        self.selected = _select_trials(self.trials)
        metrics = {name: Metric(name, task.main_metric, task.higher_is_better) for name, task in TASKS.items()}
        for key, task in metadata.items():
            if key.startswith(TASK_KEY_PREFIX):
                name = key.removeprefix(TASK_KEY_PREFIX)
                metrics[name] = Metric(name, task["metric"], task["higher_is_better"])
        self.metrics = {name: metric for name, metric in metrics.items() if metric.column in self.trials}

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row per selected setting: its test scores as mean and deviation over seeds, and `delta_m`."""
        if self.selected.empty:
            return pd.DataFrame(columns=[*SETTING_KEYS, "delta_m"])
        groups = self.selected.groupby(SETTING_KEYS, sort=False, dropna=False)
        table = groups[self.axes].first() if self.axes else pd.DataFrame(index=groups.size().index)
        table = table.assign(seeds=groups["seed"].nunique(), train_seconds=groups["train_seconds"].mean())
        table["val/loss"] = groups["val/loss"].mean()
        table["checkpoint"] = self.selected.loc[groups["value"].idxmin(), "checkpoint"].to_numpy()
        for metric in self.metrics.values():
            table[metric.column] = groups[metric.column].mean()
            table[f"{metric.column}/std"] = groups[metric.column].std()
        # The key sorts the default variant, "{}", first.
        table = table.reset_index().sort_values(
            GROUP_KEYS, key=lambda column: column.replace("{}", ""), ignore_index=True
        )

        changes = pd.DataFrame(
            {f"delta/{task}": _compute_delta(table, metric) for task, metric in self.metrics.items()}
        )
        task_count = table["tasks"].str.count(r"\+") + 1
        delta_m = changes.mean(axis=1).where((changes.count(axis=1) == task_count) & (task_count > 1))
        table = pd.concat([table, changes.where(task_count > 1), delta_m.rename("delta_m")], axis=1)
        resampled = (self.resample_delta_m(row) if "+" in row.tasks else None for row in table.itertuples())
        table[["ci_low", "ci_high"]] = list(map(compute_interval, resampled))
        return table

    @property
    def best(self) -> pd.DataFrame:
        """For each log, variant and task set, the row of the network with the lowest validation loss."""
        return select_best(self.table[self.table["mto"] != BASELINE], ["log", "variant", "tasks"])

    def get_trials(self, row: Any, **overrides: str) -> pd.DataFrame:
        """Return the selected trials of a `table` row, with `overrides` applied to its group columns."""
        group = tuple(overrides.get(name, getattr(row, name)) for name in GROUP_KEYS)
        return self.selected.take(self._group_indices.get(group, []))

    def resample_scores(self, row: Any, task: str, **overrides: str) -> np.ndarray | None:
        """Return the row's score on `task` per bootstrap resample, or None if its trials lack group totals."""
        reports = self.get_trials(row, **overrides)["report"]
        return resample_scores((report.get("groups", {}).get(task) for report in reports), row.log + row.variant)

    def resample_change(self, row: Any, task: str) -> np.ndarray | None:
        """Return the change in the row's score on `task` from the single-task model, per bootstrap resample."""
        multi, single = self.resample_scores(row, task), self.resample_scores(row, task, tasks=task, mto="EW")
        return None if multi is None or single is None else self.metrics[task].compute_change(multi, single)

    def resample_delta_m(self, row: Any) -> np.ndarray | None:
        return average_resamples([self.resample_change(row, task) for task in row.tasks.split("+")])

    def format_state_counts(self) -> str:
        counts = self.trials["state"].replace({"FAIL": "failed"}).str.lower().value_counts()
        return f"Trials: {', '.join(f'{count:,} {state}' for state, count in counts.items())}."

    def write(self, directory: Path) -> None:
        for name, table in zip(OUTPUT_FILES, (self.trials.drop(columns=["report", "point"]), self.table), strict=True):
            write_table(table, directory / name)

    @cached_property
    def _group_indices(self) -> dict[Any, Any]:
        return self.selected.groupby(GROUP_KEYS).indices


def _build_row(trial: FrozenTrial, config: TrialConfig) -> dict[str, Any]:
    report: Any = {"reason": INTERRUPTED_REASON} if was_interrupted(trial) else trial.user_attrs.get("report", {})
    tuned = {name: value for name, value in config.overrides.items() if name not in config.variant}
    mappings = {"variant": config.variant, "mto_options": config.mto_options, "options": tuned}
    texts = {name: json.dumps(mapping, sort_keys=True) for name, mapping in mappings.items()}
    return (
        {"trial": trial.number}
        | {name: texts[name] if name in texts else getattr(config, name) for name in (*SETTING_KEYS, "seed")}
        | {"mto": config.method}
        | {name: to_choice(value) for name, value in config.axes.items()}
        | {"state": trial.state.name, "value": trial.value}
        | {name: report.get(name) for name in ("reason", "epochs", "train_seconds", "checkpoint")}
        | {"val/loss": np.nan}
        | report.get("scores", {})
        | {"report": report, "point": config}
    )


def select_best(settings: pd.DataFrame, keys: list[str], loss: str = "val/loss") -> pd.DataFrame:
    """Return the row with the lowest `loss` for each combination of `keys`.

    Settings with more completed `seeds` rank first, so one that diverged cannot win on its remaining seeds.
    """
    ranked = settings.sort_values(["seeds", loss], ascending=[False, True], kind="stable")
    return ranked.drop_duplicates(keys).sort_index()


def _select_trials(trials: pd.DataFrame) -> pd.DataFrame:
    """Return the trials of each group's setting with the lowest validation loss, averaged over seeds."""
    complete = trials[trials["state"] == "COMPLETE"]
    if complete.empty:
        return complete
    settings = complete.groupby(SETTING_KEYS, as_index=False, dropna=False)
    scored = settings.agg(seeds=("seed", "nunique"), loss=("value", "mean"))
    best = select_best(scored, GROUP_KEYS, "loss")
    selected = complete.merge(best[SETTING_KEYS], on=SETTING_KEYS)
    reports = selected["report"].map(lambda report: report | json.loads(report.get("details", "{}")))
    return selected.assign(report=reports)


def _compute_delta(table: pd.DataFrame, metric: Metric) -> pd.Series:
    """Return each row's change in `metric` from the single-task model of the same log, variant and backbone."""
    shared = ["log", "variant", "backbone"]
    singles = table[table["tasks"] == metric.task].set_index(shared)[metric.column]
    return metric.compute_change(table[metric.column], table.join(singles.rename("single"), on=shared)["single"])
