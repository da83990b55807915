"""The `read_log` pipeline: from a source to a validated `EventLog`."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray
from pandas.arrays import DatetimeArray

from ppm_lightning.errors import UserError
from ppm_lightning.formatting import format_count, format_values
from ppm_lightning.logs.attributes import parse_numeric_attributes
from ppm_lightning.logs.case_table import read_case_table
from ppm_lightning.logs.cells import Columns, is_blank
from ppm_lightning.logs.column_names import rename_reserved
from ppm_lightning.logs.columns import (
    Roles,
    infer_roles,
    join_columns,
    select_attributes,
    select_unassigned,
    split_columns,
)
from ppm_lightning.logs.conventions import Conventions
from ppm_lightning.logs.database import is_database_url, read_query, redact_password
from ppm_lightning.logs.event_log import EventLog
from ppm_lightning.logs.formats import read_file, read_object
from ppm_lightning.logs.lifecycle import Transitions, apply_lifecycle, check_starts_are_paired, infer_lifecycle_column
from ppm_lightning.logs.options import ReadOptions
from ppm_lightning.logs.ordering import RowSequence, check_12_hour_times, order_events, parse_ranks, sort_ties_by_start
from ppm_lightning.logs.rows import drop_non_events, find_duplicates
from ppm_lightning.logs.text import TEXT, normalize_name
from ppm_lightning.logs.timestamps import read_timestamps
from ppm_lightning.logs.timestamps.columns import find_start_columns, join_time_parts, parse_present_timestamps
from ppm_lightning.logs.timestamps.outliers import find_outliers
from ppm_lightning.logs.validation import check_cases, factorize_cases, report_similar_labels


def read_log(source: Any, options: ReadOptions | None = None, conventions: Conventions | None = None) -> EventLog:
    """Read a path, a database URL, a pandas DataFrame or a pm4py log. Raises `UserError` if the source is ambiguous.

    With the `conventions` of a previous log, whatever this one leaves ambiguous is read as it was there.
    """
    options = options or ReadOptions()
    parser = _TableParser(options, conventions.copy() if conventions else Conventions())
    if not isinstance(source, str | os.PathLike):
        return parser.parse(read_object(source, options, parser.notes))
    try:
        if is_database_url(source):
            return parser.parse(read_query(str(source), options.query))
        if options.query and not parser.is_later_export:
            raise UserError("`data.query` needs a database URL instead of a file, such as sqlite:///orders.db.")
        return parser.parse(read_file(Path(source).expanduser(), options, parser.notes))
    except UserError as error:
        raise UserError(f"{redact_password(str(source))}: {error}") from error


def check_times(log: EventLog, cases: np.ndarray, instants: np.ndarray, is_later_export: bool) -> None:
    """Record the outlier timestamps in `log`, and note a timestamp column that is constant within every case."""
    is_outlier, max_wait_days = find_outliers(cases, instants, log.conventions.longest_wait_days)
    log.conventions.longest_wait_days = max(max_wait_days, log.conventions.longest_wait_days or 0)
    if is_outlier.any():
        outliers = log.events.loc[is_outlier, ["case_id", "timestamp"]]
        log.outlier_cases, log.outlier_times = (outliers[name].unique().tolist() for name in outliers)
        examples = [f"{time:%Y-%m-%d} in case {case!r}" for case, time in outliers.head(5).itertuples(index=False)]
        suffix = f" and {len(outliers) - len(examples):,} more" if len(outliers) > len(examples) else ""
        log.notes.append(
            f"Found {format_count(len(outliers), 'outlier date')}, far from all others: {', '.join(examples)}{suffix}. "
            'An outlier does not set "now", and its case is excluded from the time targets.'
        )
    if not max_wait_days and not is_later_export and (message := log.describe_constant_times()):
        log.notes.append(message)


class _TableParser:
    """Converts one raw table to an `EventLog`. Each step adds its inferences to `conventions` and `notes`."""

    def __init__(self, options: ReadOptions, conventions: Conventions) -> None:
        self.options, self.conventions = options, conventions
        self.notes: list[str] = []
        self.is_later_export = bool(conventions.columns)
        if not self.is_later_export and conventions.ties_by_start is None:
            conventions.ties_by_start, conventions.missing_values = True, ["?"]
        if options.missing_values is not None:
            conventions.missing_values = list(options.missing_values)

    def parse(self, raw: pd.DataFrame) -> EventLog:
        """The index of `raw` gives each row's position in the source, for error messages."""
        options, conventions, notes = self.options, self.conventions, self.notes
        if options.object_type and not self.is_later_export and "ocel:eid" not in raw:
            raise UserError(f"`data.object_type` is {options.object_type!r}, but the source is not an OCEL 2 file.")
        table = split_columns(raw)
        roles = infer_roles(table, options, conventions, notes)
        table = drop_non_events(table, roles, options, notes)
        time_cells = join_time_parts([table[name] for name in roles["timestamp"]], options, conventions)
        times = self._parse_times(time_cells)
        cases, case_ids = factorize_cases(table, roles["case"], notes)
        sequence = RowSequence.from_rows(cases, times.asi8)
        activities = join_columns(table, roles["activity"]).array
        if (is_duplicate := find_duplicates(sequence, activities, table.values(), notes)).any():
            table = {name: column[~is_duplicate] for name, column in table.items()}
            time_cells, times, cases, activities = (
                part[~is_duplicate] for part in (time_cells, times, cases, activities)
            )
            sequence = RowSequence.from_rows(cases, times.asi8)
        if conventions.bare_times and not options.timestamp_format:
            check_12_hour_times(sequence, times, time_cells, notes)
        ranks = parse_ranks(roles["order"][0], table[roles["order"][0]]) if "order" in roles else None
        order, times = order_events(sequence, times, time_cells, ranks, options, conventions, notes)
        order, activities, start_rows = self._select_events(table, roles, order, cases[order], activities.take(order))
        if conventions.ties_by_start and options.order_column != "none":
            keys = [cases, times.asi8, *([] if ranks is None else [np.nan_to_num(ranks, nan=np.inf)])]
            order, activities = self._sort_ties(table, roles, keys, order, activities, start_rows)

        cases = cases[order]
        lengths = np.bincount(cases, minlength=len(case_ids))
        check_cases(case_ids, lengths, notes)
        report_similar_labels("activities", activities, notes)
        resources, attributes = self._read_attributes(raw, table, roles, order, cases, case_ids)
        events = {"case_id": case_ids.take(cases), "activity": activities, "timestamp": times.take(order)}
        frame = pd.DataFrame({**events, "resource": resources, **attributes}, copy=False)
        log = EventLog(frame, roles, notes, [] if lengths.all() else case_ids[lengths == 0].tolist(), conventions)
        log.lists_all_columns = raw.index.name != "event"
        check_times(log, cases, events["timestamp"].asi8, self.is_later_export)
        return log

    def _parse_times(self, cells: pd.Series) -> DatetimeArray:
        were_naive = self.conventions.bare_times
        times = read_timestamps(cells, self.options, self.conventions)
        if were_naive not in (None, self.conventions.bare_times) and self.options.timezone is None:
            self.notes.append(
                f"These timestamps have {'a' if were_naive else 'no'} UTC offset, unlike those of the training log. "
                "Timestamps without one are read as UTC; if they are local, set `data.timezone`."
            )
        return times

    def _select_events(
        self, table: Columns, roles: Roles, order: np.ndarray, cases: np.ndarray, activities: ExtensionArray
    ) -> tuple[np.ndarray, ExtensionArray, np.ndarray | None]:
        """Apply the lifecycle. Return the events' rows, their activities, and their merged starts' rows (or -1)."""
        options, notes = self.options, self.notes
        if "lifecycle" not in roles and options.lifecycle_column is None:
            unassigned = select_unassigned(table, roles)
            if name := infer_lifecycle_column(unassigned, order, cases, activities, options, self.is_later_export):
                roles["lifecycle"] = [name]
                notes.append(
                    f"Read {name!r} as the lifecycle; `data.lifecycle_column=none` keeps every row as an event."
                )
        self.conventions.columns = dict(roles)
        if "lifecycle" not in roles:
            return order, activities, None
        name = roles["lifecycle"][0]
        transitions = Transitions(join_columns(table, [name]).array.take(order), cases, activities)
        is_inferred = not (options.lifecycle_column or self.is_later_export)
        if is_inferred and options.lifecycle == "merge" and normalize_name(name) == "lifecycle":
            check_starts_are_paired(name, transitions)
        if (result := apply_lifecycle(name, transitions, options.lifecycle, self.conventions, notes)) is None:
            del roles["lifecycle"]
            return order, activities, None
        is_event, activities = result
        if is_event.all():
            return order, activities, None
        start_rows = (
            np.append(order, -1)[transitions.find_start_rows()[is_event]] if options.lifecycle == "merge" else None
        )
        return order[is_event], activities[is_event], start_rows

    def _sort_ties(
        self,
        table: Columns,
        roles: Roles,
        keys: list[np.ndarray],
        order: np.ndarray,
        activities: ExtensionArray,
        start_rows: np.ndarray | None,
    ) -> tuple[np.ndarray, ExtensionArray]:
        """Sort events with equal `keys` (case, timestamp, rank) by their merged start rows, or by a start column."""
        cases, instants = keys[:2]
        names = roles["lifecycle"] if start_rows is not None else find_start_columns(table, roles["timestamp"])

        def get_starts(events: np.ndarray) -> np.ndarray:
            if start_rows is not None:
                rows = start_rows[events]
                return np.where(rows < 0, np.nan, instants[rows])
            rows = order[events]
            try:
                starts = parse_present_timestamps(table, names, rows, self.options, self.conventions)
            except UserError:
                return np.full(len(events), np.nan)  # The column has a start's name, but holds no timestamps.
            return np.minimum(starts, instants[rows])  # A start after the end is no evidence of the order.

        if not names:
            return order, activities
        permutation = sort_ties_by_start([key[order] for key in keys], get_starts)
        is_moved = permutation != np.arange(len(order))
        if not is_moved.any():
            return order, activities
        moved_cases = cases[order][is_moved]
        self.notes.append(
            f"Ordered events with equal timestamps by their starts in {format_values(names)}, which changed "
            f"{format_count(len(set(moved_cases)), 'case')}. `data.order_column=none` keeps the row order."
        )
        return order[permutation], activities.take(permutation)

    def _read_attributes(
        self, raw: pd.DataFrame, table: Columns, roles: Roles, order: np.ndarray, cases: np.ndarray, ids: ExtensionArray
    ) -> tuple[ExtensionArray | str, dict[str, Any]]:
        """Return the resource and the attributes of the rows in `order`, including those of the case table."""
        resource_name = roles["resource"][0] if "resource" in roles else None
        columns = select_attributes(raw, table, [name for names in roles.values() for name in names])
        if resource_name is not None:
            columns[resource_name] = join_columns(table, roles["resource"])
        columns = self._clear_missing_values(columns)
        resources: ExtensionArray | str = ""
        if resource_name is not None:
            resources = columns.pop(resource_name).array.take(order)
            report_similar_labels("resources", resources, self.notes)
        attributes = _take_rows(columns, order, keep_blank=self.is_later_export)
        if self.options.case_table is not None:
            case_columns, case_rows = read_case_table(self.options, roles["case"], ids, self.notes)
            for name, values in _take_rows(self._clear_missing_values(case_columns), case_rows[cases], True).items():
                attributes[f"{name} (case table)" if name in attributes else name] = values
        attributes = dict(zip(rename_reserved(attributes), attributes.values(), strict=True))
        numbers = parse_numeric_attributes(attributes, list(self.conventions.decimal_marks), self.conventions)
        return resources, {**attributes, **numbers}

    def _clear_missing_values(self, columns: Columns) -> Columns:
        cleared: Columns = {}
        for value in self.conventions.missing_values:
            for name, column in (columns | cleared).items():
                if column.dtype == TEXT and (mask := np.asarray(column.array == value)).any():
                    cleared[name] = column.mask(mask, "")
        if cleared:
            self.notes.append(
                f"Read {format_values(self.conventions.missing_values)} as a missing value in "
                f"{format_values(cleared, 5)}. `data.missing_values='[]'` keeps it as text."
            )
        return columns | cleared


def _take_rows(columns: Columns, rows: np.ndarray, keep_blank: bool) -> dict[str, ExtensionArray]:
    """Return the cells in `rows`. Blank cells and row -1 become NA; an all-NA column is dropped unless `keep_blank`."""
    result = {}
    for name, column in columns.items():
        is_missing = is_blank(column)
        is_missing = np.append(is_missing, True)[rows] if is_missing.any() else rows < 0
        if keep_blank or not is_missing.all():
            has_missing = bool(is_missing.any())
            if has_missing and isinstance(column.dtype, np.dtype) and column.dtype.kind in "biu":
                column = column.convert_dtypes()  # NumPy integers and booleans would become floats or objects.
            result[name] = column.array.take(
                np.where(is_missing, -1, rows) if has_missing else rows, allow_fill=has_missing
            )
    return result
