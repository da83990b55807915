"""The request and response bodies, and the conversion of posted or imported events to validated records."""

from collections.abc import Callable
from functools import cache, partial
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import BaseModel, ConfigDict, Field, StrictFloat, StrictInt, StringConstraints

from ppm_lightning.data import Preprocessor
from ppm_lightning.errors import UserError
from ppm_lightning.inference.deadlines import MAX_DEADLINE_DAYS
from ppm_lightning.logs import EventLog
from ppm_lightning.logs.attributes import convert_numbers, find_attribute
from ppm_lightning.logs.cells import format_mixed_column
from ppm_lightning.logs.event_log import CORE_COLUMNS
from ppm_lightning.logs.formats.csv_writer import format_iso_timestamps
from ppm_lightning.logs.matching import check_not_garbled, require_numbers
from ppm_lightning.logs.numbers import as_numbers
from ppm_lightning.logs.text import MISSING_WORDS, TEXT, as_list, as_text
from ppm_lightning.logs.timestamps import parse_timestamps, read_timestamps
from ppm_lightning.logs.validation import check_case_ids
from ppm_lightning.serve.merging import EventRecord
from ppm_lightning.sla import Sla

MAX_CHARACTERS, MAX_COLUMNS = 10_000, 256
Row = dict[str, Any]

# PostgreSQL's text type cannot store a NUL.
_Text = Annotated[str, StringConstraints(max_length=MAX_CHARACTERS, pattern=r"^[^\x00]*$")]


class CaseEvent(BaseModel):
    """A completed activity of the case that the URL names. Other keys are attributes."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[_Text, _Text | StrictInt | StrictFloat | bool | None]

    activity: _Text | StrictInt = Field(examples=["Register claim"])
    timestamp: _Text | StrictInt | StrictFloat = Field(
        examples=["2024-12-02T09:30:00Z"], description="Without an offset, it is in the model's `data.timezone`."
    )
    resource: _Text | StrictInt | StrictFloat | None = Field(None, examples=["portal"])


class Event(CaseEvent):
    """A completed activity, with the columns that `ppm convert` writes. Other keys are attributes."""

    case_id: _Text | StrictInt = Field(examples=["claim-1201"])


class WriteResponse(BaseModel):
    """A field that has its default value is omitted."""

    received: int
    new: int
    updated: int = Field(0, description="The number of stored events whose values have changed.")
    deleted: int = Field(0, description="The number of events that a PUT has replaced.")
    warnings: list[str] = []


class DeleteResponse(BaseModel):
    deleted: int


class ErrorResponse(BaseModel):
    detail: str


def parse_batch(
    batch: list[dict[str, Any]], preprocessor: Preprocessor, attributes: list[str], case_id: str | None = None
) -> pd.DataFrame:
    """Return a request's events as text columns and timestamps, or raise an error that names a row, counted from 1.

    Args:
        attributes: The attributes that predictions depend on. Other spellings of them are renamed.
        case_id: The case of all rows, for a request whose URL names one.
    """
    resource_columns = ["resource", *preprocessor.conventions.columns.get("resource", [])]
    normalize_keys = cache(partial(_normalize_keys, attributes=attributes, resource_columns=resource_columns))
    rows, names = [], dict.fromkeys(CORE_COLUMNS)
    for row_number, cells in enumerate(batch, 1):
        rows.append({"case_id": case_id} | dict(zip(normalize_keys(tuple(cells)), cells.values(), strict=True)))
        names |= rows[-1]
        if len(names) > MAX_COLUMNS:
            raise UserError(f"Row {row_number} takes the batch past the limit of {MAX_COLUMNS} different keys.")
    table = pd.DataFrame(rows, pd.RangeIndex(1, len(rows) + 1, name="row"), list(names), object)
    table = pd.DataFrame({name: _format_cells(cells) for name, cells in table.items()})
    for name in ("case_id", "activity", "timestamp"):
        _check_rows(table[name] == "", f"has no value for {name!r}")
    if case_id is not None:
        _check_rows(table["case_id"] != case_id, f"has a 'case_id' other than the URL's {case_id[:60]!r}")
    check_case_ids("case_id", table["case_id"].unique())  # `ppm fit` would reject the exported events.
    _check_completions(table, preprocessor)
    table["timestamp"] = parse_timestamps(table["timestamp"], preprocessor.options, preprocessor.conventions)
    for name, vocabulary in preprocessor.encoder.vocabularies.items():
        if column := find_attribute(table, name.partition(":")[2] or name):
            _check_encoding(table[column], set(vocabulary))
    for name, mark in preprocessor.conventions.decimal_marks.items():
        if column := find_attribute(table, name):
            table[column] = _normalize_numbers(
                table[column], mark, preprocessor.conventions.missing_words.get(name, [])
            )
    return table


def convert_log(log: EventLog, preprocessor: Preprocessor, attributes: list[str]) -> pd.DataFrame:
    """Return a log's events in the form that `parse_batch` returns."""
    marks = preprocessor.conventions.decimal_marks
    events = convert_numbers(EventLog(log.events, conventions=preprocessor.conventions), marks).events
    events = events.assign(**{name: _format_cells(events[name]) for name in log.attributes})
    events = events.set_axis(_normalize_keys(tuple(events), attributes, []), axis=1)
    return events.set_axis(pd.RangeIndex(1, len(events) + 1, name="row"))


