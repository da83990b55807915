"""Ordinary exports that a naive reader would silently misread."""

import decimal
import uuid

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import ROOT, get_traces, make_log, write_file

from ppm_lightning.errors import UserError
from ppm_lightning.logs import ReadOptions, read_log
from ppm_lightning.logs.demo import demo_log
from ppm_lightning.logs.formats import excel

EXPORTS = ROOT / "tests" / "fixtures" / "exports"
DEMO = demo_log(60)


def read(text, **options):
    return read_log(write_file("log.csv", text), ReadOptions(**options))


def format_times(log):
    return log.events["timestamp"].dt.strftime("%d %H:%M").tolist()


@pytest.mark.parametrize("keys", [["timestamp"], ["case_id", "timestamp"]])
def test_a_file_that_runs_newest_first_keeps_its_ties_in_order(keys):
    daily = DEMO.assign(timestamp=DEMO["timestamp"].dt.floor("D")).drop_duplicates().sort_values(keys, kind="stable")
    assert get_traces(read_log(daily[::-1]).events) == get_traces(daily)


def test_an_order_column_is_compared_as_numbers():
    text = "case,activity,timestamp,nr\n1,c,2024-03-14,10\n1,d,2024-03-15,1\n1,b,2024-03-14,9\n"
    assert get_traces(read(text, order_column="nr").events) == {"1": ["b", "c", "d"]}
    with pytest.raises(UserError, match="'nr' must hold numbers, but has 'x'"):
        read(text.replace(",9", ",x"), order_column="nr")


def test_a_midnight_in_an_otherwise_ordered_file_is_a_bare_date():
    cases = {str(case): [("a", case + 0.5), ("b", case + (case > 0) * 0.75), ("c", case + 1.5)] for case in range(20)}
    log = read_log(make_log(cases))
    assert get_traces(log.events)["0"] == ["a", "b", "c"] and "no time of day" in log.notes[0]
    assert get_traces(read_log(make_log(cases).sample(frac=1, random_state=0)).events)["0"] == ["b", "a", "c"]


@pytest.mark.parametrize(
    ("header", "first", "second"),
    [
        ("Date,Uhrzeit,Duration", "14.03.2024,8:15,0:10", "14.03.2024,16:40,0:20"),
        ("timestamp,time", "2024-03-14 00:00:00,8:15 AM", "2024-03-14 00:00:00,4:40 PM"),
        ("Date,Time", "14.03.2024,08.15.00", "14.03.2024,16.40.00"),
        ("Date,Time", "14.03.2024 08:15,08:15", "14.03.2024 16:40,16:40"),
        ("Date,Time", "20240314,815", "20240314,1640"),
        ("Event Date,Start Time,End Time", "2024-03-14,07:00,08:15", "2024-03-14,09:00,16:40"),
        ("End Time,Event Time", "2024-03-20 12:00,2024-03-14 08:15", "2024-03-20 12:00,2024-03-14 16:40"),
        ("End Date,Date", ",2024-03-14 08:15", ",2024-03-14 16:40"),
    ],
)
def test_the_columns_that_hold_the_time(header, first, second):
    assert format_times(read(f"case,activity,{header}\n1,a,{first}\n1,b,{second}\n")) == ["14 08:15", "14 16:40"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("case,activity,date,at\n1,a,2024-03-14,08:15\n", "(?s)'at' could hold it.*`data.timestamp_column="),
        ("case,activity,date,start time,end time\n1,a,2024-03-14,22:00,02:00\n", "Row 2 ends after midnight"),
        ("case,activity,time\n1,a,08:15\n", "without a date"),
        ("case,activity,date,time\n1,a,2024-03-14,500\n", "could be hours, HHMM or HHMMSS"),
        ("case,activity,timestamp\n1,a,2024-03-14\n1,b,00.00.0000\n", "Row 3 has no value for 'timestamp'"),
        ("K1,Open,14.03.2024 08:00\nK1,Close,15.03.2024 08:00\n", "no header"),
        ("case;activity;timestamp\n4,50012E+11;a;2024-03-14\n", "'4,50012E\\+11'.*rounded"),
        ("ocel:eid,ocel:activity,ocel:timestamp\ne1,a,2024-03-14\n", "object-centric"),
        ("case,activity,timestamp\no1,a,2024-03-14\no2,a,2024-03-14\no1|o2,b,2024-03-15\n", "object-centric"),
        ("case,activity,timestamp\n,a,2024-03-14\n['o1' 'o2'],b,2024-03-15\n", "object-centric"),
        ("case,activity,date,hour\n1,a,2024-03-14,08:15\n1,b,2024-03-14,noon\n", "'2024-03-14 noon' in row 3"),
        ('[{"case": 1}]', "JSON"),
    ],
)
def test_ambiguous_tables_are_rejected(text, message):
    with pytest.raises(UserError, match=message):
        read(text)


def test_small_numbers_under_the_name_time_may_be_serial_dates():
    assert format_times(read("case,activity,time\n1,a,45365\n", timestamp_format="excel")) == ["14 00:00"]


def test_a_time_of_day_that_is_stored_as_a_duration():
    frame = pd.DataFrame({"case": 1, "activity": "a", "date": "2024-03-14", "time": pd.to_timedelta(["495min", "24h"])})
    assert format_times(read_log(frame)) == ["14 08:15", "15 00:00"]


def test_a_named_date_beside_a_time_column_is_noted():
    log = read("case,activity,UDATE,UTIME\n1,a,20240314,081500\n", timestamp_column="UDATE")
    assert "'[UDATE,UTIME]'" in log.notes[0]


