"""Files of format 1 open and give their stored results. Never regenerate the fixtures."""

import json
import shutil
from pathlib import Path

import optuna
import pandas as pd
import pytest
import yaml
from helpers import ROOT, assert_each_completed_once, load_run_checkpoint, read_table, write_file

import ppm_lightning
from ppm_lightning.inference import Predictor
from ppm_lightning.models import MultiTaskModule
from ppm_lightning.models.checkpoint import read_checkpoint


@pytest.fixture(autouse=True)
def _copy_fixtures(_use_empty_directory):
    shutil.copytree(ROOT / "tests" / "fixtures" / "format_1", ".", dirs_exist_ok=True)


@pytest.mark.parametrize("stored", ["run", "CNN.ckpt", "Transformer.ckpt"])
def test_a_checkpoint_gives_its_stored_predictions(ppm, stored):
    """Format 1 predicted at each case's last event, which equals a prediction for a log of that case alone."""
    expected = read_table(f"{Path(stored).stem}_predictions.csv").set_index("case_id").sort_index()
    ppm("predict", "--ckpt_path", stored, "--data.path=claims.csv", "--output=now.csv", "--only_open", "--deadline=9")
    actual = read_table("now.csv").set_index("case_id").sort_index()
    assert actual.index.equals(expected.index) and (actual["days_left"] >= 0).all()
    assert (actual["remaining_time_days"] >= expected["remaining_time_days"] - 0.05).all()

    model, cases = ppm_lightning.load(stored), pd.read_csv("claims.csv", dtype=str).groupby("case_id")
    single_case = pd.concat(model.predict(cases.get_group(case)) for case in expected.index).set_index("case_id")
    columns = [
        name for name in expected if name.endswith("_days") or name.startswith(("next_activity", "outcome_prob"))
    ]
    bounded = expected[columns].assign(next_time_days=expected[["next_time_days", "remaining_time_days"]].min(axis=1))
    pd.testing.assert_frame_equal(single_case[columns], bounded, rtol=1e-3, atol=0.02, check_dtype=False)


@pytest.mark.slow
def test_a_run_is_tested_reported_and_resumed(ppm):
    expected = json.loads(Path("run/metrics.json").read_text())
    Path("run/metrics.json").unlink()
    ppm("test", "--ckpt_path=run", "--data.path=claims.csv")
    actual = json.loads(Path("run/metrics.json").read_text())
    assert {name: actual[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    ppm("report", "run")
    ppm("fit", "--ckpt_path=run", "--data.path=claims.csv", "--trainer.max_epochs=4")
    losses = [loss for _, loss in json.loads(load_run_checkpoint("run")["history"])["val/loss"]]
    assert len(losses) == 4 and losses[3] < losses[0]


def test_a_runs_config_starts_a_new_run(ppm):
    run = ppm.fit(".", "--config=run/config.yaml", "--data.path=claims.csv")
    expected = read_checkpoint("run/checkpoints/best.ckpt")
    expected["hyper_parameters"]["backbone"]["init_args"] = {"width": 4}  # Stored as `units`.
    assert load_run_checkpoint(run)["hyper_parameters"]["rate_multipliers"] is False
    assert load_run_checkpoint(run)["hyper_parameters"].items() >= expected["hyper_parameters"].items()
    assert load_run_checkpoint(run)["state_dict"].keys() == expected["state_dict"].keys()


@pytest.mark.parametrize("stored", ["run/checkpoints/best.ckpt", "CNN.ckpt", "Transformer.ckpt"])
def test_load_from_checkpoint_opens_it(stored):
    actual = Predictor.from_module(MultiTaskModule.load_from_checkpoint(stored)).predict("claims.csv")
    pd.testing.assert_frame_equal(actual, ppm_lightning.load(stored).predict("claims.csv"))


def assert_reported_as_before(ppm, directory):
    expected = read_table(f"{directory}/results.csv")
    Path(directory, "results.csv").unlink()
    ppm("report", directory)
    pd.testing.assert_frame_equal(read_table(f"{directory}/results.csv")[list(expected)], expected)


def load_trials(directory, name):
    return optuna.load_study(study_name=name, storage=f"sqlite:///{directory}/study.db").trials


@pytest.mark.slow
def test_a_study_is_reported_and_extended(ppm):
    assert_reported_as_before(ppm, "study")
    extended = write_file(
        "study.yaml", yaml.safe_dump(yaml.safe_load(Path("study.yaml").read_text()) | {"mto": ["EW", "UW"]})
    )
    assert "3 are done already, and 1 will run" in ppm("study", extended, "--output=study")
    assert len(assert_each_completed_once(4, "study")) == 4
    trials = load_trials("study", "study/claims/next_activity+remaining_time")
    assert [trial.params["mto"] for trial in trials] == ["EW", "UW"]
    (added,) = Path("study/trials").iterdir()
    model = yaml.safe_load((added / "config.yaml").read_text())["model"]
    assert (model["learning_rate"], model["distributions"], model["rate_multipliers"]) == (0.003, False, False)


@pytest.mark.slow
def test_a_migration_resumes_after_an_interrupt(ppm, monkeypatch):
    add_trial = optuna.Study.add_trial

    def add_and_stop(study, trial):
        add_trial(study, trial)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(optuna.Study, "add_trial", add_and_stop)
        ppm.run_and_expect_error("report", "study")
    assert "3 are done already, and 0 will run" in ppm("study", "study.yaml", "--output=study")
    assert len(assert_each_completed_once(3, "study")) == 3


@pytest.mark.slow
def test_a_search_is_reported_and_extended_with_more_trials(ppm):
    assert_reported_as_before(ppm, "search")
    write_file("search.yaml", Path("search.yaml").read_text().replace("trials: 2", "trials: 3"))
    assert "2 are done already, and 1 will run" in ppm("study", "search.yaml", "--output=search")
    trials = load_trials("search", "study/claims/next_activity+remaining_time")
    assert [trial.state.name for trial in trials] == ["COMPLETE"] * 3
    assert set(trials[2].params) - {"mto.c"} == {"mto", "model.learning_rate"}


@pytest.mark.slow
def test_an_outcome_comparison_is_reported_and_extended(ppm):
    assert_reported_as_before(ppm, "outcome")
    write_file("outcome.yaml", Path("outcome.yaml").read_text().replace("[RF,", "[RF, SVM,"))
    output = ppm("outcome", "outcome.yaml", "--output=outcome")
    assert "2 are done already, and 1 will run" in output and "model.learning_rate=0.01" in output
    assert read_table("outcome/results.csv")["classifier"].tolist() == ["RF", "SVM", "MultiTask"]


def test_a_question_mark_stays_a_resource():
    preprocessor = ppm_lightning.load("run").predictor.preprocessor
    assert set(preprocessor.read(pd.read_csv("claims.csv").assign(resource="?")).events["resource"]) == {"?"}
