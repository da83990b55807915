"""Event attributes: lookup by name, and conversion to numbers."""

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

from ppm_lightning.errors import UserError
from ppm_lightning.formatting import format_values
from ppm_lightning.logs.conventions import Conventions
from ppm_lightning.logs.event_log import EventLog
from ppm_lightning.logs.matching import MIN_CASES, require_numbers
from ppm_lightning.logs.numbers import as_numbers, infer_decimal_mark, is_numeric_column
from ppm_lightning.logs.text import factorize_text, normalize_name

_MAX_MISSING_WORDS = 20


def find_attribute(log_columns: Iterable[str], name: str) -> str | None:
    """Return the column that matches `name`, ignoring letter case, punctuation and the prefix `case:`."""
    columns = list(log_columns)
    return name if name in columns else next((column for column in columns if _get_key(column) == _get_key(name)), None)


@lru_cache(4096)
def _get_key(name: str) -> str:
    return normalize_name(name.lower().removeprefix("case:"))


def require_attributes(log: EventLog, names: Iterable[str]) -> None:
    if missing := [name for name in names if find_attribute(log.attributes, name) is None]:
        raise UserError(
            f"The log has no attribute {format_values(missing)}. "
            f"`data.attributes` can name: {format_values(log.attributes) or 'none, in this log'}."
        )


def require_features(log: EventLog, names: Iterable[str]) -> None:
    """Reject a later export that lacks one of the feature columns `names`. "resource" means that role."""
    if not log.lists_all_columns and log.events["case_id"].nunique() < 5 * MIN_CASES:
        return  # A few running cases need not have reached the events that have an attribute.
    columns = [*log.attributes, *["resource"] * ("resource" in log.columns)]
    if missing := [name for name in names if find_attribute(columns, name) is None]:
        raise UserError(
            f"The model reads {format_values(missing)}, which this log lacks. Its other columns are "
            f"{format_values(columns) or 'none'}.\nExport the same columns as for training; they may have empty cells."
        )


def convert_numbers(log: EventLog, names: Iterable[str]) -> EventLog:
    """Return `log` with the numeric attributes among `names` as floats, and their decimal marks in its conventions."""
    conventions = log.conventions.copy()
    floats = parse_numeric_attributes({name: log.events[name].array for name in log.attributes}, names, conventions)
    return replace(log, events=log.events.assign(**floats), conventions=conventions)


def parse_numeric_attributes(
    attributes: dict[str, ExtensionArray], names: Iterable[str], conventions: Conventions
) -> dict[str, np.ndarray]:
    """Return the values of the numeric attributes among `names`. Adds their decimal marks to `conventions`."""
    marks, floats = conventions.decimal_marks, {}
    for name in names:
        if (column_name := find_attribute(attributes, name)) is None:
            continue
        column = pd.Series(attributes[column_name], name=column_name, copy=False)
        if column.dtype.kind in "iuf":
            numbers = column.to_numpy(float, na_value=np.nan)
            floats[column_name] = np.where(np.isfinite(numbers), numbers, np.nan)
            # Typed fractions do not determine the decimal mark of a later text file.
            marks.setdefault(name, None if (floats[column_name] % 1 > 0).any() else "")
            continue
        codes, texts = factorize_text(column)
        if name not in marks and not is_numeric_column(codes, texts):
            continue
        numbers = as_numbers(texts, marks.get(name))
        words = [text for text, number in zip(texts, numbers, strict=True) if text and np.isnan(number)]
        if name not in marks:
            marks[name], conventions.missing_words[name] = infer_decimal_mark(texts), words[:_MAX_MISSING_WORDS]
        elif words:
            require_numbers(column, conventions.missing_words.get(name, []))
        floats[column_name] = numbers[codes]
    return floats


def get_latest_values(column: pd.Series, first_rows: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Like `factorize_text`, after forward-filling `column` within each case. `first_rows` is `CaseRows.first`."""
    codes, texts = factorize_text(column)
    is_filled = np.array([text != "" for text in texts])[codes]
    latest = np.maximum.accumulate(np.where(is_filled, np.arange(len(codes)), -1))
    return np.where(latest >= first_rows, codes[latest], -1), texts
