"""Forecasts and simulations keep their invariants on small and irregular logs."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ppm_lightning
from ppm_lightning.logs.demo import demo_log

LOG = demo_log(120, seed=2)
CHANGES = {
    "none": lambda log: log,
    "dates only": lambda log: log.assign(timestamp=log["timestamp"].dt.normalize()),
    "no resources": lambda log: log.assign(resource=""),
    "a new activity": lambda log: log.replace("Write report", "Draft report"),
    "one day": lambda log: log.assign(
        timestamp=log["timestamp"].min() + (log["timestamp"] - log["timestamp"].min()) / 99
    ),
    "a mistyped year": lambda log: log.assign(
        timestamp=log["timestamp"].mask(log.index == 3, pd.Timestamp("2081-01-01"))
    ),
    "a dormant year": lambda log: log.assign(
        timestamp=log["timestamp"].mask(log["case_id"] < "claim-0050", log["timestamp"] - pd.Timedelta(weeks=70))
    ),
}


@pytest.fixture(scope="module")
def model(_trained_once):
    return ppm_lightning.load(_trained_once)


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
@settings(max_examples=2)
@given(case_count=st.integers(40, 120), weeks=st.integers(1, 9), calendar=st.sampled_from([None, "NL"]))
def test_invariants(model, change, case_count, weeks, calendar):
    log = CHANGES[change](LOG[LOG["case_id"].isin(LOG["case_id"].unique()[:case_count])])
    options = {"weeks": weeks, "calendar": calendar, "end_activities": ["Close claim"]}
    table = model.forecast(log, scenario={"arrival_factor": 2}, **options)
    assert not table.duplicated(["week_start", "quantity", "group"]).any() and table["week_start"].nunique() == weeks
    counts = table.dropna(subset="low")
    assert np.isfinite(counts["expected"]).all() and (counts[["expected", "low"]] >= 0).all(axis=None)
    assert (counts["low"] <= counts["high"]).all()
    arrivals = table[table["quantity"] == "arrivals"]
    assert arrivals["expected"].tolist() == pytest.approx(2 * arrivals["expected_unchanged"].to_numpy(), abs=0.01)

    events, now = model.simulate(log, **options), table["week_start"].min()
    pd.testing.assert_frame_equal(events, model.simulate(log, **options))
    assert events["timestamp"].between(now, now + pd.Timedelta(weeks=weeks)).all()
    assert events.groupby("case_id")["timestamp"].is_monotonic_increasing.all()
    assert events["resource"].isin(log["resource"]).all()
