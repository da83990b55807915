"""A history of runs in one file: rows are appended, and a row's key is its `as_of` and `case_id`."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock

from ppm_lightning.atomic_io import open_atomically
from ppm_lightning.errors import UserError
from ppm_lightning.logs.formats.csv_writer import write_csv
from ppm_lightning.logs.text import unescape_formulas
from ppm_lightning.logs.write import check_output_name

KEY_COLUMNS = ["as_of", "case_id"]


def append_table(table: pd.DataFrame, path: str | Path) -> int:
    """Add to a .csv or .parquet file the rows of `table` whose key it lacks, and return their number.

    The file is replaced atomically, and concurrent calls are serialized. The result has the columns of both tables.
    """
    check_output_name(path := Path(path).resolve())
    table, is_csv = fill_as_of(table), path.suffix.lower() == ".csv"
    with FileLock(path.with_name(f".{path.name}.lock")):
        try:
            stored = _read_file(path) if path.exists() else None
            if stored is not None:
                if missing := [name for name in KEY_COLUMNS if name not in stored.column_names]:
                    raise ValueError(f"it has no column {missing[0]!r}")
                table = drop_stored_rows(table, stored.select(KEY_COLUMNS).to_pandas())
            if len(table):
                with open_atomically(path) as temporary_path:
                    (_append_csv if is_csv else _append_parquet)(stored, table, temporary_path)
        except UserError:
            raise
        except (ValueError, pa.ArrowException) as error:
            reason = str(error).strip().splitlines()[0].rstrip(".")
            raise UserError(f"Cannot append to {path}: {reason}. It is unchanged; choose another `output`.") from error
    return len(table)


def fill_as_of(table: pd.DataFrame) -> pd.DataFrame:
    """Give the run's `as_of` to the rows of cases without events, which have none."""
    if table.empty:
        return table
    if "as_of" not in table or table["as_of"].isna().all():
        raise UserError("`append` needs the column 'as_of', but no case in this log has a completed event.")
    return table.assign(as_of=table["as_of"].fillna(table["as_of"].max()))


def drop_stored_rows(table: pd.DataFrame, stored_keys: pd.DataFrame) -> pd.DataFrame:
    """Return the rows whose key is not in `stored_keys`. Times are compared as instants, whatever their offset."""
    if table.empty:
        return table
    keys, stored = (
        pd.MultiIndex.from_arrays([parse_as_of(rows["as_of"]), rows["case_id"].astype(str)])
        for rows in (table, stored_keys)
    )
    return table[~keys.isin(stored)]


def parse_as_of(values: Iterable) -> pd.DatetimeIndex:
    cells = pd.Index(values)
    times = pd.to_datetime(cells, utc=True, format="ISO8601", errors="coerce")
    if len(invalid := cells[times.isna() & cells.notna() & (cells != "")]):
        raise ValueError(f"its 'as_of' {str(invalid[0])[:60]!r} is not an ISO 8601 time")
    return times.floor("us")


def check_not_history(run_count: int, name: object) -> None:
    """Raise `UserError` if an output that is about to be replaced holds several runs."""
    if run_count > 1:
        raise UserError(
            f"{name} holds the rows of {run_count:,} runs, which this run would replace. Add `append`, or delete it."
        )


def count_runs(path: Path) -> int:
    """Return the number of distinct `as_of` values in a file, or 0 if it is not a table with that column."""
    with suppress(OSError, ValueError, pa.ArrowException):
        if path.suffix.lower() == ".csv":
            return pd.read_csv(path, usecols=["as_of"], dtype=str)["as_of"].nunique()
        return pd.read_parquet(path, columns=["as_of"])["as_of"].nunique()
    return 0


def _read_file(path: Path) -> pa.Table:
    return _read_csv(path) if path.suffix.lower() == ".csv" else pq.read_table(path)


def _read_csv(path: Path) -> pa.Table:
    """Read every cell as text, so that `write_csv` writes it back unchanged."""
    cells = pd.read_csv(path, header=None, dtype=str, keep_default_na=False).apply(unescape_formulas)
    return pa.Table.from_pandas(cells[1:].set_axis(cells.iloc[0].tolist(), axis=1), preserve_index=False)


def _append_csv(stored: pa.Table | None, table: pd.DataFrame, path: Path) -> None:
    write_csv(table, path)
    if stored is not None:
        write_csv(pd.concat([stored.to_pandas(), _read_csv(path).to_pandas()], ignore_index=True), path)


def _append_parquet(stored: pa.Table | None, table: pd.DataFrame, path: Path) -> None:
    rows = pa.Table.from_pandas(table, preserve_index=False)
    if stored is not None:
        # pandas' metadata describes the dtypes of the first run only.
        rows = pa.concat_tables([stored, rows], promote_options="permissive").replace_schema_metadata()
    pq.write_table(rows, path)
