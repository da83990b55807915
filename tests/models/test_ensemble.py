from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import load_run_checkpoint, load_weights, read_table
from manual import run_example

import ppm_lightning
from ppm_lightning.logs.demo import demo_log
from ppm_lightning.models import MMoE
from ppm_lightning.models.estimator import NetworkEstimator


def test_a_member_trains_as_it_would_alone(few_claims):
    options = {"model": {"input_dropout": 0.0}, "trainer": {"max_epochs": 1}, "refit": False, "optimizer": "SGD"}
    options |= {"optimizer.lr": 0.1, "data": {"batch_size": 64}}
    alone, ensemble = (
        ppm_lightning.fit(few_claims, ensemble_size=size, **options).predictor.network for size in (1, 3)
    )
    first, second, _ = ensemble.get_members()
    torch.testing.assert_close(first.state_dict(), alone.state_dict())
    assert not torch.allclose(second.join.weight, first.join.weight, atol=0.01)


@pytest.mark.parametrize("model_options", [{}, {"distributions": False, "backbone": "CNN", "sharing": MMoE(2)}])
def test_the_prediction_is_the_members_mean_and_decoding_agrees(few_claims, model_options):
    options = {"trainer": {"max_epochs": 1}, "data": {"context": False}, "refit": False}
    predictor = ppm_lightning.fit(few_claims, ensemble_size=2, model=model_options, **options).predictor
    timeline = predictor.preprocessor.transform(demo_log(70).groupby("case_id").head(3))
    rows, wait_days = timeline.last_rows, np.arange(timeline.case_count) % 2 * 0.5
    estimator, *members = (
        NetworkEstimator(network, predictor.preprocessor.encoder, predictor.tasks)
        for network in (predictor.network, *predictor.network.get_members())
    )
    actual, first, second = (each.predict_distributions(timeline, rows, wait_days) for each in (estimator, *members))
    expected = (first["next_activity"].probabilities + second["next_activity"].probabilities) / 2
    torch.testing.assert_close(actual["next_activity"].probabilities, expected)
    medians = [each["remaining_time"].quantile(0.5) for each in (actual, first, second)]
    if model_options:
        torch.testing.assert_close(medians[0], (medians[1] + medians[2]) / 2)
    else:  # A mixture's median lies between its components' medians.
        assert ((medians[0] - medians[1]) * (medians[0] - medians[2]) <= 1e-5).all()

    codes, gaps = np.ones(len(rows), int), np.full(len(rows), 0.25)
    longer = timeline.append(np.array(predictor.preprocessor.encoder.activities, object)[codes - 1], codes, gaps)
    decoded = estimator.start_decoding(timeline, rows).append(np.arange(len(rows)), codes, gaps)
    torch.testing.assert_close(
        decoded.predict_distributions(wait_days)["next_activity"].values,
        estimator.predict_distributions(longer, longer.last_rows, wait_days)["next_activity"].values,
        rtol=1e-3,
        atol=1e-3,
    )


@pytest.mark.slow
def test_the_manuals_ensemble_works_in_the_other_commands(ppm):
    run_example(ppm, "transfer.md", "ensemble.sh", "--trainer.max_epochs=1")
    run = Path("lightning_logs/version_0")
    assert "network.members.4.join.weight" in load_run_checkpoint(run, "refit")["state_dict"]
    assert "Scored" in ppm("test", "--ckpt_path", run)
    ppm("predict", "--ckpt_path", run, "--only_open", "--suffix", "--explain", "--deadline=10")
    assert read_table(run / "predictions.csv")["late_probability"].between(0, 1).all()
    assert "Wrote" in ppm("forecast", "--ckpt_path", run, "--weeks=1")


@pytest.mark.slow
def test_an_ensemble_resumes_exactly(ppm, few_claims):
    stopped, uninterrupted = (
        ppm.fit(".", f"--data.path={few_claims}", "--ensemble_size=2", "--mto=GradDrop", epochs=epochs)
        for epochs in (1, 2)
    )
    assert "cannot change" in ppm.run_and_expect_error("fit", "--ckpt_path", stopped, "--ensemble_size=3")
    ppm("fit", "--ckpt_path", stopped, "--trainer.max_epochs=2")
    assert torch.equal(load_weights(stopped), load_weights(uninterrupted))
    assert "--ensemble_size must be >= 1" in ppm.run_and_expect_error("fit", "--data=Demo", "--ensemble_size=0")
