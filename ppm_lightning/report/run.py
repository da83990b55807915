"""The report on one run."""

import json
from pathlib import Path

import numpy as np
import pandas as pd

from ppm_lightning.evaluation.report_data import REPORT_DATA, summarize_errors
from ppm_lightning.formatting import format_count
from ppm_lightning.logs.text import unescape_formulas
from ppm_lightning.report.console import (
    METRIC_NAMES,
    TOO_CLOSE,
    build_score_table,
    format_intervals,
    format_open_case_scores,
)
from ppm_lightning.report.figures import (
    format_error_title,
    plot_confusion_matrix,
    plot_line_panels,
    select_curves,
    to_epoch_curve,
    to_length_curve,
)
from ppm_lightning.report.page import Page, format_name
from ppm_lightning.tasks import TASKS
from ppm_lightning.training.run_directory import BEST, LAST, METRICS, TEST_PREDICTIONS, find_checkpoint
from ppm_lightning.training.stored_run import StoredRun

_MAX_CONFUSION_ACTIVITIES, _MAX_FACTORS = 16, 10


def build_run_report(run_directory: Path) -> Page:
    stored = StoredRun.open(find_checkpoint(run_directory, LAST, BEST))
    options, history = stored.options, json.loads(stored.checkpoint["history"])
    preprocessor_state = stored.checkpoint["preprocessor"]
    tasks = list(stored.checkpoint["tasks"])
    log = Path(options["data.path"]).name if options.get("data.path") else options["data"]
    page = Page(f"{options['model.backbone']} on {log}")
    is_tested = (run_directory / METRICS).exists() and (run_directory / TEST_PREDICTIONS).exists()
    # Runs tested by an older release lack this file.
    data_path = run_directory / REPORT_DATA
    report_data = json.loads(data_path.read_text()) if is_tested and data_path.exists() else {}
    if is_tested:
        _add_scores(page, json.loads((run_directory / METRICS).read_text()), tasks)
        _add_importance(page, pd.DataFrame(report_data.get("importance", [])))
        predictions = _read_predictions(run_directory / TEST_PREDICTIONS)
        _add_errors(page, predictions, preprocessor_state["activity_counts"], report_data.get("baseline_by_length", {}))
        if "outcome" in tasks:
            _add_outcome(page, predictions, preprocessor_state["labels"]["classes"])
    else:
        page.add_text(
            f"This run has not been tested. For its scores, run `ppm test --ckpt_path {run_directory}`.", is_lead=True
        )
    _add_learning_curves(page, history, tasks, report_data.get("baseline_validation", {}))
    if len(tasks) > 1:
        _add_task_balance(page, history, options.get("mto", "EW"))
    return page


def _add_scores(page: Page, scores: dict[str, float], tasks: list[str]) -> None:
    table = build_score_table(scores, "test", tasks)
    win_count, loss_count, close_count = (
        (table["Better"] == verdict).sum() for verdict in ("model", "baseline", TOO_CLOSE)
    )
    page.add_text(
        f"On {scores['test/prefixes']:,} prefixes of cases that it never saw, the model beats the counting baseline "
        f"in {win_count} of {len(table)} scores."
        + (f" It loses in {loss_count}." if loss_count else "")
        + (f" In {close_count}, the two are too close to tell." if close_count else ""),
        is_lead=True,
    )
    page.add_section(
        "Test scores",
        "The baseline predicts what usually followed the last three activities in the training cases. A gap is "
        "too close to tell if its 95% interval, from resampling the test cases, includes 0.",
    )
    page.add_table("scores", table)
    interval = scores.get("test/interval")  # Older releases did not store it.
    for sentences in (
        interval and format_intervals(scores, "test", tasks, interval),
        format_open_case_scores(scores, "test"),
    ):
        if sentences:
            page.add_text(" ".join(sentences))


def _add_importance(page: Page, importance: pd.DataFrame) -> None:
    if importance.empty:
        return
    page.add_section(
        "What matters",
        "The reasons that `ppm predict --explain` gives for a sample of test cases, each at a random time while it "
        "was open. The size is how much the prediction would change if that factor had its typical value, and the "
        "factor can raise or lower it. These are associations in the log, not proven causes.",
    )
    for task, rows in importance.groupby("task", sort=False):
        is_outcome = task == "outcome"
        subject = "the probability of the outcome" if is_outcome else "the days left"
        page.add_text(f"What moves {subject} in {format_count(rows['cases'].iloc[0], 'case')}:")
        columns = {
            "Factor": rows["factor"],
            "% of cases": 100 * rows["share"],
            f"Mean size in {'points' if is_outcome else 'days'}": rows["size"] * (100 if is_outcome else 1),
            "% upwards": (100 * rows["raises"]).round().astype(int),
            "Strongest example": rows["example"],
        }
        table = pd.DataFrame(columns)
        page.add_table(f"importance_{task}", table, digits=1, display=table.head(_MAX_FACTORS))


