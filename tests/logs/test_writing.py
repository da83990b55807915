import csv
import datetime
import re
import shutil
import tempfile
from pathlib import Path

import pandas as pd
import pytest
from helpers import get_traces, make_log, write_file
from hypothesis import given
from hypothesis import strategies as st

from ppm_lightning.atomic_io import open_atomically
from ppm_lightning.errors import UserError
from ppm_lightning.logs import ReadOptions, read_log, write_log

SPECIAL_LABELS = [
    "NA",
    "007",
    "1e3",
    "=SUM(A1)",
    "'=x",
    "''@x",
    "-5",
    "'-5",
    "a,b",
    'say "hi"',
    'a, "b',
    "x\r\ny",
    "<b>&",
    "é;",
]
CHARACTERS = st.characters(exclude_categories=["Cs", "Cc", "Cn"], include_characters="\n\t\r")
LABELS = st.sampled_from(SPECIAL_LABELS) | st.text(CHARACTERS, min_size=1, max_size=6).filter(str.strip)
TIMES = st.datetimes(datetime.datetime(1902, 1, 1), datetime.datetime(2199, 1, 1), timezones=st.just(datetime.UTC))
ROWS = st.tuples(LABELS, LABELS, TIMES, st.just("") | LABELS, st.none() | LABELS)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["csv", "parquet", "xes"])
@given(
    rows=st.lists(ROWS, min_size=1, max_size=8, unique_by=lambda row: row[2]),
    attribute=st.sampled_from(["note", "=cost", "case:kind", "Activity", "Activity (2)", "a,b"]),
    zone=st.sampled_from([None, "Europe/Amsterdam", "America/St_Johns"]),
)
def test_a_written_log_reads_back_unchanged(suffix, rows, attribute, zone):
    frame = pd.DataFrame(rows, columns=["case_id", "concept:name", "timestamp", "resource", attribute])
    log = read_log(frame, ReadOptions(timezone=zone))
    assert len(log.events) == len(rows)
    with tempfile.TemporaryDirectory() as directory:
        write_log(log, Path(directory) / f"log.{suffix}")
        actual = read_log(Path(directory) / f"log.{suffix}", ReadOptions(timezone=zone))
    pd.testing.assert_frame_equal(actual.events, log.events)


def test_formulas_stay_text_in_a_spreadsheet():
    labels = ["=SUM(A1)", "+cmd", "-2+3", "@x", "x;=1", "-5"]
    write_log(read_log(make_log({"1": [(label, day) for day, label in enumerate(labels)]})), "out.csv")
    lines = Path("out.csv").read_text().splitlines()
    assert [row[1] for row in csv.reader(lines[1:])] == ["'=SUM(A1)", "'+cmd", "'-2+3", "'@x", "x;=1", "-5"]
    assert '"x;=1"' in lines[5]


def test_xes_round_trip_through_pm4py():
    import pm4py

    frame = make_log({"NA": [("a & b", 0), ("c", 1.5)], "2": [("c", 2)]})
    log = read_log(frame.assign(**{"case:urgent": [True, True, False], "cost": [1.5, None, 3]}))
    write_log(log, "out.xes")
    pm4py_log = pm4py.read_xes("out.xes", variant="iterparse", return_legacy_log_object=True)
    assert [trace.attributes for trace in pm4py_log] == [
        {"concept:name": "NA", "urgent": True},
        {"concept:name": "2", "urgent": False},
    ]
    assert [event.get("cost") for event in pm4py_log[0]] == [1.5, None]
    pd.testing.assert_frame_equal(read_log(pm4py_log).events, log.events, check_like=True)
    assert get_traces(log.events) == get_traces(frame)


def test_infinity_has_the_xsd_spelling():
    log = read_log(make_log({"1": [("inf", 0), ("b", 1)]}).assign(cost=[float("inf"), float("-inf")]))
    write_log(log, "out.xes")
    assert re.findall('value="(-?inf)"', Path("out.xes").read_text(), re.IGNORECASE) == ["inf", "INF", "-INF"]
    pd.testing.assert_frame_equal(read_log("out.xes").events, log.events)


def test_an_input_is_never_overwritten(ppm, claims):
    shutil.copy(claims, "log.csv")
    Path("link.csv").symlink_to("log.csv")
    for output in ("log.csv", "link.csv"):
        assert "is an input" in ppm.run_and_expect_error("convert", "log.csv", output)
    assert Path("log.csv").read_bytes() == claims.read_bytes()


def test_a_failed_write_leaves_the_previous_file(ppm):
    output = write_file("out.xes", "previous")
    bad = write_file("log.csv", "case,activity,timestamp\n1,a\x1b,2023-01-01\n")
    assert "control character" in ppm.run_and_expect_error("convert", bad, output)
    with pytest.raises(UserError, match="No space left"), open_atomically(output) as temporary_path:
        temporary_path.write_text("half")
        raise OSError(28, "No space left on device")
    assert output.read_text() == "previous"
    assert sorted(path.name for path in Path().iterdir()) == ["log.csv", "out.xes"]
