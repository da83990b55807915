"""Anomaly scores, flags and reasons, on a ticket process whose rules are known."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, read_table
from manual import run_example

import ppm_lightning
from ppm_lightning.errors import UserError

START = pd.Timestamp("2024-01-01", tz="UTC")
REGULAR = ["New", "Assigned", "Resolved", "Closed"]
TEAMS = {"New": ["portal"], "Assigned": ["Ann", "Ben"], "Closed": ["Cem"]}
ENGINEERS = ["Dee", "Eli"]
COLUMNS = ["anomaly_score", "is_anomaly", "anomaly_reason"]


def make_case(case_id, activities, start_day, rng):
    """Events are 1 to 5 hours apart."""
    times = START + pd.to_timedelta(start_day * 24 + rng.uniform(1, 5, len(activities)).cumsum(), "h").round("s")
    resources = [rng.choice(TEAMS.get(activity, ENGINEERS)) for activity in activities]
    return pd.DataFrame({"case_id": case_id, "activity": activities, "timestamp": times, "resource": resources})


def draw_activities(rng):
    """A tenth of the cases are long, with 20 to 39 steps of Sync, and 3% take the branch through Escalated."""
    middle = ["Wait", "Resume"] * rng.choice(3, p=[0.7, 0.25, 0.05])
    if (level := rng.random()) < 0.1:
        middle = ["Migrate", *["Sync"] * rng.integers(20, 40)]
    elif level < 0.13:
        middle = ["Escalated", "Reviewed"]
    return [*REGULAR[:2], *middle, *REGULAR[2:]]


def make_tickets(count, seed, first_day=0, corrupted_fraction=0):
    """Five cases start each day. A corrupted case has two adjacent steps swapped, and an id that starts with x."""
    rng, cases = np.random.default_rng(seed), []
    for number in range(count):
        activities, prefix = draw_activities(rng), "t"
        if rng.random() < corrupted_fraction:
            index, prefix = rng.choice([0, 1, len(activities) - 2]), "x"
            activities[index : index + 2] = activities[index : index + 2][::-1]
        cases.append(make_case(f"{prefix}{seed}-{number}", activities, first_day + number / 5, rng))
    return pd.concat(cases, ignore_index=True)


def fit_model(log, **options):
    return ppm_lightning.fit(
        log, trainer={"logger": False, "enable_checkpointing": False} | options.pop("trainer", {}), **options
    )


@pytest.fixture(scope="module")
def run_directory(get_shared_directory):
    def fit_tickets(directory):
        trainer = {"default_root_dir": directory, "max_epochs": 12}
        ppm_lightning.fit(make_tickets(600, seed=0), trainer=trainer)

    return get_shared_directory("tickets", fit_tickets) / "lightning_logs" / "version_0"


@pytest.fixture(scope="module")
def model(run_directory):
    return ppm_lightning.load(run_directory)


@pytest.fixture(scope="module")
def later_tickets():
    return make_tickets(500, seed=1, first_day=125)


def predict_case(model, case, **options):
    return model.predict(case, anomalies=True, **options).iloc[0]


def make_later_case(activities):
    return make_case("case", activities, 130, np.random.default_rng(0))


@pytest.mark.parametrize(
    ("activities", "reason"),
    [
        (["Closed", "Resolved", "New"], r"starts with Closed; expected: New|(Resolved|New) follows "),
        (
            ["New", "Assigned", *["Wait", "Resume"] * 12, "Resolved", "Closed"],
            r"(Wait|Resume) occurs 12 times; usually at most twice$",
        ),
        (["New", "Assigned", "Deleted", "Closed"], r"Deleted is an activity that the model has never seen$"),
        (["New", "Assigned", "Closed"], r"Resolved is missing between Assigned and Closed$"),
        (["Assigned", "Resolved", "Closed"], r"New is missing before Assigned$"),
        ([*REGULAR, "Resolved", "Closed"], r"Resolved > Closed is repeated after Closed$"),
        ([*REGULAR, "Wait"], r"Wait follows Closed; expected: the end of the case$"),
    ],
)
def test_a_deviation_is_flagged_and_named(model, activities, reason):
    row = predict_case(model, make_later_case(activities))
    assert row["is_anomaly"] and 0.99 <= row["anomaly_score"] <= 1
    assert pd.Series(row["anomaly_reason"]).str.match(reason).item(), row["anomaly_reason"]


def test_the_manuals_example(ppm, run_directory):
    shutil.copytree(run_directory, "run")
    cases = [make_later_case(REGULAR), make_later_case(["New", "Assigned", "Closed"]).assign(case_id="skips")]
    pd.concat(cases).to_csv("orders.csv", index=False)
    run_example(ppm, "anomalies.md", "anomalies.sh")
    table = read_table("anomalies.csv").set_index("case_id")
    assert table["is_anomaly"].to_dict() == {"case": False, "skips": True}
    assert table["anomaly_reason"]["skips"] == "Resolved is missing between Assigned and Closed"


def test_a_step_long_after_its_prerequisite_was_skipped_is_flagged(model):
    row = predict_case(model, make_later_case(["New", "Assigned", "Wait", "Resume", *["Sync"] * 25, *REGULAR[2:]]))
    assert row["is_anomaly"] and "Sync" in row["anomaly_reason"]


def test_a_wrong_resource_is_flagged(model):
    case = make_later_case(REGULAR)
    assert not predict_case(model, case)["is_anomaly"]
    case.loc[3, "resource"] = "Dee"
    reason = predict_case(model, case)["anomaly_reason"]
    assert reason == "Closed was done by Dee; that happened in 0 of its 600 training events"


def test_a_case_without_events_is_not_flagged(model):
    log = replace(model.predictor.preprocessor.read(make_later_case(["Closed"])), eventless_cases=["empty"])
    table = model.predict(log, anomalies=True)
    assert table["is_anomaly"].dtype == bool and table["is_anomaly"].tolist() == [True, False]


def test_a_new_employee_is_not_flagged(model):
    case = make_later_case(REGULAR)
    case.loc[2, "resource"] = "Fay"
    assert not predict_case(model, case)["is_anomaly"]


def test_a_long_wait_is_flagged_while_it_lasts_and_afterwards(model):
    case = make_later_case(REGULAR)
    as_of = case["timestamp"][1] + pd.Timedelta(days=60)
    with pytest.warns(UserWarning, match="stale"):
        assert predict_case(model, case[:2], as_of=as_of)["anomaly_reason"].startswith(
            "no event for 60 days after Assigned"
        )
    case.loc[2:, "timestamp"] += pd.Timedelta(days=60)
    reason = predict_case(model, case)["anomaly_reason"]
    assert reason == "60 days passed between Assigned and Resolved; expected: 3 hours"


def test_a_case_that_has_not_ended_is_flagged_only_if_it_is_declared_finished(model):
    case = make_later_case(REGULAR[:3])
    assert not predict_case(model, case)["is_anomaly"]
    reason = predict_case(model, case, end_activities=["Resolved", "Closed"])["anomaly_reason"]
    assert reason == "ended after Resolved, without Closed"


def test_few_regular_cases_are_flagged_whether_long_rare_or_open(model, later_tickets):
    table = model.predict(later_tickets, anomalies=True).set_index("case_id")
    assert table["anomaly_score"].between(0, 1).all() and table["is_anomaly"].mean() <= 0.02
    assert table["is_anomaly"].equals(table["anomaly_reason"] != "")
    for activity in ("Migrate", "Escalated"):
        flags = table["is_anomaly"][later_tickets["case_id"][later_tickets["activity"] == activity]]
        assert len(flags) >= 10 and flags.sum() <= 1

    # The same cases, moved so that each is open at one time.
    times = later_tickets.groupby("case_id")["timestamp"]
    start, duration = times.transform("min"), times.transform("max") - times.transform("min")
    fraction = times.ngroup() % 10 / 10
    now = START + pd.Timedelta(days=135)
    moved = later_tickets.assign(
        timestamp=(now + (later_tickets["timestamp"] - start - duration * fraction)).dt.floor("s")
    )
    table = model.predict(moved, as_of=now, anomalies=True)
    assert (table["status"] == "open").all() and table["is_anomaly"].mean() <= 0.02


def test_a_case_has_the_same_score_alone_and_in_any_chunk(model, later_tickets, monkeypatch):
    predictor, log = model.predictor, pd.concat([later_tickets, make_later_case(["New", "Closed"])])
    expected = predictor.predict(log, anomalies=True).set_index("case_id")[COLUMNS]
    history = predictor.preprocessor.build_history(log)
    for case_id in ("case", "t1-7", "t1-300"):
        with pytest.warns(UserWarning, match="stale"):
            alone = predictor.predict(
                log[log["case_id"] == case_id], as_of=log["timestamp"].max(), history=history, anomalies=True
            )
        pd.testing.assert_frame_equal(alone.set_index("case_id")[COLUMNS], expected.loc[[case_id]], atol=1e-4)
    monkeypatch.setattr("ppm_lightning.estimators.anomalies._LOGITS_PER_CHUNK", 90_000)
    pd.testing.assert_frame_equal(
        predictor.predict(log, anomalies=True).set_index("case_id")[COLUMNS], expected, atol=1e-4
    )


def test_the_refitted_model_has_the_calibration_of_the_held_out_cases(model, run_directory, later_tickets):
    best = ppm_lightning.load(run_directory / "checkpoints" / "best.ckpt")
    for each in (best, model):
        scores = each.predict(later_tickets, anomalies=True)["anomaly_score"]
        assert 0.03 < (scores > 0.85).mean() < 0.25  # Without a calibration, hardly any case is above 0.85.


@pytest.mark.slow
def test_anomalies_in_the_training_log_are_found():
    log = make_tickets(600, seed=2, corrupted_fraction=0.1)
    table = fit_model(log, trainer={"max_epochs": 12}).predict(log, anomalies=True)
    is_corrupted = table["case_id"].str.startswith("x")
    assert is_corrupted[table["anomaly_score"].nlargest(is_corrupted.sum()).index].mean() >= 0.8
    assert table["is_anomaly"][~is_corrupted].mean() <= 0.02


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"tasks": ["next_activity"]}, {"distributions": False}])
def test_a_model_without_histograms_scores_a_log_without_resources(options):
    model = fit_model(
        make_tickets(150, seed=3).drop(columns="resource"), model=options, refit=False, trainer={"max_epochs": 3}
    )
    row = predict_case(model, make_later_case(REGULAR[::-1]).drop(columns="resource"))
    assert row["is_anomaly"] and row["anomaly_reason"]


def test_a_model_without_next_activity_is_rejected():
    log = make_tickets(40, seed=3)
    model = fit_model(log, model={"tasks": ["remaining_time"]}, refit=False, trainer={"max_epochs": 1})
    with pytest.raises(UserError, match="`anomalies` needs a model that was trained on next_activity"):
        model.predict(log, anomalies=True)


def test_a_checkpoint_of_format_2_is_rejected():
    fixtures = ROOT / "tests" / "fixtures"
    with pytest.raises(UserError, match=r"older checkpoint.*Fit the model again"):
        ppm_lightning.load(fixtures / "format_2" / "run").predict(fixtures / "format_1" / "claims.csv", anomalies=True)
