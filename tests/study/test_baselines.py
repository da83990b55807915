"""A study's baselines, and its intervals from resampling cases."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from helpers import make_log, read_table, write_file
from manual import read_example
from scipy import stats

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def directory(ppm, tmp_path_factory):
    """A study of a log in which only an attribute says what follows "a", and how soon."""
    directory, rng = tmp_path_factory.mktemp("study"), np.random.default_rng(0)
    is_large = pd.Series(rng.random(600) < 0.5)
    waits = 1 + 4 * is_large + rng.uniform(-0.5, 0.5, 600)
    log = make_log(
        {n: [("a", n), ("bc"[int(is_large[n])], n + wait), ("z", n + wait + 1)] for n, wait in waits.items()}
    )
    log["size"] = log["case_id"].map(is_large.map({True: "large", False: "small"}))
    log.to_csv(directory / "log.csv", index=False)
    study = {
        "data": [{"path": "log.csv", "attributes": ["size"], "end_activities": "all", "outcome": {"contains": "c"}}],
        "tasks": [["next_activity", "remaining_time"], ["outcome"]],
        "baselines": ["counting", "boosting"],
        "trainer": {"max_epochs": 1},
    }
    ppm("study", write_file(directory / "study.yaml", json.dumps(study)), "--output", directory)
    ppm("report", directory)
    return directory


def test_counting_has_the_scores_that_ppm_test_gives_it(directory):
    trials = read_table(directory / "trials.csv")
    for score in ("next_activity/accuracy", "remaining_time/mae_days", "outcome/roc_auc"):
        (actual,) = trials.loc[trials["backbone"] == "counting", f"test/{score}"].dropna()
        assert actual == pytest.approx(trials[f"test/baseline/{score}"].dropna().iloc[0])


def test_boosting_sees_the_attributes(directory):
    scores = read_table(directory / "results.csv").query("backbone == 'boosting'").max(numeric_only=True)
    assert scores["test/next_activity/accuracy"] == scores["test/outcome/roc_auc"] == 1
    # Only the noise remains: 0.25 days on average, on one of each case's two prefixes.
    assert scores["test/remaining_time/mae_days"] == pytest.approx(0.125, abs=0.04)

    against = read_table(directory / "tables" / "against_baselines.csv").set_index("Task")
    assert against["Rival"].eq("boosting").all()
    assert against["Better"].to_dict() == {
        "next activity": "baseline",
        "outcome": "no interval",
        "remaining time": "baseline",
    }
    columns = list(read_table(directory / "tables" / "paper_remaining_time.csv"))
    assert columns[:5] == ["Log", "boosting", "counting", "Single-task", "EW"]


def test_the_interval_of_delta_m_agrees_with_scipys_bootstrap_over_cases(ppm, directory):
    results = read_table(directory / "results.csv").query("backbone == 'SmallLSTM' and tasks != 'outcome'")
    cases = {}
    for tasks, checkpoint in zip(results["tasks"], results["checkpoint"], strict=True):
        ppm("test", "--ckpt_path", checkpoint)
        rows = read_table(Path(checkpoint).parents[1] / "test_predictions.csv")
        if "next_activity" in tasks:
            cases[tasks, "hits"] = (rows["next_activity"] == rows["true_next_activity"]).groupby(rows["case_id"]).sum()
        if "remaining_time" in tasks:
            errors = (rows["remaining_time_days"] - rows["true_remaining_time_days"]).abs()
            cases[tasks, "errors"] = errors.groupby(rows["case_id"]).sum()

    def compute_delta_m(single_hits, hits, errors, single_errors, axis=-1):
        return 50 * (errors.sum(axis) / single_errors.sum(axis) - hits.sum(axis) / single_hits.sum(axis))

    samples = [each.to_numpy() for each in cases.values()]
    low, high = stats.bootstrap(samples, compute_delta_m, paired=True, method="percentile", rng=0).confidence_interval
    (multi,) = results.dropna(subset="delta_m").itertuples()
    assert multi.delta_m == pytest.approx(compute_delta_m(*samples), abs=0.01)
    assert (multi.ci_low, multi.ci_high) == pytest.approx((low, high), abs=0.15 * (high - low))

    def compute_error_change(errors, single_errors, axis=-1):
        return 100 * (errors.sum(axis) / single_errors.sum(axis) - 1)

    bootstrap = stats.bootstrap(samples[2:], compute_error_change, paired=True, method="percentile", rng=0)
    low, high = bootstrap.confidence_interval
    affinity = read_table(directory / "tables" / "task_affinity.csv").set_index("Task").loc["remaining time"]
    assert affinity["Change"] == pytest.approx(compute_error_change(*samples[2:]), abs=0.01)
    assert (affinity["ci_low"], affinity["ci_high"]) == pytest.approx((low, high), abs=0.15 * (high - low))


def test_the_manuals_lightgbm_baseline_and_affinity_study(ppm, claims, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    write_file("my_baseline.py", read_example("extending.md", "my_baseline.py"))
    study = yaml.safe_load(read_example("extending.md", "baselines.yaml"))
    study |= yaml.safe_load(read_example("studies.md", "affinity.yaml"))
    study |= {"data": [str(claims)], "seeds": [1], "trainer": {"max_epochs": 1}}
    ppm("study", write_file("study.yaml", json.dumps(study)), "--output=out")
    ppm("report", "out")
    scores = read_table("out/results.csv").groupby("backbone").max(numeric_only=True)
    lightgbm, counting = scores.loc["my_baseline.LightGBM"], scores.loc["counting"]
    assert lightgbm["test/next_activity/accuracy"] > counting["test/next_activity/accuracy"] - 0.05 > 0.6
    assert lightgbm["test/remaining_time/mae_days"] < 1.1 * counting["test/remaining_time/mae_days"]
    assert "my_baseline.LightGBM" in read_table("out/tables/paper_next_time.csv")
    assert read_table("out/tables/task_affinity.csv")["ci_low"].count() == 6


@pytest.mark.parametrize(
    ("name", "message"),
    [("collections.Counter", "or the import path of a class"), ("ppm_lightning.estimators.Baseline", "abstract")],
)
def test_an_invalid_baseline_is_rejected_before_any_trial(ppm, name, message):
    study = write_file("study.yaml", json.dumps({"data": ["Demo"], "baselines": [name]}))
    assert message in ppm.run_and_expect_error("study", study, "--dry-run")
