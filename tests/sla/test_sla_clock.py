"""The SLA's clock, against an independent calculation."""

from datetime import date, timedelta

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sla_oracle import Oracle

from ppm_lightning.data import Timeline
from ppm_lightning.inference.sla_deadlines import SlaState, summarize_clocks
from ppm_lightning.logs import EventLog
from ppm_lightning.sla import Sla

DUTCH_HOLIDAYS = [date(2024, 3, 29), date(2024, 3, 31), date(2024, 4, 1), date(2024, 4, 27)]
DUTCH_HOLIDAYS += [date(2024, 12, 25), date(2024, 12, 26), date(2025, 1, 1)]
CLOSED = date(2024, 10, 28)
# Each SLA's keys, and whether its clock runs at a local time.
SCHEDULES = [
    ({}, lambda time: True),
    ({"calendar": "NL"}, lambda time: time.weekday() < 5 and time.date() not in DUTCH_HOLIDAYS),
    ({"working_hours": "24/7", "calendar": "NL"}, lambda time: time.date() not in DUTCH_HOLIDAYS),
    (
        {"working_hours": "Mon-Fri 09:00-17:00", "calendar": "NL", "holidays": [CLOSED]},
        lambda time: time.weekday() < 5 and 9 <= time.hour < 17 and time.date() not in [*DUTCH_HOLIDAYS, CLOSED],
    ),
    (
        {"working_hours": "Mon-Sat 08:30-12:00, 13:00-18:00"},
        lambda time: time.weekday() < 6 and ((8, 30) <= (time.hour, time.minute) < (12, 0) or 13 <= time.hour < 18),
    ),
    (
        {"working_hours": "Thu-Sun 22:00-06:00"},
        lambda time: (time.weekday() >= 3 and time.hour >= 22) or (time.weekday() in (4, 5, 6, 0) and time.hour < 6),
    ),
]
# Days before the changes to and from summer time in the three zones, and before Christmas.
STARTS = ["2024-03-07", "2024-03-27", "2024-04-04", "2024-10-03", "2024-10-24", "2024-10-31", "2024-12-21"]
# Whole hours often hit the edges of the working hours and of the limit exactly.
GAPS = st.one_of(st.integers(0, 60).map(lambda hours: 3600 * hours), st.integers(0, 200_000))
CASES = st.lists(st.tuples(st.sampled_from(["Work", "Work", "Ask", "Resolve"]), GAPS), min_size=1, max_size=5)


def build_log(cases, start, timezone):
    """`cases` has for each case its activities, each with the seconds since the previous one."""
    rows = [
        (str(index), activity, pd.Timestamp(start, tz="UTC") + timedelta(seconds=int(seconds)), "")
        for index, events in enumerate(cases)
        for (activity, _), seconds in zip(events, np.cumsum([gap for _, gap in events]), strict=True)
    ]
    events = pd.DataFrame(rows, columns=["case_id", "activity", "timestamp", "resource"])
    return EventLog(events.assign(timestamp=events["timestamp"].dt.tz_convert(timezone)))


@settings(max_examples=150)
@given(
    st.sampled_from(SCHEDULES),
    st.sampled_from(["Europe/Amsterdam", "America/New_York", "Australia/Adelaide"]),
    st.sampled_from(STARTS),
    st.lists(st.tuples(CASES, st.booleans()), min_size=1, max_size=4),
    st.integers(1, 40),
    GAPS,
)
def test_deadlines_and_statuses_equal_the_oracle(schedule, timezone, start, cases, limit_hours, idle_seconds):
    (keys, is_working), is_open = schedule, np.array([is_open for _, is_open in cases])
    sla = Sla.load({"within": f"{limit_hours}h", "until": "resolve", "pause_after": "ASK", **keys})
    log = build_log([events for events, _ in cases], start, timezone)
    now = log.now + timedelta(seconds=idle_seconds)
    state = SlaState.compute(sla, log, Timeline.from_events(log.events, now), timezone)
    is_ticking = state.is_pending & is_open
    deadlines = state.compute_deadlines(is_ticking)
    statuses = state.compute_statuses(is_ticking, state.stop_times > deadlines)
    oracle = Oracle(is_working, timezone, ("Resolve",), ("Ask",))
    for index, (_, events) in enumerate(log.events.groupby("case_id", sort=False)):
        pairs = zip(events["activity"], events["timestamp"], strict=True)
        deadline, status, _, hours = oracle.evaluate_case(pairs, timedelta(hours=limit_hours), now, is_open[index])
        assert (deadlines[index].tz_convert("UTC"), statuses[index]) == (deadline, status)
        assert 24 * state.compute_days_left(is_ticking)[index] == pytest.approx(hours, abs=1e-6)


def test_a_deadline_across_easter_and_the_change_to_summer_time():
    sla = Sla.load({"within": "2d", "working_hours": "Mon-Fri 9-17", "calendar": "NL"})
    clocks = summarize_clocks(
        sla, build_log([[("a", 0)]], "2024-03-28 14:00", "Europe/Amsterdam"), "Europe/Amsterdam", False
    )
    assert clocks["deadline"].tolist() == [pd.Timestamp("2024-04-03 15:00+02:00")]


def test_the_limit_follows_the_latest_priority_up_to_the_milestone():
    sla = Sla.load({"within": {"by": "Priority", "values": {1: "1h", 2: "8h"}}, "until": "Resolve"})
    log = build_log([[("a", 0), ("Resolve", 7200), ("Close", 60)]] * 4, "2024-01-01", "UTC")
    log.events["case:priority"] = [2, 1, None, 2, None, 1, None, None, 1, None, None, None]
    assert summarize_clocks(sla, log, "UTC", True)["breached"].tolist() == pytest.approx([1, 0, 1, np.nan], nan_ok=True)


def test_placeholder_dates_do_not_affect_other_cases():
    sla = Sla.load({"within": "8h", "working_hours": "Mon-Fri 9-17"})
    log = build_log([[("a", 0)], [("a", 0), ("b", 0)]], "2024-01-06", "UTC")
    log.events.loc[1:, "timestamp"] = pd.to_datetime(["1753-01-01", "9999-12-31"], utc=True)
    log.outlier_times = log.events["timestamp"][1:].tolist()
    clocks = summarize_clocks(sla, log, "UTC", True)
    assert clocks["deadline"].iloc[0] == pd.Timestamp("2024-01-08 17:00Z") and clocks["breached"].tolist() == [0, 1]
