"""The report on a backtest, for the terminal and as a page."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ppm_lightning.console import print_message, print_table
from ppm_lightning.evaluation.backtest import Backtest, compute_case_scores
from ppm_lightning.evaluation.intervals import compute_calibration_bins
from ppm_lightning.evaluation.worklist import WorklistBacktest
from ppm_lightning.formatting import format_count
from ppm_lightning.report.console import TOO_CLOSE
from ppm_lightning.report.forecast import add_forecast_scores, print_forecast_scores
from ppm_lightning.report.page import Page

type _Columns = dict[str, tuple[str, str]]
"""The title and the format of each metric's column."""
type _Table = tuple[pd.DataFrame, pd.DataFrame]
"""A table's numbers, and its cells as text."""

_CASE_COLUMNS: _Columns = {
    "open_cases": ("Open cases", "{:,.0f}"),
    "days_left/mae_days": ("MAE in days", "{:.2f}"),
    "baseline/days_left/mae_days": ("Baseline MAE", "{:.2f}"),
    "days_left/interval_coverage": ("Coverage", "{:.0%}"),
    "next_activity/accuracy": ("Next activity accuracy", "{:.0%}"),
    "baseline/next_activity/accuracy": ("Baseline accuracy", "{:.0%}"),
}
_MIN_CALIBRATION_CASES = 500
_COVERAGE_VERDICTS = {
    "calibrated": "That agrees with the aim.",
    "too narrow": "They are too narrow: do not rely on them.",
    "too wide": "They are wider than they need to be.",
    None: "There are too few cases to judge that.",
}


def print_backtest(backtest: Backtest) -> None:
    for _, cells in _build_case_tables(backtest).values():
        print_table(list(cells), cells.to_numpy())
    for finding in format_findings(backtest):
        print_message(finding)
    print_forecast_scores(backtest.forecasts)
    if worklist := backtest.worklist:
        for _, cells in (_build_worklist_tables(backtest, worklist) | _build_cost_tables(worklist)).values():
            print_table(list(cells), cells.to_numpy())
        for finding in format_worklist_findings(worklist):
            print_message(finding)


def build_backtest_report(log_name: str, backtest: Backtest) -> Page:
    page, worklist = Page(f"Backtest on {log_name}"), backtest.worklist
    findings = " ".join(format_findings(backtest))
    page.add_text(" ".join(format_worklist_findings(worklist)) if worklist else findings, is_lead=True)
    page.add_text(
        "At each cutoff, a model was trained on the events up to that time, and predicted the cases that were open. "
        "A figure after ± is half the width of a 95% confidence interval."
    )
    if worklist and len(worklist.cases):
        _add_worklist_sections(page, backtest, worklist)
    page.add_section("Days left", findings if worklist else "")
    page.add_text(
        "The MAE is the mean distance between the predicted and the true days left. Coverage is the fraction of cases "
        f"that ended within their interval (aim: {backtest.interval:.0%}). The baseline is a Kaplan-Meier table of "
        "earlier waits after the same activity, and is told which cases were open."
    )
    _add_tables(page, _build_case_tables(backtest))
    if not (worklist and worklist.has_deadlines):
        listed = backtest.cases[backtest.cases["status"] == "open"]
        page.add_section("Calibration of the late probability", "Each open case was given a trial deadline.")
        _add_calibration(page, listed["late_probability"], listed["was_late"], "were late")
    page.add_section(
        "Open cases found",
        "The model is not told which cases are still open. It estimates that from how long each has been idle.",
    )
    detected_counts = backtest.cases["status"].eq("open").groupby(backtest.cases["moment"]).sum().to_numpy()
    names = {"moment": "Cutoff", "cases": "Cases", "open": "Really open", "expected_open": "Estimated open"}
    counts = backtest.moments.rename(columns=names | {"finished_called_open": "Finished, but called open"})
    counts.insert(3, "Of those, found", detected_counts)
    page.add_table("open_cases", counts.assign(Cutoff=list(_format_cutoffs(backtest).values())), digits=0)
    add_forecast_scores(page, backtest.forecasts)
    return page


