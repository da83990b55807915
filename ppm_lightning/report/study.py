"""The report on a study."""

from collections import defaultdict

import pandas as pd

from ppm_lightning.errors import UserError
from ppm_lightning.report.affinity import add_task_affinity
from ppm_lightning.report.comparison import (
    Comparison,
    compare_with_baselines,
    format_baseline_verdict,
    get_log_labels,
    select_compared,
)
from ppm_lightning.report.console import METRIC_NAMES
from ppm_lightning.report.figures import (
    average_curves,
    format_error_title,
    plot_critical_difference,
    plot_delta_by_method,
    plot_line_panels,
    select_curves,
    to_length_curve,
)
from ppm_lightning.report.page import Page, format_mean_std, format_name, format_names
from ppm_lightning.study.resampling import CONFIDENCE_LEVEL
from ppm_lightning.study.results import Metric, Results
from ppm_lightning.study.trial_config import BASELINE, TrialConfig, format_assignments

_SINGLE = "single-task"
_LABELS = {"log": "Log", "backbone": "Backbone", "tasks": "Tasks", "mto": "Method"}
_INTERVALS = (
    f"The {CONFIDENCE_LEVEL:.0%} intervals come from resampling the test cases. They leave out how much training "
    "varies with the seed."
)
_BALANCE_SECTIONS = [
    ("weight", "method", "Task weights", "The weight that each method gave each task."),
    (
        "gradient_cosine",
        "label",
        "Gradient conflict",
        "The cosine between two tasks' gradients; below 0 they conflict.",
    ),
]
_ROW_LABELS = {"label": "Log", "backbone": "Backbone", "tasks": "Tasks"}


def build_study_report(name: str, results: Results) -> Page:
    if results.selected.empty:
        raise UserError(f"The study {name!r} has no completed trial yet. Run `ppm study` first.")
    comparison, baseline_table, trials = Comparison(results), compare_with_baselines(results), results.trials
    selected = results.selected.assign(label=get_log_labels(results.selected))
    is_baseline, is_multi = selected["mto"] == BASELINE, selected["tasks"].str.contains("+", regex=False)
    selected["method"] = selected["mto"].where(is_multi, _SINGLE).mask(is_baseline, selected["backbone"])

    page = Page(_format_title(selected[~is_baseline] if not is_baseline.all() else selected))
    page.add_text(comparison.format_advice(), is_lead=True)
    if len(baseline_table):
        page.add_text(format_baseline_verdict(baseline_table), is_lead=True)
    counts = results.format_state_counts()
    page.add_text(f"{counts} Settings are selected by mean validation loss, and scored on test cases.")
    if len(baseline_table):
        page.add_section(
            "Against the baselines",
            f"The network and the baseline are the best of their kind on the validation cases. {_INTERVALS}",
        )
        page.add_table("against_baselines", baseline_table)
    _add_paper_tables(page, results, selected, comparison)
    if not comparison.deltas.empty:
        _add_comparison(page, comparison, results)
    add_task_affinity(page, results)
    _add_scores(page, results)
    _add_rare_activities(page, selected)
    _add_errors_by_length(page, selected)
    _add_balance(page, selected[is_multi])
    page.add_section(
        "Training time",
        "Means over the selected trials, with early stopping. Trials that shared a machine slowed each other.",
    )
    times = selected.assign(epoch=selected["train_seconds"] / selected["epochs"].astype(float)).groupby("method")
    table = times.agg(
        **{"Seconds": ("train_seconds", "mean"), "Epochs": ("epochs", "mean"), "Seconds per epoch": ("epoch", "mean")}
    )
    page.add_table("training_time", table.rename_axis("Method").reset_index(), digits=2)
    if len(failed := trials[trials["state"] == "FAIL"]):
        page.add_section("Failed trials")
        page.add_table("failures", failed["reason"].value_counts().rename_axis("Reason").reset_index(name="Trials"))
    return page


def _format_title(trials: pd.DataFrame) -> str:
    methods = trials.loc[trials["tasks"].str.contains("+", regex=False), "mto"]
    balanced = f" with {format_names(methods, 'multi-task methods')}" if len(methods) else ""
    return f"{format_names(trials['backbone'], 'backbones')}{balanced} on {format_names(trials['log'], 'logs')}"


def _format_score_title(metric: Metric) -> str:
    return f"{format_name(metric.task)} ({METRIC_NAMES.get(metric.name, format_name(metric.name))})"


