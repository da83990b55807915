"""Correcting and deleting stored events."""

import pandas as pd
from serving import (
    EVENT,
    assert_rows_match,
    execute_sql,
    get_events,
    get_rows,
    post_events,
    run_predict,
    run_service,
    to_records,
)


def test_a_resent_event_is_updated_and_adds_no_step(trained):
    bare_event = {name: EVENT[name] for name in ("case_id", "activity", "timestamp")}
    with run_service(trained) as client:

        def send_events(*events):
            return client.post("/events", json=events).json()

        assert send_events(EVENT | {"amount": 10, "note": "a"}, bare_event) == {"received": 2, "new": 1}
        assert send_events(EVENT | {"amount": 12}) == {"received": 1, "new": 0, "updated": 1}
        assert send_events(bare_event) == {"received": 1, "new": 0}
        assert get_events(client)[["resource", "amount", "note"]].values.tolist() == [["portal", "12", "a"]]
        assert send_events(EVENT | {"resource": "clerk-1"}) == {"received": 1, "new": 1}

        lines = [EVENT | {"case_id": "lines", "line": line, "amount": 5} for line in (1, 2, 3)]
        assert [send_events(*lines)["new"], send_events(*lines[::-1])] == [3, {"received": 3, "new": 0}]
        assert send_events(lines[1] | {"amount": 6})["updated"] == 1
        assert get_events(client).query("case_id == 'lines'")["amount"].tolist() == ["5", "6", "5"]

        versions = [EVENT | {"case_id": "ids", "event_id": 1, "amount": amount} for amount in (1, 2)]
        assert [send_events(*versions)["new"], send_events(*versions)] == [1, {"received": 2, "new": 0}]
        assert send_events(versions[0] | {"event_id": 2})["new"] == 1
        assert get_events(client).query("case_id == 'ids'")["amount"].tolist() == ["2", "1"]

        response = client.post("/events", json=[EVENT | {"line": line} for line in range(1001)])
        assert response.status_code == 422 and "event_id" in response.text


def test_put_replaces_a_case_and_delete_removes_it(ppm, trained, claims):
    events = pd.read_csv(claims)
    replacement = events.query("case_id == 'claim-0240'")[:2].assign(resource="clerk-3")
    with run_service(trained, f"--data.path={claims}") as client:
        assert len(get_rows(client, "?only_open=true")) > 0
        response = client.put("/cases/claim-0240/events", json=to_records(replacement.drop(columns="case_id")))
        assert response.json() == {"received": 2, "new": 2, "deleted": (events["case_id"] == "claim-0240").sum()}
        assert client.delete("/cases/claim-0250").json() == {"deleted": (events["case_id"] == "claim-0250").sum()}
        assert client.delete("/cases/claim-0250").status_code == client.get("/cases/claim-0250").status_code == 404

        for batch, message in (([], "DELETE"), ([EVENT], "Row 1 has a 'case_id'"), ([{"activity": "A"}], "timestamp")):
            response = client.put("/cases/claim-0240/events", json=batch)
            assert response.status_code == 422 and message in response.text
        assert client.put("/cases/claim-0240/events", content="[]").status_code == 415
        assert client.delete("/cases/claim-0240", headers={"Origin": "null"}).status_code == 403

        events = pd.concat([events.query("case_id not in ('claim-0240', 'claim-0250')"), replacement])
        expected = run_predict(ppm, trained, events)
        assert_rows_match(rows := get_rows(client, "?only_open=true"), expected)
        assert len(rows) == (expected["status"] == "open").sum()
        assert client.get("/health").json()["events"] == len(events)

        assert client.put("/cases/a%2Fevents/events", json=[EVENT | {"case_id": "a/events"}]).json()["new"] == 1
        assert client.delete("/cases/a%2Fevents").json() == {"deleted": 1}


def test_a_restart_takes_new_due_dates_and_reverts_no_correction(trained, claims):
    due_dates = pd.read_csv(claims)[["case_id"]].drop_duplicates().assign(due="2024-04-01 12:00")
    due_dates.to_csv("due.csv", index=False)
    options = [f"--data.path={claims}", "--data.case_table=due.csv", "--deadline=due"]
    first_event = to_records(pd.read_csv(claims)[:1])[0]

    def get_state(client):
        return {row["case_id"]: (row["prefix_length"], row["deadline"][:10]) for row in get_rows(client)}

    with run_service(trained, *options) as client:
        client.put("/cases/claim-0001/events", json=[first_event | {"due": "2024-05-05 12:00"}]).raise_for_status()
        client.delete("/cases/claim-0002").raise_for_status()
        corrected = get_state(client)
    with run_service(trained, *options) as client:
        assert get_state(client) == corrected
        assert corrected["claim-0001"] == (1, "2024-05-05") and "claim-0002" not in corrected
    due_dates.assign(due="2024-04-09 12:00").to_csv("due.csv", index=False)
    with run_service(trained, *options) as client:
        assert get_state(client) == {case: (length, "2024-04-09") for case, (length, _) in corrected.items()}


def test_rows_deleted_with_sql_hide_no_later_event(trained):
    with run_service(trained) as client:
        post_events(client, [EVENT | {"case_id": case} for case in "abcd"])
        assert len(get_rows(client)) == 4
        execute_sql("sqlite:///ppm_events.db", "DELETE FROM ppm_events WHERE case_id IN ('a', 'c', 'd')")
        post_events(client, [EVENT])
        assert client.get("/cases/new").status_code == 200 and client.get("/health").json()["events"] == 2
        assert [row["case_id"] for row in get_rows(client)] == ["b", "new"]


def test_the_service_follows_a_database_that_is_restored_from_a_backup(trained):
    with run_service(trained) as client:
        for case in "abc":
            post_events(client, [EVENT | {"case_id": case}])
        assert len(get_rows(client, "?only_open=true")) == 3
        for table in ("ppm_cases", "ppm_events"):
            execute_sql("sqlite:///ppm_events.db", f"DELETE FROM {table} WHERE case_id != 'a'")
        post_events(client, [EVENT])
        assert [row["case_id"] for row in get_rows(client, "?only_open=true")] == ["a", "new"]


def test_a_store_without_the_table_of_alarms_keeps_its_events(trained):
    with run_service(trained) as client:
        post_events(client, [EVENT])
    execute_sql("sqlite:///ppm_events.db", "DROP TABLE ppm_alarms")
    with run_service(trained) as client:
        assert client.delete("/cases/new").json() == {"deleted": 1}
