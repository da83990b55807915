"""Event order within a case: by timestamp, then order column, then start time, then the file's row direction."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from pandas.arrays import DatetimeArray

from ppm_lightning.errors import UserError
from ppm_lightning.formatting import format_count, format_values
from ppm_lightning.logs.conventions import Conventions
from ppm_lightning.logs.numbers import as_numbers
from ppm_lightning.logs.options import ReadOptions
from ppm_lightning.logs.text import MISSING_WORDS, TEXT, factorize_text
from ppm_lightning.logs.timestamps import is_date_only

_HOUR = 3600 * 10**6
_DAY = 24 * _HOUR
# Less than 1, because rows that are sorted by start time have some completions out of order.
_MIN_MONOTONIC_FRACTION = 0.8
_MIN_DIRECTION_STEPS, _MIN_MIDNIGHT_STEPS = 5, 20


@dataclass
class RowSequence:
    """Each case's rows in file order. A step leads from one row of a case to its next.

    Attributes:
        cases: Each row's case index.
        instants: Each row's timestamp, in microseconds.
        by_case: Row indices, sorted stably by case.
        step_counts: The numbers of steps that go forward and backward in time.
        has_ties: Whether some step has zero length.
    """

    cases: np.ndarray
    instants: np.ndarray
    by_case: np.ndarray
    step_counts: tuple[int, int]
    has_ties: bool

    @classmethod
    def from_rows(cls, cases: np.ndarray, instants: np.ndarray) -> "RowSequence":
        by_case = argsort_integers(cases)
        forward, backward, tie_count = _count_steps(cases[by_case], instants[by_case])
        return cls(cases, instants, by_case, (forward, backward), tie_count > 0)

    @cached_property
    def by_time(self) -> np.ndarray:
        """Row indices, sorted stably by case and timestamp."""
        return np.lexsort((self.instants, self.cases)) if self.step_counts[1] else self.by_case

    def select(self, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the cases and instants of the rows in `mask`, sorted stably by case."""
        rows = self.by_case.compress(mask[self.by_case])
        return self.cases[rows], self.instants[rows]

    def count_steps(self, mask: np.ndarray) -> tuple[int, int]:
        """Return `step_counts` for the rows in `mask`."""
        return self.step_counts if mask.all() else _count_steps(*self.select(mask))[:2]


def argsort_integers(codes: np.ndarray) -> np.ndarray:
    """A stable argsort of codes in [0, len(codes)), several times faster than NumPy's."""
    return np.sort(codes * len(codes) + np.arange(len(codes))) % max(len(codes), 1)


def is_monotonic(forward: int, backward: int) -> bool:
    return max(forward, backward) >= _MIN_MONOTONIC_FRACTION * (forward + backward)


def parse_ranks(name: str, column: pd.Series) -> np.ndarray:
    """Return the order column as numbers. A missing value is NaN, which sorts last."""
    if column.dtype.kind in "iufM":
        return column.rank(method="dense").to_numpy(float, na_value=np.nan)
    codes, texts = factorize_text(column)
    numbers = as_numbers(texts)
    if words := [
        texts[index] for index in np.flatnonzero(np.isnan(numbers)) if texts[index].lower() not in MISSING_WORDS
    ]:
        raise UserError(
            f"The order column {name!r} must hold numbers, but has {format_values(words, 3)}. "
            "Set `data.order_column` to another column, or to none."
        )
    return numbers[codes]


