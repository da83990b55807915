"""Parsing of a timestamp column into instants in `data.timezone`. Errors quote the first invalid value."""

import re
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.arrays import DatetimeArray

from ppm_lightning.errors import UserError
from ppm_lightning.logs.conventions import Conventions
from ppm_lightning.logs.numbers import ROUNDED_NUMBER
from ppm_lightning.logs.options import ReadOptions
from ppm_lightning.logs.text import TEXT, as_text
from ppm_lightning.logs.timestamps.dates import DATE, Reject, parse_dates

# Format: (microseconds per unit, epoch).
_NUMERIC_FORMATS = {
    "unix": (1e6, pd.Timestamp("1970-01-01", tz="UTC")),
    "unix_ms": (1e3, pd.Timestamp("1970-01-01", tz="UTC")),
    "excel": (864e8, pd.Timestamp("1899-12-30")),
}
_MIN_YEAR, _MAX_YEAR = 1901, 2200
_ZERO_DATE = r"(?:0{8}|0000[-/.]00[-/.]00|00[-/.]00[-/.]00)[0T :.Z+]*"
# The minimum and maximum dates of .NET, Windows, SQL Server, Excel and SAP.
_NULL_YEARS = (1, 1601, 1753, 1899, 1900, 9999)
_NULL_YEAR = "(?:" + "|".join(f"{year:04}" for year in _NULL_YEARS) + ")"
_NULL_DATE = (
    rf"{_NULL_YEAR}[-/.]?(?:0?1[-/.]?0?[01]|12[-/.]?3[01])(?:\D|$|\d{{6}}$)"
    rf"|\w{{1,3}}[-/. ]\w{{1,3}}[-/., ]+{_NULL_YEAR}\b"
)
# Patterns of strptime formats that parse without an error, but cannot be intended.
_FORMAT_ERRORS = {
    r"^(?!.*%[mbBjUWVcx]).*%": "has no month. The month is %m or %b; %M is the minute",
    r"^(?:(?!%[HI]).)*%M": "has %M before the hour. The month is %m; %M is the minute",
    r"%[HI]:%m": "has %m after the hour. The minute is %M; %m is the month",
    r"^(?=.*%H).*%p": "has %H, which makes strptime ignore %p. Use %I for a 12-hour time",
    r"^(?!.*%p).*%I": "has the 12-hour %I without %p for AM and PM. Add %p, or use %H",
}


def parse_timestamps(column: pd.Series, options: ReadOptions, conventions: Conventions | None = None) -> pd.Series:
    """Parse a text or datetime column without missing values. Errors locate a value by the column's index."""
    return pd.Series(read_timestamps(column, options, replace(conventions or Conventions())), column.index)


def parse_time_option(
    option_name: str,
    value: str | datetime,
    options: ReadOptions,
    conventions: Conventions | None = None,
    latest: pd.Timestamp | None = None,
) -> pd.Timestamp:
    """Parse an option's `value` like the log's timestamps. "now" is the current time, but not before `latest`."""
    text = str(value).strip()
    if text.lower() != "now":
        column = pd.Series([text], pd.Index([f"`{option_name}`"], name="the option"))
        conventions = replace(conventions or Conventions(), timestamp_format=None)
        return read_timestamps(column, replace(options, timestamp_format=None), conventions)[0]
    # Without `options.timezone`, naive local times are labeled UTC, so the current time must be labeled likewise.
    is_local = conventions is not None and conventions.bare_times and options.timezone is None
    now = pd.Timestamp.now().tz_localize("UTC") if is_local else pd.Timestamp.now(options.timezone or "UTC")
    now -= pd.Timedelta(microseconds=now.microsecond)
    return latest if latest is not None and latest > now else now


