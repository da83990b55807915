"""Fitting and predicting with an SLA, on the simulated service desk."""

import json
import re
import shutil
from datetime import date, timedelta

import numpy as np
import pandas as pd
import pytest
import yaml
from helpers import make_log, read_table, write_file
from service_desk import export_log, simulate_log
from sla_oracle import Oracle

import ppm_lightning
from ppm_lightning.errors import UserError
from ppm_lightning.report.worklist.snapshot import Snapshot, TrainedModel

SLA_TEXT = """
until: [Resolve]
within: {by: priority, values: {high: 4h, normal: 16h, low: 80h}}
working_hours: Mon-Fri 09:00-17:00
calendar: NL
pause_after: [Request info]
"""
SLA = yaml.safe_load(SLA_TEXT)
TIMEZONE = "Europe/Amsterdam"
LIMIT_HOURS = {"high": 4, "normal": 16, "low": 80}
HOLIDAYS = [date(2024, 1, 1), date(2024, 3, 29), date(2024, 4, 1), date(2024, 5, 9), date(2024, 5, 20)]
ORACLE = Oracle(
    lambda time: time.weekday() < 5 and 9 <= time.hour < 17 and time.date() not in HOLIDAYS,
    TIMEZONE,
    until=("Resolve",),
    pause_after=("Request info",),
)
# The export follows Easter and the change to summer time.
EXPORT_TIME = pd.Timestamp("2024-04-03 14:00")


@pytest.fixture(scope="module")
def export():
    return export_log(simulate_log(4), EXPORT_TIME).drop(columns="resolved_by")


@pytest.fixture(scope="module")
def run(ppm, export, get_shared_directory):
    def fit(directory):
        export.to_csv(directory / "export.csv", index=False)
        sla = write_file(directory / "sla.yaml", SLA_TEXT)
        options = [f"--data.path={directory}/export.csv", f"--data.timezone={TIMEZONE}", "--data.attributes=[team]"]
        ppm.fit(directory, *options, f"--sla={sla}", epochs=8)
        sla.unlink()

    return get_shared_directory("sla_run", fit) / "lightning_logs" / "version_0"


@pytest.fixture(scope="module")
def model(run):
    return ppm_lightning.load(run)


@pytest.mark.parametrize("as_of", [None, "2024-03-30 12:00"])
def test_deadlines_and_statuses_equal_the_oracle(model, export, as_of):
    table = model.predict(export, as_of=as_of).set_index("case_id")
    now, events = table["as_of"].iloc[0], export.assign(timestamp=export["timestamp"].dt.tz_localize(TIMEZONE))
    for case_id, case in events[events["timestamp"] <= now].groupby("case_id"):
        row, limit = table.loc[case_id], timedelta(hours=LIMIT_HOURS[case["priority"].iloc[0]])
        pairs = zip(case["activity"], case["timestamp"], strict=True)
        *expected, hours_left = ORACLE.evaluate_case(pairs, limit, now, is_open=True)
        assert [row["deadline"], row["sla_status"], row["overdue"]] == expected, case_id
        assert row["sla_hours_left"] == pytest.approx(hours_left, abs=1e-6)
    assert set(table["sla_status"]) == {"running", "paused", "met", "missed"}


def test_no_resolved_case_is_at_risk(model, export):
    table = model.predict(export, explain=True, only_open=True, alarm_cost=1, miss_cost=1000)
    is_resolved = table["case_id"].isin(export["case_id"][export["activity"] == "Resolve"])
    resolved = table[is_resolved]
    assert len(resolved) > 30 and is_resolved.is_monotonic_increasing
    assert resolved["late_probability"].tolist() == resolved["sla_status"].map({"met": 0, "missed": 1}).tolist()
    assert not resolved["alarm"].any() and (resolved["reason_1"] == "").all()
    assert (table["reason_1"][~is_resolved] != "").all()


def test_probabilities_and_reasons_follow_the_team(model, export):
    table = model.predict(export, explain=True, keep_columns="team").query("sla_status in ('running', 'paused')")
    vendor, others = table.query("team == 'vendor'"), table.query("team != 'vendor' and not overdue")
    assert vendor.query("not overdue")["late_probability"].mean() > 0.5 > 2 * others["late_probability"].mean()
    assert vendor["sla_hours_needed"].median() > 160
    assert 5 < others["sla_hours_needed"].median() < 30  # There is a backlog; the true median is about 12.
    assert vendor["reason_1"].str.fullmatch(r".*: \+[\d,]+ working hours.*").mean() > 0.8
    assert not table["reason_1"].str.contains("Resolve").any()


