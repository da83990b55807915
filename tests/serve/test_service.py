"""`ppm serve`, over real connections. `ppm predict` on the same events is the oracle."""

import json
import re
import shlex
import socket
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

import httpx
import numpy as np
import pandas as pd
import pytest
import yaml
from helpers import ROOT, make_log, write_file
from serving import (
    EVENT,
    assert_rows_match,
    get_events,
    get_rows,
    post_events,
    run_predict,
    run_service,
    run_service_process,
    wait_until,
)

import ppm_lightning
from ppm_lightning.data.status_model import StatusModel
from ppm_lightning.logs import read_log


def test_late_unordered_and_repeated_events_match_predict(ppm, trained, claims):
    events = pd.read_csv(claims)
    events["due"] = (events.groupby("case_id").ngroup() % 9 + 5).where(~events["case_id"].duplicated())
    options = ["--deadline=due", "--calendar=NL", "--data.timezone=Europe/Amsterdam"]
    shuffled = events.sample(frac=1, random_state=0)
    with run_service(trained, *options) as client:
        assert client.get("/cases").json() == [] and client.get("/cases/claim-0001").status_code == 404
        response = client.post("/events", json=[EVENT | {"due": "n/a"}, EVENT | {"due": "2024-04-01"}])
        assert response.status_code == 422 and "Row 2 needs a number of days" in response.text
        assert post_events(client, shuffled[:1000]) == 1000
        assert_rows_match(
            client.get("/cases").json(), run_predict(ppm, trained, events.loc[sorted(shuffled.index[:1000])], *options)
        )
        assert post_events(client, pd.concat([shuffled[500:], shuffled[-5:]])) == len(events) - 1000
        assert post_events(client, events) == post_events(client, []) == 0

        expected = run_predict(ppm, trained, events, *options, "--suffix")
        rows = client.get("/cases").json()
        assert [row["case_id"] for row in rows] == expected["case_id"].tolist()
        assert_rows_match(rows, expected.drop(columns="suffix"))
        sample = [*expected["case_id"][:8], *expected["case_id"][::25]]
        assert_rows_match([client.get(f"/cases/{case}?suffix=true").json() for case in sample], expected)
        page = client.get("/cases?only_open=true&offset=2&limit=3")
        assert page.json() == rows[2:5] and int(page.headers["x-total-count"]) == (expected["status"] == "open").sum()

        first = expected["case_id"][0]
        explained = run_predict(ppm, trained, events, *options, "--explain")
        assert_rows_match([client.get(f"/cases/{first}?explain=true").json()], explained)
        predictor = ppm_lightning.load(trained).predictor.with_options(timezone="Europe/Amsterdam")
        weeks, expected = pd.DataFrame(client.get("/forecast").json()), predictor.forecast(events, calendar="NL")
        assert weeks["quantity"].tolist() == expected["quantity"].tolist() and "arrivals" in set(weeks["quantity"])
        assert weeks["expected"].sum() == pytest.approx(expected["expected"].sum(), rel=0.05)


def test_the_pages_forecast_may_lag_while_get_forecast_is_current(trained, claims):
    events = pd.read_csv(claims)
    later = pd.Timestamp(events["timestamp"].max(), tz="UTC") + pd.Timedelta(hours=1)
    with run_service(trained, f"--data.path={claims}") as client:
        first = client.get("/worklist/forecast").json()
        post_events(client, [EVENT | {"timestamp": str(later)}])
        assert client.get("/worklist/forecast").json() == first
        assert pd.Timestamp(client.get("/forecast").json()[0]["week_start"]) == later
        assert client.get("/worklist/forecast").json()["weeks"]["week_start"][0] == first["weeks"]["week_start"][0] + 60


def test_a_due_date_can_change_but_not_its_type(trained):
    with run_service(trained, "--deadline=due") as client:
        post_events(client, [EVENT | {"case_id": "none", "due": "n/a"}, EVENT | {"Due": "2024-03-15 12:00"}])
        for due, message in ((5, "Row 2 needs a time"), ("2024-02-30 12:00", "row 2")):
            response = client.post("/events", json=[EVENT, EVENT | {"due": due}])
            assert response.status_code == 422 and message in response.text
        post_events(client, [EVENT | {"timestamp": "2024-03-02 09:00", "due": "2024-03-20 12:00"}])
        assert [row["deadline"] for row in client.get("/cases").json()] == ["2024-03-20T12:00:00Z", None]