def read_timestamps(column: pd.Series, options: ReadOptions, conventions: Conventions) -> DatetimeArray:
    """Like `parse_timestamps`, but stores the inferred format and date order in `conventions`."""

    def reject(mask: np.ndarray, reason: str) -> NoReturn:
        row = mask.argmax()
        location = f"{column.index.name} {column.index[row]}"
        raise UserError(f"The timestamp {str(column.iloc[row])[:60]!r} in {location} {reason}.")

    times = column if column.dtype.kind == "M" else _parse_text(column, options, conventions, reject)
    if times.array.min().year < _MIN_YEAR or times.array.max().year > _MAX_YEAR:
        is_null = times.dt.year.isin(_NULL_YEARS)
        reason = f"lies outside the years {_MIN_YEAR} to {_MAX_YEAR}, so it is a placeholder or a typing error"
        if is_null.any() and column.index.name in ("row", "event"):
            reject(is_null, f"{reason}. Correct it, or drop such rows with `data.skip_incomplete=true`")
        reject(~times.dt.year.between(_MIN_YEAR, _MAX_YEAR), f"{reason}. Correct it")
    conventions.bare_times = times.array.tz is None
    instants = _localize(times.array, options, reject) if conventions.bare_times else times.array
    return instants.as_unit("us").tz_convert(options.timezone or "UTC")


def is_date_only(column: pd.Series) -> np.ndarray:
    """Return a mask of the text cells that are a date without a time of day."""
    if column.dtype.kind == "M":
        return np.zeros(len(column), bool)
    return column.str.fullmatch(DATE.pattern).to_numpy()


def is_null_date(column: pd.Series, options: ReadOptions) -> np.ndarray:
    """Return a mask of dates such as 0000-00-00 and, with `options.skip_incomplete`, such as 0001-01-01."""
    mask = np.zeros(len(column), bool)
    if column.dtype.kind == "M":
        return column.dt.year.isin(_NULL_YEARS).to_numpy() if options.skip_incomplete else mask
    if column.dtype.kind in "iu" and options.timestamp_format is None and not (column >= 10**8).any():
        column = as_text(column).str.zfill(8)  # Among integers such as 20240314, 00000000 has become 0.
    if column.dtype != TEXT:
        return mask
    if pc.any(pc.starts_with(pa.array(column.array), "00")).as_py():
        mask = column.str.fullmatch(_ZERO_DATE).to_numpy()
    return mask | column.str.match(f"(?:{_NULL_DATE})").to_numpy() if options.skip_incomplete else mask


def _parse_text(text: pd.Series, options: ReadOptions, conventions: Conventions, reject: Reject) -> pd.Series:
    """A format from `conventions` is a fallback: a later export may use any spelling that needs no format."""
    time_format = options.timestamp_format or conventions.timestamp_format
    is_stored = time_format == conventions.timestamp_format
    if time_format is None or (
        is_stored and (time_format in _NUMERIC_FORMATS or _apply_format(text.head(1), time_format).isna().any())
    ):
        try:
            return _parse_without_format(text, options, conventions, reject)
        except UserError:
            if time_format is None:
                _check_not_rounded(text, reject)
                raise
    conventions.timestamp_format = time_format
    if time_format in _NUMERIC_FORMATS:
        return _parse_numeric(text, time_format, reject)
    for pattern, reason in _FORMAT_ERRORS.items():
        if re.search(pattern, time_format):
            raise UserError(f"`data.timestamp_format` {time_format!r} {reason}.")
    if "%d" in time_format and "%m" in time_format and not time_format.startswith("%Y"):
        positions = {part: time_format.replace("%Y", "%y").find(f"%{part}") % len(time_format) for part in "ymd"}
        conventions.date_order = "".join(sorted(positions, key=positions.__getitem__))
    times = _apply_format(text, time_format)
    if (is_invalid := times.isna() | text.isin(["now", "today"])).any():  # pandas accepts these two in any format.
        advice = ". It reads only English month names, so try without it" if "%b" in time_format.lower() else ""
        reject(is_invalid, f"does not match `data.timestamp_format` {time_format!r}{advice or '. Correct one of them'}")
    return times