def _add_paper_tables(page: Page, results: Results, selected: pd.DataFrame, comparison: Comparison) -> None:
    page.add_section(
        "Test scores by log and method",
        "Mean ± standard deviation over the seeds and folds. Bold marks the best of a row, however small its lead.",
    )
    for metric in results.metrics.values():
        if selected[metric.column].notna().any():
            title, direction = _format_score_title(metric), "higher" if metric.higher_is_better else "lower"
            page.add_text(f"{title[0].upper()}{title[1:]}; {direction} is better.")
            _add_score_table(page, selected, metric)
    if not comparison.deltas.empty:
        page.add_text("Δm in percent; lower is better.")
        _add_delta_table(page, comparison.deltas)


def _add_comparison(page: Page, comparison: Comparison, results: Results) -> None:
    page.add_section(
        "Multi-task against single-task",
        "Δm is the mean change in percent over a model's tasks, against the single-task models of the same log and "
        "backbone. Below 0, multi-task learning is better; above 0, transfer is negative. Each dot is one setting: a "
        "log, a backbone and a task combination.",
    )
    page.add_figure(plot_delta_by_method(comparison.deltas), "Δm by method")
    page.add_text(
        "The p values are from Wilcoxon's signed-rank test over the settings, corrected for the number of methods by "
        "Holm's method. Settings that share a log are not independent, which makes them optimistic. A p value is "
        f"blank where there are too few settings to reach significance. {_INTERVALS}"
    )
    page.add_table("delta_m_by_method", comparison.by_method)
    if ranking := comparison.ranking:
        page.add_section(
            "Which method is best?",
            f"Friedman's test over {ranking.settings} settings gives p = {ranking.p:.3g}. "
            "A bar joins methods that Nemenyi's test cannot tell apart at the 5% level.",
        )
        page.add_figure(plot_critical_difference(ranking), "Critical-difference diagram")
    page.add_section(
        "Where multi-task learning helps",
        "Mean Δm in percent, with the change in each task's own score, over all methods.",
    )
    compared = select_compared(results).assign(log=lambda rows: rows["label"])
    changes = {f"delta/{task}": format_name(task) for task in results.metrics}
    for axis in ("backbone", "tasks", "log"):
        groups = compared.groupby(compared[axis].map(format_name) if axis == "tasks" else axis)
        table = groups[["delta_m", *changes]].mean().rename(columns={"delta_m": "Δm", **changes})
        table["Negative transfer (%)"] = 100 * groups["delta_m"].agg(lambda deltas: (deltas > 0).mean())
        page.add_table(f"delta_m_by_{axis}", table.rename_axis(_LABELS[axis]).reset_index(), digits=1)


def _add_scores(page: Page, results: Results) -> None:
    table, best = results.table, results.best
    configs = [results.get_trials(row)["point"].iloc[0] for row in table.itertuples()]
    display = table[list(_LABELS)].assign(tasks=table["tasks"].map(format_name)).rename(columns=_LABELS)
    for metric in results.metrics.values():
        display[_format_score_title(metric)] = format_mean_std(table[metric.column], table[f"{metric.column}/std"])
    display["Δm"] = table["delta_m"]
    display["Setting"] = [_format_setting(config) for config in configs]
    page.add_section("Best models", "For each log and task combination, the setting with the lowest validation loss.")
    page.add_table("best_models", best, digits=1, display=display.loc[best.index])
    page.add_section("All scores", "Mean ± standard deviation over the seeds.")
    page.add_table("scores", table, digits=1, display=display)


def _format_setting(config: TrialConfig) -> str:
    values = config.parameters | config.axes
    rounded = {name: float(f"{value:.3g}") if isinstance(value, float) else value for name, value in values.items()}
    tuned = [name for name in values if name not in ("model.backbone", "mto", "baseline")]
    return format_assignments({name.rpartition(".")[2]: rounded[name] for name in tuned})


def _add_rare_activities(page: Page, selected: pd.DataFrame) -> None:
    rows = [report.get("accuracy_by_frequency", {}) for report in selected["report"]]
    accuracies = pd.DataFrame(rows, selected.index)
    if not accuracies.empty:
        page.add_section(
            "Rare and frequent activities",
            "Next-activity accuracy, by whether the true activity makes up under 2% of the training events.",
        )
        means = accuracies.groupby(selected["method"].rename("Method")).mean()
        table = means.dropna(how="all").rename(columns=str.capitalize)
        page.add_table("rare_activities", table.reset_index())