def test_a_due_date_keeps_the_date_order_of_its_batch(trained):
    due_dates = {"a": "2024-03-15", "b": "22/04/2024", "c": "03/04/2024", "d": "04/23/2024"}
    a, b, c, d = (EVENT | {"case_id": case, "due": due} for case, due in due_dates.items())
    pd.DataFrame([b | {"case_id": "filed"}, c | {"case_id": "filed too"}]).to_csv("running.csv", index=False)
    with run_service(trained, "--deadline=due", "--data.path=running.csv") as client:
        assert "--data.date_order" in client.post("/events", json=[c]).json()["detail"]
        assert [post_events(client, batch) for batch in ([a], [b, c], [d], [b, c])] == [1, 2, 1, 0]
        parsed = {case: client.get(f"/cases/{case}").json()["deadline"][5:10] for case in [*due_dates, "filed too"]}
        assert parsed == {"a": "03-15", "b": "04-22", "c": "04-03", "d": "04-23", "filed too": "04-03"}
        assert len(client.get("/cases").json()) == 6


def test_a_bad_batch_names_its_row_and_stores_nothing(trained):
    bad_rows = {
        "has no value for 'activity'": [{"activity": None}, {"activity": " "}],
        "'soon' in row 2": [{"timestamp": "soon"}],
        "placeholder": [{"timestamp": "9999-12-31T00:00:00"}],
        "bad value for 'amount'": [{"amount": [1]}, {"amount": "x" * 10_001}],
        "bad value for 'case_id'": [{"case_id": "a\0b"}, {"case_id": "\ud800"}, {"case_id": True}],
        "256 different keys": [dict.fromkeys(map(str, range(300)), 1)],
        "2": [{"\ud800": 1}, {"a\0b": 1}],
    }
    as_json = {"Content-Type": "application/json"}
    with run_service(trained) as client:
        for message, changes in bad_rows.items():
            for change in changes:
                response = client.post("/events", content=json.dumps([EVENT, EVENT | change]), headers=as_json)
                assert response.status_code == 422, (change, response.text)
                assert message in response.json()["detail"] and "row 2" in response.text.lower()
        for body in ("{", json.dumps(EVENT), "[1]", "[{}]", ""):
            assert client.post("/events", content=body, headers=as_json).status_code == 422
        assert client.post("/events", json=[EVENT] * 10_001).status_code == 413
        assert client.post("/events", content=iter([b" " * 2**20] * 9), headers=as_json).status_code == 413
        with socket.create_connection((client.base_url.host, client.base_url.port), timeout=10) as connection:
            head = "POST /events HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
            connection.sendall(f"{head}Content-Length: {10**10}\r\n\r\n".encode())
            assert b"413" in connection.recv(100)
        assert client.get("/cases?limit=-1").status_code == 422
        assert client.get("/health").json()["events"] == 0


def test_text_and_numbers_are_kept_as_they_were_sent(trained):
    ids = ["a/b?c#d", "'; DROP TABLE ppm_events; --", "007", "été 🙂"]
    with run_service(trained) as client:
        assert post_events(client, [EVENT | {"case_id": case} for case in ids]) == len(ids)
        assert [client.get(f"/cases/{quote(case, safe='')}").json()["case_id"] for case in ids] == ids
        assert post_events(client, [EVENT | {"event_id": 2**62 + n} for n in (0, 1)]) == 2
        same = {"timestamp": "2024-03-01T10:00:00+01:00", "note": None, "case_id": " new"}
        respelled = {key.replace("resource", "Resource"): value for key, value in (EVENT | same).items()}
        assert post_events(client, [respelled, EVENT | same, EVENT | same | {"event_id": str(2**62)}]) == 0
        assert get_events(client)["event_id"].dropna().tolist() == [str(2**62), str(2**62 + 1)]

        post_events(
            client, [EVENT | {"case_id": "tie", "activity": name} for name in ("Register claim", "Assess claim")]
        )
        post_events(client, [EVENT | {"case_id": "tie", "timestamp": f"2024-02-0{day}"} for day in (3, 2, 1)])
        assert client.get("/cases/tie").json()["last_activity"] == "Assess claim"

        post_events(client, [EVENT | {"case_id": "odd", "activity": name} for name in "xyz"])
        assert client.get("/cases/odd").json()["prefix_length"] == 3


