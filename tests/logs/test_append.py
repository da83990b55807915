"""A history of runs in a file or a database table."""

import os
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
from serving import execute_sql

from ppm_lightning.cli.output import Output
from ppm_lightning.errors import UserError

CASE_IDS = ["007", "NA", "=1+1", 'a,"b"\nc']


def build_run(day, timezone="UTC", **columns):
    as_of = pd.Timestamp(f"2024-03-0{day} 17:00:00.000250", tz="UTC").tz_convert(timezone)
    return pd.DataFrame({"case_id": CASE_IDS, "as_of": as_of, "risk": [0.5, None, -1.25, 1e-7], **columns})


def read_rows(output):
    """Read the output without the package's readers."""
    if output.path is None:
        return pd.DataFrame(execute_sql(output.url, f"SELECT * FROM {output.table_name}"))
    if output.path.suffix == ".parquet":
        return pd.read_parquet(output.path)
    rows = pd.read_csv(output.path, dtype={"case_id": str}, keep_default_na=False, na_values=[""])
    return rows.assign(case_id=rows["case_id"].replace("'=1+1", "=1+1"))


@pytest.fixture(params=["csv", "parquet", "sqlite", "postgresql"])
def output(request):
    if request.param in ("csv", "parquet"):
        return Output(Path("new directory") / f"history.{request.param}")
    if not (url := "sqlite:///history.db" if request.param == "sqlite" else os.environ.get("PPM_TEST_POSTGRES")):
        pytest.skip("PPM_TEST_POSTGRES does not name a PostgreSQL database")
    return Output(url=url, table_name=f"t{uuid.uuid4().hex}")


def test_a_repeated_run_adds_nothing(output):
    assert output.append(build_run(1)[:0]) == 0
    assert [output.append(run) for run in (build_run(1)[:3], build_run(1), build_run(2))] == [3, 1, 4]
    assert output.append(build_run(1, "Asia/Tokyo", risk=0.9)) == 0
    rows = read_rows(output)
    assert rows["case_id"].tolist() == CASE_IDS * 2
    assert pd.to_datetime(rows["as_of"], utc=True).tolist() == [*build_run(1)["as_of"], *build_run(2)["as_of"]]
    assert rows["risk"].fillna(9).tolist() == [0.5, 9, -1.25, 1e-7] * 2


def test_added_and_removed_columns_are_empty_in_the_other_runs(output):
    name = 'P(50% "late")'
    output.append(build_run(1, alarm=True))
    output.append(build_run(2, **{name: "x"}).iloc[:, ::-1])
    rows = read_rows(output)
    assert list(rows) == ["case_id", "as_of", "risk", "alarm", name]
    assert rows["alarm"].fillna(0).tolist() == [1] * 4 + [0] * 4
    assert rows[name].fillna("").tolist() == [""] * 4 + ["x"] * 4


def test_a_case_without_events_takes_the_as_of_of_its_run(output):
    run = pd.concat([build_run(1), pd.DataFrame({"case_id": ["eventless"]})], ignore_index=True)
    assert [output.append(run), output.append(run)] == [5, 0]
    assert read_rows(output)["as_of"].isna().sum() == 0


def test_concurrent_runs_lose_and_repeat_no_row(output):
    with ThreadPoolExecutor(6) as pool:
        assert sum(pool.map(output.append, [build_run(day) for day in (1, 2, 3) * 2])) == 12
    assert len(read_rows(output)) == 12


def test_a_history_is_not_replaced_by_a_run_without_append(output):
    output.write(build_run(1))
    output.write(build_run(2))
    output.append(build_run(3))
    with pytest.raises(UserError, match="rows of 2 runs"):
        output.write(build_run(4))
    assert len(read_rows(output)) == 8


@pytest.mark.parametrize("output", ["parquet", "sqlite", "postgresql"], indirect=True)
def test_a_changed_type_is_refused_and_nothing_changes(output):
    output.append(build_run(1))
    before = read_rows(output)
    with pytest.raises(UserError, match=r"risk.*unchanged"):
        output.append(build_run(2, team="a", risk="high").iloc[:, ::-1])
    pd.testing.assert_frame_equal(read_rows(output), before)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("other.csv", "case_id;as_of\na;2024-03-01\n", "no column 'as_of'"),
        ("resaved.csv", "case_id,as_of\na,01/03/2024 17:00\n", "not an ISO 8601 time"),
        ("ragged.csv", "case_id,as_of\na,2024-03-01,1\n", "Expected 2 fields"),
        ("damaged.parquet", "half a file", "Cannot append"),
    ],
)
def test_a_file_that_is_not_a_history_is_unchanged(name, content, message):
    (path := Path(name)).write_text(content)
    with pytest.raises(UserError, match=message):
        Output(path).append(build_run(1))
    assert path.read_text() == content
