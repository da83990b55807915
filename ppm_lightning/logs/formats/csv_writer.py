"""Writing CSV in which a spreadsheet evaluates no formula, and which `read_log` reads back unchanged."""

from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ppm_lightning.logs.text import escape_formulas

_CHUNK_ROWS = 200_000


def write_csv(table: pd.DataFrame, path: Path) -> None:
    header = _quote_fields(escape_formulas(pd.Series(table.columns, dtype="str")))
    times = {name: format_iso_timestamps(table[name]) for name in table if table[name].dtype.kind == "M"}
    table = table.assign(**times)
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(",".join(header) + "\n")
        for start in range(0, len(table), _CHUNK_ROWS):
            fields = [_format_column(column) for _, column in table.iloc[start : start + _CHUNK_ROWS].items()]
            lines = pc.binary_join_element_wise(*fields, pa.scalar(",", pa.large_string()), null_handling="replace")
            file.write("\n".join(lines.to_pylist()) + "\n")


def format_iso_timestamps(times: pd.Series) -> pd.Series:
    """Format as ISO 8601, with an offset if `times` have a time zone, and with the fewest fractional digits."""
    local_times = times.dt.tz_localize(None).dt.as_unit("us")
    microseconds = local_times.dropna().astype("int64")
    unit = next(unit for unit, size in (("s", 10**6), ("ms", 10**3), ("us", 1)) if not (microseconds % size).any())
    text = pa.array(local_times.dt.as_unit(unit)).cast(pa.large_string()).to_pandas().set_axis(times.index)
    text = text.str.replace(" ", "T")
    if times.dt.tz is None:
        return text
    minutes = (local_times - times.dt.tz_convert(None)).dt.total_seconds() / 60
    if (minutes.dropna() % 1).any():  # Some zones once had offsets with seconds, which ISO 8601 cannot represent.
        return format_iso_timestamps(times.dt.tz_convert("UTC"))
    offsets = {m: f"{'-' if m < 0 else '+'}{abs(m) // 60:02.0f}:{abs(m) % 60:02.0f}" for m in minutes.dropna().unique()}
    return text + minutes.map(offsets).astype("str")


def _format_column(column: pd.Series) -> pa.Array:
    if column.dtype.kind in "biuf":
        return pa.array(column).cast(pa.large_string())
    return pa.array(_quote_fields(escape_formulas(column.astype("str"))), pa.large_string())


def _quote_fields(text: pd.Series) -> pd.Series:
    # Spreadsheets in many countries split at semicolons and tabs too.
    needs_quotes = text.str.contains('[",;\t\r\n]')
    return text.mask(needs_quotes, '"' + text.str.replace('"', '""') + '"') if needs_quotes.any() else text