def format_findings(backtest: Backtest) -> list[str]:
    metrics = compute_case_scores(backtest.cases)
    error, baseline_error = metrics["days_left/mae_days"], metrics["baseline/days_left/mae_days"]
    verdict = _format_verdict(baseline_error - error, metrics.get("margin/days_left/mae_days"), "The baseline")
    sentences = [
        f"For {metrics['open_cases']:,} open cases, the days left were off by "
        f"{_format_score(metrics, 'days_left/mae_days', '{:.3g}')} days on average, and the baseline's by "
        f"{_format_score(metrics, 'baseline/days_left/mae_days', '{:.3g}')}. {verdict}",
        f"The intervals covered {_format_score(metrics, 'days_left/interval_coverage', '{:.0%}')} "
        f"(aim: {backtest.interval:.0%}). {_COVERAGE_VERDICTS[backtest.coverage_verdict]}",
        f"{metrics['status/open_cases_found']:.0%} of the open cases were recognised as open.",
    ]
    if censored_count := metrics["ends_beyond_the_log"]:
        sentences.append(
            f"{censored_count:,} of them had not ended by the log's last event, so true and predicted days "
            "count only up to it."
        )
    return [*sentences, *backtest.notes]


def format_worklist_findings(worklist: WorklistBacktest) -> list[str]:
    metrics, (missed, baseline) = worklist.metrics, _get_terms(worklist)
    omitted = []
    if unknown_count := metrics["unknown_cases"]:
        omitted.append(
            f"Not scored, since the log does not show the result: {format_count(int(unknown_count), 'case')}."
        )
    if omitted_count := metrics["omitted_cases"]:
        omitted.append(
            f"Not listed, since they were wrongly taken as finished: {format_count(int(omitted_count), 'case')}, "
            f"of which {metrics['omitted_misses']:,} {missed}."
        )
    if not metrics["cases"]:
        return ["No case that could still be saved at a cutoff can be scored.", *omitted]
    counts, cutoffs = worklist.top_counts, format_count(len(worklist.top_counts), "cutoff")
    top = f"{counts.max():,}" if counts.min() == counts.max() else f"{counts.min():,} to {counts.max():,}"
    top += f" at each ({counts.sum():,} in all)" * (len(counts) > 1)
    gain = metrics["top_misses"] - metrics["baseline/top_misses"]
    sentences = [
        f"At {cutoffs}, {format_count(int(metrics['cases']), 'case')} could still be saved. Of those, "
        f"{metrics['misses']:,} {missed}; the model expected {metrics['expected_misses']:,.0f}.",
        f"Of the top {top}, {_format_score(metrics, 'top_misses', '{:,.0f}')} {missed}; sorting by {baseline} finds "
        f"{_format_score(metrics, 'baseline/top_misses', '{:,.0f}')}. "
        + _format_verdict(gain, metrics["margin/top_misses"], f"Sorting by {baseline}"),
    ]
    if worklist.costs:
        cost, cost_of_all, cost_of_none = (metrics[name] for name in ("cost", "cost_of_all", "cost_of_none"))
        baseline_name = "Alarming on every case" if cost_of_all <= cost_of_none else "Alarming on none"
        sentences.append(
            f"Alarms above {_format_percentage(worklist.costs.threshold)} would have cost {_format_cost(cost)}, "
            f"against {_format_cost(cost_of_all)} for alarming on every case and {_format_cost(cost_of_none)} "
            "for none. "
            + _format_verdict(min(cost_of_all, cost_of_none) - cost, metrics.get("margin/cost"), baseline_name)
        )
    return [*sentences, *omitted]


