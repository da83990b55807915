"""Writing logs and tables to files."""

from pathlib import Path

import pandas as pd

from ppm_lightning.atomic_io import open_atomically
from ppm_lightning.errors import UserError
from ppm_lightning.logs.event_log import EventLog
from ppm_lightning.logs.formats.csv_writer import write_csv
from ppm_lightning.logs.formats.xes import write_xes

TABLE_WRITERS = {".csv": write_csv, ".parquet": lambda table, path: table.to_parquet(path, index=False)}
LOG_WRITERS = {**TABLE_WRITERS, ".xes": write_xes}


def write_log(log: EventLog, path: str | Path) -> None:
    """Write a log as CSV, Parquet or XES, according to the suffix of `path`."""
    write_table(log.events, Path(path), LOG_WRITERS)


def write_table(table: pd.DataFrame, path: Path, writers: dict = TABLE_WRITERS) -> None:
    check_output_name(path, writers)
    with open_atomically(path) as temporary_path:
        writers[path.suffix.lower()](table, temporary_path)


def check_output_name(path: Path, writers: dict = TABLE_WRITERS) -> None:
    if path.suffix.lower() not in writers:
        raise UserError(f"Cannot tell which format to write to {path}. End its name in {' or '.join(writers)}.")