def test_a_time_that_never_changes_within_a_case_is_rejected_for_training():
    log = read_log(EXPORTS / "one_time_per_case.csv", ReadOptions("ticket", "state", "opened"))
    with pytest.raises(UserError, match=r"'opened' never changes.*such as 'changed'"):
        log.require_times()
    read_log(EXPORTS / "one_time_per_case.csv", ReadOptions("ticket", "state", "changed")).require_times()


def test_a_status_is_not_a_lifecycle():
    log = read("case,activity,timestamp,status\n1,a,2024-03-14,Started\n1,b,2024-03-15,Completed\n")
    assert get_traces(log.events) == {"1": ["a", "b"]} and log.attributes == ["status"]


@pytest.mark.parametrize(
    "copy",
    [
        lambda log: pd.concat([log, log]),
        lambda log: pd.concat([log.iloc[:200], log.iloc[150:]]),
        lambda log: log.loc[log.index.repeat(3)],
        lambda log: pd.concat([log, log]).sample(frac=1, random_state=0),
    ],
    ids=["appended", "overlapping", "joined", "shuffled"],
)
def test_copied_rows_are_dropped_and_real_repeats_stay(copy):
    real = DEMO.loc[sorted([*DEMO.index, 5, 20])].reset_index(drop=True)
    assert get_traces(read_log(real).events) == get_traces(real)
    log = read_log(copy(real))
    assert get_traces(log.events) == get_traces(real) and "duplicate rows" in log.notes[0]


def test_rows_multiplied_by_a_join_are_noted():
    log = read_log(DEMO.merge(pd.DataFrame({"item": [1, 2]}), how="cross"))
    assert len(log.events) == 2 * len(DEMO) and "repeat another's case, activity and time" in log.notes[0]


def test_na_is_reported_only_for_a_far_longer_case():
    cases = {"1": [("a", 0), ("b", 1)], "2": [("a", 0), ("b", 1)]}
    assert not read_log(make_log({**cases, "NA": [("a", 0), ("b", 1)]})).notes
    assert "'NA' looks like a missing" in read_log(make_log({**cases, "NA": [("a", day) for day in range(5)]})).notes[0]


def test_ids_too_long_for_a_float_are_rejected():
    with pytest.raises(UserError, match="rounded"):
        read_log(make_log({1.2345678901234568e18: [("a", 0)]}))


def test_typed_cells_of_any_kind():
    key = uuid.UUID(int=1)
    cells = pa.table(
        {
            "case": pa.array([decimal.Decimal(10**19 + 1), decimal.Decimal(7)], pa.decimal128(38, 10)),
            "activity": pa.array(["Prüfung".encode(), b"Pay"]).dictionary_encode(),
            "timestamp": pa.array(np.array(["2024-03-14T08:00", "2024-03-15T08:00"], "datetime64[us]")),
            "resource": pa.array([2**60 + 1, None]),
            "amount": pa.array([decimal.Decimal("4.741"), None]),
            "key": pa.array([str(key), None], pa.large_string()),
        }
    )
    pq.write_table(cells, "log.parquet")
    for source in ("log.parquet", cells.to_pandas(types_mapper=pd.ArrowDtype)):
        events = read_log(source).events
        assert get_traces(events) == {str(10**19 + 1): ["Prüfung"], "7": ["Pay"]}
        assert events["resource"].tolist() == [str(2**60 + 1), ""]
        assert (events["amount"][0], events["key"][0]) == (4.741, str(key))
    pq.write_table(cells, "spark.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert format_times(read_log("spark.parquet", ReadOptions(timezone="Asia/Tokyo"))) == ["14 17:00", "15 17:00"]


@pytest.mark.parametrize("cell", ["Z1048576", "XFD2", "XFD1048576"])
def test_an_outlier_cell_is_removed_before_calamine_allocates_the_sheet(cell, monkeypatch):
    book = openpyxl.Workbook()
    for row in (["case", "activity", "timestamp"], *([case, "a", "2024-01-01"] for case in range(100))):
        book.active.append(row)
    book.active[cell] = "x"
    book.save("log.xlsx")
    read_rows, corners = excel._read_rows, []

    def record_corner(book, name):
        corners.append(book.get_sheet_by_name(name).end)
        return read_rows(book, name)

    monkeypatch.setattr(excel, "_read_rows", record_corner)
    log = read_log("log.xlsx")
    assert corners == [(100, 2)]
    assert log.events.shape == (100, 4) and cell in log.notes[0]


def test_traces_without_a_name():
    event = (
        '<event><string key="concept:name" value="a"/><date key="time:timestamp" value="2024-01-01T08:00:00Z"/></event>'
    )
    unnamed, named = f"<trace>{event}</trace>", f'<trace><string key="concept:name" value="x"/>{event}</trace>'
    assert list(get_traces(read_log(write_file("log.xes", f"<log>{unnamed * 2}</log>")).events)) == [
        "trace 1",
        "trace 2",
    ]
    assert list(get_traces(read_log(write_file("log.xes", f"<log>{named}{unnamed}</log>")).events)) == ["x", "trace 2"]


def test_a_line_break_early_in_the_header():
    log = read('Report\n"amount\n(net)";case;activity;timestamp\n5;1;a;2024-03-14\n')
    assert log.attributes == ["amount\n(net)"] and get_traces(log.events) == {"1": ["a"]}
