import os
import uuid
from pathlib import Path

import pandas as pd
import pytest
import sqlalchemy
from helpers import get_traces, make_log, read_table

from ppm_lightning.errors import UserError
from ppm_lightning.logs import ReadOptions, read_log
from ppm_lightning.logs.database import is_database_url, redact_password, write_database_table

LOG = make_log({2**60 + 1: [("50% done", 0), ("b:c", 1.5)], 2**60: [("a", 1)]}).assign(amount=[4.741, None, 2])


class Database:
    def __init__(self, url):
        self.url, self.name = url, f"t{uuid.uuid4().hex}"
        self.engine = sqlalchemy.create_engine(url.replace("postgresql:", "postgresql+psycopg:"))

    def run(self, sql):
        with self.engine.begin() as connection:
            result = connection.execute(sqlalchemy.text(sql))
            return result.all() if result.returns_rows else None


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request):
    url = os.environ.get("PPM_TEST_POSTGRES") if request.param == "postgresql" else "sqlite:///my data #1.db"
    if not url:
        pytest.skip("PPM_TEST_POSTGRES does not name a PostgreSQL database")
    database = Database(url)
    yield database
    database.engine.dispose()


def test_a_log_from_a_query(ppm, database):
    write_database_table(LOG, database.url, database.name)
    query = f"SELECT * FROM {database.name} WHERE activity LIKE '%' AND activity <> ':c' ORDER BY timestamp;"
    pd.testing.assert_frame_equal(read_log(database.url, ReadOptions(query=query)).events, read_log(LOG).events)
    assert "2 cases, 3 events" in ppm("inspect", database.url, f"--data.query={query}")
    ppm("convert", database.url, "out.csv", f"--data.query={query}")
    assert get_traces(read_table("out.csv")) == get_traces(read_log(LOG).events)


@pytest.mark.parametrize("query", ["DELETE FROM {}", "DELETE FROM {} RETURNING *", "SELECT 1; COMMIT; DELETE FROM {}"])
def test_reading_changes_nothing(database, query):
    write_database_table(LOG, database.url, database.name)
    with pytest.raises(UserError, match="The database reported"):
        read_log(database.url, ReadOptions(query=query.format(database.name)))
    assert database.run(f"SELECT count(*) FROM {database.name}") == [(3,)]


def test_errors_name_the_fix(ppm):
    assert "no file" in ppm.run_and_expect_error("inspect", "sqlite:///missing.db", "--data.query=SELECT 1")
    assert not list(Path().iterdir())
    write_database_table(LOG, "sqlite:///log.db", "events")
    assert "--data.query" in ppm.run_and_expect_error("inspect", "sqlite:///log.db")
    assert "no such table: nope" in ppm.run_and_expect_error(
        "inspect", "sqlite:///log.db", "--data.query=SELECT * FROM nope"
    )
    assert "no events" in ppm.run_and_expect_error(
        "inspect", "sqlite:///log.db", "--data.query=SELECT * FROM events LIMIT 0"
    )
    assert "sqlite:///FILE" in ppm.run_and_expect_error("inspect", "log.db")
    assert "needs a database URL" in ppm.run_and_expect_error("inspect", "log.db", "--data.query=SELECT 1")


def test_a_ppm_table_is_replaced_and_a_view_on_it_survives(database):
    write_database_table(LOG.drop(columns="amount"), database.url, database.name)
    write_database_table(LOG, database.url, database.name)
    database.run(f"CREATE VIEW {database.name}_view AS SELECT amount FROM {database.name}")
    write_database_table(LOG.head(2), database.url, database.name)
    assert database.run(f"SELECT * FROM {database.name}_view") == [(4.741,), (None,)]
    with pytest.raises(UserError, match="ppm did not write it"):
        write_database_table(LOG, database.url, f"{database.name}_view")


def test_another_table_is_never_replaced(database):
    LOG.to_sql(database.name, database.engine, index=False)
    with pytest.raises(UserError, match="ppm did not write it"):
        write_database_table(LOG.head(1), database.url, database.name)
    assert database.run(f"SELECT count(*) FROM {database.name}") == [(3,)]


