"""The reading options of every command, and the limits on input size."""

import zoneinfo
from dataclasses import dataclass
from typing import Literal

from ppm_lightning.errors import UserError

# Each limit is well above the largest public logs.
MAX_BYTES, MAX_CELLS, MAX_XML_DEPTH, MAX_CASE_LENGTH = 4 * 2**30, 2**30, 64, 20_000
# Real logs compress about 50-fold and a decompression bomb about 1000-fold, so the ratio detects a bomb early.
_MAX_COMPRESSION_RATIO, _UNCHECKED_BYTES = 500, 2**28


@dataclass
class ReadOptions:
    """How to read an event log. Unset options are inferred from the file.

    Args:
        case_column: The column of case ids. A list of columns is joined with "+".
        activity_column: The column of activities. A list of columns is joined with "+".
        timestamp_column: The column of completion times, or a list of a date and a time column.
        resource_column: The column of resources; "none" reads no resource.
        lifecycle_column: The column that marks starts and completions; "none" reads no lifecycle.
        lifecycle: "merge" keeps completions, "apart" also keeps starts, and "all" keeps every step.
        separator: The character between the fields of a text file; "tab" is a tab.
        encoding: The encoding of a text file that is not UTF-8, such as cp1252 or utf-16.
        sheet: The sheet of a workbook, or the file in a zip archive, that holds the log.
        date_order: The order of day, month and year, if the values do not determine it.
        timestamp_format: A strptime format such as "%d%m%Y %H%M", or "unix", "unix_ms" or "excel".
        timezone: The time zone of timestamps without an offset, and of the weekday and hour features. UTC if unset.
        clock_change: How to read a local time that a daylight saving change repeats or skips.
        skip_incomplete: Drop and count the rows that lack a case id, an activity or a timestamp.
        order_column: The column of numbers that orders events with the same time; "none" keeps the row order.
        case_table: A file with a row per case, whose columns are joined to the events by case id.
        query: The SQL query whose rows are the log, where the path is a database URL.
        object_type: The type of the objects that are the cases, in an object-centric log (OCEL 2).
        row_order: The direction in which a case's rows run, which orders events with the same time.
        missing_values: The texts that mean a missing resource or attribute. ["?"] if unset.
    """

    case_column: str | list[str] | None = None
    activity_column: str | list[str] | None = None
    timestamp_column: str | list[str] | None = None
    resource_column: str | None = None
    lifecycle_column: str | None = None
    lifecycle: Literal["merge", "apart", "all"] = "merge"
    separator: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    timestamp_format: str | None = None
    timezone: str | None = None
    clock_change: Literal["earlier", "later"] | None = None
    skip_incomplete: bool = False
    order_column: str | None = None
    case_table: str | None = None
    query: str | None = None
    object_type: str | None = None
    row_order: Literal["oldest_first", "newest_first"] | None = None
    missing_values: list[str] | None = None

    def __post_init__(self) -> None:
        if self.separator in ("tab", r"\t"):
            self.separator = "\t"
        if self.separator is not None and (len(self.separator.encode()) != 1 or self.separator in '"\r\n'):
            raise UserError(f"`data.separator` must be one character, such as ';', or 'tab'; got {self.separator!r}.")
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError:
            raise UserError(
                f"`data.encoding` must be a name such as cp1252 or utf-16; got {self.encoding!r}."
            ) from None
        try:
            zoneinfo.ZoneInfo(self.timezone or "UTC")
        except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
            raise UserError(f"`data.timezone` must be a name such as Europe/Berlin; got {self.timezone!r}.") from None
        if self.row_order not in (None, "oldest_first", "newest_first"):
            raise UserError(f"`data.row_order` must be oldest_first or newest_first; got {self.row_order!r}.")
        if isinstance(self.missing_values, str):
            self.missing_values = [self.missing_values]


def check_size(unpacked_bytes: int, packed_bytes: int) -> None:
    if unpacked_bytes > MAX_BYTES:
        raise UserError(
            f"The log is larger than the limit of {MAX_BYTES / 2**30:g} GiB uncompressed. "
            "Export a shorter period or fewer columns."
        )
    if unpacked_bytes > max(_UNCHECKED_BYTES, _MAX_COMPRESSION_RATIO * packed_bytes):
        raise UserError(
            f"The file expands past the limit of {_MAX_COMPRESSION_RATIO} times its size. "
            "If it is an event log, unpack it first."
        )


def check_cell_count(row_count: int, column_count: int) -> None:
    if row_count * column_count > MAX_CELLS:
        raise UserError(
            f"{row_count:,} rows of {column_count:,} columns exceed the limit of {MAX_CELLS:,} cells. "
            "Export a shorter period or fewer columns."
        )
