"""A model reads a later export as it read its training log, or refuses it."""

import os
import time
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sqlalchemy
from helpers import ROOT, read_table
from hypothesis import given, settings
from hypothesis import strategies as st

import ppm_lightning
from ppm_lightning.logs.demo import demo_log

GERMAN = {"sep": ";", "index": False, "date_format": "%d.%m.%Y %H:%M:%S"}


def make_german_log():
    """With whole amounts in German thousands, padded ids, a flag, and a start before each completion."""
    log, rng = demo_log(200), np.random.default_rng(0)
    case = pd.factorize(log["case_id"])[0]
    amounts = pd.Series(rng.integers(50, 999, 200)[case] * 10 + 1).mask(case == 0, 1200).map("{:,}".format)
    log = log.assign(
        case_id=pd.Series(case).map("{:06}".format),
        activity=log["activity"].replace({"Check documents": "Prüfen"}),
        resource=pd.Series(pd.factorize(log["resource"])[0] + 100).map("{:04}".format),
        amount=amounts.str.replace(",", "."),
        urgent=np.where(case % 3, "TRUE", "FALSE"),
    )
    starts = log.assign(timestamp=log["timestamp"] - pd.Timedelta(seconds=5), lifecycle="start")
    return pd.concat([starts, log.assign(lifecycle="complete")]).sort_index(kind="stable").reset_index(drop=True)


LOG = make_german_log()


@pytest.fixture(scope="module")
def run(ppm, tmp_path_factory):
    directory = tmp_path_factory.mktemp("german")
    LOG.to_csv(directory / "log.csv", **GERMAN)
    return ppm.fit(directory, f"--data.path={directory / 'log.csv'}", "--data.attributes=[amount,urgent]")


@pytest.fixture(scope="module")
def model(run):
    return ppm_lightning.load(run)


def predict_export(model, log, **options):
    log.to_csv("later.csv", **GERMAN)
    return model.predict("later.csv", **options)


@settings(max_examples=15)
@given(case=st.integers(0, 199), events=st.integers(1, 4))
def test_a_case_is_predicted_the_same_alone_as_in_any_file(model, case, events):
    single_case = LOG[LOG["case_id"] == f"{case:06}"].head(2 * events)
    now, predictions = (
        single_case["timestamp"].max(),
        ["next_activity", "next_activity_probability", "remaining_time_days", "case_start"],
    )
    full = predict_export(model, pd.concat([LOG[LOG["case_id"] != f"{case:06}"], single_case]), as_of=now).tail(1)
    pd.testing.assert_frame_equal(
        predict_export(model, single_case)[predictions], full[predictions].reset_index(drop=True), rtol=1e-4
    )


def test_a_case_that_has_only_begun_is_open_and_has_no_events(ppm, run):
    LOG.head(1).to_csv("later.csv", **GERMAN)
    assert "Open cases: 1" in ppm(
        "predict", "--ckpt_path", run, "--data.path=later.csv", "--output=out.csv", "--deadline=3"
    )
    assert read_table("out.csv")[["case_id", "prefix_length", "status"]].to_numpy().tolist() == [["000000", 0, "open"]]


