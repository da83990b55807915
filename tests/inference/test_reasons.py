"""Reasons, on a simulation in which the causes of delay are known."""

import runpy

import pandas as pd
import pytest
from helpers import ROOT, read_table
from hypothesis import given
from hypothesis import strategies as st

import ppm_lightning
from ppm_lightning.errors import UserError
from ppm_lightning.inference import Predictor
from ppm_lightning.inference.detours import find_detours

PLANTED = runpy.run_path(str(ROOT / "benchmarks" / "planted.py"))
NOW = "2025-01-06"
RUNNING = PLANTED["truncate_during_wait"](PLANTED["make_planted_log"](400, seed=2), NOW)
CAUSES = RUNNING.groupby("case_id")["cause"].first()


@pytest.fixture(scope="module")
def run(ppm, tmp_path_factory):
    root, log = tmp_path_factory.mktemp("planted"), PLANTED["make_planted_log"](1500, seed=1)
    log.assign(is_fined=log["cause"] == "resource").to_csv(root / "log.csv", index=False)
    options = [f"--data.attributes={PLANTED['ATTRIBUTES']}", "--data.outcome={column: is_fined, positive: true}"]
    return ppm.fit(
        root, f"--data.path={root / 'log.csv'}", *options, "--data.batch_size=256", "--refit=false", epochs=10
    )


@pytest.fixture(scope="module")
def model(run):
    return ppm_lightning.load(run)


def explain(model, log, **options):
    return model.predict(log.assign(is_fined=None), as_of=NOW, explain=True, **options).set_index("case_id")


@pytest.fixture(scope="module")
def rows(model):
    return explain(model, RUNNING)


@pytest.mark.slow
def test_the_planted_cause_comes_first_and_noise_does_not(rows):
    fractions = PLANTED["compute_detection_rates"](rows.reset_index(), RUNNING)
    assert fractions.pop("noise") < 0.05
    assert min(fractions.values()) >= 0.8, str(fractions)
    # The only true effect in a case without a cause: a checker other than Dana saves time over an unknown one.
    no_cause = rows["reason_1"][CAUSES == "none"]
    assert no_cause.str.fullmatch(r"nothing unusual|Check done by (Ali|Bo|Chen): -.*").mean() > 0.8


@pytest.mark.slow
def test_with_a_deadline_the_first_reason_is_what_makes_a_case_late(model):
    """A case without a cause takes 6 days, and one with a cause at least 14."""
    rows = explain(model, RUNNING, deadline=10)
    fractions = PLANTED["compute_detection_rates"](rows.reset_index(), RUNNING)
    assert fractions.pop("noise") < 0.05 and min(fractions.values()) >= 0.8, str(fractions)
    assert not rows.filter(regex="^reason_").stack().str.contains(": -").any()
    assert not (rows["reason_1"][rows["late_probability"] > 0.5] == "nothing unusual").any()
    # Waits vary by chance too, and a longer one truly raises the risk.
    assert rows["reason_1"][CAUSES == "none"].str.match("nothing unusual|wait").mean() > 0.8

    points = rows["reason_1"].str.extract(r"^amount .* late risk \+(\d+) points")[0].dropna().astype(float)
    typical = explain(model, RUNNING.assign(amount=1150), deadline=10)["late_probability"]
    assert (points - 100 * (rows["late_probability"] - typical)[points.index]).abs().median() < 5


@pytest.mark.slow
def test_a_typical_case_that_is_at_risk_has_its_deadline_as_its_reason(model):
    rows = explain(model, RUNNING, deadline=3).loc[CAUSES.index[CAUSES == "none"]]
    pattern = r"tight deadline: due in (\d+ hours|1(\.\d)? days?), with about [345](\.\d)? days to go"
    assert rows["reason_1"].str.fullmatch(pattern).mean() > 0.8, rows["reason_1"].tolist()


@pytest.mark.slow
def test_a_size_is_the_planted_delay_and_the_change_in_the_prediction(model, rows):
    cases = CAUSES.index[CAUSES == "amount"]
    sizes = rows["reason_1"][cases].str.extract(r"amount [\d,]+: \+([\d.]+) days")[0].astype(float)
    assert sizes.median() == pytest.approx(8, abs=2)
    baseline = explain(model, RUNNING.assign(amount=1150))
    assert (sizes - (rows["days_left"] - baseline["days_left"])[cases]).abs().median() < 0.5


@pytest.mark.slow
def test_the_outcome_has_reasons_of_its_own(rows):
    assert (
        rows["outcome_reason_1"][CAUSES == "resource"].str.fullmatch(r"Check done by Dana: \+\d+ points").mean() > 0.8
    )


@pytest.mark.slow
def test_the_resource_that_always_does_an_activity_is_no_reason(rows):
    assert not rows.filter(like="reason_").stack().str.contains("done by (?:portal|desk)").any()


