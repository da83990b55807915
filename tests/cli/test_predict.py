"""The options of `ppm predict` and `ppm forecast` reach the predictor and the output."""

import sqlite3
import sys
from contextlib import closing

import pandas as pd
import pytest
import yaml
from helpers import make_log, read_table, run_subprocess, write_file

import ppm_lightning
from ppm_lightning.logs.demo import demo_log


def test_a_deadline_in_business_days_with_reasons(ppm, trained):
    events = make_log({"before King's Day": [("Register claim", 0.5)]}, start="2023-04-26")
    events.assign(resource="portal").to_csv("running.csv", index=False)
    options = ["--data.path=running.csv", "--deadline=1", "--calendar=NL", "--explain", "--output=out.csv"]
    ppm("predict", f"--ckpt_path={trained}", *options)
    row = read_table("out.csv").iloc[0]
    assert row["deadline"].startswith("2023-04-28T12:00") and "reason_3" in row


def test_a_forecast_goes_to_a_file_or_a_database(ppm, trained, claims):
    forecast = ["forecast", f"--ckpt_path={trained}", "--weeks=2", "--as_of=2024-02-15", "--interval=0.5"]
    assert "50% interval" in ppm(*forecast)
    written = read_table(trained / "forecast.csv")
    expected = ppm_lightning.load(trained).predictor.forecast(claims, weeks=2, as_of="2024-02-15", interval=0.5)
    assert list(written) == ["week_start", "quantity", "group", "expected", "low", "high"]
    assert written[["expected", "high"]].to_numpy() == pytest.approx(expected[["expected", "high"]].to_numpy(), 1e-4)
    ppm(*forecast, "--output=sqlite:///out.db", "--table=weeks")
    with closing(sqlite3.connect("out.db")) as database:
        assert pd.read_sql("SELECT * FROM weeks", database)["expected"].tolist() == pytest.approx(written["expected"])
    assert ".csv or .parquet or .html" in ppm.run_and_expect_error(*forecast, "--output=weeks.txt")


@pytest.mark.parametrize(("command", "option"), [("predict", "deadline"), ("forecast", "weeks"), ("serve", "port")])
def test_a_printed_config_is_read_again(ppm, trained, command, option):
    printed = ppm(command, f"--ckpt_path={trained}", f"--{option}=3", "--print_config")
    config = yaml.safe_load(printed)
    assert (int(config[option]), config["data"]["init_args"]["batch_size"]) == (3, 64)
    again = ppm(command, "--config", write_file("printed.yaml", printed), "--print_config")
    assert yaml.safe_load(again) == config
    assert option in yaml.safe_load(ppm(command, "--print_config"))


def test_help_lists_only_the_options_of_predicting(ppm):
    text = ppm("predict", "--help")
    assert all(flag in text for flag in ("--deadline", "--data.timezone", "--trainer.accelerator", "--model.backbone"))
    training_words = ("--patience", "--mto", "--trainer.max_epochs", "--data.fold", "--data.outcome", "batch")
    assert not [word for word in training_words if word in text]


def test_model_options_must_match_the_checkpoint(ppm, trained):
    predict = ["predict", "--ckpt_path", trained, "--trainer.accelerator", "cpu"]
    tasks = "--model.tasks=[next_activity,next_time,remaining_time]"
    assert "Wrote" in ppm(*predict, "--model.backbone", "SmallLSTM", "--model.backbone.width", "64", tasks, "--mto=EW")
    assert "trained with --model.backbone SmallLSTM" in ppm.run_and_expect_error(*predict, "--model.backbone=CNN")
    assert "trained with --model.tasks" in ppm.run_and_expect_error(*predict, "--model.tasks=[next_time]")
    assert "Did you mean --data.timezone?" in ppm.run_and_expect_error(*predict, "--data.timezon=UTC")


@pytest.mark.parametrize("data", ["Demo", "{class_path: Demo}"])
def test_a_named_log_replaces_the_runs(ppm, trained, data):
    ppm("predict", "--ckpt_path", trained, "--data", data)
    assert len(read_table(trained / "predictions.csv")) == demo_log()["case_id"].nunique()


@pytest.mark.slow
def test_predicting_imports_neither_lightning_nor_torchmetrics(trained):
    script = """
import sys
import ppm_lightning.cli.serve
from ppm_lightning.cli import main
for arguments in (["predict", "--explain", "--suffix"], ["predict", "--output=list.html"], ["forecast"]):
    main([*arguments, "--ckpt_path", sys.argv[1]])
print("Imported:", sorted({"lightning", "torchmetrics"} & sys.modules.keys()))
"""
    output = run_subprocess(sys.executable, "-c", script, trained).stdout
    assert output.count("Wrote") == 3 and output.endswith("Imported: []\n")


def test_append_collects_the_runs_of_several_days(ppm, trained):
    predict = ["predict", f"--ckpt_path={trained}", "--deadline=9", "--only_open"]
    expected = []
    for day in ("2024-02-15", "2024-02-16"):
        ppm(*predict, f"--as_of={day}", "--output=day.csv")
        expected.append(read_table("day.csv"))
        for row_count in (len(expected[-1]), 0):
            assert f"Added {row_count} rows" in ppm(*predict, f"--as_of={day}", "--output=history.csv", "--append")
    assert "Add --append" in ppm.run_and_expect_error(*predict, "--output=history.csv")
    pd.testing.assert_frame_equal(read_table("history.csv"), pd.concat(expected, ignore_index=True))