def check_12_hour_times(sequence: RowSequence, times: DatetimeArray, cells: pd.Series, notes: list[str]) -> None:
    """Detect a 12-hour clock without AM and PM: no hour exceeds 12, and reading 1 to 6 as PM restores the row order."""
    if (times[:200].hour > 12).any():
        return
    time_of_day = times.tz_localize(None).asi8 % _DAY
    has_time, hours = time_of_day > 0, time_of_day // _HOUR
    if not has_time.any() or hours.max() > 12 or not 1 <= hours[has_time].min() <= 6:
        return
    if cells.dtype == TEXT and not cells.head(200).str.contains(r"(?i)\d[:.]?\d\d$").all():
        return  # AM, PM or a time zone follows the time.
    shifts = np.where(hours <= 6, 12 * _HOUR, 0)
    corrected = RowSequence.from_rows(sequence.cases, sequence.instants + shifts)
    corrected_counts = corrected.count_steps(has_time)
    minority = int(corrected_counts[0] >= corrected_counts[1])
    error_count = sequence.count_steps(has_time)[minority]
    is_restored = error_count > 4 * corrected_counts[minority]
    message = "No timestamp has an hour above 12, so the log may use a 12-hour clock without AM and PM."
    if is_restored and error_count > 1:
        raise UserError(
            f"{message} That would explain {error_count:,} rows that are out of order.\nExport the times with "
            "AM and PM or a 24-hour clock. If they are correct, set a `data.timestamp_format` with %H."
        )
    if is_restored or (hours.max() == 12 and len(np.unique(time_of_day)) >= 20):
        notes.append(f"{message} If the times are correct, a `data.timestamp_format` with %H confirms it.")


def order_events(
    sequence: RowSequence,
    times: DatetimeArray,
    time_cells: pd.Series,
    ranks: np.ndarray | None,
    options: ReadOptions,
    conventions: Conventions,
    notes: list[str],
) -> tuple[np.ndarray, DatetimeArray]:
    """Return the row indices in event order, and each row's timestamp. Stores the row direction in `conventions`.

    A date without a time of day takes the timestamp of its case's previous row, if that has the same date.
    """
    cases, local_times = sequence.cases, times.tz_localize(None).asi8
    is_midnight = local_times // _DAY * _DAY == local_times
    # A step between midnight and another time of the same date is no evidence of the direction.
    is_ambiguous = _find_ambiguous_midnights(cases, local_times, is_midnight)
    step_counts = sequence.count_steps(~is_ambiguous)
    _infer_direction(sequence, ~is_ambiguous, step_counts, options, conventions)
    if sequence.has_ties and ranks is None and options.row_order is None:
        if conventions.newest_first:
            notes.append(
                "The file runs newest first, so events with equal timestamps were put in reverse row order. "
                "`data.row_order=oldest_first` keeps the row order."
            )
        elif step_counts[1] > step_counts[0] and is_monotonic(*step_counts):
            notes.append(
                f"Read {format_count(step_counts[1], 'row')} as back-dated, and kept the row order of events with "
                "equal timestamps. `data.row_order=newest_first` reverses it."
            )
    if ranks is None and not conventions.newest_first and not (sequence.step_counts[1] and is_ambiguous.any()):
        return sequence.by_time, times
    rows = np.arange(len(cases))
    tie_keys = [-rows if conventions.newest_first else rows, *([] if ranks is None else [ranks])]
    if is_ambiguous.any():
        sources = _find_previous_timed_rows(np.lexsort((*tie_keys, cases)), cases, local_times, is_midnight)
        has_source = sources != rows
        # An explicit 00:00 counts as a bare date only if no other row of a long file is out of order.
        if has_source.any() and ranks is None and min(step_counts) == 0 and max(step_counts) >= _MIN_MIDNIGHT_STEPS:
            conventions.midnight_is_date = True
        is_date = has_source if conventions.midnight_is_date else has_source & is_date_only(time_cells)
        count = format_count(is_date.sum(), "row")
        if is_date.any() and (ranks is not None or is_monotonic(*step_counts)):
            times = times.take(np.where(is_date, sources, rows))
            notes.append(f"Gave {count} with no time of day the timestamp of the case's previous row.")
        elif is_date.any():
            notes.append(
                f"Put {count} with no time of day first in the day, since the rows are unordered. "
                "`data.order_column` can name a column that gives the order."
            )
    return np.lexsort((*tie_keys, times.asi8, cases)), times


