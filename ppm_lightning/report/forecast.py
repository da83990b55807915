"""The forecast's console summary and page, and its section in the backtest's report."""

from html import escape
from pathlib import Path

import numpy as np
import pandas as pd

from ppm_lightning.console import print_message, print_table
from ppm_lightning.errors import UserError
from ppm_lightning.evaluation.forecast_backtest import BASELINE_WEEKS, compute_forecast_scores
from ppm_lightning.inference.planning.counts import ARRIVALS, BACKLOG, CLOSED, EVENTS, SERIES_KEY, TOTAL_CLOSED
from ppm_lightning.inference.planning.forecast import Forecast
from ppm_lightning.inference.planning.what_if import Comparison
from ppm_lightning.report.page import Page
from ppm_lightning.report.scenario import build_resource_table, build_summary_table, format_scenario_findings
from ppm_lightning.report.series_chart import render_chart_grid, render_series_chart

_TITLE_PREFIX = "Forecast for "
_TITLES = {
    ARRIVALS[0]: "New cases",
    TOTAL_CLOSED[0]: "Cases that close",
    BACKLOG[0]: "Backlog",
    CLOSED[0]: "Today's open cases that close",
    EVENTS: "Events of today's open cases",
    "total_events": "Events by activity",
}
_HISTORY_WEEKS = 26
_MAX_CHART_COUNT = 60


def print_forecast(plan: Forecast | Comparison, table: pd.DataFrame) -> None:
    """`table` is `plan.to_table()`."""
    cells, forecast = _build_week_table(table), _get_forecast(plan)
    print_table(list(cells), cells.to_numpy())
    print_message(f"Brackets hold {forecast.interval:.0%} intervals. {_describe_backlog(forecast)}")
    if isinstance(plan, Comparison):
        for cells in (build_summary_table(plan), build_resource_table(plan).head()):
            print_table(list(cells), cells.to_numpy())
        for finding in format_scenario_findings(plan):
            print_message(finding)


def check_page_path(path: Path) -> None:
    """Refuse to replace a file other than an earlier forecast page, since the user has not named `path`."""
    if path.exists() and f"<title>{_TITLE_PREFIX}".encode() not in path.read_bytes()[:1000]:
        raise UserError(f"The forecast's page would replace {path}, which is another file. Choose another `output`.")


def build_forecast_page(log_name: str, plan: Forecast | Comparison, table: pd.DataFrame) -> Page:
    page, forecast = Page(f"{_TITLE_PREFIX}{log_name}"), _get_forecast(plan)
    legend = f"Grey is the past, and blue the forecast with its {forecast.interval:.0%} interval."
    if isinstance(plan, Comparison):
        page.add_text(" ".join(format_scenario_findings(plan)), is_lead=True)
        page.add_table("scenario", build_summary_table(plan))
        page.add_section("Capacity", "The load is the work that reaches a resource, divided by its capacity.")
        page.add_table("resources", build_resource_table(plan))
        legend += " The dashed line is the unchanged process."
    else:
        page.add_text(_describe_backlog(forecast), is_lead=True)
    page.add_section("Cases per week", f"Weeks start at {forecast.counter.state.now:%Y-%m-%d %H:%M %Z}. {legend}")

    history = forecast.history.iloc[:, -_HISTORY_WEEKS:]
    series = dict(list(table.groupby(SERIES_KEY, sort=False)))

    def render_chart(key: tuple[str, str], title: str) -> str:
        past = history.reindex([key], fill_value=0).iloc[0].to_numpy() if len(history) else np.zeros(0)
        return render_series_chart(escape(title), past, series[key])

    case_keys = [ARRIVALS, TOTAL_CLOSED, BACKLOG] if len(history) else [CLOSED]
    page.add_html(render_chart_grid([render_chart(key, _TITLES[key[0]]) for key in case_keys]))
    page.add_table("weeks", _build_week_table(table))
    for quantity in table["quantity"].unique():
        keys = [key for key in series if key[0] == quantity]
        is_shown = quantity.endswith("_events") or (quantity == EVENTS and not len(history))
        if is_shown and any(group for _, group in keys):
            note = f"These are the {_MAX_CHART_COUNT} busiest of {len(keys):,}." * (len(keys) > _MAX_CHART_COUNT)
            page.add_section(_get_title(quantity), note)
            page.add_html(render_chart_grid([render_chart(key, key[1] or "(none)") for key in keys[:_MAX_CHART_COUNT]]))
    return page


def print_forecast_scores(rows: pd.DataFrame) -> None:
    """Print the scores of `rows` from `replay_forecast`, if there are any."""
    if len(cells := _format_scores(compute_forecast_scores(rows))):
        print_table(list(cells), cells.to_numpy())


def add_forecast_scores(page: Page, rows: pd.DataFrame) -> None:
    if len(scores := compute_forecast_scores(rows)):
        page.add_section(
            "The weekly forecast",
            "The error is the sum of the absolute errors of `ppm forecast`, divided by the sum of the true counts. The "
            f"baseline repeats the mean of the last {BASELINE_WEEKS} weeks, or the backlog at the cutoff.",
        )
        page.add_table("forecast", scores.reset_index(names="quantity"), display=_format_scores(scores))


def _format_scores(scores: pd.DataFrame) -> pd.DataFrame:
    cells = scores.map("{:.0%}".format, "ignore").fillna("").rename(_get_title).reset_index()
    return cells.set_axis(["Weekly forecast", "Error", f"Mean of {BASELINE_WEEKS} weeks", "Coverage"], axis=1)


def _get_title(quantity: str) -> str:
    return _TITLES.get(quantity) or f"Events by {quantity.removesuffix('_events')}"


def _get_forecast(plan: Forecast | Comparison) -> Forecast:
    return plan.changed.forecast if isinstance(plan, Comparison) else plan


def _describe_backlog(forecast: Forecast) -> str:
    return f"About {forecast.counter.state.open_probability.sum():,.0f} cases are open now."


def _build_week_table(table: pd.DataFrame) -> pd.DataFrame:
    """Return a row of text per week, with the counts of cases."""
    quantities = [ARRIVALS[0], TOTAL_CLOSED[0], BACKLOG[0]]
    columns = {"Week from": [f"{start:%Y-%m-%d}" for start in table["week_start"].unique()]}
    for quantity in quantities if table["quantity"].eq(BACKLOG[0]).any() else [CLOSED[0]]:
        rows = table[table["quantity"] == quantity].itertuples()
        columns[_TITLES[quantity]] = [f"{row.expected:,.0f} ({row.low:,} to {row.high:,})" for row in rows]
    return pd.DataFrame(columns)