def to_records(events: pd.DataFrame) -> list[EventRecord]:
    times = events["timestamp"].array.as_unit("us").asi8.tolist()
    columns = {str(name): as_list(cells.array) for name, cells in events.items() if name != "timestamp"}
    keys = zip(columns.pop("case_id"), columns.pop("activity"), times, strict=True)
    return [
        EventRecord(*key, {name: cell for name, cell in zip(columns, cells, strict=True) if cell})
        for key, cells in zip(keys, zip(*columns.values(), strict=True), strict=True)
    ]


def to_rows(table: pd.DataFrame) -> list[Row]:
    """Equals `to_dict("records")` with None for missing values, and is several times as fast for one row."""
    cells, names = table.to_numpy(object, copy=True), table.columns.tolist()
    cells[pd.isna(cells)] = None
    return [dict(zip(names, row, strict=True)) for row in cells.tolist()]


def drop_missing(cells: pd.Series) -> pd.Series:
    return cells[cells.notna() & ~cells.str.lower().isin(MISSING_WORDS)]


def is_day_count(deadlines: pd.Series) -> pd.Series:
    return pd.Series(as_numbers(deadlines), deadlines.index).between(0, MAX_DEADLINE_DAYS)


def normalize_deadlines(
    cells: pd.Series, has_calendar: bool, preprocessor: Preprocessor, stored_are_days: bool | None
) -> pd.Series:
    """Check that the deadlines are all day counts or all times, like the stored ones, and write times as ISO 8601.

    The date order of 03/04/2024 is inferred from its batch, so the original text could be parsed differently later.
    """
    if (deadlines := drop_missing(cells)).empty:
        return cells
    is_days = is_day_count(deadlines)
    expects_days = has_calendar or (is_days.iloc[0] if stored_are_days is None else stored_are_days)
    if (is_invalid := is_days != expects_days).any():
        expected = "a number of days" if expects_days else "a time"
        reason = "since `calendar` counts business days" if has_calendar else "like earlier events"
        raise UserError(f"Row {is_invalid.idxmax()} needs {expected} as its {cells.name!r}, {reason}.")
    if expects_days:
        return cells
    conventions = preprocessor.conventions.copy()
    times = pd.Series(read_timestamps(deadlines, preprocessor.options, conventions), deadlines.index)
    return format_iso_timestamps(times.dt.tz_localize(None) if conventions.bare_times else times).combine_first(cells)


def check_sla_values(events: pd.DataFrame, sla: Sla) -> None:
    """Reject a value of `sla.by` that has no limit. Once stored, it would make every list of cases fail."""
    if sla.by and (column := find_attribute(events, sla.by)):
        _check_values(events[column], {""}, lambda value: sla.get_limits([value]))


def _check_rows(is_invalid: pd.Series, reason: str) -> None:
    if is_invalid.any():
        raise UserError(f"Row {is_invalid.idxmax()} {reason}.")


def _normalize_keys(keys: tuple[str, ...], attributes: list[str], resource_columns: list[str]) -> list[str]:
    """Rename the keys that are another spelling of one of `attributes`, or of the resource column."""
    other_keys = [key for key in keys if key not in CORE_COLUMNS]
    renames = {find_attribute(other_keys, name): name for name in attributes}
    resource_keys = [key for name in resource_columns if (key := find_attribute(other_keys, name))]
    if resource_keys and "resource" not in keys:
        renames[resource_keys[0]] = "resource"
    return [renames.get(key, key) for key in keys]


def _format_cells(cells: pd.Series) -> pd.Series:
    """Convert to text in which a number has the same value under either decimal mark."""
    if cells.dtype != object and cells.dtype.kind != "f":
        return as_text(cells)
    if pd.api.types.infer_dtype(cells) == "string":  # Avoids a Python call per cell.
        return as_text(cells.astype(TEXT))
    # In a column with missing values, pandas would convert a long integer to a float.
    return format_mixed_column(cells.map(lambda cell: str(cell) if type(cell) is int else cell))


def _check_completions(table: pd.DataFrame, preprocessor: Preprocessor) -> None:
    """Reject lifecycle transitions other than "complete", because every stored event counts as a completion."""
    if preprocessor.conventions.lifecycle != "completions":
        return
    for name in preprocessor.conventions.columns.get("lifecycle", []):
        if column := find_attribute(table, name):
            is_invalid = ~table[column].str.lower().isin(["", "complete"])
            _check_rows(is_invalid, f"has a {column!r} other than 'complete'. Send the rows that `ppm convert` writes")


def _check_encoding(cells: pd.Series, vocabulary: set[str]) -> None:
    _check_values(cells, vocabulary, lambda value: check_not_garbled(str(cells.name), [value], vocabulary))


def _normalize_numbers(cells: pd.Series, mark: str | None, missing_words: list[str]) -> pd.Series:
    """Parse each cell separately, so that its value does not depend on the rest of its batch."""
    numbers = cells.map({cell: float(as_numbers([cell], mark)[0]) for cell in cells.unique()})
    words = cells[np.isnan(numbers)]
    _check_values(words, {""}, lambda word: require_numbers(pd.Series([word], name=cells.name), missing_words))
    return _format_cells(numbers)


def _check_values(cells: pd.Series, valid_values: set[str], check: Callable[[str], Any]) -> None:
    """Call `check` on each distinct value outside `valid_values`, and add the row to its error."""
    for row_number, value in cells.drop_duplicates().items():
        try:
            if value not in valid_values:
                check(value)
        except UserError as error:
            raise UserError(f"Row {row_number}: {str(error).splitlines()[0]}") from None
