"""Keeping up with a process that changes: following the drift, and refitting."""

import numpy as np
import pytest
import torch
from helpers import load_run_checkpoint, make_log, read_table
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import ppm_lightning
from ppm_lightning.tasks.calibration import compute_censored_quantiles


def make_drifting_log(change_at, newer):
    """300 cases of the steps a, b and z, a day apart, which from `change_at` on go the `newer` way."""
    ways = [newer if n >= change_at else [("a", 0), ("b", 1), ("z", 2)] for n in range(300)]
    return make_log({n: [(step, 7 * n + days) for step, days in way] for n, way in enumerate(ways)})


@pytest.mark.slow
def test_times_follow_the_validation_cases_and_no_test_case():
    slower = [("a", 0), ("b", 1.5), ("z", 3)]
    for change_at, expected in ((192, 3), (240, 2)):
        options = {"data": {"batch_size": 64, "context": False}, "trainer": {"max_epochs": 12}, "refit": False}
        model = ppm_lightning.fit(make_drifting_log(change_at, slower), **options)
        assert model.predict(make_log({"new": [("a", 0)]}))["remaining_time_days"][0] == pytest.approx(
            expected, abs=0.25
        )


@given(seed=st.integers(0, 10**6))
def test_the_censored_median_is_that_of_kaplan_and_meier(seed):
    rng = np.random.default_rng(seed)
    values, weights, is_exact = rng.random(31), rng.integers(1, 4, 31), rng.random(31) < 0.8
    sample = stats.CensoredData.right_censored(np.repeat(values, weights), np.repeat(~is_exact, weights))
    survival = stats.ecdf(sample).sf
    actual = float(compute_censored_quantiles(*map(torch.tensor, (values, weights, is_exact, [0.5]))))
    assert survival.evaluate(actual - 1e-12) >= 0.5 - 1e-9
    assert survival.evaluate(actual) <= 0.5 + 1e-9 or actual == values.max()


@pytest.mark.slow
def test_a_refit_learns_the_newest_cases_and_is_what_predicts(ppm):
    make_drifting_log(240, [("c", 0), ("d", 1), ("z", 2)]).to_csv("log.csv", index=False)
    make_log({"new": [("c", 0)]}).to_csv("running.csv", index=False)
    run = ppm.fit(".", "--data.path=log.csv", "--data.batch_size=32", epochs=6)
    best = (run / "checkpoints" / "best.ckpt").read_bytes()
    assert "refit.ckpt" in ppm("fit", "--ckpt_path", run, "--refit")
    assert (run / "checkpoints" / "best.ckpt").read_bytes() == best
    assert len(load_run_checkpoint(run, "refit")["preprocessor"]["provenance"]["case_hashes"]) == 300

    assert "refit.ckpt" in ppm("predict", "--ckpt_path", run, "--data.path=running.csv")
    (row,) = read_table(run / "predictions.csv").itertuples()
    assert row.next_activity == "d" and row.remaining_time_days_low <= row.remaining_time_days_high
    assert "Scored 120 prefixes" in ppm("test", "--ckpt_path", run)
    for command in ("test", "validate"):
        assert "refitted on all" in ppm.run_and_expect_error(command, "--ckpt_path", run / "checkpoints" / "refit.ckpt")
