"""The order of events with equal timestamps."""

import pandas as pd
import pytest
from helpers import get_traces, make_log, write_file
from hypothesis import given
from hypothesis import strategies as st

from ppm_lightning.logs import Conventions, ReadOptions, read_log

NEW_FIELDS = ("ties_by_start", "missing_values", "other_steps")
TIED = [("a", 0), ("b", 0), ("c", 0)]


def make_daily_log(case_count, backdated_cases):
    cases = {str(case): [(activity, 10 + case) for activity, _ in TIED] for case in range(case_count)}
    return make_log({case: events + [("old", 0)] * (int(case) in backdated_cases) for case, events in cases.items()})


@pytest.mark.parametrize(("case_count", "backdated_cases"), [(1, [0]), (3, [0]), (3, [1, 2]), (200, range(0, 200, 20))])
def test_backdated_rows_do_not_reverse_the_file(case_count, backdated_cases):
    log = read_log(make_daily_log(case_count, backdated_cases))
    assert all(trace[-3:] == ["a", "b", "c"] for trace in get_traces(log.events).values())
    assert "`data.row_order=newest_first`" in log.notes[0]


def test_row_order_overrides_the_inference():
    assert get_traces(read_log(make_log({"1": TIED}), ReadOptions(row_order="newest_first")).events) == {
        "1": ["c", "b", "a"]
    }
    descending = make_log({"1": [("x", 2), ("y", 1), *TIED]})
    assert get_traces(read_log(descending).events)["1"][:3] == ["c", "b", "a"]
    assert get_traces(read_log(descending, ReadOptions(row_order="oldest_first")).events)["1"][:3] == ["a", "b", "c"]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 5)), min_size=1, max_size=8))
def test_ties_follow_the_start_column(intervals):
    intervals = sorted([(-1, 0), *intervals], key=lambda interval: interval[0])
    frame = make_log({"1": [(str(index), end + 0.5) for index, (end, _) in enumerate(intervals)]})
    frame["Start Time"] = frame["timestamp"] - pd.to_timedelta([hours for _, hours in intervals], "h")
    expected = frame.sort_values(["timestamp", "Start Time"], kind="stable")
    assert get_traces(read_log(frame).events) == get_traces(expected)
    assert get_traces(read_log(frame, ReadOptions(order_column="none")).events) == get_traces(frame)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("date,start time,end time\n1,b,2024-03-14,14:00,14:00\n1,a,2024-03-14,13:00,14:00\n", ["a", "b"]),
        ("timestamp,start\n1,b,2024-03-14 14:00,NA\n1,a,2024-03-14 14:00,2024-03-14 13:00\n", ["b", "a"]),
        ("timestamp,start date\n1,b,2024-03-14 14:00,2024-02-01\n1,a,2024-03-14 14:00,2024-01-01\n", ["b", "a"]),
        ("timestamp,start\n1,b,2024-03-14 14:00,Rome\n1,a,2024-03-14 14:00,Oslo\n", ["b", "a"]),
        ("timestamp,start,sort key\n1,b,2024-03-14,2024-03-14,1\n1,a,2024-03-14,2024-03-13,2\n", ["b", "a"]),
        (
            "timestamp,lifecycle\n1,a,2024-03-13,start\n1,b,2024-03-14,start\n1,b,2024-03-14,complete\n"
            "1,a,2024-03-14,complete\n",
            ["a", "b"],
        ),
    ],
)
def test_sources_of_start_times(text, expected):
    last_row = text.splitlines()[-1].replace("1,a,2024-03-14", "1,c,2024-03-15")
    log = read_log(write_file("log.csv", f"case,activity,{text}{last_row}\n"))
    assert get_traces(log.events) == {"1": [*expected, "c"]}
    assert any("`data.order_column=none`" in note for note in log.notes) == (expected == ["a", "b"])


def test_a_run_stored_before_start_times_were_used_reads_its_log_unchanged():
    frame = make_log({"1": [("b", 1), ("a", 1), ("c", 2)]}).assign(user="?")
    frame["start"] = ["2024-01-02 00:00", "2024-01-01 08:00", ""]
    log = read_log(frame)
    assert (get_traces(log.events), log.events["resource"][0]) == ({"1": ["a", "b", "c"]}, "")
    stored = {name: value for name, value in vars(log.conventions).items() if name not in NEW_FIELDS}
    log = read_log(frame, None, Conventions(**stored))
    assert (get_traces(log.events), log.events["resource"][0]) == (get_traces(frame), "?")
