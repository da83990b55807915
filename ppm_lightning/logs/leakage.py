"""Detection of attributes that are identifiers, or that leak a case's future."""

import re

import numpy as np
import pandas as pd

from ppm_lightning.logs.event_log import CaseRows, compute_days_since
from ppm_lightning.logs.numbers import as_numbers, is_numeric_column

_MIN_CASES, _MIN_OPEN_CASES, _MAX_OPTIONAL_ACTIVITIES = 20, 5, 8
# An attribute with more values, such as a department, may legitimately determine whether an activity occurs.
_MAX_LABEL_VALUES = 10
_DATE = r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}"
_LABEL_NAME = re.compile(r"(?i)label|ground.?truth|^(case.?)?(target|class|y)$")
_FINAL_STATE_NAME = re.compile(r"(?i)status|outcome|result|final|last|clos(ed|ing|ure)|resol(ution|ved)")


def compute_case_targets(events: pd.DataFrame, rows: CaseRows, now: pd.Timestamp) -> pd.DataFrame:
    """Return a row per case with what a feature must not reveal: its variant, last activity and optional activities.

    `is_finished` marks the cases whose last activity usually ends a case. `is_open` marks those of the others whose
    time since their last event, at the time `now`, is within the 99th percentile of waits.
    """
    codes, activities = pd.factorize(events["activity"])
    step_hashes = pd.util.hash_array(codes * (len(events) + 1) + rows.position)
    variants = pd.factorize(np.add.reduceat(step_hashes, rows.first[rows.is_last]))[0]
    cases = np.cumsum(rows.position == 1) - 1
    fractions = pd.Series(pd.unique(cases * len(activities) + codes) % len(activities)).value_counts() / len(variants)
    optional = fractions[fractions < 0.9].index[:_MAX_OPTIONAL_ACTIVITIES]
    occurrences = {f"occurrence of {activities[code]!r}": np.bincount(cases, codes == code) > 0 for code in optional}
    last = codes[rows.is_last]
    end_fractions = np.bincount(codes, rows.is_last) / np.bincount(codes)
    is_finished = end_fractions[last] >= 0.5
    ages = compute_days_since(events["timestamp"].array, now)
    waits = -pd.Series(ages).diff()[rows.position > 1]
    states = {"is_finished": is_finished, "is_open": ~is_finished & (ages[rows.is_last] <= waits.quantile(0.99))}
    return pd.DataFrame({"variant": variants, "last activity": last, **occurrences, **states})


def check_attribute(
    name: str, codes: np.ndarray, texts: list[str], rows: CaseRows, targets: pd.DataFrame
) -> str | None:
    """Return why an attribute is unsafe as a feature, or None. `targets` is `compute_case_targets` plus `duration`."""
    values = pd.Series(texts)[lambda cells: cells != ""]
    if pd.Series(texts).take(codes[codes >= 0][:1000]).str.match(_DATE).mean() > 0.9:
        return "leak: a date"
    is_constant = np.array_equal(codes, codes[rows.first])
    name_warning = None
    if is_constant or (codes[~rows.is_last] < 0).all():
        name_warning = "leak: named like a case's final state" if _FINAL_STATE_NAME.search(name) else None
        name_warning = "leak: named like a label" if _LABEL_NAME.search(name) else name_warning
    if len(targets) < _MIN_CASES:
        return name_warning
    first_codes, is_numeric = pd.Series(codes[rows.position == 1]), is_numeric_column(codes, texts)
    numbers = pd.Series(as_numbers(texts)[first_codes]) if is_numeric else None
    if numbers is not None and numbers.nunique() > 1 and targets["duration"].nunique() > 1:
        correlation = numbers.rank().corr(targets["duration"].rank(), min_periods=_MIN_CASES)
        if abs(correlation) > 0.9:
            return "leak: gives away the duration"
    if _is_filled_at_end(first_codes, targets["is_open"], targets["is_finished"]):
        return "leak: filled in when the case ends"
    is_label = first_codes.nunique() <= _MAX_LABEL_VALUES
    for target_name, target in targets.drop(columns=["duration", "is_open", "is_finished"]).items():
        if (is_label or not target_name.startswith("occurrence")) and _is_target_leak(first_codes, target):
            return f"leak: gives away the {target_name}"
    if name_warning:
        return name_warning
    case_value_count = len(pd.unique((rows.first * len(texts) + codes)[codes >= 0]))
    is_measurement = is_numeric and (as_numbers(values) % 1 > 0).any()
    return "identifier" if len(values) >= max(0.9 * case_value_count, _MIN_CASES) and not is_measurement else None


def _is_filled_at_end(first_codes: pd.Series, is_open: pd.Series, is_finished: pd.Series) -> bool:
    """Return True if, at their first event, many open cases have a blank or placeholder that finished cases lack."""
    if is_finished.sum() < _MIN_CASES:
        return False
    open_codes, finished_codes = first_codes[is_open], first_codes[is_finished]
    is_blank = open_codes < 0
    if is_blank.sum() >= _MIN_OPEN_CASES and is_blank.mean() > 10 * max((finished_codes < 0).mean(), 0.01):
        return True
    # A real value, such as a slow team or the current month, can also be more frequent among the open cases.
    placeholder_counts = open_codes[~open_codes.isin(finished_codes)].value_counts()
    return bool(placeholder_counts.max() >= max(2 * _MIN_OPEN_CASES, 0.1 * len(open_codes)))


def _is_target_leak(values: pd.Series, target: pd.Series) -> bool:
    """Return True if cases with equal `values` disagree in `target` at most a tenth as often as expected by chance."""
    previous = target.groupby(values).shift()
    is_compared = previous.notna()
    expected_count = (1 - target[is_compared].map(target.value_counts(normalize=True))).sum()
    mismatch_count = (previous != target)[is_compared].sum()
    return bool(expected_count >= _MIN_CASES / 2 and mismatch_count <= 0.1 * expected_count)
