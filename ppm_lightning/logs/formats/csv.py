"""Reading CSV and other delimited text. Every field is read as text."""

import csv
import io
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from itertools import islice

import pandas as pd
import pyarrow as pa
import pyarrow.csv

from ppm_lightning.errors import UserError
from ppm_lightning.formatting import format_count
from ppm_lightning.logs.column_names import MAX_FOOTER_ROWS, MAX_HEADER_ROW, REQUIRED_ROLES, find_header
from ppm_lightning.logs.formats.archive import to_utf8
from ppm_lightning.logs.options import ReadOptions, check_cell_count
from ppm_lightning.logs.text import unescape_formulas

_SEPARATORS = ",;\t|"
_MAX_HEADER_LINES = 20


def read_csv(content: bytes, options: ReadOptions, notes: list[str]) -> pd.DataFrame:
    content = to_utf8(content, options.encoding)
    if not content.isascii() and BOM_UTF8 in content:
        # Each concatenated file starts with a byte order mark, and its predecessor may lack a final line break.
        content = re.sub(rb"(?<=[\r\n])" + BOM_UTF8, b"", content)
        first_line = content[:4096].splitlines()[0]
        content = content.replace(BOM_UTF8 + first_line, b"\n" + first_line)
    csv.field_size_limit(2**31 - 1)  # Free-text columns can hold entire e-mails.
    lines = content[: 2**20].splitlines(keepends=True)[:MAX_HEADER_ROW]
    separator, header_index = _infer_layout(lines, options)
    if header_index:
        notes.append(f"Skipped {format_count(header_index, 'row')} above the header.")
    content, first_row = content[sum(map(len, lines[:header_index])) :], header_index + 2
    rows = _iterate_rows(content, separator, first_row - 1)
    header = next(rows)
    if (table := _read_with_arrow(content, separator, len(header))) is None:
        table = _read_by_row(rows, len(header), first_row, content.endswith((b"\n", b"\r")))
    frame = table.to_pandas().apply(unescape_formulas) if b"'" in content else table.to_pandas()
    frame.columns = unescape_formulas(pd.Series(header, dtype="str")).tolist()
    return frame.set_axis(pd.RangeIndex(first_row, first_row + len(frame), name="row"))


def _infer_layout(lines: list[bytes], options: ReadOptions) -> tuple[str, int]:
    """Return the separator, and the index of the header's line."""
    texts = [line.decode(errors="ignore") for line in lines]
    headers = {}
    for separator in dict.fromkeys((options.separator or "") + _SEPARATORS):
        # A quoted name may contain a line break, so each row is parsed from its line onward.
        rows = [next(csv.reader(texts[i : i + _MAX_HEADER_LINES], delimiter=separator)) for i in range(len(texts))]
        headers[separator] = find_header(rows, options)
    separator = max(headers, key=lambda candidate: headers[candidate][1])
    # `options.separator` may be stored from another export, so it applies only if the header contains it.
    if options.separator and options.separator in texts[headers[separator][0]]:
        separator = options.separator
    return separator, headers[separator][0]


def _iterate_rows(content: bytes, separator: str, row_number: int) -> Iterator[list[str]]:
    lines = io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="")
    try:
        for row in csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True):
            yield row
            row_number += 1
    except csv.Error as error:
        raise UserError(
            f"A quotation mark in row {row_number} is not closed where its field ends ({error}). "
            'Close it, and write a mark inside a quoted field twice ("").'
        ) from error


def _read_with_arrow(content: bytes, separator: str, width: int) -> pa.Table | None:
    """Return None unless each line is one full row, since Arrow lets an unclosed quote absorb the following rows."""
    line_count = content.count(b"\n") + content.count(b"\r") - content.count(b"\r\n")
    line_count += not content.endswith((b"\n", b"\r"))
    check_cell_count(line_count, width)
    if separator.encode() + b' "' in content:  # Arrow ignores a quote that follows a space.
        return None
    names = [str(position) for position in range(width)]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(column_names=names),
            pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
        )
    except pa.ArrowInvalid:
        return None
    is_last_line_closed = content[-4096:].splitlines()[-1].count(b'"') % 2 == 0
    return table.slice(1) if len(table) == line_count and is_last_line_closed else None


def _read_by_row(rows: Iterator[list[str]], width: int, row_number: int, has_final_newline: bool) -> pa.Table:
    """The slow path, for files with line breaks in values, or with rows of another width than the header."""
    schema = pa.schema([(str(position), pa.large_string()) for position in range(width)])
    batches, field_count, last_empty_row = [], width, -MAX_FOOTER_ROWS
    while chunk := list(islice(rows, 50_000)):
        for row in chunk:
            if len(row) > width and "".join(row[width:]).strip():
                raise UserError(
                    f"Row {row_number} has {len(row)} fields, but the header has {width}. "
                    "Put quotation marks around a value that holds the separator, or check `data.separator`."
                )
            field_count = len(row)
            if not "".join(row).strip():
                last_empty_row = row_number
            row[width:] = [""] * (width - len(row))
            row_number += 1
        batches.append(pa.record_batch(list(zip(*chunk, strict=True)), schema=schema))
    # A footer follows an empty row, and has too few fields for an event. Any other short last row was cut off.
    is_footer = field_count < len(REQUIRED_ROLES) and row_number - last_empty_row <= MAX_FOOTER_ROWS
    if field_count < width and not is_footer and not has_final_newline:
        raise UserError(
            f"The file stops in the middle of row {row_number - 1}, so it looks truncated. Export it again.\n"
            "If that row is a footer, add a line break after it, and set `data.skip_incomplete=true`."
        )
    return pa.Table.from_batches(batches, schema)