def test_attributes_are_parsed_as_in_training(ppm):
    cases = {f"c{n}": [("Open", n), ("Prüfen", n + 1), ("Close", n + 2 + n % 5)] for n in range(60)}
    log = make_log(cases).assign(Amount=[f"{n % 5 + 1}.{n:03},50" for n in range(60) for _ in range(3)], status="")
    log.loc[log["activity"] == "Close", "status"] = "Closed"
    log.to_csv("log.csv", index=False)
    rule = "--data.finished={attribute: status, equals: Closed}"
    run = ppm.fit(".", "--data.path=log.csv", "--data.attributes=[Amount]", rule, "--refit=false", epochs=1)
    opening = {"activity": "Open", "timestamp": "2024-03-10 00:00:00+00:00"}
    with run_service(run, "--data.path=log.csv") as client:
        post_events(
            client, [opening | {"case_id": "number", "amount": 4.741}, opening | {"case_id": "text", "AMOUNT": "4.741"}]
        )
        post_events(client, [opening | {"case_id": "none"}])
        later = pd.DataFrame(opening | {"case_id": ["number", "text", "none"], "Amount": ["4,741", "4.741", ""]})
        assert_rows_match(client.get("/cases").json(), run_predict(ppm, run, pd.concat([log, later])))
        for change, message in (({"Amount": "much"}, "as numbers"), ({"activity": "PrÃ¼fen"}, "wrong encoding")):
            response = client.post("/events", json=[EVENT, EVENT | change])
            assert response.status_code == 422 and "Row 2" in response.text and message in response.text


def test_a_newer_export_adds_only_its_new_events(ppm, trained, claims):
    events = pd.read_csv(claims).assign(status="open")
    events = pd.concat([events[:3], events[2:]])  # A real repeat.
    events[:-20].to_csv("monday.csv", index=False)
    events.assign(status="closed").to_csv("tuesday.csv", index=False)
    with run_service(trained, "--data.path=monday.csv") as client:
        assert post_events(client, events[:-20]) == 0
    with run_service(trained, "--data.path=tuesday.csv", "--as_of=2024-02-15") as client:
        expected = run_predict(ppm, trained, events, "--as_of=2024-02-15")
        assert len(get_events(client)) == len(events) and len(client.get("/cases").json()) == len(expected)
        assert_rows_match([client.get(f"/cases/{case}").json() for case in expected["case_id"][-5:]], expected)


def test_as_of_lists_the_cases_that_a_status_column_calls_finished_only_later(ppm, trained, claims):
    events = pd.read_csv(claims).assign(status="Closed")
    events.to_csv("closed.csv", index=False)
    spans = events.groupby("case_id")["timestamp"].agg(["min", "max"])
    expected_ids = set(spans.index[(spans["min"] < "2024-02-15") & (spans["max"] > "2024-02-15")])
    options = ["--as_of=2024-02-15 00:00", "--data.finished={attribute: status, equals: Closed}"]
    with run_service(trained, "--data.path=closed.csv", *options) as client:
        rows = get_rows(client, "?only_open=true")
    assert {row["case_id"] for row in rows} == expected_ids != set()
    assert_rows_match(rows, run_predict(ppm, trained, events, *options))
    ppm("predict", f"--ckpt_path={trained}", "--data.path=closed.csv", *options, "--output=worklist.html")
    assert set(re.findall(r"claim-\d{4}", Path("worklist.html").read_text(encoding="utf-8"))) == expected_ids


@pytest.mark.parametrize(("open_probability", "expected_count"), [(0.195, 0), (0.21, 1)])
def test_an_uncertain_case_is_listed_from_the_threshold_of_predict(
    trained, monkeypatch, open_probability, expected_count
):
    monkeypatch.setattr(
        StatusModel, "compute_open_probability", lambda self, states, idle_days: np.full(len(states), open_probability)
    )
    with run_service(trained) as client:
        post_events(client, [EVENT])
        assert [row["status_uncertain"] for row in get_rows(client, "?only_open=true")] == [True] * expected_count


