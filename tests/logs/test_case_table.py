import json

import pandas as pd
import pytest
from helpers import make_log, write_file

from ppm_lightning.errors import UserError
from ppm_lightning.logs import ReadOptions, read_log

LOG = make_log({"0007": [("a", 0), ("b", 1)], "0008": [("a", 1)], "0009": [("a", 2)]})
CASES = pd.DataFrame({"Case ID": [8, 7, 55], "region": ["south", "north", "east"], "urgent": [False, True, True]})


@pytest.mark.parametrize("name", ["cases.csv", "cases.parquet", "cases.xlsx", None])
@pytest.mark.parametrize("id_column", ["Case ID", "Order no."])
def test_a_case_table_in_any_format(name, id_column):
    cases = CASES.rename(columns={"Case ID": id_column})
    if name:
        getattr(cases, {"csv": "to_csv", "parquet": "to_parquet", "xlsx": "to_excel"}[name.split(".")[1]])(
            name, index=False
        )
    log = read_log(LOG, ReadOptions(case_table=name or cases))
    assert log.events["region"].fillna("").tolist() == ["north", "north", "south", ""]
    assert log.events["urgent"].isna().tolist() == [False, False, False, True]
    assert log.notes == [f"Joined the case table on {id_column!r}: 1 of 3 cases found no row ('0009')."]


def test_its_columns_serve_as_outcomes(ppm):
    LOG.to_csv("log.csv", index=False)
    CASES[["Case ID", "urgent"]].to_csv("cases.csv")
    summary = ppm("inspect", "log.csv", "--json", "--data.case_table=cases.csv", "--data.outcome={column: urgent}")
    assert json.loads(summary)["properties"]["classes"] == {"True": 1, "False": 1}


def test_the_log_keeps_its_column_of_the_same_name():
    events = read_log(LOG.assign(region="x"), ReadOptions(case_table=CASES)).events
    assert (events["region"][0], events["region (case table)"][0]) == ("x", "north")


def test_an_id_that_could_mean_two_cases_matches_neither():
    log = make_log({"07": [("a", 0)], "007": [("a", 0)], "8": [("a", 0)]})
    assert read_log(log, ReadOptions(case_table=CASES)).events["region"].notna().tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("text", "message"),
    [("case,region\n7,a\n7,b\n", "one row per case, but repeats '7'"), ("x,region\n1,a\n", "no case column among 'x'")],
)
def test_a_table_that_cannot_be_joined(text, message):
    with pytest.raises(UserError, match=f"cases.csv: .*{message}"):
        read_log(LOG, ReadOptions(case_table=str(write_file("cases.csv", text))))