def _add_errors_by_length(page: Page, selected: pd.DataFrame) -> None:
    curves: dict[str, dict[str, list[pd.Series]]] = defaultdict(lambda: defaultdict(list))
    for trial in selected.sort_values("label", kind="stable").itertuples():
        for task, rows in trial.report["by_length"].items():
            line_name = "multi-task" if "+" in trial.tasks else trial.method
            curves[f"{trial.label}, {format_error_title(task)}"][line_name].append(to_length_curve(rows))
    page.add_section(
        "Error by prefix length", "Means over the selected trials. Long prefixes are grouped, and are few."
    )
    page.add_figure(plot_line_panels(_average_panels(curves), "Events so far", "o"), "Error by prefix length")


def _add_balance(page: Page, multi: pd.DataFrame) -> None:
    widest = multi[multi["tasks"] == max(multi["tasks"], key=lambda tasks: tasks.count("+"), default=None)]
    for name, by, title, text in _BALANCE_SECTIONS:
        curves: dict[str, dict[str, list[pd.Series]]] = defaultdict(lambda: defaultdict(list))
        for panel, report in zip(widest[by], widest["report"], strict=True):
            for line, curve in select_curves(report["history"], f"mto/{name}/").items():
                curves[panel][line].append(curve)
        if curves:
            page.add_section(
                title, f"{text} Means over the selected trials with {format_name(widest['tasks'].iloc[0])}."
            )
            page.add_figure(plot_line_panels(_average_panels(curves), "Epoch"), title)


def _average_panels(curves: dict[str, dict[str, list[pd.Series]]]) -> dict[str, dict[str, pd.Series]]:
    return {panel: {line: average_curves(trials) for line, trials in lines.items()} for panel, lines in curves.items()}


def _add_score_table(page: Page, selected: pd.DataFrame, metric: Metric) -> None:
    """Add a table of log by method, as mean ± deviation over the seeds and folds, with each row's best in bold."""
    trials = selected.dropna(subset=metric.column)
    is_baseline, is_single = trials["mto"] == BASELINE, trials["tasks"] == metric.task
    rows = next(subset for subset in (trials[~is_single], trials[~is_baseline], trials) if len(subset))
    rows = rows[list(_ROW_LABELS)].drop_duplicates().sort_values(list(_ROW_LABELS), ignore_index=True)
    methods = dict(iter(trials[~is_single].groupby("mto")))
    # Baselines are joined on the log, and single-task models on the log and backbone.
    columns = [
        *((name, group, ["label"]) for name, group in trials[is_baseline].groupby("backbone")),
        ("Single-task", trials[is_single & ~is_baseline], ["label", "backbone"]),
        *((name, methods[name], list(_ROW_LABELS)) for name in sorted(methods, key=_get_method_sort_key)),
    ]
    scores = {
        name: rows.join(group.groupby(join_columns)[metric.column].agg(["mean", "std"]), on=join_columns)
        for name, group, join_columns in columns
        if len(group)
    }
    means, deviations = (pd.DataFrame({name: scores[name][part] for name in scores}) for part in ("mean", "std"))
    cells = pd.DataFrame({name: format_mean_std(means[name], deviations[name]) for name in means})
    labels = _build_row_labels(rows)
    page.add_table(
        f"paper_{metric.task}",
        labels.join(means).join(deviations.add_suffix("/std")),
        display=labels.join(cells),
        bold=_is_best(metric.sign * means.round(3)),
    )


def _add_delta_table(page: Page, deltas: pd.DataFrame) -> None:
    rows, means = deltas.index.to_frame(index=False), deltas[sorted(deltas, key=_get_method_sort_key)]
    means = means.reset_index(drop=True)
    page.add_table("paper_delta_m", _build_row_labels(rows).join(means), digits=1, bold=_is_best(means.round(1)))


def _get_method_sort_key(method: str) -> tuple[bool, str]:
    return method != "EW", method


def _build_row_labels(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the log column, and those label columns that vary between `rows`."""
    varied = [name for name in _ROW_LABELS if name == "label" or rows[name].nunique() > 1]
    return rows.assign(tasks=rows["tasks"].map(format_name))[varied].rename(columns=_ROW_LABELS)


def _is_best(scores: pd.DataFrame) -> pd.DataFrame:
    """Mark the lowest value of each row, including ties."""
    return scores.eq(scores.min(axis=1), axis=0)