@pytest.mark.slow
def test_a_backlog_is_named_while_it_lasts():
    """Nothing in a case's own events shows the spells in which `Review` is slow."""
    trainer = {"max_epochs": 6, "enable_checkpointing": False, "logger": False}
    log = PLANTED["make_backlog_log"](2000, seed=1)
    previous = log[log["timestamp"] < PLANTED["START"] + 7 * PLANTED["PERIOD"]]
    model = ppm_lightning.fit(previous, data={"batch_size": 256}, trainer=trainer)
    slow, calm = (PLANTED["get_period_reasons"](model, log, spell) for spell in (8, 7))
    actual = slow.str.extract(r"^a backlog after Check \(others lately waited ([\d.]+) days, .*: \+")[0].astype(float)
    assert actual.notna().mean() >= 0.8 and actual.median() == pytest.approx(12, abs=2)
    assert len(calm) > 5 and not calm.str.startswith("a backlog").any()


def test_a_long_earlier_wait_is_named_where_it_predicts_another(_trained_once):
    """In the demo, only large claims take long to assess, and those are inspected too."""
    model = ppm_lightning.load(_trained_once)
    times = pd.to_datetime(["2024-03-04 09:00", "2024-03-04 11:00", "2024-03-07 11:00"])
    # Without resources, since the portal and the handler are also signs of a claim's size.
    case = {"activity": ["Register claim", "Check documents", "Assess claim"], "resource": ""}
    row = model.predict(pd.DataFrame({"case_id": "a", "timestamp": times, **case}), explain=True).iloc[0]
    assert row["reason_1"].startswith("waited 3 days for Assess claim: +")


def test_rework_that_is_over_is_named_for_the_days_that_it_took(_trained_once):
    """The case is back on the usual path, so the rework hardly changes the days that are left."""
    activities = ["Register claim", "Check documents", "Request documents", "Receive documents", "Check documents"]
    times = ["11-18 09:00", "11-18 15:00", "11-18 15:30", "11-25 11:00", "11-25 15:00", "11-27 08:00"]
    case = {"case_id": "a", "activity": [*activities, "Assess claim"], "timestamp": [f"2024-{time}" for time in times]}
    model, log = ppm_lightning.load(_trained_once), pd.DataFrame(case).assign(resource="")
    assert model.predict(log, deadline=10, explain=True)["reason_1"][0].startswith("Request documents happened: +")
    row = model.predict(log, explain=True).iloc[0]
    assert row.filter(like="reason_").str.fullmatch("Request documents happened: (.*, )?7 days lost").any()


@pytest.mark.slow
def test_explaining_changes_no_prediction_and_leaves_out_finished_cases(model, rows):
    finished = PLANTED["make_planted_log"](2, seed=3).query("timestamp < @NOW")
    log = pd.concat([RUNNING[RUNNING["case_id"].isin(rows.index[:5])], finished])
    subset, plain = explain(model, log), model.predict(log.assign(is_fined=None), as_of=NOW).set_index("case_id")
    pd.testing.assert_frame_equal(subset[plain.columns], plain)
    assert subset["reason_1"].tolist() == [*rows["reason_1"][:5], "", ""]


@pytest.mark.slow
def test_the_report_ranks_the_causes_above_the_noise(ppm, run):
    ppm("test", "--ckpt_path", run)
    ppm("report", run)
    factors = read_table(run / "tables" / "importance_remaining_time.csv")["Factor"]
    assert {"amount", "channel", "who worked on it", "Escalate happened"} <= set(factors[:6])
    assert set(factors[:4]).isdisjoint(PLANTED["NOISE"])
    assert read_table(run / "tables" / "importance_outcome.csv")["Factor"][0] == "who worked on it"
    assert "not proven causes" in (run / "report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_a_model_with_nothing_to_explain_says_so(model):
    predictor = Predictor(model.predictor.preprocessor, model.predictor.network, model.predictor.tasks[:1])
    with pytest.raises(UserError, match="remaining_time or on an outcome"):
        predictor.predict(RUNNING, explain=True)


@given(st.lists(st.integers(0, 6), min_size=1, max_size=12), st.lists(st.integers(0, 6), min_size=6, max_size=6))
def test_a_case_without_a_detour_keeps_its_start_its_order_and_its_last_timestamp(path, successors):
    for detour in find_detours(tuple(path), [0, *successors], frequencies=[1] * 7):
        assert detour.codes[0] == path[0] and detour.codes != path and len(detour.codes) == len(detour.sources)
        assert detour.sources == sorted(detour.sources) and detour.sources[-1] == len(path) - 1


def test_rework_that_is_over_is_compared_with_the_case_before_it():
    (detour,) = find_detours((1, 2, 5, 2), successors=[0, 2, 3, 4, 0, 2], frequencies=[1] * 6)
    assert (detour.activity, detour.codes) == (5, [1, 2])