def _add_learning_curves(
    page: Page, history: dict[str, list], tasks: list[str], baselines: dict[str, dict[str, float]]
) -> None:
    page.add_section("Learning curves")
    partitions = {"training": "train", "validation": "val"}
    losses = {}
    for task in tasks:
        curves = {name: to_epoch_curve(history.get(f"{key}/{task}/loss", [])) for name, key in partitions.items()}
        losses[f"{format_name(task)} loss"] = curves
    total = to_epoch_curve(history.get("val/loss", [])).dropna()
    best_epoch = float(total.idxmin()) if len(total) else None
    if best_epoch is not None:
        page.add_text(
            f"The dashed line marks epoch {best_epoch:.0f}, which best.ckpt holds. The validation losses have their "
            "lowest sum there."
        )
    page.add_figure(plot_line_panels(losses, "Epoch", marked_x=best_epoch), "Training and validation loss by epoch")
    if scores := _build_validation_panels(history, baselines):
        page.add_text("The scores on the validation cases, beside the counting baseline's on the same cases.")
        page.add_figure(plot_line_panels(scores, "Epoch", marked_x=best_epoch), "Validation scores by epoch")


def _add_task_balance(page: Page, history: dict[str, list], method: str) -> None:
    titles = {"weight": f"Weights ({method})", "gradient_norm": "Gradient norms", "gradient_cosine": "Gradient cosines"}
    if method == "EW":  # Its weights are constant.
        del titles["weight"]
    if panels := {title: lines for name, title in titles.items() if (lines := select_curves(history, f"mto/{name}/"))}:
        page.add_section("Task balance", "Two tasks conflict where the cosine between their gradients is below 0.")
        page.add_figure(plot_line_panels(panels, "Epoch"), "Task balance by epoch")


def _build_validation_panels(
    history: dict[str, list], baselines: dict[str, dict[str, float]]
) -> dict[str, dict[str, pd.Series]]:
    panels = {}
    for task, scores in baselines.items():
        metric = TASKS[task].main_metric if task in TASKS else next(iter(scores), "")
        if metric in scores and len(curve := to_epoch_curve(history.get(f"val/{task}/{metric}", []))):
            title = f"{format_name(task)}: {METRIC_NAMES.get(metric, format_name(metric))}"
            panels[title] = {"model": curve, "counting baseline": pd.Series(scores[metric], curve.index)}
    return panels


def _add_errors(
    page: Page, predictions: pd.DataFrame, activity_counts: dict[str, int], baselines: dict[str, list]
) -> None:
    page.add_section(
        "Error by prefix length",
        "How the error changes as more of a case is known. Long prefixes are grouped, and are few.",
    )
    lengths = summarize_errors(predictions, activity_counts)["by_length"]
    panels = {format_error_title(task): {"model": to_length_curve(rows)} for task, rows in lengths.items()}
    for task in lengths.keys() & baselines.keys():
        panels[format_error_title(task)]["counting baseline"] = to_length_curve(baselines[task])
    page.add_figure(plot_line_panels(panels, "Events so far", "o"), "Error by prefix length")
    if "next_activity" in predictions:
        page.add_section("Confusion matrix")
        actual, predicted = predictions["true_next_activity"], predictions["next_activity"]
        frequent = actual.value_counts().index[:_MAX_CONFUSION_ACTIVITIES]
        counts = pd.crosstab(*(labels.where(labels.isin(frequent), "(all others)") for labels in (actual, predicted)))
        order = [*frequent, *counts.index.union(counts.columns).difference(frequent)]
        page.add_figure(
            plot_confusion_matrix(counts.reindex(index=order, columns=order, fill_value=0)), "Confusion matrix"
        )
        accuracy = (actual == predicted).groupby(actual.rename("Next activity")).agg(Prefixes="size", Accuracy="mean")
        page.add_table("accuracy_by_activity", accuracy.sort_values("Prefixes", ascending=False).reset_index())


def _add_outcome(page: Page, predictions: pd.DataFrame, classes: list[str]) -> None:
    page.add_section("Calibration of the outcome's probabilities")
    scored = predictions.dropna(subset="true_outcome")
    target_class = classes[1] if len(classes) == 2 else scored["outcome"]
    page.add_text(
        "Prefixes in groups of similar predicted probability, beside how often "
        + (f"the outcome was {classes[1]!r}." if len(classes) == 2 else "the predicted class was right.")
    )
    table = pd.DataFrame({"Chance": scored["outcome_probability"], "Came true": scored["true_outcome"] == target_class})
    groups = table.groupby(np.ceil(5 * table["Chance"].rank(pct=True)))
    page.add_table("outcome_calibration", groups.mean().assign(Prefixes=groups.size()))


def _read_predictions(path: Path) -> pd.DataFrame:
    labels = ["case_id", "next_activity", "true_next_activity", "outcome", "true_outcome"]
    table = pd.read_csv(path, dtype=dict.fromkeys(labels, "str"), keep_default_na=False, na_values=[""])
    return table.assign(**{name: unescape_formulas(table[name]) for name in labels if name in table})
