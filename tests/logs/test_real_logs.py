"""The public logs, where PPM_DATA_DIR has them."""

import json

import pandas as pd
import pytest
from helpers import get_public_log

from ppm_lightning.data import public
from ppm_lightning.logs import ReadOptions, read_log
from ppm_lightning.logs.catalog import NAMED_LOGS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "counts"),
    {
        "Helpdesk": (4_580, 21_348, 14),
        "P2P": (608, 9_119, 21),
        "Production": (225, 4_543, 55),
        "Sepsis": (1_050, 15_214, 16),
        "BPIC12C": (13_087, 164_506, 23),
        "BPIC13I": (7_554, 65_533, 13),
        "BPIC15_1": (1_199, 52_217, 398),
        "BPIC20DD": (10_500, 56_437, 17),
        "BPIC20ID": (6_449, 72_151, 34),
        "BPIC11": (1_143, 150_291, 624),
        "RoadTrafficFines": (150_370, 561_470, 11),
        "Review": (100, 2_278, 14),
    }.items(),
)
def test_public_logs_have_their_published_counts_and_attributes(name, counts):
    data = getattr(public, name)()
    get_public_log(NAMED_LOGS[name].publication.file)
    events = data.log.events
    assert (events["case_id"].nunique(), len(events), events["activity"].nunique()) == counts
    assert set(data.options.attributes or []) <= set(data.log.attributes)
    expected_notes = ("Dropped", "Merged", "These activities differ", "These resources differ", "Read '?' as a missing")
    assert all(note.startswith(expected_notes) for note in data.log.notes), data.log.notes


@pytest.mark.parametrize(
    ("name", "cases", "events", "options"),
    [
        ("prom_repair_start_complete.xes.gz", 1_104, 11_855, ["--data.lifecycle=all"]),
        ("prom_loan_nested_metadata.xes.gz", 100, 590, []),
        ("disco_ccc19.xes.gz", 20, 697, []),
        ("nitro_running_example.xes", 6, 42, []),
        ("apromore_production_2cases.xes", 2, 40, []),
        ("apromore_import_sample.xlsx", 2, 3, []),
        ("pm4py_roadtraffic100.csv", 100, 390, []),
        ("pm4py_running_example.parquet", 6, 42, []),
        ("pm4py_orders_text_timestamps.xes.gz", 17, 154, []),
        ("bupar_patients.csv.gz", 500, 2_721, ["--data.case_column=patient", "--data.activity_column=handling"]),
        (
            "callcenter_dayfirst_cr.csv.gz",
            3_885,
            7_548,
            ["--data.case_column=Service ID", "--data.activity_column=Operation"],
        ),
    ],
)
def test_other_tools_files(ppm, name, cases, events, options):
    summary = json.loads(ppm("inspect", get_public_log(f"formats/{name}"), "--json", *options))
    assert (summary["cases"], summary["events"]) == (cases, events)


@pytest.mark.parametrize("name", ["bupar_patients.csv.gz", "callcenter_dayfirst_cr.csv.gz", "pm4py_list_container.xes"])
def test_unknown_columns_are_rejected_with_the_fix(ppm, name):
    assert "--data.case_column" in ppm.run_and_expect_error("inspect", get_public_log(f"formats/{name}"))


def assert_agrees_with_pm4py(path):
    import pm4py

    log = read_log(path, ReadOptions(lifecycle_column="none", missing_values=[]))
    expected = pm4py.read_xes(str(path), variant="iterparse")
    expected = expected.assign(case=pd.factorize(expected["case:concept:name"])[0])
    expected = expected.sort_values(["case", "time:timestamp"], kind="stable", ignore_index=True).drop(columns="case")
    renames = {names[0]: "case_id" if role == "case" else role for role, names in log.columns.items()}
    for name, column in expected.items():
        key = renames.get(name, f"{name} (original)" if f"{name} (original)" in log.events else name)
        actual = log.events.get(key, pd.Series([None] * len(expected)))
        assert normalize_cells(actual) == normalize_cells(column), name


def normalize_cells(column):
    """pm4py converts a key with both text and numbers to numbers, and keeps blank values."""
    values = [value.strip() if isinstance(value, str) else value for value in column.astype(object)]
    return [None if pd.isna(value) or value == "" else as_number(value) for value in values]


def as_number(value):
    try:
        return float(value) if value == value and str(value).lower() != "nan" else None
    except (TypeError, ValueError):
        return value


@pytest.mark.parametrize(
    "name",
    [
        "Sepsis.xes.gz",
        "Review_100cases.xes.gz",
        "formats/prom_repair_start_complete.xes.gz",
        "formats/prom_loan_nested_metadata.xes.gz",
        "formats/disco_ccc19.xes.gz",
        "formats/nitro_running_example.xes",
        "formats/apromore_production_2cases.xes",
    ],
)
def test_xes_agrees_with_pm4py_event_by_event(name):
    assert_agrees_with_pm4py(get_public_log(name))


@pytest.mark.parametrize(
    ("name", "prefixes"), {"Sepsis": 2_729, "P2P": 1_156, "Helpdesk": 3_495, "BPIC12C": 27_541}.items()
)
def test_the_temporal_split_has_the_known_test_prefixes(name, prefixes):
    data = getattr(public, name)()
    get_public_log(NAMED_LOGS[name].publication.file)
    assert data.dataset("test").timeline.is_prefix.sum() == prefixes


@pytest.mark.parametrize("name", ["BPIC13I", "Production"])
def test_the_strict_split_rejects_logs_that_are_too_short_for_it(ppm, name):
    get_public_log(NAMED_LOGS[name].publication.file)
    assert "too few cases" in ppm.run_and_expect_error("fit", f"--data={name}", "--data.split=strict")
