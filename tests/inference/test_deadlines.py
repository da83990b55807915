"""A due date for each case, business days, and the order of urgency."""

from datetime import date, datetime, timedelta

import numpy as np
import pandas as pd
import pytest
from helpers import make_log
from hypothesis import given
from hypothesis import strategies as st

import ppm_lightning
from ppm_lightning.calendars import find_working_days
from ppm_lightning.errors import UserError
from ppm_lightning.inference.business_days import add_business_days
from ppm_lightning.logs.demo import demo_log

NOW = pd.Timestamp("2024-02-20 12:00", tz="UTC")
LOG = demo_log(250).query("timestamp <= '2024-02-20 12:00'")
STARTS = LOG.groupby("case_id")["timestamp"].first().dt.tz_localize("UTC")
DAYS = pd.Series(np.resize([2, 5.5, 9, 30], len(STARTS)), STARTS.index)
DUE = STARTS + pd.to_timedelta(DAYS, "D")
# New Year, Good Friday, Easter Monday, Ascension, Whit Monday and Christmas. King's Day fell on a Saturday.
DUTCH_HOLIDAYS = {date(2024, *day) for day in [(1, 1), (3, 29), (4, 1), (5, 9), (5, 20), (12, 25), (12, 26)]}


@pytest.fixture(scope="module")
def model(_trained_once):
    return ppm_lightning.load(_trained_once)


def predict(model, log=LOG, **options):
    return model.predict(log, as_of=NOW, **options).set_index("case_id")


@pytest.mark.parametrize(
    "values",
    [DAYS, DAYS.astype(str), DUE, DUE.dt.tz_convert("Asia/Tokyo"), DUE.dt.strftime("%d.%m.%Y %H:%M:%S")],
    ids=["days", "days as text", "timestamps", "another zone", "timestamps as text"],
)
@pytest.mark.parametrize("source", ["log", "case table"])
def test_a_column_gives_each_case_its_deadline(model, values, source):
    if source == "log":
        rows = predict(model, LOG.join(values.rename("Due"), on="case_id"), deadline="due")
    else:
        rows = predict(model, deadline="due", case_table=values.rename("Due").reset_index())
    assert (rows["deadline"] == DUE[rows.index]).all()
    cases = rows.index[DAYS[rows.index] == 9]
    expected = predict(model, deadline=9)["late_probability"][cases]
    assert rows["late_probability"][cases].tolist() == pytest.approx(expected.tolist())


@pytest.mark.parametrize(
    ("deadline", "due", "is_overdue"),
    [
        ("2024-03-31", "2024-03-31 23:59:59", False),
        (date(2024, 3, 31), "2024-03-31 23:59:59", False),
        ("written", "2024-03-31 23:59:59", False),
        ("typed", "2024-03-31 23:59:59", False),
        ("2024-03-30", "2024-03-30 23:59:59", True),
        ("2024-03-31 00:00", "2024-03-31 00:00", True),
    ],
)
def test_a_case_that_is_due_on_a_date_has_all_of_that_day(model, deadline, due, is_overdue):
    """The clocks go forward on 31 March, so that day has 23 hours."""
    log = make_log({"a": [("Register claim", 0.5)]}, start="2024-03-31")
    log = log.assign(resource="portal", written="31.03.2024", typed=pd.Timestamp("2024-03-31"))
    row = model.predict(log, deadline=deadline, timezone="Europe/Amsterdam").iloc[0]
    assert (row["deadline"], row["overdue"]) == (pd.Timestamp(due, tz="Europe/Amsterdam"), is_overdue)


def test_cases_that_can_be_saved_come_before_overdue_and_finished_ones(model):
    has_none = STARTS.index[-2:]
    rows = predict(model, LOG.join(DAYS.drop(has_none).rename("days"), on="case_id"), deadline="days")
    is_open, ends = rows["status"] == "open", LOG.groupby("case_id")["timestamp"].last().dt.tz_localize("UTC")
    is_overdue = ends[rows.index].mask(is_open, NOW) > DUE.drop(has_none).reindex(rows.index)
    assert rows["overdue"].equals(is_overdue) and rows["late_probability"][has_none].isna().all()
    groups = np.select([~is_open, is_overdue, rows.index.isin(has_none)], [3, 2, 1], 0)
    assert set(groups) == {0, 1, 2, 3} and (np.diff(groups) >= 0).all()
    assert rows["late_probability"][groups == 0].is_monotonic_decreasing
    assert rows["deadline"][groups == 2].is_monotonic_increasing


