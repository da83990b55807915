"""Removal of a table's non-event rows and duplicate rows."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

from ppm_lightning.errors import UserError
from ppm_lightning.formatting import format_count, format_values
from ppm_lightning.logs.cells import Columns, is_blank, match_words
from ppm_lightning.logs.column_names import MAX_FOOTER_ROWS, NEW_VALUE_NAMES, get_key, rank_candidates
from ppm_lightning.logs.columns import Roles
from ppm_lightning.logs.options import ReadOptions
from ppm_lightning.logs.ordering import RowSequence, is_monotonic
from ppm_lightning.logs.timestamps.columns import find_missing_parts, has_dates
from ppm_lightning.logs.validation import check_case_ids

_STATUS_FIELDS = ("status", "state", "incident_state")
# BPIC11, which has dates only, repeats a sixth of its events.
_MAX_REPEAT_FRACTION, _MIN_REPEAT_ROWS = 0.45, 20


def drop_non_events(table: Columns, roles: Roles, options: ReadOptions, notes: list[str]) -> Columns:
    """Drop empty rows and repeated headers. Incomplete rows raise `UserError` unless `options.skip_incomplete`."""
    missing = {name: is_blank(table[name]) for name in roles["case"] + roles["activity"]}
    missing |= find_missing_parts(table, roles["timestamp"], options)
    is_incomplete = np.any(list(missing.values()), axis=0)
    is_empty, is_header = missing[roles["timestamp"][0]].copy(), np.ones(len(is_incomplete), bool)
    for name in reversed(missing):
        is_header &= is_header.any() and match_words(table[name], [name.lower()])
    for column in table.values() if is_empty.any() else ():
        is_empty &= is_blank(column)
    # A footer follows an empty row, and has no date in the timestamp column.
    dates = table[roles["timestamp"][0]]
    for start in np.flatnonzero(is_empty[-MAX_FOOTER_ROWS:]) + max(len(dates) - MAX_FOOTER_ROWS, 0):
        if has_dates(dates) and not has_dates(dates.iloc[start:]):
            missing[roles["timestamp"][0]][start:] = is_incomplete[start:] = True
    is_other_field = _find_other_field_changes(table, roles, options, notes)
    is_incomplete &= ~is_empty & ~is_header & ~is_other_field
    if is_incomplete.any() and not options.skip_incomplete:
        for name in roles["case"]:  # An object-centric table has blanks too, and filling them would not help.
            check_case_ids(name, table[name].array)
        row, index = is_incomplete.argmax(), table[roles["case"][0]].index
        name = next(name for name, mask in missing.items() if mask[row])
        if missing[name].all() and len(index) > 1:
            role = next(role for role, names in roles.items() if name in names)
            raise UserError(f"The column {name!r} is empty in every row. Set `data.{role}_column` to another column.")
        cells = [column.iloc[row] for column in table.values() if not is_blank(column)[row]]
        raise UserError(
            f"{str(index.name).capitalize()} {index[row]} has no value for {name!r} "
            f"(it holds {format_values(cells, 4)}).\n"
            f"The log has {format_count(int(is_incomplete.sum()), 'incomplete row')}. "
            "Fill in the values, or drop such rows with `data.skip_incomplete=true`."
        )
    masks = {"empty row": is_empty, "repeated header": is_header, "incomplete row": is_incomplete}
    notes.extend(f"Dropped {format_count(int(mask.sum()), noun)}." for noun, mask in masks.items() if mask.any())
    is_dropped = is_empty | is_header | is_incomplete | is_other_field
    if is_dropped.all():
        raise UserError("The log holds no events. Check the export.")
    return {name: column[~is_dropped] for name, column in table.items()} if is_dropped.any() else table


def _find_other_field_changes(table: Columns, roles: Roles, options: ReadOptions, notes: list[str]) -> np.ndarray:
    """In a ticket history whose activity is a field's new value, mask the changes of other fields than the status."""
    activity = roles["activity"][0]
    is_new_value = options.activity_column is None and get_key(activity) in NEW_VALUE_NAMES.split()
    if not is_new_value or not (groups := rank_candidates(table, ["field fieldname"])):
        return np.zeros(len(table[activity]), bool)
    field = groups[0][0]
    mask = ~match_words(table[field], ["", field.lower(), *_STATUS_FIELDS])
    advice = f"`data.activity_column='[{field},{activity}]'` makes every change an event."
    if mask.any() and not match_words(table[field], _STATUS_FIELDS).any():
        raise UserError(f"No row of {field!r} is a change of the status. {advice}")
    if mask.any():
        notes.append(f"Dropped {format_count(mask.sum(), 'row')} whose {field!r} is not the status. {advice}")
    return mask