@pytest.mark.parametrize(
    "changes",
    [
        {"amount": LOG["amount"] + " EUR"},
        {"amount": LOG["amount"].str.replace(".", "")},
        {"urgent": LOG["urgent"].str.capitalize()},
        {"resource": LOG["resource"].astype(int)},
        {"activity": LOG["activity"].str.upper()},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_plain_respelling_changes_no_prediction(model, changes):
    respelled, original = predict_export(model, LOG.assign(**changes)), predict_export(model, LOG)
    pd.testing.assert_frame_equal(respelled, original)


@pytest.mark.parametrize(
    ("later", "message"),
    [
        (LOG.drop(columns="amount"), "reads 'amount', which this log lacks"),
        (LOG.drop(columns="resource"), "reads 'resource'"),
        (LOG.assign(amount="high"), "'amount' as numbers, but here it holds 'high'"),
        (LOG.assign(urgent="ja"), "none of the values of 'urgent'"),
        (LOG.assign(activity="Schritt " + LOG["resource"]), "activity that the model does not know"),
        (LOG.replace({"Prüfen": "Prüfen".encode().decode("cp1252")}), "wrong encoding"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_does_not_fit_is_rejected(ppm, run, later, message):
    later.assign(case_id="new" + later["case_id"]).to_csv("later.csv", **GERMAN)
    for command in ("predict", "test"):
        assert message in ppm.run_and_expect_error(command, "--ckpt_path", run, "--data.path=later.csv")


def test_a_few_new_values_are_normal(model):
    later = LOG.replace({"Reject claim": "Decline claim", "0101": "0999"})
    assert predict_export(model, later)["days_left"].count() == 200


def test_a_trained_case_is_not_scored_after_a_spreadsheet_has_shortened_its_id(ppm, run):
    LOG.assign(case_id=LOG["case_id"].astype(int)).to_csv("later.csv", **GERMAN)
    ppm("test", "--ckpt_path", run, "--data.path=later.csv", "--output=out")
    assert read_table("out/test_predictions.csv")["case_id"].astype(int).min() == 160


def test_a_mistyped_end_activity_is_rejected_when_predicting(ppm, run):
    assert "'Close clam'" in ppm.run_and_expect_error("predict", "--ckpt_path", run, "--data.end_activities=Close clam")


def test_now_is_the_local_clock_where_times_have_no_zone(trained, monkeypatch):
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    time.tzset()
    try:
        log = pd.DataFrame({"case_id": "a", "activity": ["Register claim", "Check documents"], "resource": "portal"})
        log["timestamp"] = pd.Timestamp.now() - pd.to_timedelta([120, 60], "min")
        (row,) = ppm_lightning.load(trained).predict(log, as_of="now").itertuples()
    finally:
        monkeypatch.undo()
        time.tzset()
    assert row.prefix_length == 2 and (row.as_of - row.last_event_time).total_seconds() == pytest.approx(3600, abs=600)


@pytest.mark.parametrize("outlier", ["2099-12-31", "1970-01-01"])
@pytest.mark.slow
def test_an_outlier_date_does_not_set_now_and_is_not_a_target(ppm, claims, outlier):
    log = pd.read_csv(claims, parse_dates=["timestamp"])
    log.loc[[30, len(log) - 300], "timestamp"] = pd.Timestamp(outlier)
    log.to_csv("log.csv", index=False)
    assert outlier in ppm("fit", "--data.path=log.csv", "--trainer.max_epochs=8", "--data.batch_size=128")
    model = ppm_lightning.load("lightning_logs/version_0")
    rows, clean = (model.predict(each, only_open=True) for each in ("log.csv", claims))
    assert set(rows["case_id"]) - set(log["case_id"][[30, len(log) - 300]]) == set(clean["case_id"])
    assert rows["as_of"][0] == clean["as_of"][0] and model.test()["test/remaining_time/mae_days"] < 4
    assert max(float(task.state["edges"].max()) for task in model.predictor.tasks[1:]) < 100


def test_a_time_column_that_never_changes_is_rejected(ppm):
    columns = ["--data.case_column=ticket", "--data.activity_column=state", "--data.timestamp_column=opened"]
    assert "'opened' never changes" in ppm.run_and_expect_error(
        "fit", f"--data.path={ROOT}/tests/fixtures/exports/one_time_per_case.csv", *columns
    )


def test_a_case_table_gives_features_outcomes_status_and_deadlines(ppm, claims):
    last = pd.read_csv(claims).groupby("case_id")["activity"].last()
    cases = pd.DataFrame({"state": np.where(last == "Close claim", "done", "open"), "sla": 9}, last.index)
    cases.assign(size=np.arange(250) % 7, result=np.where(np.arange(250) % 2, "won", "lost")).to_excel("cases.xlsx")
    options = [
        "--data.attributes=size",
        "--data.outcome={column: result}",
        "--data.finished={column: state, positive: done}",
    ]
    run = ppm.fit(".", f"--data.path={claims}", "--data.case_table=cases.xlsx", *options)
    ppm("predict", "--ckpt_path", run, "--deadline=sla", "--only_open")
    rows = read_table(run / "predictions.csv")
    assert set(rows["case_id"]) == set(last.index[last != "Close claim"]) and rows["late_probability"].notna().all()
    assert set(rows["outcome"]) <= {"won", "lost"}
    assert "'size', which this log lacks" in ppm.run_and_expect_error(
        "predict", "--ckpt_path", run, f"--data.path={claims}"
    )


@pytest.mark.parametrize("backend", ["sqlite", "postgresql"])
@pytest.mark.slow
def test_from_a_database_to_a_database(ppm, claims, backend):
    url = os.environ.get("PPM_TEST_POSTGRES") if backend == "postgresql" else f"sqlite:///{Path('shop.db').absolute()}"
    if not url:
        pytest.skip("PPM_TEST_POSTGRES does not name a PostgreSQL database")
    engine = sqlalchemy.create_engine(url.replace("postgresql:", "postgresql+psycopg:"), poolclass=sqlalchemy.NullPool)
    events, predictions = (f"{name}_{uuid.uuid4().hex}" for name in ("events", "answers"))
    pd.read_csv(claims).to_sql(events, engine, index=False)
    source = [f"--data.path={url}", f"--data.query=SELECT * FROM {events}"]
    run = ppm.fit(".", *source)
    stdout = ppm("predict", "--ckpt_path", run, *source, f"--output={url}", f"--table={predictions}")
    expected = ppm_lightning.load(run).predict(claims)
    assert pd.read_sql_table(predictions, engine)["days_left"].tolist() == pytest.approx(expected["days_left"].tolist())

    stdout += ppm("test", "--ckpt_path", run, *source) + ppm("report", run) + ppm("fit", *source, "--print_config")
    stdout += ppm.run_and_expect_error("predict", "--ckpt_path", run, *source, f"--output={url}", f"--table={events}")
    stdout += ppm.run_and_expect_error("fit", *source, f"--trainer.max_epochs={url}")
    assert "never connects" in ppm.run_and_expect_error("predict", "--ckpt_path", run)
    assert len(pd.read_sql_table(events, engine)) == len(pd.read_csv(claims))
    assert events.encode() not in (run / "checkpoints" / "best.ckpt").read_bytes()
    if password := sqlalchemy.make_url(url).password:
        assert password not in stdout
        assert not [path for path in Path().rglob("*") if path.is_file() and password.encode() in path.read_bytes()]
