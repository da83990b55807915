"""Probabilities and intervals on a simulated ticket desk with office hours, whose future is known."""

import contextlib

import pandas as pd
import pytest
from service_desk import CUTOFF, export_log, simulate_log

import ppm_lightning

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=[1, 2, 3])
def desk(request, tmp_path_factory):
    """A default model, its export, and the true team and end of each case that is open at the cutoff."""
    complete = simulate_log(request.param)
    export = export_log(complete)
    with contextlib.chdir(tmp_path_factory.mktemp("desk")):
        model = ppm_lightning.fit(export, data={"attributes": ["priority", "team"]})
    truth = complete.groupby("case_id").agg(team=("team", "first"), end=("timestamp", "max"))
    return model, export, truth[truth.index.isin(export["case_id"]) & (truth["end"] > CUTOFF)]


def predict_open_cases(desk, as_of=CUTOFF, **options):
    model, export, truth = desk
    return model.predict(export, as_of=as_of.isoformat(), **options).set_index("case_id").loc[truth.index]


def test_no_case_ends_over_the_weekend(desk):
    rows = predict_open_cases(desk, deadline=(CUTOFF + pd.Timedelta(hours=63)).isoformat())
    assert (rows["late_probability"] / rows["open_probability"].where(rows["status_uncertain"], 1)).min() >= 0.95
    ends = rows["expected_end"].dt
    assert ((ends.weekday < 5) & ends.hour.between(9, 16)).mean() > 0.97


def test_a_calendar_keeps_cases_from_ending_on_its_holiday(desk):
    monday_evening = (CUTOFF + pd.Timedelta(days=3)).isoformat()  # 20 May 2024 is Whit Monday.
    ordinary, holiday = (predict_open_cases(desk, deadline=monday_evening, calendar=code) for code in (None, "NL"))
    expected_closures = [(rows["open_probability"] - rows["late_probability"]).sum() for rows in (ordinary, holiday)]
    assert expected_closures[0] > 8 and expected_closures[1] < 0.15 * expected_closures[0]


def test_the_slow_teams_cases_end_within_their_upper_bounds(desk):
    rows, truth = predict_open_cases(desk), desk[2]
    is_slow, upper_days = truth["team"] == "vendor", rows["remaining_time_days_high"]
    is_later = truth["end"] > rows["last_event_time"].dt.tz_localize(None) + pd.to_timedelta(upper_days, "D")
    assert is_slow.sum() > 40 and is_later[is_slow].mean() <= 0.2
    # The log spans 138 days, so it cannot confirm the slow team's upper bounds.
    assert rows["days_left_high"][is_slow].isna().mean() > 0.8
    assert rows["days_left_high"][~is_slow].isna().mean() < 0.15
