"""`ppm backtest` with deadlines, an SLA or alarm costs."""

import json
from datetime import timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import make_log, read_table
from service_desk import export_log, simulate_log
from sla_oracle import Oracle

import ppm_lightning
from ppm_lightning.evaluation.worklist import WorklistBacktest
from ppm_lightning.inference.alarms import AlarmCosts
from ppm_lightning.logs.demo import demo_log
from ppm_lightning.report.backtest import format_worklist_findings

START = pd.Timestamp("2024-01-01", tz="UTC")
SHORT_TRAINING = {"refit": False, "trainer": {"max_epochs": 2}}


def build_rows(probabilities, missed, due_days):
    deadlines = START + pd.to_timedelta(due_days, "D")
    columns = {"probability": probabilities, "missed": missed, "deadline": deadlines, "is_listed": True}
    return pd.DataFrame(columns).assign(moment=START, case_id=np.arange(len(missed)))


def test_counts_and_costs_of_a_small_worklist():
    rows = build_rows([0.9, 0.6, 0.3, 0.05, 0.01, 0.99, 0], [1, 1, 0, 1, 0, np.nan, 1], [5, 4, 1, 2, 3, 9, 1])
    rows.loc[6, "is_listed"] = False
    worklist = WorklistBacktest(rows, top=2, costs=AlarmCosts(10, 100))
    expected = {"cases": 5, "misses": 3, "top_misses": 2, "baseline/top_misses": 1, "alarms": 3}
    expected |= {"cost": 130, "cost_of_all": 50, "cost_of_none": 300, "unknown_cases": 1, "omitted_misses": 1}
    assert {name: worklist.metrics[name] for name in expected} == expected
    assert worklist.compute_cost_curve().set_index("threshold")["cost"][[0.02, 0.5, 0.7]].tolist() == [40, 120, 210]
    assert worklist.compute_gain_curves()["baseline"].tolist() == [0, 0, 1, 1, 2, 3]
    findings = " ".join(format_worklist_findings(worklist))
    assert "Of the top 2, 2 ± 1 breached; sorting by due date finds 1 ± " in findings
    assert "too close to tell" in findings and "wrongly taken as finished: 1 case, of which 1 breached" in findings
    assert [WorklistBacktest(rows, top).metrics["top_cases"] for top in (None, 50)] == [3, 5]


def test_margins_match_the_spread_over_new_worklists():
    rng, metrics = np.random.default_rng(0), []
    for _ in range(80):
        probabilities = rng.beta(1, 3, 200)
        rows = build_rows(probabilities, 1.0 * (rng.random(200) < probabilities), rng.random(200))
        metrics.append(WorklistBacktest(rows).metrics)
    table = pd.DataFrame(metrics)
    gains = table["top_misses"] - table["baseline/top_misses"]
    assert table["top_misses/margin"].mean() == pytest.approx(1.96 * table["top_misses"].std(), rel=0.2)
    assert table["margin/top_misses"].mean() == pytest.approx(1.96 * gains.std(), rel=0.2)


