"""`keep_columns`: copying attributes of the log into the table of predictions."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from ppm_lightning.data.case_status import CONTINUES_COLUMN
from ppm_lightning.errors import UserError
from ppm_lightning.formatting import format_values
from ppm_lightning.logs import EventLog
from ppm_lightning.logs.attributes import find_attribute
from ppm_lightning.logs.conventions import Conventions
from ppm_lightning.logs.text import as_text

type ColumnNames = str | Sequence[str] | None

# The columns that predictions can have, under any options. Databases ignore the letter case of a column's name.
_PREDICTION_COLUMN = re.compile(
    r"case_id|prefix_length|status|open_probability|status_uncertain|stalled|as_of|case_start|expected_end|suffix"
    r"|last_(activity|event_time|resource)|deadline|overdue|late_probability|sla_(status|time.*|hours_.*)|alarm|is_anomaly"
    r"|anomaly_(score|reason)|(outcome_)?reason_\d|(days_left|next_activity|next_time|remaining_time|outcome)(_.*)?",
    re.IGNORECASE,
)


def get_output_names(keep_columns: ColumnNames) -> dict[str, str]:
    """Map each of `keep_columns` to its name in the table. A name that predictions use gets " (original)" appended."""
    names = [keep_columns] if isinstance(keep_columns, str) else keep_columns or []
    return {name: f"{name} (original)" if _PREDICTION_COLUMN.fullmatch(name) else name for name in map(str, names)}


def is_resource_column(name: str, conventions: Conventions) -> bool:
    """Return True if `name` is the source column that was read as the resource."""
    return find_attribute(["resource", *conventions.columns.get("resource", [])], name) is not None


def add_kept_columns(table: pd.DataFrame, log: EventLog, keep_columns: ColumnNames) -> pd.DataFrame:
    """Return `table` with each case's latest non-empty value of `keep_columns` as text, after `case_id`."""
    if not (names := get_output_names(keep_columns)):
        return table
    table, case_indexes = table.copy(deep=False), pd.Index(table["case_id"]).get_indexer(log.events["case_id"])
    for position, (name, output_name) in enumerate(names.items(), 1):
        if output_name in table:
            raise UserError(f"`keep_columns` names {name!r}, which is a column of the model's predictions.")
        cells = as_text(_get_column(log, name))
        rows = np.flatnonzero((case_indexes >= 0) & (cells != "").to_numpy())
        latest_rows = np.full(len(table), -1)
        np.maximum.at(latest_rows, case_indexes[rows], rows)
        table.insert(position, output_name, cells.array.take(latest_rows, allow_fill=True))
    return table


def _get_column(log: EventLog, name: str) -> pd.Series:
    attributes = [attribute for attribute in log.attributes if attribute != CONTINUES_COLUMN]
    if column := find_attribute(attributes, name):
        return log.events[column]
    if is_resource_column(name, log.conventions):
        return log.events["resource"]
    raise UserError(
        f"`keep_columns` names {name!r}, which the log does not have. Its other columns are "
        f"{format_values(attributes) or 'none'}; `data.case_table` adds more."
    )
