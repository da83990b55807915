"""Detection of backfilled attributes: those that an export writes onto a case's earlier events once it has advanced.

At the same step, such an attribute differs between open and finished cases. Two harmless kinds of attribute do too, so
there is a test against each. A drifting attribute does not differ between cases that passed the step at about the same
time. A cause of delay is no more frequent among the newest cases than among the older ones.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from ppm_lightning.data.timeline import PREFIX, Timeline
from ppm_lightning.errors import UserError
from ppm_lightning.logs.numbers import as_numbers

_MAX_STEPS = 12
_MIN_CASES_PER_VALUE = 3
_MIN_OPEN_CASES, _MIN_FINISHED_CASES = 5, 20
_SIGNIFICANCE = 1e-3
_MIN_ODDS_RATIO = 10
_MIN_FRACTION_GAP = 0.3
_NEWEST_CASE_COUNTS = (5, 10, 20, 40)
_MAX_MISSING_FRACTION = 0.02


def check_backfilled_attributes(timeline: Timeline, numeric: list[str]) -> None:
    """Raise if an attribute is backfilled. `numeric` names the attributes that hold numbers."""
    steps = list(_iterate_steps(timeline))
    findings = {
        name.removeprefix(PREFIX): finding
        for name in timeline.attributes
        if (finding := _find_evidence(timeline, name, name in numeric, steps))
    }
    if findings:
        raise UserError(
            f"Remove {', '.join(map(repr, findings))} from `data.attributes`: a column that is filled in or changed "
            "later reveals the future in training, and lacks that value in open cases.\n"
            + " ".join(f"{name!r} {finding}." for name, finding in findings.items())
        )


def _iterate_steps(timeline: Timeline) -> Iterator[np.ndarray]:
    """For each frequent activity, yield the row of its first occurrence in each case, in time order."""
    events = pd.DataFrame({"case": timeline.repeat(timeline.starts), "code": timeline.code})
    first_events = events[timeline.has_real_times].drop_duplicates()
    for code in first_events["code"].value_counts().index[:_MAX_STEPS]:
        rows = first_events.index[first_events["code"] == code].to_numpy()
        finished_count = timeline.is_finished[rows].sum()
        if finished_count >= _MIN_FINISHED_CASES and len(rows) - finished_count >= _MIN_OPEN_CASES:
            yield rows[timeline.timestamp[rows].argsort(kind="stable")]


def _find_evidence(timeline: Timeline, name: str, is_numeric: bool, steps: list[np.ndarray]) -> str | None:
    cells = pd.Categorical(timeline.attributes[name])
    texts = cells.categories.tolist()
    numbers = as_numbers(texts) if is_numeric else None
    is_constant = np.array_equal(cells.codes, timeline.repeat(cells.codes[timeline.starts]))
    for rows in steps[:1] if is_constant else steps:  # Smaller samples of the same values would only add false alarms.
        codes, is_open = cells.codes[rows], ~timeline.is_finished[rows]
        for label, is_marked in _iterate_markers(codes, texts, numbers, is_open):
            open_fraction, finished_fraction = is_marked[is_open].mean(), is_marked[~is_open].mean()
            # An export may have no young case. A value that every finished case has is then evidence enough.
            is_mandatory = label == "empty" and finished_fraction <= _MAX_MISSING_FRACTION
            # After a fixed timer, open and finished cases do not overlap in time, but are separated completely.
            if (is_mandatory and open_fraction >= 1 - _MAX_MISSING_FRACTION) or (
                open_fraction - finished_fraction >= _MIN_FRACTION_GAP
                and _is_different_between_neighbors(is_marked, is_open)
                and (is_mandatory or _is_more_frequent_in_newest(is_marked))
            ):
                return (
                    f"is {label} at {timeline.activity[rows[0]]!r} in {open_fraction:.0%} of the open cases and "
                    f"{finished_fraction:.0%} of the finished ones"
                )
    return None


def _iterate_markers(
    codes: np.ndarray, texts: list[str], numbers: np.ndarray | None, is_open: np.ndarray
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield conditions that may be typical of open cases: a description, and the mask of the cases that meet it."""
    yield "empty", (np.array(texts, object) == "" if numbers is None else np.isnan(numbers))[codes]
    if numbers is None:
        open_counts, finished_counts = (np.bincount(codes[mask], minlength=len(texts)) for mask in (is_open, ~is_open))
        open_fractions, finished_fractions = open_counts / is_open.sum(), finished_counts / (~is_open).sum()
        is_exclusive = (open_counts >= _MIN_CASES_PER_VALUE) & (open_fractions > _MIN_ODDS_RATIO * finished_fractions)
        is_typical = is_exclusive | (open_fractions > 0.5)
        yield f"{texts[(open_counts * is_typical).argmax()]!r} or a similar value", is_typical[codes]
    elif len(open_values := (values := numbers[codes])[is_open & ~np.isnan(values)]):
        median = np.median(open_values)
        yield f"at most {median:g}", values <= median
        yield f"at least {median:g}", values >= median


def _is_different_between_neighbors(is_marked: np.ndarray, is_open: np.ndarray) -> bool:
    """A sign test on the pairs of consecutive cases of which one is open and the other finished."""
    signs = np.diff(is_marked.astype(int)) * np.diff(is_open.astype(int))
    for_count, against_count = (signs > 0).sum(), (signs < 0).sum()
    p_value = _compute_binomial_tail(for_count, for_count + against_count, 0.5)
    return for_count >= _MIN_ODDS_RATIO * against_count and p_value < _SIGNIFICANCE


def _is_more_frequent_in_newest(is_marked: np.ndarray) -> bool:
    """A binomial test of the newest cases against the older half, regardless of their status."""
    older = is_marked[: len(is_marked) // 2]
    older_fraction = (older.sum() + 1) / (len(older) + 2)
    return any(
        newest.mean() - older_fraction >= _MIN_FRACTION_GAP
        and _compute_binomial_tail(newest.sum(), len(newest), older_fraction) < _SIGNIFICANCE / len(_NEWEST_CASE_COUNTS)
        for newest in (is_marked[-count:] for count in _NEWEST_CASE_COUNTS)
    )


def _compute_binomial_tail(success_count: int, trial_count: int, probability: float) -> float:
    """Return P(X >= `success_count`)."""
    from scipy.special import bdtrc  # It is slow to import, and predicting loads this module.

    return float(bdtrc(success_count - 1, trial_count, probability))
