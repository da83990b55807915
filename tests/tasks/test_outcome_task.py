"""The outcome as a task of the one model."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import write_file
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

import ppm_lightning
from ppm_lightning.components import get_builtin_subclasses
from ppm_lightning.logs.demo import demo_log
from ppm_lightning.mto import MTOMethod
from ppm_lightning.tasks.class_metrics import compute_class_metrics

REJECTED = "--data.outcome={contains: Reject claim}"


def read(path):
    return pd.read_csv(path, dtype={"outcome": str, "true_outcome": str})


@pytest.fixture(scope="module")
def run(ppm, tmp_path_factory):
    directory = tmp_path_factory.mktemp("outcome")
    demo_log(4000, seed=3).assign(case_id=lambda log: "new " + log["case_id"]).to_csv(
        directory / "new.csv", index=False
    )
    run = ppm.fit(directory, "--data=Demo", REJECTED, epochs=20)
    ppm("test", "--ckpt_path", run, f"--data.path={directory / 'new.csv'}", f"--output={run}")
    return run


@pytest.mark.slow
def test_the_scores_agree_with_scikit_learn_and_leave_out_decided_prefixes(run):
    rows, scores = read(run / "test_predictions.csv"), json.loads((run / "metrics.json").read_text())
    follows_rejection = (rows["true_next_activity"] == "Reject claim").shift(fill_value=False)
    assert rows["true_outcome"][follows_rejection & (rows["prefix_length"] > 1)].isna().all()
    rows = rows.dropna(subset="true_outcome")
    truth, alarm = rows["true_outcome"] == "true", rows["outcome"] == "true"
    expected = {
        "accuracy": metrics.accuracy_score(truth, alarm),
        "precision": metrics.precision_score(truth, alarm),
        "recall": metrics.recall_score(truth, alarm),
        "f1": metrics.f1_score(truth, alarm),
        "roc_auc": metrics.roc_auc_score(truth, rows["outcome_probability"]),
    }
    assert {name: scores[f"test/outcome/{name}"] for name in expected} == pytest.approx(expected, abs=1e-4)
    # Hardly a claim is likelier to be rejected than not, so a threshold of one half would raise no alarm.
    assert expected["roc_auc"] > 0.68 and expected["recall"] > 0.3


@pytest.mark.slow
def test_the_threshold_is_stored_printed_and_applied(ppm, run):
    rows, scores = read(run / "test_predictions.csv"), json.loads((run / "metrics.json").read_text())
    threshold = scores["test/outcome/threshold"]
    assert 0 < threshold < 0.5 and (rows["outcome"] == "true").equals(rows["outcome_probability"] > threshold)
    assert scores["test/outcome/positive_prefixes"] == (rows["true_outcome"] == "true").sum()
    stdout = ppm("predict", "--ckpt_path", run, "--output=out.csv")
    assert f"flagged as 'true' above a probability of {100 * threshold:.3g}%" in stdout and "cases of 192" in stdout
    np.testing.assert_allclose(read("out.csv")["outcome_threshold"], threshold, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("validation_positives", [0, 1])
def test_with_too_few_positives_nothing_is_flagged(ppm, validation_positives):
    log = demo_log(300)
    positives = [f"claim-{number:04}" for number in (10, 50, 100, 260, *[210] * validation_positives)]
    log.assign(fraud=log["case_id"].isin(positives)).to_csv("log.csv", index=False)
    run = ppm.fit(".", "--data.path=log.csv", "--data.outcome={column: fraud, positive: true}")
    stdout = " ".join(ppm("predict", "--ckpt_path", run, "--only_open").split())
    assert "No case is flagged" in stdout and f"Validation had {validation_positives} such case" in stdout
    rows = read(run / "predictions.csv")
    assert set(rows["outcome"]) == {"false"} and rows["outcome_probability"].between(0, 0.2, "neither").all()
    ppm("test", "--ckpt_path", run)
    assert json.loads((run / "metrics.json").read_text())["test/outcome/recall"] == 0


@pytest.mark.slow
def test_the_probabilities_are_calibrated(run):
    rows = read(run / "test_predictions.csv").dropna(subset="true_outcome")
    groups = rows.assign(happened=rows["true_outcome"] == "true").groupby(pd.qcut(rows["outcome_probability"], 4))
    np.testing.assert_allclose(groups["outcome_probability"].mean(), groups["happened"].mean(), atol=0.07)


@pytest.mark.slow
def test_predict_reports_a_decided_case_as_decided(ppm, run):
    log = demo_log(40)
    log = log[(log["activity"] != "Close claim") | (log["case_id"] < "claim-0010")].assign(timestamp="2024-01-08")
    log.to_csv("running.csv", index=False)
    ppm("predict", "--ckpt_path", run, "--data.path=running.csv", "--output=out.csv")
    rows = read("out.csv").set_index("case_id")
    rejected = (log["activity"] == "Reject claim").groupby(log["case_id"]).any()
    is_open = rows["status"] == "open"
    assert (rejected & is_open).any() and (~rejected & is_open).any() and (~is_open).any()
    assert rows["outcome_decided"].tolist() == (rejected | ~is_open).tolist()
    decided = rows[rows["outcome_decided"]]
    assert decided["outcome_probability"].tolist() == rejected[decided.index].astype(float).tolist()
    assert rows["outcome_probability"][~rows["outcome_decided"]].between(0, 1, "neither").all()


@pytest.mark.slow
def test_a_case_that_has_only_stalled_is_not_decided(run):
    rows = ppm_lightning.load(run).predict(demo_log(300).groupby("case_id").head(3))
    assert (rows["status"] == "open").all() and rows["stalled"].any() and not rows["outcome_decided"].any()
    assert rows["outcome_probability"].between(0, 1, "neither").all()


@pytest.mark.slow
def test_the_report_shows_the_calibration(ppm, run):
    ppm("report", run)
    groups = pd.read_csv(run / "tables" / "outcome_calibration.csv")
    assert groups["Prefixes"].sum() == read(run / "test_predictions.csv")["true_outcome"].count()


@pytest.mark.slow
def test_a_column_of_three_classes_that_running_cases_lack(ppm):
    log = demo_log(400)
    clerk = log[log["activity"] == "Check documents"].groupby("case_id")["resource"].first()
    log.assign(desk=log["case_id"].map(clerk)).to_csv("log.csv", index=False)
    options = ["--data.outcome.column=desk", "--model.tasks=[outcome]", "--data.batch_size=64"]
    run = ppm.fit(".", "--data.path=log.csv", *options, epochs=8)
    rows = ppm_lightning.load(run).predict(log.groupby("case_id").head(2)).set_index("case_id").loc[clerk.index]
    assert (rows["outcome"] == clerk).mean() > 0.95 and not rows["outcome_decided"].any()
    np.testing.assert_allclose(rows.filter(like="outcome_probability_clerk").sum(axis=1), 1, atol=1e-5)


@pytest.mark.slow
def test_a_function_gives_what_the_same_rule_gives():
    def fit_model(outcome):
        return ppm_lightning.fit(
            demo_log(200), data={"outcome": outcome, "keep_decided": True}, trainer={"max_epochs": 2}
        )

    by_function = fit_model(lambda case: (case["activity"] == "Reject claim").any())
    scores = fit_model({"contains": "Reject claim"}).test()
    assert "test/outcome/roc_auc" in scores and by_function.test() == scores
    assert "outcome_probability" in ppm_lightning.load(by_function.checkpoint).predict(demo_log(5))


def test_the_outcome_needs_a_rule(ppm, claims):
    assert "--data.outcome" in ppm.run_and_expect_error("fit", f"--data.path={claims}", "--model.tasks=[outcome]")


@pytest.mark.parametrize("method", get_builtin_subclasses(MTOMethod))
@pytest.mark.slow
def test_every_method_trains_four_tasks(ppm, few_claims, method):
    run = ppm.fit(".", f"--data.path={few_claims}", REJECTED, f"--mto={method}", "--refit=false")
    history = json.loads(torch.load(run / "checkpoints" / "last.ckpt")["history"])
    (_, first), (_, second) = history["val/loss"]
    assert second < first and np.isfinite(history["val/outcome/loss"]).all()


@pytest.mark.slow
def test_a_study_compares_the_outcome_with_its_single_task_model(ppm, claims):
    study = {"data": [{"path": str(claims), "outcome": {"contains": "Reject claim"}}], "trainer": {"max_epochs": 2}}
    ppm("study", write_file("study.yaml", json.dumps(study)), "--output=out")
    ppm("report", "out")
    results = pd.read_csv("out/results.csv").set_index("tasks")
    single, multi = results["test/outcome/roc_auc"][["outcome", "next_activity+next_time+remaining_time+outcome"]]
    assert results["delta/outcome"].dropna().tolist() == pytest.approx([100 * (single - multi) / single])


@given(seed=st.integers(0, 10**6), classes=st.integers(3, 5))
def test_scores_of_many_classes_agree_with_scikit_learn(seed, classes):
    rng = np.random.default_rng(seed)
    truth = np.append(rng.integers(classes, size=30), range(classes))
    ratings = rng.integers(-50, 50, (len(truth), classes)).astype(float)
    predictions = ratings.argmax(1)
    scores = compute_class_metrics(*map(torch.tensor, (predictions, ratings, truth)), classes)
    expected = metrics.precision_recall_fscore_support(truth, predictions, average="macro", zero_division=0)[:3]
    area = np.mean([metrics.roc_auc_score(truth == number, ratings[:, number]) for number in range(classes)])
    assert [float(scores[name]) for name in ("precision", "recall", "f1", "roc_auc")] == pytest.approx(
        [*expected, area]
    )
