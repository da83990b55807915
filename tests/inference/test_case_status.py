"""Uncertain and finished cases, and the status at an earlier time."""

import numpy as np
import pandas as pd
import pytest
from helpers import make_log
from service_desk import CUTOFF, export_log, simulate_log

import ppm_lightning
from ppm_lightning.data import Preprocessor

DAY = pd.Timedelta(days=1)
CORE_COLUMNS = ["case_id", "activity", "timestamp", "resource"]


def estimate_open_probabilities(log):
    timeline = Preprocessor().fit(log).transform(log)
    return pd.Series(timeline.open_probability[timeline.last_rows], timeline.case_id[timeline.last_rows])


@pytest.mark.parametrize("seed", [1, 2, 4])
def test_a_rare_long_wait_is_not_taken_for_an_end(seed):
    """With seed 1, no case has yet continued after "Wait for change"."""
    complete = simulate_log(seed)
    probabilities = estimate_open_probabilities(export_log(complete)[CORE_COLUMNS])
    is_open = (complete.groupby("case_id")["timestamp"].max() > CUTOFF)[probabilities.index]
    assert (probabilities[is_open] > 0.5).all() and (probabilities[~is_open] < 0.05).all()


def test_a_rare_end_is_finished_once_it_outlasts_every_wait():
    cases = {n: [("Open", n / 3), ("Cancel" if n % 200 == 0 else "Close", n / 3 + 2 + n % 5)] for n in range(900)}
    assert estimate_open_probabilities(make_log(cases)).max() < 0.05


@pytest.fixture(scope="module")
def offers_model():
    """A quarter of the offers are accepted, 20 to 40 days after they were sent. The others end silently."""
    rng = np.random.default_rng(0)
    cases = {n: [("Request", n / 4), ("Offer", n / 4 + 1)] for n in range(1600)}
    for n in range(0, 1600, 4):
        cases[n].append(("Accept", n / 4 + 1 + rng.uniform(20, 40)))
    log = make_log(cases)
    trainer = {"max_epochs": 2, "enable_checkpointing": False, "logger": False}
    return ppm_lightning.fit(log[log["timestamp"] <= "2025-02-01"], trainer=trainer, refit=False)


RUNNING = make_log(
    {
        "overdue": [("Request", 389), ("Offer", 390)],
        "due": [("Request", 398), ("Offer", 399)],
        "sure": [("Request", 400)],
        "expired": [("Request", 100), ("Offer", 101)],
        "ended late": [("Request", 100), ("Offer", 101), ("Accept", 130)],
    }
)


def test_an_uncertain_case_stays_listed_and_is_late_only_if_it_is_open(offers_model):
    rows = offers_model.predict(RUNNING, deadline=5, only_open=True).set_index("case_id")
    assert rows["status_uncertain"].to_dict() == {"overdue": True, "due": True, "sure": False}
    assert rows["overdue"].to_dict() == {"overdue": True, "due": False, "sure": False}
    assert rows["late_probability"]["overdue"] == pytest.approx(0.25, abs=0.03)
    if_open = offers_model.predict(RUNNING, deadline=5, end_activities="none").set_index("case_id")["late_probability"]
    assert rows["late_probability"]["due"] == pytest.approx(rows["open_probability"]["due"] * if_open["due"])


def test_an_uncertain_case_with_an_event_after_its_deadline_is_certainly_late(offers_model):
    assert offers_model.predict(RUNNING, deadline=0.5).set_index("case_id")["late_probability"]["due"] == 1


def test_a_finished_case_has_no_days_left_and_its_real_end(offers_model):
    rows = offers_model.predict(RUNNING, deadline=5).set_index("case_id").loc[["expired", "ended late"]]
    assert (rows[["days_left", "days_left_low", "days_left_high"]] == 0).all(axis=None)
    assert rows["expected_end"].tolist() == pd.to_datetime(["2024-04-11", "2024-05-10"], utc=True).tolist()
    assert rows["late_probability"].tolist() == [0, 1]
    assert (rows["remaining_time_days"] > (rows["as_of"] - rows["last_event_time"]) / DAY).all()


def test_as_of_does_not_use_todays_status(_trained_once, claims):
    log, as_of = pd.read_csv(claims, parse_dates=["timestamp"]), pd.Timestamp("2024-02-01")
    cases = log.groupby("case_id")["timestamp"].agg(["min", "max"])
    states = pd.Series("done", cases.index, name="state").mask(cases.index == "claim-0001", "open")
    options = {"finished": {"attribute": "state", "equals": "done"}, "case_table": states.reset_index()}
    rows = ppm_lightning.load(_trained_once).predict(log, as_of=as_of, only_open=True, **options)
    expected = {"claim-0001", *cases.index[(cases["min"] <= as_of) & (cases["max"] > as_of)]}
    assert set(rows["case_id"]) == expected and len(expected) > 10
