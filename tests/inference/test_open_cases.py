"""The analyst's job: export the log today, and ask about the cases that are still running."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import make_log, read_table
from processes import simulate

import ppm_lightning
from ppm_lightning.data import EventLogDataModule
from ppm_lightning.errors import UserError
from ppm_lightning.logs.demo import demo_log

DAY = pd.Timedelta(days=1)
NEW_COLUMNS = {"as_of", "case_start", "last_activity", "last_event_time", "open_probability", "stalled", "days_left"}


def export_at_fraction(log, fraction=0.6):
    """The export, and the true days left of each case that is open in it."""
    now = log["timestamp"].quantile(fraction, interpolation="lower")
    export, remaining = log[log["timestamp"] <= now], (log.groupby("case_id")["timestamp"].max() - now) / DAY
    return export, remaining[(remaining > 0) & remaining.index.isin(export["case_id"])]


@pytest.fixture(scope="module", params=[True, False], ids=["distributions", "L1"])
def offers(request, tmp_path_factory):
    """A process whose usual last activity is also a wait: the model, its export and the truth."""
    export, remaining = export_at_fraction(simulate("silent_offers", cases=2000))
    trainer = {"default_root_dir": tmp_path_factory.mktemp("offers"), "max_epochs": 12}
    return ppm_lightning.fit(export, model={"distributions": request.param}, trainer=trainer), export, remaining


@pytest.mark.slow
def test_open_probabilities_add_up_and_fall_with_the_idle_time(offers):
    model, export, remaining = offers
    rows = model.predict(export).set_index("case_id")
    assert rows["open_probability"].sum() == pytest.approx(len(remaining), rel=0.2)
    sent = rows[rows["last_activity"] == "Send offer"].sort_values("last_event_time")["open_probability"]
    assert sent.is_monotonic_increasing and sent.iloc[0] < 0.01 and sent.iloc[-1] == pytest.approx(0.45, abs=0.08)


@pytest.mark.slow
def test_the_predictions_count_from_now_and_agree_with_each_other(offers):
    model, export, remaining = offers
    rows = model.predict(export).set_index("case_id")
    idle, cases = (rows["as_of"] - rows["last_event_time"]) / DAY, export.groupby("case_id")
    assert set(rows) > NEW_COLUMNS and (rows["as_of"] == export["timestamp"].max().floor("us")).all()
    assert rows["last_activity"].tolist() == cases["activity"].last().tolist()
    assert rows["case_start"].tolist() == cases["timestamp"].first().dt.floor("us").tolist()
    for end in ("", "_low", "_high"):
        expected = (rows[f"remaining_time_days{end}"] - idle).where(rows["open_probability"] >= 0.05, 0)
        np.testing.assert_allclose(rows[f"days_left{end}"], expected, atol=1e-4)
        assert rows[f"next_time_days{end}"].between(idle, rows[f"remaining_time_days{end}"]).all()
    assert (
        remaining.between(rows["days_left_low"][remaining.index], rows["days_left_high"][remaining.index]).mean() > 0.65
    )

    # A deadline at the median, or at an end of the interval, is missed with the probability that those stand for.
    is_open = rows.index[(rows["status"] == "open") & (rows["days_left_low"] > 0.01)]
    for column, probability in (("days_left", 0.5), ("days_left_low", 0.9), ("days_left_high", 0.1)):
        due = rows["as_of"] + pd.to_timedelta(rows[column].astype(float), "D")
        late = model.predict(export, deadline=due, end_activities="none").set_index("case_id")["late_probability"][
            is_open
        ]
        assert len(late) > 20 and late.median() == pytest.approx(probability, abs=0.01)


@pytest.mark.slow
def test_a_case_past_its_deadline_is_late(offers):
    model, export, _ = offers
    rows = model.predict(export, deadline=10, only_open=True)
    assert rows["overdue"].tolist() == (rows["as_of"] - rows["case_start"] > 10 * DAY).tolist()
    overdue = rows[rows["overdue"]]
    may_have_ended_in_time = overdue["status_uncertain"] & (overdue["last_event_time"] <= overdue["deadline"])
    expected = overdue["open_probability"].where(may_have_ended_in_time, 1)
    assert set(may_have_ended_in_time) == {True, False}
    np.testing.assert_allclose(overdue["late_probability"], expected)


@pytest.mark.slow
def test_the_wait_changes_the_prediction_as_the_true_distribution_says():
    """Half of the cases wait about a day and then "pay", and the others about 20 days and then "remind"."""
    rng = np.random.default_rng(0)
    steps = [
        ("pay", rng.uniform(0.5, 1.5)) if rng.random() < 0.5 else ("remind", rng.uniform(15, 25)) for _ in range(1500)
    ]
    log = make_log({n: [("bill", n / 4), (step, n / 4 + wait)] for n, (step, wait) in enumerate(steps)})
    model = ppm_lightning.fit(export_at_fraction(log, 0.9)[0], data={"batch_size": 128})
    rows = model.predict(make_log({"five": [("bill", 335)], "twelve": [("bill", 328)], "new": [("bill", 340)]}))
    assert rows["next_activity"].tolist()[:2] == ["remind"] * 2 and rows["next_activity_probability"][2] < 0.7
    assert rows["days_left"].tolist()[:2] == pytest.approx([15, 8], abs=1.5)


def test_a_stalled_case_stays_open(trained, claims):
    log = pd.read_csv(claims)
    log = log[(log["case_id"] != "claim-0003") | (log.groupby("case_id").cumcount() < 2)]
    rows = ppm_lightning.load(trained).predict(log, only_open=True).set_index("case_id")
    assert rows["stalled"]["claim-0003"] and rows["stalled"].mean() < 0.3 and rows["days_left"]["claim-0003"] > 0


@pytest.mark.parametrize("process", ["slow_payers", "migration"])
@pytest.mark.slow
def test_a_log_that_is_younger_than_its_waits_asks_for_its_ends(ppm, process):
    export, remaining = export_at_fraction(simulate(process), 0.8)
    export.to_csv("log.csv", index=False)
    assert "--data.end_activities" in ppm.run_and_expect_error("fit", "--data.path=log.csv")
    stdout = ppm("fit", "--data.path=log.csv", "--data.end_activities=Close", "--trainer.max_epochs=1")
    assert f"Taken as open: {len(remaining)} cases" in stdout and "end with 'Close'" in stdout


@pytest.mark.parametrize("process", ["silent_offers", "reopened"])
@pytest.mark.parametrize("fraction", [0.4, 0.8])
def test_a_mature_log_is_not_asked_about(process, fraction):
    export, remaining = export_at_fraction(simulate(process), fraction)
    assert EventLogDataModule(export).statuses["open_probability"].sum() == pytest.approx(len(remaining), rel=0.25)


@pytest.mark.slow
def test_open_cases_remove_the_censoring_bias():
    """Finished cases alone would say a third of the truth."""
    rng = np.random.default_rng(0)
    starts, lengths = np.sort(rng.uniform(0, 100, 1500)), rng.exponential(60, 1500)
    log = make_log(
        {n: [("a", start), ("z", start + days)] for n, (start, days) in enumerate(zip(starts, lengths, strict=True))}
    )
    export = log[log["timestamp"] <= log["timestamp"].min() + 100 * DAY]
    model = ppm_lightning.fit(export, data={"end_activities": "z"})
    assert np.median(lengths[starts + lengths < 100]) < 22
    assert model.predict(make_log({"new": [("a", 100)]}))["days_left"][0] == pytest.approx(60 * np.log(2), rel=0.25)


@pytest.mark.slow
def test_a_user_who_knows_which_cases_are_finished_can_say_so(ppm, claims):
    log = pd.read_csv(claims)
    log["Status"] = np.where(log["case_id"].str[-1] == "0", "Active", "CLOSED")
    log.to_csv("log.csv", index=False)
    run = ppm.fit(".", "--data.path=log.csv", "--data.finished={attribute: status, equals: Closed}")
    model = ppm_lightning.load(run)
    assert model.predict(log, only_open=True)["case_id"].str[-1].tolist() == ["0"] * 25
    assert len(model.predict(log.drop(columns="Status"), end_activities="none", only_open=True)) == 250
    with pytest.raises(UserError, match=r"`data\.finished` names 'status'"):
        model.predict(log.drop(columns="Status"))
    assert "--data.finished matches no case" in ppm.run_and_expect_error(
        "fit", "--data.path=log.csv", "--data.finished={contains: X}"
    )
    assert "finished cases" in ppm.run_and_expect_error("fit", "--data.path=log.csv", "--data.end_activities=none")


def test_a_deadline_can_be_a_column_of_days_or_of_times(trained, claims):
    model, log = ppm_lightning.load(trained), pd.read_csv(claims, parse_dates=["timestamp"])
    log["days"] = (log["case_id"].str[-1].astype(int) + 3).where(log["case_id"] != "claim-0250")
    log["due"] = (log.groupby("case_id")["timestamp"].transform("first") + log["days"] * DAY).astype("str")
    by_days, by_time = (model.predict(log, deadline=name).set_index("case_id") for name in ("days", "Due"))
    pd.testing.assert_frame_equal(by_days, by_time)
    assert by_days["late_probability"].isna().sum() == 1
    assert by_days["deadline"]["claim-0001"] - by_days["case_start"]["claim-0001"] == 4 * DAY


def test_testing_says_that_open_cases_are_left_out_and_predicting_that_an_export_is_stale(ppm, trained):
    stdout = ppm("test", "--ckpt_path", trained)
    still_open = (
        read_table(trained / "test_predictions.csv").groupby("case_id")["true_remaining_time_days"].count() == 0
    )
    counted = json.loads((trained / "metrics.json").read_text())["test/open_cases"]
    assert f"leave out the {counted} cases still open" in stdout and counted >= still_open.sum() > 0
    assert "stale" in ppm("predict", "--ckpt_path", trained, "--as_of=now")
    assert "stale" not in ppm("predict", "--ckpt_path", trained)


def test_the_default_model_has_trained_from_every_case():
    log = demo_log(100)
    model = ppm_lightning.fit(
        log.assign(resource=log["resource"].mask(log.index > len(log) - 9, "new")), trainer={"max_epochs": 1}
    )
    assert "new" in model.predictor.preprocessor.encoder.vocabularies["resource"] and model.test()["test/prefixes"] > 0
