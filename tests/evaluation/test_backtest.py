"""`ppm backtest`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import make_log, read_table
from scipy import stats

import ppm_lightning
from ppm_lightning.data import EventLogDataModule
from ppm_lightning.errors import UserError
from ppm_lightning.evaluation.backtest import Backtest
from ppm_lightning.logs.demo import demo_log
from ppm_lightning.report.backtest import format_findings

DAY = pd.Timedelta(days=1)
SHORT_TRAINING = {"trainer": {"max_epochs": 3}}


@pytest.mark.slow
def test_the_command_scores_the_cases_that_were_open(ppm):
    log = demo_log(400).assign(timestamp=lambda log: log["timestamp"].dt.tz_localize("UTC"))
    log.to_csv("<log>.csv", index=False)
    stdout = ppm("backtest", "--data.path=<log>.csv", "--output=out", "--moments=2", "--trainer.max_epochs=8")
    rows, metrics = read_table("out/backtest.csv"), json.loads(Path("out/metrics.json").read_text())
    spans = log.groupby("case_id")["timestamp"].agg(["min", "max"])
    for cutoff, cases in rows.groupby("moment"):
        now = pd.Timestamp(cutoff)
        expected = (spans["max"][(spans["min"] <= now) & (spans["max"] > now)] - now) / DAY
        assert dict(zip(cases["case_id"], cases["true_days_left"], strict=True)) == pytest.approx(expected.to_dict())
    assert rows["moment"].nunique() == 2 and metrics["open_cases"] == len(rows)
    assert metrics["days_left/mae_days"] == pytest.approx((rows["days_left"] - rows["true_days_left"]).abs().mean())
    ends = pd.to_datetime(rows["moment"]) + rows["true_days_left"] * DAY
    assert rows["was_late"].tolist() == (ends > pd.to_datetime(rows["deadline"])).tolist()
    assert metrics["status/open_cases_found"] > 0.95
    is_covered = rows["true_days_left"].between(rows["days_left_low"], rows["days_left_high"].fillna(np.inf))
    assert metrics["days_left/interval_coverage"] == pytest.approx(is_covered.mean())
    assert f"covered {is_covered.mean():.0%} ± {metrics['days_left/interval_coverage/margin']:.0%} (aim: 80%)" in stdout
    page = Path("out/report.html").read_text(encoding="utf-8")
    assert "baseline" in stdout and page.count("<img") == 1 and "<log>" not in page
    assert not Path("lightning_logs").exists()


@pytest.mark.slow
def test_events_after_a_cutoff_change_no_prediction():
    log = demo_log(150)
    now = log["timestamp"].quantile(0.6, interpolation="lower")
    is_later = log["timestamp"] > now
    changed = log.assign(
        timestamp=log["timestamp"] + is_later.astype(int) * DAY, resource=log["resource"].mask(is_later, "unseen")
    )
    first, second = (ppm_lightning.backtest(each, moments=1, **SHORT_TRAINING).cases for each in (log, changed))
    columns = ["case_id", "days_left", "days_left_high", "next_activity", "open_probability", "baseline_days_left"]
    pd.testing.assert_frame_equal(first[columns], second[columns])
    assert (second["true_days_left"] - first["true_days_left"]).tolist() == pytest.approx([1] * len(first))


def test_ends_beyond_the_log_count_up_to_its_end_and_a_status_column_is_reset():
    cases = {n: [("a", n), ("b", n + 1), *([("z", n + 6)] if n % 10 else [])] for n in range(100)}
    log = make_log(cases).assign(status=lambda log: np.where(log["case_id"] % 10, "closed", "open"))
    data = {"finished": {"attribute": "status", "equals": "closed"}}
    result = ppm_lightning.backtest(log, moments=1, output="out", data=data, **SHORT_TRAINING)
    rows = result.cases
    assert rows["end_is_known"].tolist() == (rows["case_id"].astype(int) % 10 > 0).tolist()
    assert rows["true_days_left"][~rows["end_is_known"]].eq(rows["horizon_days"][0]).all()
    assert result.metrics["status/open_cases_found"] == 1 and result.metrics["ends_beyond_the_log"] >= 6
    assert json.loads(Path("out/metrics.json").read_text()) == result.metrics


@pytest.mark.parametrize(
    ("option", "message"), [("--moments=0", "at least 1"), ("--model.tasks=[next_time]", "needs remaining_time")]
)
def test_a_backtest_with_invalid_options_is_rejected(ppm, claims, option, message):
    assert message in ppm.run_and_expect_error("backtest", f"--data.path={claims}", option)


@pytest.mark.slow
def test_80_percent_intervals_cover_80_percent_of_many_independent_cases():
    rng = np.random.default_rng(0)
    times = np.c_[np.sort(rng.uniform(0, 100, 3000)), rng.gamma(4, 1, (3000, 2))].cumsum(1)
    log = make_log({index: list(zip("abz", row, strict=True)) for index, row in enumerate(times)})
    result = ppm_lightning.backtest(log, moments=2, data={"end_activities": ["z"]})
    assert result.metrics["open_cases"] > 400  # The binomial standard deviation is then below 0.02.
    assert result.metrics["days_left/interval_coverage"] == pytest.approx(0.8, abs=0.05)
    assert result.coverage_verdict == "calibrated"


def build_backtest(case_count, coverage, miss_high=2.0):
    """Return a backtest whose cases all have 3 days left. Beyond `coverage`, their upper bound is `miss_high`."""
    indexes = np.arange(case_count)
    columns = {"true_days_left": 3.0, "horizon_days": 9.0, "days_left_low": 0.0, "baseline_days_left": 8.0}
    columns |= {"days_left": 1 + indexes / case_count, "end_is_known": True, "true_next_activity": None}
    columns |= {"days_left_high": np.where(indexes < coverage * case_count, 4.0, miss_high)}
    columns |= {"case_id": indexes, "status": "open", "late_probability": 0.5, "was_late": True}
    return Backtest(pd.DataFrame(columns), pd.DataFrame({"finished_called_open": [0], "expected_open": 0}), 0.8)


@pytest.mark.parametrize(
    ("case_count", "coverage", "expected"),
    [
        (100, 0.4, "too narrow"),
        (5000, 0.78, "agrees with the aim"),
        (40, 0.7, "agrees with the aim"),
        (400, 0.7, "too narrow"),
        (100, 0.98, "wider than they need"),
        (10, 0.4, "too few cases"),
    ],
)
def test_the_coverage_gets_a_verdict(case_count, coverage, expected):
    assert expected in format_findings(build_backtest(case_count, coverage))[1]


def test_an_empty_upper_bound_is_infinite():
    assert build_backtest(100, 0.4, miss_high=np.nan).metrics["days_left/interval_coverage"] == 1


def test_margins_match_the_t_interval_and_count_a_repeated_case_once():
    result = build_backtest(50, 0.8)
    low, high = stats.ttest_1samp(3 - result.cases["days_left"], 0).confidence_interval(0.95)
    result.cases = pd.concat([result.cases] * 3, ignore_index=True)
    for name in ("days_left/mae_days/margin", "margin/days_left/mae_days"):
        assert result.metrics[name] == pytest.approx((high - low) / 2)


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"end_activities": ["z", "late end"]}, "the model was given that"), ({"split_column": "part"}, "temporal split")],
)
def test_options_that_fit_only_the_whole_log_are_replaced_in_an_early_export(options, expected):
    log = make_log({n: [("a", n), ("b", n + 1), ("z" if n < 90 else "late end", n + 6)] for n in range(100)})
    log["part"] = np.select([log["case_id"] < 70, log["case_id"] < 85], ["train", "validation"], "test")
    result = ppm_lightning.backtest(log, moments=1, data=options, refit=False, trainer={"max_epochs": 1})
    assert result.metrics["open_cases"] == 6 and expected in format_findings(result)[-1]


def test_an_export_with_ambiguous_ends_is_replayed():
    rng = np.random.default_rng(0)
    times = np.c_[np.sort(rng.uniform(0, 40, 200)), rng.uniform(0, 1, 200), rng.uniform(20, 30, 200)].cumsum(1)
    log = make_log({index: list(zip("abz", row, strict=True)) for index, row in enumerate(times)})
    result = ppm_lightning.backtest(log, moments=1, refit=False, trainer={"max_epochs": 1})
    with pytest.raises(UserError, match="Cannot tell which cases are finished"):
        _ = EventLogDataModule(log[log["timestamp"] <= result.moments["moment"][0]]).statuses
    assert result.metrics["open_cases"] > 100 and "the model was given that" in result.notes[0]
