"""The report on an outcome comparison."""

import math

import pandas as pd

from ppm_lightning.errors import UserError
from ppm_lightning.outcome.results import METRICS, build_result_table, build_summary_table, compute_deep_lead
from ppm_lightning.outcome.spec import MULTI_TASK
from ppm_lightning.report.figures import plot_line_panels
from ppm_lightning.report.page import Page, format_mean_std, format_names


def build_outcome_report(name: str, folds: pd.DataFrame, metadata: dict) -> Page:
    """`metadata` holds the user attributes of the comparison's storage record."""
    if folds.empty:
        raise UserError(f"The comparison {name!r} has no completed trial yet. Run `ppm outcome` first.")
    results, summary = build_result_table(folds), build_summary_table(folds)
    page = Page(f"Outcome prediction on {format_names(folds['log'], 'logs')}")
    page.add_text(" ".join(_format_verdict(log, rows) for log, rows in summary.groupby("log")), is_lead=True)
    page.add_text(
        "Each of the paper's classifiers has the best of some random settings at each prediction "
        f"point. {MULTI_TASK} is one untuned model for all points. All share the same folds. "
        + (
            "Prefixes that have already decided the outcome are kept, which inflates every score."
            if metadata["kind"]["keep_decided"]
            else "Prefixes that have already decided the outcome are left out."
        )
    )
    if len(lead := compute_deep_lead(summary)):
        page.add_section(
            "Deep against classical",
            "The mean of LSTM and DNN minus that of RF and SVM, in percentage points. "
            "Kratsch et al. found 8.4 in accuracy and 4.8 in F1.",
        )
        if len(lead) > 1:
            lead = pd.concat([lead, lead.mean().to_frame("Mean").T])
        page.add_table("deep_lead", lead.rename(columns=METRICS).rename_axis("Log").reset_index(), digits=1)
    for number, (log, rows) in enumerate(results.groupby("log"), 1):
        _add_log(page, f"scores_{number}", rows, summary[summary["log"] == log], metadata[f"protocol of {log}"])
    return page


def _format_verdict(log: str, summary: pd.DataFrame) -> str:
    ranked = summary.set_index("classifier").sort_values("roc_auc", ascending=False, kind="stable")
    aucs, errors, best = ranked["roc_auc"], ranked["roc_auc/error"], ranked.index[0]
    note = f", and {MULTI_TASK} has {aucs[MULTI_TASK]:.3f}" if MULTI_TASK in aucs and best != MULTI_TASK else ""
    close = [name for name in aucs.index[1:] if aucs[best] - aucs[name] <= 2 * math.hypot(*errors[[best, name]])]
    caveat = f" Its lead over {', '.join(close)} is within two standard errors." if close else ""
    return f"On {log}, {best} has the highest mean ROC AUC, {aucs[best]:.3f}{note}.{caveat}"


def _add_log(page: Page, table_name: str, results: pd.DataFrame, summary: pd.DataFrame, protocol: dict) -> None:
    page.add_section(log := results["log"].iloc[0])
    page.add_text(
        f"{protocol['settings']} settings were tried, and the scores are means over {protocol['folds']} folds."
    )
    by_point = results.set_index("prediction_point")
    lines = dict(iter(by_point.groupby("classifier", sort=False)))
    panels = {title: {name: rows[metric] for name, rows in lines.items()} for metric, title in METRICS.items()}
    page.add_figure(plot_line_panels(panels, "Prediction point", "o"), f"Scores on {log} by prediction point")
    page.add_text(
        "Mean ± standard deviation over the points. The standard error is that of the mean AUC over the folds. "
        "Seconds cover all points and folds. "
        f"{MULTI_TASK} predicts by its alarm threshold, and the others predict the most probable class."
    )
    display = pd.DataFrame(
        {
            "Classifier": summary["classifier"],
            **{title: format_mean_std(summary[metric], summary[f"{metric}/std"]) for metric, title in METRICS.items()},
            "Its standard error": summary["roc_auc/error"],
            "Training (s)": summary["train_seconds"].round().astype(int),
            "Search (s)": summary["search_seconds"].round().astype(int),
        }
    )
    page.add_table(table_name, summary, display=display)
    for (name, note), rows in results[results["note"].fillna("") != ""].groupby(["classifier", "note"]):
        page.add_text(f"{name} at points {', '.join(map(str, rows['prediction_point']))}: {note}.")
    sizes = {title: {"": by_point[title.lower()].groupby(level=0).max().dropna()} for title in ("Cases", "Features")}
    page.add_figure(
        plot_line_panels(sizes, "Prediction point", "o"), f"Cases and features of {log} by prediction point"
    )