def test_cross_site_requests_and_foreign_hosts_are_rejected(trained):
    with run_service(trained) as client:
        origin = str(client.base_url).rstrip("/")
        for headers in ({"Origin": "http://example.org"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}):
            assert client.post("/events", json=[EVENT], headers=headers).status_code == 403
            assert client.get("/cases", headers=headers).status_code == 403
        assert client.get("/cases", headers={"Host": "example.org"}).status_code == 400
        for headers in ({"Content-Type": "text/plain"}, {}):
            assert client.post("/events", content=json.dumps([EVENT]), headers=headers).status_code == 415
        assert client.post("/events", json=[EVENT], headers={"Origin": origin}).json()["new"] == 1
        assert client.get("/", headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}).is_success

        documented = client.get("/openapi.json").json()["paths"]
        assert {"/events", "/cases", "/cases/{case_id}", "/health"} <= documented.keys()
        assert "://" not in client.get("/docs").text


def test_a_token_is_required_except_for_the_health_check(ppm, trained, monkeypatch):
    assert "PPM_TOKEN" in ppm.run_and_expect_error("serve", f"--ckpt_path={trained}", "--host=0.0.0.0")
    monkeypatch.setenv("PPM_TOKEN", "short")
    assert "16 characters" in ppm.run_and_expect_error("serve", f"--ckpt_path={trained}")
    monkeypatch.setenv("PPM_TOKEN", token := uuid.uuid4().hex)
    with run_service(trained) as client:
        for path in ("/", "/cases", "/events", "/docs", "/worklist/overview"):
            assert client.get(path).status_code == 401
        for credentials in (f"Bearer {token[:-1]}", "Basic !", "Basic a"):
            assert client.post("/events", json=[EVENT], headers={"Authorization": credentials}).status_code == 401
        assert client.get("/health").json() == {"status": "ok"}
        assert client.get("/health", headers={"Authorization": f"Bearer {token}"}).json()["events"] == 0
        assert client.get("/cases", auth=("anyone", token), headers={"Host": "ppm.example.org"}).json() == []


def test_a_retrained_model_is_loaded_and_a_damaged_one_is_not(ppm, trained, claims):
    events, link = pd.read_csv(claims), Path("current")
    link.symlink_to(trained)
    with run_service(link) as client:
        post_events(client, events)
        before = client.get("/cases").json()
        write_file("events.parquet", client.get("/events").content)
        retrained = ppm.fit(".", "--data.path=events.parquet", "--refit=false", epochs=1)
        write_file(trained / "checkpoints" / "refit.ckpt", "half a file")
        assert client.get("/cases").json() == before and "damaged" in client.get("/health").json()["model_problem"]
        link.unlink()
        link.symlink_to("no_such_run")
        assert client.get("/cases").json() == before
        assert "no checkpoint" in client.get("/health").json()["model_problem"]
        link.unlink()
        link.symlink_to(retrained)
        assert_rows_match(client.get("/cases").json(), run_predict(ppm, link, events))
        health = {"status": "ok", "events": len(events), "model": "version_0/best.ckpt", "model_problem": None}
        assert client.get("/health").json() == health


@pytest.mark.slow
def test_a_killed_service_has_every_event_that_it_acknowledged(trained):
    acknowledged, is_ready = [], threading.Event()

    def send_batches(client, sender):
        for number in range(10_000):
            try:
                post_events(client, [EVENT | {"case_id": f"{sender}-{number}", "event_id": row} for row in range(50)])
            except httpx.TransportError:
                return
            acknowledged.append(f"{sender}-{number}")
            if len(acknowledged) >= 20:
                is_ready.set()

    with run_service_process(trained) as (process, client), ThreadPoolExecutor() as pool:
        senders = [pool.submit(send_batches, client, sender) for sender in "abc"]
        has_acknowledged = is_ready.wait(30)
        process.kill()
        assert [sender.result() for sender in senders] == [None] * 3 and has_acknowledged
    with run_service(trained) as client:
        lengths = {row["case_id"]: row["prefix_length"] for row in client.get("/cases").json()}
    assert lengths.keys() >= set(acknowledged) and set(lengths.values()) == {50}


