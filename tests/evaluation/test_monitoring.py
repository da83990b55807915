"""Monitoring on a newer log, and the margins of a test's scores."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import make_log, read_table
from scipy import stats

import ppm_lightning
from ppm_lightning.data import Preprocessor
from ppm_lightning.distributions import Histogram
from ppm_lightning.evaluation.monitoring import compute_monitoring
from ppm_lightning.evaluation.scoring import evaluate_module
from ppm_lightning.logs.demo import demo_log
from ppm_lightning.tasks import RemainingTime
from ppm_lightning.training.stored_run import StoredRun

NEWER_LOG = demo_log(700)  # Its first 250 cases are those of the training log.
STARTS = NEWER_LOG.groupby("case_id")["timestamp"].transform("first")
EXPORT_TIME = demo_log(250)["timestamp"].max()
COVERAGE = "test/monitoring/remaining_time/interval_coverage"


def delay_new_cases(log):
    """From six weeks after the export, new cases take three times as long."""
    times = log["timestamp"].mask(
        STARTS.gt(EXPORT_TIME + pd.Timedelta(weeks=6)), STARTS + 3 * (log["timestamp"] - STARTS)
    )
    return log.assign(timestamp=times)[times <= log["timestamp"].max()]


@pytest.mark.slow
def test_an_unchanged_process_needs_no_retraining(ppm, trained):
    NEWER_LOG.to_csv("newer.csv", index=False)
    assert "No need to retrain" in ppm("test", "--ckpt_path", trained, "--data.path=newer.csv")
    assert "No need to retrain" in ppm(
        "test", "--ckpt_path", trained / "checkpoints/best.ckpt", "--data.path=newer.csv"
    )
    directory = trained / "test_best_on_newer"
    weeks = read_table(directory / "monitoring.csv").query("measure == 'next_activity/accuracy'")
    first = pd.Timestamp(weeks["week_start"].iloc[0]).tz_localize(None)
    assert abs(first - EXPORT_TIME) < pd.Timedelta(days=1)

    events = NEWER_LOG.assign(prefix_length=NEWER_LOG.groupby("case_id").cumcount() + 1)
    rows = read_table(directory / "test_predictions.csv").merge(events)
    is_correct, is_later = rows["next_activity"] == rows["true_next_activity"], rows["timestamp"] > first
    by_week = is_correct[is_later].groupby((rows["timestamp"] - first).dt.days // 7).mean()
    assert weeks["achieved"].tolist() == pytest.approx(by_week.tolist())
    assert weeks["promised"].iloc[0] == pytest.approx(is_correct[~is_later].mean())


@pytest.mark.slow
def test_a_process_that_has_slowed_down_needs_retraining(ppm, trained):
    delay_new_cases(NEWER_LOG).to_csv("newer.csv", index=False)
    assert "Retrain: " in ppm("test", "--ckpt_path", trained, "--data.path=newer.csv")
    weeks = read_table(trained / "test_best_on_newer/monitoring.csv")
    slower = weeks.query("measure == 'remaining_time/interval_coverage'")["slower"]
    assert slower[:5].mean() < 0.25

    # The expected fractions come from the refit's own intervals, in weeks whose cases have all ended.
    ppm("test", "--ckpt_path", trained / "checkpoints/refit.ckpt", "--data.path=newer.csv", "--output=refit")
    log = delay_new_cases(NEWER_LOG)
    cases = log.groupby("case_id")
    events = log.assign(prefix_length=cases.cumcount() + 1, end=cases["timestamp"].transform("last"))
    rows = read_table("refit/test_predictions.csv").merge(events)
    first_week = pd.Timestamp(weeks["week_start"].iloc[0]).tz_localize(None)
    is_slower = (rows["end"] - rows["timestamp"]) / pd.Timedelta(days=1) > rows["remaining_time_days_high"]
    expected = is_slower.groupby((rows["timestamp"] - first_week).dt.days // 7).mean()
    assert slower.iloc[4:8].tolist() == pytest.approx(expected.loc[4:7].tolist())
    assert slower.iloc[7:13].mean() > slower.iloc[:5].mean() + 0.3


@pytest.mark.parametrize("name", ["best", "refit"])
def test_a_log_of_new_cases_alone_is_held_against_the_stated_interval(ppm, trained, name):
    delay_new_cases(NEWER_LOG).query("case_id > 'claim-0300'").to_csv("newer.csv", index=False)
    ppm("test", "--ckpt_path", trained / "checkpoints" / f"{name}.ckpt", "--data.path=newer.csv", "--interval=0.9")
    scores = json.loads((trained / f"test_{name}_on_newer" / "metrics.json").read_text())
    assert scores[f"{COVERAGE}/promised"] == pytest.approx(0.9) and scores["test/monitoring/retrain"] == 1


@pytest.mark.slow
def test_a_run_is_monitored_by_the_checkpoint_that_predicts(ppm, trained):
    checkpoint = torch.load(path := trained / "checkpoints/refit.ckpt", weights_only=True)
    for weights in checkpoint["state_dict"].values():
        weights.zero_()
    torch.save(checkpoint, path)
    NEWER_LOG.to_csv("newer.csv", index=False)
    stdout = ppm("test", "--ckpt_path", trained, "--data.path=newer.csv")
    assert "Retrain: " in stdout and "refit.ckpt" in stdout
    scores = ppm_lightning.load(trained).test("newer.csv")
    assert scores["test/next_activity/accuracy"] > 0.8 > 0.4 > scores["test/monitoring/next_activity/accuracy/recent"]


@pytest.mark.parametrize(
    ("slow_percent", "max_days", "expected_coverage", "expected_retrain"),
    [(22, 10, 0.78, 0), (40, 10, 0.6, 1), (40, torch.inf, 1, 0)],
)
def test_an_interval_is_held_to_its_nominal_coverage(slow_percent, max_days, expected_coverage, expected_retrain):
    def predict_distributions(timeline, rows):
        edges, cdf = torch.tensor([0.0, 1, 5, max_days]), torch.tensor([0, 0.1, 0.5, 1])
        return {"remaining_time": Histogram(edges.expand(len(rows), -1), cdf.expand(len(rows), -1))}

    # The 200 cases before the export are all covered. Each later week starts 100 cases at once.
    cases = {f"old-{n}": [("a", 0), ("z", 5)] for n in range(200)}
    for n in range(400):
        cases[f"new-{n}"] = [("a", start := 11 + n // 100 * 7), ("z", start + (20 if n % 100 < slow_percent else 5))]
    preprocessor = Preprocessor(end_activities=["z"]).fit(events := make_log(cases | {"last": [("z", 99)]}))
    estimator = SimpleNamespace(predict_distributions=predict_distributions)
    predictor = SimpleNamespace(preprocessor=preprocessor, estimator=estimator, tasks=[RemainingTime()])
    export_time = pd.Timestamp("2024-01-11", tz="UTC")
    scores = compute_monitoring(
        predictor, predictor, preprocessor.read(events), pd.Index(cases), export_time, 0.8
    ).scores
    assert scores["remaining_time/interval_coverage/promised"] == pytest.approx(0.8)
    assert scores["remaining_time/interval_coverage/recent"] == pytest.approx(expected_coverage)
    assert scores["retrain"] == expected_retrain


def test_a_few_days_are_too_few_to_tell(ppm, trained):
    NEWER_LOG[NEWER_LOG["timestamp"] < EXPORT_TIME + pd.Timedelta(days=1.5)].to_csv("newer.csv", index=False)
    assert "too early to tell" in ppm("test", "--ckpt_path", trained, "--data.path=newer.csv")


def test_a_margin_agrees_with_a_bootstrap_of_the_cases(_trained_once):
    stored = StoredRun.open(_trained_once / "checkpoints" / "best.ckpt")
    module = stored.load_module({})
    result = evaluate_module(module, stored.build_data_module({"data.path": NEWER_LOG}, {}), "test")
    rows = result.to_frame().dropna(subset="true_remaining_time_days")
    baseline_days = module.baseline.predict_distributions(result.dataset.timeline, rows.index.to_numpy())[
        "remaining_time"
    ].values.numpy()
    actual = rows["true_remaining_time_days"]
    gaps = ((rows["remaining_time_days"] - actual).abs() - (baseline_days - actual).abs()).groupby(rows["case_id"])
    low, high = stats.bootstrap(
        (gaps.sum(), gaps.size()),
        lambda sums, sizes, axis: sums.sum(axis) / sizes.sum(axis),
        paired=True,
        n_resamples=1000,
        method="percentile",
        rng=np.random.default_rng(0),
    ).confidence_interval
    assert result.scores["test/margin/remaining_time/mae_days"] == pytest.approx((high - low) / 2, rel=0.4)


@pytest.mark.slow
def test_the_report_counts_no_gap_within_its_margin_as_a_win(ppm, trained):
    ppm("test", "--ckpt_path", trained)
    scores = json.loads((trained / "metrics.json").read_text())
    for task, gap in (("next_time", 0.5), ("remaining_time", 0.016)):
        scores[f"test/baseline/{task}/mae_days"] = scores[f"test/{task}/mae_days"] + gap
    (trained / "metrics.json").write_text(json.dumps(scores))
    ppm("report", trained)
    better = read_table(trained / "tables" / "scores.csv").set_index("Task")["Better"]
    assert (better["next time"], better["remaining time"]) == ("model", "too close to tell")
    assert f"in {(better == 'model').sum()} of 4 scores" in (trained / "report.html").read_text(encoding="utf-8")
