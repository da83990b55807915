"""Scoring the weekly forecast at a backtest's cutoffs, beside the mean of the last weeks."""

from dataclasses import replace

import numpy as np
import pandas as pd

from ppm_lightning.data import Timeline
from ppm_lightning.inference import Predictor
from ppm_lightning.inference.planning.counts import BACKLOG, SERIES_KEY, Counter
from ppm_lightning.inference.planning.forecast import compute_forecast, to_rows
from ppm_lightning.inference.planning.intervals import select_frequent
from ppm_lightning.logs import EventLog

FORECASTS = "forecasts.csv"
HORIZON_WEEKS = BASELINE_WEEKS = 4


def replay_forecast(
    predictor: Predictor, export: EventLog, log: EventLog, is_finished: pd.Series, interval: float, calendar: str | None
) -> pd.DataFrame:
    """Return the forecast's totals from `export`, with the `actual` counts in `log` and the `baseline`.

    There are no rows if `log` ends within a week of `export`. The backlog's baseline is its value at the cutoff.
    """
    state = predictor.read_state(export, calendar=calendar)
    weeks = min(HORIZON_WEEKS, (log.now - state.now) // pd.Timedelta(weeks=1))
    if weeks < 1 or not state.is_complete:
        return pd.DataFrame()
    forecast = compute_forecast(state, weeks, interval)
    timeline = Timeline.from_events(log.events, log.now)
    timeline = timeline.update(open_probability=1.0 - is_finished[timeline.case_id].to_numpy())
    actual = Counter(replace(state, log=log, timeline=timeline)).count_observed(range(weeks))
    means = forecast.history.iloc[:, -BASELINE_WEEKS:].mean(axis=1)
    means[BACKLOG] = forecast.history.loc[BACKLOG].iloc[-1]
    actual, baseline = actual.align(pd.DataFrame(dict.fromkeys(range(weeks), means)), fill_value=0)

    table = forecast.to_table()
    table = table[table["quantity"].isin(actual.index.unique("quantity"))]
    rows = table.merge(to_rows(state, actual=actual, baseline=baseline), "outer", ["week_start", *SERIES_KEY]).fillna(0)
    rows.insert(0, "moment", state.now)
    return rows


def compute_forecast_scores(rows: pd.DataFrame) -> pd.DataFrame:
    """Return by quantity the `wape` and `baseline_wape`, and the intervals' `coverage` of the frequent series.

    WAPE is the sum of the absolute errors divided by the sum of the actual counts.
    """
    scores = {}
    for quantity, group in rows.groupby("quantity") if len(rows) else ():
        errors = group[["expected", "baseline"]].sub(group["actual"], axis=0).abs().sum()
        frequent, total = select_frequent(group), group["actual"].sum() or np.nan
        scores[quantity] = [*errors / total, frequent["actual"].between(frequent["low"], frequent["high"]).mean()]
    return pd.DataFrame.from_dict(scores, "index", columns=["wape", "baseline_wape", "coverage"]).dropna(subset="wape")


def compute_forecast_metrics(rows: pd.DataFrame) -> dict[str, float]:
    """Return the scores under their names in metrics.json."""
    names = {
        "wape": "forecast/{}/wape",
        "baseline_wape": "baseline/forecast/{}/wape",
        "coverage": "forecast/{}/coverage",
    }
    scores = compute_forecast_scores(rows).stack().dropna()
    return {names[score].format(quantity): float(value) for (quantity, score), value in scores.items()}
