"""Readers of each format. A raw table's index is the position in the source: "row", or "event" in XES and OCEL."""

import re
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from ppm_lightning.errors import UserError
from ppm_lightning.logs.cells import LONG_INTEGER_TYPES
from ppm_lightning.logs.formats.archive import unpack
from ppm_lightning.logs.formats.csv import read_csv
from ppm_lightning.logs.formats.excel import read_workbook
from ppm_lightning.logs.formats.ocel import flatten_ocel, import_pm4py, read_ocel
from ppm_lightning.logs.formats.xes import read_xes
from ppm_lightning.logs.options import ReadOptions, check_cell_count, check_size


def read_file(path: Path, options: ReadOptions, notes: list[str]) -> pd.DataFrame:
    name, content = unpack(path, options)
    if not content or content.isspace():
        raise UserError("The file is empty. Export it again.")
    start = content[:4096].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if start.startswith((b"<!doctype html", b"<html")):
        raise UserError("This is a web page (html), not an event log. Download the file itself, not its page.")
    if re.match(rb'\{\s*"|\[\s*[{\[]', start):
        return read_ocel(content, "JSON", options)
    if content.startswith(b"SQLite format 3\0"):
        return read_ocel(content, "SQLite", options)
    if content.startswith(b"PAR1") or name.endswith(".parquet"):
        return _read_parquet(content)
    if content.startswith(b"PK\3\4") or name.endswith((".xlsx", ".xlsm")):
        return read_workbook(content, options, notes)
    if start.startswith((b"<?xml", b"<log")) or name.endswith((".xes", ".xml")):
        is_ocel = re.search(rb"<(?:object|event)-types", start)
        return read_ocel(content, "XML", options) if is_ocel else read_xes(content, options, notes)
    if name.endswith(".xls"):
        raise UserError("The old .xls format is not supported. Save the sheet as .xlsx or CSV.")
    return read_csv(content, options, notes)


def read_object(source: Any, options: ReadOptions, notes: list[str]) -> pd.DataFrame:
    """Return the raw table of a pandas DataFrame, or of a pm4py event log or OCEL."""
    if type(source).__module__.startswith("pm4py."):
        if isinstance(source, import_pm4py().OCEL):
            return flatten_ocel(source, options)
        source = import_pm4py().convert_to_dataframe(source)
    if not isinstance(source, pd.DataFrame):
        raise UserError(f"A log is a path, a pandas DataFrame or a pm4py log; got {type(source).__name__}.")
    if options.timezone not in (None, "UTC") and str(source.dtypes.get("time:timestamp")).endswith(", UTC]"):
        notes.append(
            "'time:timestamp' is in UTC. If pm4py read it from XES timestamps without an offset, it took them for UTC, "
            f"not for `data.timezone` {options.timezone!r}: pass the file's path instead."
        )
    return _set_row_index(source)


def _set_row_index(table: pd.DataFrame) -> pd.DataFrame:
    levels = [name for name in table.index.names if name is not None and name not in table.columns]
    return (table.reset_index(levels) if levels else table).set_axis(pd.RangeIndex(1, len(table) + 1, name="row"))


def _read_parquet(content: bytes) -> pd.DataFrame:
    try:
        file = pq.ParquetFile(pa.BufferReader(content), coerce_int96_timestamp_unit="us")
        metadata = file.metadata
        check_cell_count(metadata.num_rows, metadata.num_columns)
        check_size(sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups)), len(content))
        table = file.read()
        # Spark's INT96 timestamps are in UTC, although the schema has no time zone.
        utc_names = {column.path for column in file.schema if column.physical_type == "INT96"}
        for position, name in enumerate(table.column_names):
            if name in utc_names:
                table = table.set_column(position, name, table[position].cast(pa.timestamp("us", "UTC")))
        return _set_row_index(table.to_pandas(types_mapper=LONG_INTEGER_TYPES.get))
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"The Parquet file is damaged or truncated ({error}). Export it again.") from error
