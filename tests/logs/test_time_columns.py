"""Inference of the timestamp's columns from their names and values."""

import pandas as pd
import pytest
from helpers import write_file

from ppm_lightning.errors import UserError
from ppm_lightning.logs import ReadOptions, read_log


def read_rows(header, *rows, conventions=None, **options):
    """Read one case whose activities are the row indices."""
    text = f"case,activity,{header}\n" + "".join(f"1,{index},{row}\n" for index, row in enumerate(rows))
    return read_log(write_file("log.csv", text), ReadOptions(**options), conventions)


def format_times(log):
    return log.events["timestamp"].dt.strftime("%d %H:%M").tolist()


@pytest.mark.parametrize(
    ("header", "first", "second"),
    [
        ("Date,Time,Half", "2024-03-14,8:15,a.m.", "2024-03-14,4:40,p.m."),
        ("Date,Time,Half", "20240314,815,AM", "20240314,0440,PM"),
        ("Meridiem,Timestamp", "AM,3/14/2024 8:15:00", "PM,3/14/2024 4:40:00"),
        ("Timestamp,Shift", "2024-03-14 08:15,PM", "2024-03-14 16:40,AM"),
        ("Date,Start Time,A,End Time,B", "2024-03-14,7:00,AM,8:15,AM", "2024-03-14,11:00,AM,4:40,PM"),
        ("Date,Hour", "14.03.2024,8.15", "14.03.2024,16.40"),
        ("Date,Time,Response Time", "2024-03-14,08:15,00:10", "2024-03-14,16:40,00:05"),
        ("Date,Time,End Date", "2024-03-14,08:15,2024-12-31", "2024-03-14,16:40,2025-12-31"),
        ("Event Time,Completion Date", "2024-03-14 08:15,2024-04-13", "2024-03-14 16:40,2024-04-14"),
        ("Start Time,End Date", "2024-03-14 08:15,2024-12-31", "2024-03-14 16:40,9999-12-31"),
        ("Event Time,End Time", "2024-03-14 08:00,2024-03-14 08:15", "2024-03-14 09:00,2024-03-14 16:40"),
        ("Start Time,End Time", "2024-03-14 07:00,2024-03-14 08:15", "2024-03-14 07:30,2024-03-14 16:40"),
        (
            "Start Date,Start Time,End Date,End Time",
            "2024-03-13,23:00,2024-03-14,8:15",
            "2024-03-14,9:00,2024-03-14,16:40",
        ),
    ],
)
def test_the_timestamp_columns(header, first, second):
    log = read_rows(header, first, second)
    assert format_times(log) == ["14 08:15", "14 16:40"]
    assert format_times(read_rows(header, first, conventions=log.conventions)) == ["14 08:15"]


@pytest.mark.parametrize(
    ("header", "rows", "message"),
    [
        ("Date,Talk Time", ["2024-03-14,00:10", "2024-03-14,00:20"], "'Talk Time' could hold it"),
        ("Date,Time", ["2024-03-14,02:10", "2024-03-14,00:20", "2024-03-15,01:00"], "or else a duration"),
        ("Date,Time", ["2024-03-14,1.50", "2024-03-15,2.25"], r"\[Date,Time\]"),
        ("Date,Time", ["2024-03-14,8.3", "2024-03-15,15.45"], r"\[Date,Time\]"),
        ("Date,End Date", ["2024-03-14,2024-04-13", "2024-03-15,2024-04-14"], "Either 'End Date' or 'Date'"),
        ("Date,Start Time,End Time", ["2024-03-14,08:00,09:00", "2024-03-15,08:00,"], "no value for 'End Time'"),
        ("Date,Time,AM/PM", ["2024-03-14,08:00,AM", "2024-03-15,08:00,"], "no value for 'AM/PM'"),
    ],
)
def test_ambiguous_columns_are_rejected(header, rows, message):
    with pytest.raises(UserError, match=message):
        read_rows(header, *rows)


def test_a_time_column_with_any_name_is_joined_if_it_follows_the_row_order():
    log = read_rows("Date,Logged", *(f"2024-03-14,{hour}:05" for hour in range(6, 20)))
    assert format_times(log) == [f"14 {hour:02}:05" for hour in range(6, 20)]
    assert "'Logged'" in log.notes[0] and "`data.timestamp_column`" in log.notes[0]


def test_a_named_timestamp_gets_its_meridiem_unless_the_format_has_none():
    rows = ["When,AM/PM", "2024-03-14 03:45,PM"]
    assert format_times(read_rows(*rows, timestamp_column="When")) == ["14 15:45"]
    assert format_times(read_rows(*rows, timestamp_column="When", timestamp_format="%Y-%m-%d %H:%M")) == ["14 03:45"]


@pytest.mark.parametrize("blank", ["", "NULL"])
@pytest.mark.parametrize("time", ["14:30", "143000"])
def test_a_blank_time_is_a_date_without_a_time_of_day(blank, time):
    log = read_rows("Date,Time", f"2024-03-14,{time}", f"2024-03-14,{blank}", f"2024-03-15,{blank}")
    assert format_times(log) == ["14 14:30", "14 14:30", "15 00:00"]


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("hours", [[9, 11, 12, 14, 16], [10, 15]])
def test_a_12_hour_clock_without_meridiem_is_rejected(step, hours):
    times = [pd.Timestamp(2024, 3, 13 + day, hour, day) for day in range(4) for hour in hours]
    frame = pd.DataFrame({"case": [time.day for time in times], "activity": "a", "timestamp": times})[::step]
    truncated = frame.assign(timestamp=frame["timestamp"].dt.strftime("%d.%m.%Y %I:%M"))
    with pytest.raises(UserError, match="12-hour"):
        read_log(truncated)
    assert not read_log(truncated, ReadOptions(timestamp_format="%d.%m.%Y %H:%M")).notes
    assert not read_log(frame.assign(timestamp=frame["timestamp"].dt.strftime("%d.%m.%Y %I:%M %p"))).notes


def test_an_ordered_log_of_mornings_is_not_a_12_hour_clock():
    assert not read_rows(
        "timestamp", *(f"2024-03-{day} {hour:02}:00" for day in (14, 15) for hour in (2, 5, 9, 12))
    ).notes
