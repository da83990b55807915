"""Predictions to act on, through the Python interface."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import read_table
from hypothesis import given
from hypothesis import strategies as st

import ppm_lightning
from ppm_lightning.errors import StaleExportWarning, UserError
from ppm_lightning.logs.demo import demo_log
from ppm_lightning.tasks.calibration import RatioQuantiles

DAY = pd.Timedelta(days=1)
LATER = demo_log(3000, seed=1).assign(case_id=lambda log: "new " + log["case_id"])
ENDS = LATER.groupby("case_id")["timestamp"].last().dt.tz_localize("UTC")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return ppm_lightning.fit(demo_log(), trainer={"default_root_dir": tmp_path_factory.mktemp("api")})


@pytest.fixture(scope="module")
def past_predictions(model):
    """For the cases that were open on several past days, with the end that they came to."""
    days = pd.date_range("2024-03-01 12:00", periods=12, freq="37D", tz="UTC")
    tables = [model.predict(LATER, as_of=day, deadline=day + 4 * DAY, only_open=True).assign(now=day) for day in days]
    return pd.concat(tables, ignore_index=True).join(ENDS.rename("end"), on="case_id")


@pytest.mark.slow
def test_python_and_the_command_agree(ppm, claims):
    model = ppm_lightning.fit(claims, model={"backbone": "CNN"}, mto="UW", trainer={"max_epochs": 2})
    run = ppm.fit(".", f"--data.path={claims}", "--model.backbone=CNN", "--mto=UW")
    ppm("test", "--ckpt_path", run)
    assert model.test() == json.loads((run / "metrics.json").read_text())
    ppm("predict", "--ckpt_path", run, "--as_of=2024-03-01", "--deadline=10", "--interval=0.5", "--output=out.parquet")
    actual = ppm_lightning.load(model.checkpoint).predict(
        pd.read_csv(claims), as_of="2024-03-01", deadline=10, interval=0.5
    )
    pd.testing.assert_frame_equal(actual, pd.read_parquet("out.parquet"))


def test_a_model_that_was_fitted_on_a_data_frame_knows_its_test_cases(model):
    assert model.test() == ppm_lightning.load(model.checkpoint).test(demo_log())


@pytest.mark.parametrize("interval", [0.5, 0.8])
@pytest.mark.slow
def test_a_refitted_models_intervals_cover_their_fraction_of_new_cases(model, interval):
    assert model.checkpoint.name == "refit.ckpt"
    scores = model.test(LATER, interval=interval)
    for task in ("next_time", "remaining_time"):
        assert scores[f"test/{task}/interval_coverage"] == pytest.approx(interval, abs=0.06)


def test_the_reported_coverage_is_that_of_the_written_intervals(ppm, trained):
    assert "80% intervals of next time cover" in ppm("test", "--ckpt_path", trained)
    rows, scores = (
        read_table(trained / "test_predictions.csv").dropna(),
        json.loads((trained / "metrics.json").read_text()),
    )
    low, high = rows["remaining_time_days_low"], rows["remaining_time_days_high"]
    assert rows["remaining_time_days"].between(low, high).all()
    covered = rows["true_remaining_time_days"].between(low, high).mean()
    assert scores["test/remaining_time/interval_coverage"] == pytest.approx(covered, abs=0.01)
    assert scores["test/remaining_time/interval_width_days"] == pytest.approx((high - low).mean(), rel=1e-4)


@given(seed=st.integers(0, 10**6), ties=st.floats(0, 0.6))
def test_coverage_holds_where_many_times_are_zero(seed, ties):
    rng = np.random.default_rng(seed)
    predicted = torch.tensor(rng.lognormal(0, 1, 8000)).float()
    true = predicted * torch.tensor(rng.exponential(1, 8000) * (rng.random(8000) > ties)).float()
    calibration = RatioQuantiles.fit(predicted[:4000], true[:4000], case_count=4000, offset=0.01)
    tail = calibration.find_tail_probability(0.8)
    low, high = map(calibration.to_distribution(predicted[4000:]).quantile, (tail, 1 - tail))
    covered = ((low <= true[4000:]) & (true[4000:] <= high)).float().mean().item()
    # Where the ties end between the two tail probabilities, equal tails can cover only 1 - ties, or 1 - 2 * ties.
    expected = max(0.8, 1 - (1 - ties) / np.e)  # The interval always reaches the prediction, a ratio of 1.
    assert covered == pytest.approx(expected, abs=0.08 if 0.1 < ties < 0.2 else 0.04)


def test_the_runners_up_are_other_activities_in_falling_order(model):
    rows = model.predict(LATER.head(300))
    names = ["next_activity", "next_activity_2", "next_activity_3"]
    probabilities = rows[[f"{name}_probability" for name in names]]
    assert (rows[names].nunique(axis=1) == 3).all()
    assert (probabilities.diff(axis=1).dropna(axis=1) <= 0).all(axis=None) and (
        probabilities.sum(axis=1) <= 1.0001
    ).all()


def test_as_of_ignores_later_events(model):
    cut = LATER[LATER["timestamp"] <= "2024-05-06"]
    pd.testing.assert_frame_equal(model.predict(LATER, as_of="2024-05-06"), model.predict(cut, as_of="2024-05-06"))


def test_an_expected_end_is_never_in_the_past_and_moves_with_the_wait(model):
    cut = LATER[LATER["timestamp"] <= "2024-05-06"]
    previous = model.predict(cut, only_open=True)
    for now in pd.to_datetime(["2024-05-06", "2024-05-07", "2024-06-01", "2030-01-01"], utc=True):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", StaleExportWarning)
            rows = model.predict(cut, as_of=now, only_open=True)
        assert ["stale" in str(warning.message) for warning in caught] == [True] * (now.month != 5)
        assert rows["case_id"].equals(previous["case_id"]) and len(rows) > 10
        assert (rows["expected_end"] >= now).all() and rows["expected_end"].mean() > previous["expected_end"].mean()
        assert (
            rows["remaining_time_days"].between(rows["remaining_time_days_low"], rows["remaining_time_days_high"]).all()
        )
        previous = rows


@pytest.mark.slow
def test_the_late_probability_is_calibrated(past_predictions):
    probability, is_late = (
        past_predictions["late_probability"],
        past_predictions["end"] > past_predictions["now"] + 4 * DAY,
    )
    for group in (probability < 0.5, probability >= 0.5):
        assert group.sum() > 50 and is_late[group].mean() == pytest.approx(probability[group].mean(), abs=0.15)
    assert probability.groupby(past_predictions["now"]).is_monotonic_decreasing.all()


def test_a_deadline_in_days_counts_from_the_start_and_finished_cases_are_facts(model):
    log = LATER[LATER["timestamp"] <= "2024-05-06"]
    rows = model.predict(log, deadline=6).set_index("case_id")
    times = log.groupby("case_id")["timestamp"]
    is_over = (times.last() - times.first() > 6 * DAY)[rows.index]
    assert (rows["late_probability"][is_over] == 1).all()
    assert (rows["late_probability"][~is_over & (rows["status"] == "finished")] == 0).all()
    assert rows["status"].is_monotonic_decreasing


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"as_of": "soon"}, "'soon' in the option `as_of`"),
        ({"as_of": "2001-01-01"}, "no event up to"),
        ({"deadline": "01/02/2024"}, "`deadline` could be day first"),
        ({"interval": 80}, "such as 0.8"),
        ({"time_zone": "UTC"}, "timezone"),
    ],
)
def test_an_invalid_option_is_rejected(model, options, message):
    with pytest.raises(UserError, match=message):
        model.predict(LATER.head(50), **options)