def test_a_paused_wait_costs_no_time_and_a_holiday_is_no_wait(model):
    def predict_case(activities, as_of):
        times = pd.date_range("2024-03-28 16:30", periods=len(activities), freq="10min")
        columns = {"case_id": "new", "resource": "desk", "priority": "normal", "team": "accounts"}
        events = pd.DataFrame({"activity": activities, "timestamp": times, **columns})
        return model.predict(events, as_of=as_of, end_activities="none").iloc[0]

    paused = predict_case(["Open", "Triage", "Request info"], "2024-04-01 12:00")
    assert paused["deadline"] == pd.Timestamp("2024-04-03 16:40", tz=TIMEZONE)
    # Good Friday and Easter Monday would be 16 working hours, after which only a vendor's case is still waiting.
    assert predict_case(["Open", "Triage"], "2024-04-01 16:00")["late_probability"] < 0.5


def test_limits_and_holidays_change_without_retraining(model, export):
    def predict(**changes):
        return model.predict(export, sla=SLA | changes).set_index("case_id").sort_index()

    tight, loose = predict(within="1d", until="RESOLVE"), predict(within="3 business days")
    is_pending = tight["sla_status"].isin(["running", "paused"])
    assert (tight["late_probability"] >= loose["late_probability"]).all()
    assert tight["late_probability"][is_pending].mean() > loose["late_probability"][is_pending].mean()
    assert (loose["sla_hours_left"] - tight["sla_hours_left"]).tolist() == pytest.approx([16] * len(tight))
    closed = predict(within="3d", holidays=["2024-04-04"])
    assert (loose["deadline"].dt.day_of_year == 95).any() and not (closed["deadline"].dt.day_of_year == 95).any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"until": "Triage"}, "differs from the model's in 'until'. Only 'within' and 'holidays' can change"),
        ({"pause_after": None, "calendar": "BE"}, "in 'pause_after', 'calendar'"),
        ({"working_hours": "Mon-Fri 8-18"}, "in 'working_hours'"),
        ({"within": {"by": "priority", "values": {"HIGH": "1h"}}}, "no limit for priority 'low', 'normal'"),
        ({"within": {"by": "urgency", "values": {"high": "1h"}}}, "'urgency', which is not an attribute"),
    ],
)
def test_an_sla_that_does_not_fit_is_rejected(model, export, changes, message):
    with pytest.raises(UserError, match=re.escape(message)):
        model.predict(export, sla=SLA | changes)


def test_a_case_without_a_priority_is_named(model, export):
    newest = export["case_id"].max()
    with pytest.warns(UserWarning, match=f"priority is empty in 1 open case.*'{newest}'"):
        table = model.predict(export.assign(priority=export["priority"].mask(export["case_id"] == newest)))
    assert table["case_id"][table["deadline"].isna() & table["late_probability"].isna()].tolist() == [newest]


def test_a_deadline_or_none_replaces_the_sla_of_the_run(model, export):
    assert "sla_status" not in model.predict(export, deadline=14) and "deadline" not in model.predict(
        export, sla="none"
    )
    with pytest.raises(UserError, match="either `sla` or `deadline`"):
        model.predict(export, deadline=14, sla=SLA)


def test_a_subset_gets_the_same_rows(model, export):
    trained = TrainedModel(model.predictor, "", EXPORT_TIME, {})
    snapshot = Snapshot(trained, model.predictor.preprocessor.read(export), {"as_of": None, "interval": 0.8})
    expected = snapshot.table.drop_duplicates("sla_status")
    actual = pd.concat([snapshot.predict([case_id]) for case_id in expected["case_id"]])
    pd.testing.assert_frame_equal(actual.reset_index(drop=True), expected.reset_index(drop=True), rtol=1e-3, atol=1e-5)


def test_a_model_without_an_sla_takes_one_without_a_milestone(trained, claims):
    model = ppm_lightning.load(trained)
    expected = model.predict(claims, deadline=14)
    pd.testing.assert_frame_equal(model.predict(claims, sla={"within": "14d"})[expected.columns], expected)
    with pytest.raises(UserError, match="has not learnt the time to the SLA's milestone"):
        model.predict(claims, sla={"within": "14d", "until": "Pay claim"})
    with pytest.raises(UserError, match=r"Fit a model with `data.timezone=Asia/Tokyo`"):
        model.predict(claims, sla={"within": "14d", "calendar": "JP"}, timezone="Asia/Tokyo")


