"""Conversion of a column of any dtype to text, numbers, booleans or timestamps, and tests on its cells."""

from collections.abc import Collection
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ppm_lightning.logs.numbers import AMBIGUOUS_NUMBER
from ppm_lightning.logs.text import TEXT, as_text

Columns = dict[str, pd.Series]
"""A table as separate columns. On a single running case, a DataFrame's overhead would dominate the reading time."""

MAX_EXACT_FLOAT = 2**53
LONG_INTEGER_TYPES = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}
"""Without these, an integer column with nulls becomes float64, which rounds long ids."""
NULLABLE_TYPES = {**LONG_INTEGER_TYPES, pa.bool_(): pd.BooleanDtype()}
SAMPLE_SIZE = 50


def normalize_column(column: pd.Series) -> pd.Series:
    """Convert `column` to text, unless it holds numbers, booleans or timestamps."""
    if isinstance(column.dtype, pd.CategoricalDtype) and column.dtype.categories.dtype.kind == "f":
        return column.astype(float)
    if isinstance(column.dtype, pd.ArrowDtype):
        column = _from_arrow(pa.array(column.array), column.index)
    elif column.dtype == object and pd.api.types.infer_dtype(column) in ("decimal", "floating"):
        with suppress(pa.ArrowException, TypeError):  # Arrow's decimals have no infinity.
            column = _from_arrow(pa.array(column, from_pandas=True), column.index)
    return column if column.dtype.kind in "biufM" else as_text(column)


def format_mixed_column(column: pd.Series) -> pd.Series:
    """Convert a column of numbers and words to text. The float 4.741 becomes "4.7410", which cannot mean 4741."""

    def pad_number(cell: object) -> object:
        return f"{cell}0" if not isinstance(cell, str | bytes) and AMBIGUOUS_NUMBER.fullmatch(str(cell)) else cell

    return as_text(column.map(pad_number))


def is_blank(column: pd.Series) -> np.ndarray:
    if column.dtype == TEXT:
        return np.asarray(pc.binary_length(pa.array(column.array))) == 0
    return column.array.isna()


def match_words(column: pd.Series, words: Collection[str]) -> np.ndarray:
    """Return a mask of the text cells that equal one of the lower-case `words`, ignoring letter case."""
    if column.dtype != TEXT:
        return np.zeros(len(column), bool)
    # Comparing lengths first avoids lower-casing the whole column.
    mask = np.asarray(pc.binary_length(pa.array(column.array))) <= max(len(word.encode()) for word in words)
    if mask.any():
        mask[mask] = np.asarray(pc.is_in(pc.utf8_lower(pa.array(column.array[mask])), pa.array(list(words))))
    return mask


def sample_values(column: pd.Series) -> list[str]:
    """Return the non-blank cells among the first `SAMPLE_SIZE` rows of a text column; [] for other dtypes."""
    return list(filter(None, pa.array(column.array)[:SAMPLE_SIZE].to_pylist())) if column.dtype == TEXT else []


def is_varying(column: pd.Series, cases: pd.Series) -> bool:
    """Return True if some case has two different non-blank values in `column`."""
    filled_rows = np.flatnonzero(~is_blank(column))
    for rows in (filled_rows[:SAMPLE_SIZE], filled_rows):  # The first rows nearly always decide it.
        case_codes, unique_cases = cases.array.take(rows).factorize()
        pair_codes = case_codes * len(rows) + column.array.take(rows).factorize()[0]
        if len(pd.unique(pair_codes)) > len(unique_cases):
            return True
    return False


def _from_arrow(values: pa.Array, index: pd.Index) -> pd.Series:
    if pa.types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    if pa.types.is_decimal(values.type):
        try:  # Integral decimals are often ids that exceed float precision.
            values = values.cast(pa.decimal256(76, 0)).cast(pa.string())
        except pa.ArrowInvalid:
            values = values.cast(pa.string()).cast(pa.float64())
    return values.to_pandas(types_mapper=NULLABLE_TYPES.get).set_axis(index)
