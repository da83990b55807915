"""Outlier timestamps: placeholders such as 1970-01-01 or 2099-12-31, and mistyped years.

Real logs become sparse at both ends; the public ones have gaps of up to 286 days there. An outlier lies beyond a
longer gap, or follows a wait of whole years that crosses the log's abrupt end or far exceeds all other waits.
"""

import time

import numpy as np
import pandas as pd

_DAY = 86_400 * 10**6
_MONTH, _MIN_GAP_DAYS, _YEAR, _MAX_GAP_DAYS = 30, 300, 365, 20 * 365
_EDGE_DATES, _MAX_IDLE_DAYS = 30, 7
_GAP_RATIO, _WAIT_RATIO = 5, 3
_MAX_OUTLIER_FRACTION, _MAX_OUTLIER_COUNT = 0.01, 5
_MIN_CASES, _MIN_EVENTS = 20, 1000


def find_outliers(cases: np.ndarray, instants: np.ndarray, stored_wait_days: float | None) -> tuple[np.ndarray, float]:
    """Return a mask of the outliers among ordered events, and the longest wait in days in a case without one.

    `instants` are in microseconds. `stored_wait_days` is the training log's `Conventions.longest_wait_days`.
    """
    days = instants / _DAY
    waits, is_outlier = np.zeros(len(days)), np.zeros(len(days), bool)
    np.subtract(days[1:], days[:-1], out=waits[1:])
    waits[1:] *= cases[1:] == cases[:-1]

    def add_outliers(mask: np.ndarray) -> None:
        if mask.any():
            is_outlier[mask] = True
            waits[np.isin(cases, cases[mask])] = 0

    if len(days) and np.ptp(days) > _MIN_GAP_DAYS:
        dates = np.sort(pd.unique(days.astype(np.int32)))
        # A small file of running cases has too few waits to estimate the longest plausible one.
        add_outliers(_find_after_gap(cases, days, dates, stored_wait_days if len(days) < _MIN_EVENTS else None))
        add_outliers(_find_after_abrupt_end(days, dates, waits, is_outlier))
        add_outliers(_find_after_long_wait(cases, days, waits, stored_wait_days))
    return is_outlier, float(waits.max(initial=0))


def _find_after_gap(cases: np.ndarray, days: np.ndarray, dates: np.ndarray, max_wait: float | None) -> np.ndarray:
    """Split the log at long gaps, and extend its main period in both directions until a gap is implausible."""
    periods = np.split(dates, np.flatnonzero(np.diff(dates) > _MIN_GAP_DAYS) + 1)
    is_outlier = np.zeros(len(days), bool)
    if len(periods) == 1:
        return is_outlier
    event_dates = days.astype(np.int64)

    def score_period(index: int) -> tuple[int, float]:
        # Placeholders have one distinct value. Between two single dates, the one closer to today wins.
        period_days = days[(event_dates >= periods[index][0]) & (event_dates <= periods[index][-1])]
        return len(np.unique(period_days)), -abs(period_days[0] - time.time() / 86_400)

    main_index = max(range(len(periods)), key=score_period)
    main = periods[main_index]
    for is_later, others in ((True, periods[main_index + 1 :]), (False, periods[:main_index][::-1])):
        for period in others:
            gap = period[0] - main[-1] if is_later else main[0] - period[-1]
            is_inside = (event_dates >= main[0]) & (event_dates <= main[-1])
            is_beyond = event_dates > main[-1] if is_later else event_dates < main[0]
            edge = main[-_EDGE_DATES:] if is_later else main[:_EDGE_DATES]
            max_gap = max(_GAP_RATIO * np.diff(edge).max(initial=0), max_wait or 0)
            # Distant placeholders must not count toward the number of mistyped years.
            is_near = is_beyond & (np.abs(event_dates - main[-1 if is_later else 0]) <= _MAX_GAP_DAYS)
            if gap > _MAX_GAP_DAYS or (
                gap > max_gap and _is_mistyped(cases[is_near], cases[is_inside], gap * is_later, max_wait is not None)
            ):
                is_outlier |= is_beyond
                break
            main = np.union1d(main, period)
    return is_outlier


def _is_mistyped(outer_cases: np.ndarray, inner_cases: np.ndarray, days_after_end: int, has_max_wait: bool) -> bool:
    """Return True if the events beyond a gap are few, and are neither an old case nor a sparse log's next case."""
    max_count = max(_MAX_OUTLIER_FRACTION * len(inner_cases), min(_MAX_OUTLIER_COUNT, len(inner_cases) / 3), 1)
    if len(outer_cases) > max_count:
        return False
    inner_cases = np.unique(inner_cases)
    if np.isin(outer_cases, inner_cases).any():
        return has_max_wait or len(inner_cases) > 1
    return days_after_end > (0 if len(inner_cases) >= _MIN_CASES else 5 * _YEAR)


def _find_after_abrupt_end(days: np.ndarray, dates: np.ndarray, waits: np.ndarray, excluded: np.ndarray) -> np.ndarray:
    """Find a few events after a dense log's end, if the majority follow a wait of about a multiple of a year."""
    gaps = np.diff(dates)
    for last in np.flatnonzero(gaps > _MONTH):
        if last < _EDGE_DATES or gaps[last - _EDGE_DATES : last].max() > _MAX_IDLE_DAYS:
            continue
        is_beyond = (days >= dates[last + 1]) & ~excluded
        is_few = 0 < is_beyond.sum() <= max(_MAX_OUTLIER_FRACTION * len(days), _MAX_OUTLIER_COUNT)
        jumps = waits[is_beyond]
        is_years = (jumps > _MIN_GAP_DAYS) & (np.abs(jumps - (jumps / _YEAR).round() * _YEAR) < 3 * _MONTH)
        if is_few and is_years.mean() > 0.5:
            return is_beyond
    return np.zeros(len(days), bool)


def _find_after_long_wait(cases: np.ndarray, days: np.ndarray, waits: np.ndarray, max_wait: float | None) -> np.ndarray:
    """Find a mistyped year that falls within the log's period or shortly after it."""
    is_outlier = np.zeros(len(days), bool)
    rows = np.flatnonzero(waits > max(_MIN_GAP_DAYS, max_wait or 0))
    if not len(rows) or len(other_waits := np.delete(waits, rows)) == 0:
        return is_outlier
    case_count = len(np.unique(cases[waits > 0]))
    max_count = max(_MAX_OUTLIER_FRACTION * case_count, min(_MAX_OUTLIER_COUNT, case_count / _MIN_CASES))
    if case_count >= _MIN_CASES and len(rows) <= max_count and waits[rows].min() > _WAIT_RATIO * other_waits.max():
        latest = days[~np.isin(cases, cases[rows])].max()
        for row in rows:
            is_same_case, is_before = cases == cases[row], days < days[row]
            before, after = np.flatnonzero(is_same_case & is_before), np.flatnonzero(is_same_case & ~is_before)
            is_outlier[after if len(after) <= len(before) or days[row] > latest else before] = True
    return is_outlier
