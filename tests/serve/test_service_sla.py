"""`ppm serve` and the console summary under an SLA."""

import pandas as pd
import pytest
from helpers import read_table, write_file
from serving import assert_rows_match, get_rows, post_events, run_predict, run_service
from tickets import SLA, get_ticket_run

from ppm_lightning.serve import history

pytestmark = pytest.mark.slow
OPTIONS = ["--keep_columns=[Priority,team]", "--alarm_cost=1", "--miss_cost=4", "--anomalies"]


@pytest.fixture
def desk(ppm, get_shared_directory):
    return get_ticket_run(ppm, get_shared_directory)


def test_the_service_has_the_rows_of_predict(ppm, desk, monkeypatch):
    monkeypatch.setattr(history, "CHUNK_SIZE", 48)
    log, run = desk
    expected = run_predict(ppm, run, pd.read_csv(log), *OPTIONS)
    with run_service(run, f"--data.path={log}", *OPTIONS) as client:
        assert_rows_match(rows := get_rows(client, "?only_open=true"), expected)
        assert {row["sla_status"] for row in rows} == {"running", "paused", "met", "missed"}
        assert_rows_match([client.get(f"/cases/{case_id}").json() for case_id in expected["case_id"][::20]], expected)
    assert {row["sla_status"] for row in rows if row["alarm"]} <= {"running", "paused"}


def test_posted_events_move_the_clock_and_an_unknown_priority_is_refused(desk):
    def build_event(activity, time, **attributes):
        return {"case_id": "new", "activity": activity, "timestamp": f"2024-03-{time}", **attributes}

    write_file("sla.yaml", SLA.replace("9h", "4h"))
    with run_service(desk[1], "--sla=sla.yaml") as client:
        write_file("sla.yaml", "The file is read once.")
        response = client.post("/events", json=[build_event("Open", "01 16:00", priority=x) for x in ("low", "urgent")])
        assert response.status_code == 422 and "Row 2" in response.text and "'urgent'" in response.text
        for event, expected in [
            (build_event("Open", "01 16:00"), ("running", None)),
            (build_event("Assign", "01 16:30", priority="High"), ("running", "2024-03-04T11:00:00+01:00")),
            (build_event("Request info", "04 09:00"), ("paused", "2024-03-04T11:00:00+01:00")),
            (build_event("Receive info", "05 16:00"), ("running", "2024-03-06T09:00:00+01:00")),
            (build_event("Resolve", "06 08:59"), ("met", "2024-03-06T09:00:00+01:00")),
        ]:
            post_events(client, [event])
            assert [(row["sla_status"], row["deadline"]) for row in get_rows(client)] == [expected]


def test_the_console_lists_no_resolved_case_and_a_deadline_overrides_the_runs_config(ppm, desk):
    log, run = desk
    predict = ["predict", f"--ckpt_path={run}", f"--config={run}/config.yaml", "--output=cases.csv"]
    output, cases = ppm(*predict, *OPTIONS), read_table("cases.csv").query("status == 'open'")
    resolved = cases["case_id"][cases["case_id"].isin(pd.read_csv(log).query("Activity == 'Resolve'")["Ticket"])]
    assert f"has stopped for {len(resolved)}." in output and len(resolved) > 0 and "Anomalies: " in output
    assert not [case_id for case_id in resolved if case_id in output.partition("Anomalies: ")[0]]
    assert f"Overdue already: {cases.drop(resolved.index)['overdue'].sum()}." in output
    ppm(*predict, "--deadline=5")
    assert "sla_status" not in read_table("cases.csv")
