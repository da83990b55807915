"""Change histories of ticket systems, missing values, and case ids with two spellings."""

import pytest
from helpers import get_traces, make_log, write_file

from ppm_lightning.errors import UserError
from ppm_lightning.logs import ReadOptions, read_log

SERVICENOW = """\
number,incident_state,sys_mod_count,opened_at,sys_created_at,sys_updated_by,sys_updated_at,assignment_group,impact
INC1,Active,1,29/2/2016 01:16,?,Ann,29/2/2016 13:23,Group 5,2
INC1,New,0,29/2/2016 01:16,?,Bob,29/2/2016 13:23,?,?
INC1,Closed,2,29/2/2016 01:16,?,Ann,5/3/2016 12:00,Group 7,1
"""
JIRA = """\
Issue key,Status,Updated,Author,Created,Field,fromString,toString
J-1,Done,20/Mar/24 9:00 AM,ann,14/Mar/24 8:05 AM,status,Open,In Progress
J-1,Done,20/Mar/24 9:00 AM,ann,15/Mar/24 8:05 AM,assignee,bob,
J-1,Done,20/Mar/24 9:00 AM,bob,20/Mar/24 9:00 AM,status,In Progress,Done
"""


def test_a_servicenow_history():
    log = read_log(write_file("log.csv", SERVICENOW))
    assert get_traces(log.events) == {"INC1": ["New", "Active", "Closed"]}
    assert log.events["timestamp"].dt.strftime("%m-%d").tolist() == ["02-29", "02-29", "03-05"]
    assert log.events["resource"].tolist() == ["", "Group 5", "Group 7"]
    assert log.events["impact"].isna().tolist() == [True, False, False]
    assert "'number' as `data.case_column`" in log.notes[0]
    one_row = write_file("later.csv", "".join(SERVICENOW.splitlines(keepends=True)[::2]))
    assert read_log(one_row, None, log.conventions).events["resource"].tolist() == [""]


def test_missing_values_can_be_chosen(ppm):
    ppm("convert", write_file("log.csv", SERVICENOW), "out.csv", "--data.missing_values=[]")
    assert read_log("out.csv", ReadOptions(missing_values=["Group 7"])).events["resource"].tolist() == [
        "?",
        "Group 5",
        "",
    ]


def test_a_jira_changelog_has_an_event_per_status_change():
    log = read_log(write_file("log.csv", JIRA))
    assert log.events[["activity", "resource"]].to_numpy().tolist() == [["In Progress", "ann"], ["Done", "bob"]]
    assert log.events["timestamp"].dt.day.tolist() == [14, 20]
    assert "Dropped 1 row whose 'Field' is not the status" in log.notes[-1]


def test_ticket_names_need_evidence_from_the_values():
    with pytest.raises(UserError, match="Found no case"):
        read_log(write_file("log.csv", "number,state,updated\n1,New,2024-03-14\n2,Closed,2024-03-15\n"))
    with pytest.raises(UserError, match="Found no activity"):
        read_log(write_file("log.csv", "number,state,updated\n1,Ohio,2024-03-14\n1,Ohio,2024-03-15\n"))
    assert read_log(make_log({"1": [("a", 0), ("b", 1)]}).assign(assignee="ann")).attributes == ["assignee"]


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (["4701", "4701.0", "4702.0"], ["4701", "4702"]),
        (["4701,00", "4701"], ["4701"]),
        (["1", "1.0", "1.1"], ["1", "1.0", "1.1"]),
        (["04701", "4701"], ["04701", "4701"]),
        (["4,701", "4701"], ["4,701", "4701"]),
        (["inc7", "INC7"], ["inc7", "INC7"]),
    ],
)
def test_two_spellings_of_an_id_are_merged_only_if_one_is_a_float(ids, expected):
    log = read_log(make_log({case: [("a", day)] for day, case in enumerate(ids)}))
    assert list(get_traces(log.events)) == expected
    assert f"{ids[0]!r}, {ids[1]!r}" in log.notes[0]
