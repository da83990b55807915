"""`ppm outcome`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT, make_log, write_file
from hypothesis import given
from hypothesis import strategies as st

from ppm_lightning.data import EventLogDataModule
from ppm_lightning.logs.demo import demo_log
from ppm_lightning.outcome.classifiers import SVM, Examples
from ppm_lightning.outcome.encoding import EncodedPrefixes, Prefixes
from ppm_lightning.outcome.folds import Cases
from ppm_lightning.outcome.spec import OutcomeSpec

CLASSIFIERS = ["LSTM", "DNN", "RF", "SVM", "MultiTask"]
REJECTED = {"contains": "Reject claim"}


def write_comparison(log, outcome=REJECTED, options=(), **protocol):
    log.to_csv("log.csv", index=False)
    entry = {"path": "log.csv", "outcome": outcome, **dict(options)}
    defaults = {"prediction_points": 2, "settings": 1, "folds": 3, "trainer": {"max_epochs": 10}}
    return write_file("outcome.yaml", json.dumps({"data": [entry]} | defaults | protocol))


@pytest.mark.slow
def test_the_demo_is_compared_reported_and_resumed(ppm):
    demo = ROOT / "configs" / "outcome" / "demo.yaml"
    ppm("outcome", demo, "--output=out")
    results = pd.read_csv("out/results.csv")
    assert results[["classifier", "prediction_point"]].to_numpy().tolist() == [
        [name, point] for name in CLASSIFIERS for point in (1, 2, 3, 4)
    ]
    # The assessor reveals a claim's size, and assessment is usually the third event.
    aucs = results.pivot(index="classifier", columns="prediction_point", values="roc_auc")
    assert (aucs[4] > 0.62).all() and (aucs[4] > aucs[1]).all()
    log = demo_log()
    finished = log[log.groupby("case_id")["activity"].transform("last") == "Close claim"]
    undecided = finished.groupby("case_id")["activity"].agg(lambda steps: "Reject claim" not in steps.tolist()[:4])
    assert set(results.query("prediction_point == 4")["cases"]) == {undecided.sum()}

    ppm("report", "out")
    assert Path("out/report.html").read_text().count("<img") == 2
    means = results.groupby("classifier")["accuracy"].mean()
    lead = 50 * (means["LSTM"] + means["DNN"] - means["RF"] - means["SVM"])
    assert pd.read_csv("out/tables/deep_lead.csv")["Accuracy"].tolist() == pytest.approx([lead])
    assert "17 are done already, and 0 will run" in ppm("outcome", demo, "--output=out")
    assert "folds was 3" in ppm.run_and_expect_error(
        "outcome", write_file("o.yaml", demo.read_text().replace("folds: 3", "folds: 4")), "--output=out"
    )
    assert "another kind" in ppm.run_and_expect_error(
        "study", write_file("s.yaml", "data: [Demo]\nname: outcome"), "--output=out"
    )


@pytest.mark.slow
def test_with_shuffled_labels_every_classifier_scores_at_chance(ppm):
    log = demo_log(2000)
    rejected = (log["activity"] == "Reject claim").groupby(log["case_id"]).any()
    shuffled = pd.Series(np.random.default_rng(0).permutation(rejected), rejected.index)
    # The label and an identifier are listed as attributes: the first must be dropped, the second must not help.
    log = log.assign(label=log["case_id"].map(shuffled), number=log["case_id"])
    ppm("outcome", write_comparison(log, {"column": "label"}, {"attributes": ["label", "number"]}), "--output=out")
    aucs = pd.read_csv("out/results.csv").groupby("classifier")["roc_auc"].mean()
    assert aucs.to_dict() == pytest.approx(dict.fromkeys(CLASSIFIERS, 0.5), abs=0.05)


@pytest.mark.slow
def test_keeping_decided_prefixes_leaks_the_label(ppm):
    rng = np.random.default_rng(0)
    log = make_log(
        {n: [(step, n + m) for m, step in enumerate(["a", *rng.choice(["b", "x"], 2), "z"])] for n in range(200)}
    )
    aucs = {}
    for keep in (True, False):
        file = write_comparison(log, {"contains": "x"}, prediction_points=3, classifiers=["RF"], keep_decided=keep)
        stdout = ppm("outcome", file, f"--output={keep}")
        aucs[keep] = pd.read_csv(f"{keep}/results.csv")["roc_auc"].tolist()
    assert aucs[True][2] == pytest.approx(1) and len(aucs[False]) == 2 and max(aucs[False]) < 0.65
    assert "After point 2, a class is too rare" in stdout


def with_attributes(log):
    rng = np.random.default_rng(len(log))
    return log.assign(cost=rng.random(len(log)), team=rng.choice(["x", "y"], len(log)))


LOG = with_attributes(demo_log(60))
OPTIONS = {
    "outcome": {"column": "label"},
    "attributes": ["cost", "team"],
    "end_activities": "all",
    "keep_decided": True,
}


def build_labelled_cases(log):
    return Cases(EventLogDataModule(log.assign(label=log["case_id"].str[-1] < "5"), **OPTIONS), 4, 3, seed=0)


@pytest.fixture(scope="module")
def original():
    return build_labelled_cases(LOG)


@pytest.mark.slow
@given(point=st.integers(1, 3), seed=st.integers(0, 999))
def test_no_feature_of_a_prefix_depends_on_a_later_event(original, point, seed):
    is_later, rng = LOG.groupby("case_id").cumcount() >= point, np.random.default_rng(seed)
    changed = LOG.copy()
    changed.loc[is_later, ["activity", "resource", "team"]] = rng.choice(["new", "x", "handler"], (is_later.sum(), 3))
    changed.loc[is_later, "cost"] = rng.normal(50, 9, is_later.sum())
    changed.loc[is_later, "timestamp"] += pd.Timedelta(hours=seed)
    modified = build_labelled_cases(pd.concat([changed, changed[is_later]]))
    first, second = (
        Prefixes(cases, point).encode(np.flatnonzero(original.last_point >= 4)) for cases in (original, modified)
    )
    counts = np.isin(Prefixes(modified, point).cases, Prefixes(original, point).cases)
    np.testing.assert_array_equal(first.to_csr().toarray(), second[counts].to_csr().toarray())

    encoder, encoded = original.data.preprocessor.encoder, []
    for cases in (original, modified):
        timeline = cases.data.dataset("train").timeline
        encoded.append([part[torch.tensor((timeline.position <= point).tolist())] for part in encoder.encode(timeline)])
    torch.testing.assert_close(*encoded, rtol=0, atol=0)


def test_the_encoding_is_the_papers_and_is_fitted_on_the_fold():
    cases = {n: [("a", n), ("bc"[n % 2] if n < 9 else "unseen", n + 1), ("z", n + 2)] for n in range(10)}
    log = make_log(cases).assign(label=lambda log: log["case_id"] % 2)
    log["size"] = np.sinh(log["case_id"]).where(log["activity"] == "a")
    log["rare"] = log["activity"].where(log["case_id"] > 0)
    data = EventLogDataModule(log, outcome={"column": "label"}, attributes=["size", "rare"])
    blocks = Prefixes(Cases(data, 2, 2, 0), 2).encode(np.arange(9)).to_csr().toarray().reshape(10, 2, -1)
    assert blocks.shape[2] == 3 + 1 + 7 + 3  # Times, size, weekdays and activities, but neither `rare` nor a resource.
    np.testing.assert_allclose(blocks[9, :, 3], (9 - 4) / np.arange(9).std(), rtol=1e-6)
    assert blocks[[0, 1, 9], 1, -3:].tolist() == [[0, 1, 0], [0, 0, 1], [0, 0, 0]]


@pytest.mark.slow
@given(folds=st.integers(2, 10), seed=st.integers(0, 999))
def test_folds_are_stratified_at_every_point_and_test_each_case_once(folds, seed):
    cases = Cases(EventLogDataModule(demo_log(150), outcome=REJECTED), 6, folds, seed)
    counted = np.flatnonzero(cases.last_point)
    assert sorted(np.concatenate([fold.test for fold in cases.folds])) == counted.tolist()
    for fold in (*cases.folds, cases.search):
        assert sorted(np.concatenate([fold.train, fold.validation, fold.test])) == counted.tolist()
    for point in cases.points:
        tested = np.array(
            [np.bincount(cases.labels[fold.select(cases.last_point >= point).test]) for fold in cases.folds]
        )
        assert tested.min() >= 1 and np.ptp(tested, axis=0).max() <= 1
    fractions = [len(part) / len(counted) for part in vars(cases.search).values()]
    assert fractions == pytest.approx([0.6375, 0.1125, 0.25], abs=0.015)


def test_a_large_svm_is_approximated_with_a_note():
    values = np.random.default_rng(0).normal(size=(10_500, 1, 2)).astype(np.float32)
    features = EncodedPrefixes(np.broadcast_to(np.arange(2, dtype=np.int32), values.shape), values, 2)
    in_circle = (np.square(values).sum((1, 2)) < 1).astype(int)
    svm = SVM({"C": 1, "gamma_factor": 1}, 2, 0, "cpu")
    svm.fit(Examples(features, in_circle), np.zeros(len(values), bool))
    assert "approximate" in svm.note and (svm.predict_scores(features).argmax(1) == in_circle).mean() > 0.97


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 30}, "The class 'true' is too rare for 30 folds"),
        ({"outcome": None}, "no outcome"),
        ({"outcome": {"attribute": "cost", "equals": 1}}, "log: --data.outcome names 'cost'"),
        ({"classifiers": ["XGB"]}, "classifiers"),
        ({"fold": 3}, "Did you mean 'folds'?"),
    ],
)
def test_an_invalid_comparison_fails_before_any_trial(ppm, options, message):
    assert message in ppm.run_and_expect_error("outcome", write_comparison(demo_log(100), **options), "--output=out")
    assert not Path("out").exists()


@pytest.mark.parametrize("path", sorted((ROOT / "configs" / "outcome").glob("*.yaml")), ids=lambda path: path.name)
def test_the_shipped_comparisons_are_valid(path):
    assert OutcomeSpec.read(path).classifiers == CLASSIFIERS