def _add_worklist_sections(page: Page, backtest: Backtest, worklist: WorklistBacktest) -> None:
    missed, baseline = _get_terms(worklist)
    savable = "open, and neither past their deadline nor done" if worklist.has_deadlines else "open and undecided"
    page.add_section(
        "The top of the worklist",
        f"The cases that could still be saved are those that were listed as {savable}. The model sorts them by "
        f"their predicted probability. The last two columns count the top cases that {missed}, in the model's order "
        f"and by {baseline}.",
    )
    page.add_figure(_plot_gains(worklist), f"The cases that {missed} among the first of each worklist")
    _add_tables(page, _build_worklist_tables(backtest, worklist))
    if costs := worklist.costs:
        page.add_section(
            "Cost of alarms",
            f"An alarm costs {_format_cost(costs.alarm_cost)}, and is assumed to prevent a miss, which costs "
            f"{_format_cost(costs.miss_cost)}. The threshold in use is the ratio of the two.",
        )
        page.add_figure(_plot_costs(worklist), "The total cost by threshold")
        _add_tables(page, _build_cost_tables(worklist))
    metrics = worklist.metrics
    page.add_section(
        "Calibration of the probabilities",
        f"The calibration error is {metrics['calibration_error']:.3f}. The Brier score is "
        f"{metrics['brier_score']:.3f}, against {metrics['baseline/brier_score']:.3f} for giving every case the "
        "observed rate. Lower is better.",
    )
    _add_calibration(page, worklist.cases["probability"], worklist.cases["missed"], missed)


def _add_tables(page: Page, tables: dict[str, _Table]) -> None:
    for name, (numbers, cells) in tables.items():
        page.add_table(name, numbers, display=cells.replace(" ± ", "\xa0±\xa0", regex=True))


def _add_calibration(page: Page, probabilities: pd.Series, events: pd.Series, event_name: str) -> None:
    page.add_text(
        "The cases are divided into ten groups by their predicted probability. A dot on the diagonal is a group in "
        f"which as many {event_name} as predicted."
        + " With so few cases, the dots scatter by chance."
        * (len(events) < _MIN_CALIBRATION_CASES)
    )
    bins, figure = compute_calibration_bins(probabilities, events), Figure((4.2, 4))
    axes = figure.add_subplot(xlabel="Predicted probability", ylabel=f"Fraction that {event_name}", aspect="equal")
    axes.plot([0, 1], [0, 1], color="silver", linewidth=1)
    axes.plot(bins["predicted"], bins["observed"], "o-")
    page.add_figure(figure, f"The predicted probability against the fraction that {event_name}")


def _build_case_tables(backtest: Backtest) -> dict[str, _Table]:
    cases, labels = backtest.cases, _format_cutoffs(backtest)
    by_cutoff = {labels[cutoff]: compute_case_scores(rows) for cutoff, rows in cases.groupby("moment")}
    tables = {"scores": _build_table("Cutoff", by_cutoff | {"All": compute_case_scores(cases)}, _CASE_COLUMNS)}
    if backtest.group_by:
        by_group = {value: compute_case_scores(rows) for value, rows in cases.groupby("group")}
        tables["scores_by_group"] = _build_table(backtest.group_by, by_group, _CASE_COLUMNS)
    return tables


def _build_worklist_tables(backtest: Backtest, worklist: WorklistBacktest) -> dict[str, _Table]:
    if worklist.cases.empty:
        return {}
    titles = {
        "cases": "Could be saved",
        "misses": "Breached" if worklist.has_deadlines else "Positive",
        "expected_misses": "Expected",
        "top_cases": "Top",
        "top_misses": "Model finds",
        "baseline/top_misses": f"{_get_terms(worklist)[1].capitalize()} finds",
    }
    columns, labels = {name: (title, "{:,.0f}") for name, title in titles.items()}, _format_cutoffs(backtest)
    by_cutoff = {labels[cutoff]: part.metrics for cutoff, part in worklist.split("moment").items()}
    tables = {"worklist": _build_table("Cutoff", by_cutoff | {"All": worklist.metrics}, columns, with_margins=True)}
    if backtest.group_by:
        by_group = {value: part.metrics for value, part in worklist.split("group").items()}
        tables["worklist_by_group"] = _build_table(backtest.group_by, by_group, columns, with_margins=True)
    return tables


