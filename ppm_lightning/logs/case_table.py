"""`data.case_table`: a file with a row per case, which is joined to the events by case id."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

from ppm_lightning.errors import UserError
from ppm_lightning.formatting import format_count, format_values
from ppm_lightning.logs.cells import Columns, is_blank
from ppm_lightning.logs.column_names import ROLE_NAMES
from ppm_lightning.logs.columns import join_columns, select_attributes, split_columns
from ppm_lightning.logs.database import is_database_url
from ppm_lightning.logs.formats import read_file, read_object
from ppm_lightning.logs.matching import normalize_case_ids
from ppm_lightning.logs.options import ReadOptions
from ppm_lightning.logs.text import normalize_name
from ppm_lightning.logs.validation import check_case_ids

_CASE_NAMES = " ".join(ROLE_NAMES["case"]).split()


def read_case_table(
    options: ReadOptions, case_columns: list[str], case_ids: ExtensionArray, notes: list[str]
) -> tuple[Columns, np.ndarray]:
    """Return the attribute columns of `options.case_table`, and each case's row index in them, or -1."""
    source: Any = options.case_table
    if is_database_url(source):
        raise UserError("`data.case_table` must be a file. Join a database's tables in `data.query`.")
    is_file = isinstance(source, str | os.PathLike)
    try:
        # The header is the row that has any name for the case id.
        options = ReadOptions(case_column=[*case_columns, *_CASE_NAMES], encoding=options.encoding)
        raw = read_file(Path(source).expanduser(), options, []) if is_file else read_object(source, options, [])
        table = split_columns(raw)
        id_columns = _find_id_columns(table, case_columns, case_ids)
        rows = _find_case_rows(table, id_columns, case_ids)
    except UserError as error:
        raise UserError(f"In the case table{f' {source}' if is_file else ''}: {error}") from error
    missing = case_ids[rows < 0]
    notes.append(
        f"Joined the case table on {format_values(id_columns)}: {len(missing):,} of {format_count(len(rows), 'case')} "
        f"found no row{f' ({format_values(missing, 3)})' if len(missing) else ''}."
    )
    return select_attributes(raw, table, id_columns), rows


def _find_id_columns(table: Columns, case_columns: list[str], case_ids: ExtensionArray) -> list[str]:
    """Match the log's column names, else a recognized case name, else the one column that holds the log's ids."""
    by_key = {normalize_name(name): name for name in reversed(table)}
    for keys in ([*map(normalize_name, case_columns)], *([name] for name in _CASE_NAMES)):
        if all(key in by_key for key in keys):
            return [by_key[key] for key in keys]
    expected = normalize_case_ids(case_ids)
    matches = [name for name in table if expected.isin(normalize_case_ids(join_columns(table, [name]))).mean() > 0.5]
    if len(matches) != 1:
        raise UserError(
            f"Found no case column among {format_values(table)}. Name it {format_values(case_columns)}, as in the log."
        )
    return matches


def _find_case_rows(table: Columns, id_columns: list[str], case_ids: ExtensionArray) -> np.ndarray:
    for name in id_columns:
        check_case_ids(name, table[name].array)
    filled_rows = np.flatnonzero(~np.any([is_blank(table[name]) for name in id_columns], axis=0))
    ids = pd.Index(join_columns(table, id_columns).array[filled_rows])
    if ids.has_duplicates:
        raise UserError(
            f"It must have one row per case, but repeats {format_values(ids[ids.duplicated()].unique(), 3)}."
        )
    rows = ids.get_indexer(case_ids)
    if (rows < 0).any():
        # A spreadsheet may have turned 000123 into 123. An id that then matches two cases matches neither.
        keys, expected = normalize_case_ids(ids).drop_duplicates(keep=False), normalize_case_ids(case_ids)
        normalized_rows = np.append(keys.index, -1)[pd.Index(keys).get_indexer(expected)]
        rows = np.where((rows >= 0) | expected.duplicated(keep=False), rows, normalized_rows)
    return np.append(filled_rows, -1)[rows]
