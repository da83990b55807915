"""Reading an SLA file as users type it."""

import re
from datetime import date

import pytest
import yaml
from helpers import write_file

from ppm_lightning.errors import UserError
from ppm_lightning.sla import Sla

HOUR = 3_600_000_000
OFFICE = "working_hours: Mon-Fri 09:00-17:00\n"


def load_sla(text):
    return Sla.load(write_file("sla.yaml", text))


def list_hours(sla):
    """Return (weekday, start hour, end hour) for each working interval."""
    intervals = [(start / HOUR, end / HOUR) for start, end in sla.clock.working_time.hours]
    return [(int(start // 24), start % 24, end - start // 24 * 24) for start, end in intervals]


@pytest.mark.parametrize(
    "text",
    [
        "Mon-Fri 09:00-17:00",
        "mon - fri, 9 - 17",
        "Monday to Friday from 9am to 5 PM",
        "Mo\N{EN DASH}Fr 9.00\N{EN DASH}17.00",
        "weekdays 0900-1700",
        "09:00:00-17:00:00 Mon-Fri",
        "Mon, Tues, Wed, Thurs and Fri 9:00-17:00",
        "{Mon-Fri: 09:00-17:00}",
        "\n  Mon-Thu: [09:00-17:00]\n  Fri: 9-17",
        "\n- Mon-Thu 09:00-17:00\n- Fri 09:00-17:00",
    ],
)
def test_spellings_of_office_hours(text):
    assert list_hours(load_sla(f"within: 1d\nworking_hours: {text}")) == [(day, 9, 17) for day in range(5)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Mon 08:30-12:00, 13:00-17:00; Sat 10-14", [(0, 8.5, 12), (0, 13, 17), (5, 10, 14)]),
        ("Sun 22:00-06:00", [(0, 0, 6), (6, 22, 24)]),
        ("Sun-Mon 12am-12pm", [(0, 0, 12), (6, 0, 12)]),
        ("Sat 08:00-00:00", [(5, 8, 24)]),
        ("Mon-Tue", [(0, 0, 24), (1, 0, 24)]),
        ("24/7", [(day, 0, 24) for day in range(7)]),
    ],
)
def test_breaks_night_shifts_and_whole_days(text, expected):
    assert list_hours(load_sla(f"within: 1h\nworking_hours: {text}")) == expected


@pytest.mark.parametrize(
    ("text", "expected_hours"),
    [
        ("within: 4h", 4),
        ("within: 4 Hours", 4),
        ("within: 90 min", 1.5),
        ("within: 1,5 hrs", 1.5),
        ("within: 14d", 14 * 24),
        ("within: 1 day, 2h30m", 26.5),
        ("within: 2 calendar weeks", 14 * 24),
        (OFFICE + "within: 2d", 16),
        (OFFICE + "within: 3 business days", 24),
        (OFFICE + "within: 1w", 40),
        ("working_hours: Mon-Fri 22:00-06:00\nwithin: 2d", 16),
        ("calendar: NL\nwithin: 1 week", 5 * 24),
    ],
)
def test_spellings_of_a_limit(text, expected_hours):
    assert load_sla(text).get_limits([""]).tolist() == [expected_hours * HOUR]


def test_yaml_converts_no_value():
    text = "Within: {By: p, Values: {01: 1h, no: 2h, 1.5: 3h, High: 4h}}\ncalendar: NO\nuntil: 010\n"
    sla = load_sla("\ufeff" + text + "Pause after: [off]\nholidays: [2024-12-24]\nworking-hours:\n")
    assert (sla.get_limits(["1", "1.0", "NO", "1.5", "high", ""]) / HOUR).tolist() == [1, 1, 2, 3, 4, 0]
    assert (sla.clock.until, sla.clock.pause_after) == (("010",), ("off",))
    assert (sla.clock.working_time.calendar, sla.clock.working_time.holidays) == ("NO", (date(2024, 12, 24),))
    assert Sla.load(yaml.safe_load(yaml.safe_dump(sla.contents))) == sla


def test_a_mapping_and_inline_yaml_equal_the_file():
    text = "{within: {by: p, values: {1: 4h}}, calendar: NO, holidays: [2024-12-24]}"
    for source in (text, yaml.safe_load(text)):
        sla = Sla.load(source)
        assert (sla.clock, sla.limits) == (load_sla(text).clock, {"1": 4 * HOUR})


def test_a_value_without_a_limit_is_named_unless_there_is_a_default():
    with pytest.raises(UserError, match="no limit for priority 'urgent', only for 'high'"):
        load_sla("within: {by: priority, values: {high: 4h}}").get_limits(["high", "urgent"])
    sla = load_sla("within: {by: priority, values: {high: 4h}, default: 8h}")
    assert (sla.get_limits(["high", "urgent", ""]) / HOUR).tolist() == [4, 8, 8]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "'within' is required"),
        ("within:4h", "a colon, a space"),
        ("within: [4h", "not valid YAML"),
        ("within: 14", "'14' must be a number with the unit"),
        ("within: 04:00", "'04:00' must be a number with the unit"),
        ("within: 1 month", "'1 month' must be a number with the unit"),
        ("within: -4h", "'-4h' must be"),
        ("within: 0h", "above 0"),
        ("within: 9999999999999999999999d", "at most 50 years"),
        ("within: 3 business days", "needs 'working_hours' or 'calendar'"),
        (OFFICE + "within: 3 calendar days", "runs only in working time"),
        ("working_hours: Mon 9-17; Fri 9-13\nwithin: 2d", "differ in length"),
        ("within: {high: 4h}", "{by: priority, values:"),
        ("within: {by: priority}", "{by: priority, values:"),
        ("within: {by: p, values: {high:4h}}", "'high:4h'"),
        ("within: {by: p, values: {high: 4h, High: 8h}}", "'High' appears twice"),
        ("within: 4h\nwithin: 8h", "'within' appears twice"),
        ("within: 4h\npause: [a]", "Did you mean 'pause_after'?"),
        ("within: 4h\ntimezone: Europe/Oslo", "`data.timezone`"),
        ("within: 4h\nuntil: [Status: done]", "in quotes"),
        ("within: 4h\nuntil: a\npause_after: A", "cannot be in both"),
        ("within: 4h\ncalendar: Norway", "ISO code"),
        ("within: 4h\nholidays: NL", "'calendar' takes a country"),
        ("within: 4h\nworking_hours: 09:00-17:00", "hours without weekdays"),
        ("within: 4h\nworking_hours: Mon-Fri 9-5", "ends before it starts"),
        ("within: 4h\nworking_hours: Mon-Fri 1-5pm", "add am or pm to both"),
        ("within: 4h\nworking_hours: Mon-Fri 09:00", "cannot be read from '09:00'"),
        ("within: 4h\nworking_hours: Mon-Fri 09:00-25:00", "past 24:00"),
        ("within: 4h\nworking_hours: Ma-Vr 9-17", "not an English weekday"),
        ("within: 4h\nworking_hours: Mon-Fri 9-17; Fri 9-13", "overlapping hours on Friday"),
    ],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(UserError, match=re.escape(message)) as caught:
        load_sla(text)
    assert "sla.yaml" in str(caught.value)


def test_a_missing_file_is_named():
    with pytest.raises(UserError, match=r"cannot read missing\.yaml"):
        Sla.load("missing.yaml")