def _parse_without_format(text: pd.Series, options: ReadOptions, conventions: Conventions, reject: Reject) -> pd.Series:
    # Ten or thirteen digits with a leading 1 are Unix time from 2001 to 2033. A 0 is later reported as an outlier.
    sample = pa.array(text.array)[:10].to_pylist()
    for time_format, pattern in (("unix", r"1\d{9}(\.\d+)?"), ("unix_ms", r"1\d{12}")):
        if any(re.fullmatch(pattern, cell) for cell in sample) and text.str.fullmatch(f"(?:{pattern}|0)").all():
            return _parse_numeric(text, time_format, reject)
    for zone in ("UTC", None):  # Arrow parses plain ISO 8601 many times faster than `parse_dates`.
        with suppress(pa.ArrowInvalid):
            pa.array(text.array[:1]).cast(pa.timestamp("us", zone))  # A failing cast is slow on a long column.
            return pa.array(text.array).cast(pa.timestamp("us", zone)).to_pandas().set_axis(text.index)

    values, offsets, date_order = parse_dates(text, options, conventions.date_order, reject)
    conventions.date_order = date_order or conventions.date_order
    local_times, is_naive = pd.Series(values, text.index), np.isnat(offsets)
    if is_naive.all():
        return local_times
    instants = (local_times - offsets).dt.tz_localize("UTC")
    if is_naive.any():
        if options.timezone is None:
            reject(is_naive, "has no UTC offset, while others have one. Set `data.timezone` to its time zone")
        instants[is_naive] = _localize(local_times.where(is_naive).array, options, reject)[is_naive].tz_convert("UTC")
    return instants


def _parse_numeric(text: pd.Series, time_format: str, reject: Reject) -> pd.Series:
    _check_not_rounded(text, reject)
    unit, epoch = _NUMERIC_FORMATS[time_format]
    microseconds = pd.to_numeric(text.str.replace(",", "."), errors="coerce") * unit
    if (is_invalid := ~(microseconds.abs() < 1e17)).any():
        reject(is_invalid, f"is not in the format {time_format!r}. Correct it, or change `data.timestamp_format`")
    # Excel's fraction of a day is accurate to about a millisecond.
    return microseconds.round(-3 if time_format == "excel" else 0).astype("int64").astype("timedelta64[us]") + epoch


def _check_not_rounded(text: pd.Series, reject: Reject) -> None:
    """Reject Unix times that were cut to six significant digits: 1.71040E+12, or a long column of 1710400000000."""
    mask = text.str.fullmatch(ROUNDED_NUMBER)
    if not mask.any() and len(text) >= 20 and text.head(20).str.endswith("0000").all():
        mask = text.str.fullmatch(r"1\d{5}0000(?:000)?")
        mask &= mask.all() and text.nunique() > 2
    if mask.any():
        reject(mask, "has been rounded, as spreadsheets do to long numbers. Export the column again as text")


def _apply_format(text: pd.Series, time_format: str) -> pd.Series:
    try:
        return pd.to_datetime(text, format=time_format, errors="coerce", utc="%z" in time_format.lower())
    except (ValueError, re.error) as error:
        raise UserError(f"`data.timestamp_format` {time_format!r} is not a strptime format: {error}") from error


def _localize(local_times: DatetimeArray, options: ReadOptions, reject: Reject) -> DatetimeArray:
    zone = options.timezone or "UTC"
    if options.clock_change:
        is_dst = options.clock_change == "earlier"
        shift = "shift_backward" if is_dst else "shift_forward"
        return local_times.tz_localize(zone, ambiguous=np.full(len(local_times), is_dst), nonexistent=shift)
    times = local_times.tz_localize(zone, ambiguous="NaT", nonexistent="NaT")
    if (is_ambiguous := times.isna() & ~local_times.isna()).any():
        reject(
            is_ambiguous,
            f"is repeated or skipped by a clock change in {zone}. "
            "Check `data.timezone`, or set `data.clock_change` to earlier or later",
        )
    return times
