"""`ppm validate`, `ppm test` and `ppm predict`."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from helpers import load_run_checkpoint, make_log, read_table
from sklearn import metrics

import ppm_lightning
from ppm_lightning.logs.demo import demo_log

PREDICTION_COLUMNS = [
    "case_id",
    "prefix_length",
    "next_activity",
    "next_activity_probability",
    "next_time_days",
    "remaining_time_days",
]


def run_test_command(ppm, run, *options):
    ppm("test", "--ckpt_path", run, f"--output={run}", *options)
    return json.loads((run / "metrics.json").read_text()), read_table(run / "test_predictions.csv")


def test_metrics_agree_with_scikit_learn_and_the_targets_with_the_log(ppm, trained):
    log = demo_log(400)
    log["activity"] = log["activity"].mask(log.index % 50 == 0, "Unseen").mask(log.index % 70 == 0, "Also unseen")
    log.to_csv("newer.csv", index=False)
    scores, rows = run_test_command(ppm, trained, "--data.path=newer.csv")

    cases = log.groupby("case_id")
    actual = log.assign(
        prefix_length=cases.cumcount() + 1,
        next_label=cases["activity"].shift(-1),
        gap=(cases["timestamp"].shift(-1) - log["timestamp"]).dt.total_seconds() / 86400,
    ).query("case_id > 'claim-0200' and next_label.notna()")
    assert set(rows) >= set(PREDICTION_COLUMNS)
    assert rows[["case_id", "prefix_length", "true_next_activity"]].to_numpy().tolist() == (
        actual[["case_id", "prefix_length", "next_label"]].to_numpy().tolist()
    )
    assert rows["true_next_time_days"].tolist() == pytest.approx(actual["gap"].tolist())

    finished, labels = rows.dropna(), (rows["true_next_activity"], rows["next_activity"])
    assert 0 < len(finished) < len(rows)
    expected = {
        "test/prefixes": len(actual),
        "test/next_activity/accuracy": metrics.accuracy_score(*labels),
        "test/next_activity/macro_f1": metrics.f1_score(*labels, average="macro"),
        "test/next_time/mae_days": metrics.mean_absolute_error(actual["gap"], rows["next_time_days"]),
        "test/remaining_time/mae_days": metrics.mean_absolute_error(
            finished["true_remaining_time_days"], finished["remaining_time_days"]
        ),
    }
    assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_the_model_learns_the_demos_process(ppm, trained):
    scores, _ = run_test_command(ppm, trained)
    assert scores["test/next_activity/accuracy"] > 0.8
    assert scores["test/remaining_time/mae_days"] < scores["test/baseline/remaining_time/mae_days"]


def test_validate_repeats_the_best_epochs_scores(ppm, trained):
    best = load_run_checkpoint(trained, "best")
    _, mae = json.loads(best["history"])["val/remaining_time/mae_days"][-1]
    assert f"{mae:.3f}" in ppm("validate", "--ckpt_path", trained)


@pytest.mark.slow
def test_a_log_that_changed_under_its_path_is_rejected_unless_it_is_named(ppm):
    demo_log(100).to_csv("log.csv", index=False)
    run = ppm.fit(".", "--data.path=log.csv", epochs=1)
    demo_log(150).to_csv("log.csv", index=False)
    for command in ("test", "validate"):
        assert "has changed" in ppm.run_and_expect_error(command, "--ckpt_path", run)
    assert "not the one this run was trained on" in ppm.run_and_expect_error(
        "fit", "--ckpt_path", run, "--trainer.max_epochs=2"
    )
    assert run_test_command(ppm, run, "--data.path=log.csv")[1]["case_id"].min() == "claim-0081"
    demo_log(50).to_csv("log.csv", index=False)
    assert "new to the model" in ppm.run_and_expect_error("test", "--ckpt_path", run, "--data.path=log.csv")


@pytest.mark.parametrize("option", ["--data.split=kfold", "--model.backbone=CNN", "--model.tasks=[next_time]"])
def test_what_a_checkpoint_fixes_cannot_change(ppm, trained, option):
    assert "cannot change" in ppm.run_and_expect_error("test", "--ckpt_path", trained, option)


@pytest.mark.slow
def test_strict_scores_prefixes_up_to_the_whole_case(ppm):
    run = ppm.fit(".", "--data=Demo", "--data.split=strict", "--refit=false", epochs=4)
    scores, rows = run_test_command(ppm, run)
    last_rows = rows[rows["true_next_activity"] == "(end of case)"]
    assert (
        len(last_rows) > 100
        and (last_rows["true_remaining_time_days"] == 0).all()
        and last_rows["true_next_time_days"].isna().all()
    )
    assert scores["test/next_activity/accuracy"] == pytest.approx(
        (rows["true_next_activity"] == rows["next_activity"]).mean()
    )


@pytest.mark.parametrize("backbone", ["LSTM", "CNN", "Transformer"])
def test_every_case_gets_a_prediction_from_the_checkpoint_alone(ppm, claims, backbone):
    shutil.copy(claims, "log.csv")
    run = ppm.fit(".", "--data.path=log.csv", f"--model.backbone={backbone}", "--refit=false", epochs=1)
    shutil.move(run / "checkpoints" / "best.ckpt", "model.ckpt")
    shutil.rmtree("lightning_logs")
    Path("log.csv").unlink()
    running = {
        "one": [("Register claim", 9)],
        "=unseen": [("Dance", 8), ("Sing", 9)],
        "long": [("Check documents", day / 100) for day in range(900)],
        "done": [("Register claim", 0), ("Close claim", 1)],
        "begun": [("Register claim", 9)],
    }
    make_log(running).assign(resource="unseen", lifecycle=["complete"] * 905 + ["start"]).to_csv(
        "running.csv", index=False
    )
    ppm("predict", "--ckpt_path=model.ckpt", "--data.path=running.csv", "--output=out.csv")

    rows = read_table("out.csv")
    assert set(rows) >= {*PREDICTION_COLUMNS, "expected_end", "status"}
    assert rows[["case_id", "prefix_length", "status"]].to_numpy().tolist() == [
        ["one", 1, "open"],
        ["'=unseen", 2, "open"],
        ["long", 900, "open"],
        ["done", 2, "finished"],
        ["begun", 0, "open"],
    ]
    rows = rows.head(4)
    assert set(rows["next_activity"]) <= set(demo_log(250)["activity"])
    assert rows["next_activity_probability"].between(0, 1).all() and (rows.filter(like="_days") >= 0).all(axis=None)
    days = (pd.to_datetime(rows["expected_end"]) - pd.Timestamp("2024-01-01", tz="UTC")).dt.total_seconds() / 86400
    assert (days - rows["remaining_time_days"])[:3].tolist() == pytest.approx([9, 9, 8.99], abs=1e-4)
    assert days[3] == 1  # A finished case gets its real end.


@pytest.mark.slow
def test_predicting_a_cut_case_at_its_last_event_repeats_its_test_prediction(ppm, trained, claims):
    expected = run_test_command(ppm, trained)[1].query("prefix_length == 3")[PREDICTION_COLUMNS].reset_index(drop=True)
    model, log = ppm_lightning.load(trained / "checkpoints" / "best.ckpt"), pd.read_csv(claims)
    expected, third_events = expected[::4].reset_index(drop=True), log.groupby("case_id").nth(2).set_index("case_id")
    # The whole log is cut at that time, since the other cases are the context.
    tables = [model.predict(log, as_of=third_events["timestamp"][case]) for case in expected["case_id"]]
    rows = pd.concat(tables, keys=expected["case_id"], names=["queried", None]).query("case_id == queried")
    rows = rows.reset_index(drop=True)
    pd.testing.assert_frame_equal(rows[PREDICTION_COLUMNS], expected, rtol=1e-4, atol=1e-5, check_dtype=False)


def test_predictions_never_overwrite_a_log(ppm, trained, claims):
    shutil.copy(claims, "running.csv")
    for output in ("running.csv", claims):
        assert "is an input" in ppm.run_and_expect_error(
            "predict", "--ckpt_path", trained, "--data.path=running.csv", "--output", output
        )
