"""`ppm serve --webhook`, against a receiver on a loopback port."""

import logging
from contextlib import closing, nullcontext

import pandas as pd
import pytest
import yaml
from serving import (
    EVENT,
    Receiver,
    assert_rows_match,
    create_postgres_database,
    get_rows,
    post_events,
    run_predict,
    run_service,
    wait_until,
)

from ppm_lightning.serve import index, webhook

OPTIONS = ["--deadline=9", "--alarm_cost=40", "--miss_cost=200"]
URGENT_OPTIONS = ["--deadline=0.1", "--alarm_cost=1", "--miss_cost=200"]


@pytest.fixture
def receiver(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(webhook, "POLL_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr(webhook, "MAX_RETRY_DELAY_SECONDS", 0.2)
    monkeypatch.setattr(webhook, "_LEASE_MARGIN_SECONDS", 0.5)
    monkeypatch.setattr(webhook, "_IDLE_FACTOR", 0)
    with closing(Receiver()) as receiver:
        yield receiver


def wait_for_alarms(receiver, client, case_ids):
    wait_until(lambda: {alarm["case"]["case_id"] for alarm in receiver.get_accepted_alarms()} >= set(case_ids))
    wait_until(lambda: client.get("/health").json()["pending_alarms"] == 0)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["sqlite", "postgresql"])
def test_replicas_and_restarts_post_each_alarm_of_predict_once(ppm, trained, claims, receiver, backend):
    events = pd.read_csv(claims).assign(team="<b>ü")
    options = [*OPTIONS, "--keep_columns=[team]"]
    expected = run_predict(ppm, trained, events, *options)
    case_ids = expected["case_id"][expected["alarm"]].tolist()
    with nullcontext("sqlite:///events.db") if backend == "sqlite" else create_postgres_database() as url:
        options += [f"--storage={url}", f"--webhook={receiver.url}"]
        with run_service(trained, *options) as first, run_service(trained, *options) as second:
            post_events(first, events)
            wait_for_alarms(receiver, second, case_ids)
        alarms = receiver.get_accepted_alarms()
        assert sorted(alarm["case"]["case_id"] for alarm in alarms) == sorted(case_ids) and len(case_ids) > 2
        assert len({alarm["id"] for alarm in alarms}) == len(case_ids) and {x["type"] for x in alarms} == {"late"}
        assert_rows_match([alarm["case"] for alarm in alarms], expected)

        with run_service(trained, *options) as client:  # A deleted case that is posted again has a new alarm.
            client.delete(f"/cases/{case_ids[0]}").raise_for_status()
            post_events(client, events[events["case_id"] == case_ids[0]])
            wait_until(lambda: len(receiver.requests) > len(alarms))
            wait_for_alarms(receiver, client, [])
        (new_alarm,) = receiver.get_accepted_alarms()[len(alarms) :]
        assert new_alarm["case"]["case_id"] == case_ids[0] and new_alarm["id"] not in {x["id"] for x in alarms}


@pytest.mark.slow
def test_a_failing_receiver_blocks_no_event_and_gets_the_alarm_after_a_restart(
    trained, receiver, monkeypatch, caplog, capfd
):
    monkeypatch.setattr(webhook, "TIMEOUT_SECONDS", 1)
    caplog.set_level(logging.DEBUG)
    options, receiver.status, problems = [*URGENT_OPTIONS, f"--webhook={receiver.url}"], None, []
    with run_service(trained, *options) as client:

        def wait_for_problem(text):
            wait_until(lambda: text in (client.get("/health").json()["webhook_problem"] or ""))
            problems.extend(client.get("/worklist/status").json()["warnings"])

        post_events(client, [EVENT])
        wait_until(lambda: receiver.requests)
        assert post_events(client, [EVENT | {"activity": "Close claim"}]) == 1  # The queued alarm outlives its case.
        wait_for_problem("did not respond within 1 s")
        for receiver.status in (500, 307):
            wait_for_problem(f"status {receiver.status}")
        assert client.get("/health").json()["pending_alarms"] == 1
    receiver.status = 204
    with run_service(trained, *options) as client:
        wait_for_alarms(receiver, client, ["new"])
        (alarm,) = receiver.get_accepted_alarms()
        assert all(body == alarm and x["Idempotency-Key"] == alarm["id"] for _, x, body in receiver.requests)
        assert client.get("/health").json()["webhook_problem"] is None

        receiver.shutdown()
        receiver.socket.close()
        post_events(client, [EVENT | {"case_id": "refused"}])
        wait_for_problem("ConnectError")
    assert len(problems) == 4 and "status 500" in caplog.text
    assert "secret" not in caplog.text + str(problems) + str(capfd.readouterr())


@pytest.mark.slow
def test_an_alarm_that_arises_only_because_time_passes_is_posted(trained, receiver, monkeypatch):
    clock = [pd.Timestamp("2024-03-04 09:00", tz="UTC")]
    monkeypatch.setattr(index, "parse_time_option", lambda *arguments: clock[0])
    monkeypatch.setattr(index, "_CLOCK_INTERVAL_SECONDS", 0.5)
    options = ["--as_of=now", "--deadline=30", "--alarm_cost=1", "--miss_cost=2", f"--webhook={receiver.url}"]
    with run_service(trained, *options) as client:
        post_events(client, [EVENT | {"timestamp": str(clock[0])}])
        assert [row["alarm"] for row in get_rows(client)] == [False]
        clock[0] += pd.Timedelta(days=29.99)
        wait_for_alarms(receiver, client, ["new"])
    assert pd.Timestamp(receiver.get_accepted_alarms()[0]["case"]["as_of"]) == clock[0]


def test_no_error_or_printed_config_has_the_url(ppm, trained, receiver):
    serve = ["serve", f"--ckpt_path={trained}", "--port=0"]
    messages = [ppm.run_and_expect_error(*serve, f"--webhook={receiver.url}")]
    for url in (receiver.url.replace("http", "ftp"), receiver.url.replace("http://", ""), "http://127.0.0.1:secret"):
        messages.append(ppm.run_and_expect_error(*serve, *OPTIONS, f"--webhook={url}"))
    assert "needs --alarm_cost" in messages[0] and all("must be a URL" in message for message in messages[1:])
    configs = [ppm(*command, f"--webhook={receiver.url}", "--print_config") for command in (serve, ["serve"])]
    assert all("webhook" in yaml.safe_load(config) for config in configs)
    assert "secret" not in str(messages + configs)