def _build_cost_tables(worklist: WorklistBacktest) -> dict[str, _Table]:
    if not worklist.costs or worklist.cases.empty:
        return {}
    numbers, labels = worklist.compute_cost_curve(), {-np.inf: "every case", np.inf: "no case"}
    labels[worklist.costs.threshold] = f"above {_format_percentage(worklist.costs.threshold)} (in use)"
    cells = {
        "Alarm on": [labels.get(each, f"above {_format_percentage(each)}") for each in numbers["threshold"]],
        "Alarms": numbers["alarms"].map("{:,}".format),
        "Misses without an alarm": numbers["unprevented_misses"].map("{:,}".format),
        "Cost": numbers["cost"].map(_format_cost),
    }
    return {"alarm_costs": (numbers, pd.DataFrame(cells))}


def _build_table(
    index_title: str, scores: Mapping[Any, dict[str, float]], columns: _Columns, with_margins: bool = False
) -> _Table:
    """Return a row for each entry of `scores`, with those of `columns` that any entry has."""
    numbers = pd.DataFrame(list(scores.values())).filter(columns)
    cells = pd.DataFrame(
        {
            name: [_format_score(row, name, columns[name][1], with_margins) for row in scores.values()]
            for name in numbers
        }
    )
    for table in (numbers, cells):
        table.columns = [columns[name][0] for name in table]
        table.insert(0, f"{index_title} (group)" if index_title in table else index_title, list(scores))
    return numbers, cells


def _get_terms(worklist: WorklistBacktest) -> tuple[str, str]:
    """Return the words for a miss, and for the baseline's sort key."""
    return ("breached", "due date") if worklist.has_deadlines else ("had the positive outcome", "age")


def _format_score(scores: dict[str, float], name: str, template: str, with_margin: bool = True) -> str:
    names = [name, f"{name}/margin"] if with_margin else [name]
    return " ± ".join(template.format(scores[key]) for key in names if key in scores)


def _format_verdict(gain: float, margin: float | None, baseline_name: str) -> str:
    if margin is None or abs(gain) <= margin:
        return f"The difference is {TOO_CLOSE}."
    return f"{'The model' if gain > 0 else baseline_name} is better."


def _format_percentage(fraction: float) -> str:
    return f"{100 * fraction:.3g}%"


def _format_cost(cost: float) -> str:
    return f"{cost:,.0f}" if cost >= 100 else f"{cost:.3g}"


def _format_cutoffs(backtest: Backtest) -> dict[Any, str]:
    cutoffs = backtest.moments["moment"]
    texts = cutoffs.dt.strftime("%Y-%m-%d" if cutoffs.dt.date.is_unique else "%Y-%m-%d %H:%M")
    return dict(zip(cutoffs, texts, strict=True))


def _plot_gains(worklist: WorklistBacktest) -> Figure:
    curves, (missed, baseline), figure = worklist.compute_gain_curves(), _get_terms(worklist), Figure((7, 3.4))
    axes = figure.add_subplot(xlabel="Cases taken from the top at each cutoff", ylabel=f"Of those, {missed}")
    axes.plot(curves["model"], label="The model's order")
    axes.plot(curves["baseline"], label=f"By {baseline}")
    axes.plot(curves["random"], label="At random", color="gray", linestyle=":")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()
    return figure


def _plot_costs(worklist: WorklistBacktest) -> Figure:
    assert worklist.costs
    metrics, threshold, figure = worklist.metrics, worklist.costs.threshold, Figure((7, 3.4))
    curve = worklist.compute_cost_curve(np.union1d(np.linspace(0, 1, 101), threshold))
    axes = figure.add_subplot(xlabel="Alarm above this probability", ylabel="Total cost")
    axes.plot(curve["threshold"], curve["cost"], label="The model's alarms")
    axes.axhline(metrics["cost_of_all"], label="Every case", color="C1")
    axes.axhline(metrics["cost_of_none"], label="No case", color="gray", linestyle=":")
    axes.plot(threshold, metrics["cost"], "o", color="C0", label="The threshold in use")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_ylim(0)
    figure.legend(loc="outside upper center", ncols=4)
    return figure