def test_invalid_options_are_reported_at_startup(ppm, trained, claims, monkeypatch):
    serve = ["serve", f"--ckpt_path={trained}", "--port=0"]
    assert "--ckpt_path" in ppm.run_and_expect_error("serve")
    assert "--deadline" in ppm.run_and_expect_error(*serve, f"--data.path={claims}", "--deadline=no such column")
    assert "--calendar" in ppm.run_and_expect_error(*serve, "--deadline=5", "--calendar=Atlantis")
    with socket.create_server(("127.0.0.1", 0)) as occupied:
        port = occupied.getsockname()[1]
        assert "--port" in ppm.run_and_expect_error(*serve, f"--port={port}")
        assert "sqlite:///FILE" in ppm.run_and_expect_error(*serve, f"--storage=mysql://127.0.0.1:{port}/events")
        config = ppm(*serve, f"--storage=postgresql://me:secret@127.0.0.1:{port}/events", "--print_config")
    assert yaml.safe_load(config)["storage"] == f"postgresql://me@127.0.0.1:{port}/events"
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "[serve]" in ppm.run_and_expect_error(*serve)


def test_wait_false_has_the_cases_own_events_at_once_and_the_others_soon(trained):
    with run_service(trained) as client:
        post_events(client, [EVENT])
        assert client.get("/cases/new?wait=false").json()["prefix_length"] == 1
        post_events(client, [EVENT | {"activity": "Check documents"}])
        assert client.get("/cases/new?wait=false").json()["prefix_length"] == 2
        post_events(client, [EVENT | {"case_id": "other", "timestamp": "2024-03-02T09:00:00"}])
        wait_until(lambda: client.get("/cases/new?wait=false").json()["as_of"] == "2024-03-02T09:00:00Z")


def test_as_of_now_hides_only_events_that_are_far_in_the_future(ppm, trained, claims):
    events = pd.read_csv(claims)
    next_year = str(pd.Timestamp.now().floor("min") + pd.Timedelta(days=200))
    with run_service(trained, f"--data.path={claims}", "--as_of=now") as client:
        post_events(client, [EVENT | {"timestamp": next_year}])
        rows = get_rows(client)
        assert abs(pd.Timestamp(rows[0]["as_of"][:19]) - pd.Timestamp.now()) < pd.Timedelta(hours=1)
        assert client.get("/cases/new").status_code == 404
    assert_rows_match(rows, run_predict(ppm, trained, events, f"--as_of={rows[0]['as_of']}"))


def test_one_case_does_not_move_now_beyond_the_usual_gaps(ppm, trained, claims):
    events = pd.read_csv(claims)
    now = pd.Timestamp(events["timestamp"].max())
    with run_service(trained, f"--data.path={claims}", "--deadline=9") as client:
        misdated = [
            EVENT | {"case_id": case, "timestamp": str(now + pd.Timedelta(days=days))}
            for case, days in (("month", 30), ("month", 31), ("two months", 60), ("year 2081", 20_800))
        ]
        for event in misdated:
            (warning,) = client.post("/events", json=[event]).json()["warnings"]
            assert repr(event["case_id"]) in warning and event["timestamp"][:16] in warning
        rows = get_rows(client)
        assert {row["as_of"] for row in rows} == {f"{now:%Y-%m-%dT%H:%M:%SZ}"} and len(rows) == 253
        assert_rows_match(
            [row for row in rows if row["case_id"].startswith("claim")],
            run_predict(ppm, trained, events, "--deadline=9"),
        )

        second_case = EVENT | {"timestamp": misdated[1]["timestamp"]}  # It confirms that the month has passed.
        assert client.post("/events", json=[second_case]).json() == {"received": 1, "new": 1}
        assert client.get("/cases/new").json()["as_of"][:19] == second_case["timestamp"].replace(" ", "T")


def test_the_export_can_always_be_read_as_a_log(trained):
    role_keys = ["case:concept:name", "concept:name", "time:timestamp", "Activity", "org:resource", "sorting"]
    with run_service(trained) as client:
        post_events(client, [EVENT | dict.fromkeys(role_keys, "text") | {"lifecycle:transition": "start"}])
        long_case = [EVENT | {"case_id": "long", "event_id": number} for number in range(20_001)]
        assert post_events(client, long_case[:10_000]) + post_events(client, long_case[10_000:-1]) == 20_000
        for batch, message in (([EVENT | {"case_id": "1.2E+11"}], "rounded"), (long_case[-1:], "20,001 events")):
            response = client.post("/events", json=[EVENT | {"case_id": "valid"}, *batch])
            assert response.status_code == 422 and message in response.text
        log = read_log(write_file("events.parquet", client.get("/events").content))
    assert log.events["case_id"].value_counts().to_dict() == {"long": 20_000, "new": 1}
    assert log.events.iloc[0][["activity", "resource"]].tolist() == ["Register claim", "portal"]
    assert (log.events.iloc[0] == "text").sum() == len(role_keys)


