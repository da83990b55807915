"""Running `ppm serve` on a free loopback port, with a database and a proxy of the test's own."""

import io
import json
import os
import queue
import re
import socket
import subprocess
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import httpx
import pandas as pd
import pytest
import sqlalchemy
import uvicorn
from helpers import PPM

from ppm_lightning.cli import main

EVENT = {"case_id": "new", "activity": "Register claim", "timestamp": "2024-03-01T09:00:00", "resource": "portal"}
_TIME_COLUMNS = ("expected_end", "as_of", "case_start", "last_event_time", "deadline")


@contextmanager
def run_service(run, *options):
    """Run the command in a thread of this process, and yield a client."""
    servers, run_server = queue.Queue(), uvicorn.Server.run

    def publish_and_run(server, sockets):
        servers.put((server, sockets[0].getsockname()[1]))
        run_server(server, sockets)

    def run_command():
        try:
            main(["serve", f"--ckpt_path={run}", "--port=0", *options])
        finally:
            servers.put((None, None))

    thread = threading.Thread(target=run_command, daemon=True)
    with mock.patch.object(uvicorn.Server, "run", publish_and_run):
        thread.start()
        server, port = servers.get(timeout=120)
    assert server, "ppm serve did not start"
    try:
        with create_client(f"http://127.0.0.1:{port}") as client:
            yield client
    finally:
        server.should_exit = True
        thread.join()


@contextmanager
def run_service_process(run, *options):
    """Run the command in a subprocess, and yield the process and a client."""
    command = [*PPM, "serve", f"--ckpt_path={run}", "--port=0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = next(match[0] for line in process.stdout if (match := re.search(r"http://\S+", line)))
            with create_client(url) as client:
                yield process, client
        finally:
            process.kill()


@contextmanager
def create_postgres_database():
    """Yield the URL of an empty database. A schema would share the advisory lock with concurrent tests."""
    if not (server_url := os.environ.get("PPM_TEST_POSTGRES")):
        pytest.skip("PPM_TEST_POSTGRES does not name a PostgreSQL database")
    name = f"ppm_test_{uuid.uuid4().hex}"
    execute_sql(server_url, f"CREATE DATABASE {name}")
    try:
        yield sqlalchemy.make_url(server_url).set(database=name).render_as_string(hide_password=False)
    finally:
        execute_sql(server_url, f"DROP DATABASE {name} WITH (FORCE)")


def execute_sql(url, statement, parameters=None):
    url = url.replace("postgresql:", "postgresql+psycopg:")
    engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool, isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        result = connection.execute(sqlalchemy.text(statement), parameters)
        return result.mappings().all() if result.returns_rows else None


class Proxy:
    """A TCP proxy to the host and port of `url`, which simulates an outage or a suspended process.

    Attributes:
        url: `url` with the proxy's address.
        is_forwarding: While this event is clear, data is held back and connections stay open.
        suspend_after: Bytes after whose forwarding `is_forwarding` is cleared.
    """

    def __init__(self, url):
        target = sqlalchemy.make_url(str(url))
        self._target, self._listener = (target.host, target.port or 5432), socket.create_server(("127.0.0.1", 0))
        self.url = target.set(host="127.0.0.1", port=self._listener.getsockname()[1]).render_as_string(False)
        self.is_forwarding, self.suspend_after, self._is_down, self._sockets = threading.Event(), None, False, []
        self.is_forwarding.set()
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def set_down(self, is_down):
        """While down, existing and new connections are closed."""
        self._is_down = is_down
        while is_down and self._sockets:
            _close_socket(self._sockets.pop())

    def close(self):
        _close_socket(self._listener)
        self.set_down(True)
        self.is_forwarding.set()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                if self._is_down:
                    client.close()
                    continue
                server = socket.create_connection(self._target)
                self._sockets += [client, server]
                for pair in ((client, server), (server, client)):
                    threading.Thread(target=self._forward_data, args=pair, daemon=True).start()

    def _forward_data(self, source, destination):
        with suppress(OSError):
            while data := source.recv(2**16):
                self.is_forwarding.wait()
                if self.suspend_after and self.suspend_after in data:
                    self.suspend_after = None
                    self.is_forwarding.clear()
                destination.sendall(data)
        self.is_forwarding.wait()
        _close_socket(destination)


def _close_socket(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()


def create_client(url):
    return httpx.Client(base_url=url, timeout=120, trust_env=False, verify=False)


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"The condition is still false after {timeout} s."
        time.sleep(0.05)


def to_records(events):
    return json.loads(events.to_json(orient="records", date_format="iso"))


def post_events(client, events):
    """Post a DataFrame or a list of events, and return the number of new ones."""
    response = client.post("/events", json=to_records(events) if isinstance(events, pd.DataFrame) else events)
    assert response.status_code == 200, response.text
    return response.json()["new"]


def get_events(client):
    return pd.read_parquet(io.BytesIO(client.get("/events").content))


def get_rows(client, query=""):
    response = client.get(f"/cases{query}")
    assert response.status_code == 200, response.text
    return response.json()


def run_predict(ppm, run, events, *options):
    """Return the table of `ppm predict` on `events`, which is the oracle for the service."""
    events.to_csv("oracle_log.csv", index=False)
    ppm("predict", f"--ckpt_path={run}", "--data.path=oracle_log.csv", "--output=oracle.csv", *options)
    return pd.read_csv("oracle.csv", dtype={"case_id": str, "outcome": str})


def assert_rows_match(rows, expected):
    """Compare the service's `rows` with the same cases' rows in `expected`."""
    actual = pd.DataFrame(rows).replace("", None).set_index("case_id").sort_index()
    expected = expected.set_index("case_id").loc[actual.index]
    assert list(actual) == list(expected)
    for name, cells in expected.items():
        if name in _TIME_COLUMNS:
            actual_times, expected_times = (pd.to_datetime(times, utc=True) for times in (actual[name], cells))
            tolerance = pd.Timedelta(seconds=30 if name == "expected_end" else 0)
            is_close = (actual_times - expected_times).abs() <= tolerance
            assert (is_close | (actual_times.isna() & expected_times.isna())).all(), name
        elif cells.dtype.kind == "f":
            assert actual[name].astype(float).tolist() == pytest.approx(cells.tolist(), 1e-3, 1e-4, nan_ok=True), name
        else:
            assert actual[name].fillna("").tolist() == cells.fillna("").tolist(), name


class Receiver(ThreadingHTTPServer):
    """A webhook's receiver on a free loopback port.

    Attributes:
        requests: The `(status, headers, body)` of each request so far.
        status: The status of the next responses. With None, a request gets none until `close`.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _ReceiverHandler)
        self.requests, self.status, self.is_closed = [], 204, threading.Event()
        self.url = f"http://user:secret-1@127.0.0.1:{self.server_port}/hooks/secret-2?key=secret-3"
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def get_accepted_alarms(self):
        return [body for status, _, body in self.requests if status == 204]

    def close(self):
        self.is_closed.set()
        self.shutdown()
        self.server_close()


class _ReceiverHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        status, body = self.server.status, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((status, self.headers, body))
        if status is None:
            self.server.is_closed.wait()
        else:
            self.send_response(status)
            self.send_header("Location", self.server.url)
            self.end_headers()

    def log_message(self, *arguments):
        pass
