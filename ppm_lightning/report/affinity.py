"""Task affinity in a study: how each task changes when it is trained with another, and the best grouping."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from ppm_lightning.report.comparison import select_compared
from ppm_lightning.report.page import Page, format_name
from ppm_lightning.study.resampling import CONFIDENCE_LEVEL, average_resamples, compute_interval
from ppm_lightning.study.results import Results, select_best

_KEYS = ["Log", "Backbone"]


def add_task_affinity(page: Page, results: Results) -> None:
    """Add the section for the logs and backbones that have a pair of tasks with its single-task models."""
    best = select_best(select_compared(results), ["log", "variant", "backbone", "tasks"])
    affinities, groupings = [], []
    for key, models in best.groupby(["label", "backbone"]):
        if rows := [[*key, *row] for row in _iter_affinities(results, models)]:
            affinities += rows
            groupings.append([*key, *_recommend_grouping(results, models)])
    if not affinities:
        return
    page.add_section(
        "Task affinity",
        "The change in percent of the row's test score when it is trained with the column's task, against its "
        f"single-task model, with a {CONFIDENCE_LEVEL:.0%} interval over the test cases. Below 0, the partner helps.",
    )
    table = pd.DataFrame(affinities, columns=[*_KEYS, "Task", "Partner", "Change", "ci_low", "ci_high"])
    cells = table.assign(cell=[_format_cell(*row) for row in table[["Change", "ci_low", "ci_high"]].to_numpy()])
    matrix = cells.pivot(index=[*_KEYS, "Task"], columns="Partner", values="cell").reset_index()
    page.add_table("task_affinity", table, display=matrix)
    page.add_text(
        "The recommended grouping has the lowest mean change in the tasks' validation losses, in percent against the "
        "single-task models. Semicolons separate its models. The test cases did not enter the choice."
    )
    columns = [*_KEYS, "Recommended grouping", "Validation change", "Test Δm"]
    page.add_table("task_grouping", pd.DataFrame(groupings, columns=columns), digits=1)


def _iter_affinities(results: Results, models: pd.DataFrame) -> Iterator[list[Any]]:
    """Yield the task, its partner, the change and its interval. `models` has a row per task set and fold."""
    for task_set, folds in models[models["tasks"].str.count(r"\+") == 1].groupby("tasks"):
        pair = task_set.split("+")
        for task, partner in (pair, pair[::-1]):
            resampled = average_resamples([results.resample_change(row, task) for row in folds.itertuples()])
            yield [format_name(task), format_name(partner), folds[f"delta/{task}"].mean(), *compute_interval(resampled)]


def _recommend_grouping(results: Results, models: pd.DataFrame) -> tuple[str, float, float]:
    """Return the partition with the lowest validation change, that change, and its Δm on the test cases."""
    tasks = [task for task in results.metrics if any(task in name.split("+") for name in models["tasks"])]
    # For each task set, the sums over its tasks of the validation change and of the test change.
    totals = {task: np.zeros(2) for task in tasks}
    for task_set, folds in models.groupby("tasks"):
        changes = [
            (_compute_validation_change(results, row, task), row[f"delta/{task}"])
            for _, row in folds.iterrows()
            for task in task_set.split("+")
        ]
        if np.isfinite(changes).all():
            totals[task_set] = np.sum(changes, axis=0) / len(folds)
    partition = min(
        _iter_partitions(tasks, list(totals)), key=lambda names: (sum(totals[name][0] for name in names), len(names))
    )
    validation_change, test_change = np.sum([totals[name] for name in partition], axis=0) / len(tasks)
    return "; ".join(map(format_name, partition)), validation_change, test_change


def _compute_validation_change(results: Results, row: Any, task: str) -> float:
    trials = results.get_trials(row), results.get_trials(row, tasks=task, mto="EW")
    multi, single = (np.mean(selected.get(f"val/{task}/loss", np.nan)) for selected in trials)
    return 100 * (multi - single) / abs(single) if single else np.nan


def _iter_partitions(tasks: list[str], task_sets: list[str]) -> Iterator[list[str]]:
    """Yield each way to cover `tasks` with disjoint `task_sets`."""
    if not tasks:
        yield []
        return
    for task_set in task_sets:
        members = set(task_set.split("+"))
        if tasks[0] in members and members <= set(tasks):
            for rest in _iter_partitions([task for task in tasks if task not in members], task_sets):
                yield [task_set, *rest]


def _format_cell(change: float, low: float, high: float) -> str:
    return f"{change:+.1f}" if np.isnan(low) else f"{change:+.1f} ({low:+.1f} to {high:+.1f})"