def find_duplicates(
    sequence: RowSequence, activities: ExtensionArray, columns: Iterable[pd.Series], notes: list[str]
) -> np.ndarray:
    """Return a mask of the rows that duplicate a previous row in all `columns`.

    An activity that really occurred twice at one time has adjacent rows, and is rare. Duplicates are either not
    adjacent, as in concatenated exports that overlap, or affect every row, as after a join.
    """
    cases, instants = sequence.cases, sequence.instants
    no_duplicates = np.zeros(len(cases), bool)
    if not sequence.has_ties and not all(sequence.step_counts):
        return no_duplicates
    order = sequence.by_time
    is_tie = (np.diff(cases[order]) == 0) & (np.diff(instants[order]) == 0)
    continues_tie = np.append(False, is_tie)
    # Fast path: no activity occurs twice among the tied rows.
    tied = np.flatnonzero(continues_tie | np.roll(continues_tie, -1))
    tie_starts, tied_activities = ~continues_tie[tied], activities.take(order[tied]).factorize()[0]
    if not len(tied) or _refine_groups(tie_starts.cumsum(), tied_activities).max() == len(tied) - 1:
        return no_duplicates
    tie_groups = np.empty(len(cases), np.int64)
    tie_groups[order] = np.cumsum(~continues_tie) - 1
    activity_codes = activities.factorize()[0]
    groups = _refine_groups(tie_groups, activity_codes)
    repeat_count = len(groups) - (groups.max() + 1)
    # A start and its completion may repeat as a pair, so rows are separated only if both time and activity change.
    changes = [np.diff(instants) != 0, (np.diff(cases) != 0) | (np.diff(activity_codes) != 0)]
    runs = np.cumsum(np.insert(changes, 0, False, axis=1), axis=1)
    # Comparing all columns is slow, so it is done only if case, activity and timestamp suggest duplicates.
    if _is_separated(groups, runs).any() or np.bincount(groups).min() > 1:
        for column in columns:
            groups = _refine_groups(groups, column.array.factorize()[0])
        mask = is_separated = _is_separated(groups, runs)
        # In a shuffled file, real repeats are separated too; then only a factor common to all rows is removed.
        if len(np.unique(groups[is_separated])) < 2 or not is_monotonic(*sequence.count_steps(~is_separated)):
            sizes = np.bincount(groups)
            factor = np.gcd.reduce(sizes) if np.ptp(instants) else 1
            mask = pd.Series(groups).groupby(groups).cumcount().to_numpy() >= (sizes // factor)[groups]
        if mask.any():
            notes.append(f"Dropped {format_count(mask.sum(), 'duplicate row')}, which the export holds more than once.")
            return mask
        if is_separated.any():
            notes.append(
                f"Kept {format_count(is_separated.sum(), 'row')} with an exact duplicate elsewhere in the file."
            )
            return no_duplicates
    if len(groups) >= _MIN_REPEAT_ROWS and repeat_count >= _MAX_REPEAT_FRACTION * len(groups):
        notes.append(
            f"{repeat_count:,} of {len(groups):,} rows repeat another's case, activity and time, and were kept. "
            "If a join in the export made these duplicates, remove them."
        )
    return no_duplicates


def _refine_groups(groups: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Split `groups` by `codes`, which may be -1. The new groups are numbered in order of first appearance."""
    return pd.factorize(groups * (codes.max() + 2) + codes + 1)[0]


def _is_separated(groups: np.ndarray, runs: np.ndarray) -> np.ndarray:
    """Return a mask of the rows that are in another run than their group's first row, in every row of `runs`."""
    first_rows = np.flatnonzero(np.diff(np.maximum.accumulate(groups), prepend=-1))
    return (runs != runs[:, first_rows[groups]]).all(axis=0)