@pytest.mark.slow
def test_the_commands_work_on_a_run_with_an_sla(ppm, run, model, export, tmp_path):
    run = shutil.copytree(run, tmp_path / "run")
    assert "sla time" in ppm("test", "--ckpt_path", run)
    rows = read_table(run / "test_predictions.csv").query("prefix_length == 1").dropna(subset="true_sla_time_days")
    table = model.predict(export, keep_columns="priority").set_index("case_id").loc[rows["case_id"]]
    hours = table["priority"].map(LIMIT_HOURS) - table["sla_hours_left"]
    assert len(rows) > 100 and (24 * rows["true_sla_time_days"]).tolist() == pytest.approx(hours.tolist())
    ppm("report", run)
    ppm("export", "--ckpt_path", run, "--output=model.onnx")
    assert "bin_edges_days" in json.loads((tmp_path / "model.json").read_text())["outputs"]["sla_time"]

    export_log(simulate_log(4), EXPORT_TIME + timedelta(weeks=4)).to_csv("later.csv", index=False)
    ppm("test", "--ckpt_path", run, "--data.path=later.csv", "--output=later")
    scores = json.loads((tmp_path / "later" / "metrics.json").read_text())
    assert scores["test/monitoring/sla_time/interval_coverage/recent"] == pytest.approx(0.8, abs=0.15)

    assert "differs from the checkpoint's" in ppm.run_and_expect_error("fit", "--ckpt_path", run, "--sla={within: 1d}")
    assert "Trained to epoch 9" in ppm("fit", "--ckpt_path", run, "--trainer.max_epochs=9", "--refit=false")
    rerun = ppm.fit(tmp_path, "--config", run / "config.yaml", "--refit=false", "--ensemble_size=2", epochs=1)
    ppm("predict", "--ckpt_path", rerun, "--config", rerun / "config.yaml")
    deadlines = read_table(rerun / "predictions.csv").set_index("case_id")["deadline"][table.index]
    assert pd.to_datetime(deadlines, utc=True).tolist() == table["deadline"].tolist()


@pytest.mark.parametrize(
    ("sla", "message"),
    [
        ("{within: 4h, until: Resolved}", "'until' names 'Resolved', which the log does not have. Its activities are"),
        ("{within: 4h, pause_after: Ask}", "'pause_after' names 'Ask'"),
        ("{within: {by: priority, values: {high: 4h, normal: 8h}}}", "no limit for priority 'low'"),
        ("{within: 4h, until: Open}", "No training case gives a target for 'sla_time'"),
    ],
)
def test_fit_rejects_an_sla_that_does_not_fit_the_log(ppm, run, sla, message):
    assert message in ppm.run_and_expect_error("fit", f"--data.path={run.parents[1]}/export.csv", f"--sla={sla}")


@pytest.mark.slow
def test_a_backfilled_priority_sets_the_limit_but_is_no_feature(capsys):
    cases = {n: [("a", n), ("m", n + 10), ("z", n + 11)] for n in range(120)}
    log = make_log({n: [event for event in events if event[1] < 120] for n, events in cases.items()})
    log["priority"] = np.where(log["case_id"] < 109, 2, np.nan)  # It is filled in when a case ends.
    sla = {"until": "m", "within": {"by": "priority", "values": {2: "20d"}, "default": "2d"}, "calendar": "NO"}
    options = {"data": {"end_activities": "z"}, "model": {"tasks": ["sla_time"]}, "trainer": {"max_epochs": 1}}
    model = ppm_lightning.fit(log, sla=sla, refit=False, **options)
    assert "'priority' is not used as a feature" in capsys.readouterr().out
    assert model.predictor.preprocessor.encoder.attributes == []
    assert model.predict(log, explain=True)["overdue"].sum() == 7  # Cases 109 to 115.
    assert ppm_lightning.load(model.checkpoint).predictor.resolve_sla() == model.predictor.resolve_sla(sla)


@pytest.mark.slow
def test_probabilities_after_a_wait_match_a_known_distribution_under_censoring():
    """The milestone takes an exponential time with a mean of 20 days, so 40% of the cases are censored."""
    rng, now = np.random.default_rng(0), 45
    starts, durations = np.sort(rng.uniform(0, now, 1500)), rng.exponential(20, 1500)
    cases = {
        index: [event for event in [("a", start), ("m", start + days), ("z", start + days + 3)] if event[1] <= now]
        for index, (start, days) in enumerate(zip(starts, durations, strict=True))
    }
    options = {"data": {"end_activities": ["z"]}, "model": {"tasks": ["next_time"], "distributions": False}}
    log = make_log(cases)
    model = ppm_lightning.fit(log, sla={"until": "m", "within": "25d"}, trainer={"max_epochs": 5}, **options)
    table = model.predict(log).query("sla_status == 'running' and not overdue")
    expected = np.exp(-table["sla_hours_left"] / 24 / 20)
    assert len(table) > 400 and (table["late_probability"] - expected).abs().mean() < 0.05
