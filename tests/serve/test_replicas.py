"""Two replicas on PostgreSQL."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pandas as pd
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from serving import (
    EVENT,
    Proxy,
    assert_rows_match,
    create_postgres_database,
    execute_sql,
    get_rows,
    post_events,
    run_predict,
    run_service,
    to_records,
    wait_until,
)

import ppm_lightning
from ppm_lightning.serve import app, history, index, store

pytestmark = pytest.mark.slow


@pytest.fixture
def postgres():
    with create_postgres_database() as url:
        yield url


def test_concurrent_writers_on_two_replicas_give_the_rows_of_predict(ppm, trained, claims, postgres):
    events = pd.read_csv(claims)
    shuffled, storage = to_records(events.sample(frac=1, random_state=1)), f"--storage={postgres}"
    with run_service(trained, storage) as first, run_service(trained, storage) as second:

        def write_and_read(number):
            """Each batch overlaps the next, which goes to the other replica at the same time."""
            batch = shuffled[100 * number : 100 * number + 200]
            writer, reader = (first, second) if number % 2 else (second, first)
            new_count = post_events(writer, batch)
            assert reader.get(f"/cases/{batch[0]['case_id']}").status_code == 200
            return new_count

        with ThreadPoolExecutor(4) as pool:
            assert sum(pool.map(write_and_read, range(1 + (len(events) - 1) // 100))) == len(events)
        assert get_rows(first) == get_rows(second)
        assert_rows_match(get_rows(first), run_predict(ppm, trained, events))
        long_id = "".join(map(chr, range(0x4E00, 0x4E00 + 3000)))  # Too long for a B-tree index.
        assert post_events(first, [EVENT | {"case_id": long_id}]) == 1
        assert second.get("/cases/a%00b").status_code == second.delete("/cases/a%00b").status_code == 404


def test_random_changes_and_restarts_always_give_the_rows_of_predict(ppm, trained, claims, monkeypatch):
    monkeypatch.setattr(history, "CHUNK_SIZE", 48)
    monkeypatch.setattr(index, "MAX_ALWAYS_SCANNED_EVENTS", 0)
    model, log = ppm_lightning.load(trained), pd.read_csv(claims)
    end_time = pd.Timestamp(log["timestamp"].max())
    replica_indexes = st.integers(0, 1)
    case_ids = st.sampled_from(["claim-0249", "new-1", "claim-0003", "claim-0120", "claim-0245", "claim-0250", "new-2"])
    due_days = st.integers(1, 30)
    offsets = st.integers(-3, 2).map(lambda days: 24 * days) | st.integers(-1500, 48)
    events = st.fixed_dictionaries(
        {
            "activity": st.sampled_from([*log["activity"].unique(), "Unseen"]),
            "timestamp": offsets.map(lambda hours: str(end_time + pd.Timedelta(hours=hours))),
            "resource": st.just("clerk-1"),
        },
        optional={"due": due_days},
    )

    def get_key(event):
        return event["case_id"], event["activity"], event["timestamp"], event["resource"]

    class Replicas(RuleBasedStateMachine):
        """`self.events` is the reference: the events that the store should have, by key, in order of arrival."""

        def __init__(self):
            super().__init__()
            self.resources, self.events, self.last_case_id = ExitStack(), {}, "claim-0001"
            self.storage = self.resources.enter_context(create_postgres_database())
            self.replicas = [self.resources.enter_context(ExitStack()) for _ in range(2)]
            self.clients = [None, None]

        @initialize(
            as_of=st.sampled_from([None, str(end_time - pd.Timedelta(days=2))]), first_case=st.sampled_from([1, 232])
        )
        def start_replicas(self, as_of, first_case):
            """From case 232 on, the log has about as few finished cases as the live history needs."""
            self.as_of, self.options = as_of, ["--deadline=due", *([f"--as_of={as_of}"] if as_of else [])]
            for replica in range(2):
                self.restart_replica(replica)
            self.post_records(0, to_records(log[log["case_id"] >= f"claim-{first_case:04}"].assign(due=9)))

        def post_records(self, replica, records):
            new_keys = set(map(get_key, records)) - self.events.keys()
            assert post_events(self.clients[replica], records) == len(new_keys)
            for record in records:
                self.events[get_key(record)] = self.events.get(get_key(record), {}) | record
            self.last_case_id = records[-1]["case_id"]

        def drop_case(self, case_id):
            previous, self.last_case_id = self.events, case_id
            self.events = {key: event for key, event in previous.items() if key[0] != case_id}
            return len(previous) - len(self.events)

        @rule(
            replica=replica_indexes,
            batch=st.lists(
                st.tuples(case_ids, events),
                min_size=1,
                max_size=6,
                unique_by=lambda pair: (pair[0], pair[1]["activity"], pair[1]["timestamp"]),
            ),
        )
        def post_new_events(self, replica, batch):
            self.post_records(replica, [event | {"case_id": case_id} for case_id, event in batch])

        @rule(replica=replica_indexes, timestamp=st.sampled_from(["2081-05-05 10:00:00", "1970-01-01 10:00:00"]))
        def post_outlier(self, replica, timestamp):
            self.post_records(replica, [EVENT | {"case_id": "claim-0249", "timestamp": timestamp}])

        @rule(replica=replica_indexes, position=st.integers(1, 30), due=st.none() | due_days)
        def resend_event(self, replica, position, due):
            event = list(self.events.values())[-position]
            self.post_records(replica, [{name: event[name] for name in EVENT} | ({"due": due} if due else {})])

        @rule(
            replica=replica_indexes,
            case_id=case_ids,
            batch=st.lists(
                events, min_size=1, max_size=4, unique_by=lambda event: (event["activity"], event["timestamp"])
            ),
        )
        def replace_case(self, replica, case_id, batch):
            self.clients[replica].put(f"/cases/{case_id}/events", json=batch).raise_for_status()
            self.drop_case(case_id)
            self.events |= {get_key(record): record for record in (event | {"case_id": case_id} for event in batch)}

        @rule(replica=replica_indexes, case_id=case_ids)
        def delete_case(self, replica, case_id):
            assert self.clients[replica].delete(f"/cases/{case_id}").json().get("deleted", 0) == self.drop_case(case_id)

        @rule(replica=replica_indexes)
        def restart_replica(self, replica):
            self.replicas[replica].close()
            service = run_service(trained, f"--storage={self.storage}", *self.options)
            self.clients[replica] = self.replicas[replica].enter_context(service)

        def build_log(self):
            return pd.DataFrame(self.events.values()).sort_values(["case_id", "timestamp"], kind="stable")

        @invariant()
        def check_predictions(self):
            expected = model.predict(self.build_log(), deadline="due", as_of=self.as_of)
            open_ids = set(expected["case_id"][expected["status"] == "open"])
            for client in self.clients:
                rows = get_rows(client, "?only_open=true")
                assert {row["case_id"] for row in rows} == open_ids
                response = client.get(f"/cases/{self.last_case_id}")
                assert response.is_success == (self.last_case_id in set(expected["case_id"]))
                assert_rows_match(rows, expected)
                if response.is_success:
                    assert_rows_match([response.json()], expected)

        def teardown(self):
            with self.resources:
                if self.events:
                    expected = run_predict(ppm, trained, self.build_log(), *self.options)
                    for rows in map(get_rows, self.clients):
                        assert len(rows) == len(expected)
                        assert_rows_match(rows, expected)

    run_state_machine_as_test(
        Replicas, settings=settings(max_examples=5, stateful_step_count=16, phases=[Phase.generate])
    )


def test_a_frozen_replica_blocks_writes_only_until_the_idle_timeout(trained, postgres, monkeypatch):
    monkeypatch.setenv("PGSSLMODE", "disable")  # The proxy reads the statements.
    monkeypatch.setattr(store, "LOCK_TIMEOUT_SECONDS", 1)
    monkeypatch.setattr(app, "WRITE_QUEUE_TIMEOUT_SECONDS", 2)
    with (
        closing(Proxy(postgres)) as proxy,
        run_service(trained, f"--storage={proxy.url}") as frozen,
        run_service(trained, f"--storage={postgres}") as client,
        ThreadPoolExecutor(50) as pool,
    ):
        try:
            post_events(client, [EVENT])
            proxy.suspend_after = b"pg_advisory_xact_lock"
            frozen_post = pool.submit(frozen.post, "/events", json=[EVENT | {"case_id": "frozen"}])
            wait_until(lambda: count_advisory_locks(postgres) == 1)
            posts = [pool.submit(client.post, "/events", json=[EVENT | {"case_id": n}]) for n in range(45)]
            assert client.get("/health").is_success and client.get("/cases/new").is_success
            assert not all(post.done() for post in posts)
            assert {post.result().status_code for post in posts} == {503}
            wait_until(lambda: client.post("/events", json=[EVENT | {"case_id": "later"}]).is_success)
        finally:
            proxy.is_forwarding.set()
        assert frozen_post.result().status_code == 503
        assert [row["case_id"] for row in get_rows(frozen)] == ["new", "later"]


def count_advisory_locks(url):
    database = "SELECT oid FROM pg_database WHERE datname = current_database()"
    return len(execute_sql(url, f"SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND database = ({database})"))
