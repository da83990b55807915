"""Files of format 2 open and give their stored results. Never regenerate the fixtures."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import yaml
from helpers import ROOT, load_run_checkpoint, read_table, write_file


@pytest.fixture(autouse=True)
def _copy_fixtures(_use_empty_directory):
    shutil.copytree(ROOT / "tests" / "fixtures" / "format_2", ".", dirs_exist_ok=True)
    shutil.copy(ROOT / "tests" / "fixtures" / "format_1" / "claims.csv", ".")


def test_a_run_gives_its_stored_predictions(ppm):
    ppm("predict", "--ckpt_path=run", "--data.path=claims.csv", "--output=now.csv", "--only_open", "--deadline=9")
    expected, actual = (
        read_table(name).set_index("case_id").sort_index() for name in ("run/predictions.csv", "now.csv")
    )
    columns = expected.columns.drop("expected_end")  # It follows from days_left, to the second.
    pd.testing.assert_frame_equal(actual[columns], expected[columns], rtol=1e-3, atol=0.002)


def test_a_run_is_tested_and_resumed(ppm):
    expected = json.loads(Path("run/metrics.json").read_text())
    ppm("test", "--ckpt_path=run", "--data.path=claims.csv", "--output=now")
    actual = json.loads(Path("now/metrics.json").read_text())
    assert {name: actual[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    ppm("fit", "--ckpt_path=run/checkpoints/best.ckpt", "--data.path=claims.csv", "--trainer.max_epochs=4")
    assert len(json.loads(load_run_checkpoint("run")["history"])["val/loss"]) == 4


def test_a_study_is_reported(ppm):
    expected = read_table("study/results.csv")
    Path("study/results.csv").unlink()
    ppm("report", "study")
    pd.testing.assert_frame_equal(read_table("study/results.csv")[list(expected)], expected)


@pytest.mark.slow
def test_a_resumed_study_keeps_the_recipe_that_each_backbone_had(ppm):
    spec = {"data": ["claims.csv"], "backbones": ["SmallLSTM", "CNN"], "tasks": [["next_activity"]], "seeds": [1, 2]}
    path = write_file("study.yaml", yaml.safe_dump(spec | {"trainer": {"max_epochs": 2}}))
    assert "1 are done already, and 3 will run" in ppm("study", path, "--output=study")
    assert "4 are done already, and 0 will run" in ppm("study", path, "--output=study")
    configs = [yaml.safe_load(file.read_text()) for file in Path("study/trials").glob("*/config.yaml")]
    recipes = {
        (config["model"]["backbone"]["class_path"], config["step_budget"], config["model"]["rate_multipliers"])
        for config in configs
    }
    assert recipes == {("ppm_lightning.models.SmallLSTM", 320, True), ("ppm_lightning.models.CNN", None, False)}
