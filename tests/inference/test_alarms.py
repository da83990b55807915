"""Alarms from costs, and the columns that are copied from the log."""

import pandas as pd
import pytest
from helpers import read_table
from hypothesis import given
from hypothesis import strategies as st

import ppm_lightning
from ppm_lightning.errors import UserError
from ppm_lightning.inference.alarms import AlarmCosts


@given(st.lists(st.integers(0, 64), min_size=1), st.integers(1, 50), st.integers(51, 500))
def test_each_alarm_minimizes_its_expected_cost(numerators, alarm_cost, miss_cost):
    table = pd.DataFrame({"late_probability": pd.Series(numerators) / 64, "status": "open", "overdue": False})
    alarms = AlarmCosts(alarm_cost, miss_cost).compute_alarms(table)
    for alarm, probability in zip(alarms, table["late_probability"], strict=True):
        costs = {True: alarm_cost, False: probability * miss_cost}
        assert costs[alarm] == min(costs.values())


def test_a_settled_or_finished_case_has_no_alarm_for_its_outcome():
    table = pd.DataFrame(
        {
            "status": ["open", "open", "open", "finished", "open"],
            "outcome_probability": [0.3, 0.2, 1, 0.9, None],
            "outcome_decided": [False, False, True, False, None],
        }
    )
    assert AlarmCosts(1, 4).compute_alarms(table).tolist() == [True, False, False, False, False]


def test_predict_sets_alarms_for_the_cases_that_can_still_be_saved(ppm, trained):
    output = ppm("predict", f"--ckpt_path={trained}", "--deadline=9", "--alarm_cost=40", "--miss_cost=200")
    cases = read_table(trained / "predictions.csv")
    expected = cases.eval("status == 'open' and not overdue and late_probability > 0.2")
    assert cases["alarm"].tolist() == expected.tolist() and 0 < expected.sum() < (cases["status"] == "open").sum()
    assert f"Alarms: {expected.sum()}." in output and "above a risk of 20%" in output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--deadline=9", "--miss_cost=5"], "--alarm_cost and --miss_cost must be set together"),
        (["--deadline=9", "--alarm_cost=200", "--miss_cost=10"], "below --miss_cost; got 200 and 10"),
        (["--deadline=9", "--alarm_cost=.nan", "--miss_cost=10"], "above 0"),
        (["--alarm_cost=1", "--miss_cost=10"], "needs --sla, --deadline or"),
        (["--keep_columns=[team]"], "--keep_columns names 'team', which the log does not have"),
        (["--append", "--output=list.html"], "--append needs a .csv or .parquet file"),
    ],
)
def test_invalid_options_name_the_fix(ppm, trained, options, message):
    assert message in ppm.run_and_expect_error("predict", f"--ckpt_path={trained}", *options)


def test_kept_columns_have_the_latest_value_up_to_as_of(trained, claims):
    events = pd.read_csv(claims).rename(columns={"resource": "Assignee"})
    events["Team"] = (events.index % 7).astype(str).where(events.index % 3 == 0)
    events["deadline"] = "007"
    predictor, as_of = ppm_lightning.load(trained).predictor, "2024-02-15 00:00"
    predictor = predictor.with_options(resource_column="Assignee")
    table = predictor.predict(events, as_of=as_of, keep_columns=["team", "deadline", "assignee"])
    expected = events[events["timestamp"] <= as_of].groupby("case_id").last().loc[table["case_id"]]
    assert list(table)[:4] == ["case_id", "team", "deadline (original)", "assignee"] and "deadline" not in table
    assert table["team"].fillna("").tolist() == expected["Team"].fillna("").tolist()
    assert set(table["deadline (original)"]) == {"007"}
    assert table["last_resource"].tolist() == table["assignee"].tolist() == expected["Assignee"].tolist()
    with pytest.raises(UserError, match="'Team', 'deadline'"):
        predictor.predict(events, keep_columns="squad")
