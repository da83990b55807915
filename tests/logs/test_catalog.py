import gzip
import hashlib
import http.server
import io
import socket
import threading
import zipfile

import pytest

from ppm_lightning.logs.catalog import NAMED_LOGS
from ppm_lightning.logs.download import Publication

LOG = b"case,activity,timestamp\n1,a,2023-01-01\n1,b,2023-01-02\n"
SHA256 = hashlib.sha256(LOG).hexdigest()


def compress_zip(content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("data.csv", content)
    return buffer.getvalue()


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Return a function that serves bytes on localhost as the Sepsis log, and returns the list of requests."""
    monkeypatch.setenv("PPM_DATA_DIR", str(tmp_path / "logs"))
    served, requests = {}, []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(served["status"])
            self.send_header("Content-Length", str(len(served["body"]) + served["missing"]))
            self.end_headers()
            self.wfile.write(served["body"])

        def log_message(self, *_):
            pass

    def serve(body, missing=0, status=200, **check):
        served.update(body=body, missing=missing, status=status)
        url = f"http://127.0.0.1:{server.server_port}/log"
        monkeypatch.setattr(
            NAMED_LOGS["Sepsis"], "publication", Publication("S.csv.gz", "The source.", url, SHA256, **check)
        )
        return requests

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield serve
        server.shutdown()


@pytest.mark.parametrize("wrap", [bytes, gzip.compress, compress_zip])
def test_a_log_is_downloaded_once_with_its_citation(ppm, publish, tmp_path, wrap):
    requests = publish(wrap(LOG))
    first = ppm.attempt("inspect", "Sepsis")
    assert "2 events" in first.out and "cite: The source." in first.err and "100%" in first.err
    assert gzip.decompress((tmp_path / "logs" / "S.csv.gz").read_bytes()) == LOG
    assert "2 events" in ppm("inspect", "Sepsis")
    assert requests == ["/log"]


@pytest.mark.parametrize(
    ("served", "reason"),
    [
        ({"body": LOG[:-15], "missing": 15}, "connection closed"),
        ({"body": LOG[:-15]}, "checksum"),
        ({"body": LOG[:-15], "counts": (1, 2)}, "numbers of cases and events"),
        ({"body": b"", "status": 404}, "404"),
    ],
)
def test_a_bad_download_leaves_nothing(ppm, publish, tmp_path, served, reason):
    publish(**served)
    outcome = ppm.attempt("inspect", "Sepsis")
    assert outcome.code and reason in outcome.err and str(tmp_path / "logs" / "S.csv.gz") in outcome.err
    assert list(tmp_path.rglob("*")) == []
    publish(LOG, counts=served.get("counts"))
    assert "2 events" in ppm("inspect", "Sepsis")


def test_a_failed_or_impossible_download_names_the_expected_path(ppm, tmp_path, monkeypatch):
    monkeypatch.setenv("PPM_DATA_DIR", str(tmp_path))
    assert f"Put the file at {tmp_path / 'P2P.csv.gz'}" in ppm.run_and_expect_error("fit", "--data=P2P")
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{not_listening.getsockname()[1]}"
        monkeypatch.setattr(NAMED_LOGS["Sepsis"], "publication", Publication("S.xes.gz", "The source.", url, SHA256))
        assert f"Put the file at {tmp_path / 'S.xes.gz'}" in ppm.run_and_expect_error("fit", "--data=Sepsis")