def test_a_failed_write_leaves_the_previous_table(database):
    write_database_table(LOG, database.url, database.name)
    with pytest.raises(UserError, match="The database reported"):
        write_database_table(pd.DataFrame({"other": ["a", {"no": "text"}]}), database.url, database.name)
    assert database.run(f"SELECT count(amount) FROM {database.name}") == [(2,)]


def test_names_are_quoted(database):
    name, columns = f'{database.name} "x"; y', ["order", 'P(50% "late"); x', ":a"]
    for _ in range(2):
        write_database_table(pd.DataFrame([[1, True, "b"]], columns=columns), database.url, name)
    assert pd.read_sql_table(name, database.engine).to_dict("records") == [
        dict(zip(columns, [1, True, "b"], strict=True))
    ]


def test_a_table_in_another_schema(database):
    if database.engine.name != "postgresql":
        pytest.skip("SQLite has no schemas")
    database.run(f"CREATE SCHEMA {database.name}")
    for row_count in (3, 2):
        write_database_table(LOG.head(row_count), database.url, f"{database.name}.predictions")
        assert database.run(f"SELECT count(*) FROM {database.name}.predictions") == [(row_count,)]
    assert not sqlalchemy.inspect(database.engine).has_table(f"{database.name}.predictions")
    with pytest.raises(UserError, match="does not exist"):
        write_database_table(LOG, database.url, f"{database.name}_typo.predictions")


def test_a_view_survives_column_names_over_63_bytes(database):
    frame = pd.DataFrame([[1, 2, 3]], columns=["é" * 40, "p" * 70 + "a", "p" * 70 + "b"])
    write_database_table(frame, database.url, database.name)
    database.run(f"CREATE VIEW {database.name}_view AS SELECT * FROM {database.name}")
    write_database_table(frame * 2, database.url, database.name)
    assert database.run(f"SELECT * FROM {database.name}_view") == [(2, 4, 6)]


def test_a_mistyped_duckdb_path_creates_no_file():
    with pytest.raises(UserError, match="There is no file"):
        read_log("duckdb:///typo.duckdb", ReadOptions(query="SELECT * FROM events"))
    with pytest.raises(UserError, match="SQLite and PostgreSQL only"):
        write_database_table(LOG, "duckdb:///typo.duckdb", "predictions")
    assert not list(Path().iterdir())


def test_no_message_has_the_password(ppm, database):
    if not (password := database.engine.url.password):
        pytest.skip("This database has no password")
    messages = [
        ppm.run_and_expect_error("inspect", database.url.replace(password, wrong), "--data.query=SELECT 1")
        for wrong in (password, password + "x", f"a@{password}", f"a@b/{password}")
    ]
    with pytest.raises(UserError, match="authentication failed") as error:
        write_database_table(LOG, database.url.replace(password, password + "x"), database.name)
    assert "authentication failed" in messages[1] and "%40" in messages[2]
    assert password not in "".join(messages) + str(error.value)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("postgresql://ann:p@ss:/w@db:5432/erp", "postgresql://ann@db:5432/erp"),
        ("postgresql://ann@corp:secret@db/erp", "postgresql://ann@corp@db/erp"),
        ("postgresql://ann@db:5432/erp?password=a@b&sslmode=require", "postgresql://ann@db:5432/erp?sslmode=require"),
        ("mssql+pyodbc:///?odbc_connect=UID%3Dann%3BPWD%3Dsecret", "mssql+pyodbc:///"),
        ("postgresql://db:5432/erp?user=ann@corp", "postgresql://db:5432/erp?user=ann@corp"),
        ("sqlite:///C:/data/a@b.db", "sqlite:///C:/data/a@b.db"),
    ],
)
def test_a_url_without_its_password(url, expected):
    assert is_database_url(url) and redact_password(url) == expected


@pytest.mark.parametrize("source", ["orders.csv", "C://logs/a.csv", "https://example.org/log.csv", Path("a"), None])
def test_other_sources_are_not_database_urls(source):
    assert not is_database_url(source)
