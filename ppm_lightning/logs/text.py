"""Conversion of cells to normalized text, and escaping of spreadsheet formulas."""

import re
import unicodedata
from datetime import timedelta
from decimal import Decimal
from functools import lru_cache

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.extensions import ExtensionArray

TEXT = pd.StringDtype(na_value=np.nan)
MISSING_WORDS = frozenset(
    "- -- ? null (null) <null> none nan nat na <na> n/a \\n (blank) unknown undefined missing "
    "#n/a #nv #ref! #value! #div/0!".split()
) | {""}
"""Lower-case spellings of a missing value."""
_PADDING = " \t\r\n\0"
_FORMULA = r"'*[=+\-@\t\r]"
_NUMBER = r"'*[+-]?\d+(?:[.,]\d+)?(?:[eE][+-]?\d+)?"


@lru_cache(4096)
def normalize_name(name: object) -> str:
    """Return `name` case-folded, without whitespace and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", str(name))).casefold()


def format_cell(value: object) -> str:
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, timedelta) and timedelta() <= value <= timedelta(days=1):  # MySQL's and Excel's time of day
        minutes, seconds = divmod(value.total_seconds(), 60)
        return f"{minutes // 60:02.0f}:{minutes % 60:02.0f}:{seconds:09.6f}".removesuffix(".000000")
    if isinstance(value, Decimal) and value.is_finite() and value == int(value):
        return str(int(value))
    # A spreadsheet, or a column with NaNs, stores the id 7 as 7.0.
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def factorize_text(column: pd.Series | ExtensionArray) -> tuple[np.ndarray, list[str]]:
    """Return each cell's index into a list of normalized texts. Missing cells have index -1, whose text is ""."""
    codes, values = (column.array if isinstance(column, pd.Series) else column).factorize()
    texts = (format_cell(value).replace("\N{NO-BREAK SPACE}", " ").strip(_PADDING) for value in as_list(values))
    return codes, [*(unicodedata.normalize("NFC", text) for text in texts), ""]


def as_list(cells: ExtensionArray) -> list:
    """Equivalent to `cells.tolist()`, which is several times slower on Arrow strings."""
    return pa.array(cells).to_pylist() if isinstance(cells, pd.arrays.ArrowStringArray) else cells.tolist()


def as_text(column: pd.Series) -> pd.Series:
    """Return `column` as trimmed NFC text, with "" for missing cells."""
    if isinstance(column.dtype, pd.StringDtype):
        cells = pa.array(column.array)
        filled = cells.fill_null("") if cells.null_count else cells
        if pc.all(pc.string_is_ascii(filled), min_count=0).as_py():
            texts = pc.ascii_trim(filled, _PADDING)
            is_unchanged = column.dtype == TEXT and texts.equals(cells)
            return column if is_unchanged else pd.Series(pd.array(texts, TEXT), column.index, name=column.name)
    elif column.dtype == object:  # Factorizing fails on lists, and merges 1 with True.
        column = column.map(format_cell, na_action="ignore")
    codes, values = factorize_text(column)
    return pd.Series(pd.array(values, TEXT)[codes], column.index, name=column.name)


def escape_formulas(column: pd.Series) -> pd.Series:
    """Prefix an apostrophe to text that a spreadsheet would evaluate. `unescape_formulas` is the exact inverse."""
    is_formula = _match_formulas(column, _FORMULA)
    return column.mask(is_formula, "'" + column) if is_formula.any() else column


def unescape_formulas(column: pd.Series) -> pd.Series:
    if not column.str.startswith("'").any():
        return column
    return column.mask(_match_formulas(column, "'" + _FORMULA), column.str.slice(1))


def _match_formulas(column: pd.Series, pattern: str) -> pd.Series:
    matches = column.str.match(pattern)
    return matches & ~column.str.fullmatch(_NUMBER) if matches.any() else matches
