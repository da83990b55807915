"""The destination of a command's table: a file, or a table in a database."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import pandas as pd

from ppm_lightning.atomic_io import check_output_is_not_input
from ppm_lightning.cli.messages import shorten_path
from ppm_lightning.cli.trained import TrainedCommand
from ppm_lightning.errors import UserError
from ppm_lightning.logs.append import append_table, check_not_history, count_runs
from ppm_lightning.logs.database import append_database_table, is_database_url, write_database_table
from ppm_lightning.logs.write import TABLE_WRITERS, check_output_name, write_table
from ppm_lightning.parser import Parser


def add_output_options(parser: Parser, formats: str = "A .csv or .parquet file") -> None:
    add = parser.add_argument
    add("--output", type=str | None, help=f"{formats}, or a database URL. By default, in the run directory.")
    add("--table", type=str | None, help="The table to write in the database.")


@dataclass(frozen=True)
class Output:
    """Either a `path`, or a database's `url` and a `table_name`."""

    path: Path | None = None
    url: str = ""
    table_name: str = ""

    @classmethod
    def from_command(
        cls, command: TrainedCommand, data: Any, default_name: str, other_suffixes: Iterable[str] = ()
    ) -> Self:
        """Validate the options `output` and `table`. The caller writes the formats in `other_suffixes` itself."""
        stored, location, table_name = command.stored, command.options["output"], command.options["table"]
        assert stored.path
        if is_database_url(location) != (table_name is not None):
            raise UserError("A database URL as --output and --table NAME go together.")
        if is_database_url(location):
            return cls(url=location, table_name=table_name)
        path = Path(location or (stored.run_directory or stored.path.parent) / default_name).expanduser()
        check_output_name(path, TABLE_WRITERS | dict.fromkeys(other_suffixes))
        inputs = stored.path, data.path, data.options.case_table, stored.options.get("data.path")
        check_output_is_not_input(path, *inputs)
        return cls(path)

    def describe(self) -> str:
        return str(shorten_path(self.path)) if self.path else f"the table {self.table_name!r}"

    def write(self, table: pd.DataFrame) -> None:
        """Replace the output, unless `append` has collected several runs in it."""
        if self.path:
            check_not_history(count_runs(self.path), self.path)
            write_table(table, self.path)
        else:
            write_database_table(table, self.url, self.table_name)

    def append(self, table: pd.DataFrame) -> int:
        """Add the rows whose `as_of` and `case_id` the output lacks, and return their number."""
        if self.path:
            return append_table(table, self.path)
        return append_database_table(table, self.url, self.table_name)