def test_an_id_that_looks_like_a_list_of_other_ids_is_renamed_in_the_export(trained):
    with run_service(trained) as client:
        for case_id in ("a", "a, b", "b", "a, c"):
            post_events(client, [EVENT | {"case_id": case_id}, EVENT | {"case_id": case_id, "activity": "Pay claim"}])
        assert client.get("/cases/a, b").json()["case_id"] == "a, b"
        log = read_log(write_file("events.parquet", client.get("/events").content))
    assert log.events["case_id"].value_counts().to_dict() == dict.fromkeys(["a", "a, b (case 2)", "b", "a, c"], 2)


@pytest.mark.parametrize("case_count", [2, 20])
def test_the_service_starts_with_events_that_the_model_does_not_know(trained, case_count):
    activities = ["ping", "test"] * 10
    with run_service(trained) as client:
        post_events(client, [EVENT | {"case_id": n, "activity": activities[n]} for n in range(case_count)])
        post_events(client, [EVENT | {"case_id": 0, "activity": "hello"}])
    with run_service(trained) as client:
        response = client.get("/cases")
        assert response.status_code == 409 and "DELETE /cases/" in response.text and "--storage" in response.text
        assert all(client.delete(f"/cases/{n}").is_success for n in range(case_count))
        post_events(client, [EVENT])
        assert [row["case_id"] for row in get_rows(client)] == ["new"]


def test_due_dates_with_and_without_an_offset_can_be_mixed(trained):
    due_dates = {"bare": "2024-03-15 12:00", "offset": "2024-03-15T12:00:00+02:00", "date": "2024-03-15"}
    with run_service(trained, "--deadline=due") as client:
        for case_id, due in due_dates.items():
            post_events(client, [EVENT | {"case_id": case_id, "due": due}])
        deadlines = {row["case_id"]: row["deadline"][11:] for row in get_rows(client)}
    assert deadlines == {"bare": "12:00:00Z", "offset": "10:00:00Z", "date": "23:59:59Z"}


@pytest.mark.slow
def test_the_manuals_retraining_recipe_keeps_the_runs_options(ppm, few_claims):
    events = pd.read_csv(few_claims).rename(columns={"case_id": "Ticket", "timestamp": "When", "resource": "Who"})
    events.to_csv("tickets.csv", index=False)
    events[["Ticket"]].drop_duplicates().assign(region="north").to_csv("regions.csv", index=False)
    columns = ["--data.case_column=Ticket", "--data.timestamp_column=When", "--data.resource_column=Who"]
    options = ["--data.timezone=Europe/Berlin", "--data.outcome={contains: Reject claim}", "--refit=false"]
    run = ppm.fit(".", "--data.path=tickets.csv", "--data.case_table=regions.csv", *columns, *options, epochs=1)
    manual = (ROOT / "docs" / "service.md").read_text(encoding="utf-8").replace("\\\n", "")
    recipe = shlex.split(re.search(r"^ppm fit (.*)", manual, re.MULTILINE)[1])
    (link := Path("current")).symlink_to(run)
    with run_service(link, "--data.path=tickets.csv") as client:
        event = EVENT | {"timestamp": events["When"].max()}
        post_events(client, [event])
        write_file("events.parquet", client.get("/events").content)
        retrained, without_options = (
            ppm.fit(".", *arguments, epochs=1) for arguments in (recipe, ["--data.path=events.parquet"])
        )
        link.unlink()
        link.symlink_to(without_options)
        assert "outcome" in client.get("/cases/new").json()
        assert "--data.timezone UTC instead of Europe/Berlin" in client.get("/health").json()["model_problem"]
        link.unlink()
        link.symlink_to(retrained)
        assert "outcome" in client.get("/cases/new").json()
        assert client.get("/health").json()["model_problem"] is None and post_events(client, [event]) == 0
