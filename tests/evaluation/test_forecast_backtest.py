"""The backtest's check of the weekly forecast."""

import json
from pathlib import Path

import pandas as pd
import pytest
from helpers import read_table

from ppm_lightning.logs.demo import demo_log

WEEK = pd.Timedelta(weeks=1)


@pytest.mark.slow
def test_the_backtest_scores_the_forecast_against_the_log(ppm):
    log = demo_log(400).assign(timestamp=lambda log: log["timestamp"].dt.tz_localize("UTC"))
    log.to_csv("log.csv", index=False)
    stdout = ppm("backtest", "--data.path=log.csv", "--output=out", "--moments=1", "--trainer.max_epochs=3")
    rows, metrics = read_table("out/forecasts.csv"), json.loads(Path("out/metrics.json").read_text())
    spans = log.groupby("case_id")["timestamp"].agg(["min", "max"])

    def count_true(row, start):
        times = {"arrivals": spans["min"], "total_closed": spans["max"]}.get(row.quantity)
        if row.quantity == "backlog":
            return ((spans["min"] <= start + WEEK) & (spans["max"] > start + WEEK)).sum()
        if times is None:
            times = log["timestamp"][log["activity" if row.quantity == "total_events" else "resource"] == row.group]
        return times.between(start, start + WEEK, inclusive="right").sum()

    assert rows["week_start"].nunique() == 4 and rows["quantity"].nunique() == 5
    assert rows["actual"].tolist() == [count_true(row, pd.Timestamp(row.week_start)) for row in rows.itertuples()]
    events = rows[rows["quantity"] == "total_events"]
    for row in events.itertuples():
        assert row.baseline == sum(count_true(row, pd.Timestamp(row.moment) - age * WEEK) for age in range(1, 5)) / 4
    for prefix, column in (("", "expected"), ("baseline/", "baseline")):
        wape = (events[column] - events["actual"]).abs().sum() / events["actual"].sum()
        assert metrics[f"{prefix}forecast/total_events/wape"] == pytest.approx(wape, abs=1e-4)
    assert "Events by activity" in stdout and "The weekly forecast" in Path("out/report.html").read_text()
