"""An event store of format 1 is migrated without loss. The fixture must never be regenerated.

Release 8593c19 wrote `events.db`, and its service returned `events.parquet` and the columns of `open_cases.csv`.
"""

import shutil
from contextlib import nullcontext

import pandas as pd
import pytest
import sqlalchemy
from helpers import ROOT, read_table
from serving import EVENT, create_postgres_database, execute_sql, get_events, get_rows, post_events, run_service

FIXTURES = ROOT / "tests" / "fixtures"
FORMAT_1_TABLE = """
CREATE TABLE ppm_events (
    number BIGINT NOT NULL, fingerprint TEXT NOT NULL, case_id TEXT NOT NULL, activity TEXT NOT NULL,
    unix_microseconds BIGINT NOT NULL, resource TEXT NOT NULL, attributes TEXT NOT NULL,
    PRIMARY KEY (number), UNIQUE (fingerprint)
)"""
FORMAT_1_INSERT = """
INSERT INTO ppm_events (number, fingerprint, case_id, activity, unix_microseconds, resource, attributes)
VALUES (:number, :fingerprint, :case_id, :activity, :unix_microseconds, :resource, :attributes)"""


@pytest.mark.parametrize("backend", ["sqlite", "postgresql"])
def test_a_format_1_store_keeps_its_events_and_takes_corrections(backend):
    shutil.copytree(FIXTURES / "event_store_1", ".", dirs_exist_ok=True)
    run, log = shutil.copytree(FIXTURES / "format_2" / "run", "run"), FIXTURES / "format_1" / "claims.csv"
    old_rows = [dict(row) for row in execute_sql("sqlite:///events.db", "SELECT * FROM ppm_events")]
    with nullcontext("sqlite:///events.db") if backend == "sqlite" else create_postgres_database() as url:
        if backend == "postgresql":
            execute_sql(url, FORMAT_1_TABLE)
            execute_sql(url, FORMAT_1_INSERT, old_rows)
        with run_service(run, f"--storage={url}", "--deadline=due") as client:
            expected = pd.read_parquet("events.parquet").rename(
                columns={"case:concept:name": "case:concept:name (original)"}
            )
            pd.testing.assert_frame_equal(get_events(client), expected, check_like=True)
            expected = read_table("open_cases.csv")
            actual = pd.DataFrame(get_rows(client, "?only_open=true"))[list(expected)]
            pd.testing.assert_frame_equal(actual, expected, check_dtype=False, rtol=1e-3, atol=0.002)
            assert client.delete("/cases/repeat").json() == {"deleted": 2}
            assert post_events(client, pd.read_csv(log)) == 0 and post_events(client, [EVENT]) == 1
        with run_service(run, f"--storage={url}", f"--data.path={log}") as client:
            assert client.get("/health").json()["events"] == len(old_rows) - 2 + 1
        with pytest.raises(sqlalchemy.exc.DBAPIError, match="fingerprint"):  # A replica that was not upgraded.
            execute_sql(url, FORMAT_1_INSERT, old_rows[0] | {"number": 10**6})