@pytest.mark.slow
def test_the_command_scores_an_sla_by_group(ppm):
    log = export_log(simulate_log(5), pd.Timestamp("2024-03-29")).assign(team=lambda log: "<" + log["team"] + ">")
    log.to_csv("desk.csv", index=False)
    sla = "{until: Resolve, within: 2d, working_hours: Mon-Fri 9-17, pause_after: Request info}"
    options = ["--group_by=team", "--alarm_cost=10", "--miss_cost=200", "--top=5", "--moments=2", "--output=out"]
    options += ["--data.end_activities=Close", "--refit=false", "--trainer.max_epochs=2"]
    stdout = ppm("backtest", "--data.path=desk.csv", f"--sla={sla}", *options)
    rows, metrics = read_table("out/worklists.csv"), json.loads(Path("out/metrics.json").read_text())
    oracle = Oracle(lambda time: time.weekday() < 5 and 9 <= time.hour < 17, "UTC", ("Resolve",), ("Request info",))
    log["timestamp"] = log["timestamp"].dt.tz_localize("UTC")

    def evaluate_case(case, now):
        pairs = case.loc[case["timestamp"] <= now, ["activity", "timestamp"]].itertuples(index=False)
        return oracle.evaluate_case(pairs, timedelta(hours=16), now, is_open=True)[1:3]

    top_misses = baseline_misses = 0
    for cutoff, listed in rows.groupby(pd.to_datetime(rows["moment"])):
        times = log.groupby("case_id")["timestamp"].transform
        expected = {
            case_id: evaluate_case(case, log["timestamp"].max())[1]
            for case_id, case in log[(times("min") <= cutoff) & (times("max") > cutoff - timedelta(30))].groupby(
                "case_id"
            )
            if evaluate_case(case, cutoff) in [("running", False), ("paused", False)]
        }
        assert dict(zip(listed["case_id"], listed["missed"], strict=True)) == expected
        top_misses += listed.nlargest(5, "probability")["missed"].sum()
        baseline_misses += listed.sort_values("deadline", kind="stable").head(5)["missed"].sum()
    assert (metrics["worklist/top_misses"], metrics["worklist/baseline/top_misses"]) == (top_misses, baseline_misses)
    assert metrics["worklist/cost"] == np.where(rows["probability"] > 0.05, 10, 200 * rows["missed"]).sum()
    assert metrics["group/<network>/worklist/cases"] == (rows["group"] == "<network>").sum() > 0
    page = Path("out/report.html").read_text(encoding="utf-8")
    for text in (stdout, page):
        assert f"Of the top 5 at each (10 in all), {top_misses:.0f} ± " in text and "above 5% (in use)" in text
    assert "&lt;network&gt;" in page and "<network>" not in page


@pytest.mark.slow
def test_a_deadline_beyond_the_log_is_not_scored():
    log = make_log({n: [("a", n), ("b", n + 1), ("z", n + (6 if n % 2 else 12))] for n in range(100)})
    log["days"] = np.where(log["case_id"] % 3, 10, 1000)
    result = ppm_lightning.backtest(log, deadline="days", moments=1, data={"end_activities": "z"}, **SHORT_TRAINING)
    rows = result.worklist.rows
    numbers = rows["case_id"].astype(int)
    assert rows["missed"].tolist() == pytest.approx(np.where(numbers % 3, numbers % 2 == 0, np.nan), nan_ok=True)
    assert len(rows) > 6 and (rows["deadline"] >= rows["moment"]).all()


@pytest.mark.slow
def test_alarms_on_the_outcome():
    log, data = demo_log(300), {"outcome": {"contains": "Reject claim"}}
    result = ppm_lightning.backtest(log, alarm_cost=1, miss_cost=4, moments=1, data=data, **SHORT_TRAINING)
    rows, rejections = result.worklist.cases, log[log["activity"] == "Reject claim"].set_index("case_id")["timestamp"]
    assert rows["missed"].tolist() == rows["case_id"].isin(rejections.index).tolist() and rows["missed"].any()
    assert (rejections.reindex(rows["case_id"]).dropna().dt.tz_localize("UTC") > rows["moment"].iloc[0]).all()
    assert result.metrics["worklist/cost_of_none"] == 4 * rows["missed"].sum()
    assert "had the positive outcome; sorting by age" in format_worklist_findings(result.worklist)[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--deadline=due"], "takes the days that a case may last"),
        (["--deadline=14", "--sla={within: 14d}"], "either --sla or --deadline"),
        (["--deadline=14", "--top=0"], "at least 1"),
        (["--group_by=team"], "--group_by names 'team'"),
        (["--alarm_cost=1", "--miss_cost=5"], "--alarm_cost needs --sla"),
        (["--calendar=Holland"], "ISO code"),
    ],
)
def test_invalid_options_are_rejected_before_training(ppm, claims, options, message):
    result = ppm.attempt("backtest", f"--data.path={claims}", *options)
    assert result.code and message in result.err and "Training" not in result.out