@pytest.mark.parametrize("days", [[30, None], [None, None]])
def test_the_terminal_counts_the_cases_without_a_deadline(ppm, trained, days):
    log = make_log({"a": [("Register claim", 0)], "b": [("Register claim", 1)]})
    log.assign(resource="portal", days=days).to_csv("two.csv", index=False)
    stdout = ppm("predict", "--ckpt_path", trained, "--data.path=two.csv", "--deadline=days")
    assert f"Without a deadline: {days.count(None)}." in stdout and "nan" not in stdout


def test_a_deadline_that_was_moved_counts_as_it_stood_then(model):
    log = make_log({"a": [("Register claim", 0), ("Check documents", 1), ("Assess claim", 3)]})
    log = log.assign(resource="portal", days=[5, None, 20])
    due = [model.predict(log, as_of=now, deadline="days")["deadline"][0].day for now in ("2024-01-03", "2024-01-05")]
    assert due == [6, 21]


def test_business_days_skip_easter_and_keep_the_local_clock(model):
    log = make_log({"a": [("Register claim", 14 / 24)]}, start="2024-03-28").assign(resource="portal")
    rows = model.predict(log, deadline=3, calendar="nl", timezone="Europe/Amsterdam")
    assert rows["deadline"][0] == pd.Timestamp("2024-04-04 15:00", tz="Europe/Amsterdam")


@pytest.mark.parametrize(
    ("calendar", "start", "expected"),
    [
        ("CN", "2025-09-26", "2025-09-28"),  # That Sunday was worked in exchange for National Day.
        ("AE", "2021-06-03", "2021-06-06"),  # The weekend was Friday and Saturday until 2022.
        ("AE", "2022-06-02", "2022-06-03"),
        ("DE-Augsburg", "2024-08-07", "2024-08-09"),  # Only that city has the Peace Festival.
        ("de-augsburg", "2024-08-07", "2024-08-09"),
        ("DE-BY", "2024-08-07", "2024-08-08"),
    ],
)
def test_the_next_business_day_follows_the_calendar_of_its_year_and_region(calendar, start, expected):
    (due,) = add_business_days(pd.array([pd.Timestamp(f"{start} 10:00Z")]), np.ones(1), calendar)
    assert due == pd.Timestamp(f"{expected} 10:00Z")


def test_working_days_are_found_by_the_local_date():
    times = pd.DatetimeIndex(["2024-03-28 23:30", "2024-03-29 00:30", None, "2025-01-02"], tz="Europe/Amsterdam")
    assert find_working_days("NL", times).tolist() == [True, False, False, True]


@given(start=st.integers(0, 300 * 24), hours=st.integers(1, 30 * 24))
def test_business_days_agree_with_walking_hour_by_hour(start, hours):
    def is_working(time):
        return time.weekday() < 5 and time.date() not in DUTCH_HOLIDAYS

    time = start_time = datetime(2024, 1, 1) + timedelta(hours=start)
    remaining = hours
    while remaining or not is_working(time):
        remaining -= is_working(time)
        time += timedelta(hours=1)
    (due,) = add_business_days(pd.array([pd.Timestamp(start_time, tz="UTC")]), np.array([hours / 24]), "NL")
    assert due == pd.Timestamp(time, tz="UTC")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"deadline": "promised"}, "other columns are 'days', 'due', 'mixed', 'serial'"),
        ({"deadline": "mixed"}, "claim-0001' is 'soon'"),
        ({"deadline": "serial"}, "'45418' in the deadline of case"),
        ({"deadline": "urgency"}, "column 'urgency' holds neither days nor dates, but 'high', '2 - low'"),
        ({"deadline": -3}, "days that a case may last"),
        ({"deadline": "14 days"}, "without a unit"),
        ({"deadline": "days", "calendar": "Holland"}, "such as NL"),
        ({"deadline": "days", "calendar": "DE-XX"}, "BY"),
        ({"calendar": "XX"}, "such as NL"),
    ],
)
def test_an_invalid_deadline_is_rejected(model, options, message):
    mixed = DAYS.astype(str).mask(DAYS.index == "claim-0001", "soon")
    columns = pd.DataFrame({"days": DAYS, "due": DUE, "mixed": mixed, "serial": 45418})
    columns["urgency"] = np.resize(["high", "2 - low"], len(columns))
    with pytest.raises(UserError, match=message):
        predict(model, LOG.join(columns, on="case_id"), **options)