def sort_ties_by_start(keys: list[np.ndarray], get_starts: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Return the permutation that sorts each run of events with equal `keys` by start time.

    `get_starts` maps event indices to start times. An event whose start is NaN keeps its position.
    """
    permutation = np.arange(len(keys[0]))
    is_equal = [key[1:] == key[:-1] for key in keys]
    continues_tie = np.append(False, np.all(is_equal, axis=0))
    if continues_tie.any():
        tied = np.flatnonzero(continues_tie | np.roll(continues_tie, -1))
        starts = get_starts(tied)
        tied, starts = tied[~np.isnan(starts)], starts[~np.isnan(starts)]
        tie_groups = np.cumsum(~continues_tie)[tied]
        order = np.lexsort((starts, tie_groups))
        permutation[tied] = tied[order]
    return permutation


def _count_steps(cases: np.ndarray, instants: np.ndarray) -> tuple[int, int, int]:
    """Count the forward, backward and zero steps among rows that are grouped by case."""
    is_step = cases[1:] == cases[:-1]
    before, after = instants[:-1], instants[1:]
    forward = int(np.count_nonzero(is_step & (after > before)))
    backward = int(np.count_nonzero(is_step & (after < before)))
    return forward, backward, int(np.count_nonzero(is_step)) - forward - backward


def _infer_direction(
    sequence: RowSequence,
    mask: np.ndarray,
    step_counts: tuple[int, int],
    options: ReadOptions,
    conventions: Conventions,
) -> None:
    forward, backward = step_counts
    # A stored row_order=newest_first does not apply to a later export that clearly runs forward.
    is_overridden = conventions.newest_first and forward >= _MIN_DIRECTION_STEPS and not backward
    if options.row_order and not is_overridden:
        conventions.newest_first = options.row_order == "newest_first"
    # If the training log had rows out of order, a few steps do not override its direction.
    elif forward + backward >= (_MIN_DIRECTION_STEPS if conventions.rows_in_order is False else 1):
        if is_monotonic(forward, backward):
            conventions.newest_first = backward > forward and (
                conventions.newest_first or _is_newest_first(*sequence.select(mask), backward)
            )
        conventions.rows_in_order = not (forward and backward)


def _is_newest_first(cases: np.ndarray, instants: np.ndarray, backward_count: int) -> bool:
    """Return True if too many rows precede their case's first row in time to be back-dated entries."""
    is_first = np.diff(cases, prepend=-1) != 0
    first_instants = instants[is_first]
    case_indices = np.cumsum(is_first) - 1
    is_backdated = instants < first_instants[case_indices]
    backdated_count = np.count_nonzero(is_backdated)
    fraction = backdated_count / np.count_nonzero(~is_first)
    case_steps = np.diff(first_instants)
    has_descending_cases = np.count_nonzero(case_steps < 0) > 4 * np.count_nonzero(case_steps > 0)
    min_fraction = 0 if has_descending_cases else 0.1 if backward_count >= _MIN_DIRECTION_STEPS else 0.5
    return bool(backdated_count > 1 and fraction > min_fraction)


def _find_ambiguous_midnights(cases: np.ndarray, local_times: np.ndarray, is_midnight: np.ndarray) -> np.ndarray:
    """Return a mask of the rows at midnight whose case has a later time on the same date."""
    mask = np.zeros(len(cases), bool)
    if is_midnight.any() and not is_midnight.all():
        rows = np.flatnonzero(np.isin(cases, cases[is_midnight], kind="table"))
        days = local_times[rows] // _DAY - local_times.min() // _DAY
        case_days = pd.Series(cases[rows] * (days.max() + 1) + days)
        mask[rows] = is_midnight[rows] & case_days.isin(case_days[~is_midnight[rows]])
    return mask


def _find_previous_timed_rows(
    order: np.ndarray, cases: np.ndarray, local_times: np.ndarray, is_midnight: np.ndarray
) -> np.ndarray:
    """Map each midnight row to the previous row in `order` with its case, its date and a time; others to themselves."""
    positions = np.arange(len(order))
    positions[is_midnight[order]] = 0
    latest_positions = np.maximum.accumulate(positions)
    latest = order[latest_positions]
    is_same_day = (cases[latest] == cases[order]) & (local_times[latest] // _DAY == local_times[order] // _DAY)
    sources = np.empty_like(order)
    sources[order] = np.where(is_same_day & ~is_midnight[latest], latest, order)
    return sources
