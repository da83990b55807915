"""Reading Excel workbooks."""

import datetime
import io
import re
import zipfile
from typing import Any

import numpy as np
import pandas as pd
from python_calamine import CalamineError, CalamineWorkbook

from ppm_lightning.errors import UserError
from ppm_lightning.formatting import format_count, format_values
from ppm_lightning.logs.cells import MAX_EXACT_FLOAT
from ppm_lightning.logs.column_names import MAX_HEADER_ROW, find_header
from ppm_lightning.logs.options import ReadOptions, check_size
from ppm_lightning.logs.text import format_cell

_DIMENSION = re.compile(rb'<dimension ref="(?:[A-Z]+\d+:)?([A-Z]+)(\d+)"')
_FILLED_CELL = re.compile(rb'<c r="([A-Z]+)(\d+)"[^>]*(?<!/)>.*?</c>', re.DOTALL)
_MIN_SPARSE_AREA, _MAX_ROW_GAP, _MAX_COLUMN_GAP, _MAX_OUTLIER_CELLS = 10**6, 1000, 100, 100


def read_workbook(content: bytes, options: ReadOptions, notes: list[str]) -> pd.DataFrame:
    try:
        check_size(sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(content)).infolist()), len(content))
        book = CalamineWorkbook.from_filelike(io.BytesIO(_remove_outlier_cells(content, notes)))
        # `options.sheet` may be stored from another export, so it is ignored if there is only one sheet.
        names = [options.sheet] if options.sheet in book.sheet_names else book.sheet_names
        if options.sheet is not None and len(names) > 1:
            raise UserError(f"There is no sheet {options.sheet!r}. Set `data.sheet` to one of {format_values(names)}.")
        sheets = {name: _read_rows(book, name) for name in names}
    except (CalamineError, zipfile.BadZipFile) as error:
        raise UserError(f"The workbook is damaged or locked ({error}). Save it again as .xlsx.") from error

    heads = {name: [list(map(_to_text, row)) for row in rows[:MAX_HEADER_ROW]] for name, rows in sheets.items() if rows}
    if not (headers := {name: find_header(head, options) for name, head in heads.items()}):
        raise UserError("The workbook is empty. Export it again.")
    max_role_count = max(role_count for _, (role_count, _) in headers.values())
    name, *others = (name for name, (_, (role_count, _)) in headers.items() if role_count == max_role_count)
    if others:
        raise UserError(f"Any of the sheets {format_values([name, *others])} could be the log. Set `data.sheet`.")
    if len(headers) > 1 or options.sheet not in (None, name):
        notes.append(f"Read the sheet {name!r}.")
    header_index, rows = headers[name][0], sheets[name]
    if header_index:
        notes.append(f"Skipped {format_count(header_index, 'row')} above the header.")
    header, body = heads[name][header_index], rows[header_index + 1 :]
    frame = pd.DataFrame({position: _to_column([row[position] for row in body]) for position in range(len(header))})
    return frame.set_axis(pd.RangeIndex(header_index + 2, len(rows) + 1, name="row")).set_axis(header, axis=1)


def _read_rows(book: CalamineWorkbook, name: str) -> list[list[Any]]:
    sheet = book.get_sheet_by_name(name, load_merged_cells=True)
    rows = sheet.to_python(skip_empty_area=False)
    # A merged cell's value is copied down, but not across, so that a merged title is not taken for the header.
    for (top, left), (bottom, _) in sheet.merged_cell_ranges:
        for row in rows[top + 1 : bottom + 1]:
            if left < len(row):
                row[left] = rows[top][left]
    return rows


def _to_column(cells: list[Any]) -> pd.Series:
    """Convert cells to text, except for non-integral numbers: as text, 4.741 could be parsed as 4741."""
    cell_types = set(map(type, cells))
    numbers = (cell for cell in cells if isinstance(cell, float))
    if float not in cell_types or all(number.is_integer() and abs(number) <= MAX_EXACT_FLOAT for number in numbers):
        return pd.Series(cells if cell_types == {str} else list(map(_to_text, cells)), dtype="str")
    if all(isinstance(cell, float) or cell == "" for cell in cells):
        return pd.Series([None if cell == "" else cell for cell in cells], dtype=float)
    return pd.Series([cell if isinstance(cell, float) else _to_text(cell) for cell in cells], dtype=object)


def _to_text(cell: object) -> str:
    if isinstance(cell, datetime.datetime):  # Excel's fraction of a day is accurate to about a millisecond.
        return (cell + datetime.timedelta(microseconds=500)).isoformat(" ", "milliseconds")
    return format_cell(cell)


def _remove_outlier_cells(content: bytes, notes: list[str]) -> bytes:
    """Remove cells far outside the table. calamine allocates a sheet's bounding box: 870 MB for a cell in Z1048576."""
    archive = zipfile.ZipFile(io.BytesIO(content))
    sparse_sheets = [part for part in archive.infolist() if _is_sparse_sheet(archive, part)]
    if not sparse_sheets:
        return content
    with zipfile.ZipFile(result := io.BytesIO(), "w") as copy:
        for part in archive.infolist():
            data = archive.read(part)
            copy.writestr(part.filename, _trim_sheet(data, notes) if part in sparse_sheets else data)
    return result.getvalue()


def _is_sparse_sheet(archive: zipfile.ZipFile, part: zipfile.ZipInfo) -> bool:
    """Return True if `part` is a sheet whose bounding box has more cells than its XML has bytes."""
    corner = _DIMENSION.search(archive.open(part).read(4096)) if part.filename.startswith("xl/worksheets/") else None
    return corner is not None and _parse_column(corner[1]) * int(corner[2]) > max(_MIN_SPARSE_AREA, part.file_size)


def _trim_sheet(sheet: bytes, notes: list[str]) -> bytes:
    cells = list(_FILLED_CELL.finditer(sheet))
    rows = np.array([int(cell[2]) for cell in cells], int)
    columns = np.array([_parse_column(cell[1]) for cell in cells], int)
    is_outlier = _is_after_gap(rows, _MAX_ROW_GAP) | _is_after_gap(columns, _MAX_COLUMN_GAP)
    # Three cells in one row could be an event.
    if not 0 < is_outlier.sum() <= _MAX_OUTLIER_CELLS or np.bincount(rows[is_outlier]).max() >= 3:
        return sheet
    outliers = [cells[index] for index in np.flatnonzero(is_outlier)]
    addresses = [(cell[1] + cell[2]).decode() for cell in outliers]
    notes.append(f"Ignored cells far outside the table: {format_values(addresses, 3)}.")
    starts, ends = [0, *(cell.end() for cell in outliers)], [*(cell.start() for cell in outliers), len(sheet)]
    return b"".join(sheet[start:end] for start, end in zip(starts, ends, strict=True))


def _is_after_gap(positions: np.ndarray, max_gap: int) -> np.ndarray:
    used = np.unique(positions)
    edges = used[:-1][np.diff(used) > max_gap]
    return positions > edges[0] if len(edges) else np.zeros(len(positions), bool)


def _parse_column(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**exponent for exponent, letter in enumerate(reversed(letters)))
